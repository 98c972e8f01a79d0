"""Create a new detector, or load the trained detector of a finished job."""

import json
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.artifacts.snapshot import (
    SNAPSHOT_DIRECTORY,
    SNAPSHOT_FILE_KEY,
    AliasFinder,
    hash_shared_sources,
    load_snapshot,
)
from harness.artifacts.trained_job import TrainedJob
from harness.config.catalog import DETECTORS
from harness.config.yaml_loader import Node
from harness.detector import Detector
from harness.errors import HarnessError
from harness.inference.building import prepare_builder
from harness.inference.checkpoints import load_weights, skip_pretrained_weights
from harness.inference.device import choose_device, move_to_device, seed_everything
from harness.inference.namespace import Namespace
from harness.inference.predictor import Predictor
from harness.inference.probe import find_probe_mismatch
from harness.inference.registry import DetectorFile
from harness.utils.hashing import hash_file

_RETRAIN_HINT = "or delete the job directory and run its protocol again"


def create_untrained_detector(name_or_path: str | Path, options: dict[str, Any]) -> Detector:
    """Build an untrained detector, with `options` validated as in a protocol."""
    file = DetectorFile(DETECTORS.find_path(os.path.expanduser(name_or_path)))  # noqa: PTH111
    try:
        json_options = json.loads(json.dumps(options, default=os.fspath))
    except TypeError as error:
        raise HarnessError(
            f"{file.name} options: values must be numbers, strings, paths, booleans, None, "
            f"or lists or dicts of those ({error})"
        ) from error
    if not Namespace.get_recording():
        file.namespace.shares_caller_modules = True
    detector = prepare_builder(file, Node.from_python(json_options, "create_detector"))()
    file.namespace.deactivate(keep_import_paths=True)  # `forward` may import more
    return detector


def load_trained_detector(job: TrainedJob, device_name: str | None) -> Detector:
    """Build the detector from the snapshot of `job`, load its weights, and check it against the probe."""
    device, root, file = choose_device(device_name), job.path / SNAPSHOT_DIRECTORY, None
    try:
        _check_snapshot(root, job.snapshot_metadata)
        file, finder = load_snapshot(root, job.snapshot_metadata)
        with use_seed(job.job_directory.settings["seed"], "initialisation"), skip_pretrained_weights():
            try:
                with _enter_snapshot(file, finder, _create_working_directory(job)):
                    detector = _restore_detector(job, file, device)
            except (FileNotFoundError, HarnessError) as error:
                if not isinstance(error.__cause__ or error, FileNotFoundError):
                    raise
                with _enter_snapshot(file, finder, Path.cwd()):  # the job has no copy of a hidden file
                    detector = _restore_detector(job, file, device)
            if (
                "working_directory" in job.snapshot_metadata
            ):  # `forward` may open a relative path in every pass
                with _enter_snapshot(file, finder, Path.cwd()):
                    Predictor(detector, device).predict_image(np.zeros((job.size, job.size, 3), np.uint8))
        _check_external_reads(job, file)
    except Exception as error:
        raise HarnessError(
            f"cannot load {job.path}: {file.format_exception(error) if file else error}"
        ) from error
    vars(detector)["trained_job"] = job
    return detector


