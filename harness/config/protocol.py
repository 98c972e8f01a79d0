"""The top-level schema of a protocol file."""

from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from harness.config.catalog import ONNX_DETECTOR
from harness.config.data import DatasetConfig, NonEmptyPath, Seed
from harness.config.evaluation import EvaluationConfig, Metric, ToleranceConfig
from harness.config.inference import DEFAULT_SIZE, ImageSize, InferenceConfig
from harness.config.stage import Names, StageConfig
from harness.config.training import TrainingConfig
from harness.config.validation import Distinct, OneOrMore, PathText, Settings, optional_field
from harness.utils.limits import MAX_JOBS, MAX_SEED_COUNT, MAX_STAGES


class DetectorConfig(Settings):
    """An entry of `detectors`. Its `train` and `inference` are validated after merging."""

    name: Annotated[str, AfterValidator(lambda name: name.replace("\\", "/"))]
    """A detector's name, or the path of its Python file."""
    label: Annotated[str, Field(min_length=1)] | None = None
    """The row's label on the leaderboard. Default: derived from the detector's title."""
    options: dict[str, Any] = {}
    """Keyword arguments of the detector's constructor."""
    train: dict[str, Any] = {}
    """Overrides of the protocol's and the stage's `train`, merged key by key."""
    inference: dict[str, Any] = optional_field({})
    """Overrides of the protocol's `inference`, merged key by key."""
    size: ImageSize | None = optional_field(None)
    """This row's input size. Default: that of its checkpoint, else the protocol's."""
    checkpoint: NonEmptyPath | None = optional_field(None)
    """A file or directory of weights, or `released` for the authors'. The row is then only evaluated."""
    finetune: bool = optional_field(False)
    """Train the row, starting from its `checkpoint`."""
    trained_on: Names = optional_field([])
    """The data entries or cards that `checkpoint` or an ONNX graph was trained on, for the leak count.
    Default: unknown."""

    @model_validator(mode="after")
    def _validate_checkpoint(self) -> Self:
        if self.finetune and not self.checkpoint:
            raise ValueError("'finetune' starts from a 'checkpoint'; add one, or remove 'finetune'")
        if self.trained_on and not self.checkpoint and self.name != ONNX_DETECTOR:
            raise ValueError("'trained_on' describes a 'checkpoint'; add one, or use a stage's 'train_on'")
        if self.train and self.checkpoint and not self.finetune:
            raise ValueError("a 'checkpoint' is only evaluated; add 'finetune: true', or remove 'train'")
        return self


class TableConfig(Settings):
    """An entry of `tables`: one table of the leaderboard."""

    title: str = ""
    """The table's heading."""
    stages: Names = []
    """The stages to show. Default: all."""
    datasets: Names = []
    """The test datasets to show. Default: all."""
    detectors: Names = []
    """The rows to show, by label. Default: all. Rows of `--detector` and `--backbone` always show."""
    metrics: Annotated[OneOrMore[Metric], Distinct] = []
    """The metrics to show instead of `score.metrics`. The first one ranks the rows."""
    attacks: bool = False
    """Add a column for each of the stage's attacks."""
    by: Names = []
    """Add a column for each value of these attributes, such as `[shape, area]`."""
    where: dict[str, OneOrMore[str]] = {}
    """Score only forgeries with these attribute values. Also orders the columns of `by`."""
    matrix: bool = False
    """Show an unranked row for each detector and stage, and a column for each dataset."""

    @model_validator(mode="after")
    def _validate_matrix(self) -> Self:
        if self.matrix and (self.attacks or self.by):
            raise ValueError("a matrix has a column for each dataset; remove 'attacks' and 'by'")
        return self


class PublishedTableConfig(Settings):
    """An entry of `published`: a table of a paper, as printed."""

    title: str
    """The table's heading."""
    note: str = ""
    """A remark shown with the table."""
    columns: Annotated[OneOrMore[str], Field(min_length=1)]
    """The column names."""
    metrics: Annotated[OneOrMore[Metric], Field(min_length=1)]
    """The metrics reported in each column."""
    rows: Annotated[dict[str, list[float | None]], Field(min_length=1)]
    """For each label, the metrics of each column in order, with `null` for a missing value."""

    @model_validator(mode="after")
    def _validate_row_lengths(self) -> Self:
        width = len(self.columns) * len(self.metrics)
        for label, values in self.rows.items():
            if len(values) != width:
                raise ValueError(
                    f"'{label}' has {len(values)} values, not {width}; write null for a missing value"
                )
        return self


