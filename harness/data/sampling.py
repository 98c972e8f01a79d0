"""Which training samples an epoch holds, and in which order."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from harness.data.subset import MixtureComponent, Subset


def count_epoch_samples(subset: Subset, samples_per_epoch: int | None) -> int:
    return samples_per_epoch or len(subset)


def draw_epoch_order(
    subset: Subset, samples_per_epoch: int | None, seed: int, epoch: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Return the indices into `subset` of the samples of `epoch`, which counts from 1. They may repeat.

    Each component of the mixture is traversed in successive shuffles that continue across epochs, so none of
    its samples repeats before all have been drawn. `rng` is the epoch's generator; exactly one permutation is
    drawn from it.
    """
    epoch_size = count_epoch_samples(subset, samples_per_epoch)
    order = rng.permutation(epoch_size)
    if not subset.mixture and epoch_size == len(subset):
        return order
    components = subset.mixture or (MixtureComponent(len(subset), Fraction(1)),)
    weights = [component.weight for component in components]
    starts, stops = (apportion_samples(count * epoch_size, weights) for count in (epoch - 1, epoch))
    indices, offset = [], 0
    for index, ((size, _), start, stop) in enumerate(zip(components, starts, stops, strict=True)):
        for shuffle in range(start // size, -(-stop // size)):
            # The 0 is no epoch's number, which separates these generators from those of the epochs.
            permutation = np.random.default_rng([seed, 0, index + 1, shuffle]).permutation(size)
            indices.append(offset + permutation[max(start - shuffle * size, 0) : stop - shuffle * size])
        offset += size
    return np.concatenate(indices)[order]


def apportion_samples(total: int, weights: Sequence[Fraction]) -> list[int]:
    """Divide `total` in proportion to `weights`, exactly if every share is an integer.

    No count decreases as `total` grows, which the largest-remainder method does not guarantee. An epoch's
    quotas are differences of running totals, so rounding errors do not accumulate.
    """
    counts, remaining_weight = [], sum(weights)
    for weight in weights:
        counts.append(int(total * weight / remaining_weight + Fraction(1, 2)))
        total, remaining_weight = total - counts[-1], remaining_weight - weight
    return counts
