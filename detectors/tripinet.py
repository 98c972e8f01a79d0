"""RGB, frequency and noise streams, fused by attention at every stage and decoded progressively.

Equation and table numbers are the paper's. docs/tripinet.md lists where we interpret it or depart from it.
"""

from collections import OrderedDict
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import Backbone, HybridLoss, NoiseResidual, NormalisedDCT, rehearse, resize, with_cpu_convs

FreqNoiseFusion = Literal["cmda", "add", "cat"]
RgbFusion = Literal["ga", "add", "cat"]
Pooling = Literal[
    "5gap",
    "4gap+1gmp",
    "3gap+2gmp",
    "2gap+3gmp",
    "1gap+4gmp",
    "5gmp",
    "4gmp+1gap",
    "3gmp+2gap",
    "2gmp+3gap",
    "1gmp+4gap",
]
LossTerms = Literal["bce", "bce+ssim", "bce+iou", "bce+iou+ssim"]


class SqueezeExcite(nn.Module):
    """Eq. 13-14, or plain SE without the shortcut. `pool` is "gap" or "gmp"."""

    def __init__(self, width: int, pool: str = "gap", shortcut: bool = True) -> None:
        super().__init__()
        self.pool, self.shortcut = pool, shortcut
        hidden_features = max(width // 16, 8)
        self.reduce = nn.Linear(width, hidden_features)
        self.expand = nn.Linear(hidden_features, width)

    def forward(self, maps: Tensor) -> Tensor:
        pooled = maps.mean((2, 3)) if self.pool == "gap" else maps.amax((2, 3))
        gate = torch.sigmoid(self.expand(F.relu(self.reduce(pooled))))[..., None, None]
        return maps * (gate + 1 if self.shortcut else gate)


class SpatialScore(nn.Module):
    """The two 1×1 convolutions of eq. 3 or 4. No activation separates them, so they fold into one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce = nn.Linear(2 * width, width)
        self.score = nn.Linear(width, 1)

    def fold_weights(self) -> tuple[Tensor, Tensor]:
        """Return the weight, (1, 2C), and the bias, (1,), of the folded convolution."""
        return self.score.weight @ self.reduce.weight, self.score(self.reduce.bias)


class DualAttention(nn.Module):
    """CMDA, eq. 2-11. Each softmax over the two streams is the sigmoid of their scores' difference."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.intermediate = nn.Conv2d(2 * width, width, 1)
        self.spatial_freq = SpatialScore(width)
        self.spatial_noise = SpatialScore(width)
        self.channel_freq = nn.Linear(2 * width, width)
        self.channel_noise = nn.Linear(2 * width, width)

    def forward(self, freq: Tensor, noise: Tensor) -> Tensor:
        stacked = torch.cat([freq, noise], 1)

        freq_weight, freq_bias = self.spatial_freq.fold_weights()
        noise_weight, noise_bias = self.spatial_noise.fold_weights()
        spatial = F.conv2d(stacked, (freq_weight - noise_weight)[..., None, None], freq_bias - noise_bias)

        pooled = stacked.mean((2, 3))  # averaging commutes with the 1×1 convolutions of eq. 7-8
        channel = (self.channel_freq(pooled) - self.channel_noise(pooled))[..., None, None]

        # Eq. 6 plus eq. 10, in each of which the noise stream's weight is 1 minus the frequency stream's.
        freq_gate = spatial.sigmoid() + channel.sigmoid()
        return torch.add(freq_gate * (freq - noise), noise + self.intermediate(stacked), alpha=2)


class GuidedAttention(nn.Module):
    """Eq. 12."""

    def forward(self, rgb: Tensor, traces: Tensor) -> Tensor:
        return torch.addcmul(rgb, rgb, traces)


class Add(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class Cat(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(2 * width, width, 1)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        reduced: Tensor = self.reduce(torch.cat([first, second], 1))
        return reduced


def create_fusion(method: FreqNoiseFusion | RgbFusion, width: int) -> nn.Module:
    match method:
        case "cmda":
            return DualAttention(width)
        case "ga":
            return GuidedAttention()
        case "add":
            return Add()
        case "cat":
            return Cat(width)


def create_pointwise_block(in_width: int, out_width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_width, out_width, 1, bias=False), nn.BatchNorm2d(out_width))


def create_decoder(widths: list[int], pi_se: Pooling) -> nn.ModuleList:
    """Create eq. 17 without its upsampling, for each stage, shallowest first."""
    deepest_first = [run[1:] for run in pi_se.split("+") for _ in range(int(run[0]))]
    pools = reversed(deepest_first[: len(widths)])
    out_widths = [widths[0], *widths[:-1]]
    return nn.ModuleList(
        nn.Sequential(
            OrderedDict(
                attention=SqueezeExcite(width, pool, shortcut=pi_se != "5gap"),
                block=create_pointwise_block(width, out_width),
                relu=nn.ReLU(inplace=True),
            )
        )
        for width, out_width, pool in zip(widths, out_widths, pools, strict=True)
    )


def crop_like(maps: Tensor, reference: Tensor) -> Tensor:
    return maps[..., : reference.shape[2], : reference.shape[3]]


class TriPINet(Detector):
    """`freq_noise` and `rgb` choose a row of Table VII, `pi_se` of Table VIII and `loss` of Table IX."""

    title = "TriPINet"
    version = 1
    paper = "TriPINet: Tripartite Progressive Integration Network for Image Manipulation Localization"
    fidelity = "reconstruction"
    departures = "Built from the paper's text, without its figures. The DCT extractor upsamples ×4, not ×2."

    def __init__(
        self,
        backbone: str = "vgg16.tv_in1k",
        pretrained: bool = True,
        freq_noise: FreqNoiseFusion = "cmda",
        rgb: RgbFusion = "ga",
        pi_se: Pooling = "3gap+2gmp",
        loss: LossTerms = "bce+iou+ssim",
        weights: Path | None = None,
        fixed_size: Annotated[int, Field(ge=32)] | None = None,
    ) -> None:
        super().__init__()
        self.dct = NormalisedDCT()
        self.dct_attention = SqueezeExcite(self.dct.channels)
        self.residual = NoiseResidual()

        create_stream = partial(
            Backbone, backbone, pretrained=pretrained, weights=weights, fixed_size=fixed_size
        )
        self.rgb_stream = create_stream()
        self.noise_stream = deepcopy(self.rgb_stream)
        widths = self.rgb_stream.widths
        if self.rgb_stream.has_full_size_stage:
            with_cpu_convs(self.noise_stream)
            self.freq_stream = deepcopy(with_cpu_convs(self.rgb_stream))
            self.freq_stream.replace_first_stage(create_pointwise_block(self.dct.channels, widths[0]))
        else:
            self.freq_stream = create_stream(in_channels=self.dct.channels)

        self.fuse_traces = nn.ModuleList(create_fusion(freq_noise, width) for width in widths)
        self.fuse_rgb = nn.ModuleList(create_fusion(rgb, width) for width in widths)
        self.decoder = create_decoder(widths, pi_se)
        self.side_heads = nn.ModuleList(nn.Conv2d(width, 1, 1) for width in [widths[0], *widths[:-1]])
        self.head = nn.Conv2d(widths[0], 1, 1)
        self.hybrid_loss = HybridLoss(ssim="ssim" in loss, iou="iou" in loss)

    @classmethod
    def check(cls, size: int, **options: Any) -> None:
        rehearse(cls, size, **options)

    def forward(self, images: Tensor) -> Tensor:
        padded = self.rgb_stream.pad(images)
        return crop_like(resize(self.head(self.decode(self.encode(padded))[0]), padded.shape[2:]), images)

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        loss: Tensor = self.hybrid_loss(self.compute_supervised_outputs(images), masks)
        return loss

    def compute_supervised_outputs(self, images: Tensor) -> Tensor:
        """Return logits, (N, 1 + stages, H, W): the final output, then one per stage, shallowest first."""
        padded = self.rgb_stream.pad(images)
        stages = self.decode(self.encode(padded))
        outputs = [self.head(stages[0])]
        # A 1×1 head commutes with eq. 17's upsampling, so it runs first, on a quarter of the pixels.
        for head, maps, shallower in zip(self.side_heads, stages, [padded, *stages[:-1]], strict=True):
            outputs.append(resize(head(maps), shallower.shape[2:]))
        return crop_like(torch.cat([resize(logits, padded.shape[2:]) for logits in outputs], 1), images)

    def encode(self, images: Tensor) -> list[Tensor]:
        """Return the fused feature maps of eq. 12, shallowest first."""
        normalised = self.rgb_stream.normalise(images)
        rgb = self.rgb_stream(normalised)
        freq = self.freq_stream(self.dct_attention(self.dct(images)))
        noise = self.noise_stream(self.residual(normalised))
        return [self.fuse_rgb[i](rgb[i], self.fuse_traces[i](freq[i], noise[i])) for i in range(len(rgb))]

    def decode(self, encoded: list[Tensor]) -> list[Tensor]:
        """Return the feature maps of eq. 17 before upsampling, shallowest first."""
        decoded: list[Tensor] = []
        for stage, maps in reversed(list(zip(self.decoder, encoded, strict=True))):
            decoded.insert(0, stage(maps + resize(decoded[0], maps.shape[2:]) if decoded else maps))
        return decoded
