"""The schema of a leaderboard record (`leaderboards/NAME.json`), and its reader and serializer."""

import json
import re
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from harness.config.evaluation import Average, Inversion, ThresholdRule, list_displayed_metrics
from harness.config.inference import Inference
from harness.errors import HarnessError

RECORD_FORMAT = 2
LEADERBOARDS = Path("leaderboards")
_PATH_ROOT = r"(?:/|~[/\\]|[A-Za-z]:[/\\]|\\\\)"
# A directory name may contain spaces, provided that another path component follows it.
_ABSOLUTE_DIRECTORY = re.compile(
    rf"(?<![^\s='\"(\[{{,]){_PATH_ROOT}(?:[^\s/\\'\",=:](?:[^/\\'\",=:]*[^\s/\\'\",=:])?[/\\]+)*(?=\w)"
)


class RecordModel(BaseModel):
    """Base class of the schema. Fields are declared in stored order, and an alias is the stored key."""

    model_config = ConfigDict(extra="allow", validate_by_name=True)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values under the stored keys, without the optional fields that were never set."""
        return self.model_dump(by_alias=True, exclude_unset=True, warnings=False)

    def replace(self, **changes: Any) -> Self:
        """Return a shallow copy with `changes`, given by attribute name."""
        return self.model_copy(update=changes)


class EvaluationEntry(RecordModel):
    """The protocol's `score` section."""

    metrics: list[str]
    average: Average
    threshold_rule: Annotated[ThresholdRule, Field(alias="threshold")]
    sweep: dict[str, float]
    resolution: Literal["size", "original"]
    invert: Inversion = "never"

    @property
    def displayed_metrics(self) -> list[str]:
        return list_displayed_metrics(self.metrics, self.invert)


class MissingDataset(RecordModel):
    """A dataset that the run did not use: its files are absent, or only skipped stages need it."""

    title: str
    is_absent: Annotated[bool, Field(alias="absent")]
    copy_source: bool | None = None


class DatasetEntry(RecordModel):
    """A dataset and its split. `copy_source` is set only if the card has both copy-move conventions."""

    name: Annotated[str, Field(alias="dataset")]
    title: str
    credit: str
    train_count: Annotated[int, Field(alias="train")]
    val_count: Annotated[int, Field(alias="val")]
    test_count: Annotated[int, Field(alias="test")]
    split_by: Annotated[str | None, Field(alias="by")]
    split_seed: int | None
    split_hash: Annotated[str, Field(alias="split")]
    largest_group: int | None
    content_hash: Annotated[str, Field(alias="contents")]
    largest_image: list[int]
    missing_count: Annotated[int, Field(alias="missing")]
    surplus_count: Annotated[int, Field(alias="surplus")]
    empty_after_resize_count: Annotated[int, Field(alias="vanished")]
    excluded_count: Annotated[int, Field(alias="set_aside")]
    untrained_authentic_count: Annotated[int, Field(alias="untrained_authentic", exclude_if=not_)] = 0
    undecoded_count: Annotated[int, Field(alias="undecoded", exclude_if=not_)] = 0
    copy_source: bool | None = None


class StageTestSet(RecordModel):
    """A stage's test set. `leak_evidence` lists how shared source images were detected."""

    dataset: str
    authentic_count: Annotated[int, Field(alias="authentic")]
    effective_sample_size: Annotated[float | int, Field(alias="groups")]
    leaked_count: Annotated[int | None, Field(alias="leaked")]  # None if no stage trained the weights
    leak_evidence: Annotated[list[str], Field(alias="evidence")]


class StageEntry(RecordModel):
    name: Annotated[str, Field(alias="stage")]
    parent: Annotated[str | None, Field(alias="from")]
    train_on: list[str]
    sampling_weights: Annotated[dict[str, float], Field(alias="weights")] = {}
    val_on: list[str] = []
    authentic_counts: Annotated[dict[str, int], Field(alias="authentic")] = {}
    dropped_count: Annotated[int, Field(alias="dropped")]
    test_sets: Annotated[list[StageTestSet], Field(alias="tests")]


class ColumnEntry(RecordModel):
    """A test set under an attack, restricted to the samples that match the attribute filter `where`."""

    stage: str
    dataset: str
    attack: str | None = None
    where: dict[str, list[str]] = {}
    image_count: Annotated[int, Field(alias="images")] = 0

    @property
    def test_set(self) -> tuple[str, str]:
        return self.stage, self.dataset


class TableEntry(RecordModel):
    """A table's layout. `key` hashes its columns and first metric; empty `detectors` selects all."""

    title: str = ""
    detectors: list[str] = []
    by: list[str] = []
    is_matrix: Annotated[bool, Field(alias="matrix")] = False
    key: str = ""
    is_breakdown: Annotated[bool, Field(alias="breakdown")] = False
    metrics: Annotated[list[str], Field(min_length=1)]
    columns: list[ColumnEntry]

    @property
    def is_ranking(self) -> bool:
        return not (self.is_matrix or self.is_breakdown)


