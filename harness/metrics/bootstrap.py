"""Bootstrap intervals and a paired test, in which images that share a source photo are drawn together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from harness.utils.grouping import find_connected_groups

Values = NDArray[np.float64]

DRAWS = 2000
SIGNIFICANCE_LEVEL = 0.05
MIN_GROUPS = 1.5  # the effective sample size that any interval or test needs
TRUSTED_GROUPS = 10
_MAX_GROUPS = 2000  # more are pooled into this many, which bounds time and memory


@dataclass(frozen=True)
class Groups:
    """Each image's group label. One `seed` gives every detector the same draws, which pairs their scores."""

    labels: NDArray[np.intp]
    seed: int = 0
    count: int = 0  # of groups to draw from, where these images are only some of theirs

    @staticmethod
    def from_sources(sources: Sequence[Iterable[str]], forged: Sequence[bool], seed: int = 0) -> "Groups":
        """Group images that share one of their `sources`, separately for forged and authentic images.

        An authentic image links no forgeries, so that adding it changes none of their intervals.
        """
        labels = np.zeros(len(sources), np.intp)
        for is_forged in (True, False):
            members = {
                f"{row:012}": image_sources
                for row, image_sources in enumerate(sources)
                if forged[row] == is_forged
            }
            for label, group in enumerate(find_connected_groups(members)):
                labels[list(map(int, group))] = label
        return Groups(labels, seed)

    def select_population(self, selection: NDArray[np.bool_], offset: int = 0) -> "Groups":
        """Return the images in `selection` with draws of their own, from the seed plus `offset`."""
        labels = np.unique(self.labels[selection], return_inverse=True)[1] % _MAX_GROUPS
        return Groups(labels, self.seed + offset, int(labels.max(initial=0)) + 1)

    def select_subset(self, selection: NDArray[np.bool_]) -> "Groups":
        """Return the images in `selection`, within the draws of the whole set."""
        return Groups(self.labels[selection], self.seed, self.count)

    @cached_property
    def effective_size(self) -> float:
        """The effective sample size: the number of equal groups with the same total weight."""
        sizes = np.bincount(self.labels)
        return float(sizes.sum() ** 2 / (sizes**2).sum())

    def sum_draws(self, terms: Values) -> Values:
        """Sum the images' `terms`, (K, N), in each draw, to (K, DRAWS)."""
        present, labels = np.unique(self.labels, return_inverse=True)
        by_group = np.array([np.bincount(labels, row) for row in terms])
        return np.asarray(by_group @ _draw_group_counts(self.count, self.seed)[present])

    def get_draw_counts(self, draws: slice) -> Values:
        """Return how often each image occurs in the selected `draws`, as (N, draws)."""
        return _draw_group_counts(self.count, self.seed)[self.labels, draws]


@lru_cache(maxsize=8)
def _draw_group_counts(count: int, seed: int) -> Values:
    # NumPy promises never to change this generator's stream, so records from any version pair up.
    drawn = np.random.RandomState(seed % 2**32).randint(count, size=(DRAWS, count))
    cells = drawn * DRAWS + np.arange(DRAWS)[:, None]
    return np.bincount(cells.ravel(), minlength=count * DRAWS).reshape(count, DRAWS).astype(np.float64)


def compute_interval(
    value: float, draws: NDArray[np.floating], groups: float, lower_bound: float = 0
) -> tuple[float, float] | None:
    """Return the central 95% of `draws`, widened about `value` as Student's t widens a normal interval.

    Unwidened, it is far too narrow for the ten or twenty effective `groups` that test sets often have.
    """
    from scipy.special import ndtri, stdtrit

    defined = draws[~np.isnan(draws)]
    if groups < MIN_GROUPS or not len(defined):
        return None
    tail = 1 - SIGNIFICANCE_LEVEL / 2
    widening = np.sqrt(groups / (groups - 1)) * stdtrit(groups - 1, tail) / ndtri(tail)
    low, high = value + widening * (np.quantile(defined, [1 - tail, tail]) - value)
    return round(float(np.clip(low, lower_bound, value)), 6), round(float(np.clip(high, value, 1)), 6)


def compute_p_value(
    difference: float, draws: NDArray[np.floating], groups: float, seeds: Sequence[Sequence[float]]
) -> float:
    """Return the two-sided p-value of `difference`, given its `draws` and both rows' scores by seed."""
    from scipy.special import stdtr

    if groups < MIN_GROUPS or np.isnan(draws).all():
        return 1.0
    parts = [(float(np.nanvar(draws)) * groups / (groups - 1), groups - 1)]
    parts += [
        (float(np.var(scores, ddof=1)) / len(scores), len(scores) - 1) for scores in seeds if len(scores) > 1
    ]
    if not (variance := sum(part for part, _ in parts)):
        return float(difference == 0)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)  # Welch and Satterthwaite's
    return float(2 * stdtr(freedom, -abs(difference) / np.sqrt(variance)))


def apply_holm_correction(p_values: Sequence[float]) -> list[bool]:
    """Return which `p_values` are significant under Holm's procedure, at a familywise 5% level."""
    is_significant = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values, kind="stable").tolist()):
        if p_values[index] > SIGNIFICANCE_LEVEL / (len(p_values) - rank):
            break
        is_significant[index] = True
    return is_significant
