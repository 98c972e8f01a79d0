"""Equivalent convolution algorithms that are faster on a CPU in float32.

Wide 3×3 layers use Winograd's F(4, 3) (Lavin and Gray, 2016) along the height: six 1×3 convolutions yield
four output rows, against twelve in the direct form. Applying it along the width too is no faster in torch,
and has larger rounding errors. Layers with few output channels use a row-wise decomposition.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Winograd transforms for the interpolation points 0, 1, −1, 2, −1/2 and infinity.
_INPUT_TRANSFORM = (
    (1, 3 / 2, -2, -3 / 2, 1, 0),
    (0, -1, -5 / 2, -1 / 2, 1, 0),
    (0, 1, 1 / 2, -5 / 2, 1, 0),
    (0, -1 / 2, -1, 1 / 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 1, 3 / 2, -2, -3 / 2, 1),
)
_KERNEL_TRANSFORM = (
    (1, 0, 0),
    (-1 / 3, -1 / 3, -1 / 3),
    (1 / 3, -1 / 3, 1 / 3),
    (1 / 15, 2 / 15, 4 / 15),
    (-16 / 15, 8 / 15, -4 / 15),
    (0, 0, 1),
)
_OUTPUT_TRANSFORM = (
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -1 / 2, 0),
    (0, 1, 1, 4, 1 / 4, 0),
    (0, 1, -1, 8, -1 / 8, 1),
)
_INPUT_ROWS, _OUTPUT_ROWS = len(_INPUT_TRANSFORM), len(_OUTPUT_TRANSFORM)
_SIMD_WIDTH = 16  # oneDNN pads the output channels to a multiple of this.
# Below these limits, the Winograd transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 128
_MIN_POSITIONS = 2048


def winograd_conv(maps: Tensor, weight: Tensor, dilation: int = 1, padding_mode: str = "zeros") -> Tensor:
    """Apply a same-padded 3×3 convolution to `maps`, (N, C, H, W). The output is channels-last."""
    batch_size, channels, height, width = maps.shape
    extra_rows = -height % (_OUTPUT_ROWS * dilation)
    padded = F.pad(
        maps.contiguous(memory_format=torch.channels_last),
        (dilation, dilation, dilation, dilation + extra_rows),
        "constant" if padding_mode == "zeros" else padding_mode,
    )
    # Grouping `dilation` rows into one makes the rows of a dilated kernel adjacent.
    rows = padded.permute(0, 2, 3, 1).reshape(-1, dilation * padded.shape[3] * channels)
    row_indices = (
        torch.arange(len(rows), device=maps.device).view(batch_size, -1).unfold(1, _INPUT_ROWS, _OUTPUT_ROWS)
    )
    tiles = rows.index_select(0, row_indices.movedim(2, 0).flatten()).view(_INPUT_ROWS, -1)
    transformed = maps.new_tensor(_INPUT_TRANSFORM) @ tiles
    strips = transformed.view(_INPUT_ROWS, batch_size, -1, padded.shape[3], channels)
    kernels = torch.einsum("my,oiyx->moxi", weight.new_tensor(_KERNEL_TRANSFORM), weight)[:, :, None]
    products = [
        F.conv2d(strip.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), dilation=dilation).permute(0, 2, 3, 1)
        for strip, kernel in zip(strips, kernels, strict=True)
    ]
    band_length = dilation * width * len(weight)
    stacked = torch.stack([product.reshape(-1, band_length) for product in products], dim=1)
    outputs = torch.bmm(maps.new_tensor(_OUTPUT_TRANSFORM).expand(len(stacked), -1, -1), stacked)
    return outputs.view(batch_size, -1, width, len(weight))[:, :height].permute(0, 3, 1, 2)


def in_cpu_float32(maps: Tensor) -> bool:
    """Return whether `maps` qualifies for the float32 CPU fast paths.

    False while oneDNN is disabled, as in FLOP counting, so that FLOPs are those of the direct convolution.
    """
    return (
        maps.is_cpu
        and maps.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )


def row_wise_conv(maps: Tensor, weight: Tensor) -> Tensor:
    """Apply a same-padded convolution with one output channel per kernel row, then shift and sum them."""
    size = weight.shape[2]
    row_kernels = weight.flip(2).transpose(1, 2).flatten(0, 1)[:, :, None]
    row_outputs = F.conv2d(maps, row_kernels, padding=(0, size // 2))
    return F.fold(row_outputs.flatten(2), maps.shape[2:], (size, 1), padding=(size // 2, 0))


class CpuConv2d(nn.Conv2d):
    """A Conv2d that dispatches to `winograd_conv` or `row_wise_conv`. `with_cpu_convs` installs it."""

    def forward(self, maps: Tensor) -> Tensor:
        if not in_cpu_float32(maps) or maps[:, 0].numel() < _MIN_POSITIONS:
            return super().forward(maps)
        if self.out_channels >= _MIN_WINOGRAD_CHANNELS:
            outputs = winograd_conv(maps, self.weight, self.dilation[0], self.padding_mode)
        else:
            outputs = row_wise_conv(maps, self.weight)
        return outputs if self.bias is None else outputs + self.bias[:, None, None]


def with_cpu_convs[Module: nn.Module](module: Module) -> Module:
    """Enable CPU fast paths, in place, for the wide 3×3 and few-output convolutions of `module`.

    Parameter names and values are unchanged. Outputs differ by a relative rounding error of about 1e-6.
    """
    for layer in module.modules():
        if type(layer) is nn.Conv2d and _is_same_padded(layer) and (_is_wide(layer) or _is_narrow(layer)):
            layer.__class__ = CpuConv2d
    return module


def _is_same_padded(conv: nn.Conv2d) -> bool:
    size, dilation = conv.kernel_size[0], conv.dilation[0]
    return (
        (conv.kernel_size, conv.dilation, conv.stride) == ((size, size), (dilation, dilation), (1, 1))
        and conv.padding == (dilation * (size - 1) / 2,) * 2
        and conv.groups == 1
    )


def _is_wide(conv: nn.Conv2d) -> bool:
    return (
        min(conv.in_channels, conv.out_channels) >= _MIN_WINOGRAD_CHANNELS
        and conv.kernel_size == (3, 3)
        and conv.padding_mode in ("zeros", "replicate")
    )


def _is_narrow(conv: nn.Conv2d) -> bool:
    return (
        conv.in_channels >= _SIMD_WIDTH >= 4 * conv.out_channels
        and conv.kernel_size != (1, 1)
        and conv.dilation == (1, 1)
        and conv.padding_mode == "zeros"
    )
