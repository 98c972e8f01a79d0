"""Two transformer encoders, for colour and for a learned noise residual, with confidence and detection heads.

docs/baselines/trufor.md lists the published details and this implementation's choices. The authors' weights,
including Noiseprint++, are licensed for non-profit use only.
"""

import re
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Literal, Self

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector, DetectorOutput
from harness.nn import (
    MitVariant,
    MixTransformer,
    at_least_float32,
    compute_weighted_cross_entropy,
    conv_norm_relu,
    convert_mit_key,
    load_pretrained_weights,
    resize,
    two_class_logit,
    with_he_weights,
    without_autocast,
)

NOISEPRINT_URL = (
    "https://raw.githubusercontent.com/grip-unina/TruFor/d8c37193af3dd8c1da4afea72c447be844cf0771/"
    "TruFor_train_test/pretrained_models/noiseprint++/noiseprint++.th"
)
NOISEPRINT_SHA256 = "51c153596efecdfc9bdff1b961d63855b943e6a8fd37083cc7499e60b36dd8bf"
FORGED_PIXEL_WEIGHT = 2.5 / 0.5
AUTHENTIC_IMAGE_WEIGHT, FORGED_IMAGE_WEIGHT = 0.5 / 0.3, 0.5 / 0.7
MAX_AUTHENTIC_PIXEL_COUNT = 3  # An image with more forged pixels is labelled forged.

# From the keys of the authors' checkpoint to this module's. The encoders' keys go through `convert_mit_key`.
KEY_RENAMES = {
    r"dncnn\.": "noiseprint.",
    r"backbone\.FRMs\.(\d)\.(channel|spatial)_weights\.mlp\.": r"rectifications.\1.\2_gate.",
    r"backbone\.FFMs\.(\d)\.cross\.(?:cross_attn\.)?([a-z_]+)1\.": r"fusions.\1.colour.\2.",
    r"backbone\.FFMs\.(\d)\.cross\.(?:cross_attn\.)?([a-z_]+)2\.": r"fusions.\1.noise.\2.",
    r"backbone\.FFMs\.(\d)\.channel_emb\.": r"fusions.\1.",
    r"decode_head\.": "mask_decoder.",
    r"decode_head_conf\.": "confidence_decoder.",
    r"detection\.": "image_head.",
}


def create_noiseprint(width: int) -> nn.Sequential:
    """Create Noiseprint++: 17 convolutions from RGB to one residual channel."""
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.ReLU(inplace=True),
        *(layer for _ in range(15) for layer in conv_norm_relu(width, width, bias=False)),
        nn.Conv2d(width, 1, 3, padding=1),
    )


