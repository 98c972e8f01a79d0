"""Look up, title and rank the scores of a record."""

from base64 import b64decode
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np

from harness.artifacts.record import ColumnEntry, Record, ScoreRow, StageTestSet, TableAverage, TableEntry
from harness.config.augmentation import format_attack_title
from harness.config.evaluation import IMAGE_THRESHOLD_METRICS
from harness.data.sample import SOURCE_AND_TARGET, TARGET_ONLY
from harness.metrics.bootstrap import MIN_GROUPS, Values, apply_holm_correction, compute_p_value
from harness.metrics.scores import resolve_image_rule

METRIC_NAMES = {
    "f1": "F1",
    "iou": "IoU",
    "tpr": "TPR",
    "fpr": "FPR",
    "mcc": "MCC",
    "auc": "AUC",
    "ap": "AP",
    "false-alarm": "false alarms",
    "image-auc": "image AUC",
    "image-f1": "image F1",
    "image-sensitivity": "image sensitivity",
    "image-specificity": "image specificity",
    "image-accuracy": "image accuracy",
    "permuted-f1": "permuted F1 (oracle)",
    "permuted-iou": "permuted IoU (oracle)",
    "permuted-mcc": "permuted MCC (oracle)",
    "permuted-auc": "permuted AUC (oracle)",
}
LOWER_IS_BETTER = ("fpr", "false-alarm")
COLLAPSE_MARK, LEGACY_MARK, TIE_MARK = "†", "‡", "≈"
DEFAULT_SCORING = ("image", "validation")  # average, threshold rule
StageDataset = tuple[str, str]  # identifies a test set


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    """Join non-empty `words` as "a, b and c"."""
    *leading, last = words
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def get_conventions(record: Record) -> dict[str, str]:
    """Return what the masks mark as forged, for each dataset whose entry stores `copy_source`."""
    settings = {dataset.name: dataset.copy_source for dataset in record.datasets}
    settings |= {name: dataset.copy_source for name, dataset in record.missing_datasets.items()}
    return {
        name: SOURCE_AND_TARGET if copy_source else TARGET_ONLY
        for name, copy_source in settings.items()
        if copy_source is not None
    }


def list_titles_with_convention(record: Record, table: TableEntry) -> list[str]:
    """Return the titles of the scored datasets in `table` that name a copy-move convention."""
    titles, conventions = get_dataset_titles(record), get_conventions(record)
    names = dict.fromkeys(column.dataset for column in table.columns)
    return [titles[name] for name in names if name in conventions and name not in record.missing_datasets]


def get_dataset_titles(record: Record) -> dict[str, str]:
    """Map dataset names to titles, with the copy-move convention, and the name if a title is not unique."""
    titles = {dataset.name: dataset.title for dataset in record.datasets}
    titles |= {name: dataset.title for name, dataset in record.missing_datasets.items()}
    titles |= {name: f"{titles[name]} ({convention})" for name, convention in get_conventions(record).items()}
    counts = Counter(titles.values())
    return {name: title if counts[title] == 1 else f"{title} ({name})" for name, title in titles.items()}


def get_test_sets(record: Record) -> dict[StageDataset, StageTestSet]:
    """Return the evaluated test sets by stage and dataset."""
    return {(stage.name, test.dataset): test for stage in record.stages for test in stage.test_sets}


def get_test_set_titles(record: Record, test_sets: Sequence[StageDataset]) -> dict[StageDataset, str]:
    """Title `test_sets` by dataset, and also by stage where several stages share a dataset."""
    titles, counts = get_dataset_titles(record), Counter(dataset for _, dataset in set(test_sets))
    return {
        (stage, dataset): titles[dataset] if counts[dataset] == 1 else f"{titles[dataset]} ({stage})"
        for stage, dataset in test_sets
    }


def get_column_titles(record: Record, table: TableEntry) -> list[str]:
    """Title each column of `table` by the test set, attack and attributes that distinguish it."""
    test_titles = get_test_set_titles(record, [column.test_set for column in table.columns])
    has_attacks = any(column.attack for column in table.columns)
    titles = []
    for column in table.columns:
        parts = [format_attack_title(column.attack) if column.attack else "no attack"] * has_attacks
        parts += [column.where[key][0] for key in table.by if key in column.where]
        if len(test_titles) > 1 or not parts:
            parts.insert(0, test_titles[column.test_set])
        titles.append(", ".join(parts))
    return titles


def create_table(test_sets: Sequence[StageDataset], metrics: Sequence[str]) -> TableEntry:
    """Create a table with one column per test set, without attacks or filters."""
    columns = [ColumnEntry(stage=stage, dataset=dataset) for stage, dataset in test_sets]
    return TableEntry(metrics=list(metrics), columns=columns)


