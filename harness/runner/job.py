"""Run one job on one device: build the detector, train it, evaluate it and save the results."""

import platform
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from harness.artifacts.job_directory import JobDirectory, stream_thumbnails
from harness.artifacts.job_inputs import check_inputs_unchanged, hash_used_files
from harness.artifacts.snapshot import Snapshot
from harness.artifacts.transform_inputs import load_transforms
from harness.config.evaluation import EvaluationConfig
from harness.config.runtime import RuntimeConfig
from harness.config.training import TrainingConfig
from harness.data.loader import create_batch_loader
from harness.data.sampling import count_epoch_samples
from harness.data.subset import Subset
from harness.detector import Detector, list_loss_inputs
from harness.inference.building import build_detector, build_from_checkpoint, is_trainable, restore_detector
from harness.inference.checkpoints import record_backbone_files, save_weights
from harness.inference.counting import ScoredMap, count_maps
from harness.inference.device import (
    choose_device,
    configure_process,
    describe_device,
    enable_deterministic_algorithms,
    is_strictly_deterministic,
    move_to_device,
    seed_everything,
)
from harness.inference.locations import format_path
from harness.inference.precision import enforce_float32
from harness.inference.predictor import Predictor, compute_loss, get_default_batch_size
from harness.inference.probe import create_probe_image, save_probe
from harness.inference.profiling import count_flops, measure_throughput
from harness.metrics.confusion import Counts
from harness.metrics.scores import compute_best_mean_f1
from harness.runner.task import Task
from harness.training.checkpoint import EpochMetrics, ExecutionMode
from harness.training.compilation import FallbackPolicy, scope_compilation, should_compile
from harness.training.memory import free_memory, report_out_of_memory
from harness.training.trackers import TrackedJob, Tracker
from harness.training.trainer import Trainer, select_best_epoch
from harness.utils.logging import format_duration, logger, report_progress

# One parameter of the previous detector, for as long as it has not been garbage-collected.
_previous_weights: WeakValueDictionary[str, object] = WeakValueDictionary()


def run_job(task: Task, runtime: RuntimeConfig) -> None:
    """Write whichever of the weights, confusion counts and thumbnails of `task` are missing.

    The caller holds the job's lock. Evaluation always uses the stored weights, so that it is reproducible.
    """
    job, job_directory, val = task.job, task.job_directory, task.data.threshold_val
    device = choose_device(runtime.device)
    detector: Detector | None = None
    counts_by_path: dict[Path, Counts] = {}  # avoids a second pass over the validation split

    if not job_directory.is_finished:
        job_directory.reset()
        transform_hashes = job_directory.settings.get("transforms", [])
        load_transforms(job.training_config, transform_hashes, job_directory.cache_directory)
        policy = FallbackPolicy(device, _is_compilation_due(task, runtime, device), runtime.deterministic)
        with _use_device(task, runtime, device):
            # Build and train, again from the last checkpoint if compilation or determinism is unsupported.
            while True:
                with policy.catch_unsupported():
                    summary, mode, snapshot = _create_weights(task, runtime, device, policy.compiled)
                    break

            # Select the threshold, and store the reference output.
            detector, val_counts = _load_detector(task, device, job_directory), None
            if val:
                maps = _predict_maps(task, detector, device, val)
                val_counts = count_maps(val, maps, task.evaluation_config)
                counts_by_path[job_directory.get_counts_path(val, task.evaluation_config)] = val_counts
            job_directory.save_threshold(val_counts)
            has_probe = save_probe(detector, job.inference.size, device, job_directory.path)
            snapshot.copy_used_files()
            description = snapshot.describe() | {"probe": has_probe}
        job_directory.mark_finished(summary | policy.describe_execution(mode), description)

    # Evaluate, and save the confusion counts and the thumbnails.
    if subsets := task.list_subsets_without_counts():
        with _use_device(task, runtime, device):
            detector = detector or _load_detector(task, device, job_directory)
            for subset in subsets:
                path = job_directory.get_counts_path(subset, task.evaluation_config)
                if (counts := counts_by_path.pop(path, None)) is None:
                    maps = _predict_maps(task, detector, device, subset)
                    counts = count_maps(subset, maps, task.evaluation_config)
                counts.save(path)
                if subset.content_hash == val.content_hash:
                    task.update_threshold()

    # Replace thumbnails that were deleted or corrupt.
    if subsets := task.list_subsets_without_thumbnails():
        logger.info("making maps for the gallery")
        try:
            with _use_device(task, runtime, device):
                detector = detector or _load_detector(task, device, job_directory)
                for subset in subsets:
                    deque(_predict_maps(task, detector, device, subset), maxlen=0)
        except Exception as error:  # the scores are valid without thumbnails
            logger.info(f"left out of the gallery: {job.spec.file.format_exception(error)}")


