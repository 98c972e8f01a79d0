"""A detector's numerical fingerprint: a few scalars from one batch, independent of CPU and thread count."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from harness.config.optimization import OptimizerConfig
from harness.detector import Detector
from harness.inference.checkpoints import skip_pretrained_weights
from harness.inference.device import seed_everything
from harness.inference.predictor import Predictor, compute_loss, get_mask_logits
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.training.optimizer import create_optimizer

_RANDOM_PERIOD = 65_537  # a prime, so that no two rows of a weight matrix are equal
_ZERO_INIT_RANGE = 0.02


def create_probe_batch(image_size: int = 64) -> tuple[Tensor, Tensor]:
    """Return two images of noise, each with a brighter rectangle, and their masks."""
    masks = torch.zeros(2, 1, image_size, image_size, dtype=torch.float64)
    masks[0, :, 5 : image_size // 2, 9:-3] = masks[1, :, image_size // 3 :, : image_size // 2 + 3] = 1
    noise = np.random.RandomState(0).rand(2, 3, image_size, image_size)  # a stream that NumPy keeps fixed
    return torch.from_numpy(noise) * 0.7 + 0.3 * masks, masks


def compute_probe_values(
    build: Callable[[], Detector], images: Tensor, masks: Tensor, optimizer: OptimizerConfig | None = None
) -> dict[str, float]:
    """Return a new detector's loss, gradient norm and evaluation-mode cross-entropy, in float64 on the CPU.

    With `optimizer`, the cross-entropy is measured after one step.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(_PortableFloat64Mode())  # type: ignore[no-untyped-call]
        seed_everything("fingerprint")
        detector, images, masks = build().double(), images.double(), masks.double()
        values = {}
        if weights := [weight for weight in detector.parameters() if weight.requires_grad]:
            for weight in weights:
                if not weight.any():  # a zero-initialized layer would mask every layer before it
                    torch.nn.init.uniform_(weight, -_ZERO_INIT_RANGE, _ZERO_INIT_RANGE)
            loss = compute_loss(detector.train(), images, masks)
            loss.backward()
            norm = torch.nn.utils.get_total_norm(
                [weight.grad for weight in weights if weight.grad is not None]
            )
            values = {"loss": loss.item(), "gradient norm": norm.item()}
            if optimizer:
                create_optimizer(detector, optimizer).step()
        with torch.no_grad():
            logits = get_mask_logits(Predictor(detector, images.device).run_forward(images))
            return values | {"map cross-entropy": F.binary_cross_entropy_with_logits(logits, masks).item()}


class _PortableFloat64Mode(TorchDispatchMode):
    """Substitutes float64 for float32, and makes random sampling platform-independent and fast."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        aten, kwargs = torch.ops.aten, kwargs or {}
        kwargs = {key: torch.float64 if value is torch.float32 else value for key, value in kwargs.items()}
        if func is aten.bernoulli_.float:  # dropout, which samples with MKL where torch has it
            return args[0].copy_(torch.rand(args[0].shape) < (args[1] if args[1:] else 0.5))
        if (
            func in (aten.uniform_.default, aten.normal_.default)
            and (size := args[0].numel()) > _RANDOM_PERIOD
        ):
            samples = func(args[0].new_empty(_RANDOM_PERIOD), *args[1:], **kwargs)
            return args[0].copy_(samples.repeat(size // _RANDOM_PERIOD + 1)[:size].view(args[0].shape))
        return func(*args, **kwargs)


def compute_numerical_fingerprint(spec: DetectorSpec, file: DetectorFile) -> dict[str, float] | None:
    """Return the fingerprint of `file` with the options of `spec`; None if the detector raises."""
    with suppress(Exception), skip_pretrained_weights():
        return compute_probe_values(
            partial(file.load_class(), **file.validate_options(spec.options)), *create_probe_batch()
        )
    return None
