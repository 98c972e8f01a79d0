"""Inspect a dataset outside any protocol."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from harness.config.catalog import DATASETS, normalize_name
from harness.config.data import DatasetConfig
from harness.data.cache import CachedSample, CacheStore
from harness.data.dataset import apply_decoding, describe_dataset, load_valid_samples
from harness.data.duplicate_groups import assign_duplicate_groups
from harness.data.sample import DatasetIndex, FileIssue, Listing
from harness.data.sources.cards import CardDatasetReader, index_card_photos
from harness.data.sources.custom import detect_layout, index_custom_dataset, list_authentic_samples
from harness.data.sources.list_files import LIST_SUFFIXES
from harness.errors import HarnessError, MissingDataError
from harness.utils.grouping import find_connected_groups

_UNLABELLED_DATA = DatasetConfig()


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_dataset`. `samples` holds the samples without an issue."""

    name: str
    title: str
    samples: list[CachedSample]
    issues: list[FileIssue]
    notes: list[str]
    is_unlabelled_directory: bool = False  # a directory in which no masks were recognized

    @property
    def forged(self) -> list[CachedSample]:
        return [cached for cached in self.samples if cached.metadata.forged]

    @property
    def attributes(self) -> dict[str, dict[str, int]]:
        counts: dict[str, Counter[str]] = {}
        for cached in self.forged:
            for attribute, value in cached.sample.attributes.items():
                counts.setdefault(attribute, Counter())[value] += 1
        return {attribute: dict(values.most_common()) for attribute, values in counts.items()}


def inspect_dataset(
    name: str, settings: DatasetConfig, data_root: Path, store: CacheStore, *, authentic: bool
) -> Inspection:
    """Decode and check the card, file of pairs or directory `name`, with the user's `settings`.

    Authentic images are included if `authentic` is true or if there are no forgeries.
    """
    data, dataset_index = _resolve_dataset(name, settings, data_root, authentic)
    dataset_index = apply_decoding(dataset_index, settings.decoding)
    cached_samples, issues = load_valid_samples(name, data, dataset_index, store)
    if not authentic and any(cached.metadata.forged for cached in cached_samples):
        cached_samples = [cached for cached in cached_samples if cached.metadata.forged]
    messages = list(describe_dataset(dataset_index, cached_samples))
    unmasked_count = sum(not sample.mask for sample in dataset_index.listing.samples)
    if authentic and dataset_index.published_authentic_count not in (None, unmasked_count):
        messages.append(f"{dataset_index.published_authentic_count:,} authentic images were published")
    usable = [cached for cached in cached_samples if not cached.metadata.is_excluded]
    if shares := [cached.metadata.forged_share for cached in usable if cached.metadata.forged]:
        messages.append(f"on average {fmean(shares):.1%} of a forgery's pixels are forged")
    if repaired_count := sum(bool(cached.sample.repair) for cached in usable):
        messages.append(f"its card records a repair for {repaired_count} masks")
    if excluded_count := len(cached_samples) - len(usable):
        messages.append(f"runs set {excluded_count} forgeries aside, as their masks do not fit them")
    return Inspection(name, dataset_index.title, cached_samples, issues, messages, data is _UNLABELLED_DATA)


def find_shared_sources(
    inspections: Sequence[Inspection], store: CacheStore
) -> list[list[tuple[str, CachedSample]]]:
    """Return the groups of (dataset name, sample) that share a source photo, largest first."""
    owners = [inspection.name for inspection in inspections for _ in inspection.samples]
    cached_samples = assign_duplicate_groups(
        [cached for inspection in inspections for cached in inspection.samples], store
    )
    pairs = zip(owners, cached_samples, strict=True)
    members = {f"{cached.sample.image}\n{owner}": (owner, cached) for owner, cached in pairs}
    groups = find_connected_groups({key: cached.sources for key, (_, cached) in members.items()})
    groups.sort(key=len, reverse=True)
    return [[members[key] for key in group] for group in groups if len(group) > 1]


def resolve_data_entry(name: str, data_root: Path, *, authentic: bool) -> dict[str, object]:
    """Return the keys of the data entry for `name`: a card, a directory or a file of pairs."""
    path = Path(name).expanduser()
    if path.suffix.lower() in LIST_SUFFIXES:
        return {"pairs": name}
    is_card = DATASETS.is_path(name) or (
        path.name == name and normalize_name(name) in DATASETS.list_entries()
    )
    for directory in () if is_card else filter(Path.is_dir, (path, data_root / name)):
        if not detect_layout(directory) and normalize_name(directory.name) in DATASETS.list_entries():
            raise HarnessError(
                f"for {name}, name the card '{directory.name}', with --data-root {directory.parent}"
            )
        return {"folder": str(directory)}
    return {"card": name, "authentic": authentic}


def _resolve_dataset(
    name: str, settings: DatasetConfig, data_root: Path, authentic: bool
) -> tuple[DatasetConfig, DatasetIndex]:
    cards, path = DATASETS.list_entries(), Path(name).expanduser()
    if settings.images:
        return settings, index_custom_dataset(name, settings)
    if path.suffix.lower() in LIST_SUFFIXES:
        data = settings.model_copy(update={"pairs": name})
        return data, index_custom_dataset(name, data)
    is_card_path, is_bare_name = DATASETS.is_path(name), path.name == name
    if not is_card_path and not (is_bare_name and normalize_name(name) in cards):
        for directory in filter(Path.is_dir, (path, data_root / name)):
            if detect_layout(directory):
                data = settings.model_copy(update={"folder": str(directory)})
                return data, index_custom_dataset(name, data)
            if normalize_name(directory.name) in cards:
                return _resolve_dataset(directory.name, settings, directory.parent, authentic)
            if not (photos := list_authentic_samples(directory, [])):
                raise HarnessError(f"there are no images in {directory}")
            return _UNLABELLED_DATA, DatasetIndex(Listing(photos, []), name)
    if not is_card_path and (not is_bare_name or os.path.lexists(path)) and normalize_name(name) not in cards:
        raise HarnessError(f"there is no directory '{name}'; name a directory, a card, or a file of pairs")
    if settings.forged:
        raise HarnessError("--forged is for your own files; a card defines its mask encoding")
    try:
        reader = CardDatasetReader(name, data_root)
        if not reader.card.forgeries:
            return DatasetConfig(), index_card_photos(name, data_root)
        forged = reader.list_forgeries(DatasetConfig())
        return DatasetConfig(), reader.create_index(forged, reader.list_authentic() if authentic else [])
    except MissingDataError as error:
        raise MissingDataError(f"{error}. Set the data root with --data-root or HARNESS_DATA") from error
