"""Recognize out-of-memory errors, and make Linux report them instead of killing the process."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

# MPS, the CPU's allocator and CUDA's libraries raise a bare RuntimeError.
_OUT_OF_MEMORY = re.compile(
    "out of memory|Invalid buffer size|DefaultCPUAllocator|STATUS_ALLOC_FAILED|std::bad_alloc"
)
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, which is empty in version 2: the file of the limit, and the key of unreclaimable memory.
_CGROUP_KEYS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
_USABLE_FRACTION = 0.95  # the rest is left for page tables and the page cache


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


@contextmanager
def limit_to_available_memory() -> Iterator[None]:
    """On Linux, which overcommits, make an allocation fail if it exceeds the memory that is available."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    limit = 1024 * _read_field(Path("/proc/self/status"), "VmData") + measure_available_memory()
    if soft_limit == resource.RLIM_INFINITY or limit < soft_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


def release_free_memory() -> None:
    """Return glibc's free pages to the kernel. Its heap fragments when tensor sizes vary between images."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def measure_available_memory() -> int:
    """Return the bytes that this Linux process can still use, within any limit of a container or Slurm."""
    sizes = [1024 * sum(_read_field(Path("/proc/meminfo"), key) for key in ("MemAvailable", "SwapFree"))]
    for controller, group in re.findall(
        r"^\d+:(memory|):/(.*)$", Path("/proc/self/cgroup").read_text(), re.M
    ):
        limit_name, usage_key = _CGROUP_KEYS[controller]
        for directory in (_CGROUP_ROOT / controller / path for path in (group, *Path(group).parents)):
            with suppress(OSError, ValueError):  # no such controller, or the limit is "max"
                usage = _read_field(directory / "memory.stat", usage_key)
                sizes.append(int((directory / limit_name).read_text()) - usage)
    return int(_USABLE_FRACTION * max(min(sizes), 0))


def _read_field(path: Path, key: str) -> int:
    match = re.search(rf"^{key}:?\s+(\d+)", path.read_text(), re.M)
    return int(match[1]) if match else 0
