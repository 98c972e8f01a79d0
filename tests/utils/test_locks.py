"""Locking on simulated network file systems: injected `flock` errors and mount tables."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from filelock import Timeout

import harness as api
from harness.utils import locks
from harness.utils.locks import LockingError, check_locking, create_file_lock, is_locked
from tests.support import list_job_directories, save_image

if sys.platform != "linux":
    pytest.skip("simulates Linux mounts", allow_module_level=True)

import fcntl

UNSUPPORTED_ERRNOS = [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP]


def inject_flock_error(monkeypatch, error_number, directory=Path("/")):
    """Make `flock` fail with `error_number` on every file under `directory`."""
    real_flock = fcntl.flock

    def call_flock(descriptor, operation):
        if Path(f"/proc/self/fd/{descriptor}").readlink().is_relative_to(directory):
            raise OSError(error_number, os.strerror(error_number))
        real_flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", call_flock)


@pytest.fixture
def simulate_mount(tmp_path, monkeypatch):
    """Return a function that lists `tmp_path`'s device with a file system type and options."""
    monkeypatch.delenv("HARNESS_ALLOW_LOCAL_LOCKS", raising=False)
    device = tmp_path.stat().st_dev

    def write_mount_table(file_system_type, options):
        table_path = tmp_path / "mountinfo"
        table_path.write_text(
            "25 1 4095:7 / /other rw - lustre mgs@tcp:/other rw,localflock\n"
            f"26 1 {os.major(device)}:{os.minor(device)} / /my\\040disk rw,relatime shared:1 master:2 "
            f"- {file_system_type} server:/export {options}\n"
        )
        monkeypatch.setattr(locks, "_MOUNT_TABLE", table_path)
        return table_path

    return write_mount_table


@pytest.mark.parametrize("error_number", UNSUPPORTED_ERRNOS, ids=errno.errorcode.get)
def test_run_without_locks_fails_before_decoding(run, monkeypatch, error_number):
    inject_flock_error(monkeypatch, error_number)
    message = run(status=2).stderr
    assert f"cannot lock {Path.cwd()}/runs" in message and os.strerror(error_number) in message
    assert "mount with 'flock'" in message and "symbolic link" in message
    with pytest.raises(api.HarnessError, match="provides no file locks"):
        api.run("study.yaml", device="cpu")
    assert not Path("runs/cache").exists() and not Path("runs/jobs").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ("score", "masks", "--protocol", "study.yaml", "--label", "Masks"),
        ("data", "split", "study.yaml"),
        ("clean", "cache"),
    ],
    ids=" ".join,
)
def test_other_commands_without_locks_name_the_cause(project, harness, monkeypatch, arguments):
    Path("runs").mkdir()
    inject_flock_error(monkeypatch, errno.ENOLCK)
    assert "provides no file locks (ENOLCK" in harness(*arguments, status=2).stderr


def test_linked_jobs_directory_without_locks_fails_before_decoding(run, monkeypatch, tmp_path_factory):
    jobs_directory = tmp_path_factory.mktemp("jobs")
    Path("runs").mkdir()
    Path("runs/jobs").symlink_to(jobs_directory)
    inject_flock_error(monkeypatch, errno.ENOSYS, jobs_directory)
    message = run(status=2).stderr
    assert "provides no file locks" in message and "decoding" not in message


def test_check_update_without_locks_fails_before_training(project, harness, monkeypatch):
    inject_flock_error(monkeypatch, errno.ENOSYS, project)  # the temporary directory still has locks
    message = harness("check", "study.yaml", "--update", "--device", "cpu", status=2).stderr
    assert "provides no file locks" in message and "decoding" not in message


def test_predict_outside_runs_needs_no_locks(run, harness, monkeypatch):
    run()
    save_image("photo.png", np.zeros((16, 16, 3), np.uint8))
    inject_flock_error(monkeypatch, errno.ENOSYS)
    harness("predict", str(list_job_directories()[0]), "photo.png", "--out", "predictions", "--device", "cpu")
    assert list(Path("predictions").rglob("photo*.png"))


