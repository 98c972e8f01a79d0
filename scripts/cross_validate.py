"""Compare a protocol's rows without its test images, by cross-validation within training and validation.

Folds are split by image. Each uses its last epoch, so that held-out images do not select the checkpoint.
A fine-tuning stage starts from the first fold of its parent stage.
"""

import io
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import torch
from sklearn.model_selection import KFold
from torch import Tensor

from harness.artifacts.job_inputs import Job
from harness.cli.options import data_root_option, set_option
from harness.config.evaluation import EvaluationConfig
from harness.data.loader import create_batch_loader
from harness.data.subset import Subset
from harness.inference.checkpoints import copy_state_dict
from harness.inference.counting import ScoredMap, count_maps
from harness.inference.device import (
    choose_device,
    configure_process,
    move_to_device,
    seed_everything,
)
from harness.inference.predictor import Predictor
from harness.metrics.scores import compute_best_mean_f1, compute_f1_curve
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from harness.training.trainer import Trainer

Weights = dict[str, Tensor]


def split_folds(pool: Subset, folds: int) -> Iterator[tuple[Subset, Subset]]:
    for indices in KFold(folds, shuffle=True, random_state=0).split(pool.samples):
        train, holdout = (Subset(tuple(pool.samples[index] for index in split)) for split in indices)
        yield train, holdout


def train_fold(
    job: Job, initial_weights: Weights | None, train: Subset, holdout: Subset, device: torch.device
) -> tuple[Weights, list[ScoredMap]]:
    assert job.training_config
    seed_everything(job.seed, "initialisation")
    file, recipe = job.spec.file, job.training_config.model_copy(update={"select": "last"})
    detector = move_to_device(file.load_class()(**file.validate_options(job.spec.options)), device)
    detector.load_state_dict(initial_weights or detector.state_dict())
    # The plateau schedule reads the validation loss, which must not come from held-out images.
    data, val_data = (
        create_batch_loader(device, subset, recipe.batch) for subset in (train, Subset(train.samples[:2]))
    )
    with TemporaryDirectory() as directory, redirect_stderr(io.StringIO()):
        Trainer(detector, recipe, job.seed, data, val_data, float).run(Path(directory))
    maps = Predictor(detector, device).predict_maps(create_batch_loader(device, holdout, recipe.batch))
    return copy_state_dict(detector), list(maps)


@click.command()
@click.argument("protocol")
@click.option("--detector", "detectors", multiple=True, metavar="NAME", help="Only this row. Repeatable.")
@click.option("--folds", type=click.IntRange(2), default=3, show_default=True)
@click.option("--device", metavar="NAME")
@set_option
@data_root_option
def main(
    protocol: str,
    detectors: tuple[str, ...],
    folds: int,
    device: str | None,
    overrides: tuple[str, ...],
    data_root: Path,
) -> None:
    plan = make_plan(protocol, overrides, detectors)
    stages = prepare_data(plan, data_root).stages
    configure_process(torch_device := choose_device(device))
    parents, weights = {job.parent for job in plan.jobs if job.training_config}, dict[Job | None, Weights]()
    for job in (job for job in plan.jobs if job.training_config):
        pool, start = (
            Subset.concatenate([stages[job.stage].train, stages[job.stage].val]),
            time.process_time(),
        )
        splits = list(islice(split_folds(pool, folds), 1 if job in parents else None))
        results = [train_fold(job, weights.get(job.parent), *split, torch_device) for split in splits]
        weights[job] = results[0][0]
        holdout = Subset.concatenate(subset for _, subset in splits)
        counts = count_maps(holdout, chain.from_iterable(maps for _, maps in results), EvaluationConfig())
        click.echo(
            f"{job}: {len(holdout)} held out; best-threshold F1 per image "
            f"{compute_best_mean_f1(counts):.3f}, pooled {compute_f1_curve(counts, 'pooled').max():.3f}; "
            f"{time.process_time() - start:.0f} CPU seconds"
        )


if __name__ == "__main__":
    main()