@dataclass(frozen=True)
class Cell:
    """A table cell. It shows `placeholder` if `value` is None."""

    value: float | None
    placeholder: str = "–"
    decimals: int = 3
    is_collapsed: bool = False
    interval: Sequence[float] | None = None
    seed_std: float | None = None
    is_legacy: bool = False  # also set on an average that includes a legacy score
    is_best: bool = False

    def format_number(self, value: float) -> str:
        return f"{value:z.{self.decimals}f}"

    @property
    def text(self) -> str:
        return self.placeholder if self.value is None else self.format_number(self.value)

    @property
    def marks(self) -> str:
        return COLLAPSE_MARK * self.is_collapsed + LEGACY_MARK * self.is_legacy

    @property
    def interval_text(self) -> str:
        return " to ".join(map(self.format_number, self.interval)) if self.interval else "–"


_NO_DATA = Cell(None, placeholder="no data")


@dataclass(frozen=True)
class Row:
    """A table row. `cells[metric]` has one cell per column, followed by their average."""

    label: str
    cells: dict[str, list[Cell]]
    is_trivial_baseline: bool
    rank: int | None = None
    is_tied: bool = False  # the paired test against the leader is not significant
    stage: str = ""


class ScoreTable:
    """The scores of `record` under one average and threshold rule, by default those of its protocol."""

    def __init__(self, record: Record, average: str | None = None, rule: str | None = None) -> None:
        self.record, self._test_sets = record, get_test_sets(record)
        self.average = average or record.evaluation.average
        self.rule = rule or record.evaluation.threshold_rule
        self.baseline_labels = list(
            dict.fromkeys(row.detector for row in record.scores if row.is_trivial_baseline)
        )
        self._failed = {(job.detector, job.stage) for job in record.jobs if job.status == "failed"}
        available_rules: dict[str, set[str | None]] = {}
        for row in record.scores:
            if row.metric in IMAGE_THRESHOLD_METRICS:
                available_rules.setdefault(row.stage, set()).add(row.threshold_rule)
        # By stage, so that all the rows of a column follow one rule.
        self.image_rules = {
            stage: resolve_image_rule(self.rule, rules) for stage, rules in available_rules.items()
        }
        self._scores = {
            (row.detector, _get_column_key(row), row.metric): row
            for row in record.scores + record.breakdowns
            if self._matches_scoring(row)
        }
        self._averages = {
            (row.detector, row.table_key): row for row in record.table_averages if self._matches_scoring(row)
        }

    @property
    def scoring(self) -> tuple[str, str]:
        return self.average, self.rule

    def _matches_scoring(self, row: ScoreRow | TableAverage) -> bool:
        if isinstance(row, ScoreRow) and row.metric in IMAGE_THRESHOLD_METRICS:
            return row.threshold_rule == self.image_rules[row.stage]
        return row.threshold_rule is None or (row.average, row.threshold_rule) == self.scoring

    def list_labels(self, table: TableEntry) -> list[str]:
        """Return the labels of the detectors in `table`. An ad hoc detector is in every table."""
        return [
            detector.label
            for detector in self.record.detectors
            if not table.detectors or detector.is_ad_hoc or detector.label in table.detectors
        ]

    def has_data(self, column: ColumnEntry) -> bool:
        return column.test_set in self._test_sets

    def get_cell(self, label: str, column: ColumnEntry, metric: str) -> Cell:
        if not self.has_data(column):
            return _NO_DATA
        if not (row := self._scores.get((label, _get_column_key(column), metric))):
            return Cell(None, placeholder="failed" if (label, column.stage) in self._failed else "–")
        return Cell(
            row.value,
            decimals=4 if metric == "fpr" else 3,  # good detectors' rates differ only in the fourth decimal
            is_collapsed=row.is_collapsed and not row.is_trivial_baseline,
            interval=row.interval,
            seed_std=row.seed_std,
            is_legacy=row.is_legacy,
        )

    def list_legacy_labels(
        self, labels: Sequence[str], columns: Sequence[ColumnEntry], metric: str
    ) -> list[str]:
        """Return those of `labels` that have a legacy score for `metric` in any of `columns`."""
        return [
            label
            for label in labels
            if any(self.get_cell(label, column, metric).is_legacy for column in columns)
        ]

    def rank_rows(self, table: TableEntry) -> list[Row]:
        """Rank the detectors by the first metric's average. The trivial baselines follow, unranked."""
        metric = table.metrics[0]
        rows = [self._create_row(label, table) for label in self.list_labels(table)]
        _mark_best_cells(rows)
        sort_keys = {row.label: _get_sort_key(row.cells[metric][-1], metric) for row in rows}
        rows.sort(key=lambda row: -sort_keys[row.label])
        tied_labels = self._find_tied_labels(table, [row.label for row in rows])
        for index, row in enumerate(rows):
            if row.cells[metric][-1].value is not None:
                rank = 1 + sum(key > sort_keys[row.label] for key in sort_keys.values())
                rows[index] = replace(row, rank=rank, is_tied=row.label in tied_labels)
        return rows + [self._create_row(label, table) for label in self.baseline_labels]

    def create_matrix(self, table: TableEntry) -> tuple[list[str], list[Row]]:
        """Return the dataset titles, and one row per detector and stage, without an average."""
        columns = {column.test_set: column for column in table.columns}
        stages, datasets = (list(dict.fromkeys(names)) for names in zip(*columns, strict=True))

        def get_cells(label: str, stage: str, metric: str) -> list[Cell]:
            row_columns = [columns.get((stage, dataset)) for dataset in datasets]
            return [self.get_cell(label, column, metric) if column else Cell(None) for column in row_columns]

        rows = [
            Row(label, cells, label in self.baseline_labels, stage=stage)
            for label in [*self.list_labels(table), *self.baseline_labels]
            for stage in stages
            for cells in [{metric: get_cells(label, stage, metric) for metric in table.metrics}]
        ]
        return [get_dataset_titles(self.record)[dataset] for dataset in datasets], rows

    def get_effective_sample_size(self, table: TableEntry) -> float | None:
        """Return the smallest effective sample size among the table's averages."""
        averages = self._list_averages(table, self.list_labels(table))
        return min((average.effective_sample_size for average in averages), default=None)

    def _create_row(self, label: str, table: TableEntry) -> Row:
        cells = {}
        for metric in table.metrics:
            row = [self.get_cell(label, column, metric) for column in table.columns]
            cells[metric] = [*row, row[0] if len(row) == 1 else _average_cells(row)]
        if average := self._averages.get((label, table.key)):
            row = cells[table.metrics[0]]
            seed_std = stdev(average.seed_values) if len(average.seed_values) > 1 else None
            row[-1] = replace(row[-1], interval=average.interval, seed_std=seed_std)
        return Row(label, cells, label in self.baseline_labels)

    def _list_averages(self, table: TableEntry, labels: list[str]) -> list[TableAverage]:
        return [self._averages[key] for label in labels if (key := (label, table.key)) in self._averages]

    def _find_tied_labels(self, table: TableEntry, ranked_labels: list[str]) -> set[str]:
        averages = self._list_averages(table, ranked_labels)
        if len(averages) < 2 or averages[0].effective_sample_size < MIN_GROUPS:
            return set()
        leader, *others = averages
        p_values = [
            compute_p_value(
                fmean(leader.seed_values) - fmean(other.seed_values),
                _decode_deviations(leader) - _decode_deviations(other),
                min(leader.effective_sample_size, other.effective_sample_size),
                [leader.seed_values, other.seed_values],
            )
            for other in others
        ]
        results = zip(others, apply_holm_correction(p_values), strict=True)
        return {other.detector for other, is_significant in results if not is_significant}


