import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

from harness import HarnessError
from harness.inference.state_dicts import load_checkpoint
from tests.detectors.support import count_parameters, load_detector_class
from tests.reference.functional import RandomCheckpoint
from tests.reference.trufor import run_trufor

TruFor = load_detector_class("trufor")
TINY = {"widths": (8, 16, 20, 32), "depths": (1, 1, 1, 1), "noiseprint_width": 4, "decoder_width": 16}


def create_batch():
    """Return three padded images: one forged, one with 3 forged pixels, and one authentic."""
    masks, valid_masks = torch.zeros(3, 1, 48, 56), torch.ones(3, 1, 48, 56)
    masks[0, :, :25, 8:40] = masks[1, :, 20, 20:23] = 1
    valid_masks[:, :, 44:] = 0
    return torch.rand(3, 3, 48, 56), masks, valid_masks


def test_full_size_parameter_counts_and_checkpoint_keys():
    with torch.device("meta"):
        detector, layers = TruFor(), RandomCheckpoint()
        run_trufor(layers, torch.empty(1, 3, 32, 32).double(), (64, 128, 320, 512), (3, 4, 6, 3), 64, 512)
    counts = [count_parameters(module) for module in detector.children()]
    assert counts == [557_249, 24_196_288, 24_196_288, 10_019_848, 6_572_032, 1_577_474, 1_576_961, 1_281]
    assert count_parameters(detector) == 68_697_421
    assert len(layers.tensors) == 952
    shapes = {key: tensor.shape for key, tensor in detector.convert_state_dict(layers.tensors).items()}
    assert shapes == {key: tensor.shape for key, tensor in detector.state_dict().items()}


@torch.no_grad()
def test_authors_checkpoint_gives_the_outputs_of_the_equations(tmp_path):
    pixels, layers = torch.randint(256, (2, 3, 45, 70)).double(), RandomCheckpoint()
    mask, confidence, score = run_trufor(layers, pixels, **TINY)
    torch.save({"state_dict": layers.tensors, "best_value": np.float64(0.5)}, tmp_path / "trufor.pth.tar")
    detector = TruFor(tiny=True).double().eval()
    load_checkpoint(detector, tmp_path / "trufor.pth.tar")
    output = detector(pixels / 255)
    assert min(mask.std(), confidence.std()) > 0.01
    tolerance = {"atol": 1e-10, "rtol": 0}  # float64 rounding; a wrong epsilon changes about 1e-6
    torch.testing.assert_close(output.mask_logits[:, 0].sigmoid(), mask, **tolerance)
    torch.testing.assert_close(output.image_logits.sigmoid(), score, **tolerance)
    torch.testing.assert_close(
        detector.predict_maps(pixels / 255)[1][:, 0].sigmoid(), confidence, **tolerance
    )


def test_unknown_keys_are_unchanged():
    tensors = dict.fromkeys(
        ["model.dncnn.0.weight", "backbone.extra_gate.bias", "aux.weight"], torch.zeros(1)
    )
    assert TruFor(tiny=True).convert_state_dict(tensors).keys() == tensors.keys()


@torch.no_grad()
def test_loss_terms_match_their_definitions():
    detector, (images, masks, valid_masks) = TruFor(tiny=True).eval(), create_batch()
    detector.mask_decoder.linear_pred.weight *= 20
    logits, confidence = (maps[:, 0] for maps in detector.predict_maps(images))
    forged, valid, probabilities = masks[:, 0].bool(), valid_masks[:, 0].bool(), logits.sigmoid()
    scores, targets = torch.stack([0 * logits, logits], 1), forged.long().masked_fill(~valid, -1)
    dice_losses = [
        1 - 2 * (p[keep] * g[keep]).sum() / (p[keep].square().sum() + g[keep].sum() + 1e-5)
        for p, g, keep in zip(probabilities, forged, valid, strict=True)
    ]
    counted = ndimage.binary_erosion(forged, np.ones((1, 15, 15)), border_value=1)
    counted |= ndimage.binary_erosion(~forged & valid, np.ones((1, 11, 11)), border_value=1)
    errors = confidence.sigmoid() - torch.where(forged, probabilities, 1 - probabilities)
    first, second, third = detector(images).image_logits.sigmoid()
    expected = {
        "cross_entropy": 0.3 * F.cross_entropy(scores, targets, torch.tensor([0.5, 2.5]), ignore_index=-1),
        "dice": 0.7 * sum(dice_losses) / 3,
        "confidence": errors[counted].square().mean(),
        "detection": -0.5 * (first.log() * 0.5 / 0.7 + ((1 - second) * (1 - third)).log() * 0.5 / 0.3) / 3,
    }
    torch.testing.assert_close(detector.loss(images, masks, valid_masks=valid_masks), expected)


@pytest.mark.parametrize(
    ("phase", "expected_terms"),
    [("localization", ["cross_entropy", "dice"]), ("detection", ["confidence", "detection"])],
)
def test_phase_changes_only_its_own_modules(phase, expected_terms):
    detector, (images, masks, valid_masks) = TruFor(phase=phase, tiny=True).train(), create_batch()
    initial = {key: tensor.clone() for key, tensor in detector.state_dict().items()}
    terms = detector.loss(images, masks, valid_masks=valid_masks)
    sum(terms.values()).backward()
    torch.optim.SGD(detector.parameters(), lr=0.1).step()
    changed = {
        key.split(".")[0] for key, tensor in detector.state_dict().items() if (tensor != initial[key]).any()
    }
    localizer = {"colour_encoder", "noise_encoder", "rectifications", "fusions", "mask_decoder"}
    assert list(terms) == expected_terms
    assert changed == (localizer if phase == "localization" else {"confidence_decoder", "image_head"})
    assert (detector(images).image_logits is None) == (phase == "localization")


def test_confidence_and_detection_terms_do_not_train_the_localizer():
    detector, (images, masks, valid_masks) = TruFor(tiny=True).train(), create_batch()
    terms = detector.loss(images, masks, valid_masks=valid_masks)
    (terms["confidence"] + terms["detection"]).backward()
    trained = {name.split(".")[0] for name, weight in detector.named_parameters() if weight.grad is not None}
    assert trained == {"confidence_decoder", "image_head"}


@torch.no_grad()
def test_noise_residual_is_float32_under_autocast_and_small_images_are_padded():
    detector, dtypes = TruFor(tiny=True).eval(), []
    detector.noiseprint.register_forward_hook(lambda _module, _inputs, output: dtypes.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert detector(torch.rand(1, 3, 16, 19)).mask_logits.shape == (1, 1, 16, 19)
    assert dtypes == [torch.float32]


def test_noiseprint_weights_are_loaded_from_a_file(tmp_path):
    expected = TruFor(tiny=True).noiseprint.state_dict()
    torch.save({"network": expected, "global_step": 1}, tmp_path / "noiseprint.th")
    detector = TruFor(tiny=True, noiseprint_weights=tmp_path / "noiseprint.th")
    torch.testing.assert_close(detector.noiseprint.state_dict(), expected)
    with pytest.raises(HarnessError, match=r"absent\.th.*'noiseprint_weights'"):
        TruFor(tiny=True, noiseprint_weights=tmp_path / "absent.th")
