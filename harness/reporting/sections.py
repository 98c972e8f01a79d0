"""Format the sections of a page below its rankings, as markdown blocks."""

import html
import json
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import batched, product
from statistics import fmean
from textwrap import indent
from typing import get_args
from urllib.parse import quote

from harness.artifacts.record import DatasetEntry, JobEntry, PublishedTable, Record, StageEntry, TableEntry
from harness.config.evaluation import IMAGE_METRICS, Average, ThresholdRule
from harness.config.training import TrainingConfig
from harness.metrics.scores import ORACLES, RANKING_METRICS
from harness.reporting.score_table import (
    DEFAULT_SCORING,
    LEGACY_MARK,
    METRIC_NAMES,
    ScoreTable,
    StageDataset,
    create_table,
    get_column_titles,
    get_dataset_titles,
    get_test_set_titles,
    get_test_sets,
    join_words,
)
from harness.reporting.tables import (
    AVERAGE_DESCRIPTIONS,
    ORACLE,
    TextColumn,
    create_label_column,
    escape_markdown,
    format_cell,
    format_code,
    format_columns,
    format_heading,
    format_list,
    format_metric_description,
    format_ranking,
    format_table,
    group_metrics,
)
from harness.reporting.weights import UNKNOWN, format_checkpoint_leak, list_checkpoints
from harness.utils.logging import format_duration

RULE_NAMES = {"fixed": "0.5", "validation": "validation", "best": "best", "best-per-image": "best per image"}
_AVERAGE_NAMES = {"image": "Per image", "pooled": "Pooled"}


def format_details_section(record: Record) -> Iterator[str]:
    """Format a collapsible block for each test set that is in a ranking or a breakdown."""
    by_scoring = {
        key: ScoreTable(record, *key)
        for key in product(get_args(Average), get_args(ThresholdRule))
        if key[1] != "validation" or record.has_validation_data
    }
    scores = by_scoring[record.evaluation.average, record.evaluation.threshold_rule]
    in_tables = {
        column.test_set for table in record.tables if not table.is_matrix for column in table.columns
    }
    if test_sets := [test_set for test_set in get_test_sets(record) if test_set in in_tables]:
        yield "## Each test set in detail"
    for test_set, title in get_test_set_titles(record, test_sets).items():
        summary = html.escape(" ".join(title.split()))
        yield f"<details{' open' * (len(test_sets) == 1)}><summary>{summary}</summary>"
        for scoring in filter(by_scoring.__contains__, dict.fromkeys([scores.scoring, DEFAULT_SCORING])):
            yield from _format_intervals(by_scoring[scoring], test_set, record.evaluation.displayed_metrics)
        yield from _format_all_scorings(scores, list(by_scoring.values()), test_set)
        for table in record.tables:
            if table.is_breakdown and table.columns[0].test_set == test_set:
                yield from _format_breakdown(scores, table)
        yield "</details>"


def _format_intervals(
    scores: ScoreTable, test_set: StageDataset, metrics: Sequence[str], *, require_intervals: bool = True
) -> Iterator[str]:
    rows = scores.rank_rows(create_table([test_set], metrics))
    if require_intervals and not any(row.cells[metric][0].interval for row in rows for metric in metrics):
        return
    yield format_metric_description(scores, metrics)
    for group in batched(metrics, 3):
        columns: list[TextColumn] = []
        for metric in group:
            cells = [row.cells[metric][0] for row in rows]
            columns.append((METRIC_NAMES[metric], [format_cell(cell, show_std=True) for cell in cells]))
            columns.append(("95% interval", [cell.interval_text for cell in cells]))
        yield from format_columns([create_label_column(rows)], columns)


def _format_all_scorings(
    scores: ScoreTable, variants: list[ScoreTable], test_set: StageDataset
) -> Iterator[str]:
    excluded = (*RANKING_METRICS, *IMAGE_METRICS)
    metric = next((name for name in scores.record.evaluation.metrics if name not in excluded), "f1")
    table = create_table([test_set], [metric])
    rows, columns = scores.rank_rows(table), []
    for variant in variants:
        cells = {row.label: format_cell(row.cells[metric][0]) for row in variant.rank_rows(table)}
        heading = f"{_AVERAGE_NAMES[variant.average]}, {RULE_NAMES[variant.rule]}"
        columns.append(
            (heading + f" ({ORACLE})" * (variant.rule in ORACLES), [cells[row.label] for row in rows])
        )
    yield f"{METRIC_NAMES[metric]} under every average and rule. An **{ORACLE}** sees the test labels."
    yield from format_columns([create_label_column(rows)], columns)


