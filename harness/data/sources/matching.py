"""List image files, look them up by file name, and pair images with masks by name, never by order."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness.data.sample import FileIssue, Listing, Sample
from harness.errors import HarnessError, format_error
from harness.utils.limits import MAX_FILES

# Includes formats that Pillow may not decode, so that such files are reported and not silently skipped.
_IMAGE_EXTENSION = re.compile(
    r"\.(?:avif|bmp|gif|hei[cf]|hif|jfif|jp2|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE
)
ARRAY_SUFFIXES = (".npy", ".npz")  # accepted for masks, never for images
FILE_EXTENSION_PATTERN = f"(?:{'|'.join([_IMAGE_EXTENSION.pattern, *map(re.escape, ARRAY_SUFFIXES)])})"


class ListedFile(NamedTuple):
    """`name` is the normalized relative path without the extension."""

    path: Path
    name: str
    is_array: bool


@dataclass(frozen=True, slots=True)
class KeyedFile:
    """A file with the `keys` that it can be paired on. An empty value matches nothing."""

    path: Path
    keys: dict[str, str]


@dataclass(frozen=True)
class Pairing:
    pairs: list[tuple[KeyedFile, KeyedFile]]
    issues: list[FileIssue]
    unpaired_masks: list[KeyedFile]
    conflicts: list[list[KeyedFile]] = field(default_factory=list)  # files that match one counterpart


def normalize_filename(name: str) -> str:
    """Normalize letter case and Unicode form, which differ between file systems."""
    return unicodedata.normalize("NFC", name).lower()


def normalize_keys[Value](table: dict[str, Value]) -> dict[str, Value]:
    return {normalize_filename(key): value for key, value in table.items()}


def list_path_suffixes(path: str) -> list[str]:
    """Return the normalized suffixes of the POSIX `path`, longest first: 'a/b/c', 'b/c', 'c'."""
    parts = normalize_filename(path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class FilenameIndex[Value]:
    """A lookup of values by any suffix of their normalized paths: 'a/b/c', 'b/c' or 'c'."""

    def __init__(self) -> None:
        self._values: dict[str, dict[int, list[Value]]] = {}

    def add(self, path: str, value: Value, rank: int = 0) -> None:
        """Index `value` under each suffix of the POSIX `path`. A lower `rank` shadows higher ones."""
        for suffix in list_path_suffixes(path):
            self._values.setdefault(suffix, {}).setdefault(rank, []).append(value)

    def __getitem__(self, suffix: str) -> list[Value]:
        """Return the values of the lowest rank under the normalized `suffix`; empty if there are none."""
        values_by_rank = self._values.get(suffix)
        return values_by_rank[min(values_by_rank)] if values_by_rank else []

    def find_suffix(self, candidates: Iterable[str]) -> str | None:
        """Return the first of the normalized `candidates` that is indexed, or None."""
        return next((suffix for suffix in candidates if suffix in self._values), None)

    def list_directories(self) -> set[str]:
        """Return the directory part of every indexed suffix; '' for a bare file name."""
        return {suffix.rpartition("/")[0] for suffix in self._values}


def walk_files(root: Path, excluded_directories: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield the files under `root`, skipping `excluded_directories`, hidden entries and __MACOSX."""
    for directory, filenames in _walk_directories(root, excluded_directories):
        yield from (Path(directory, filename) for filename in filenames)


def _walk_directories(root: Path, excluded_directories: Sequence[Path]) -> Iterator[tuple[str, list[str]]]:
    def raise_listing_error(error: OSError) -> None:
        raise HarnessError(format_error(error))

    visited = {directory.resolve() for directory in (root, *excluded_directories)}
    file_count = 0
    for directory, subdirectories, files in os.walk(root, onerror=raise_listing_error, followlinks=True):
        if (file_count := file_count + len(files)) > MAX_FILES:
            raise HarnessError(f"{root} contains more than {MAX_FILES:,} files; use a smaller directory")
        names, subdirectories[:] = sorted(subdirectories), []
        for name in names:
            if name.startswith((".", "__MACOSX")):
                continue
            if (resolved := Path(directory, name).resolve()) not in visited:
                visited.add(resolved)
                subdirectories.append(name)
        yield directory, [name for name in sorted(files) if not name.startswith(".")]


def list_image_files(
    root: Path, excluded: Sequence[Path] = (), extra_suffixes: Sequence[str] = ()
) -> dict[Path, str]:
    """Map each image under `root` to its normalized relative path without the extension."""
    return {file.path: file.name for file in iterate_image_files(root, excluded, extra_suffixes)}


