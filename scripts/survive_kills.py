"""Kill a small protocol at random times, run it again, and compare with an uninterrupted run.

    python scripts/survive_kills.py --kills 100 [--protocol crops]

Each kill uses a new working directory. Runs are forks of this process, to skip the imports, and they save a
checkpoint after every step. The seed fixes the target times; the phase that a kill hits also depends on the
machine's load. The exit status is 1 if any result differs.
"""

import argparse
import gc
import json
import os
import random
import select
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from harness.cli import main as harness
from harness.utils.hashing import hash_file

PROTOCOL = """\
title: Kills
size: 32
data:
  made:
    generate: {count: 48, simple: true}
    split: {train: 0.5, val: 0.25, test: 0.25, by: image}
detectors: [stochastic]
train:
  epochs: 2
  batch: 7
  optimizer: {name: adam, lr: 1e-2}
  schedule: cosine
  augment: [hflip, vflip]
stages:
  first: {train_on: made, test_on: made}
  second: {from: first, train_on: made, test_on: made, attacks: [jpeg 70]}
"""

# Every setting that adds state to a checkpoint, or a random draw to the loader.
CROPS_PROTOCOL = """\
title: Kills
size: 32
data:
  first: {pairs: first/pairs.csv, split: {train: 0.5, val: 0.5}}
  second: {pairs: second/pairs.csv, split: {train: 0.75, val: 0.25}}
  unseen: {generate: {count: 6, simple: true}}
detectors:
  - name: timm-seg
    options: {backbone: test_convnext, pretrained: false, width: 16}
    train: {optimizer: {groups: [{match: "encoder.*", lr_scale: 0.1}]}}
train:
  epochs: 3
  batch: 4
  preprocess: crop
  authentic: true
  samples_per_epoch: 14
  optimizer: {name: adamw, lr: 1e-2, weight_decay: 0.05, decay_norm_and_bias: false, layer_decay: 0.9}
  schedule: {name: cosine, interval: step, warmup_epochs: 2, min_lr: 5e-7}
  clip_grad_norm: 1.0
  ema: 0.9
  early_stopping: {patience: 1}
  precision: fp16
  augment:
    - hflip
    - {name: scale, range: [0.8, 1.2], p: 1}
    - {name: copy-move, p: 0.3}
    - {name: jpeg, range: [70, 100], p: 0.2}
inference: {mode: tile, overlap: 0.25}
stages:
  main: {train_on: {first: 1, second: 1}, val_on: [first], test_on: [unseen]}
"""

DETECTOR = '''\
"""Batch statistics, dropout and a loss that is random in validation too, which resuming must restore."""

import torch
from torch import nn

from harness import Detector


class Stochastic(Detector):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Conv2d(4, 1, 1)
        )

    def forward(self, images):
        return self.layers(images)

    def loss(self, images, masks):
        return super().loss(images + 0.01 * torch.randn_like(images), masks)
'''

PHASES = {
    "generating": ["harness.synthesis.generator._render_dataset"],
    "caching": [
        "harness.data.cache.CacheStore._ensure_cache",
        "harness.data.duplicate_groups._label_duplicate_groups",
    ],
    "training": ["harness.training.trainer.Trainer.run"],
    "saving": [
        "harness.training.checkpoint.Checkpoint.save",
        "harness.runner.job.save_weights",
        "harness.runner.job.Snapshot",
        "harness.runner.job.save_probe",
        "harness.artifacts.job_directory.JobDirectory.mark_finished",
    ],
    "scoring": ["harness.runner.job.count_maps", "harness.runner.execution.compute_baseline_scores"],
    "writing the page": [
        "harness.workflows.experiment.publish_run",
        "harness.workflows.experiment.write_gallery",
    ],
    "in between": [],
}
PHASE_NAMES = list(PHASES)
COMMAND = ["run", "kills.yaml", "--device", "cpu"]
TIMINGS = {"seconds", "images_per_second"}


PROTOCOLS = {"stages": PROTOCOL, "crops": CROPS_PROTOCOL}


def write_pairs(directory: Path, rng: np.random.Generator) -> None:
    """Write a list of 16 noise images of various sizes. All but the last four have a brighter rectangle."""
    directory.mkdir()
    rows = ["image,mask"]
    for index in range(16):
        mask = np.zeros((rng.integers(24, 64), rng.integers(24, 64)), bool)
        mask[index : index + 12, 4:20] = index < 12
        pixels = rng.integers(0, 160, (*mask.shape, 3)) + 90 * mask[..., None]
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
        Image.fromarray(mask).save(directory / f"{index}_gt.png")
        rows.append(f"{index}.png,{f'{index}_gt.png' if mask.any() else 'Negative'}")
    (directory / "pairs.csv").write_text("\n".join(rows) + "\n")


def create_project(directory: Path, protocol: str) -> Path:
    (directory / "detectors").mkdir(parents=True)
    (directory / "detectors" / "stochastic.py").write_text(DETECTOR)
    (directory / "kills.yaml").write_text(PROTOCOLS[protocol])
    for seed, name in enumerate(("first", "second") if protocol == "crops" else ()):
        write_pairs(directory / name, np.random.default_rng(seed))
    return directory


def run_in_process(directory: Path) -> int:
    with chdir(directory), Path("output.txt").open("a") as log, redirect_stdout(log), redirect_stderr(log):
        return int(harness(COMMAND, standalone_mode=False) or 0)


