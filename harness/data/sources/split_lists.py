"""Resolve the rows of a split's list files to the samples of a dataset."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePosixPath

from harness.data.sample import AUTHENTIC_LABELS, DataError, DatasetIndex, FileIssue, Sample
from harness.data.sources.card_schema import compile_path_pattern
from harness.data.sources.list_files import ListEntry, read_list_entries
from harness.data.sources.matching import FilenameIndex, list_path_suffixes, normalize_filename


@dataclass(frozen=True)
class SplitLists:
    """`parts` holds the forgeries' names, and `untrained_authentic` the authentic ones in train or val.

    An authentic image that the dataset lacks is named by its listed path. `authentic_parts` holds the
    others by part. If the dataset has no forgery, they also make up `parts`.
    """

    parts: dict[str, list[str]] = field(default_factory=dict)
    untrained_authentic: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    authentic_parts: dict[str, set[str]] = field(default_factory=dict)


def read_split_lists(
    paths: Mapping[str, Path],
    forged: Sequence[Sample],
    authentic: Sequence[Sample],
    dataset_index: DatasetIndex,
) -> SplitLists:
    """Read the list file of each part in `paths`. `forged` and `authentic` are what `where` keeps."""
    resolver = _EntryResolver(forged, authentic, dataset_index)
    result, issues = SplitLists(), []
    first_entries: dict[str, tuple[str, ListEntry]] = {}
    for part, path in paths.items():
        names: set[str] = set()
        listed_authentic = result.authentic_parts.setdefault(part, set())
        skipped: dict[str, list[ListEntry]] = defaultdict(list)
        listed_entries = read_list_entries(path, ["image"])
        root_depth = _count_common_directories(listed_entries)
        for entry in listed_entries:
            location = f"{path}:{entry.row_number}"
            match resolver.resolve_entry(entry, root_depth):
                case _Forgery(name):
                    first_part, first = first_entries.setdefault(name, (part, entry))
                    is_same_image = first_part == part and first.image == entry.image
                    is_extra_mask = is_same_image and first.mask != entry.mask
                    if first is not entry and not is_extra_mask:
                        reason = f"is also listed at {paths[first_part]}:{first.row_number}; keep one"
                        issues.append(FileIssue(location, f"'{entry.image}' {reason}"))
                    names.add(name)
                case _Authentic(authentic_names) if part != "test":
                    result.untrained_authentic.update(authentic_names or [normalize_filename(entry.image)])
                    listed_authentic.update(authentic_names)
                case _Authentic([]):
                    skipped["authentic images that this data lacks"].append(entry)
                case _Authentic(authentic_names):
                    listed_authentic.update(authentic_names)
                case _Excluded(setting):
                    skipped[f"images that {setting} excludes"].append(entry)
                case _Unresolved(reason):
                    issues.append(FileIssue(location, f"'{entry.image}' {reason}"))
        names = names if forged else listed_authentic
        if not names and not issues:
            issues.append(FileIssue(str(path), f"lists no {'forgery' if forged else 'image of this data'}"))
        result.parts[part] = sorted(names)
        result.notes.extend(
            f"{path} lists {len(entries):,} {description}, such as '{entries[0].image}'; they are skipped"
            for description, entries in skipped.items()
        )
    if issues:
        raise DataError(issues)
    return result


@dataclass(frozen=True)
class _Forgery:
    name: str


@dataclass(frozen=True)
class _Authentic:
    names: list[str]  # empty if the dataset lacks the image


@dataclass(frozen=True)
class _Excluded:
    setting: str


@dataclass(frozen=True)
class _Unresolved:
    reason: str


_Resolution = _Forgery | _Authentic | _Excluded | _Unresolved


class _EntryResolver:
    def __init__(
        self, forged: Sequence[Sample], authentic: Sequence[Sample], dataset_index: DatasetIndex
    ) -> None:
        self.dataset_index = dataset_index
        self.forged_images = {sample.image for sample in forged}
        kept_images = self.forged_images | {sample.image for sample in authentic}
        filtered_out = [sample for sample in dataset_index.listing.samples if sample.image not in kept_images]
        pattern = dataset_index.forgery_pattern
        self.index = _SampleIndex([*forged, *authentic, *dataset_index.unused_authentic], pattern)
        self.filtered_index = _SampleIndex(filtered_out, pattern)

    def resolve_entry(self, entry: ListEntry, root_depth: int) -> _Resolution:
        """`root_depth` is the number of leading directories that all rows of the list share."""
        path = PurePosixPath(entry.image)
        candidates = self.index.find_samples(path)
        forgeries = [sample for sample in candidates if sample.image in self.forged_images]
        # With a mask, the row names a forgery or an authentic image that has a blank mask.
        authentic = [
            sample
            for sample in candidates
            if sample.image not in self.forged_images and (sample.mask or not entry.mask)
        ]
        is_authentic = entry.is_authentic
        if is_authentic is None:
            is_authentic = self._has_authentic_name(path, forgeries, root_depth)
        if is_authentic:
            if not authentic and any(_is_same_path(path, sample.image) for sample in forgeries):
                hint = ", or rename the column 'label' if it is not the class" * ("label" in entry.columns)
                reason = "is listed as authentic, but is a forgery in this data; correct the row"
                return _Unresolved(reason + hint)
            forgeries = []
        families = {sample.family for sample in forgeries}
        if len(families) + bool(authentic) > 1:
            return _Unresolved(f"names {len(families) + len(authentic)} images; add its directory")
        if families:
            return _Forgery(families.pop())
        if authentic and entry.is_authentic is False and not entry.mask:
            return _Unresolved("is listed as forged, but is authentic in this data; correct the row")
        if authentic:
            return _Authentic([sample.name for sample in authentic])
        if self.filtered_index.find_samples(path):
            return _Excluded("'where'")
        if is_authentic:
            return _Authentic([])
        captures = _match_card_pattern(self.dataset_index.forgery_pattern, path).values()
        if not self.dataset_index.excluded_names.isdisjoint(captures):
            return _Excluded("the dataset card")
        return _Unresolved("names no image of this data; start each line with one image's file name")

    def _has_authentic_name(self, path: PurePosixPath, forgeries: list[Sample], root_depth: int) -> bool:
        """Decide from `path` alone whether it names an authentic image, and not one of `forgeries`."""
        directory_names = _list_unshared_directories(path, forgeries, root_depth)
        if any(AUTHENTIC_LABELS.intersection(re.split(r"[_-]", name)) for name in directory_names):
            return True
        if not self.dataset_index.authentic_pattern:
            return False
        # COVERAGE's 3.tif matches the forgery '3' by name, but beside 3t.tif it would be the original.
        directories = [path.parent, *(sample.image.parent for sample in forgeries)]
        pattern = compile_path_pattern(self.dataset_index.authentic_pattern)
        return any(pattern.search(f"{directory.as_posix()}/{path.stem}") for directory in directories)


class _SampleIndex:
    """Look up samples by any suffix of their image's path, else by name."""

    def __init__(self, samples: Iterable[Sample], image_pattern: str | None) -> None:
        self.image_pattern = image_pattern
        self.by_path = FilenameIndex[Sample]()
        self.by_name: dict[str, list[Sample]] = defaultdict(list)
        for sample in samples:
            # CASIA's masks carry the corrected names of their images.
            for name in {
                sample.name,
                *(re.sub(r"_gt$", "", normalize_filename(mask.stem)) for mask in sample.masks),
            }:
                self.by_name[name].append(sample)
            for path in (sample.image, sample.image.with_suffix("")):
                self.by_path.add(path.as_posix(), sample)

    def find_samples(self, listed_path: PurePosixPath) -> list[Sample]:
        """Match the longest indexed suffix, so that a list may come from another machine."""
        path = PurePosixPath(normalize_filename(str(listed_path)))
        suffixes = [*list_path_suffixes(str(path)), *list_path_suffixes(str(path.parent / path.stem))]
        longest = self.by_path.find_suffix(sorted(suffixes, key=lambda suffix: -suffix.count("/")))
        card_name = _match_card_pattern(self.image_pattern, path).get("name", "")
        name_matches = filter(None, map(self.by_name.get, (str(path), path.name, path.stem, card_name)))
        samples: list[Sample] = next(name_matches, []) if longest is None else self.by_path[longest]
        return [sample for sample in samples if not _is_in_sibling_directory(listed_path, sample)]


