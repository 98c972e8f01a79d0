"""Measure, store and compare detector fingerprints: the numbers of one float64 training step."""

import json
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

from harness.artifacts.job_inputs import Job
from harness.artifacts.record import Record
from harness.errors import HarnessError
from harness.runner.plan import Plan
from harness.runner.preparation import PreparedData
from harness.utils.filesystem import write_text
from harness.workflows.regression.report import Difference, Finding, find_differences

FINGERPRINTS_FORMAT = 1  # increment it when a change to the probe changes its numbers
_BATCH_SIZE = 4
_ABSOLUTE_TOLERANCE = 1e-12  # for values that are mathematically zero

Fingerprint = dict[str, float | str]  # the values by name, or only an "error" message
Fingerprints = dict[str, Fingerprint]  # by row label


def get_fingerprints_path(record_path: Path) -> Path:
    return record_path.with_name(f"{record_path.stem}.fingerprints")


def measure_fingerprints(plan: Plan, data: PreparedData) -> Fingerprints:
    """Return each row's fingerprint, from its first training batch and its configured optimizer.

    A row that is never trained has none, since its scores are compared without a training tolerance.
    """
    first_jobs = {job.spec: job for job in reversed(plan.jobs) if job.training_config}
    return {
        spec.label: _measure_fingerprint(first_jobs[spec], data) for spec in plan.specs if spec in first_jobs
    }


def _measure_fingerprint(job: Job, data: PreparedData) -> Fingerprint:
    import torch

    from harness.data.loader import create_batch_loader
    from harness.inference.transform_file import prepare_transforms
    from harness.training.fingerprint import compute_probe_values

    config = job.training_config
    assert config
    prepare_transforms(config)
    file, train = job.spec.file, data.stages[job.stage].select_training_data(config).train
    batches = create_batch_loader(
        torch.device("cpu"), train, min(_BATCH_SIZE, config.batch), config=config, size=job.inference.size
    )
    images, masks, _ = next(batches.iterate_shuffled(job.seed, 1, config.augment))
    try:
        build = partial(file.load_class(), **file.validate_options(job.spec.options))
        numbers = compute_probe_values(build, images, masks, config.optimizer)
        json.dumps(numbers, allow_nan=False)
    except Exception as error:
        return {"error": file.format_exception(error)}
    return dict(numbers)


def compare_fingerprints(
    path: Path, new: Fingerprints, tolerance: float, record: Record
) -> Iterator[Finding]:
    stored, stored_version = _read_fingerprints(path, record)
    version = _get_torch_version()
    for label, after in new.items():
        before = stored.get(label)
        create_finding = partial(Finding, "fingerprint", label)
        if "error" in after:
            note = f"it fails in float64 on the CPU: {after['error']}"
            yield create_finding(note=note, is_failure=before is not None, is_skipped=True)
        elif before is None:
            yield create_finding(note=f"{path} has no fingerprint; --update stores it", is_skipped=True)
        else:
            differences: list[Difference] = []
            for name in before | after:
                margin = tolerance * abs(float(before.get(name, 0))) + _ABSOLUTE_TOLERANCE
                differences += find_differences(name, before.get(name), after.get(name), margin)
            note = f"stored with torch {stored_version}, not {version}" * (stored_version != version)
            yield create_finding(differences, note if differences else "")


def store_fingerprints(path: Path, new: Fingerprints, record: Record) -> None:
    """Write `new` to `path`, keeping the stored fingerprints of the other rows of `record`."""
    merged, jobs = _read_fingerprints(path, record)[0] | new, _get_first_job_keys(record)
    kept = {label: merged[label] for label in jobs if label in merged and "error" not in merged[label]}
    stored = {"format": FINGERPRINTS_FORMAT, "torch": _get_torch_version(), "detectors": kept, "jobs": jobs}
    write_text(path, json.dumps(stored, indent=1, ensure_ascii=False) + "\n")


def _get_first_job_keys(record: Record) -> dict[str, str]:
    return dict(sorted({job.detector: job.key for job in reversed(record.jobs)}.items()))


def _get_torch_version() -> str:
    return metadata.version("torch").partition("+")[0]


def _read_fingerprints(path: Path, record: Record) -> tuple[Fingerprints, str]:
    """Return the fingerprints whose jobs are still in `record`, and the torch version that wrote them."""
    if not path.exists():
        return {}, ""
    hint = "restore it, or remove it and use --update"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FINGERPRINTS_FORMAT:
            raise HarnessError(f"{path} has format {stored['format']}, not {FINGERPRINTS_FORMAT}; {hint}")
        detectors: Fingerprints = {
            label: {name: float(value) for name, value in numbers.items()}
            for label, numbers in stored["detectors"].items()
            if stored["jobs"][label] == _get_first_job_keys(record).get(label)
        }
        return detectors, stored["torch"]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise HarnessError(f"{path} is not a valid fingerprints file; {hint}") from error
