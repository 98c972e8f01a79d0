"""A full-resolution HRNet whose mask is refined from coarse to fine by spatial and channel correlation.

docs/baselines/pscc-net.md lists the published details and this implementation's choices.
"""

import re
from itertools import pairwise
from typing import Any

import torch
from timm.models.resnet import Bottleneck
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector, DetectorOutput
from harness.nn import (
    WorkingSize,
    at_least_float32,
    conv_norm_relu,
    resize_aligned,
    timm_model,
    without_autocast,
)

WIDTHS = (18, 36, 72, 144)  # Finest scale first, as in every list here.
FOLDS = (4, 2, 2, 1)
IMAGE_CLASS_WEIGHTS = (4, 4 / 3)  # Authentic and forged, for data of which a quarter is authentic.
# Substitutions that turn the keys of the authors' three files into this detector's, applied in order.
KEY_SUBSTITUTIONS = {
    r"^HRNet/conv1": "encoder.stem.0",
    r"^HRNet/bn1": "encoder.stem.1",
    r"^HRNet/conv2": "encoder.stem.3",
    r"^HRNet/bn2": "encoder.stem.4",
    r"^HRNet/layer1": "encoder.stem.6",
    **{rf"^HRNet/transition{index + 1}": f"encoder.stages.{index}.transitions" for index in range(3)},
    **{rf"^HRNet/stage{index + 2}\.0": f"encoder.stages.{index}" for index in range(3)},
    r"\.fuse_layers\.": ".fusions.",
    **{rf"^NLCDetection/getmask{index + 1}": f"mask_heads.{index}" for index in range(4)},
    r"\.theta\.": ".0.query.",
    r"\.phi\.": ".0.key.",
    r"\.g\.": ".0.value.",
    r"\.W_s\.": ".0.spatial.",
    r"\.W_c\.": ".0.channel.",
    r"\.gamma_s$": ".0.spatial_gain",
    r"\.gamma_c$": ".0.channel_gain",
    r"\.getmask\.0": ".1",
    r"\.getmask\.2": ".3",
    r"^DetectionHead/incre_modules\.(\d)\.0": r"image_head.widen.\1",
    r"^DetectionHead/downsamp_modules": "image_head.descend",
    r"^DetectionHead/final_layer": "image_head.reduce",
    r"^DetectionHead/classifier": "image_head.classify",
}


class Stage(nn.Module):
    """A timm HRNet module and its preceding transition, with bilinear fusion for any input size."""

    def __init__(self, transitions: nn.ModuleList, module: Any) -> None:
        super().__init__()
        self.transitions, self.branches, self.fusions = transitions, module.branches, module.fuse_layers
        for target, routes in enumerate(self.fusions):
            for from_coarser in routes[target + 1 :]:
                del from_coarser[-1]  # timm's nearest-neighbour upsampling

    def forward(self, scales: list[Tensor]) -> list[Tensor]:
        paths = zip(self.transitions, self.branches, [*scales, scales[-1]], strict=True)
        scales = [branch(transition(features)) for transition, branch, features in paths]
        fused = []
        for target, routes in zip(scales, self.fusions, strict=True):
            size = target.shape[2:]
            terms = (route(features) for route, features in zip(routes, scales, strict=True))
            first, *rest = (term if term.shape[2:] == size else resize_aligned(term, size) for term in terms)
            fused.append(F.relu(sum(rest, first)))
        return fused


