"""Compute the confusion counts of external maps, with a bounded number of maps in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.data.cache import CachedSample
from harness.data.image_io import InvalidFileError, reserve_pixel_budget
from harness.data.masks import Mask, read_aligned_mask
from harness.data.sample import DataError, FileIssue
from harness.errors import HarnessError
from harness.metrics.confusion import Counts, Prediction, count_predictions
from harness.utils.concurrency import map_in_threads
from harness.workflows.scoring import map_io
from harness.workflows.scoring.geometry import Geometry, PaddingEvidence, describe_padding, resize_map
from harness.workflows.scoring.image_scores import ImageScoreReader
from harness.workflows.scoring.map_io import InvalidMapError, MapReader, RawArray, ValueRange

_SIGMOID_OF_ONE = 0.73106
_MAX_THREADS = 4  # each holds a map and its mask, so this bounds the memory


@dataclass(frozen=True)
class ScoringCase:
    """A map and its ground truth. If `forged` or the image's `shape` is None, the mask determines it."""

    name: str
    source: Path | Callable[[], RawArray]
    load_mask: Callable[[], Mask]
    forged: bool | None = None
    shape: tuple[int, int] | None = None
    image_path: Path | None = None  # else the mask's; its header has the pixel count and the EXIF orientation


@dataclass(frozen=True)
class MapStatistics:
    """The statistics of one map that notes and checks of the whole set need."""

    is_resized: bool
    is_cropped: bool
    padding_evidence: dict[str, PaddingEvidence]
    value_range: ValueRange
    is_in_unit_range: bool
    has_unit_range_image_logit: bool


def create_sample_case(cached: CachedSample, path: Path, *, original: bool) -> ScoringCase:
    """Pair the map at `path` with the mask of `cached`, at the `original` or the cache's resolution."""
    shape = (cached.metadata.height, cached.metadata.width)
    load_original = partial(read_aligned_mask, cached.sample, shape)
    load_mask = load_original if original else lambda: cached.cache.masks[cached.row] > 0
    return ScoringCase(str(path), path, load_mask, cached.metadata.forged, shape, cached.sample.image)


def count_cases(
    cases: Sequence[ScoringCase],
    issues: Sequence[FileIssue],
    reader: MapReader,
    sweep: Sequence[float],
    geometry: Geometry,
    score_reader: ImageScoreReader | None,
) -> tuple[Counts, list[MapStatistics]]:
    """Count `cases` at each threshold of `sweep`. Raise `DataError` with `issues` and all invalid files."""

    def count_within_budget(case: ScoringCase) -> tuple[Counts, MapStatistics] | list[FileIssue]:
        with reserve_pixel_budget(case.image_path) if case.image_path else nullcontext():
            return _count_case(case, reader, sweep, geometry, score_reader)

    results = list(map_in_threads(count_within_budget, cases, _MAX_THREADS))
    file_issues = [issue for result in results if isinstance(result, list) for issue in result]
    if issues or file_issues:
        raise DataError([*issues, *file_issues])
    rows, map_statistics = zip(*(result for result in results if isinstance(result, tuple)), strict=True)
    if reader.scale is None:
        map_io.check_scale([statistics.value_range for statistics in map_statistics])
    evidence = describe_padding([statistics.padding_evidence for statistics in map_statistics])
    if evidence and not geometry.padded:
        raise HarnessError(
            f"the maps look padded: {evidence}; add that if the tool padded the images at the bottom and "
            "right, or --stretch if it only resized them"
        )
    return Counts.concatenate(rows), list(map_statistics)


def describe_maps(map_statistics: Sequence[MapStatistics], reader: MapReader, size: str) -> Iterator[str]:
    """Yield notes on how the maps were read and aligned. `size` describes the target of resizing."""
    map_count = len(map_statistics)
    if cropped_count := sum(statistics.is_cropped for statistics in map_statistics):
        yield f"The padding at the bottom and right was cropped from {cropped_count:,} of {map_count:,} maps."
    if evidence := describe_padding([statistics.padding_evidence for statistics in map_statistics]):
        yield f"The tool may have enlarged small images before padding them: {evidence}."
    if resized_count := sum(statistics.is_resized for statistics in map_statistics):
        yield f"{resized_count:,} of {map_count:,} maps were resized (bilinear) to {size}."
    if all(statistics.value_range.is_binary for statistics in map_statistics):
        yield "The maps are binary, so no threshold changes a score, and AUC and AP rest on one point."
    if reader.logits and all(statistics.is_in_unit_range for statistics in map_statistics):
        yield "Every logit is between 0 and 1. If these are probabilities, omit --logits."
    if all(statistics.has_unit_range_image_logit for statistics in map_statistics):
        yield "Every image logit is between 0 and 1. If these are probabilities, omit --image-logits."


def _count_case(
    case: ScoringCase,
    reader: MapReader,
    sweep: Sequence[float],
    geometry: Geometry,
    score_reader: ImageScoreReader | None,
) -> tuple[Counts, MapStatistics] | list[FileIssue]:
    issues: list[FileIssue] = []
    path = case.source if isinstance(case.source, Path) else None
    try:
        mask = case.load_mask()
    except InvalidFileError as error:  # continue, to report an invalid map too
        issues.append(FileIssue(str(error.path), error.reason))
    try:
        image_score = score_reader.read_score(case.source, case.image_path) if score_reader else None
        stored = reader.read(case.source)
        values = reader.to_probabilities(stored)
        if issues:
            return issues
        image_shape = case.shape or mask.shape
        paths = (path, case.image_path) if path and case.image_path else None
        content = geometry.align_map(values, image_shape, mask, paths)
    except (InvalidFileError, InvalidMapError) as error:
        return [
            *issues,
            FileIssue(case.name, error.reason if isinstance(error, InvalidFileError) else str(error)),
        ]
    is_binary = not ((content > 0) & (content < 1)).any()
    statistics = MapStatistics(
        is_resized=content.shape != mask.shape,
        is_cropped=content.size != values.size,
        padding_evidence=geometry.measure_padding_evidence(values, content, image_shape, mask),
        value_range=map_io.measure_range(case.name, stored, path, is_binary=is_binary),
        is_in_unit_range=bool(reader.logits and stored.min() >= 0 and stored.max() <= 1),
        has_unit_range_image_logit=bool(
            score_reader and score_reader.logits and 0.5 <= (image_score or 0) <= _SIGMOID_OF_ONE
        ),
    )
    del stored
    values = resize_map(content, mask.shape)
    forged = bool(mask.any()) if case.forged is None else case.forged
    has_image_head = image_score is not None
    image_score = image_score if has_image_head else float(content.max())
    prediction = Prediction(case.name, values, mask, forged, image_score, has_image_head)
    return count_predictions([prediction], sweep), statistics
