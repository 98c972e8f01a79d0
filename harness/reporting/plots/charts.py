"""Create the charts of a leaderboard: threshold, robustness, cost and training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.artifacts.record import ColumnEntry, JobEntry, Record, TableEntry
from harness.config.augmentation import format_attack_title, parse_attack
from harness.config.evaluation import SweepConfig
from harness.metrics.scores import ORACLES, RANKING_METRICS
from harness.reporting.plots.chart import TRAINING_LOSS, Chart, Panel, Plot, Series
from harness.reporting.score_table import (
    METRIC_NAMES,
    ScoreTable,
    StageDataset,
    get_test_set_titles,
    get_test_sets,
    join_words,
    list_titles_with_convention,
)
from harness.reporting.tables import AVERAGE_DESCRIPTIONS, describe_metrics, describe_scope

# The axis label of each attack, and its mildest level.
_ATTACK_AXES = {
    "jpeg": ("JPEG quality", 100),
    "webp": ("WebP quality", 100),
    "blur": ("blur kernel size", 1),
    "noise": ("noise, SNR in dB", 100),
    "rescale": ("rescaling factor", 1),
}
_THROUGHPUT_LABEL, _TIME_LABEL = "Images per second", "Training time in seconds"
_COST_LABELS = ("Parameters", "FLOPs per image", _THROUGHPUT_LABEL, _TIME_LABEL)
_LOSS_LEGEND = "Training loss (validation loss has the detector's own line and marker)"


def create_charts(scores: ScoreTable) -> list[Chart]:
    """Return the charts for which the record has data, in page order."""
    factories = _create_threshold_chart, _create_robustness_chart, _create_cost_chart, _create_training_charts
    return [chart for factory in factories for chart in factory(scores)]


def _create_threshold_chart(scores: ScoreTable) -> Iterator[Chart]:
    by_test_set: dict[StageDataset, list[Panel]] = {}
    for test_set in get_test_sets(scores.record):
        panels = list(_create_threshold_panels(scores, test_set))
        # A stage that only evaluates its parent's weights under attacks repeats the parent's curves.
        if panels and not any(
            test_set[1] == key[1] and panels == other for key, other in by_test_set.items()
        ):
            by_test_set[test_set] = panels
    if not by_test_set:
        return
    panels = [
        replace(panel, title=_join_titles(title, panel.title))
        for test_set, title in get_test_set_titles(scores.record, list(by_test_set)).items()
        for panel in by_test_set[test_set]
    ]
    is_multi_seed = len(scores.record.seeds) > 1
    caption = [
        f"Pixel F1 {AVERAGE_DESCRIPTIONS[scores.average]}, at each threshold, with no attack.",
        *["A curve is the mean over seeds."] * is_multi_seed,
        "The curves use the test labels, so their peaks are oracle figures.",
    ]
    if len({dataset for _, dataset in by_test_set}) < len(by_test_set):
        caption.append("A title's last brackets hold the stage whose weights were tested.")
    if any(series.markers for panel in panels for series in panel.series):
        caption.append(
            f"A marker stands at the threshold that validation chose{' for a seed' * is_multi_seed}."
        )
    yield Chart(Plot("threshold.svg", "F1 against threshold", " ".join(caption)), panels)


def _create_threshold_panels(scores: ScoreTable, test_set: StageDataset) -> Iterator[Panel]:
    record = scores.record
    thresholds = SweepConfig(**record.evaluation.sweep).list_thresholds()
    selected = {
        row.detector: [seed.threshold_value for seed in row.seed_scores if seed.threshold_value is not None]
        for row in record.scores
        if (row.stage, row.dataset, row.attack) == (*test_set, None)
        and (row.metric, row.average, row.threshold_rule) == ("f1", scores.average, "validation")
        and not row.is_trivial_baseline
    }
    curves = {}
    for curve in record.curves:
        if (curve.stage, curve.dataset) == test_set:
            markers = [
                (x, float(np.interp(x, thresholds, curve.f1))) for x in selected.get(curve.detector, [])
            ]
            curves[curve.detector] = Series(curve.detector, thresholds, curve.f1, markers)
    for labels, title in _group_detectors(scores, lambda column: column.test_set == test_set).items():
        if curves.keys() & labels:
            series = [curves[label] for label in (*labels, *scores.baseline_labels) if label in curves]
            yield Panel(title, "Threshold", "Test F1", series, "threshold")


def _create_robustness_chart(scores: ScoreTable) -> Iterator[Chart]:
    record, main_metric = scores.record, scores.record.evaluation.displayed_metrics[0]
    clean_columns = [
        (table, column) for table in record.tables for column in table.columns if _list_attacks(table, column)
    ]
    titles = get_test_set_titles(record, [column.test_set for _, column in clean_columns])
    panels: list[Panel] = []
    legacy_labels: dict[str, list[str]] = {}  # by plotted metric
    for table, column in clean_columns:
        # For a filtered test set, the record has only the metrics of its table.
        metric = main_metric if main_metric in table.metrics or not column.where else table.metrics[0]
        filters = [f"only where {key} is {join_words(values, 'or')}" for key, values in column.where.items()]
        title = _join_titles(titles[column.test_set], *filters)
        for panel in _create_robustness_panels(scores, table, column, metric, title):
            if panel not in panels:
                panels.append(panel)
                labels = [series.label for series in panel.series]
                legacy_labels.setdefault(metric, []).extend(
                    scores.list_legacy_labels(labels, [column], metric)
                )
    if not panels:
        return
    caption = list(describe_metrics(scores, list(legacy_labels)))
    for metric, labels in legacy_labels.items():
        caption += _describe_legacy_series(labels, metric)
    caption.append("Attacks grow stronger to the right, in steps that are not to scale.")
    caption += _describe_error_bars(panels)
    yield Chart(Plot("robustness.svg", "Robustness to attacks", " ".join(caption)), panels)


def _list_attacks(table: TableEntry, clean: ColumnEntry) -> list[str]:
    """Return the attacks under which `table` repeats the column `clean`."""
    return [
        column.attack for column in table.columns if column.attack and column.replace(attack=None) == clean
    ]


def _create_robustness_panels(
    scores: ScoreTable, table: TableEntry, clean: ColumnEntry, metric: str, title: str
) -> Iterator[Panel]:
    attacks = _list_attacks(table, clean)
    # The attacks of a panel differ only in their last level. Upscaling and downscaling get separate panels.
    groups: dict[tuple[str, str, bool], list[tuple[str, float]]] = {}
    for attack in attacks:
        *leading, last = parse_attack(attack)
        key = " + ".join(map(str, leading)), last.name, last.low > _ATTACK_AXES[last.name][1]
        groups.setdefault(key, []).append((attack, last.low))
    for (prefix, name, _), levels in groups.items():
        x_label, mildest_level = _ATTACK_AXES[name]
        ticks: dict[str | None, str] = {None: "none"}
        if prefix in attacks:
            ticks[prefix] = format_attack_title(prefix)
        levels.sort(key=lambda pair: abs(pair[1] - mildest_level))
        ticks |= {attack: f"{level:g}" for attack, level in levels}
        columns = [clean.replace(attack=attack) for attack in ticks]
        if series := list(_create_score_series(scores, scores.list_labels(table), columns, metric)):
            for baseline in _create_score_series(scores, scores.baseline_labels, columns, metric):
                series.append(replace(baseline, markers=(), error_bars=()))
            x_label = f"{format_attack_title(prefix)}, then {x_label}" if prefix else x_label
            x_label = x_label[0].upper() + x_label[1:]
            yield Panel(title, x_label, _get_y_label(scores, metric), series, "levels", list(ticks.values()))


def _create_score_series(
    scores: ScoreTable, labels: list[str], columns: list[ColumnEntry], metric: str
) -> Iterator[Series]:
    for label in labels:
        cells = [scores.get_cell(label, column, metric) for column in columns]
        if markers := [(x, cell.value) for x, cell in enumerate(cells) if cell.value is not None]:
            bars = [(x, cell.interval[0], cell.interval[1]) for x, cell in enumerate(cells) if cell.interval]
            yield Series(label, range(len(cells)), [cell.value for cell in cells], markers, bars)


def _create_cost_chart(scores: ScoreTable) -> Iterator[Chart]:
    record = scores.record
    rankings = [
        table for table in record.tables if table.is_ranking and any(map(scores.has_data, table.columns))
    ]
    # Tables that differ from the first only in their detectors get one row of panels each.
    tables: dict[tuple[str, ...], TableEntry] = {}
    for table in rankings:
        if table.key == rankings[0].key:
            tables.setdefault(tuple(scores.list_labels(table)), table)
    rows = [
        list(_create_cost_panels(scores, table, table.title * (len(tables) > 1))) for table in tables.values()
    ]
    if not (panels := [panel for row in rows for panel in row]):
        return
    table, metric = rankings[0], rankings[0].metrics[0]
    source = f"“{table.title}”" if table.title else "the first table"
    suffix = ": the average of its columns" * (sum(map(scores.has_data, table.columns)) > 1)
    labels = [label for group in tables for label in group]
    caption = [
        f"The score that ranks {source if len(tables) == 1 else 'each table'}{suffix}.",
        *describe_scope(scores, table),
        *describe_metrics(scores, [metric]),
        *_describe_legacy_series(scores.list_legacy_labels(labels, table.columns, metric), metric),
    ]
    if titles := [
        title for title in list_titles_with_convention(record, table) if title not in " ".join(caption)
    ]:
        caption.append(f"The score covers {join_words(titles)}.")
    caption += _describe_error_bars(panels)
    caption.append("Costs are on log scales; one that is zero or unknown has no point.")
    x_labels, devices = {panel.x_label for panel in panels}, {job.device for job in record.jobs} - {None}
    if _TIME_LABEL in x_labels and len(stages := _list_required_stages(scores, table)) < len(record.stages):
        caption.append(f"Training time covers only {join_words(stages)}.")
    if x_labels & {_THROUGHPUT_LABEL, _TIME_LABEL} and len(devices) > 1:
        caption.append("The jobs ran on different hardware, so speeds and times do not compare.")
    column_count = max(map(len, rows)) if len(rows) > 1 else None
    yield Chart(Plot("cost.svg", "Score against cost", " ".join(caption)), panels, column_count=column_count)


def _create_cost_panels(scores: ScoreTable, table: TableEntry, title: str) -> Iterator[Panel]:
    metric, stages = table.metrics[0], _list_required_stages(scores, table)
    cells = {row.label: row.cells[metric][-1] for row in scores.rank_rows(table)}
    costs = {label: _get_costs(scores.record, label, stages) for label in scores.list_labels(table)}
    for index, x_label in enumerate(_COST_LABELS):
        series = []
        for label in costs:
            if (cost := costs[label][index]) and (cell := cells[label]).value is not None:
                bars = [(cost, cell.interval[0], cell.interval[1])] if cell.interval else []
                series.append(Series(label, markers=[(cost, cell.value)], error_bars=bars))
        if len(series) > 1:
            yield Panel(title, x_label, _get_y_label(scores, metric), series, "log")


def _get_costs(record: Record, label: str, stages: list[str]) -> list[float | None]:
    """Return the costs in the order of `_COST_LABELS`. Like the page, profile by the first trained job."""
    jobs = [job for job in record.jobs if job.detector == label and job.parameter_count is not None]
    if not jobs:
        return [None] * len(_COST_LABELS)
    seconds = sum(job.seconds for job in jobs if job.stage in stages) / len(record.seeds)
    return [jobs[0].parameter_count, jobs[0].flops, jobs[0].images_per_second, seconds]


def _list_required_stages(scores: ScoreTable, table: TableEntry) -> list[str]:
    """Return the stages that `table` evaluates, and their ancestors."""
    parents = {stage.name: stage.parent for stage in scores.record.stages}
    required = set()
    for column in filter(scores.has_data, table.columns):
        stage: str | None = column.stage
        while stage:
            required.add(stage)
            stage = parents[stage]
    return [stage for stage in parents if stage in required]


def _create_training_charts(scores: ScoreTable) -> Iterator[Chart]:
    record = scores.record
    jobs = [job for job in record.jobs if job.history]
    if not any(job.epochs > 1 for job in jobs):
        return
    stages = [stage.name for stage in record.stages if any(job.stage == stage.name for job in jobs)]
    notes = "A marker stands at the epoch whose weights were kept."
    notes += " Each seed has its own line." * (len(record.seeds) > 1)

    caption = f"Mean per-image F1 on the validation split, at each epoch's best threshold there. {notes}"
    panels = [panel for stage in stages for panel in _create_f1_panels(scores, jobs, stage)]
    yield Chart(Plot("training.svg", "Validation F1 during training", caption), panels)

    caption = f"Each detector has its own loss and its own scale, so the panels do not compare. {notes}"
    labels = dict.fromkeys(job.detector for job in jobs)
    panels = [_create_loss_panel([job for job in jobs if job.detector == label], stages) for label in labels]
    column_count = None if len(stages) == 1 else min(len(panels), 3 if len(stages) <= 4 < len(panels) else 2)
    plot = Plot("losses.svg", "Losses during training", caption)
    yield Chart(plot, panels, False, column_count, legend_titles={TRAINING_LOSS: _LOSS_LEGEND})


def _create_f1_panels(scores: ScoreTable, jobs: list[JobEntry], stage: str) -> Iterator[Panel]:
    for labels, title in _group_detectors(scores, lambda column: column.stage == stage).items():
        panel_jobs = [job for job in jobs if job.stage == stage and job.detector in labels]
        if series := [_create_history_series(job, "val_f1", range(1, job.epochs + 1)) for job in panel_jobs]:
            yield Panel(_join_titles(f"Stage {stage}", title), "Epoch", "Validation F1", series, "epochs")


def _create_loss_panel(jobs: list[JobEntry], stages: list[str]) -> Panel:
    """Several stages are drawn side by side, at equal widths."""
    series = []
    for job in jobs:
        x: Sequence[float] = range(1, job.epochs + 1)
        if len(stages) > 1:
            x = [stages.index(job.stage) + 0.9 * ((epoch - 0.5) / job.epochs - 0.5) for epoch in x]
        series.append(Series(TRAINING_LOSS, x, job.history["train_loss"]))
        series.append(_create_history_series(job, "val_loss", x))
    if len(stages) == 1:
        return Panel(jobs[0].detector, "Epoch", "Loss", series, "epochs")
    epoch_ranges = {job.stage: f"1–{job.epochs}" for job in jobs}
    tick_labels = [f"{stage}\n{epoch_ranges.get(stage, '–')}" for stage in stages]
    return Panel(jobs[0].detector, "Stage and epochs", "Loss", series, "stages", tick_labels)


def _create_history_series(job: JobEntry, key: str, x: Sequence[float]) -> Series:
    y, index = job.history[key], (job.selected_epoch or job.epochs) - 1
    return Series(job.detector, x, y, [(x[index], y[index])])


def _group_detectors(
    scores: ScoreTable, predicate: Callable[[ColumnEntry], bool]
) -> dict[tuple[str, ...], str]:
    """Map each panel's labels to its title, following the tables that have a column matching `predicate`."""
    all_labels = tuple(detector.label for detector in scores.record.detectors)
    groups: dict[tuple[str, ...], str] = {}
    for table in scores.record.tables:
        if not table.is_breakdown and any(map(predicate, table.columns)):
            groups.setdefault(tuple(scores.list_labels(table)), table.title)
    if not groups or all_labels in groups:
        return {all_labels: ""}
    ungrouped = tuple(label for label in all_labels if not any(label in group for group in groups))
    return {labels: title for labels, title in (groups | {ungrouped: "in no table"}).items() if labels}


def _get_y_label(scores: ScoreTable, metric: str) -> str:
    name = METRIC_NAMES[metric].removesuffix(" (oracle)")
    has_oracle_threshold = scores.rule in ORACLES and metric not in RANKING_METRICS
    return f"{name} (oracle)" if has_oracle_threshold else METRIC_NAMES[metric]


def _describe_legacy_series(labels: list[str], metric: str) -> Iterator[str]:
    if labels:
        yield (
            f"The exception is the {METRIC_NAMES[metric]} of {join_words(list(dict.fromkeys(labels)))}, "
            "which an earlier release scored at that metric's own best threshold on the validation split."
        )


def _describe_error_bars(panels: list[Panel]) -> Iterator[str]:
    if any(series.error_bars for panel in panels for series in panel.series):
        yield "Bars are 95% intervals."


def _join_titles(*titles: str) -> str:
    return "; ".join(filter(None, titles))
