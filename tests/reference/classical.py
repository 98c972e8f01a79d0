"""Literal, slow implementations of the training-free detectors. They share no code with them."""

import io
import math
from fractions import Fraction
from itertools import product

import numpy as np
from PIL import Image
from scipy import ndimage, sparse, spatial, stats
from scipy.fft import dctn
from skimage.morphology import disk
from sklearn.decomposition import PCA

ZIGZAG = [(0, 0), (0, 1), (1, 0), (2, 0), (1, 1), (0, 2), (0, 3), (1, 2), (2, 1), (3, 0)]


def compute_ela_scores(image):
    Image.fromarray(image).save(stream := io.BytesIO(), "JPEG", quality=90)
    errors = np.abs(image.astype(float) - np.asarray(Image.open(stream))).max(axis=2)
    means = ndimage.uniform_filter(errors, 9)
    return means / means.max()


def estimate_dq_period(histogram):
    n, mode = len(histogram), int(np.argmax(histogram))
    comb_period, best_mean = 1, -1
    for period in (period for period in range(1, n) if period < (n - 1) / 20):
        mean = np.mean([histogram[k] for k in range(n) if (k - mode) % period == 0])
        if mean > best_mean:
            comb_period, best_mean = period, mean
    spectrum = [
        abs(sum(histogram * np.exp(-2j * np.pi * f * np.arange(n) / n))) for f in range(-1, n // 2 + 2)
    ]
    maxima = [f for f in range(n // 2 + 1) if spectrum[f + 1] > max(spectrum[f], spectrum[f + 2]) - 1e-9]
    peaks = []
    for f in sorted(maxima, key=lambda f: -spectrum[f + 1]):
        if all(abs(f - peak) >= 10 for peak in peaks):
            peaks.append(f)
    return min(comb_period, round(n / sorted(peaks[:4])[1]) if len(peaks) > 1 else 1)


def compute_dq_block_scores(blocks):
    """Score each of `blocks`, (rows, columns, 8, 8)."""
    scores = np.zeros(blocks.shape[:2])
    for frequency in ZIGZAG:
        values = blocks[:, :, *frequency]
        low, high = values.min(), values.max()
        counts = {k: np.count_nonzero(values == k) for k in range(low, high + 1)}
        if len(counts) < 3 or (p := estimate_dq_period(np.array([*counts.values()][1:-1]))) == 1:
            continue
        for index, k in np.ndenumerate(values):
            if low < k < high:
                u = counts[k] / sum(counts.get(j, 0) for j in range(k - 1, k - 1 + p))
                scores[index] += (1 / p) / (1 / p + u) / len(ZIGZAG)
    return scores


def compute_zero_votes(image):
    luminance = np.floor(image @ [0.299, 0.587, 0.114] + 0.5 + 1e-9)
    height, width = luminance.shape
    blocks = {(y, x): luminance[y : y + 8, x : x + 8] for y, x in np.ndindex(height - 7, width - 7)}
    counts = {
        corner: np.count_nonzero(np.abs(dctn(block, norm="ortho")).round(8).ravel()[1:] < 0.5)
        for corner, block in blocks.items()
    }
    votes = np.full((height, width), -1)
    for y, x in product(range(7, height - 7), range(7, width - 7)):
        *_, second, best = sorted(product(range(y - 7, y + 1), range(x - 7, x + 1)), key=counts.get)
        block = blocks[best]
        if counts[best] > counts[second] and (block != block[:1]).any() and (block != block[:, :1]).any():
            votes[y, x] = best[0] % 8 * 8 + best[1] % 8
    return votes


def compute_zero_false_alarms(vote_count, area, image_area):
    n, p = area // 64, Fraction(1, 64)
    tail = sum(math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(vote_count // 64, n + 1))
    return (64 * image_area) ** 2 * tail


def find_zero_regions(votes, grids):
    mask = np.zeros(votes.shape, bool)
    for grid in grids:
        voters = np.argwhere(votes == grid)
        tree = spatial.KDTree(voters)
        links = tree.sparse_distance_matrix(tree, 9, p=np.inf)
        group_count, labels = sparse.csgraph.connected_components(links)
        for group in (voters[labels == label] for label in range(group_count)):
            area = int(np.prod(group.max(axis=0) - group.min(axis=0) + 1))
            mask[*group.T] |= compute_zero_false_alarms(len(group), area, votes.size) < 1
    return ndimage.minimum_filter(ndimage.maximum_filter(mask, 19, mode="nearest"), 19, mode="nearest")


def compute_splicebuster_features(image, size, stride):
    """Return the features of each valid window, by the pixel coordinates of its top left corner."""
    gray = image @ [0.299, 0.587, 0.114] / 255
    runs = product((-1, 0, 1), repeat=4)
    classes = {run: min(tuple(s * v for v in r) for s in (1, -1) for r in (run, run[::-1])) for run in runs}
    codes = {run: sorted(set(classes.values())).index(merged) for run, merged in classes.items()}
    code_maps = []
    for plane in (gray, gray.T):
        residuals = ndimage.correlate1d(plane, [1, -3, 3, -1], axis=1, origin=-1) / (6 / 256)
        levels = (np.sign(residuals) * np.floor(np.abs(residuals) + 0.5)).clip(-1, 1).astype(int)
        along, across = np.zeros((2, *plane.shape), int)
        for y, x in product(*(range(4, length - 4) for length in plane.shape)):
            along[y, x] = codes[tuple(levels[y, x - 2 : x + 2].tolist())]
            across[y, x] = codes[tuple(levels[y - 2 : y + 2, x].tolist())]
        code_maps += [along, across] if plane is gray else [along.T, across.T]
    dark = ndimage.grey_opening(gray < 6 / 255 - 1e-9, footprint=disk(3), mode="nearest")
    bright = ndimage.grey_opening(gray > 252 / 255 + 1e-9, footprint=disk(2), mode="nearest")
    is_unsaturated = ~ndimage.binary_dilation(dark | bright, np.ones((9, 9)))
    features = {}
    for y, x in product(*(range(4, length - 4 - size + 1, stride) for length in gray.shape)):
        window = np.s_[y : y + size, x : x + size]
        if (kept := is_unsaturated[window]).mean() >= 0.85:
            h = [np.bincount(code_map[window][kept], minlength=25) / kept.sum() for code_map in code_maps]
            features[y, x] = np.sqrt(np.concatenate([h[0] + h[2], h[1] + h[3]]))
    return features


def compute_splicebuster_distances(features, start_indices):
    points = PCA(25, whiten=True, svd_solver="full").fit_transform(features)
    points /= points.std(axis=0)
    fits = []
    for start_index in start_indices:
        mean, covariance, weight, previous = points[start_index], np.diag(points.var(axis=0)), 0.01, -np.inf
        for iteration in range(101):
            if np.linalg.eigvalsh(covariance)[0] < 1e-8:
                break
            inlier = (1 - weight) * stats.multivariate_normal(mean, covariance).pdf(points)
            density = inlier + weight * math.exp(-42)
            likelihood = np.log(density).sum()
            if likelihood - previous < 1e-5 * abs(likelihood) or iteration == 100:
                differences = points - mean
                fits.append((likelihood, (differences @ np.linalg.inv(covariance) * differences).sum(axis=1)))
                break
            responsibilities, previous = inlier / density, likelihood
            mean = np.average(points, axis=0, weights=responsibilities)
            covariance = np.cov(points.T, aweights=responsibilities, bias=True)
            weight = 1 - responsibilities.mean()
    return max(fits, key=lambda fit: fit[0])[1]
