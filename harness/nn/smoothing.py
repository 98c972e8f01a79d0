"""Post-processing of predicted masks: Gaussian smoothing and a fully connected CRF."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.nn.layers import at_least_float32, resize_antialiased, without_autocast

_MIN_PROBABILITY = 1e-5
_MAX_GRID_SIZE = 64
_CHUNK_SIZE = 4  # An image's appearance kernel takes 64 MiB.
_MIN_EXPONENT = -40.0  # Far smaller values are subnormal numbers, on which a CPU is very slow.
_LOG2_E = math.log2(math.e)


def gaussian_sums(maps: Tensor, sigma: float) -> Tensor:
    """Convolve `maps`, (N, 1, H, W), with an unnormalised Gaussian of peak 1, truncated at 4 `sigma`."""
    radius = math.ceil(4 * sigma)
    offsets = torch.arange(-radius, radius + 1, dtype=maps.dtype, device=maps.device)
    taps = torch.exp(-((offsets / sigma) ** 2) / 2)
    with without_autocast(maps.device):
        columns = F.conv2d(maps, taps.view(1, 1, -1, 1), padding=(radius, 0))
        return F.conv2d(columns, taps.view(1, 1, 1, -1), padding=(0, radius))


class DenseCRF(nn.Module):
    """Mean-field inference in a two-class, fully connected CRF (Krähenbühl and Koltun, 2011).

    It uses Potts compatibility, and normalises each kernel K to D^-½ K D^-½, where D holds its row sums.
    Bandwidths are in pixels and in colour levels of 0 to 255. The appearance kernel covers all cell pairs
    of a grid of at most 64×64, so it is exact for images up to that size.
    """

    def __init__(
        self,
        *,
        smoothness_weight: float = 3.0,
        smoothness_pixels: float = 3.0,
        appearance_weight: float = 10.0,
        appearance_pixels: float = 80.0,
        appearance_levels: float = 13.0,
        rounds: int = 5,
    ) -> None:
        super().__init__()
        self.smoothness_weight = smoothness_weight
        self.smoothness_pixels = smoothness_pixels
        self.appearance_weight = appearance_weight
        self.appearance_pixels = appearance_pixels
        self.appearance_levels = appearance_levels
        self.rounds = rounds

    def forward(self, logits: Tensor, images: Tensor) -> Tensor:
        """Refine `logits`, (N, 1, H, W), guided by RGB `images` in [0, 1], (N, 3, H, W)."""
        logits, min_log = at_least_float32(logits), math.log(_MIN_PROBABILITY)
        with without_autocast(logits.device):
            unary = F.logsigmoid(logits).clamp_min(min_log) - F.logsigmoid(-logits).clamp_min(min_log)
            chunks = zip(unary.split(_CHUNK_SIZE), images.split(_CHUNK_SIZE), strict=True)
            return torch.cat([self._run_mean_field(*chunk) for chunk in chunks])

    def _run_mean_field(self, unary: Tensor, images: Tensor) -> Tensor:
        size = unary.shape[2:]
        grid = tuple(min(length, _MAX_GRID_SIZE) for length in size)
        kernel = self._compute_appearance_kernel(images, grid)
        cell_scale = kernel.sum(dim=2)[:, None].rsqrt()
        pixel_scale = gaussian_sums(torch.ones_like(unary[:1]), self.smoothness_pixels).rsqrt()
        logits = unary
        for _ in range(self.rounds):
            margin = torch.tanh(logits / 2)  # Q(forged) − Q(authentic), sufficient for two classes.
            smoothness = pixel_scale * gaussian_sums(pixel_scale * margin, self.smoothness_pixels)
            cell_margins = cell_scale * resize_antialiased(margin, grid).flatten(2)
            cells = cell_scale * (kernel @ cell_margins.mT).mT
            appearance = resize_antialiased(cells.unflatten(2, grid), size)
            logits = unary + self.smoothness_weight * smoothness + self.appearance_weight * appearance
        return logits

    def _compute_appearance_kernel(self, images: Tensor, grid: tuple[int, ...]) -> Tensor:
        """Compute the affinity of every pair of cells, (N, cells, cells)."""
        colours = (resize_antialiased(images, grid) - 0.5) * (255 / self.appearance_levels)
        axes = [
            torch.arange(cell_count, dtype=colours.dtype, device=colours.device) * (length / cell_count)
            for cell_count, length in zip(grid, images.shape[2:], strict=True)
        ]
        positions = torch.stack(torch.meshgrid(axes, indexing="ij")) / self.appearance_pixels
        points = torch.cat([colours, positions.expand(len(images), -1, -1, -1)], dim=1).flatten(2)
        points = points * math.sqrt(_LOG2_E)  # `exp2` is much faster than `exp` on some CPUs.
        # −|a − b|² / 2 = a·b − |a|² / 2 − |b|² / 2, as one product, to allocate only one large tensor.
        offsets = -points.square().sum(dim=1, keepdim=True) / 2
        ones = torch.ones_like(offsets)
        exponents = torch.cat([points, offsets, ones], dim=1).mT @ torch.cat([points, ones, offsets], dim=1)
        return exponents.clamp_min_(_MIN_EXPONENT * _LOG2_E).exp2_()
