"""Two HRNet streams, one for colour and one for the JPEG file's quantized DCT coefficients.

docs/baselines/cat-net.md lists the published details and this implementation's choices.
"""

import re
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.models.hrnet import HighResolutionModule
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector, HarnessError
from harness.nn import (
    at_least_float32,
    compute_weighted_cross_entropy,
    conv_norm_relu,
    load_pretrained_weights,
    pad_to_multiple,
    resize,
    two_class_logit,
    with_he_weights,
    without_autocast,
)

BLOCK_SIZE = 8
MAX_MAGNITUDE = 20
ENTRY_CHANNELS = 4
FORGED_PIXEL_WEIGHT = 2.5 / 0.5

# From the keys of the authors' checkpoint to this module's.
KEY_RENAMES = {
    r"((?:conv|bn)[12]|layer1|transition[1-3]|stage[2-4])\.": r"colour.\1.",
    r"dc_(layer0_dil|layer1_tail|layer2|transition[23]|stage[34])\.": r"dct.\1.",
    r"transition4\.": "reductions.",
    r"stage5\.": "fusion.",
    r"last_layer\.": "head.",
}


class Dimensions(NamedTuple):
    stem_width: int = 64
    widths: tuple[int, ...] = (48, 96, 192, 384)  # At strides 4, 8, 16 and 32.
    block_count: int = 4
    colour_module_counts: tuple[int, ...] = (1, 4, 3)
    dct_module_counts: tuple[int, ...] = (3, 2)


TINY = Dimensions(8, (8, 10, 12, 14), 1, (1, 1, 1), (1, 1))


class BilinearHRModule(HighResolutionModule):
    """timm's HRNet module, but its fusion upsamples bilinearly, to each branch's actual size."""

    def __init__(self, widths: Sequence[int], block_count: int) -> None:
        branch_count = len(widths)
        super().__init__(
            branch_count, BasicBlock, (block_count,) * branch_count, list(widths), tuple(widths), "SUM"
        )
        for target, routes in enumerate(self.fuse_layers):
            for from_coarser in routes[target + 1 :]:
                del from_coarser[-1]  # timm's nearest-neighbour upsampling

    def forward(self, x: list[Tensor]) -> list[Tensor]:
        branches = [blocks(maps) for blocks, maps in zip(self.branches, x, strict=True)]
        fused = []
        for target, routes in zip(branches, self.fuse_layers, strict=True):
            pairs = zip(routes, branches, strict=True)
            first, *rest = [resize(route(maps), target.shape[2:]) for route, maps in pairs]
            fused.append(F.relu(sum(rest, first)))
        return fused


def create_stage(widths: Sequence[int], module_count: int, block_count: int) -> nn.Sequential:
    return nn.Sequential(*(BilinearHRModule(widths, block_count) for _ in range(module_count)))


def create_blocks(block: Any, in_channels: int, width: int, block_count: int) -> nn.Sequential:
    """Create residual blocks of the class `block`. The first has a projection shortcut."""
    out_channels = width * block.expansion
    shortcut = conv_norm_relu(in_channels, out_channels, 1, bias=False)[:2]
    rest = (block(out_channels, width) for _ in range(block_count - 1))
    return nn.Sequential(block(in_channels, width, downsample=shortcut), *rest)


class Transition(nn.ModuleList):
    """Append a branch at half the resolution of the coarsest one. The others pass through `existing`."""

    def __init__(self, existing: Sequence[nn.Module], in_channels: int, out_channels: int) -> None:
        new_branch = nn.Sequential(conv_norm_relu(in_channels, out_channels, stride=2, bias=False))
        super().__init__([*existing, new_branch])

    def forward(self, branches: list[Tensor]) -> list[Tensor]:
        return [layers(maps) for layers, maps in zip(self, [*branches, branches[-1]], strict=True)]


