"""An LSTM over resampling features along a Hilbert curve, fused with a convolutional encoder-decoder.

docs/baselines/h-lstm.md lists the published details and this implementation's choices.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import (
    BilinearConvTranspose2d,
    at_least_float32,
    cut_patches,
    resize_antialiased,
    two_class_logit,
    with_glorot_weights,
    without_autocast,
)

IMAGE_SIZE = (256, 256)
PATCH_SIZE = 32
ANGLE_COUNT = 10
BIN_COUNT = math.ceil(math.sqrt(2) * PATCH_SIZE)
FEATURE_COUNT = ANGLE_COUNT * (BIN_COUNT // 2 + 1)
ROUNDING_NOISE = 1e-5  # Far below one grey level, the minimum Laplacian of an 8-bit image.
ENCODER_WIDTHS = (3, 32, 64, 128, 256)
HIDDEN_SIZE = 64
BRANCH_WIDTH = 32
HILBERT_STEPS = (
    (0, 1, 14, 15, 16, 19, 20, 21),
    (3, 2, 13, 12, 17, 18, 23, 22),
    (4, 7, 8, 11, 30, 29, 24, 25),
    (5, 6, 9, 10, 31, 28, 27, 26),
    (58, 57, 54, 53, 32, 35, 36, 37),
    (59, 56, 55, 52, 33, 34, 39, 38),
    (60, 61, 50, 51, 46, 45, 40, 41),
    (63, 62, 49, 48, 47, 44, 43, 42),
)
GRID_SIZE = len(HILBERT_STEPS)


def create_radon_matrix() -> Tensor:
    """Return scikit-image's Radon transform (bilinear rotation, column sums) as (pixels, angles × bins)."""
    angles = torch.arange(ANGLE_COUNT, dtype=torch.float64)[:, None, None] * math.pi / ANGLE_COUNT
    offsets, pixels = torch.arange(BIN_COUNT) - BIN_COUNT // 2, torch.arange(PATCH_SIZE) - PATCH_SIZE // 2
    x = angles.cos() * offsets + angles.sin() * offsets[:, None]  # angle, row, bin
    y = angles.cos() * offsets[:, None] - angles.sin() * offsets
    row_weights, column_weights = ((1 - (axis[..., None] - pixels).abs()).relu() for axis in (y, x))
    matrix = torch.einsum("arby,arbx->yxab", row_weights, column_weights)
    return matrix.reshape(PATCH_SIZE**2, ANGLE_COUNT * BIN_COUNT).to(torch.get_default_dtype())


