"""Run jobs on an existing Dask cluster, for `--scheduler`.

A job is submitted only when a worker is idle, since Dask would queue it at a busy one. The worker runs it in
a `JobProcess`: a worker's own threads receive no signals, and it may start no multiprocessing children.
"""

import logging
import os
import platform
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from threading import Lock
from typing import Any
from uuid import uuid4

from distributed import Client, get_worker
from distributed.core import Status
from distributed.utils import silence_logging_cmgr

from harness.artifacts.usage_locks import create_usage_lock
from harness.config.runtime import RuntimeConfig
from harness.errors import HarnessError
from harness.runner.executors import Executor, Submission
from harness.runner.job_process import POLL_INTERVAL, JobProcess, write_request
from harness.runner.task import JobStatus, Task
from harness.utils.locks import ALLOW_LOCAL_LOCKS, LocalLockError, allows_local_locks, is_locked
from harness.utils.logging import logger

_RESPONSE_TIMEOUT = 10  # seconds
_DASK_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_")
_RUN_VARIABLES = (*_DASK_VARIABLES, ALLOW_LOCAL_LOCKS)  # a job takes these from the run, not from its worker
_DEVICE_LOCK = Lock()  # one job per worker, however many threads it has and however many runs use it


class DaskExecutor(Executor[Any]):
    """The workers of the scheduler at `address`. They may join and leave at any time."""

    def __init__(self, address: str, runtime: RuntimeConfig) -> None:
        super().__init__()
        self.address, self.log_topic = address, f"harness-{uuid4().hex}"
        # With no device, a worker with a broken driver would mix float32 seeds with the others' bf16 ones.
        self.runtime = replace(runtime, scheduler=None, device=runtime.device or "cuda")
        self.workers: dict[str, dict[str, Any]] = {}  # as of the last `poll`
        self.checked_workers: set[str] = set()
        self.is_waiting = False
        self.log_lines: deque[str] = deque()
        try:  # Dask's own configuration supplies any TLS keys
            client: Any = Client(address, timeout=_RESPONSE_TIMEOUT, set_as_default=False)  # type: ignore[no-untyped-call]
        except Exception as error:  # another kind of server may listen there
            raise HarnessError(
                f"no Dask scheduler responds at {address} ({str(error) or type(error).__name__}); "
                "check the address, and that the scheduler is running"
            ) from error
        self.client = client
        client.subscribe_topic(self.log_topic, lambda event: self.log_lines.append(event[1]))

    def list_idle_workers(self) -> list[str]:
        for worker in self.workers.keys() - self.checked_workers:
            self._check_worker(worker)
        workers = sorted(self.workers, key=lambda worker: str(self.workers[worker]["name"]))
        available = [
            worker
            for worker in self._select_available(workers)
            if worker in self.checked_workers and self.workers[worker]["status"] == "running"
        ]
        tasks_by_worker = self._call_client(Client.processing) if available else {}  # of any client
        idle_workers = [worker for worker in available if not tasks_by_worker.get(worker)]
        was_waiting, self.is_waiting = self.is_waiting, not idle_workers and not self.submissions
        if self.is_waiting and not was_waiting:
            logger.info(f"waiting for an idle worker at {self.address}")
        return idle_workers

    def submit(self, task: Task, worker: str) -> None:
        request_path = write_request(task, self.runtime)
        future = self.client.submit(
            run_on_worker,
            [self.harness_hash, str(Path.cwd()), str(request_path)],
            {name: os.environ[name] for name in _RUN_VARIABLES if os.environ.get(name)},
            self.log_topic,
            key=f"{task.job_directory.path.name}-{uuid4().hex}",
            workers=[worker],
        )
        self.submissions[task] = Submission(worker, request_path, future)

    def poll(self) -> dict[Task, JobStatus]:
        # `Client.scheduler_info` would return cached data for a scheduler that is gone.
        identity = self._call_client(lambda client: client.sync(client.scheduler.identity, n_workers=-1))
        self.workers = identity["workers"]
        statuses = {task: status for task in self.submissions if (status := self._get_status(task))}
        self._flush_log_lines()
        for task, status in statuses.items():
            self._release_submission(task, status)
        return statuses

    def shutdown(self) -> None:
        try:
            super().shutdown()
        finally:
            self._flush_log_lines()
            with silence_logging_cmgr(logging.CRITICAL):  # a client that is reconnecting logs a traceback
                self.client.close()

    def _stop_jobs(self) -> None:
        futures = [submission.handle for submission in self.submissions.values()]
        keys = [future.key for future in futures]
        with suppress(HarnessError):  # workers that lose their scheduler stop their own jobs
            self._call_client(lambda client: client.cancel(futures))
            while any(
                self._call_client(lambda client: client.run(has_task, keys, on_error="ignore")).values()
            ):
                time.sleep(POLL_INTERVAL)

    def _close_handle(self, handle: Any) -> None:
        handle.release()

    def _get_status(self, task: Task) -> JobStatus | None:
        future = self.submissions[task].handle
        if future.status == "finished":
            with suppress(TimeoutError):  # its worker has just died, as the next `poll` will find
                return JobStatus(**future.result(_RESPONSE_TIMEOUT))
        if self.submissions[task].worker not in self.workers:
            return JobStatus("crashed", "its worker died")
        if future.status == "cancelled":
            return JobStatus("crashed", "the scheduler cancelled it")
        if future.status == "error":
            error = future.exception()
            return JobStatus("rejected", f"{type(error).__name__}: {error}")
        return None

    def _check_worker(self, worker: str) -> None:
        """Check that `worker` shares the run's locks, and can unpickle tasks: a failure would crash it."""
        lock_path = None if allows_local_locks() else str(create_usage_lock([]))  # it must find this held
        try:
            reason = self.client.run(find_locking_error, lock_path, workers=[worker])[worker]
        except OSError:  # it has just died
            return
        except Exception as error:
            reason = f"{error}; install this release of forgery-harness[dask] there"
        self.checked_workers.add(worker)
        if reason:
            self._exclude_worker(worker, reason)

    def _call_client(self, request: Callable[[Any], Any]) -> Any:
        with suppress(OSError):
            if self.client.status == "running":
                return request(self.client)
        raise HarnessError(
            f"lost the connection to the scheduler at {self.address}; rerun the command to resume the jobs"
        )

    def _flush_log_lines(self) -> None:
        while self.log_lines:
            logger.info(self.log_lines.popleft())


