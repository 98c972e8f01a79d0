"""Rewrite the tables of docs/results.md from the records under leaderboards/."""

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import mean

from harness.artifacts.record import Record, read_record
from harness.reporting.score_table import DEFAULT_SCORING, get_dataset_titles, get_test_sets
from harness.reporting.tables import escape_markdown, format_table

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"
LEADERBOARD_NAMES = ("splicing-cpu", "copy-move-cpu", "inpainting-cpu")
_TABLE = re.compile(r"(?<=<!-- generated -->\n\n)(?:^\|.*\n)+", re.MULTILINE)


def get_record_path(name: str) -> Path:
    return ROOT / f"leaderboards/{name}.json"


def get_f1(record: Record, label: str, stage: str, dataset: str, scoring: tuple[str, str]) -> float:
    """Return the F1 of `label` with no attack, under `scoring` (average, threshold rule)."""
    (value,) = (
        row.value
        for row in record.scores
        if (row.detector, row.stage, row.dataset, row.attack) == (label, stage, dataset, None)
        and (row.metric, row.average, row.threshold_rule) == ("f1", *scoring)
    )
    assert value is not None
    return value


def format_scoring_rows(record: Record) -> Iterator[list[str]]:
    """Compare the protocol's scoring with the default one, on each dataset that a stage trains on."""
    scorings = (record.evaluation.average, record.evaluation.threshold_rule), DEFAULT_SCORING
    test_sets = [(stage.name, dataset) for stage in record.stages for dataset in stage.train_on]
    for (stage, dataset), detector in product(test_sets, record.detectors):
        paper, default = (get_f1(record, detector.label, stage, dataset, scoring) for scoring in scorings)
        titles = map(escape_markdown, (get_dataset_titles(record)[dataset], detector.label))
        yield [*titles, f"{paper:.3f}", f"{default:.3f}", f"{paper - default:+.3f}"]


def format_split_rows(record: Record) -> Iterator[list[str]]:
    """Compare random with grouped splits. Each dataset is named CARD-BY-SEED, and so is its stage."""
    for card, detector in product(("columbia", "comofod"), record.detectors):
        for split_by, split_name in (("image", "random"), ("group", "grouped")):
            datasets = [entry for entry in record.datasets if entry.name.startswith(f"{card}-{split_by}-")]
            names = [dataset.name for dataset in datasets]
            leaked_count = sum(get_test_sets(record)[name, name].leaked_count or 0 for name in names)
            cells = [datasets[0].title.split()[0], escape_markdown(detector.label), split_name]
            cells.append(f"{leaked_count} of {sum(dataset.test_count for dataset in datasets)}")
            for scoring in (DEFAULT_SCORING, ("pooled", "best")):
                values = [get_f1(record, detector.label, name, name, scoring) for name in names]
                cells.append(f"**{mean(values):.3f}** ({', '.join(f'{value:.3f}' for value in values)})")
            yield cells


def format_page() -> str:
    """Return the text of `PAGE` with its tables regenerated."""
    header = [
        "Test set",
        "Detector",
        "The paper's scoring",
        "Per image, at the validation threshold",
        "Difference",
    ]
    paths = filter(Path.exists, map(get_record_path, LEADERBOARD_NAMES))
    rows = [row for path in paths for row in format_scoring_rows(read_record(path))]
    tables = [format_table(header, rows, left=[0, 1])]
    header = [
        "Dataset",
        "Detector",
        "Split",
        "Leaked",
        "Per image, at the validation threshold",
        "Pooled, at the best threshold",
    ]
    rows = list(format_split_rows(read_record(get_record_path("splits-cpu"))))
    tables.append(format_table(header, rows, left=[0, 1, 2]))
    *sections, last = _TABLE.split(PAGE.read_text(encoding="utf-8"))
    return "".join(f"{prose}{table}\n" for prose, table in zip(sections, tables, strict=True)) + last


if __name__ == "__main__":
    PAGE.write_text(format_page(), encoding="utf-8")
