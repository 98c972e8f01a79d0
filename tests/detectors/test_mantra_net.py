import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from harness.inference.state_dicts import load_checkpoint
from harness.nn import streaming
from harness.nn.filters import per_colour_kernel, srm_filters
from tests.detectors.support import count_parameters, load_detector_class

ManTraNet = load_detector_class("mantra-net")


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    return ManTraNet().eval()


def test_parameter_counts(detector):
    centres = 9  # The published counts include each Bayar kernel's centre, which is always −1.
    assert count_parameters(detector.extractor.front) + centres == 525
    assert count_parameters(detector.extractor) + centres == 3_675_181
    assert detector.projection.numel() == 16_384
    assert [count_parameters(module) for module in (detector.z_scores, detector.lstm, detector.head)] == [
        64,
        112_928,
        393,
    ]
    assert count_parameters(detector) + centres == 3_804_950


def test_multiply_adds_for_a_256_pixel_image():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        ManTraNet()(torch.empty(1, 3, 256, 256))
    assert counter.get_total_flops() / 2 == pytest.approx(270e9, rel=0.01)


@torch.no_grad()
def test_traces_are_unit_vectors_at_full_size(detector):
    traces = detector.extractor(torch.rand(1, 3, 9, 11))
    assert traces.shape == (1, 256, 9, 11) and traces.min() < 0
    torch.testing.assert_close(traces.norm(dim=1), torch.ones(1, 9, 11))


@torch.no_grad()
def test_front_applies_srm_to_each_colour_with_symmetric_padding(detector):
    images = torch.randn(1, 3, 6, 7)
    padded = torch.from_numpy(np.pad(images[0].numpy(), [(0, 0), (2, 2), (2, 2)], mode="symmetric"))
    expected = F.conv2d(padded[:, None], srm_filters()[:, None]).transpose(0, 1).flatten(0, 1).relu()
    torch.testing.assert_close(detector.extractor.front(images)[0, 4:13], expected)


@torch.no_grad()
def test_z_scores_match_reference_loop(detector):
    features = torch.randn(2, 64, 18, 20)
    scores = detector.z_scores(features)
    assert scores.shape == (4, 2, 64, 18, 20)
    values = features.numpy()
    for step, radius in enumerate([3, 7, 15, 99]):
        for y, x in [(0, 0), (9, 10), (17, 4)]:
            window = values[..., max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1]
            expected = abs(values[..., y, x] - window.mean((2, 3))) / values.std((2, 3))
            np.testing.assert_allclose(scores[step, ..., y, x], expected, atol=1e-5)


@pytest.mark.parametrize("floor", [1e-5, -1e-5])
def test_nearly_flat_channel_is_divided_by_the_floor(detector, floor):
    z_scores = type(detector.z_scores)(2)
    torch.nn.init.constant_(z_scores.floor, floor)
    features = torch.tensor([[-1e-6, 1e-6], [0, 0]]).view(1, 2, 1, 2).requires_grad_()
    scores = z_scores(features)
    scores.sum().backward()
    assert scores[3].flatten().tolist() == pytest.approx([1 / 11, 1 / 11, 0, 0])
    assert features.grad.isfinite().all() and z_scores.floor.grad[0] != 0


@torch.no_grad()
def test_conv_lstm_matches_the_lstm_equations(detector):
    sequence = 3 * torch.randn(4, 2, 64, 5, 6)
    weight = torch.cat([detector.lstm.from_input.weight, detector.lstm.from_hidden.weight], 1)
    hidden = cell = torch.zeros(2, 8, 5, 6)
    for step in sequence:
        i, f, g, o = F.conv2d(torch.cat([step, hidden], 1), weight, padding=3).split(8, 1)
        i, f, o = (F.hardsigmoid(1.2 * gate) for gate in (i, f + 1, o))
        cell = f * cell + i * g.tanh()
        hidden = o * cell.tanh()
    torch.testing.assert_close(detector.lstm(sequence), hidden, rtol=0, atol=1e-4)


@torch.no_grad()
def test_projection_filters_have_unit_norm_whatever_is_stored(detector):
    recorded, images = [], torch.rand(1, 3, 8, 8)
    with detector.norm.register_forward_pre_hook(lambda _, inputs: recorded.extend(inputs)):
        detector(images)
    filters = detector.projection / detector.projection.norm(dim=1, keepdim=True)
    torch.testing.assert_close(recorded[0], F.conv2d(detector.extractor(2 * images - 1), filters))


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 3, 45, 13), (1, 3, 19, 7), (2, 3, 5, 12)])
def test_streaming_matches_the_whole_image_pass(detector, monkeypatch, shape):
    images = torch.rand(shape)
    expected = detector(images)
    monkeypatch.setattr(streaming, "_CPU_BAND_PIXELS", 1)
    monkeypatch.setattr(sys.modules[ManTraNet.__module__], "BAND_HEIGHT", 7)
    monkeypatch.setattr(detector, "streaming", True)
    torch.testing.assert_close(detector(images), expected, rtol=0, atol=1e-3)
    assert expected.std() > 0.05


@torch.no_grad()
def test_port_keys_load_with_their_filter_order(tmp_path, detector):
    tensors = detector.state_dict()
    srm = per_colour_kernel(srm_filters()[[1, 0, 2], None])  # The port has the 3×3 filter first.
    port = {
        name.replace("extractor.trunk", "IMTFE.middle_and_last_block").replace(
            "head", "AnomalyDetector.end.0"
        ): tensor
        for name, tensor in tensors.items()
        if name.startswith(("extractor.trunk", "head"))
    } | {
        "IMTFE.init_conv.weight": tensors["extractor.front.free"],
        "IMTFE.BayarConv2D.weight": detector.extractor.front.bayar.kernel(),
        "IMTFE.SRMConv2D.weight": srm,
        "AnomalyDetector.sigma_F": tensors["z_scores.floor"][None],
        "AnomalyDetector.adaptation.weight": tensors["projection"],
        "AnomalyDetector.conv_lstm.cell_list.0.conv.bias": tensors["lstm.from_input.bias"],
        "AnomalyDetector.conv_lstm.cell_list.0.conv.weight": torch.cat(
            [tensors["lstm.from_input.weight"], tensors["lstm.from_hidden.weight"]], dim=1
        ),
    }
    torch.save(port, tmp_path / "port.pt")
    loaded, images = ManTraNet(), torch.randn(1, 3, 9, 9)
    load_checkpoint(loaded, tmp_path / "port.pt")
    front = F.conv2d(
        images, torch.cat([port["IMTFE.init_conv.weight"], srm, port["IMTFE.BayarConv2D.weight"]])
    )
    expected = detector.extractor.trunk[0](front.relu())[..., 1:-1, 1:-1]
    torch.testing.assert_close(
        loaded.extractor.trunk[0](loaded.extractor.front(images))[..., 3:-3, 3:-3], expected
    )
    torch.testing.assert_close(loaded.lstm.state_dict(), detector.lstm.state_dict())