def _count_common_directories(entries: list[ListEntry]) -> int:
    levels = zip(*(PurePosixPath(entry.image).parent.parts for entry in entries), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _list_unshared_directories(path: PurePosixPath, forgeries: list[Sample], root_depth: int) -> set[str]:
    """Return the directory names in `path` that the paths of `forgeries` lack.

    A list's root, such as /mnt/real-data on another machine, counts only against a match by name alone.
    """
    is_name_match = forgeries and not any(_is_same_path(path, sample.image) for sample in forgeries)
    ancestors = path.parent.parts[0 if is_name_match else root_depth : -1]
    shared_ancestors = {
        normalize_filename(name) for sample in forgeries for name in sample.image.absolute().parent.parts
    }
    shared_parents = {normalize_filename(sample.image.parent.name) for sample in forgeries}
    return (set(map(normalize_filename, ancestors)) - shared_ancestors) | (
        {normalize_filename(path.parent.name)} - shared_parents
    )


def _match_card_pattern(pattern: str | None, path: PurePosixPath) -> dict[str, str]:
    """Return the captures of `pattern` in `path`, which may lack its extension."""
    for candidate in (path.parent / path.stem, path):
        if pattern and (match := compile_path_pattern(pattern).search(normalize_filename(str(candidate)))):
            return match.groupdict("")
    return {}


def _is_same_path(listed_path: PurePosixPath, image: Path) -> bool:
    """Whether `listed_path` has the file name of `image` and, if it has a directory, the directory's name."""
    return normalize_filename("/".join(listed_path.parts[-2:])) in list_path_suffixes(image.as_posix())


def _is_in_sibling_directory(listed_path: PurePosixPath, sample: Sample) -> bool:
    """Whether `listed_path` is in another existing directory, such as val/7.png for the image test/7.png."""
    if not listed_path.parent.name:
        return False
    sibling = sample.image.parent.parent / listed_path.parent.name
    directories = [path.parent for path in (sample.image, *sample.masks)]
    return os.path.isdir(sibling) and not any(map(sibling.samefile, directories))  # noqa: PTH112
