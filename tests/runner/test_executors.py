"""Jobs on several local devices: real subprocesses, and the scheduler with a stub executor."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from harness.config.runtime import RuntimeConfig
from harness.runner import executors
from harness.runner.execution import create_tasks
from harness.runner.job_process import hash_harness, run_request, write_request
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from harness.runner.task import JobStatus
from tests.support import TINY, list_job_directories, replace_in_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

BLOCKING_LOSS = """
    steps = 0

    def loss(self, images, masks):
        import os, pathlib, signal, time, torch
        from harness.training import checkpoint
        self.steps += self.training
        if os.path.exists("block"):
            checkpoint._MAX_SAVE_TIME_FRACTION = 1  # so that even the shortest epoch is saved
            if self.steps == 5:
                signals, handler = [], signal.getsignal(signal.SIGTERM)
                signal.signal(signal.SIGTERM, lambda *event: signals.append(event) or handler(*event))
                pathlib.Path(f"blocked-{os.getpid()}").write_text(str(torch.get_num_threads()))
                while os.path.exists("block") and not signals:
                    time.sleep(0.05)
        return super().loss(images, masks)
"""
STAGES = """\
  other: {train_on: mine, test_on: [mine], train: {epochs: 4}}
  tuned: {from: main, train_on: mine, test_on: [mine], train: {epochs: 1}}
  tested: {from: other, test_on: [mine], attacks: [jpeg 50]}
"""
TIMINGS = {"date", "seconds", "images_per_second"}


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_blocked_jobs(count):
    """Return `count` processes, once they are blocked in the second step of their second epoch."""
    wait_until(lambda: sum(bool(path.read_text()) for path in Path().glob("blocked-*")) >= count)
    return [psutil.Process(int(path.name.removeprefix("blocked-"))) for path in Path().glob("blocked-*")]


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def remove_timings(value):
    if isinstance(value, dict):
        return {key: remove_timings(child) for key, child in value.items() if key not in TIMINGS}
    return list(map(remove_timings, value)) if isinstance(value, list) else value


def read_weights():
    return {job.name: (job / "weights.safetensors").read_bytes() for job in list_job_directories()}


def get_statuses(record):
    return {job["stage"]: job["status"] for job in record["jobs"]}


def create_first_task():
    return create_tasks(prepare_data(make_plan("study.yaml"), Path("data")))[0]


def run_in_process(request_path, working_directory=None):
    return run_request(hash_harness(), str(working_directory or Path.cwd()), str(request_path), "a worker")


@contextmanager
def block_jobs_during(action):
    """Call `action` in a thread, since only the main thread gets signals. The jobs unblock when it ends."""
    Path("detectors/tiny.py").write_text(TINY + BLOCKING_LOSS)
    Path("block").touch()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(action)
        future.add_done_callback(lambda _: Path("block").unlink())
        yield
        future.result()


@pytest.fixture
def stages(project):
    Path("study.yaml").write_text(Path("study.yaml").read_text() + STAGES)


@pytest.fixture
def single_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def test_parallel_run_with_a_killed_job_equals_a_serial_run(run, stages, single_thread, monkeypatch):
    Path("detectors/tiny.py").write_text(TINY + BLOCKING_LOSS)
    serial_record, serial_weights = run().record, read_weights()
    for directory in ("runs", "leaderboards"):
        shutil.rmtree(directory)
    monkeypatch.setitem(sys.modules, "distributed", None)
    environment, processes = dict(os.environ), []

    def edit_files_and_kill_job():
        processes.extend(wait_for_blocked_jobs(2))
        assert {path.read_text() for path in Path().glob("blocked-*")} == {"1"}
        assert not any(process.net_connections() for process in processes)
        replace_in_file("detectors/tiny.py", "Dropout(0.1)", "Dropout(0.5)")
        replace_in_file("study.yaml", "lr: 3e-2", "lr: 1e-2")
        processes[0].kill()
        wait_until(lambda: has_exited(processes[0]))

    with block_jobs_during(edit_files_and_kill_job):
        result = run(device="cpu,cpu")
    assert remove_timings(result.record) == remove_timings(serial_record)
    assert read_weights() == serial_weights and len(serial_weights) == 3
    assert result.stderr.count("killed by signal 9") == result.stderr.count("resuming after epoch 1") == 1
    assert "tiny, tuned, seed 0: epoch 1/1" in result.stderr
    assert dict(os.environ) == environment and not list(Path("runs/cache").glob(".order-*"))
    assert all(map(has_exited, processes))


def test_sigterm_stops_the_jobs_with_a_checkpoint(run, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    processes = []

    def terminate_run():
        processes.extend(wait_for_blocked_jobs(1))
        try:
            assert processes[0].environ()["OMP_NUM_THREADS"] == "2"
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: has_exited(processes[0]))

    with block_jobs_during(terminate_run):
        assert "stopping the jobs" in run(device="cpu,cpu", status=143).stderr
        assert has_exited(processes[0])
    assert "resuming in epoch 2, after step 2 of 3" in run().stderr


def test_job_of_a_killed_run_saves_a_checkpoint_and_exits(run):
    Path("detectors/tiny.py").write_text(TINY + BLOCKING_LOSS)
    Path("block").touch()
    command = [sys.executable, "-m", "harness", "run", "study.yaml", "--device", "cpu,cpu"]
    with subprocess.Popen(command) as run_process:
        try:
            (job_process,) = wait_for_blocked_jobs(1)
        finally:
            run_process.kill()
    wait_until(lambda: has_exited(job_process))
    Path("block").unlink()
    assert "resuming in epoch 2, after step 2 of 3" in run().stderr


def test_finished_protocol_imports_neither_torch_nor_dask(run, stages):
    run()
    program = (
        "import sys; from harness.cli import main\n"
        "for option in ('--device=all', '--device=cuda:0,cuda:1', '--scheduler=127.0.0.1:1'):\n"
        "    assert not main(['run', 'study.yaml', option], standalone_mode=False)\n"
        "assert not {'torch', 'dask', 'distributed'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def task(project):
    """A job whose detector imports a module of the user's."""
    Path("cluster_width.py").write_text("WIDTH = 4\n")
    replace_in_file("detectors/tiny.py", "from torch import nn", "import cluster_width\nfrom torch import nn")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        yield create_first_task()
    sys.modules.pop("cluster_width", None)