def create_transition(widths: Sequence[int]) -> Transition:
    """Create the transition that adds the last of `widths` and leaves the other branches unchanged."""
    return Transition([nn.Identity() for _ in widths[:-1]], widths[-2], widths[-1])


class ColourStream(nn.Module):
    """HRNetV2-W48 without its classifier, with timm's parameter names."""

    def __init__(self, dimensions: Dimensions) -> None:
        super().__init__()
        stem_width, widths, block_count, module_counts, _ = dimensions
        self.conv1, self.bn1, _ = conv_norm_relu(3, stem_width, stride=2, bias=False)
        self.conv2, self.bn2, _ = conv_norm_relu(stem_width, stem_width, stride=2, bias=False)
        self.layer1 = create_blocks(Bottleneck, stem_width, stem_width, block_count)
        first_branch = conv_norm_relu(4 * stem_width, widths[0], bias=False)
        self.transition1 = Transition([first_branch], 4 * stem_width, widths[1])
        self.stage2 = create_stage(widths[:2], module_counts[0], block_count)
        self.transition2 = create_transition(widths[:3])
        self.stage3 = create_stage(widths[:3], module_counts[1], block_count)
        self.transition3 = create_transition(widths)
        self.stage4 = create_stage(widths, module_counts[2], block_count)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(images))))))
        second = self.stage2(self.transition1([self.layer1(features)]))
        third = self.stage3(self.transition2(second))
        branches: list[Tensor] = self.stage4(self.transition3(third))
        return branches


class DctStream(nn.Module):
    """Map coefficients, (N, 1, H, W), and their tables, (N, 8, 8), to maps at strides 8, 16 and 32."""

    def __init__(self, dimensions: Dimensions) -> None:
        super().__init__()
        stem_width, (_, *widths), block_count, _, module_counts = dimensions
        self.layer0_dil = conv_norm_relu(MAX_MAGNITUDE + 1, stem_width, dilation=BLOCK_SIZE)
        self.layer1_tail = conv_norm_relu(stem_width, ENTRY_CHANNELS, 1, bias=False)
        self.layer2 = create_blocks(BasicBlock, 2 * ENTRY_CHANNELS * BLOCK_SIZE**2, widths[0], block_count)
        self.transition2 = create_transition(widths[:2])
        self.stage3 = create_stage(widths[:2], module_counts[0], block_count)
        self.transition3 = create_transition(widths)
        self.stage4 = create_stage(widths, module_counts[1], block_count)

    def separate_frequencies(self, coefficients: Tensor, tables: Tensor) -> Tensor:
        """Return each block's features by frequency, then the same multiplied by the quantization steps."""
        magnitudes = torch.arange(MAX_MAGNITUDE + 1, device=coefficients.device)[:, None, None]
        volume = (coefficients.abs().clamp(max=MAX_MAGNITUDE) == magnitudes).to(coefficients.dtype)
        features = F.pixel_unshuffle(self.layer1_tail(self.layer0_dil(volume)), BLOCK_SIZE)
        steps = tables.flatten(1).repeat(1, ENTRY_CHANNELS)[..., None, None]
        return torch.cat([features, features * steps], dim=1)

    def forward(self, coefficients: Tensor, tables: Tensor) -> list[Tensor]:
        with without_autocast(coefficients.device):
            features = self.separate_frequencies(at_least_float32(coefficients), tables)
        third = self.stage3(self.transition2([self.layer2(features)]))
        branches: list[Tensor] = self.stage4(self.transition3(third))
        return branches


