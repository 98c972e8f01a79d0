"""A UniFormer whose attention is restricted to interleaved lattices of tokens, with a multi-scale head.

docs/baselines/sparse-vit.md lists the published details and this implementation's choices.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers.attention import Attention
from timm.layers.drop import DropPath
from timm.layers.mlp import Mlp
from timm.layers.norm import LayerNorm2d
from timm.models.pvt_v2 import MlpWithDepthwiseConv
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize_image

from harness import Detector
from harness.nn import (
    KeyRenames,
    at_least_float32,
    load_pretrained_weights,
    map_state_dict_keys,
    pad_to_multiple,
    pixel_cross_entropy,
    resize,
)


class Architecture(NamedTuple):
    widths: tuple[int, int, int, int]
    head_width: int
    conv_depths: tuple[int, int]
    sparsity_rates: tuple[tuple[int, ...], tuple[int, ...]]  # Of each block of stages 3 and 4.


FULL_SIZE = Architecture(
    (64, 128, 320, 512), 64, (5, 8), ((8,) * 5 + (4,) * 5 + (2,) * 5 + (1,) * 5, (2,) * 4 + (1,) * 3)
)
TINY = Architecture((8, 16, 24, 32), 8, (1, 1), ((8, 4, 2, 1), (2, 1)))
SIZE_MULTIPLE = 128  # Stride 16 at sparsity rate 8.
MAX_DROP_PATH_RATE = 0.2
INITIAL_SCALE = 1e-6
UNIFORMER_REPOSITORY, UNIFORMER_FILE = "Sense-X/uniformer_image", "uniformer_base_ls_in1k.pth"
PRETRAINED_KEYS = re.compile(r"(stages\.[01]|embeddings\.\d\.0)\..+|.+\.gamma_[12]")
UNIFORMER_RENAMES: KeyRenames = {
    r"\bpatch_embed([1-4])\.proj\.": lambda match: f"embeddings.{int(match[1]) - 1}.0.",
    r"\bpatch_embed([1-4])\.norm\.": lambda match: f"embeddings.{int(match[1]) - 1}.1.",
    r"\bblocks([1-4])\.": lambda match: f"stages.{int(match[1]) - 1}.",
}
KEY_RENAMES: KeyRenames = {
    r"^encoder_net\.norm([34])\.": lambda match: f"encoder.norms.{int(match[1]) - 3}.",
    r"^encoder_net\.": "encoder.",
    **UNIFORMER_RENAMES,
    r"\.dwconv\.dwconv\.": ".dwconv.",
    r"^lmu\.conv_layer([1-4])\.": lambda match: f"head.projections.{int(match[1]) - 1}.",
    r"^lmu\.gamma([1-6])$": lambda match: f"head.scales.{int(match[1]) - 1}",
    r"^lmu\.norm\.": "head.norm.",
    r"^lmu\.conv_last\.": "head.classifier.",
}
UNUSED_KEYS = r"encoder_net\.(blocks[34]\.\d+\.pos_embed|norm[12])\.(weight|bias)"


class ConvBlock(nn.Module):
    """UniFormer's local block, in which `attn` is a depthwise convolution. The names are the checkpoint's."""

    def __init__(self, width: int, drop_path_rate: float) -> None:
        super().__init__()
        self.pos_embed = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.conv1, self.conv2 = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.attn = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.mlp = Mlp(width, 4 * width, use_conv=True)
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, features: Tensor) -> Tensor:
        features = features + self.pos_embed(features)
        features = features + self.drop_path(self.conv2(self.attn(self.conv1(self.norm1(features)))))
        outputs: Tensor = features + self.drop_path(self.mlp(self.norm2(features)))
        return outputs


class SparseAttentionBlock(nn.Module):
    """A transformer block in which tokens attend to those with the same row and column modulo `rate`."""

    def __init__(self, width: int, head_width: int, rate: int, drop_path_rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.attn = Attention(width, width // head_width, qkv_bias=True)
        self.mlp = MlpWithDepthwiseConv(width, 4 * width)
        self.gamma_1, self.gamma_2 = (nn.Parameter(torch.full((width,), INITIAL_SCALE)) for _ in range(2))
        self.drop_path = DropPath(drop_path_rate)
        for layer in (self.attn.qkv, self.attn.proj, self.mlp.fc1, self.mlp.fc2):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        """Transform `features`, (N, C, H, W), where H and W are multiples of `rate`."""
        _, channels, height, width = features.shape
        rows, columns, rate = height // self.rate, width // self.rate, self.rate
        tokens = features.flatten(2).mT
        lattices = (
            self.norm1(tokens).reshape(-1, rows, rate, columns, rate, channels).permute(0, 2, 4, 1, 3, 5)
        )
        attended = self.attn(lattices.reshape(-1, rows * columns, channels))
        attended = attended.reshape(lattices.shape).permute(0, 3, 1, 4, 2, 5).reshape(tokens.shape)
        tokens = tokens + self.drop_path(self.gamma_1 * attended)
        tokens = tokens + self.drop_path(self.gamma_2 * self.mlp(self.norm2(tokens), [height, width]))
        outputs: Tensor = tokens.mT.reshape(features.shape)
        return outputs


class SparseUniFormer(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths, head_width, conv_depths, sparsity_rates = architecture
        block_count = sum(conv_depths) + sum(map(len, sparsity_rates))
        drop_rates = (MAX_DROP_PATH_RATE * index / (block_count - 1) for index in range(block_count))
        self.embeddings = nn.ModuleList(
            nn.Sequential(nn.Conv2d(in_width, width, patch_size, patch_size), LayerNorm2d(width, eps=1e-5))
            for in_width, width, patch_size in zip((3, *widths[:3]), widths, (4, 2, 2, 2), strict=True)
        )
        stages: list[list[nn.Module]] = [
            [ConvBlock(width, next(drop_rates)) for _ in range(depth)]
            for width, depth in zip(widths[:2], conv_depths, strict=True)
        ]
        stages += [
            [SparseAttentionBlock(width, head_width, rate, next(drop_rates)) for rate in rates]
            for width, rates in zip(widths[2:], sparsity_rates, strict=True)
        ]
        self.stages = nn.ModuleList(nn.Sequential(*blocks) for blocks in stages)
        self.norms = nn.ModuleList(LayerNorm2d(width, eps=1e-6) for width in widths[2:])

    def forward(self, features: Tensor) -> list[Tensor]:
        """Return the output of the last block at each sparsity rate: four at stride 16 and two at 32."""
        outputs: list[Tensor] = []
        for index, (embedding, stage) in enumerate(zip(self.embeddings, self.stages, strict=True)):
            features = embedding(features)
            if index < 2:
                features = stage(features)
                continue
            outputs_by_rate: dict[Any, Tensor] = {}
            for block in stage.children():
                features = outputs_by_rate[block.rate] = block(features)
            outputs_by_rate[1] = self.norms[index - 2](features)
            outputs += outputs_by_rate.values()
        return outputs


def select_pretrained_tensors(checkpoint: dict[str, Any], encoder: nn.Module) -> dict[str, Tensor]:
    """Take the convolutions, batch norms and layer scales from UniFormer's ImageNet `checkpoint`.

    The authors reinitialise every linear layer and LayerNorm, so those keep the values in `encoder`.
    """
    pretrained = map_state_dict_keys(checkpoint.get("model", checkpoint), encoder, UNIFORMER_RENAMES)
    selected = dict(encoder.state_dict())
    for key in filter(PRETRAINED_KEYS.fullmatch, list(selected)):
        if key not in pretrained:
            raise ValueError(f"the checkpoint has no tensor for '{key}'")
        selected[key] = pretrained[key]
    return selected


class FusionHead(nn.Module):
    """Sum the encoder's six maps with learned channel scales, and map the sum to logits at stride 16."""

    def __init__(self, fine_width: int, width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            nn.Conv2d(fine_width, width, 1) if index < 4 else nn.Identity() for index in range(6)
        )
        self.scales = nn.ParameterList(torch.full((width,), INITIAL_SCALE) for _ in range(6))
        self.norm = LayerNorm2d(width, eps=1e-6)
        self.classifier = nn.Conv2d(width, 1, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        first, *rest = (
            scale[:, None, None] * resize(projection(features), maps[0].shape[2:])
            for features, projection, scale in zip(maps, self.projections, self.scales, strict=True)
        )
        return at_least_float32(self.classifier(self.norm(sum(rest, first))))


class SparseViT(Detector):
    title = "SparseViT"
    version = 1
    paper = (
        "Su, Ma, Zhu, Niu, Lei and Zhou, Can We Get Rid of Handcrafted Feature Extractors? SparseViT, 2025"
    )
    fidelity = "complete description"
    departures = "At sizes other than 512, the sparsity rates stay fixed, not the sizes of the token groups."
    checkpoint_antialias = False
    released = {
        "files": {"sparse-vit.pth": {}},
        "page": "https://github.com/scu-zjz/SparseViT",
        "licence": "not stated",
        "note": "Loading has been tested only on a file with the same keys and shapes.",
        "trained_on": ["casia2", "fantastic-reality", "imd2020", "tampcoco"],
        "mode": "resize",
        "size": 512,
    }

    def __init__(self, pretrained: bool = True, weights: Path | None = None, tiny: bool = False) -> None:
        super().__init__()
        architecture = TINY if tiny else FULL_SIZE
        self.encoder = SparseUniFormer(architecture)
        self.head = FusionHead(*architecture.widths[2:])
        if weights or (pretrained and not tiny):
            convert = partial(select_pretrained_tensors, encoder=self.encoder)
            source = weights or UNIFORMER_REPOSITORY
            load_pretrained_weights(
                self.encoder, source, convert, option="weights", hub_filename=UNIFORMER_FILE
            )

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = pad_to_multiple(images, SIZE_MULTIPLE)
        logits = self.head(self.encoder(normalize_image(padded, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)))
        return resize(logits, padded.shape[2:])[..., :height, :width]

    def loss(self, images: Tensor, masks: Tensor) -> dict[str, Tensor]:
        return {"mask": pixel_cross_entropy(self(images), masks)}

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return map_state_dict_keys(state_dict, self, KEY_RENAMES, unused=UNUSED_KEYS)
