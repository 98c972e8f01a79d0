"""What `harness predict` runs: a finished job, a checkpoint, or a training-free detector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from harness.artifacts.job_inputs import resolve_inputs
from harness.artifacts.job_key import get_detector_identity
from harness.artifacts.trained_job import TrainedJob, read_job
from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.catalog import DETECTORS, is_shipped_detector, normalize_name
from harness.config.inference import Inference, InferenceConfig
from harness.config.training import TrainingConfig
from harness.config.validation import validate_node
from harness.errors import HarnessError
from harness.metrics.confusion import FIXED_THRESHOLD
from harness.runner.rows import RowRequest, describe_row_inference, get_section
from harness.utils.hashing import hash_json

if TYPE_CHECKING:
    from harness.detector import Detector


@dataclass(frozen=True)
class PredictionSource:
    """`key` identifies the weights and `inference`. The summary and the origin are phrases for messages."""

    name: str
    key: str
    detector: str
    inference: Inference
    inference_summary: str
    threshold: float
    threshold_origin: str
    load_detector: "Callable[[str | None], Detector]"
    seed: int = 0
    batch_size: int | None = None
    job: TrainedJob | None = None


def resolve_source(request: RowRequest) -> PredictionSource:
    """Without a checkpoint, `request.detector` names a job if there is one, and else a detector."""
    if request.checkpoint or request.options or DETECTORS.is_path(request.detector):
        return _resolve_detector(request)
    try:
        job = read_job(request.detector)
    except HarnessError as error:
        path = DETECTORS.list_entries().get(normalize_name(request.detector))
        # If several jobs match a user's detector, running it bare would drop their options and thresholds.
        if not path or (
            not is_shipped_detector(path) and any(RUNS.glob(f"jobs/{request.detector}*/job.json"))
        ):
            raise
        try:
            return _resolve_detector(request)
        except HarnessError as detector_error:
            raise HarnessError(f"{error}\nAs a detector, {detector_error}") from error
    return _resolve_job(job, request)


def _resolve_job(job: TrainedJob, request: RowRequest) -> PredictionSource:
    def load_detector(device: str | None) -> "Detector":
        from harness.workflows.loading import load_trained_detector

        return load_trained_detector(job, device)

    if request.size not in (None, job.size):
        raise HarnessError(f"--size {request.size}: {job.path.name} was trained at {job.size}; omit --size")
    settings, key = job.job_directory.settings, job.job_directory.key
    inference, origin = job.inference, "from the validation split" if job.is_validated else "the default"
    config = validate_node(InferenceConfig, get_section(request.to_node(), "inference"))
    if config.mode not in (None, inference.mode):
        inference, origin = config.resolve(inference), f"{origin} in '{inference.mode}' mode"
    name = job.path.name
    if inference != Inference(job.size):
        name, key = f"{name}-{inference.mode}", hash_json(key, inference.to_dict())
    stored = settings["recipe"]
    batch_size = TrainingConfig.model_validate(stored).micro_batch_size if stored else None
    summary = inference.format_summary()
    source = PredictionSource(
        name, key, job.detector, inference, summary, job.threshold, origin, load_detector
    )
    return replace(source, seed=settings["seed"], batch_size=batch_size, job=job)


def _resolve_detector(request: RowRequest) -> PredictionSource:
    from harness.inference.building import build_detector, build_from_checkpoint
    from harness.inference.device import choose_device, move_to_device
    from harness.runner.execution import check_row
    from harness.workflows.loading import use_seed

    def load_detector(device: str | None) -> "Detector":
        with use_seed(0, "initialisation"):
            detector = (build_from_checkpoint if spec.checkpoint else build_detector)(spec, 0)
        return move_to_device(detector, choose_device(device))

    spec, inference = request.resolve()
    acquire_usage_lock(RUNS / "cache")
    with use_seed(0, "initialisation"):
        inputs = resolve_inputs(spec, RUNS / "cache")
        check_row(spec, inference.size, is_trained=False)
    identity = get_detector_identity(spec.file, inputs)
    key = hash_json(spec.file.name, identity, inputs.checkpoint_digest, inference.to_dict())
    name, summary = spec.file.name, describe_row_inference(spec, inference)
    return PredictionSource(
        f"{name}-{key}", key, name, inference, summary, FIXED_THRESHOLD, "the default", load_detector
    )
