import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn
from torch.nn import functional as F

from tests.detectors.released_layout import (
    Checkpoint,
    assert_logits_match,
    assert_shapes_match,
    compute_attention,
    load_checkpoint,
    normalise_images,
    split_heads,
)
from tests.detectors.support import count_parameters, load_detector_class

Mesorch = load_detector_class("mesorch")
extract_frequency_bands = Mesorch.forward.__globals__["extract_frequency_bands"]

FULL_SIZE = {"c": ((96, 192, 384, 768), (3, 3, 9, 3)), "s": ((64, 128, 320, 512), (3, 4, 18, 3)), "gate": 192}
TINY = {"c": ((8, 16, 24, 32), (1, 1, 1, 1)), "s": ((8, 16, 20, 32), (1, 1, 1, 1)), "gate": 8}
MAP_NAMES = {False: ["c1", "c2", "c3", "c4", "s1", "s2", "s3", "s4"], True: ["c1", "c3", "s2", "s3", "s4"]}


def add_convnext(checkpoint, widths, depths, pruned):
    checkpoint.add_layer("convnext.stem.0", widths[0], 6, 4, 4, bias=False)
    checkpoint.add_norm("convnext.stem.1", widths[0])
    for stage, width in enumerate(widths[: 3 if pruned else 4]):
        if stage:
            checkpoint.add_norm(f"convnext.stages.{stage}.downsample.0", widths[stage - 1])
            checkpoint.add_layer(f"convnext.stages.{stage}.downsample.1", width, widths[stage - 1], 2, 2)
        for index in range(depths[stage]):
            block = f"convnext.stages.{stage}.blocks.{index}"
            checkpoint.add_tensor(f"{block}.gamma", width)
            checkpoint.add_layer(f"{block}.conv_dw", width, 1, 7, 7)
            checkpoint.add_norm(f"{block}.norm", width)
            checkpoint.add_layer(f"{block}.mlp.fc1", 4 * width, width)
            checkpoint.add_layer(f"{block}.mlp.fc2", width, 4 * width)
    if not pruned:
        checkpoint.add_norm("convnext.head.norm", widths[3])
        checkpoint.add_layer("convnext.head.fc", 1000, widths[3])


def add_segformer(checkpoint, widths, depths):
    for stage, (in_width, width, depth) in enumerate(zip((6, *widths[:3]), widths, depths, strict=True), 1):
        kernel, reduction = 7 if stage == 1 else 3, 16 >> stage
        checkpoint.add_layer(
            f"segformer.patch_embed{stage}.proj", width, in_width, kernel, kernel, bias=stage > 1
        )
        checkpoint.add_norm(f"segformer.patch_embed{stage}.norm", width)
        checkpoint.add_norm(f"segformer.norm{stage}", width)
        for index in range(depth):
            block = f"segformer.block{stage}.{index}"
            checkpoint.add_norm(f"{block}.norm1", width)
            checkpoint.add_norm(f"{block}.norm2", width)
            for name, factor in [("attn.q", 1), ("attn.kv", 2), ("attn.proj", 1), ("mlp.fc1", 4)]:
                checkpoint.add_layer(f"{block}.{name}", factor * width, width)
            checkpoint.add_layer(f"{block}.mlp.dwconv.dwconv", 4 * width, 1, 3, 3)
            checkpoint.add_layer(f"{block}.mlp.fc2", width, 4 * width)
            if reduction > 1:
                checkpoint.add_layer(f"{block}.attn.sr", width, width, reduction, reduction)
                checkpoint.add_norm(f"{block}.attn.norm", width)


def list_upsampler_keys(name):
    step_count = int(name[1]) - 1
    return [f"upsample.upsample{name}" + (f".{step}" if step_count > 1 else "") for step in range(step_count)]


def create_checkpoint(sizes, pruned):
    checkpoint = Checkpoint()
    add_convnext(checkpoint, *sizes["c"], pruned)
    add_segformer(checkpoint, *sizes["s"])
    for index, name in enumerate(MAP_NAMES[pruned]):
        widths = sizes[name[0]][0][: int(name[1])][::-1]
        for step, key in enumerate(list_upsampler_keys(name)):
            checkpoint.add_layer(key, widths[step], widths[step + 1], 4, 4, transposed=True)
        checkpoint.add_layer(f"inverse.{index}", 1, widths[-1], 1, 1)
    if not pruned:
        width = sizes["gate"]
        checkpoint.add_layer("gate.conv1", width, 9, 7, 7)
        checkpoint.add_norm("gate.invert.0", width)
        checkpoint.add_layer("gate.invert.1", width, width, 3, 3)
        checkpoint.add_layer("gate.invert.2", 4 * width, width, 1, 1)
        checkpoint.add_layer("gate.invert.3", width, 4 * width, 1, 1)
        checkpoint.add_layer("gate.conv2", 8, width, 7, 7)
    return checkpoint


def compute_expected_bands(images):
    height, width = images.shape[2:]
    high, low = (dctn(images.numpy(), axes=(2, 3), norm="ortho") for _ in range(2))
    high[..., : int(0.05 * height), : int(0.05 * width)] = 0
    low[..., -int(0.95 * height) :, -int(0.95 * width) :] = 0
    bands = (idctn(coefficients, axes=(2, 3), norm="ortho") for coefficients in (high, low))
    return [torch.tensor(np.array([(one - one.min()) / np.ptp(one) for one in band])) for band in bands]


