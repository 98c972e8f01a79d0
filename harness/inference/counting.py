"""Compute confusion counts from probability maps, at the protocol's `score.resolution`."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from harness.config.evaluation import EvaluationConfig
from harness.data.native import read_native_mask
from harness.data.subset import Subset
from harness.metrics.confusion import Counts, Map, Prediction, count_predictions


class ScoredMap(NamedTuple):
    """A probability map, and the probability from the detector's image-level head, if it has one."""

    probabilities: Map
    image_score: float | None = None


def count_maps(subset: Subset, maps: Iterable[ScoredMap], config: EvaluationConfig) -> Counts:
    """Count `maps`, one for each sample of `subset`. Each is resized to the resolution of `config`."""
    predictions = _pair_with_masks(subset, maps, config.resolution == "original")
    return count_predictions(predictions, config.sweep.list_thresholds())


def get_cache_key_suffix(subset: Subset, config: EvaluationConfig) -> list[str]:
    """Return what separates the cache key of these counts from that of release 0.1.0, if they differ.

    That release ignored image heads, and took the map's maximum after resizing. Only a subset with authentic
    images uses the image score.
    """
    return [] if all(cached.metadata.forged for cached in subset) else ["image head, or unresized maximum"]


def resize_probability_map(values: Map, shape: tuple[int, int]) -> Map:
    """Resize a probability map bilinearly to `shape`, (height, width). Return a new array in [0, 1]."""
    return np.asarray(Image.fromarray(values).resize(shape[::-1], Image.Resampling.BILINEAR)).clip(0, 1)


def _pair_with_masks(
    subset: Subset, maps: Iterable[ScoredMap], at_original_size: bool
) -> Iterator[Prediction]:
    for cached, (values, head_score) in zip(subset, maps, strict=True):
        mask = read_native_mask(cached) if at_original_size else cached.cache.masks[cached.row].view(bool)
        image_score = float(values.max()) if head_score is None else head_score
        if values.shape != mask.shape:
            values = resize_probability_map(values, mask.shape)
        name, is_forged = cached.sample.image.name, cached.metadata.forged
        yield Prediction(name, values, mask, is_forged, image_score, has_image_head=head_score is not None)
