"""Windows whose noise-residual co-occurrences are outliers within the image. It needs no training."""

import math
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from harness import Detector
from harness.nn import compute_score_logits

Floats = NDArray[np.float64]
Gray = NDArray[np.int32]  # in thousandths of an 8-bit level, so that every comparison is exact

GRAY_WEIGHTS = np.array([299, 587, 114], np.int32)
RESIDUAL_THRESHOLD = 3 / 256 * 255_000  # half of the quantization step, 6/256
DARK_LEVEL, BRIGHT_LEVEL = 6_000, 252_000
BORDER, CODE_COUNT = 4, 25
MAX_SMALL_IMAGE_AREA, WINDOW_STRIDES = 20_000, 16
MIN_UNSATURATED_FRACTION = 0.85
COMPONENT_COUNT, MIN_COMPONENT_VARIANCE = 25, 1e-12
OUTLIER_LOG_DENSITY, INITIAL_OUTLIER_WEIGHT = -42, 0.01
START_COUNT, MAX_ITERATIONS, MIN_RELATIVE_GAIN = 30, 100, 1e-5
# The ridge keeps a singular covariance invertible. The trace of its inverse then exceeds the maximum.
RIDGE, MAX_PRECISION_TRACE = 1e-10, 1e8


def create_code_table() -> NDArray[np.uint8]:
    """Map the 81 runs of four values in {−1, 0, 1} to 25 codes, merging reversed and negated runs."""
    runs = np.array(list(product(range(3), repeat=4)))
    indices = [variant @ [27, 9, 3, 1] for run in (runs, 2 - runs) for variant in (run, run[:, ::-1])]
    return np.asarray(np.unique(np.min(indices, axis=0), return_inverse=True)[1], np.uint8)


CODE_TABLE = create_code_table()


def compute_codes(gray: Gray) -> list[NDArray[np.uint8]]:
    """Return the codes along and across the rows of the horizontal residual, each (H − 8, W − 8)."""
    residuals = np.diff(gray, 3, axis=1)  # the filter (1, −3, 3, −1), up to a sign that the codes merge
    levels = (residuals > -RESIDUAL_THRESHOLD).astype(np.uint8) + (residuals >= RESIDUAL_THRESHOLD)
    height, width = (length - 2 * BORDER for length in gray.shape)
    codes = []
    for corners in ([(BORDER, 1 + step) for step in range(4)], [(2 + step, 3) for step in range(4)]):
        first, second, third, fourth = (levels[top:, left:][:height, :width] for top, left in corners)
        codes.append(CODE_TABLE[27 * first + 9 * second + 3 * third + fourth])
    return codes


def find_saturated_pixels(gray: Gray) -> NDArray[np.bool_]:
    saturated = np.zeros(gray.shape, bool)
    for is_extreme, radius in [(gray < DARK_LEVEL, 3), (gray > BRIGHT_LEVEL, 2)]:
        disc = np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= radius
        saturated |= cv2.morphologyEx(is_extreme.view(np.uint8), cv2.MORPH_OPEN, disc.view(np.uint8)) > 0
    return cv2.dilate(saturated.view(np.uint8), np.ones((9, 9), np.uint8)) > 0


