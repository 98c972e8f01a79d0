import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from harness.config.evaluation import SweepConfig
from harness.errors import HarnessError
from harness.metrics.bootstrap import Groups
from harness.metrics.confusion import Prediction, count_predictions
from harness.metrics.scores import compute_all_scores

SWEEP = SweepConfig().list_thresholds()
COARSE = [0.2, 0.4, 0.6, 0.8]
REFERENCE = {
    "f1": lambda truth, flagged: sk.f1_score(truth, flagged, zero_division=0),
    "iou": lambda truth, flagged: sk.jaccard_score(truth, flagged, zero_division=0),
    "tpr": lambda truth, flagged: sk.recall_score(truth, flagged, zero_division=0),
    "fpr": lambda truth, flagged: sk.recall_score(~truth, flagged, zero_division=0),
    "mcc": sk.matthews_corrcoef,
}


def create_prediction(values, mask, forged=True):
    return Prediction("a.png", np.array([values], np.float32), np.array([mask], bool), forged)


def compute_results(test, validation=None, sweep=SWEEP):
    results = compute_all_scores(count_predictions(test, sweep), count_predictions(validation or test, sweep))
    return {(result.metric, result.average, result.threshold): result for result in results}


@st.composite
def draw_prediction(draw):
    """Maps with both classes, on a grid that makes ties with each other and with thresholds common."""
    mask = [True, False, *draw(st.lists(st.booleans(), max_size=20))]
    value = st.integers(0, 10).map(lambda tenths: tenths / 10) | st.floats(0, 1, width=32)
    return create_prediction(draw(st.lists(value, min_size=len(mask), max_size=len(mask))), mask)


def score_with_sklearn(predictions, metric, average, cuts):
    cuts = np.broadcast_to(cuts, len(predictions))
    pairs = [(p.mask[0], p.probabilities[0] > float(cut)) for p, cut in zip(predictions, cuts, strict=True)]
    if average == "pooled":
        pairs = [tuple(np.concatenate(side) for side in zip(*pairs, strict=True))]
    return np.mean([REFERENCE[metric](*pair) for pair in pairs])


def find_best_threshold(predictions, metric, average):
    nearest_half_first = [0.4, 0.6, 0.2, 0.8]
    return max(
        nearest_half_first, key=lambda cut: round(score_with_sklearn(predictions, metric, average, cut), 12)
    )


@pytest.mark.parametrize("average", ["image", "pooled"])
@pytest.mark.parametrize("metric", REFERENCE)
@settings(max_examples=20)
@given(
    test=st.lists(draw_prediction(), min_size=1, max_size=3),
    validation=st.lists(draw_prediction(), min_size=1, max_size=2),
)
def test_every_rule_agrees_with_scikit_learn(metric, average, test, validation):
    guide = "f1" if metric in ("tpr", "fpr") else metric
    cuts = {
        "fixed": 0.5,
        "validation": find_best_threshold(validation, "f1", average),
        "best": find_best_threshold(test, guide, average),
        "best-per-image": [find_best_threshold([prediction], guide, "image") for prediction in test],
    }
    found = compute_results(test, validation, COARSE)
    for rule, cut in cuts.items():
        assert found[metric, average, rule].value == pytest.approx(
            score_with_sklearn(test, metric, average, cut)
        )
        assert found[metric, average, rule].cut == (None if rule == "best-per-image" else cut)


def test_the_validation_rule_uses_the_f1_threshold_for_whole_sets_parts_and_intervals():
    # F1 prefers two partial detections at 0.2; IoU and MCC prefer one exact detection at 0.4.
    validation = [create_prediction([0.5, 0.3, 0], [1, 0, 0]), create_prediction([0.3] * 5, [1, 1, 0, 0, 0])]
    assert [find_best_threshold(validation, metric, "image") for metric in ("f1", "iou", "mcc")] == [
        0.2,
        0.4,
        0.4,
    ]
    rng = np.random.default_rng(0)
    test = [create_prediction(rng.random(30), rng.random(30) < 0.5) for _ in range(12)]
    groups = Groups.from_sources([()] * 12, [True] * 12)
    for keep, selected in ((None, test), (np.arange(12) < 5, test[:5])):
        # With 0.2 as the only candidate, no metric can choose another threshold.
        results, references = (
            compute_all_scores(
                count_predictions(test, sweep), count_predictions(validation, sweep), keep, groups
            )
            for sweep in (COARSE, [0.2])
        )
        for result, reference in zip(results, references, strict=True):
            if (result.average, result.threshold) == ("image", "validation"):
                assert result.value == pytest.approx(
                    score_with_sklearn(selected, result.metric, "image", 0.2)
                )
                assert result.cut == 0.2
                assert result.interval and result.interval == reference.interval


@given(st.lists(draw_prediction(), min_size=1, max_size=3))
def test_auc_and_ap_agree_with_scikit_learn(test):
    found = compute_results(test)
    for metric, reference in (("auc", sk.roc_auc_score), ("ap", sk.average_precision_score)):
        expected = np.mean(
            [reference(prediction.mask[0], prediction.probabilities[0].astype(float)) for prediction in test]
        )
        assert found[metric, "image", None].value == pytest.approx(expected, abs=1e-12)


def test_a_large_mostly_zero_eight_bit_map():
    rng = np.random.default_rng(0)
    mask = rng.random(400_000) < 0.4
    values = np.where(rng.random(mask.size) < 0.9, 0, rng.integers(0, 200, mask.size) + 55 * mask) / 255
    found = compute_results([create_prediction(values, mask)])
    assert found["auc", "image", None].value == pytest.approx(sk.roc_auc_score(mask, values), abs=1e-12)
    assert found["mcc", "pooled", "fixed"].value == pytest.approx(sk.matthews_corrcoef(mask, values > 0.5))