def run_with_phase_reports(directory: Path, pipe: int) -> NoReturn:
    """Run in a fork, writing a byte to the pipe at each change of phase."""
    phase_stack = [PHASE_NAMES.index("in between")]

    def wrap_phase(function: Callable[..., object], phase: int) -> Callable[..., object]:
        def call_and_report(*arguments: object, **options: object) -> object:
            phase_stack.append(phase)
            os.write(pipe, bytes(phase_stack[-1:]))
            try:
                return function(*arguments, **options)
            finally:
                phase_stack.pop()
                os.write(pipe, bytes(phase_stack[-1:]))

        return call_and_report

    try:
        with ExitStack() as stack:
            stack.enter_context(
                patch("harness.training.checkpoint.Checkpoint.is_save_due", lambda self: True)
            )
            for phase, targets in enumerate(PHASES.values()):
                for target in targets:
                    stack.enter_context(patch(target, wrap_phase(resolve_name(target), phase)))
            os.write(pipe, bytes(phase_stack))
            os._exit(run_in_process(directory))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def run_forked(directory: Path, kill: tuple[int, float] | None = None) -> tuple[int, list[tuple[str, float]]]:
    """Return the exit status, and each span's phase and seconds. `kill` is a span's index and a delay."""
    read_pipe, write_pipe = os.pipe()
    sys.stdout.flush()
    if not (child := os.fork()):
        run_with_phase_reports(directory, write_pipe)
    os.close(write_pipe)
    phases, times = list[str](), list[float]()
    deadline: float | None = None
    while True:
        wait = None if deadline is None else max(0.0, deadline - time.monotonic())
        if not select.select([read_pipe], [], [], wait)[0]:
            os.kill(child, signal.SIGKILL)
            deadline = None
        elif byte := os.read(read_pipe, 1):
            phases.append(PHASE_NAMES[byte[0]])
            times.append(time.monotonic())
            if kill and len(phases) == kill[0] + 1:
                deadline = times[-1] + kill[1]
        else:
            break
    os.close(read_pipe)
    seconds = [end - start for start, end in zip(times, [*times[1:], time.monotonic()], strict=True)]
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), list(zip(phases, seconds, strict=True))


def remove_timings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: remove_timings(child) for key, child in value.items() if key not in TIMINGS}
    return list(map(remove_timings, value)) if isinstance(value, list) else value


def read_results(directory: Path) -> dict[str, object]:
    """Return every file's name, with the contents of the record, the weights and the table of scores."""
    results: dict[str, object] = {}
    for path in directory.rglob("*"):
        name = path.relative_to(directory).as_posix()
        if name == "leaderboards/kills.json":
            results[name] = remove_timings(json.loads(path.read_bytes()))
        elif path.suffix == ".safetensors" or name == "leaderboards/kills.csv":
            results[name] = hash_file(path)
        elif path.suffix != ".lock" and not name.startswith("runs/cache/jobs/"):
            results[name] = "exists"
    return results


def list_differences(directory: Path, expected: dict[str, object]) -> list[str]:
    results = read_results(directory)
    return sorted(name for name in results | expected if results.get(name) != expected.get(name))


def sample_kill_times(spans: list[tuple[str, float]], rng: random.Random) -> Iterator[tuple[int, float]]:
    """Yield (span index, delay) for each phase in turn, uniformly distributed within the phase."""
    while True:
        for phase in PHASE_NAMES:
            (span,) = rng.choices(range(len(spans)), [seconds * (name == phase) for name, seconds in spans])
            yield span, rng.uniform(0, spans[span][1])


def run_kill_trials(kills: int, seed: int, root: Path, protocol: str = "stages") -> int:
    """Return how many runs differed."""
    torch.set_num_threads(1)  # a fork has only the thread that made it
    if run_in_process(reference_directory := create_project(root / "reference_directory", protocol)):
        sys.exit((reference_directory / "output.txt").read_text())
    expected = read_results(reference_directory)
    gc.freeze()
    status, spans = run_forked(timed_directory := create_project(root / "timed_directory", protocol))
    if mismatches := list_differences(timed_directory, expected) or status:
        sys.exit(f"two uninterrupted runs differ: {mismatches}")
    kill_counts, failures, kill_times = Counter[str](), 0, sample_kill_times(spans, random.Random(seed))
    while kill_counts.total() < kills:
        with TemporaryDirectory(dir=root) as name:
            status, observed_spans = run_forked(
                directory := create_project(Path(name), protocol), next(kill_times)
            )
            if status == 0:
                continue  # it finished first
            kill_counts[phase := observed_spans[-1][0]] += 1
            rerun_status = run_forked(directory)[0]
            errors = [f"exit statuses {status} and {rerun_status}"] * (
                (status, rerun_status) != (-signal.SIGKILL, 0)
            )
            errors += list_differences(directory, expected)
            failures += bool(errors)
            summary = f"DIFFERS: {', '.join(errors)}" if errors else "same"
            print(f"kill {kill_counts.total()}, {phase}: {summary}")
            if errors:
                print((directory / "output.txt").read_text())
    print(", ".join(f"{phase} {kill_counts[phase]}" for phase in PHASE_NAMES))
    print(f"{kills} kills, {failures} differing; {sum(os.times()[:4]):.0f} CPU-seconds")
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--protocol", choices=PROTOCOLS, default="stages")
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        sys.exit(
            1
            if run_kill_trials(arguments.kills, arguments.seed, Path(temporary_directory), arguments.protocol)
            else 0
        )
