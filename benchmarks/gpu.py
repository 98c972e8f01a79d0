"""Run all GPU checks and benchmarks, offline and in under ten minutes: python -m benchmarks.gpu"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import click

from benchmarks.measurement import count_cores, describe_hardware, run_isolated
from harness.config.catalog import list_standalone_detectors
from harness.errors import HarnessError

ROOT = Path(__file__).parents[1]
PARTS = ("checks", "mpif-net", "tripinet", "detectors")
_TIME_FRACTIONS = dict(
    zip(PARTS, (0.35, 0.45, 0.8, 1.0), strict=True)
)  # maximum fraction of the remaining time
_CORES_PER_SHARD = 3


@dataclass(frozen=True)
class Result:
    command: list[str]
    status: str
    seconds: float
    output: str

    def to_markdown(self) -> str:
        heading = f"## {self.status} after {self.seconds:.0f} s: `python {' '.join(self.command)}`"
        return f"{heading}\n\n````\n{self.output.strip()}\n````\n"


def run_commands(commands: list[list[str]], timeout: float) -> list[Result]:
    """Run Python concurrently with each argument list. A command that times out keeps its partial output."""
    start, threads = time.monotonic(), max(1, count_cores() // len(commands))
    with ExitStack() as stack:
        logs = [stack.enter_context(TemporaryFile("w+", errors="replace")) for _ in commands]
        contexts = [_start_process(*pair, threads) for pair in zip(commands, logs, strict=True)]
        processes = list(map(stack.enter_context, contexts))
        results = []
        for command, process, log in zip(commands, processes, logs, strict=True):
            try:
                status = "FAILED" if process.wait(max(start + timeout - time.monotonic(), 0)) else "Passed"
            except subprocess.TimeoutExpired:
                status = "TIMEOUT"
            log.seek(0)
            results.append(Result(command, status, time.monotonic() - start, log.read()))
    return results


@contextmanager
def _start_process(command: list[str], log: IO[str], threads: int) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command`, and kill its process group on exit from the context."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(
        [sys.executable, *command], cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def list_commands(part: str, device: str) -> list[list[str]]:
    """List the concurrent commands of `part`. A benchmark always runs alone."""
    if part == "detectors":
        return [["-m", "benchmarks.detectors", "--device", device]]
    if part != "checks":
        return [["-m", "benchmarks.training", part, "--device", device]]
    names, shard_count = (
        list(list_standalone_detectors()),
        min(4, max(1, count_cores() // _CORES_PER_SHARD - 1)),
    )
    verify = ["-m", "harness", "verify", "--device", device, "--option", "pretrained=false"]
    # Collect only these files: others import extras that an offline machine may lack.
    files = [path for path in sorted(ROOT.glob("tests/*/test_*.py")) if b"mark.cuda" in path.read_bytes()]
    test_paths = [path.relative_to(ROOT).as_posix() for path in files]
    tests = ["-m", "pytest", "-m", "cuda", "-v", "--tb=short", *test_paths]
    return [tests, *([*verify, *names[first::shard_count]] for first in range(shard_count))]


def run_parts(parts: tuple[str, ...], device: str, deadline: float) -> Iterator[Result]:
    for part in parts:
        fraction = 1 if part == parts[-1] else _TIME_FRACTIONS[part]
        yield from run_commands(list_commands(part, device), fraction * (deadline - time.monotonic()))


def get_device_description(device: str) -> str:
    from harness.inference.device import choose_device, describe_device

    return describe_device(choose_device(device))


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default="runs/gpu.md", show_default=True
)
@click.option("--seconds", type=click.IntRange(10), default=570, show_default=True, help="Overall timeout.")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="Use cpu for a dry run.")
def main(parts: tuple[str, ...], out: Path, seconds: int, device: str) -> None:
    """Exit with 1 if a part failed or timed out. Pass that part alone to give it the whole timeout."""
    deadline = time.monotonic() + seconds
    try:
        sections = [f"# {run_isolated(get_device_description, device)}\n\n{describe_hardware()}\n"]
    except HarnessError as error:
        raise click.UsageError(str(error)) from error
    out.parent.mkdir(parents=True, exist_ok=True)
    passed = True
    for result in run_parts(parts or PARTS, device, deadline):
        sections.append(result.to_markdown())
        out.write_text("\n".join(sections), encoding="utf-8")
        click.echo(sections[-1].splitlines()[0].removeprefix("## "))
        passed &= result.status == "Passed"
    click.echo(f"Results: {out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
