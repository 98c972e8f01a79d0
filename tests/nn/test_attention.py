import cv2
import pytest
import torch
from torch.nn import functional as F

from harness.nn.attention import (
    RANKED_FREQUENCIES,
    ChannelAttention,
    FrequencyChannelAttention,
    SpatialAttention,
)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", [(56, 56), (16, 17), (128, 75)])
@pytest.mark.parametrize("frequencies", [4, 32])
def test_coefficients_are_opencvs_dct_of_the_pooled_features(size, frequencies):
    features = torch.randn(1, 32, *size)
    expected = []
    for channel, pooled in enumerate(F.adaptive_avg_pool2d(features, 56)[0]):
        u, v = RANKED_FREQUENCIES[channel // (32 // frequencies)]
        expected.append(cv2.dct(pooled.numpy())[8 * u, 8 * v].item())
    coefficients = FrequencyChannelAttention(32, frequencies).coefficients(features)
    # Float32 cosines of angles up to 150 are good to about 1e-5.
    assert coefficients[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_constant_input_has_only_a_dc_coefficient():
    coefficients = FrequencyChannelAttention(32).coefficients(torch.full((1, 32, 20, 20), 0.5))
    assert coefficients[0].tolist() == pytest.approx([28, 28] + [0] * 30, abs=1e-4)


def test_coefficients_stay_float32_under_autocast():
    gate, features = FrequencyChannelAttention(32), torch.randn(2, 32, 16, 16).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        coefficients = gate.coefficients(features)
    torch.testing.assert_close(coefficients, gate.coefficients(features.float()))


@pytest.mark.parametrize(
    "options", [{"frequencies": 0}, {"frequencies": 3}, {"frequencies": 64}, {"side": 6}]
)
def test_invalid_frequency_options_are_rejected(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        FrequencyChannelAttention(64, **options)


@pytest.mark.parametrize(
    ("gate", "parameter_count", "shared_dims"),
    [
        (FrequencyChannelAttention(32, reduction=4), 2 * 32 * 8, (2, 3)),
        (ChannelAttention(32, reduction=4), 2 * 32 * 8 + 8 + 32, (2, 3)),
        (SpatialAttention(), 100, (1,)),
    ],
)
def test_gate_scales_whole_channels_or_whole_positions(gate, parameter_count, shared_dims):
    features = torch.randn(2, 32, 9, 11)
    scale = gate(features) / features
    assert sum(parameter.numel() for parameter in gate.parameters()) == parameter_count
    assert 0 < scale.min() < scale.max() < 1
    torch.testing.assert_close(scale, scale.mean(shared_dims, keepdim=True).expand_as(scale))