class PublishedTable(RecordModel):
    title: str
    note: str
    columns: list[str]
    metrics: list[str]
    rows: dict[str, list[float | None]]


class CheckpointLeak(RecordModel):
    """The forgeries of a test set that share a source image with a checkpoint's audited training data."""

    stage: str
    dataset: str
    count: int


class CheckpointEntry(RecordModel):
    """A row's checkpoint. `audited` is the part of `trained_on` that `leaks` covers in full."""

    source: str
    digest: str
    finetune: bool
    note: str
    trained_on: list[str]
    audited: list[str]
    leaks: list[CheckpointLeak]


class DetectorEntry(RecordModel):
    """A leaderboard row. For external predictions, `name` is None."""

    label: Annotated[str, Field(alias="detector")]
    name: str | None
    paper: str
    fidelity: str
    departures: str
    is_ad_hoc: Annotated[bool, Field(alias="guest")]
    added_by: str
    options: dict[str, Any]
    source_hash: Annotated[str | None, Field(alias="source")] = None
    version: int | None = None
    checkpoint: CheckpointEntry | None = None
    is_outdated: Annotated[bool, Field(alias="outdated", exclude_if=not_)] = False


class JobEntry(RecordModel):
    """A job. The fields from `epochs` on are set only if it succeeded and has weights of its own."""

    detector: str
    stage: str
    seed: int
    key: str
    status: Literal["done", "failed"]
    failure_reason: Annotated[str | None, Field(alias="reason")]
    training_config: Annotated[dict[str, Any] | None, Field(alias="recipe")]
    inference: Inference | None = None  # unset if it resizes to the protocol's size
    epochs: int = 0
    selected_epoch: Annotated[int | None, Field(alias="chosen_epoch")] = None
    seconds: float = 0.0
    history: dict[str, list[float]] = {}
    default_options: Annotated[dict[str, Any], Field(alias="defaults")] = {}
    parameter_count: Annotated[int | None, Field(alias="parameters")] = None
    flops: int | None = None
    images_per_second: float | None = None
    device: str | None = None
    versions: dict[str, str] = {}
    is_compiled: Annotated[bool, Field(alias="compiled")] = False
    is_deterministic: Annotated[bool, Field(alias="deterministic")] = False
    nondeterminism_reason: Annotated[str | None, Field(alias="inexact")] = None


class SeedScore(RecordModel):
    value: float | None
    threshold_value: Annotated[float | None, Field(alias="cut")]


class ScoreRow(RecordModel):
    """One metric in one column, averaged over seeds. Only the rows of `Record.breakdowns` set `where`.

    `is_legacy` marks a value that follows an earlier release's definition. A record has no confusion counts
    to recompute it from. `image_score` is the origin of an image-level metric's scores; release 0.1.0 did
    not store it, and always took the map's maximum.
    """

    detector: str
    stage: str
    dataset: str
    attack: str | None
    where: Annotated[dict[str, list[str]], Field(exclude_if=not_)] = {}
    metric: str
    average: Average
    threshold_rule: Annotated[ThresholdRule | None, Field(alias="threshold")]
    value: float | None
    threshold_value: Annotated[float | None, Field(alias="cut")]
    image_count: Annotated[int, Field(alias="images")]
    undefined_count: Annotated[int, Field(alias="left_out")]
    is_collapsed: Annotated[bool, Field(alias="collapsed")]
    interval: list[float] | None
    seed_std: Annotated[float | None, Field(alias="spread")]
    seeds: Annotated[list[SeedScore], Field(exclude_if=not_)] = []
    before_resize: Annotated[bool, Field(exclude_if=not_)] = False
    image_score: Literal["head", "maximum"] | None = None
    is_oracle: Annotated[bool, Field(alias="oracle")]
    is_trivial_baseline: Annotated[bool, Field(alias="floor")]
    is_legacy: Annotated[bool, Field(alias="legacy")] = False

    @property
    def seed_scores(self) -> list[SeedScore]:
        """The score of each seed. With one seed, `seeds` is not stored."""
        return self.seeds or [SeedScore(value=self.value, threshold_value=self.threshold_value)]


class CurveRow(RecordModel):
    """F1 at each threshold of the sweep."""

    detector: str
    stage: str
    dataset: str
    is_trivial_baseline: Annotated[bool, Field(alias="floor")]
    f1: list[float]


class TableAverage(RecordModel):
    """A detector's mean over a table's columns.

    `encoded_deviations` holds the bootstrap deviations from that mean, as base64 of little-endian float16.
    """

    detector: str
    table_key: Annotated[str, Field(alias="table")]
    average: Average
    threshold_rule: Annotated[ThresholdRule | None, Field(alias="threshold")]
    interval: list[float] | None
    seed_values: Annotated[list[float], Field(alias="seeds")]
    effective_sample_size: Annotated[float | int, Field(alias="groups")]
    encoded_deviations: Annotated[str, Field(alias="draws")]


