"""A frozen DINO ViT with low-rank adapters in its attention, and a three-layer convolutional head.

docs/baselines/dino-lora.md lists the published details and this implementation's choices.
"""

import re
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from timm.layers.pos_embed_sincos import RotaryEmbeddingDinoV3
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import normalize_image

from harness import Detector, HarnessError
from harness.nn import (
    KeyRenames,
    at_least_float32,
    check_model_name,
    compute_edge_loss_terms,
    conv_norm_relu,
    map_state_dict_keys,
    pad_to_multiple,
    resize,
    timm_model,
)

DEFAULT_BACKBONE = "vit_large_patch16_dinov3.lvd1689m"
LORA_SCALE = 2  # alpha / rank
TINY_OPTIONS = {"embed_dim": 32, "num_heads": 2, "depth": 2}
KEY_RENAMES: KeyRenames = {
    r"^backbone\.": "encoder.",
    r"\.storage_tokens$": ".reg_token",
    r"\.rope_embed\.": ".rope.",
    r"\.ls([12])\.gamma$": r".gamma_\1",
    r"\.base_layer\.": ".",
    r"\.lora_A\.default\.weight$": ".lora_a",
    r"\.lora_B\.default\.weight$": ".lora_b",
    r"^seg_head\.([0134])\.": lambda match: "head.{}.{}.".format(*divmod(int(match[1]), 3)),
    r"^seg_head\.6\.": "head.2.",
}


