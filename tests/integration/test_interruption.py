"""Kills, signals, and a disk that is full or read-only."""

import csv
import errno
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from harness.training import checkpoint
from harness.training import trainer as loop
from harness.utils import filesystem
from tests.integration.test_corrupt_files import skip_plots  # noqa: F401
from tests.support import add_detector, interrupt_in_epoch, list_job_directories, replace_in_file

REPOSITORY = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("skip_plots")


def read_training_result():
    (job_directory,) = list_job_directories()
    rows = csv.DictReader((job_directory / "history.csv").read_text().splitlines())
    return [row | {"seconds": None} for row in rows], (job_directory / "weights.safetensors").read_bytes()


@pytest.fixture
def uninterrupted_result(run):
    """A loss that uses every random generator, in validation too, and its uninterrupted result."""
    noise = "torch.rand(()) + random.random() + numpy.random.rand()"
    loss = f"\n    def loss(self, images, masks):\n        return super().loss(images, masks) * ({noise})\n"
    replace_in_file("detectors/tiny.py", "from torch", "import numpy, random, torch\nfrom torch")
    replace_in_file("detectors/tiny.py", "self.layers(images)\n", "self.layers(images)\n" + loss)
    replace_in_file("study.yaml", "vflip]", "vflip, jpeg 50-100]")
    run()
    expected = read_training_result()
    Path("runs").rename("first")
    return expected


@contextmanager
def send_signals_in_loss(call, *signals):
    """Send signals to this process during the `call`th loss. An epoch has 3 in training and 1 after."""
    calls = iter(range(1, 100))

    def loss(*arguments, loss=loop.Trainer._compute_loss):
        value = loss(*arguments)
        if next(calls) == call:
            for signal_number in signals:
                signal.raise_signal(signal_number)
        return value

    # A job that a shell has put in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with patch.object(loop.Trainer, "_compute_loss", loss):
            yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_random_kills_change_no_record(tmp_path):
    result = subprocess.run(
        [sys.executable, REPOSITORY / "scripts/survive_kills.py", "--kills", "6"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "6 kills, 0 differing" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("call", "signals", "status", "position"),
    [
        (1, [signal.SIGINT], 130, "in epoch 1, after step 1 of 3"),
        (6, [signal.SIGTERM, signal.SIGTERM], 143, "in epoch 2, after step 2 of 3"),
        (7, [signal.SIGINT], 130, "in epoch 2, after step 3 of 3"),
        (12, [signal.SIGTERM], 143, "in epoch 3, after step 3 of 3"),
    ],
)
def test_signal_saves_at_the_next_step_or_during_validation(
    run, uninterrupted_result, call, signals, status, position
):
    handler = signal.getsignal(signal.SIGTERM)
    with send_signals_in_loss(call, *signals):
        assert "Interrupted" in run(status=status).stderr
    assert signal.getsignal(signal.SIGTERM) == handler
    assert f"resuming {position}" in run().stderr
    assert read_training_result() == uninterrupted_result


def test_second_ctrl_c_does_not_wait_to_save(run):
    with send_signals_in_loss(2, signal.SIGINT, signal.SIGINT):
        run(status=130)
    assert not list(Path("runs").rglob("resume*"))


def test_sigterm_outside_training_stops_with_the_same_line(run):
    with patch("harness.workflows.experiment.publish_run", lambda _: signal.raise_signal(signal.SIGTERM)):
        assert "Interrupted" in run(status=143).stderr
    assert "already trained" in run().stderr


def test_long_epoch_is_checkpointed_midway(run, uninterrupted_result):
    with (
        interrupt_in_epoch(2),
        patch.multiple(checkpoint, _MID_EPOCH_SAVE_SECONDS=0, _MAX_SAVE_TIME_FRACTION=1e9),
    ):
        run(status=130)
    assert "resuming in epoch 2, after step 1 of 3" in run().stderr
    assert read_training_result() == uninterrupted_result


def test_full_disk_preserves_the_checkpoint_and_the_leaderboard(run, uninterrupted_result):
    with interrupt_in_epoch(2):
        run(status=130)
    (job_directory,) = list_job_directories()
    before = read_files("leaderboards"), (job_directory / "resume.pt").read_bytes()
    with limit_file_size(len(before[1]) - 1):
        message = run(status=2).stderr
    assert f"cannot write {job_directory / 'resume.pt'}: File too large. Free disk space" in message
    assert "FAILED" not in message and not list(job_directory.glob("*partial*"))
    assert (read_files("leaderboards"), (job_directory / "resume.pt").read_bytes()) == before
    assert "resuming after epoch 1" in run().stderr and read_training_result() == uninterrupted_result


def test_partial_cache_is_removed_when_the_disk_fills(run):
    with limit_file_size(100_000):  # more than the list of digests, less than the images' signatures
        assert "cannot write runs/cache/16px-" in run(status=2).stderr
    assert not list(Path("runs").rglob("*.npy"))
    run()


@pytest.mark.parametrize(
    ("file", "number", "remedy"),
    [
        ("weights.safetensors", errno.ENOSPC, "Free disk space"),
        ("job.json", errno.EACCES, "Make it writable"),
        (".npz", errno.EDQUOT, "Free disk space"),
        ("study.json", errno.EROFS, "Make it writable"),
    ],
)
def test_write_error_stops_the_run_without_failing_the_job(run, file, number, remedy):
    def raise_write_error(path):
        if path.name.endswith(file):
            raise OSError(number, os.strerror(number))

    run()
    before = read_files("leaderboards")
    replace_in_file("study.yaml", "epochs: 3", "epochs: 1")
    with patch.object(filesystem, "sync_to_disk", raise_write_error):
        message = run(status=2).stderr
    assert f"{file}: {os.strerror(number)}. {remedy}" in message and "FAILED" not in message
    assert read_files("leaderboards") == before


def test_missing_detector_input_fails_only_its_job(run):
    add_detector("reader", "open('absent')")
    assert "FileNotFoundError" in run("--detector", "reader", status=1).record["jobs"][0]["reason"]


def test_file_is_synced_before_the_rename_and_its_directory_after(working_directory):
    synced, path = [], working_directory / "a.txt"
    with patch.object(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, path.exists()))):
        filesystem.write_text(path, "a")
    assert synced == [(path.stat().st_ino, False), (working_directory.stat().st_ino, True)]


def test_only_temporary_files_of_exited_writers_are_removed(run):
    program = (
        "import os, pathlib; from harness.utils.filesystem import write_atomically\n"
        "first, second = map(pathlib.Path, ['runs/a', 'leaderboards/b'])\n"
        "with write_atomically(first) as a, write_atomically(second) as b:\n"
        "    a.touch(); b.touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    orphaned_files = list(Path().glob("*/.[0-9]*"))
    remote_file, old, user_file = (
        Path("leaderboards", name)
        for name in (".99999999-0123abcd-partial-c", ".1-0123abcd-partial-d", ".1-20260105-notes")
    )
    for path in (remote_file, old, user_file):
        path.touch()
    for path in (old, user_file):
        os.utime(path, (0, 0))
    with filesystem.write_atomically(Path("runs/e")) as live:
        live.touch()
        run()
        assert len(orphaned_files) == 2 and set(Path().glob("*/.[0-9]*")) == {remote_file, user_file, live}
