"""Find the directory that holds each job's result, or will hold it.

A directory is named after the job's identity key, unless an earlier job with that key has proved to depend on
other inputs, or release 0.1.0 named the directory.
"""

import ast
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.artifacts.job_directory import JobDirectory
from harness.artifacts.job_inputs import DetectorInputs, Job, hash_files
from harness.artifacts.job_key import create_job_directory, resolve_all_inputs
from harness.artifacts.migration import Migration
from harness.artifacts.snapshot import SNAPSHOT_DIRECTORY
from harness.config.catalog import IS_CHECKOUT
from harness.config.evaluation import ToleranceConfig
from harness.data.stages import StageData
from harness.errors import HarnessError
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.utils.filesystem import read_checksummed_json, write_checksummed_json
from harness.utils.hashing import hash_json, hash_source


def resolve_job_directories(
    jobs: list[Job],
    stages: Mapping[str, StageData],
    runs: Path,
    inputs: Mapping[DetectorSpec, DetectorInputs] | None = None,
) -> dict[Job, JobDirectory]:
    """Return each job's directory under `runs`. A job that only tests shares its parent's."""
    inputs = inputs or resolve_all_inputs(jobs, runs)
    index = _JobIndex(runs)
    directories: dict[Job, JobDirectory] = {}
    for job in jobs:
        parent = directories[job.parent] if job.parent else None
        if not job.owns_weights:
            assert parent
            directories[job] = replace(parent, inference=job.inference)
        else:
            data = stages[job.stage].select_training_data(job.training_config)
            new = create_job_directory(job, data, inputs[job.spec], parent, runs)
            directories[job] = index.resolve_directory(job, new)
    return directories


class _JobIndex:
    """The job directories under `runs`, by identity key."""

    def __init__(self, runs: Path) -> None:
        self.cache_directory = runs / "cache"
        paths = sorted(path for path in runs.glob("jobs/[!.]*-*") if path.is_dir())
        self.candidates: dict[str, list[JobDirectory]] = defaultdict(list)
        for path in paths:
            directory = JobDirectory(path, path.name.rpartition("-")[2], {})
            self.candidates[directory.read_identity().get("key", directory.key)].append(directory)
        self.migration = Migration(paths, self.cache_directory)
        self.resolved: dict[str, JobDirectory] = {}

    def resolve_directory(self, job: Job, new: JobDirectory) -> JobDirectory:
        """Return `new` with the path and key of a reusable directory, or else with an unused key."""
        released = self.migration.find_directory(job, new)
        candidates = self.candidates[new.key]
        if not candidates and released and self.migration.adopt(job, adopted := replace(new, **released)):
            candidates.append(adopted)
        # Renaming a row or a stage does not change the job, so an existing directory keeps its label.
        reusable = (candidate for candidate in candidates if self._is_reusable(job, candidate))
        match = self.resolved.get(new.key) or next(reusable, None)
        match = self.resolved[new.key] = match or self._create_variant(job, new, candidates)
        return replace(new, path=match.path, key=match.key)

    def _is_reusable(self, job: Job, candidate: JobDirectory) -> bool:
        recorded = candidate.read_identity().get("dependencies")
        if recorded is None or hash_files(recorded, self.cache_directory) != recorded:
            return False
        is_editable = IS_CHECKOUT and job.spec.file.is_shipped
        return not (is_editable and self._has_undeclared_change(job.spec, candidate))

    def _create_variant(self, job: Job, new: JobDirectory, candidates: list[JobDirectory]) -> JobDirectory:
        names = {
            name for candidate in candidates for name in candidate.read_identity().get("dependencies", ())
        }
        key, source = new.key, job.spec.file.source
        while any(key in (candidate.key, candidate.read_identity().get("key")) for candidate in candidates):
            key = hash_json(key, hash_files(names, self.cache_directory), hash_source(source))
        return replace(new, path=new.path.with_name(new.path.name.removesuffix(new.key) + key), key=key)

    def _has_undeclared_change(self, spec: DetectorSpec, candidate: JobDirectory) -> bool:
        """Return whether a shipped detector computes other values than the job's snapshot of it.

        Users of a checkout edit these files too, and need not know that `version` is to be incremented.
        """
        current = spec.file
        try:
            stored = DetectorFile(candidate.path / SNAPSHOT_DIRECTORY / current.path.name)
        except (OSError, HarnessError):  # the job has not started, or its copy is corrupt
            return False
        if stored.source == current.source or ast.dump(stored.syntax_tree) == ast.dump(current.syntax_tree):
            return False
        sources = [hash_source(file.source) for file in (stored, current)]
        result_path = self.cache_directory / "traces" / f"{hash_json(sources, spec.options.to_python())}.json"
        if (has_changed := read_checksummed_json(result_path)) is None:
            has_changed = _differs_numerically(spec, stored)
            with suppress(OSError):
                write_checksummed_json(result_path, has_changed)
        return bool(has_changed)


def _differs_numerically(spec: DetectorSpec, stored: DetectorFile) -> bool:
    from harness.training.fingerprint import compute_numerical_fingerprint

    current, explicit_options = spec.file, spec.options.to_python(keep_null=True)
    for name, default in stored.option_defaults.items():
        if name not in explicit_options and current.option_defaults.get(name, default) != default:
            return True
    if (expected := compute_numerical_fingerprint(spec, stored)) is None:
        return False
    actual = compute_numerical_fingerprint(spec, current) or {}
    tolerance = ToleranceConfig().fingerprints
    return not all(
        math.isclose(value, actual.get(name, math.nan), rel_tol=tolerance) for name, value in expected.items()
    )
