"""Run `harness` in a subprocess, and measure its time, memory and opened files."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_POLL_INTERVAL = 0.05
_PROBE = """\
import json, sys
opened = set()
sys.addaudithook(lambda event, arguments: event == "open" and opened.add(str(arguments[0])))
from harness.cli import main
main(sys.argv[1:], standalone_mode=False)
images = sum(path.endswith((".jpg", ".png", ".npy")) for path in list(opened))
print(json.dumps(["torch" in sys.modules, images]))
"""


@dataclass(frozen=True)
class Timing:
    """Wall time and CPU time in seconds. `cpu` includes all threads and child processes."""

    wall: float
    cpu: float


@dataclass(frozen=True)
class PeakMemory:
    """Peak bytes, including child processes. `mapped` pages are file-backed, so the kernel can evict them."""

    anonymous: int
    mapped: int


def time_command(arguments: Sequence[str], directory: Path) -> Timing:
    wall, cpu = time.perf_counter(), _get_children_cpu_time()
    _run_python(["-m", "harness", *arguments], directory)
    return Timing(time.perf_counter() - wall, _get_children_cpu_time() - cpu)


def profile_command(arguments: Sequence[str], directory: Path) -> tuple[Timing, PeakMemory]:
    """Measure time and peak memory, on Linux only. A peak shorter than `_POLL_INTERVAL` can be missed."""
    existing, anonymous, mapped = set(psutil.Process().children(recursive=True)), 0, 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(time_command, arguments, directory)
        while wait([future], _POLL_INTERVAL).not_done:
            with suppress(psutil.NoSuchProcess):
                children = set(psutil.Process().children(recursive=True)) - existing
                usages = [process.memory_info() for process in children]
                anonymous = max(anonymous, sum(usage.rss - usage.shared for usage in usages))
                mapped = max(mapped, sum(usage.shared for usage in usages))
    return future.result(), PeakMemory(anonymous, mapped)


def probe_command(arguments: Sequence[str], directory: Path) -> tuple[bool, int]:
    """Return whether the command imported torch, and how many image or cache files it opened."""
    output = _run_python(["-c", _PROBE, *arguments], directory)
    imports_torch, image_count = json.loads(output.splitlines()[-1])
    return imports_torch, image_count


def _run_python(arguments: Sequence[str], directory: Path) -> str:
    process = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{' '.join(arguments[2:])} exited with {process.returncode}:\n{process.stderr}")
    return process.stdout


def _get_children_cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
