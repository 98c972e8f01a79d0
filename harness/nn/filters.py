"""Forensic filters: block DCT coefficients and noise residuals.

Their outputs are small differences of large values, so they disable autocast.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.nn.layers import without_autocast

_RGB_TO_YCBCR = (
    (0.299, 0.587, 0.114),
    (-0.299 / 1.772, -0.587 / 1.772, 0.5),
    (0.5, -0.587 / 1.402, -0.114 / 1.402),
)
# Bilinear ×4 turns a pixel into four, each a mix of the previous pixel, itself and the next.
_UPSAMPLE = ((3 / 8, 5 / 8, 0), (1 / 8, 7 / 8, 0), (0, 7 / 8, 1 / 8), (0, 5 / 8, 3 / 8))


def create_dct_kernel() -> Tensor:
    """Fold RGB to YCbCr, bilinear ×4 and an orthonormal 4×4 block DCT into one (48, 3, 3, 3) kernel.

    Channel 16c + 4u + v holds colour c at vertical frequency u and horizontal frequency v.
    """
    index = torch.arange(4.0)
    basis = torch.cos(math.pi * torch.outer(index, index + 0.5) / 4)
    taps = F.normalize(basis, dim=1) @ torch.tensor(_UPSAMPLE)
    return torch.einsum("ck,uy,vx->cuvkyx", torch.tensor(_RGB_TO_YCBCR), taps, taps).reshape(48, 3, 3, 3)


def difference_filters() -> Tensor:
    """Return (3, 3, 3) filters that subtract a pixel from its lower, right and lower-right neighbours."""
    filters = torch.zeros(3, 3, 3)
    filters[:, 1, 1] = -1
    filters[0, 2, 1] = filters[1, 1, 2] = filters[2, 2, 2] = 1
    return filters


def srm_filters() -> Tensor:
    """Return the three SRM filters of RGB-N, (3, 5, 5): 5×5 square, 3×3 square and horizontal."""
    square5 = torch.tensor(
        [[-1, 2, -2, 2, -1], [2, -6, 8, -6, 2], [-2, 8, -12, 8, -2], [2, -6, 8, -6, 2], [-1, 2, -2, 2, -1]]
    )
    square3 = F.pad(torch.tensor([[-1, 2, -1], [2, -4, 2], [-1, 2, -1]]), (1, 1, 1, 1))
    horizontal = F.pad(torch.tensor([[1, -2, 1]]), (1, 1, 2, 2))
    return torch.stack([square5 / 12, square3 / 4, horizontal / 2])


def create_srm_kernel() -> Tensor:
    """Return the SRM filters as a (3, 3, 5, 5) kernel that sums each response over the colour channels."""
    return srm_filters()[:, None].repeat(1, 3, 1, 1)


def per_colour_kernel(filters: Tensor) -> Tensor:
    """Expand `filters`, (F, 3 or 1, h, w), to a (3F, 3, h, w) kernel; output 3f + c reads only colour c."""
    same_colour = torch.eye(3, dtype=filters.dtype, device=filters.device)[:, :, None, None]
    return (filters[:, :, None] * same_colour).flatten(0, 1)


def create_bayar_kernel(taps: Tensor) -> Tensor:
    """Map unconstrained `taps`, (..., 24), to 5×5 kernels whose centre is −1 and other taps sum to 1."""
    # A shift satisfies the constraint; the usual division by the sum diverges as the sum approaches zero.
    neighbours = taps + (1 - taps.sum(-1, keepdim=True)) / 24
    centre = torch.full_like(neighbours[..., :1], -1)
    return torch.cat([neighbours[..., :12], centre, neighbours[..., 12:]], -1).view(*taps.shape[:-1], 5, 5)


class NormalisedDCT(nn.Module):
    """Map RGB in [0, 1], (N, 3, H, W), to standardised DCT coefficients, (N, 48, H, W)."""

    channels = 48
    kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        kernel = create_dct_kernel()
        # The kernels' gains span four orders of magnitude. Dividing each by its response to noise of four
        # grey levels keeps the weak ones above batch norm's epsilon and near its initial running variance.
        noise_gain = 4 * kernel.flatten(1).norm(dim=1)
        self.register_buffer("kernel", kernel / noise_gain[:, None, None, None], persistent=False)
        self.norm = nn.BatchNorm2d(self.channels, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        with without_autocast(images.device):
            pixels = F.pad(images.to(self.kernel.dtype) * 255 - 128, (1, 1, 1, 1), mode="replicate")
            coefficients: Tensor = self.norm(F.conv2d(pixels, self.kernel))
        return coefficients


class BayarConv2d(nn.Module):
    """Bayar and Stamm's constrained 5×5 convolution, zero-padded to preserve the input size."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(F.normalize(torch.rand(out_channels, in_channels, 24), p=1, dim=-1))

    def kernel(self) -> Tensor:
        """Return the constrained kernel, (out_channels, in_channels, 5, 5)."""
        return create_bayar_kernel(self.taps)

    def forward(self, images: Tensor) -> Tensor:
        with without_autocast(images.device):
            return F.conv2d(images.to(self.taps.dtype), self.kernel(), padding=2)


class NoiseResidual(BayarConv2d):
    """A trainable Bayar convolution plus the fixed SRM filters, (N, 3, H, W) to (N, 3, H, W).

    The border is padded with zeros, so the input should be centred.
    """

    srm: Tensor

    def __init__(self) -> None:
        super().__init__(3, 3)
        self.register_buffer("srm", create_srm_kernel(), persistent=False)

    def kernel(self) -> Tensor:
        return super().kernel() + self.srm
