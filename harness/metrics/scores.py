"""Metrics, averages and threshold rules, all derived from the counts."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from statistics import fmean
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from harness.config.evaluation import (
    IMAGE_THRESHOLD_METRICS,
    PERMUTED_METRICS,
    Average,
    Inversion,
    ThresholdRule,
    get_plain_metric,
)
from harness.metrics.bootstrap import MIN_GROUPS, Groups, Values, compute_interval
from harness.metrics.confusion import FIXED_THRESHOLD, Counts
from harness.metrics.image_level import ImageScores, count_images

ORACLES = ("best", "best-per-image")
RANKING_METRICS = ("auc", "ap", "permuted-auc", "image-auc")  # those without a threshold
_COLLAPSE_RATE = 0.01
_OPTIMIZED_METRICS = ("f1", "iou", "mcc")

Scoring = tuple[Average, ThresholdRule | None]


def _divide_safely(numerator: Values, denominator: Values, undefined: float = 0.0) -> Values:
    ratio = np.full(numerator.shape, undefined)
    np.divide(numerator, denominator, out=ratio, where=denominator > 0)
    return ratio


def _compute_mcc(tp: Values, fp: Values, fn: Values, tn: Values) -> Values:
    return _divide_safely(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)))


_FORMULAS: dict[str, Callable[[Values, Values, Values, Values], Values]] = {
    "f1": lambda tp, fp, fn, tn: _divide_safely(2 * tp, 2 * tp + fp + fn),
    "iou": lambda tp, fp, fn, tn: _divide_safely(tp, tp + fp + fn),
    "tpr": lambda tp, fp, fn, tn: _divide_safely(tp, tp + fn),
    "fpr": lambda tp, fp, fn, tn: _divide_safely(fp, fp + tn, undefined=np.nan),
    "mcc": _compute_mcc,
}


@dataclass(frozen=True)
class Result:
    """One score. `cut` is the threshold that the rule selected; `left_out` counts undefined images.

    `draws` is the value in each bootstrap draw at that threshold, and `groups` the effective sample size.
    The other field names are stored in records. Only an image-level metric has `image_score`, the origin of
    its scores: `head` or `maximum`.
    """

    metric: str
    average: Average
    threshold: ThresholdRule | None
    value: float | None
    cut: float | None
    images: int
    left_out: int
    collapsed: bool = False
    groups: float = 0
    draws: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)
    image_score: str | None = None

    @property
    def is_oracle(self) -> bool:
        return self.threshold in ORACLES or self.metric in PERMUTED_METRICS.values()

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.value is None or self.draws is None:
            return None
        lower_bound = -1 if get_plain_metric(self.metric) == "mcc" else 0
        return compute_interval(self.value, self.draws, self.groups, lower_bound)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored fields and the interval, as JSON values."""
        omitted = ["groups", "draws", *["image_score"] * (self.image_score is None)]
        stored = {key: value for key, value in vars(self).items() if key not in omitted}
        return stored | {"interval": (bounds := self.interval) and list(bounds)}


# A result, and the terms whose sums over the images give it: tp, fp, fn and tn; or a score and its weight.
_Summed = tuple[Result, Values]


