"""Score maps outside any protocol, at the masks' original resolution."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.config.evaluation import Inversion, SweepConfig
from harness.data.image_io import read_orientation
from harness.data.mask_io import find_erased_masks
from harness.data.masks import detect_inverted_share
from harness.data.sample import SOURCE_AND_TARGET, TARGET_ONLY, DataError
from harness.errors import HarnessError, map_collecting_errors
from harness.metrics.bootstrap import Groups
from harness.metrics.confusion import Counts
from harness.metrics.scores import Result, compute_all_scores
from harness.workflows.scoring.counting import MapStatistics, count_cases, describe_maps
from harness.workflows.scoring.ground_truth import PairedCases, pair_with_dataset, pair_with_masks
from harness.workflows.scoring.request import Report, ScoreRequest

_NO_VALIDATION_NOTE = (
    "The validation rule is absent, as there is nothing to choose its threshold on. "
    "Give --validation-maps and --validation-masks, or a --threshold chosen without the test set."
)
_NO_IMAGE_VALIDATION_NOTE = (
    "Image-level metrics have no validation rule, which needs validation maps of authentic images too."
)
_CONVENTIONS_NOTE = (
    f"Papers score these copy-moves in two ways: '{SOURCE_AND_TARGET}' counts the copied region as forged "
    f"too, and '{TARGET_ONLY}' only the pasted one. JSON's 'scores' and a DataFrame's 'value' hold the first."
)


def score_standalone(request: ScoreRequest) -> Report:
    """Score the maps against `request.masks` or `request.dataset`, and return the report."""
    cases_by_split = map_collecting_errors(["test", "validation"], lambda split: _pair_split(request, split))
    splits = {split: paired for split, paired in cases_by_split.items() if paired}
    _check_disjoint(request, splits)
    counts_by_split = map_collecting_errors(splits, lambda split: _count_split(request, split, splits[split]))
    _check_map_orientation(request, splits)
    (counts, map_statistics), test = counts_by_split["test"], splits["test"]
    notes = [*test.notes, *describe_maps(map_statistics, request.reader, "the size of their masks")]
    # Without a dataset, the source images are unknown, so each mask is a separate group.
    sources = [cached.sources for cached in test.samples] or [set() for _ in test.cases]
    groups = Groups.from_sources(sources, counts.forged.tolist())
    validation = counts_by_split["validation"][0] if "validation" in splits else None
    if request.threshold is not None:
        notes.append(f"The validation rule uses the given threshold, {request.threshold:g}.")
    elif validation is not None:
        notes += [f"Validation: {note}" for note in splits["validation"].notes]
        notes.append(f"The validation threshold was chosen on {validation.forged.sum():,} other forgeries.")
    else:
        notes.append(_NO_VALIDATION_NOTE)
    if counts.has_both_classes:
        if not (validation and validation.has_both_classes) and (validation or request.threshold is not None):
            notes.append(_NO_IMAGE_VALIDATION_NOTE)
    elif request.image_score_reader:
        raise HarnessError(
            "the image scores have no effect: image-level metrics need authentic images, and all "
            f"{len(counts.forged):,} are forged. Add the maps of authentic images (with --masks, also their "
            "all-zero masks), or omit --image-key and --image-scores"
        )

    def compute_results(test_counts: Counts) -> list[Result]:
        if request.threshold is not None:
            return _score_with_threshold(test_counts, groups, request.invert)
        return list(compute_all_scores(test_counts, validation, groups=groups, invert=request.invert))

    results = compute_results(counts)
    report: Report = {"scores": _format_rows(results)}
    if test.target_only_cases:
        report |= {"convention": SOURCE_AND_TARGET, "conventions": {SOURCE_AND_TARGET: report["scores"]}}
        try:
            target_counts, _ = _count_split(request, "test", PairedCases(test.target_only_cases))
        except DataError as error:  # a mask without a target; the scores above do not depend on that
            notes.append(f"The '{TARGET_ONLY}' scores are absent, because of {error}")
        else:
            report["conventions"][TARGET_ONLY] = _format_rows(compute_results(target_counts))
            notes.append(_CONVENTIONS_NOTE)
    return report | {
        "forged": int(counts.forged.sum()),
        "authentic": int((~counts.forged).sum()),
        "resampled": "source groups" if test.samples else "images",
        "missing": test.missing_count,
        "resized": sum(statistics.is_resized for statistics in map_statistics),
        "notes": [*notes, *_list_warnings(results)],
    }


def _format_rows(results: list[Result]) -> list[dict[str, Any]]:
    return [result.to_dict() | {"oracle": result.is_oracle} for result in results]


def _pair_split(request: ScoreRequest, split: str) -> PairedCases | None:
    if split == "validation":
        maps, masks = request.validation_maps, request.validation_masks
        return None if maps is None or masks is None else pair_with_masks(maps, masks, request)
    if request.masks is not None:
        return pair_with_masks(request.maps, request.masks, request)
    assert isinstance(request.maps, Path) and request.dataset is not None
    return pair_with_dataset(request.maps, request.dataset, request)


def _check_disjoint(request: ScoreRequest, splits: dict[str, PairedCases]) -> None:
    if len(splits) < 2:
        return
    files = [
        {case.source.resolve() for case in paired.cases if isinstance(case.source, Path)}
        for paired in splits.values()
    ]
    if request.validation_maps is request.maps or files[0] & files[1]:
        raise HarnessError(
            "the validation maps are among those that are scored, which makes their threshold an oracle; "
            "validate on other images, or read the rule 'best'"
        )


def _check_map_orientation(request: ScoreRequest, splits: dict[str, PairedCases]) -> None:
    """Reject `--map-orientation` if the tags that it refers to can only be in images that are not read."""
    if request.map_orientation is None or request.masks is None:
        return
    paths = (
        path for paired in splits.values() for case in paired.cases for path in (case.source, case.image_path)
    )
    if all(read_orientation(path) == 1 for path in paths if isinstance(path, Path)):
        raise HarnessError(
            f"--map-orientation {request.map_orientation} has no effect: no map or mask has an EXIF "
            "rotation, and --masks reads no image. Use --dataset to read the images' tags, or omit the "
            "option if the maps are aligned with the masks"
        )


def _count_split(
    request: ScoreRequest, split: str, paired: PairedCases
) -> tuple[Counts, list[MapStatistics]]:
    sweep = SweepConfig().list_thresholds() + ([] if request.threshold is None else [request.threshold])
    if not paired.cases and not paired.issues:
        raise HarnessError(f"there is no forgery among the {split} images")
    counts, map_statistics = count_cases(
        paired.cases, paired.issues, request.reader, sweep, request.geometry, request.image_score_reader
    )
    masks = request.masks if split == "test" else request.validation_masks
    if isinstance(masks, Path):
        white_counts = counts.negatives if request.forged == "black" else counts.positives
        is_all_zero = {
            case.image_path: not white_count
            for case, white_count in zip(paired.cases, white_counts, strict=True)
            if case.image_path
        }
        if issues := find_erased_masks(is_all_zero):
            raise DataError(issues)
    if not counts.forged.any():
        raise HarnessError(f"no {split} mask marks anything as forged")
    shares = (counts.positives / (counts.positives + counts.negatives))[counts.forged]
    if masks is not None and not request.forged and (share := detect_inverted_share(shares.tolist())):
        raise HarnessError(
            f"{masks}: its masks are {share:.0%} white; set --forged black, or confirm --forged white"
            if isinstance(masks, Path)
            else f"the {split} masks are {share:.0%} non-zero (median); pass forged='black' if 0 means "
            "forged, else forged='white'"
        )
    return counts, map_statistics


def _score_with_threshold(counts: Counts, groups: Groups, invert: Inversion) -> list[Result]:
    """Score with `--threshold`, the last column of the sweep, which only the validation rule uses."""

    def score_columns(columns: list[int]) -> Iterator[Result]:
        selected = replace(
            counts, thresholds=counts.thresholds[columns], tp=counts.tp[:, columns], fp=counts.fp[:, columns]
        )
        return compute_all_scores(selected, selected.select_forgeries(), groups=groups, invert=invert)

    *sweep, requested, fixed = range(len(counts.thresholds))
    both = zip(score_columns([*sweep, fixed]), score_columns([requested, fixed]), strict=True)
    return [chosen if chosen.threshold == "validation" else swept for swept, chosen in both]


def _list_warnings(results: list[Result]) -> Iterator[str]:
    auc = next(result for result in results if result.metric == "auc")
    if auc.left_out:
        yield f"AUC and FPR exclude {auc.left_out:,} images that are entirely forged."
    if auc.value is not None and auc.value < 0.4:
        yield "AUC is well below 0.5. High values must mean forged; no map or mask is ever inverted."
