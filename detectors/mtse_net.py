"""A U-Net with squeeze-and-excitation, guided by a second U-Net that learns image edges, for splicing.

docs/baselines/mtse-net.md lists the published details and this implementation's choices.
"""

from typing import NamedTuple

import torch
from timm.layers.squeeze_excite import SEModule
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import at_least_float32, conv_norm_relu, pad_to_multiple, pixel_cross_entropy, two_class_logit

WIDTHS = (32, 64, 128, 256)  # Of the mask stream, at the levels that have a skip connection.
STRIDE = 2 ** len(WIDTHS)
EDGE_WIDTH = 32
PROJECTION_WIDTH = 32
SE_REDUCTION = 16
MASK_EDGE_WEIGHT, IMAGE_EDGE_WEIGHT = 0.2, 0.8


def compute_inner_edges(maps: Tensor) -> Tensor:
    """Subtract from `maps` their erosion by a 3×3 cross. The image border is not an edge."""
    vertical = F.max_pool2d(-maps, (3, 1), stride=1, padding=(1, 0))
    horizontal = F.max_pool2d(-maps, (1, 3), stride=1, padding=(0, 1))
    return maps + torch.maximum(vertical, horizontal)


def create_upsampler(in_channels: int, out_channels: int) -> nn.Sequential:
    # Published in the other order, which gives the same result for four times the multiplications.
    projection = nn.Conv2d(in_channels, out_channels, 1)
    return nn.Sequential(projection, nn.Upsample(scale_factor=2, mode="bilinear"))


def create_adapter() -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(EDGE_WIDTH, EDGE_WIDTH, 1), nn.ReLU(inplace=True))


class EncoderLevel(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.conv = conv_norm_relu(in_channels, width)
        self.down = conv_norm_relu(width, width, kernel=4, stride=2)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the skip connection and the half-resolution features for the next level."""
        skip = self.conv(features)
        return skip, self.down(skip)


class EdgeFeatures(NamedTuple):
    """The edge stream's features for each mask stream level, in execution order, and for the edge head."""

    encoder: list[Tensor]
    bottom: Tensor
    decoder: list[Tensor]
    output: Tensor


class EdgeStream(nn.Module):
    """A U-Net of constant width whose skip connections are added."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(EncoderLevel(width, EDGE_WIDTH) for width in (3, *[EDGE_WIDTH] * 3))
        self.bottom = conv_norm_relu(EDGE_WIDTH, EDGE_WIDTH)
        self.upsamplers = nn.ModuleList(create_upsampler(EDGE_WIDTH, EDGE_WIDTH) for _ in WIDTHS)
        self.decoder = nn.ModuleList(conv_norm_relu(EDGE_WIDTH, EDGE_WIDTH) for _ in WIDTHS)
        first_adapter = conv_norm_relu(EDGE_WIDTH, EDGE_WIDTH, kernel=1)
        self.encoder_adapters = nn.ModuleList([first_adapter, *(create_adapter() for _ in WIDTHS[1:])])
        self.bottom_adapter = create_adapter()
        self.decoder_adapters = nn.ModuleList([nn.Identity(), *(create_adapter() for _ in WIDTHS[1:])])

    def forward(self, images: Tensor) -> EdgeFeatures:
        # Levels are counted from 1, at full size. The exceptions at levels 4 and 2 are the authors'.
        features, skips, to_encoder, to_decoder = images, [], [], []
        for level, encode, adapt in zip((1, 2, 3, 4), self.encoder, self.encoder_adapters, strict=True):
            skip, features = encode(features)
            skips.append(skip)
            to_encoder.append(adapt(features) if level == 4 else features + adapt(features))
        features = self.bottom(features)
        to_bottom = features + self.bottom_adapter(features)
        for level, upsample, decode, adapt in zip(
            (4, 3, 2, 1), self.upsamplers, self.decoder, self.decoder_adapters, strict=True
        ):
            merged = skips.pop() + upsample(features)
            features = decode(merged)
            to_decoder.append((merged if level in (4, 2) else features) + adapt(features))
        return EdgeFeatures(to_encoder, to_bottom, to_decoder, features)


class Fusion(nn.Module):
    """A decoder level of the mask stream: reweights its own features, the image and the edge features."""

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        channels = width + PROJECTION_WIDTH + EDGE_WIDTH
        self.upsample = create_upsampler(in_channels, width)
        self.project = nn.Conv2d(3, PROJECTION_WIDTH, stride, stride)
        self.excite = SEModule(channels, rd_channels=channels // SE_REDUCTION, bias=False)
        self.conv = conv_norm_relu(channels, width)

    def forward(self, features: Tensor, skip: Tensor, images: Tensor, edges: Tensor) -> Tensor:
        merged = torch.cat([self.upsample(features) + skip, self.project(images), edges], dim=1)
        fused: Tensor = self.conv(self.excite(merged))
        return fused


class MaskStream(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        channels = 3
        for width in WIDTHS:
            self.encoder.append(EncoderLevel(channels, width))
            channels = width + EDGE_WIDTH
        self.bottom = conv_norm_relu(channels, WIDTHS[-1])
        for depth, width in reversed(list(enumerate(WIDTHS))):
            self.decoder.append(Fusion(channels, width, stride=2**depth))
            channels = width

    def forward(self, images: Tensor, edges: EdgeFeatures) -> Tensor:
        features, skips = images, []
        for encode, guide in zip(self.encoder, edges.encoder, strict=True):
            skip, features = encode(features)
            skips.append(skip)
            features = torch.cat([features, guide], dim=1)
        features = torch.cat([self.bottom(features), edges.bottom], dim=1)
        for fuse, guide in zip(self.decoder, edges.decoder, strict=True):
            features = fuse(features, skips.pop(), images, guide)
        return features


class MTSENet(Detector):
    title = "MTSE-Net"
    version = 1
    paper = "Zhang et al., Multi-Task SE-Network for Image Splicing Localization, 2022"
    fidelity = "complete description"
    departures = (
        "Starts from random weights, not the authors' unreleased checkpoint. "
        "Each predicted image edge is compared with its own target, not the whole batch's."
    )

    def __init__(self) -> None:
        super().__init__()
        self.edge_stream = EdgeStream()
        self.mask_stream = MaskStream()
        self.mask_head = nn.Conv2d(WIDTHS[0], 2, 3, padding=1, bias=False)
        self.mask_edge_head = nn.Conv2d(WIDTHS[0], 2, 3, padding=1, bias=False)
        self.image_edge_head = nn.Conv2d(EDGE_WIDTH, 1, 3, padding=1, bias=False)

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return mask logits, mask edge logits and image edge strength, each (N, 1, H, W)."""
        height, width = images.shape[2:]
        crop = (..., slice(height), slice(width))
        padded = pad_to_multiple(images, STRIDE)
        edges = self.edge_stream(padded)
        features = self.mask_stream(padded, edges)
        return (
            two_class_logit(self.mask_head(features)[crop]),
            two_class_logit(self.mask_edge_head(features)[crop]),
            at_least_float32(self.image_edge_head(edges.output)[crop]),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_outputs(images)[0]

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        logits, edge_logits, image_edges = self.compute_outputs(images)
        red, green, blue = images.chunk(3, dim=1)
        grey = 0.299 * red + 0.587 * green + 0.114 * blue
        return (
            pixel_cross_entropy(logits, masks)
            + MASK_EDGE_WEIGHT * pixel_cross_entropy(edge_logits, compute_inner_edges(masks))
            + IMAGE_EDGE_WEIGHT * F.mse_loss(image_edges, compute_inner_edges(grey))
        )
