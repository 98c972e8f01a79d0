"""Turn gradients into weight updates: loss scaling, gradient clipping and the moving average of weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from harness.config.training import TrainingConfig
from harness.errors import HarnessError

_MIN_LOSS_SCALE = 1e-4  # reached after 30 more overflows than increases


class WeightAverage:
    """The exponential moving average (EMA) of trainable parameters and stored floating-point buffers.

    It equals torch's `AveragedModel` with `use_buffers`, which would also copy the module and its frozen
    parameters. It starts at the weights after the first step. With `decay=None`, it does nothing.
    """

    def __init__(self, detector: nn.Module, decay: float | None) -> None:
        self.detector, self.decay = detector, decay
        self.averages: dict[str, Tensor] = {}
        self.is_applied = False
        stored_names = detector.state_dict().keys() if decay else set()
        self._buffer_names = [  # interpolating an infinity, as in an attention mask, would give NaN
            name
            for name, buffer in detector.named_buffers()
            if name in stored_names and buffer.is_floating_point() and buffer.isfinite().all()
        ]

    @torch.no_grad()
    def update(self) -> None:
        if self.decay is None:
            return
        tensors = self._get_tensors()
        if self.averages:
            averages = [self.averages[name] for name in tensors]
            get_ema_multi_avg_fn(self.decay)(averages, list(tensors.values()), None)
        else:
            self.load_averages(tensors)

    def load_averages(self, averages: dict[str, Tensor]) -> None:
        """Copy `averages` to the device and memory layout of the detector."""
        tensors = self._get_tensors()
        for name, average in averages.items():
            self.averages[name] = torch.empty_like(tensors[name]).copy_(average)

    @contextmanager
    def apply_to_detector(self) -> Iterator[None]:
        """Give the detector the averaged weights in this block. Copying in place keeps CUDA graphs valid."""
        tensors = self._get_tensors() if self.averages else {}
        originals = {name: tensor.clone() for name, tensor in tensors.items()}
        self.is_applied = bool(tensors)
        try:
            for name, tensor in tensors.items():
                tensor.copy_(self.averages[name])
            yield
        finally:
            for name, tensor in tensors.items():
                tensor.copy_(originals[name])
            self.is_applied = False

    def _get_tensors(self) -> dict[str, Tensor]:
        """Return each averaged tensor once, even if tied. A module may have reassigned its buffers."""
        weights = {name: weight for name, weight in self.detector.named_parameters() if weight.requires_grad}
        buffers = {name: self.detector.get_buffer(name) for name in self._buffer_names}
        return {name: tensor.detach() for name, tensor in (weights | buffers).items()}


class WeightUpdater:
    """Holds the gradient scaler and the weight average, and applies them around each optimizer step."""

    def __init__(self, detector: nn.Module, config: TrainingConfig, device: torch.device) -> None:
        self.max_norm = config.clip_grad_norm
        self.scaler = torch.amp.GradScaler(device.type, enabled=config.precision == "fp16")
        self.average = WeightAverage(detector, config.ema)

    def apply_gradients(self, optimizer: torch.optim.Optimizer) -> Tensor | int:
        """Take a step and clear the gradients. Return 1 if an fp16 overflow skipped it, and otherwise 0."""
        skipped: Tensor | int = 0
        if self.max_norm or self.scaler.is_enabled():
            self.scaler.unscale_(optimizer)
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
            if self.max_norm:
                nn.utils.clip_grads_with_norm_(weights, self.max_norm, norm)
            if self.scaler.is_enabled():
                skipped = (~norm.isfinite()).int()
                _initialize_momentum(optimizer)
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        self.average.update()
        return skipped

    def check_loss_scale(self, epoch: int) -> None:
        """Raise HarnessError if gradients overflow at any loss scale, so that no step is taken."""
        if (scale := self.scaler.get_scale()) < _MIN_LOSS_SCALE:
            raise HarnessError(
                f"diverged: fp16 gradients overflowed until the loss scale was {scale:.2g} in epoch {epoch}; "
                "set train.precision to bf16 or fp32, or try a lower train.optimizer.lr"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "averages": self.average.averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state["scaler"])
        self.average.load_averages(state["averages"])


def _initialize_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Zero new momentum buffers, which fused SGD leaves uninitialized if it skips its first step."""
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if group["momentum"] and "momentum_buffer" not in optimizer.state[weight]:
                    optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