def _decode_deviations(average: TableAverage) -> Values:
    return np.frombuffer(b64decode(average.encoded_deviations), "<f2").astype(np.float64)


def _get_column_key(column: ColumnEntry | ScoreRow) -> tuple[object, ...]:
    where = [(attribute, *values) for attribute, values in column.where.items()]
    return column.stage, column.dataset, column.attack, *where


def _average_cells(cells: list[Cell]) -> Cell:
    cells = [cell for cell in cells if cell is not _NO_DATA]
    values = [cell.value for cell in cells if cell.value is not None]
    if not values or len(values) < len(cells):
        return Cell(None)
    return Cell(fmean(values), decimals=cells[0].decimals, is_legacy=any(cell.is_legacy for cell in cells))


def _get_sort_key(cell: Cell, metric: str) -> float:
    """Higher is better. Values that are equal as printed get equal keys."""
    if cell.value is None:
        return float("-inf")
    return round(-cell.value if metric in LOWER_IS_BETTER else cell.value, cell.decimals)


def _mark_best_cells(rows: list[Row]) -> None:
    for metric in rows[0].cells if rows else ():
        for index in range(len(rows[0].cells[metric])):
            best_key = max(_get_sort_key(row.cells[metric][index], metric) for row in rows)
            for cells in (row.cells[metric] for row in rows):
                if cells[index].value is not None and _get_sort_key(cells[index], metric) == best_key:
                    cells[index] = replace(cells[index], is_best=True)
