"""Image-level and permuted scores, against scikit-learn."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sklearn import metrics as sk

from harness.errors import HarnessError
from harness.metrics.bootstrap import Groups
from harness.metrics.confusion import Counts, Prediction, count_predictions
from harness.metrics.scores import (
    compute_all_scores,
    compute_best_mean_f1,
    compute_image_f1,
    select_validation_threshold,
)

SWEEP = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
IMAGE_REFERENCES = {
    "image-f1": sk.f1_score,
    "image-sensitivity": sk.recall_score,
    "image-specificity": partial(sk.recall_score, pos_label=0),
    "image-accuracy": sk.accuracy_score,
}
PIXEL_REFERENCES = {"f1": sk.f1_score, "iou": sk.jaccard_score, "mcc": sk.matthews_corrcoef}


def create_counts(seed, shift, forged_count=18, authentic_count=12):
    """The head's scores lie on the sweep's grid, so they tie with each other and with the thresholds."""
    rng, predictions = np.random.default_rng(seed), []
    for forged in rng.permutation([True] * forged_count + [False] * authentic_count):
        mask = np.array([[forged, False, False, forged]])
        values = (0.4 * mask + 0.4 * rng.random(mask.shape)).astype(np.float32)
        score = np.clip(rng.normal(shift + 0.25 * forged, 0.15), 0, 1).round(1)
        predictions.append(Prediction("a.png", values, mask, forged, score, has_image_head=True))
    return count_predictions(predictions, SWEEP)


def index_results(*arguments, **options):
    results = compute_all_scores(*arguments, **options)
    return {(result.metric, result.average, result.threshold): result for result in results}


def find_best_threshold(counts):
    by_distance = sorted(SWEEP, key=lambda threshold: round(abs(threshold - 0.5), 9))
    return max(by_distance, key=lambda value: sk.f1_score(counts.forged, counts.peak > np.float32(value)))


def test_image_metrics_match_scikit_learn_under_each_rule():
    test, validation = create_counts(0, shift=0.55), create_counts(1, shift=0.15)
    results = index_results(test, validation)
    thresholds = {
        "fixed": 0.5,
        "validation": find_best_threshold(validation),
        "best": find_best_threshold(test),
    }
    assert len(set(thresholds.values())) == 3
    for rule, threshold in thresholds.items():
        for metric, reference in IMAGE_REFERENCES.items():
            result = results[metric, "image", rule]
            assert result.value == pytest.approx(reference(test.forged, test.peak > np.float32(threshold)))
            assert (result.cut, result.is_oracle, result.image_score) == (threshold, rule == "best", "head")
    assert results["image-auc", "image", None].value == pytest.approx(
        sk.roc_auc_score(test.forged, test.peak)
    )
    assert ("image-f1", "image", "best-per-image") not in results


@pytest.mark.parametrize("is_breakdown", [False, True])
def test_each_bootstrap_draw_is_the_metric_of_its_resampled_groups(is_breakdown):
    test = create_counts(2, shift=0.4)
    groups = Groups.from_sources([[str(row // 3)] for row in range(30)], test.forged)
    selection = np.arange(30) < (15 if is_breakdown else 30)
    results = index_results(test, None, selection if is_breakdown else None, groups)
    weights = np.zeros((30, 3))
    for offset, members in enumerate([test.forged, ~test.forged]):
        weights[members] = groups.select_population(members, offset).get_draw_counts(slice(3))
    weights[test.forged & ~selection] = 0
    for draw, sample_weight in enumerate(weights.T):
        expected = sk.roc_auc_score(test.forged, test.peak, sample_weight=sample_weight)
        assert results["image-auc", "image", None].draws[draw] == pytest.approx(expected)
        for metric, reference in IMAGE_REFERENCES.items():
            expected = reference(test.forged, test.peak > 0.5, sample_weight=sample_weight)
            assert results[metric, "image", "fixed"].draws[draw] == pytest.approx(expected)
    result = results["image-f1", "image", "fixed"]
    assert result.interval[0] < result.value < result.interval[1]


def test_image_metrics_need_both_classes():
    mixed = create_counts(0, shift=0.4)
    assert not [key for key in index_results(mixed.select_forgeries(), mixed) if key[0].startswith("image-")]
    results = index_results(mixed, mixed.select_forgeries())
    assert ("f1", "image", "validation") in results and ("image-f1", "image", "validation") not in results


def test_authentic_validation_images_change_no_pixel_score():
    test, validation = create_counts(0, shift=0.4), create_counts(1, shift=0.4)
    # These false positives would raise the pooled threshold above every forged pixel.
    fp = np.where(validation.forged[:, None], validation.fp, 1000 * (validation.thresholds < 0.6))
    validation = replace(validation, fp=fp, negatives=np.where(validation.forged, 2, 1000))
    forgeries = validation.select_forgeries()
    assert index_results(test, forgeries).items() <= index_results(test, validation).items()
    for function in (compute_best_mean_f1, select_validation_threshold, partial(compute_image_f1, test)):
        assert np.array_equal(function(validation), function(forgeries))


def test_counts_store_the_origin_of_image_scores_and_load_without_it(tmp_path):
    counts = create_counts(0, shift=0.4)
    counts.save(tmp_path / "new.npz")
    np.savez(
        tmp_path / "old.npz", **{key: value for key, value in vars(counts).items() if key != "has_image_head"}
    )
    assert Counts.load(tmp_path / "new.npz").select_forgeries().has_image_head is True
    assert (
        index_results(Counts.load(tmp_path / "old.npz"), None)["image-auc", "image", None].image_score
        == "maximum"
    )


@pytest.mark.parametrize("score", [np.nan, 1.5, -0.1])
def test_an_invalid_image_score_is_refused_by_name(score):
    prediction = Prediction("a.png", np.zeros((1, 1), np.float32), np.ones((1, 1), bool), True, score)
    with pytest.raises(HarnessError, match=r"image score of a\.png"):
        count_predictions([prediction], SWEEP)


def test_permuted_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    masks = rng.random((4, 40)) < 0.4
    maps = (0.3 * (masks ^ [[True], [False], [True], [False]]) + 0.6 * rng.random(masks.shape)).astype(
        np.float32
    )
    sweep = [0.3, 0.4, 0.6]
    counts = count_predictions(
        [Prediction("a.png", *pair, True) for pair in zip(maps, masks, strict=True)], sweep
    )
    plain, results = index_results(counts, counts), index_results(counts, counts, invert="best")
    assert plain.items() < results.items()
    assert all(results[key].is_oracle and key[0].startswith("permuted-") for key in results.keys() - plain)
    for metric, reference in PIXEL_REFERENCES.items():
        flagged = {
            threshold: [
                max([row, ~row], key=partial(reference, mask))
                for row, mask in zip(maps > np.float32(threshold), masks, strict=True)
            ]
            for threshold in [*sweep, 0.5]
        }
        table = {threshold: list(map(reference, masks, rows)) for threshold, rows in flagged.items()}
        expected = {
            ("image", "fixed"): np.mean(table[0.5]),
            ("image", "validation"): np.mean(table[plain["f1", "image", "validation"].cut]),
            ("image", "best"): max(np.mean(table[threshold]) for threshold in sweep),
            ("image", "best-per-image"): np.max([table[threshold] for threshold in sweep], axis=0).mean(),
            ("pooled", "fixed"): reference(masks.ravel(), np.concatenate(flagged[0.5])),
        }
        for scoring, value in expected.items():
            assert results[f"permuted-{metric}", *scoring].value == pytest.approx(value)
            assert value > plain[metric, *scoring].value
    aucs = [
        max(sk.roc_auc_score(mask, row), sk.roc_auc_score(mask, -row))
        for mask, row in zip(masks, maps, strict=True)
    ]
    assert results["permuted-auc", "image", None].value == pytest.approx(np.mean(aucs))
