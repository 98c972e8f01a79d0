"""VGG-16 FCN-8s with one output for the spliced surface and another for its boundary.

docs/baselines/mfcn.md lists the published details and this implementation's choices.
"""

import numpy as np
import torch
from skimage.morphology import reconstruction
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import in_cpu_float32, pad_to_multiple, timm_model, two_class_logit, with_cpu_convs

STRIDE = 32
POOL3_END, POOL4_END = 17, 24  # In VGG-16's list of layers.
FC6_RADIUS = 3
MIN_FAST_PATH_BATCH_SIZE = 4  # Images become output channels, which oneDNN pads to a multiple of 16.
EDGE_RADIUS = 2
CROSS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)


def compute_closed_boundary(masks: Tensor) -> Tensor:
    """Compute the 5×5 morphological gradient. Zero padding closes contours along the image border."""
    padded, size = F.pad(masks, [EDGE_RADIUS] * 4), 2 * EDGE_RADIUS + 1
    return F.max_pool2d(padded, size, stride=1) + F.max_pool2d(-padded, size, stride=1)


def fill_holes(maps: Tensor) -> Tensor:
    """Fill the holes of `maps`, (N, 1, H, W), at every threshold, by morphological reconstruction."""
    values = maps.detach()[:, 0].cpu().numpy()
    seed = values.copy()
    seed[:, 1:-1, 1:-1] = values.max()
    filled = reconstruction(seed, values, "erosion", CROSS[None])  # type: ignore[no-untyped-call]
    return torch.from_numpy(filled)[:, None].to(maps)


def median_frequency_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute cross-entropy with the batch's median-frequency class weights; unweighted for one class."""
    positive = labels > 0.5
    counts = torch.cat([~positive, positive], dim=1).sum(dim=(2, 3))
    # A class's frequency is its fraction of the pixels of the images that contain it.
    frequencies = counts.sum(dim=0) / ((counts > 0).sum(dim=0) * labels[0].numel())
    weights = torch.where(counts.any(dim=0).all(), frequencies.mean() / frequencies, 1)
    return F.binary_cross_entropy_with_logits(logits, labels, torch.where(positive, weights[1], weights[0]))


class Branch(nn.Module):
    """FCN-8s: class scores from the coarsest features, refined by those of two finer ones."""

    def __init__(self) -> None:
        super().__init__()
        self.scorers = nn.ModuleList(nn.Conv2d(channels, 2, 1) for channels in (4096, 512, 256))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, coarse_to_fine: list[Tensor]) -> Tensor:
        logits, *finer = (
            two_class_logit(scorer(features))
            for scorer, features in zip(self.scorers, coarse_to_fine, strict=True)
        )
        for refinement in finer:
            logits = F.interpolate(logits, scale_factor=2, mode="bilinear") + refinement
        return F.interpolate(logits, scale_factor=8, mode="bilinear")


class MFCN(Detector):
    """With `edge_enhanced`, a pixel is positive only if the predicted boundary also encloses it."""

    title = "MFCN"
    version = 1
    paper = "Salloum et al., Image Splicing Localization Using a Multi-Task Fully Convolutional Network, 2018"
    fidelity = "reconstruction"
    departures = (
        "A standard FCN-8s whose two branches share the whole trunk; the boundary's width is a guess. "
        "Class weights come from each batch. Inference is not edge-enhanced by default."
    )

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: bool = True, edge_enhanced: bool = False) -> None:
        super().__init__()
        self.edge_enhanced = edge_enhanced
        vgg = with_cpu_convs(timm_model("vgg16.tv_in1k", pretrained=pretrained, num_classes=0))
        for statistic in ("mean", "std"):
            values = torch.tensor(vgg.pretrained_cfg[statistic])
            self.register_buffer(statistic, values[:, None, None], persistent=False)
        fc6, fc7 = vgg.pre_logits.fc1, vgg.pre_logits.fc2  # timm holds them as convolutions.
        self.to_pool3 = vgg.features[:POOL3_END]
        self.to_pool4 = vgg.features[POOL3_END:POOL4_END]
        self.to_pool5 = vgg.features[POOL4_END:]
        # Pad separately: torch's CPU bfloat16 weight gradient is wrong if padding exceeds the input size.
        self.to_fc7 = nn.Sequential(
            nn.ZeroPad2d(FC6_RADIUS), fc6, nn.ReLU(), nn.Dropout(0.5), fc7, nn.ReLU(), nn.Dropout(0.5)
        )
        self.surface, self.edge = Branch(), Branch()

    def compute_fc7(self, pool5: Tensor) -> Tensor:
        """Apply fc6 and fc7. For small `pool5`, swap input and kernel to skip taps that only meet padding."""
        pool5 = pool5.contiguous()  # The dropout mask depends on the layout.
        batch_size, _, height, width = pool5.shape
        is_small = max(height, width) <= FC6_RADIUS + 1
        if not (is_small and batch_size >= MIN_FAST_PATH_BATCH_SIZE and in_cpu_float32(pool5)):
            outputs: Tensor = self.to_fc7(pool5)
            return outputs
        rows, columns = (slice(FC6_RADIUS + 1 - size, FC6_RADIUS + size) for size in (height, width))
        weight, bias = self.to_fc7[1].parameters()
        fc6 = F.conv2d(weight[:, :, rows, columns], pool5).transpose(0, 1).flip(2, 3)
        features: Tensor = self.to_fc7[2:](fc6.contiguous() + bias[:, None, None])
        return features

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the surface and of its boundary, each (N, 1, H, W)."""
        height, width = images.shape[2:]
        pool3 = self.to_pool3(pad_to_multiple((images - self.mean) / self.std, STRIDE))
        pool4 = self.to_pool4(pool3)
        features = [self.compute_fc7(self.to_pool5(pool4)), pool4, pool3]
        return self.surface(features)[:, :, :height, :width], self.edge(features)[:, :, :height, :width]

    def forward(self, images: Tensor) -> Tensor:
        surface, edge = self.compute_outputs(images)
        return torch.minimum(surface, fill_holes(edge)) if self.edge_enhanced else surface

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        surface, edge = self.compute_outputs(images)
        surface_loss = median_frequency_loss(surface, masks)
        return surface_loss + median_frequency_loss(edge, compute_closed_boundary(masks))
