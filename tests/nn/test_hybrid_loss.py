import math

import pytest
import torch

from harness.nn.losses import HybridLoss
from tests.reference import tripinet as reference_tripinet
from tests.reference.tripinet import assert_same_function, use_float64


class PerOutputReferenceLoss(reference_tripinet.HybridLoss):
    def forward(self, logits, masks):
        compute_loss = super().forward
        return sum(compute_loss(output, masks) for output in logits.split(1, 1))


def create_quarter_masks():
    masks = torch.zeros(2, 1, 16, 16)
    masks[..., 4:12, 2:10] = 1
    return masks


@pytest.mark.parametrize("ssim", [True, False])
@pytest.mark.parametrize("iou", [True, False])
@use_float64()
def test_separable_shared_form_matches_reference_sum(ssim, iou):
    logits, masks = 3 * torch.randn(3, 6, 13, 20), torch.rand(3, 1, 13, 20).round()
    masks[0] = 0
    assert_same_function(HybridLoss(ssim=ssim, iou=iou), PerOutputReferenceLoss(ssim, iou), logits, masks)


def test_window_centre():
    assert HybridLoss().window[5].item() ** 2 == pytest.approx(0.0708, abs=5e-5)


def test_perfect_prediction_has_zero_loss():
    masks = create_quarter_masks()
    assert HybridLoss()(60 * masks - 30, masks).item() == pytest.approx(0, abs=1e-5)


def test_zero_logits_match_analytic_loss():
    # P = 1/2 against a quarter of the pixels: the overlap is 1/8 and the union 5/8.
    loss = HybridLoss(ssim=False)(torch.zeros(2, 6, 16, 16), create_quarter_masks())
    assert loss.item() == pytest.approx(6 * (math.log(2) + 1 - 1 / 5))


def test_empty_mask_and_empty_prediction_stay_finite():
    logits = torch.full((1, 1, 16, 16), -1e4, requires_grad=True)
    loss = HybridLoss()(logits, torch.zeros(1, 1, 16, 16))
    loss.backward()
    assert loss.item() == pytest.approx(1)
    assert logits.grad.isfinite().all()


def test_half_precision_logits_are_scored_in_float32():
    logits, masks = torch.randn(2, 6, 16, 16).bfloat16(), create_quarter_masks()
    expected = HybridLoss()(logits.float(), masks)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(HybridLoss()(logits, masks), expected, rtol=0, atol=0)
