"""Any timm backbone, fine-tuned, LoRA-adapted or frozen, with a lightweight multi-scale decoder.

docs/timm-seg.md describes the design and its options.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from timm.layers.norm import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import (
    Backbone,
    NoiseResidual,
    add_lora,
    at_least_float32,
    mask_boundary,
    rehearse,
    resize,
    self_correlation,
)

FINEST_STRIDE = 4  # of the decoder, unless the backbone has finer maps
GROUPS = 8
MATCH_GRID = 32  # maximum height and width of the feature maps that are self-correlated
MATCH_RANKS = 8
MATCH_NEIGHBOURS = 2  # cells within this distance share a receptive field, so they always correlate


def create_lateral(in_width: int, width: int, stride: int, level: int) -> nn.Sequential:
    """Project features to `width` channels, and pixel-shuffle them if `stride` is too coarse for `level`.

    A plain ViT's four feature maps, all at stride 16, are output at strides 4, 8, 16 and 16.
    """
    factor = max(1, round(stride / (FINEST_STRIDE * 2**level)))
    # Normalised at each position, because a few of a ViT's tokens are far larger than the rest.
    return nn.Sequential(
        nn.Conv2d(in_width, width * factor**2, 1), nn.PixelShuffle(factor), LayerNorm2d(width)
    )


def create_conv_block(in_width: int, width: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_width, width, kernel, stride, padding=(kernel - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(GROUPS, width), nn.GELU())


def create_separable_block(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(width, width, 5, padding=2, groups=width, bias=False), create_conv_block(width, width, 1)
    )


class Decoder(nn.Module):
    """Top-down decoder: from the deepest stage to the shallowest, upsample, add and convolve."""

    def __init__(self, widths: list[int], strides: list[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(
            create_lateral(in_width, width, stride, level)
            for level, (in_width, stride) in enumerate(zip(widths, strides, strict=True))
        )
        self.mixers = nn.ModuleList(create_separable_block(width) for _ in widths)

    def forward(self, stages: list[Tensor]) -> Tensor:
        merged: Tensor = self.mixers[-1](self.laterals[-1](stages[-1]))
        for level in reversed(range(len(stages) - 1)):
            maps = self.laterals[level](stages[level])
            merged = self.mixers[level](maps + resize(merged, maps.shape[2:]))
        return merged


class NoiseBranch(nn.Module):
    """Add noise residual features to the decoder output, bypassing the backbone, which may be frozen."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Even kernel sizes centre each cell on its pixels, as bilinear resizing assumes.
        self.encode = nn.Sequential(
            NoiseResidual(), create_conv_block(3, 32, 4, stride=2), create_conv_block(32, width, 4, stride=2)
        )
        self.mix = create_separable_block(width)

    def forward(self, normalised: Tensor, decoded: Tensor) -> Tensor:
        outputs: Tensor = self.mix(decoded + resize(self.encode(normalised), decoded.shape[2:]))
        return outputs


def compute_best_matches(maps: Tensor) -> Tensor:
    """Return −ln(1 − r) of each cell's top correlations r with distant cells, (N, MATCH_RANKS, H, W)."""
    height, width = maps.shape[2:]
    indices = (torch.arange(size, device=maps.device) for size in (height, width))
    near_rows, near_columns = ((index[:, None] - index).abs() <= MATCH_NEIGHBOURS for index in indices)
    near = (near_rows[:, None, :, None] & near_columns[None, :, None, :]).reshape(height * width, -1)
    correlations = self_correlation(maps - maps.mean(dim=(2, 3), keepdim=True)).masked_fill(near, 0)
    top_correlations = F.pad(correlations, (0, MATCH_RANKS)).topk(MATCH_RANKS).values
    return -torch.log(1.01 - top_correlations).mT.reshape(-1, MATCH_RANKS, height, width)