def test_lock_failure_during_a_job_stops_the_run_without_a_failed_row(run, monkeypatch):
    def lose_lock_service(*_):
        inject_flock_error(monkeypatch, errno.ENOLCK)
        create_file_lock("runs/other.lock").acquire()

    monkeypatch.setattr("harness.runner.job.run_job", lose_lock_service)
    message = run(status=2).stderr
    assert "provides no file locks" in message and "FAILED" not in message
    assert not Path("leaderboards/study.json").exists()


def test_unrelated_flock_error_is_not_reported_as_missing_locks(tmp_path, monkeypatch):
    inject_flock_error(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)) as raised:
        create_file_lock(tmp_path / "job.lock").acquire()
    assert not isinstance(raised.value, LockingError)


def test_marker_file_from_another_host_does_not_block(tmp_path):
    (tmp_path / "job.lock").write_text("4242\nnode017\n")
    with create_file_lock(tmp_path / "job.lock", blocking=False), pytest.raises(Timeout):
        create_file_lock(tmp_path / "job.lock", blocking=False).acquire()


def test_check_locking_creates_no_files(tmp_path, monkeypatch):
    check_locking(tmp_path / "runs/jobs")
    inject_flock_error(monkeypatch, errno.ENOSYS)
    with pytest.raises(LockingError, match="ENOSYS"):
        check_locking(tmp_path / "runs/jobs")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("file_system_type", "options", "expected_option"),
    [
        ("lustre", "rw,localflock,lazystatfs", "localflock"),
        ("nfs", "rw,vers=3,nolock,local_lock=all,addr=127.0.0.1", "local_lock=all"),
        ("nfs", "rw,vers=3,local_lock=flock", "local_lock=flock"),
    ],
)
def test_node_local_locks_are_refused_unless_allowed(
    run, simulate_mount, monkeypatch, file_system_type, options, expected_option
):
    simulate_mount(file_system_type, options)
    message = run(status=2).stderr
    assert f"its {file_system_type} file system is mounted with '{expected_option}'" in message
    assert "HARNESS_ALLOW_LOCAL_LOCKS=1" in message and not Path("runs/cache").exists()
    monkeypatch.setenv("HARNESS_ALLOW_LOCAL_LOCKS", "1")
    assert not is_locked(Path("runs/.claims/gate"))


@pytest.mark.parametrize(
    ("file_system_type", "options"),
    [("lustre", "rw,flock"), ("nfs4", "rw,local_lock=none"), ("nfs", "rw,local_lock=posix"), ("ext4", "rw")],
)
def test_shared_locks_are_accepted(tmp_path, simulate_mount, file_system_type, options):
    simulate_mount(file_system_type, options)
    with create_file_lock(tmp_path / "job.lock"):
        assert is_locked(tmp_path / "job.lock")
    assert not is_locked(tmp_path / "job.lock")


def test_gpfs_lock_excludes_another_node_until_its_holder_is_killed(tmp_path, simulate_mount):
    """The holder's `flock` does nothing, as if it ran on another node."""
    program = (
        "import fcntl, pathlib, sys\nfrom harness.utils import locks\n"
        "fcntl.flock = lambda *_: None\nlocks._MOUNT_TABLE = pathlib.Path(sys.argv[1])\n"
        "with locks.create_file_lock(sys.argv[2]):\n    print(flush=True)\n    sys.stdin.read()\n"
    )
    lock_path = tmp_path / "job.lock"
    command = [sys.executable, "-c", program, simulate_mount("gpfs", "rw"), lock_path]
    lock = create_file_lock(lock_path, thread_local=False)
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        assert holder.stdout.readline()
        assert is_locked(lock_path)
        for options in ({"blocking": False}, {"timeout": 0.1}):
            with pytest.raises(Timeout):
                lock.acquire(**options)
        waiter = pool.submit(lock.acquire)
        time.sleep(0.3)
        assert not waiter.done()
        holder.kill()
        waiter.result(30)
    lock.release()
    assert not is_locked(lock_path)
