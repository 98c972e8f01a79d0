"""An image and its labels that are computed one window at a time, so that a crop costs only its own area."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.data.geometry import Shape
from harness.data.image_io import Rgb
from harness.data.jpeg import JpegData, read_jpeg_data

Labels = NDArray[np.uint8]  # (H, W): 0 where authentic, else FORGED or PADDING
FORGED, PADDING = 1, 2
Patch = tuple[Rgb, Labels]


class Window(NamedTuple):
    """A rectangle of pixels, without the row `bottom` and the column `right`."""

    top: int
    left: int
    bottom: int
    right: int

    @staticmethod
    def from_shape(shape: tuple[int, ...], top: int = 0, left: int = 0) -> "Window":
        return Window(top, left, top + shape[0], left + shape[1])

    @property
    def shape(self) -> Shape:
        return self.bottom - self.top, self.right - self.left

    def translate(self, rows: int, columns: int) -> "Window":
        return Window.from_shape(self.shape, self.top + rows, self.left + columns)

    def expand(self, margin: int, bounds: "Window") -> "Window":
        """Add `margin` on every side, within `bounds`."""
        expanded = Window(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)
        return expanded.intersect(bounds) or self

    def intersect(self, other: "Window") -> "Window | None":
        common = Window(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))
        return common if min(common.shape) > 0 else None

    def enclose(self, other: "Window") -> "Window":
        return Window(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))

    def select(self, array: NDArray[Any], extent: "Window") -> NDArray[Any]:
        """Return a view of this window in `array`, which holds the pixels of `extent`."""
        top, left, bottom, right = self.translate(-extent.top, -extent.left)
        return array[top:bottom, left:right]


@dataclass(frozen=True)
class LazyImage:
    """`read` returns the pixels and labels of a window within `shape`, as arrays that must not be modified.

    A transform reads its source once per window, since noise differs from one read to the next. `read_jpeg`
    exists while the pixels are those of a JPEG stream; its window must start on the block grid.
    """

    shape: Shape
    read: Callable[[Window], Patch]
    read_jpeg: Callable[[Window], JpegData] | None = None

    @staticmethod
    def from_arrays(pixels: Rgb, labels: Labels, jpeg: bytes | None = None) -> "LazyImage":
        bounds = Window.from_shape(pixels.shape)
        return LazyImage(
            bounds.shape,
            lambda window: (window.select(pixels, bounds), window.select(labels, bounds)),
            (lambda window: read_jpeg_data(pixels, jpeg).crop(*window[:2], *window.shape)) if jpeg else None,
        )

    @property
    def bounds(self) -> Window:
        return Window.from_shape(self.shape)

    def read_all(self) -> Patch:
        return self.read(self.bounds)

    def map_pixels(self, function: Callable[[Rgb], Any], margin: int = 0) -> "LazyImage":
        """Apply `function`, whose output pixels depend on the input pixels up to `margin` away."""

        def read(window: Window) -> Patch:
            extent = window.expand(margin, self.bounds)
            pixels, labels = self.read(extent)
            return window.select(function(pixels), extent), window.select(labels, extent)

        return LazyImage(self.shape, read)
