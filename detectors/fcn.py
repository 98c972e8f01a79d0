"""A VGG-style fully convolutional network with a class-weighted loss, for patch-based inpainting.

docs/baselines.md lists the published details and this implementation's choices.
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from harness import Detector
from harness.nn import (
    BilinearConvTranspose2d,
    pad_to_multiple,
    pixel_cross_entropy,
    two_class_logit,
    with_cpu_convs,
    with_he_weights,
)

STAGE_WIDTHS = ((64,), (128,), (256, 256), (512, 512))  # Each stage ends in a 2×2 max-pool.
STRIDE = 2 ** len(STAGE_WIDTHS)
HIDDEN_WIDTH = 4096


def create_he_conv(in_channels: int, out_channels: int, kernel: int) -> nn.Conv2d:
    return with_cpu_convs(with_he_weights(nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2)))


def create_conv_block(in_channels: int, out_channels: int, kernel: int, *, batch_norm: bool) -> nn.Sequential:
    return nn.Sequential(
        create_he_conv(in_channels, out_channels, kernel),
        nn.BatchNorm2d(out_channels) if batch_norm else nn.Identity(),
        nn.ReLU(inplace=True),
    )


class FCN(Detector):
    """`forged_weight` is the loss weight of an inpainted pixel, relative to an authentic pixel."""

    title = "FCN"
    version = 1
    paper = "Zhu et al., A deep learning approach to patch-based image inpainting forensics, 2018"
    fidelity = "reconstruction"
    departures = (
        "Built from its abstract and one figure. Its activations, upsampler and class weights are assumed."
    )

    def __init__(
        self,
        batch_norm: bool = False,
        forged_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 4.0,
    ) -> None:
        super().__init__()
        self.forged_weight = forged_weight
        self.encoder = nn.Sequential()
        channels = 3
        for widths in STAGE_WIDTHS:
            for width in widths:
                self.encoder.append(create_conv_block(channels, width, 3, batch_norm=batch_norm))
                channels = width
            self.encoder.append(nn.MaxPool2d(2))
        self.classifier = nn.Sequential(
            create_conv_block(channels, HIDDEN_WIDTH, 1, batch_norm=batch_norm),
            nn.Dropout(0.5),
            create_he_conv(HIDDEN_WIDTH, 2, 1),
        )
        self.decoder = nn.Sequential(BilinearConvTranspose2d(2, 2, 4), BilinearConvTranspose2d(2, 2, 4))

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        features = self.encoder(pad_to_multiple(images - 0.5, STRIDE))
        scores = self.decoder(self.classifier(features.contiguous()))  # Dropout depends on the layout.
        return two_class_logit(scores[:, :, :height, :width])

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        return pixel_cross_entropy(self(images), masks, self.forged_weight)
