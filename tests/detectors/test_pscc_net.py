import math

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from harness.config.catalog import DETECTORS
from harness.inference.registry import DetectorFile
from harness.inference.state_dicts import load_checkpoint
from harness.utils.hashing import hash_file
from tests.detectors.support import count_parameters, load_detector_class

PSCCNet = load_detector_class("pscc-net")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def create_small_detector(**options):
    torch.manual_seed(0)
    return PSCCNet(pretrained=False, working_size=32, **options).eval()


@pytest.fixture(scope="module")
def detector():
    return create_small_detector()


@pytest.fixture(scope="module")
def constant_detector():
    """A detector that predicts a probability of 3/4 for every pixel at every scale."""
    detector = create_small_detector(image_head=False)
    for head in detector.mask_heads:
        nn.init.zeros_(head[-1].weight)
        nn.init.constant_(head[-1].bias, math.log(3))
    return detector


def row_softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)


def test_parameter_counts(detector, constant_detector):
    assert [count_parameters(head) for head in detector.mask_heads] == [253_135, 70_651, 270_739, 125_299]
    assert (count_parameters(detector.encoder), count_parameters(detector.image_head)) == (2_028_572, 919_546)
    assert (count_parameters(detector), count_parameters(constant_detector)) == (
        3_667_942,
        3_667_942 - 919_546,
    )


def test_outputs_have_the_published_sizes_for_any_input():
    with torch.device("meta"):
        detector, images = PSCCNet(pretrained=False), torch.empty(2, 3, 33, 47)
    assert [maps.shape[2:] for maps in detector.encoder(images)] == [(33, 47), (17, 24), (9, 12), (5, 6)]
    scales = detector.extract_scales(images)
    assert [logits.shape for logits in detector.predict_masks(scales)] == [
        (2, 1, n, n) for n in (256, 128, 64, 32)
    ]
    assert detector.image_head(scales).shape == (2, 2)
    assert [logits.shape for logits in detector(images)] == [(2, 1, 33, 47), (2,)]


def test_encoder_is_timms_hrnet_shortened_unstrided_and_bilinear(detector):
    torch.manual_seed(0)
    hrnet = timm.create_model("hrnet_w18_small_v2").eval()
    hrnet.incre_modules = None  # Makes it return its branches.
    hrnet.conv1.stride = hrnet.conv2.stride = (1, 1)
    del hrnet.stage3[1:], hrnet.stage4[1:]
    for layer in hrnet.modules():
        if isinstance(layer, nn.Upsample):
            layer.mode, layer.align_corners = "bilinear", True
    images = torch.rand(1, 3, 32, 40)
    torch.testing.assert_close(detector.encoder(images), hrnet.forward_features(images))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_correlation_follows_the_equations_and_the_authors_layout(detector, layout):
    def apply_pointwise_conv(conv, columns):
        return conv.weight.flatten(1).numpy() @ columns + conv.bias.numpy()[:, None]

    block = type(detector.mask_heads[0][0])(channels=3, fold=2).double()
    assert block.spatial_gain == block.channel_gain == 1
    block.spatial_gain.fill_(2), block.channel_gain.fill_(-3)
    features = torch.randn(2, 3, 4, 6, dtype=torch.float64)
    outputs = block(features.contiguous(memory_format=layout))
    for image, output in zip(features.numpy(), outputs, strict=True):
        q, k, v = (
            apply_pointwise_conv(conv, image.reshape(12, 6)).T
            for conv in (block.query, block.key, block.value)
        )
        spatial = apply_pointwise_conv(block.spatial, (row_softmax(q @ k.T) @ v).T.reshape(3, 24))
        channel = apply_pointwise_conv(block.channel, (v @ row_softmax(q.T @ k)).reshape(3, 24))
        np.testing.assert_allclose(output, image + (2 * spatial - 3 * channel).reshape(3, 4, 6), atol=1e-12)


