"""Patch tiling, and the patch LSTM of J-LSTM and SG-CRF."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.nn.layers import (
    at_least_float32,
    pad_to_multiple,
    two_class_logit,
    with_he_weights,
    without_autocast,
)

PATCH = 64
_BLOCK_SIZE = 8
_TILE_SIZE = 16


def cut_patches(maps: Tensor, side: int) -> Tensor:
    """Split (N, C, H, W), zero-padded at the bottom and right, into (N, rows, columns, C, side, side)."""
    grid: Tensor = pad_to_multiple(maps, side).unflatten(3, (-1, side)).unflatten(2, (-1, side))
    return grid.permute(0, 2, 4, 1, 3, 5)


def join_patches(patches: Tensor) -> Tensor:
    """Merge `patches`, (N, rows, columns, C, side, side), into (N, C, rows × side, columns × side)."""
    return patches.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)


def patch_labels(masks: Tensor, forged_share: float) -> Tensor:
    """Label 1 the patches whose forged fraction, padding excluded, exceeds `forged_share`."""
    forged_counts = cut_patches(masks, PATCH).sum(dim=(3, 4, 5))
    pixel_counts = cut_patches(torch.ones_like(masks), PATCH).sum(dim=(3, 4, 5))
    return (forged_counts > forged_share * pixel_counts)[:, None].to(masks.dtype)  # (N, 1, rows, columns)


def class_weighted_cross_entropy(logits: Tensor, labels: Tensor, forged_weight: float) -> Tensor:
    """Compute cross-entropy with `forged_weight` on positive `labels`, divided by the sum of the weights."""
    weights = 1 + (forged_weight - 1) * labels.to(logits.dtype)
    total = F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), weights, reduction="sum")
    return total / weights.sum()


class PatchLSTM(nn.Module):
    """Segment each 64×64 patch independently: convolutions, an LSTM over 8×8 blocks, and convolutions.

    `leak` is the negative slope of the last ReLU, which has only two channels.
    """

    width = _TILE_SIZE**2

    def __init__(self, *, bias: bool, leak: float = 0.0) -> None:
        super().__init__()
        convs = [
            nn.Conv2d(in_channels, out_channels, 5, padding=2, bias=bias)
            for in_channels, out_channels in ((3, 16), (16, 1), (1, 32), (32, 2), (2, 2))
        ]
        self.front = nn.Sequential(convs[0], nn.ReLU(inplace=True), convs[1], nn.ReLU(inplace=True))
        self.lstm = nn.LSTM(_BLOCK_SIZE**2, self.width, num_layers=3, batch_first=True)
        # Pooling before the ReLU gives the same values for a quarter of the work.
        self.mask_head = nn.Sequential(
            convs[2], nn.MaxPool2d(2), nn.ReLU(inplace=True), convs[3], nn.LeakyReLU(leak), convs[4]
        )
        with_he_weights(self)
        with torch.no_grad():
            # Later layers depend on a single ReLU channel. Pixels are positive, so weights with a negative
            # response to grey start almost dead; flipping their sign preserves the distribution.
            grey_response = convs[1].weight.sum(dim=(2, 3)) @ convs[0].weight.sum(dim=(1, 2, 3)).relu()
            convs[1].weight.mul_(grey_response.sign())
            # Likewise, make each of the last two channels initially favour a different class.
            class_gains = convs[4].weight.sum(dim=(2, 3))  # class, channel
            convs[4].weight.mul_((class_gains - class_gains.flip(0)).diagonal().sign()[:, None, None])
        for conv in (convs[1], convs[3]):
            if conv.bias is not None:
                nn.init.constant_(conv.bias, 0.1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return pixel logits, (N, 1, H, W), and each patch's last LSTM output, (N, rows, columns, 256)."""
        height, width = images.shape[2:]
        patches = cut_patches(images, PATCH)
        # oneDNN pads narrow layers to 16 channels in the default layout.
        stacked = patches.flatten(0, 2).contiguous(memory_format=torch.channels_last)
        blocks = cut_patches(self.front(stacked), _BLOCK_SIZE)
        # In half precision, rounding errors would accumulate in the cell state over the 64 steps.
        with without_autocast(images.device):
            steps, _ = self.lstm(at_least_float32(blocks.flatten(3).flatten(1, 2)))
        mosaics = join_patches(steps.reshape(*blocks.shape[:4], _TILE_SIZE, _TILE_SIZE))
        logits = two_class_logit(self.mask_head(mosaics.to(memory_format=torch.channels_last)))
        grid = patches.shape[:3]
        stitched = join_patches(logits.unflatten(0, grid))
        return stitched[:, :, :height, :width], steps[:, -1].unflatten(0, grid)
