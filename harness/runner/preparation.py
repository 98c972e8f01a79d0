"""Load, generate and split a plan's datasets, and lay out the columns of its leaderboard tables."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness.artifacts.job_inputs import Job
from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.catalog import validate_output_directories
from harness.config.data import SPLIT_NAMES, DatasetConfig
from harness.config.protocol import Protocol, TableConfig
from harness.data.attribute_filter import check_attributes
from harness.data.cache import FORGED_AREA, FORGED_AREA_BINS, CacheStore
from harness.data.dataset import Dataset, audit_datasets, describe_dataset, index_dataset, load_dataset
from harness.data.native_cache import read_cache_budget
from harness.data.sample import DatasetIndex, get_attribute, matches_filter, normalize_label
from harness.data.stages import StageData, build_stage_data, create_no_authentic_error
from harness.data.subset import Subset
from harness.errors import HarnessError, MissingDataError, map_collecting_errors
from harness.inference.registry import DetectorSpec
from harness.runner.plan import Plan
from harness.synthesis.generator import SourceImageSets, check_generator, generate_forgeries
from harness.utils.locks import check_locking
from harness.utils.logging import logger

_MAX_BREAKDOWN_VALUES = 12  # an attribute with more values gets no breakdown table
_SHARED_DIRECTORIES = ("cache", "generated", "splits", "floors", "galleries")


@dataclass(frozen=True)
class Column:
    """A test set, optionally under an `attack` and restricted to the forgeries that match `where`."""

    stage: str
    dataset: str
    attack: str | None = None
    where: tuple[tuple[str, tuple[str, ...]], ...] = ()


@dataclass(frozen=True)
class Layout:
    """A table with the forgery count of each column. A table with `is_breakdown` is added automatically."""

    table: TableConfig
    forgery_counts: dict[Column, int]
    is_breakdown: bool = False

    @property
    def columns(self) -> list[Column]:
        return list(self.forgery_counts)


@dataclass(frozen=True)
class PreparedData:
    """`runs` is the directory for caches, generated data and jobs."""

    plan: Plan
    runs: Path
    data_root: Path
    datasets: dict[str, Dataset]
    manifests: dict[str, Path]
    stages: dict[str, StageData]
    layouts: list[Layout]


def prepare_data(
    plan: Plan,
    data_root: Path,
    check_jobs: Callable[[list[Job]], None] | None = None,
    *,
    skip_missing: bool = False,
    runs: Path = RUNS,
) -> PreparedData:
    """Prepare the datasets of `plan`, which are read from `data_root` and cached under `runs`.

    Missing data is reported, and `check_jobs` is called, before any data is generated or decoded.
    """
    shared = [runs / kind for kind in _SHARED_DIRECTORIES]
    validate_output_directories(data_root, runs, runs / "jobs", *shared)
    read_cache_budget()  # refuses an invalid value
    acquire_usage_lock(*shared)
    check_locking(runs / "jobs", *shared)  # any may be a link to another file system
    image_sets: SourceImageSets = {}
    card_indices: dict[Hashable, DatasetIndex] = {}
    generated = runs / "generated"
    dataset_indices = map_collecting_errors(
        plan.protocol.datasets,
        lambda name: _find_dataset(plan, name, data_root, generated, image_sets, card_indices),
    )
    if missing := {
        name: error for name, error in dataset_indices.items() if isinstance(error, MissingDataError)
    }:
        plan = replace(plan, missing=tuple(missing))
        _report_missing(plan, missing, skip_missing)
    _check_authentic_data(plan, dataset_indices)
    if check_jobs:
        check_jobs(plan.jobs)
    store = CacheStore(runs / "cache", plan.protocol.size)
    authentic_stages = [plan.protocol.stages[name] for name in plan.authentic_stages]
    with_authentic = {name for stage in authentic_stages for name in (*stage.train_on, *stage.val_on)}

    def load_entry(name: str) -> Dataset:
        data, dataset_index = plan.protocol.data[name], dataset_indices[name]
        with _add_error_location(plan, name):
            if not isinstance(dataset_index, DatasetIndex):
                assert data.generate
                dataset_index = generate_forgeries(
                    name, data.generate, store.size, data_root, generated, image_sets
                )
            dataset = load_dataset(name, data, dataset_index, store, with_authentic=name in with_authentic)
        for note in _list_notes(dataset, plan):
            logger.info(f"{name}: {note}")
        return dataset

    datasets = audit_datasets(map_collecting_errors(plan.protocol.datasets, load_entry), store)
    manifests = {name: dataset.manifest.write(name, runs / "splits") for name, dataset in datasets.items()}
    stages = build_stage_data(plan.protocol, datasets, store, plan.authentic_stages)
    for note in _list_stage_notes(plan, stages):
        logger.info(note)
    return PreparedData(plan, runs, data_root, datasets, manifests, stages, _create_layouts(plan, stages))


def find_checkpoint_data(spec: DetectorSpec, data: PreparedData) -> dict[str, tuple[Subset, bool]]:
    """Return the loaded images of each dataset that the row's checkpoint was trained on.

    The flag is true if they are all of those images, and decoded, so that a leak count of 0 is established.
    A `trained_on` entry with a split means its training and validation splits. Anything else means all.
    """
    entries = data.plan.protocol.data

    def select_images(name: str) -> tuple[Subset, bool]:
        if name in spec.trained_on and (dataset := data.datasets.get(name)):
            trained = [dataset.train, dataset.val, dataset.train_authentic, dataset.val_authentic]
            images = Subset.concatenate(trained if entries[name].split else dataset.subsets)
            return images, bool(images) and images.is_decoded and not dataset.dataset_index.missing_count
        matches = [
            (entries[entry_name], dataset)
            for entry_name, dataset in data.datasets.items()
            if entries[entry_name].is_card and (entries[entry_name].card or entry_name) == name
        ]
        images = Subset.concatenate(subset for _, dataset in matches for subset in dataset.subsets)
        return images, any(_is_whole(*match) for match in matches)

    names = spec.trained_on or (spec.released.trained_on if spec.released else ())
    return {name: select_images(name) for name in names}


def _is_whole(entry: DatasetConfig, dataset: Dataset) -> bool:
    """Return whether `dataset` holds every published forgery of its card, decoded."""
    listed_count = sum(bool(sample.mask) for sample in dataset.dataset_index.listing.samples)
    published_count = listed_count + dataset.dataset_index.missing_count
    is_complete = len(dataset.forgeries) + dataset.excluded_count == published_count
    return is_complete and not entry.where and all(subset.is_decoded for subset in dataset.subsets)


def _find_dataset(
    plan: Plan,
    name: str,
    data_root: Path,
    generated: Path,
    image_sets: SourceImageSets,
    card_indices: dict[Hashable, DatasetIndex],
) -> DatasetIndex | MissingDataError | None:
    """Return the index of the dataset `name`, the error if it is missing, or None if it is generated."""
    data = plan.protocol.data[name]
    with _add_error_location(plan, name):
        try:
            if not data.generate:
                return index_dataset(name, data, data_root, card_indices)
            check_generator(data.generate, plan.protocol.size, data_root, generated, image_sets)
        except MissingDataError as error:
            return error
    return None


def _check_authentic_data(plan: Plan, dataset_indices: Mapping[str, object]) -> None:
    """Reject the conflicts between `train.authentic` and the data that show before decoding."""
    for job in plan.jobs:
        if job.training_config and job.training_config.authentic and job.stage not in plan.authentic_stages:
            raise HarnessError(
                f"{job.spec.label}: it would train on authentic images that the protocol's rows test on; "
                "add it to 'detectors', or pass --set train.authentic=false"
            )
    mask_flags = {
        name: {bool(sample.mask) for sample in index.listing.samples}
        for name, index in dataset_indices.items()
        if isinstance(index, DatasetIndex) and not index.listing.issues
    }
    for stage_name, stage in plan.protocol.stages.items():
        is_authentic_stage = stage_name in plan.authentic_stages
        for name in (*stage.test_on, *(() if is_authentic_stage else (*stage.train_on, *stage.val_on))):
            if mask_flags.get(name) == {False}:
                location = plan.document.get_location(["stages", stage_name])
                raise HarnessError(
                    f"{location}: '{name}' has only authentic images; use it in 'train_on' with "
                    "'train.authentic: true', or as 'photos' under 'generate'"
                )
        # In custom data, decoding may still reveal a blank mask.
        if is_authentic_stage and not any(
            plan.protocol.data[name].is_custom
            or False in mask_flags.get(name, {bool(plan.protocol.data[name].generate)})
            for name in stage.train_on
        ):
            location = plan.document.get_location(["stages", stage_name, "train_on"])
            raise HarnessError(f"{location}: {create_no_authentic_error(plan.protocol, stage_name)}")


def _list_stage_notes(plan: Plan, stages: Mapping[str, StageData]) -> Iterator[str]:
    for name, data in stages.items():
        if name in plan.authentic_stages:
            train_count, val_count = data.count_authentic_images()
            yield f"{name}: train.authentic adds {train_count:,} training and {val_count:,} validation images"
        if plan.protocol.stages[name].train_on:
            train = data.with_authentic[0] if data.with_authentic else data.train
            if shares := [f"{float(weight):.1%} from {size:,} images" for size, weight in train.mixture]:
                yield f"{name}: each epoch draws {', '.join(shares)}"


def _report_missing(plan: Plan, missing: dict[str, MissingDataError], skip: bool) -> None:
    names: dict[str, list[str]] = {}
    for name, error in missing.items():
        for line in str(error).splitlines():
            names.setdefault(line, []).append(name)
    lines = ["Data is missing:", *(f"  {', '.join(group)}: {reason}" for reason, group in names.items())]
    if skip and plan.protocol.stages:
        logger.info("\n".join([*lines, "Whatever needs it is skipped, and marked on the leaderboard."]))
        return
    hint = "--skip-missing runs the rest." if plan.protocol.stages else "No stage can be scored without it."
    if any(not plan.protocol.data[name].is_custom for name in missing):
        hint = f"Set the data root with --data-root or HARNESS_DATA. {hint}"
    raise MissingDataError("\n".join([*lines, hint]))


def _list_notes(dataset: Dataset, plan: Plan) -> Iterator[str]:
    yield from describe_dataset(dataset.dataset_index, list(dataset.authentic))
    yield from dataset.list_notes
    if count := dataset.untrained_authentic_count:
        yield (
            f"{count:,} authentic images in the train and val lists are not trained on, which takes "
            "'train.authentic' and the data entry's 'authentic'; they are not tested on either"
        )
    if count := dataset.undecoded_count:
        yield (
            f"{count:,} training images are read on demand, and audited for leaks by source name and path "
            "only; validation and test images are decoded and audited by content too"
        )
    if dataset.is_split_scaled:
        sizes = ", ".join(f"{part} {len(dataset.manifest.parts[part]):,}" for part in SPLIT_NAMES)
        yield f"the split's counts are scaled down to this partial copy: {sizes}"
    if dataset.empty_after_resize_count and any(job.inference.mode == "resize" for job in plan.jobs):
        yield f"{dataset.empty_after_resize_count} thin forgeries vanish when resized; they still count"
    if dataset.excluded_count:
        yield f"{dataset.excluded_count} forgeries are excluded, as their masks differ from them in size"


@contextmanager
def _add_error_location(plan: Plan, name: str) -> Iterator[None]:
    try:
        yield
    except HarnessError as error:
        raise HarnessError(f"{plan.document.get_location(['data', name])}: data.{name}: {error}") from error


def _create_layouts(plan: Plan, stages: Mapping[str, StageData]) -> list[Layout]:
    protocol, layouts = plan.full_protocol, []
    for index, table in enumerate(protocol.tables or [TableConfig()]):
        try:
            layouts.append(Layout(table, dict(_list_columns(protocol, table, stages))))
        except HarnessError as error:
            raise HarnessError(f"{plan.document.get_location(['tables', index])}: {error}") from error
    tables = _create_breakdown_tables(protocol, layouts, stages)
    return layouts + [
        Layout(table, dict(_list_columns(protocol, table, stages)), is_breakdown=True) for table in tables
    ]


def _create_breakdown_tables(
    protocol: Protocol, layouts: list[Layout], stages: Mapping[str, StageData]
) -> Iterator[TableConfig]:
    """Yield a table for each attribute that divides a ranked test set, and for attacks that none shows."""
    columns = [column for layout in layouts if not layout.table.matrix for column in layout.columns]
    ranked = {(column.stage, column.dataset) for column in columns}
    attacked = {(column.stage, column.dataset) for column in columns if column.attack}
    for stage, data in stages.items():
        for dataset, test in data.tests.items():
            table = TableConfig(stages=[stage], datasets=[dataset], metrics=protocol.score.metrics[:1])
            if protocol.stages[stage].attacks and (stage, dataset) not in attacked:
                yield table.model_copy(update={"attacks": True})
            if (stage, dataset) not in ranked:
                continue
            forgeries = [sample.attributes for sample in test.images if sample.metadata.forged]
            for name in dict.fromkeys(name for attributes in forgeries for name in attributes):
                values = {attributes.get(name) or None for attributes in forgeries} - {None}
                if 1 < len(values) <= _MAX_BREAKDOWN_VALUES:
                    yield table.model_copy(update={"by": [name]})


def _list_columns(
    protocol: Protocol, table: TableConfig, stages: Mapping[str, StageData]
) -> Iterator[tuple[Column, int]]:
    for stage, dataset in protocol.list_test_sets(table):
        if stage not in stages or dataset not in stages[stage].tests:
            yield Column(stage, dataset), 0
            continue
        test_set = stages[stage].tests[dataset].images
        forgeries = [sample.attributes for sample in test_set if sample.metadata.forged]
        check_attributes(forgeries, {key: [] for key in table.by} | table.where)
        values = [
            tuple(get_attribute(attributes, key) for key in table.by)
            for attributes in forgeries
            if matches_filter(attributes, table.where)
        ]
        if not (cells := Counter(filter(all, values))):
            raise HarnessError(f"no test image of '{dataset}' has all that 'by' and 'where' ask for")
        by_keys = set(map(normalize_label, table.by))
        table_filter = tuple(
            (key, tuple(values)) for key, values in table.where.items() if normalize_label(key) not in by_keys
        )
        for attack in (None, *protocol.stages[stage].attacks) if table.attacks else (None,):
            for cell in sorted(cells, key=lambda cell: _get_sort_key(table, cell)):
                cell_filter = tuple((key, (value,)) for key, value in zip(table.by, cell, strict=True))
                yield Column(stage, dataset, attack, cell_filter + table_filter), cells[cell]


def _get_sort_key(table: TableConfig, cell: tuple[str, ...]) -> list[tuple[int, str]]:
    """Sort values in the order of the table's `where`, or else in natural order."""
    orders = {
        normalize_label(key): list(map(normalize_label, values))
        for key, values in [(FORGED_AREA, list(FORGED_AREA_BINS)), *table.where.items()]
    }
    sort_key = []
    for name, value in zip(map(normalize_label, table.by), cell, strict=True):
        rank = orders[name].index(normalize_label(value)) if name in orders else 0
        sort_key.append((rank, re.sub(r"(?<![.\d])\d+", lambda digits: digits[0].zfill(12), value)))
    return sort_key
