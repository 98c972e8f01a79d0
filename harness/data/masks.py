"""Binarize, repair and resize masks, and reject masks whose encoding is ambiguous."""

from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from harness.config.data import MaskColour
from harness.data.image_io import InvalidFileError, is_lossy
from harness.data.mask_io import BINARY_MASK_HINT, LOSSLESS_HINT, Levels, align_to_image, read_levels
from harness.data.sample import Repair, Sample

Mask = NDArray[np.bool_]  # (H, W), true where forged
Grey = NDArray[np.uint8]  # (H, W)

_CHANNELS = ("red", "green", "blue")
_NOISE_RADIUS, _MIN_LABEL_GAP = 6, 24  # in grey levels
_INVERTED_SHARE, _MIN_MASK_COUNT = 0.6, 5  # a higher median forged share suggests that black is forged


class MaskSizeError(InvalidFileError):
    pass


def read_mask(path: Path, forged: MaskColour | None = None) -> Mask:
    """Return the pixels of colour `forged` in `path`. With None, expect white or one colour on black."""
    levels, opaque = read_levels(path)
    mask = _binarize_mask(path, levels, forged)
    if opaque is not None and mask.any() and opaque[mask].mean() < 0.5:
        raise InvalidFileError(
            path, f"is transparent where it is marked; {BINARY_MASK_HINT}, and no transparency"
        )
    return mask


def _binarize_mask(path: Path, levels: Levels, forged: MaskColour | None) -> Mask:
    if forged in _CHANNELS:
        return _select_dominant_channel(path, levels, forged)
    if forged == "not-blue":
        if not (untouched := _select_dominant_channel(path, levels, "blue")).any():
            raise InvalidFileError(
                path, "has no blue, but 'forged: not-blue' expects blue on unforged pixels"
            )
        return ~untouched
    brightest = _reduce_channels(np.maximum, levels)
    if forged == "not-black":
        if is_lossy(path):
            raise InvalidFileError(path, "is lossy, so 'forged: not-black' would mark its compression noise")
        return brightest > 0
    if levels.shape[2] == 1 or (brightest - _reduce_channels(np.minimum, levels) > 64).mean() < 1e-4:
        white = _threshold_grey(path, brightest)
        return ~white if forged == "black" else white
    if forged is None:
        return _threshold_single_colour(path, levels, brightest)
    mask = _reduce_channels(np.minimum, levels) > 127 if forged == "white" else brightest <= 127
    if not mask.any():
        raise InvalidFileError(path, f"marks something, but not in {forged}, as 'forged: {forged}' expects")
    return np.asarray(mask)


def _reduce_channels(operation: np.ufunc, levels: Levels) -> Grey:
    """Reduce plane by plane: NumPy is many times slower along a short last axis."""
    return np.asarray(reduce(operation, np.moveaxis(levels, 2, 0)))


def detect_inverted_share(shares: Sequence[float]) -> float | None:
    """Return the median of the forged `shares` (0 to 1) if it suggests inverted masks, else None."""
    return median(shares) if len(shares) >= _MIN_MASK_COUNT and median(shares) > _INVERTED_SHARE else None


def read_aligned_mask(sample: Sample, shape: tuple[int, ...]) -> Mask:
    """Return the union of the masks of `sample`, aligned and repaired. `shape` is the image's (H, W)."""
    union = np.zeros(shape, bool)
    # A card's geometric repair is defined on the files as displayed.
    is_geometric_repair = sample.repair not in (None, "invert", "mostly-forged")
    orientation = "exif" if is_geometric_repair else sample.decoding.orientation
    for path in sample.masks:
        mask = align_to_image(read_mask(path, sample.forged), path, sample.image, shape, orientation)
        repaired = _apply_repair(mask, sample.repair, *shape)
        if repaired.shape != shape:
            sizes = f"{mask.shape[1]}×{mask.shape[0]}, but {sample.image.name} is {shape[1]}×{shape[0]}"
            raise MaskSizeError(path, f"is {sizes}; a mask must have its image's size")
        union |= repaired
    return union


def _apply_repair(mask: Mask, repair: Repair | None, height: int, width: int) -> Mask:
    match repair:
        case "invert":
            return ~mask
        case _ if mask.shape == (height, width):  # a corrected copy
            return mask
        case "turn-left" | "turn-right":
            return np.rot90(mask, 1 if repair == "turn-left" else -1)
        case "resize":
            return _resize_by_area(mask, height, width)
        case str() if repair.startswith("crop "):
            share = float(repair.removeprefix("crop "))
            top, left = (round(share * max(excess, 0)) for excess in np.subtract(mask.shape, (height, width)))
            return mask[top : top + height, left : left + width]
    return mask


def resize_mask(mask: Mask, size: int) -> Mask:
    return _resize_by_area(mask, size, size)


def _resize_by_area(mask: Mask, height: int, width: int) -> Mask:
    """Mark a pixel if at least half of its area is forged. Integer arithmetic keeps ties exact."""
    if mask.shape == (height, width):
        return mask
    covered = _sum_row_bands(_sum_row_bands(mask, height).T, width).T
    return 2 * covered >= mask.size