def _is_compilation_due(task: Task, runtime: RuntimeConfig, device: torch.device) -> bool:
    if not (config := task.job.training_config):
        return False
    sample_count = config.epochs * count_epoch_samples(task.data.train, config.samples_per_epoch)
    return should_compile(runtime, device, sample_count // config.micro_batch_size)


def _create_weights(
    task: Task, runtime: RuntimeConfig, device: torch.device, compiled: bool
) -> tuple[dict[str, Any], ExecutionMode, Snapshot]:
    """Build the detector, train it if the job does, and save its weights. Its memory is released on return.

    Return the entry `training` of `job.json`, the execution mode and the snapshot of the detector's code.
    """
    job, job_directory, file = task.job, task.job_directory, task.job.spec.file
    with record_backbone_files() as backbone_paths:
        detector = _load_detector(task, device, task.parent_directory)
    predictor, config = Predictor(detector, device), job.training_config if is_trainable(detector) else None

    # One batch reveals a wrong output shape now, and records the files that `forward` and `loss` read.
    images = predictor.convert_pixels(
        np.stack([create_probe_image(job.inference.size)] * _get_batch_size(task))
    )
    with file.record_accesses():
        predictor.predict_batch(images.clone(), "a synthetic batch")
        if config and not file.is_shipped:
            with torch.no_grad(), enforce_float32():
                compute_loss(detector.eval(), images.clone(), (images[:, :1] > 0.5).float())
    _record_dependencies(task)
    snapshot = Snapshot(job.spec, job_directory.inputs.path_values, backbone_paths, job_directory.path)

    summary: dict[str, Any] = {"epochs": 0, "chosen_epoch": None, "seconds": 0.0}
    mode = ExecutionMode(deterministic=is_strictly_deterministic())
    if config:
        history, mode = _train_detector(task, config, predictor, runtime, compiled)
        summary = _summarize_history(history, config)
    elif job.training_config:
        logger.info("has nothing to train")

    save_weights(detector, job_directory.weights_path)
    if not file.is_shipped:  # `restore_detector` compares its output with this probe
        save_probe(detector, job.inference.size, device, job_directory.path)
    defaults = {name: default for name, (_, default) in file.get_option_types().items()}
    names = [name for name in ("backbone", "pretrained") if isinstance(defaults.get(name), str | bool)]
    summary |= {
        "defaults": {name: defaults[name] for name in names},
        "parameters": sum(parameter.numel() for parameter in detector.parameters()),
        "flops": count_flops(detector, images[:1], keep_activations=bool(job.training_config)),
        "images_per_second": float(f"{measure_throughput(detector, images):.3g}"),
        "device": describe_device(device, config.precision if config else "fp32"),
        "versions": {"python": platform.python_version(), "torch": version("torch"), "timm": version("timm")},
    }
    return summary, mode, snapshot


def _train_detector(
    task: Task, config: TrainingConfig, predictor: Predictor, runtime: RuntimeConfig, compiled: bool
) -> tuple[list[EpochMetrics], ExecutionMode]:
    job, data, detector, inference = task.job, task.data, predictor.detector, task.job.inference
    input_names = list_loss_inputs(type(detector), has_padding=config.has_padding)
    create_loader = partial(
        create_batch_loader,
        predictor.device,
        config=config,
        size=inference.size,
        input_names=input_names,
        workers=runtime.workers,
    )
    train_loader, val_loader = (
        create_loader(data.train, config.batch),
        create_loader(data.val, config.micro_batch_size),
    )

    def compute_val_f1() -> float:
        maps = predictor.predict_subset(data.val, inference, config.micro_batch_size)
        return compute_best_mean_f1(
            count_maps(data.val, maps, inference.adapt_evaluation(EvaluationConfig()))
        )

    if compiled:
        logger.info("compiling, so the first step is slow")
    with scope_compilation(compiled):
        trainer = Trainer(detector, config, job.seed, train_loader, val_loader, compute_val_f1, compiled)
        return trainer.run(task.job_directory.path, _create_tracker(task, runtime))


def _create_tracker(task: Task, runtime: RuntimeConfig) -> Tracker | None:
    if not runtime.trackers:
        return None
    job, job_directory = task.job, task.job_directory
    group = f"{job.spec.label}, {job.stage}"
    return Tracker(runtime.trackers, TrackedJob(job_directory.path, task.runs, group, job_directory.settings))


def _get_batch_size(task: Task) -> int:
    """Return the batch size of evaluation: that of a training pass, which is known to fit."""
    job = task.job
    if config := job.last_training_config:
        return config.micro_batch_size
    return 1 if job.inference.mode == "native" else get_default_batch_size(job.inference.size)


def _summarize_history(history: list[EpochMetrics], training_config: TrainingConfig) -> dict[str, Any]:
    best = select_best_epoch(history, training_config.select)
    seconds = round(sum(metrics.seconds for metrics in history), 1)
    logger.info(f"trained in {format_duration(seconds)}; kept epoch {best.epoch}, val F1 {best.val_f1:.3f}")
    curves = {
        name: [float(f"{getattr(metrics, name):.4g}") for metrics in history]
        for name in ("train_loss", "val_loss", "val_f1")
    }
    return {"epochs": len(history), "chosen_epoch": best.epoch, "seconds": seconds, "history": curves}


def _load_detector(task: Task, device: torch.device, weights_directory: JobDirectory | None) -> Detector:
    """Build the detector on `device`, with the weights in `weights_directory` or else its initial ones."""
    job, move = task.job, partial(move_to_device, device=device)
    if device.type != "cpu" or _previous_weights:  # garbage collection is slow
        free_memory(device)
    with report_out_of_memory(job, device, building=True):
        if weights_directory:
            detector = restore_detector(job.spec, job.seed, weights_directory.verify_weights(), move)
        elif job.spec.checkpoint:
            detector = move(build_from_checkpoint(job.spec, job.seed))
        else:
            detector = move(build_detector(job.spec, job.seed))
    _previous_weights["first"] = next(detector.parameters(), detector)
    check_inputs_unchanged(job.spec, task.job_directory.inputs, task.job_directory.cache_directory)
    return detector


def _predict_maps(
    task: Task, detector: Detector, device: torch.device, subset: Subset
) -> Iterator[ScoredMap]:
    """Return the outputs for `subset`. For a test set, consuming them also writes the thumbnails."""
    seed_everything(task.job.seed, "scoring")
    maps = Predictor(detector, device).predict_subset(subset, task.job.inference, _get_batch_size(task))
    maps = report_progress(maps, len(subset), "scoring")
    if any(subset.content_hash == test_set.images.content_hash for test_set in task.data.tests.values()):
        return stream_thumbnails(subset, maps, task.job_directory.get_thumbnails_path(subset))
    return maps


@contextmanager
def _use_device(task: Task, runtime: RuntimeConfig, device: torch.device) -> Iterator[None]:
    """Configure torch, explain out-of-memory errors, and record the files that the detector reads."""
    with enable_deterministic_algorithms(strict=False) if runtime.deterministic else nullcontext():
        configure_process(device)  # initializes CUDA, so it must follow the setting of the cuBLAS workspace
        with report_out_of_memory(task.job, device), task.job.spec.file.record_accesses(calls=False):
            try:
                yield
            finally:
                _record_dependencies(task)


def _record_dependencies(task: Task) -> None:
    """Store the digests of the files that the job has used and that its key does not cover."""
    file, job_directory, inputs = task.job.spec.file, task.job_directory, task.job_directory.inputs
    if not file.is_shipped:
        digests = hash_used_files(file, inputs.path_values, job_directory.cache_directory)
        digests = dict.fromkeys(map(format_path, file.namespace.log.list_absent_paths()), "") | digests
        new_names = digests.keys() - inputs.digests.keys()
        job_directory.record_dependencies({name: digests[name] for name in new_names})
