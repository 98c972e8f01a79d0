"""Pair external maps with their ground truth."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.catalog import validate_output_directories
from harness.config.data import DatasetConfig
from harness.data.cache import METADATA_ONLY_SIZE, CachedSample, CacheStore
from harness.data.duplicate_groups import assign_duplicate_groups
from harness.data.image_io import InvalidFileError
from harness.data.inspection import inspect_dataset
from harness.data.masks import Mask, read_aligned_mask, read_mask
from harness.data.sample import DataError, FileIssue, Sample
from harness.data.sources.custom import MASK_SUFFIX
from harness.data.sources.matching import (
    ARRAY_SUFFIXES,
    FilenameIndex,
    is_array_file,
    list_image_files,
    list_path_suffixes,
    normalize_filename,
)
from harness.errors import HarnessError
from harness.workflows.scoring.counting import ScoringCase, create_sample_case
from harness.workflows.scoring.map_io import InvalidMapError, RawArray, to_boolean_mask
from harness.workflows.scoring.request import Arrays, ScoreRequest

_EXTENSION = re.compile(r"\.(bmp|jpe?g|png|tiff?|webp)$")
_MAP_SUFFIX = re.compile(
    rf"(?<=[^/])([-_.](gt|mask|pred(iction|icted)?|prob(s|ability)?|logits?|(heat)?map|out(put)?|result)$"
    rf"|{_EXTENSION.pattern})"
)
_MAX_CHANNELS = 4


@dataclass(frozen=True)
class MapMatches:
    """The map of each image or mask, or the issue in `conflicts` if its match is ambiguous."""

    maps: dict[Path, Path]
    conflicts: dict[Path, FileIssue]
    unmatched_maps: list[Path]

    def __contains__(self, target: Path) -> bool:
        return target in self.maps or target in self.conflicts


def require_directory(path: Path) -> Path:
    if not path.is_dir():
        raise HarnessError(f"there is no directory '{path}'")
    return path


def find_maps(root: Path, pattern: str | None, excluded: Sequence[Path] = ()) -> dict[Path, str]:
    """Return each map's name: its path from `root` without the extension, or the * of `pattern`."""
    paths = dict(sorted(list_image_files(root, excluded, extra_suffixes=ARRAY_SUFFIXES).items()))
    if pattern is None:
        return paths
    if pattern.count("*") != 1:
        raise HarnessError("--pattern takes one * in the position of the image's name, as in '*_pred.png'")
    match_name = re.compile("(.+)".join(map(re.escape, normalize_filename(pattern).split("*")))).fullmatch
    return {
        path: normalize_filename((path.parent.relative_to(root) / name_match[1]).as_posix())
        for path in paths
        if (name_match := match_name(normalize_filename(path.name)))
    }


def list_mask_names(name: str) -> list[str]:
    stem = MASK_SUFFIX.sub("", name)
    return [name, stem, _EXTENSION.sub("", stem)]


def match_samples(maps: Mapping[Path, str], samples: Iterable[Sample]) -> MapMatches:
    """Match on file names, not `Sample.name`: COVERAGE's forgery '1' is 1t.tif, and 1.tif is authentic."""
    targets = {}
    for sample in samples:
        image = sample.image.absolute()
        names = [normalize_filename(image.as_posix()), normalize_filename(image.with_suffix("").as_posix())]
        targets[sample.image] = names + (
            list_mask_names(normalize_filename(sample.mask.stem)) if sample.mask else []
        )
    return match_maps(maps, targets)


def match_maps(maps: Mapping[Path, str], targets: Mapping[Path, Sequence[str]]) -> MapMatches:
    """Match each map on its longest indexed path suffix. `targets` lists names by descending priority."""
    index = FilenameIndex[Path]()
    for target, names in targets.items():
        for rank, name in enumerate(names):
            index.add(name, target, rank)
    directories = index.list_directories()
    candidates: dict[Path, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    conflicts: dict[Path, FileIssue] = {}
    for path, name in maps.items():
        if suffix := index.find_suffix(_list_name_variants(name, directories)):
            matched = index[suffix]
            candidates[matched[0]][suffix.count("/")].append(path)
            if len(matched) > 1:
                reason = f"fits {_format_paths(matched)}; separate the maps with subdirectories"
                conflicts |= dict.fromkeys(matched, FileIssue(str(path), reason))
    deepest = {target: by_depth[max(by_depth)] for target, by_depth in candidates.items()}
    for target, paths in deepest.items():
        if len(paths) > 1:
            reason = f"several maps fit it: {_format_paths(paths)}; set --pattern, such as '*_pred.png'"
            conflicts.setdefault(target, FileIssue(str(target), reason))
    matched_maps = {path for paths in deepest.values() for path in paths}
    unambiguous = {target: paths[0] for target, paths in deepest.items() if target not in conflicts}
    return MapMatches(unambiguous, conflicts, [path for path in maps if path not in matched_maps])


def _list_name_variants(name: str, directories: set[str]) -> Iterator[str]:
    for suffix in list_path_suffixes(name):
        yield suffix
        while (shorter := _MAP_SUFFIX.sub("", suffix)) != suffix:
            yield (suffix := shorter)
        # If the map's directory is also one of the dataset's, files in other directories must not match.
        if suffix.rpartition("/")[0] in directories:
            return


def _format_paths(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:4])) + (f" and {len(paths) - 4:,} more" if len(paths) > 4 else "")