class Scorer:
    """Score a test set and subsets of it, at thresholds that are selected once, on the whole set.

    With `groups`, each result has an interval. The validation rule is omitted for pixel metrics unless
    `validation` has forgeries, and for image-level metrics unless it also has authentic images.
    """

    def __init__(
        self,
        test: Counts,
        validation: Counts | None,
        groups: Groups | None = None,
        invert: Inversion = "never",
    ) -> None:
        self._test, self._forged = test, test.select_forgeries()
        self._class_groups = (
            (groups.select_population(test.forged), groups.select_population(~test.forged, offset=1))
            if groups
            else None
        )
        self._image_thresholds = _select_image_thresholds(test, validation)
        validation = validation.select_forgeries() if validation and validation.forged.any() else None
        # A metric without an entry takes F1's threshold. Only an oracle optimizes IoU and MCC separately,
        # as papers do; the best TPR or FPR would come from flagging all pixels or none.
        self._columns = {
            (average, rule): {
                metric: select_threshold_indices(
                    self._forged, validation or self._forged, metric, average, rule
                )
                for metric in (_OPTIMIZED_METRICS if rule in ORACLES else ("f1",))
            }
            for average in get_args(Average)
            for rule in get_args(ThresholdRule)
            if validation or rule != "validation"
        }
        self._permuted = {
            metric: _permute_counts(self._forged, metric) for metric in _OPTIMIZED_METRICS if invert == "best"
        }

    def score_all(self) -> Iterator[Result]:
        """Yield every metric under every average and rule, then the scores of any authentic images."""
        selected = np.ones_like(self._forged.forged)
        yield from self._score_pixels(selected, None)
        authentic = self._test.select_rows(~self._test.forged)
        if count := len(authentic.forged):
            false_positive_rates = [
                _score_at_thresholds(authentic, np.full(count, columns["f1"][0]), "fpr", average, rule)
                for (average, rule), columns in self._columns.items()
                if rule != "best-per-image"
            ]
            for result in _add_bootstrap_draws(
                false_positive_rates, self._class_groups and self._class_groups[1]
            ):
                yield replace(result, metric="false-alarm", collapsed=False)
        yield from self._score_images(selected)

    def score_subset(
        self,
        selection: NDArray[np.bool_],
        scorings: Container[Scoring] | None = None,
        *,
        image_level: bool = True,
    ) -> Iterator[Result]:
        """Yield the scores of the forgeries in `selection`, with pixel metrics under `scorings` or all.

        With `image_level`, also yield those metrics, for these forgeries and all the authentic images.
        """
        selected = selection[self._test.forged]
        yield from self._score_pixels(selected, scorings)
        if image_level:
            yield from self._score_images(selected)

    def _score_pixels(
        self, selected: NDArray[np.bool_], scorings: Container[Scoring] | None
    ) -> Iterator[Result]:
        forged = self._forged.select_rows(selected)
        groups = self._class_groups and self._class_groups[0].select_subset(selected)
        by_scoring = {
            key: value for key, value in self._columns.items() if scorings is None or key in scorings
        }
        results = [
            _score_at_thresholds(forged, columns.get(metric, columns["f1"])[selected], metric, *scoring)
            for scoring, columns in by_scoring.items()
            for metric in _FORMULAS
        ]
        results += [_average_images(getattr(forged, metric), metric, None, None) for metric in ("auc", "ap")]
        yield from _add_bootstrap_draws(results, groups)
        if not self._permuted:
            return
        results = []
        for ((average, rule), columns), (metric, counts) in product(
            by_scoring.items(), self._permuted.items()
        ):
            is_reselected = rule in ORACLES  # the other rules keep the threshold of the plain score
            indices = (
                select_threshold_indices(counts, counts, metric, average, rule)
                if is_reselected
                else columns["f1"]
            )
            results.append(
                _score_at_thresholds(counts.select_rows(selected), indices[selected], metric, average, rule)
            )
        results.append(_average_images(np.maximum(forged.auc, 1 - forged.auc), "auc", None, None))
        for result in _add_bootstrap_draws(results, groups):
            yield replace(result, metric=PERMUTED_METRICS[result.metric])

    def _score_images(self, selected: NDArray[np.bool_]) -> Iterator[Result]:
        if not (self._test.has_both_classes and selected.any()):
            return
        groups = self._class_groups and (self._class_groups[0].select_subset(selected), self._class_groups[1])
        scores = ImageScores(self._forged.peak[selected], self._test.peak[~self._test.forged], groups)
        origin = "head" if self._test.has_image_head else "maximum"
        for rule, threshold in [(None, None), *self._image_thresholds.items()]:
            estimates = (
                [scores.compute_auc()] if threshold is None else scores.compute_at_threshold(threshold)
            )
            for metric, value, image_count, sample_size, draws in estimates:
                yield Result(
                    metric, "image", rule, value, threshold, image_count, 0, False, sample_size, draws, origin
                )


def _select_image_thresholds(test: Counts, validation: Counts | None) -> dict[ThresholdRule, float]:
    """Return the threshold on the image score under each rule that has one. Rules maximize image F1."""
    thresholds: dict[ThresholdRule, float] = {"fixed": float(test.thresholds[-1])}
    sources: dict[ThresholdRule, Counts | None] = {"validation": validation, "best": test}
    for rule, counts in sources.items():
        if counts and counts.has_both_classes:
            curve = compute_metric_table(count_images(counts), "f1", "pooled")
            thresholds[rule] = float(counts.thresholds[_find_best_indices(curve, counts.thresholds)[0]])
    return thresholds


