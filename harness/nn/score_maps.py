"""Adapt a NumPy function of one image to the `forward` of a training-free detector."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MARGIN = 1e-6


def compute_score_logits(
    compute_scores: Callable[..., NDArray[Any]], images: Tensor, *inputs: Tensor
) -> Tensor:
    """Call `compute_scores` on each of `images`, and return its scores as logits, (N, 1, H, W).

    It receives uint8 RGB, (H, W, 3), and that image's row of each of `inputs`. It returns scores in [0, 1],
    (H, W). They are scaled into [1e-6, 1 − 1e-6], not clipped, which preserves their order and 0.5.
    """
    logits = torch.empty_like(images[:, :1])
    for index, image in enumerate(images.detach()):
        pixels = (image * 255).round_().clamp_(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()
        scores = compute_scores(pixels, *(tensor[index].detach().cpu().numpy() for tensor in inputs))
        probabilities = _MARGIN + (1 - 2 * _MARGIN) * scores.astype(np.float64)
        logits[index, 0] = torch.from_numpy(probabilities).logit_()
    return logits
