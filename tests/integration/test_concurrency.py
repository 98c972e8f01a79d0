"""Concurrent processes in one working directory, forked from a server that has imported torch."""

import json
import multiprocessing
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.cli import main
from harness.workflows import publishing
from tests.support import TINY, list_job_directories, replace_in_file, save_image

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")

BLOCKING_LOSS = """
    def loss(self, images, masks):
        import os, time
        with open("trainers", "a") as file:
            print(os.getpid(), file=file)
        while os.path.exists("block"):
            time.sleep(0.02)
        return super().loss(images, masks)
"""
RUN = ("run", "study.yaml", "--device", "cpu")


def run_command(working_directory, output, arguments, pause_in):
    """With `pause_in`, the command waits in that function of `publishing` while the file `pause` exists."""
    os.chdir(working_directory)
    os.environ.pop("HARNESS_DATA", None)
    sys.stdout = sys.stderr = Path(output).open("w", buffering=1)  # noqa: SIM115
    if pause_in:
        function = getattr(publishing, pause_in)

        def call_and_pause(*arguments, **options):
            result = function(*arguments, **options)
            Path("paused").touch()
            wait_until(lambda: not Path("pause").exists())
            return result

        setattr(publishing, pause_in, call_and_pause)
    main(arguments)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start(project):
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(
        [
            __name__,
            "harness.workflows.experiment",
            "harness.runner.job",
            "harness.reporting.plots.drawing",
            "torch._dynamo",
        ]
    )

    def start_process(*arguments, pause_in=None):
        output = project / f"output{len(processes)}"
        output.touch()
        process = context.Process(target=run_command, args=(project, output, arguments, pause_in))
        process.start()
        process.read_output = output.read_text
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def blocked_run(start):
    """A run that stays in its first training step for as long as the file `block` exists."""
    Path("detectors/tiny.py").write_text(TINY + BLOCKING_LOSS)
    Path("block").touch()
    process = start(*RUN)
    wait_until(lambda: Path("trainers").exists() or not process.is_alive())
    assert process.is_alive(), process.read_output()
    return process


def assert_success(*processes):
    for process in processes:
        process.join(120)
        assert process.exitcode == 0, process.read_output()


def read_row_labels():
    return {row["detector"] for row in json.loads(Path("leaderboards/study.json").read_text())["detectors"]}


def test_second_run_waits_for_the_job_and_does_not_train_it(blocked_run, start):
    second = start(*RUN)
    wait_until(lambda: "waiting for another run" in second.read_output())
    Path("block").unlink()
    assert_success(blocked_run, second)
    assert set(Path("trainers").read_text().split()) == {str(blocked_run.pid)}
    assert "already trained" in second.read_output()


def test_clean_skips_paths_in_use_and_a_killed_run_releases_its_locks(blocked_run, start, harness):
    (job,) = list_job_directories()
    idle = Path("runs/jobs/old-main-seed0-0123456789abcdef")
    idle.mkdir()
    for name in ("cache", "splits", "jobs", job.name):
        assert f"in use by process {blocked_run.pid}" in harness("clean", name, idle.name, status=2).stderr
    assert len(list_job_directories()) == 2
    harness("clean", "unfinished-jobs", "unused-jobs")
    assert list_job_directories() == [job]
    assert [usage["in_use"] for usage in json.loads(harness("clean", "--json").stdout)["jobs"]] == [True]

    second = start(*RUN)
    wait_until(lambda: "waiting for another run" in second.read_output())
    blocked_run.kill()
    blocked_run.join()
    Path("block").unlink()
    assert_success(second)
    assert read_row_labels() == {"tiny"}
    harness("clean", "cache", "jobs")
    assert not Path("runs/jobs").exists() and not list(Path("runs/.claims").glob("*.json"))


@pytest.mark.parametrize(
    ("first", "pause_in", "expected"),
    [
        ((*RUN, "--detector", "other"), "merge_records", {"tiny", "other", "Outside"}),
        (("report",), "render_derived_files", {"tiny", "Outside"}),
    ],
)
def test_row_published_concurrently_is_kept(run, start, harness, first, pause_in, expected):
    run()
    shutil.copy("detectors/tiny.py", "detectors/other.py")
    for image in Path("images").iterdir():
        save_image(f"maps/{image.name}", np.asarray(Image.open(image))[..., 0])
    Path("pause").touch()
    paused_process = start(*first, pause_in=pause_in)
    wait_until(Path("paused").exists)
    scoring_process = start("score", "maps", "--protocol", "study.yaml", "--label", "Outside")
    scoring_process.join(1.5)  # enough to finish, unless the lock blocks it
    Path("pause").unlink()
    assert_success(paused_process, scoring_process)
    assert read_row_labels() == expected
    harness("check")


def test_process_killed_while_publishing_releases_its_lock(run, start):
    run()
    Path("pause").touch()
    paused_process = start("report", pause_in="render_derived_files")
    wait_until(Path("paused").exists)
    paused_process.kill()
    replace_in_file("study.yaml", "title: Study", "title: Later")
    assert_success(start(*RUN))
    assert Path("leaderboards/study.md").read_text().startswith("# Later")
