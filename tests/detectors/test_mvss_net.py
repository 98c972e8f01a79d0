import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from tests.detectors.support import count_parameters, load_detector_class

MVSSNet = load_detector_class("mvss-net")


@pytest.fixture(scope="module")
def meta_detector():
    """The detector on the meta device. Tests instantiate the small modules that they run."""
    with torch.device("meta"):
        return MVSSNet(pretrained=False)


def test_parameter_counts(meta_detector):
    modules = (
        meta_detector.colour,
        meta_detector.noise,
        meta_detector.edges,
        meta_detector.bayar,
        meta_detector.head,
    )
    assert [count_parameters(module) for module in modules] == [23_508_032, 23_508_032, 4_020, 72, 95_693_059]
    assert count_parameters(meta_detector) == 142_713_215


def test_shapes_at_512_pixels(meta_detector):
    logits, stages = meta_detector.compute_logits_and_stages(torch.empty(2, 3, 512, 512, device="meta"))
    assert logits.shape == (2, 1, 512, 512)
    assert [maps.shape[1:3] for maps in stages] == [(256, 128), (512, 64), (1024, 32), (2048, 32)]
    assert meta_detector.edges(stages).shape == (2, 1, 128, 128)


def test_loss_takes_odd_sizes_and_reads_no_values_on_the_host(meta_detector):
    images, masks = torch.empty(2, 3, 33, 47, device="meta"), torch.empty(2, 1, 33, 47, device="meta")
    assert [term.shape for term in meta_detector.loss(images, masks).values()] == [()] * 3


def test_last_stages_have_dilations_1_2_4(meta_detector):
    for resnet in (meta_detector.colour, meta_detector.noise):
        assert [block.conv2.dilation for block in resnet.layer4] == [(1, 1), (2, 2), (4, 4)]


@torch.no_grad()
def test_sobel_gate_matches_scipy(meta_detector):
    gate, features = type(meta_detector.edges.stages[0][0])().eval(), 0.1 * torch.randn(1, 5, 6, 7)
    channel_sum = features[0].sum(0).numpy()
    magnitude = np.hypot(*(ndimage.sobel(channel_sum, axis, mode="constant") for axis in (0, 1)))
    torch.testing.assert_close(gate(features), features * torch.from_numpy(magnitude).sigmoid())


def test_sobel_gate_has_a_finite_gradient_on_flat_features(meta_detector):
    features = torch.zeros(2, 5, 6, 7, requires_grad=True)
    type(meta_detector.edges.stages[0][0])()(features).sum().backward()
    assert features.grad.isfinite().all()


@pytest.mark.parametrize("seed", range(10))
def test_edge_branch_has_gradients_for_every_stage_at_initialisation(meta_detector, seed):
    torch.manual_seed(seed)
    shapes = [(256, 8, 8), (512, 4, 4), (1024, 2, 2), (2048, 2, 2)]
    stages = [torch.rand(2, *shape, requires_grad=True) for shape in shapes]
    type(meta_detector.edges)()(stages).sum().backward()
    assert all(maps.grad.any() for maps in stages)


@torch.no_grad()
def test_position_attention_initialises_as_the_identity_and_matches_reference_loop(meta_detector):
    attention, features = type(meta_detector.head.by_position[1])(16), torch.randn(1, 16, 3, 4)
    assert torch.equal(attention(features), features)
    attention.gain.fill_(0.5)
    queries, keys, values = (
        conv(features)[0].flatten(1).T for conv in (attention.query, attention.key, attention.value)
    )
    attended = torch.stack([(keys @ query).softmax(0) @ values for query in queries], 1)
    torch.testing.assert_close(attention(features), features + 0.5 * attended.view(1, 16, 3, 4))


@torch.no_grad()
def test_channel_attention_initialises_as_the_identity_and_favours_unlike_channels(meta_detector):
    attention, features = (
        type(meta_detector.head.by_channel[1])(),
        torch.tensor([[1.0, 0], [0, 2]]).view(1, 2, 1, 2),
    )
    assert torch.equal(attention(features), features)
    attention.gain.fill_(1)
    first, second = 1 / (1 + math.exp(1)), 1 / (1 + math.exp(4))  # Each channel's weight on itself.
    expected = [1 + first, 2 * (1 - first), 1 - second, 2 + 2 * second]
    assert attention(features).flatten().tolist() == pytest.approx(expected)


def test_loss_matches_analytic_value_with_an_authentic_image():
    class ConstantLogitsStub(nn.Module):
        forward, loss = MVSSNet.forward, MVSSNet.loss

        def compute_logits_and_stages(self, _):
            logits = torch.zeros(2, 1, 16, 16)
            logits[1, 0, 3, 3] = 2
            return logits, None

        def edges(self, _):
            return torch.zeros(2, 1, 4, 4)

    masks = torch.zeros(2, 1, 16, 16)
    masks[0, :, :, :4] = 1  # 64 pixels, whose edge falls in two columns of four cells.
    mask_dice = 1 - (64 + 1) / (256 / 4 + 64 + 1)
    edge_dice = 1 - (8 + 1) / (16 / 4 + 8 + 1)
    image = (math.log(2) + math.log(1 + math.exp(2))) / 2
    assert ConstantLogitsStub().loss(None, masks) == pytest.approx(
        {"mask": 0.16 * mask_dice, "image": 0.04 * image, "edge": 0.8 * edge_dice}
    )
    assert ConstantLogitsStub()(None).image_logits.tolist() == [0, 2]
