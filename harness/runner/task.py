"""The state of one job on disk: its lock, its log and the work that it still needs. Imports no torch."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import Timeout

from harness.artifacts.job_directory import JobDirectory, invalidate_if_parent_changed
from harness.artifacts.job_inputs import Job
from harness.config.evaluation import EvaluationConfig
from harness.config.runtime import RuntimeConfig
from harness.data.stages import StageData
from harness.data.subset import Subset
from harness.utils.filesystem import describe_disk_error
from harness.utils.locks import create_file_lock
from harness.utils.logging import logger, redirect_job_log

LOCK_WAIT_MESSAGE = "waiting for another run that holds this job's lock"


class JobLockedError(Exception):
    """Another process holds the job's lock."""


@dataclass(frozen=True)
class JobStatus:
    """The result of one attempt at a job.

    `pending`: it needs a device, and was given none. `rejected`: the worker cannot run jobs.
    `crashed`: its process or its worker exited without reporting a status.
    """

    kind: Literal["done", "failed", "pending", "rejected", "disk_error", "crashed"]
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Task:
    """A job with everything needed to run it. Neither the protocol nor the detector's file is read again.

    `data` has the job's own training and validation sets, and `evaluation_config` its own resolution.
    Of the rows that share a directory but not their inference, only the first has `saves_threshold`.
    """

    job: Job
    title: str
    job_directory: JobDirectory
    parent_directory: JobDirectory | None
    data: StageData
    evaluation_config: EvaluationConfig
    runs: Path
    saves_threshold: bool

    @property
    def needs_scores(self) -> bool:
        return not self.job_directory.is_finished or bool(self.list_subsets_without_counts())

    @property
    def is_pending(self) -> bool:
        return self.needs_scores or bool(self.list_subsets_without_thumbnails())

    def list_subsets_without_counts(self) -> list[Subset]:
        """Return the subsets to evaluate. A stage without tests needs counts only for its threshold."""
        if not self.data.evaluation_subsets and self.job_directory.threshold_file.exists():
            return []
        return [
            subset
            for subset in (self.data.threshold_val, *self.data.evaluation_subsets.values())
            if subset and not self.job_directory.get_counts_path(subset, self.evaluation_config).exists()
        ]

    def list_subsets_without_thumbnails(self) -> list[Subset]:
        subsets = [test_set.images for test_set in self.data.tests.values()]
        return [subset for subset in subsets if not self.job_directory.get_thumbnails_path(subset).exists()]

    def update_threshold(self) -> None:
        if self.saves_threshold:
            self.job_directory.update_threshold(self.data.threshold_val, self.evaluation_config)

    @contextmanager
    def acquire_lock(self, *, blocking: bool = True) -> Iterator[None]:
        """Hold the job's lock. Unless `blocking`, raise `JobLockedError` if another process holds it."""
        lock = create_file_lock(self.job_directory.path.with_name(f".{self.job_directory.key}.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if not blocking:
                raise JobLockedError from None
            logger.info(LOCK_WAIT_MESSAGE)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def redirect_log(self) -> Iterator[None]:
        """Prefix the messages logged in this block with the job's title, and append them to its log."""
        self.job_directory.path.mkdir(parents=True, exist_ok=True)
        with redirect_job_log(self.title, self.job_directory.log_path):
            yield

    @contextmanager
    def open_directory(self, *, blocking: bool = True) -> Iterator[None]:
        """Redirect the log, hold the lock, and remove the temporary files of a killed run."""
        with self.redirect_log(), self.acquire_lock(blocking=blocking):
            self.job_directory.remove_temporary_files()
            yield

    def run(self, runtime: RuntimeConfig | None) -> JobStatus:
        """Do the job's remaining work, inside `open_directory` and after its parent has a status.

        With `runtime=None`, return `pending` instead of using a device. A disk error is raised, since every
        later job would fail in the same way; any other error gives `failed`.
        """
        job, job_directory = self.job, self.job_directory
        if job.parent and self.parent_directory and not self.parent_directory.is_finished:
            return self.report_failure(f"stage '{job.parent.stage}' failed before it")
        try:
            if self.parent_directory and job.training_config:
                invalidate_if_parent_changed(job_directory, self.parent_directory, self.runs)
            is_pending = self.is_pending
            if is_pending and runtime is None:
                return JobStatus("pending")
            if job.training_config and job_directory.is_finished:
                logger.info("already trained")
            if is_pending and runtime:
                from harness.runner.job import run_job  # imports torch

                run_job(self, runtime)
                job_directory.list_corrupt_files()  # caches digests, so that the next run reads no large file
            self.update_threshold()
        except Exception as error:
            if describe_disk_error(error, self.runs):
                raise
            logger.debug(traceback.format_exc())
            return self.report_failure(job.spec.file.format_exception(error))
        return JobStatus("done")

    def report_failure(self, reason: str) -> JobStatus:
        logger.info(f"FAILED: {reason} (see {self.job_directory.log_path})")
        return JobStatus("failed", reason)