def _format_breakdown(scores: ScoreTable, table: TableEntry) -> Iterator[str]:
    (metric,), rows, columns = table.metrics, scores.rank_rows(table), []
    for index, title in enumerate(get_column_titles(scores.record, table)):
        heading = escape_markdown(title) + f" ({table.columns[index].image_count})" * bool(table.by)
        columns.append((heading, [format_cell(row.cells[metric][index]) for row in rows]))
    subject = "By attack."
    if table.by:
        subject = f"By {escape_markdown(table.by[0].replace('-', ' '))}, with the number of images."
    yield f"{subject} {format_metric_description(scores, [metric])}"
    yield from format_columns([create_label_column(rows)], columns)


def format_appendix(record: Record, name: str) -> Iterator[str]:
    """Format the sections that follow the details. `name` is the page's file stem."""
    yield from _format_authentic_section(record)
    yield from _format_published_section(record)
    yield from _format_data_section(record)
    yield from _format_checkpoints_section(record)
    yield from _format_detectors_section(record)
    yield from _format_training_section(record)
    yield from ("## Provenance", format_list(list(_describe_provenance(record, name))))


def _format_authentic_section(record: Record) -> Iterator[str]:
    if not (
        test_sets := [key for key, test_set in get_test_sets(record).items() if test_set.authentic_count]
    ):
        return
    average, rule = record.evaluation.average, record.evaluation.threshold_rule
    if rule in ORACLES:
        rule = "validation" if record.has_validation_data else "fixed"
    yield "## Authentic images"
    scores = ScoreTable(record, average, rule)
    yield from format_ranking(scores, create_table(test_sets, ["image-auc", "false-alarm"]), show_ranks=False)
    # A record of release 0.1.0 has no image-level metric but AUC.
    origin = "image's score" if scores.image_rules else "map's highest value"
    yield (
        f"Image AUC tells forged images from authentic ones by each {origin}. False alarms are the share "
        f"of authentic images' pixels flagged, {AVERAGE_DESCRIPTIONS[average]}, at F1's {rule} threshold."
    )
    if scores.image_rules:
        for test_set, title in get_test_set_titles(record, test_sets).items():
            yield f"### {escape_markdown(title)}"
            yield from _format_intervals(scores, test_set, IMAGE_METRICS, require_intervals=False)
    if any(row.is_legacy for row in record.scores if row.metric == "image-auc" and not row.attack):
        yield (
            f"{LEGACY_MARK} Scored by an earlier release, from each map's highest value after resizing, "
            "which depends on the image's resolution."
        )


def _format_published_section(record: Record) -> Iterator[str]:
    if not record.published:
        return
    yield "## Published figures"
    yield "These are copied from print, were not measured here, and are not ranked among the figures above."
    for table in record.published:
        yield f"### {escape_markdown(table.title)}"
        yield from _format_published_table(table)
        if table.note:
            yield escape_markdown(table.note)


def _format_published_table(table: PublishedTable) -> Iterator[str]:
    rows = table.rows.values()
    values = [value for row in rows for value in row if value is not None]
    decimals = max((-int(Decimal(str(value)).as_tuple().exponent) for value in values), default=0)
    cells = {
        (title, metric): ["–" if row[index] is None else f"{row[index]:.{decimals}f}" for row in rows]
        for index, (title, metric) in enumerate(product(table.columns, table.metrics))
    }
    for metrics in group_metrics(table.metrics, len(table.columns)):
        columns = [(format_heading(*key), column) for key, column in cells.items() if key[1] in metrics]
        yield from format_columns([("As published", list(map(escape_markdown, table.rows)))], columns)


def _format_data_section(record: Record) -> Iterator[str]:
    titles = {name: escape_markdown(title) for name, title in get_dataset_titles(record).items()}
    yield "## Data"
    header = ["Dataset", "Train", "Val", "Test", "Largest image", "Split", "Fingerprint", "Credit"]
    validated = {name for stage in record.stages for name in stage.val_on}
    dataset_rows = [
        [titles[dataset.name], *_format_dataset_cells(dataset, dataset.name in validated)]
        for dataset in record.datasets
    ]
    yield format_table(header, dataset_rows, left=[0, 5, 6, 7])
    test_counts = {dataset.name: dataset.test_count for dataset in record.datasets}
    header = ["Stage", "Starts from", "Trains on", "Tests on", "Leaked", "Found from"]
    stage_rows = [
        row
        for stage in record.stages
        for row in _format_stage_rows(stage, titles, test_counts, bool(list_checkpoints(record)))
    ]
    yield format_table(header, stage_rows, left=[0, 1, 2, 3, 5])
    yield (
        "Leaked counts the test forgeries that share a source photo with anything that the stage, or one "
        "that it starts from, trained on. Content shows a shared host photo, but not a shared donor or crop."
    )


