"""Cut an image into the windows that a detector sees, and blend their maps into one."""

from dataclasses import dataclass
from itertools import product
from math import ceil

import numpy as np
from numpy.typing import NDArray

from harness.config.inference import Inference
from harness.data.geometry import fit_image
from harness.data.image_io import Rgb, resize_image
from harness.data.jpeg import BLOCK_SIZE, JpegData, read_jpeg_data
from harness.data.native import NativeImage
from harness.inference.counting import ScoredMap
from harness.metrics.confusion import Map


def compute_tile_starts(length: int, size: int, overlap: float, alignment: int = 1) -> list[int]:
    """Return the evenly spaced starts of the fewest tiles of `size` that cover `length` with `overlap`.

    Each start is a multiple of `alignment`, so the last tile may extend past `length` by less than that.
    """
    last = ceil(max(length - size, 0) / alignment)
    max_stride = max(int(size * (1 - overlap)) // alignment, 1)
    gap_count = ceil(last / max_stride)
    return [index * last // max(gap_count, 1) * alignment for index in range(gap_count + 1)]


@dataclass(frozen=True)
class _Span:
    """The extent of a window along one axis, and its blending weights within the image.

    `earlier` sums the weights of the preceding windows on this axis, and `total` those of all.
    """

    pixels: slice
    weights: NDArray[np.float32]
    earlier: NDArray[np.float32]
    total: NDArray[np.float32]


def _create_spans(length: int, size: int, starts: list[int]) -> list[_Span]:
    """Weights rise linearly from a window's border to its center, where the detector has most context."""
    tent = np.minimum(np.arange(1, size + 1), np.arange(size, 0, -1)).astype(np.float32)
    total, spans = np.zeros(length, np.float32), []
    for start in starts:
        pixels = slice(start, min(start + size, length))
        weights = tent[: pixels.stop - start]
        spans.append(_Span(pixels, weights, total[pixels].copy(), total[pixels]))  # a view, completed below
        total[pixels] += weights
    return spans


class TiledImage:
    """The windows of one image under `inference`. Only `tile` mode has more than one.

    Pass each window's output to `add_output` in order. Nothing but the output map grows with the image.
    """

    def __init__(self, name: str, image: NativeImage, inference: Inference, *, with_jpeg: bool) -> None:
        self.name, self.pixels, size = name, image.pixels, inference.size
        if inference.mode == "resize":
            self.pixels = resize_image(image.pixels, size, antialias=inference.antialias)
        elif inference.mode == "pad":
            self.pixels = fit_image(image.pixels, size)
        shape = self.pixels.shape[:2]
        is_resampled = inference.mode == "resize" or shape != image.pixels.shape[:2]
        self.jpeg = read_jpeg_data(self.pixels, None if is_resampled else image.jpeg) if with_jpeg else None
        self.window_shape = shape if inference.mode == "native" else (size, size)
        alignment = BLOCK_SIZE if with_jpeg else 1
        rows, columns = (
            _create_spans(length, side, compute_tile_starts(length, side, inference.overlap, alignment))
            for length, side in zip(shape, self.window_shape, strict=True)
        )
        self.windows = list(product(rows, columns))
        self._probabilities: Map = np.zeros(shape, np.float32)
        self._image_scores: list[float] = []

    def copy_window(self, index: int, target: Rgb) -> None:
        """Copy the pixels of window `index` to the top left of `target`, which holds the padding."""
        row, column = self.windows[index]
        target[: len(row.weights), : len(column.weights)] = self.pixels[row.pixels, column.pixels]

    def crop_jpeg_data(self, index: int) -> JpegData:
        assert self.jpeg
        row, column = self.windows[index]
        return self.jpeg.crop(row.pixels.start, column.pixels.start, *self.window_shape)

    def add_output(self, index: int, output: ScoredMap) -> None:
        """Blend the `output` for window `index` into the map, without its padding."""
        row, column = self.windows[index]
        values = output.probabilities[: len(row.weights), : len(column.weights)]
        blended = self._probabilities[row.pixels, column.pixels]
        if len(self.windows) == 1:
            blended[:] = values
        else:
            # A running mean, unlike a quotient of sums, is exact where windows agree, so ties stay ties.
            weight_sum = np.outer(row.earlier, column.total)
            weight_sum += np.outer(row.weights, column.earlier + column.weights)
            blended += np.outer(row.weights, column.weights) / weight_sum * (values - blended)
            blended.clip(0, 1, out=blended)
        if output.image_score is not None:
            self._image_scores.append(output.image_score)

    def get_result(self) -> ScoredMap:
        """Return the map. An image is as suspicious as its most suspicious window."""
        return ScoredMap(
            self._probabilities, float(np.max(self._image_scores)) if self._image_scores else None
        )
