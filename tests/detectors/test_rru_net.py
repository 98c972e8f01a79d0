import pytest
import torch
from torch.nn import functional as F

from tests.detectors.support import count_parameters
from tests.support import create_shipped_detector


@pytest.fixture(scope="module")
def detector():
    return create_shipped_detector("rru-net").requires_grad_(False)


def apply_group_norm(layer, x):
    return F.group_norm(x, 32, layer.weight, layer.bias, eps=1e-5)


def apply_ring_block(block, x):
    first, first_norm, _, second, second_norm = block.body

    def apply_residual(x):
        body = apply_group_norm(
            first_norm, F.conv2d(x, first.weight, first.bias, padding=2, dilation=2)
        ).relu()
        body = apply_group_norm(
            second_norm, F.conv2d(body, second.weight, second.bias, padding=2, dilation=2)
        )
        return (body + apply_group_norm(block.shortcut[1], F.conv2d(x, block.shortcut[0].weight))).relu()

    return apply_residual(x * (1 + F.conv2d(apply_residual(x), block.feedback.weight).sigmoid()))


def compute_reference_logits(detector, images):
    levels = [apply_ring_block(detector.stem, images)]
    for _, block in detector.encoder:
        levels.append(apply_ring_block(block, F.max_pool2d(levels[-1], 3, 2, 1)))
    x = levels[4]
    for stage, skip in zip(detector.decoder, levels[3::-1], strict=True):
        conv, conv_norm = stage.upsample
        x = apply_group_norm(conv_norm, F.conv_transpose2d(x, conv.weight, conv.bias, stride=2))
        x = x[:, :, skip.shape[2] % 2 :, skip.shape[3] % 2 :]
        x = apply_ring_block(stage.ring, torch.cat([skip, x], 1).relu())
    return detector.head(x)


def test_parameter_counts(detector):
    assert [count_parameters(stage) for stage in (detector.stem, *detector.encoder)] == [
        10_528,
        59_904,
        238_592,
        952_320,
        1_312_768,
    ]
    assert [count_parameters(stage) for stage in (*detector.decoder, detector.head)] == [
        1_132_288,
        283_520,
        71_104,
        36_192,
        33,
    ]
    assert count_parameters(detector) == 4_097_249


@pytest.mark.parametrize("size", [(32, 32), (70, 50)])
def test_equals_the_published_equations(detector, size):
    images = torch.rand(1, 3, *size)
    logits = detector(images)
    assert logits.shape == (1, 1, *size)
    torch.testing.assert_close(logits, compute_reference_logits(detector, images))


def test_training_and_evaluation_modes_agree(detector):
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(detector.train()(images), detector.eval()(images))
