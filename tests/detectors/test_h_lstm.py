import math

import numpy as np
import pytest
import torch
from scipy.ndimage import laplace
from skimage.data import astronaut
from skimage.transform import radon
from torch.nn import functional as F

from tests.detectors.support import count_parameters, load_detector_class

HLSTM = load_detector_class("h-lstm")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def detector():
    return HLSTM().eval()


def compute_reference_features(patch):
    """Compute features from integer grey levels, (32, 32, 3), for which the Laplacian is exact."""
    residual = np.mean([np.sqrt(np.abs(laplace(colour, mode="nearest"))) for colour in patch.T], axis=0).T
    spectra = np.abs(np.fft.rfft(radon(residual, np.arange(0, 180, 18), circle=False).T))
    return (spectra / (spectra.mean(axis=0) + 1e-16) - 1).ravel()


def create_hilbert_curve(order):
    """Return the (row, column) of each step, recursively."""
    if order == 0:
        return [(0, 0)]
    half, quadrant = 2 ** (order - 1), create_hilbert_curve(order - 1)
    return [
        *((x, y) for y, x in quadrant),
        *((y, x + half) for y, x in quadrant),
        *((y + half, x + half) for y, x in quadrant),
        *((2 * half - 1 - x, half - 1 - y) for y, x in quadrant),
    ]


def test_parameter_counts(detector):
    second_biases = 2 * 4 * 64  # PyTorch's LSTM has two biases where TensorFlow's has one.
    assert count_parameters(detector.encoder) == 1_957_056
    assert count_parameters(detector.resampling[1].layers) == 111_104 + second_biases
    assert count_parameters(detector) == 2_207_652 + second_biases


@pytest.mark.parametrize("autocast", [False, True])
def test_resampling_features_equal_those_of_scipy_and_scikit_image(detector, autocast):
    image = astronaut()[100:164, 180:276].astype(int)
    patches = [image[32 * y : 32 * y + 32, 32 * x : 32 * x + 32] for y, x in np.ndindex(2, 3)]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        features = detector.resampling[0](torch.tensor(image).permute(2, 0, 1)[None] / 255)
    np.testing.assert_allclose(
        features[0], [compute_reference_features(patch) for patch in patches], atol=1e-4
    )


def test_resampling_features_of_textured_patches_average_zero_over_angles(detector):
    features = detector.resampling[0](torch.rand(1, 3, 256, 256))
    assert features.shape == (1, 64, 240) and features.min() >= -1
    assert features.view(64, 10, 24).mean(dim=1).abs().max() < 1e-5


def test_rounding_noise_in_a_flat_patch_is_not_texture(detector):
    flat = 0.7 + 2e-7 * torch.rand(1, 3, 32, 32)
    assert (detector.resampling[0](flat) == -1).all()


def test_lstm_follows_the_hilbert_curve_with_a_projection_per_cell(detector):
    branch, features = detector.resampling[1], torch.randn(2, 8, 8, 240)
    maps, states = branch(features.flatten(1, 2)), [None, None]
    for row, column in create_hilbert_curve(3):
        output = features[:, row, column, None]
        for index, layer in enumerate(branch.layers):
            output, states[index] = layer(output, states[index])
        expected = output[:, 0] @ branch.weight[8 * row + column] + branch.bias[:, 0]
        torch.testing.assert_close(maps[:, :, row, column], expected)


def test_only_the_forget_gates_start_with_a_bias(detector):
    for layer in detector.resampling[1].layers:
        assert (layer.bias_ih_l0 + layer.bias_hh_l0).tolist() == [0] * 64 + [1] * 64 + [0] * 128


def test_batch_norm_shifts_but_does_not_scale(detector):
    norm, maps = detector.decoder[2].train(), torch.randn(3, 2, 4, 4) / 20
    norm.bias += 2
    variance, mean = torch.var_mean(maps, dim=(0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(norm(maps), (maps - mean) / (variance + 1e-3).sqrt() + 2)
    assert [name for name, _ in norm.named_parameters()] == ["bias"]


def test_upsampling_is_bilinear_with_zeros_beyond_the_border(detector):
    maps = torch.randn(1, 2, 5, 6)
    expected = F.interpolate(F.pad(maps, (1, 1, 1, 1)), scale_factor=4, mode="bilinear")[..., 4:-4, 4:-4]
    torch.testing.assert_close(detector.decoder[-1](maps), expected)


def test_any_size_is_fused_at_16_by_16_and_scored_at_256(detector):
    recorded = []
    detector.decoder.register_forward_hook(lambda _, inputs, scores: recorded.extend([*inputs, scores]))
    logits = detector(torch.rand(1, 3, 33, 47))
    assert [tensor.shape for tensor in (*recorded, logits)] == [
        (1, 64, 16, 16),
        (1, 2, 256, 256),
        (1, 1, 33, 47),
    ]
    assert recorded[1].min() >= 0


def test_map_is_the_softmax_and_loss_is_the_sigmoid_cross_entropy_of_both_scores(detector):
    detector.compute_scores = lambda _: torch.tensor([[[[2.0, 0.0]], [[0.0, 1.0]]]])
    images, masks = torch.rand(1, 3, 1, 2), torch.tensor([[[[0.0, 1.0]]]])
    assert detector(images).flatten().tolist() == [-2, 1]
    expected = (math.log1p(math.exp(-2)) + math.log1p(math.exp(-1)) + 2 * math.log(2)) / 4
    assert detector.loss(images, masks).item() == pytest.approx(expected)
