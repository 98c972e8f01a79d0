"""Ranked self-correlation at two depths of a dilated VGG, with attention and a pyramid, for copy-move.

docs/baselines/cmsdnet.md lists the published details and this implementation's choices.
"""

import torch
from torch import Tensor, nn

from harness import Detector
from harness.nn import (
    ChannelAttention,
    WorkingSize,
    at_least_float32,
    conv_norm_relu,
    correlation_percentiles,
    pixel_cross_entropy,
    resize_aligned,
    two_class_logit,
    with_cpu_convs,
    with_glorot_weights,
    without_autocast,
)

PERCENTILES = 115
PYRAMID_DILATIONS = (4, 8, 12, 16)
PYRAMID_WIDTH = 57
NORM_EPSILON = 1e-3
DROPOUT = 0.5
L2_PENALTY = 1e-8


def create_vgg_block(in_channels: int, width: int, dilations: tuple[int, ...]) -> nn.Sequential:
    block = nn.Sequential()
    for dilation in dilations:
        block.append(nn.Conv2d(in_channels, width, 3, padding=dilation, dilation=dilation))
        block.append(nn.ReLU(inplace=True))
        in_channels = width
    return with_cpu_convs(block)


def create_conv_block(in_channels: int, out_channels: int, kernel: int, dilation: int = 1) -> nn.Sequential:
    return conv_norm_relu(in_channels, out_channels, kernel, dilation=dilation, eps=NORM_EPSILON)


class Matcher(nn.Module):
    """CBAM's channel gate, with dropout after both of its layers, then ranked self-correlation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = ChannelAttention(channels, reduction=2)
        squeeze, relu, expand = self.gate.mlp
        self.gate.mlp = nn.Sequential(squeeze, relu, nn.Dropout(DROPOUT), expand, nn.Dropout(DROPOUT))

    def forward(self, features: Tensor) -> Tensor:
        return correlation_percentiles(self.gate(features), PERCENTILES)


class DecoderStage(nn.Module):
    """A convolution, a residual spatial gate and upsampling by 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = create_conv_block(in_channels, out_channels, 3)
        self.gate = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, features: Tensor) -> Tensor:
        features = self.conv(features)
        pooled = torch.stack([features.mean(dim=1), features.amax(dim=1)], dim=1)
        return resize_aligned(features * (1 + self.gate(pooled).sigmoid()), 2 * features.shape[2])


class CMSDNet(Detector):
    title = "CMSDNet"
    version = 1
    paper = (
        "Chen, Tan, Coatrieux, Zheng and Shi, A Serial Image Copy-Move Forgery Localization Scheme With "
        "Source/Target Distinguishment, 2021"
    )
    fidelity = "complete description"
    departures = "Batch-norm momentum is 0.1, not 0.01."

    def __init__(self, working_size: WorkingSize = 256) -> None:
        super().__init__()
        self.working_size = working_size
        self.shallow = nn.Sequential(
            create_vgg_block(3, 64, (1, 1)),
            nn.MaxPool2d(2),
            create_vgg_block(64, 128, (1, 1)),
            nn.MaxPool2d(2),
            create_vgg_block(128, 256, (1, 1, 1)),
            nn.MaxPool2d(2),
        )
        self.deep = create_vgg_block(256, 512, (1, 2, 4))
        self.match_deep, self.match_shallow = Matcher(512), Matcher(256)
        self.reduce = nn.Sequential(
            nn.BatchNorm2d(2 * PERCENTILES, NORM_EPSILON), create_conv_block(2 * PERCENTILES, PERCENTILES, 1)
        )
        self.pyramid = nn.ModuleList(
            nn.Sequential(
                create_conv_block(PERCENTILES, 2 * PERCENTILES, 3, dilation),
                create_conv_block(2 * PERCENTILES, PYRAMID_WIDTH, 1),
            )
            for dilation in PYRAMID_DILATIONS
        )
        self.decoder = nn.Sequential(
            DecoderStage(len(self.pyramid) * PYRAMID_WIDTH, 64), DecoderStage(64, 32), DecoderStage(32, 16)
        )
        self.head = nn.Conv2d(16, 2, 3, padding=1)
        with_glorot_weights(self)

    def forward(self, images: Tensor) -> Tensor:
        shallow = self.shallow(2 * resize_aligned(images, self.working_size) - 1)
        percentiles = torch.cat([self.match_deep(self.deep(shallow)), self.match_shallow(shallow)], dim=1)
        matches = at_least_float32(self.reduce(percentiles))
        # On a CPU, torch 2.14 gives these dilated kernels wrong gradients in channels-last bfloat16.
        with without_autocast(images.device):
            context = torch.cat([branch(matches) for branch in self.pyramid], dim=1)
        scores = self.head(self.decoder(context))
        return resize_aligned(two_class_logit(scores), images.shape[2:])

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        """Compute cross-entropy plus an L2 penalty on the convolution kernels."""
        kernels = [layer.weight for layer in self.modules() if isinstance(layer, nn.Conv2d)]
        squared_norm = torch.stack([kernel.square().sum() for kernel in kernels]).sum()
        return pixel_cross_entropy(self(images), masks) + L2_PENALTY * squared_norm
