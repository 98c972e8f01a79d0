import re

import pytest
import torch
from torch import nn

from harness.errors import HarnessError
from harness.inference.checkpoints import skip_pretrained_weights
from harness.nn import MixTransformer, convert_mit_key


def to_segformer_key(key):
    """Return the name that a `MixTransformer` key has in the SegFormer repository."""
    if key.startswith("patch_embed."):
        return key.replace("patch_embed", "patch_embed1")
    index, part, suffix = re.fullmatch(r"stages\.(\d)\.(\w+)\.(.+)", key).groups()
    name = {"downsample": "patch_embed", "blocks": "block", "norm": "norm"}[part]
    return f"{name}{int(index) + 1}.{suffix.replace('dwconv', 'dwconv.dwconv')}"


@pytest.mark.parametrize(("variant", "expected"), [("mit_b2", 24_196_288), ("mit_b3", 44_072_128)])
def test_parameter_count(variant, expected):
    with torch.device("meta"):
        encoder = MixTransformer(variant, pretrained=True)
    assert sum(parameter.numel() for parameter in encoder.parameters()) == expected


def test_epsilon_is_1e_5_only_after_embedding_and_reduction():
    for name, module in MixTransformer("mit_test", pretrained=False).named_modules():
        if isinstance(module, nn.LayerNorm):
            is_inner = name.endswith(("patch_embed.norm", "downsample.norm", "attn.norm"))
            assert module.eps == (1e-5 if is_inner else 1e-6), name


def test_matches_transformers_after_loading_its_checkpoint(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.SegformerConfig(hidden_sizes=[8, 16, 20, 32], depths=[1, 1, 1, 1])
    reference = transformers.SegformerForImageClassification(config).eval()
    for parameter in reference.parameters():
        nn.init.normal_(parameter, std=0.5)
    reference.save_pretrained(tmp_path)
    encoder = MixTransformer("mit_test", pretrained=False, weights=tmp_path / "model.safetensors").eval()
    for module in encoder.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-5  # transformers uses this value in every layer
    images = torch.randn(2, 3, 45, 70)
    expected = reference.segformer(images, output_hidden_states=True).hidden_states
    outputs = encoder(images)
    for output, expected_output in zip(outputs[:3], expected[:3], strict=True):
        torch.testing.assert_close(output, expected_output, atol=1e-4, rtol=1e-4)
    logits = reference.classifier(outputs[3].mean(dim=(2, 3)))
    torch.testing.assert_close(logits, reference(images).logits, atol=1e-4, rtol=1e-4)


def test_loads_segformer_repository_checkpoint(tmp_path):
    expected = MixTransformer("mit_test", pretrained=False).state_dict()
    checkpoint = {to_segformer_key(key): tensor for key, tensor in expected.items()}
    assert {"patch_embed2.proj.bias", "block4.0.mlp.dwconv.dwconv.weight", "norm3.bias"} <= checkpoint.keys()
    torch.save({**checkpoint, "head.weight": torch.zeros(1000, 32)}, tmp_path / "mit.pth")
    encoder = MixTransformer("mit_test", pretrained=True, weights=tmp_path / "mit.pth")
    torch.testing.assert_close(encoder.state_dict(), expected, atol=0, rtol=0)

    del checkpoint["norm3.bias"]
    torch.save(checkpoint, tmp_path / "incomplete.pth")
    with pytest.raises(HarnessError, match=r"incomplete\.pth.*stages\.2\.norm\.bias"):
        MixTransformer("mit_test", pretrained=True, weights=tmp_path / "incomplete.pth")


def test_unknown_key_is_unchanged():
    assert convert_mit_key("block5.0.norm1.bias") == "block5.0.norm1.bias"


def test_skip_pretrained_weights_prevents_download():
    with skip_pretrained_weights() as skipped:
        encoder = MixTransformer("mit_b0", pretrained=True)
    assert len(skipped.parameters) == len(list(encoder.parameters()))
