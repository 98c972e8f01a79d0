"""Channel and spatial attention gates for features of shape (N, C, H, W).

They follow CBAM (Woo et al., ECCV 2018) and FcaNet (Qin et al., ICCV 2021).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.nn.layers import without_autocast

# FcaNet's (vertical, horizontal) frequencies on a 7×7 grid, most useful first.
RANKED_FREQUENCIES = (
    (0, 0), (0, 1), (6, 0), (0, 5), (0, 2), (1, 0), (1, 2), (4, 0),
    (5, 0), (1, 6), (3, 0), (0, 4), (0, 6), (0, 3), (3, 5), (2, 2),
    (4, 6), (6, 3), (3, 3), (5, 3), (5, 5), (2, 1), (6, 1), (5, 2),
    (5, 4), (3, 2), (3, 1), (4, 1), (2, 3), (2, 0), (6, 5), (1, 3),
)  # fmt: skip
_RANKING_GRID_SIZE = 7


def _create_bottleneck_mlp(channels: int, reduction: int, *, bias: bool) -> nn.Sequential:
    width = max(channels // reduction, 1)
    return nn.Sequential(nn.Linear(channels, width, bias), nn.ReLU(), nn.Linear(width, channels, bias))


def _compute_dct_basis(frequencies: Tensor, length: int) -> Tensor:
    """Return one orthonormal DCT-II basis vector per frequency, (len(frequencies), length)."""
    angles = torch.outer(frequencies, torch.arange(length) + 0.5) * (math.pi / length)
    return F.normalize(angles.cos(), dim=1)


def _compose_with_pooling(vectors: Tensor, length: int) -> Tensor:
    """Compose `vectors` with adaptive average pooling, so that they apply to a signal of `length`."""
    impulses = torch.eye(length, dtype=vectors.dtype, device=vectors.device)
    return vectors @ F.adaptive_avg_pool1d(impulses, vectors.shape[1]).T


class FrequencyChannelAttention(nn.Module):
    """FcaNet's gate: each of `frequencies` equal groups of channels is described by one DCT coefficient.

    The coefficients are those of the features average-pooled to `side` × `side`.
    """

    vertical: Tensor
    horizontal: Tensor

    def __init__(self, channels: int, frequencies: int = 16, reduction: int = 16, side: int = 56) -> None:
        super().__init__()
        if not 1 <= frequencies <= len(RANKED_FREQUENCIES) or channels % frequencies:
            raise ValueError(
                f"frequencies must divide channels={channels} and be in [1, {len(RANKED_FREQUENCIES)}], "
                f"got {frequencies}"
            )
        if side < _RANKING_GRID_SIZE:
            raise ValueError(f"side must be at least {_RANKING_GRID_SIZE}, got {side}")
        pairs = torch.tensor(RANKED_FREQUENCIES[:frequencies]) * (side // _RANKING_GRID_SIZE)
        vertical, horizontal = torch.cat([pair.expand(channels // frequencies, 2) for pair in pairs]).T
        self.register_buffer("vertical", _compute_dct_basis(vertical, side), persistent=False)
        self.register_buffer("horizontal", _compute_dct_basis(horizontal, side), persistent=False)
        self.mlp = _create_bottleneck_mlp(channels, reduction, bias=False)

    def coefficients(self, features: Tensor) -> Tensor:
        """Return each channel's DCT coefficient, (N, C). The linear pooling is folded into the basis."""
        with without_autocast(features.device):
            vertical = _compose_with_pooling(self.vertical, features.shape[2])
            horizontal = _compose_with_pooling(self.horizontal, features.shape[3])
        return (features * (vertical[:, :, None] * horizontal[:, None, :])).sum(dim=(2, 3))

    def forward(self, features: Tensor) -> Tensor:
        return features * torch.sigmoid(self.mlp(self.coefficients(features)))[:, :, None, None]


class ChannelAttention(nn.Module):
    """CBAM's channel gate: a shared MLP applied to each channel's mean and maximum, then summed."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.mlp = _create_bottleneck_mlp(channels, reduction, bias=True)

    def forward(self, features: Tensor) -> Tensor:
        scores = self.mlp(features.mean(dim=(2, 3))) + self.mlp(features.amax(dim=(2, 3)))
        return features * torch.sigmoid(scores)[:, :, None, None]


class SpatialAttention(nn.Module):
    """CBAM's spatial gate: a 7×7 convolution over each position's maximum and mean, then batch norm."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)
        self.norm = nn.BatchNorm2d(1)  # With CBAM's momentum, 0.01, the statistics lag behind a short run.

    def forward(self, features: Tensor) -> Tensor:
        pooled = torch.stack([features.amax(dim=1), features.mean(dim=1)], dim=1)
        return features * torch.sigmoid(self.norm(self.conv(pooled)))
