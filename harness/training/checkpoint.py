"""The resumable training state, resume.pt, and the per-epoch metrics, history.csv."""

import csv
import hashlib
import random
import time
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import HarnessError
from harness.training.updates import WeightUpdater
from harness.utils.filesystem import write_atomically
from harness.utils.logging import logger

CHECKPOINT_FORMAT = 1
_MAX_SAVE_TIME_FRACTION = 0.05  # of the training time
_MID_EPOCH_SAVE_SECONDS = 300.0
_DIGEST_BYTES = 32
# The stored key of each field of `EpochState` that is spelled differently in resume.pt.
_STORED_KEYS = {"loss_sum": "loss", "image_count": "seen", "rng_states": "draws"}


@dataclass(frozen=True)
class EpochMetrics:
    """One row of history.csv. The field names are stored. `lr` is that of the epoch's last step."""

    epoch: int
    lr: float
    train_loss: float
    val_loss: float
    val_f1: float
    seconds: float
    loss_terms: dict[str, float] = field(default_factory=dict)

    def to_row(self) -> dict[str, float]:
        row = asdict(self)
        terms = row.pop("loss_terms")
        return row | {f"train_loss_{name}": value for name, value in terms.items()}


@dataclass
class EpochState:
    """Progress within the current epoch. Its tensors stay on the device.

    The sums cover `image_count` images, less the `overflow_image_count` whose fp16 loss was not finite.
    """

    loss_sum: Tensor = field(default_factory=lambda: torch.zeros(()))
    step: int = 0
    image_count: int = 0
    seconds: float = 0.0
    rng_states: dict[str, Any] | None = None
    term_sums: dict[str, Tensor] = field(default_factory=dict)
    overflow_image_count: Tensor | int = 0
    skipped_step_count: Tensor | int = 0

    def add_step(
        self, loss: Tensor, terms: dict[str, Tensor], image_count: int, *, may_overflow: bool
    ) -> None:
        """Add the mean losses of a batch of `image_count` images, without a device sync."""
        if may_overflow:
            is_finite = loss.isfinite()
            loss = loss.where(is_finite, 0)
            terms = {name: term.where(is_finite, 0) for name, term in terms.items()}
            self.overflow_image_count = self.overflow_image_count + ~is_finite * image_count
        self.loss_sum += loss * image_count
        for name, term in terms.items():
            self.term_sums[name] = self.term_sums.get(name, 0) + term * image_count
        self.step, self.image_count = self.step + 1, self.image_count + image_count

    def compute_mean(self, total: Tensor) -> Tensor:
        return total / (self.image_count - self.overflow_image_count)

    def synchronize_rng(self, device: torch.device) -> None:
        """Record the RNG states before validation. If resuming in validation, restore them first."""
        if states := self.rng_states:
            random.setstate(states["python"])
            np.random.set_state(states["numpy"])
            torch.set_rng_state(states["torch"])
            if device.type == "cuda" and "cuda" in states:
                torch.cuda.set_rng_state(states["cuda"], device)
        # `weights_only` does not load arrays.
        numpy = [
            value.tolist() if isinstance(value, np.ndarray) else value for value in np.random.get_state()
        ]
        self.rng_states = {"python": random.getstate(), "numpy": tuple(numpy), "torch": torch.get_rng_state()}
        if device.type == "cuda":
            self.rng_states["cuda"] = torch.cuda.get_rng_state(device)


@dataclass(frozen=True)
class ExecutionMode:
    """Whether any step was compiled, all were deterministic, and any but a short last batch was eager."""

    compiled: bool = False
    deterministic: bool = False
    eager: bool = False

    def merge_with(self, other: "ExecutionMode") -> "ExecutionMode":
        deterministic = self.deterministic and other.deterministic
        return ExecutionMode(self.compiled or other.compiled, deterministic, self.eager or other.eager)


