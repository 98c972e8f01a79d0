"""Regions whose JPEG grid differs from the image's, by counts of DCT zeros. It needs no training."""

import io
import math
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dct
from scipy.special import bdtrc
from torch import Tensor

from harness import Detector
from harness.nn import compute_score_logits

Pixels = NDArray[np.uint8]
Votes = NDArray[np.int8]

BLOCK_SIZE, GRID_COUNT = 8, 64
BORDER = BLOCK_SIZE - 1
NO_VOTE = -1
LINK_DISTANCE = 9
DCT_MATRIX = dct(np.eye(BLOCK_SIZE), axis=0, norm="ortho")
ZERO_THRESHOLD = 0.5 - 1e-9  # some coefficients are exactly 0.5, and rounding must not decide those
STRIP_HEIGHT = 64  # bounds the memory of the row transforms


def compute_luminance(image: Pixels) -> Pixels:
    thousandths = image @ np.array([299, 587, 114], np.int32)
    return np.asarray((thousandths + 500) // 1000, np.uint8)


def count_zeros(luminance: Pixels) -> Pixels:
    """Return the number of zero AC coefficients of the block at each offset, (H − 7, W − 7)."""
    counts = np.empty((luminance.shape[0] - BORDER, luminance.shape[1] - BORDER), np.uint8)
    for top in range(0, len(counts), STRIP_HEIGHT):
        strip = luminance[top : top + STRIP_HEIGHT + BORDER]
        row_transforms = DCT_MATRIX @ sliding_window_view(strip, counts.shape[1], axis=1).astype(np.float64)
        for row in range(len(strip) - BORDER):
            coefficients = DCT_MATRIX @ row_transforms[row : row + BLOCK_SIZE].reshape(BLOCK_SIZE, -1)
            is_zero = np.abs(coefficients, out=coefficients).reshape(GRID_COUNT, -1)[1:] < ZERO_THRESHOLD
            is_zero.view(np.uint8).sum(axis=0, dtype=np.uint8, out=counts[top + row])
    return counts


def compute_window_maxima(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Return the maximum of each `height`×`width` window that lies within `values`."""
    maxima = cv2.dilate(values, np.ones((height, width), np.uint8), anchor=(0, 0))
    return maxima[: values.shape[0] - height + 1, : values.shape[1] - width + 1]


def compute_votes(image: Pixels) -> Votes:
    """Return the grid that each pixel votes for, as 8 × row + column of its origin, or NO_VOTE."""
    luminance = compute_luminance(image)
    votes = np.full(luminance.shape, NO_VOTE, np.int8)
    if min(votes.shape) <= 2 * BORDER:
        return votes
    counts = count_zeros(luminance).astype(np.uint16)
    rows, columns = (np.arange(length, dtype=np.uint16) % BLOCK_SIZE for length in counts.shape)
    grids = BLOCK_SIZE * rows[:, None] + columns
    is_textured = compute_window_maxima(np.diff(luminance, axis=0), BORDER, BLOCK_SIZE) > 0
    is_textured &= compute_window_maxima(np.diff(luminance, axis=1), BLOCK_SIZE, BORDER) > 0
    # Keys order blocks by count, then by grid in either direction. The two maxima agree unless counts tie.
    ascending, descending = (
        compute_window_maxima((counts * GRID_COUNT + order) * 2 + is_textured, BLOCK_SIZE, BLOCK_SIZE)
        for order in (grids, GRID_COUNT - 1 - grids)
    )
    winners = ascending // 2 % GRID_COUNT
    is_valid = (winners + descending // 2 % GRID_COUNT == GRID_COUNT - 1) & (ascending % 2 == 1)
    votes[BORDER:-BORDER, BORDER:-BORDER] = np.where(is_valid, winners.astype(np.int8), NO_VOTE)
    return votes


def compute_false_alarms(vote_count: int, area: int, image_area: int) -> float:
    """Return the expected number of regions with `vote_count` equal votes in `area` pixels, by chance."""
    tail_probability = bdtrc(vote_count // GRID_COUNT - 1, area // GRID_COUNT, 1 / GRID_COUNT)
    return float(GRID_COUNT * image_area) ** 2 * float(tail_probability)


def find_main_grid(votes: Votes) -> int | None:
    vote_counts = np.bincount(votes[votes != NO_VOTE], minlength=GRID_COUNT)
    is_significant = compute_false_alarms(int(vote_counts.max()), votes.size, votes.size) < 1
    return int(vote_counts.argmax()) if is_significant else None


def find_regions(votes: Votes, grids: Iterable[int]) -> Pixels:
    """Return the closed mask of the significant groups of nearby pixels that vote for one of `grids`."""
    mask = np.zeros(votes.shape, np.uint8)
    min_vote_count = GRID_COUNT * 2 * math.log(GRID_COUNT * votes.size, GRID_COUNT)
    for grid in grids:
        is_voter = votes == grid
        if len(voters := np.flatnonzero(is_voter)) < min_vote_count:
            continue
        # Two squares of this size touch if their centers are at most LINK_DISTANCE apart on both axes.
        squares = cv2.dilate(is_voter.view(np.uint8), np.ones((LINK_DISTANCE, LINK_DISTANCE), np.uint8))
        labels = cv2.connectedComponents(squares, connectivity=8)[1].ravel()[voters].astype(np.intp)
        for label in np.flatnonzero(np.bincount(labels) >= min_vote_count):
            rows, columns = np.divmod(voters[labels == label], votes.shape[1])
            box_area = int((np.ptp(rows) + 1) * (np.ptp(columns) + 1))
            if compute_false_alarms(len(rows), box_area, votes.size) < 1:
                mask[rows, columns] = 1
    square = np.ones((2 * LINK_DISTANCE + 1, 2 * LINK_DISTANCE + 1), np.uint8)
    return np.asarray(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, square), np.uint8)


class Zero(Detector):
    title = "ZERO"
    version = 1
    inference_mode = "native"
    paper = "Nikoukhah et al., ZERO: a Local JPEG Grid Origin Detector Based on the Number of DCT Zeros, 2021"
    fidelity = "complete description"
    departures = "Regions with no JPEG grid are detected only with the option missing_grids."

    def __init__(self, missing_grids: bool = False) -> None:
        super().__init__()
        self.missing_grids = missing_grids

    def forward(self, images: Tensor) -> Tensor:
        return compute_score_logits(self.compute_mask, images)

    def compute_mask(self, image: Pixels) -> Pixels:
        votes = compute_votes(image)
        main_grid = find_main_grid(votes)
        mask = find_regions(votes, (grid for grid in range(GRID_COUNT) if grid != main_grid))
        if self.missing_grids and main_grid is not None:
            # A light compression imposes the grid (0, 0) only where no stronger grid exists.
            Image.fromarray(image).save(stream := io.BytesIO(), "JPEG", quality=99, subsampling="4:4:4")
            new_votes = compute_votes(np.asarray(Image.open(stream)))
            new_votes[votes == main_grid] = NO_VOTE
            mask |= find_regions(new_votes, [0])
        return mask