def select_tensors(module: nn.Module, prefix: str, checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of `module`, which a classifier's `checkpoint` stores under `prefix`."""
    return {key: checkpoint[prefix + key] for key in module.state_dict() if prefix + key in checkpoint}


def convert_key(key: str) -> str:
    """Rename a key of the authors' checkpoint. Return an unknown key unchanged."""
    for pattern, replacement in KEY_RENAMES.items():
        if match := re.match(pattern, key):
            return match.expand(replacement) + key[match.end() :]
    return key


class CATNet(Detector):
    title = "CAT-Net"
    version = 1
    paper = (
        "Kwon, Nam, Yu, Lee and Kim, Learning JPEG Compression Artifacts for Image Manipulation Detection "
        "and Localization, 2022"
    )
    fidelity = "complete description"
    departures = (
        "The DCT stream starts from random weights unless 'dct_weights' names the authors' file. Logits are "
        "upsampled to the image's size. The colour stream sees an image that is not a JPEG without "
        "recompression. Batch-norm momentum is 0.1, not 0.01."
    )
    released = {
        "files": {"CAT_full_v2.pth.tar": {}},
        "page": "https://github.com/mjkwon2021/CAT-Net",
        "licence": "CC BY 4.0",
        "trained_on": ["casia2", "fantastic-reality", "imd2020", "tampcoco", "compraise"],
        "mode": "native",
    }

    def __init__(
        self,
        pretrained: bool = True,
        hrnet_weights: Path | None = None,
        dct_weights: Path | None = None,
        tiny: bool = False,
    ) -> None:
        super().__init__()
        dimensions = TINY if tiny else Dimensions()
        self.colour, self.dct = ColourStream(dimensions), DctStream(dimensions)
        finest, *coarser = dimensions.widths
        joined_widths = [finest, *(2 * width for width in coarser)]
        reduced_widths = [width // 2 for width in dimensions.widths]
        self.reductions = nn.ModuleList(
            conv_norm_relu(joined, reduced, bias=False)
            for joined, reduced in zip(joined_widths, reduced_widths, strict=True)
        )
        self.fusion = create_stage(reduced_widths, 1, dimensions.block_count)
        head_width = sum(reduced_widths)
        self.head = nn.Sequential(*conv_norm_relu(head_width, head_width, 1), nn.Conv2d(head_width, 2, 1))
        with_he_weights(self)
        if (pretrained and not tiny) or hrnet_weights:
            source = hrnet_weights or "timm/hrnet_w48.ms_in1k"
            select = partial(select_tensors, self.colour, "")
            load_pretrained_weights(self.colour, source, select, option="hrnet_weights")
        if dct_weights:
            select = partial(select_tensors, self.dct, "dc_")
            load_pretrained_weights(self.dct, dct_weights, select, option="dct_weights")

    @classmethod
    def check(cls, size: int, **options: Any) -> None:
        if find_spec("jpeglib") is None:
            raise HarnessError(
                "cat-net reads JPEG coefficients with jpeglib: pip install 'forgery-harness[jpeg]'"
            )

    def forward(self, images: Tensor, *, jpeg_coefficients: Tensor, quantization_tables: Tensor) -> Tensor:
        padded = pad_to_multiple(2 * images - 1, BLOCK_SIZE)
        finest, *coarser = self.colour(padded)
        pairs = zip(coarser, self.dct(jpeg_coefficients, quantization_tables), strict=True)
        joined = [finest, *(torch.cat(pair, dim=1) for pair in pairs)]
        branches = self.fusion([reduce(maps) for reduce, maps in zip(self.reductions, joined, strict=True)])
        scores = self.head(torch.cat([resize(maps, finest.shape[2:]) for maps in branches], dim=1))
        return resize(two_class_logit(scores), padded.shape[2:])[..., : images.shape[2], : images.shape[3]]

    def loss(
        self,
        images: Tensor,
        masks: Tensor,
        *,
        valid_masks: Tensor,
        jpeg_coefficients: Tensor,
        quantization_tables: Tensor,
    ) -> dict[str, Tensor]:
        logits = self(images, jpeg_coefficients=jpeg_coefficients, quantization_tables=quantization_tables)
        return {
            "cross_entropy": compute_weighted_cross_entropy(logits, masks, FORGED_PIXEL_WEIGHT, valid_masks)
        }

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return {convert_key(key): tensor for key, tensor in state_dict.items()}
