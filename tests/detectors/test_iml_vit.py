import pytest
import torch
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

IMLViT = load_detector_class("iml-vit")

GLOBAL_BLOCKS = (2, 5, 8, 11)
PYRAMID = "featurePyramid_net.simfp_"
LATERAL_INDICES = {2: 4, 3: 1, 4: 0, 5: 1}


def create_checkpoint(width=32, head_width=16, depth=3, pyramid_width=16):
    checkpoint = Checkpoint()
    checkpoint.add_tensor("encoder_net.pos_embed", 1, 197, width)
    checkpoint.add_layer("encoder_net.patch_embed.proj", width, 3, 16, 16)
    for index in range(depth):
        block = f"encoder_net.blocks.{index}"
        for name in ("norm1", "norm2"):
            checkpoint.add_norm(f"{block}.{name}", width)
        for name, rows, columns in [
            ("attn.qkv", 3, 1),
            ("attn.proj", 1, 1),
            ("mlp.fc1", 4, 1),
            ("mlp.fc2", 1, 4),
        ]:
            checkpoint.add_layer(f"{block}.{name}", rows * width, columns * width)
        for axis in "hw":
            length = 127 if index in GLOBAL_BLOCKS else 27
            checkpoint.add_tensor(f"{block}.attn.rel_pos_{axis}", length, head_width, std=0.2)
    for name, in_width in [("2.0", width), ("2.3", width // 2), ("3.0", width)]:
        checkpoint.add_layer(PYRAMID + name, in_width, in_width // 2, 2, 2, transposed=True)
    checkpoint.add_norm(f"{PYRAMID}2.1", width // 2)
    for (level, index), in_width in zip(
        LATERAL_INDICES.items(), (width // 4, width // 2, width, width), strict=True
    ):
        for offset, shape in enumerate([(in_width, 1, 1), (pyramid_width, 3, 3)]):
            checkpoint.add_layer(f"{PYRAMID}{level}.{index + offset}", pyramid_width, *shape, bias=False)
            checkpoint.add_norm(f"{PYRAMID}{level}.{index + offset}.norm", pyramid_width)
    checkpoint.add_layer("predict_head.linear_fuse", pyramid_width, 5 * pyramid_width, 1, 1)
    checkpoint.add_norm("predict_head.norm", pyramid_width, running_statistics=True)
    checkpoint.add_layer("predict_head.linear_predict", 1, pyramid_width, 1, 1)
    return checkpoint


def compute_relative_attention(checkpoint, prefix, tokens):
    """Attend among all `tokens`, (N, H, W, C), with the row and column tables."""
    projections = checkpoint.apply_linear(f"{prefix}.qkv", tokens.flatten(1, 2)).chunk(3, dim=-1)
    query, key, value = (split_heads(projection, 2) for projection in projections)
    size, bias = tokens.shape[1:3], 0
    for axis, length, positions in zip(
        "hw", size, torch.cartesian_prod(*map(torch.arange, size)).T, strict=True
    ):
        table = F.interpolate(checkpoint[f"{prefix}.rel_pos_{axis}"].T[None], 2 * length - 1, mode="linear")[
            0
        ].T
        bias = bias + torch.einsum(
            "nhqc,qkc->nhqk", query, table[positions[:, None] - positions + length - 1]
        )
    return checkpoint.apply_linear(f"{prefix}.proj", compute_attention(query, key, value, bias)).view_as(
        tokens
    )


def compute_expected_features(checkpoint, images):
    maps = checkpoint.apply_conv("encoder_net.patch_embed.proj", normalise_images(images), stride=16)
    height, width = maps.shape[2:]
    positions = checkpoint["encoder_net.pos_embed"][:, 1:].reshape(1, 14, 14, -1).movedim(-1, 1)
    tokens = (maps + F.interpolate(positions, (height, width), mode="bicubic")).movedim(1, -1)
    for index in range(3):
        block = f"encoder_net.blocks.{index}"
        normalised = checkpoint.apply_layer_norm(f"{block}.norm1", tokens)
        if index in GLOBAL_BLOCKS:
            attended = compute_relative_attention(checkpoint, f"{block}.attn", normalised)
        else:
            padded = F.pad(normalised, (0, 0, 0, -width % 14, 0, -height % 14))
            windows = [
                compute_relative_attention(checkpoint, f"{block}.attn", part) for part in padded.split(14, 2)
            ]
            attended = torch.cat(windows, dim=2)[:, :height, :width]
        tokens = tokens + attended
        tokens = tokens + checkpoint.apply_mlp(
            f"{block}.mlp", checkpoint.apply_layer_norm(f"{block}.norm2", tokens)
        )
    return tokens.movedim(-1, 1)


def compute_expected_logits(checkpoint, images):
    features = compute_expected_features(checkpoint, images)
    doubled = checkpoint.apply_transposed_conv(f"{PYRAMID}2.0", features)
    doubled = F.gelu(checkpoint.apply_layer_norm(f"{PYRAMID}2.1", doubled, dim=1))
    levels = [
        checkpoint.apply_transposed_conv(f"{PYRAMID}2.3", doubled),
        checkpoint.apply_transposed_conv(f"{PYRAMID}3.0", features),
        features,
        F.max_pool2d(features, 2),
    ]
    for level, index in LATERAL_INDICES.items():
        for padding in (0, 1):
            prefix = f"{PYRAMID}{level}.{index + padding}"
            maps = checkpoint.apply_conv(prefix, levels[level - 2], padding=padding)
            levels[level - 2] = checkpoint.apply_layer_norm(f"{prefix}.norm", maps, dim=1)
    levels.append(F.max_pool2d(levels[-1], 1, stride=2))
    maps = torch.cat([F.interpolate(level, levels[0].shape[2:], mode="bilinear") for level in levels], dim=1)
    maps = checkpoint.apply_batch_norm(
        "predict_head.norm", checkpoint.apply_conv("predict_head.linear_fuse", maps)
    )
    logits = checkpoint.apply_conv("predict_head.linear_predict", maps)
    return F.interpolate(logits, images.shape[2:], mode="bilinear")


@pytest.mark.parametrize("head_norm", ["batch", "instance"])
def test_full_size_matches_the_released_keys_and_parameter_counts(head_norm):
    with torch.device("meta"):
        detector, checkpoint = IMLViT(head_norm=head_norm), create_checkpoint(768, 64, 12, 256)
    counts = [count_parameters(module) for module in (detector.encoder, detector.pyramid, detector.head)]
    assert counts == [85_889_024, 5_560_000, 328_705]
    assert (len(checkpoint), checkpoint.count_parameters()) == (212, 91_777_729)
    assert_shapes_match(detector, checkpoint)
    assert [block.attn.num_heads for block in detector.encoder.blocks] == [12] * 12


def test_converted_checkpoint_gives_the_logits_of_the_equations_on_a_black_canvas():
    checkpoint, images = create_checkpoint(), torch.rand(2, 3, 90, 250, dtype=torch.float64)
    expected = compute_expected_logits(checkpoint, F.pad(images, (0, 6, 0, 6)))[..., :90, :250]
    assert_logits_match(load_checkpoint(IMLViT(tiny=True), checkpoint)(images), expected)


@torch.no_grad()
def test_stochastic_depth_drops_all_windows_of_an_image_together():
    block, tokens = IMLViT(tiny=True).encoder.blocks[1], torch.randn(8, 1, 56, 32)
    block.drop_path1.drop_prob = 0.5
    block.mlp.fc2.weight.zero_()
    is_dropped = (block(tokens) == tokens).all(dim=-1).flatten(1)
    assert is_dropped.any() and not is_dropped.all()
    assert torch.equal(is_dropped.any(dim=1), is_dropped.all(dim=1))


def test_encoder_starts_from_the_blocks_of_the_timm_model(monkeypatch):
    namespace, models = IMLViT.__init__.__globals__, []
    create_model = namespace["timm_model"]

    def record_model(*arguments, **options):
        models.append(create_model(*arguments, **options))
        return models[0]

    monkeypatch.setitem(namespace, "timm_model", record_model)
    for key, tensor in IMLViT(tiny=True).encoder.blocks.state_dict().items():
        expected = torch.zeros_like(tensor) if "rel_pos" in key else models[0].blocks.state_dict()[key]
        assert torch.equal(tensor, expected)
