"""Measure the run-to-run variation of a protocol's scores, and print a `tolerance` for it.

docs/guides/ci.md explains the method. Nothing is written to runs/ or leaderboards/.
"""

import math
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import stdev
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import click
import yaml
from tabulate import tabulate

from harness.cli.options import data_root_option
from harness.config.runtime import RuntimeConfig
from harness.runner.execution import execute_plan
from harness.runner.plan import make_plan
from harness.runner.record_builder import build_record
from harness.workflows.regression.comparison import ScoreKey, index_scores
from harness.workflows.regression.fingerprints import measure_fingerprints

STD_MULTIPLIER = 3
MIN_TOLERANCE = 0.02
DEFAULT_ENVIRONMENT = {"OMP_NUM_THREADS": "1"}
# Two threads, and the kernels that an x86 processor without AVX-512 would get.
AVX2_ENVIRONMENT = {
    "OMP_NUM_THREADS": "2",
    "OMP_WAIT_POLICY": "PASSIVE",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_CBWR": "COMPATIBLE",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENCV_CPU_DISABLE": "AVX512-SKX",
}


def measure_scores(protocol: str, seeds: int, data_root: Path) -> dict[str, Any]:
    plan = make_plan(protocol, [f"seeds={list(range(seeds))}"])
    with TemporaryDirectory() as temp_directory:
        run = execute_plan(plan, data_root, RuntimeConfig("cpu"), runs=Path(temp_directory))
        if any(outcome.failure for outcome in run.outcomes.values()):
            raise click.ClickException("a job failed")
        record, fingerprints = build_record(run), measure_fingerprints(plan, run.data)
    values = {
        key: [seed_score.value for seed_score in row.seeds] if row.seeds else [row.value]
        for key, row in index_scores(record.scores).items()
        if not row.is_trivial_baseline and row.value is not None
    }
    return {"values": values, "fingerprints": fingerprints, "data": record.to_dict()["data"]}


def measure_in_subprocess(environment: dict[str, str], *arguments: Any) -> dict[str, Any]:
    """Call `measure_scores` in a new process, because libraries read `environment` only at import."""
    with patch.dict(os.environ, environment), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure_scores, *arguments).result()


@click.command()
@click.argument("protocol")
@click.option("--seeds", type=click.IntRange(3), default=5, show_default=True, help="Seeds on one thread.")
@click.option("--repeats", type=click.IntRange(1), default=2, show_default=True, help="Seeds on two threads.")
@data_root_option
def main(protocol: str, seeds: int, repeats: int, data_root: Path) -> None:
    tolerance = make_plan(protocol).protocol.tolerance
    default = measure_in_subprocess(DEFAULT_ENVIRONMENT, protocol, seeds, data_root)
    avx2 = measure_in_subprocess(AVX2_ENVIRONMENT, protocol, min(repeats, seeds), data_root)
    values = default["values"]
    groups: dict[tuple[str, str, bool], list[ScoreKey]] = defaultdict(list)
    for key in values:
        guarded = tolerance.get_training_margin(key.detector, key.metric, key.threshold) is not None
        groups[key.detector, key.metric, guarded].append(key)
    rows = []
    margins: dict[str, dict[str, float]] = defaultdict(dict)
    for (label, metric, guarded), keys in sorted(groups.items()):
        seed_std = max(stdev(values[key]) for key in keys)
        pairs = [pair for key in keys for pair in zip(values[key], avx2["values"][key], strict=False)]
        cpu_error = max(abs(first - second) for first, second in pairs)
        # A check compares two runs, and their difference has √2 times the deviation of one.
        margin = (
            math.ceil(100 * max(STD_MULTIPLIER * math.sqrt(2) * seed_std, 2 * cpu_error, MIN_TOLERANCE)) / 100
        )
        if guarded:
            margins[label][metric] = margin
        rows.append([label, metric, guarded, min(map(min, pairs)), seed_std, cpu_error, margin])
    header = ["Detector", "Metric", "Guarded", "Lowest", "SD over seeds", "Threads and kernels", "Tolerance"]
    print(tabulate(rows, header, floatfmt=".4f"), end="\n\n")
    print(f"The data is {'identical' if default['data'] == avx2['data'] else 'DIFFERENT'} in both settings.")
    for label, numbers in default["fingerprints"].items():
        repeated = avx2["fingerprints"][label]
        errors = [
            abs(repeated[name] / value - 1)
            for name, value in numbers.items()
            if isinstance(value, float) and value
        ]
        print(f"The fingerprint of {label} has a relative error of {max(errors, default=math.nan):.1e}.")
    print("\n" + yaml.safe_dump({"tolerance": {"detectors": dict(margins)}}, default_flow_style=None))


if __name__ == "__main__":
    main()
