import math

import pytest
import torch
from torch.nn import functional as F

from harness.errors import HarnessError
from tests.detectors.released_layout import (
    Checkpoint,
    assert_shapes_match,
    compute_attention,
    load_checkpoint,
    normalise_images,
    split_heads,
)
from tests.detectors.support import count_parameters, load_detector_class

DinoLora = load_detector_class("dino-lora")

BIASED_BACKBONE = DinoLora.released["options"]["backbone"]


def create_checkpoint(width=32, head_width=16, depth=2, rank=32):
    """`rank` is None for a fully fine-tuned model."""
    checkpoint = Checkpoint()
    checkpoint.add_tensor("backbone.cls_token", 1, 1, width)
    checkpoint.add_tensor("backbone.storage_tokens", 1, 4, width)
    checkpoint.add_tensor("backbone.mask_token", 1, width)
    checkpoint.add_layer("backbone.patch_embed.proj", width, 3, 16, 16)
    periods = 100 ** (torch.arange(head_width // 4) / (head_width // 4))
    checkpoint["backbone.rope_embed.periods"] = periods.bfloat16().double()
    checkpoint.add_norm("backbone.norm", width)
    for index in range(depth):
        block = f"backbone.blocks.{index}"
        for digit in "12":
            checkpoint.add_norm(f"{block}.norm{digit}", width)
            checkpoint.add_tensor(f"{block}.ls{digit}.gamma", width)
        for name, rows, columns in [("attn.proj", 1, 1), ("mlp.fc1", 4, 1), ("mlp.fc2", 1, 4)]:
            checkpoint.add_layer(f"{block}.{name}", rows * width, columns * width)
        qkv = f"{block}.attn.qkv" + (".base_layer" if rank else "")
        checkpoint.add_layer(qkv, 3 * width, width)
        checkpoint[f"{qkv}.bias_mask"] = torch.tensor([1.0, 0, 1], device="cpu").repeat_interleave(width)
        checkpoint[f"{qkv}.bias"] = torch.randn(3 * width, dtype=torch.float64, device="cpu")
        if rank:
            checkpoint.add_layer(f"{block}.attn.qkv.lora_A.default", rank, width, bias=False)
            checkpoint.add_layer(f"{block}.attn.qkv.lora_B.default", 3 * width, rank, bias=False)
    for index, in_width in [(0, width), (3, width // 2)]:
        checkpoint.add_layer(f"seg_head.{index}", in_width // 2, in_width, 3, 3)
        checkpoint.add_norm(f"seg_head.{index + 1}", in_width // 2, running_statistics=True)
    checkpoint.add_layer("seg_head.6", 1, width // 4, 1, 1)
    return checkpoint


def rotate_patch_tokens(heads, grid_size, periods):
    """Rotate channels i and i + d / 2 as a complex number, except in the five prefix tokens."""
    centres = torch.cartesian_prod(
        *(2 * (torch.arange(size).double() + 0.5) / size - 1 for size in grid_size)
    )
    angles = F.pad((2 * math.pi * centres[:, :, None] / periods).flatten(1), (0, 0, 5, 0))
    rotated = torch.complex(*heads.chunk(2, dim=-1)) * torch.exp(1j * angles)
    return torch.cat([rotated.real, rotated.imag], dim=-1)


def compute_qkv(checkpoint, prefix, tokens):
    if f"{prefix}.weight" in checkpoint:
        update = 0
    else:
        update = (
            2 * checkpoint[f"{prefix}.lora_B.default.weight"] @ checkpoint[f"{prefix}.lora_A.default.weight"]
        )
        prefix += ".base_layer"
    weight, bias = checkpoint.get_affine(prefix)
    projections = F.linear(tokens, weight + update, bias * checkpoint[f"{prefix}.bias_mask"]).chunk(3, dim=-1)
    return [split_heads(projection, 2) for projection in projections]


def compute_expected_logits(checkpoint, images):
    patches = checkpoint.apply_conv("backbone.patch_embed.proj", normalise_images(images), stride=16)
    prefix = [
        checkpoint[f"backbone.{name}"].expand(len(images), -1, -1) for name in ("cls_token", "storage_tokens")
    ]
    tokens = torch.cat([*prefix, patches.flatten(2).mT], dim=1)
    for block in ("backbone.blocks.0", "backbone.blocks.1"):
        normalised = checkpoint.apply_layer_norm(f"{block}.norm1", tokens, 1e-5)
        query, key, value = compute_qkv(checkpoint, f"{block}.attn.qkv", normalised)
        periods = checkpoint["backbone.rope_embed.periods"]
        query, key = (rotate_patch_tokens(heads, patches.shape[2:], periods) for heads in (query, key))
        attended = checkpoint.apply_linear(f"{block}.attn.proj", compute_attention(query, key, value))
        tokens = tokens + checkpoint[f"{block}.ls1.gamma"] * attended
        normalised = checkpoint.apply_layer_norm(f"{block}.norm2", tokens, 1e-5)
        tokens = tokens + checkpoint[f"{block}.ls2.gamma"] * checkpoint.apply_mlp(f"{block}.mlp", normalised)
    maps = checkpoint.apply_layer_norm("backbone.norm", tokens, 1e-5)[:, 5:].mT.reshape(patches.shape)
    for index in (0, 3):
        maps = checkpoint.apply_conv(f"seg_head.{index}", maps, padding=1)
        maps = checkpoint.apply_batch_norm(f"seg_head.{index + 1}", maps).relu()
    return F.interpolate(checkpoint.apply_conv("seg_head.6", maps), images.shape[2:], mode="bilinear")


@pytest.mark.parametrize(
    ("size", "rank", "frozen_count", "trainable_count"),
    [
        ("small", 32, 21_586_944, 1_420_225),
        ("base", 64, 85_641_216, 5_678_977),
        ("large", 32, 303_079_424, 9_046_529),
    ],
)
def test_parameter_counts(size, rank, frozen_count, trainable_count):
    with torch.device("meta"):
        detector = DinoLora(f"vit_{size}_patch16_dinov3.lvd1689m", lora_rank=rank)
    assert sum(weight.numel() for weight in detector.parameters() if weight.requires_grad) == trainable_count
    assert count_parameters(detector) == frozen_count + trainable_count


def test_released_options_match_the_released_keys():
    with torch.device("meta"):
        detector, checkpoint = DinoLora(**DinoLora.released["options"]), create_checkpoint(1024, 64, 24)
    assert (len(checkpoint), checkpoint.count_parameters()) == (432, 312_200_705)
    assert_shapes_match(detector, checkpoint)


@pytest.mark.parametrize(("tuning", "rank"), [("lora", 32), ("full", None)])
def test_converted_checkpoint_gives_the_logits_of_the_equations(tuning, rank):
    # timm computes the coordinates in float32, which is exact for a grid of 4×8.
    checkpoint, images = create_checkpoint(rank=rank), torch.rand(2, 3, 64, 128, dtype=torch.float64)
    detector = load_checkpoint(DinoLora(BIASED_BACKBONE, tuning=tuning, tiny=True), checkpoint)
    torch.testing.assert_close(
        detector(images), compute_expected_logits(checkpoint, images), rtol=0, atol=1e-9
    )


def test_backbone_without_biases_accepts_only_zero_biases():
    checkpoint = create_checkpoint()
    checkpoint["backbone.blocks.0.attn.qkv.base_layer.bias"].zero_()
    with pytest.raises(RuntimeError, match=r'Unexpected key.*: "backbone.blocks.1.attn.qkv.base_layer.bias"'):
        load_checkpoint(DinoLora(tiny=True), checkpoint)
    checkpoint["backbone.blocks.1.attn.qkv.base_layer.bias"].zero_()
    assert_shapes_match(DinoLora(tiny=True), checkpoint)


@pytest.mark.parametrize("backbone", ["vit_base_patch16_dinov3", "vit_base_patch14_reg4_dinov2"])
@torch.no_grad()
def test_adapters_start_as_the_identity_and_change_the_output(backbone):
    adapted, plain = (DinoLora(backbone, tuning=tuning, tiny=True).eval() for tuning in ("lora", "full"))
    plain.load_state_dict({key: tensor for key, tensor in adapted.state_dict().items() if "lora" not in key})
    images = torch.rand(1, 3, 33, 47)
    torch.testing.assert_close(adapted(images), plain(images))
    adapted.encoder.blocks[0].attn.qkv.lora_b.normal_()
    assert (adapted(images) - plain(images)).abs().max() > 0.01


@torch.no_grad()
def test_training_draws_a_scale_of_the_rotary_coordinates_for_each_block():
    detector, embeddings = DinoLora(tiny=True), []
    for block in detector.encoder.blocks:
        block.register_forward_pre_hook(
            lambda _, __, options: embeddings.append(options["rope"]), with_kwargs=True
        )
    for is_training in (True, False):
        detector.train(is_training)(torch.rand(1, 3, 32, 32))
        assert torch.equal(*embeddings[-2:]) != is_training


def test_other_backbones_are_rejected():
    with pytest.raises(HarnessError, match="'resnet18' is not a DINOv2 or DINOv3 ViT"):
        DinoLora.check(512, backbone="resnet18")
