import sys
from itertools import combinations
from unittest.mock import patch

import pytest
import safetensors.torch
import timm
import torch

from harness import HarnessError
from harness.nn import cpu_convs
from tests.detectors.support import load_detector_class
from tests.reference import tripinet as reference_tripinet
from tests.reference.tripinet import ReferenceTriPINet, assert_same_function, use_float64

TriPINet = load_detector_class("tripinet")
tripinet = sys.modules[TriPINet.__module__]

TINY_BACKBONE = "test_resnet"  # five stages, 0.4 M parameters
TABLE_VII = ["add add", "cat cat", "add ga", "cat ga", "cmda add", "cmda cat"]
ABLATIONS = [
    {},
    *(dict(zip(("freq_noise", "rgb"), row.split(), strict=True)) for row in TABLE_VII),
    *({"pi_se": row} for row in reference_tripinet.POOLS if row != "3gap+2gmp"),
    *({"loss": row} for row in ("bce", "bce+ssim", "bce+iou")),
]


def create_batch(height=40, width=36):
    masks = torch.zeros(2, 1, height, width)
    masks[0, :, 5:20, 8:30] = masks[1, :, 15:, :12] = 1
    return torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(1)), masks


def compute_loss_and_gradients(detector, images, masks):
    loss = detector.loss(images, masks)
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in detector.named_parameters()}


@use_float64()
def run_detector_and_reference(backbone, **options):
    detector = TriPINet(backbone, pretrained=False, **options)
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d) and module.affine:
            torch.nn.init.ones_(module.weight)  # timm starts residual branches at zero, hiding gradients
    reference = ReferenceTriPINet(backbone, **options)
    reference.load_state_dict(detector.state_dict())
    images, masks = create_batch()
    results = [compute_loss_and_gradients(model, images, masks) for model in (detector, reference)]
    with torch.no_grad():
        return [
            (*result, model.eval()(images))
            for result, model in zip(results, (detector, reference), strict=True)
        ]


def assert_matches_and_learns(optimised, reference):
    torch.testing.assert_close(optimised, reference, rtol=1e-7, atol=1e-9)
    _, gradients, _ = optimised
    assert [name for name, gradient in gradients.items() if not gradient.any()] == []


@use_float64()
def test_folded_dual_attention_matches_equations_2_to_11():
    freq, noise = 3 * torch.randn(2, 2, 6, 5, 7)
    assert_same_function(tripinet.DualAttention(6), reference_tripinet.DualAttention(6), freq, noise)


@pytest.mark.parametrize("row", ABLATIONS, ids=[" ".join(row.values()) or "paper" for row in ABLATIONS])
def test_ablation_row_matches_reference_network_and_trains_every_parameter(row):
    assert_matches_and_learns(*run_detector_and_reference(TINY_BACKBONE, **row))


def test_ablation_rows_differ():
    losses = []
    for row in ABLATIONS:
        with use_float64(), torch.no_grad():  # seeded, so rows with the same layers have the same weights
            losses.append(TriPINet(TINY_BACKBONE, pretrained=False, **row).loss(*create_batch()).item())
    assert min(abs(first - second) for first, second in combinations(losses, 2)) > 1e-6


@pytest.mark.parametrize("backbone", ["vgg11", "test_convnext", "test_mambaout"])
def test_other_families_match_reference_network_and_train_every_parameter(backbone):
    assert_matches_and_learns(*run_detector_and_reference(backbone))


def test_cpus_float32_convolutions_match_reference_network():
    detector, reference = TriPINet("vgg11", pretrained=False), ReferenceTriPINet("vgg11")
    reference.load_state_dict(detector.state_dict())
    images, _ = create_batch(128, 128)
    with torch.no_grad(), patch.object(cpu_convs, "winograd_conv", wraps=cpu_convs.winograd_conv) as fast:
        torch.testing.assert_close(detector(images), reference(images), atol=2e-4, rtol=0)
    assert fast.called


def test_paper_network_has_six_outputs_and_50_7_million_parameters():
    with torch.device("meta"):
        detector = TriPINet(pretrained=False)
    assert sum(parameter.numel() for parameter in detector.parameters()) == pytest.approx(50.7e6, abs=0.05e6)
    assert len([detector.head, *detector.side_heads]) == 6


@pytest.mark.parametrize("backbone", [TINY_BACKBONE, "convnext_atto"])
@pytest.mark.parametrize("size", [(32, 32), (33, 71)])
def test_evaluation_is_per_image_at_any_size(backbone, size):
    torch.manual_seed(0)
    detector, (images, masks) = TriPINet(backbone, pretrained=False).eval(), create_batch(*size)
    with torch.no_grad():
        logits = detector(images)
        assert logits.shape == masks.shape
        torch.testing.assert_close(detector(images[1:]), logits[1:], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(detector.compute_supervised_outputs(images)[:, :1], logits)
        assert detector.loss(images, masks).isfinite()


def test_bfloat16_channels_last_loss_is_close_to_float32():
    torch.manual_seed(0)
    detector, (images, masks) = TriPINet(TINY_BACKBONE, pretrained=False), create_batch(64, 64)
    expected = detector.loss(images, masks)
    detector.to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        loss = detector.loss(images.contiguous(memory_format=torch.channels_last), masks)
    torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)


def test_weights_round_trip_through_safetensors():
    detector, restored = (TriPINet(TINY_BACKBONE, pretrained=False) for _ in range(2))
    images, _ = create_batch()
    detector(images)  # moves the running statistics
    restored.load_state_dict(safetensors.torch.load(safetensors.torch.save(detector.state_dict())))
    assert torch.equal(restored.eval()(images), detector.eval()(images))


def test_padding_for_a_transformer_is_cropped_away():
    detector, (images, _) = TriPINet("test_vit", pretrained=False).eval(), create_batch(33, 40)
    padded = torch.nn.functional.pad(images, (0, 8, 0, 15), mode="replicate")
    with torch.no_grad():
        for outputs in (detector, detector.compute_supervised_outputs):
            assert torch.equal(outputs(images), outputs(padded)[..., :33, :40])


def test_local_weights_initialise_all_three_streams(tmp_path):
    tensors = timm.create_model(TINY_BACKBONE).state_dict()
    safetensors.torch.save_file(tensors, path := tmp_path / "w.safetensors")
    detector = TriPINet(TINY_BACKBONE, weights=path)
    for stream in (detector.rgb_stream, detector.noise_stream, detector.freq_stream):
        assert torch.equal(stream.body.layer4[0].conv1.weight, tensors["layer4.0.conv1.weight"])
    tiled = tensors["conv1.0.weight"].repeat(1, 16, 1, 1) / 16
    torch.testing.assert_close(detector.freq_stream.body.conv1[0].weight, tiled)


def test_check_rejects_an_unknown_backbone():
    TriPINet.check(256)
    with pytest.raises(HarnessError, match="did you mean 'vgg16'"):
        TriPINet.check(256, backbone="vg16")
