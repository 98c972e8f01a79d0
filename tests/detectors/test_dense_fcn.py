import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.detectors.support import count_parameters
from tests.support import create_shipped_detector


@pytest.fixture
def detector():
    return create_shipped_detector("dense-fcn").requires_grad_(False)


def compute_reference_scores(detector, images):
    """Compute both class scores in training mode, using the network's convolutions in definition order."""
    convs = (layer for layer in detector.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d))

    def apply_next_conv(*inputs, dilation=1):
        layer = next(convs)
        return F.conv2d(torch.cat(inputs, 1), layer.weight, layer.bias, padding="same", dilation=dilation)

    def apply_norm_relu(x):
        return F.batch_norm(x, None, None, training=True, eps=1e-3).relu()

    def apply_dense_block(x, dilation=1):
        first = apply_norm_relu(apply_next_conv(x, dilation=dilation))
        return apply_next_conv(x, first, apply_norm_relu(apply_next_conv(x, first, dilation=dilation)))

    def apply_upsampler(x):
        return apply_norm_relu(F.conv_transpose2d(x, next(convs).weight, stride=2, padding=1))

    outputs = [
        apply_norm_relu(apply_next_conv(images - torch.tensor([123.68, 116.78, 103.94]).view(3, 1, 1) / 255))
    ]
    for _ in range(3):
        outputs.append(apply_norm_relu(apply_next_conv(*outputs)))
    x = F.avg_pool2d(apply_next_conv(*outputs), 2)
    x = F.avg_pool2d(apply_dense_block(F.avg_pool2d(apply_dense_block(x), 2)), 2)
    x = apply_dense_block(apply_dense_block(x, dilation=2), dilation=2)
    return apply_next_conv(
        apply_upsampler(apply_dense_block(apply_upsampler(apply_dense_block(apply_upsampler(x)))))
    )


def test_parameter_counts(detector):
    assert [count_parameters(stage) for stage in detector.encoder] == [4_296, 8_576, 34_048, 129_376, 276_960]
    assert [count_parameters(stage) for stage in detector.decoder] == [98_432, 54_528, 49_248, 42_480, 24_640]
    assert (count_parameters(detector.head), count_parameters(detector)) == (1_602, 724_186)


def test_map_and_loss_equal_the_published_two_class_network(detector):
    for upsampler in detector.decoder[::2]:
        upsampler.conv.weight.normal_()
    images, labels = torch.rand(2, 3, 40, 32), torch.randint(2, (2, 40, 32))
    scores = compute_reference_scores(detector, images)
    torch.testing.assert_close(detector(images).sigmoid(), scores.softmax(1)[:, 1:])
    torch.testing.assert_close(
        detector.loss(images, labels[:, None].float()), F.cross_entropy(scores, labels)
    )


def test_initialisation(detector):
    ramp = torch.tensor([0.25, 0.75, 0.75, 0.25])
    assert all(
        (upsampler.conv.weight == torch.outer(ramp, ramp)).all() for upsampler in detector.decoder[::2]
    )
    assert not any(bias.any() for name, bias in detector.named_parameters() if name.endswith("bias"))
    weight, he_std = detector.encoder[4].units[1][0].weight, math.sqrt(2 / (192 * 9))
    assert weight.std().item() == pytest.approx(he_std, rel=0.01)
    assert weight.abs().max() < 2.3 * he_std
    assert detector.head.weight.abs().max().item() == pytest.approx(math.sqrt(6 / (34 * 25)), rel=0.01)


def test_odd_sizes_are_padded_with_the_mean_colour_then_cropped(detector):
    images = torch.rand(1, 3, 33, 47)
    padded = detector.mean.expand(1, 3, 40, 48).clone()
    padded[..., :33, :47] = images
    torch.testing.assert_close(detector(images), detector(padded)[..., :33, :47])


def test_upsamplers_ignore_autocast(detector):
    features = torch.randn(1, 96, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_output = detector.decoder[0](features)
    assert torch.equal(autocast_output, detector.decoder[0](features))
