"""A high-resolution ViT with windowed attention, a feature pyramid and edge supervision.

docs/baselines/iml-vit.md lists the published details and this implementation's choices.
"""

from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers.norm import LayerNorm2d
from timm.models.vision_transformer_sam import Block, window_partition, window_unpartition
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import normalize_image

from harness import Detector
from harness.nn import (
    KeyRenames,
    at_least_float32,
    compute_edge_loss_terms,
    map_state_dict_keys,
    pad_to_multiple,
    resize,
    timm_model,
)

WINDOW_SIZE = 14
GLOBAL_GRID_SIZE = 64  # Of a 1024×1024 image. The relative position tables are interpolated for other sizes.
GLOBAL_BLOCK_INTERVAL = 3
MAX_DROP_PATH_RATE = 0.1
TINY_OPTIONS = {"embed_dim": 32, "num_heads": 2, "depth": 3}
KEY_RENAMES: KeyRenames = {
    r"^encoder_net\.patch_embed\.proj\.": "encoder.patch_embed.",
    r"^encoder_net\.": "encoder.",
    r"^featurePyramid_net\.simfp_([2-5])\.": lambda match: f"pyramid.{int(match[1]) - 2}.",
    r"^predict_head\.linear_fuse\.": "head.0.",
    r"^predict_head\.norm\.": "head.1.",
    r"^predict_head\.linear_predict\.": "head.3.",
}


class ViTDetBlock(Block):
    """timm's SAM block, but stochastic depth drops the attention of whole images, not of single windows."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Transform channels-last `tokens`, (N, H, W, C)."""
        normalised = self.norm1(tokens)
        if self.window_size:
            windows, padded_size = window_partition(normalised, self.window_size)
            grid_size = (tokens.shape[1], tokens.shape[2])
            attended = window_unpartition(self.attn(windows), self.window_size, grid_size, padded_size)
        else:
            attended = self.attn(normalised)
        tokens = tokens + self.drop_path1(attended)
        outputs: Tensor = tokens + self.drop_path2(self.mlp(self.norm2(tokens)))
        return outputs


class ViTDet(nn.Module):
    """timm's plain `vit` with relative positions and windows, and without a class token or a final norm."""

    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.patch_embed, self.pos_embed = vit.patch_embed.proj, vit.pos_embed
        self.pretraining_grid_size = vit.patch_embed.grid_size
        self.blocks = nn.Sequential()
        for index, source in enumerate(vit.blocks):
            block = ViTDetBlock(
                vit.embed_dim,
                source.attn.num_heads,
                drop_path=MAX_DROP_PATH_RATE * index / (len(vit.blocks) - 1),
                norm_layer=partial(nn.LayerNorm, eps=1e-6),  # type: ignore[arg-type]
                use_rel_pos=True,
                window_size=WINDOW_SIZE if (index + 1) % GLOBAL_BLOCK_INTERVAL else 0,
                input_size=(GLOBAL_GRID_SIZE, GLOBAL_GRID_SIZE),
            )
            block.load_state_dict(block.state_dict() | source.state_dict())  # The tables stay zero.
            self.blocks.append(block)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised `images` to features, (N, C, H / 16, W / 16)."""
        patches = self.patch_embed(images)
        positions = self.pos_embed[:, 1:].mT.unflatten(2, self.pretraining_grid_size)
        tokens = patches + F.interpolate(positions, patches.shape[2:], mode="bicubic", align_corners=False)
        features: Tensor = self.blocks(tokens.permute(0, 2, 3, 1).contiguous())
        return features.permute(0, 3, 1, 2)


class NormalisedConv2d(nn.Conv2d):
    """A bias-free convolution, followed by LayerNorm over the channels."""

    def __init__(self, in_width: int, width: int, kernel_size: int) -> None:
        super().__init__(in_width, width, kernel_size, padding=kernel_size // 2, bias=False)
        self.norm = LayerNorm2d(width, eps=1e-6)

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.norm(super().forward(features))
        return outputs


def create_pyramid(in_width: int, width: int) -> nn.ModuleList:
    """Create the levels that map the encoder's output to strides 4, 8, 16 and 32."""
    half, quarter = in_width // 2, in_width // 4
    create_upsampler = partial(nn.ConvTranspose2d, kernel_size=2, stride=2)
    to_stride_4 = [
        create_upsampler(in_width, half),
        LayerNorm2d(half, eps=1e-6),
        nn.GELU(),
        create_upsampler(half, quarter),
    ]
    resamplers: list[list[nn.Module]] = [
        to_stride_4,
        [create_upsampler(in_width, half)],
        [],
        [nn.MaxPool2d(2)],
    ]
    return nn.ModuleList(
        nn.Sequential(*layers, NormalisedConv2d(resampled_width, width, 1), NormalisedConv2d(width, width, 3))
        for layers, resampled_width in zip(resamplers, (quarter, half, in_width, in_width), strict=True)
    )


class IMLViT(Detector):
    title = "IML-ViT"
    version = 1
    paper = (
        "Ma, Du, Jiang, Al Hammadi and Zhou, IML-ViT: Benchmarking Image Manipulation Localization by "
        "Vision Transformer, 2023"
    )
    fidelity = "complete description"
    departures = "The canvas has the protocol's size; the authors' is 1024×1024."
    released = {
        "files": {"iml-vit_checkpoint_casiav2_20231014.pth": {}},
        "page": "https://github.com/SunnyHaze/IML-ViT",
        "licence": "not stated; derived from MAE's weights",
        "note": "Loading has been tested only on a file with the same keys and shapes.",
        "trained_on": ["casia2"],
        "mode": "pad",
        "size": 1024,
    }

    def __init__(
        self,
        pretrained: bool = True,
        head_norm: Literal["batch", "instance"] = "batch",
        edge_weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20.0,
        tiny: bool = False,
    ) -> None:
        super().__init__()
        self.edge_weight = edge_weight
        vit_options, width = (TINY_OPTIONS, 16) if tiny else ({}, 256)
        vit = timm_model("vit_base_patch16_224.mae", pretrained=pretrained and not tiny, **vit_options)
        self.encoder = ViTDet(vit)
        self.pyramid = create_pyramid(vit.embed_dim, width)
        norm_class = nn.BatchNorm2d if head_norm == "batch" else nn.InstanceNorm2d
        self.head = nn.Sequential(
            nn.Conv2d(5 * width, width, 1),
            norm_class(width, affine=True, track_running_stats=True),
            nn.Dropout(0.5),
            nn.Conv2d(width, 1, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = pad_to_multiple(images, 32)
        features = self.encoder(normalize_image(padded, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        levels = [level(features) for level in self.pyramid]
        levels.append(levels[-1][..., ::2, ::2])
        logits = self.head(torch.cat([resize(level, levels[0].shape[2:]) for level in levels], dim=1))
        return resize(at_least_float32(logits), padded.shape[2:])[..., :height, :width]

    def loss(self, images: Tensor, masks: Tensor, *, valid_masks: Tensor) -> dict[str, Tensor]:
        return compute_edge_loss_terms(self(images), masks, valid_masks, self.edge_weight)

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return map_state_dict_keys(state_dict, self, KEY_RENAMES)
