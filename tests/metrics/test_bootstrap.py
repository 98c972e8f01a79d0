import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from harness.metrics.bootstrap import Groups, apply_holm_correction, compute_p_value
from harness.metrics.confusion import Counts
from harness.metrics.scores import average_results, compute_all_scores

PIXELS = 10_000


def simulate_counts(rng, groups, group_size, skill=0.0, group_effects=None):
    """Counts in which the images of a group are about equally hard, and the scores are skewed."""
    group_effects = rng.normal(size=groups) if group_effects is None else group_effects
    ease = 1 / (
        1
        + np.exp(
            -(
                1
                + skill
                + 1.5 * np.repeat(group_effects, group_size)
                + rng.normal(0, 0.4, groups * group_size)
            )
        )
    )
    positives = rng.integers(300, 3000, len(ease))
    tp, fp = (
        np.rint(share * positives).astype(int)[:, None].repeat(2, axis=1)
        for share in (ease, 0.5 * (1 - ease))
    )
    forged, peak = np.ones(len(ease), bool), ease.astype(np.float32)
    return Counts(np.array([0.5, 0.5]), forged, positives, PIXELS - positives, tp, fp, ease, ease, peak)


def compute_result(counts, groups, metric="f1", average="image", keep=None):
    scores = compute_all_scores(counts, None, keep, groups)
    return next(score for score in scores if (score.metric, score.average) == (metric, average))


def create_groups(groups, group_size, seed=0):
    return Groups(np.repeat(np.arange(groups), group_size), seed)


@pytest.mark.parametrize(("groups", "group_size"), [(10, 1), (15, 4), (50, 1)])
def test_intervals_cover_the_true_value_about_95_times_in_100(groups, group_size):
    rng = np.random.default_rng(0)
    population = simulate_counts(rng, 100_000, 1)
    truths = {
        average: compute_result(population, None, average=average).value for average in ("image", "pooled")
    }
    covered = {average: [] for average in truths}
    for _ in range(300):
        for score in compute_all_scores(
            simulate_counts(rng, groups, group_size), None, None, create_groups(groups, group_size)
        ):
            if (score.metric, score.threshold) == ("f1", "fixed"):
                low, high = score.interval
                covered[score.average].append(low <= truths[score.average] <= high)
    assert [np.mean(hits) for hits in covered.values()] == pytest.approx([0.95, 0.95], abs=0.035)


def test_ignoring_the_groups_would_halve_the_interval():
    counts = simulate_counts(np.random.default_rng(0), 30, 5)
    right, wrong = (
        np.ptp(compute_result(counts, groups).interval)
        for groups in (create_groups(30, 5), create_groups(150, 1))
    )
    assert right / wrong == pytest.approx(5**0.5, rel=0.15)


@pytest.mark.parametrize("average", ["image", "pooled"])
def test_ungrouped_intervals_agree_with_scipy(average):
    counts = simulate_counts(np.random.default_rng(1), 200, 1)

    def f1(tp, fp, positives, axis):
        if average == "pooled":
            return 2 * tp.sum(axis) / (tp + fp + positives).sum(axis)
        return (2 * tp / (tp + fp + positives)).mean(axis)

    data = counts.tp[:, 0], counts.fp[:, 0], counts.positives
    theirs = stats.bootstrap(data, f1, paired=True, method="percentile", rng=0).confidence_interval
    assert compute_result(counts, create_groups(200, 1), average=average).interval == pytest.approx(
        theirs, abs=0.003
    )


def test_a_part_and_image_auc_agree_with_scipy_too():
    counts = simulate_counts(np.random.default_rng(2), 300, 1)
    half = np.arange(300) % 2 == 0
    theirs = stats.bootstrap([counts.auc[half]], np.mean, method="percentile", rng=0).confidence_interval
    assert compute_result(counts, create_groups(300, 1), "auc", keep=half).interval == pytest.approx(
        theirs, abs=0.005
    )

    counts.forged[half] = False
    counts.peak[:] = (counts.peak - 0.2 * half).clip(0).round(1)
    sides = counts.peak[~half], counts.peak[half]
    theirs = stats.bootstrap(
        sides,
        lambda a, b, axis: stats.mannwhitneyu(a, b, axis=axis).statistic / 150**2,
        method="percentile",
        n_resamples=2000,
        rng=0,
    ).confidence_interval
    ours = compute_result(
        counts, Groups.from_sources([[str(row)] for row in range(300)], counts.forged), "image-auc"
    )
    assert ours.value == pytest.approx(roc_auc_score(counts.forged, counts.peak))
    assert ours.interval == pytest.approx(theirs, abs=0.008)


def test_one_group_gives_no_interval():
    assert (
        compute_result(simulate_counts(np.random.default_rng(0), 1, 8), create_groups(1, 8)).interval is None
    )


def test_a_mean_over_test_sets_has_the_variance_of_a_mean():
    rng = np.random.default_rng(3)
    sets = [compute_result(simulate_counts(rng, 100, 1), create_groups(100, 1, seed)) for seed in range(4)]
    expected = np.sqrt(sum(column.draws.var() for column in sets)) / 4
    assert average_results(sets).draws.std() == pytest.approx(expected, rel=0.08)


def compare_paired(rng, skill, groups=20):
    group_effects = rng.normal(size=groups)
    first, second = (simulate_counts(rng, groups, 1, level, group_effects) for level in (skill, 0))
    a, b = (compute_result(counts, create_groups(groups, 1), "auc") for counts in (first, second))
    return compute_p_value(a.value - b.value, a.draws - b.draws, a.groups, []), (first, second, a, b)


def test_the_paired_test_agrees_with_students_and_sees_what_overlapping_intervals_hide():
    rng = np.random.default_rng(4)
    for skill in (0, 0.2, 0.6):
        ours, (first, second, a, b) = compare_paired(rng, skill)
        assert np.log(ours) == pytest.approx(
            np.log(stats.ttest_rel(first.auc, second.auc).pvalue), rel=0.1, abs=0.05
        )
    assert ours < 0.01 and a.interval[0] < b.interval[1]


def test_seeds_that_disagree_weaken_a_difference():
    seeds, no_doubt = [[0.5, 0.7, 0.9], [0.4, 0.55, 0.7]], np.zeros(500)
    assert compute_p_value(0.15, no_doubt, 50, []) == 0 and compute_p_value(0, no_doubt, 50, []) == 1
    assert compute_p_value(0.15, no_doubt, 50, seeds) == pytest.approx(
        stats.ttest_ind(*seeds, equal_var=False).pvalue
    )


def test_holms_procedure_by_hand():
    assert apply_holm_correction([0.03, 0.012, 0.016, 0.04]) == [False, True, True, False]
