"""Format markdown tables of scores, and the sentences that define those scores."""

import re
from collections.abc import Iterable, Iterator, Sequence
from math import ceil

from tabulate import tabulate

from harness.artifacts.record import Record, TableEntry
from harness.config.evaluation import IMAGE_METRICS, IMAGE_THRESHOLD_METRICS, get_plain_metric
from harness.metrics.bootstrap import MIN_GROUPS, TRUSTED_GROUPS
from harness.metrics.scores import ORACLES, RANKING_METRICS
from harness.reporting.score_table import (
    COLLAPSE_MARK,
    LEGACY_MARK,
    METRIC_NAMES,
    TIE_MARK,
    Cell,
    Row,
    ScoreTable,
    get_column_titles,
    get_dataset_titles,
    get_test_sets,
    join_words,
)
from harness.reporting.weights import describe_inference

ORACLE = "oracle"
AVERAGE_DESCRIPTIONS = {
    "image": "as the mean of per-image scores",
    "pooled": "from counts pooled over each test set",
}
_RULE_DESCRIPTIONS = {
    "fixed": "at the fixed threshold 0.5",
    "validation": "at the threshold at which F1 is best on the validation split",
    "best": f"at the best single threshold on the test split ({ORACLE}: it sees the test labels)",
    "best-per-image": f"at each image's own best threshold ({ORACLE}: it sees the test labels)",
}
_IMAGE_RULE_DESCRIPTIONS = _RULE_DESCRIPTIONS | {
    "validation": "at the threshold at which image F1 is best on the validation split",
    "best": f"at image F1's best threshold on the test split ({ORACLE}: it sees the test labels)",
}
_FALLBACK_DESCRIPTION = "at the fixed threshold 0.5, for lack of authentic validation images to select one on"
PERMUTED_NOTE = (
    f"A permuted score takes the better of each map and its inverse ({ORACLE}: it sees the test labels)."
)
COLLAPSE_NOTE = (
    f"{COLLAPSE_MARK} Collapsed: it gives one class to over 99% of the forged and the untouched pixels."
)
TIE_NOTE = f"{TIE_MARK} marks a row that a paired test cannot tell from the leader, at the 5% level."
LEGACY_THRESHOLD_NOTE = (
    f"{LEGACY_MARK} Scored by an earlier release, at the metric's own best threshold on the validation "
    "split and not at F1's."
)
_MAX_SCORE_COLUMNS = 9
_SPECIAL_CHARACTER = re.compile(r"[\\`*\[\]<>~$&#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_PREFIX = re.compile(r"[-+]|\d+[.)]( |$)")
_LIST_MARKER = re.compile(r"(?=[-+.)])")
TextColumn = tuple[str, list[str]]  # heading, cells


def escape_markdown(value: object) -> str:
    """Format `value` as literal inline text. `format_table` escapes pipes."""
    escaped = _SPECIAL_CHARACTER.sub(r"\\\g<0>", " ".join(str(value).split()))
    return _LIST_MARKER.sub(r"\\", escaped, count=1) if _LIST_PREFIX.match(escaped) else escaped


def format_code(value: str) -> str:
    """Format `value` as a code span."""
    fence = "`" * (1 + max(map(len, re.findall("`+", value)), default=0))
    padding = " " if "`" in value else ""
    return f"{fence}{padding}{' '.join(value.splitlines())}{padding}{fence}"


def format_list(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: Sequence[int]) -> str:
    """Format a pipe table. The column indices in `left` are left-aligned, and the others right-aligned."""
    # A table is split at its pipes before any inline markup is parsed, so this applies to code spans too.
    header, *rows = ([str(cell).replace("|", r"\|") for cell in row] for row in (header, *rows))
    alignment = ["left" if index in left else "right" for index in range(len(header))]
    return tabulate(rows, header, tablefmt="pipe", disable_numparse=True, colalign=alignment)


def format_columns(key_columns: list[TextColumn], columns: list[TextColumn]) -> Iterator[str]:
    """Split `columns` evenly into as few tables as fit a page, and start each with `key_columns`."""
    width = ceil(len(columns) / ceil(len(columns) / _MAX_SCORE_COLUMNS))
    left = [index for index, (heading, _) in enumerate(key_columns) if heading != "Rank"]
    for start in range(0, len(columns), width):
        header, cells = zip(*key_columns, *columns[start : start + width], strict=True)
        yield format_table(header, list(zip(*cells, strict=True)), left)


