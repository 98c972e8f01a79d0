"""Compare scoring and data loading speed with IMDLBenCo: python -m benchmarks.imdlbenco PYTHON"""

import json
import os
import subprocess
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

import harness
from benchmarks.measurement import Table, count_cores, format_ratio, print_report, run_isolated, time_function
from benchmarks.synthetic_data import load_pairs, write_maps, write_pairs
from harness.config.evaluation import SweepConfig
from harness.metrics.confusion import Prediction, count_predictions
from harness.metrics.scores import compute_all_scores

MAP_COUNTS = {256: 1024, 1024: 64}  # image size: map count
BATCH_SIZE, IMAGE_SIZE, PAIR_COUNT = 16, 256, 960
AUGMENTATIONS = (["hflip", "vflip"], ["hflip", "vflip", "jpeg 70-100", "blur 3-7"])
TOLERANCE = 1e-4  # IMDLBenCo sums in float32, and breaks ties by index


def run_imdlbenco(python: str, task: str, **options: object) -> dict[str, float]:
    script = Path(__file__).with_name("imdlbenco_worker.py")
    process = subprocess.run(
        [python, "-P", script, task, json.dumps(options)],
        env=os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise click.ClickException(f"The IMDLBenCo worker failed:\n{process.stderr}")
    return dict(json.loads(process.stdout.splitlines()[-1]))


def time_scoring(file: Path, repeats: int) -> tuple[float, float, dict[str, float | None]]:
    """Time a run's scoring, without intervals, and `harness.score`. Also return the scores at 0.5."""
    stored = np.load(file)
    maps, masks = stored["maps"], stored["masks"]
    means: dict[str, float | None] = {}

    def score_predictions() -> None:
        predictions = (Prediction("", *pair, forged=True) for pair in zip(maps, masks, strict=True))
        for result in compute_all_scores(
            count_predictions(predictions, SweepConfig().list_thresholds()), None
        ):
            if result.average == "image" and result.threshold in ("fixed", None):
                means[result.metric] = result.value

    api_seconds = time_function(lambda: harness.score(maps, masks=masks), repeats)
    return time_function(score_predictions, repeats), api_seconds, means


def compare_scoring(python: str, directory: Path, repeats: int) -> Table:
    rows = []
    for size, map_count in MAP_COUNTS.items():
        write_maps(file := directory / "maps.npz", map_count, size)
        reference = run_imdlbenco(python, "scoring", file=str(file), batch_size=BATCH_SIZE, repeats=repeats)
        run_seconds, api_seconds, means = run_isolated(time_scoring, file, repeats)
        for metric in ("f1", "iou", "auc"):
            if abs((means[metric] or 0) - reference[metric]) > TOLERANCE:
                raise click.ClickException(f"{metric} is {means[metric]}, expected {reference[metric]}")
        for mode, seconds in (("in a run", run_seconds), ("harness.score", api_seconds)):
            rates = map_count / reference["seconds"], map_count / seconds
            rows.append([f"{map_count} of {size}×{size}", mode, *rates, format_ratio(rates[1], rates[0])])
    return Table("Scoring, maps a second", ["Maps", "Scored", "IMDLBenCo", "Harness", "Ratio"], rows)


def time_loading(directory: Path, augment: list[str], repeats: int) -> float:
    from harness.data.loader import create_batch_loader
    from harness.inference.device import choose_device, configure_process

    configure_process(device := choose_device("cpu"))
    batches = create_batch_loader(device, load_pairs(directory, IMAGE_SIZE), BATCH_SIZE)
    return time_function(lambda: deque(batches.iterate_shuffled(0, 1, augment), maxlen=0), repeats)


def compare_loading(python: str, directory: Path, repeats: int) -> Table:
    write_pairs(directory, PAIR_COUNT, IMAGE_SIZE)
    rows = []
    for augment in AUGMENTATIONS:
        options = {"root": str(directory), "size": IMAGE_SIZE, "batch": BATCH_SIZE, "augment": augment}
        run_loader = partial(run_imdlbenco, python, "batches", repeats=repeats, **options)
        seconds = min(run_loader(workers=workers)["seconds"] for workers in (0, count_cores()))
        their_rate = PAIR_COUNT / seconds
        our_rate = PAIR_COUNT / run_isolated(time_loading, directory, augment, repeats)
        rows.append([", ".join(augment), their_rate, our_rate, format_ratio(our_rate, their_rate)])
    title = f"Training batches at {IMAGE_SIZE}×{IMAGE_SIZE}, images a second"
    return Table(title, ["Augmentations", "IMDLBenCo", "Harness", "Ratio"], rows)


def create_tables(python: str, repeats: int) -> Iterator[Table]:
    for compare in (compare_scoring, compare_loading):
        with TemporaryDirectory() as directory:
            yield compare(python, Path(directory), repeats)


@click.command()
@click.argument("python", type=click.Path(exists=True, dir_okay=False))
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
def main(python: str, repeats: int) -> None:
    """PYTHON is the interpreter of an environment that has imdlbenco==0.1.45."""
    print_report("Beside IMDLBenCo", create_tables(python, repeats))


if __name__ == "__main__":
    main()
