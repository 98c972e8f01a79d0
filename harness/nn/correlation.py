"""Self-correlation of feature maps, for copy-move detectors."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.nn.cpu_convs import in_cpu_float32
from harness.nn.layers import at_least_float32, without_autocast

# A network's internal image size. The number of position pairs grows with its fourth power.
WorkingSize = Literal[32, 64, 128, 256]

_MIN_STD = 1e-4


def self_correlation(features: Tensor) -> Tensor:
    """Compute Pearson correlation over the channels of (N, C, H, W) for all position pairs, (N, HW, HW).

    Autocast is disabled: half precision cannot separate an exact copy from a near match.
    """
    with without_autocast(features.device):
        vectors = at_least_float32(features).flatten(2)
        centred = vectors - vectors.mean(dim=1, keepdim=True)
        unit_vectors = F.normalize(centred, dim=1, eps=_MIN_STD * math.sqrt(features.shape[1]))
        return unit_vectors.mT @ unit_vectors


def correlation_percentiles(features: Tensor, count: int) -> Tensor:
    """Sample each position's descending correlations at `count` evenly spaced ranks, (N, count, H, W)."""
    correlations = self_correlation(features)
    order = _argsort_descending(correlations.detach())
    # Rank 0 is the position's match with itself.
    ranks = torch.linspace(1, order.shape[2] - 1, count, device=order.device).round().long()
    return correlations.gather(2, order.index_select(2, ranks)).mT.reshape(-1, count, *features.shape[2:])


def _argsort_descending(values: Tensor) -> Tensor:
    if in_cpu_float32(values):  # NumPy sorts with vector instructions, and torch does not.
        return torch.from_numpy((-values).numpy().argsort())
    return values.argsort(descending=True)
