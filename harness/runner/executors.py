"""Run jobs in parallel: the scheduler, the interface of an executor, and the executor for local devices."""

import os
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.artifacts.job_inputs import Job
from harness.config.runtime import RuntimeConfig
from harness.errors import HarnessError
from harness.runner.job_process import POLL_INTERVAL, SAVE_TIMEOUT, JobProcess, hash_harness, write_request
from harness.runner.preparation import PreparedData
from harness.runner.results import Outcome, load_outcome
from harness.runner.task import LOCK_WAIT_MESSAGE, JobLockedError, JobStatus, Task
from harness.utils.logging import logger
from harness.utils.signals import DeferredInterrupt, defer_interrupts

MAX_CRASHES = 3  # of one job, with no new epoch between them
_LOCK_RELEASE_TIMEOUT = 10  # seconds for which the process of a crashed job may still hold its lock


def resolve_devices(runtime: RuntimeConfig) -> list[str]:
    """Return the validated devices of `runtime`. `all` is every CUDA device, or else the default device."""
    import torch

    from harness.inference.device import choose_device

    if not runtime.is_multi_device:
        return [str(choose_device(runtime.device))]
    cuda_devices: list[str | None] = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [str(choose_device(name)) for name in runtime.device_names or cuda_devices or [None]]


def validate_runtime(runtime: RuntimeConfig) -> None:
    """Raise HarnessError if the scheduler or the device list of `runtime` cannot be used."""
    if runtime.scheduler or runtime.is_multi_device:
        create_executor(runtime).shutdown()


@dataclass(frozen=True)
class Submission[Handle]:
    worker: str
    request_path: Path
    handle: Handle


class Executor[Handle](ABC):
    """Workers that each run one job at a time. A `Handle` is a running job's process or future."""

    def __init__(self) -> None:
        self.harness_hash = hash_harness()
        self.submissions: dict[Task, Submission[Handle]] = {}
        self.worker_errors: dict[str, str] = {}

    @abstractmethod
    def list_idle_workers(self) -> list[str]:
        """Return the workers that can start a job now."""

    @abstractmethod
    def submit(self, task: Task, worker: str) -> None:
        """Start `task` on the idle `worker`, and add it to `submissions`."""

    @abstractmethod
    def poll(self) -> dict[Task, JobStatus]:
        """Log the jobs' output, and return the jobs that have ended since the last call."""

    @abstractmethod
    def _stop_jobs(self) -> None:
        """Stop the running jobs, and return once each has saved a checkpoint and exited."""

    @abstractmethod
    def _close_handle(self, handle: Handle) -> None: ...

    def shutdown(self) -> None:
        """Stop the running jobs and release their resources. A second Ctrl-C does not wait for them."""
        try:
            if self.submissions:
                logger.info("stopping the jobs, which save a checkpoint")
                self._stop_jobs()
        finally:
            for task in list(self.submissions):
                self._release_submission(task, JobStatus("pending"))

    def _release_submission(self, task: Task, status: JobStatus) -> None:
        submission = self.submissions.pop(task)
        submission.request_path.unlink(missing_ok=True)
        self._close_handle(submission.handle)
        if status.kind == "rejected":
            self._exclude_worker(submission.worker, status.reason)

    def _exclude_worker(self, worker: str, reason: str) -> None:
        self.worker_errors[worker] = reason
        logger.info(f"worker {worker} is excluded: {reason}")

    def _select_available(self, workers: Collection[str]) -> list[str]:
        """Return the `workers` that are neither excluded nor busy. Raise HarnessError if all are excluded."""
        if workers and all(worker in self.worker_errors for worker in workers):
            reasons = dict.fromkeys(self.worker_errors[worker] for worker in workers)
            raise HarnessError("\n  ".join(["no worker can run the jobs:", *reasons]))
        busy_workers = {submission.worker for submission in self.submissions.values()}
        return [worker for worker in workers if worker not in busy_workers | self.worker_errors.keys()]


class SubprocessExecutor(Executor[JobProcess]):
    """One worker for each device of `runtime`. The jobs divide torch's threads equally."""

    def __init__(self, runtime: RuntimeConfig) -> None:
        import torch

        super().__init__()
        devices = resolve_devices(runtime)
        self.runtimes = {str(index): replace(runtime, device=device) for index, device in enumerate(devices)}
        self.thread_count = max(1, torch.get_num_threads() // len(devices))

    def list_idle_workers(self) -> list[str]:
        return self._select_available(self.runtimes)

    def submit(self, task: Task, worker: str) -> None:
        request_path = write_request(task, self.runtimes[worker])
        arguments = [self.harness_hash, str(Path.cwd()), str(request_path), f"local worker {worker}"]
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(self.thread_count)}
        process = JobProcess(arguments, os.environ | threads, orphan_timeout=SAVE_TIMEOUT)
        self.submissions[task] = Submission(worker, request_path, process)

    def poll(self) -> dict[Task, JobStatus]:
        statuses = {}
        for task, submission in list(self.submissions.items()):
            status = submission.handle.poll()
            for line in submission.handle.pop_log_lines():
                logger.info(line)
            if status:
                self._release_submission(task, status)
                statuses[task] = status
        return statuses

    def _stop_jobs(self) -> None:
        for submission in self.submissions.values():
            submission.handle.request_stop()
        while self.submissions:
            time.sleep(POLL_INTERVAL)
            self.poll()

    def _close_handle(self, handle: JobProcess) -> None:
        handle.close()


