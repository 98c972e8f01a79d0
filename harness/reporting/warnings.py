"""Plain-text warnings about the validity of a leaderboard's scores."""

from collections.abc import Container, Iterator

from harness.artifacts.record import Record
from harness.metrics.bootstrap import TRUSTED_GROUPS
from harness.reporting.score_table import (
    METRIC_NAMES,
    ScoreTable,
    StageDataset,
    get_dataset_titles,
    get_test_set_titles,
    get_test_sets,
    join_words,
)
from harness.reporting.weights import describe_checkpoint_leakage, list_mixed_resolutions

FAILURE_PREFIX = "Failed:"
_RATES = ("tpr", "fpr", "image-sensitivity", "image-specificity")  # a constant map is perfect on each


def list_warnings(record: Record) -> list[str]:
    """Return all warnings about `record`, in page order."""
    return [
        *_describe_missing_rows(record),
        *_describe_weak_rows(record),
        *_describe_mixed_resolutions(record),
        *describe_leakage(record, get_test_sets(record)),
        *describe_unverified_rows(record),
        *_describe_dataset_issues(record),
        *_describe_undefined_scores(record),
    ]


def _describe_missing_rows(record: Record) -> Iterator[str]:
    for job in record.jobs:
        if job.status == "failed":
            yield f"{FAILURE_PREFIX} {job.detector}, {job.stage}, seed {job.seed}: {job.failure_reason}"
    labels = {detector.label for detector in record.detectors}
    if absent := [label for label in record.protocol_labels if label not in labels]:
        yield f"In the protocol, but not run: {join_words(absent)}."


def _describe_weak_rows(record: Record) -> Iterator[str]:
    """Compare with the trivial baselines per test set, because an average can hide a failure on one."""
    scores = ScoreTable(record)
    for table in record.tables:
        if not table.is_ranking or (metric := table.metrics[0]) in _RATES:
            continue
        titles = get_test_set_titles(record, [column.test_set for column in table.columns])
        for test_set, title in titles.items():
            columns = [column for column in table.columns if column.test_set == test_set]
            rows = scores.rank_rows(table.replace(columns=columns))
            values = [(row, value) for row in rows if (value := row.cells[metric][-1].value) is not None]
            baseline = max((value for row, value in values if row.is_trivial_baseline), default=-1)
            if weak := [
                row.label for row, value in values if not row.is_trivial_baseline and value <= baseline
            ]:
                location = ", ".join(filter(None, [table.title, title if len(titles) > 1 else None]))
                prefix = f"{location}: no" if location else "No"
                yield f"{prefix} better than a map that ignores the image: {join_words(weak)}."


def _describe_mixed_resolutions(record: Record) -> Iterator[str]:
    scores, size = ScoreTable(record), record.image_size
    tables = [table for table in record.tables if not table.is_breakdown]
    if labels := dict.fromkeys(label for table in tables for label in list_mixed_resolutions(scores, table)):
        yield (
            f"{join_words(list(labels))}: scored at each image's own resolution, beside scores at "
            f"{size}×{size}. To score all alike, set score.resolution to original."
        )


def describe_leakage(record: Record, test_sets: Container[StageDataset]) -> Iterator[str]:
    """Report train-test leakage and small effective sample sizes in `test_sets`."""
    titles = get_test_set_titles(record, list(get_test_sets(record)))
    datasets = {dataset.name: dataset for dataset in record.datasets}
    for key, test_set in get_test_sets(record).items():
        if key not in test_sets:
            continue
        title, dataset = titles[key], datasets[test_set.dataset]
        if test_set.leaked_count:
            prefix = f"{title}, split by image" if dataset.split_by == "image" else title
            bound = "" if "names" in test_set.leak_evidence else "at least "
            count = f"{bound}{test_set.leaked_count} of {dataset.test_count}"
            yield f"{prefix}: {count} test forgeries share a source photo with the training data."
        if 0 < (sample_size := test_set.effective_sample_size) < TRUSTED_GROUPS:
            size = f"{sample_size:g} independent source photo{'s' * (sample_size != 1)}"
            yield f"{title}: the test set is worth only {size}, too few to trust an interval or a tie."
    yield from describe_checkpoint_leakage(record, test_sets)


def describe_unverified_rows(record: Record) -> Iterator[str]:
    """Report the rows of external predictions, and those whose detector has changed."""
    for detector in record.detectors:
        if detector.name is None:
            yield f"{detector.label}: another tool made its maps; its training data is not known."
        if detector.is_outdated:
            yield f"{detector.label}: its file has changed since this row was measured."


def _describe_dataset_issues(record: Record) -> Iterator[str]:
    modes = {job.inference.mode if job.inference else "resize" for job in record.jobs}
    is_resized = "resize" in modes or not modes
    for dataset in record.datasets:
        title = get_dataset_titles(record)[dataset.name]
        if count := dataset.missing_count:
            yield f"{title}: this copy lacks the images of {count} forgeries."
        if count := dataset.surplus_count:
            yield f"{title}: this copy has {count} forgeries more than were published."
        if count := dataset.excluded_count:
            yield f"{title}: {count} forgeries are left out, as their masks do not fit them."
        if count := dataset.untrained_authentic_count:
            yield (
                f"{title}: the train and val lists name {count} authentic image{'s' * (count > 1)}, "
                f"which {'are' if count > 1 else 'is'} neither trained nor tested on."
            )
        if count := dataset.undecoded_count:
            yield (
                f"{title}: {count} training images were audited for leaks by source name and path only, not "
                "by content. Its validation and test images were audited in full."
            )
        if (count := dataset.empty_after_resize_count) and is_resized:
            yield f"{title}: {count} thin forgeries vanish when resized; they still count."
        if 0 < dataset.test_count < (dataset.largest_group or 0):
            yield (
                f"{title}: shared source photos link {dataset.largest_group} forgeries into one group, "
                "too large for the test split, which therefore need not be typical of the dataset."
            )


def _describe_undefined_scores(record: Record) -> Iterator[str]:
    titles = get_test_set_titles(record, list(get_test_sets(record)))
    table_metrics = {metric for table in record.tables for metric in table.metrics}
    cases = [
        (titles[row.stage, row.dataset], METRIC_NAMES[row.metric], row.undefined_count)
        for row in record.scores
        if row.undefined_count and row.metric in table_metrics
    ]
    for title, metric, count in dict.fromkeys(cases):
        yield f"{title}: per-image {metric} leaves out {count} images whose masks have one class."