def compute_convnext_maps(checkpoint, inputs, stage_count):
    maps = checkpoint.apply_conv("convnext.stem.0", inputs, stride=4)
    maps = checkpoint.apply_layer_norm("convnext.stem.1", maps, dim=1)
    for stage in range(stage_count):
        if stage:
            maps = checkpoint.apply_layer_norm(f"convnext.stages.{stage}.downsample.0", maps, dim=1)
            maps = checkpoint.apply_conv(f"convnext.stages.{stage}.downsample.1", maps, stride=2)
        block = f"convnext.stages.{stage}.blocks.0"
        tokens = checkpoint.apply_conv(f"{block}.conv_dw", maps, padding=3).movedim(1, -1)
        tokens = checkpoint.apply_mlp(f"{block}.mlp", checkpoint.apply_layer_norm(f"{block}.norm", tokens))
        maps = maps + (checkpoint[f"{block}.gamma"] * tokens).movedim(-1, 1)
        yield f"c{stage + 1}", maps


def compute_segformer_maps(checkpoint, maps):
    for stage, head_count in enumerate((1, 2, 5, 8), 1):
        embedding, block = f"segformer.patch_embed{stage}", f"segformer.block{stage}.0"
        maps = checkpoint.apply_conv(f"{embedding}.proj", maps, *((4, 3) if stage == 1 else (2, 1)))
        tokens = checkpoint.apply_layer_norm(f"{embedding}.norm", maps.movedim(1, -1), 1e-5)
        normalised = reduced = checkpoint.apply_layer_norm(f"{block}.norm1", tokens)
        if stage < 4:
            reduced = checkpoint.apply_conv(f"{block}.attn.sr", normalised.movedim(-1, 1), stride=16 >> stage)
            reduced = checkpoint.apply_layer_norm(f"{block}.attn.norm", reduced.movedim(1, -1), 1e-5)
        query = checkpoint.apply_linear(f"{block}.attn.q", normalised)
        key, value = checkpoint.apply_linear(f"{block}.attn.kv", reduced).chunk(2, dim=-1)
        attended = compute_attention(
            *(split_heads(part.flatten(1, 2), head_count) for part in (query, key, value))
        )
        tokens = tokens + checkpoint.apply_linear(f"{block}.attn.proj", attended).view_as(tokens)
        normalised = checkpoint.apply_layer_norm(f"{block}.norm2", tokens)
        tokens = tokens + checkpoint.apply_mlp_with_depthwise_conv(f"{block}.mlp", normalised)
        maps = checkpoint.apply_layer_norm(f"segformer.norm{stage}", tokens).movedim(-1, 1)
        yield f"s{stage}", maps


def compute_gate_weights(checkpoint, inputs):
    maps = checkpoint.apply_conv("gate.conv1", inputs, 2, 3)
    branch = checkpoint.apply_layer_norm("gate.invert.0", maps, dim=1)
    for index, padding in [(1, 1), (2, 0), (3, 0)]:
        branch = checkpoint.apply_conv(f"gate.invert.{index}", branch, padding=padding)
    return checkpoint.apply_conv("gate.conv2", maps + F.gelu(branch), 2, 3).softmax(dim=1)


def compute_expected_logits(checkpoint, images, pruned):
    images = normalise_images(images)
    high, low = compute_expected_bands(images)
    stages = dict(compute_convnext_maps(checkpoint, torch.cat([images, high], dim=1), 3 if pruned else 4))
    stages.update(compute_segformer_maps(checkpoint, torch.cat([images, low], dim=1)))
    predictions = []
    for index, name in enumerate(MAP_NAMES[pruned]):
        maps = stages[name]
        for key in list_upsampler_keys(name):
            maps = checkpoint.apply_transposed_conv(key, maps, padding=1)
        predictions.append(checkpoint.apply_conv(f"inverse.{index}", maps))
    weights = 1 if pruned else compute_gate_weights(checkpoint, torch.cat([images, high, low], dim=1))
    logits = (weights * torch.cat(predictions, dim=1)).sum(dim=1, keepdim=True)
    return F.interpolate(logits, images.shape[2:], mode="bilinear", align_corners=True)


@pytest.mark.parametrize(
    ("pruned", "key_count", "released_count", "parameter_count"),
    [(False, 804, 85_753_944, 84_983_408), (True, 743, 62_235_365, 62_235_365)],
)
def test_full_size_matches_the_released_keys_and_parameter_counts(
    pruned, key_count, released_count, parameter_count
):
    with torch.device("meta"):
        detector, checkpoint = Mesorch(pruned=pruned), create_checkpoint(FULL_SIZE, pruned)
    assert count_parameters(detector) == parameter_count
    assert (len(checkpoint), checkpoint.count_parameters()) == (key_count, released_count)
    assert_shapes_match(detector, checkpoint)


@pytest.mark.parametrize("pruned", [False, True])
def test_converted_checkpoint_gives_the_logits_of_the_equations(pruned):
    checkpoint, images = create_checkpoint(TINY, pruned), torch.rand(2, 3, 64, 96, dtype=torch.float64)
    detector = load_checkpoint(Mesorch(pruned=pruned, tiny=True), checkpoint)
    assert_logits_match(detector(images), compute_expected_logits(checkpoint, images, pruned))


@pytest.mark.parametrize("size", [(512, 512), (67, 45)])
def test_bands_match_scipy_in_float32_under_autocast(size):
    images = normalise_images(torch.rand(1, 3, *size))
    with torch.autocast("cpu", torch.bfloat16):
        bands = extract_frequency_bands(images.float())
    for actual, expected in zip(bands, compute_expected_bands(images), strict=True):
        torch.testing.assert_close(actual, expected.float(), rtol=0, atol=1e-5)


def test_high_band_of_a_constant_image_is_not_amplified_rounding_error():
    high_band, _ = extract_frequency_bands(torch.full((1, 3, 64, 64), 2.0))
    assert high_band.max() < 0.01
