"""IML-ViT's loss: cross-entropy, plus a heavily weighted term near the boundaries of the mask."""

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.nn.layers import at_least_float32

_BAND_RADIUS = 3


def compute_edge_band(masks: Tensor, valid_masks: Tensor) -> Tensor:
    """Mark the pixels within 3 rows or 3 columns of the other class. All tensors are (N, 1, H, W).

    Neither the image border nor the border of the padding, where `valid_masks` is 0, is a boundary.
    """
    classes = torch.cat([masks, 1 - masks], dim=1) * valid_masks
    length = 2 * _BAND_RADIUS + 1
    vertical = F.max_pool2d(classes, (length, 1), stride=1, padding=(_BAND_RADIUS, 0))
    horizontal = F.max_pool2d(classes, (1, length), stride=1, padding=(0, _BAND_RADIUS))
    return torch.maximum(vertical, horizontal).amin(dim=1, keepdim=True) * valid_masks


def compute_edge_loss_terms(
    logits: Tensor, masks: Tensor, valid_masks: Tensor, edge_weight: float
) -> dict[str, Tensor]:
    """Return the cross-entropy as `mask`, and `edge_weight` times its part in the edge band as `edge`.

    Both are means over all pixels, including padding, which counts as authentic.
    """
    targets = masks * valid_masks
    pixel_losses = F.binary_cross_entropy_with_logits(at_least_float32(logits), targets, reduction="none")
    edge_loss = (pixel_losses * compute_edge_band(masks, valid_masks)).mean()
    return {"mask": pixel_losses.mean(), "edge": edge_weight * edge_loss}
