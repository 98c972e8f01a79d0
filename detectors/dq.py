"""Blocks that lack the periodic DCT histograms of double JPEG quantization. It needs no training."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.signal import find_peaks
from torch import Tensor

from harness import Detector
from harness.nn import compute_score_logits

Integers = NDArray[np.int64]

BLOCK_SIZE = 8
FREQUENCIES = [(row, column) for row in range(4) for column in range(4 - row)]  # the first 10 in zigzag order
MIN_PERIOD_COUNT = 20
PEAK_DISTANCE, PEAK_COUNT = 10, 4
MIN_RISE = 5  # in standard deviations


def estimate_period(histogram: Integers) -> int:
    """Return the smaller of two estimates: from a comb through the mode, and from the spectrum's peaks."""
    periods = range(1, math.ceil((len(histogram) - 1) / MIN_PERIOD_COUNT))
    if len(periods) < 2:
        return 1
    mode = histogram.argmax()
    comb_period = max(periods, key=lambda period: histogram[mode % period :: period].mean())
    spectrum = np.abs(np.fft.rfft(histogram))
    # The spectrum is symmetric about both ends, so either can be a peak. DC always is the highest.
    peaks = find_peaks(np.pad(spectrum, 1, constant_values=-1), distance=PEAK_DISTANCE)[0] - 1
    highest_peaks = np.sort(peaks[np.argsort(-spectrum[peaks], kind="stable")[:PEAK_COUNT]])
    if len(highest_peaks) < 2:
        return 1
    return min(comb_period, round(len(histogram) / int(highest_peaks[1])))


def compute_posteriors(coefficients: Integers) -> NDArray[np.float64]:
    """Return the probability that each block is forged, given its coefficient of one frequency."""
    bins = coefficients - coefficients.min()
    histogram = np.bincount(bins.ravel())
    posteriors = np.zeros(len(histogram))
    if (period := estimate_period(histogram[1:-1])) > 1:
        period_sums = np.convolve(histogram, np.ones(period))[period - 1 :]  # of the bins from each index
        authentic_likelihoods = histogram[1:-1] / np.maximum(period_sums[:-2], 1)
        posteriors[1:-1] = 1 / (1 + period * authentic_likelihoods)
    return posteriors[bins]


def is_quantized(coefficients: Integers) -> bool:
    """Return whether the histogram of AC magnitudes rises anywhere. Without quantization it only falls."""
    counts = np.bincount(np.abs(coefficients).ravel())[1:]
    return bool((np.diff(counts) > MIN_RISE * np.sqrt(counts[1:] + counts[:-1])).any())


def compute_scores(
    image: NDArray[np.uint8], coefficients: NDArray[np.float32], table: NDArray[np.float32]
) -> NDArray[np.float64]:
    planes = [
        coefficients[0, row::BLOCK_SIZE, column::BLOCK_SIZE].astype(np.int64) for row, column in FREQUENCIES
    ]
    if (table == 1).all() and not any(map(is_quantized, planes[1:])):  # never compressed below quality 100
        return np.zeros(image.shape[:2])
    scores: NDArray[np.float64] = np.mean([compute_posteriors(plane) for plane in planes], axis=0)
    return scores.repeat(BLOCK_SIZE, 0).repeat(BLOCK_SIZE, 1)[: image.shape[0], : image.shape[1]]


class DQ(Detector):
    title = "DQ"
    version = 1
    inference_mode = "native"
    paper = (
        "Lin, He, Tang and Tang, Fast, Automatic and Fine-Grained Tampered JPEG Image Detection via DCT "
        "Coefficient Analysis, 2009"
    )
    fidelity = "reconstruction"
    departures = "It uses only the luminance, and returns 0 for an image with no trace of JPEG quantization."

    def forward(self, images: Tensor, *, jpeg_coefficients: Tensor, quantization_tables: Tensor) -> Tensor:
        return compute_score_logits(compute_scores, images, jpeg_coefficients, quantization_tables)
