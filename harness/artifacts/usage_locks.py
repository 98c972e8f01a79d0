"""Usage locks, which protect paths under `runs/` from `harness clean` and end with their process."""

import atexit
import json
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from harness.utils.locks import create_file_lock, is_locked

RUNS = Path("runs")
_LOCK_DIRECTORY = RUNS / ".claims"

_process_locks = ExitStack()
_current_locks = ContextVar("usage_locks", default=_process_locks)

atexit.register(_process_locks.close)


@dataclass(frozen=True)
class UsageLock:
    """The paths that `process` is using, relative to `runs/`."""

    process: str
    relative_paths: list[str]

    def overlaps_path(self, path: Path) -> bool:
        locked_paths = (RUNS / relative_path for relative_path in self.relative_paths)
        return any(locked.is_relative_to(path) or path.is_relative_to(locked) for locked in locked_paths)


@contextmanager
def scope_usage_locks() -> Iterator[None]:
    """Release the usage locks acquired in this block when it ends. Others last until the process exits."""
    with ExitStack() as stack:
        stack.callback(_current_locks.reset, _current_locks.set(stack))
        yield


def acquire_usage_lock(*paths: Path) -> None:
    """Lock those of `paths` that are under `runs/`. Call it before checking that they exist."""
    if relative_paths := sorted(set(filter(None, map(_make_relative, paths)))):
        create_usage_lock(relative_paths)


def create_usage_lock(relative_paths: list[str]) -> Path:
    """Lock `relative_paths` under `runs/`, and return the absolute path of the lock file."""
    metadata_path, exit_stack = _LOCK_DIRECTORY.absolute() / f"{uuid4().hex}.json", _current_locks.get()
    lock_path = metadata_path.with_suffix(".lock")
    with block_new_usage_locks():
        exit_stack.callback(_delete_lock_files, metadata_path)
        exit_stack.enter_context(create_file_lock(lock_path, thread_local=False))
        metadata_path.write_text(json.dumps([f"process {os.getpid()} on {platform.node()}", relative_paths]))
    return lock_path


def block_new_usage_locks() -> FileLock:
    """Return the lock that blocks the creation of usage locks while it is held."""
    _LOCK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return create_file_lock(_LOCK_DIRECTORY / "gate")


def list_usage_locks() -> list[UsageLock]:
    """Return the usage locks that are held. The list is complete only while new ones are blocked."""
    usage_locks = []
    for file in filter(_is_held, _LOCK_DIRECTORY.glob("*.json")):
        with suppress(FileNotFoundError, ValueError):  # it has just ended, or is being written
            usage_locks.append(UsageLock(*json.loads(file.read_bytes())))
    return usage_locks


def delete_stale_usage_locks() -> None:
    """Delete the lock files of processes that have exited. The caller blocks new usage locks."""
    for lock in _LOCK_DIRECTORY.glob("*.lock"):
        if not _is_held(lock):
            _delete_lock_files(lock)


def _make_relative(path: Path) -> str | None:
    for inner, outer in ((path, RUNS), (path.resolve(), RUNS.resolve())):
        if inner.is_relative_to(outer) and ".." not in inner.parts:
            return inner.relative_to(outer).as_posix()
    return None


def _is_held(file: Path) -> bool:
    try:
        return is_locked(file.with_suffix(".lock"))
    except OSError:  # another user's lock, or a file system that cannot lock
        return True


def _delete_lock_files(file: Path) -> None:
    for suffix in (".json", ".lock"):
        with suppress(OSError):
            file.with_suffix(suffix).unlink()