def resolve_image_rule(rule: str, available_rules: Container[str | None]) -> str:
    """Return the rule whose image-level scores a table shows under `rule`.

    A threshold per image would classify every image correctly, so that oracle becomes `best`. Without a
    validation split of both classes, `validation` becomes `fixed`.
    """
    if rule == "validation" and rule not in available_rules:
        return "fixed"
    return "best" if rule in ORACLES else rule


def select_results(results: Sequence[Result], metric: str, scoring: Scoring) -> list[Result]:
    """Return the one result among a column's `results` that a table shows under `scoring`, or none."""
    candidates = [result for result in results if result.metric == metric]
    if metric in IMAGE_THRESHOLD_METRICS and scoring[1]:
        rule = resolve_image_rule(scoring[1], [result.threshold for result in candidates])
        return [result for result in candidates if result.threshold == rule]
    return [result for result in candidates if (result.average, result.threshold) == scoring]


def _permute_counts(counts: Counts, metric: str) -> Counts:
    """Complement the binarized map of each image, at each threshold where that raises its `metric`."""
    inverse = replace(
        counts, tp=counts.positives[:, None] - counts.tp, fp=counts.negatives[:, None] - counts.fp
    )
    is_better = compute_metric_table(inverse, metric, "image") > compute_metric_table(counts, metric, "image")
    return replace(
        counts, tp=np.where(is_better, inverse.tp, counts.tp), fp=np.where(is_better, inverse.fp, counts.fp)
    )


def compute_all_scores(
    test: Counts,
    validation: Counts | None,
    keep: NDArray[np.bool_] | None = None,
    groups: Groups | None = None,
    invert: Inversion = "never",
) -> Iterator[Result]:
    """Yield every score of `test`, or of the forgeries in `keep`."""
    scorer = Scorer(test, validation, groups, invert)
    return scorer.score_all() if keep is None else scorer.score_subset(keep)


def average_results(results: Sequence[Result]) -> Result:
    """Average one score over `results`. The mean is undefined where any of them is."""
    values = [result.value for result in results if result.value is not None]
    draws = [result.draws for result in results if result.draws is not None]
    return replace(
        results[0],
        value=fmean(values) if len(values) == len(results) else None,
        cut=results[0].cut if len(results) == 1 else None,
        collapsed=any(result.collapsed for result in results),
        groups=min(result.groups for result in results),
        draws=np.mean(draws, axis=0) if draws else None,
    )


def average_columns(columns: Sequence[Result]) -> Result:
    """Average `columns`, with Satterthwaite's degrees of freedom, capped as they may share images."""
    mean = average_results(columns)
    if mean.draws is None or mean.value is None or mean.groups < MIN_GROUPS:
        return mean
    groups = np.array([column.groups for column in columns])
    variances = (
        np.array([np.nanvar(np.asarray(column.draws), dtype=float) for column in columns])
        * groups
        / (groups - 1)
    )
    if not variances.any():
        return mean
    freedom = variances.sum() ** 2 / (variances**2 / (groups - 1)).sum()
    return replace(mean, groups=float(min(freedom + 1, groups.max())))


def compute_f1_curve(counts: Counts, average: Average) -> Values:
    """Return F1 under `average` at each threshold of the sweep."""
    curve: Values = compute_metric_table(counts.select_forgeries(), "f1", average).mean(axis=0)[:-1]
    return curve


def compute_best_mean_f1(counts: Counts) -> float:
    """Return the mean per-image F1 at the sweep's best single threshold."""
    return float(compute_f1_curve(counts, "image").max())


def _stack_confusion(counts: Counts, columns: NDArray[np.intp] | None = None) -> Values:
    """Return tp, fp, fn and tn as (4, N, T), or as (4, N, 1) at one of `columns` per image."""
    tp, fp = counts.tp, counts.fp
    if columns is not None:
        tp, fp = (array[np.arange(len(columns)), columns, None] for array in (tp, fp))
    return np.array([tp, fp, counts.positives[:, None] - tp, counts.negatives[:, None] - fp], np.float64)


def compute_metric_table(counts: Counts, metric: str, average: Average) -> Values:
    """Return `metric` at every threshold: (N, T) per image, or (1, T) pooled."""
    confusion = _stack_confusion(counts)
    return _FORMULAS[metric](*(confusion.sum(axis=1, keepdims=True) if average == "pooled" else confusion))


