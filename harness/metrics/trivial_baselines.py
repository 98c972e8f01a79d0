"""Probability maps that ignore the image. A detector that does not beat them has learned nothing useful."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from harness.config.evaluation import TRIVIAL_BASELINE_LABELS
from harness.metrics.confusion import Map

Masks = Sequence[NDArray[np.uint8]]  # the training masks, each (H, W) and 1 where forged


def _flag_all_pixels(masks: Masks) -> Map:
    return np.ones((1, 1), np.float32)  # scoring resizes it


def _average_masks(masks: Masks) -> Map:
    return (sum(masks, np.zeros(masks[0].shape, np.int64)) / len(masks)).astype(np.float32)


TRIVIAL_BASELINES = dict(zip(TRIVIAL_BASELINE_LABELS, (_flag_all_pixels, _average_masks), strict=True))
FLAG_EVERYTHING = TRIVIAL_BASELINE_LABELS[0]  # the only one that needs no training data
