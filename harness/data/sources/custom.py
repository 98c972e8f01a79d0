"""List a custom dataset: two directories, a file of pairs, or a directory that contains either."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.config.data import DatasetConfig
from harness.config.dataset_collections import resolve_source_path
from harness.data.sample import MISSING_VALUES, DatasetIndex, FileIssue, Listing, Sample, normalize_label
from harness.data.sources.list_files import ListEntry, read_json, read_list_entries
from harness.data.sources.matching import (
    ARRAY_SUFFIXES,
    KeyedFile,
    Pairing,
    assign_short_names,
    create_listing,
    is_array_file,
    list_image_files,
    normalize_filename,
    pair_files,
)
from harness.errors import HarnessError, MissingDataError

MASK_SUFFIX = re.compile(r"[-_](gt|mask)$")
_SOURCE_COLUMNS = ("source", "donor")
_BALANCED_SOURCE_TYPES = ("manidataset", "jsondataset")
_BALANCED_ATTRIBUTE = "dataset"
PAIRS_FILENAME, METADATA_FILENAME = "pairs.csv", ".made.json"  # as `harness data make` writes them
LAYOUTS_DESCRIPTION = "Tp/ and Gt/, images/ and masks/, or pairs.csv"
_LAYOUTS = ((PAIRS_FILENAME,), ("tp", "gt"), ("images", "masks"))


def list_directory_pairs(
    image_directory: Path, mask_directory: Path, excluded: list[Path]
) -> tuple[Listing, int]:
    """Pair the files of two directories. Return the listing and the number of masks without an image."""
    excluded = [image_directory, mask_directory, *excluded]
    images = list_image_files(image_directory, excluded)
    masks = list_image_files(mask_directory, excluded, extra_suffixes=ARRAY_SUFFIXES)
    if image_directory.samefile(mask_directory):
        masks = {path: name for path, name in masks.items() if MASK_SUFFIX.search(name)}
        images = {path: name for path, name in images.items() if path not in masks}
    if not images:
        raise HarnessError(f"there are no images in {image_directory}")
    pairing = _pair_by_path(images, masks)
    samples = [Sample(image.keys["name"], image.path, mask.path) for image, mask in pairing.pairs]
    # Among masks in image formats, an unpaired array file is not evidence of a missing image.
    has_array_masks = any(is_array_file(mask.path) for _, mask in pairing.pairs)
    missing_count = sum(has_array_masks or not is_array_file(mask.path) for mask in pairing.unpaired_masks)
    return Listing(samples, pairing.issues), missing_count


def _pair_by_path(images: dict[Path, str], masks: dict[Path, str]) -> Pairing:
    """Pair by relative path, where a mask may add `MASK_SUFFIX`; then by stem alone."""
    names = set(images.values())
    subdirectories = {name.rpartition("/")[0] for name in names} - {""}

    def create_mask_file(path: Path, name: str) -> KeyedFile:
        name = name if name in names else MASK_SUFFIX.sub("", name)
        subdirectory, _, stem = name.rpartition("/")
        # A mask whose subdirectory also exists among the images matches only within that subdirectory.
        return KeyedFile(path, {"name": name, "stem": "" if subdirectory in subdirectories else stem})

    image_files = [
        KeyedFile(path, {"name": name, "stem": name.rpartition("/")[2]}) for path, name in images.items()
    ]
    mask_files = [create_mask_file(path, name) for path, name in masks.items()]
    return pair_files(image_files, mask_files, ["name", "stem"])


def list_pairs(path: Path, balanced_path: Path | None = None) -> Listing:
    """Return one sample per image file, named by its path until decoding has shown which are forgeries.

    Rows that list the same image are merged: its ground truth is the union of their masks.
    `balanced_path` is the balanced file that names `path` as a source, if there is one.
    """
    entries = _unify_spellings(read_list_entries(path, ["image", "mask"]))
    if not entries:
        raise HarnessError(f"{path} lists no images")
    if any(normalize_label(entry.image) in _BALANCED_SOURCE_TYPES for entry in entries):
        if balanced_path:
            raise HarnessError(f"{balanced_path}: its source {path} is a balanced file too; merge the two")
        return _list_balanced_sources(path, entries)
    if unmasked := [entry for entry in entries if not entry.mask and not entry.is_authentic]:
        raise HarnessError(
            f"{path}:{unmasked[0].row_number}: '{unmasked[0].image}' has no mask; add the mask's path, or "
            "None if the image is authentic. A list of names alone goes under 'split'"
        )
    base_directory, resolve_directory = (
        _find_base_directory(path, entries, balanced_path),
        cache(Path.resolve),
    )
    rows_by_image: dict[Path, dict[int, Sample]] = defaultdict(dict)
    issues = []
    for entry in entries:
        sample = _create_sample(entry, base_directory)
        absent_files = [file for file in (sample.image, *sample.masks) if not os.path.isfile(file)]  # noqa: PTH113
        reason = f"is listed in {path.name}, but there is no such file"
        issues += [FileIssue(str(file), reason) for file in absent_files]
        if not absent_files:
            resolved_path = resolve_directory(sample.image.parent) / sample.image.name
            rows_by_image[resolved_path][entry.row_number] = sample
    samples = []
    for rows in rows_by_image.values():
        if conflict := _describe_conflict(rows):
            issues.append(FileIssue(str(path), conflict))
        else:
            samples.append(_merge_samples(list(rows.values())))
    repeated = [list(rows) for rows in rows_by_image.values() if len(rows) > 1]
    notes = [
        f"{len(repeated):,} images are in several rows of {path.name}, such as rows {rows[0]} and {rows[1]}; "
        "each counts once, with the union of its masks"
        for rows in repeated[:1]
    ]
    return Listing(samples, issues, notes)


def _list_balanced_sources(path: Path, entries: list[ListEntry]) -> Listing:
    """Combine the sources of IMDLBenCo's balanced file `path`, whose `entries` are a type and a path."""
    sources: dict[Path, Path] = {}
    for entry in entries:
        if normalize_label(entry.image) not in _BALANCED_SOURCE_TYPES or not entry.mask:
            raise HarnessError(
                f'{path}: entry {entry.row_number} must be "ManiDataset" or "JsonDataset", and a path'
            )
        if not (source := resolve_source_path(entry.mask, path)).exists():
            raise MissingDataError(
                f"{path}: there is no '{entry.mask}' in its directory or the working directory"
            )
        if sources.setdefault(source.resolve(), source) is not source:
            raise HarnessError(
                f"{path}: '{entry.mask}' is listed twice; keep one, and put weights in 'train_on'"
            )
    samples: dict[str, Sample] = {}
    issues, notes, resolve_directory = [], [], cache(Path.resolve)
    for source, source_name in assign_short_names(sources.values()):
        paths = _require_layout(source) if source.is_dir() else [source]
        listing, missing_count = _list_samples(paths, [], path)
        issues += listing.issues
        notes += [
            *listing.notes,
            *[f"{source} lacks the images of {missing_count:,} masks"] * bool(missing_count),
        ]
        for sample in listing.samples:
            name = (resolve_directory(sample.image.parent) / sample.image.name).as_posix()
            if name in samples:
                first_source = samples[name].attributes[_BALANCED_ATTRIBUTE]
                issues.append(
                    FileIssue(str(sample.image), f"is in both '{first_source}' and '{source_name}'; keep one")
                )
            else:
                attributes = {**sample.attributes, _BALANCED_ATTRIBUTE: source_name}
                samples[name] = replace(sample, name=name, attributes=attributes)
    return Listing(list(samples.values()), issues, notes, _BALANCED_ATTRIBUTE)