@dataclass(frozen=True)
class PairedCases:
    """`missing_count` images were skipped by `--partial`. For a dataset, `samples` parallels `cases`.

    `target_only_cases` repeats `cases` without the copies' sources, where a dataset's masks separate those.
    """

    cases: list[ScoringCase]
    issues: list[FileIssue] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing_count: int = 0
    samples: list[CachedSample] = field(default_factory=list)
    target_only_cases: list[ScoringCase] = field(default_factory=list)


def pair_with_masks(maps: Path | Arrays, masks: Path | Arrays, request: ScoreRequest) -> PairedCases:
    """Pair two directories by file name, or two sequences of arrays by index."""
    if isinstance(maps, Path) and isinstance(masks, Path):
        return _pair_directories(maps, masks, request)
    if isinstance(maps, Path) or isinstance(masks, Path):
        raise HarnessError("give maps and masks both as directories, or both as sequences of arrays")
    _check_batch_axis("maps", maps)
    _check_batch_axis("masks", masks)
    if len(maps) != len(masks) or not len(maps):
        raise HarnessError(f"there are {len(maps):,} maps and {len(masks):,} masks; give a map for each mask")
    if request.forged not in (None, "white", "black"):
        raise HarnessError(f"forged='{request.forged}' is for files; arrays take 'white' or 'black'")
    invert = request.forged == "black"
    load_map, load_mask = partial(_load_array, maps), partial(_load_mask, masks, invert=invert)
    cases = [ScoringCase(f"maps[{i}]", partial(load_map, i), partial(load_mask, i)) for i in range(len(maps))]
    return PairedCases(cases)


def _check_batch_axis(parameter: str, arrays: Arrays) -> None:
    """Reject one image in place of a sequence of images: each of its rows would be scored as an image."""
    if isinstance(arrays, Sequence):
        if not arrays or not isinstance(arrays[0], Sequence):
            return
        shape = (len(arrays), *np.array(arrays[0], dtype=object).shape)
    else:
        shape = tuple(getattr(arrays, "shape", ()))
    has_channel_axis = len(shape) == 3 and (shape[2] == 1 or shape[2] <= _MAX_CHANNELS < min(shape[:2]))
    if len(shape) == 2 or has_channel_axis:
        raise HarnessError(
            f"'{parameter}' has shape {shape}, which is one image and not a batch of {shape[0]:,}; "
            f"pass a list of arrays, as in {parameter}=[array], or an array of shape (N, H, W)"
        )


def pair_with_dataset(maps: Path, name: str, request: ScoreRequest) -> PairedCases:
    map_names = _require_maps(maps, request)
    validate_output_directories(request.data_root, RUNS / "cache")
    acquire_usage_lock(RUNS / "cache")
    store = CacheStore(RUNS / "cache", METADATA_ONLY_SIZE)
    settings = {"forged": request.forged, "orientation": request.orientation, "max_value": request.max_value}
    data_config = DatasetConfig().model_copy(update=settings)
    dataset = inspect_dataset(name, data_config, request.data_root, store, authentic=True)
    if dataset.issues:
        raise DataError(dataset.issues)
    matches = match_samples(map_names, (cached.sample for cached in dataset.samples))
    notes = [f"{dataset.title}: {note}." for note in dataset.notes]
    samples = [cached for cached in dataset.samples if not cached.metadata.is_excluded]
    authentic = [cached for cached in samples if not cached.sample.mask]
    if authentic and not any(cached.sample.image in matches for cached in authentic):
        samples = [cached for cached in samples if cached.sample.mask]
        notes.append(f"False alarms are not scored: none of {len(authentic):,} authentic images has a map.")
    paired = _check_coverage([cached.sample.image for cached in samples], matches, maps, request)
    samples = [
        cached for cached in assign_duplicate_groups(samples, store) if cached.sample.image in matches.maps
    ]
    cases, target_only_cases, has_sources = [], [], False
    for cached in samples:
        case = create_sample_case(cached, matches.maps[cached.sample.image], original=True)
        target = cached.sample if request.forged else cached.sample.remove_copy_source()
        shape = (cached.metadata.height, cached.metadata.width)
        cases.append(case)
        target_only_cases.append(replace(case, load_mask=partial(read_aligned_mask, target, shape)))
        has_sources |= target != cached.sample
    paired = replace(paired, cases=cases, notes=notes + paired.notes, samples=samples)
    return replace(paired, target_only_cases=target_only_cases) if has_sources else paired


