"""Ranked self-correlation, and the two copy-move baselines that are built on it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness.nn import correlation_percentiles, resize_aligned, self_correlation
from tests.detectors.support import count_parameters, load_detector_class

BusterNet = load_detector_class("busternet")
CMSDNet = load_detector_class("cmsdnet")


@pytest.fixture(scope="module")
def busternet():
    torch.manual_seed(0)
    return BusterNet(pretrained=False).eval()


@pytest.fixture(scope="module")
def cmsdnet():
    torch.manual_seed(0)
    return CMSDNet(working_size=32).eval()


@torch.no_grad()
def trace_modules(detector, images, *modules):
    """Return the detector's logits, then the (input, output) of each of `modules`."""
    recorded = {}
    hooks = [
        module.register_forward_hook(
            lambda module, inputs, output: recorded.update({module: (inputs[0], output)})
        )
        for module in modules
    ]
    logits = detector(images)
    for hook in hooks:
        hook.remove()
    return logits, *(recorded[module] for module in modules)


def upsample_2x(maps):
    return F.interpolate(maps, scale_factor=2, mode="bilinear", align_corners=True)


def test_resizing_keeps_the_corners():
    assert resize_aligned(torch.tensor([[[[0.0, 3.0]]]]), (1, 4)).flatten().tolist() == pytest.approx(
        [0, 1, 2, 3]
    )


def test_self_correlation_is_pearsons_within_each_image():
    features = 3 * torch.rand(2, 20, 3, 5, dtype=torch.float64) + 1
    expected = [np.corrcoef(image.flatten(1).T.numpy()) for image in features]
    np.testing.assert_allclose(self_correlation(features), expected, atol=1e-12)


def test_deviations_have_a_floor_and_constant_features_a_finite_gradient():
    features = torch.tensor([[0.0, 1, 5e-5], [0.0, -1, -5e-5]]).repeat(4, 1).view(1, 8, 1, 3).requires_grad_()
    correlations = self_correlation(features)[0]
    torch.testing.assert_close(correlations, torch.tensor([[0, 0, 0], [0, 1, 0.5], [0, 0.5, 0.25]]))
    correlations.sum().backward()
    assert features.grad.isfinite().all()