class Rectification(nn.Module):
    """Add to each stream the other one, weighted by a channel gate and a spatial gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channel_gate = nn.Sequential(
            nn.Linear(4 * width, 4 * width), nn.ReLU(), nn.Linear(4 * width, 2 * width), nn.Sigmoid()
        )
        self.spatial_gate = nn.Sequential(
            nn.Conv2d(2 * width, width, 1), nn.ReLU(), nn.Conv2d(width, 2, 1), nn.Sigmoid()
        )

    def forward(self, colour: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([colour, noise], dim=1)
        pooled = torch.cat([both.mean(dim=(2, 3)), both.amax(dim=(2, 3))], dim=1)
        colour_channels, noise_channels = self.channel_gate(pooled)[..., None, None].chunk(2, dim=1)
        colour_positions, noise_positions = self.spatial_gate(both).chunk(2, dim=1)
        return (
            colour + 0.5 * (noise_channels + noise_positions) * noise,
            noise + 0.5 * (colour_channels + colour_positions) * colour,
        )


class CrossAttentionStream(nn.Module):
    """One stream's half of the cross-attention. Tokens are (N, positions, width)."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.channel_proj = nn.Linear(width, 2 * width)
        self.kv = nn.Linear(width, 2 * width, bias=False)
        self.end_proj = nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)

    def split_heads(self, tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, 2, (self.head_count, -1)).transpose(1, 2)

    def compute_context(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the projected tokens and their context, (N, heads, key channels, value channels)."""
        projected = F.relu(self.channel_proj(tokens))
        keys, values = map(self.split_heads, self.kv(projected.chunk(2, dim=2)[1]).chunk(2, dim=2))
        with without_autocast(tokens.device):  # Each score sums over all positions, and overflows float16.
            scores = at_least_float32(keys).mT @ at_least_float32(values) * keys.shape[3] ** -0.5
        return projected, scores.softmax(dim=2)

    def forward(self, tokens: Tensor, projected: Tensor, other_context: Tensor) -> Tensor:
        bypass, queries = projected.chunk(2, dim=2)
        attended = (self.split_heads(queries) @ other_context).transpose(1, 2).flatten(2)
        output: Tensor = self.norm(tokens + self.end_proj(torch.cat([bypass, attended], dim=2)))
        return output


class Fusion(nn.Module):
    """Exchange the two streams' contexts, then merge the streams into one map of `width` channels."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.colour, self.noise = (CrossAttentionStream(width, head_count) for _ in range(2))
        self.residual = nn.Conv2d(2 * width, width, 1, bias=False)
        self.channel_embed = nn.Sequential(
            nn.Conv2d(2 * width, width, 1),
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 1),
            nn.BatchNorm2d(width),
        )
        self.norm = nn.BatchNorm2d(width)

    def forward(self, colour: Tensor, noise: Tensor) -> Tensor:
        colour_tokens, noise_tokens = colour.flatten(2).mT, noise.flatten(2).mT
        colour_projected, colour_context = self.colour.compute_context(colour_tokens)
        noise_projected, noise_context = self.noise.compute_context(noise_tokens)
        streams = [
            self.colour(colour_tokens, colour_projected, noise_context),
            self.noise(noise_tokens, noise_projected, colour_context),
        ]
        both = torch.cat(streams, dim=2).mT.unflatten(2, colour.shape[2:])
        fused: Tensor = self.norm(self.residual(both) + self.channel_embed(both))
        return fused


class Decoder(nn.Module):
    """SegFormer's all-MLP decoder: from four maps, finest first, to scores at the finest resolution."""

    def __init__(self, widths: Sequence[int], width: int, out_channels: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(in_width, width) for in_width in widths)
        self.linear_fuse = conv_norm_relu(len(widths) * width, width, 1, eps=1e-3)
        self.dropout = nn.Dropout2d(0.1)
        self.linear_pred = nn.Conv2d(width, out_channels, 1)

    def forward(self, stages: list[Tensor]) -> Tensor:
        projected = [
            resize(project(maps.movedim(1, 3)).movedim(3, 1), stages[0].shape[2:])
            for project, maps in zip(self.projections, stages, strict=True)
        ]
        features = self.linear_fuse(torch.cat(projected[::-1], dim=1))
        return at_least_float32(self.linear_pred(self.dropout(features)))


def pool_statistics(maps: Tensor, log_weights: Tensor) -> Tensor:
    """Return the weighted soft minimum, soft maximum, mean and mean square of each map, (N, 4)."""
    values, log_weights = maps.flatten(1), log_weights.flatten(1).log_softmax(dim=1)
    statistics = [
        -(log_weights - values).logsumexp(dim=1),
        (log_weights + values).logsumexp(dim=1),
        (log_weights.exp() * values).sum(dim=1),
        (log_weights.exp() * values.square()).sum(dim=1),
    ]
    return torch.stack(statistics, dim=1)


def compute_dice_loss(logits: Tensor, masks: Tensor, valid_masks: Tensor) -> Tensor:
    probabilities, pixels = logits.sigmoid() * valid_masks, (1, 2, 3)
    squares = (probabilities.square() + masks.square()).sum(pixels)
    return 1 - (2 * (probabilities * masks).sum(pixels) / (squares + 1e-5)).mean()