def _pair_directories(maps: Path, masks: Path, request: ScoreRequest) -> PairedCases:
    map_names = _require_maps(maps, request)
    mask_files = _find_masks(require_directory(masks), request, holds_maps=maps.samefile(masks))
    if maps.samefile(masks):
        map_names = {path: name for path, name in map_names.items() if path not in mask_files} or map_names
    if not mask_files:
        hint = "; beside their maps, their names must end in _gt or _mask" * maps.samefile(masks)
        raise HarnessError(f"there are no masks in {masks}{hint}")
    matches = match_maps(map_names, {path: list_mask_names(name) for path, name in mask_files.items()})
    if not any(is_array_file(mask) and mask in matches for mask in mask_files):
        # Among masks in image formats, an array file without a map is not a mask.
        image_masks = {path: name for path, name in mask_files.items() if not is_array_file(path)}
        mask_files = image_masks or mask_files
    by_name = {name: path for path, name in mask_files.items()}
    for mask, name in mask_files.items():
        if mask not in matches and (duplicate := by_name.get(MASK_SUFFIX.sub("", name))) in matches.maps:
            matches.conflicts[mask] = FileIssue(str(mask), f"fits the same map as {duplicate}; keep one")
    cases = [
        ScoringCase(str(path), path, partial(read_mask, mask, request.forged), image_path=mask)
        for mask in mask_files
        if (path := matches.maps.get(mask))
    ]
    return replace(_check_coverage(list(mask_files), matches, maps, request), cases=cases)


def _find_masks(directory: Path, request: ScoreRequest, *, holds_maps: bool) -> dict[Path, str]:
    """Return each mask with its name. A mask in an image format takes precedence over an array file."""
    names = list_image_files(directory, excluded=request.input_directories, extra_suffixes=ARRAY_SUFFIXES)
    if holds_maps:
        names = {path: name for path, name in names.items() if MASK_SUFFIX.search(name)}
    taken_names = {list_mask_names(name)[-1] for path, name in names.items() if not is_array_file(path)}
    return {
        path: name
        for path, name in names.items()
        if not is_array_file(path) or list_mask_names(name)[-1] not in taken_names
    }


def _require_maps(directory: Path, request: ScoreRequest) -> dict[Path, str]:
    map_names = find_maps(require_directory(directory), request.pattern, request.input_directories)
    if not map_names:
        kind = f"named like {request.pattern}" if request.pattern else "(images, .npy or .npz)"
        raise HarnessError(f"there are no maps {kind} in {directory}")
    return map_names


def _check_coverage(
    expected: list[Path], matches: MapMatches, maps: Path, request: ScoreRequest
) -> PairedCases:
    """Report the `expected` files without a map and the maps without a file. The result has no cases."""
    missing, unmatched = [path for path in expected if path not in matches], matches.unmatched_maps
    if expected and len(missing) == len(expected):
        example = f", such as {unmatched[0].name}," if unmatched else ""
        raise HarnessError(
            f"no map in {maps}{example} is named after any of the {len(expected):,} files, such as "
            f"{expected[0].name}; give the position of the name with --pattern, as in 'out_*.png'"
        )
    issues, notes = [matches.conflicts[path] for path in expected if path in matches.conflicts], []
    if not request.partial:
        issues += [FileIssue(str(path), "has no map; add it, or set --partial") for path in missing]
    elif missing:
        notes.append(f"PARTIAL: {len(missing):,} of {len(expected):,} images have no map, and are left out.")
    if unmatched:
        notes.append(f"{len(unmatched):,} maps fit no mask and are not scored, such as {unmatched[0]}.")
    return PairedCases([], issues, notes, len(missing))


def _load_array(arrays: Arrays, index: int) -> RawArray:
    array: Any = arrays[index]
    try:
        return np.asarray(array)
    except (RuntimeError, TypeError, ValueError) as error:  # such as a tensor on a GPU
        raise InvalidMapError(f"cannot be made a NumPy array: {error}") from error


def _load_mask(masks: Arrays, index: int, invert: bool) -> Mask:
    try:
        return to_boolean_mask(_load_array(masks, index)) ^ invert
    except InvalidMapError as error:
        raise InvalidFileError(Path(f"masks[{index}]"), str(error)) from error