def test_self_correlation_ignores_autocast():
    features = torch.rand(1, 64, 4, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        autocast_output = self_correlation(features)
    assert torch.equal(autocast_output, self_correlation(features.float()))


@pytest.mark.parametrize(
    ("size", "ranks"),
    [(16, [*range(1, 129), *range(128, 256)]), (32, [round(1 + step * 1022 / 114) for step in range(115)])],
    ids=["busternet", "cmsdnet"],
)
def test_percentiles_are_taken_at_the_published_ranks(size, ranks):
    features = torch.randn(1, 12, size, size, dtype=torch.float64)
    descending = -np.sort(-np.corrcoef(features[0].flatten(1).T.numpy()))
    expected = descending[:, ranks].T.reshape(1, -1, size, size)
    np.testing.assert_allclose(correlation_percentiles(features, len(ranks)), expected, atol=1e-12)


def test_percentiles_in_float32_equal_a_torch_sort_in_value_and_gradient():
    features, upstream = torch.randn(2, 12, 4, 5, requires_grad=True), torch.randn(2, 7, 4, 5)
    expected = self_correlation(features).sort(descending=True).values[..., 1::3].mT.reshape(2, 7, 4, 5)
    results = [
        (output, *torch.autograd.grad(output, features, upstream))
        for output in (correlation_percentiles(features, 7), expected)
    ]
    torch.testing.assert_close(*results)


def test_first_percentile_marks_a_copy_and_its_source():
    features = torch.randn(1, 64, 6, 9)
    features[..., 4, 7] = 2 * features[..., 1, 2] + 1
    assert (correlation_percentiles(features, 5)[0, 0] > 0.9).nonzero().tolist() == [[1, 2], [4, 7]]


def test_busternet_parameter_counts(busternet):
    assert (count_parameters(busternet.encoder), count_parameters(busternet)) == (7_635_264, 7_734_967)
    statistics = sum(buffer.numel() for name, buffer in busternet.named_buffers() if "running" in name)
    assert (
        count_parameters(busternet) - count_parameters(busternet.decoder.head) + statistics == 7_735_568
    )  # As Keras counts.


def test_busternet_finds_a_copy_and_its_source_before_any_training(busternet):
    images = torch.rand(1, 3, 256, 256)
    images[..., 128:, 128:] = images[..., :128, :128]
    _, (percentiles, logits) = trace_modules(busternet, images, busternet.decoder)
    assert (percentiles.shape, logits.shape) == ((1, 256, 16, 16), (1, 1, 256, 256))
    assert (percentiles.diff(dim=1) <= 0).all()
    # Only the middle four cells of each square see nothing outside it.
    exact = (percentiles[0, 0] > 1 - 1e-5).nonzero().tolist()
    assert exact == [[3, 3], [3, 4], [4, 3], [4, 4], [11, 11], [11, 12], [12, 11], [12, 12]]


def test_busternet_resizes_to_its_working_size_and_back():
    with torch.device("meta"):
        detector = BusterNet(pretrained=False, working_size=64)
    logits, (inputs, _) = trace_modules(detector, torch.empty(2, 3, 33, 47, device="meta"), detector.encoder)
    assert (inputs.shape, logits.shape) == ((2, 3, 64, 64), (2, 1, 33, 47))


@torch.no_grad()
def test_busternet_decoder_carries_the_matches_to_every_scale(busternet):
    decoder, percentiles = busternet.decoder, torch.randn(1, 256, 2, 2)
    matches = upsample_2x(decoder.matches(decoder.norm(percentiles)))
    decoded = decoder.blocks[0](matches)
    for block in decoder.blocks[1:]:
        matches = upsample_2x(matches)
        decoded = block(torch.cat([matches, upsample_2x(decoded)], 1))
    expected = decoder.head(decoder.summary(torch.cat([matches, decoded], 1)))
    torch.testing.assert_close(decoder(percentiles), expected)


def test_cmsdnet_parameter_counts(cmsdnet):
    assert (count_parameters(cmsdnet.shallow, cmsdnet.deep), count_parameters(cmsdnet)) == (
        7_635_264,
        9_154_726,
    )


def test_cmsdnet_stages_have_the_published_shapes_and_dilations():
    with torch.device("meta"):
        detector = CMSDNet()
    modules = (
        detector.shallow,
        detector.deep,
        detector.match_deep,
        detector.match_shallow,
        detector.reduce,
        *detector.decoder,
        detector.head,
    )
    logits, *stages = trace_modules(detector, torch.empty(1, 3, 33, 47, device="meta"), *modules)
    assert [output.shape[1:3] for _, output in stages] == [
        (256, 32), (512, 32), (115, 32), (115, 32), (115, 32), (64, 64), (32, 128), (16, 256), (2, 256),
    ]  # fmt: skip
    assert logits.shape == (1, 1, 33, 47)
    assert [conv.dilation[0] for conv in detector.deep[::2]] == [1, 2, 4]
    assert [branch[0][0].dilation[0] for branch in detector.pyramid] == [4, 8, 12, 16]


@torch.no_grad()
def test_cmsdnet_correlates_gated_features_deepest_first(cmsdnet):
    def compute_gated_percentiles(features, matcher):
        squeeze, expand = (layer for layer in matcher.modules() if isinstance(layer, nn.Linear))
        scores = sum(
            expand(squeeze(pooled).relu()) for pooled in (features.mean((2, 3)), features.amax((2, 3)))
        )
        return correlation_percentiles(features * scores.sigmoid()[..., None, None], 115)

    images = torch.rand(2, 3, 32, 32)
    shallow = cmsdnet.shallow(2 * images - 1)
    expected = [
        compute_gated_percentiles(cmsdnet.deep(shallow), cmsdnet.match_deep),
        compute_gated_percentiles(shallow, cmsdnet.match_shallow),
    ]
    _, (percentiles, _) = trace_modules(cmsdnet, images, cmsdnet.reduce)
    torch.testing.assert_close(percentiles, torch.cat(expected, 1))


@torch.no_grad()
def test_cmsdnet_spatial_gate_is_residual():
    stage, features = CMSDNet().decoder[2].eval(), torch.randn(1, 32, 4, 4)
    stage.gate.weight.zero_()
    torch.testing.assert_close(stage(features), 1.5 * upsample_2x(stage.conv(features)))


def test_cmsdnet_pyramid_stays_float32_under_autocast(cmsdnet):
    with torch.autocast("cpu", torch.bfloat16):
        _, *stages = trace_modules(cmsdnet, torch.rand(1, 3, 32, 32), cmsdnet.pyramid[1], cmsdnet.head)
    assert [output.dtype for _, output in stages] == [torch.float32, torch.bfloat16]


def test_cmsdnet_loss_is_two_class_cross_entropy_with_a_penalty_on_kernels(cmsdnet):
    images, masks = torch.rand(2, 3, 32, 32), (torch.rand(2, 1, 32, 32) < 0.3).float()
    _, (_, scores) = trace_modules(cmsdnet, images, cmsdnet.head)
    penalty = 1e-8 * sum(kernel.square().sum() for kernel in cmsdnet.parameters() if kernel.ndim == 4)
    expected = F.cross_entropy(scores, masks[:, 0].long()) + penalty
    torch.testing.assert_close(cmsdnet.loss(images, masks), expected, rtol=0, atol=1e-6)


def test_busternet_and_cmsdnet_initialise_with_glorot_weights_and_zero_biases(busternet, cmsdnet):
    for conv, fans in (
        (busternet.decoder.matches.convs[2], 25 * (256 + 8)),
        (cmsdnet.deep[0], 9 * (256 + 512)),
    ):
        assert conv.weight.abs().max().item() == pytest.approx((6 / fans) ** 0.5, rel=0.01)
        assert not conv.bias.any()
