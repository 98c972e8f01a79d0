"""Three input filters, ten searched cells, and global and local attention, for inpainting.

docs/baselines/iid-net.md lists the published details and this implementation's choices.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from harness import Detector
from harness.nn import (
    BayarConv2d,
    at_least_float32,
    conv_norm_relu,
    difference_filters,
    pad_to_multiple,
    pixel_cross_entropy,
    resize_aligned,
    with_cpu_convs,
    without_autocast,
)

STRIDE = 8
WIDTH = 256
DILATED_CELLS = ("ABAB", "AACA", "AABA", "ACIC", "AIIA", "ACCA", "AABI")
MAX_NEIGHBOURS = 15
MIN_SIMILARITY = 0.5
LOCAL_WEIGHTS = (
    (0.03598, 0.03735, 0.03997, 0.03713, 0.03579),
    (0.03682, 0.03954, 0.04446, 0.03933, 0.03673),
    (0.03864, 0.04242, 0.07146, 0.04239, 0.03859),
    (0.03679, 0.03936, 0.04443, 0.03950, 0.03679),
    (0.03590, 0.03720, 0.04003, 0.03738, 0.03601),
)


def create_operator(kind: str, in_channels: int, out_channels: int, stride: int, dilation: int) -> nn.Module:
    """Create the identity (I) or a separable convolution: 3×3 with inner norm (A), 3×3 (B) or 5×5 (C)."""
    if kind == "I":
        return nn.Identity()
    size, dilation = {"A": (3, dilation), "B": (3, 1), "C": (5, 1)}[kind]
    padding = dilation * (size // 2)
    depthwise = nn.Conv2d(in_channels, in_channels, size, stride, padding, dilation, in_channels, bias=False)
    pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    if kind == "A":
        return nn.Sequential(depthwise, nn.BatchNorm2d(in_channels), pointwise)
    return nn.Sequential(depthwise, pointwise, nn.BatchNorm2d(out_channels, affine=False))


def apply_median_filter(logits: Tensor) -> Tensor:
    """Return the median of each 3×3 window, without padding: height and width shrink by 2."""
    return logits.unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2).median(dim=-1).values


class InputFilters(nn.Module):
    """Standard, Bayar and difference convolutions, concatenated: 15 channels, all trainable."""

    def __init__(self) -> None:
        super().__init__()
        self.plain = nn.Conv2d(3, 3, 5, padding=2, bias=False)
        self.bayar = BayarConv2d(3, 3)
        self.difference = nn.Conv2d(3, 9, 3, padding=1, bias=False)
        self.difference.weight = nn.Parameter(difference_filters()[:, None].repeat(3, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        with without_autocast(images.device):
            return torch.cat([self.plain(images), self.bayar(images), self.difference(images)], dim=1)


class Cell(nn.Module):
    """A residual unit of four operators. The first changes the width and the last has the stride."""

    def __init__(
        self,
        kinds: str,
        in_channels: int = WIDTH,
        width: int = WIDTH,
        *,
        stride: int = 1,
        dilation: int = 1,
        activate_input: bool = True,
    ) -> None:
        super().__init__()
        operators = [
            create_operator(kinds[0], in_channels, width, 1, dilation),
            create_operator(kinds[1], width, width, 1, dilation),
            create_operator(kinds[2], width, width, 1, dilation),
            create_operator(kinds[3], width, width, stride, 1),
        ]
        layers = [layer for operator in operators for layer in (nn.ReLU(), operator, nn.BatchNorm2d(width))]
        self.residual = nn.Sequential(*(layers if activate_input else layers[1:]))
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(in_channels, width, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(width))

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.residual(features) + self.shortcut(features)
        return outputs


def apply_global_attention(features: Tensor) -> Tensor:
    """Replace each position with the mean of its T most cosine-similar ones, itself among them.

    An image's T is the last rank, counting from 0, whose mean similarity reaches 0.5, and at least 2.
    """
    vectors = features.flatten(2).mT  # (N, positions, C)
    with torch.no_grad(), without_autocast(features.device):
        directions = F.normalize(at_least_float32(vectors), dim=2)
        similarities = directions @ directions.mT
        ranked, positions = similarities.topk(MAX_NEIGHBOURS, dim=2)
        is_similar = ranked.mean(dim=1, keepdim=True) >= MIN_SIMILARITY
        count = (is_similar.sum(dim=2, keepdim=True) - 1).clamp(min=2)
        rank_weights = (torch.arange(MAX_NEIGHBOURS, device=features.device) < count).to(ranked.dtype) / count
        weights = similarities.zero_().scatter_(2, positions, rank_weights.expand_as(ranked))
    return (weights @ vectors).mT.view_as(features)


class Attention(nn.Module):
    """Features, their global attention and their fixed local average, concatenated."""

    local: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("local", torch.tensor(LOCAL_WEIGHTS).repeat(channels, 1, 1, 1), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        local = F.conv2d(features, self.local, padding=2, groups=len(self.local))
        return torch.cat([features, apply_global_attention(features), local], dim=1)


class UpsamplingHead(nn.Conv2d):
    """Bilinear ×2 upsampling and a 3×3 convolution to one channel.

    Each kernel tap is summed over the channels first, so only nine maps are upsampled.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 1, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        tap_outputs = F.conv2d(features, self.weight.flatten(2).permute(2, 1, 0)[..., None])
        with without_autocast(features.device):
            output_size = [2 * size for size in features.shape[2:]]
            upsampled = resize_aligned(at_least_float32(tap_outputs), output_size)
            shifts = torch.eye(9, dtype=upsampled.dtype, device=upsampled.device).view(1, 9, 3, 3)
            return F.conv2d(upsampled, shifts, self.bias, padding=1)