@contextmanager
def use_seed(seed: int, purpose: str) -> Iterator[None]:
    """Seed the generators with `seed` and `purpose`. On exit, restore the caller's states."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        seed_everything(seed, purpose)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _resolve_snapshot_paths(value: Any, root: Path) -> Any:
    """Replace each reference to a copy in the JSON `value` by its path under `root`."""
    if isinstance(value, dict):
        if value.keys() == {SNAPSHOT_FILE_KEY}:
            return str(root / value[SNAPSHOT_FILE_KEY])
        return {key: _resolve_snapshot_paths(element, root) for key, element in value.items()}
    return [_resolve_snapshot_paths(element, root) for element in value] if isinstance(value, list) else value


def _check_snapshot(root: Path, manifest: dict[str, Any]) -> None:
    for name, digest in manifest["digests"].items():
        if not (root / name).is_file() or hash_file(root / name) != digest:
            raise HarnessError(
                f"{SNAPSHOT_DIRECTORY}/{name} is missing or modified; restore it, {_RETRAIN_HINT}"
            )


def _restore_detector(job: TrainedJob, file: DetectorFile, device: torch.device) -> Detector:
    file.load_class()
    seed_everything(
        job.job_directory.settings["seed"], "initialisation"
    )  # importing may consume random numbers
    options = _resolve_snapshot_paths(job.snapshot_metadata["options"], job.path / SNAPSHOT_DIRECTORY)
    detector = prepare_builder(file, Node.from_python(options, "job.json"))()
    load_weights(detector, job.job_directory.verify_weights())
    move_to_device(detector, device).eval()
    _check_output_unchanged(job, detector, device)
    return detector


def _create_working_directory(job: TrainedJob) -> Path:
    """Return the snapshot's working directory, from which relative paths lead to the copies."""
    if name := job.snapshot_metadata.get("working_directory"):
        with suppress(OSError):  # a read-only job has the directory if it holds any file
            (directory := job.path / SNAPSHOT_DIRECTORY / name).mkdir(parents=True, exist_ok=True)
            return Path(directory)
    return Path.cwd()


@contextmanager
def _enter_snapshot(file: DetectorFile, finder: AliasFinder, working_directory: Path) -> Iterator[None]:
    """Record the block, with the snapshot's modules temporarily replacing the caller's."""
    sys.meta_path.insert(0, finder)
    try:
        with chdir(working_directory), file.record_accesses():
            yield
    finally:
        sys.meta_path.remove(finder)
        file.namespace.deactivate()


def _check_external_reads(job: TrainedJob, file: DetectorFile) -> None:
    """Raise HarnessError if the detector has read a file outside its job that it was not trained with."""
    if "uncopied_digests" not in job.snapshot_metadata:  # job format 2, or a shipped detector
        return
    known_digests, log = (
        {*job.snapshot_metadata["digests"].values(), *job.snapshot_metadata["uncopied_digests"]},
        file.namespace.log,
    )
    for path in (*log.sources, *log.list_input_files()):
        if path.is_file() and not path.is_relative_to(job.path) and hash_file(path) not in known_digests:
            raise HarnessError(
                f"the detector reads {path}, which differs from the file used in training; "
                f"restore it (the job's copies are under {SNAPSHOT_DIRECTORY}/), {_RETRAIN_HINT}"
            )


def _check_output_unchanged(job: TrainedJob, detector: Detector, device: torch.device) -> None:
    """Detect changes in `harness.nn` and the libraries, which the snapshot does not include."""
    changes = [
        f"{name} ({job.versions[name]} in training, now {version(name)})"
        for name in ("torch", "timm")
        if job.versions[name].partition("+")[0] != version(name).partition("+")[0]
    ]
    if job.snapshot_metadata["shared_code"] != hash_shared_sources():
        changes.insert(0, f"harness.nn (trained with forgery-harness {job.snapshot_metadata['harness']})")
    summary = f"changed since it was trained: {', '.join(changes)}"
    has_probe = job.snapshot_metadata["probe"]
    if has_probe and (mismatch := find_probe_mismatch(Predictor(detector, device), job.path)):
        cause = (
            f"{summary}; install what it was trained with, or train it again"
            if changes
            else "its weights were replaced, or it depends on state outside its state_dict and job directory"
        )
        raise HarnessError(f"its probe output differs from the stored logits ({mismatch}); {cause}")
    if changes:
        outcome = "Its probe output is unchanged" if has_probe else "Its output may differ"
        warnings.warn(f"{job.path.name}: {summary}. {outcome}.", stacklevel=5)
