"""The cost of a detector's forward pass."""

import time
from contextlib import nullcontext
from statistics import median

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from harness.detector import Detector
from harness.inference.precision import enforce_float32
from harness.inference.predictor import Predictor

_MAX_TIMED_PASSES, _MAX_TIMED_SECONDS = 7, 2.0


@enforce_float32()
def count_flops(detector: Detector, image: Tensor, *, keep_activations: bool = True) -> int:
    """Count the FLOPs of convolutions and matrix products for `image`, (1, 3, H, W); 2 per multiply-add.

    Without `keep_activations`, it needs no more memory than inference, but `forward` cannot use autograd.
    """
    # The counter misses fused attention and LSTM kernels, and tracks modules through their gradients.
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None),
        torch.backends.cudnn.flags(enabled=False, allow_tf32=False),
        torch.enable_grad(),
        nullcontext() if keep_activations else saved_tensors_hooks(lambda _: None, lambda _: image),
        FlopCounterMode(display=False) as counter,
    ):
        Predictor(detector, image.device).run_forward(image)
    return int(counter.get_total_flops())


def measure_throughput(detector: Detector, images: Tensor) -> float:
    """Return the median images per second over several passes of `images`, after one warm-up pass."""
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) <= _MAX_TIMED_PASSES and sum(seconds) < _MAX_TIMED_SECONDS):
        start_time = time.perf_counter()
        Predictor(detector, images.device).predict_logits(images).cpu()  # the copy synchronizes the device
        seconds.append(time.perf_counter() - start_time)
    return len(images) / median(seconds[1:])
