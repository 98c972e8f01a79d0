"""`harness run`: train, evaluate and publish a plan."""

from collections.abc import Iterator
from pathlib import Path
from threading import Lock

from harness.artifacts.record import LEADERBOARDS, Record
from harness.artifacts.usage_locks import (
    RUNS,
    block_new_usage_locks,
    delete_stale_usage_locks,
    scope_usage_locks,
)
from harness.config.catalog import validate_output_directories
from harness.config.runtime import RuntimeConfig
from harness.reporting.gallery import GallerySection, PredictionFiles, write_gallery
from harness.runner.execution import Run, execute_plan
from harness.runner.plan import Plan
from harness.utils.filesystem import remove_partial_files
from harness.utils.logging import logger
from harness.workflows.publishing import publish_run

_EXECUTION_LOCK = Lock()  # threads share the global random number generators


@scope_usage_locks()
def run_plan(
    plan: Plan, data_root: Path, runtime: RuntimeConfig, *, skip_missing: bool
) -> tuple[Record, Path, list[str]]:
    """Run and publish `plan`. Return the record, the page's path and a message for each failed job."""
    validate_output_directories(data_root, LEADERBOARDS)
    for directory in (RUNS, LEADERBOARDS):
        remove_partial_files(directory)
    with _EXECUTION_LOCK:
        run = execute_plan(plan, data_root, runtime, skip_missing=skip_missing)
    with block_new_usage_locks():
        delete_stale_usage_locks()
    record, page_path = publish_run(run)
    for outcome in run.outcomes.values():
        outcome.job_directory.unpublished_marker.unlink(missing_ok=True)
    if gallery_path := write_run_gallery(run, page_path.stem):
        logger.info(f"Gallery: {gallery_path}")
    failures = [f"  {job}: {outcome.failure}" for job, outcome in run.outcomes.items() if outcome.failure]
    return record, page_path, failures


def write_run_gallery(run: Run, name: str) -> Path | None:
    """Write `runs/galleries/NAME/` for the first seed. Return its page, or None if no job has thumbnails."""
    sections = list(_create_gallery_sections(run))
    return write_gallery(run.data.runs / "galleries", name, run.plan.title, run.plan.protocol, sections)


def _create_gallery_sections(run: Run) -> Iterator[GallerySection]:
    protocol = run.plan.protocol
    for stage, stage_data in run.data.stages.items():
        val = stage_data.threshold_val
        for dataset, test_set in stage_data.tests.items():
            predictions = [
                PredictionFiles(
                    label=job.spec.label,
                    job_key=outcome.job_directory.key,
                    test_counts=outcome.job_directory.get_counts_path(test_set.images, protocol.score),
                    validation_counts=outcome.job_directory.get_counts_path(val, protocol.score)
                    if val
                    else None,
                    thumbnails=thumbnails,
                )
                for job, outcome in run.outcomes.items()
                if (job.stage, job.seed) == (stage, protocol.seeds[0])
                and not outcome.failure
                and (thumbnails := outcome.job_directory.get_thumbnails_path(test_set.images)).exists()
            ]
            labels = {files.label for files in predictions}
            absent_labels = [spec.label for spec in run.plan.specs if spec.label not in labels]
            title = protocol.data[dataset].title or run.data.datasets[dataset].dataset_index.title
            title += f", stage {stage}" if len(run.data.stages) > 1 else ""
            yield GallerySection(title, test_set.images, predictions, [*absent_labels, *run.external_scores])
