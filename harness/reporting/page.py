"""Format a leaderboard's markdown page, and the index of leaderboards, from records alone."""

import re
import shlex
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from harness.artifacts.record import Record, TableEntry
from harness.config.evaluation import IMAGE_THRESHOLD_METRICS
from harness.metrics.scores import ORACLES, RANKING_METRICS
from harness.reporting.plots import list_plots
from harness.reporting.score_table import (
    COLLAPSE_MARK,
    DEFAULT_SCORING,
    LEGACY_MARK,
    METRIC_NAMES,
    TIE_MARK,
    ScoreTable,
    join_words,
    list_titles_with_convention,
)
from harness.reporting.sections import RULE_NAMES, format_appendix, format_details_section
from harness.reporting.tables import (
    COLLAPSE_NOTE,
    LEGACY_THRESHOLD_NOTE,
    ORACLE,
    TIE_NOTE,
    describe_evaluation,
    describe_scope,
    escape_markdown,
    format_code,
    format_list,
    format_matrix,
    format_metric_description,
    format_ranking,
    format_table,
)
from harness.reporting.warnings import FAILURE_PREFIX, list_warnings
from harness.reporting.weights import list_mixed_resolutions

INDEX_NOTE = "The leader is that of each page's first ranking. Scores on different pages do not compare."
_INDEX_TIE_NOTE = f"{TIE_MARK} marks the rows that cannot be told from the leader."
_RANKING_NOTE = "A table is ranked by its first metric, averaged over its columns."
_INTERVAL_NOTE = "Intervals resample the test images by source photo, and do not cover the luck of training."
# A mark counts only after a number, since a label may contain the same character.
_SCORE_MARKS = re.compile(rf"(?:\d\.\d+|–)\**([{COLLAPSE_MARK}{LEGACY_MARK}]+)")


def format_page(record: Record, name: str) -> str:
    """Format the page of `record`. `name` is the page's file stem, for links to its plots and exports."""
    details = [
        *_format_plots(record, name),
        *_format_default_scoring(record),
        *format_details_section(record),
    ]
    return (
        "\n\n".join([*_format_summary_blocks(record, details), *details, *format_appendix(record, name)])
        + "\n"
    )


def format_summary(record: Record) -> str:
    """Format the top of the page: the rankings, their definitions and the warnings."""
    return "\n\n".join(_format_summary_blocks(record, []))


def _format_summary_blocks(record: Record, details: list[str]) -> Iterator[str]:
    """The notes also explain the marks that occur in the blocks `details`."""
    yield f"# {escape_markdown(record.title)}"
    yield from (escape_markdown(line) for line in record.description.splitlines() if line.strip())
    if options := [format_code(shlex.join(["--set", override])) for override in record.overrides]:
        yield f"Run with {', '.join(options)}."
    if main := record.main_leaderboard:
        link = f"[{escape_markdown(main)}]({quote(main)}.md)"
        yield f"These rows stand apart from {link}, whose data or settings differ."
    if absent := [
        escape_markdown(entry.title) for entry in record.missing_datasets.values() if entry.is_absent
    ]:
        titles = join_words(absent)
        yield f"**Partial:** run without {titles}. Averages cover only the columns that have data."
    scores = ScoreTable(record)
    default_scores = ScoreTable(record, *DEFAULT_SCORING) if _shows_default_scoring(record) else None
    rankings = list(_format_tables(scores, record.tables, "##", default_scores))
    yield from rankings
    body = "\n".join(rankings + details)
    notes = [
        escape_markdown(describe_evaluation(record)),
        _RANKING_NOTE,
        *[_INTERVAL_NOTE] * bool(record.table_averages),
    ]
    yield " ".join(notes + [TIE_NOTE] * (TIE_MARK in body))
    marks = "".join(_SCORE_MARKS.findall(body))
    warnings = [COLLAPSE_NOTE] * (COLLAPSE_MARK in marks) + [LEGACY_THRESHOLD_NOTE] * (LEGACY_MARK in marks)
    for warning in list_warnings(record):
        warnings.append(re.sub(f"^{FAILURE_PREFIX}", f"**{FAILURE_PREFIX}**", escape_markdown(warning)))
    if warnings:
        yield from ("## Read with care", format_list(warnings))


