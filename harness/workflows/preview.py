"""The workflow of `harness data preview`: draw training samples as a job's loader yields them."""

import math
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path

import torch
from torchvision.utils import save_image

from harness.artifacts.job_inputs import Job
from harness.config.catalog import validate_output_path
from harness.data.loader import create_batch_loader
from harness.detector import list_loss_inputs
from harness.errors import HarnessError, format_suggestion
from harness.inference.transform_file import prepare_transforms
from harness.runner.plan import Plan, make_plan
from harness.runner.preparation import prepare_data
from harness.utils.filesystem import write_atomically

_GRID_SPACING = 4  # pixels
_PADDING_GREY = 0.5


def write_preview(
    protocol: str,
    overrides: Sequence[str],
    data_root: Path,
    *,
    output_path: Path | None,
    sample_count: int,
    stage: str | None,
    detector: str | None,
    skip_missing: bool,
) -> tuple[Path, Job]:
    """Write the first `sample_count` samples that a job trains on, each beside its mask, as a PNG grid.

    Return the file and the job: the first that matches `stage` and `detector`, with the first seed.
    """
    if output_path:
        if output_path.suffix.lower() != ".png":
            raise HarnessError(f"--out {output_path}: expected a file name that ends in .png")
        validate_output_path(data_root, output_path)
    plan = make_plan(protocol, overrides, [detector] if detector else [])
    prepare_transforms(_select_job(plan, stage).training_config)  # before any decoding
    data = prepare_data(plan, data_root, skip_missing=skip_missing)
    job = _select_job(data.plan, stage)
    config = job.training_config
    assert config
    if data.plan.missing:  # another job may now be the first
        prepare_transforms(config)
    loader = create_batch_loader(
        torch.device("cpu"),
        data.stages[job.stage].select_training_data(config).train,
        1,
        config=config,
        size=job.inference.size,
        input_names=["valid_masks", *list_loss_inputs(job.spec.file.load_class())],
    )
    batches = (
        batch for epoch in count(1) for batch in loader.iterate_shuffled(job.seed, epoch, config.augment)
    )
    tiles = []
    for images, masks, inputs in islice(batches, sample_count):
        tiles += [images[0], (masks + _PADDING_GREY * (1 - inputs["valid_masks"]))[0].expand(3, -1, -1)]
    batches.close()
    path = output_path.expanduser() if output_path else data.runs / "galleries" / f"{plan.name}-preview.png"
    column_count = 2 * math.ceil(math.sqrt(sample_count / 2))
    with write_atomically(path) as temporary_path:
        save_image(tiles, temporary_path, "png", nrow=column_count, padding=_GRID_SPACING, pad_value=0.8)
    return path, job


def _select_job(plan: Plan, stage: str | None) -> Job:
    jobs = [job for job in plan.jobs if job.training_config]
    if not jobs:
        subject = plan.specs[0].label if plan.is_partial else plan.name
        condition = " without the missing data" if plan.missing else ""
        raise HarnessError(f"{subject} trains nothing{condition}, so it has no training samples to preview")
    if matches := [job for job in jobs if stage in (None, job.stage)]:
        return matches[0]
    stages = dict.fromkeys(job.stage for job in jobs)
    raise HarnessError(f"--stage: no stage named '{stage}' trains; {format_suggestion(stage, stages)}")
