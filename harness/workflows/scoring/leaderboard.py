"""Add external maps to a protocol's leaderboard.

MAPS/DATASET/                   or MAPS/ itself, if the file names are unique
MAPS/attacks/ATTACK/DATASET/
MAPS/stages/STAGE/              the same layout, for a stage with separate maps
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from harness.artifacts.record import LEADERBOARDS, read_record
from harness.config.evaluation import TRIVIAL_BASELINE_LABELS
from harness.data.cache import CachedSample, read_attacked_image
from harness.data.sample import FileIssue
from harness.data.subset import Subset
from harness.errors import HarnessError, format_suggestion, map_collecting_errors
from harness.metrics.confusion import Counts
from harness.runner.execution import Run
from harness.runner.plan import Plan, make_plan
from harness.runner.preparation import PreparedData, prepare_data
from harness.runner.results import Scores, compute_baseline_scores, compute_stage_scores
from harness.utils.filesystem import make_slug
from harness.workflows.publishing import publish_run
from harness.workflows.scoring.counting import MapStatistics, count_cases, create_sample_case, describe_maps
from harness.workflows.scoring.ground_truth import MapMatches, find_maps, match_samples, require_directory
from harness.workflows.scoring.request import Report, ScoreRequest


@dataclass(frozen=True)
class RequiredSubset:
    """A test or validation subset that needs maps. `datasets` names the dataset of each image."""

    split: str
    attack: str | None
    subset: Subset
    datasets: tuple[str, ...]

    def __iter__(self) -> Iterator[tuple[str, CachedSample]]:
        return zip(self.datasets, self.subset, strict=True)

    def __str__(self) -> str:
        attack = f" under {self.attack}" if self.attack else ""
        return f"{self.split} images of {', '.join(dict.fromkeys(self.datasets))}{attack}"


def list_required_subsets(data: PreparedData, stage: str) -> list[RequiredSubset]:
    """Return the test subsets of `stage` and its validation subset; nothing if it has no test set."""
    subsets = [
        RequiredSubset("test", attack, subset, (name,) * len(subset))
        for (name, attack), subset in data.stages[stage].evaluation_subsets.items()
    ]
    dataset_names = {
        cached: name for name, dataset in data.datasets.items() for cached in (*dataset.val, *dataset.test)
    }
    val = data.stages[stage].threshold_val
    # These also cover authentic validation images, and a dataset of `val_on` that has no split.
    names_by_path = {
        sample.image: name
        for name, dataset in data.datasets.items()
        for sample in dataset.dataset_index.listing.samples
    }
    names = tuple(dataset_names.get(cached) or names_by_path[cached.sample.image] for cached in val)
    return [*subsets, RequiredSubset("validation", None, val, names)] if subsets and names else subsets


class MapLayout:
    """Locates the maps of each stage, attack and dataset under `root`."""

    def __init__(self, root: Path, data: PreparedData, pattern: str | None) -> None:
        self._root, self._data, self._pattern = root, data, pattern
        self._matches: dict[tuple[Path, tuple[str, ...]], MapMatches] = {}
        stages = data.plan.full_protocol.stages
        self._attacks = [attack for stage in stages.values() for attack in stage.attacks]
        self._stages = _list_children(root / "stages", list(stages), "stage")

    def get_stage_root(self, stage: str) -> Path:
        """Return the map directory of `stage`. A test-only stage defaults to that of its parent."""
        config = self._data.plan.protocol.stages[stage]
        parent = None if config.train_on else config.parent
        return self._stages.get(make_slug(stage), self.get_stage_root(parent) if parent else self._root)

    def find_matches(self, stage_root: Path, attack: str | None, dataset: str) -> MapMatches:
        directory: Path | None = stage_root
        if attack:
            directory = _list_children(stage_root / "attacks", self._attacks, "attack").get(make_slug(attack))
        names = tuple(self._data.datasets)
        children = _list_children(directory) if directory else {}
        if any(make_slug(name) in children for name in self._data.plan.full_protocol.data):
            directory = children.get(make_slug(dataset))
            names = tuple(name for name in names if make_slug(name) == make_slug(dataset))
        if not directory:
            return MapMatches({}, {}, [])
        if (directory, names) not in self._matches:
            # Index every split, so that a training image's map cannot match a test image of that name.
            samples = [
                sample for name in names for sample in self._data.datasets[name].dataset_index.listing.samples
            ]
            maps = find_maps(directory, self._pattern, [stage_root / "attacks", self._root / "stages"])
            self._matches[directory, names] = match_samples(maps, samples)
        return self._matches[directory, names]


def list_required_images(data: PreparedData, export_to: Path | None = None) -> list[dict[str, str]]:
    """List the images to predict, each with its map's path. Attacked images need `export_to`."""
    if export_to and export_to.exists() and any(export_to.iterdir()):
        raise HarnessError(f"{export_to} is not empty; export to a new directory")
    roots = {}
    for name, dataset in data.datasets.items():
        parents = [sample.image.parent for sample in dataset.dataset_index.listing.samples]
        roots[name] = os.path.commonpath(list(map(os.path.abspath, parents)))
    rows: dict[Path, dict[str, str]] = {}
    for required in (required for stage in data.stages for required in list_required_subsets(data, stage)):
        directory = Path("attacks", make_slug(required.attack)) if required.attack else Path()
        for name, cached in required if export_to or not required.attack else ():
            image = cached.sample.image
            path = directory / make_slug(name) / os.path.relpath(image, roots[name])
            if path not in rows:
                image = _export_image(cached, required.attack, export_to / path) if export_to else image
                rows[path] = {
                    "image": str(image),
                    "map": path.with_suffix(".png").as_posix(),
                    "dataset": name,
                    "part": required.split,
                    "attack": required.attack or "",
                }
    return list(rows.values())