class LoraLinear(nn.Module):
    """`layer` with the weight W + LORA_SCALE · B · A, where A is (rank, in) and B is (out, rank)."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        bound = layer.in_features**-0.5
        self.lora_a = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
        self.lora_b = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, tokens: Tensor) -> Tensor:
        update = F.linear(F.linear(tokens, self.lora_a), self.lora_b)
        return F.linear(tokens, self.weight, self.bias) + LORA_SCALE * update


def check_backbone_name(name: str) -> None:
    if not re.match(r"vit_\w+_dinov[23]", name):
        raise HarnessError(
            f"backbone '{name}' is not a DINOv2 or DINOv3 ViT; use a timm name such as {DEFAULT_BACKBONE} "
            "or vit_base_patch14_dinov2.lvd142m, or the detector timm-seg for other backbones"
        )
    check_model_name(name)


def create_encoder(name: str, *, pretrained: bool, tiny: bool) -> Any:
    check_backbone_name(name)
    options: dict[str, Any] = {"dynamic_img_size": True} | (TINY_OPTIONS if tiny else {})
    if not pretrained:
        options["init_values"] = 1.0  # timm's layer scale of 1e-5 would cancel the adapters.
    if "dinov3" in name:
        options["rope_rescale_coords"] = 2.0  # Applies in training mode only.
    encoder = timm_model(name, pretrained=pretrained, **options)
    if "dinov3" in name:
        # Persistent, because the authors' checkpoints were trained with periods rounded to bfloat16.
        encoder.rope.register_buffer("periods", encoder.rope.periods)
    return encoder


def extract_patch_features(encoder: Any, images: Tensor) -> Tensor:
    """Return the patch tokens after the final LayerNorm, (N, C, H / patch size, W / patch size)."""
    grid_size = encoder.patch_embed.dynamic_feat_size(images.shape[2:])
    if isinstance(getattr(encoder, "rope", None), RotaryEmbeddingDinoV3):
        # `forward_features` would draw one scale of the rotary coordinates for all blocks, not one for each.
        prefix = torch.cat([encoder.cls_token, encoder.reg_token], dim=1).expand(len(images), -1, -1)
        tokens = torch.cat([prefix, encoder.patch_embed(images).flatten(1, 2)], dim=1)
        for block in encoder.blocks:
            tokens = block(tokens, rope=encoder.rope.get_embed(grid_size))
        tokens = encoder.norm(tokens)
    else:
        tokens = encoder.forward_features(images)
    patch_tokens: Tensor = tokens[:, encoder.num_prefix_tokens :]
    return patch_tokens.mT.reshape(len(images), -1, *grid_size)


def create_head(width: int) -> nn.Sequential:
    head = nn.Sequential(
        conv_norm_relu(width, width // 2), conv_norm_relu(width // 2, width // 4), nn.Conv2d(width // 4, 1, 1)
    )
    for layer in head.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
            nn.init.zeros_(layer.bias)
    return head


def split_qkv_biases(state_dict: dict[str, Tensor], *, has_biases: bool) -> dict[str, Tensor]:
    """Replace Meta's masked, fused attention biases with timm's `q_bias` and `v_bias`, or drop zero ones.

    A nonzero bias for which the model has no parameter is kept unchanged, so that a strict load fails.
    """
    converted = dict(state_dict)
    for key, bias in state_dict.items():
        match = re.fullmatch(r"(backbone\.blocks\.\d+\.attn)\.qkv(\.base_layer)?\.bias", key)
        if match is None or (mask := state_dict.get(f"{key}_mask")) is None or mask.shape != bias.shape:
            continue
        query_bias, key_bias, value_bias = (bias * mask).chunk(3)
        if key_bias.any() or (not has_biases and (query_bias.any() or value_bias.any())):
            continue
        del converted[key], converted[f"{key}_mask"]
        if has_biases:
            converted |= {f"{match[1]}.q_bias": query_bias, f"{match[1]}.v_bias": value_bias}
    return converted


class DinoLora(Detector):
    title = "DINO-LoRA"
    version = 1
    paper = (
        "Yu, Ma, Kwan and Chung, DINOv3 Beats Specialized Detectors: Revisiting Image Manipulation "
        "Localization from a Foundation Model Perspective, 2026"
    )
    fidelity = "complete description"
    departures = "The edge band of the loss is computed after resizing, not before."
    checkpoint_antialias = False
    released = {
        "files": {"checkpoint-48.pth": {}},
        "page": "https://github.com/Irennnne/DINOv3-IML",
        "licence": "not stated; the file contains a backbone under the DINOv3 License",
        "note": (
            "ViT-L at rank 32. The authors selected this checkpoint on their test sets. Loading has been "
            "tested only on a file with the same keys and shapes."
        ),
        "trained_on": ["casia2", "fantastic-reality", "imd2020", "tampcoco"],
        "mode": "resize",
        "size": 512,
        "options": {"backbone": "vit_large_patch16_dinov3_qkvb.lvd1689m"},
    }

    def __init__(
        self,
        backbone: str = DEFAULT_BACKBONE,
        pretrained: bool = True,
        tuning: Literal["lora", "full"] = "lora",
        lora_rank: Annotated[int, Field(ge=1)] = 32,
        edge_weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20.0,
        tiny: bool = False,
    ) -> None:
        super().__init__()
        self.edge_weight = edge_weight
        self.encoder = create_encoder(backbone, pretrained=pretrained and not tiny, tiny=tiny)
        if tuning == "lora":
            self.encoder.requires_grad_(False)
            for block in self.encoder.blocks:
                block.attn.qkv = LoraLinear(block.attn.qkv, lora_rank)
                # Otherwise timm's attention reads `qkv.weight` directly, which bypasses the adapter.
                block.attn.qkv_bias_separate = True
        self.head = create_head(self.encoder.embed_dim)

    @classmethod
    def check(cls, size: int, **options: Any) -> None:
        check_backbone_name(options.get("backbone", DEFAULT_BACKBONE))

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = pad_to_multiple(images, self.encoder.patch_embed.patch_size[0])
        config = self.encoder.pretrained_cfg
        features = extract_patch_features(
            self.encoder, normalize_image(padded, config["mean"], config["std"])
        )
        return resize(at_least_float32(self.head(features)), padded.shape[2:])[..., :height, :width]

    def loss(self, images: Tensor, masks: Tensor, *, valid_masks: Tensor) -> dict[str, Tensor]:
        return compute_edge_loss_terms(self(images), masks, valid_masks, self.edge_weight)

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        has_biases = getattr(self.encoder.blocks[0].attn, "q_bias", None) is not None
        state_dict = split_qkv_biases(state_dict, has_biases=has_biases)
        return map_state_dict_keys(state_dict, self, KEY_RENAMES, unused=r"backbone\.mask_token")