def test_job_finds_the_users_modules_from_another_directory(task, project, monkeypatch):
    request_path = write_request(task, RuntimeConfig("cpu"))
    sys.path.remove(str(project))
    del sys.modules["cluster_width"]
    monkeypatch.chdir("images")
    assert run_in_process(request_path, project) == JobStatus("done")
    assert not task.is_pending


def test_request_keeps_the_sampling_weights(project):
    overrides = [
        "data.other={images: images, masks: masks, split: {train: 0.5, val: 0.5, by: image}}",
        "stages.main.train_on={mine: 3, other: 1}",
    ]
    (task,) = create_tasks(prepare_data(make_plan("study.yaml", overrides), Path("data")))
    train = pickle.loads(write_request(task, RuntimeConfig("cpu")).read_bytes()).task.data.train
    assert [float(weight) for _, weight in train.mixture] == [0.75, 0.25]
    assert train.content_hash == task.job_directory.settings["train"]


def test_module_edited_after_submission_fails_the_job(task):
    request_path = write_request(task, RuntimeConfig("cpu"))
    Path("cluster_width.py").write_text("WIDTH = 5\n")
    status = run_in_process(request_path)
    assert status.kind == "failed" and "has changed since the run began" in status.reason
    assert not list(Path("runs/jobs").glob("*/*.safetensors"))


def test_worker_without_the_runs_files_or_device_rejects_the_job(task):
    request_path = write_request(task, RuntimeConfig("cuda:99"))
    for status, message in [
        (run_in_process(request_path.with_name("absent")), "cannot access"),
        (run_in_process(request_path, "absent"), "cannot access absent"),
        (run_in_process(request_path), "'cuda:99'"),
    ]:
        assert status.kind == "rejected" and message in status.reason


def test_request_file_contains_no_pixels(task):
    pixels = next(iter(task.data.train)).cache.images
    request_bytes = write_request(task, RuntimeConfig()).read_bytes()
    assert pixels[0].tobytes() not in request_bytes
    assert (next(iter(pickle.loads(request_bytes).task.data.train)).cache.images == pixels).all()


class StubExecutor(executors.Executor):
    """Two workers that run their jobs in this process.

    `intercept(task)` may return a status to report instead, or False to leave the job running.
    """

    def __init__(self):
        super().__init__()
        self.starts, self.intercept = [], lambda task: None

    def list_idle_workers(self):
        return self._select_available(["a", "b"])

    def submit(self, task, worker):
        self.starts.append((task.job.stage, {running.job.stage for running in self.submissions}))
        self.submissions[task] = executors.Submission(worker, write_request(task, RuntimeConfig("cpu")), None)

    def poll(self):
        statuses = {task: self.intercept(task) for task in self.submissions}
        statuses = {
            task: status or run_in_process(self.submissions[task].request_path)
            for task, status in statuses.items()
            if status is not False
        }
        for task, status in statuses.items():
            self._release_submission(task, status)
        return statuses

    def _stop_jobs(self):
        pass

    def _close_handle(self, handle):
        pass


@pytest.fixture
def executor(stages, monkeypatch):
    stub = StubExecutor()
    monkeypatch.setattr(executors, "create_executor", lambda _: stub)
    monkeypatch.setattr(executors, "POLL_INTERVAL", 0)
    return stub


def test_only_children_and_duplicates_wait_for_a_long_job(run, executor):
    replace_in_file("study.yaml", "  other:", "  duplicate: {train_on: mine, test_on: [mine]}\n  other:")
    executor.intercept = lambda task: False if task.job.stage == "main" and len(executor.starts) < 3 else None
    assert set(get_statuses(run(device="cpu,cpu").record).values()) == {"done"}
    assert executor.starts == [("main", set()), ("other", {"main"}), ("tested", {"main"}), ("tuned", set())]