def _export_image(cached: CachedSample, attack: str | None, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not attack:
        return Path(shutil.copyfile(cached.sample.image, path))
    Image.fromarray(read_attacked_image(cached, attack)).save(path.with_suffix(".png"))
    return path.with_suffix(".png")


def _list_children(directory: Path, allowed: list[str] | None = None, kind: str = "") -> dict[str, Path]:
    """Return the subdirectories by slug. If `allowed` is not None, reject any other name."""
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    subdirectories = {make_slug(path.name): path for path in paths if path.is_dir() and path.name[0] != "."}
    expected = list(dict.fromkeys(map(make_slug, allowed or ())))
    for name, path in subdirectories.items():
        if allowed is not None and name not in expected:
            raise HarnessError(
                f"{path}: the protocol has no such {kind}; {format_suggestion(name, expected)}"
            )
    return subdirectories


def add_to_leaderboard(request: ScoreRequest) -> Report:
    """Score the maps under `request.protocol`, and publish them as the row `request.label`."""
    assert isinstance(request.maps, Path) and request.protocol is not None and request.label
    root, label = require_directory(request.maps), " ".join(request.label.split())
    plan = make_plan(request.protocol, request.overrides)
    _check_label(label, plan)
    plan = replace(plan, specs=[], is_partial=True)
    data = prepare_data(plan, request.data_root, skip_missing=request.skip_missing)
    layout = MapLayout(root, data, request.pattern)
    inputs = {
        stage: [(layout.get_stage_root(stage), required) for required in list_required_subsets(data, stage)]
        for stage in data.stages
    }
    distinct = dict.fromkeys(key for keys in inputs.values() for key in keys)
    results = map_collecting_errors(distinct, lambda key: _count_subset(request, data, layout, *key))
    scores: Scores = {}
    for stage, keys in inputs.items():
        counts = {required.subset: pair[0] for path, required in keys if (pair := results[path, required])}
        scores |= compute_stage_scores(data, stage, counts.get)
    if not scores:
        raise HarnessError(
            f"no map in {root} is named after a test image of {plan.name}; "
            f"see what is needed with: harness score --protocol {request.protocol} --list-images"
        )
    map_statistics = [statistics for result in results.values() if result for statistics in result[1]]
    evaluation, image_size = data.plan.protocol.score, data.plan.protocol.size
    size = "their images' size" if evaluation.resolution == "original" else f"{image_size}×{image_size}"
    notes = [*describe_maps(map_statistics, request.reader, f"{size}, at which the protocol scores")]
    notes += dict.fromkeys(_describe_missing(root, *key) for key, result in results.items() if not result)
    record, page = publish_run(Run(data, {}, compute_baseline_scores(data), external_scores={label: scores}))
    return {
        "scores": [row.to_dict() for row in record.scores if row.detector == label],
        "resized": sum(statistics.is_resized for statistics in map_statistics),
        "notes": notes,
        "leaderboard": str(page),
    }


def _check_label(label: str, plan: Plan) -> None:
    reserved = [*TRIVIAL_BASELINE_LABELS, *(spec.label for spec in plan.specs)]
    if (path := LEADERBOARDS / f"{plan.name}.json").exists():
        reserved += [detector.label for detector in read_record(path).detectors if detector.name]
    if label.casefold() in map(str.casefold, reserved):
        raise HarnessError(f"'{label}' is a row that {plan.name} measures itself; choose another --label")


def _count_subset(
    request: ScoreRequest, data: PreparedData, layout: MapLayout, stage_root: Path, required: RequiredSubset
) -> tuple[Counts, list[MapStatistics]] | None:
    """Count the maps of `required`. Return None if it has none; raise if only some are missing."""
    matches = {name: layout.find_matches(stage_root, required.attack, name) for name in {*required.datasets}}
    if not any(cached.sample.image in matches[dataset] for dataset, cached in required):
        return None
    evaluation, cases, issues = data.plan.protocol.score, [], []
    for dataset, cached in required:
        if path := matches[dataset].maps.get(image := cached.sample.image):
            cases.append(create_sample_case(cached, path, original=evaluation.resolution == "original"))
        else:
            reason = f"has no map in {stage_root}, though other {required} do; give all of them or none"
            issues.append(matches[dataset].conflicts.get(image, FileIssue(str(image), reason)))
    geometry = replace(request.geometry, resize=True, protocol_size=data.plan.protocol.size)
    if required.attack:  # --export-images writes an attacked image as displayed, without an orientation tag
        geometry = replace(geometry, map_orientation="exif")
    return count_cases(
        cases,
        issues,
        request.reader,
        evaluation.sweep.list_thresholds(),
        geometry,
        request.image_score_reader,
    )


def _describe_missing(root: Path, stage_root: Path, required: RequiredSubset) -> str:
    result = "the validation rule is absent" if required.split == "validation" else "they have no scores"
    return f"There are no maps{f' in {stage_root}' * (stage_root != root)} for the {required}, so {result}."