class ShortHRNet(nn.Module):
    """HRNet-W18-small-v2 with one module a stage and no stride in the stem: maps at strides 1, 2, 4 and 8."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        hrnet = timm_model("hrnet_w18_small_v2.ms_in1k", pretrained=pretrained)
        hrnet.conv1.stride = hrnet.conv2.stride = (1, 1)
        self.stem = nn.Sequential(
            hrnet.conv1, hrnet.bn1, hrnet.act1, hrnet.conv2, hrnet.bn2, hrnet.act2, hrnet.layer1
        )
        self.stages = nn.Sequential(
            Stage(hrnet.transition1, hrnet.stage2[0]),
            Stage(hrnet.transition2, hrnet.stage3[0]),
            Stage(hrnet.transition3, hrnet.stage4[0]),
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        scales: list[Tensor] = self.stages([self.stem(images)])
        return scales


class SpatioChannelCorrelation(nn.Module):
    """Attention over positions and over channels, on features reshaped to 1 / `fold` of their size."""

    def __init__(self, channels: int, fold: int) -> None:
        super().__init__()
        self.fold = fold
        depth = channels * fold**2
        self.query, self.key, self.value = (nn.Conv2d(depth, depth, 1) for _ in range(3))
        self.spatial, self.channel = (nn.Conv2d(channels, channels, 1) for _ in range(2))
        self.spatial_gain, self.channel_gain = (nn.Parameter(torch.ones(())) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        batch_size, _, height, width = features.shape
        # The scores are unscaled sums of up to 4096 products: too large for a softmax in half precision.
        with without_autocast(features.device):
            features = at_least_float32(features)
            # As in the authors' code, this is a plain reshape and not a pixel-unshuffle.
            folded = features.reshape(batch_size, -1, height // self.fold, width // self.fold)
            query, key, value = (  # (N, 1, positions, depth), the layout that the fused kernels need
                conv(folded).flatten(2).mT[:, None].contiguous()
                for conv in (self.query, self.key, self.value)
            )
            position_output = F.scaled_dot_product_attention(query, key, value, scale=1).mT
            # The authors do not transpose this term back, so unfolding scrambles its positions.
            channel_output = value @ (query.mT @ key).softmax(dim=-1)
            spatial: Tensor = self.spatial(position_output.reshape(features.shape))
            channel: Tensor = self.channel(channel_output.reshape(features.shape))
            return features + self.spatial_gain * spatial + self.channel_gain * channel


def create_mask_head(channels: int, fold: int) -> nn.Sequential:
    return nn.Sequential(
        SpatioChannelCorrelation(channels, fold),
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 1, 3, padding=1),
    )


class DoublingBottleneck(Bottleneck):
    expansion = 2

    def __init__(self, width: int) -> None:
        shortcut = nn.Sequential(nn.Conv2d(width, 2 * width, 1, bias=False), nn.BatchNorm2d(2 * width))
        super().__init__(width, width, downsample=shortcut)


class ImageHead(nn.Module):
    """Map the four scales to authentic and forged scores for each image, (N, 2)."""

    def __init__(self) -> None:
        super().__init__()
        self.widen = nn.ModuleList(DoublingBottleneck(width) for width in WIDTHS)
        self.descend = nn.ModuleList(
            conv_norm_relu(2 * fine, 2 * coarse, 3, stride=2) for fine, coarse in pairwise(WIDTHS)
        )
        self.reduce = conv_norm_relu(2 * WIDTHS[-1], 128, 1)
        self.classify = nn.Sequential(nn.Linear(128, 16), nn.ReLU(inplace=True), nn.Linear(16, 2))

    def forward(self, scales: list[Tensor]) -> Tensor:
        merged, *coarser = (widen(features) for widen, features in zip(self.widen, scales, strict=True))
        for descend, features in zip(self.descend, coarser, strict=True):
            merged = descend(merged) + features
        return at_least_float32(self.classify(self.reduce(merged).mean(dim=(2, 3))))


def balanced_cross_entropy(logits: Tensor, masks: Tensor, valid_masks: Tensor | None = None) -> Tensor:
    """Compute cross-entropy with equal total weight per class; unweighted if no pixel is forged."""
    forged = resize_aligned(masks, logits.shape[2:]) > 0.5
    targets = forged.to(logits.dtype)
    pixel_weights = torch.ones_like(targets)
    if valid_masks is not None:
        pixel_weights = pixel_weights * (resize_aligned(valid_masks, logits.shape[2:]) > 0.5)
        pixel_weights = pixel_weights / pixel_weights.mean()
    forged_fraction = (targets * pixel_weights).mean()
    class_fractions = torch.where(forged, forged_fraction, 1 - forged_fraction)
    weights = torch.where((forged_fraction > 0) & (pixel_weights > 0), 0.5 / class_fractions, 1)
    return F.binary_cross_entropy_with_logits(logits, targets, weights * pixel_weights)


def resize_as_probabilities(logits: Tensor, size: torch.Size) -> Tensor:
    """Return the logits of the resized probabilities. Resizing both classes keeps those near 1 distinct."""
    probabilities = resize_aligned(torch.cat([logits, -logits], dim=1).sigmoid(), size)
    forged, authentic = probabilities.clamp(min=torch.finfo(logits.dtype).tiny).log().chunk(2, dim=1)
    return forged - authentic


class PSCCNet(Detector):
    title = "PSCC-Net"
    version = 1
    paper = (
        "Liu, Liu, Chen and Liu, PSCC-Net: Progressive Spatio-Channel Correlation Network for Image "
        "Manipulation Detection and Localization, 2022"
    )
    fidelity = "complete description"
    departures = "Batch-norm momentum is 0.1, not 0.01."
    released = {
        "files": {
            "HRNet.pth": {
                "url": "https://raw.githubusercontent.com/proteus1991/PSCC-Net/"
                "53e5ff77d8dc5feddda060cd085f9b765761f816/checkpoint/"
                "HRNet_checkpoint/HRNet.pth",
                "sha256": "d3b21edc4930187a6801cc818bd7b999fb5d8078d8f2e2193572e91ea5160096",
            },
            "NLCDetection.pth": {
                "url": "https://raw.githubusercontent.com/proteus1991/PSCC-Net/"
                "53e5ff77d8dc5feddda060cd085f9b765761f816/checkpoint/"
                "NLCDetection_checkpoint/NLCDetection.pth",
                "sha256": "11ea3461253cf059b299ad4b6b89008485f94a2d2b2da83ec28c2282a095b00b",
            },
            "DetectionHead.pth": {
                "url": "https://raw.githubusercontent.com/proteus1991/PSCC-Net/"
                "53e5ff77d8dc5feddda060cd085f9b765761f816/checkpoint/"
                "DetectionHead_checkpoint/DetectionHead.pth",
                "sha256": "a17581e8a3489a360257a266ca9b2db1b7c9b43337fbcc4aeb8d751f593f66f5",
            },
        },
        "page": "https://github.com/proteus1991/PSCC-Net",
        "licence": "MIT",
        "trained_on": ["PSCC-Net's synthetic forgeries"],
        "mode": "native",
        "options": {"resize_probabilities": True},
    }

    image_class_weights: Tensor

    def __init__(
        self,
        pretrained: bool = True,
        image_head: bool = True,
        working_size: WorkingSize = 256,
        resize_probabilities: bool = False,
    ) -> None:
        super().__init__()
        self.working_size, self.resize_probabilities = working_size, resize_probabilities
        self.encoder = ShortHRNet(pretrained)
        self.mask_heads = nn.ModuleList(map(create_mask_head, WIDTHS, FOLDS))
        self.image_head = ImageHead() if image_head else None
        self.register_buffer("image_class_weights", torch.tensor(IMAGE_CLASS_WEIGHTS), persistent=False)

    def extract_scales(self, images: Tensor) -> list[Tensor]:
        """Encode `images` at their original size, then resize to `working_size` / (1, 2, 4, 8)."""
        stages = self.encoder(images)
        return [resize_aligned(maps, self.working_size // 2**octave) for octave, maps in enumerate(stages)]

    def predict_masks(self, scales: list[Tensor]) -> list[Tensor]:
        """Return logits at each scale. From coarse to fine, each mask gates the next scale's features."""
        logits: list[Tensor] = []
        for head, features in reversed(list(zip(self.mask_heads, scales, strict=True))):
            if logits:
                features = features * resize_aligned(logits[0].sigmoid(), features.shape[2:])
            logits.insert(0, at_least_float32(head(features)))
        return logits

    def forward(self, images: Tensor) -> DetectorOutput:
        # On a CPU, the full-resolution encoder is a third faster in this layout.
        scales = self.extract_scales(images.contiguous(memory_format=torch.channels_last))
        resize = resize_as_probabilities if self.resize_probabilities else resize_aligned
        mask_logits = resize(self.predict_masks(scales)[0], images.shape[2:])
        if self.image_head is None:
            return DetectorOutput(mask_logits)
        authentic, forged = self.image_head(scales).unbind(dim=1)
        return DetectorOutput(mask_logits, forged - authentic)

    def loss(self, images: Tensor, masks: Tensor, *, valid_masks: Tensor | None = None) -> dict[str, Tensor]:
        """Compute balanced cross-entropy at each of the four scales, plus the image head's cross-entropy."""
        scales = self.extract_scales(images)
        terms = {
            f"mask_{logits.shape[2]}": balanced_cross_entropy(logits, masks, valid_masks)
            for logits in self.predict_masks(scales)
        }
        if self.image_head is not None:
            is_forged = (masks.amax(dim=(1, 2, 3)) > 0.5).long()
            terms["image"] = F.cross_entropy(self.image_head(scales), is_forged, self.image_class_weights)
        return terms

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        converted = {}
        for name, tensor in state_dict.items():
            for pattern, replacement in KEY_SUBSTITUTIONS.items():
                name = re.sub(pattern, replacement, name)
            if self.image_head is not None or not name.startswith("image_head."):
                converted[name] = tensor.squeeze(0) if name.endswith("_gain") else tensor
        return converted
