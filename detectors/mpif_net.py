"""Three chained encoder-decoder paths with frequency attention and boundary guidance, for inpainting.

Equation numbers are the paper's. docs/mpif-net.md lists the paper's ambiguities and our choices.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import (
    ChannelAttention,
    FrequencyChannelAttention,
    SpatialAttention,
    at_least_float32,
    mask_boundary,
    pixel_cross_entropy,
    resize,
    two_class_logit,
    without_autocast,
)

PATH_COUNT = 3
SHALLOW_WIDTH = 16
DEEP_WIDTH = 32
DENSE_LAYER_COUNT = 4
GROWTH_RATE = 16
GATE_REDUCTION = 4

Attention = Literal["fcbam", "cbam", "none"]
LossWeight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def create_conv_block(in_channels: int, out_channels: int, *, relu: bool = True) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True) if relu else nn.Identity(),
    )


def create_attention(kind: Attention, frequencies: int) -> nn.Module:
    """Create the attention of eq. 8, or an ablation from Table 7."""
    if kind == "none":
        return nn.Identity()
    channel_attention = (
        FrequencyChannelAttention(DEEP_WIDTH, frequencies, GATE_REDUCTION)
        if kind == "fcbam"
        else ChannelAttention(DEEP_WIDTH, GATE_REDUCTION)
    )
    return nn.Sequential(channel_attention, SpatialAttention())


class ResidualDenseModule(nn.Module):
    """The attention-aware residual dense module (AARDM), eq. 3-5."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        widths = [DEEP_WIDTH + index * GROWTH_RATE for index in range(DENSE_LAYER_COUNT)]
        self.layers = nn.ModuleList(nn.Conv2d(width, GROWTH_RATE, 3, padding=1) for width in widths)
        self.fuse = nn.Conv2d(DEEP_WIDTH + DENSE_LAYER_COUNT * GROWTH_RATE, DEEP_WIDTH, 1)
        self.attention = attention

    def forward(self, features: Tensor) -> Tensor:
        concatenated = features
        for layer in self.layers:
            concatenated = torch.cat([concatenated, F.relu(layer(concatenated), inplace=True)], dim=1)
        enhanced: Tensor = self.attention(self.fuse(concatenated))
        return features + enhanced


class EncoderDecoderPath(nn.Module):
    """One path. All but the first are `chained`: they also take the previous path's decoded features."""

    def __init__(self, attention: nn.Module, *, chained: bool, final_relu: bool) -> None:
        super().__init__()
        self.stem = create_conv_block(3, SHALLOW_WIDTH)
        self.fuse = nn.Conv2d(SHALLOW_WIDTH * (2 if chained else 1), SHALLOW_WIDTH, 3, padding=1)
        self.down = nn.Conv2d(SHALLOW_WIDTH, DEEP_WIDTH, 3, stride=2, padding=1)
        self.dense = ResidualDenseModule(attention)
        self.decode = create_conv_block(DEEP_WIDTH, SHALLOW_WIDTH)
        self.classify = create_conv_block(SHALLOW_WIDTH, 2, relu=final_relu)

    def forward(self, images: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return half-resolution deep features, and full-resolution decoded features and class scores."""
        shallow = self.stem(images)
        if previous is not None:
            shallow = torch.cat([shallow, previous], dim=1)
        deep = self.dense(self.down(self.fuse(shallow)))
        decoded = self.decode(resize(deep, images.shape[2:]))
        return deep, decoded, self.classify(decoded)


class BoundaryGuidance(nn.Module):
    """Eq. 9-10 and a two-class head, computed without their wide full-resolution maps.

    The convolution, the head and the difference of the two classes fold into one 3×3 filter. Mixing channels
    commutes with upsampling, so each of its nine taps is applied at half resolution, and only those nine maps
    are upsampled, shifted and summed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fuse = nn.Conv2d(PATH_COUNT * DEEP_WIDTH, DEEP_WIDTH, 3, padding=1)
        self.head = nn.Conv2d(DEEP_WIDTH, 2, 1)

    def forward(self, deep: Sequence[Tensor], size: tuple[int, int]) -> Tensor:
        with without_autocast(self.head.weight.device):
            class_difference = self.head.weight.diff(dim=0).flatten()
            kernel = torch.einsum("o,oihw->hwi", class_difference, self.fuse.weight)
            bias = self.head(self.fuse.get_parameter("bias")[:, None, None]).diff(dim=0)
        # F.fold scatters where a convolution gathers, hence the flip.
        taps = F.conv2d(torch.cat(list(deep), dim=1), kernel.flip(0, 1).reshape(9, -1, 1, 1))
        taps = resize(at_least_float32(taps), size)
        logits: Tensor = F.fold(taps.flatten(2), size, kernel_size=3, padding=1) + bias
        return logits


class MPIFNet(Detector):
    """The defaults are the paper's full model, MPN-F16-B."""

    title = "MPIF-Net"
    version = 1
    paper = "A Multi-Path Inpainting Forensics Network Based on Frequency Attention and Boundary Guidance"
    fidelity = "reconstruction"
    departures = (
        "No ReLU follows its class scores. Its boundary label and the weights of its losses are assumed."
    )

    def __init__(
        self,
        attention: Attention = "fcbam",
        frequencies: Literal[1, 2, 4, 8, 16, 32] = 16,
        boundary_guidance: bool = True,
        final_relu: bool = False,
        alpha: LossWeight = 1.0,
        beta: LossWeight = 1.0,
        gamma: LossWeight = 1.0,
    ) -> None:
        super().__init__()
        if alpha == 0 and not (boundary_guidance and gamma > 0):
            raise ValueError(
                f"alpha may be 0 only if boundary_guidance and gamma > 0, got {boundary_guidance=}, {gamma=}"
            )
        self.alpha, self.beta, self.gamma = alpha, beta, gamma
        self.paths = nn.ModuleList(
            EncoderDecoderPath(
                create_attention(attention, frequencies), chained=index > 0, final_relu=final_relu
            )
            for index in range(PATH_COUNT)
        )
        self.boundary = BoundaryGuidance() if boundary_guidance else None

    def forward(self, images: Tensor) -> Tensor:
        return self._run_paths(images)[0]

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        """Compute eq. 11-14. Without boundary guidance only the first term exists."""
        region, deep = self._run_paths(images)
        loss = self.alpha * pixel_cross_entropy(region, masks)
        if self.boundary is None:
            return loss
        boundary = self.boundary(deep, images.shape[2:])
        return (
            loss
            + self.beta * pixel_cross_entropy(boundary, mask_boundary(masks))
            + self.gamma * pixel_cross_entropy(region + boundary, masks)
        )

    def _run_paths(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the forgery logits and each path's deep features."""
        # Level k becomes (k − 128) / 128, which bfloat16 represents exactly; it would round k / 255.
        images = images * (255 / 128) - 1
        decoded, deep, logits = None, [], []
        for path in self.paths:
            features, decoded, scores = path(images, decoded)
            deep.append(features)
            logits.append(two_class_logit(scores))
        return sum(logits[1:], start=logits[0]), deep
