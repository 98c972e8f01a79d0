"""Compute the scores of every leaderboard column from confusion counts, for jobs and trivial baselines."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import product, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.artifacts.job_directory import JobDirectory, compute_counts_key
from harness.config.evaluation import IMAGE_METRICS, EvaluationConfig
from harness.data.sample import matches_filter
from harness.data.subset import Subset
from harness.inference.counting import ScoredMap, count_maps
from harness.metrics.bootstrap import Groups, Values
from harness.metrics.confusion import Counts
from harness.metrics.scores import Result, Scorer, Scoring, compute_f1_curve
from harness.metrics.trivial_baselines import FLAG_EVERYTHING, TRIVIAL_BASELINES
from harness.runner.preparation import Column, PreparedData
from harness.runner.task import JobStatus, Task
from harness.utils.filesystem import is_intact_archive
from harness.utils.hashing import hash_json


@dataclass(frozen=True)
class ColumnScores:
    """A column's results. For a full test set under no attack, `curve` is the F1 at each sweep threshold."""

    results: list[Result]
    curve: Values | None


Scores = dict[Column, ColumnScores]


@dataclass(frozen=True)
class Outcome:
    """A job's scores and the entry `training` of its `job.json`, or else the reason for its `failure`."""

    job_directory: JobDirectory
    failure: str | None = None
    training: dict[str, Any] = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)


def load_outcome(data: PreparedData, task: Task, status: JobStatus) -> Outcome:
    """Score the stored counts of `task`, unless its `status` is a failure. The caller holds its lock."""
    job_directory, evaluation_config = task.job_directory, task.evaluation_config
    if status.kind != "done":
        return Outcome(job_directory, status.reason)
    scores = compute_stage_scores(
        data,
        task.job.stage,
        lambda subset: Counts.load(job_directory.get_counts_path(subset, evaluation_config)),
    )
    training = job_directory.read_training_summary() if task.job.owns_weights else {}
    return Outcome(job_directory, None, training, scores)


def compute_stage_scores(
    data: PreparedData, stage: str, load_counts: Callable[[Subset], Counts | None]
) -> Scores:
    """Score each test set of `stage` with and without attacks, and each filtered column of the tables.

    A subset for which `load_counts` returns None gets no scores. For the validation split, None disables the
    validation threshold.
    """
    stage_data, evaluation_config = data.stages[stage], data.plan.protocol.score
    load_counts, scores, scorers = cache(load_counts), {}, {}
    val = stage_data.threshold_val
    for (dataset, attack), subset in stage_data.evaluation_subsets.items():
        if counts := load_counts(subset):
            scorer = Scorer(
                counts,
                load_counts(val) if val else None,
                create_bootstrap_groups(stage_data.tests[dataset].images),
                evaluation_config.invert,
            )
            curve = None if attack else compute_f1_curve(counts, evaluation_config.average)
            scores[Column(stage, dataset, attack)] = ColumnScores(list(scorer.score_all()), curve)
            scorers[dataset, attack] = scorer
    metrics = {name for layout in data.layouts for name in layout.table.metrics or evaluation_config.metrics}
    image_level = not metrics.isdisjoint(IMAGE_METRICS)
    for column in dict.fromkeys(column for layout in data.layouts for column in layout.columns):
        if column.stage == stage and column.where and (key := (column.dataset, column.attack)) in scorers:
            selection = _select_matching(stage_data.tests[column.dataset].images, column.where)
            results = scorers[key].score_subset(
                selection, get_displayed_scorings(evaluation_config), image_level=image_level
            )
            scores[column] = ColumnScores(list(results), None)
    return scores


def get_displayed_scorings(evaluation_config: EvaluationConfig) -> set[Scoring]:
    """Return the (average, threshold rule) pairs that a page shows. None is for threshold-free metrics."""
    configured = (evaluation_config.average, evaluation_config.threshold)
    return {configured, ("image", "validation"), ("image", None)}


@lru_cache(maxsize=128)
def _select_matching(subset: Subset, where: tuple[tuple[str, tuple[str, ...]], ...]) -> NDArray[np.bool_]:
    attribute_filter = dict(where)
    return np.array([matches_filter(sample.attributes, attribute_filter) for sample in subset])


@lru_cache(maxsize=16)
def create_bootstrap_groups(subset: Subset) -> Groups:
    """Group `subset` by source image. Only subsets with the same forgeries share a bootstrap seed."""
    seed = int(hash_json([cached.sample.name for cached in subset if cached.metadata.forged]), 16)
    return Groups.from_sources(
        [cached.sources for cached in subset], [cached.metadata.forged for cached in subset], seed
    )


def compute_baseline_scores(data: PreparedData) -> dict[str, Scores]:
    """Return the scores of each trivial baseline by its label. Their counts are cached in `runs/floors`."""
    scores: dict[str, Scores] = {label: {} for label in TRIVIAL_BASELINES}
    for label, stage in product(TRIVIAL_BASELINES, data.stages):
        if data.stages[stage].train or label == FLAG_EVERYTHING:
            scores[label] |= _score_baseline(label, data, stage)
    return {label: column_scores for label, column_scores in scores.items() if column_scores}


def _score_baseline(label: str, data: PreparedData, stage: str) -> Scores:
    train, evaluation_config = data.stages[stage].train, data.plan.protocol.score
    get_map = cache(lambda: TRIVIAL_BASELINES[label](train.list_resized_masks()))

    def load_counts(subset: Subset) -> Counts:
        key = hash_json(label, train.content_hash, compute_counts_key(subset, evaluation_config))
        path = data.runs / "floors" / f"{key}.npz"
        if not path.exists() or not is_intact_archive(path):
            count_maps(subset, repeat(ScoredMap(get_map()), len(subset)), evaluation_config).save(path)
        return Counts.load(path)

    return compute_stage_scores(data, stage, load_counts)
