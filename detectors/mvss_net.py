"""Colour and noise ResNet-50s under dual attention, supervised by masks, edges and image labels.

docs/baselines/mvss-net.md lists the published details and this implementation's choices.
"""

from collections.abc import Sequence

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector, DetectorOutput
from harness.nn import (
    BayarConv2d,
    at_least_float32,
    conv_norm_relu,
    mask_boundary,
    pixel_cross_entropy,
    resize_aligned,
    timm_model,
    without_autocast,
)

STAGE_WIDTHS = (256, 512, 1024, 2048)
HEAD_WIDTH = 1024
EDGE_STRIDE = 4
LUMA_WEIGHTS = (0.2989, 0.587, 0.114)
MASK_WEIGHT, IMAGE_WEIGHT, EDGE_WEIGHT = 0.16, 0.04, 0.80


def create_dilated_resnet(*, pretrained: bool) -> nn.Module:
    """Create a ResNet-50 that returns its four stages. The last keeps stride 16, with dilations 1, 2, 4."""
    options = {"features_only": True, "out_indices": (1, 2, 3, 4), "output_stride": 16}
    resnet: nn.Module = timm_model("resnet50.tv_in1k", pretrained=pretrained, **options)
    last_conv = resnet.get_submodule("layer4.2.conv2")  # timm's dilations are 1, 2 and 2.
    assert isinstance(last_conv, nn.Conv2d)
    last_conv.dilation = last_conv.padding = (4, 4)
    return resnet


def upsample_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    return resize_aligned(at_least_float32(maps), size)


def dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Compute one Dice loss over the whole batch, with squared terms in the denominator."""
    intersection = (probabilities * targets).sum()
    return 1 - (2 * intersection + 1) / (probabilities.square().sum() + targets.square().sum() + 1)


class SobelGate(nn.Module):
    """Scale features by the sigmoid of the normalised gradient magnitude of their sum over channels."""

    sobel: Tensor

    def __init__(self) -> None:
        super().__init__()
        sobel_x = torch.outer(torch.tensor([1.0, 2.0, 1.0]), torch.tensor([1.0, 0.0, -1.0]))
        self.register_buffer("sobel", torch.stack([sobel_x, sobel_x.T])[:, None], persistent=False)
        self.norm = nn.BatchNorm2d(2)

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast(features.device):
            channel_sum = features.sum(dim=1, keepdim=True, dtype=self.sobel.dtype)
            gradients = self.norm(F.conv2d(channel_sum, self.sobel, padding=1))
            magnitude: Tensor = (gradients.square().sum(dim=1, keepdim=True) + 1e-6).sqrt()
        return features * magnitude.sigmoid().to(features.dtype)


class EdgeBlock(nn.Module):
    """A projection to one channel plus a residual branch. The caller applies the ReLU."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(in_channels, 1, 1)
        self.residual = nn.Sequential(
            nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1), nn.ReLU(), nn.Conv2d(1, 1, 3, padding=1)
        )
        # Initialise to the channel mean, which is non-negative. With random weights the single channel is
        # often negative everywhere, and the ReLU then blocks all gradients.
        self.project.weight = nn.Parameter(torch.full_like(self.project.weight, 1 / in_channels))
        self.project.bias = nn.Parameter(torch.zeros(1))
        for parameter in self.residual[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        projected: Tensor = self.project(features)
        residual: Tensor = self.residual(projected)
        return projected + residual


class EdgeBranch(nn.Module):
    """Map the four stages' features to edge logits at the size of the first."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential(SobelGate(), EdgeBlock(width)) for width in STAGE_WIDTHS)
        self.merges = nn.ModuleList(EdgeBlock(1) for _ in STAGE_WIDTHS[1:])

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        edges, *deeper = (stage(maps) for stage, maps in zip(self.stages, features, strict=True))
        for merge, maps in zip(self.merges, deeper, strict=True):
            edges = merge(edges.relu() + upsample_maps(maps.relu(), edges.shape[2:]))
        return at_least_float32(edges)


class PositionAttention(nn.Module):
    """Residual self-attention over positions, initialised to the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(channels, channels // 8, 1)
        self.key = nn.Conv2d(channels, channels // 8, 1)
        self.value = nn.Conv2d(channels, channels, 1)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        query, key, value = (
            at_least_float32(project(features)).flatten(2) for project in (self.query, self.key, self.value)
        )
        with without_autocast(features.device):  # The dot products are unscaled, so they are large.
            attended = value @ (query.mT @ key).softmax(dim=2).mT
        return features + self.gain * attended.view_as(features)


class GramAttention(nn.Module):
    """Residual attention over channels that favours dissimilar ones, initialised to the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        channels = at_least_float32(features).flatten(2)
        with without_autocast(features.device):
            attended = (-channels @ channels.mT).softmax(dim=2) @ channels
        return features + self.gain * attended.view_as(features)


class DualAttentionHead(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.by_position, self.by_channel = (
            nn.Sequential(
                conv_norm_relu(in_channels, HEAD_WIDTH, bias=False),
                attention,
                conv_norm_relu(HEAD_WIDTH, HEAD_WIDTH, bias=False),
            )
            for attention in (PositionAttention(HEAD_WIDTH), GramAttention())
        )
        self.classify = nn.Sequential(nn.Dropout(0.1), nn.Conv2d(HEAD_WIDTH, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.classify(self.by_position(features) + self.by_channel(features))
        return logits


class MVSSNet(Detector):
    title = "MVSS-Net"
    version = 1
    paper = (
        "Chen, Dong, Ji, Cao and Li, Image Manipulation Detection by Multi-View Multi-Scale Supervision, 2021"
    )
    fidelity = "complete description"
    departures = (
        "Runs at the protocol's size, not always 512×512. The training code is not public, so the loss "
        "weights are a third party's and the edge targets are chosen here. The edge blocks start as "
        "their channels' mean, and the Bayar taps are shifted, not scaled, to sum to 1."
    )

    mean: Tensor
    std: Tensor
    grey: Tensor

    def __init__(self, pretrained: bool = True) -> None:
        super().__init__()
        buffers = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD, "grey": LUMA_WEIGHTS}
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)
        self.colour = create_dilated_resnet(pretrained=pretrained)
        self.bayar = BayarConv2d(1, 3)
        self.noise = create_dilated_resnet(pretrained=pretrained)
        self.edges = EdgeBranch()
        self.head = DualAttentionHead(2 * STAGE_WIDTHS[-1])

    def compute_logits_and_stages(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the mask logits and the RGB stream's stage features, the input of the edge branch."""
        normalised = (images - self.mean) / self.std
        stages = self.colour(normalised)
        noise = self.noise(self.bayar((normalised * self.grey).sum(dim=1, keepdim=True)))
        return upsample_maps(self.head(torch.cat([stages[-1], noise[-1]], dim=1)), images.shape[2:]), stages

    def forward(self, images: Tensor) -> DetectorOutput:
        logits = self.compute_logits_and_stages(images)[0]
        return DetectorOutput(logits, logits.amax(dim=(1, 2, 3)))

    def loss(self, images: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """Compute Dice on forged images' masks and edges, plus cross-entropy on each image's top logit.

        Padding counts as authentic: the image logit is the maximum over it too, so it must be supervised.
        """
        logits, stages = self.compute_logits_and_stages(images)
        is_forged = masks.amax(dim=(2, 3), keepdim=True)
        edges = F.max_pool2d(mask_boundary(masks), EDGE_STRIDE, ceil_mode=True)
        return {
            "mask": MASK_WEIGHT * dice_loss(is_forged * logits.sigmoid(), masks),
            "image": IMAGE_WEIGHT * pixel_cross_entropy(logits.amax(dim=(2, 3), keepdim=True), is_forged),
            "edge": EDGE_WEIGHT * dice_loss(is_forged * self.edges(stages).sigmoid(), edges),
        }
