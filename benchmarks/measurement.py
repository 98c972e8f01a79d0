"""Timing, process isolation and Markdown reports for the benchmarks."""

import os
import platform
import re
import sys
import timeit
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from tabulate import tabulate


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def to_markdown(self) -> str:
        cells = [list(map(_format_cell, row)) for row in self.rows]
        return f"## {self.title}\n\n{tabulate(cells, self.header, 'github', disable_numparse=True)}\n"


def _format_cell(value: object) -> str:
    """Format `value`, with three significant digits if it is a float."""
    return f"{float(f'{value:.3g}'):,.10g}" if isinstance(value, float) else str(value)


def format_ratio(numerator: float, denominator: float) -> str:
    return f"{_format_cell(numerator / denominator)}×"


def time_function(function: Callable[[], object], repeats: int) -> float:
    """Return the median wall time in seconds of `repeats` calls of `function`, after one warm-up call."""
    return median(timeit.repeat(function, "gc.enable()", repeat=repeats + 1, number=1)[1:])


def run_isolated[**Arguments, Value](
    function: Callable[Arguments, Value], *arguments: Arguments.args, **options: Arguments.kwargs
) -> Value:
    """Call `function` in a new interpreter, which inherits no allocator state, threads or caches."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def describe_hardware() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = match[1] if (match := re.search(r"model name\s*: (.*)", text)) else platform.processor()
    simd = " with AVX-512" * ("avx512f" in text)
    libraries = ", ".join(f"{package} {version(package)}" for package in ("torch", "timm", "numpy"))
    return f"{count_cores()} cores of {name}{simd}; Python {platform.python_version()}, {libraries}"


def print_report(name: str, tables: Iterable[Table]) -> None:
    print(f"# {name}\n\n{describe_hardware()}\n", flush=True)
    for table in tables:
        print(table.to_markdown(), flush=True)
