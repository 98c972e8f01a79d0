import math

import numpy as np
import pytest
import torch
from scipy.ndimage import binary_dilation
from torch.nn import functional as F

from harness.nn.edge_loss import compute_edge_band, compute_edge_loss_terms


def test_band_is_the_intersection_of_two_dilations_by_a_cross_before_padding():
    mask, cross = np.zeros((20, 24), bool), np.zeros((7, 7), bool)
    mask[9:, 12:] = mask[2, 3] = cross[3] = cross[:, 3] = True
    expected = binary_dilation(mask, cross) & binary_dilation(~mask, cross)
    masks, valid_masks, expected = (
        F.pad(torch.tensor(array).float()[None, None], (0, 5, 0, 4))
        for array in (mask, np.ones_like(mask), expected)
    )
    assert torch.equal(compute_edge_band(masks, valid_masks), expected)


def test_both_terms_are_means_over_all_pixels():
    masks = torch.zeros(1, 1, 4, 30)
    masks[..., :10] = 1
    valid_masks = (torch.arange(30) < 20).float().expand_as(masks)
    terms = compute_edge_loss_terms(torch.zeros_like(masks), masks, valid_masks, 20)
    expected = {"mask": math.log(2), "edge": 20 * math.log(2) * 6 / 30}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected)
