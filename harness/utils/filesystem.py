"""Atomic writes, checksummed files, cached digests, and the detection of corrupt files and disk errors."""

import errno
import hashlib
import json
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import Any
from zipfile import ZipFile

from harness.utils.hashing import hash_file, hash_json
from harness.utils.locks import LockingError

_HOST_HASH = hashlib.sha256(platform.node().encode()).hexdigest()[:8]
_TEMPORARY_NAME = re.compile(r"\.(\d{1,9})-([0-9a-f]{8})-partial-.+")  # pid, host hash, file name
_MAX_WRITE_SECONDS = 24 * 3600
_DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def make_slug(text: str) -> str:
    """Convert `text` to at most 48 characters that are valid in a file name on every platform."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:48].strip("-") or "x"


@contextmanager
def write_atomically(path: Path, *, fsync: bool = True) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds.

    With `fsync`, either the old or the new file survives a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.getpid()}-{_HOST_HASH}-partial-{path.name}")
    try:
        with attach_filename_to_error(path, temporary_path):
            yield temporary_path
            if fsync:
                sync_to_disk(temporary_path)
            temporary_path.replace(path)
            if fsync:
                sync_to_disk(path.parent)
    finally:
        with suppress(OSError):  # must not mask the original error
            temporary_path.unlink()


@contextmanager
def attach_filename_to_error(path: Path, temporary_path: Path | None = None) -> Iterator[None]:
    """Set `path` as the filename of an OSError that has none, or that names `temporary_path`."""
    try:
        yield
    except OSError as error:
        if error.errno and str(error.filename) in ("None", str(temporary_path)):
            error.filename = str(path)
        raise


def sync_to_disk(path: Path) -> None:
    """Flush the file or directory `path` to disk."""
    is_directory = path.is_dir()
    with (
        suppress(OSError) if is_directory else attach_filename_to_error(path)
    ):  # not every file system can sync a directory
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_partial_files(directory: Path, *, locked: bool = False) -> None:
    """Remove the temporary files of killed writers under `directory`; all, if the caller has it `locked`."""
    for path in directory.rglob(".[0-9]*"):
        if match := _TEMPORARY_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):  # its writer has just finished
                is_orphaned = match[2] == _HOST_HASH and _has_exited(int(match[1]))
                if locked or is_orphaned or time.time() - path.stat().st_mtime > _MAX_WRITE_SECONDS:
                    path.unlink()


def _has_exited(pid: int) -> bool:
    try:
        if os.name == "posix":  # signal 0 only tests for existence
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


class CorruptFileError(OSError):
    """A stored file failed its integrity check when it was read."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is corrupt and was not used; 'harness run' recreates it")


def describe_disk_error(error: Exception, output_directory: Path) -> str | None:
    """Return a message if `error` is a file system failure, such as a full disk, else None."""
    if isinstance(error, CorruptFileError | LockingError):
        return str(error)
    if not isinstance(error, OSError):
        return None
    path = str(error.filename or output_directory)
    is_output = bool(error.filename) and Path(path).resolve().is_relative_to(output_directory.resolve())
    if error.errno in _DISK_FULL_ERRNOS:
        hint = "Free disk space ('harness clean' shows the usage of runs/)"
    elif error.errno == errno.EROFS or (isinstance(error, PermissionError) and is_output):
        hint = "Make it writable, or work in another directory"
    else:
        return None
    return f"cannot write {path}: {error.strerror}. {hint}; the same command then resumes."


def format_checksummed_json(value: object, indent: int | None = 2) -> str:
    """Serialize `value` as a JSON object with an added `checksum` field.

    A mapping's fields are stored at the top level, and any other value under the single field `value`.
    """
    checksum = hash_json(json.loads(json.dumps(value)))  # of the value as it will be read
    if not isinstance(value, dict) or "checksum" in value or value.keys() == {"value"}:
        value = {"value": value}
    return json.dumps(value | {"checksum": checksum}, indent=indent) + "\n"


def write_checksummed_json(path: Path, value: object, indent: int | None = None) -> None:
    """Atomically write the JSON `value` and its checksum to `path`."""
    write_text(path, format_checksummed_json(value, indent))


def read_checksummed_json(path: Path) -> Any:
    """Return the value in the checksummed JSON file `path`, or None if it is missing or corrupt."""
    try:
        fields = dict(json.loads(path.read_bytes()))
        checksum = fields.pop("checksum")
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    value = fields["value"] if fields.keys() == {"value"} else fields
    return value if checksum == hash_json(value) else None


def is_intact_archive(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            with ZipFile(file) as archive:
                # The harness writes no comments: a corrupt comment length hides the following entries.
                return not any(entry.comment for entry in archive.infolist()) and archive.testzip() is None
        except Exception:  # zipfile raises many exception types on arbitrary bytes
            return False


def get_cached_digests(paths: Iterable[Path], cache_directory: Path) -> dict[Path, str]:
    """Return the SHA-256 digest of each of `paths`; "" for an unreadable file, which decoding reports."""
    return _compute_cached(paths, cache_directory / "digests.json", hash_file)


def find_corrupt_files(
    paths: Iterable[Path], cache_path: Path, is_intact: Callable[[Path], bool]
) -> list[Path]:
    """Return the existing `paths` that fail `is_intact`. A file is read again only after it changes."""
    results = _compute_cached(paths, cache_path, lambda path: "whole" if is_intact(path) else "damaged")
    return [path for path, result in results.items() if result == "damaged"]


def _compute_cached(
    paths: Iterable[Path], cache_path: Path, compute: Callable[[Path], str]
) -> dict[Path, str]:
    """Return `compute(path)` for each of `paths`, cached in the file `cache_path`."""
    cache: dict[str, list[str]] = read_checksummed_json(cache_path) or {}
    results, is_modified = {}, False
    for path in paths:
        key = str(path.absolute())
        try:
            stat = path.stat()
            stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
            if cache.get(key, [None])[0] != stamp:
                cache[key], is_modified = [stamp, compute(path) if S_ISREG(stat.st_mode) else ""], True
            results[path] = cache[key][1]
        except OSError:
            results[path] = ""
    if is_modified:
        write_checksummed_json(cache_path, cache)
    return results