def _sum_row_bands(rows: NDArray[np.bool_ | np.int64], size: int) -> NDArray[np.int64]:
    """Sum rows into `size` equal bands, in units of 1/size of a row."""
    row_indices, remainders = np.divmod(np.arange(size + 1) * len(rows), size)
    cumulative = np.zeros((len(rows) + 1, rows.shape[1]), np.int32 if rows.dtype == bool else np.int64)
    np.cumsum(rows, axis=0, out=cumulative[1:])
    partial_rows = rows[np.minimum(row_indices, len(rows) - 1)] * remainders[:, None]
    edges = cumulative[row_indices].astype(np.int64) * size + partial_rows
    return np.diff(edges, axis=0)


def _threshold_grey(path: Path, grey: Grey) -> Mask:
    histogram = np.array(Image.fromarray(grey).histogram())
    present = np.flatnonzero(histogram)
    if 0 < present[-1] <= 127 and is_lossy(path):
        raise InvalidFileError(path, f"its brightest value is {present[-1]}; {LOSSLESS_HINT}")
    if 1 < present[-1] <= 127:
        raise InvalidFileError(path, f"its brightest value is {present[-1]}; {BINARY_MASK_HINT}")
    # Soft edges and compression give many values, or thin lines of them. Labels give a few solid areas.
    for level in present[1:-1] if len(present) <= 5 else []:
        is_level = grey == level
        if (is_level[1:, 1:] & is_level[:-1, 1:] & is_level[1:, :-1]).sum() > histogram[level] / 2:
            raise InvalidFileError(path, f"has areas of {', '.join(map(str, present))}; {BINARY_MASK_HINT}")
    _check_plateaus(path, grey, histogram, threshold=127)
    return grey > (0 if present[-1] <= 1 else 127)


def _check_plateaus(path: Path, grey: Grey, histogram: NDArray[np.int64], threshold: int) -> None:
    """Reject a third value or a dim maximum, even after JPEG compression or resizing."""
    for level in _find_plateaus(grey, histogram):
        darker = _erode_mask(grey < level - _MIN_LABEL_GAP, 3).any()
        brighter = _erode_mask(grey > level + _MIN_LABEL_GAP, 3).any()
        if darker and brighter:
            raise InvalidFileError(path, f"has areas of a third value, near {level}; {BINARY_MASK_HINT}")
        if not brighter and level <= threshold + _MIN_LABEL_GAP and np.count_nonzero(histogram) > 2:
            raise InvalidFileError(path, f"its brightest areas are near {level}; {BINARY_MASK_HINT}")


def _find_plateaus(grey: Grey, histogram: NDArray[np.int64]) -> Iterator[int]:
    """Yield the grey levels that fill solid areas. A soft edge of any width gives no histogram peak."""
    width = 2 * _NOISE_RADIUS + 1
    bands = np.convolve(histogram, np.ones(width, int), "same")
    levels = np.arange(_MIN_LABEL_GAP, 256 - _MIN_LABEL_GAP)
    peaks = levels[bands[levels] > 3 * np.maximum(bands[levels - width], bands[levels + width]) + 25]
    while len(peaks):
        band = np.arange(-_NOISE_RADIUS, _NOISE_RADIUS + 1) + peaks[bands[peaks].argmax()]
        level = int(band[histogram[band].argmax()])
        interior = _erode_mask((grey >= band[0]) & (grey <= band[-1]), 5)
        if 4 * np.count_nonzero(interior) > histogram[band].sum():
            yield level
        peaks = peaks[abs(peaks - level) > width]


def _erode_mask(mask: Mask, kernel_size: int) -> Mask:
    """Return the corners of the `kernel_size` squares that lie entirely within `mask`."""
    for _ in range(kernel_size - 1):
        mask = mask[1:, 1:] & mask[:-1, 1:] & mask[1:, :-1] & mask[:-1, :-1]
    return mask


def _select_dominant_channel(path: Path, levels: Levels, colour: str) -> Mask:
    levels = np.broadcast_to(levels, (*levels.shape[:2], 3))
    channel = _CHANNELS.index(colour)
    selected, others = levels[..., channel], [levels[..., index] for index in range(3) if index != channel]
    # The margin keeps JPEG noise on black, white or grey from being classified as a colour.
    mask: Mask = (selected > np.maximum(*others)) & (selected.astype(np.int16) - np.minimum(*others) > 32)
    if not mask.any() and (levels != levels[0, 0]).any():
        raise InvalidFileError(path, f"marks something, but not in {colour}, as the 'forged' setting expects")
    return mask


def _threshold_single_colour(path: Path, levels: Levels, brightest: Grey) -> Mask:
    marked: Mask = brightest > brightest.max() // 2
    hues = np.bincount((levels[marked] > brightest[marked][:, None] // 2) @ np.array([1, 2, 4]))
    # Compression leaves a few pixels of other hues along the edges.
    if hues.max() < 0.995 * hues.sum() or marked.all() or np.median(brightest[~marked]) > 16:
        raise InvalidFileError(
            path, "has several colours; set which colour is forged, such as 'forged: green'"
        )
    histogram = np.array(Image.fromarray(brightest).histogram())
    _check_plateaus(path, brightest, histogram, threshold=int(brightest.max()) // 2)
    return marked
