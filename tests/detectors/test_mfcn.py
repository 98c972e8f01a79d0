import copy
import inspect
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from skimage.measure import label
from torch import nn
from torch.nn import functional as F

from tests.detectors.support import count_parameters, load_detector_class

MFCN = load_detector_class("mfcn")
mfcn = inspect.getmodule(MFCN)


@pytest.fixture(scope="module")
def shared_detector():
    torch.manual_seed(0)
    return MFCN(pretrained=False).eval().requires_grad_(False)


@pytest.fixture
def detector(shared_detector):
    """With scoring convolutions that are not zero."""
    branches = nn.ModuleList([shared_detector.surface, shared_detector.edge])
    initial = copy.deepcopy(branches.state_dict())
    for parameter in branches.parameters():
        parameter.normal_(std=0.1)
    yield shared_detector
    branches.eval().load_state_dict(initial)


def compute_reference_scores(detector, images):
    """Compute both branches' class scores, using the network's convolutions in definition order."""
    convs = (layer for layer in detector.modules() if isinstance(layer, nn.Conv2d))

    def apply_next_conv(x):
        layer = next(convs)
        return F.conv2d(x, layer.weight, layer.bias, padding="same")

    def upsample_scores(x, factor):
        return F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=False)

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    x, pools = (images - mean) / std, []
    for depth in (2, 2, 3, 3, 3):
        for _ in range(depth):
            x = apply_next_conv(x).relu()
        pools.append(x := F.max_pool2d(x, 2))
    fc7 = apply_next_conv(apply_next_conv(x).relu()).relu()
    return [
        upsample_scores(
            upsample_scores(upsample_scores(apply_next_conv(fc7), 2) + apply_next_conv(pools[3]), 2)
            + apply_next_conv(pools[2]),
            8,
        )
        for _ in range(2)
    ]


def fill_region_holes(region):
    background = label(np.pad(~region, 1, constant_values=True), connectivity=1)
    return (background != background[0, 0])[1:-1, 1:-1]


def test_parameter_counts(shared_detector):
    assert (
        count_parameters(shared_detector.to_pool3, shared_detector.to_pool4, shared_detector.to_pool5)
        == 14_714_688
    )
    assert count_parameters(shared_detector.to_fc7) == 119_545_856
    assert count_parameters(shared_detector.surface) == count_parameters(shared_detector.edge) == 9_734
    assert count_parameters(shared_detector) == 134_280_012


def test_both_outputs_start_at_one_half(shared_detector):
    for logits in shared_detector.compute_outputs(torch.rand(1, 3, 33, 47)):
        assert torch.equal(logits.sigmoid(), torch.full((1, 1, 33, 47), 0.5))


def test_map_and_loss_equal_a_two_class_fcn8s(detector):
    images, masks = torch.rand(1, 3, 32, 64), torch.zeros(1, 1, 32, 64)
    masks[..., :20, 10:30] = 1
    scores = compute_reference_scores(detector, images)
    torch.testing.assert_close(detector(images).sigmoid(), scores[0].softmax(1)[:, 1:])
    square, border_options = np.ones((5, 5)), {"borderType": cv2.BORDER_CONSTANT, "borderValue": 0}
    boundary = cv2.morphologyEx(masks[0, 0].numpy(), cv2.MORPH_GRADIENT, square, **border_options)
    expected = 0
    for branch_scores, labels in zip(scores, (masks[0], torch.tensor(boundary)[None]), strict=True):
        weights = 0.5 / torch.stack([1 - labels.mean(), labels.mean()])
        expected += F.cross_entropy(branch_scores, labels.long(), weights, reduction="none").mean()
    torch.testing.assert_close(detector.loss(images, masks), expected)


@pytest.mark.parametrize("size", [(4, 4), (1, 3), (4, 2), (5, 4)])
def test_fc7_is_the_padded_convolutions_in_value_gradient_and_dropout(size):
    narrow = nn.Sequential(nn.ZeroPad2d(3), nn.Conv2d(8, 6, 7), nn.ReLU(), nn.Dropout(0.5))
    fc7 = partial(MFCN.compute_fc7, SimpleNamespace(to_fc7=narrow))
    pool5, upstream = torch.randn(4, 8, *size, requires_grad=True), torch.randn(4, 6, *size)
    results = []
    for implementation, layout in ((fc7, torch.channels_last), (narrow, torch.contiguous_format)):
        torch.manual_seed(0)
        features = implementation(pool5.contiguous(memory_format=layout))
        results.append([features, *torch.autograd.grad(features, [pool5, *narrow.parameters()], upstream)])
    torch.testing.assert_close(*results)


def test_fc6_taps_that_meet_only_padding_get_no_bfloat16_gradient(shared_detector):
    fc6 = shared_detector.to_fc7[1]
    narrow = nn.Conv2d(128, 128, fc6.kernel_size, padding=fc6.padding)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = narrow(shared_detector.to_fc7[0](torch.rand(4, 128, 2, 2) + 1))
    outputs.sum().backward()
    reached = F.pad(torch.ones(3, 3, dtype=torch.bool), (2, 2, 2, 2))
    assert torch.equal(narrow.weight.grad != 0, reached.expand_as(narrow.weight))


def test_class_weights_are_the_median_frequencies():
    labels = (torch.arange(10) < torch.tensor([0, 1, 3, 10])[:, None]).float().view(4, 1, 2, 5)
    # Three images hold each class: 26 of their 30 pixels are authentic, and 14 of 30 forged.
    logits = torch.randn_like(labels)
    expected = F.binary_cross_entropy_with_logits(logits, labels, torch.where(labels > 0, 20 / 14, 20 / 26))
    torch.testing.assert_close(mfcn.median_frequency_loss(logits, labels), expected)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_loss_of_one_class_is_unweighted(value):
    logits, labels = torch.randn(2, 1, 4, 4), torch.full((2, 1, 4, 4), value)
    loss = mfcn.median_frequency_loss(logits, labels)
    torch.testing.assert_close(loss, F.binary_cross_entropy_with_logits(logits, labels))


@pytest.mark.parametrize("threshold", [-0.5, 0.0, 0.7])
def test_edge_enhancement_intersects_the_surface_with_the_filled_boundary(detector, monkeypatch, threshold):
    surface, edge = torch.randn(2, 3, 1, 32, 40)
    monkeypatch.setattr(detector, "compute_outputs", lambda images: (surface, edge))
    monkeypatch.setattr(detector, "edge_enhanced", True)
    boundaries = edge[:, 0].numpy() > threshold
    enclosed = np.array([fill_region_holes(boundary) for boundary in boundaries])
    assert enclosed.sum() > boundaries.sum()
    predicted = detector(torch.rand(3, 3, 32, 40))[:, 0].numpy() > threshold
    np.testing.assert_array_equal(predicted, (surface[:, 0].numpy() > threshold) & enclosed)