def _shows_default_scoring(record: Record) -> bool:
    return ScoreTable(record).scoring != DEFAULT_SCORING and record.has_validation_data


def _format_default_scoring(record: Record) -> Iterator[str]:
    if _shows_default_scoring(record):
        thresholded = [
            table for table in record.list_validated_tables() if set(table.metrics) - set(RANKING_METRICS)
        ]
        if blocks := list(_format_tables(ScoreTable(record, *DEFAULT_SCORING), thresholded, "###")):
            yield from ("## The same predictions, per image, at the validation threshold", *blocks)


def _format_tables(
    scores: ScoreTable,
    tables: list[TableEntry],
    heading_prefix: str,
    default_scores: ScoreTable | None = None,
) -> Iterator[str]:
    for table in tables:
        if table.is_breakdown or not scores.list_labels(table):
            continue
        if table.title:
            yield f"{heading_prefix} {escape_markdown(table.title)}"
        if not any(map(scores.has_data, table.columns)):
            yield "Not run: its data is missing."
            continue
        defaults = default_scores if table in scores.record.list_validated_tables() else None
        yield from (
            format_matrix(scores, table) if table.is_matrix else format_ranking(scores, table, defaults)
        )
        scope = map(escape_markdown, describe_scope(scores, table))
        yield " ".join([*scope, format_metric_description(scores, table.metrics)])


def _format_plots(record: Record, name: str) -> Iterator[str]:
    if plots := list_plots(record):
        yield "## Plots"
    for plot in plots:
        yield f"![{escape_markdown(plot.title)}]({quote(f'{name}/{plot.file_name}')})"
        yield escape_markdown(plot.caption)


def format_index_page(records: Mapping[str, Record]) -> str:
    """Format the index of `records`, which are keyed by file stem."""
    rows = [
        [_format_index_link(name, record), str(len(record.detectors)), *_format_leader_cells(record)]
        for name, record in records.items()
    ]
    table = format_table(["Leaderboard", "Rows", "Leader", "Score", "Scored as"], rows, left=[0, 2, 4])
    has_legacy_score = any(LEGACY_MARK in score for *_, score, _ in rows)
    notes = " ".join([INDEX_NOTE, _INDEX_TIE_NOTE, *[LEGACY_THRESHOLD_NOTE] * has_legacy_score])
    return f"# Leaderboards\n\n{table}\n\n{notes}\n"


def _format_index_link(name: str, record: Record) -> str:
    changes = [*map(format_code, record.overrides), *["missing data"] * bool(record.missing_datasets)]
    changes += ["other data or settings"] * bool(record.main_leaderboard)
    link = f"[{escape_markdown(record.title)}]({quote(name)}.md)"
    return f"{link}, with {join_words(changes)}" if changes else link


def _format_leader_cells(record: Record) -> list[str]:
    scores = ScoreTable(record)
    for table in (table for table in record.tables if table.is_ranking):
        metric, rows = table.metrics[0], scores.rank_rows(table)
        if not (leaders := [row for row in rows if row.rank == 1]):
            continue
        definition = [METRIC_NAMES[metric]]
        rules = []
        if metric in IMAGE_THRESHOLD_METRICS:
            stages = {column.stage for column in table.columns}
            rules = sorted({rule for stage, rule in scores.image_rules.items() if stage in stages})
        elif metric not in RANKING_METRICS:
            rules = [scores.rule]
            definition.append("per image" if scores.average == "image" else "pooled")
        definition += [
            f"threshold {RULE_NAMES[rule]}" + f" (**{ORACLE}**)" * (rule in ORACLES) for rule in rules
        ]
        definition += ["rows at different resolutions"] * bool(list_mixed_resolutions(scores, table))
        definition += map(escape_markdown, list_titles_with_convention(record, table))
        labels = escape_markdown(join_words([row.label for row in leaders]))
        if tied_labels := [row.label for row in rows if row.is_tied and row.rank != 1]:
            labels += f" {TIE_MARK} {escape_markdown(join_words(tied_labels))}"
        cells = [row.cells[metric][-1] for row in leaders]
        score = cells[0].text + LEGACY_MARK * any(cell.is_legacy for cell in cells)
        return [labels, score, ", ".join(definition)]
    return ["–", "–", "–"]
