"""A small encoder-decoder of densely connected blocks, without skip connections, for general tampering.

docs/baselines/dense-fcn.md lists the published details and this implementation's choices.
"""

import torch
from torch import Tensor, nn

from harness import Detector
from harness.nn import (
    BilinearConvTranspose2d,
    at_least_float32,
    pad_to_multiple,
    two_class_logit,
    with_truncated_he_weights,
    without_autocast,
)

PIXEL_MEAN = (123.68, 116.78, 103.94)
STRIDE = 8


def create_norm_relu(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels, eps=1e-3), nn.ReLU(inplace=True))


def create_dense_unit(in_channels: int, out_channels: int, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=dilation == 1)
    return nn.Sequential(with_truncated_he_weights(conv), create_norm_relu(out_channels))


class DenseBlock(nn.Module):
    """Each unit appends `growth` channels to its input; a 1×1 transition convolution follows."""

    def __init__(
        self, in_channels: int, growth: int, out_channels: int, *, units: int = 2, dilation: int = 1
    ) -> None:
        super().__init__()
        self.units = nn.ModuleList(
            create_dense_unit(in_channels + index * growth, growth, dilation) for index in range(units)
        )
        self.transition = with_truncated_he_weights(nn.Conv2d(in_channels + units * growth, out_channels, 1))

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.units:
            features = torch.cat([features, layer(features)], dim=1)
        outputs: Tensor = self.transition(features)
        return outputs


class Upsampler(nn.Module):
    """Upsample by 2 in float32: output channels start equal, and half precision hides their divergence."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = BilinearConvTranspose2d(in_channels, out_channels, 2, all_pairs=True)
        self.activate = create_norm_relu(out_channels)

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast(features.device):
            upsampled: Tensor = self.activate(self.conv(at_least_float32(features)))
        return upsampled


class DenseFCN(Detector):
    title = "DenseFCN"
    version = 1
    paper = "Zhuang et al., Image Tampering Localization Using a Dense Fully Convolutional Network, 2021"
    fidelity = "complete description"
    departures = "No pretraining on the authors' generated forgeries. Batch-norm momentum is 0.1, not 0.01."

    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(PIXEL_MEAN)[:, None, None] / 255, persistent=False)
        self.encoder = nn.Sequential(
            # This block's first unit is outside the DenseBlock, because the image is not concatenated.
            nn.Sequential(create_dense_unit(3, 8), DenseBlock(8, 8, 16, units=3), nn.AvgPool2d(2)),
            nn.Sequential(DenseBlock(16, 16, 32), nn.AvgPool2d(2)),
            nn.Sequential(DenseBlock(32, 32, 64), nn.AvgPool2d(2)),
            DenseBlock(64, 64, 96, dilation=2),
            DenseBlock(96, 96, 96, dilation=2),
        )
        self.decoder = nn.Sequential(
            Upsampler(96, 64),
            DenseBlock(64, 32, 64),
            Upsampler(64, 48),
            DenseBlock(48, 32, 48),
            Upsampler(48, 32),
        )
        self.head = nn.Conv2d(32, 2, 5, padding=2)
        nn.init.xavier_uniform_(self.head.weight)
        nn.init.zeros_(self.head.get_parameter("bias"))

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        features = self.encoder(pad_to_multiple(images - self.mean, STRIDE))
        return two_class_logit(self.head(self.decoder(features))[:, :, :height, :width])
