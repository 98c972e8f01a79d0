"""The `train` section of a protocol."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from harness.config.optimization import EarlyStoppingConfig, Epochs, OptimizerConfig, ScheduleConfig
from harness.config.transforms import AugmentList
from harness.config.validation import Settings, optional_field
from harness.utils.limits import MAX_BATCH_SIZE, MAX_FILES

Preprocess = Literal["resize", "crop", "pad"]
Precision = Literal["auto", "bf16", "fp16", "fp32"]


class TrainingConfig(Settings):
    epochs: Epochs = 100
    """The number of training epochs."""
    batch: Annotated[int, Field(gt=0, le=MAX_BATCH_SIZE)] = 16
    """Images per optimizer step. A final batch of one image is dropped, for batch normalization."""
    accumulate: Annotated[int, Field(gt=0)] = 1
    """Micro-batches per batch (gradient accumulation), at most `batch`."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """The optimizer and its hyperparameters."""
    schedule: ScheduleConfig = ScheduleConfig()
    """The learning-rate schedule."""
    preprocess: Preprocess = optional_field("resize")
    """How an image becomes `size`×`size`: `resize` it, take a random `crop`, or `pad` the whole image."""
    antialias: bool = optional_field(True)
    """For `resize`: `false` uses OpenCV's bilinear filter without antialiasing, as IMDLBenCo does."""
    authentic: bool = optional_field(False)
    """Also train and validate on the authentic images of the training and validation splits."""
    samples_per_epoch: Annotated[int, Field(gt=0, le=MAX_FILES)] | None = optional_field(None)
    """The number of samples in an epoch. Default: the number of training images."""
    augment: AugmentList = []
    """Transforms such as `{name: scale, p: 1}`, or flips and attacks as text (`jpeg 50-100`, p 0.5)."""
    select: Literal["loss", "f1", "last"] = "loss"
    """The checkpoint to keep: lowest validation `loss`, highest validation `f1`, or the `last`."""
    clip_grad_norm: Annotated[float, Field(gt=0)] | None = optional_field(None)
    """The maximum L2 norm of all gradients together, at each optimizer step."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = optional_field(None)
    """The decay per step of a moving average of the weights, which is what is validated and kept."""
    early_stopping: EarlyStoppingConfig | None = optional_field(None)
    """Stop when the score of `select` no longer improves. For `last`, that is the validation loss."""
    precision: Precision = optional_field("auto")
    """The autocast type in training. `auto` is `bf16` on a GPU that has it, and otherwise `fp32`."""

    @model_validator(mode="after")
    def _validate_accumulate(self) -> Self:
        if self.accumulate > self.batch:
            raise ValueError(
                f"a batch of {self.batch} cannot be split into {self.accumulate} micro-batches; "
                f"set 'accumulate' to {self.batch}{' or less' * (self.batch > 1)}"
            )
        return self

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        if self.schedule.warmup_epochs > self.epochs:
            raise ValueError(
                f"schedule.warmup_epochs is {self.schedule.warmup_epochs:g}, so the warm-up would not end; "
                f"set it to at most 'epochs', which is {self.epochs}"
            )
        if self.schedule.min_lr > self.optimizer.lr:
            raise ValueError(
                f"schedule.min_lr is {self.schedule.min_lr:g}; "
                f"set it to at most optimizer.lr, which is {self.optimizer.lr:g}"
            )
        return self

    @model_serializer(mode="wrap")
    def _serialize_without_default_accumulation(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit `accumulate: 1`, which released records and job keys lack."""
        return {key: value for key, value in dump(self).items() if (key, value) != ("accumulate", 1)}

    @property
    def has_padding(self) -> bool:
        """Whether `valid_masks` can hold zeros."""
        is_rotated = any(not isinstance(entry, str) and entry.name == "rotation" for entry in self.augment)
        return is_rotated or self.preprocess != "resize"

    @property
    def micro_batch_size(self) -> int:
        """The number of images in a forward pass."""
        return math.ceil(self.batch / self.accumulate)

    def get_micro_batch_sizes(self, image_count: int) -> list[int]:
        """Split a batch of `image_count` images into near-equal sizes; a short batch gets fewer."""
        count = min(self.accumulate, math.ceil(image_count * self.accumulate / self.batch))
        if 2 * self.accumulate <= self.batch:  # batch normalization may rely on at least two images
            count = max(min(count, image_count // 2), 1)
        return [len(range(first, image_count, count)) for first in range(count)]

    def format_summary(self) -> str:
        selections = {"loss": "lowest validation loss", "f1": "best validation F1", "last": "last epoch"}
        parts = [
            f"{self.epochs} epoch{'s' * (self.epochs > 1)}",
            f"batch {self.batch}" + f" in {self.accumulate} micro-batches" * (self.accumulate > 1),
            self.optimizer.format_summary(),
            self.schedule.format_summary(),
        ]
        if self.samples_per_epoch:
            parts[0] += f" of {self.samples_per_epoch:,} samples"
        if self.preprocess != "resize" or not self.antialias:
            parts.append(
                {"resize": "no antialiasing", "crop": "random crops", "pad": "padded"}[self.preprocess]
            )
        if self.authentic:
            parts.append("with authentic images")
        if self.clip_grad_norm:
            parts.append(f"gradient norm clipped to {self.clip_grad_norm:g}")
        if self.ema:
            parts.append(f"EMA {self.ema}")
        if self.precision != "auto":
            parts.append(self.precision)
        if self.early_stopping:
            parts.append(f"early stopping (patience {self.early_stopping.patience})")
        return ", ".join([*parts, *map(str, self.augment), f"keeps {selections[self.select]}"])