class Protocol(Settings):
    extends: PathText | None = None
    """A base protocol, by name or by a path relative to this file. Mappings merge key by key."""
    title: str | None = None
    """The leaderboard's title. Default: the file's name."""
    description: str = ""
    """Plain text for the top of the leaderboard."""
    size: ImageSize = DEFAULT_SIZE
    """The side of the square that images are resized, cropped or padded to, from 16 to 8192 pixels."""
    seeds: Annotated[OneOrMore[Seed], Field(min_length=1, max_length=MAX_SEED_COUNT), Distinct] = [0]
    """The training seeds: one job for each. They do not affect the splits."""
    data: Annotated[dict[str, DatasetConfig], Field(min_length=1)]
    """The datasets, by a name of your choice."""
    detectors: Annotated[list[DetectorConfig], Field(min_length=1)]
    """The leaderboard's rows: each a detector's name, or a mapping."""
    train: TrainingConfig = TrainingConfig()
    """The training configuration."""
    inference: InferenceConfig = optional_field(InferenceConfig())
    """How detectors are applied to validation and test images."""
    stages: Annotated[dict[str, StageConfig], Field(min_length=1, max_length=MAX_STAGES)]
    """What to train and test on, by stage name, in order."""
    score: EvaluationConfig = EvaluationConfig()
    """The metrics, averaging and threshold rule that the leaderboard shows."""
    tables: list[TableConfig] = []
    """The leaderboard's tables. Default: one of all test sets, and one per test set under attack."""
    published: list[PublishedTableConfig] = []
    """Tables from papers, shown separately and never ranked among measured rows."""
    tolerance: ToleranceConfig = ToleranceConfig()
    """How far `harness check` allows a result to differ from the record."""

    @model_validator(mode="after")
    def _validate_job_count(self) -> Self:
        if (job_count := len(self.detectors) * len(self.stages) * len(self.seeds)) > MAX_JOBS:
            raise ValueError(
                f"it has {job_count:,} jobs, and the limit is {MAX_JOBS:,}; list fewer detectors or seeds"
            )
        return self

    def get_lineage(self, stage: str) -> list[str]:
        """Return the ancestors of `stage`, earliest first, and then `stage`."""
        parent = self.stages[stage].parent
        return [*(self.get_lineage(parent) if parent else []), stage]

    def get_training_stages(self, stage: str) -> list[str]:
        """Return the stages that trained the weights of `stage`, earliest first."""
        return [name for name in self.get_lineage(stage) if self.stages[name].train_on]

    @property
    def datasets(self) -> list[str]:
        """The data entries that some stage uses, or that a checkpoint was trained on."""
        used = {
            name
            for stage in self.stages.values()
            for name in (*stage.train_on, *stage.val_on, *stage.test_on)
        }
        used.update(name for detector in self.detectors for name in detector.trained_on)
        return [name for name in self.data if name in used]

    def list_validation_sets(self, stage: str) -> list[str]:
        """Return the datasets on which the threshold of `stage` is selected; none if it is fixed."""
        lineage = (self.stages[name].validation_datasets for name in reversed(self.get_lineage(stage)))
        return next(filter(None, lineage), [])

    def list_test_sets(self, table: TableConfig) -> list[tuple[str, str]]:
        """Return the (stage, dataset) pairs that `table` shows."""
        return [
            (stage, dataset)
            for stage in table.stages or self.stages
            for dataset in self.stages[stage].test_on
            if dataset in (table.datasets or self.data)
        ]

    def without_datasets(self, missing: Collection[str]) -> Self:
        """Return a copy with only the stages and test sets that do not need the `missing` datasets."""
        stages: dict[str, StageConfig] = {}
        for name, stage in reversed(self.stages.items()):
            required = [
                dataset
                for ancestor in self.get_lineage(name)
                for dataset in (*self.stages[ancestor].train_on, *self.stages[ancestor].val_on)
            ]
            tests = [dataset for dataset in stage.test_on if dataset not in missing]
            has_descendant = any(descendant.parent == name for descendant in stages.values())
            if (tests or has_descendant) and not any(dataset in missing for dataset in required):
                stages[name] = stage.model_copy(update={"test_on": tests})
        detectors = [
            entry.model_copy(
                update={"trained_on": [name for name in entry.trained_on if name not in missing]}
            )
            for entry in self.detectors
        ]
        return self.model_copy(update={"stages": dict(reversed(stages.items())), "detectors": detectors})