def iterate_image_files(
    root: Path, excluded: Sequence[Path] = (), extra_suffixes: Sequence[str] = ()
) -> Iterator[ListedFile]:
    """Yield each image under `root`, without the cost of parsing or hashing its `Path`."""
    for directory, filenames in _walk_directories(root, excluded):
        prefix = "".join(f"{part}/" for part in Path(directory).parts[len(root.parts) :])
        for filename in filenames:
            stem, dot, suffix = filename.rpartition(".")
            extension = (dot + suffix).lower()
            if _IMAGE_EXTENSION.fullmatch(extension) or extension in extra_suffixes:
                path, name = Path(f"{directory}/{filename}"), normalize_filename(prefix + stem)
                yield ListedFile(path, name, extension in ARRAY_SUFFIXES)


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def assign_short_names(paths: Iterable[Path]) -> Iterable[tuple[Path, str]]:
    """Yield each path with a unique name: its stem or, if stems repeat, the distinguishing path suffix."""
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[normalize_filename(path.stem)].append(path)
    for stem, same_stem_paths in by_stem.items():
        if len(same_stem_paths) == 1:
            yield same_stem_paths[0], stem
            continue
        common_depth = len(Path(os.path.commonpath([path.absolute() for path in same_stem_paths])).parts)
        yield from (
            (path, normalize_filename("/".join(path.absolute().parts[common_depth:])))
            for path in same_stem_paths
        )


def pair_files(images: list[KeyedFile], masks: list[KeyedFile], keys: Sequence[str]) -> Pairing:
    """Pair `images` with `masks` on each of `keys` in turn; unpaired files go on to the next key.

    A mask in an image format takes precedence over an array file with the same key.
    """
    pairs, issues, conflicts = [], [], []
    for key in keys:
        groups: dict[str | Path, tuple[list[KeyedFile], list[KeyedFile]]] = defaultdict(lambda: ([], []))
        for side, files in enumerate((images, masks)):
            for file in files:
                groups[file.keys[key] or file.path][side].append(file)
        images, masks = [], []
        for key_images, candidates in groups.values():
            key_masks = [mask for mask in candidates if not is_array_file(mask.path)] or candidates
            if not key_images or not key_masks:
                images += key_images
                masks += key_masks
            elif len(key_masks) > 1:
                issues.append(_create_conflict_issue(key_images[0], "several masks fit it", key_masks))
                conflicts.append(key_masks)
            elif len(key_images) > 1:
                issues.append(_create_conflict_issue(key_masks[0], "fits several images", key_images))
                conflicts.append(key_images)
            else:
                pairs.append((key_images[0], key_masks[0]))
    issues += [FileIssue(str(image.path), "has no mask") for image in images]
    return Pairing(pairs, issues, masks, conflicts)


def pair_by_rewriting(images: list[KeyedFile], masks: list[KeyedFile], rewrites: dict[str, str]) -> Pairing:
    """Pair each image with the mask whose name is the image's after `rewrites`. Images may share a mask."""
    substitutions = [(re.compile(pattern, re.IGNORECASE), text) for pattern, text in rewrites.items()]
    masks_by_name = defaultdict(list)
    for mask in masks:
        masks_by_name[mask.keys["name"]].append(mask)
    pairing = Pairing([], [], [])
    for image in images:
        name = image.keys["name"]
        for pattern, replacement in substitutions:
            name = pattern.sub(replacement, name)
        candidates = masks_by_name.get(normalize_filename(name), [])
        if len(candidates) == 1:
            pairing.pairs.append((image, candidates[0]))
            continue
        resolved = pair_files([image], [KeyedFile(mask.path, image.keys) for mask in candidates], ["name"])
        pairing.pairs.extend(resolved.pairs)
        pairing.issues.extend(resolved.issues)
        pairing.conflicts.extend(resolved.conflicts)
    return pairing


def create_listing(samples: list[Sample], issues: list[FileIssue]) -> Listing:
    """Sort `samples` by name, and add an issue to `issues` for each duplicate name."""
    by_name: dict[str, Sample] = {}
    duplicates = []
    for sample in samples:
        if (first := by_name.setdefault(sample.name, sample)) is not sample:
            duplicates.append(FileIssue(str(sample.image), f"has the same name as {first.image}"))
    return Listing([by_name[name] for name in sorted(by_name)], issues + duplicates)


def _create_conflict_issue(file: KeyedFile, reason: str, others: list[KeyedFile]) -> FileIssue:
    return FileIssue(str(file.path), f"{reason}: {', '.join(str(other.path) for other in others)}")
