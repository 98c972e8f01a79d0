"""The `score` and `tolerance` sections of a protocol."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from harness.config.optimization import Rate
from harness.config.validation import Distinct, OneOrMore, Settings, optional_field

ImageMetric = Literal["image-auc", "image-f1", "image-sensitivity", "image-specificity", "image-accuracy"]
Metric = Literal["f1", "iou", "tpr", "fpr", "mcc", "auc", "ap", ImageMetric]
Average = Literal["image", "pooled"]
ThresholdRule = Literal["fixed", "validation", "best", "best-per-image"]
Inversion = Literal["never", "best"]

IMAGE_METRICS: tuple[str, ...] = get_args(ImageMetric)
IMAGE_THRESHOLD_METRICS = IMAGE_METRICS[1:]
# The scores that `invert: best` adds. The inverse of a map has no stored AP, and a rate is trivial to raise.
PERMUTED_METRICS = {metric: f"permuted-{metric}" for metric in ("f1", "iou", "mcc", "auc")}
TRIVIAL_BASELINE_LABELS = ("Flag everything", "Mean training mask")
Margin = Annotated[float, Field(ge=0, lt=1)]
Margins = dict[Literal[Metric, "false-alarm"], Margin]
Rules = Annotated[OneOrMore[ThresholdRule], Distinct]
_DEFAULT_MARGIN = 0.05


def get_plain_metric(metric: str) -> str:
    """Return the metric that `metric` permutes, or `metric` itself."""
    return metric.removeprefix("permuted-")


def list_displayed_metrics(metrics: Sequence[str], invert: Inversion) -> list[str]:
    """Return `metrics`. Under `invert: best` their permuted forms replace them, and the plain ones follow."""
    permuted = [PERMUTED_METRICS.get(metric, metric) for metric in metrics if invert == "best"]
    return list(dict.fromkeys([*permuted, *metrics]))


class SweepConfig(Settings):
    start: Rate = 0.01
    """The lowest threshold."""
    stop: Rate = 0.99
    """The highest threshold."""
    step: Annotated[float, Field(ge=1e-3)] = 0.01
    """The distance between thresholds, at least 0.001."""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.stop < self.start:
            raise ValueError(f"'stop' ({self.stop:g}) is below 'start' ({self.start:g}); swap them")
        return self

    def list_thresholds(self) -> list[float]:
        start, stop, step = (Decimal(str(value)) for value in (self.start, self.stop, self.step))
        return [float(start + index * step) for index in range(int((stop - start) / step) + 1)]


class EvaluationConfig(Settings):
    metrics: Annotated[OneOrMore[Metric], Field(min_length=1), Distinct] = ["f1", "iou"]
    """The metrics that the leaderboard shows. The first one ranks the rows."""
    average: Average = "image"
    """`image` is the mean of per-image scores; `pooled` is one score from summed confusion counts."""
    threshold: ThresholdRule = "validation"
    """The threshold rule: `fixed` is 0.5; `best` and `best-per-image` are oracles on the test split."""
    sweep: SweepConfig = SweepConfig()
    """The candidate thresholds of every rule except `fixed`."""
    resolution: Literal["size", "original"] = "size"
    """`size` scores at the protocol's `size`; `original` resizes predictions to the original mask."""
    invert: Inversion = optional_field("never")
    """`best` ranks by permuted scores, an oracle: per image, the better of the map and its inverse."""


class ToleranceConfig(Settings):
    """The `tolerance` section: the differences that `harness check` accepts."""

    # tpr, fpr and the fixed threshold are omitted, as seed variance in calibration dominates them.
    scores: Margins = dict.fromkeys(("f1", "iou", "mcc", "auc", "ap"), _DEFAULT_MARGIN)
    """The absolute tolerance of each metric after retraining. The default adds the ranking metrics."""
    thresholds: Rules = ["validation", "best", "best-per-image"]
    """The threshold rules under which `scores` are compared. The default adds `score.threshold`."""
    detectors: dict[str, Margins] = {}
    """Overrides of `scores`, by row label."""
    weights: Margin = 5e-4
    """The absolute tolerance of scores recomputed from stored weights."""
    fingerprints: Margin = 1e-6
    """The relative tolerance of detector fingerprints."""

    def with_ranking_scores(self, rule: ThresholdRule, metrics: Iterable[str]) -> Self:
        """Return a copy whose defaults also cover the ranking `metrics` and threshold `rule`."""
        defaults = {
            "thresholds": [*self.thresholds, rule],
            "scores": dict.fromkeys(metrics, _DEFAULT_MARGIN) | self.scores,
        }
        return self.model_copy(
            update={key: value for key, value in defaults.items() if key not in self.model_fields_set}
        )

    def get_training_margin(self, label: str, metric: str, rule: str | None) -> float | None:
        """Return the tolerance of row `label`'s `metric` under `rule`, or None if it is not compared."""
        margins = {str(key): margin for key, margin in (self.scores | self.detectors.get(label, {})).items()}
        margin = margins.get(get_plain_metric(metric), margins.get(metric))
        return margin if rule is None or rule in self.thresholds else None
