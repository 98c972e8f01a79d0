"""Measure time and memory of `harness run` and `harness score` as image and pixel counts quadruple."""

import shutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.measurement import Table, print_report
from benchmarks.process_monitor import profile_command
from benchmarks.synthetic_data import write_project, write_samples

_SPLITS = ((18_000, 250, 2_500), (72_000, 1_000, 10_000))  # training, validation and test images
_IMAGE_SIZES, _MAP_SIZES = (33, 66), (64, 128)
_USAGE_COLUMNS = ["Seconds", "CPU-seconds", "ms an image", "Process memory, MB", "Mapped files, MB"]


def create_tables(scale: float = 1) -> list[Table]:
    """Measure each row once, with image counts multiplied by `scale`."""
    splits = [[max(2, round(count * scale)) for count in split] for split in _SPLITS]
    runs = [row for size in _IMAGE_SIZES for row in _measure_runs(splits, size)]
    scores = [row for size in _MAP_SIZES for row in _measure_scoring([test for *_, test in splits], size)]
    return [
        Table(
            "`harness run` from nothing: one epoch of a trivial detector, split by group",
            ["Training images", "Test images", "Size", "Cache, MB", *_USAGE_COLUMNS],
            runs,
        ),
        Table("`harness score --masks`", ["Maps", "Size", "Megapixels", *_USAGE_COLUMNS], scores),
    ]


def _measure_runs(splits: list[list[int]], size: int) -> Iterator[list[object]]:
    with TemporaryDirectory() as temp_directory:
        data, project, image_count = Path(temp_directory, "data"), Path(temp_directory, "project"), 0
        for train, val, test in splits:
            indices = range(image_count, image_count := train + val + test)
            write_samples(data, indices, size, ("images", "masks"))
            write_project(project, data, size, train, val, test)
            usage = _measure_usage(["run", "study.yaml", "--device", "cpu"], project, image_count)
            cache = sum(path.stat().st_size for path in project.glob("runs/cache/*/*.npy"))
            yield [f"{train:,}", f"{test:,}", f"{size}²", cache / 1e6, *usage]
            shutil.rmtree(project)


def _measure_scoring(counts: list[int], size: int) -> Iterator[list[object]]:
    with TemporaryDirectory() as temp_directory:
        for start, count in pairwise([0, *counts]):
            write_samples(Path(temp_directory), range(start, count), size, ("maps", "masks"))
            usage = _measure_usage(["score", "maps", "--masks", "masks"], Path(temp_directory), count)
            yield [f"{count:,}", f"{size}²", count * size**2 / 1e6, *usage]


def _measure_usage(arguments: list[str], directory: Path, image_count: int) -> list[float]:
    timing, memory = profile_command(arguments, directory)
    megabytes = memory.anonymous / 1e6, memory.mapped / 1e6
    return [timing.wall, timing.cpu, 1000 * timing.wall / image_count, *megabytes]


@click.command(help=__doc__)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Scales the image count.")
def main(scale: float) -> None:
    print_report("Scale", create_tables(scale))


if __name__ == "__main__":
    main()
