"""Compute a job's identity key: a hash of all inputs that are known before the job runs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.artifacts.job_directory import RESULTS_VERSION, JobDirectory
from harness.artifacts.job_inputs import DetectorInputs, Job, resolve_inputs, strip_external_directories
from harness.artifacts.transform_inputs import resolve_transform_hashes
from harness.config.inference import Inference
from harness.data.stages import StageData
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.utils.filesystem import make_slug
from harness.utils.hashing import hash_json, hash_source


def create_job_directory(
    job: Job, data: StageData, inputs: DetectorInputs, parent: JobDirectory | None, runs: Path
) -> JobDirectory:
    """Return the directory under `runs` that is named after the identity key of `job`. It is not created."""
    config = job.training_config
    settings: dict[str, Any] = {
        "results_version": RESULTS_VERSION,
        "detector": job.spec.file.name,
        **get_detector_identity(job.spec.file, inputs),
        "size": job.inference.size,
        "recipe": config and select_non_defaults(config),
        "seed": job.seed,
        "train": config and data.train.content_hash,
        "val": config and data.val.content_hash,
        "parent": parent and parent.identity_key,
    }
    if inputs.checkpoint_digest:
        settings["checkpoint"] = inputs.checkpoint_digest
    if config and config.select == "f1" and job.inference != Inference(data.val.image_size):
        settings["inference"] = job.inference.to_dict()  # it selects the epoch
        if job.inference.mode == "resize":
            settings["inference"]["scored_size"] = data.val.image_size
    if transform_hashes := resolve_transform_hashes(config, runs / "cache"):
        settings["transforms"] = transform_hashes
    key = hash_json(settings)
    # `job.json` also lists the values that are defaults.
    settings |= {"options": inputs.options, "recipe": config and config.model_dump()}
    path = runs / "jobs" / f"{make_slug(job.spec.label)}-{make_slug(job.stage)}-seed{job.seed}-{key}"
    return JobDirectory(path, key, settings, key, inputs, job.inference)


def resolve_all_inputs(jobs: Iterable[Job], runs: Path) -> dict[DetectorSpec, DetectorInputs]:
    """Hash the inputs of each detector of `jobs`, with the trace cache under `runs`."""
    specs = dict.fromkeys(job.spec for job in jobs)
    return {spec: resolve_inputs(spec, runs / "cache") for spec in specs}


def select_non_defaults(config: BaseModel) -> dict[str, Any]:
    """Return the fields of `config` that differ from their defaults, so that a new field changes no key."""
    dumped = config.model_dump()
    return {
        name: select_non_defaults(value) if isinstance(value, BaseModel) else dumped[name]
        for name, value in config
        if value != type(config).model_fields[name].get_default(call_default_factory=True)
    }


def get_detector_identity(file: DetectorFile, inputs: DetectorInputs) -> dict[str, Any]:
    options = {name: value for name, value in inputs.options.items() if not file.is_default(name, value)}
    if file.is_shipped:
        return {"version": file.version, "options": options}
    dependencies = strip_external_directories(inputs.digests)
    return {"source": hash_source(file.source), "dependencies": dependencies, "options": options}