def test_failed_job_fails_only_its_descendants(run, executor):
    executor.intercept = lambda task: JobStatus("failed", "injected") if task.job.stage == "main" else None
    result = run(device="cpu,cpu", status=1)
    failed_stages = {stage for stage, status in get_statuses(result.record).items() if status != "done"}
    assert failed_stages == {"main", "tuned"} and "stage 'main' failed before it" in result.stderr
    assert "tuned" not in dict(executor.starts)


@pytest.mark.parametrize(("makes_progress", "status", "expected_attempts"), [(True, 0, 6), (False, 1, 3)])
def test_new_epoch_resets_the_crash_count(run, executor, makes_progress, status, expected_attempts):
    def count_attempts():
        return [stage for stage, _ in executor.starts].count("main")

    def crash_main_stage(task):
        if task.job.stage == "main" and count_attempts() < 6:
            epoch_count = count_attempts() if makes_progress else 1
            (task.job_directory.path / "history.csv").write_text("epoch\n" * epoch_count)
            return JobStatus("crashed", "its worker died")

    executor.intercept = crash_main_stage
    run(device="cpu,cpu", status=status)
    assert count_attempts() == expected_attempts


def test_run_stops_when_every_worker_rejects_jobs(run, executor):
    executor.intercept = lambda _: JobStatus("rejected", "the harness has changed")
    assert "no worker can run the jobs:\n  the harness has changed" in run(device="cpu,cpu", status=2).stderr


def test_job_locked_by_another_run_takes_no_worker(run, executor):
    with ExitStack() as stack:
        stack.enter_context(create_first_task().acquire_lock())
        executor.intercept = lambda task: stack.close() if task.job.stage == "tested" else None
        assert run(device="cpu,cpu").stderr.count("waiting for another run") == 1
    assert [stage for stage, _ in executor.starts] == ["other", "tested", "main", "tuned"]


def test_full_disk_on_a_worker_stops_the_run(run, executor, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("harness.runner.job.run_job", raise_disk_full)
    assert "No space left on device. " in run(device="cpu,cpu", status=2).stderr


def test_missing_thumbnails_make_a_job_pending_but_cannot_cost_its_scores(run, executor, monkeypatch):
    expected_scores, thumbnails = run().record["scores"], list_job_directories()[0] / "thumbnails"
    shutil.rmtree(thumbnails)
    with monkeypatch.context() as patch:
        patch.setattr("harness.runner.job.stream_thumbnails", lambda *_: 1 / 0)
        raised = run()
    executor.intercept = lambda _: JobStatus("crashed", "its worker died")
    for result in (raised, run(device="cpu,cpu")):
        assert "left out of the gallery" in result.stderr and result.record["scores"] == expected_scores
    executor.intercept = lambda _: None
    assert "making maps for the gallery" in run(device="cpu,cpu").stderr and list(thumbnails.iterdir())
    assert "jobs to run" not in run().stderr


def test_check_accepts_a_list_of_devices(run, harness, executor):
    run()
    assert json.loads(harness("check", "study.yaml", "--device", "cpu,cpu", "--json").stdout)["passed"]
    assert len(executor.starts) == 4


def test_sigterm_interrupts_executor_startup(run, monkeypatch):
    def hang_during_startup(_):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("SIGTERM was deferred")

    monkeypatch.setattr(executors, "create_executor", hang_during_startup)
    run(device="cpu,cpu", status=143)
    assert not Path("leaderboards/study.json").exists()


def test_all_resolves_to_every_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert executors.resolve_devices(RuntimeConfig("all")) == ["cuda:0", "cuda:1", "cuda:2"]
    assert executors.resolve_devices(RuntimeConfig("cuda:2, cuda")) == ["cuda:2", "cuda:0"]


def test_only_a_scheduler_needs_dask(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "forgery-harness[dask]" in run("--scheduler", "127.0.0.1:1", status=2).stderr
    run(device="all")
    assert "forgery-harness[dask]" in run("--scheduler", "127.0.0.1:1", "--seeds", "1", status=2).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cuda,cuda:0"], "has cuda:0 twice"),
        (["--device", "cuda:98,cuda:99"], "'cuda:98'"),
        (["--device", "0,1"], "not a list of devices"),
        (["--device", "cpu,"], "not a list of devices"),
        (["--device", "cuda:0,cpu"], "devices of one kind"),
        (["--scheduler", "127.0.0.1"], "not a scheduler address"),
        (["--scheduler", "127.0.0.1:1", "--device", "all"], "start a worker for each GPU"),
    ],
)
def test_invalid_runtime_is_reported_before_decoding(project, harness, options, message):
    assert message in harness("run", "study.yaml", *options, status=2).stderr
    assert not Path("runs/cache").exists()