def test_the_ends_of_the_range_rank_as_numbers_in_any_memory_order():
    rng, levels = np.random.default_rng(0), np.float32([-0.0, 0, 1e-45, 1e-38, 0.5, 1 - 2**-24, 1])
    values, mask = rng.choice(levels, (30, 20)).T, rng.random((20, 30)) < 0.3
    counts = count_predictions([Prediction("a", values, mask, True)], [0.0])
    assert counts.tp[0].tolist() == [(values[mask] > cut).sum() for cut in (0, 0.5)]
    assert counts.fp[0].tolist() == [(values[~mask] > cut).sum() for cut in (0, 0.5)]
    assert counts.auc[0] == pytest.approx(sk.roc_auc_score(mask.ravel(), values.ravel()))
    assert counts.ap[0] == pytest.approx(sk.average_precision_score(mask.ravel(), values.ravel()))


def test_the_default_sweep_has_exact_hundredths():
    assert SweepConfig().list_thresholds() == [step / 100 for step in range(1, 100)]


def test_a_value_equal_to_the_threshold_is_not_flagged():
    counts = count_predictions([create_prediction([0.3, 0.5], [1, 1])], [0.29, 0.3])
    assert counts.tp.tolist() == [[2, 1, 0]]


def test_a_tie_goes_to_the_threshold_nearest_one_half():
    assert compute_results([create_prediction([0.9, 0.1], [1, 0])])["f1", "image", "best"].cut == 0.5
    assert compute_results([create_prediction([0.3, 0.1], [1, 0])])["f1", "image", "best"].cut == 0.29


def test_best_and_best_per_image_differ():
    found = compute_results([create_prediction([0.21, 0.2], [1, 0]), create_prediction([0.81, 0.8], [1, 0])])
    assert found["f1", "image", "best-per-image"].value == 1
    assert found["f1", "image", "best"].value == pytest.approx((1 + 2 / 3) / 2)


def test_a_constant_map_has_auc_one_half_and_is_collapsed():
    found = compute_results([create_prediction([0.7] * 4, [1, 0, 0, 0])])
    assert found["auc", "image", None].value == 0.5
    assert found["f1", "image", "fixed"].collapsed


def test_an_inverted_map_scores_zero():
    found = compute_results([create_prediction([0, 1, 1], [1, 0, 0])])
    assert [found["f1", "image", rule].value for rule in ("fixed", "best", "best-per-image")] == [0, 0, 0]
    assert not found["f1", "image", "fixed"].collapsed


def test_a_fully_forged_image_is_left_out_of_auc_and_counted():
    auc = compute_results([create_prediction([0.9, 0.8], [1, 1]), create_prediction([0.9, 0.1], [1, 0])])[
        "auc", "image", None
    ]
    assert (auc.value, auc.images, auc.left_out) == (1, 1, 1)


def test_a_vanished_forgery_still_counts():
    f1 = compute_results([create_prediction([0, 0], [0, 0]), create_prediction([1, 0], [1, 0])])[
        "f1", "image", "fixed"
    ]
    assert (f1.value, f1.images) == (0.5, 2)


def test_authentic_images_add_rows_and_move_none():
    forged = [create_prediction([0.9, 0.6, 0.2], [1, 0, 0]), create_prediction([0.4, 0.1, 0.1], [1, 1, 0])]
    authentic = [
        create_prediction([0.7, 0.1, 0.1, 0.1], [0] * 4, forged=False),
        create_prediction([0.1] * 2, [0] * 2, forged=False),
    ]
    alone, mixed = compute_results(forged), compute_results(forged + authentic, forged)
    assert alone.items() < mixed.items()
    assert mixed["false-alarm", "image", "fixed"].value == pytest.approx(1 / 8)
    assert mixed["false-alarm", "pooled", "fixed"].value == pytest.approx(1 / 6)
    assert mixed["image-auc", "image", None].value == sk.roc_auc_score([1, 1, 0, 0], [0.9, 0.4, 0.7, 0.1])


@pytest.mark.parametrize(("values", "fault"), [([np.nan, 0], "NaN"), ([2, 0], "outside"), ([0], "shape")])
def test_a_bad_map_is_refused_by_name(values, fault):
    with pytest.raises(HarnessError, match=rf"a\.png.*{fault}"):
        count_predictions([create_prediction(values, [1, 0])], SWEEP)


def test_maps_counted_in_threads_and_bundles_keep_their_order(monkeypatch):
    monkeypatch.setattr("harness.metrics.confusion._MAX_CHUNK_PIXELS", 5 * 2**16)
    monkeypatch.setattr("harness.metrics.confusion._PIXELS_PER_TASK", 2**17)
    rng = np.random.default_rng(0)
    maps = rng.random((15, 256, 256), np.float32)
    masks = rng.random(maps.shape) < maps * rng.random((15, 1, 1))
    counts = count_predictions(
        (Prediction("", *pair, True) for pair in zip(maps, masks, strict=True)), [0.25]
    )
    assert counts.tp[:, 0].tolist() == ((maps > 0.25) & masks).sum(axis=(1, 2)).tolist()
    assert counts.fp[:, 1].tolist() == ((maps > 0.5) & ~masks).sum(axis=(1, 2)).tolist()
