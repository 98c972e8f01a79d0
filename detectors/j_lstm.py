"""An LSTM over the blocks of each 64×64 patch, trained jointly to label the patch and its pixels.

docs/baselines/j-lstm.md lists the published details and this implementation's choices.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import (
    PATCH,
    PatchLSTM,
    class_weighted_cross_entropy,
    gaussian_sums,
    patch_labels,
    two_class_logit,
    with_he_weights,
)

FORGED_FRACTION = 0.125
SMOOTHING_SIGMA = 2.0
MIN_PROBABILITY = 1e-12  # Replaces zero, which has no finite logit.


class JLSTM(Detector):
    title = "J-LSTM"
    version = 1
    paper = "Bappy et al., Exploiting Spatial Structure for Localizing Manipulated Image Regions, 2017"
    fidelity = "reconstruction"
    departures = (
        "Trains on whole tiled images with class weights, not on extra patches around forged regions. "
        "Block order, initialisation and smoothing width are unpublished, and chosen here."
    )

    def __init__(self, forged_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 5.0) -> None:
        super().__init__()
        self.forged_weight = forged_weight
        self.local = PatchLSTM(bias=True)
        self.patch_head = nn.Linear(PatchLSTM.width, 2)
        with_he_weights(self.patch_head)
        nn.init.ones_(self.patch_head.bias[1:])  # Initially no patch is masked out as authentic.

    def compute_raw_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixel logits, (N, 1, H, W), and the patch logits, (N, 1, rows, columns)."""
        pixel_logits, patch_features = self.local(images)
        return pixel_logits, two_class_logit(self.patch_head(patch_features).movedim(3, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Smooth the probabilities, then zero them in the patches classified as authentic."""
        height, width = images.shape[2:]
        pixel_logits, patch_logits = self.compute_raw_logits(images)
        is_authentic = F.interpolate(patch_logits, scale_factor=PATCH)[:, :, :height, :width] < 0
        # Smooth each class separately, because 1 − p loses precision as p approaches 1.
        forged = gaussian_sums(pixel_logits.sigmoid(), SMOOTHING_SIGMA)
        authentic = gaussian_sums((-pixel_logits).sigmoid(), SMOOTHING_SIGMA)
        odds = torch.where(is_authentic, 0, forged / authentic.clamp_min(MIN_PROBABILITY))
        return odds.clamp_min(MIN_PROBABILITY).log()

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        """Compute patch plus pixel cross-entropy, before post-processing."""
        pixel_logits, patch_logits = self.compute_raw_logits(images)
        labels = patch_labels(masks, FORGED_FRACTION)
        patch_loss = class_weighted_cross_entropy(patch_logits, labels, self.forged_weight)
        return patch_loss + class_weighted_cross_entropy(pixel_logits, masks, self.forged_weight)
