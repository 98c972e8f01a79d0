"""Image-level detection metrics: how well one score per image separates forged from authentic images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.metrics.bootstrap import DRAWS, Groups, Values
from harness.metrics.confusion import Counts, Map, RankedPixels

_AUC_CHUNK = 100  # draws at a time


class Estimate(NamedTuple):
    """A metric's `value` on `image_count` images, with its bootstrap `draws` and effective sample size."""

    metric: str
    value: float
    image_count: int
    groups: float = 0
    draws: NDArray[np.float32] | None = None


def count_images(counts: Counts) -> Counts:
    """Return `counts` as if each image were one pixel, whose probability is the image score."""
    is_flagged = counts.peak[:, None] > counts.thresholds.astype(np.float32)
    positives = counts.forged.astype(np.int64)
    return replace(
        counts,
        positives=positives,
        negatives=1 - positives,
        tp=is_flagged * positives[:, None],
        fp=is_flagged * (1 - positives[:, None]),
    )


@dataclass(frozen=True)
class ImageScores:
    """The image scores of both classes, neither empty. `class_groups` resamples each class separately."""

    forged: Map
    authentic: Map
    class_groups: tuple[Groups, Groups] | None

    def compute_auc(self) -> Estimate:
        scores = np.r_[self.forged, self.authentic]
        auc, _ = RankedPixels(scores, np.arange(len(scores)) < len(self.forged)).compute_auc_and_ap()
        if not self.class_groups:
            return Estimate("image-auc", auc, len(scores))
        order = np.argsort(self.authentic)
        below = self.authentic[order].searchsorted(self.forged, "left")
        not_above = self.authentic[order].searchsorted(self.forged, "right")
        draws = []
        for start in range(0, DRAWS, _AUC_CHUNK):
            forged_weights, authentic_weights = (
                groups.get_draw_counts(slice(start, start + _AUC_CHUNK)) for groups in self.class_groups
            )
            running = np.pad(authentic_weights[order].cumsum(axis=0), ((1, 0), (0, 0)))
            wins = (forged_weights * (running[below] + running[not_above])).sum(axis=0) / 2
            with np.errstate(invalid="ignore"):  # a draw may miss all forgeries of a breakdown
                draws.append(wins / (forged_weights.sum(axis=0) * running[-1]))
        sample_size = min(groups.effective_size for groups in self.class_groups)
        return Estimate("image-auc", auc, len(scores), sample_size, np.concatenate(draws, dtype=np.float32))

    def compute_at_threshold(self, threshold: float) -> Iterator[Estimate]:
        """Yield F1, sensitivity, specificity and accuracy. A score above `threshold` means forged."""
        classes = (self.forged, self.authentic)
        confusion: list[Values] = []  # tp, fn, fp and tn: the observed count, then that of each draw
        for index, scores in enumerate(classes):
            is_flagged = scores > np.float32(threshold)
            terms = np.array([is_flagged, ~is_flagged], np.float64)
            draws = [self.class_groups[index].sum_draws(terms)] if self.class_groups else []
            confusion.extend(np.hstack([terms.sum(axis=1, keepdims=True), *draws]))
        tp, fn, fp, tn = confusion
        tp[tp + fn == 0] = np.nan  # a draw may miss all forgeries of a breakdown
        for metric, values, class_indices in (
            ("image-f1", 2 * tp / (2 * tp + fp + fn), (0, 1)),
            ("image-sensitivity", tp / (tp + fn), (0,)),
            ("image-specificity", tn / (tn + fp), (1,)),
            ("image-accuracy", (tp + tn) / (tp + fn + fp + tn), (0, 1)),
        ):
            estimate = Estimate(metric, float(values[0]), sum(len(classes[index]) for index in class_indices))
            if self.class_groups:
                sample_size = min(self.class_groups[index].effective_size for index in class_indices)
                estimate = estimate._replace(groups=sample_size, draws=values[1:].astype(np.float32))
            yield estimate
