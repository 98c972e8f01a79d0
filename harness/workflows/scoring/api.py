"""`harness.score`, the entry point that it shares with the command, and the text form of a report."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from harness.artifacts.usage_locks import scope_usage_locks
from harness.config.catalog import resolve_data_root
from harness.config.data import MaskColour, Orientation
from harness.config.evaluation import IMAGE_METRICS, Inversion, get_plain_metric
from harness.config.loader import to_override_strings
from harness.data.sample import TARGET_ONLY
from harness.metrics.scores import ORACLES
from harness.reporting.score_table import METRIC_NAMES
from harness.reporting.tables import PERMUTED_NOTE
from harness.utils.logging import logger
from harness.workflows.scoring.request import Arrays, Report, ScoreRequest

if TYPE_CHECKING:
    import pandas as pd


PathArgument = str | os.PathLike[str]
Row = dict[str, Any]


def score(
    maps: PathArgument | Arrays,
    *,
    masks: PathArgument | Arrays | None = None,
    dataset: PathArgument | None = None,
    protocol: PathArgument | None = None,
    label: str | None = None,
    validation_maps: PathArgument | Arrays | None = None,
    validation_masks: PathArgument | Arrays | None = None,
    threshold: float | None = None,
    key: str | None = None,
    image_key: str | None = None,
    image_scores: PathArgument | None = None,
    image_logits: bool = False,
    invert: Inversion = "never",
    logits: bool = False,
    scale: float | None = None,
    resize: bool = False,
    stretch: bool = False,
    padded: bool = False,
    enlarged: bool = False,
    map_orientation: Orientation | None = None,
    pattern: str | None = None,
    forged: MaskColour | None = None,
    orientation: Orientation | None = None,
    max_value: int | None = None,
    partial: bool = False,
    overrides: Mapping[str, object] | Sequence[str] = (),
    skip_missing: bool = False,
    data_root: PathArgument | None = None,
) -> "pd.DataFrame":
    """Score external maps. Return one row per metric, average and threshold rule.

    `maps` is a directory, scored against a directory of `masks`, a `dataset`, or a `protocol`, whose
    leaderboard gets the row `label`. Or `maps` and `masks` are sequences of arrays, paired by index.
    The other arguments are the options of `harness score`. The frame's `attrs` hold the rest of what its
    `--json` prints, of which the `notes` also go to standard error. Where a dataset marks its copies'
    sources, `value` counts them as forged and `target_only_value` does not.
    """
    request = ScoreRequest(
        maps=_expand_path(maps),
        masks=_expand_path(masks),
        dataset=None if dataset is None else os.fspath(dataset),
        protocol=None if protocol is None else os.fspath(protocol),
        validation_maps=_expand_path(validation_maps),
        validation_masks=_expand_path(validation_masks),
        label=label,
        threshold=threshold,
        key=key,
        image_key=image_key,
        image_scores=None if image_scores is None else Path(image_scores).expanduser(),
        image_logits=image_logits,
        invert=invert,
        logits=logits,
        scale=scale,
        resize=resize,
        stretch=stretch,
        padded=padded,
        enlarged=enlarged,
        map_orientation=map_orientation,
        pattern=pattern,
        forged=forged,
        orientation=orientation,
        max_value=max_value,
        partial=partial,
        skip_missing=skip_missing,
        overrides=tuple(to_override_strings(overrides)),
        data_root=resolve_data_root(data_root),
    )
    report = score_request(request)
    for note in report["notes"]:
        logger.info(note)
    frame = create_frame(report.pop("scores"))
    if target_only_rows := report.get("conventions", {}).get(TARGET_ONLY):
        columns = create_frame(target_only_rows)[["value", "cut", "low", "high"]]
        frame = frame.join(columns.add_prefix("target_only_"))
    frame.attrs.update(report)
    return frame


def _expand_path[Other: Arrays | None](value: PathArgument | Other) -> Path | Other:
    """Return a path argument as a `Path` with `~` expanded, and any other `value` unchanged."""
    return Path(value).expanduser() if isinstance(value, str | os.PathLike) else value


def create_frame(rows: list[dict[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(rows)
    intervals = [interval or [None, None] for interval in frame.pop("interval")]
    frame[["low", "high"]] = pd.DataFrame(intervals, dtype=float)
    return frame


@scope_usage_locks()
def score_request(request: ScoreRequest) -> Report:
    """Score `request`, and add the result to the leaderboard if it names a protocol."""
    if request.protocol is None:
        from harness.workflows.scoring.standalone import score_standalone

        return score_standalone(request)
    from harness.workflows.scoring.leaderboard import add_to_leaderboard

    return add_to_leaderboard(request)


def format_report(report: Report) -> str:
    rows = [row for rows in report.get("conventions", {"": report["scores"]}).values() for row in rows]
    blocks = [format_tables(report), format_legend(rows, report["resampled"]), "\n".join(report["notes"])]
    return "\n\n".join(filter(None, blocks))


def format_tables(report: Report) -> str:
    blocks = [f"{report['forged']:,} forged and {report['authentic']:,} authentic images"]
    rows_by_convention: dict[str, list[Row]] = report.get("conventions", {"": report["scores"]})
    for convention, rows in rows_by_convention.items():
        blocks += [convention and f"Ground truth: {convention}", *_format_scores(rows)]
    return "\n\n".join(filter(None, blocks))


def format_legend(all_rows: list[Row], resampled: str) -> str:
    legend = ["* oracle: the threshold was chosen with the test masks, which inflates the score."]
    if any(row["collapsed"] for row in all_rows if row["metric"] == "f1"):
        legend.append("! collapsed: nearly all pixels are flagged, or nearly none.")
    if any(row.get("interval") for row in all_rows):
        legend.append(f"In brackets: 95% interval, from resampling {resampled}. --json has all.")
    legend.append("'at' is F1's threshold. Under an oracle rule, IoU and MCC choose their own.")
    if any(row["metric"] == "permuted-f1" for row in all_rows):
        legend.append(PERMUTED_NOTE)
    if origin := next((row["image_score"] for row in all_rows if "image_score" in row), None):
        source = "the tool's own" if origin == "head" else "its map's maximum"
        legend.append(f"An image's score is {source}. Image-level metrics share image F1's threshold.")
    return "\n".join(legend)


def _format_scores(rows: list[Row]) -> Iterator[str]:
    """Yield the pixel scores, the permuted ones and the image-level ones, as far as `rows` has them."""
    families: dict[tuple[bool, bool], list[Row]] = {}
    for row in rows:
        is_permuted = row["metric"] != get_plain_metric(row["metric"])
        families.setdefault((row["metric"] in IMAGE_METRICS, is_permuted), []).append(row)
    for family in families.values():
        yield _format_table([row for row in family if row["threshold"]])
        yield "    ".join(
            f"{METRIC_NAMES[row['metric']]} {_format_value(row, interval=True)}"
            for row in family
            if not row["threshold"]
        )


def _format_table(rows: list[Row]) -> str:
    """Format one line per average and rule. The first metric is an F1, which gives the line's threshold."""
    lines: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        lines.setdefault((row["average"], row["threshold"]), {})[row["metric"]] = row
    metrics = list(next(iter(lines.values())))
    headers = ["average", "threshold", "at", *(METRIC_NAMES[metric] for metric in metrics)]
    table_rows = [_format_table_row(line, metrics) for line in lines.values()]
    return tabulate(table_rows, headers, disable_numparse=True)


def _format_table_row(rows_by_metric: dict[str, Row], metrics: list[str]) -> list[str]:
    f1 = rows_by_metric[metrics[0]]
    rule = f1["threshold"] + " *" * (f1["threshold"] in ORACLES) + " !" * f1["collapsed"]
    cells = [_format_value(rows_by_metric.get(metric), interval=metric == metrics[0]) for metric in metrics]
    return [f1["average"], rule, "-" if f1["cut"] is None else f"{f1['cut']:g}", *cells]


def _format_value(row: Row | None, *, interval: bool) -> str:
    if row is None or row["value"] is None:
        return "-"
    bounds = row.get("interval") if interval else None
    return f"{row['value']:.4f}" + (f" [{bounds[0]:.3f}, {bounds[1]:.3f}]" if bounds else "")
