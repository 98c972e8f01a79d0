import pytest
import torch

from harness.nn.losses import mask_boundary
from tests.detectors.support import load_detector_class
from tests.reference.mpif_net import ReferenceMPIFNet

MPIFNet = load_detector_class("mpif-net")

VARIANTS = {
    "MPN": {"attention": "none", "boundary_guidance": False},
    "MPN-C": {"attention": "cbam", "boundary_guidance": False},
    "MPN-F4": {"frequencies": 4, "boundary_guidance": False},
    "MPN-F16": {"boundary_guidance": False},
    "MPN-F32": {"frequencies": 32, "boundary_guidance": False},
    "MPN-B": {"attention": "none"},
    "MPN-F16-B": {},
    "relu": {"final_relu": True},
    "no-relu": {"final_relu": False},
    "weighted": {"alpha": 0.5, "beta": 2.0, "gamma": 0.25},
}
# The two implementations differ only in the order of float64 sums, by about 1e-13.
TOLERANCES = {"rtol": 1e-9, "atol": 1e-11}


@pytest.fixture
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def create_batch(height, width):
    masks = torch.zeros(2, 1, height, width)
    masks[0, :, 5:20, 9:27] = 1
    masks[1, :, :11, -14:] = 1
    return torch.rand(2, 3, height, width), masks


def assert_matches_reference(options, height, width):
    detector, reference = MPIFNet(**options), ReferenceMPIFNet(**options)
    with torch.no_grad():
        for parameter in detector.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    reference.load_state_dict(detector.state_dict())
    images, masks = create_batch(height, width)

    loss, reference_loss = detector.loss(images, masks), reference.loss(images, masks)
    torch.testing.assert_close(loss, reference_loss, **TOLERANCES)
    (loss + reference_loss).backward()
    gradients = {name: parameter.grad for name, parameter in detector.named_parameters()}
    torch.testing.assert_close(
        gradients, {name: p.grad for name, p in reference.named_parameters()}, **TOLERANCES
    )
    assert all(gradient.abs().max() > 0 for gradient in gradients.values())

    detector.eval()
    reference.eval()
    with torch.no_grad():
        torch.testing.assert_close(detector(images), reference(images), **TOLERANCES)
        torch.testing.assert_close(detector.loss(images, masks), reference.loss(images, masks), **TOLERANCES)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_equals_reference_equations(variant):
    assert_matches_reference(VARIANTS[variant], 32, 32)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("size", [(33, 35), (32, 131)])
def test_odd_and_oblong_images_equal_reference_equations(size):
    assert_matches_reference({}, *size)


def test_parameter_count():
    assert sum(parameter.numel() for parameter in MPIFNet().parameters()) == 177_530


def test_prediction_skips_boundary_guidance():
    detector = MPIFNet().eval()
    calls = []
    detector.boundary.register_forward_hook(lambda *_: calls.append("boundary"))
    images, masks = create_batch(32, 32)
    detector(images)
    assert calls == []
    detector.loss(images, masks)
    assert calls == ["boundary"]


def test_bfloat16_keeps_all_256_grey_levels_at_the_input():
    detector = MPIFNet().eval()
    recorded = []
    detector.paths[0].stem.register_forward_pre_hook(lambda _, inputs: recorded.extend(inputs))
    detector((torch.arange(256) / 255).view(1, 1, 16, 16).repeat(1, 3, 2, 2))
    levels = recorded[0][0, 0, :16, :16].bfloat16().float().flatten() * 128 + 128
    torch.testing.assert_close(levels, torch.arange(256.0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("options", [{"gamma": 0.0}, {"boundary_guidance": False}])
def test_loss_weights_without_a_mask_term_are_rejected(options):
    with pytest.raises(ValueError, match="alpha may be 0 only"):
        MPIFNet(alpha=0.0, **options)


def test_boundary_straddles_the_edge_and_ignores_the_border():
    masks = torch.zeros(1, 1, 5, 5)
    masks[:, :, :3, :3] = 1
    assert mask_boundary(masks)[0, 0].tolist() == [
        [0, 0, 1, 1, 0],
        [0, 0, 1, 1, 0],
        [1, 1, 1, 1, 0],
        [1, 1, 1, 1, 0],
        [0, 0, 0, 0, 0],
    ]
