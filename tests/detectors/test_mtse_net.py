import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.support import create_shipped_detector


@pytest.fixture(scope="module")
def detector():
    return create_shipped_detector("mtse-net").double().requires_grad_(False)


def apply_conv_block(layers, x, stride=1, padding=1):
    x = F.conv2d(x, layers[0].weight, layers[0].bias, stride, padding)
    return F.batch_norm(x, None, None, training=True).relu()


def encode_level(level, x):
    skip = apply_conv_block(level.conv, x)
    return skip, apply_conv_block(level.down, skip, stride=2)


def apply_upsampler(layers, x):
    return layers[0](F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False))


def apply_adapter(layers, x):
    return layers[0](x).relu()


def apply_squeeze_excite(gate, x):
    hidden = (x.mean((2, 3)) @ gate.fc1.weight.flatten(1).T).relu()
    return x * (hidden @ gate.fc2.weight.flatten(1).T).sigmoid()[:, :, None, None]


def compute_reference_heads(detector, images):
    """Compute the three heads in training mode, with levels numbered from 1 at full size."""
    edge, mask = detector.edge_stream, detector.mask_stream
    e, d, s, t, m = {}, {0: images}, {}, {}, {}
    for i in (1, 2, 3, 4):
        e[i], d[i] = encode_level(edge.encoder[i - 1], d[i - 1])
    e[5] = t[5] = apply_conv_block(edge.bottom, d[4])
    for i in (4, 3, 2, 1):
        s[i] = e[i] + apply_upsampler(edge.upsamplers[4 - i], t[i + 1])
        t[i] = apply_conv_block(edge.decoder[4 - i], s[i])
    encoder_guides = {
        1: d[1] + apply_conv_block(edge.encoder_adapters[0], d[1], padding=0),
        2: d[2] + apply_adapter(edge.encoder_adapters[1], d[2]),
        3: d[3] + apply_adapter(edge.encoder_adapters[2], d[3]),
        4: apply_adapter(edge.encoder_adapters[3], d[4]),
    }
    decoder_guides = {
        4: t[4] + s[4],
        3: t[3] + apply_adapter(edge.decoder_adapters[1], t[3]),
        2: s[2] + apply_adapter(edge.decoder_adapters[2], t[2]),
        1: t[1] + apply_adapter(edge.decoder_adapters[3], t[1]),
    }
    x = images
    for i, guide in encoder_guides.items():
        m[i], x = encode_level(mask.encoder[i - 1], x)
        x = torch.cat([x, guide], 1)
    x = torch.cat([apply_conv_block(mask.bottom, x), e[5] + apply_adapter(edge.bottom_adapter, e[5])], 1)
    for (i, guide), level, k in zip(decoder_guides.items(), mask.decoder, (8, 4, 2, 1), strict=True):
        projection = F.conv2d(images, level.project.weight, level.project.bias, stride=k)
        x = apply_conv_block(
            level.conv,
            apply_squeeze_excite(
                level.excite, torch.cat([apply_upsampler(level.upsample, x) + m[i], projection, guide], 1)
            ),
        )
    return detector.mask_head(x), detector.mask_edge_head(x), detector.image_edge_head(t[1])


def subtract_erosion(maps):
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    return torch.tensor(np.array([image - cv2.erode(image, cross) for image in maps.numpy()]))


def test_parameter_count(detector):
    assert sum(parameter.numel() for parameter in detector.parameters()) == 3_939_744


def test_map_and_loss_equal_the_published_network(detector):
    images, masks = torch.rand(2, 3, 32, 48).double(), torch.zeros(2, 32, 48).double()
    masks[0, :20, 5:30] = masks[0, 10:25, 20:] = masks[1, 8:15, 8:15] = 1
    scores, edge_scores, image_edges = compute_reference_heads(detector, images)
    torch.testing.assert_close(detector(images).sigmoid(), scores.softmax(1)[:, 1:])
    grey = torch.einsum("nchw,c->nhw", images, torch.tensor([0.299, 0.587, 0.114]).double())
    expected = (
        F.cross_entropy(scores, masks.long())
        + 0.2 * F.cross_entropy(edge_scores, subtract_erosion(masks).long())
        + 0.8 * (image_edges[:, 0] - subtract_erosion(grey)).square().mean()
    )
    torch.testing.assert_close(detector.loss(images, masks[:, None]), expected)


def test_odd_sizes_are_padded_below_and_right_then_cropped(detector):
    images = torch.rand(1, 3, 33, 47).double()
    for output, padded in zip(
        detector.compute_outputs(images), detector.compute_outputs(F.pad(images, (0, 1, 0, 15))), strict=True
    ):
        torch.testing.assert_close(output, padded[..., :33, :47])
