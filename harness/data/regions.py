"""Random regions, and the copy-moves, splices and inpaintings that augmentation makes of them."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from harness.data.geometry import Shape
from harness.data.image_io import Rgb
from harness.data.lazy_image import FORGED, Labels, LazyImage, Patch, Window
from harness.data.masks import Mask

Outline = NDArray[np.float64]  # (N, 2), as x and y

_INPAINT_RADIUS = 3
_INPAINT_CONTEXT = 2 * _INPAINT_RADIUS + 2  # OpenCV also reads the gradients of the pixels within the radius


def _inpaint_opencv(method: int, image: Rgb, hole: Mask) -> Rgb:
    return np.asarray(cv2.inpaint(image, hole.astype(np.uint8), _INPAINT_RADIUS, method))


OPENCV_INPAINTERS: dict[str, Callable[[Rgb, Mask], Rgb]] = {
    "telea": partial(_inpaint_opencv, cv2.INPAINT_TELEA),
    "navier-stokes": partial(_inpaint_opencv, cv2.INPAINT_NS),
}


def draw_outline(size: float, area_range: tuple[float, float], rng: Generator) -> Outline:
    """Draw a smooth outline around the origin that covers a fraction in `area_range` of the image."""
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    waves = sum(rng.uniform(0, 0.4 / k) * np.cos(k * angles + rng.uniform(0, 2 * np.pi)) for k in (2, 3, 4))
    radii = np.asarray(size * np.sqrt(rng.uniform(*area_range) / np.pi) * (1 + waves))
    return np.asarray(radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1))


def draw_region(shape: Shape, is_irregular: bool, rng: Generator) -> Mask:
    """Return a region whose bounding box has `shape`."""
    if not is_irregular:
        return np.ones(shape, bool)
    outline = draw_outline(1, (1, 1), rng)
    points = (outline - outline.min(axis=0)) / np.ptp(outline, axis=0) * (np.array(shape[::-1]) - 1)
    return cv2.fillPoly(np.zeros(shape, np.uint8), [np.rint(points).astype(np.int32)], (1,)) > 0


def draw_window(shape: tuple[int, ...], bounds: Shape, rng: Generator, stride: int = 1) -> Window:
    """Draw a window of `shape` within `bounds`, uniformly among the offsets that `stride` divides."""
    top, left = (int(rng.integers((bounds[axis] - shape[axis]) // stride + 1)) * stride for axis in (0, 1))
    return Window.from_shape(shape, top, left)


def copy_move_region(image: LazyImage, region: Mask, rng: Generator, *, marks_source: bool) -> LazyImage:
    source, target = (draw_window(region.shape, image.shape, rng) for _ in range(2))
    if source == target:  # no pixel would change
        return image

    def read(window: Window) -> Patch:
        visible = window.intersect(target)
        origin = visible and visible.translate(source.top - target.top, source.left - target.left)
        extent = window.enclose(origin or window)
        arrays = image.read(extent)
        pixels, labels = (window.select(array, extent).copy() for array in arrays)
        if marks_source and (marked := window.intersect(source)):
            _mark_forged(marked.select(labels, window), marked.select(region, source))
        if visible and origin:
            patch = origin.select(arrays[0], extent), origin.select(arrays[1], extent)
            _paste_patch((pixels, labels), window, patch, visible, visible.select(region, target))
        return pixels, labels

    return LazyImage(image.shape, read)


def splice_region(image: LazyImage, donor: LazyImage, region: Mask, rng: Generator) -> LazyImage:
    source, target = draw_window(region.shape, donor.shape, rng), draw_window(region.shape, image.shape, rng)

    def read(window: Window) -> Patch:
        if not (visible := window.intersect(target)):
            return image.read(window)
        pixels, labels = (array.copy() for array in image.read(window))
        patch = donor.read(visible.translate(source.top - target.top, source.left - target.left))
        _paste_patch((pixels, labels), window, patch, visible, visible.select(region, target))
        return pixels, labels

    return LazyImage(image.shape, read)


def inpaint_region(image: LazyImage, region: Mask, inpainter: str, rng: Generator) -> LazyImage:
    target = draw_window(region.shape, image.shape, rng)
    context = target.expand(_INPAINT_CONTEXT, image.bounds)
    if context == target and region.all():  # no pixel is left to inpaint from
        return image

    def read(window: Window) -> Patch:
        if not (visible := window.intersect(target)):
            return image.read(window)
        extent = window.enclose(context)
        arrays = image.read(extent)
        hole = np.zeros(context.shape, bool)
        target.select(hole, context)[:] = region
        filled = OPENCV_INPAINTERS[inpainter](context.select(arrays[0], extent), hole)
        pixels, labels = (window.select(array, extent).copy() for array in arrays)
        patch = visible.select(filled, context), visible.select(arrays[1], extent)
        _paste_patch((pixels, labels), window, patch, visible, visible.select(region, target))
        return pixels, labels

    return LazyImage(image.shape, read)


def _paste_patch(canvas: Patch, extent: Window, patch: Patch, target: Window, region: Mask) -> None:
    """Copy the `region` of `patch` to `target` in `canvas`, which holds `extent`, and mark it as forged."""
    for destination, source in zip(canvas, (patch[0], np.maximum(patch[1], FORGED)), strict=True):
        cv2.copyTo(source, region.view(np.uint8), target.select(destination, extent))


def _mark_forged(labels: Labels, region: Mask) -> None:
    """Mark `region` in place. Padding stays padding."""
    np.maximum(labels, region, out=labels)
