import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness.nn.layers import BilinearConvTranspose2d
from harness.nn.losses import focal_loss
from tests.detectors.support import count_parameters, load_detector_class

FCN = load_detector_class("fcn")
HPFCN = load_detector_class("hp-fcn")

RAMP = torch.tensor([1, 3, 5, 7, 7, 5, 3, 1]) / 8
BILINEAR = torch.outer(RAMP, RAMP)


@pytest.fixture(scope="module")
def fcn():
    torch.manual_seed(0)
    return FCN().eval()


@pytest.fixture(scope="module")
def hp_fcn():
    torch.manual_seed(0)
    return HPFCN().eval()


def create_batch():
    return torch.rand(2, 3, 32, 32), (torch.rand(2, 1, 32, 32) < 0.3).float()


def test_fcn_parameter_counts(fcn):
    convs = [count_parameters(layer) for layer in fcn.modules() if isinstance(layer, nn.Conv2d)]
    assert convs == [1_792, 73_856, 295_168, 590_080, 1_180_160, 2_359_808, 2_101_248, 8_194]
    assert count_parameters(fcn) == 6_610_818
    assert count_parameters(FCN(batch_norm=True)) == 6_622_466


@torch.no_grad()
def test_fcn_classifies_at_stride_16(fcn):
    assert fcn.classifier(fcn.encoder(torch.rand(1, 3, 256, 256))).shape == (1, 2, 16, 16)


@torch.no_grad()
def test_fcn_upsamplers_initialise_as_bilinear_interpolation_of_each_class(fcn):
    scores = torch.randn(1, 2, 4, 4)
    expected = F.interpolate(F.interpolate(scores, 16, mode="bilinear"), 64, mode="bilinear")
    interior = (..., slice(10, -10), slice(10, -10))
    torch.testing.assert_close(fcn.decoder(scores)[interior], expected[interior])


@pytest.mark.parametrize(("options", "weight"), [({}, 4.0), ({"forged_weight": 1.0}, 1.0)])
@torch.no_grad()
def test_fcn_loss_is_weighted_softmax_cross_entropy_over_all_pixels(options, weight):
    detector = FCN(**options).eval()
    images, masks = create_batch()
    scores = detector.decoder(detector.classifier(detector.encoder(images - 0.5)))
    pixel_losses = F.cross_entropy(scores, masks[:, 0].long(), torch.tensor([1, weight]), reduction="none")
    torch.testing.assert_close(detector.loss(images, masks), pixel_losses.mean())


def test_hp_fcn_parameter_counts(hp_fcn):
    modules = [hp_fcn.high_pass, *hp_fcn.encoder, *hp_fcn.decoder, hp_fcn.head]
    assert [count_parameters(module) for module in modules] == [
        81,
        33_074,
        165_888,
        659_456,
        2_629_632,
        4_194_304,
        16_384,
        8,
        202,
    ]
    assert count_parameters(hp_fcn) == 7_699_029


@torch.no_grad()
def test_hp_fcn_encodes_at_stride_16(hp_fcn):
    assert hp_fcn.encoder(torch.rand(1, 9, 256, 256)).shape == (1, 1024, 16, 16)


def test_hp_fcn_filter_initialises_as_differences_with_three_neighbours(hp_fcn):
    images = torch.rand(1, 3, 6, 7)
    padded = F.pad(images, (0, 1, 0, 1))
    neighbours = [padded[..., 1:, :-1], padded[..., :-1, 1:], padded[..., 1:, 1:]]
    expected = torch.cat([neighbour - images for neighbour in neighbours], dim=1)
    torch.testing.assert_close(hp_fcn.high_pass(images), expected)


def test_hp_fcn_strided_shortcut_takes_even_rows_and_columns_of_the_raw_input(hp_fcn):
    unit, features = hp_fcn.encoder[0][1], torch.randn(1, 128, 8, 8)
    shortcut = unit(features) - unit.residual(unit.activate(features))
    torch.testing.assert_close(shortcut, features[..., ::2, ::2])


def test_hp_fcn_initialisation(hp_fcn):
    for upsampler in hp_fcn.decoder[:2]:
        assert (upsampler.weight == BILINEAR).all()
    weight = hp_fcn.encoder[3][0].residual[2].weight
    he_std = math.sqrt(2 / (256 * 9))
    assert weight.std().item() == pytest.approx(he_std, rel=0.01)
    assert weight.abs().max() < 2.3 * he_std


@torch.no_grad()
def test_hp_fcn_penalises_only_the_residual_and_head_kernels():
    detector = HPFCN()
    images, masks = create_batch()
    kernels = [
        p for name, p in detector.named_parameters() if p.ndim == 4 and name.startswith(("enc", "head"))
    ]
    penalty = 1e-5 / 2 * sum(kernel.square().sum() for kernel in kernels)
    assert len(kernels) == 4 * 7 + 1
    expected = focal_loss(detector(images), masks) + penalty
    torch.testing.assert_close(detector.loss(images, masks), expected, rtol=0, atol=1e-6)


@torch.no_grad()
def test_hp_fcn_filter_and_decoder_stay_float32_under_autocast():
    detector = HPFCN()
    dtypes = []
    for module in (detector.high_pass, detector.encoder, *detector.decoder[:2], detector.head):
        module.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        detector(torch.rand(1, 3, 32, 32))
    assert dtypes == [torch.float32, torch.bfloat16, torch.float32, torch.float32, torch.float32]


@pytest.mark.parametrize(("name", "padding"), [("fcn", 0.5), ("hp_fcn", 0.0)])
@torch.no_grad()
def test_odd_sizes_are_padded_below_and_right_then_cropped(request, name, padding):
    detector, images = request.getfixturevalue(name), torch.rand(1, 3, 33, 47)
    padded = F.pad(images, (0, 1, 0, 15), value=padding)
    torch.testing.assert_close(detector(images), detector(padded)[..., :33, :47])


def test_focal_loss_of_zero_logits():
    masks = create_batch()[1]
    assert focal_loss(torch.zeros_like(masks), masks).item() == pytest.approx(0.25 * math.log(2))


def test_focal_loss_equals_the_two_class_form_in_value_and_gradient():
    masks = create_batch()[1]
    scores = (3 * torch.randn(2, 2, 32, 32, dtype=torch.float64)).requires_grad_()
    p = scores.softmax(dim=1).gather(1, masks.long())
    expected = (-((1 - p) ** 2) * p.log()).mean()
    loss = focal_loss(scores.diff(dim=1), masks)
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=0)
    gradients = [torch.autograd.grad(value, scores)[0] for value in (loss, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("gamma", [0.5, 2.0])
def test_focal_loss_is_finite_on_huge_logits(gamma):
    logits = torch.tensor([-1e6, -1e6, 1e6, 1e6], requires_grad=True)
    loss = focal_loss(logits, torch.tensor([0.0, 1.0, 0.0, 1.0]), gamma)
    loss.backward()
    assert loss.item() == pytest.approx(5e5)
    assert logits.grad.tolist() == [0, -0.25, 0.25, 0]


def test_odd_upsampling_factor_is_rejected():
    with pytest.raises(ValueError, match="factor must be even"):
        BilinearConvTranspose2d(2, 2, 3)