def compute_features(gray: Gray, stride: int) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the features of the valid windows, (N, 50), and the validity of all, (rows, columns)."""
    is_unsaturated = ~find_saturated_pixels(gray)[BORDER:-BORDER, BORDER:-BORDER]
    row_count, column_count = (length // stride for length in is_unsaturated.shape)
    is_unsaturated[row_count * stride :] = is_unsaturated[:, column_count * stride :] = False
    rows, columns = (np.arange(length) // stride for length in is_unsaturated.shape)
    # A window is 16×16 cells of `stride` pixels, so its histogram is a box sum of theirs.
    first_bins = ((rows[:, None] * column_count + columns) * CODE_COUNT)[is_unsaturated]
    bin_count = row_count * column_count * CODE_COUNT
    cell_counts = [
        sum(
            np.bincount(first_bins + codes[is_unsaturated], minlength=bin_count)
            for codes in (first, second.T)
        )
        for first, second in zip(compute_codes(gray), compute_codes(gray.T), strict=True)
    ]
    cells = np.concatenate([np.reshape(counts, (row_count, column_count, -1)) for counts in cell_counts], 2)
    sums = np.pad(cells.cumsum(0).cumsum(1), [(1, 0), (1, 0), (0, 0)])
    sums = sums[WINDOW_STRIDES:] - sums[:-WINDOW_STRIDES]
    counts = sums[:, WINDOW_STRIDES:] - sums[:, :-WINDOW_STRIDES]
    pixel_counts = counts.sum(axis=2) // 4
    is_valid = pixel_counts >= MIN_UNSATURATED_FRACTION * (WINDOW_STRIDES * stride) ** 2
    return np.sqrt(counts[is_valid] / pixel_counts[is_valid, None]), is_valid


def whiten_features(features: Floats) -> Floats | None:
    """Return the first 25 principal components with unit variance; None if the features span fewer."""
    if len(features) <= COMPONENT_COUNT:
        return None
    variances, axes = np.linalg.eigh(np.cov(features.T, bias=True))
    if variances[-COMPONENT_COUNT] < MIN_COMPONENT_VARIANCE:
        return None
    projection = axes[:, -COMPONENT_COUNT:] / np.sqrt(variances[-COMPONENT_COUNT:])
    return np.asarray((features - features.mean(axis=0)) @ projection)


def fit_mixture(points: Floats) -> Floats | None:
    """Fit a Gaussian-uniform mixture by EM, and return the squared Mahalanobis distances of `points`.

    The start with the highest likelihood wins; None if all become singular. The distances and the moments
    are both linear in the monomials of (1, point), so one matrix product serves all unfinished starts.
    """
    point_count, dimension = points.shape
    rows, columns = np.triu_indices(dimension + 1)
    extended = np.vstack([np.ones(point_count), points.T])
    monomials = np.empty((len(rows), point_count))
    for monomial, row, column in zip(monomials, rows, columns, strict=True):
        np.multiply(extended[row], extended[column], out=monomial)

    means = points[np.random.RandomState(0).randint(point_count, size=START_COUNT)]  # a fixed stream
    covariances = np.tile(np.diag(points.var(axis=0)), (START_COUNT, 1, 1))
    outlier_weights = np.full(START_COUNT, INITIAL_OUTLIER_WEIGHT)
    previous_likelihoods = np.full(START_COUNT, -np.inf)
    best_likelihood, best_distances = -np.inf, None
    for iteration in range(MAX_ITERATIONS + 1):
        precisions = np.linalg.inv(covariances)
        is_regular = np.abs(precisions.trace(axis1=1, axis2=2)) < MAX_PRECISION_TRACE
        means, precisions, outlier_weights, previous_likelihoods = (
            values[is_regular] for values in (means, precisions, outlier_weights, previous_likelihoods)
        )
        centering = np.dstack([-means, np.broadcast_to(np.eye(dimension), precisions.shape)])
        quadratic_forms = centering.mT @ precisions @ centering
        distances = (quadratic_forms[:, rows, columns] * np.where(rows == columns, 1, 2)) @ monomials
        log_normalizers = (dimension * math.log(2 * math.pi) - np.linalg.slogdet(precisions)[1]) / 2
        inlier_densities = np.exp((np.log1p(-outlier_weights) - log_normalizers)[:, None] - distances / 2)
        outlier_densities = outlier_weights[:, None] * math.exp(OUTLIER_LOG_DENSITY)
        densities = inlier_densities + outlier_densities
        likelihoods = np.log(densities).sum(axis=1)

        is_finished = likelihoods - previous_likelihoods < MIN_RELATIVE_GAIN * np.abs(likelihoods)
        is_finished |= iteration == MAX_ITERATIONS
        for start in np.flatnonzero(is_finished):
            if likelihoods[start] > best_likelihood:
                best_likelihood, best_distances = likelihoods[start], distances[start].copy()
        if not (is_active := ~is_finished).any():
            break

        previous_likelihoods = likelihoods[is_active]
        sums = (inlier_densities / densities)[is_active] @ monomials.T
        moments = np.empty((len(sums), dimension + 1, dimension + 1))
        moments[:, rows, columns] = moments[:, columns, rows] = sums / sums[:, :1]
        means = moments[:, 0, 1:]
        covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None] + RIDGE * np.eye(dimension)
        outlier_weights = np.maximum(1 - sums[:, 0] / point_count, np.finfo(float).eps)
    return best_distances


def compute_scores(image: NDArray[np.uint8]) -> Floats:
    """Return the min-max scaled distance of the window nearest to each pixel, or zeros without a fit."""
    shape = image.shape[:2]
    stride = 4 if math.prod(shape) <= MAX_SMALL_IMAGE_AREA else 8
    window_size = WINDOW_STRIDES * stride
    if min(shape) < window_size + 2 * BORDER:
        return np.zeros(shape)
    features, is_valid = compute_features(image @ GRAY_WEIGHTS, stride)
    points = whiten_features(features)
    distances = None if points is None else fit_mixture(points)
    if distances is None or np.allclose(distances, distances[0]):
        return np.zeros(shape)
    scores = np.zeros(is_valid.shape)
    scores[is_valid] = (distances - distances.min()) / np.ptp(distances)
    offset = BORDER + (window_size - stride) // 2
    rows, columns = ((np.arange(length) - offset) // stride for length in shape)
    return scores.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")


class Splicebuster(Detector):
    title = "Splicebuster"
    version = 1
    inference_mode = "native"
    paper = "Cozzolino, Poggi and Verdoliva, Splicebuster: A New Blind Image Splicing Detector, 2015"
    fidelity = "complete description"
    departures = "EM starts from a fixed seed, and a start that becomes singular is discarded."

    def forward(self, images: Tensor) -> Tensor:
        return compute_score_logits(compute_scores, images)
