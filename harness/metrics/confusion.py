"""Confusion counts of probability maps at every threshold, from which all scores are derived."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.errors import HarnessError
from harness.utils.concurrency import map_in_threads
from harness.utils.filesystem import CorruptFileError, is_intact_archive, write_atomically

FIXED_THRESHOLD = 0.5
Map = NDArray[np.float32]  # (H, W) probabilities
Mask = NDArray[np.bool_]  # (H, W), true where forged

_MAX_CHUNK_PIXELS, _PIXELS_PER_TASK = 2**24, 2**19
_MIN_THREADED_PIXELS = 2**15  # smaller maps spend their time in Python, where the GIL serializes threads


@dataclass(frozen=True)
class Prediction:
    """One image's map and ground truth. `forged` can be true for a mask that resizing has emptied.

    `image_score`, in [0, 1], defaults to the maximum of `probabilities`. For a resized map, pass its maximum
    before resizing: interpolation lowers the maximum by an amount that depends on the image's resolution.
    `has_image_head` says that `image_score` is the detector's own image-level output instead.
    """

    name: str
    probabilities: Map
    mask: Mask
    forged: bool
    image_score: float | None = None
    has_image_head: bool = False


@dataclass(frozen=True)
class Counts:
    """One row per image. `thresholds` is the sweep, then the fixed threshold. Field names are stored."""

    thresholds: NDArray[np.float64]  # (T,)
    forged: NDArray[np.bool_]
    positives: NDArray[np.int64]
    negatives: NDArray[np.int64]
    tp: NDArray[np.int64]  # (N, T)
    fp: NDArray[np.int64]  # (N, T)
    auc: NDArray[np.float64]  # NaN where it is not defined
    ap: NDArray[np.float64]
    peak: NDArray[np.float32]  # the image score
    has_image_head: bool = False  # false if `peak` is the map's maximum, as in files that lack this field

    def select_rows(self, selection: NDArray[np.bool_]) -> "Counts":
        """Return the rows where `selection`, (N,), is true."""
        return replace(self, **{name: getattr(self, name)[selection] for name in _ROW_FIELDS})

    def select_forgeries(self) -> "Counts":
        return self.select_rows(self.forged)

    @property
    def has_both_classes(self) -> bool:
        return bool(self.forged.any() and not self.forged.all())

    @staticmethod
    def concatenate(parts: Sequence["Counts"]) -> "Counts":
        """Join the rows of `parts`, which share their thresholds and the origin of their image scores."""
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in _ROW_FIELDS
        }
        return replace(parts[0], **columns)

    def save(self, path: Path) -> None:
        with write_atomically(path) as partial_path:
            np.savez_compressed(partial_path, **vars(self))

    @staticmethod
    def load(path: Path) -> "Counts":
        if not is_intact_archive(path):
            raise CorruptFileError(path)
        with np.load(path) as arrays:
            counts = Counts(**arrays)
        return replace(counts, has_image_head=bool(counts.has_image_head))


_ROW_FIELDS = [field.name for field in fields(Counts) if field.name not in ("thresholds", "has_image_head")]


def count_predictions(predictions: Iterable[Prediction], sweep: Sequence[float]) -> Counts:
    """Count the pixels of each prediction above each threshold of `sweep`, and above 0.5."""
    thresholds = np.array([*sweep, FIXED_THRESHOLD])
    # Compared at the maps' precision: a float32 0.3 is not greater than the threshold 0.3.
    float32_thresholds = thresholds.astype(np.float32)
    rows = [row for chunk in _iterate_chunks(predictions) for row in _count_chunk(chunk, float32_thresholds)]
    *columns, has_image_head = (np.array(column) for column in zip(*rows, strict=True))
    if has_image_head.any() != has_image_head.all():
        raise HarnessError("the detector returned image_logits for only some images; return them for all")
    return Counts(
        thresholds, **dict(zip(_ROW_FIELDS, columns, strict=True)), has_image_head=bool(has_image_head.all())
    )


def _iterate_chunks(predictions: Iterable[Prediction]) -> Iterator[list[Prediction]]:
    """Yield lists of predictions with about `_MAX_CHUNK_PIXELS` pixels each, which bounds memory."""
    chunk, pixel_count = [], 0
    for prediction in predictions:
        chunk.append(prediction)
        if (pixel_count := pixel_count + prediction.mask.size) >= _MAX_CHUNK_PIXELS:
            yield chunk
            chunk, pixel_count = [], 0
    yield chunk


def _count_chunk(chunk: list[Prediction], thresholds: Map) -> list[tuple[object, ...]]:
    def count_part(part: list[Prediction]) -> list[tuple[object, ...]]:
        return [_count_prediction(prediction, thresholds) for prediction in part]

    if len(chunk) < 2 or chunk[0].mask.size < _MIN_THREADED_PIXELS:
        return count_part(chunk)
    step = max(1, _PIXELS_PER_TASK // chunk[0].mask.size)
    parts = (chunk[start : start + step] for start in range(0, len(chunk), step))
    return [row for rows in map_in_threads(count_part, parts) for row in rows]


def _count_prediction(prediction: Prediction, thresholds: Map) -> tuple[object, ...]:
    values, mask = prediction.probabilities, prediction.mask
    if values.shape != mask.shape:
        raise HarnessError(f"the map of {prediction.name} has shape {values.shape}, not {mask.shape}")
    maximum = values.max()
    if not (values.min() >= 0 and maximum <= 1):
        invalid_values = "NaN" if np.isnan(maximum) else "values outside 0 to 1"
        raise HarnessError(f"the map of {prediction.name} holds {invalid_values}")
    image_score = maximum if prediction.image_score is None else np.float32(prediction.image_score)
    if not 0 <= image_score <= 1:
        raise HarnessError(f"the image score of {prediction.name} is {image_score}; expected 0 to 1")
    ranked = RankedPixels(values, mask)
    return (
        prediction.forged,
        ranked.positives,
        ranked.negatives,
        *ranked.count_positives(thresholds),
        *ranked.compute_auc_and_ap(),
        image_score,
        prediction.has_image_head,
    )


class RankedPixels:
    """Probabilities in ascending order, with authentic pixels first among equal values.

    Floats from 0 to 1 sort as their bits do, and leave a bit free for the label: one sort ranks both classes.
    """

    def __init__(self, values: Map, forged: Mask) -> None:
        self.keys = _to_sort_keys(values)
        self.keys |= forged.ravel()
        self.keys.sort()
        self.positive_indices = np.flatnonzero(
            (self.keys.astype(np.uint8) & 1).view(bool)
        )  # of the forged pixels
        self.positives, self.negatives = (
            len(self.positive_indices),
            len(self.keys) - len(self.positive_indices),
        )

    def count_positives(self, thresholds: Map) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the true and the false positives at each of `thresholds`."""
        ends = self.keys.searchsorted(_to_sort_keys(thresholds) | 1, "right")
        forged = self.positives - self.positive_indices.searchsorted(ends)
        return forged, len(self.keys) - ends - forged

    def compute_auc_and_ap(self) -> tuple[float, float]:
        """Return the exact ROC AUC and average precision, with ties; NaN where one is undefined."""
        if not self.positives:
            return np.nan, np.nan
        forged = self.keys[self.positive_indices]
        starts = np.flatnonzero(np.r_[True, forged[1:] != forged[:-1]])
        levels, weights, indices = (
            forged[starts] - 1,
            np.diff(starts, append=len(forged)),
            self.positive_indices[starts],
        )
        lower = indices.copy()  # how many values of either class are below each level
        tied = np.flatnonzero(self.keys[indices - 1] == levels)
        lower[tied] = self.keys.searchsorted(levels[tied])
        precision = (
            float((weights * (self.positives - starts) / (len(self.keys) - lower)).sum()) / self.positives
        )
        if not self.negatives:
            return np.nan, precision
        twice_wins = int(weights @ (indices + lower - 2 * starts))
        return twice_wins / (2 * self.positives * self.negatives), precision


def _to_sort_keys(values: Map) -> NDArray[np.uint32]:
    """Return the bits of `values`, shifted to free the label bit. This also drops the sign of −0."""
    return values.astype(np.float32, casting="safe", copy=False).view(np.uint32).ravel() << np.uint32(1)