def _format_dataset_cells(dataset: DatasetEntry, is_validated: bool) -> list[object]:
    split = "as listed" if dataset.split_seed is None else f"by {dataset.split_by}, seed {dataset.split_seed}"
    if not dataset.split_by:
        split = "none; `val_on` uses all" if is_validated else "test only"
    return [
        *(dataset.train_count, dataset.val_count, dataset.test_count),
        "×".join(map(str, dataset.largest_image)) if any(dataset.largest_image) else "–",
        split,
        format_code(dataset.split_hash),
        escape_markdown(dataset.credit),
    ]


def _describe_training_data(stage: StageEntry, titles: dict[str, str]) -> str:
    weights = {name: f" (weight {weight:g})" for name, weight in stage.sampling_weights.items()}
    text = ", ".join(titles[name] + weights.get(name, "") for name in stage.train_on)
    if stage.val_on:
        val_sets = ", ".join(titles[name] for name in stage.val_on)
        text = f"{text or 'Nothing'}; validates on {val_sets}"
    if text and stage.dropped_count:
        text += f", less {stage.dropped_count} images that share a source with held-out ones"
    if counts := stage.authentic_counts:
        text += f"; `train.authentic` adds {counts['train']} training and {counts['val']} validation images"
    return text


def _format_stage_rows(
    stage: StageEntry, titles: dict[str, str], test_counts: dict[str, int], has_checkpoints: bool
) -> Iterator[list[str]]:
    train_sets = _describe_training_data(stage, titles)
    stage_cells = [escape_markdown(stage.name), escape_markdown(stage.parent or "–"), train_sets or "–"]
    if not stage.test_sets:
        yield [*stage_cells, "–", "–", "–"]
    for test_set in stage.test_sets:
        authentic = f" (with {test_set.authentic_count} authentic images)" * bool(test_set.authentic_count)
        leaked = f"{test_set.leaked_count} of {test_counts[test_set.dataset]}"
        leak_cells = [leaked, " and ".join(test_set.leak_evidence)]
        if test_set.leaked_count is None:
            leak_cells = ["see Checkpoints" if has_checkpoints else "–", "–"]
        yield [*stage_cells, titles[test_set.dataset] + authentic, *leak_cells]
        stage_cells = ["", "", ""]


def _format_checkpoints_section(record: Record) -> Iterator[str]:
    if not (checkpoints := list_checkpoints(record)):
        return
    titles = get_test_set_titles(record, list(get_test_sets(record)))
    rows = [
        [
            escape_markdown(label),
            format_code(checkpoint.source) + ", fine-tuned" * checkpoint.finetune,
            format_code(checkpoint.digest[:12]),
            escape_markdown(", ".join(checkpoint.trained_on) or UNKNOWN),
            *(format_checkpoint_leak(record, checkpoint, test_set) for test_set in titles),
        ]
        for label, checkpoint in checkpoints.items()
    ]
    header = ["Detector", "Checkpoint", "Digest", "Trained on"]
    header += [f"Leaked in {escape_markdown(title)}" for title in titles.values()]
    yield from ("## Checkpoints", format_table(header, rows, left=[0, 1, 2, 3]))
    yield (
        "These counts compare each test set with the checkpoint's own training data, as far as the protocol "
        "loads it. The counts under Data apply only to rows that were trained here."
    )