def create_executor(runtime: RuntimeConfig) -> Executor[Any]:
    """Return the executor for `runtime`. Only one with a scheduler imports Dask."""
    if not runtime.scheduler:
        return SubprocessExecutor(runtime)
    if not find_spec("distributed"):
        raise HarnessError("--scheduler needs Dask; install it with: pip install 'forgery-harness[dask]'")
    from harness.runner.dask_executor import DaskExecutor

    return DaskExecutor(runtime.scheduler, runtime)


class JobScheduler:
    """Run `tasks` in dependency order, and resubmit those that crash.

    Each job is first attempted in this process with no device, so only a pending one takes a worker.
    """

    def __init__(self, data: PreparedData, tasks: list[Task], runtime: RuntimeConfig) -> None:
        self.data, self.tasks, self.runtime = data, tasks, runtime
        self.graph = _build_graph(tasks)
        self.executor: Executor[Any] | None = None  # created for the first pending job
        self.exit_stack = ExitStack()
        self.ready: dict[Task, JobStatus | None] = {}  # with the status from a worker, if one has run it
        self.queued: set[Task] = set()
        self.outcomes: dict[Job, Outcome] = {}
        self.logged_waits: set[Task] = set()
        self.crash_counts: Counter[Task] = Counter()
        self.history_lengths: Counter[Task] = Counter()
        self.lock_deadlines: dict[Task, float] = {}

    def run(self) -> dict[Job, Outcome]:
        """Return each job's outcome. On SIGINT or SIGTERM, the running jobs first save a checkpoint."""
        with defer_interrupts() as stop, self.exit_stack:
            while self.graph.is_active():
                self.ready |= dict.fromkeys(self.graph.get_ready())
                completed_count = len(self.outcomes)
                for task in filter(self.ready.__contains__, self.tasks):
                    stop.raise_if_requested()
                    self._complete_or_enqueue(task)
                stop.raise_if_requested()
                # The children of a completed job join the queue before an idle worker is given a job.
                if len(self.outcomes) == completed_count and not self._poll_and_submit(stop):
                    time.sleep(POLL_INTERVAL)
        return {task.job: self.outcomes[task.job] for task in self.tasks}

    def _complete_or_enqueue(self, task: Task) -> None:
        try:
            with task.open_directory(blocking=False):
                status = self.ready.pop(task) or task.run(None)
                if status.kind == "pending":
                    self.queued.add(task)
                    return
                self.outcomes[task.job] = load_outcome(self.data, task, status)
        except JobLockedError:
            if task not in self.logged_waits and time.monotonic() > self.lock_deadlines.get(task, 0):
                self.logged_waits.add(task)
                with task.redirect_log():
                    logger.info(LOCK_WAIT_MESSAGE)
        else:
            self.graph.done(task)

    def _poll_and_submit(self, stop: DeferredInterrupt) -> bool:
        """Handle the jobs that have ended, and return whether any has. If none has, submit queued jobs."""
        if self.executor is None and self.queued:
            with stop.raise_immediately():  # connecting can be slow, and there is nothing to save yet
                self.executor = create_executor(self.runtime)
                self.exit_stack.callback(self.executor.shutdown)
        if self.executor is None or not (self.queued or self.executor.submissions):
            return False
        statuses = self.executor.poll()
        for task, status in statuses.items():
            match status.kind:
                case "rejected":
                    self.queued.add(task)
                case "disk_error":
                    raise HarnessError(status.reason)
                case "crashed":
                    self.ready[task] = self._handle_crash(task, status.reason)
                case _:
                    self.ready[task] = status
        if self.queued and not statuses:
            queue = [task for task in self.tasks if task in self.queued]
            for task, worker in zip(queue, self.executor.list_idle_workers(), strict=False):
                self.queued.remove(task)
                self.executor.submit(task, worker)
        return bool(statuses)

    def _handle_crash(self, task: Task, reason: str) -> JobStatus | None:
        """Return None to retry `task`, or else its final status. A new epoch resets its crash count."""
        with suppress(FileNotFoundError):
            history_length = (task.job_directory.path / "history.csv").read_bytes().count(b"\n")
            if history_length > self.history_lengths[task]:
                self.history_lengths[task], self.crash_counts[task] = history_length, 0
        self.crash_counts[task] += 1
        self.lock_deadlines[task] = time.monotonic() + _LOCK_RELEASE_TIMEOUT
        with task.redirect_log():
            if self.crash_counts[task] < MAX_CRASHES:
                logger.info(f"{reason}; it resumes from its last checkpoint")
                return None
            reason = f"crashed {MAX_CRASHES} times in a row, possibly out of memory; the last time, {reason}"
            if task.needs_scores:
                return task.report_failure(reason)
            logger.info(f"left out of the gallery: {reason}")
            return JobStatus("done")


def _build_graph(tasks: list[Task]) -> TopologicalSorter[Task]:
    """Order each job after its parent, and after any earlier job with the same directory."""
    graph: TopologicalSorter[Task] = TopologicalSorter()
    tasks_by_job = {task.job: task for task in tasks}
    last_tasks_by_key: dict[str, Task] = {}
    for task in tasks:
        parent = tasks_by_job[task.job.parent] if task.job.parent else None
        graph.add(task, *filter(None, [parent, last_tasks_by_key.get(task.job_directory.key)]))
        last_tasks_by_key[task.job_directory.key] = task
    graph.prepare()
    return graph