class Record(RecordModel):
    """The settings, jobs and scores of a leaderboard. Records with equal `settings_hash` can be merged."""

    format: int
    protocol: str
    title: str
    description: str
    overrides: list[str]
    command: str
    harness_version: Annotated[str, Field(alias="harness")]
    missing_datasets: Annotated[dict[str, MissingDataset], Field(alias="missing")]
    settings_hash: Annotated[str, Field(alias="fingerprint")]
    image_size: Annotated[int, Field(alias="size")]
    seeds: list[int]
    evaluation: Annotated[EvaluationEntry, Field(alias="score")]
    datasets: Annotated[list[DatasetEntry], Field(alias="data")]
    stages: list[StageEntry]
    tables: list[TableEntry]
    published: list[PublishedTable]
    protocol_labels: Annotated[list[str], Field(alias="listed")] = []
    detectors: list[DetectorEntry]
    jobs: list[JobEntry]
    scores: list[ScoreRow]
    breakdowns: list[ScoreRow]
    curves: list[CurveRow]
    table_averages: Annotated[list[TableAverage], Field(alias="standings")]
    main_leaderboard: Annotated[str | None, Field(alias="apart_from")] = None

    @property
    def has_validation_data(self) -> bool:
        return any(row.threshold_rule == "validation" for row in self.scores)

    def list_validated_tables(self) -> list[TableEntry]:
        """Return the tables that have a column with a validation threshold, or whose data is missing."""
        validated = {row.stage for row in self.scores if row.threshold_rule == "validation"}
        recorded = {stage.name for stage in self.stages}
        return [
            table
            for table in self.tables
            for stages in [recorded & {column.stage for column in table.columns}]
            if stages & validated or not stages
        ]


def list_record_paths() -> list[Path]:
    """Return the paths of the records in `LEADERBOARDS`, sorted."""
    return sorted(LEADERBOARDS.glob("[!.]*.json"))


def read_record(path: Path) -> Record:
    """Read and validate the record at `path`, and mark its legacy scores."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise HarnessError(f"{path} is not valid JSON ({error}); restore or remove it") from error
    if not isinstance(content, dict) or "format" not in content:
        raise HarnessError(f"{path} is not a leaderboard record: it has no 'format' key; move it elsewhere")
    if content["format"] != RECORD_FORMAT:
        raise HarnessError(
            f"{path} has format {content['format']}, expected {RECORD_FORMAT}; upgrade, or remove it"
        )
    try:
        record = Record.model_validate(content, by_name=False, by_alias=True)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        raise HarnessError(f"{path} is corrupt ('{key}': {detail['msg']}); restore or remove it") from error
    _mark_legacy_scores(record)
    return record


def _mark_legacy_scores(record: Record) -> None:
    def get_key(row: ScoreRow) -> tuple[object, ...]:
        return row.detector, row.stage, row.dataset, row.attack, row.average

    def get_thresholds(row: ScoreRow) -> list[float | None]:
        return [seed.threshold_value for seed in row.seed_scores]

    validation_rows = [row for row in record.scores + record.breakdowns if row.threshold_rule == "validation"]
    # A breakdown has the thresholds of its whole test set, and may have no F1 row.
    f1_thresholds = {get_key(row): get_thresholds(row) for row in validation_rows if row.metric == "f1"}
    for row in validation_rows:
        if row.metric in ("iou", "mcc") and f1_thresholds.get(get_key(row)) not in (
            None,
            get_thresholds(row),
        ):
            row.is_legacy = True
    external_labels = {detector.label for detector in record.detectors if detector.name is None}
    for row in record.scores:
        is_resized = record.evaluation.resolution == "original" or row.detector in external_labels
        if row.metric == "image-auc" and is_resized and not row.before_resize:
            row.is_legacy = True


def serialize_record(record: Record) -> str:
    """Serialize `record` as JSON with one row per line, so that a diff shows which scores changed."""

    def format_value(value: object) -> str:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)

    def format_field(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(f"  {format_value(row)}" for row in value) + "\n ]"
        return format_value(value)

    fields = [f" {format_value(key)}: {format_field(value)}" for key, value in record.to_dict().items()]
    return "{\n" + ",\n".join(fields) + "\n}\n"


def redact_local_paths(text: str) -> str:
    """Make the paths in `text` relative to the working directory; shorten any other to `.../NAME`."""
    if len(Path.cwd().parts) > 1:
        prefix = re.escape(str(Path.cwd() / "x")[:-1])
        text = re.sub(rf"(?<![\w./]){prefix}", "", text)
    return _ABSOLUTE_DIRECTORY.sub(".../", text)


def redact_local_paths_in_json(value: Any) -> Any:
    """Redact the local paths in every string of the JSON value `value`."""
    if isinstance(value, dict):
        return {key: redact_local_paths_in_json(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(redact_local_paths_in_json, value))
    return redact_local_paths(value) if isinstance(value, str) else value