def _format_detectors_section(record: Record) -> Iterator[str]:
    rows, option_lines = [], []
    labels_by_citation: dict[str, list[str]] = {}
    for detector in record.detectors:
        label = escape_markdown(detector.label)
        jobs = [job for job in record.jobs if job.detector == detector.label]
        job = next((job for job in jobs if job.parameter_count is not None), None)
        seconds = sum(job.seconds for job in jobs) / len(record.seeds)
        duration = format_duration(seconds) if seconds else "–"
        rows.append([label, escape_markdown(detector.fidelity or "–"), *_format_cost_cells(job), duration])
        paper = detector.paper and f"{detector.paper.rstrip('.')}."
        if citation := " ".join(filter(None, [paper, detector.departures])):
            labels_by_citation.setdefault(citation, []).append(detector.label)
        if options := (job.default_options if job else {}) | detector.options:
            option_lines.append(f"Options of {label}: {format_code(json.dumps(options, ensure_ascii=False))}")
    yield "## Detectors"
    header = ["Detector", "Built as", "Parameters", "GFLOPs", "Images/s", "Training"]
    yield format_table(header, rows, left=[0, 1])
    sizes = {job.inference.size if job.inference else record.image_size for job in record.jobs}
    size = f"{record.image_size}×{record.image_size}" if sizes <= {record.image_size} else "input-sized"
    has_accumulation = any("accumulate" in (job.training_config or {}) for job in record.jobs)
    yield (
        "GFLOPs are those of the convolutions and matrix products for one "
        f"{size} image, where a multiply-add counts as two. Images/s is "
        f"inference in float32, at the training batch size{', or that of its pieces' * has_accumulation}. "
        "Training is the time of all stages, for one seed."
    )
    citation_lines = [
        f"{escape_markdown(join_words(labels))}: {escape_markdown(citation)}"
        for citation, labels in labels_by_citation.items()
    ]
    if lines := citation_lines + option_lines:
        yield format_list(lines)


def _format_cost_cells(job: JobEntry | None) -> list[str]:
    if job is None:
        return ["–"] * 3
    return [
        f"{job.parameter_count:,}",
        "–" if job.flops is None else f"{job.flops / 1e9:,.2f}",
        "–" if job.images_per_second is None else f"{job.images_per_second:,.10g}",
    ]


def _format_training_section(record: Record) -> Iterator[str]:
    jobs_by_row: dict[tuple[str, str], list[JobEntry]] = {}
    for job in record.jobs:
        if job.status == "done" and job.training_config:
            jobs_by_row.setdefault((job.detector, job.stage), []).append(job)
    if rows := [
        [*map(escape_markdown, key), *_format_training_cells(jobs)] for key, jobs in jobs_by_row.items()
    ]:
        yield "## Training"
        yield format_table(["Detector", "Stage", "Recipe", "Epoch kept", "Time"], rows, left=[0, 1, 2])


def _format_training_cells(jobs: list[JobEntry]) -> list[str]:
    if not jobs[0].epochs:
        return ["nothing to train", "–", "–"]
    description = TrainingConfig.model_validate(jobs[0].training_config).format_summary()
    selected_epochs = ", ".join(str(job.selected_epoch) for job in jobs)
    return [description, selected_epochs, format_duration(fmean(job.seconds for job in jobs))]


def _describe_provenance(record: Record, name: str) -> Iterator[str]:
    if "\n" in record.command:  # a code span would lose the line breaks
        yield f"Made by \n\n{indent(record.command, ' ' * 6, lambda _: True)}\n\n  ."
    else:
        yield f"Made by {format_code(record.command)}."
    for detector in record.detectors:
        if detector.added_by:
            yield f"For {escape_markdown(detector.label)}, add {format_code(detector.added_by)}."
    yield f"The fingerprint of the protocol's data and settings is {format_code(record.settings_hash)}."
    yield from dict.fromkeys(_describe_environment(job) for job in record.jobs if job.device is not None)
    for reason in dict.fromkeys(filter(None, (job.nondeterminism_reason for job in record.jobs))):
        labels = dict.fromkeys(job.detector for job in record.jobs if job.nondeterminism_reason == reason)
        subject = escape_markdown(join_words(list(labels)))
        yield f"Training of {subject} is not exactly repeatable: {escape_markdown(reason)}."
    yield f"Scored by forgery-harness {escape_markdown(record.harness_version)}."
    stem = quote(name)
    yield (
        f"This page follows from [its record]({stem}.json), as do the [CSV]({stem}.csv) and "
        f"[LaTeX]({stem}.tex) exports."
    )


def _describe_environment(job: JobEntry) -> str:
    device = f"{job.device}{', compiled' * job.is_compiled}{', deterministic' * job.is_deterministic}"
    versions = join_words([f"{package} {version}" for package, version in job.versions.items()])
    verb = "Trained" if job.training_config else "Evaluated"
    return f"{verb} on {escape_markdown(device)}, with {escape_markdown(versions)}."
