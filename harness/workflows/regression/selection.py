"""Select the rows that a check measures, and supply their stored weights."""

import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from harness.artifacts.job_directory import JobDirectory, reserve_job_directories
from harness.artifacts.job_inputs import Job
from harness.artifacts.job_key import resolve_all_inputs
from harness.artifacts.record import DetectorEntry, Record
from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.catalog import DETECTORS
from harness.errors import HarnessError, MissingDataError, format_suggestion
from harness.inference.registry import DetectorSpec
from harness.runner.job_index import resolve_job_directories
from harness.runner.plan import Plan, make_plan
from harness.runner.preparation import PreparedData
from harness.utils.locks import create_file_lock
from harness.workflows.regression.report import Finding, create_presence_difference


def select_rows(plan: Plan, old: Record | None, requested: Sequence[str]) -> tuple[Plan, list[Finding]]:
    """Return `plan` with the rows to check, and findings for the others.

    These are the `requested` labels, names or files; by default, the protocol's rows and `old`'s ad hoc rows.
    """
    listed = {spec.label: spec for spec in plan.specs}
    _validate_tolerance_labels(plan, old)
    unlisted = {entry.label: entry for entry in (old.detectors if old else []) if entry.label not in listed}
    rows = {} if requested else dict(listed)
    for argument in requested:
        if argument not in unlisted:
            rows |= {spec.label: spec for spec in _plan_specs(plan, [argument])}
    findings = []
    for label, entry in unlisted.items():
        is_requested = label in requested or entry.name in requested
        if label in rows or (requested and not is_requested):
            continue
        try:
            if entry.is_ad_hoc:
                rows[label] = _resolve_ad_hoc_spec(plan, entry)
            else:
                removal = create_presence_difference("row", was_present=True)
                findings.append(Finding("scores", label, [removal], "the protocol no longer lists it"))
        except HarnessError as error:
            if label in requested:
                raise HarnessError(f"--detector {label}: {error}") from error
            absent = isinstance(error, MissingDataError)
            findings.append(
                Finding("scores", label, note=str(error), is_failure=not absent, is_skipped=absent)
            )
    covered = {*rows, *(finding.subject for finding in findings)}
    omitted = [label for label in (*listed, *unlisted) if label not in covered]
    findings += [Finding("scores", label, note="--detector omits it", is_skipped=True) for label in omitted]
    return replace(plan, specs=list(rows.values()), is_partial=bool(requested)), findings


def _plan_specs(plan: Plan, detectors: Sequence[str], backbones: Sequence[str] = ()) -> list[DetectorSpec]:
    return make_plan(plan.protocol_argument, plan.overrides, detectors, backbones).specs


def _resolve_ad_hoc_spec(plan: Plan, entry: DetectorEntry) -> DetectorSpec:
    """Rebuild the ad hoc row `entry` from the `harness run` options that added it."""
    if entry.name is None:
        raise MissingDataError("its maps came from an external tool, and cannot be recomputed")
    arguments = shlex.split(entry.added_by) or ["--detector", entry.name]
    detectors, backbones = (
        [value for flag, value in zip(arguments[::2], arguments[1::2], strict=False) if flag == option]
        for option in ("--detector", "--backbone")
    )
    hint = "give its file with --detector"
    for argument in set(detectors) - {spec.label for spec in plan.specs}:
        if argument.startswith(".../"):
            raise MissingDataError(
                f"this ad hoc detector was not found, as the record omits its path; {hint}"
            )
        try:
            DETECTORS.find_path(argument)
        except HarnessError as error:
            raise MissingDataError(f"this ad hoc detector was not found; {hint} ({error})") from error
    found = [spec for spec in _plan_specs(plan, detectors, backbones) if spec.label == entry.label]
    if not found:
        raise HarnessError(f"'{shlex.join(arguments)}' no longer gives a row of this label; {hint}")
    return found[0]


def _validate_tolerance_labels(plan: Plan, old: Record | None) -> None:
    """Reject a misspelled label, which would silently leave its row at the default tolerance."""
    known = [spec.label for spec in plan.specs]
    known += [entry.label for entry in (old.detectors if old else []) if entry.is_ad_hoc]
    for label in plan.protocol.tolerance.detectors:
        if label not in known:
            location = plan.document.get_location(["tolerance", "detectors", label])
            raise HarnessError(f"{location}: no row is labelled '{label}'; {format_suggestion(label, known)}")


