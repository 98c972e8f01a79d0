"""Execute a plan: prepare its data, run its pending jobs, and collect their scores."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.artifacts.job_directory import reserve_job_directories
from harness.artifacts.job_inputs import DetectorInputs, Job
from harness.artifacts.job_key import resolve_all_inputs
from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.runtime import RuntimeConfig
from harness.errors import HarnessError, map_collecting_errors
from harness.inference.registry import DetectorSpec
from harness.inference.transform_file import prepare_transforms
from harness.runner.executors import JobScheduler, resolve_devices, validate_runtime
from harness.runner.job_index import resolve_job_directories
from harness.runner.plan import Plan
from harness.runner.preparation import PreparedData, prepare_data
from harness.runner.results import Outcome, Scores, compute_baseline_scores, load_outcome
from harness.runner.task import Task
from harness.utils.filesystem import write_text
from harness.utils.hashing import hash_json, hash_source
from harness.utils.logging import logger


@dataclass(frozen=True)
class Run:
    """The scores of a plan's jobs, and by row label those of trivial baselines and external predictions."""

    data: PreparedData
    outcomes: dict[Job, Outcome]
    baseline_scores: dict[str, Scores]
    external_scores: dict[str, Scores] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return self.data.plan


def execute_plan(
    plan: Plan, data_root: Path, runtime: RuntimeConfig, *, skip_missing: bool = False, runs: Path = RUNS
) -> Run:
    """Run the pending jobs of `plan` under `runs`, and return all scores. A finished plan imports no torch.

    With `skip_missing`, whatever needs a dataset that is not under `data_root` is skipped.
    """
    # A first run is certain to have work, so it validates its devices before the slow decoding.
    if plan.jobs and not any(runs.glob("jobs/*/job.json")):
        validate_runtime(runtime)
    inputs: dict[DetectorSpec, DetectorInputs] = {}
    checked_jobs: list[Job] = []

    def check_before_decoding(jobs: list[Job]) -> None:
        """Check the settings that no earlier run has, which are likely to be pending."""
        inputs.update(resolve_all_inputs(jobs, runs))
        markers = {job: _get_check_marker(job, inputs[job.spec], runs) for job in jobs}
        checked_jobs.extend(job for job in jobs if not markers[job].exists())
        check_detectors(checked_jobs)
        for job in checked_jobs:
            write_text(markers[job], "")

    data = prepare_data(plan, data_root, check_before_decoding, skip_missing=skip_missing, runs=runs)
    return execute_tasks(data, create_tasks(data, inputs), runtime, checked_jobs)


def execute_tasks(
    data: PreparedData, tasks: list[Task], runtime: RuntimeConfig, checked_jobs: Container[Job]
) -> Run:
    """Run those of `tasks` that are pending. `checked_jobs` have passed `check_detectors` already."""
    _quarantine_corrupt_files(tasks)
    if pending_count := sum(task.is_pending for task in tasks):
        check_detectors([task.job for task in tasks if task.needs_scores and task.job not in checked_jobs])
        if not runtime.scheduler:
            runtime = replace(runtime, device=",".join(resolve_devices(runtime)))
        logger.info(f"{pending_count} of {len(tasks)} jobs to run, on {runtime.scheduler or runtime.device}")
    acquire_usage_lock(*(data.runs / name for name in runtime.trackers))
    if runtime.deterministic:
        _log_nondeterministic_jobs(tasks)

    outcomes: dict[Job, Outcome] = {}
    if runtime.is_multi_device or runtime.scheduler:
        outcomes = JobScheduler(data, tasks, runtime).run()
    else:
        for task in tasks:
            with task.open_directory():
                outcomes[task.job] = load_outcome(data, task, task.run(runtime))
    return Run(data, outcomes, compute_baseline_scores(data))


def _get_check_marker(job: Job, inputs: DetectorInputs, runs: Path) -> Path:
    config = job.training_config and job.training_config.model_dump()
    key = hash_json(
        hash_source(job.spec.file.source),
        inputs.options,
        inputs.checkpoint_digest,
        job.inference.size,
        config,
        bool(job.last_training_config),  # if not, the detector must need no training
    )
    return runs / "cache" / "checked" / key