def erode_masks(masks: Tensor, size: int) -> Tensor:
    """Erode by a `size`×`size` square. The image border does not erode."""
    return -F.max_pool2d(-masks, size, stride=1, padding=size // 2)


def compute_confidence_loss(
    confidence_logits: Tensor, mask_logits: Tensor, masks: Tensor, valid_masks: Tensor
) -> Tensor:
    """Compute the mean squared error against the true class's probability, away from region boundaries."""
    targets = (mask_logits * (2 * masks - 1)).sigmoid()
    counted = erode_masks(masks, 15) + erode_masks((1 - masks) * valid_masks, 11)
    return (counted * (confidence_logits.sigmoid() - targets).square()).sum() / counted.sum().clamp(min=1)


def compute_detection_loss(image_logits: Tensor, masks: Tensor) -> Tensor:
    labels = (masks.sum(dim=(1, 2, 3)) > MAX_AUTHENTIC_PIXEL_COUNT).to(image_logits.dtype)
    weights = labels * FORGED_IMAGE_WEIGHT + (1 - labels) * AUTHENTIC_IMAGE_WEIGHT
    return F.binary_cross_entropy_with_logits(image_logits, labels, weights)


def convert_key(key: str) -> str:
    """Rename a key of the authors' checkpoint. Return an unknown key unchanged."""
    match = re.fullmatch(r"backbone\.(extra_)?(.+)", key)
    if match and (name := convert_mit_key(match[2])) != match[2]:
        return f"{'noise' if match[1] else 'colour'}_encoder.{name}"
    for pattern, replacement in KEY_RENAMES.items():
        if match := re.match(pattern, key):
            name = match.expand(replacement) + key[match.end() :]
            return re.sub(r"linear_c([1-4])\.proj", lambda scale: f"projections.{int(scale[1]) - 1}", name)
    return key


class TruFor(Detector):
    title = "TruFor"
    version = 1
    paper = (
        "Guillaro, Cozzolino, Sud, Dufour and Verdoliva, TruFor: Leveraging All-Round Clues for Trustworthy "
        "Image Forgery Detection and Localization, 2023"
    )
    fidelity = "complete description"
    departures = (
        "By default the two training phases run at once, with the confidence and detection heads on detached "
        "features. With 'pretrained: false' and no 'noiseprint_weights', the noise extractor is random."
    )
    released = {
        "files": {
            "trufor.pth.tar": {
                "url": "https://www.grip.unina.it/download/prog/TruFor/TruFor_weights.zip",
                "member": "trufor.pth.tar",
            }
        },
        "page": "https://github.com/grip-unina/TruFor",
        "licence": "informational and non-profit use only, with attribution",
        "trained_on": ["casia2", "fantastic-reality", "imd2020", "tampcoco", "compraise"],
        "mode": "native",
    }

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        pretrained: bool = True,
        mit_weights: Path | None = None,
        noiseprint_weights: Path | None = None,
        phase: Literal["joint", "localization", "detection"] = "joint",
        tiny: bool = False,
    ) -> None:
        super().__init__()
        self.phase, pretrained = phase, pretrained and not tiny
        variant: MitVariant = "mit_test" if tiny else "mit_b2"
        self.noiseprint = with_he_weights(create_noiseprint(4 if tiny else 64))
        self.colour_encoder, self.noise_encoder = (
            MixTransformer(variant, pretrained=pretrained, weights=mit_weights) for _ in range(2)
        )
        if pretrained or noiseprint_weights:
            load_pretrained_weights(
                self.noiseprint,
                noiseprint_weights or NOISEPRINT_URL,
                itemgetter("network"),
                option="noiseprint_weights",
                sha256=NOISEPRINT_SHA256,
            )
        widths, decoder_width = self.colour_encoder.widths, 16 if tiny else 512
        self.rectifications = nn.ModuleList(map(Rectification, widths))
        self.fusions = nn.ModuleList(map(Fusion, widths, MixTransformer.head_counts))
        self.mask_decoder = Decoder(widths, decoder_width, 2)
        self.confidence_decoder = Decoder(widths, decoder_width, 1)
        self.image_head = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 1))
        for name, values in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)
        for module in self.list_frozen_modules():
            module.requires_grad_(False).eval()

    def list_frozen_modules(self) -> list[nn.Module]:
        heads: list[nn.Module] = [self.confidence_decoder, self.image_head]
        if self.phase == "detection":
            return [module for module in self.children() if module not in heads]
        return [self.noiseprint, *(heads if self.phase == "localization" else [])]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.list_frozen_modules():
            module.eval()
        return self

    def encode_images(self, images: Tensor) -> list[Tensor]:
        """Return the four fused maps, finest first."""
        with without_autocast(images.device):
            images = at_least_float32(images) * (255 / 256)  # The authors divide 8-bit values by 256.
            colour, noise = (images - self.mean) / self.std, self.noiseprint(images).expand(-1, 3, -1, -1)
        stages = []
        for index, (rectify, fuse) in enumerate(zip(self.rectifications, self.fusions, strict=True)):
            colour, noise = rectify(
                self.colour_encoder.run_stage(index, colour), self.noise_encoder.run_stage(index, noise)
            )
            stages.append(fuse(colour, noise))
        return stages

    def predict_maps(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return forgery and confidence logits, (N, 1, H, W). The localization phase has no confidence."""
        height, width = images.shape[2:]
        size = max(height, MixTransformer.min_size), max(width, MixTransformer.min_size)
        stages = self.encode_images(F.pad(images, (0, size[1] - width, 0, size[0] - height), value=0.5))
        mask_logits = resize(two_class_logit(self.mask_decoder(stages)), size)[..., :height, :width]
        if self.phase == "localization":
            return mask_logits, None
        confidence_logits = self.confidence_decoder([maps.detach() for maps in stages])
        return mask_logits, resize(confidence_logits, size)[..., :height, :width]

    def predict_image_logits(self, mask_logits: Tensor, confidence_logits: Tensor) -> Tensor:
        with without_autocast(mask_logits.device):
            statistics = [
                pool_statistics(confidence_logits, torch.zeros_like(confidence_logits)),
                pool_statistics(mask_logits.detach(), F.logsigmoid(confidence_logits)),
            ]
            image_logits: Tensor = self.image_head(torch.cat(statistics, dim=1))
        return image_logits[:, 0]

    def forward(self, images: Tensor) -> DetectorOutput:
        mask_logits, confidence_logits = self.predict_maps(images)
        if confidence_logits is None:
            return DetectorOutput(mask_logits)
        return DetectorOutput(mask_logits, self.predict_image_logits(mask_logits, confidence_logits))

    def loss(self, images: Tensor, masks: Tensor, *, valid_masks: Tensor) -> dict[str, Tensor]:
        """Return the terms of `phase`. The confidence and detection terms never train the localizer."""
        logits, confidence_logits = self.predict_maps(images)
        masks, terms = masks * valid_masks, {}
        if self.phase != "detection":
            cross_entropy = compute_weighted_cross_entropy(logits, masks, FORGED_PIXEL_WEIGHT, valid_masks)
            terms["cross_entropy"] = 0.3 * cross_entropy
            terms["dice"] = 0.7 * compute_dice_loss(logits, masks, valid_masks)
        if confidence_logits is not None:
            terms["confidence"] = compute_confidence_loss(
                confidence_logits, logits.detach(), masks, valid_masks
            )
            image_logits = self.predict_image_logits(logits, confidence_logits)
            terms["detection"] = 0.5 * compute_detection_loss(image_logits, masks)
        return terms

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return {convert_key(key): tensor for key, tensor in state_dict.items()}