def test_correlation_ignores_autocast(detector):
    block, features = detector.mask_heads[0][0], torch.randn(1, 18, 8, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        autocast_output = block(features)
    assert torch.equal(autocast_output, block(features.float()))


def test_each_mask_gates_the_next_finer_scale_and_passes_gradients_back(detector):
    scales = [torch.randn(1, 18 * 2**octave, 32 >> octave, 32 >> octave) for octave in range(4)]
    with torch.enable_grad():
        logits = detector.predict_masks(scales)
    for head, features, finer, coarser in zip(detector.mask_heads, scales, logits, logits[1:], strict=False):
        gate = F.interpolate(coarser.sigmoid(), scale_factor=2, mode="bilinear", align_corners=True)
        torch.testing.assert_close(finer, head(features * gate))
    assert torch.autograd.grad(logits[0], logits[3], torch.ones_like(logits[0]))[0].any()


@pytest.mark.parametrize(
    ("forged_rows", "per_scale"),
    [
        ((0, 0), math.log(4)),
        ((8, 0), (math.log(4) + math.log(4 / 3)) / 2),
        ((32, 20), (math.log(4) + math.log(4 / 3)) / 2),
        ((32, 32), math.log(4 / 3) / 2),
    ],
)
def test_each_class_of_the_batch_carries_half_of_each_scales_loss(constant_detector, forged_rows, per_scale):
    masks = torch.zeros(2, 1, 32, 32)
    for mask, rows in zip(masks, forged_rows, strict=True):
        mask[:, :rows] = 1
    terms = constant_detector.loss(torch.rand(2, 3, 32, 32), masks)
    assert terms == pytest.approx({f"mask_{size}": per_scale for size in (32, 16, 8, 4)}, rel=1e-5)


def test_authentic_image_weighs_three_forged_ones_in_the_image_loss():
    detector, images, masks = create_small_detector(), torch.rand(2, 3, 32, 32), torch.zeros(2, 1, 32, 32)
    masks[1, 0, 5, 5] = 1
    last = detector.image_head.classify[-1]
    last.weight.zero_(), last.bias.copy_(torch.tensor([0, math.log(3)]))
    for head in detector.mask_heads:
        head[-1].weight.zero_(), head[-1].bias.zero_()
    expected = 4 * math.log(2) + (3 * math.log(4) + math.log(4 / 3)) / 4
    assert sum(detector.loss(images, masks).values()).item() == pytest.approx(expected, rel=1e-5)
    assert detector(images).image_logits.sigmoid().tolist() == pytest.approx([3 / 4] * 2)


def test_padding_has_no_weight_in_the_mask_loss(constant_detector):
    images, masks = torch.rand(1, 3, 32, 32), torch.zeros(1, 1, 32, 32)
    masks[:, :, :12] = 1  # All valid pixels are forged; the padding would add an authentic class.
    terms = constant_detector.loss(images, masks, valid_masks=masks)
    assert list(terms.values()) == pytest.approx([math.log(4 / 3) / 2] * 4, rel=1e-5)


def test_resize_probabilities_interpolates_after_the_sigmoid(monkeypatch):
    detector = create_small_detector(resize_probabilities=True)
    monkeypatch.setattr(detector, "predict_masks", lambda _: [torch.tensor([[[[-200.0, 30, 32]]]])])
    logits = detector(torch.rand(1, 3, 1, 5)).mask_logits.flatten()
    assert logits[1:].tolist() == pytest.approx([0, 30, -math.log((math.exp(-30) + math.exp(-32)) / 2), 32])
    assert logits.isfinite().all()


@pytest.mark.real_data("released/pscc-net")
def test_released_weights_reproduce_the_authors_masks(data_root):
    directory, released = (
        data_root / "released/pscc-net",
        DetectorFile(DETECTORS.find_path("pscc-net")).released,
    )
    digests = {path.name: hash_file(path) for path in directory.glob("checkpoint/*/*.pth")}
    assert digests == {name: file.sha256 for name, file in released.files.items()}
    detector = PSCCNet(pretrained=False, **released.options).eval()
    load_checkpoint(detector, directory / "checkpoint")
    paths = sorted(directory.glob("sample/*.png"))
    assert len(paths) == 12
    for path in paths:
        image = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None] / 255
        expected = np.array(Image.open(directory / "mask_results" / path.name).convert("L"))
        output = detector(image)
        assert np.abs(255 * output.mask_logits[0, 0].sigmoid().numpy() - expected).max() <= 1, path.name
        assert (output.image_logits.item() < 0) == path.name.startswith("authentic"), path.name
