import sys

import pytest
import timm
import torch
from torch.nn import functional as F

from harness import HarnessError
from harness.inference.state_dicts import load_checkpoint
from tests.detectors.support import count_parameters, load_detector_class
from tests.reference.cat_net import run_cat_net
from tests.reference.functional import RandomCheckpoint

CATNet = load_detector_class("cat-net")
MODULE_COUNTS = {"stage2": 1, "stage3": 4, "stage4": 3, "dc_stage3": 3, "dc_stage4": 2}


def create_inputs():
    """Return 8-bit values of a size that is not a multiple of 8, their coefficients and their tables."""
    shapes_and_ranges = [(0, 256, (2, 3, 37, 50)), (-25, 26, (2, 1, 40, 56)), (1, 6, (2, 8, 8))]
    return [torch.randint(*arguments).double() for arguments in shapes_and_ranges]


def run_tiny_reference(*inputs):
    layers = RandomCheckpoint()
    mask = run_cat_net(layers, *inputs, 8, (8, 10, 12, 14), 1, dict.fromkeys(MODULE_COUNTS, 1))
    return mask, layers.tensors


def get_shapes(tensors):
    return {key: tensor.shape for key, tensor in tensors.items()}


def test_full_size_parameter_counts_and_checkpoint_keys():
    with torch.device("meta"):
        detector, layers, hrnet = CATNet(), RandomCheckpoint(), timm.create_model("hrnet_w48")
        run_cat_net(layers, *create_inputs(), 64, (48, 96, 192, 384), 4, MODULE_COUNTS)
    counts = [count_parameters(module) for module in detector.children()]
    assert counts == [65_325_120, 43_081_608, 1_752_912, 3_972_768, 131_402]
    assert count_parameters(detector) == 114_263_810
    assert len(layers.tensors) == 2_926
    assert get_shapes(detector.convert_state_dict(layers.tensors)) == get_shapes(detector.state_dict())
    assert get_shapes(detector.colour.state_dict()).items() <= get_shapes(hrnet.state_dict()).items()


@torch.no_grad()
def test_authors_checkpoint_gives_the_output_of_the_equations(tmp_path):
    pixels, coefficients, tables = create_inputs()
    expected, tensors = run_tiny_reference(pixels, coefficients, tables)
    torch.save({"state_dict": tensors, "epoch": 1}, tmp_path / "cat.pth.tar")
    detector = CATNet(tiny=True).double().eval()
    load_checkpoint(detector, tmp_path / "cat.pth.tar")
    logits = detector(pixels / 255, jpeg_coefficients=coefficients, quantization_tables=tables)
    assert expected.std() > 0.01
    torch.testing.assert_close(logits[:, 0].sigmoid(), expected, atol=1e-10, rtol=0)  # float64 rounding


def test_unknown_keys_are_unchanged():
    tensors = dict.fromkeys(
        ["model.conv1.weight", "dc_final.weight", "loss.criterion.weight"], torch.zeros(1)
    )
    assert CATNet(tiny=True).convert_state_dict(tensors).keys() == tensors.keys()


@torch.no_grad()
def test_loss_is_class_weighted_cross_entropy_without_padding():
    detector, (pixels, coefficients, tables) = CATNet(tiny=True).double(), create_inputs()
    inputs = {"jpeg_coefficients": coefficients, "quantization_tables": tables}
    targets = torch.randint(-1, 2, (2, 1, 37, 50))  # -1 is padding
    logits, weights = detector(pixels / 255, **inputs), torch.tensor([0.5, 2.5]).double()
    expected = F.cross_entropy(torch.cat([0 * logits, logits], 1), targets[:, 0], weights, ignore_index=-1)
    terms = detector.loss(
        pixels / 255, (targets == 1).double(), valid_masks=(targets >= 0).double(), **inputs
    )
    torch.testing.assert_close(terms, {"cross_entropy": expected})


@torch.no_grad()
def test_frequency_separation_is_float32_under_autocast():
    detector, dtypes = CATNet(tiny=True).eval(), []
    detector.dct.layer2.register_forward_pre_hook(lambda _module, inputs: dtypes.append(inputs[0].dtype))
    detector.dct.layer1_tail.register_forward_hook(
        lambda _module, _inputs, output: dtypes.append(output.dtype)
    )
    with torch.autocast("cpu", torch.bfloat16):
        detector.dct(*(tensor.float() for tensor in create_inputs()[1:]))
    assert dtypes == [torch.float32] * 2


def test_streams_load_their_own_keys_from_classifier_checkpoints(tmp_path):
    _, tensors = run_tiny_reference(*create_inputs())
    torch.save({"state_dict": tensors}, path := tmp_path / "classifier.pth.tar")
    detector = CATNet(tiny=True, hrnet_weights=path, dct_weights=path)
    assert torch.equal(detector.colour.conv1.weight, tensors["conv1.weight"].float())
    assert torch.equal(detector.dct.layer2[0].conv1.weight, tensors["dc_layer2.0.conv1.weight"].float())
    del tensors["dc_layer1_tail.0.weight"]
    torch.save(tensors, path)
    with pytest.raises(HarnessError, match=r"layer1_tail\.0\.weight.*'dct_weights'"):
        CATNet(tiny=True, dct_weights=path)


def test_check_reports_missing_jpeglib(monkeypatch):
    CATNet.check(512)
    monkeypatch.setitem(sys.modules, "jpeglib", None)
    with pytest.raises(HarnessError, match=r"pip install 'forgery-harness\[jpeg\]'"):
        CATNet.check(512)
