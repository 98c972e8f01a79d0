import pytest
import torch
from torch.nn import functional as F

from harness.nn.filters import (
    BayarConv2d,
    NoiseResidual,
    NormalisedDCT,
    create_bayar_kernel,
    create_dct_kernel,
    create_srm_kernel,
    per_colour_kernel,
    srm_filters,
)
from tests.reference import tripinet as reference_tripinet
from tests.reference.tripinet import assert_same_function, use_float64


@use_float64()
def test_one_convolution_is_colour_conversion_upsampling_and_dct():
    pixels = 255 * torch.rand(2, 3, 7, 9)
    folded = F.conv2d(F.pad(pixels, (1, 1, 1, 1), mode="replicate"), create_dct_kernel())
    torch.testing.assert_close(folded, reference_tripinet.BlockDCT()(pixels), rtol=0, atol=1e-10)


@pytest.mark.parametrize("training", [True, False])
@use_float64()
def test_normalised_dct_matches_reference_steps(training):
    modules = NormalisedDCT().train(training), reference_tripinet.NormalisedDCT().train(training)
    assert_same_function(*modules, torch.rand(2, 3, 7, 9))


def test_flat_red_has_only_the_dc_terms_of_its_jpeg_colour():
    expected = torch.zeros(48)
    expected[::16] = 4 * torch.tensor([0.299, -0.168736, 0.5])
    torch.testing.assert_close(create_dct_kernel()[:, 0].sum((1, 2)), expected)


def test_faint_texture_reaches_unit_variance_in_every_dct_channel():
    images = 0.5 + torch.randn(2, 3, 16, 16) / 255
    torch.testing.assert_close(NormalisedDCT()(images).std((0, 2, 3)), torch.ones(48), rtol=0, atol=0.01)


def test_srm_kernels_sum_to_zero():
    kernel = create_srm_kernel()
    torch.testing.assert_close(kernel.sum((2, 3)), torch.zeros(3, 3))
    assert kernel[:, :, 2, 2].eq(-1).all()


@use_float64()
def test_adding_the_kernels_is_adding_bayar_and_srm_responses():
    residual = NoiseResidual()
    torch.nn.init.normal_(residual.taps)
    assert_same_function(residual, reference_tripinet.NoiseResidual(), torch.randn(2, 3, 7, 9))


def test_bayar_constraint_holds_after_training():
    residual = NoiseResidual()
    before = create_bayar_kernel(residual.taps).detach()
    optimiser = torch.optim.Adam(residual.parameters(), lr=0.1, weight_decay=5e-4)
    for _ in range(5):
        optimiser.zero_grad()
        residual(torch.randn(2, 3, 8, 8)).square().mean().backward()
        optimiser.step()
    kernel = create_bayar_kernel(residual.taps)
    assert (kernel - before).abs().max() > 0.1
    assert kernel[..., 2, 2].eq(-1).all()
    torch.testing.assert_close(kernel.sum((2, 3)), torch.zeros(3, 3))


def test_bayar_kernel_is_finite_when_taps_sum_to_zero():
    torch.testing.assert_close(create_bayar_kernel(torch.zeros(24))[0], torch.full((5,), 1 / 24))


def test_bayar_convolution_is_the_error_of_predicting_a_pixel_from_its_24_neighbours():
    conv, grey = BayarConv2d(1, 2), torch.rand(1, 1, 5, 5)
    pixels = grey.flatten()
    predictions = conv.taps[:, 0] @ pixels[torch.arange(25) != 12]
    assert conv.taps.ge(0).all()
    torch.testing.assert_close(conv(grey)[0, :, 2, 2], predictions - pixels[12])


def test_per_colour_kernel_filters_each_channel_separately():
    images = torch.rand(1, 3, 7, 9)
    expected = [F.conv2d(images[:, [c]], kernel[None, None]) for kernel in srm_filters() for c in range(3)]
    actual = F.conv2d(images, per_colour_kernel(srm_filters()[:, None]))
    torch.testing.assert_close(actual, torch.cat(expected, 1))


def test_noise_residual_stores_only_its_taps():
    assert list(NoiseResidual().state_dict()) == ["taps"]


@pytest.mark.parametrize("module_class", [NormalisedDCT, NoiseResidual])
def test_filters_ignore_autocast(module_class):
    module, images = module_class(), torch.rand(2, 3, 8, 8)
    expected = module(images)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(module(images), expected, rtol=0, atol=0)