def format_heading(title: str, metric: str) -> str:
    return f"{escape_markdown(title)} {METRIC_NAMES[metric]}"


def format_cell(cell: Cell, *, show_std: bool = False) -> str:
    text = (f"**{cell.text}**" if cell.is_best else cell.text) + cell.marks
    return f"{text} ± {cell.format_number(cell.seed_std)}" if show_std and cell.seed_std is not None else text


def create_label_column(rows: Sequence[Row]) -> TextColumn:
    labels = [f"*{row.label}*" if row.is_trivial_baseline else escape_markdown(row.label) for row in rows]
    return "Detector", labels


def group_metrics(
    metrics: Sequence[str], column_count: int, max_columns: int = _MAX_SCORE_COLUMNS
) -> list[list[str]]:
    """Return one group of all `metrics` if their columns fit in `max_columns`, else one group per metric."""
    return [list(metrics)] if column_count * len(metrics) <= max_columns else [[name] for name in metrics]


def format_ranking(
    scores: ScoreTable,
    table: TableEntry,
    default_scores: ScoreTable | None = None,
    *,
    show_ranks: bool = True,
) -> Iterator[str]:
    """Format the ranking of `table`, with a column for `default_scores`. Split a wide table."""
    rows, titles, metrics = scores.rank_rows(table), get_column_titles(scores.record, table), table.metrics
    label_column = create_label_column(rows)
    rank_column = ("Rank", [f"{TIE_MARK * row.is_tied} {row.rank or ''}".strip() for row in rows])
    key_columns = [rank_column, label_column] if show_ranks else [label_column]

    def create_column(index: int, title: str, metric: str) -> TextColumn:
        cells = [format_cell(row.cells[metric][index], show_std=index == -1) for row in rows]
        return format_heading(title, metric), cells

    summary = [create_column(-1, "Average" if len(titles) > 1 else titles[0], metric) for metric in metrics]
    averages = [row.cells[metrics[0]][-1] for row in rows]
    if any(cell.interval for cell in averages):
        summary.insert(1, ("95% interval", [cell.interval_text for cell in averages]))
    if default_scores and metrics[0] not in (*RANKING_METRICS, *IMAGE_METRICS):
        defaults = {row.label: row.cells[metrics[0]][-1] for row in default_scores.rank_rows(table)}
        heading = f"{METRIC_NAMES[metrics[0]]} per image, at the validation threshold"
        summary.append((heading, [format_cell(defaults[row.label], show_std=True) for row in rows]))
    column_groups = [
        [create_column(index, title, metric) for index, title in enumerate(titles) for metric in group]
        for group in (group_metrics(metrics, len(titles)) if len(titles) > 1 else [])
    ]
    if len(column_groups) == 1 and len(column_groups[0]) + len(summary) < _MAX_SCORE_COLUMNS:
        summary = column_groups.pop() + summary
    yield from format_columns(key_columns, summary)
    for columns in column_groups:
        yield from format_columns([label_column], columns)


def format_matrix(scores: ScoreTable, table: TableEntry) -> Iterator[str]:
    """Format `table` with one row per detector and stage."""
    titles, rows = scores.create_matrix(table)
    key_columns = [create_label_column(rows), ("Stage", [escape_markdown(row.stage) for row in rows])]
    for metrics in group_metrics(table.metrics, len(titles)):
        columns = [
            (format_heading(title, metric), [format_cell(row.cells[metric][index]) for row in rows])
            for index, title in enumerate(titles)
            for metric in metrics
        ]
        yield from format_columns(key_columns, columns)


def describe_scope(scores: ScoreTable, table: TableEntry) -> Iterator[str]:
    """Describe, in plain text, the dataset and filter that all columns share, and a small sample size."""
    column = next(filter(scores.has_data, table.columns))
    if (table.by or len(table.columns) > 1) and len({other.dataset for other in table.columns}) == 1:
        yield f"Tested on {get_dataset_titles(scores.record)[column.dataset]}."
    for key, values in column.where.items():
        if key not in table.by:
            yield f"Only forgeries whose {key} is {join_words(values, 'or')}."
    if set(table.metrics) & set(IMAGE_METRICS):
        yield from describe_missing_authentic(scores.record, table)
        if column.where:
            yield "Image-level metrics compare these forgeries with all the authentic images."
    if column.where and scores.rule in ("best", "validation"):
        yield "The threshold is that of the whole test set."
    sample_size = scores.get_effective_sample_size(table)
    if sample_size is not None and sample_size < MIN_GROUPS:
        yield "A column rests on a single source photo, so there is no interval and no test of the ranking."
    elif sample_size is not None and sample_size < TRUSTED_GROUPS:
        yield "It rests on under ten independent source photos, too few to trust an interval or a tie."


