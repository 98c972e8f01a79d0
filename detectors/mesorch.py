"""A ConvNeXt on high frequencies and a MiT on low frequencies, whose eight predictions a gate combines.

docs/baselines/mesorch.md lists the published details and this implementation's choices.
"""

import math
from itertools import pairwise
from pathlib import Path

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers.norm import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import normalize_image

from harness import Detector
from harness.nn import (
    KeyRenames,
    MixTransformer,
    at_least_float32,
    convert_mit_key,
    map_state_dict_keys,
    pad_to_multiple,
    pixel_cross_entropy,
    resize_aligned,
    timm_model,
    without_autocast,
)

# The maps that are decoded, in the checkpoint's order: c is ConvNeXt, s is MiT, and the digit is the stage.
MAP_NAMES = ("c1", "c2", "c3", "c4", "s1", "s2", "s3", "s4")
PRUNED_MAP_NAMES = ("c1", "c3", "s2", "s3", "s4")
MIN_BAND_RANGE = 1e-3  # Above float32's rounding error, and below one grey level (0.017).
TINY_OPTIONS = {"dims": (8, 16, 24, 32), "depths": (1, 1, 1, 1)}
KEY_RENAMES: KeyRenames = {
    r"^convnext\.": "local_encoder.",
    r"^segformer\.(.+)": lambda match: f"global_encoder.{convert_mit_key(match[1])}",
    r"^upsample\.upsample([cs]2)\.": r"upsamplers.\1.0.",
    r"^upsample\.upsample([cs][34])\.": r"upsamplers.\1.",
    r"^inverse\.": "classifiers.",
    r"^gate\.invert\.": "gate.residual.",
}
UNUSED_KEYS = r"convnext\.head\.(norm|fc)\.(weight|bias)"


def create_low_pass_matrix(length: int, frequency_count: int, reference: Tensor) -> Tensor:
    """Return the (length, length) projection onto the first `frequency_count` DCT-II basis vectors."""
    index = torch.arange(length, dtype=reference.dtype, device=reference.device)
    basis = F.normalize(torch.cos(torch.outer(index[:frequency_count], index + 0.5) * (math.pi / length)))
    return basis.mT @ basis


def scale_to_unit_range(bands: Tensor) -> Tensor:
    """Min-max scale each image of `bands`, (N, C, H, W), over all its channels."""
    shifted = bands - bands.amin(dim=(1, 2, 3), keepdim=True)
    return shifted / shifted.amax(dim=(1, 2, 3), keepdim=True).clamp(min=MIN_BAND_RANGE)


