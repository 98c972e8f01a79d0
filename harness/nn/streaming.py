"""Inference through a stack of 3×3 convolutions, one band of rows at a time.

Each layer keeps the last two rows of its input for the next band, so nothing is computed twice, and memory
does not grow with the image's height. On a CPU, wide layers use Winograd's F(6×6, 3×3) (Lavin and Gray,
2016), which needs a fifth of the multiplications. It has no backward pass, and rounds differently.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.nn.cpu_convs import in_cpu_float32

_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2)  # Winograd's interpolation points, besides infinity
_INPUT_SIZE, _OUTPUT_SIZE = 8, 6  # of a tile
_MIN_WINOGRAD_CHANNELS = 64
_CPU_BAND_PIXELS, _GPU_BAND_PIXELS = 9_216, 262_144


def _create_vandermonde_matrix(column_count: int) -> Tensor:
    rows = [[point**power for power in range(column_count)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (column_count - 1) + [1]], dtype=torch.float64, device="cpu")


class _WinogradConv:
    """An unpadded 3×3 convolution of one image. `buffers` is scratch memory that all layers share."""

    def __init__(self, conv: nn.Conv2d, buffers: tuple[Tensor, Tensor]) -> None:
        self.buffers, self.bias = buffers, conv.bias
        self.input_transform = _create_vandermonde_matrix(_INPUT_SIZE).inverse().T.float().contiguous()
        self.output_transform = _create_vandermonde_matrix(_OUTPUT_SIZE).T.float().contiguous()
        transform = _create_vandermonde_matrix(3)
        kernels = torch.kron(transform, transform).float() @ conv.weight.permute(2, 3, 1, 0).reshape(9, -1)
        self.kernels = kernels.view(-1, conv.in_channels, conv.out_channels)

    def get_buffer(self, index: int, *shape: int) -> Tensor:
        return self.buffers[index].resize_(shape)

    def __call__(self, maps: Tensor) -> Tensor:
        n, m, (_, in_channels, out_channels) = _INPUT_SIZE, _OUTPUT_SIZE, self.kernels.shape
        height, width = maps.shape[2] - 2, maps.shape[3] - 2
        pixels = maps[0].permute(1, 2, 0)
        if height % m or width % m:
            pixels = F.pad(pixels, (0, 0, 0, -width % m, 0, -height % m))
        tiles = pixels.unfold(0, n, m).unfold(1, n, m).permute(3, 4, 0, 1, 2)
        row_count, column_count = tiles.shape[2:4]
        tile_count = row_count * column_count

        tiles = self.get_buffer(0, *tiles.shape).copy_(tiles)
        tiles = self.transform_tiles(self.input_transform, tiles).view(n * n, tile_count, in_channels)
        products = torch.bmm(tiles, self.kernels, out=self.get_buffer(1, n * n, tile_count, out_channels))
        if self.bias is not None:
            products[n + 1] += self.bias  # The point (1, 1) has weight 1 in every output.
        tiles = self.transform_tiles(self.output_transform, products, source_index=1)
        tiles = tiles.view(m, m, row_count, column_count, out_channels).permute(2, 0, 3, 1, 4)
        outputs = tiles.clone(memory_format=torch.contiguous_format).view(1, row_count * m, -1, out_channels)
        return outputs[:, :height, :width].permute(0, 3, 1, 2)

    def transform_tiles(self, matrix: Tensor, tiles: Tensor, source_index: int = 0) -> Tensor:
        """Apply `matrix` along both axes of `tiles`, (8, 8, ...), in the buffer `source_index`."""
        size, length = len(matrix), tiles.numel() // _INPUT_SIZE**2
        rows = self.get_buffer(1 - source_index, size, _INPUT_SIZE * length)
        torch.mm(matrix, tiles.view(_INPUT_SIZE, -1), out=rows)
        rows = rows.view(size, _INPUT_SIZE, length)
        return torch.bmm(
            matrix.expand(size, -1, -1), rows, out=self.get_buffer(source_index, size, size, length)
        )


def stream_conv_stack(convs: Sequence[nn.Conv2d], maps: Tensor) -> Iterator[Tensor]:
    """Yield the output of `convs` for one image's `maps`, (1, C, H, W), as consecutive bands of rows.

    Each convolution is 3×3 with replicate padding, and all but the last are followed by a ReLU.
    Gradients must be disabled.
    """
    buffers, (height, width) = (maps.new_empty(0), maps.new_empty(0)), maps.shape[2:]
    winograd_convs = {
        conv: _WinogradConv(conv, buffers)
        for conv in convs
        if in_cpu_float32(maps) and conv.in_channels >= _MIN_WINOGRAD_CHANNELS
    }
    band_pixels = _CPU_BAND_PIXELS if maps.is_cpu else _GPU_BAND_PIXELS
    band_height = _OUTPUT_SIZE * max(1, round(band_pixels / width / _OUTPUT_SIZE))
    # Each layer's output lags its input by one row, so the first band is taller.
    tops = [0, *range(band_height + len(convs), height, band_height)]
    previous_rows: dict[nn.Conv2d, Tensor] = {}
    for top, bottom in zip(tops, [*tops[1:], height], strict=True):
        band = maps[:, :, top:bottom]
        for conv in convs:
            padded = _pad_band(band, previous_rows.get(conv), is_last=bottom == height)
            previous_rows[conv] = padded[:, :, -2:, 1:-1].clone()
            if conv in winograd_convs:
                band = winograd_convs[conv](padded)
            else:
                band = F.conv2d(padded, conv.weight, conv.bias)
            if conv is not convs[-1]:
                band.relu_()
        yield band


def _pad_band(band: Tensor, previous_rows: Tensor | None, *, is_last: bool) -> Tensor:
    """Prepend `previous_rows` to `band`, and replicate the image's border. The result is channels-last."""
    above = band[:, :, :1] if previous_rows is None else previous_rows
    top, (_, channels, height, width) = above.shape[2], band.shape
    padded = band.new_empty(1, top + height + is_last, width + 2, channels).permute(0, 3, 1, 2)
    padded[:, :, :top, 1:-1], padded[:, :, top : top + height, 1:-1] = above, band
    if is_last:
        padded[:, :, -1] = padded[:, :, -2]
    padded[..., 0], padded[..., -1] = padded[..., 1], padded[..., -2]
    return padded