def select_rows_with_weights(plan: Plan, old: Record) -> tuple[Plan, list[Finding]]:
    """Drop the ad hoc rows whose recorded weights are missing, and raise if a listed row's are."""
    failed = {job.detector for job in old.jobs if job.status != "done"}
    keys = _get_job_keys(old)
    recorded_jobs = [job for job in plan.jobs if _get_job_id(job) in keys and job.spec.label not in failed]
    absent = {job.spec for job in recorded_jobs if not _find_finished_job(keys[_get_job_id(job)])}
    if needed := sorted(spec.label for spec in absent if not spec.is_ad_hoc or plan.is_partial):
        raise HarnessError(
            f"the weights on record for {', '.join(needed)} are not under {RUNS / 'jobs'}; check where they "
            "were trained, pick other rows with --detector, or use --depth train"
        )
    recorded = {entry.label for entry in old.detectors}
    kept, findings = [], []
    for spec in plan.specs:
        if spec in absent:
            findings.append(Finding("scores", spec.label, note="its weights were not found", is_skipped=True))
        elif spec.label in failed or spec.label not in recorded:
            note = "a job of it failed on record" if spec.label in failed else "it is not on record"
            findings.append(Finding("scores", spec.label, note=note, is_failure=True))
        else:
            kept.append(spec)
    return replace(plan, specs=kept), findings


def link_recorded_weights(plan: Plan, old: Record, data: PreparedData) -> None:
    """Link each job's recorded weights, without its counts, into its directory under `data.runs`.

    They are found by the recorded key, since editing a detector changes the keys of its jobs.
    """
    keys, inputs = _get_job_keys(old), resolve_all_inputs(plan.jobs, data.runs)
    current = resolve_job_directories(plan.jobs, data.stages, RUNS, inputs)
    for job, job_directory in resolve_job_directories(plan.jobs, data.stages, data.runs, inputs).items():
        if not job.owns_weights or job_directory.is_finished:
            continue
        if not (stored := _find_finished_job(keys.get(_get_job_id(job), "none"))):
            raise HarnessError(f"{job}: the record names no stored weights; use --depth train")
        if current[job].key == stored.key:  # it is up to date, under a key that may not be its identity key
            stored_path = job_directory.path.with_name(stored.path.name)
            job_directory = replace(job_directory, path=stored_path, key=stored.key)
        if not job_directory.is_finished:
            job_directory.path.mkdir(parents=True)
            job_directory.record_dependencies({})
            for path in filter(Path.exists, (stored.path / "job.json", stored.path / "probe.npz")):
                shutil.copyfile(path, job_directory.path / path.name)
            job_directory.weights_path.symlink_to(stored.weights_path.resolve())


def store_jobs(job_directories: Iterable[JobDirectory], *, trained: bool) -> None:
    """Copy the jobs of an updated record to runs/jobs, so that the next run does not restore old scores.

    If they were `trained`, the jobs that they replace move to runs/replaced.
    """
    root = RUNS / "jobs"
    acquire_usage_lock(root, RUNS / "replaced")
    root.mkdir(parents=True, exist_ok=True)
    distinct = {job_directory.key: job_directory for job_directory in job_directories}
    reserve_job_directories(JobDirectory(path, key, {}) for key in distinct for path in root.glob(f"*-{key}"))
    for job_directory in distinct.values():
        with create_file_lock(root / f".{job_directory.key}.lock"):
            if not trained and (stored := _find_finished_job(job_directory.key)):
                stored.delete_counts()
                continue
            for previous_path in sorted(root.glob(f"*-{job_directory.key}")):
                (RUNS / "replaced").mkdir(exist_ok=True)
                backup_directory = Path(mkdtemp(prefix="job-", dir=RUNS / "replaced"))
                shutil.move(previous_path, backup_directory / previous_path.name)
            shutil.copytree(job_directory.path, root / job_directory.path.name)


def _get_job_keys(record: Record) -> dict[tuple[str, str, int], str]:
    return {(job.detector, job.stage, job.seed): job.key for job in record.jobs}


def _get_job_id(job: Job) -> tuple[str, str, int]:
    return job.spec.label, job.stage, job.seed


def _find_finished_job(key: str) -> JobDirectory | None:
    directories = [JobDirectory(path, key, {}) for path in sorted((RUNS / "jobs").glob(f"*-{key}"))]
    reserve_job_directories(directories)
    return next((directory for directory in directories if directory.is_finished), None)