def extract_frequency_bands(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the high and the low band of `images`, (N, C, H, W), in [0, 1]. Disables autocast.

    The high band lacks the DCT coefficients in the first 5% of both the rows and the columns. The low band
    lacks those in the last 95% of both, so it keeps an L-shaped region.
    """
    with without_autocast(images.device):
        images, size = at_least_float32(images), images.shape[2:]
        rows, columns = (create_low_pass_matrix(length, length // 20, images) for length in size)
        high_band = images - rows @ images @ columns
        rows, columns = (
            create_low_pass_matrix(length, length - 19 * length // 20, images) for length in size
        )
        low_rows = rows @ images
        low_band = low_rows + (images - low_rows) @ columns
        return scale_to_unit_range(high_band), scale_to_unit_range(low_band)


def add_band_channels(stem: nn.Conv2d) -> None:
    """Give `stem` three more input channels, with He-normal weights, and remove its bias."""
    band_weight = nn.init.kaiming_normal_(torch.empty_like(stem.weight))
    stem.weight = nn.Parameter(torch.cat([stem.weight.detach(), band_weight], dim=1))
    stem.in_channels, stem.bias = 6, None


class ConvNeXtEncoder(nn.Module):
    """The first `stage_count` stages of ConvNeXt-T."""

    def __init__(self, stage_count: int, *, pretrained: bool, tiny: bool) -> None:
        super().__init__()
        options = TINY_OPTIONS if tiny else {}
        model = timm_model("convnext_tiny.in12k_ft_in1k", pretrained=pretrained, **options)
        self.stem, self.stages = model.stem, model.stages[:stage_count]
        self.widths = [stage["num_chs"] for stage in model.feature_info]

    def forward(self, inputs: Tensor) -> list[Tensor]:
        outputs = [self.stem(inputs)]
        for stage in self.stages:
            outputs.append(stage(outputs[-1]))
        return outputs[1:]


def create_upsampler(widths: list[int]) -> nn.Sequential:
    """Create linear layers that double the size at each step from the last of `widths` to the first."""
    steps = pairwise(reversed(widths))
    return nn.Sequential(*(nn.ConvTranspose2d(*step, 4, stride=2, padding=1) for step in steps))


class Gate(nn.Module):
    """Map the image and its two bands, (N, 9, H, W), to weights that sum to 1, (N, 8, H / 4, W / 4)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(9, width, 7, stride=2, padding=3)
        self.residual = nn.Sequential(
            LayerNorm2d(width, eps=1e-6),
            nn.Conv2d(width, width, 3, padding=1),
            nn.Conv2d(width, 4 * width, 1),
            nn.Conv2d(4 * width, width, 1),
            nn.GELU(),
        )
        self.conv2 = nn.Conv2d(width, len(MAP_NAMES), 7, stride=2, padding=3)

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.conv1(inputs)
        return at_least_float32(self.conv2(features + self.residual(features))).softmax(dim=1)


class Mesorch(Detector):
    title = "Mesorch"
    version = 1
    paper = (
        "Zhu and others, Mesoscopic Insights: Orchestrating Multi-scale & Hybrid Architecture for Image "
        "Manipulation Localization, 2025"
    )
    fidelity = "complete description"
    departures = "The frequency bands stay in float32 under mixed precision."
    checkpoint_antialias = False
    released = {
        "files": {"mesorch-98.pth": {}},
        "page": "https://github.com/scu-zjz/Mesorch",
        "licence": "not stated; derived from NVIDIA's MiT-B3 weights",
        "note": "Loading has been tested only on a file with the same keys and shapes.",
        "trained_on": ["casia2", "fantastic-reality", "imd2020", "tampcoco"],
        "mode": "resize",
        "size": 512,
    }

    def __init__(
        self,
        pretrained: bool = True,
        mit_weights: Path | None = None,
        pruned: bool = False,
        tiny: bool = False,
    ) -> None:
        super().__init__()
        pretrained = pretrained and not tiny
        self.global_encoder = MixTransformer(
            "mit_test" if tiny else "mit_b3", pretrained=pretrained, weights=mit_weights
        )
        self.local_encoder = ConvNeXtEncoder(3 if pruned else 4, pretrained=pretrained, tiny=tiny)
        add_band_channels(self.global_encoder.patch_embed.proj)
        add_band_channels(self.local_encoder.stem[0])
        widths = {"c": self.local_encoder.widths, "s": list(self.global_encoder.widths)}
        names = PRUNED_MAP_NAMES if pruned else MAP_NAMES
        self.upsamplers = nn.ModuleDict(
            {name: create_upsampler(widths[name[0]][: int(name[1])]) for name in names}
        )
        self.classifiers = nn.ModuleList(nn.Conv2d(widths[name[0]][0], 1, 1) for name in names)
        self.gate = None if pruned else Gate(8 if tiny else 192)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        images = normalize_image(images, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        # Pad after filtering, since the edge of the padding would dominate the range of the high band.
        inputs = pad_to_multiple(torch.cat([images, *extract_frequency_bands(images)], dim=1), 32)
        images, high_band, low_band = inputs.chunk(3, dim=1)
        stages = {
            "c": self.local_encoder(torch.cat([images, high_band], dim=1)),
            "s": self.global_encoder(torch.cat([images, low_band], dim=1)),
        }
        predictions = [
            classifier(upsampler(stages[name[0]][int(name[1]) - 1]))
            for (name, upsampler), classifier in zip(self.upsamplers.items(), self.classifiers, strict=True)
        ]
        logits = at_least_float32(torch.cat(predictions, dim=1))
        if self.gate is not None:
            logits = logits * self.gate(inputs)
        return resize_aligned(logits.sum(dim=1, keepdim=True), inputs.shape[2:])[..., :height, :width]

    def loss(self, images: Tensor, masks: Tensor) -> dict[str, Tensor]:
        return {"mask": pixel_cross_entropy(self(images), masks)}

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return map_state_dict_keys(state_dict, self, KEY_RENAMES, unused=UNUSED_KEYS)
