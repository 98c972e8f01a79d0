"""SegFormer's Mix Transformer (MiT) encoder, which is timm's PVTv2 with all MLP ratios set to 4.

Xie and others, SegFormer: Simple and Efficient Design for Semantic Segmentation with Transformers, 2021.
NVIDIA's ImageNet weights are licensed for non-commercial use.
"""

import re
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from torch import Tensor, nn

from harness.errors import HarnessError
from harness.nn.timm_weights import load_pretrained_weights

MitVariant = Literal["mit_b0", "mit_b1", "mit_b2", "mit_b3", "mit_b4", "mit_b5", "mit_test"]

_WIDTHS = (64, 128, 320, 512)
_WIDTHS_AND_DEPTHS = {
    "mit_b0": ((32, 64, 160, 256), (2, 2, 2, 2)),
    "mit_b1": (_WIDTHS, (2, 2, 2, 2)),
    "mit_b2": (_WIDTHS, (3, 4, 6, 3)),
    "mit_b3": (_WIDTHS, (3, 4, 18, 3)),
    "mit_b4": (_WIDTHS, (3, 8, 27, 3)),
    "mit_b5": (_WIDTHS, (3, 6, 40, 3)),
    "mit_test": ((8, 16, 20, 32), (1, 1, 1, 1)),  # For tests; it has no pretrained weights.
}
# From the names in the Hugging Face checkpoints to timm's, applied in order.
_HUB_RENAMES = {
    r"^segformer\.encoder\.patch_embeddings\.0": "patch_embed",
    r"^segformer\.encoder\.patch_embeddings\.(\d)": r"stages.\1.downsample",
    r"^segformer\.encoder\.block\.(\d)": r"stages.\1.blocks",
    r"^segformer\.encoder\.layer_norm\.(\d)": r"stages.\1.norm",
    r"layer_norm_?": "norm",
    r"attention\.self\.query": "attn.q",
    r"attention\.self": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"mlp\.dense": "mlp.fc",
    r"dwconv\.dwconv": "dwconv",
}


class MixTransformer(nn.Module):
    """Map normalised RGB, (N, 3, H, W), to four maps with `widths` channels at strides 4, 8, 16 and 32.

    H and W must be at least `min_size`. `weights` is a checkpoint in the format of the SegFormer repository
    or of the Hugging Face hub, and overrides `pretrained`; errors call it `weights_option`. The first
    convolution is `patch_embed.proj`.
    """

    min_size = 32
    head_counts = (1, 2, 5, 8)

    def __init__(
        self,
        variant: MitVariant,
        *,
        pretrained: bool,
        weights: Path | None = None,
        weights_option: str = "mit_weights",
        drop_path_rate: float = 0.1,
    ) -> None:
        super().__init__()
        self.widths, depths = _WIDTHS_AND_DEPTHS[variant]
        model = PyramidVisionTransformerV2(
            num_classes=0,
            depths=depths,
            embed_dims=self.widths,
            num_heads=self.head_counts,
            sr_ratios=(8, 4, 2, 1),
            mlp_ratios=(4, 4, 4, 4),
            drop_path_rate=drop_path_rate,
            norm_layer=partial(nn.LayerNorm, eps=1e-6),  # type: ignore[arg-type]
        )
        self.patch_embed, self.stages = model.patch_embed, model.stages
        if pretrained and weights is None and variant == "mit_test":
            raise HarnessError("'mit_test' has no pretrained weights; set 'pretrained: false'")
        if pretrained or weights:
            source = weights or f"nvidia/{variant.replace('_', '-')}"
            load_pretrained_weights(self, source, _convert_classifier_checkpoint, option=weights_option)

    def run_stage(self, index: int, features: Tensor) -> Tensor:
        """Apply stage `index`, 0 to 3, to the images or to the previous stage's output."""
        output: Tensor = self.stages[index](features if index else self.patch_embed(features))
        return output

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = [images]
        for index in range(len(self.stages)):
            outputs.append(self.run_stage(index, outputs[-1]))
        return outputs[1:]


def convert_mit_key(key: str) -> str:
    """Rename a key of the SegFormer repository, such as `block1.0.attn.q.bias`, to `MixTransformer`'s.

    Any other key is returned unchanged.
    """
    match = re.fullmatch(r"(patch_embed|block|norm)([1-4])\.(.+)", key)
    if match is None:
        return key
    part, index, suffix = match[1], int(match[2]) - 1, match[3].replace("dwconv.dwconv", "dwconv")
    if part == "patch_embed" and index == 0:
        return f"patch_embed.{suffix}"
    name = {"patch_embed": "downsample", "block": "blocks", "norm": "norm"}[part]
    return f"stages.{index}.{name}.{suffix}"


def _convert_classifier_checkpoint(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the ImageNet head, rename the keys, and concatenate separate key and value projections."""
    converted = {}
    for key, tensor in state_dict.items():
        if not key.startswith(("head.", "classifier.")):
            name = convert_mit_key(key)
            for pattern, replacement in _HUB_RENAMES.items():
                name = re.sub(pattern, replacement, name)
            converted[name] = tensor
    for name in [name for name in converted if ".attn.key." in name]:
        projections = [converted.pop(name), converted.pop(name.replace(".key.", ".value."))]
        converted[name.replace(".key.", ".kv.")] = torch.cat(projections)
    return converted