def describe_missing_authentic(record: Record, table: TableEntry) -> Iterator[str]:
    """Name the test sets of `table` that have no authentic images, and so no image-level scores."""
    test_sets, titles = get_test_sets(record), get_dataset_titles(record)
    if names := dict.fromkeys(
        titles[column.dataset]
        for column in table.columns
        if column.test_set in test_sets and not test_sets[column.test_set].authentic_count
    ):
        yield (
            f"Image-level metrics are blank for {join_words(list(names))}, and in any average that includes "
            f"{'it' if len(names) == 1 else 'them'}: they need authentic test images."
        )


def _join_metric_names(metrics: Iterable[str]) -> str:
    return join_words([METRIC_NAMES[metric] for metric in metrics])


def describe_metrics(scores: ScoreTable, metrics: Sequence[str]) -> Iterator[str]:
    """Describe, in plain text, how `metrics` are averaged and thresholded."""
    pixel_metrics = dict.fromkeys(get_plain_metric(name) for name in metrics if name not in IMAGE_METRICS)
    if thresholded := [metric for metric in pixel_metrics if metric not in RANKING_METRICS]:
        average, rule = AVERAGE_DESCRIPTIONS[scores.average], _RULE_DESCRIPTIONS[scores.rule]
        yield f"Pixel {_join_metric_names(thresholded)} {average}, {rule}."
    if scores.rule in ORACLES and (rates := [metric for metric in metrics if metric in ("tpr", "fpr")]):
        yield f"For {_join_metric_names(rates)} the threshold is F1's."
    if threshold_free := [metric for metric in pixel_metrics if metric in RANKING_METRICS]:
        names = _join_metric_names(threshold_free)
        yield f"Pixel {names} {AVERAGE_DESCRIPTIONS['image']}, with no threshold."
    if any(metric != get_plain_metric(metric) for metric in metrics):
        yield PERMUTED_NOTE
    if scores.image_rules and set(metrics) & set(IMAGE_METRICS):
        yield from _describe_image_metrics(scores, metrics)


def _describe_image_metrics(scores: ScoreTable, metrics: Sequence[str]) -> Iterator[str]:
    if thresholded := [metric for metric in metrics if metric in IMAGE_THRESHOLD_METRICS]:
        names = _join_metric_names(thresholded).replace("image ", "")
        rules = dict.fromkeys(scores.image_rules.values())
        for rule in rules:
            stages = [stage for stage, stage_rule in scores.image_rules.items() if stage_rule == rule]
            is_fallback = (scores.rule, rule) == ("validation", "fixed")
            description = _FALLBACK_DESCRIPTION if is_fallback else _IMAGE_RULE_DESCRIPTIONS[rule]
            yield f"Image {names}{f' in {join_words(stages)}' * (len(rules) > 1)} {description}."
    if labels := list(
        dict.fromkeys(row.detector for row in scores.record.scores if row.image_score == "head")
    ):
        yield (
            f"An image's score is the detector's own image-level output for {join_words(labels)}, and the "
            "map's maximum for every other row."
        )
    else:
        yield "An image's score is its map's maximum, for every row."


def format_metric_description(scores: ScoreTable, metrics: Sequence[str]) -> str:
    """Format `describe_metrics` as markdown."""
    return escape_markdown(" ".join(describe_metrics(scores, metrics))).replace(ORACLE, f"**{ORACLE}**")


def describe_evaluation(record: Record) -> str:
    """Describe the resolution and the seeds of the evaluation."""
    size, seeds = record.image_size, ", ".join(map(str, record.seeds))
    is_original = record.evaluation.resolution == "original"
    resolution = "each image's own resolution" if is_original else f"{size}×{size}"
    runs = f"one run (seed {seeds})"
    if len(record.seeds) > 1:
        runs = f"the mean of seeds {seeds}, with ± their standard deviation"
    has_image_metrics = any(metric in IMAGE_METRICS for table in record.tables for metric in table.metrics)
    subject = (
        "Pixel metrics cover forged test images only" if has_image_metrics else "Forged test images only"
    )
    scope = f"{subject}, scored at {resolution}; {runs}."
    return " ".join([scope, *describe_inference(record), "The rows in italics ignore the image."])