class ResamplingFeatures(nn.Module):
    """Spectra of the Radon transform of each patch's Laplacian: (N, 3, H, W) to (N, patches, 240)."""

    radon: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("radon", create_radon_matrix(), persistent=False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        with without_autocast(images.device):
            patches = cut_patches(images.to(self.radon.dtype), PATCH_SIZE).flatten(1, 2)
            d2y = patches.diff(n=2, dim=3, prepend=patches[..., :1, :], append=patches[..., -1:, :])
            d2x = patches.diff(n=2, dim=4, prepend=patches[..., :1], append=patches[..., -1:])
            # The normalisation below would amplify the rounding noise of a constant patch.
            residuals = F.threshold((d2y + d2x).abs(), ROUNDING_NOISE, 0).sqrt().mean(dim=2)
            projections = (residuals.flatten(2) @ self.radon).unflatten(2, (ANGLE_COUNT, BIN_COUNT))
            spectra: Tensor = torch.fft.rfft(projections).abs()
            return (spectra / (spectra.mean(dim=2, keepdim=True) + 1e-16) - 1).flatten(2)


class ShiftNorm(nn.BatchNorm2d):
    """Batch norm that learns a shift but no scale."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-3)
        del self.weight
        self.register_buffer("weight", torch.ones(channels), persistent=False)


class Upsample(nn.Module):
    """A fixed, depthwise bilinear transposed convolution. Its output decays towards zero at the border."""

    kernel: Tensor

    def __init__(self, channels: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        kernel = BilinearConvTranspose2d(channels, 1, factor, all_pairs=True).weight.detach()
        self.register_buffer("kernel", kernel, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        padding, groups = self.factor // 2, maps.shape[1]
        return F.conv_transpose2d(maps, self.kernel, stride=self.factor, padding=padding, groups=groups)


def create_glorot_conv(in_channels: int, out_channels: int, kernel: int, *, bias: bool = False) -> nn.Conv2d:
    return with_glorot_weights(nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=bias))


def create_glorot_lstm(in_features: int) -> nn.LSTM:
    """Create one LSTM layer with TensorFlow's initialisation: input and recurrent weights as one matrix."""
    lstm = nn.LSTM(in_features, HIDDEN_SIZE, batch_first=True)
    bound = math.sqrt(6 / (in_features + HIDDEN_SIZE + 4 * HIDDEN_SIZE))
    for name, parameter in lstm.named_parameters():
        if name.startswith("weight"):
            nn.init.uniform_(parameter, -bound, bound)
        else:
            nn.init.zeros_(parameter)
    nn.init.ones_(lstm.get_parameter("bias_ih_l0")[HIDDEN_SIZE : 2 * HIDDEN_SIZE])  # The forget gate.
    return lstm


def create_norm_relu(channels: int) -> nn.Sequential:
    return nn.Sequential(ShiftNorm(channels), nn.ReLU(inplace=True))


class EncoderStage(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.widen = nn.Sequential(create_glorot_conv(in_channels, width, 3), create_norm_relu(width))
        self.residual = nn.Sequential(
            create_norm_relu(width),
            create_glorot_conv(width, width, 3, bias=True),
            create_norm_relu(width),
            create_glorot_conv(width, width, 3, bias=True),
        )

    def forward(self, features: Tensor) -> Tensor:
        features = self.widen(features)
        return F.max_pool2d(features + self.residual(features), 2).relu()


class HilbertLSTM(nn.Module):
    """An LSTM over patches in Hilbert order, with a projection per patch: (N, 64, 240) to (N, 32, 8, 8)."""

    step_of_cell: Tensor
    cell_of_step: Tensor

    def __init__(self) -> None:
        super().__init__()
        steps = torch.tensor(HILBERT_STEPS).flatten()
        self.register_buffer("step_of_cell", steps, persistent=False)
        self.register_buffer("cell_of_step", steps.argsort(), persistent=False)
        self.layers = nn.ModuleList([create_glorot_lstm(FEATURE_COUNT), create_glorot_lstm(HIDDEN_SIZE)])
        self.dropout = nn.Dropout(0.1)
        self.weight = nn.Parameter(torch.randn(GRID_SIZE**2, HIDDEN_SIZE, BRANCH_WIDTH))
        self.bias = nn.Parameter(torch.randn(BRANCH_WIDTH, 1))

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast(features.device):
            sequence = features[:, self.cell_of_step]
            for layer in self.layers:
                sequence = self.dropout(layer(sequence)[0])
            cells = torch.einsum("nch,cho->noc", sequence[:, self.step_of_cell], self.weight) + self.bias
        return cells.reshape(-1, BRANCH_WIDTH, GRID_SIZE, GRID_SIZE)


class HLSTM(Detector):
    title = "H-LSTM"
    version = 1
    paper = (
        "Bappy et al., Hybrid LSTM and Encoder-Decoder Architecture for Detection of Image Forgeries, 2019"
    )
    fidelity = "complete description"
    departures = (
        "Tests with running batch statistics, where the authors' code uses the test batch's. "
        "Images of another size than 256×256 are resized to it, and are scaled differently."
    )

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(*(EncoderStage(*widths) for widths in pairwise(ENCODER_WIDTHS)))
        projection = create_glorot_conv(ENCODER_WIDTHS[-1], BRANCH_WIDTH, 1)
        self.reduce = nn.Sequential(projection, create_norm_relu(BRANCH_WIDTH))
        self.resampling = nn.Sequential(
            ResamplingFeatures(), HilbertLSTM(), create_norm_relu(BRANCH_WIDTH), Upsample(BRANCH_WIDTH, 2)
        )
        self.decoder = nn.Sequential(
            Upsample(2 * BRANCH_WIDTH, 4),
            create_glorot_conv(2 * BRANCH_WIDTH, 2, 1),
            ShiftNorm(2),
            create_norm_relu(2),
            Upsample(2, 4),
        )

    def compute_scores(self, images: Tensor) -> Tensor:
        """Return non-negative scores for the authentic and forged classes, (N, 2, H, W)."""
        resized = resize_antialiased(images, IMAGE_SIZE)
        spatial = self.reduce(self.encoder(resized.contiguous(memory_format=torch.channels_last)))
        with without_autocast(images.device):
            fused = torch.cat([at_least_float32(spatial), self.resampling(resized)], dim=1)
            return resize_antialiased(self.decoder(fused), images.shape[2:])

    def forward(self, images: Tensor) -> Tensor:
        return two_class_logit(self.compute_scores(images))

    def loss(self, images: Tensor, masks: Tensor) -> Tensor:
        """Compute sigmoid cross-entropy of both scores. They are non-negative, so it exceeds ½ ln 2."""
        scores = self.compute_scores(images)
        targets = torch.cat([1 - masks, masks], dim=1).to(scores.dtype)
        return F.binary_cross_entropy_with_logits(scores, targets)
