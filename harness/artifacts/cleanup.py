"""Measure and remove what is stored under `runs/`."""

import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from harness.artifacts.job_directory import JobDirectory, check_job_format, read_newer_format
from harness.artifacts.record import list_record_paths, read_record
from harness.artifacts.usage_locks import (
    RUNS,
    UsageLock,
    block_new_usage_locks,
    delete_stale_usage_locks,
    list_usage_locks,
)
from harness.config.catalog import list_data_directories, validate_output_directories
from harness.errors import HarnessError, format_suggestion, map_collecting_errors

JOBS = RUNS / "jobs"
_JOB_NAME = re.compile(r".+-seed\d+-[0-9a-f]+")
KINDS = {  # with the effect of removing each
    "jobs": "trained again",
    "cache": "decoded again",
    "generated": "generated again, if its source images still exist",
    "floors": "counted again",
    "splits": "written again by the protocol that made them",
    "galleries": "drawn again",
    "predictions": "deleted until you predict again",
    "tensorboard": "deleted permanently",
    "wandb": "deleted permanently, unless synchronized",
    "replaced": "deleted permanently",
}
GROUPS = ("unused-jobs", "unfinished-jobs")
_TRASH_PREFIX = ".removing-"


@dataclass(frozen=True)
class KindUsage:
    """A `link` is a symbolic link, whose target is neither counted nor removed."""

    kind: str
    bytes: int
    in_use: bool
    link: bool


@dataclass(frozen=True)
class JobUsage:
    name: str
    key: str
    bytes: int
    state: str
    in_use: bool
    leaderboards: list[str]


def measure_kind_usage(usage_locks: list[UsageLock]) -> list[KindUsage]:
    """Measure each kind of output. The kind `other` is all else under `runs/`, and is never removed."""
    paths = [RUNS / kind for kind in KINDS if os.path.lexists(RUNS / kind)]
    rows = [
        KindUsage(path.name, _measure_size(path), bool(_list_users(path, usage_locks)), path.is_symlink())
        for path in paths
    ]
    other_size = sum(_measure_size(path) for path in RUNS.glob("*") if path not in (*paths, RUNS / ".claims"))
    return [*rows, KindUsage("other", other_size, False, False)] if other_size else rows


def measure_job_usage(usage_locks: list[UsageLock]) -> list[JobUsage]:
    """Measure each job directory, and list the leaderboards that refer to it."""
    leaderboards = _index_leaderboards_by_key()
    rows = []
    for job in _list_jobs():
        size, is_in_use = _measure_size(job.path), bool(_list_users(job.path, usage_locks))
        rows.append(JobUsage(job.path.name, job.key, size, _get_state(job), is_in_use, leaderboards[job.key]))
    return rows


def remove_outputs(names: Sequence[str], data_root: Path, *, dry_run: bool = False) -> dict[Path, int]:
    """Remove the kinds, groups or jobs in `names`, and return each path's size in bytes.

    If any name is invalid or in use, nothing is removed.
    """
    validate_output_directories(data_root, RUNS)
    should_delete = RUNS.is_dir() and not dry_run
    with block_new_usage_locks() if should_delete else nullcontext():
        usage_locks = list_usage_locks()
        paths_by_name = map_collecting_errors(names, lambda name: _resolve_name(name, usage_locks))
        selected = {path for paths in paths_by_name.values() for path in paths}
        paths = sorted(path for path in selected if path.parent not in selected)
        map_collecting_errors(paths, lambda path: _check_removable(path, usage_locks, data_root))
        sizes = {path: _measure_size(path) for path in paths}
        if should_delete:
            # Renamed first, so that a killed removal leaves no partial job or cache under its own name.
            for path in paths:
                path.rename(RUNS / f"{_TRASH_PREFIX}{uuid4().hex}")
            for path in list(RUNS.glob(f"{_TRASH_PREFIX}*")):
                _delete_tree(path)
            delete_stale_usage_locks()
    return sizes


def _list_jobs() -> list[JobDirectory]:
    """Return no jobs if `runs/jobs` is a symbolic link, as they are then outside `runs/`."""
    return [
        JobDirectory(path, path.name.rpartition("-")[2], {})
        for path in ([] if JOBS.is_symlink() else sorted(JOBS.glob("[!.]*")))
        if _JOB_NAME.fullmatch(path.name) and (path.is_dir() or path.is_symlink())
    ]


def _get_state(job: JobDirectory) -> str:
    if job_format := read_newer_format(job.path):
        return f"newer format ({job_format})"
    return "finished" if job.is_finished else "unfinished"


def _list_users(path: Path, usage_locks: list[UsageLock]) -> list[str]:
    return sorted({lock.process for lock in usage_locks if lock.overlaps_path(path)})


def _index_leaderboards_by_key() -> dict[str, list[str]]:
    """Raise HarnessError for an unreadable record, whose jobs would otherwise count as unused."""
    leaderboards = defaultdict(list)
    for path in list_record_paths():
        for key in {job.key for job in read_record(path).jobs}:
            leaderboards[key].append(path.stem)
    return leaderboards


def _measure_size(path: Path) -> int:
    with suppress(FileNotFoundError, PermissionError):  # a running process replaces files
        if path.is_symlink() or not path.is_dir():
            return path.lstat().st_size
        return sum(map(_measure_size, path.iterdir()))
    return 0


def _resolve_name(name: str, usage_locks: list[UsageLock]) -> list[Path]:
    """Match `name` against the existing entries. It is never joined to a path, so it cannot leave `runs/`."""
    jobs = _list_jobs()
    if name in GROUPS:
        idle_jobs = [job for job in jobs if not _list_users(job.path, usage_locks)]
        if name == "unfinished-jobs":
            return [job.path for job in idle_jobs if _get_state(job) == "unfinished"]
        used_keys = _index_leaderboards_by_key()
        return [
            job.path
            for job in idle_jobs
            if _get_state(job) == "finished"
            and job.key not in used_keys
            and not job.unpublished_marker.exists()
        ]
    for path in (*(RUNS / kind for kind in KINDS), *(job.path for job in jobs)):
        if Path(name) in (Path(path.name), path, path.absolute()):
            return [path] if os.path.lexists(path) else []
    if paths := [job.path for job in jobs if job.key == name]:
        return paths
    raise HarnessError(
        f"unknown name '{name}': expected a kind, or a job's full name or key as 'harness clean' lists them; "
        f"{format_suggestion(name, [*KINDS, *GROUPS])}"
    )


def _check_removable(path: Path, usage_locks: list[UsageLock], data_root: Path) -> None:
    if users := _list_users(path, usage_locks):
        raise HarnessError(f"{path} is in use by {', '.join(users)}; wait for it to finish, or stop it")
    if path.is_symlink():
        return
    if any(data_path.is_relative_to(path.resolve()) for data_path in list_data_directories(data_root)):
        raise HarnessError(f"{path} contains data of the data root ({data_root}); move that data first")
    for job in _list_jobs():
        if path in (JOBS, job.path):
            check_job_format(job.path)


def _delete_tree(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    for directory, _, _ in os.walk(path):  # a job's copy of a read-only directory is read-only
        if not os.access(directory, os.W_OK):
            Path(directory).chmod(stat.S_IRWXU)
    shutil.rmtree(path)
