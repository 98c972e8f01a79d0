import pytest
import torch
from torch.nn import functional as F

from harness.errors import HarnessError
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

SparseViT = load_detector_class("sparse-vit")


def create_checkpoint(widths=(8, 16, 24, 32), depths=(1, 1, 4, 2)):
    checkpoint = Checkpoint()
    for stage, (in_width, width, depth) in enumerate(zip((3, *widths[:3]), widths, depths, strict=True), 1):
        patch_size = 4 if stage == 1 else 2
        checkpoint.add_layer(f"encoder_net.patch_embed{stage}.proj", width, in_width, patch_size, patch_size)
        checkpoint.add_norm(f"encoder_net.patch_embed{stage}.norm", width)
        checkpoint.add_norm(f"encoder_net.norm{stage}", width)
        for index in range(depth):
            block = f"encoder_net.blocks{stage}.{index}"
            kernel = (1, 1) if stage < 3 else ()
            checkpoint.add_layer(f"{block}.pos_embed", width, 1, 3, 3)
            checkpoint.add_layer(f"{block}.mlp.fc1", 4 * width, width, *kernel)
            checkpoint.add_layer(f"{block}.mlp.fc2", width, 4 * width, *kernel)
            for digit in "12":
                checkpoint.add_norm(f"{block}.norm{digit}", width, running_statistics=stage < 3)
                if stage < 3:
                    checkpoint.add_layer(f"{block}.conv{digit}", width, width, 1, 1)
                else:
                    checkpoint.add_tensor(f"{block}.gamma_{digit}", width)
            if stage < 3:
                checkpoint.add_layer(f"{block}.attn", width, 1, 5, 5)
            else:
                checkpoint.add_layer(f"{block}.attn.qkv", 3 * width, width)
                checkpoint.add_layer(f"{block}.attn.proj", width, width)
                checkpoint.add_layer(f"{block}.mlp.dwconv.dwconv", 4 * width, 1, 3, 3)
    for digit in "1234":
        checkpoint.add_layer(f"lmu.conv_layer{digit}", widths[3], widths[2], 1, 1)
    for digit in "123456":
        checkpoint.add_tensor(f"lmu.gamma{digit}", widths[3])
    checkpoint.add_norm("lmu.norm", widths[3])
    checkpoint.add_layer("lmu.conv_last", 1, widths[3], 1, 1)
    return checkpoint


def apply_conv_block(checkpoint, block, maps):
    maps = maps + checkpoint.apply_conv(f"{block}.pos_embed", maps, padding=1)
    branch = checkpoint.apply_batch_norm(f"{block}.norm1", maps)
    for name, padding in [("conv1", 0), ("attn", 2), ("conv2", 0)]:
        branch = checkpoint.apply_conv(f"{block}.{name}", branch, padding=padding)
    maps = maps + branch
    branch = checkpoint.apply_conv(f"{block}.mlp.fc1", checkpoint.apply_batch_norm(f"{block}.norm2", maps))
    return maps + checkpoint.apply_conv(f"{block}.mlp.fc2", F.gelu(branch))


