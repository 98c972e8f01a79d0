"""A U-Net of ringed residual blocks, each of which gates its input by its own output, for splicing.

docs/baselines/rru-net.md lists the published details and this implementation's choices.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from harness import Detector

ENCODER_WIDTHS = (32, 64, 128, 256, 256)
DECODER_WIDTHS = (256, 128, 64, 32, 32)  # Starts with the encoder's last.
GROUPS = 32


class RingBlock(nn.Module):
    """Apply a residual block twice: the first output sets a gain in (1, 2) on the second input."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, padding=2, dilation=2),
            nn.GroupNorm(GROUPS, out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, padding=2, dilation=2),
            nn.GroupNorm(GROUPS, out_channels),
        )
        self.shortcut = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.GroupNorm(GROUPS, out_channels)
        )
        self.feedback = nn.Conv2d(out_channels, in_channels, 1, bias=False)

    def apply_residual(self, features: Tensor) -> Tensor:
        return torch.relu(self.body(features) + self.shortcut(features))

    def forward(self, features: Tensor) -> Tensor:
        gain = 1 + torch.sigmoid(self.feedback(self.apply_residual(features)))
        return self.apply_residual(features * gain)


class DecoderStage(nn.Module):
    """Upsample by 2 and concatenate a skip connection of the same width."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.upsample = nn.Sequential(
            nn.ConvTranspose2d(in_channels, in_channels, 2, stride=2), nn.GroupNorm(GROUPS, in_channels)
        )
        self.ring = RingBlock(2 * in_channels, out_channels)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        height, width = skip.shape[2:]
        upsampled = self.upsample(features)[:, :, -height:, -width:]
        # The skip has been through a ReLU already.
        outputs: Tensor = self.ring(torch.cat([skip, upsampled.relu()], dim=1))
        return outputs


class RRUNet(Detector):
    title = "RRU-Net"
    version = 1
    paper = "Bi et al., RRU-Net: The Ringed Residual U-Net for Image Splicing Forgery Detection, 2019"
    fidelity = "complete description"
    departures = ""

    def __init__(self) -> None:
        super().__init__()
        self.stem = RingBlock(3, ENCODER_WIDTHS[0])
        self.encoder = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(3, stride=2, padding=1), RingBlock(*widths))
            for widths in pairwise(ENCODER_WIDTHS)
        )
        self.decoder = nn.ModuleList(DecoderStage(*widths) for widths in pairwise(DECODER_WIDTHS))
        self.head = nn.Conv2d(DECODER_WIDTHS[-1], 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = self.stem(images), []
        for stage in self.encoder:
            skips.append(features)
            features = stage(features)
        for stage in self.decoder:
            features = stage(features, skips.pop())
        logits: Tensor = self.head(features)
        return logits
