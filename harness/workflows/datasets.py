"""The workflows of `harness data`: inspect, audit, split and generate datasets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.catalog import validate_output_directories, validate_output_path
from harness.config.data import DatasetConfig, GeneratorConfig, MaskColour
from harness.config.dataset_collections import read_test_sets
from harness.data.cache import METADATA_ONLY_SIZE, CacheStore
from harness.data.inspection import Inspection, find_shared_sources, inspect_dataset
from harness.data.sample import DataError
from harness.errors import HarnessError, format_suggestion, map_collecting_errors
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from harness.synthesis.export import write_dataset, write_holes
from harness.synthesis.generator import GeneratorInputs

Rows = list[dict[str, Any]]


def inspect_datasets(
    names: Sequence[str], settings: Mapping[str, Any], data_root: Path, *, authentic: bool
) -> tuple[list[Inspection], CacheStore]:
    """Pair and decode each of `names`. `settings` holds the options that are also keys of a data entry."""
    if (forged := settings["forged"]) and forged not in get_args(MaskColour):
        raise HarnessError(
            f"--forged: unknown colour '{forged}'; {format_suggestion(forged, get_args(MaskColour))}"
        )
    validate_output_directories(data_root, RUNS / "cache")
    acquire_usage_lock(RUNS / "cache")
    store = CacheStore(RUNS / "cache", METADATA_ONLY_SIZE)

    def inspect_entry(name: str) -> list[Inspection]:
        config = DatasetConfig().model_copy(
            update={"images": name if settings["masks"] else None, **settings}
        )
        if not (test_sets := read_test_sets(Path(name).expanduser())):
            return [inspect_dataset(name, config, data_root, store, authentic=authentic)]
        return [
            replace(
                inspect_dataset(str(path.absolute()), config, data_root, store, authentic=authentic),
                name=title,
                title=title,
            )
            for title, path in test_sets.items()
        ]

    return list(
        chain.from_iterable(map_collecting_errors(dict.fromkeys(names), inspect_entry).values())
    ), store


def audit_datasets(
    names: Sequence[str], settings: Mapping[str, Any], data_root: Path, *, authentic: bool
) -> tuple[list[list[str]], Rows]:
    """Return the groups of image files that share a source image, and a summary row for each dataset."""
    datasets, store = inspect_datasets(names, settings, data_root, authentic=authentic)
    if issues := [issue for dataset in datasets for issue in dataset.issues]:
        raise DataError(issues)
    groups = find_shared_sources(datasets, store)
    group_counts = [Counter(name for name, _ in group) for group in groups]
    rows = [
        {
            "dataset": dataset.name,
            "images": len(dataset.samples),
            "sharing": sum(counts[dataset.name] for counts in group_counts),
            "groups": sum(dataset.name in counts for counts in group_counts),
            "largest": max((counts[dataset.name] for counts in group_counts), default=0),
            "across": sum(counts[dataset.name] for counts in group_counts if len(counts) > 1),
        }
        for dataset in datasets
    ]
    return [[str(cached_sample.sample.image) for _, cached_sample in group] for group in groups], rows


def summarize_splits(
    protocol: str, overrides: Sequence[str], data_root: Path, *, skip_missing: bool
) -> tuple[Rows, Rows]:
    """Prepare the data of `protocol`. Return each dataset's split sizes, and each test set's leak count."""
    data = prepare_data(make_plan(protocol, overrides), data_root, skip_missing=skip_missing)
    splits: Rows = [
        {"dataset": name, "train": len(dataset.train), "val": len(dataset.val), "test": len(dataset.test)}
        | {"by": dataset.manifest.by, "manifest": str(data.manifests[name])}
        for name, dataset in data.datasets.items()
    ]
    leaks: Rows = [
        {"stage": stage_name, "train": len(stage.train), "dropped": stage.dropped_count}
        | {"test_on": name, "leaked": test_set.leaked_count}
        for stage_name, stage in data.stages.items()
        for name, test_set in stage.tests.items()
    ]
    return splits, leaks


def generate_dataset(
    output: Path,
    config: GeneratorConfig,
    size: int,
    data_root: Path,
    workers: int | None,
    *,
    export_holes: bool,
) -> tuple[int, int, str]:
    """Write forgeries, or only their holes, to `output`. Return the total and new counts, and the credit."""
    validate_output_path(data_root, output)
    validate_output_directories(data_root, RUNS / "generated")
    acquire_usage_lock(RUNS / "generated", output)
    inputs = GeneratorInputs(config, size, data_root, RUNS / "generated")
    result = (write_holes if export_holes else write_dataset)(output.expanduser(), inputs, workers or -1)
    return result.count, result.new_count, "" if export_holes else inputs.credit
