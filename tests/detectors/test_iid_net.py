import numpy as np
import pytest
import torch
from scipy.ndimage import median_filter
from sklearn.metrics.pairwise import cosine_similarity
from torch import nn
from torch.nn import functional as F

from tests.detectors.support import count_parameters, load_detector_class

IIDNet = load_detector_class("iid-net")


@pytest.fixture
def detector():
    torch.manual_seed(0)
    return IIDNet().eval()


def test_parameter_counts(detector):
    centres = 9  # The official counts include each Bayar kernel's centre, which is always −1.
    assert count_parameters(detector.front) + centres == 23_637
    cells = [53_696, 278_144, 210_688, 274_432, 279_040, 274_944, 214_272, 138_752, 282_624, 206_592]
    assert [count_parameters(cell) for cell in detector.cells] == cells
    assert count_parameters(detector.decoder) == 3_544_321
    assert count_parameters(detector) + centres == 5_781_142


def test_shapes_at_256_pixels(detector):
    detector, images = detector.to("meta"), torch.empty(2, 3, 256, 256, device="meta")
    assert detector.attention(detector.cells(detector.front(images))).shape == (2, 768, 32, 32)
    assert detector(images).shape == (2, 1, 256, 256)


def test_only_operator_a_is_dilated_and_only_the_last_slot_is_strided(detector):
    def describe_depthwise_convs(cell):
        convs = [layer for layer in cell.modules() if isinstance(layer, nn.Conv2d) and layer.groups > 1]
        return [(conv.kernel_size[0], conv.dilation[0], conv.stride[0]) for conv in convs]

    assert describe_depthwise_convs(detector.cells[1]) == [(3, 1, 1), (5, 1, 1), (3, 1, 1), (3, 1, 2)]  # ACAA
    assert describe_depthwise_convs(detector.cells[5]) == [(3, 2, 1), (3, 2, 1), (3, 1, 1), (3, 1, 1)]  # AABA
    assert [isinstance(cell.residual[0], nn.ReLU) for cell in detector.cells] == [False] + 9 * [True]


@torch.no_grad()
def test_difference_filters_initialise_as_differences_of_the_colours_sum(detector):
    images = torch.rand(1, 3, 6, 7)
    channel_sum = images.sum(1, keepdim=True)
    padded = F.pad(channel_sum, (0, 1, 0, 1))
    neighbours = [padded[..., 1:, :-1], padded[..., :-1, 1:], padded[..., 1:, 1:]]
    torch.testing.assert_close(detector.front[0](images)[:, 6:], torch.cat(3 * neighbours, 1) - channel_sum)


def test_global_attention_matches_reference_loop_over_each_image_alone(detector):
    unrelated, similar = torch.randn(256, 20), torch.randn(256, 20) + 3
    two_groups = torch.randn(256, 20) + 3 * torch.randn(256, 2).repeat(1, 10)
    features = torch.stack([unrelated, two_groups, similar])
    attended = detector.attention(features.view(3, 256, 4, 5))[:, 256:512].flatten(2)
    counts = []
    for vectors, result in zip(features.mT.numpy(), attended.mT, strict=True):
        similarity = cosine_similarity(vectors)
        by_rank = -np.sort(-similarity).mean(0)
        counts.append(max([2, *(rank for rank in range(15) if by_rank[rank] >= 0.5)]))
        expected = [vectors[np.argsort(-row)[: counts[-1]]].mean(0) for row in similarity]
        np.testing.assert_allclose(result, expected, atol=1e-5)
    assert counts == [2, 9, 14]


def test_attention_is_finite_on_zero_features(detector):
    features = torch.zeros(1, 256, 4, 4, requires_grad=True)
    attended = detector.attention(features)
    attended.sum().backward()
    assert attended.eq(0).all() and features.grad.isfinite().all()


def test_local_attention_is_a_fixed_weighted_mean(detector):
    assert count_parameters(detector.attention) == 0
    local = detector.attention(torch.ones(1, 256, 5, 5))[0, 512:, 2, 2]
    torch.testing.assert_close(local, torch.ones(256), rtol=0, atol=5e-4)


def test_head_equals_bilinear_upsampling_then_convolution(detector):
    head, features = detector.decoder[-1].double(), torch.randn(2, 256, 3, 5, dtype=torch.float64)
    doubled = F.interpolate(features, scale_factor=2, mode="bilinear", align_corners=True)
    expected = F.conv2d(doubled, head.weight, head.bias, padding=1)
    torch.testing.assert_close(head(features), expected, rtol=0, atol=1e-12)


@torch.no_grad()
def test_logits_are_cropped_then_median_filtered_then_stretched(detector):
    raw = torch.randn(1, 1, 40, 40)
    detector.decoder.register_forward_hook(lambda *_: raw)
    medians = median_filter(raw[0, 0, :33, :37].numpy(), 3)[1:-1, 1:-1]
    expected = medians[np.arange(33) * 31 // 33][:, np.arange(37) * 35 // 37]
    np.testing.assert_array_equal(detector(torch.rand(1, 3, 33, 37))[0, 0], expected)


def test_loss_is_cross_entropy_plus_weighted_focal_loss(detector):
    logits, masks = 2 * torch.randn(2, 1, 8, 8), (torch.rand(2, 1, 8, 8) < 0.3).float()
    detector.forward = lambda _: logits
    p = torch.where(masks == 1, logits.sigmoid(), 1 - logits.sigmoid())
    expected = -((1 + (0.75 - 0.5 * masks) * (1 - p) ** 2) * p.log()).mean()
    torch.testing.assert_close(detector.loss(None, masks), expected)
