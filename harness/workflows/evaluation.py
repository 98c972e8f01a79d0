"""`harness evaluate`: score a checkpoint or a training-free detector, without a protocol file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.artifacts.record import Record, ScoreRow
from harness.artifacts.usage_locks import scope_usage_locks
from harness.config.loader import validate_protocol
from harness.config.runtime import RuntimeConfig
from harness.config.yaml_loader import Node
from harness.data.inspection import resolve_data_entry
from harness.data.sample import SOURCE_AND_TARGET, TARGET_ONLY
from harness.errors import HarnessError
from harness.reporting.score_table import get_conventions, get_dataset_titles
from harness.reporting.warnings import list_warnings
from harness.reporting.weights import format_checkpoint_leak
from harness.runner.execution import execute_plan
from harness.runner.plan import create_plan
from harness.runner.record_builder import build_record
from harness.runner.rows import RowRequest, describe_row_inference
from harness.workflows.scoring.api import format_legend, format_tables

Report = dict[str, Any]

_STAGE = "evaluate"
_ROW_KEYS = (
    "dataset",
    "attack",
    "metric",
    "average",
    "threshold",
    "value",
    "cut",
    "images",
    "left_out",
    "collapsed",
    "image_score",
    "interval",
    "oracle",
)


@scope_usage_locks()
def evaluate_detector(
    request: RowRequest,
    datasets: Sequence[str],
    *,
    attacks: Sequence[str],
    trained_on: Sequence[str],
    authentic: bool,
    overrides: Sequence[str],
    data_root: Path,
    runtime: RuntimeConfig,
) -> Report:
    """Score `request` on the whole of each of `datasets`: a card, a directory or a file of pairs.

    The counts are cached as a job's are. No leaderboard is written.
    """
    if not datasets:
        raise HarnessError("name at least one dataset: a card, a directory or a file of pairs")
    data = {
        name: Node.from_python(
            resolve_data_entry(name, data_root, authentic=authentic and name in datasets), f"dataset {name}"
        )
        for name in (*datasets, *trained_on)
    }
    row = request.to_node()
    stage = {
        "test_on": Node.from_python(list(dict.fromkeys(datasets)), "--dataset"),
        "attacks": Node.from_python(list(attacks), "--attack"),
    }
    sections = {
        "data": data,
        "detectors": [
            Node(row.value | {"trained_on": Node.from_python(list(trained_on), "--trained-on")}, row.location)
        ],
        "stages": {_STAGE: Node(stage, _STAGE)},
        "score": {"resolution": Node("original", _STAGE)},  # as `harness score` does
    }
    document = Node({key: Node(value, _STAGE) for key, value in sections.items()}, _STAGE)
    plan = create_plan(_STAGE, *validate_protocol(document, overrides))
    run = execute_plan(plan, data_root, runtime)
    job, outcome = next(iter(run.outcomes.items()))
    outcome.job_directory.unpublished_marker.unlink(missing_ok=True)
    if outcome.failure:
        raise HarnessError(f"{job.spec.label} failed: {outcome.failure}")
    record = build_record(run)
    checkpoint = record.detectors[0].checkpoint
    return {
        "detector": job.spec.label,
        "checkpoint": checkpoint and checkpoint.to_dict(),
        "inference": job.inference.to_dict(),
        "datasets": _describe_datasets(record),
        "scores": [_format_row(score) for score in record.scores if not score.is_trivial_baseline],
        "notes": [
            f"Inference: {describe_row_inference(job.spec, job.inference)}.",
            *_describe_conventions(record),
            *list_warnings(record),
        ],
    }


def _format_row(score: ScoreRow) -> dict[str, Any]:
    """Return the row that `harness score --json` would print, with its dataset and attack."""
    stored = score.to_dict()
    return {key: stored[key] for key in _ROW_KEYS if key != "image_score" or score.image_score}


def _describe_datasets(record: Record) -> dict[str, dict[str, Any]]:
    titles, conventions = get_dataset_titles(record), get_conventions(record)
    forged_counts = {entry.name: entry.test_count for entry in record.datasets}
    checkpoint = record.detectors[0].checkpoint
    return {
        test.dataset: {
            "title": titles[test.dataset],
            "forged": forged_counts[test.dataset],
            "authentic": test.authentic_count,
            "convention": conventions.get(test.dataset),
            "leaked": checkpoint and format_checkpoint_leak(record, checkpoint, (_STAGE, test.dataset)),
        }
        for test in record.stages[0].test_sets
    }


def _describe_conventions(record: Record) -> Iterator[str]:
    conventions = get_conventions(record)
    for test in record.stages[0].test_sets:
        if conventions.get(test.dataset) == SOURCE_AND_TARGET:
            yield (
                f"{test.dataset}: these scores count a copy's source as forged too. To compare with papers "
                f"that count the {TARGET_ONLY}, add --set data.{test.dataset}.copy_source=false."
            )


def format_evaluation(report: Report) -> str:
    """Format a table of scores for each dataset and attack of `report`, then one legend and the notes."""
    rows_by_column: dict[tuple[str, str | None], list[dict[str, Any]]] = {}
    for row in report["scores"]:
        rows_by_column.setdefault((row["dataset"], row["attack"]), []).append(row)
    blocks = []
    for (name, attack), rows in rows_by_column.items():
        dataset = report["datasets"][name]
        heading = f"{report['detector']} on {dataset['title']}{f', under {attack}' if attack else ''}"
        blocks.append(heading + (f"; leaked: {dataset['leaked']}" if dataset["leaked"] else ""))
        blocks.append(format_tables(dataset | {"scores": rows}))
    return "\n\n".join(
        [*blocks, format_legend(report["scores"], "source groups"), "\n".join(report["notes"])]
    )
