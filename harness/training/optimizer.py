"""Optimizers and learning-rate schedules."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from harness.config.optimization import OptimizerConfig
from harness.config.training import TrainingConfig
from harness.detector import Detector
from harness.errors import HarnessError
from harness.inference.building import prepare_builder
from harness.inference.checkpoints import skip_pretrained_weights
from harness.inference.registry import DetectorSpec
from harness.training.parameter_groups import create_parameter_groups

_OPTIMIZER_CLASSES = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def create_optimizer(detector: Detector, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Create the optimizer for the trainable parameters. torch's are fused where device and dtype allow."""
    groups = create_parameter_groups(detector, config)
    options: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in config.model_dump().items()
        if key in ("lr", "weight_decay", "betas", "momentum")
    }
    optimizer: torch.optim.Optimizer
    if config.name in _OPTIMIZER_CLASSES:
        weights = [weight for group in groups for weight in group["params"]]
        fused = all(
            weight.device.type in ("cuda", "cpu") and weight.is_floating_point() for weight in weights
        )
        optimizer = _OPTIMIZER_CLASSES[config.name](groups, fused=fused, **options)
    else:
        from timm.optim import create_optimizer_v2  # type: ignore[attr-defined]

        optimizer = create_optimizer_v2(groups, config.name, **options)
        if hasattr(optimizer, "eval"):
            raise HarnessError(
                f"train.optimizer.name: '{config.name}' is schedule-free, and has separate evaluation "
                "weights, which are not supported; use adamw with train.ema"
            )
    set_learning_rate(optimizer, config.lr)
    return optimizer


def check_optimizer(detector: Detector, config: OptimizerConfig) -> None:
    """Raise HarnessError if `config` cannot optimize `detector`. A frozen detector always passes."""
    if any(weight.requires_grad for weight in detector.parameters()):
        try:
            create_optimizer(detector, config)
        except (TypeError, ValueError) as error:
            raise HarnessError(f"train.optimizer: {config.name} rejects its settings: {error}") from error


def check_detector_optimizers(spec: DetectorSpec, configs: Sequence[OptimizerConfig]) -> None:
    """Build the detector without pretrained weights, and call `check_optimizer` for each of `configs`."""
    try:
        with torch.random.fork_rng([]), skip_pretrained_weights():
            detector = prepare_builder(spec.file, spec.options)()
    except Exception:  # it may need those weights; its jobs report any other failure
        return
    for index, config in enumerate(configs):
        if config not in configs[:index]:
            check_optimizer(detector, config)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Set each group's learning rate to `learning_rate` times its `lr_scale`."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get("lr_scale", 1)


def compute_learning_rate(
    training_config: TrainingConfig, val_losses: Sequence[float], epoch_fraction: float = 0.0
) -> float:
    """Return the learning rate of the step that follows `epoch_fraction` of the current epoch.

    `val_losses` has the validation loss of every completed epoch. To add a schedule, declare its name and
    settings in `harness.config.optimization`, and add a case here.
    """
    schedule, peak_lr = training_config.schedule, training_config.optimizer.lr
    completed_epochs = len(val_losses)
    if (position := completed_epochs + epoch_fraction) < schedule.warmup_epochs:
        return peak_lr * position / schedule.warmup_epochs
    elapsed = max((position if schedule.interval == "step" else completed_epochs) - schedule.warmup_epochs, 0)
    duration = training_config.epochs - schedule.warmup_epochs
    match schedule.name:
        case "constant":
            return peak_lr
        case "step":
            return max(peak_lr * schedule.factor ** (completed_epochs // schedule.every), schedule.min_lr)
        case "plateau":
            plateau_count = _count_plateaus(val_losses, schedule.patience)
            return max(peak_lr * schedule.factor**plateau_count, schedule.min_lr)
        case "cosine":
            scale = (1 + math.cos(math.pi * elapsed / duration)) / 2
        case "linear":
            scale = 1 - elapsed / duration
        case "poly":
            scale = (1 - elapsed / duration) ** schedule.power
    return schedule.min_lr + (peak_lr - schedule.min_lr) * scale


def _count_plateaus(losses: Sequence[float], plateau_length: int) -> int:
    best_loss, bad_epoch_count, plateau_count = math.inf, 0, 0
    for loss in losses:
        bad_epoch_count = 0 if loss < best_loss else bad_epoch_count + 1
        best_loss = min(best_loss, loss)
        if bad_epoch_count == plateau_length:
            bad_epoch_count, plateau_count = 0, plateau_count + 1
    return plateau_count
