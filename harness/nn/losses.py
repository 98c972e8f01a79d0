"""Pixel-wise losses and their targets. Logits and masks have shape (N, 1, H, W)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.nn.layers import at_least_float32, without_autocast

_WINDOW_SIZE, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2
_IOU_EPSILON = 1e-6


def pixel_cross_entropy(logits: Tensor, masks: Tensor, forged_weight: float = 1.0) -> Tensor:
    """Compute the mean cross-entropy over all pixels, weighting forged pixels by `forged_weight`."""
    logits = at_least_float32(logits)
    pos_weight = None if forged_weight == 1 else logits.new_full((1,), forged_weight)
    return F.binary_cross_entropy_with_logits(logits, masks.to(logits.dtype), pos_weight=pos_weight)


def compute_weighted_cross_entropy(
    logits: Tensor, masks: Tensor, forged_weight: float, valid_masks: Tensor | None = None
) -> Tensor:
    """Compute cross-entropy divided by the sum of the weights: `forged_weight`, 1, or 0 on padding."""
    logits = at_least_float32(logits)
    masks = masks.to(logits.dtype)
    weights = (1 + (forged_weight - 1) * masks) * (1 if valid_masks is None else valid_masks)
    return F.binary_cross_entropy_with_logits(logits, masks, weights, reduction="sum") / weights.sum()


def focal_loss(logits: Tensor, masks: Tensor, gamma: float = 2.0) -> Tensor:
    """Compute the mean of −(1 − p)^gamma · ln p, where p is the probability of a pixel's true class."""
    logits = at_least_float32(logits)
    error_logits = logits * (1 - 2 * masks.to(logits.dtype))
    # Use log space, because the gradient of (1 − p)^gamma is infinite at p = 1 when gamma < 1.
    focal_weights = torch.exp(gamma * F.logsigmoid(error_logits))
    return -(focal_weights * F.logsigmoid(-error_logits)).mean()


def mask_boundary(masks: Tensor) -> Tensor:
    """Compute the 3×3 morphological gradient of `masks`. The image border is not a boundary."""
    dilated = F.max_pool2d(masks, 3, stride=1, padding=1)
    eroded = -F.max_pool2d(-masks, 3, stride=1, padding=1)
    return dilated - eroded


class HybridLoss(nn.Module):
    """BCE, plus 1 − SSIM if `ssim` and 1 − IoU if `iou`. Disables autocast."""

    window: Tensor

    def __init__(self, *, ssim: bool = True, iou: bool = True) -> None:
        super().__init__()
        self.ssim, self.iou = ssim, iou
        offsets = torch.arange(_WINDOW_SIZE) - _WINDOW_SIZE // 2
        self.register_buffer("window", torch.softmax(-(offsets**2) / (2 * _SIGMA**2), 0), persistent=False)

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Compare K outputs, (N, K, H, W), with `masks`, (N, 1, H, W): mean over N, sum over K."""
        with without_autocast(logits.device):
            logits, masks = logits.to(self.window.dtype), masks.to(self.window.dtype)
            probabilities = logits.sigmoid()
            loss = F.binary_cross_entropy_with_logits(logits, masks.expand_as(logits))
            if self.ssim:
                loss = loss + 1 - self._compute_ssim(probabilities, masks).mean()
            if self.iou:
                loss = loss + 1 - _compute_soft_iou(probabilities, masks).mean()
            return loss * logits.shape[1]

    def _compute_ssim(self, probabilities: Tensor, masks: Tensor) -> Tensor:
        mask_mean, mask_square = self._blur_maps(masks, masks * masks)
        mean, square, product = self._blur_maps(probabilities, probabilities**2, probabilities * masks)
        mean_product, mean_squares = mean * mask_mean, mean**2 + mask_mean**2
        covariance, variances = product - mean_product, square + mask_square - mean_squares
        return (2 * mean_product + _C1) * (2 * covariance + _C2) / ((mean_squares + _C1) * (variances + _C2))

    def _blur_maps(self, *maps: Tensor) -> tuple[Tensor, ...]:
        stacked = torch.cat(maps, 1)
        groups, radius = stacked.shape[1], _WINDOW_SIZE // 2
        window = self.window.repeat(groups, 1)
        stacked = F.conv2d(stacked, window.view(groups, 1, 1, -1), padding=(0, radius), groups=groups)
        stacked = F.conv2d(stacked, window.view(groups, 1, -1, 1), padding=(radius, 0), groups=groups)
        return stacked.chunk(len(maps), 1)


def _compute_soft_iou(probabilities: Tensor, masks: Tensor) -> Tensor:
    intersection = (probabilities * masks).sum((2, 3))
    return intersection / (probabilities.sum((2, 3)) + masks.sum((2, 3)) - intersection + _IOU_EPSILON)
