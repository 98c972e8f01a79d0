"""J-LSTM and SG-CRF, and their patch LSTM and CRF."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from scipy.special import softmax
from torch.nn import functional as F

from harness.nn.patches import PatchLSTM, cut_patches, join_patches, patch_labels
from harness.nn.smoothing import DenseCRF
from tests.detectors.support import count_parameters, load_detector_class

JLSTM = load_detector_class("j-lstm")
SGCRF = load_detector_class("sg-crf")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def record_outputs(layer):
    outputs = []
    layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    return outputs


def create_three_patch_batch():
    """Return a row of three patches whose forged fractions are 1/16, 1/2 and 1."""
    masks = torch.zeros(1, 1, 64, 192)
    masks[..., :4] = masks[..., 96:] = 1
    return torch.rand(1, 3, 64, 192), masks


def softmax_cross_entropy(scores, labels, forged_weight):
    return F.cross_entropy(scores, torch.as_tensor(labels).long(), torch.tensor([1.0, forged_weight]))


def test_cut_and_join_patches_round_trip():
    maps = torch.rand(2, 3, 7, 12)
    patches = cut_patches(maps, 4)
    assert torch.equal(patches[1, 0, 2], maps[1, :, :4, 8:])
    assert torch.equal(join_patches(patches), F.pad(maps, (0, 0, 0, 1)))


def test_patch_label_thresholds_the_unpadded_forged_fraction():
    masks = torch.zeros(1, 1, 64, 136)
    masks[..., :8] = masks[..., 64:72] = masks[..., 134:] = 1
    masks[..., 0, 100] = 1
    assert patch_labels(masks, 0.125).tolist() == [[[[0, 1, 1]]]]


def test_patch_lstm_equals_a_loop_over_patches_and_blocks():
    local, images = PatchLSTM(bias=True).double(), torch.rand(2, 3, 70, 128, dtype=torch.float64)
    logits, summaries = local(images)
    conv3, conv4, conv5 = (layer for layer in local.mask_head if isinstance(layer, torch.nn.Conv2d))
    cells = list(np.ndindex(8, 8))
    for image, row, column in [(0, 0, 1), (1, 1, 0)]:
        window = (image, slice(None), slice(64 * row, 64 * row + 64), slice(64 * column, 64 * column + 64))
        front = local.front(F.pad(images, (0, 0, 0, 58))[window])[0]
        steps, _ = local.lstm(torch.stack([front[8 * y :, 8 * x :][:8, :8].flatten() for y, x in cells]))
        mosaic = torch.zeros(1, 128, 128, dtype=torch.float64)
        for step, (y, x) in zip(steps, cells, strict=True):
            mosaic[0, 16 * y : 16 * y + 16, 16 * x : 16 * x + 16] = step.view(16, 16)
        forged = conv5(conv4(F.max_pool2d(conv3(mosaic).relu(), 2)).relu()).softmax(dim=0)[1:]
        torch.testing.assert_close(logits[window].sigmoid(), forged[:, : 70 - 64 * row])
        torch.testing.assert_close(summaries[image, row, column], steps[-1])


def test_patches_are_independent():
    local, images = PatchLSTM(bias=False), torch.rand(1, 3, 128, 128)
    before, _ = local(images)
    images[..., :64, 64:] = 1
    changed = F.max_pool2d((local(images)[0] - before).abs(), 64) > 0
    assert changed.tolist() == [[[[False, True], [False, False]]]]


def test_narrow_layers_initialise_active_with_one_channel_per_class():
    grey, one_channel_each = torch.full((1, 3, 9, 9), 0.5), torch.eye(2)[..., None, None].expand(2, 2, 5, 5)
    for _ in range(12):
        local = PatchLSTM(bias=False)
        assert local.front(grey)[0, 0, 4, 4] > 0
        assert local.mask_head[-1](one_channel_each)[..., 2, 2].argmax(dim=1).tolist() == [0, 1]


@pytest.mark.parametrize(("options", "passes"), [({}, True), ({"leak": 0}, False)])
def test_sg_crf_passes_negative_channels_on_unless_the_leak_is_zero(options, passes):
    local = SGCRF(**options).local
    local.mask_head[3].weight.fill_(-1)
    assert local(torch.rand(1, 3, 32, 32))[0].any() == passes


def test_j_lstm_parameter_counts():
    detector = JLSTM()
    assert (count_parameters(detector.local.lstm), count_parameters(detector.patch_head)) == (1_382_400, 514)
    assert count_parameters(detector) == 1_387_067
    assert count_parameters(PatchLSTM(bias=False)) + 514 == 1_387_014


@pytest.mark.parametrize(("options", "weight"), [({}, 5.0), ({"forged_weight": 1.0}, 1.0)])
def test_j_lstm_loss_is_patch_plus_pixel_cross_entropy(options, weight):
    detector, (images, masks) = JLSTM(**options), create_three_patch_batch()
    pixels, patches = record_outputs(detector.local.mask_head), record_outputs(detector.patch_head)
    loss = detector.loss(images, masks)
    pixel_loss = softmax_cross_entropy(pixels[0], torch.cat(masks[0].split(64, dim=2)), weight)
    torch.testing.assert_close(loss, pixel_loss + softmax_cross_entropy(patches[0][0, 0], [0, 1, 1], weight))


def test_j_lstm_smooths_the_map_and_clears_authentic_patches():
    detector, pixels = JLSTM(), 4 * torch.randn(1, 1, 70, 90)
    detector.compute_raw_logits = lambda _: (pixels, torch.tensor([[[[0.1, -0.1], [3.0, 0.2]]]]))
    logits = detector(torch.rand(1, 3, 70, 90))
    forged = pixels[0, 0].sigmoid().numpy()
    blurred, coverage = (
        gaussian_filter(image, 2, mode="constant") for image in (forged, np.ones_like(forged))
    )
    expected = blurred / coverage
    expected[:64, 64:] = 0
    np.testing.assert_allclose(logits[0, 0].sigmoid(), expected, atol=1e-6)
    assert logits.isfinite().all()


def test_sg_crf_parameter_counts():
    with torch.device("meta"):
        small, resnet = SGCRF(), SGCRF("resnet18", pretrained=False)
    assert (count_parameters(small), count_parameters(resnet)) == (2_225_942, 12_695_366)
    assert sum(parameter.numel() for parameter in resnet.parameters() if parameter.requires_grad) == 1_518_854


def test_sg_crf_loss_is_patch_plus_ten_times_pixel_cross_entropy():
    detector, (images, masks) = SGCRF(), create_three_patch_batch()
    pixels, steps = record_outputs(detector.local.mask_head), record_outputs(detector.local.lstm)
    loss = detector.loss(images, masks)
    global_features = detector.whole(F.interpolate(images, 224, mode="bilinear"))
    patches = detector.patch_head(torch.cat([steps[0][0][:, -1], global_features.repeat(3, 1)], dim=1))
    pixel_loss = softmax_cross_entropy(pixels[0], torch.cat(masks[0].split(64, dim=2)), 5)
    torch.testing.assert_close(loss, 10 * pixel_loss + softmax_cross_entropy(patches, [0, 0, 1], 5))


def test_sg_crf_training_keeps_resnet_statistics_frozen():
    detector = SGCRF("resnet18", pretrained=False).train()
    detector.loss(*create_three_patch_batch())
    assert not detector.whole.body.bn1.running_mean.any()


def test_sg_crf_applies_the_crf_unless_disabled():
    images, refined, unrefined = torch.rand(1, 3, 32, 32), SGCRF().eval(), SGCRF(crf=False).eval()
    unrefined.load_state_dict(refined.state_dict())
    assert torch.equal(unrefined(images), refined.local(images)[0])
    assert torch.equal(refined(images), DenseCRF()(unrefined(images), images))


def run_reference_crf(logits, image):
    """Compute probabilities after five mean-field iterations over both classes and all pixel pairs."""
    positions = np.array(list(np.ndindex(logits.shape[1:])), float)
    colours = 255 * image.flatten(1).T.numpy()
    pairwise = 0
    for weight, points in ((3, positions / 3), (10, np.hstack([positions / 80, colours / 13]))):
        kernel = np.exp(-cdist(points, points, "sqeuclidean") / 2)
        pairwise += weight * kernel / np.sqrt(np.outer(kernel.sum(0), kernel.sum(1)))
    forged = logits.flatten().double().sigmoid().numpy()
    unary = -np.log(np.stack([1 - forged, forged], axis=1).clip(1e-5))
    marginals = softmax(-unary, axis=1)
    for _ in range(5):
        marginals = softmax(-unary - pairwise @ marginals @ (1 - np.eye(2)), axis=1)
    return marginals.reshape(*logits.shape, 2)


@pytest.mark.parametrize("autocast", [False, True])
def test_crf_equals_textbook_mean_field_inference(autocast):
    images, logits = 0.3 + 0.4 * torch.rand(5, 3, 11, 13), 6 * torch.randn(5, 1, 11, 13)
    marginals = np.array([run_reference_crf(*pair) for pair in zip(logits, images, strict=True)])
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        refined = DenseCRF()(logits, images)
    np.testing.assert_allclose(refined, np.log(marginals[..., 1] / marginals[..., 0]), atol=5e-3)


def test_crf_on_its_coarse_grid_stays_near_the_exact_answer():
    images, logits = 0.02 * torch.rand(1, 3, 6, 256), torch.randn(1, 1, 6, 256) - 1
    images[..., 100:] += 0.5
    logits[..., 90:] += 2
    marginals = run_reference_crf(logits[0], images[0])
    error = DenseCRF()(logits, images)[0].numpy() - np.log(marginals[..., 1] / marginals[..., 0])
    # Cells are four pixels wide, and blur the colour edge over two of them on each side.
    assert np.abs(np.delete(error, range(88, 112), axis=2)).max() < 0.3


def test_crf_moves_a_boundary_to_the_colour_edge():
    images, logits = torch.zeros(1, 3, 32, 32), -torch.ones(1, 1, 32, 32)
    images[..., 16:], logits[..., 12:] = 1, 1
    assert torch.equal(DenseCRF()(logits, images) > 0, images[:, :1] > 0)


def test_crf_without_weights_only_floors_the_probabilities():
    logits = torch.tensor([[[[-50.0, -3, 0, 2, 50]]]])
    refined = DenseCRF(smoothness_weight=0, appearance_weight=0)(logits, torch.rand(1, 3, 1, 5))
    torch.testing.assert_close(refined, logits.clamp(np.log(1e-5), -np.log(1e-5)))