def apply_attention_block(checkpoint, block, maps, rate):
    """Compute global attention, masked to the tokens with the same row and column modulo `rate`."""
    tokens = maps.movedim(1, -1)
    residues = torch.cartesian_prod(*map(torch.arange, maps.shape[2:])) % rate
    bias = torch.where((residues[:, None] == residues).all(dim=-1), 0, -torch.inf)
    normalised = checkpoint.apply_layer_norm(f"{block}.norm1", tokens).flatten(1, 2)
    projections = checkpoint.apply_linear(f"{block}.attn.qkv", normalised).chunk(3, dim=-1)
    attended = compute_attention(*(split_heads(part, maps.shape[1] // 8) for part in projections), bias)
    attended = checkpoint.apply_linear(f"{block}.attn.proj", attended).view_as(tokens)
    tokens = tokens + checkpoint[f"{block}.gamma_1"] * attended
    normalised = checkpoint.apply_layer_norm(f"{block}.norm2", tokens)
    branch = checkpoint.apply_mlp_with_depthwise_conv(f"{block}.mlp", normalised)
    return (tokens + checkpoint[f"{block}.gamma_2"] * branch).movedim(-1, 1)


def compute_expected_logits(checkpoint, images):
    maps, outputs = normalise_images(images), []
    for stage, rates in enumerate([(), (), (8, 4, 2, 1), (2, 1)], 1):
        maps = checkpoint.apply_conv(
            f"encoder_net.patch_embed{stage}.proj", maps, stride=4 if stage == 1 else 2
        )
        maps = checkpoint.apply_layer_norm(f"encoder_net.patch_embed{stage}.norm", maps, 1e-5, dim=1)
        if not rates:
            maps = apply_conv_block(checkpoint, f"encoder_net.blocks{stage}.0", maps)
            continue
        for index, rate in enumerate(rates):
            maps = apply_attention_block(checkpoint, f"encoder_net.blocks{stage}.{index}", maps, rate)
            outputs.append(maps)
        outputs[-1] = checkpoint.apply_layer_norm(f"encoder_net.norm{stage}", maps, dim=1)
    terms = [checkpoint.apply_conv(f"lmu.conv_layer{index + 1}", outputs[index]) for index in range(4)]
    terms += [F.interpolate(maps, scale_factor=2, mode="bilinear") for maps in outputs[4:]]
    total = sum(checkpoint[f"lmu.gamma{digit}"][:, None, None] * term for digit, term in enumerate(terms, 1))
    logits = checkpoint.apply_conv("lmu.conv_last", checkpoint.apply_layer_norm("lmu.norm", total, dim=1))
    return F.interpolate(logits, images.shape[2:], mode="bilinear")


def test_full_size_matches_the_released_keys_parameter_counts_and_rates():
    with torch.device("meta"):
        detector, checkpoint = SparseViT(), create_checkpoint((64, 128, 320, 512), (5, 8, 20, 7))
    assert (count_parameters(detector), count_parameters(detector.head)) == (50_245_697, 662_017)
    assert (len(checkpoint), checkpoint.count_parameters()) == (814, 50_345_921)
    assert_shapes_match(detector, checkpoint)
    third, fourth = detector.encoder.stages[2:]
    assert [block.rate for block in third] == [2 ** (3 - index // 5) for index in range(20)]
    assert [block.rate for block in fourth] == [2, 2, 2, 2, 1, 1, 1]
    assert (third[0].attn.num_heads, fourth[0].attn.num_heads) == (5, 8)


def test_converted_checkpoint_gives_the_logits_of_the_equations():
    checkpoint, images = create_checkpoint(), torch.rand(2, 3, 128, 256, dtype=torch.float64)
    detector = load_checkpoint(SparseViT(tiny=True), checkpoint)
    assert_logits_match(detector(images), compute_expected_logits(checkpoint, images))


@torch.no_grad()
def test_encoder_outputs_the_last_block_at_each_rate():
    encoder, outputs = SparseViT(tiny=True).encoder.eval(), []
    encoder.stages[2][1].rate = 8
    encoder.stages[2][1].register_forward_hook(lambda _, __, output: outputs.append(output))
    assert encoder(torch.rand(1, 3, 128, 128))[0] is outputs[0]


def test_uniformer_weights_initialise_all_but_the_linear_layers_and_layer_norms(tmp_path):
    tensors = {
        key.removeprefix("encoder_net."): tensor.float()
        for key, tensor in create_checkpoint().items()
        if "dwconv" not in key
    }
    torch.save({"model": tensors}, path := tmp_path / "uniformer.pth")
    encoder = SparseViT(weights=path, tiny=True).encoder
    assert torch.equal(encoder.embeddings[2][0].weight, tensors["patch_embed3.proj.weight"])
    assert torch.equal(encoder.stages[1][0].norm2.running_var, tensors["blocks2.0.norm2.running_var"])
    assert torch.equal(encoder.stages[3][1].gamma_2, tensors["blocks4.1.gamma_2"])
    assert (encoder.embeddings[0][1].weight == 1).all() and (encoder.stages[2][0].norm1.weight == 1).all()
    assert encoder.stages[3][0].attn.qkv.weight.std().item() == pytest.approx(0.02, rel=0.1)
    del tensors["blocks3.2.gamma_1"]
    torch.save(tensors, path)
    with pytest.raises(HarnessError, match=r"no tensor for 'stages\.2\.2\.gamma_1'"):
        SparseViT(weights=path, tiny=True)
