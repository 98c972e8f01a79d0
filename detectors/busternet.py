"""BusterNet's similarity branch: the ranked self-correlation of VGG-16 features, for copy-move.

docs/baselines/busternet.md lists the published details and this implementation's choices.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import (
    Backbone,
    WorkingSize,
    at_least_float32,
    correlation_percentiles,
    resize_aligned,
    with_cpu_convs,
    with_glorot_weights,
)

PERCENTILE_COUNT = 256
MATCH_CHANNELS = 24
NORM_EPSILON = 1e-3


class Inception(nn.Module):
    """Parallel convolutions of `filters` channels each, then batch norm and ReLU."""

    def __init__(self, in_channels: int, filters: int, kernels: tuple[int, ...] = (1, 3, 5)) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(in_channels, filters, size, padding=size // 2) for size in kernels
        )
        self.norm = nn.BatchNorm2d(filters * len(kernels), NORM_EPSILON)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.norm(torch.cat([conv(features) for conv in self.convs], dim=1)))


class MaskDecoder(nn.Module):
    """Decode percentiles to logits at 16× resolution. The first block's output is reused at every scale."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(PERCENTILE_COUNT, NORM_EPSILON)
        self.matches = Inception(PERCENTILE_COUNT, MATCH_CHANNELS // 3)
        self.blocks = nn.ModuleList()
        channels = MATCH_CHANNELS
        for filters in (6, 4, 2, 2):
            self.blocks.append(Inception(channels, filters))
            channels = MATCH_CHANNELS + 3 * filters
        self.summary = Inception(channels, 2, kernels=(5, 7, 11))
        self.head = nn.Conv2d(6, 1, 3, padding=1)
        with_glorot_weights(self)

    def forward(self, percentiles: Tensor) -> Tensor:
        features = self.matches(self.norm(percentiles))
        for block in self.blocks:
            features = resize_aligned(features, 2 * features.shape[2])
            features = torch.cat([features[:, :MATCH_CHANNELS], block(features)], dim=1)
        return at_least_float32(self.head(self.summary(features)))


class BusterNet(Detector):
    title = "BusterNet"
    version = 1
    paper = (
        "Wu, Abd-Almageed and Natarajan, BusterNet: Detecting Copy-Move Image Forgery with Source/Target "
        "Localization, 2018"
    )
    fidelity = "complete description"
    departures = (
        "The similarity branch alone, as the TriPINet paper compares it. "
        "Its loss and ImageNet start are assumed, and batch-norm momentum is 0.1, not 0.01."
    )

    def __init__(self, pretrained: bool = True, working_size: WorkingSize = 256) -> None:
        super().__init__()
        self.working_size = working_size
        self.encoder = with_cpu_convs(Backbone("vgg16.tv_in1k", pretrained=pretrained, max_stages=4))
        self.decoder = with_cpu_convs(MaskDecoder())

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.encoder.normalise(resize_aligned(images, self.working_size))
        features = F.max_pool2d(self.encoder(inputs)[-1], 2)
        logits = self.decoder(correlation_percentiles(features, PERCENTILE_COUNT))
        return resize_aligned(logits, images.shape[2:])
