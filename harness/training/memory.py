"""Detect out-of-memory errors, free the memory, and suggest a smaller micro-batch."""

import gc
import math
import re
import shlex
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, Self

import torch

from harness.config.training import TrainingConfig
from harness.errors import HarnessError
from harness.inference.memory import is_out_of_memory
from harness.inference.registry import DetectorSpec


class JobDescription(Protocol):
    @property
    def spec(self) -> DetectorSpec: ...
    @property
    def stage(self) -> str: ...
    @property
    def training_config(self) -> TrainingConfig | None: ...
    @property
    def parent(self) -> Self | None: ...


def free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


@contextmanager
def report_out_of_memory(
    job: JobDescription, device: torch.device, *, building: bool = False
) -> Iterator[None]:
    """Convert an out-of-memory error to a HarnessError that names `job` and the setting to change."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # the frames reference the tensors
        free_memory(device)
        hint = "for its weights alone; use a smaller network or another device"
        hint = hint if building else _suggest_accumulation(job)
        raise HarnessError(f"{job} ran out of memory on {device} {hint}") from error


def _suggest_accumulation(job: JobDescription) -> str:
    while not job.training_config:  # a test-only stage uses the batch size of the stage that trained
        if not job.parent:
            return "in evaluation; use a smaller size, or a device with more memory"
        job = job.parent
    config, spec = job.training_config, job.spec
    accumulate = min(2 * config.accumulate, max(config.batch // 2, 1))
    if math.ceil(config.batch / accumulate) >= config.micro_batch_size:
        accumulate = config.batch  # single images come last, as batch normalization may fail on them
    reduced_size = math.ceil(config.batch / accumulate)
    prefix = f"with {config.micro_batch_size} image{'s' * (config.micro_batch_size > 1)} per micro-batch"
    if reduced_size == config.micro_batch_size:
        return f"{prefix}, which accumulation cannot lower; use a smaller size, or a device with more memory"
    stage = "" if re.search("[.=]", job.stage) else f"stages.{job.stage}."  # --set cannot escape . or =
    override = f"{stage}train.accumulate={accumulate}"
    arguments = shlex.join([*(spec.cli_arguments or ("--detector", spec.label)), "--set", override])
    return f"{prefix}; for micro-batches of {reduced_size} in each batch of {config.batch}, use {arguments}"
