"""The order of an epoch: quotas of a mixture, and coverage across epochs."""

from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.data.sampling import apportion_samples, draw_epoch_order
from harness.data.subset import Subset


def create_mixture(sizes, weights):
    return Subset.create_mixture([Subset((None,) * size) for size in sizes], list(map(Fraction, weights)))


def draw_order(subset, samples_per_epoch, epoch, seed=0):
    return draw_epoch_order(subset, samples_per_epoch, seed, epoch, np.random.default_rng([seed, epoch]))


def test_a_plain_epoch_is_one_permutation_of_its_generator():
    rng, expected_rng = np.random.default_rng(5), np.random.default_rng(5)
    order = draw_epoch_order(Subset((None,) * 9), None, 0, 1, rng)
    assert order.tolist() == expected_rng.permutation(9).tolist()
    assert rng.random() == expected_rng.random()


def test_a_mixture_has_exact_quotas_and_uses_each_image_equally_often():
    subset = create_mixture([4, 30], [3, 1])
    orders = [draw_order(subset, 20, epoch) for epoch in range(1, 13)]
    assert [int((order < 4).sum()) for order in orders] == [15] * 12
    assert np.bincount(np.concatenate(orders)).tolist() == [45] * 4 + [2] * 30
    assert (orders[0][:15] >= 4).any()  # the datasets are interleaved


def test_short_epochs_cover_every_image_before_any_repeats():
    subset = Subset((None,) * 21)
    passes = np.concatenate([draw_order(subset, 7, epoch) for epoch in range(1, 7)]).reshape(2, 21)
    assert np.sort(passes).tolist() == [list(range(21))] * 2
    assert set(passes[0, :7]) != set(passes[1, :7])
    assert set(draw_order(subset, 7, 1, seed=1)) != set(passes[0, :7])


def test_a_quota_below_one_image_is_drawn_in_some_epochs():
    subset = create_mixture([5, 5], [1, 39])
    assert sum(int((draw_order(subset, 4, epoch) < 5).sum()) for epoch in range(1, 31)) == 3


@given(st.integers(0, 500), st.lists(st.integers(1, 50).map(Fraction), min_size=1, max_size=6))
def test_apportioned_counts_never_decrease(total, weights):
    counts, next_counts = (np.array(apportion_samples(count, weights)) for count in (total, total + 1))
    assert counts.sum() == total
    assert (next_counts >= counts).all()
    assert apportion_samples(int(3 * sum(weights)), weights) == [3 * weight for weight in weights]
