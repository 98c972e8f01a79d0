"""Measure each detector's training and inference throughput and FLOPs: python -m benchmarks.detectors"""

import math
from collections.abc import Iterator
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import torch

import harness
from benchmarks.measurement import Table, print_report, time_function
from benchmarks.synthetic_data import load_pairs, write_pairs
from harness.config.catalog import DETECTORS, list_standalone_detectors
from harness.config.training import TrainingConfig
from harness.data.loader import create_batch_loader
from harness.inference.device import (
    choose_device,
    configure_process,
    describe_device,
    move_to_device,
)
from harness.inference.predictor import Predictor
from harness.inference.profiling import count_flops
from harness.inference.registry import DetectorFile
from harness.training.optimizer import create_optimizer
from harness.training.trainer import Trainer

CPU_BATCH_SIZES, GPU_BATCH_SIZES = {96: 4, 256: 2}, {256: 8, 512: 4}  # image size: batch size


def measure_detector(
    name: str, directory: Path, device_name: str, batch_sizes: dict[int, int], repeats: int
) -> list[float]:
    """Return, per image size: forward GFLOP, training images/s, inference images/s and inference GFLOP/s."""
    configure_process(device := choose_device(device_name))
    option_names = DetectorFile(DETECTORS.find_path(name)).get_option_types()
    options = {"pretrained": False} if "pretrained" in option_names else {}
    detector = move_to_device(harness.create_detector(name, **options), device)
    is_trainable = any(parameter.requires_grad for parameter in detector.parameters())
    optimizer = create_optimizer(detector, TrainingConfig().optimizer) if is_trainable else None
    epochs = count(1)

    def measure_size(size: int, batch_size: int) -> list[float]:
        data = create_batch_loader(device, load_pairs(directory / str(size), size), batch_size)
        train_seconds = math.nan
        if optimizer:
            training = Trainer(detector, TrainingConfig(batch=batch_size), 0, data, data, float)
            train_seconds = time_function(
                lambda: training.train_steps(optimizer, next(epochs), lambda: None).item(), repeats
            )
        infer_seconds = time_function(
            lambda: list(Predictor(detector, data.device).predict_maps(data)), repeats
        )
        rates = len(data.subset) / train_seconds, len(data.subset) / infer_seconds
        gigaflops = count_flops(detector, next(data.iterate_in_order())[0][:1]) / 1e9
        return [gigaflops, *rates, gigaflops * rates[1]]

    return [value for size, batch_size in batch_sizes.items() for value in measure_size(size, batch_size)]


def create_tables(names: list[str], device: str, repeats: int) -> Iterator[Table]:
    batch_sizes = CPU_BATCH_SIZES if device == "cpu" else GPU_BATCH_SIZES
    with TemporaryDirectory() as directory:
        for size, batch_size in batch_sizes.items():
            write_pairs(Path(directory, str(size)), batch_size, size)
        rows = [
            [name, *measure_detector(name, Path(directory), device, batch_sizes, repeats)] for name in names
        ]
    columns = product(batch_sizes, ["GFLOP", "train/s", "infer/s", "infer GFLOP/s"])
    sizes = " and ".join(f"{batch_size} of {size}×{size}" for size, batch_size in batch_sizes.items())
    title = f"Batches of {sizes}, on {describe_device(torch.device(device))}"
    yield Table(title, ["Detector", *(f"{size}: {column}" for size, column in columns)], rows)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(list_standalone_detectors())))
@click.option("--device", default="cpu", show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
def main(names: tuple[str, ...], device: str, repeats: int) -> None:
    print_report("Detectors", create_tables(list(names or list_standalone_detectors()), device, repeats))


if __name__ == "__main__":
    main()
