"""Build a detector: for training, from stored weights, or only to trace what it uses."""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from harness.config.yaml_loader import Node
from harness.detector import Detector
from harness.errors import HarnessError
from harness.inference.checkpoints import load_weights, skip_pretrained_weights
from harness.inference.device import seed_everything
from harness.inference.locations import make_absolute
from harness.inference.predictor import Predictor, compute_loss
from harness.inference.probe import PROBE_FILENAME, find_probe_mismatch
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.inference.released import locate_checkpoint
from harness.inference.state_dicts import NON_FINITE, load_checkpoint


def prepare_builder(file: DetectorFile, options: Node) -> Callable[[], Detector]:
    """Import the detector and validate its options. The returned function builds an instance."""
    arguments = file.validate_options(options)
    return partial(file.call_recorded, lambda: file.load_class()(**arguments))


def build_detector(spec: DetectorSpec, seed: int) -> Detector:
    """Build the detector with its initial weights, which may be downloaded."""
    build = prepare_builder(spec.file, spec.options)
    seed_everything(seed, "initialisation")
    return build()


def restore_detector(
    spec: DetectorSpec, seed: int, weights: Path, transfer_to_device: Callable[[Detector], Detector]
) -> Detector:
    """Build the detector with the stored `weights`, and without fetching the pretrained ones they replace.

    A user's detector may hold pretrained values outside its `state_dict`, as in a frozen teacher or a
    derived constant. Such a detector is built again with them.
    """

    def build_and_load() -> Detector:
        detector = build_detector(spec, seed)
        load_weights(detector, weights)
        return transfer_to_device(detector)

    is_shipped = spec.file.is_shipped
    prepare_builder(spec.file, spec.options)  # what the file loads at import is outside any `state_dict`
    with suppress(*() if is_shipped else (Exception,)):
        with skip_pretrained_weights() as skipped:
            detector = build_and_load()
        if is_shipped or _is_fully_restored(detector, skipped.parameters, weights.parent):
            return detector
        del detector
    return build_and_load()


def build_from_checkpoint(spec: DetectorSpec, seed: int) -> Detector:
    """Build the detector with the weights of its row's checkpoint.

    A shipped detector's pretrained weights are fetched only if the checkpoint does not replace them all.
    """
    path = locate_checkpoint(spec)
    if spec.file.is_shipped:
        with skip_pretrained_weights() as skipped:
            detector = build_detector(spec, seed)
        parameters = [tensor for reference in skipped.parameters if (tensor := reference()) is not None]
        for parameter in parameters:
            parameter.detach().fill_(torch.nan)  # so that `convert_state_dict` cannot pass it off as loaded
        try:
            load_checkpoint(detector, path)
            return detector
        except HarnessError as error:
            if NON_FINITE not in str(error):
                raise
        del detector, parameters
    load_checkpoint(detector := build_detector(spec, seed), path)
    return detector


def is_trainable(detector: Detector) -> bool:
    return any(parameter.requires_grad for parameter in detector.parameters())


def check_training_free(spec: DetectorSpec) -> None:
    """Raise HarnessError if the detector has trainable parameters, whose initial values mean nothing."""
    if not is_trainable(_build_for_trace(spec)):
        return
    hint = "give it a checkpoint"
    if spec.file.released:
        hint += ", such as 'released' for the authors' weights"
    elif not spec.file.is_shipped:
        hint += ", or call requires_grad_(False) on it if it loads its own weights"
    raise HarnessError(f"it has trainable parameters, but no checkpoint and no stage that trains it; {hint}")


def _is_fully_restored(
    detector: Detector, skipped_parameters: list[weakref.ref[torch.Tensor]], job_directory: Path
) -> bool:
    if not skipped_parameters:
        return True
    gc.collect()  # the layers that the detector discarded
    restored_ids = set(map(id, detector.parameters()))
    if any(
        (tensor := reference()) is not None and id(tensor) not in restored_ids
        for reference in skipped_parameters
    ):
        return False
    device = next(detector.parameters(), torch.empty(0)).device
    has_probe = (job_directory / PROBE_FILENAME).exists()
    return has_probe and not find_probe_mismatch(Predictor(detector, device), job_directory)


def trace_build(spec: DetectorSpec) -> bool:
    """Import and build a user's detector, so that its access log is filled. Return whether that succeeded.

    A failed build is left for its jobs to report, so that other detectors still run. A missing module raises.
    """
    file = spec.file
    prepare_builder(spec.file, spec.options)
    try:
        _build_for_trace(spec)
        if file.namespace.log.written_paths:  # it may have filled a cache, which later builds read instead
            file.reset_namespace()
            _build_for_trace(spec)
    except ModuleNotFoundError as error:
        raise HarnessError(f"{file.path} cannot be built: {file.format_exception(error)}") from error
    except Exception:
        return False
    return True


def _build_for_trace(spec: DetectorSpec) -> Detector:
    """Build without pretrained weights if the detector allows it, since none are needed here."""
    file, build = spec.file, prepare_builder(spec.file, spec.options)
    with torch.random.fork_rng([]):
        with suppress(Exception):
            with skip_pretrained_weights() as skipped:
                detector = build()
            for path in skipped.files:
                file.namespace.log.add_input_file(make_absolute(path))
            return detector
        return build()


def trace_first_run(spec: DetectorSpec, image_size: int) -> None:
    """Add what `forward` and `loss` use to the access log, as far as they run on the CPU."""
    images, masks = torch.rand(2, 3, image_size, image_size), torch.zeros(2, 1, image_size, image_size)
    masks[..., : image_size // 2] = 1
    with suppress(Exception):
        detector = _build_for_trace(spec)
        with spec.file.record_accesses(), torch.no_grad():
            Predictor(detector, images.device).run_forward(images)
            if is_trainable(detector):
                compute_loss(detector.train(), images, masks)
