"""Decoded samples at their native resolution, one memory-mapped file each, within a disk budget."""

import math
import mmap
import os
import shutil
import struct
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np

from harness.data.image_io import Rgb
from harness.data.masks import Mask
from harness.errors import HarnessError
from harness.utils.filesystem import remove_partial_files, write_atomically
from harness.utils.locks import create_file_lock
from harness.utils.logging import logger

BUDGET_VARIABLE = "HARNESS_CACHE_GB"
DEFAULT_BUDGET_GB = 50
MIN_FREE_BYTES = 10 * 10**9  # left for checkpoints and other programs

# A file holds the header, the pixels, the mask, the JPEG stream, and the CRC-32 of all those.
_HEADER = struct.Struct("<3Q")  # height, width, and the length of the stream
_CHECKSUM = struct.Struct("<I")
_SUFFIX = ".raw"


class NativeEntry(NamedTuple):
    """`jpeg` is empty if no JPEG stream decodes to `pixels`."""

    pixels: Rgb
    mask: Mask
    jpeg: bytes | memoryview


def read_cache_budget() -> int:
    """Return the disk budget in bytes."""
    text = os.environ.get(BUDGET_VARIABLE) or str(DEFAULT_BUDGET_GB)
    with suppress(ValueError):
        if 0 <= (byte_count := float(text) * 10**9) < math.inf:
            return round(byte_count)
    raise HarnessError(
        f"{BUDGET_VARIABLE} is '{text}'; set it to a number of gigabytes, or to 0 for no cache"
    )


class NativeCache:
    """The entries in `directory`, which threads and processes share. Files are replaced, never modified."""

    def __init__(self, directory: Path, budget: int) -> None:
        self.directory, self.budget = directory, budget
        self._verified: set[tuple[str, int, int]] = set()
        self._pending_keys: set[str] = set()
        self._lock = Lock()
        self._is_writable, self._is_measured = budget > 0, False

    def read_entry(self, key: str) -> NativeEntry | None:
        """Map the entry `key`, if it is intact. Only a process's first read of a file reads all of it."""
        path = self.directory / f"{key}{_SUFFIX}"
        try:
            with path.open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                is_complete = status.st_size > _HEADER.size + _CHECKSUM.size
                data = memoryview(
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_complete else b""
                )
        except OSError:
            return None
        if (identity := (key, status.st_ino, status.st_ctime_ns)) not in self._verified:
            if data[-_CHECKSUM.size :] != _CHECKSUM.pack(zlib.crc32(data[: -_CHECKSUM.size])):
                logger.info(f"{path} is corrupt; decoding its image again")
                with suppress(OSError):
                    path.unlink()
                return None
            self._verified.add(identity)
        height, width, jpeg_length = _HEADER.unpack_from(data)
        mask_offset = _HEADER.size + 3 * height * width
        return NativeEntry(
            np.ndarray((height, width, 3), np.uint8, data, _HEADER.size),
            np.ndarray((height, width), bool, data, mask_offset),
            data[mask_offset + height * width :][:jpeg_length],
        )

    def write_entry(self, key: str, entry: NativeEntry) -> None:
        """Store `entry` if there is space. After the first refusal or failure, nothing more is stored."""
        with self._lock:
            if not self._is_writable or key in self._pending_keys:
                return
            self._pending_keys.add(key)
        arrays = (np.ascontiguousarray(array).data.cast("B") for array in (entry.pixels, entry.mask))
        parts = [_HEADER.pack(*entry.mask.shape, len(entry.jpeg)), *arrays, entry.jpeg]
        try:
            if reason := self._reserve_space(sum(map(len, parts)) + _CHECKSUM.size):
                self._stop_writing(reason)
                return
            # The checksum detects what a power failure leaves, so no fsync is needed.
            with (
                write_atomically(self.directory / f"{key}{_SUFFIX}", fsync=False) as path,
                path.open("wb") as file,
            ):
                checksum = 0
                for part in parts:
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
                file.write(_CHECKSUM.pack(checksum))
        except OSError as error:
            self._stop_writing(f"cannot be written ({error.strerror or error})")
        finally:
            self._pending_keys.discard(key)

    def _reserve_space(self, byte_count: int) -> str | None:
        """Add `byte_count` to the usage that all processes share, or return why it does not fit."""
        self.directory.mkdir(parents=True, exist_ok=True)
        usage_path = self.directory / "usage"
        with self._lock, create_file_lock(self.directory / "usage.lock"):
            usage = None
            with suppress(FileNotFoundError, ValueError):
                usage = int(usage_path.read_bytes()) if self._is_measured else None
            if usage is None:
                usage = self._measure_usage()
            if usage + byte_count > self.budget:
                return f"has reached its budget of {self.budget / 10**9:g} GB ({BUDGET_VARIABLE})"
            if shutil.disk_usage(self.directory).free - byte_count < MIN_FREE_BYTES:
                return f"would leave less than {MIN_FREE_BYTES / 10**9:g} GB of the disk free"
            with usage_path.open("r+b" if usage_path.exists() else "wb") as file:  # truncation forces a flush
                file.write(b"%020d" % (usage + byte_count))
        return None

    def _measure_usage(self) -> int:
        """Count the files, since a killed process can leave a reservation without its file."""
        if not self._is_measured:
            logger.debug(f"caching decoded images in {self.directory}, up to {self.budget / 10**9:g} GB")
        self._is_measured = True
        remove_partial_files(self.directory)
        usage = 0
        for path in self.directory.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                usage += path.stat().st_size
        return usage

    def _stop_writing(self, reason: str) -> None:
        with self._lock:
            was_writable, self._is_writable = self._is_writable, False
        if was_writable:
            logger.info(
                f"{self.directory} {reason}; other images are decoded from their files on every use, "
                "with the same results. 'harness clean cache' empties it"
            )


_get_cache = cache(NativeCache)
_CACHES_LOCK = Lock()


def get_native_cache(root: Path) -> NativeCache:
    """Return this process's cache under `root`, such as runs/cache."""
    with _CACHES_LOCK:
        return _get_cache(root.absolute() / "native-1", read_cache_budget())