def _unify_spellings(entries: list[ListEntry]) -> list[ListEntry]:
    """Replace each cell by the most frequent spelling of its value within its column."""
    counts = Counter(cell for entry in entries for cell in entry.columns.items())
    spellings: dict[tuple[str, str], str] = {}
    for column, value in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        spellings.setdefault((column, normalize_label(value)), value)
    return [
        replace(
            entry,
            columns={key: spellings[key, normalize_label(value)] for key, value in entry.columns.items()},
        )
        for entry in entries
    ]


def _find_base_directory(path: Path, entries: list[ListEntry], balanced_path: Path | None) -> Path:
    """Relative paths start from the list's directory or, as IMDLBenCo's do, from the working directory."""
    files = [file for entry in entries for file in (entry.image, entry.mask) if file]
    file_counts = {
        directory: sum(os.path.isfile(_resolve_unicode_form(directory / file)) for file in files)  # noqa: PTH113
        for directory in dict.fromkeys((path.parent, Path(), (balanced_path or path).parent))
    }
    if not any(file_counts.values()):
        raise HarnessError(
            f"{path}: none of the listed files exists, such as '{files[0]}'. Relative paths start from the "
            "list's directory or the working directory; move the list to the dataset's root"
        )
    return max(file_counts, key=file_counts.__getitem__)


def _create_sample(entry: ListEntry, base_directory: Path) -> Sample:
    sources = [entry.columns.get(column, "") for column in _SOURCE_COLUMNS]
    return Sample(
        normalize_filename(posixpath.normpath(entry.image)),
        _resolve_unicode_form(base_directory / entry.image),
        _resolve_unicode_form(base_directory / entry.mask) if entry.mask else None,
        sources=tuple(source for source in sources if normalize_label(source) not in MISSING_VALUES),
        attributes={key: value for key, value in entry.columns.items() if key not in _SOURCE_COLUMNS},
    )