def check_detectors(jobs: list[Job]) -> None:
    """Check each row of `jobs` once, without data, and raise all errors together."""

    def check_detector(spec: DetectorSpec) -> None:
        row_jobs = [job for job in jobs if job.spec is spec]
        is_trained = all(job.last_training_config for job in row_jobs)
        check_row(spec, row_jobs[0].inference.size, is_trained=is_trained)
        if spec.checkpoint:
            from harness.inference.building import build_from_checkpoint

            with _locate_error(spec):
                build_from_checkpoint(spec, row_jobs[0].seed)
        optimizers = [job.training_config.optimizer for job in row_jobs if job.training_config]
        if optimizers := [config for config in optimizers if config.depends_on_detector]:
            from harness.training.optimizer import check_detector_optimizers

            with _locate_error(spec):
                check_detector_optimizers(spec, optimizers)

    map_collecting_errors(dict.fromkeys(job.spec for job in jobs), check_detector)
    prepare_transforms(*(job.training_config for job in jobs))


def check_row(spec: DetectorSpec, image_size: int, *, is_trained: bool) -> None:
    """Check the row's options and requested inputs, and that it will have weights if it needs any."""
    from harness.data.batch import needs_jpeg_data
    from harness.data.jpeg import import_jpeglib
    from harness.detector import list_forward_inputs, list_loss_inputs
    from harness.inference.building import check_training_free

    file, options = spec.file, spec.file.validate_options(spec.options)
    with _locate_error(spec):
        detector_class = file.load_class()
        file.call_recorded(lambda: detector_class.check(image_size, **options))
        if needs_jpeg_data([*list_forward_inputs(detector_class), *list_loss_inputs(detector_class)]):
            import_jpeglib()
        if not is_trained and not spec.checkpoint:
            check_training_free(spec)


@contextmanager
def _locate_error(spec: DetectorSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise HarnessError(
            f"{spec.options.location}: {spec.label}: {spec.file.format_exception(error)}"
        ) from error


def create_tasks(data: PreparedData, inputs: dict[DetectorSpec, DetectorInputs] | None = None) -> list[Task]:
    """Return a task for each job of the plan, with its directory protected from `harness clean`."""
    jobs = data.plan.jobs
    directories = resolve_job_directories(jobs, data.stages, data.runs, inputs)
    reserve_job_directories(directories.values())
    tasks, first_jobs = [], {directories[job].key: job for job in reversed(jobs)}
    for number, job in enumerate(jobs, 1):
        stage_data = data.stages[job.stage].select_training_data(job.last_training_config)
        title, evaluation_config = (
            f"[{number}/{len(jobs)}] {job}",
            job.inference.adapt_evaluation(data.plan.protocol.score),
        )
        parent = directories[job.parent] if job.parent else None
        saves_threshold = job.inference == first_jobs[directories[job].key].inference
        tasks.append(
            Task(
                job,
                title,
                directories[job],
                parent,
                stage_data,
                evaluation_config,
                data.runs,
                saves_threshold,
            )
        )
    return tasks


def _quarantine_corrupt_files(tasks: list[Task]) -> None:
    """Make the jobs with corrupt files pending. Weights and `job.json` are renamed instead of deleted."""
    for task in {task.job_directory.key: task for task in tasks}.values():
        if task.job_directory.list_corrupt_files():
            with task.acquire_lock():
                for path in task.job_directory.list_corrupt_files():  # another run may have fixed them
                    logger.info(f"{path} is corrupt and will be recomputed")
                    if path.suffix == ".npz":
                        path.unlink()
                    else:
                        path.replace(f"{path}.damaged")
                    if path.name == "job.json":
                        task.job_directory.weights_path.replace(f"{task.job_directory.weights_path}.kept")


def _log_nondeterministic_jobs(tasks: list[Task]) -> None:
    for task in tasks:
        job_directory = task.job_directory
        is_reused = task.job.training_config and job_directory.is_finished
        if is_reused and not job_directory.read_training_summary().get("deterministic"):
            logger.info(
                f"{task.job} is reused, though its training was not deterministic; "
                f"to train it again, remove {job_directory.path.name} with 'harness clean'"
            )
