"""Load a protocol's data entry: list, decode and split its samples, and group their near-duplicates."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any

from harness.config.catalog import DATASETS
from harness.config.data import SPLIT_NAMES, DatasetConfig, DecodingConfig, SplitConfig
from harness.data.attribute_filter import filter_samples
from harness.data.authentic import assign_authentic_images
from harness.data.cache import METADATA_ONLY_SIZE, CachedSample, CacheStore
from harness.data.duplicate_groups import assign_duplicate_groups
from harness.data.lazy import FileIdentifier, create_lazy_samples, is_lazy
from harness.data.masks import detect_inverted_share
from harness.data.sample import DataError, DatasetIndex, FileIssue, Sample
from harness.data.sources.card_schema import read_card
from harness.data.sources.cards import index_card_dataset
from harness.data.sources.custom import index_custom_dataset
from harness.data.sources.matching import assign_short_names, normalize_filename
from harness.data.sources.split_lists import SplitLists, read_split_lists
from harness.data.splits import Manifest, read_manifest, scale_counts, split_names
from harness.data.subset import Subset
from harness.errors import HarnessError
from harness.utils.grouping import find_connected_groups
from harness.utils.logging import logger

_SUBSET_FIELDS = (*SPLIT_NAMES, "authentic", "train_authentic", "val_authentic")
_SPOT_CHECK_COUNT = 100  # training samples of a lazy dataset that are decoded to reveal a systematic defect


@dataclass(frozen=True)
class Dataset:
    """A split dataset. `train`, `val` and `test` hold only forgeries, so authentic images affect no split.

    `authentic` holds the authentic images that may be tested. `train_authentic` and `val_authentic` are
    assigned only for `train.authentic`; a stage that sets it does not test them.
    `largest_group_size` is set for a split by group, which cannot divide a group. `untrained_authentic_count`
    counts the authentic images that a train or val list names and that are neither trained nor tested on.
    `is_split_scaled` is true if the split's counts were scaled down to a partial copy.
    `list_notes` describes the rows of its split's lists that were skipped.
    """

    title: str
    dataset_index: DatasetIndex
    manifest: Manifest
    largest_group_size: int | None
    excluded_count: int
    train: Subset
    val: Subset
    test: Subset
    authentic: Subset
    untrained_authentic_count: int = 0
    is_split_scaled: bool = False
    list_notes: Sequence[str] = ()
    train_authentic: Subset = field(default_factory=Subset)
    val_authentic: Subset = field(default_factory=Subset)
    has_forgeries: bool = True

    @property
    def forgeries(self) -> Subset:
        return Subset.concatenate([self.train, self.val, self.test])

    @property
    def subsets(self) -> list[Subset]:
        """All subsets. An authentic image can be in two."""
        return [getattr(self, name) for name in _SUBSET_FIELDS]

    @property
    def validation_forgeries(self) -> Subset:
        """What `val_on` selects: the validation split, or all of a dataset without a split."""
        return self.val if self.manifest.by else self.test

    @property
    def validation_authentic(self) -> Subset:
        return self.val_authentic if self.manifest.by else self.authentic

    @property
    def undecoded_count(self) -> int:
        return sum(not cached.is_decoded for cached in (*self.train, *self.train_authentic))

    @property
    def empty_after_resize_count(self) -> int:
        return sum(sample.metadata.is_empty_after_resize for sample in self.forgeries)

    def balance_sources(self, samples: Subset) -> Subset:
        """Return training `samples` as a mixture with equal weights, if the dataset combines several."""
        if not (attribute := self.dataset_index.listing.balanced_attribute):
            return samples
        sources = defaultdict(list)
        for cached in samples:
            sources[cached.sample.attributes.get(attribute, "")].append(cached)
        subsets = [Subset(tuple(sources[name])) for name in sorted(sources)]
        return Subset.create_mixture(subsets, [Fraction(1)] * len(subsets))

    def map_samples(self, function: Callable[[CachedSample], CachedSample]) -> "Dataset":
        subsets: dict[str, Any] = {
            name: Subset(tuple(map(function, getattr(self, name)))) for name in _SUBSET_FIELDS
        }
        return replace(self, **subsets)


def get_data_title(name: str, data: DatasetConfig) -> str:
    return data.title or (read_card(DATASETS.find_path(data.card or name)).title if data.is_card else name)


def index_dataset(
    name: str, data: DatasetConfig, data_root: Path, card_indices: dict[Hashable, DatasetIndex] | None = None
) -> DatasetIndex:
    """Index the files of the data entry `name`, which must not be generated. Cards are under `data_root`.

    `card_indices` is a cache through which entries that select parts of one card share its listing.
    """
    if data.is_custom:
        return apply_decoding(index_custom_dataset(name, data), data.decoding)
    card_indices = {} if card_indices is None else card_indices
    key = (data.card or name, data.authentic, data.variants, data.copy_source)
    if key not in card_indices:
        card_indices[key] = index_card_dataset(data.card or name, data, data_root)
    return apply_decoding(card_indices[key], data.decoding)


def apply_decoding(dataset_index: DatasetIndex, decoding: DecodingConfig) -> DatasetIndex:
    samples = [
        sample if sample.decoding == decoding else replace(sample, decoding=decoding)
        for sample in dataset_index.listing.samples
    ]
    return replace(dataset_index, listing=replace(dataset_index.listing, samples=samples))


def load_dataset(
    name: str,
    data: DatasetConfig,
    dataset_index: DatasetIndex,
    store: CacheStore,
    *,
    with_authentic: bool = False,
) -> Dataset:
    """Decode the files of `dataset_index` into `store`, and apply `data.split`. Raise on any file issue.

    `with_authentic` also assigns authentic images to the training and validation splits, and accepts a
    dataset without forgeries. Of a lazy dataset, only the images that are not trained on are decoded.
    """
    cached_samples, issues = load_valid_samples(name, data, dataset_index, store, allow_lazy=True)
    if issues:
        raise DataError(issues)
    forged = [cached for cached in cached_samples if cached.metadata.forged]
    authentic = [cached for cached in cached_samples if not cached.metadata.forged]
    if not forged and (not with_authentic or any(cached.sample.mask for cached in authentic)):
        raise HarnessError("no mask marks anything as forged")
    split, lists = data.split, SplitLists()
    if list_paths := _get_list_paths(split):
        forged_samples, authentic_samples = (
            [cached.sample for cached in part] for part in (forged, authentic)
        )
        lists = read_split_lists(list_paths, forged_samples, authentic_samples, dataset_index)
    elif split:
        split = scale_counts(
            split, len({cached.sample.family for cached in forged}), dataset_index.missing_count
        )
    manifest, largest_group_size = _create_manifest(forged or authentic, split, lists.parts, store)
    if list_paths:
        excluded = lists.untrained_authentic & {cached.sample.name for cached in authentic}
        unused = lists.untrained_authentic - excluded
        manifest = replace(manifest, excluded_authentic=sorted(excluded), unused_authentic=sorted(unused))
    untrained_names = {*manifest.excluded_authentic, *manifest.unused_authentic}
    if not with_authentic:  # a checkpoint from the run that wrote the manifest was trained on these
        untrained_names.update(*manifest.authentic.values())
    part_by_family = {family: part for part, names in manifest.parts.items() for family in names}
    assigned = [cached for cached in forged if cached.sample.family in part_by_family]
    usable = [cached for cached in assigned if not cached.metadata.is_excluded]
    train, val, test = (
        Subset(tuple(cached for cached in usable if part_by_family[cached.sample.family] == part))
        for part in SPLIT_NAMES
    )
    dataset = Dataset(
        data.title or dataset_index.title,
        dataset_index,
        manifest,
        largest_group_size,
        len(assigned) - len(usable),
        train,
        val,
        test,
        _exclude_by_name(authentic, untrained_names),
        untrained_authentic_count=len(untrained_names),
        is_split_scaled=split != data.split,
        list_notes=lists.notes,
        has_forgeries=bool(forged),
    )
    if with_authentic and split and authentic:
        if forged and not manifest.authentic:
            grouped = assign_duplicate_groups([*forged, *authentic], store)
            seed = split.seed if manifest.seed is None else manifest.seed
            names = assign_authentic_images(
                grouped[: len(forged)], grouped[len(forged) :], manifest, lists.authentic_parts, seed
            )
            manifest = replace(manifest, authentic=names)
        dataset = _add_authentic_splits(replace(dataset, manifest=manifest), authentic)
    is_decoded = all(cached.is_decoded for cached in cached_samples)
    return dataset if is_decoded else _decode_held_out_samples(name, data, dataset, store)


def _add_authentic_splits(dataset: Dataset, authentic: list[CachedSample]) -> Dataset:
    """Fill `train_authentic` and `val_authentic` with the `authentic` images that the manifest names."""
    manifest, by_name = dataset.manifest, {cached.sample.name: cached for cached in authentic}
    parts = [(manifest.authentic or manifest.parts)[part] for part in ("train", "val")]
    if absent := [name for names in parts for name in names if name not in by_name]:
        raise HarnessError(
            f"the manifest names {len(absent)} authentic images that this data lacks, such as '{absent[0]}'"
        )
    train, val = (Subset(tuple(map(by_name.__getitem__, names))) for names in parts)
    untrained_names = {*manifest.excluded_authentic, *manifest.unused_authentic}.difference(*parts)
    return replace(
        dataset, train_authentic=train, val_authentic=val, untrained_authentic_count=len(untrained_names)
    )


def _decode_held_out_samples(name: str, data: DatasetConfig, dataset: Dataset, store: CacheStore) -> Dataset:
    """Decode and check the validation and test images of a lazy dataset, and a few training images."""
    trained = Subset.concatenate([dataset.train, dataset.train_authentic])
    reserved = {*dataset.train_authentic, *dataset.val_authentic}
    authentic = Subset(
        tuple(cached for cached in dataset.authentic if dataset.test and cached not in reserved)
    )
    # Whether such a mask fits its image, and so whether the sample is usable, shows only in decoding.
    suspect = [cached for cached in dataset.train if cached.sample.repair == "set-aside"]
    selected = [*dataset.val, *dataset.test, *dataset.val_authentic, *authentic, *suspect]
    selected += trained.select_evenly(_SPOT_CHECK_COUNT)
    samples = [cached.sample for cached in dict.fromkeys(selected)]
    cached_samples, issues = _decode_samples(name, data, samples, store)
    if issues:
        raise DataError(sorted(set(issues)))
    decoded = {cached.sample.name: cached for cached in cached_samples}
    excluded = {name for name, cached in decoded.items() if cached.metadata.is_excluded}

    def select_decoded(subsets: list[Subset], *, forged: bool) -> Subset:
        usable = (
            decoded[cached.sample.name]
            for cached in Subset.concatenate(subsets)
            if cached.sample.name not in excluded
        )
        return Subset(tuple(cached for cached in usable if cached.metadata.forged == forged))

    return replace(
        dataset,
        excluded_count=len(excluded),
        train=Subset(tuple(cached for cached in dataset.train if cached.sample.name not in excluded)),
        val=select_decoded([dataset.val], forged=True),
        test=select_decoded([dataset.test], forged=True),
        authentic=select_decoded([authentic, dataset.test], forged=False),
        val_authentic=select_decoded([dataset.val_authentic, dataset.val], forged=False),
    )


def load_valid_samples(
    name: str,
    data: DatasetConfig,
    dataset_index: DatasetIndex,
    store: CacheStore,
    *,
    allow_lazy: bool = False,
) -> tuple[list[CachedSample], list[FileIssue]]:
    """Decode the samples that `data.where` keeps. Return the valid ones and all issues, sorted.

    With `allow_lazy`, the samples of a lazy dataset are returned undecoded.
    """
    samples = filter_samples(dataset_index.listing.samples, data.where, allow_blank_masks=data.is_custom)
    if allow_lazy and is_lazy(data, len(samples)):
        logger.info(f"{name}: indexing {len(samples):,} images")
        cached_samples, issues = create_lazy_samples(samples, store)
    else:
        cached_samples, issues = _decode_samples(name, data, samples, store)
    if dataset_index.names_are_paths:
        cached_samples = _shorten_names(cached_samples)
    return cached_samples, sorted({*dataset_index.listing.issues, *issues})


def _decode_samples(
    name: str, data: DatasetConfig, samples: list[Sample], store: CacheStore
) -> tuple[list[CachedSample], list[FileIssue]]:
    cached_samples, issues = store.load_samples(name, samples)
    shares = [cached.metadata.forged_share for cached in cached_samples if cached.metadata.forged]
    if data.is_custom and not data.forged and (share := detect_inverted_share(shares)):
        reason = f"its masks are {share:.0%} white; set 'forged: black', or 'forged: white' to confirm"
        issues.append(FileIssue(data.masks or data.folder or data.pairs or name, reason))
    # A blank mask marks an authentic image in custom data, but is an error among a card's forgeries.
    blank = set() if data.is_custom else set(filter(_has_blank_mask, cached_samples))
    issues += [FileIssue(str(cached.sample.mask), "marks nothing as forged") for cached in blank]
    return [cached for cached in cached_samples if cached not in blank], issues


def describe_dataset(dataset_index: DatasetIndex, cached_samples: list[CachedSample]) -> Iterator[str]:
    """Yield the non-fatal findings about a dataset: missing or surplus forgeries, and blank masks."""
    yield from dataset_index.listing.notes
    if dataset_index.missing_count:
        yield f"the images of {dataset_index.missing_count:,} forgeries are missing"
    if dataset_index.surplus_count:
        yield f"it holds {dataset_index.surplus_count:,} forgeries more than were published"
    if blank_count := sum(map(_has_blank_mask, cached_samples)):
        yield f"{blank_count:,} masks are blank, so their images count as authentic"


def _has_blank_mask(cached: CachedSample) -> bool:
    return bool(cached.sample.mask) and not cached.metadata.forged


def _shorten_names(cached_samples: list[CachedSample]) -> list[CachedSample]:
    """Name forgeries independently of authentic images, which must not affect a split."""
    names = dict(
        assign_short_names(cached.sample.image for cached in cached_samples if cached.metadata.forged)
    )
    authentic_paths = [cached.sample.image for cached in cached_samples if not cached.metadata.forged]
    names |= {path: f"authentic/{name}" for path, name in assign_short_names(authentic_paths)}
    return [
        replace(cached, sample=replace(cached.sample, name=names[cached.sample.image]))
        for cached in sorted(cached_samples, key=lambda cached: names[cached.sample.image])
    ]


def _get_list_paths(split: SplitConfig | None) -> dict[str, Path]:
    values = {part: getattr(split, part) for part in SPLIT_NAMES} if split else {}
    return {part: Path(value).expanduser() for part, value in values.items() if isinstance(value, str)}


def _exclude_by_name(cached_samples: list[CachedSample], names: set[str]) -> Subset:
    """Drop the samples in `names`. A name that no sample has matches by file stem.

    A manifest may predate a change of the data entry that renamed or added authentic images.
    """
    unmatched = map(PurePosixPath, names - {cached.sample.name for cached in cached_samples})
    stems = {stem for path in unmatched for stem in (path.name, path.stem)}
    remaining = [cached for cached in cached_samples if cached.sample.name not in names]
    return Subset(
        tuple(cached for cached in remaining if normalize_filename(cached.sample.image.stem) not in stems)
    )


def _create_manifest(
    forged: list[CachedSample], split: SplitConfig | None, listed: dict[str, list[str]], store: CacheStore
) -> tuple[Manifest, int | None]:
    """Return the split and the size of its largest group. `listed` holds the parts that lists define."""
    base_samples: dict[
        str, CachedSample
    ] = {}  # one per family, so that post-processed variants affect no split
    for cached in forged:
        base_samples.setdefault(cached.sample.family, cached)
    if split is None:
        return Manifest({"train": [], "val": [], "test": sorted(base_samples)}), None
    if split.manifest:
        return read_manifest(Path(split.manifest).expanduser(), base_samples), None
    sizes = {part: getattr(split, part) for part in SPLIT_NAMES if part not in listed}
    if not any(sizes.values()):
        return Manifest({part: listed.get(part, []) for part in SPLIT_NAMES}, split.by), None
    # Parts with a size are drawn from the training list if there is one, else from the unlisted samples.
    listed_names = {name for names in listed.values() for name in names}
    pool = [base_samples[name] for name in listed.get("train") or base_samples.keys() - listed_names]
    if split.by == "group":
        pool = assign_duplicate_groups(pool, store)
    sources = {cached.sample.family: cached.sources for cached in pool}
    drawn = split_names(sources, SplitConfig(**sizes, by=split.by, seed=split.seed))
    parts = drawn | listed
    if "train" in listed:
        parts["train"] = sorted(sources.keys() - {*drawn["val"], *drawn["test"]})
    largest_group_size = max(map(len, find_connected_groups(sources))) if split.by == "group" else None
    return Manifest(parts, split.by, None if listed else split.seed), largest_group_size


def audit_datasets(datasets: Mapping[str, Dataset], store: CacheStore) -> dict[str, Dataset]:
    """Return `datasets` with near-duplicate groups assigned, within each dataset and across them."""
    samples = [cached for dataset in datasets.values() for subset in dataset.subsets for cached in subset]
    has_lazy_samples = not all(cached.is_decoded for cached in samples)
    samples = [cached for cached in samples if cached.is_decoded]
    photos = {photo.image: photo for dataset in datasets.values() for photo in dataset.dataset_index.photos}
    photo_store = replace(store, size=METADATA_ONLY_SIZE)
    cached_photos = photo_store.load_samples("source photos", list(photos.values()))[0] if photos else []
    grouped = dict(zip(samples, assign_duplicate_groups(samples, store, cached_photos), strict=True))
    if has_lazy_samples:  # they have no digest, so the same file is recognized by its location
        identifier = FileIdentifier()
        photo_paths = {source: photo.image for photo in photos.values() for source in photo.sources}
        for key, cached in grouped.items():
            paths = [cached.sample.image, *filter(None, map(photo_paths.get, cached.sample.sources))]
            groups = cached.duplicate_groups.union(map(identifier.identify_file, paths))
            grouped[key] = replace(cached, duplicate_groups=groups)
    return {
        name: dataset.map_samples(lambda cached: grouped.get(cached, cached))
        for name, dataset in datasets.items()
    }