def _describe_conflict(rows: dict[int, Sample]) -> str | None:
    """Return why the rows of one image, keyed by row number, cannot be merged; None if they can."""
    (first_number, first), *others = rows.items()
    for number, sample in others:
        prefix = f"rows {first_number} and {number} both list {first.image}"
        if bool(sample.mask) != bool(first.mask):
            return f"{prefix}, as forged and as authentic; delete one row"
        for key in {**first.attributes, **sample.attributes}:
            expected, actual = first.attributes.get(key, ""), sample.attributes.get(key, "")
            if expected != actual:
                return f"{prefix}, with {key} '{expected}' and '{actual}'; use one value, or delete one row"
    return None


def _merge_samples(samples: list[Sample]) -> Sample:
    if len(samples) == 1:
        return samples[0]
    masks = {sample.mask.resolve(): sample.mask for sample in samples if sample.mask}
    ordered_masks = [masks[path] for path in sorted(masks)]
    return replace(
        samples[0],
        mask=next(iter(ordered_masks), None),
        extra_masks=tuple(ordered_masks[1:]),
        sources=tuple(dict.fromkeys(source for sample in samples for source in sample.sources)),
    )


def _resolve_unicode_form(path: Path) -> Path:
    """Return `path` in the Unicode normalization form in which the file exists."""
    forms = (Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))
    return path if str(path).isascii() else next(filter(os.path.isfile, (path, *forms)), path)


def index_custom_dataset(name: str, data: DatasetConfig) -> DatasetIndex:
    """Index the files of the custom data entry `data`, under the title `name`."""
    paths = _resolve_input_paths(data)
    authentic = [_require_path(data.authentic)] if isinstance(data.authentic, str) else []
    listing, missing_count = _list_samples(paths, authentic)
    samples = [replace(sample, forged=data.forged) for sample in listing.samples]
    for directory in authentic:
        if not (photos := list_authentic_samples(directory, paths)):
            raise HarnessError(f"there are no images in {directory}; add some, or remove 'authentic'")
        samples += photos
    issues = listing.issues
    if pattern := data.source:
        samples = [
            replace(sample, sources=_extract_sources(pattern, sample.image.stem)) for sample in samples
        ]
        reason = f"its name does not match the 'source' pattern {pattern}"
        issues = issues + [FileIssue(str(sample.image), reason) for sample in samples if not sample.sources]
    is_generated = len(paths) == 1 and (metadata_path := paths[0].parent / METADATA_FILENAME).is_file()
    credit = read_json(metadata_path)["credit"] if is_generated else ""
    listing = replace(
        create_listing(samples, issues), notes=listing.notes, balanced_attribute=listing.balanced_attribute
    )
    return DatasetIndex(listing, name, credit, missing_count, names_are_paths=len(paths) == 1)


def _list_samples(
    paths: list[Path], excluded: list[Path], balanced_path: Path | None = None
) -> tuple[Listing, int]:
    """List a file of pairs, or an image and a mask directory. Also count the masks without an image."""
    if len(paths) == 2:
        return list_directory_pairs(paths[0], paths[1], excluded)
    return list_pairs(paths[0], balanced_path) if paths else Listing([], []), 0


def list_authentic_samples(directory: Path, excluded: list[Path]) -> list[Sample]:
    return [
        Sample(f"authentic/{name}", path, None)
        for path, name in list_image_files(directory, excluded).items()
    ]


def detect_layout(directory: Path) -> list[Path]:
    """Return the file of pairs, or the image and mask directories, in `directory`; else an empty list."""
    entries = {normalize_filename(path.name): path for path in directory.iterdir()}
    if METADATA_FILENAME in entries and PAIRS_FILENAME not in entries:
        raise HarnessError(f"{directory} is not a finished dataset; run the same 'harness data make' again")
    return next(([entries[name] for name in names] for names in _LAYOUTS if entries.keys() >= set(names)), [])


def _resolve_input_paths(data: DatasetConfig) -> list[Path]:
    if data.folder is None:
        return [_require_path(path) for path in (data.pairs, data.images, data.masks) if path is not None]
    return _require_layout(_require_path(data.folder))


def _require_layout(directory: Path) -> list[Path]:
    if not (paths := detect_layout(directory)):
        raise HarnessError(f"{directory} should hold {LAYOUTS_DESCRIPTION}")
    return paths


def _require_path(text: str) -> Path:
    if not text or not (path := Path(text).expanduser()).exists():
        raise MissingDataError(f"there is no '{text}' (paths start from the working directory)")
    return path


def _extract_sources(pattern: str, stem: str) -> tuple[str, ...]:
    """Return the groups of `pattern` in `stem`. Letter case is ignored unless there is an exact match."""
    pattern, stem = (re.sub(r"[^\S\n]", " ", unicodedata.normalize("NFC", text)) for text in (pattern, stem))
    match = re.search(pattern, stem) or re.search(pattern, stem, re.IGNORECASE)
    return tuple(filter(None, match.groups() or [match[0]])) if match else ()
