"""Time training epochs of the papers' networks against a baseline: python -m benchmarks.training"""

import io
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import harness
from benchmarks import baseline
from benchmarks.measurement import Table, format_ratio, print_report, run_isolated, time_function
from benchmarks.synthetic_data import load_pairs, write_pairs
from harness.config.evaluation import EvaluationConfig
from harness.config.training import TrainingConfig
from harness.data.loader import create_batch_loader
from harness.detector import Detector
from harness.inference.counting import count_maps
from harness.inference.device import (
    choose_device,
    configure_process,
    describe_device,
    move_to_device,
)
from harness.inference.predictor import Predictor, compute_loss
from harness.metrics.scores import compute_best_mean_f1
from harness.training.trainer import Trainer

IMAGE_SIZE = 256
TRAIN_PER_VAL = 40  # as in both papers, or nearly


@dataclass(frozen=True)
class Case:
    title: str
    name: str
    batch: int
    steps: int
    augment: list[str]

    @property
    def image_count(self) -> int:
        return self.batch * self.steps

    def create_detector(self) -> Detector:
        options = {"pretrained": False} if self.name == "tripinet" else {}
        return harness.create_detector(self.name, **options)


_MPIF_NET = partial(Case, "MPIF-Net", "mpif-net", augment=[])
_TRIPINET = partial(Case, "TriPINet VGG-16", "tripinet", augment=["hflip", "vflip"])
CPU_CASES = [_MPIF_NET(8, 5), _TRIPINET(4, 3)]
GPU_CASES = [_MPIF_NET(24, 40), _TRIPINET(16, 25)]  # the papers' batch sizes


def time_epochs(case: Case, directory: Path, epochs: int, device_name: str, *, compiled: bool) -> list[float]:
    """Train with checkpointing, and return timestamps at the start and after each epoch's validation."""
    configure_process(device := choose_device(device_name))
    detector = move_to_device(case.create_detector(), device)
    train = create_batch_loader(device, load_pairs(directory / "train", IMAGE_SIZE), case.batch)
    val = create_batch_loader(device, load_pairs(directory / "val", IMAGE_SIZE), case.batch)
    timestamps = [time.perf_counter()]

    def compute_val_f1() -> float:
        f1 = compute_best_mean_f1(
            count_maps(val.subset, Predictor(detector, val.device).predict_maps(val), EvaluationConfig())
        )
        timestamps.append(time.perf_counter())
        return f1

    recipe = TrainingConfig(epochs=epochs, batch=case.batch, augment=[*case.augment])
    with TemporaryDirectory() as job, redirect_stderr(io.StringIO()):
        Trainer(detector, recipe, 0, train, val, compute_val_f1, compiled=compiled).run(Path(job))
    return timestamps


def count_training_flops(case: Case) -> int:
    """Count the FLOPs of one image's forward and backward pass, with direct convolutions."""
    detector = case.create_detector().to("meta").train()
    with FlopCounterMode(display=False) as counter:
        images = torch.empty(2, 3, IMAGE_SIZE, IMAGE_SIZE, device="meta")
        compute_loss(detector, images, torch.empty_like(images[:, :1])).backward()
    return int(counter.get_total_flops()) // 2


def measure_peak_rates() -> tuple[float, float]:
    """Measure float32 CPU GFLOP/s of a large matrix product and of a large 3×3 convolution."""
    configure_process(torch.device("cpu"))
    matrix, maps, kernel = torch.rand(3072, 3072), torch.rand(8, 256, 64, 64), torch.rand(256, 256, 3, 3)
    product = 2 * len(matrix) ** 3 / time_function(lambda: matrix @ matrix, 7)
    convolution = 2 * maps.numel() * 256 * 9 / time_function(lambda: F.conv2d(maps, kernel, padding=1), 7)
    return product / 1e9, convolution / 1e9


def measure_case(case: Case, device: str, repeats: int, *, compiled: bool) -> Table:
    """Time each implementation of `case`. The first epoch is warm-up and compilation."""
    with TemporaryDirectory() as temp_directory:
        directory, epochs = Path(temp_directory), repeats + 1
        write_pairs(directory / "train", case.image_count, IMAGE_SIZE)
        write_pairs(directory / "val", max(1, case.image_count // TRAIN_PER_VAL), IMAGE_SIZE)
        arguments = case.name, directory, case.batch, case.augment, epochs, device
        run_baseline = partial(baseline.time_epochs, *arguments)
        run_harness = partial(time_epochs, case, directory, epochs, device)
        variants = {"plain": partial(run_baseline, bf16=False)}
        variants |= {"plain, bf16": partial(run_baseline, bf16=True)} if device != "cpu" else {}
        baselines = list(variants)
        variants["harness"] = partial(run_harness, compiled=False)
        variants |= {"harness, compiled": partial(run_harness, compiled=True)} if compiled else {}
        seconds, rates = {}, {}
        for variant, function in variants.items():  # print immediately: a later variant may fail or time out
            seconds[variant] = [b - a for a, b in pairwise(run_isolated(function))]
            rates[variant] = case.image_count / median(seconds[variant][1:])
            click.echo(f"{case.title}, {variant}: {rates[variant]:.3g} images/s", err=True)
    flops, rows = count_training_flops(case), []
    for variant, rate in rates.items():
        ratios = [format_ratio(rate, rates[name]) for name in baselines]
        rows.append([variant, rate, *ratios, rate * flops / 1e9, seconds[variant][0]])
    return Table(
        f"{case.title}, {case.steps} batches of {case.batch} on {describe_device(choose_device(device))}",
        ["Side", "Images/s", *(f"Against {name}" for name in baselines), "Nominal GFLOP/s", "First epoch, s"],
        rows,
    )


def create_tables(device: str, repeats: int, names: tuple[str, ...], *, compiled: bool) -> Iterator[Table]:
    for case in CPU_CASES if device == "cpu" else GPU_CASES:
        if case.name in (names or [case.name]):
            yield measure_case(case, device, repeats, compiled=compiled or device != "cpu")
    if device == "cpu":
        rates = run_isolated(measure_peak_rates)
        yield Table("This CPU, GFLOP/s", ["Matrix product", "Convolution"], [rates])


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(baseline.NETWORKS)))
@click.option("--device", default="cpu", show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--compiled", is_flag=True, help="On the CPU too, add a compiled variant.")
def main(names: tuple[str, ...], device: str, repeats: int, compiled: bool) -> None:
    print_report("Training", create_tables(device, repeats, names, compiled=compiled))


if __name__ == "__main__":
    main()
