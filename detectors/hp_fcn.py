"""A learnable high-pass filter and a pre-activation ResNet with a focal loss, for deep inpainting.

docs/baselines.md lists the published details and this implementation's choices.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import (
    BilinearConvTranspose2d,
    at_least_float32,
    difference_filters,
    focal_loss,
    pad_to_multiple,
    per_colour_kernel,
    two_class_logit,
    with_truncated_he_weights,
    without_autocast,
)

STAGE_WIDTHS = (32, 64, 128, 256)
STRIDE = 2 ** len(STAGE_WIDTHS)
EXPANSION = 4
L2_PENALTY = 1e-5


def create_he_conv(
    in_channels: int, out_channels: int, kernel: int, *, bias: bool, stride: int = 1
) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=bias)
    return with_truncated_he_weights(conv)


def create_norm_relu(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


class HighPassFilter(nn.Module):
    """Three learnable difference filters per colour: nine channels, grouped by direction."""

    channels = 9

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(difference_filters()[:, None].repeat(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, per_colour_kernel(self.weight), padding=1)


class Bottleneck(nn.Module):
    """A pre-activation residual unit. It either changes the number of channels or has a stride."""

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        out_channels = EXPANSION * width
        self.stride = stride
        self.activate = create_norm_relu(in_channels)
        self.residual = nn.Sequential(
            create_he_conv(in_channels, width, 1, bias=False),
            create_norm_relu(width),
            create_he_conv(width, width, 3, bias=False, stride=stride),
            create_norm_relu(width),
            create_he_conv(width, out_channels, 1, bias=True),
        )
        self.project = create_he_conv(in_channels, out_channels, 1, bias=True) if stride == 1 else None

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activate(features)
        residual: Tensor = self.residual(activated)
        if self.project is None:
            return residual + F.avg_pool2d(features, kernel_size=1, stride=self.stride)
        shortcut: Tensor = self.project(activated)
        return residual + shortcut


class HPFCN(Detector):
    title = "HP-FCN"
    version = 1
    paper = "Li and Huang, Localization of Deep Inpainting Using High-Pass Fully Convolutional Network, 2019"
    fidelity = "complete description"
    departures = "Batch-norm momentum is 0.1, not 0.003, so that the statistics keep up with a short run."

    def __init__(self) -> None:
        super().__init__()
        self.high_pass = HighPassFilter()
        self.encoder = nn.Sequential()
        channels = HighPassFilter.channels
        for width in STAGE_WIDTHS:
            expansion = Bottleneck(channels, width, stride=1)
            channels = EXPANSION * width
            self.encoder.append(nn.Sequential(expansion, Bottleneck(channels, width, stride=2)))
        self.decoder = nn.Sequential(
            BilinearConvTranspose2d(channels, 64, 4, all_pairs=True),
            BilinearConvTranspose2d(64, 4, 4, all_pairs=True),
            create_norm_relu(4),
        )
        self.head = create_he_conv(4, 2, 5, bias=True)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        # Half precision would round away the pixel differences here, and overflow or blur the decoder's
        # unnormalised sums over 1024 × 64 channel pairs.
        with without_autocast(images.device):
            residuals = self.high_pass(pad_to_multiple(at_least_float32(images), STRIDE))
        features = self.encoder(residuals)
        with without_autocast(images.device):
            scores = self.head(self.decoder(at_least_float32(features)))
        return two_class_logit(scores[:, :, :height, :width])

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        """Compute focal loss plus an L2 penalty on the kernels of the residual units and the head."""
        convs = [self.head, *(layer for layer in self.encoder.modules() if isinstance(layer, nn.Conv2d))]
        squared_norm = torch.stack([conv.weight.square().sum() for conv in convs]).sum()
        return focal_loss(self(images), masks) + L2_PENALTY / 2 * squared_norm