class IIDNet(Detector):
    title = "IID-Net"
    version = 1
    paper = (
        "Wu and Zhou, IID-Net: Image Inpainting Detection Network via Neural Architecture Search and "
        "Attention, 2022"
    )
    fidelity = "complete description"
    departures = (
        "Global attention picks its number of neighbours per image, not per batch. "
        "Faults in the official Bayar constraint and focal loss are mended."
    )

    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Sequential(
            InputFilters(), conv_norm_relu(15, 32, bias=False, stride=2), conv_norm_relu(32, 64, bias=False)
        )
        self.cells = nn.Sequential(
            Cell("ABIA", 64, 128, stride=2, activate_input=False),
            Cell("ACAA", 128, stride=2),
            Cell("AICA"),
            *(Cell(kinds, dilation=2) for kinds in DILATED_CELLS),
        )
        self.attention = Attention(WIDTH)
        self.decoder = nn.Sequential(
            nn.UpsamplingBilinear2d(scale_factor=2),
            conv_norm_relu(3 * WIDTH, WIDTH, bias=True),
            conv_norm_relu(WIDTH, WIDTH, bias=True),
            nn.UpsamplingBilinear2d(scale_factor=2),
            conv_norm_relu(WIDTH, WIDTH, bias=True),
            conv_norm_relu(WIDTH, WIDTH, bias=True),
            nn.Identity(),  # Keeps the state_dict indices; the head does the third upsampling.
            UpsamplingHead(WIDTH),
        )
        with_cpu_convs(self.decoder)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        features = self.cells(self.front(pad_to_multiple(2 * images - 1, STRIDE)))
        logits = at_least_float32(self.decoder(self.attention(features)))[:, :, :height, :width]
        resized: Tensor = F.interpolate(apply_median_filter(logits), (height, width), mode="nearest")
        return resized

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        """Compute cross-entropy plus focal loss, weighted 0.25 on forged and 0.75 on authentic pixels."""
        logits = self(images)
        focal: Tensor = sigmoid_focal_loss(logits, masks, alpha=0.25, gamma=2, reduction="mean")
        return pixel_cross_entropy(logits, masks) + focal