class MatchingBranch(nn.Module):
    """Add self-correlation features, the only cue to the source region of a copy-move."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            nn.Conv2d(2 * MATCH_RANKS, width, 3, padding=1), nn.GELU(), create_separable_block(width)
        )
        self.head = nn.Conv2d(width, width, 1)

    def forward(self, stages: list[Tensor], decoded: Tensor) -> Tensor:
        """Correlate the two finest stages within `MATCH_GRID`, or else the last two, downsampled to it."""
        candidates = [maps for maps in stages if max(maps.shape[2:]) <= MATCH_GRID]
        selected = candidates[:2] if len(candidates) > 1 else stages[-2:]
        resized = [
            resize(maps.detach(), [min(size, MATCH_GRID) for size in maps.shape[2:]]) for maps in selected
        ]
        matches = [compute_best_matches(resized[0]), compute_best_matches(resized[-1])]
        stacked = torch.cat([resize(match, matches[0].shape[2:]) for match in matches], dim=1)
        return decoded + resize(self.head(self.encode(stacked)), decoded.shape[2:])


def edge_weighted_cross_entropy(logits: Tensor, masks: Tensor, edge_weight: float) -> Tensor:
    """Compute weighted mean cross-entropy, with `edge_weight` within three pixels of a region boundary."""
    band = F.max_pool2d(mask_boundary(masks), 5, stride=1, padding=2)
    weights = 1 + (edge_weight - 1) * band
    total = F.binary_cross_entropy_with_logits(at_least_float32(logits), masks, weights, reduction="sum")
    return total / weights.sum()


class TimmSeg(Detector):
    title = "timm-seg"
    version = 1
    fidelity = "own design"

    def __init__(
        self,
        backbone: str = "convnext_atto.d2_in1k",
        pretrained: bool = True,
        weights: Path | None = None,
        fixed_size: Annotated[int, Field(ge=32)] | None = None,
        tuning: Literal["full", "frozen", "lora"] = "full",
        lora_rank: Annotated[int, Field(ge=1)] = 8,
        zoom: Annotated[int, Field(ge=1, le=4)] = 1,
        noise: bool = False,
        matching: bool = False,
        flips: bool = False,
        width: Annotated[int, Field(ge=2 * GROUPS, multiple_of=GROUPS)] = 64,
        edge_weight: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 5.0,
    ) -> None:
        super().__init__()
        self.encoder = Backbone(
            backbone, pretrained=pretrained, max_stages=6, weights=weights, fixed_size=fixed_size
        )
        self.decoder = Decoder(self.encoder.widths, self.encoder.strides, width)
        self.head = nn.Conv2d(width, 1, 1)
        self.noise = NoiseBranch(width) if noise else None
        self.matching = MatchingBranch(width) if matching else None
        self.zoom, self.flips, self.edge_weight = zoom, flips, edge_weight
        if tuning == "frozen":
            self.encoder.freeze()
        elif tuning == "lora":
            add_lora(self.encoder, lora_rank)

    @classmethod
    def check(cls, size: int, **options: Any) -> None:
        rehearse(cls, size, **options)

    def forward(self, images: Tensor) -> Tensor:
        flip_dims = [[], [2], [3], [2, 3]] if self.flips and not self.training else [[]]
        logits = [self._compute_logits(images.flip(dims)).flip(dims) for dims in flip_dims]
        return torch.stack(logits).mean(dim=0)

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        return edge_weighted_cross_entropy(self._compute_logits(images), masks, self.edge_weight)

    def _compute_logits(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        upsampled = resize(images, (height * self.zoom, width * self.zoom))
        # Pad to a multiple of the largest stride, so that all feature maps cover the same pixels.
        normalised = self.encoder.normalise(self.encoder.pad(upsampled, self.encoder.strides[-1]))
        decoded = self.decoder(stages := self.encoder(normalised))
        if self.noise is not None:
            decoded = self.noise(normalised, decoded)
        if self.matching is not None:
            decoded = self.matching(stages, decoded)
        logits = resize(at_least_float32(self.head(decoded)), normalised.shape[2:])
        return F.avg_pool2d(logits[..., : height * self.zoom, : width * self.zoom], self.zoom)