def select_threshold_indices(
    test: Counts, validation: Counts, metric: str, average: Average, rule: ThresholdRule
) -> NDArray[np.intp]:
    """Return, for each test image, the index of the threshold that `rule` selects."""
    if rule == "fixed":
        return np.full(len(test.forged), len(test.thresholds) - 1)
    if rule == "best-per-image":
        return _find_best_indices(compute_metric_table(test, metric, "image"), test.thresholds)
    curve = compute_metric_table(test if rule == "best" else validation, metric, average).mean(
        axis=0, keepdims=True
    )
    return np.repeat(_find_best_indices(curve, test.thresholds), len(test.forged))


def _find_best_indices(curves: Values, thresholds: Values) -> NDArray[np.intp]:
    """Return the index of each curve's maximum. A tie goes to the threshold nearest 0.5, then the lower."""
    order = np.argsort(np.abs(thresholds[:-1] - 0.5).round(9), kind="stable")
    ordered = curves[:, order]
    # Means that are mathematically equal can differ in their last bit.
    chosen: NDArray[np.intp] = order[(ordered >= ordered.max(axis=1, keepdims=True) - 1e-14).argmax(axis=1)]
    return chosen


def _score_at_thresholds(
    counts: Counts, columns: NDArray[np.intp], metric: str, average: Average, rule: ThresholdRule
) -> _Summed:
    confusion = _stack_confusion(counts, columns)[..., 0]
    pooled = confusion.sum(axis=1, keepdims=True)
    rates = np.array([_FORMULAS[rate](*pooled).item() for rate in ("tpr", "fpr")])
    collapsed = bool((rates < _COLLAPSE_RATE).all() or (rates > 1 - _COLLAPSE_RATE).all())
    threshold = None if rule == "best-per-image" else float(counts.thresholds[columns[0]])
    if average == "image":
        result, terms = _average_images(_FORMULAS[metric](*confusion), metric, rule, threshold)
        return replace(result, collapsed=collapsed), terms
    value = _FORMULAS[metric](*pooled).item()
    return Result(
        metric, average, rule, None if np.isnan(value) else value, threshold, len(columns), 0, collapsed
    ), confusion


def _average_images(
    values: Values, metric: str, rule: ThresholdRule | None, threshold: float | None
) -> _Summed:
    defined = ~np.isnan(values)
    mean = float(values[defined].mean()) if defined.any() else None
    result = Result(metric, "image", rule, mean, threshold, int(defined.sum()), int((~defined).sum()))
    return result, np.array([np.nan_to_num(values), defined])


def _add_bootstrap_draws(summed: list[_Summed], groups: Groups | None) -> Iterator[Result]:
    if not groups:
        yield from (result for result, _ in summed)
        return
    # One matrix product serves all the results. Its last row counts each draw's images.
    sums = groups.sum_draws(
        np.concatenate([*(terms for _, terms in summed), np.ones((1, len(groups.labels)))])
    )
    ends = np.cumsum([len(terms) for _, terms in summed])
    for (result, _), result_sums in zip(summed, np.split(sums[:-1], ends[:-1]), strict=True):
        draws = (
            _FORMULAS[result.metric](*result_sums)
            if result.average == "pooled"
            else _divide_safely(result_sums[0], result_sums[1], np.nan)
        )
        draws[sums[-1] == 0] = np.nan
        yield replace(result, groups=groups.effective_size, draws=draws.astype(np.float32))


def select_validation_threshold(validation: Counts | None) -> float:
    """Return the sweep's threshold at which the forgeries' mean per-image F1 is highest; 0.5 for None."""
    return (
        float(validation.thresholds[_select_validation_index(validation)]) if validation else FIXED_THRESHOLD
    )


def compute_image_f1(test: Counts, validation: Counts | None) -> NDArray[np.float64]:
    """Return the F1 of each image of `test` at the validation threshold, as (N,)."""
    return compute_metric_table(test, "f1", "image")[
        :, _select_validation_index(validation) if validation else -1
    ]


def _select_validation_index(validation: Counts) -> int:
    forged = validation.select_forgeries()
    return int(select_threshold_indices(forged, forged, "f1", "image", "validation")[0])
