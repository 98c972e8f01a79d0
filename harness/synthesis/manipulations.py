"""Splices, copy-moves and holes to inpaint."""

from dataclasses import dataclass
from itertools import count, islice, pairwise, product

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from harness.config.data import Shape
from harness.data.image_io import Rgb, resize_image
from harness.data.masks import Mask
from harness.data.regions import Outline, draw_outline
from harness.errors import HarnessError

NOISE_LEVELS = (4, 8)  # standard deviations, of 255
_SPLICE_AREA_RANGE = (0.03, 0.2)  # the source region's fraction of the image
_COPY_MOVE_AREA_RANGE = (0.02, 0.08)
AREA_TOLERANCE = 0.05  # relative to the requested area
_MAX_ASPECT_RATIO = 3


def draw_noisy_crop(photo: Rgb, size: int, rng: Generator) -> Rgb:
    """Return a random square crop of `photo`, resized to `size`, with Gaussian sensor noise.

    Downscaling removes the photo's noise, which is the trace that forgeries disturb, so noise is added.
    """
    shortest = min(photo.shape[:2])
    side = int(rng.integers(shortest // 3, shortest + 1))
    top, left = (int(rng.integers(length - side + 1)) for length in photo.shape[:2])
    square = resize_image(photo[top : top + side, left : left + side], size)
    noise = rng.normal(0, rng.uniform(*NOISE_LEVELS), square.shape)
    return np.rint(square + noise).clip(0, 255).astype(np.uint8)


def rasterize_outline(outline: Outline, size: int) -> Mask:
    return cv2.fillPoly(np.zeros((size, size), np.uint8), [np.rint(outline).astype(np.int32)], (1,)) > 0


def draw_region(size: int, rng: Generator) -> Mask:
    """Draw a blob mask that lies inside the image and covers about 5 to 20% of it."""
    outline = draw_outline(size, (0.05, 0.2), rng)
    offset = rng.uniform(-outline.min(axis=0), size - 1 - outline.max(axis=0))
    return rasterize_outline(outline + offset, size)


def paste_region(host: Rgb, donor: Rgb, rng: Generator) -> tuple[Rgb, Mask]:
    """Paste a rotated, scaled region of `donor` into `host`; return the image and the region's mask."""
    size = len(host)
    mask = draw_region(size, rng)
    target = np.argwhere(mask).mean(axis=0)[::-1]
    candidates = rng.uniform(0.25 * size, 0.75 * size, (8, 2))
    source = candidates[np.linalg.norm(candidates - target, axis=1).argmax()]
    rotation = cv2.getRotationMatrix2D(tuple(source), rng.uniform(-30, 30), rng.uniform(0.8, 1.25))
    matrix = np.array(rotation, np.float64)
    matrix[:, 2] += target - source
    copy = cv2.warpAffine(donor, matrix, (size, size), borderMode=cv2.BORDER_REFLECT)
    return np.where(mask[..., None], copy, host), mask


def inpaint_region(host: Rgb, rng: Generator) -> tuple[Rgb, Mask]:
    mask = draw_region(len(host), rng)
    filled = cv2.inpaint(np.ascontiguousarray(host), mask.astype(np.uint8), 3, cv2.INPAINT_TELEA)
    return np.where(mask[..., None], filled, host), mask


@dataclass(frozen=True)
class RegionTransform:
    """An affine `matrix` of shape (2, 3) that maps the `source` region to the `target` region."""

    source: Mask
    target: Mask
    matrix: NDArray[np.float64]

    def apply_to(self, host: Rgb, donor: Rgb) -> Rgb:
        copy = cv2.warpAffine(
            donor, self.matrix, host.shape[:2], flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        return np.where(self.target[..., None], copy, host)


def draw_transform(
    size: int, rotation: float, scale: float, rng: Generator, *, same_image: bool
) -> RegionTransform:
    """Draw source and target regions inside the image, disjoint if `same_image`."""
    angle, factor = rng.uniform(-rotation, rotation), scale ** rng.uniform(-1, 1)
    linear = np.array(cv2.getRotationMatrix2D((0, 0), angle, factor))[:, :2]
    extent = float(size)
    while True:
        outline = draw_outline(extent, _COPY_MOVE_AREA_RANGE if same_image else _SPLICE_AREA_RANGE, rng)
        extent *= 0.99  # shrink on every retry, so that the loop terminates
        outlines = outline, outline @ linear.T
        if max(np.ptp(points, axis=0).max() for points in outlines) > size - 3:
            continue
        start, end = (_draw_offset(points, size, rng) for points in outlines)
        matrix = np.column_stack([linear, end - linear @ start])
        source = rasterize_outline(outline + start, size)
        target = cv2.warpAffine(source.astype(np.uint8), matrix, (size, size), flags=cv2.INTER_NEAREST) > 0
        if not (same_image and (source & target).any()):
            return RegionTransform(source, target, matrix)


def _draw_offset(outline: Outline, size: int, rng: Generator) -> NDArray[np.int64]:
    """Draw an integer offset, so that a copy without rotation or scaling is exact."""
    low, high = np.ceil(-outline.min(axis=0)), np.floor(size - 1 - outline.max(axis=0))
    return np.asarray(rng.integers(low.astype(np.int64), high.astype(np.int64) + 1))


def draw_hole(shape: Shape, percent: float, size: int, rng: Generator) -> Mask:
    """Draw a mask of shape (size, size) with one hole that covers `percent` of the image."""
    pixels = percent / 100 * size**2
    if shape == "rectangle":
        patch = np.ones(rng.choice(_list_rectangles(pixels, size)), bool)
    else:
        y, x = np.ogrid[:size, :size]
        grid = x + 1j * y - (size - 1) / 2 * (1 + 1j) - complex(*rng.uniform(-0.5, 0.5, 2))
        distance = np.abs(grid) if shape == "circle" else _compute_stroke_distance(grid, pixels, rng)
        patch = _select_nearest_pixels(distance, pixels)
    padding = size - np.array(patch.shape)
    before = rng.integers(padding + 1)
    return np.pad(patch, np.stack([before, padding - before], axis=1))


def check_holes(shapes: list[Shape], areas: list[float], size: int) -> None:
    def list_infeasible(side: int) -> list[str]:
        holes = product(areas, shapes)
        return [f"{area:g}% ({shape})" for area, shape in holes if not _is_feasible(shape, area, side)]

    if impossible := list_infeasible(size):
        larger = next((side for side in islice(count(size), 8192) if not list_infeasible(side)), None)
        raise HarnessError(
            f"at size {size}, whole pixels cannot come within {AREA_TOLERANCE:.0%} of a hole of "
            f"{', '.join(impossible)}; raise 'areas'" + (f", or use size {larger}" if larger else "")
        )


def _is_feasible(shape: Shape, percent: float, size: int) -> bool:
    pixels = percent / 100 * size**2
    if shape == "rectangle":
        return len(_list_rectangles(pixels, size)) > 0
    return abs(round(pixels) - pixels) <= AREA_TOLERANCE * pixels


def _list_rectangles(pixels: float, size: int) -> NDArray[np.int64]:
    """Return the feasible (height, width) pairs, of shape (N, 2), in both orientations."""
    short = np.arange(1, size + 1)
    long = np.rint(pixels / short).astype(np.int64)
    close = np.abs(short * long - pixels) <= AREA_TOLERANCE * pixels
    sides = np.stack([short, long], axis=1)[
        close & (short <= long) & (long <= np.minimum(_MAX_ASPECT_RATIO * short, size))
    ]
    return np.concatenate([sides, sides[:, ::-1]])


def _compute_stroke_distance(
    grid: NDArray[np.complex128], pixels: float, rng: Generator
) -> NDArray[np.float64]:
    """Each point's distance, in brush widths, from a zigzag about the origin whose width varies."""
    turns = rng.choice([-1, 1], 6) * rng.uniform(0.5, 2.2, 6)
    steps = (
        np.sqrt(pixels)
        * rng.uniform(0.35, 0.8, 6)
        * np.exp(1j * (rng.uniform(0, 2 * np.pi) + turns.cumsum()))
    )
    corners = np.concatenate([[0], steps.cumsum()])
    distance = np.full(grid.shape, np.inf)
    for start, end in pairwise(corners - corners.mean()):
        along = ((grid - start) * (1 / (end - start))).real.clip(0, 1)
        distance = np.minimum(distance, np.abs(grid - start - along * (end - start)) / rng.uniform(0.7, 1.3))
    return distance


def _select_nearest_pixels(distance: NDArray[np.float64], pixels: float) -> Mask:
    """Return the mask of exactly `pixels` nearest pixels, cropped to its bounding box."""
    rows, columns = np.divmod(
        np.argpartition(distance.ravel(), round(pixels))[: round(pixels)], len(distance)
    )
    patch = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1), bool)
    patch[rows - rows.min(), columns - columns.min()] = True
    return patch