def run_on_worker(arguments: list[str], run_variables: dict[str, str], log_topic: str) -> dict[str, str]:
    """Run a `JobProcess` on this worker, publish its output to `log_topic`, and return its status fields."""
    worker: Any = get_worker()
    arguments = [*arguments, f"worker {worker.name} on {platform.node()}"]
    environment = {name: value for name, value in os.environ.items() if name not in _RUN_VARIABLES}
    environment |= {"OMP_NUM_THREADS": str(worker.state.nthreads)} | run_variables
    with _DEVICE_LOCK:
        if _should_stop(worker):
            return asdict(JobStatus("crashed", "its worker was closing"))
        with closing(JobProcess(arguments, environment, orphan_timeout=0)) as process:
            while True:
                status = process.poll()
                for line in process.pop_log_lines():
                    worker.log_event(log_topic, line)
                if status:
                    return asdict(status)
                if _should_stop(worker):
                    process.request_stop()
                time.sleep(POLL_INTERVAL)


def has_task(keys: list[str], dask_worker: Any) -> bool:
    """Return whether this worker has a task with one of `keys`. A cancelled task stays until it returns."""
    return any(key in dask_worker.state.tasks for key in keys)


def find_locking_error(lock_path: str | None) -> str | None:
    """Return an error message if this worker is not excluded from `lock_path`, which the run holds.

    A path that this machine does not see is left to the job's process, which names the unshared directory.
    """
    try:
        if lock_path and Path(lock_path).exists() and not is_locked(Path(lock_path)):
            raise LocalLockError(lock_path, f"{platform.node()} acquired it while the run held it")
    except OSError as error:  # raised to the client, it would be taken for a lost connection
        return str(error)
    return None


def _should_stop(worker: Any) -> bool:
    """Return whether `worker` is closing or its current task is cancelled, as when the run has exited."""
    task = worker.state.tasks.get(worker.get_current_task())
    is_closing = worker.status in (Status.closing, Status.closing_gracefully, Status.closed)
    return task is None or task.state == "cancelled" or is_closing