class Checkpoint:
    """The training state. Construction loads resume.pt or, if that is corrupt, resume-previous.pt."""

    def __init__(
        self, directory: Path, detector: nn.Module, optimizer: torch.optim.Optimizer, updater: WeightUpdater
    ) -> None:
        self.path, self.previous_path = directory / "resume.pt", directory / "resume-previous.pt"
        self.detector, self.optimizer, self.updater = detector, optimizer, updater
        self.history: list[EpochMetrics] = []
        self.best_weights: dict[str, Tensor] = {}
        self.epoch_state = EpochState()
        self.mode = ExecutionMode(deterministic=True)  # the identity of `merge_with`
        self._next_save_time, self._last_save_time = 0.0, time.monotonic()
        for path in filter(Path.exists, (self.path, self.previous_path)):
            if state := _read_state(path):
                self._load_state(state)
                break
            logger.info(f"{path} is corrupt, and is ignored")
            path.replace(path.with_stem(f"{path.stem}-damaged"))

    def _load_state(self, state: dict[str, Any]) -> None:
        self.detector.load_state_dict(state["detector"])
        self._load_optimizer_state(state)
        if "updater" in state:
            self.updater.load_state_dict(state["updater"])
        self.history = [EpochMetrics(**row) for row in state["history"]]
        self.best_weights, self.mode = state["chosen"], ExecutionMode(**state["manner"])
        names = {key: name for name, key in _STORED_KEYS.items()}
        self.epoch_state = EpochState(
            **{names.get(key, key): value for key, value in state["position"].items()}
        )

    def _load_optimizer_state(self, state: dict[str, Any]) -> None:
        if "fused" not in self.optimizer.defaults:  # timm's may keep state in their groups, or beside them
            self.optimizer.load_state_dict({"state": state["optimizer"], **state["optimizer_settings"]})
            return
        # Whether an optimizer is fused depends on the device, as does the memory layout that it then needs.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        for parameter, moments in self.optimizer.state.items():
            for name in moments.keys() - {"step"}:
                if moments[name].shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter).copy_(moments[name])

    def is_save_due(self) -> bool:
        """Return whether saving now is within the time budget and, in mid-epoch, the minimum interval."""
        now, interval = time.monotonic(), _MID_EPOCH_SAVE_SECONDS if self.epoch_state.step else 0
        return now >= max(self._next_save_time, self._last_save_time + interval)

    def save(self) -> None:
        """Write resume.pt, unless the epoch has diverged or the detector holds the averaged weights."""
        start_time = time.monotonic()
        if self.epoch_state.loss_sum.isfinite() and not self.updater.average.is_applied:
            optimizer_state = self.optimizer.state_dict()
            state = {
                "format": CHECKPOINT_FORMAT,
                "detector": self.detector.state_dict(),
                "optimizer": optimizer_state.pop("state"),
                "optimizer_settings": optimizer_state,
                "updater": self.updater.state_dict(),
                "history": [asdict(metrics) for metrics in self.history],
                "chosen": self.best_weights,
                "position": {
                    _STORED_KEYS.get(key, key): value for key, value in vars(self.epoch_state).items()
                },
                "manner": asdict(self.mode),
            }
            torch.save(state, buffer := BytesIO())  # torch's file writer reports ENOSPC as a RuntimeError
            buffer.write(hashlib.sha256(buffer.getbuffer()).digest())
            with write_atomically(self.path) as temporary_path:
                temporary_path.write_bytes(buffer.getbuffer())
                if self.path.exists():
                    self.path.replace(self.previous_path)
        self._last_save_time = time.monotonic()
        self._next_save_time = start_time + (self._last_save_time - start_time) / _MAX_SAVE_TIME_FRACTION

    def write_history(self) -> None:
        rows = [metrics.to_row() for metrics in self.history]
        with write_atomically(self.path.with_name("history.csv")) as path, path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows(rows)


def _read_state(path: Path) -> dict[str, Any] | None:
    """Return None if the file does not match its trailing SHA-256. `torch.load` verifies no checksum."""
    data = path.read_bytes()
    payload = data[:-_DIGEST_BYTES]
    if hashlib.sha256(payload).digest() != data[-_DIGEST_BYTES:]:
        return None
    state = dict(torch.load(BytesIO(payload), map_location="cpu", weights_only=True))
    if state.get("format") != CHECKPOINT_FORMAT:
        raise HarnessError(
            f"{path} has checkpoint format {state.get('format')}; expected {CHECKPOINT_FORMAT}"
        )
    return state
