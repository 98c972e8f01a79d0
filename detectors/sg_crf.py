"""A patch LSTM trained jointly with a global branch, and refined by a fully connected CRF.

docs/baselines/sg-crf.md lists the published details and this implementation's choices.
"""

from itertools import pairwise
from typing import Annotated, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from harness import Detector
from harness.nn import (
    DenseCRF,
    PatchLSTM,
    class_weighted_cross_entropy,
    patch_labels,
    resize_antialiased,
    timm_model,
    two_class_logit,
    with_he_weights,
)

GLOBAL_SIZE = (224, 224)
GLOBAL_WIDTH = 256
SMALL_WIDTHS = (3, 16, 16, 32, 32, 64)
FORGED_FRACTION = 0.875
PIXEL_LOSS_WEIGHT = 10


def create_small_branch() -> nn.Sequential:
    layers = nn.Sequential()
    for stage, (in_channels, out_channels) in enumerate(pairwise(SMALL_WIDTHS)):
        if stage > 0:
            norm = nn.BatchNorm2d(in_channels)
            nn.init.normal_(norm.weight, mean=1, std=0.02)
            layers.append(norm)
        layers.extend([nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1), nn.ReLU(inplace=True)])
    layers.extend([nn.Flatten(), nn.Linear(SMALL_WIDTHS[-1] * 7 * 7, GLOBAL_WIDTH)])
    with_he_weights(layers)
    return layers


class ResNetBranch(nn.Module):
    """A frozen ResNet-18, batch statistics included, and a trainable linear layer."""

    def __init__(self, *, pretrained: bool) -> None:
        super().__init__()
        self.body = timm_model("resnet18.tv_in1k", pretrained=pretrained, num_classes=0)
        self.body.requires_grad_(False).eval()
        self.project = nn.Linear(self.body.num_features, GLOBAL_WIDTH)
        with_he_weights(self.project)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.body.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.project(self.body(images))
        return features


class SGCRF(Detector):
    title = "SG-CRF"
    version = 1
    paper = (
        "Cun and Pun, Image Splicing Localization via Semi-Global Network and Fully Connected "
        "Conditional Random Fields, 2018"
    )
    fidelity = "reconstruction"
    departures = (
        "The authors' code has no CRF: its constants are common defaults, and its appearance kernel is on a "
        "64×64 grid. The last ReLU leaks, because its two channels otherwise die in training. "
        "The LSTM's blocks are laid out in another order."
    )

    def __init__(
        self,
        global_branch: Literal["small", "resnet18"] = "small",
        pretrained: bool = True,
        forged_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 5.0,
        leak: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        crf: bool = True,
    ) -> None:
        super().__init__()
        self.forged_weight = forged_weight
        # Without biases, a dead class channel can at best tie, and the CRF spreads over tied pixels.
        self.local = PatchLSTM(bias=False, leak=leak)
        is_small = global_branch == "small"
        self.whole = create_small_branch() if is_small else ResNetBranch(pretrained=pretrained)
        self.patch_head = nn.Linear(PatchLSTM.width + GLOBAL_WIDTH, 2)
        with_he_weights(self.patch_head)
        self.crf = DenseCRF() if crf else None

    def forward(self, images: Tensor) -> Tensor:
        """Predict with the patch LSTM and the CRF. The global branch only affects the training loss."""
        pixel_logits, _ = self.local(images)
        logits: Tensor = pixel_logits if self.crf is None else self.crf(pixel_logits, images)
        return logits

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        """Compute patch plus ten times pixel cross-entropy, before the CRF."""
        pixel_logits, patch_features = self.local(images)
        global_features = self.whole(resize_antialiased(images, GLOBAL_SIZE))
        context = global_features[:, None, None].expand(*patch_features.shape[:3], -1)
        scores = self.patch_head(torch.cat([patch_features, context], dim=3)).movedim(3, 1)
        labels = patch_labels(masks, FORGED_FRACTION)
        patch_loss = class_weighted_cross_entropy(two_class_logit(scores), labels, self.forged_weight)
        pixel_loss = class_weighted_cross_entropy(pixel_logits, masks, self.forged_weight)
        return patch_loss + PIXEL_LOSS_WEIGHT * pixel_loss
