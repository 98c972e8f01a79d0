"""Send a job's training curves and sample predictions to TensorBoard or Weights & Biases."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Protocol
from uuid import uuid4

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.data.loader import BatchLoader
from harness.detector import Detector
from harness.inference.device import preserve_rng_states
from harness.inference.predictor import Predictor
from harness.utils.filesystem import write_atomically
from harness.utils.logging import logger

_IMAGE_TAG = "val/predictions"
_SAMPLE_COUNT, _MAX_SAMPLE_SIZE = 4, 192
_MAX_SEARCHED_IMAGES = 64  # of the validation split, for samples that have forged pixels


@dataclass(frozen=True)
class TrackedJob:
    """The job in `directory`. Its logs go under `runs`. `group` is shared by the seeds of one row."""

    directory: Path
    runs: Path
    group: str
    settings: dict[str, Any]


class _Writer(Protocol):
    def write(self, step: int, scalars: Mapping[str, float], image: Tensor | None) -> None: ...
    def close(self, *, is_complete: bool) -> None: ...


class _TensorBoardWriter:
    def __init__(self, job: TrackedJob, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` discards what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(
            str(job.runs / "tensorboard" / job.directory.name), purge_step=first_step
        )

    def write(self, step: int, scalars: Mapping[str, float], image: Tensor | None) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)
        if image is not None:
            self._writer.add_image(_IMAGE_TAG, image, step)
        self._writer.flush()  # a checkpoint may follow, after which this step is not repeated

    def close(self, *, is_complete: bool) -> None:
        self._writer.close()


class _WandbWriter:
    """Keeps the run's id and last step in the job's `wandb.json` until training is complete."""

    def __init__(self, job: TrackedJob, first_step: int) -> None:
        import wandb

        self._state_path = job.directory / "wandb.json"
        self._state: dict[str, Any] = {"id": uuid4().hex[:12], "step": 0}
        with suppress(FileNotFoundError, ValueError):
            self._state = json.loads(self._state_path.read_text())
        self._save_state()
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "forgery-harness"),
            dir=job.runs,
            id=self._state["id"],
            name=job.directory.name,
            group=job.group,
            config=job.settings,
            resume="allow",
            reinit="create_new",  # a caller of `harness.run` may have a run of its own
            settings=wandb.Settings(console="off", quiet=True),
        )

    def write(self, step: int, scalars: Mapping[str, float], image: Tensor | None) -> None:
        import wandb

        # wandb cannot discard steps, so repeated ones are skipped. Online, `step` is the server's next one.
        if step >= (self._state["step"] + 1 if self._run.offline else self._run.step):
            images = {} if image is None else {_IMAGE_TAG: wandb.Image(image.permute(1, 2, 0).numpy())}
            self._run.log({**scalars, **images}, step=step, commit=True)
            self._state["step"] = step
            self._save_state()

    def close(self, *, is_complete: bool) -> None:
        if is_complete:
            self._state_path.unlink(missing_ok=True)  # training this job again starts a new run
        self._run.finish(exit_code=int(not is_complete))

    def _save_state(self) -> None:
        with write_atomically(self._state_path) as path:
            path.write_text(json.dumps(self._state))


_WRITER_CLASSES: dict[str, Callable[[TrackedJob, int], _Writer]] = {
    "tensorboard": _TensorBoardWriter,
    "wandb": _WandbWriter,
}


@dataclass
class Tracker:
    """Logs to each tracker in `names`. One that raises is disabled, and no call changes a random state."""

    names: Sequence[str]
    job: TrackedJob
    _writers: dict[str, _Writer] = field(default_factory=dict, init=False)

    @contextmanager
    def open_writers(self, first_step: int) -> Iterator[None]:
        """Start or continue the job's runs. Steps count from 1, and `first_step` is the next to be logged."""
        is_complete = False
        try:
            for name in dict.fromkeys(self.names):
                with self._isolate_failure(name):
                    self._writers[name] = _WRITER_CLASSES[name](self.job, first_step)
            yield
            is_complete = True
        finally:
            for name in list(self._writers):
                with self._isolate_failure(name):
                    self._writers.pop(name).close(is_complete=is_complete)

    def log_step(self, step: int, scalars: Mapping[str, float], image: Tensor | None = None) -> None:
        """Log `scalars`, and a uint8 `image`, (3, H, W). Call it at most once for each `step`."""
        for name, writer in list(self._writers.items()):
            with self._isolate_failure(name):
                writer.write(step, scalars, image)

    def draw_predictions(self, detector: Detector, val_loader: BatchLoader) -> Tensor | None:
        """Return a row for each of a few validation images: the image, its mask and its probability map."""
        if self._writers:
            with self._isolate_failure("sample predictions"):
                return _draw_predictions(detector, val_loader)
        return None

    @contextmanager
    def _isolate_failure(self, name: str) -> Iterator[None]:
        try:
            with preserve_rng_states():
                yield
        except Exception as error:
            logger.info(f"continues without {name}, which failed: {type(error).__name__}: {error}")
            if writer := self._writers.pop(name, None):
                with suppress(Exception):
                    writer.close(is_complete=False)


def _draw_predictions(detector: Detector, val_loader: BatchLoader) -> Tensor:
    predictor = Predictor(detector, val_loader.device)
    forged: list[Tensor] = []
    unforged: list[Tensor] = []
    samples = (row for batch in val_loader.iterate_in_order() for row in batch.split([1] * len(batch.images)))
    with closing(samples):
        for images, masks, inputs in islice(samples, _MAX_SEARCHED_IMAGES):
            if len(rows := forged if masks.any() else unforged) < _SAMPLE_COUNT:
                inputs = {name: value for name, value in inputs.items() if name in predictor.input_names}
                maps = predictor.predict_batch(images.clone(), inputs=inputs).mask_logits.sigmoid()
                panels = torch.cat([images, masks.expand_as(images), maps.expand_as(images)]).cpu()
                panels = F.interpolate(panels, min(images.shape[-1], _MAX_SAMPLE_SIZE), mode="area")
                rows.append(torch.cat(list(panels), dim=2))
            if len(forged) == _SAMPLE_COUNT:
                break
    return torch.cat((forged + unforged)[:_SAMPLE_COUNT], dim=1).mul(255).round().byte()
