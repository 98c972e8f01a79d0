"""The subprocess that runs one job for an executor: the parent's handle, the request file and the child.

The child's standard input is a control pipe. A byte on it requests a stop, and end of file means that the
parent has exited. The child has its own session, so Ctrl-C reaches only the run, which then stops its jobs.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import Any
from uuid import uuid4

from harness.artifacts.job_directory import JOB_FORMAT, RESULTS_VERSION, SCORING_VERSION
from harness.config.runtime import RuntimeConfig
from harness.data.cache import Cache
from harness.data.subset import Subset
from harness.errors import format_error
from harness.inference.namespace import list_user_import_paths
from harness.runner.task import JobStatus, Task
from harness.utils.filesystem import attach_filename_to_error, describe_disk_error
from harness.utils.hashing import hash_json, hash_source
from harness.utils.logging import logger
from harness.utils.signals import raise_on_sigterm

SAVE_TIMEOUT = 300  # seconds for a job to save a checkpoint before it is killed
POLL_INTERVAL = 0.2  # seconds
# Unlike multiprocessing, this does not execute the user's script again.
_ENTRY_POINT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {0}; {0}.main(*sys.argv[2:])"
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class JobRequest:
    """`import_paths` are the run's entries of `sys.path` that may hold the user's modules."""

    task: Task
    runtime: RuntimeConfig
    import_paths: list[str]


class _RequestPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Omit cached properties, which for a `Cache` hold every pixel."""
        if isinstance(value, Cache | Subset):
            return type(value), tuple(getattr(value, field.name) for field in fields(value))
        return NotImplemented


def write_request(task: Task, runtime: RuntimeConfig) -> Path:
    """Pickle a `JobRequest` under a unique name: a worker that finds it shares the run's file system."""
    path = task.runs.absolute() / "cache" / f".order-{uuid4().hex}"
    with attach_filename_to_error(path), path.open("wb") as file:
        _RequestPickler(file).dump(JobRequest(task, runtime, list_user_import_paths()))
    return path


def hash_harness() -> str:
    """Hash the Python version, the source files and the imported versions, which a notebook may outlive."""
    paths = sorted(set(_PACKAGE.rglob("*.py")) - set(_PACKAGE.glob("shipped/**/*.py")))
    sources = [hash_source(path.read_bytes()) for path in paths]
    return hash_json(sys.version_info[:2], RESULTS_VERSION, SCORING_VERSION, JOB_FORMAT, sources)


class JobProcess:
    """Start a child process that calls `run_request(*arguments)`.

    If this process exits first, the child has `orphan_timeout` seconds to save a checkpoint.
    """

    def __init__(self, arguments: list[str], environment: Mapping[str, str], orphan_timeout: float) -> None:
        import_paths = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
        command = [sys.executable, "-P", "-u", "-c", _ENTRY_POINT.format(__name__), import_paths]
        self._status_file = TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*command, str(orphan_timeout), *arguments],
            stdin=subprocess.PIPE,
            stdout=self._status_file,
            stderr=subprocess.PIPE,
            env={**environment, "PYTHONIOENCODING": "utf-8"},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._log_lines: deque[str] = deque()
        self._stop_deadline: float | None = None
        self._reader = Thread(target=self._read_stderr, daemon=True)
        self._reader.start()

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                self._log_lines.append(line.rstrip("\n"))

    def pop_log_lines(self) -> Iterator[str]:
        """Yield the lines that the child has printed since the last call."""
        while self._log_lines:
            yield self._log_lines.popleft()

    def request_stop(self) -> None:
        """Have the child save a checkpoint and exit. After `SAVE_TIMEOUT`, `poll` kills it."""
        assert self._process.stdin
        if self._stop_deadline is None:
            self._stop_deadline = time.monotonic() + SAVE_TIMEOUT
            with suppress(OSError):  # it has exited
                os.write(self._process.stdin.fileno(), b"\n")

    def poll(self) -> JobStatus | None:
        """Return the job's status, or None while the child is running."""
        if self._stop_deadline is not None and time.monotonic() > self._stop_deadline:
            self._process.kill()
        if (exit_code := self._process.poll()) is None:
            return None
        self._reader.join(5)  # a grandchild can keep the pipe open
        self._status_file.seek(0)
        with suppress(ValueError):
            return JobStatus(**json.load(self._status_file))
        cause = f"exited with status {exit_code}" if exit_code > 0 else f"was killed by signal {-exit_code}"
        return JobStatus("crashed", f"its process {cause if exit_code else 'was stopped'}")

    def close(self) -> None:
        """Release the pipes. A child that is still running behaves as if this process had exited."""
        assert self._process.stdin
        self._process.stdin.close()
        self._status_file.close()


def main(orphan_timeout: str, *arguments: str) -> None:
    """Run in the child: write the job's status to standard output, and all else to standard error."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # SIG_IGN would be inherited from the parent
    control_pipe, status_file = os.dup(0), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    Thread(target=_watch_parent, args=(control_pipe, float(orphan_timeout)), daemon=True).start()
    with status_file, suppress(KeyboardInterrupt), raise_on_sigterm():
        json.dump(asdict(run_request(*arguments)), status_file)


def _watch_parent(control_pipe: int, orphan_timeout: float) -> None:
    while os.read(control_pipe, 1):
        os.kill(os.getpid(), signal.SIGTERM)
    if orphan_timeout:
        for descriptor in (1, 2):  # a write to the parent's closed pipe would abort the checkpoint
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(orphan_timeout)
    if sys.platform != "win32":  # the job's own children may have inherited its lock
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def run_request(harness_hash: str, working_directory: str, request_path: str, worker_name: str) -> JobStatus:
    """Run the job in `request_path`, unless this process lacks the run's harness, files or device."""
    if harness_hash != hash_harness():
        return JobStatus(
            "rejected",
            "its version of the harness or of Python differs from the run's, or the harness has changed "
            "since the run began; install the same versions on both, and rerun the command",
        )
    for path in (Path(working_directory), Path(request_path)):
        if not path.exists():
            return JobStatus("rejected", f"it cannot access {path}; use a directory that all machines mount")
    os.chdir(working_directory)
    try:
        from harness.inference.device import choose_device

        import_module("harness.runner.job")  # a broken installation rejects the job instead of failing it
        request: JobRequest = pickle.loads(Path(request_path).read_bytes())
        device = choose_device(request.runtime.device)
    except Exception as error:
        return JobStatus("rejected", format_error(error))
    sys.path[:0] = request.import_paths
    try:
        with request.task.open_directory():
            logger.info(f"on {device} of {worker_name}")
            return request.task.run(request.runtime)
    except OSError as error:
        return JobStatus("disk_error", describe_disk_error(error, request.task.runs) or format_error(error))
