"""Jobs on a Dask cluster of real processes on 127.0.0.1, and the documented cluster commands."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch

import harness as api
from harness.config.runtime import RuntimeConfig
from harness.runner import dask_executor, executors
from tests.runner.test_executors import (
    block_jobs_during,
    get_statuses,
    has_exited,
    read_weights,
    wait_for_blocked_jobs,
    wait_until,
)
from tests.support import add_detector

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def scheduler():
    """The address of a cluster of one worker with two threads, in another working directory."""
    program = (
        "import sys\nfrom distributed import LocalCluster\n"
        "with LocalCluster(n_workers=1, threads_per_worker=2, host='127.0.0.1', dashboard_address=None,\n"
        "    scheduler_kwargs={'dashboard_address': '127.0.0.1:0'}, memory_limit=0) as cluster:\n"
        "    print(cluster.scheduler_address, flush=True)\n    sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        yield process.stdout.readline().strip()


def test_sigterm_stops_the_only_job_of_a_worker_with_a_checkpoint(run, scheduler, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    processes = []

    def terminate_run():
        processes.extend(wait_for_blocked_jobs(1))
        try:
            environment = processes[0].environ()
            assert processes[0].parent().children() == processes
            assert environment["OMP_NUM_THREADS"] == "2" and "MKL_NUM_THREADS" not in environment
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: has_exited(processes[0]))

    with block_jobs_during(terminate_run):
        stderr = run("--scheduler", scheduler, "--seeds", "0,1", status=143).stderr
        assert has_exited(processes[0])
    assert "stopping the jobs" in stderr and "seed 1" not in stderr
    assert "resuming in epoch 2, after step 2 of 3" in run().stderr


def test_job_dies_with_its_worker_and_resumes_on_the_next(run, scheduler):
    def kill_worker():
        (process,) = wait_for_blocked_jobs(1)
        process.parent().kill()
        wait_until(lambda: has_exited(process))

    with block_jobs_during(kill_worker):
        stderr = run("--scheduler", scheduler).stderr
    assert stderr.count("its worker died") == stderr.count("resuming after epoch 1") == 1
    assert not list(Path("runs/cache").glob(".order-*"))


def test_job_that_kills_its_process_and_then_its_worker_fails(run, scheduler, monkeypatch):
    monkeypatch.setattr(executors, "MAX_CRASHES", 2)
    add_detector("crashing", "images[:, :1]")
    with Path("detectors/crashing.py").open("a") as file:
        file.write(
            f"import os, pathlib\nif os.getpid() != {os.getpid()}:\n"
            "    pid = os.getppid() if os.path.exists('once') else os.getpid()\n"
            "    pathlib.Path('once').touch()\n    os.kill(pid, 9)\n    __import__('time').sleep(600)\n"
        )
    result = run("--scheduler", scheduler, "--detector", "crashing", status=1)
    assert "its process was killed by signal 9; it resumes" in result.stderr
    assert "FAILED: crashed 2 times in a row" in result.stderr and "its worker died" in result.stderr
    assert get_statuses(result.record) == {"main": "failed"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the worker has a GPU")
def test_worker_does_not_fall_back_on_its_cpu(project, scheduler):
    with pytest.raises(api.HarnessError, match=r"no worker can run the jobs:\s+.*'cuda'"):
        api.run("study.yaml", scheduler=scheduler)


def test_check_trains_on_the_cluster_and_leaves_nothing(run, harness, scheduler):
    run()
    result = harness("check", "study.yaml", "--scheduler", scheduler, "--device", "cpu")
    assert "on cpu of" in result.stderr and not list(Path().rglob("harness-check-*"))


def test_worker_with_another_harness_trains_nothing(project, scheduler, monkeypatch):
    monkeypatch.setattr("harness.runner.job_process.RESULTS_VERSION", -1)
    with pytest.raises(api.HarnessError, match=r"no worker can run the jobs:\n.*differs from the run's"):
        api.run("study.yaml", scheduler=scheduler, device="cpu")
    assert not list(Path("runs/jobs").glob("*/*"))


def test_worker_that_does_not_share_locks_is_excluded_unless_allowed(project, scheduler, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # the worker no longer sees this process's locks
    with pytest.raises(api.HarnessError, match=r"no worker can run the jobs:\n.*while the run held it"):
        api.run("study.yaml", scheduler=scheduler, device="cpu")
    assert not list(Path("runs/jobs").glob("*/*.safetensors"))
    monkeypatch.setenv("HARNESS_ALLOW_LOCAL_LOCKS", "1")
    api.run("study.yaml", scheduler=scheduler, device="cpu")
    assert len(read_weights()) == 1


@pytest.mark.parametrize("address", ["", ":8786", "inproc://a:1", "127.0.0.1:99999"])
def test_incomplete_or_invalid_address_is_rejected(address):
    with pytest.raises(api.HarnessError, match="not a scheduler address"):
        RuntimeConfig(scheduler=address)


def test_unreachable_scheduler_is_reported(run, monkeypatch):
    monkeypatch.setattr(dask_executor, "_RESPONSE_TIMEOUT", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no Dask scheduler responds at {address}" in run("--scheduler", address, status=2).stderr
    assert not Path("runs/cache").exists()


def test_documented_dask_commands_serve_http_on_loopback(monkeypatch):
    text = "".join(path.read_text(encoding="utf-8") for path in DOCS.rglob("*.md"))
    commands = re.findall(r"(?m)^(?:\S+=\S+ )?dask (?:scheduler|worker) .*", text)
    assert commands and all("--dashboard-address 127.0.0.1:0" in command for command in commands)
    (example,) = (block for block in re.findall(r"(?s)```python\n(.*?)```", text) if "SLURMCluster" in block)
    monkeypatch.setitem(sys.modules, "dask_jobqueue", jobqueue := MagicMock())
    with patch("harness.run"):
        exec(example, {})
    options = jobqueue.SLURMCluster.call_args.kwargs
    assert options["scheduler_options"]["dashboard_address"] == "127.0.0.1:0"
    assert "--dashboard-address 127.0.0.1:0" in " ".join(options["worker_extra_args"])
