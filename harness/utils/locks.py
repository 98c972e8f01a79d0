"""File locks that processes on one or several machines share.

Only kernel locks are used, because they end with their process. A file system that has none, or whose locks
are known not to exclude other machines, is refused.
"""

import errno
import math
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from harness.errors import HarnessError

ALLOW_LOCAL_LOCKS = "HARNESS_ALLOW_LOCAL_LOCKS"

_MOUNT_TABLE = Path("/proc/self/mountinfo")
_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}
_LOCAL_LOCK_OPTIONS = {"localflock", "local_lock=all", "local_lock=flock"}  # NFS shows `nolock` as `all`
_FIX_HINT = (
    "Work on another file system, make runs/ a symbolic link to one, or ask its administrator to enable "
    "locking between machines (Lustre: mount with 'flock'; NFS: run the lock service, and mount without "
    "'nolock' or 'local_lock')"
)


class LockingError(HarnessError, OSError):
    """The file system cannot lock. It is an OSError too, so that callers treat it as any refused write."""


class LocalLockError(LockingError):
    """The file system's locks do not exclude processes on other machines."""

    def __init__(self, path: Path | str, cause: str) -> None:
        super().__init__(
            f"a lock on {path} does not exclude other machines ({cause}), so two could train the same job. "
            f"{_FIX_HINT}. If only one run uses this directory at a time, set {ALLOW_LOCAL_LOCKS}=1"
        )


class _RecordLockTimeoutError(Timeout):
    """Another machine holds the record lock."""


class _KernelFileLock(FileLock):
    def acquire(self, timeout: float | None = None, *args: Any, **options: Any) -> Any:
        """Acquire as `FileLock` does, but raise `LockingError` if the file system cannot lock."""
        deadline = math.inf if timeout is None or timeout < 0 else time.monotonic() + timeout
        while True:
            try:
                with _explain_unsupported_locks(self.lock_file):
                    return super().acquire(timeout, *args, **options)
            except _RecordLockTimeoutError:
                if not options.get("blocking", self.blocking) or time.monotonic() >= deadline:
                    raise
                time.sleep(0.05)

    def release(self, *args: Any, **options: Any) -> None:
        with _explain_unsupported_locks(self.lock_file):  # a lock service can fail while the lock is held
            super().release(*args, **options)


@contextmanager
def _explain_unsupported_locks(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        raise LockingError(
            f"cannot lock {Path(path).absolute()}: its file system provides no file locks "
            f"({errno.errorcode[error.errno]}: {error.strerror}). {_FIX_HINT}"
        ) from error


def create_file_lock(path: Path | str, *, blocking: bool = True, thread_local: bool = True) -> FileLock:
    """Return an unacquired lock on `path`.

    Acquiring it without blocking raises `filelock.Timeout` if it is held. Any attempt raises `LockingError`
    if the file system cannot lock.
    """
    return _KernelFileLock(
        path,
        blocking=blocking,
        thread_local=thread_local,
        fallback_to_soft=False,  # a marker file outlives a process that is killed on another machine
        on_acquired=lambda descriptor: _exclude_other_machines(descriptor, path),
    )


def is_locked(path: Path) -> bool:
    """Return whether the lock on `path` is held, by this process or another."""
    try:
        with create_file_lock(path, blocking=False):
            return False
    except Timeout:
        return True


def check_locking(*directories: Path) -> None:
    """Raise `LockingError` unless each of `directories`, or its nearest existing parent, supports locks."""
    existing_directories = {
        next(parent for parent in (path, *path.parents) if parent.is_dir())
        for path in map(Path.absolute, directories)
    }
    for directory in sorted(existing_directories):
        probe_path = directory / f".{uuid4().hex}.lock"
        try:
            is_locked(probe_path)
        except LockingError:
            raise
        except OSError:  # a read-only directory is reported by whatever has to write there
            continue
        finally:
            with suppress(OSError):
                probe_path.unlink()


def allows_local_locks() -> bool:
    """Return whether the user accepts locks that exclude only processes on the same machine."""
    return os.environ.get(ALLOW_LOCAL_LOCKS) == "1"


def _exclude_other_machines(descriptor: int, path: Path | str) -> None:
    """Extend the `flock` on `descriptor` to all machines where its mount needs that, or raise."""
    if sys.platform != "linux":
        return
    import fcntl

    file_system_type, mount_options = _read_mount(os.fstat(descriptor).st_dev)
    if (local_options := mount_options & _LOCAL_LOCK_OPTIONS) and not allows_local_locks():
        cause = f"its {file_system_type} file system is mounted with '{min(local_options)}'"
        raise LocalLockError(Path(path).absolute(), cause)
    if file_system_type == "gpfs":  # its `flock` is local to a node, and its record locks are not
        whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)  # released when `descriptor` is closed
        except (BlockingIOError, PermissionError):
            raise _RecordLockTimeoutError(os.fspath(path)) from None


def _read_mount(device: int) -> tuple[str, set[str]]:
    """Return the file system type and the superblock options of `device`; empty ones if it is not listed."""
    lines = os.fsdecode(_MOUNT_TABLE.read_bytes()).split("\n") if _MOUNT_TABLE.exists() else []
    for line in filter(None, lines):
        fields = line.split(" ")
        if fields[2] == f"{os.major(device)}:{os.minor(device)}":
            return fields[fields.index("-") + 1], set(fields[-1].split(","))
    return "", set()
