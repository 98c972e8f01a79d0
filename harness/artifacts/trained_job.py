"""Find a finished job and read its metadata, without running its code."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.artifacts.job_directory import JobDirectory, check_job_format
from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.inference import Inference
from harness.errors import HarnessError
from harness.utils.filesystem import read_checksummed_json

_MAX_LISTED_JOBS = 30


@dataclass(frozen=True)
class TrainedJob:
    """The detector takes `size`×`size` images, and flags a pixel whose probability is above `threshold`.

    That threshold is for maps made under `inference`. It is 0.5 unless `is_validated`.
    """

    path: Path
    detector: str
    size: int
    threshold: float
    is_validated: bool
    inference: Inference
    job_directory: JobDirectory = field(repr=False)
    snapshot_metadata: dict[str, Any] = field(repr=False)
    versions: dict[str, str] = field(repr=False)


def read_job(job: str | Path, runs: Path = RUNS) -> TrainedJob:
    """Read a finished job. `job` is its directory, or a prefix of its name or key under `runs`."""
    path = _find_job(Path(job).expanduser(), runs / "jobs").resolve()
    with suppress(OSError):  # a job in a read-only directory can still be used
        acquire_usage_lock(path)
    check_job_format(path)
    try:
        stored = json.loads((path / "job.json").read_bytes())
        settings, snapshot, versions = stored["settings"], stored["detector"], stored["training"]["versions"]
        job_directory = JobDirectory(path, stored["key"], settings)
        name, size = settings["detector"], settings["size"]
        return TrainedJob(
            path, name, size, *job_directory.read_threshold(), job_directory, snapshot, versions
        )
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise HarnessError(
            f"{path}: the job's metadata is corrupt ({error!r}); copy the directory again, or retrain the job"
        ) from error


def read_stored_inference(checkpoint: Path) -> Inference | None:
    """Return the inference settings of a job, if `checkpoint` is its directory or its weights file."""
    directory = checkpoint.parent if checkpoint.name == "weights.safetensors" else checkpoint
    stored = read_checksummed_json(directory / "job.json") if _is_finished(directory) else None
    if (
        not stored
        or not (job_directory := JobDirectory(directory, "", stored["settings"])).threshold_file.exists()
    ):
        return None
    return job_directory.read_threshold()[2]


def _find_job(query: Path, jobs_root: Path) -> Path:
    if _is_finished(query):
        return query
    search_root, prefix = jobs_root if query.parent == Path() else query.parent, query.name
    matches = [
        path
        for path in _list_finished_jobs(search_root)
        if prefix and (path.name.startswith(prefix) or path.name.rpartition("-")[2].startswith(prefix))
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise HarnessError(f"'{query}' matches {len(matches)} jobs; {_format_choices(matches, search_root)}")
    reason = f"'{query}' is neither a job directory nor a prefix of a finished job's name or key"
    for path in (query, search_root / query.name):
        if (path / "job.json").exists():
            check_job_format(path)
            reason = f"{path} has no weights.safetensors"
        elif (path / "log.txt").exists():
            reason = f"{path} has not finished training (see its log.txt); run its protocol again"
    for directory in (query, query / "jobs", search_root, jobs_root):
        if finished_jobs := _list_finished_jobs(directory):
            raise HarnessError(f"{reason}; {_format_choices(finished_jobs, directory)}")
    raise HarnessError(f"{reason}; there is no finished job in {jobs_root}, so train one with 'harness run'")


def _is_finished(path: Path) -> bool:
    return JobDirectory(path, "", {}).is_finished


def _list_finished_jobs(directory: Path) -> list[Path]:
    return [path.parent for path in directory.glob("*/job.json") if _is_finished(path.parent)]


def _format_choices(jobs: list[Path], directory: Path) -> str:
    newest_first = sorted(jobs, key=lambda path: (-(path / "job.json").stat().st_mtime, path.name))
    lines = [str(path) for path in newest_first[:_MAX_LISTED_JOBS]]
    if len(jobs) > _MAX_LISTED_JOBS:
        lines.append(f"and {len(jobs) - _MAX_LISTED_JOBS} more in {directory}")
    return "\n  ".join(["choose from these finished jobs, newest first:", *lines])
