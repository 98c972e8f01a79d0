"""The public Python API. Each function imports its workflow when it is called."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.artifacts.usage_locks import scope_usage_locks
from harness.config.catalog import resolve_data_root
from harness.config.inference import InferenceMode
from harness.config.loader import to_override_strings
from harness.config.runtime import CompileMode, RuntimeConfig
from harness.errors import HarnessError

if TYPE_CHECKING:
    from pandas import DataFrame

    from harness.detector import Detector


PathLike = str | os.PathLike[str]


def run(
    protocol: PathLike,
    *,
    detectors: PathLike | Iterable[PathLike] = (),
    backbones: str | Iterable[str] = (),
    seeds: int | Iterable[int] | None = None,
    overrides: Mapping[str, object] | str | Iterable[str] = (),
    device: str | None = None,
    scheduler: str | None = None,
    deterministic: bool = False,
    compile: CompileMode = "auto",
    trackers: str | Iterable[str] = (),
    workers: int | None = None,
    data_root: PathLike | None = None,
    skip_missing: bool = False,
) -> "DataFrame":
    """Train and score `protocol`, as `harness run` does, and return a row for each score.

    `overrides` holds `--set` strings, or is a mapping such as {"train.epochs": 5}. The other parameters are
    the command's options. The frame's `attrs["page"]` is the path of the leaderboard page. If a job fails,
    the others finish and the page is written before HarnessError is raised.
    """
    from pandas import DataFrame

    from harness.reporting.exports import flatten_scores
    from harness.runner.plan import make_plan
    from harness.workflows.experiment import run_plan

    settings = to_override_strings(overrides)
    if seeds is not None:
        settings.append(f"seeds=[{','.join(map(str, seeds if isinstance(seeds, Iterable) else [seeds]))}]")
    plan = make_plan(os.fspath(protocol), settings, _to_string_list(detectors), _to_string_list(backbones))
    record, page, failures = run_plan(
        plan,
        resolve_data_root(data_root),
        RuntimeConfig(device, scheduler, deterministic, compile, tuple(_to_string_list(trackers)), workers),
        skip_missing=skip_missing,
    )
    if failures:
        raise HarnessError("\n".join([f"{page} is written, but jobs failed:", *failures]))
    frame = DataFrame(flatten_scores(record.scores)).drop(columns="where")
    frame.attrs["page"] = str(page)
    return frame


def evaluate(
    detector: PathLike,
    datasets: PathLike | Iterable[PathLike],
    *,
    checkpoint: PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    mode: InferenceMode | None = None,
    size: int | None = None,
    attacks: str | Iterable[str] = (),
    trained_on: PathLike | Iterable[PathLike] = (),
    authentic: bool = False,
    overrides: Mapping[str, object] | str | Iterable[str] = (),
    device: str | None = None,
    data_root: PathLike | None = None,
) -> "DataFrame":
    """Score `detector` on `datasets` without training, as `harness evaluate` does. Return a row per score.

    `checkpoint` is a path or "released". The frame's `attrs` hold the rest of what `--json` prints.
    """
    from harness.runner.rows import RowRequest
    from harness.utils.logging import logger
    from harness.workflows.evaluation import evaluate_detector
    from harness.workflows.scoring.api import create_frame

    report = evaluate_detector(
        RowRequest(
            os.fspath(detector), os.fspath(checkpoint) if checkpoint else None, options or {}, mode, size
        ),
        _to_string_list(datasets),
        attacks=_to_string_list(attacks),
        trained_on=_to_string_list(trained_on),
        authentic=authentic,
        overrides=to_override_strings(overrides),
        data_root=resolve_data_root(data_root),
        runtime=RuntimeConfig(device),
    )
    for note in report["notes"]:
        logger.info(note)
    frame = create_frame(report.pop("scores"))
    frame.attrs.update(report)
    return frame


def _to_string_list(paths: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def create_detector(name_or_path: str | Path, /, **options: Any) -> "Detector":
    """Build an untrained detector from its name or file. `options` are validated as in a protocol."""
    from harness.workflows.loading import create_untrained_detector

    return create_untrained_detector(name_or_path, options)


@scope_usage_locks()
def load_detector(job: str | Path, device: str | None = None) -> "Detector":
    """Load a finished job's detector in eval mode. This executes the code stored in the job's directory.

    `job` is that directory, or a prefix of its name. The result's `trained_job` has `size` and `threshold`.
    """
    from harness.artifacts.trained_job import read_job
    from harness.workflows.loading import load_trained_detector

    return load_trained_detector(read_job(job), device)


@scope_usage_locks()
def predict(
    job: str | Path,
    pictures: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    threshold: float | None = None,
    device: str | None = None,
    max_value: int | None = None,
    checkpoint: PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    mode: InferenceMode | None = None,
    size: int | None = None,
) -> "DataFrame":
    """Write a probability map, a mask and an overlay for each image, and return a row for each.

    `pictures` are files or directories. Unreadable ones raise HarnessError after the others are written.
    `max_value` is the value of white in images with more than 8 bits per channel, such as 4095 for 12 bits.
    `job` may instead name a detector, with its `checkpoint` and `options`, as in `evaluate`.
    """
    from pandas import DataFrame

    from harness.runner.rows import RowRequest
    from harness.workflows.prediction import predict_images

    paths = [pictures] if isinstance(pictures, str | Path) else pictures
    request = RowRequest(
        os.fspath(job), os.fspath(checkpoint) if checkpoint else None, options or {}, mode, size
    )
    result = predict_images(
        request, [Path(path) for path in paths], Path(out) if out else None, threshold, device, max_value
    )
    result.raise_for_issues()
    return DataFrame([asdict(row) for row in result.rows])
