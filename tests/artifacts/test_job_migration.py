"""Jobs that release 0.1.0 wrote are reused or resumed. `tests/stored/make_release_0_1.py` made the sample."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness import load_detector
from tests.stored.make_release_0_1 import SAMPLE, write_project
from tests.support import get_score_row, list_job_directories, replace_in_file

RECORD = json.loads((SAMPLE / "leaderboards/sample.json").read_bytes())


@pytest.fixture(autouse=True)
def released_project(working_directory):
    write_project()
    shutil.copytree(SAMPLE, working_directory, dirs_exist_ok=True)


@pytest.fixture
def run_sample(harness):
    def run(detector, *arguments):
        result = harness(
            "run", "sample.yaml", "--detector", detector, "--device", "cpu", "--json", *arguments
        )
        result.record = json.loads(result.stdout)
        return result

    return run


def list_keys(record, label):
    return [job["key"] for job in record["jobs"] if job["detector"] == label]


def set_training_time(pattern, start_time, duration):
    """Give the jobs the timestamps that they had where they were trained, which git does not store."""
    for job in Path("runs/jobs").glob(pattern):
        for path in job.glob("detector/*.py"):
            os.utime(path, (start_time, start_time))
        os.utime(job / "history.csv", (start_time + duration, start_time + duration))


@pytest.mark.parametrize(("name", "label"), [("custom", "custom"), ("mpif-net", "MPIF-Net")])
def test_finished_jobs_are_reused_under_their_names_and_keys(run_sample, harness, name, label):
    directories = list_job_directories()
    result = run_sample(name)
    assert result.stderr.count("already trained") == 2 and list_job_directories() == directories
    assert list_keys(result.record, label) == list_keys(RECORD, label)
    assert get_score_row(result.record, label)["value"] == get_score_row(RECORD, label)["value"]
    assert not any(row.get("outdated") for row in result.record["detectors"])
    assert json.loads(harness("clean", "unused-jobs", "--dry-run", "--json").stdout)["removed"] == []
    script = (
        "import sys; from harness.cli import main\n"
        f"main(['run', 'sample.yaml', '--detector', '{name}'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_interrupted_job_resumes_to_the_weights_of_an_uninterrupted_one(run_sample):
    (job,) = Path("runs/jobs").glob("custom-main-seed1-*")
    assert "resuming" in run_sample("custom", "--seeds", "1").stderr
    resumed = load_file(job / "weights.safetensors")
    shutil.rmtree("runs")
    assert "resuming" not in run_sample("custom", "--seeds", "1").stderr
    (path,) = Path("runs/jobs").glob("custom-main-seed1-*/weights.safetensors")
    torch.testing.assert_close(resumed, load_file(path), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("was_adopted", [False, True])
@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("detectors/custom.py", "images - ", "images + "),
        ("lib/sample_sizes.py", "3", "1 + 2"),
        ("gain.txt", "2", "3"),
        ("offset.txt", "5", "4"),
        ("sample.yaml", "epochs: 3", "epochs: 2"),
    ],
)
def test_a_job_is_not_reused_after_an_input_has_changed(run_sample, was_adopted, path, old, new):
    if was_adopted:
        run_sample("custom")
    replace_in_file(path, old, new)
    assert run_sample("custom").stderr.count("trained in") == 2


@pytest.mark.parametrize(
    ("start_offset", "duration", "is_reused"),
    [(60, 60, True), (-60, 60, False), (60, -1, False)],
    ids=["file older than job", "file newer than job", "timestamps reset by a copy"],
)
def test_a_file_that_the_release_did_not_hash_must_predate_the_job(
    run_sample, start_offset, duration, is_reused
):
    set_training_time("joined-*", time.time() + start_offset, duration)
    output = run_sample("joined").stderr
    assert output.count("already trained") == 2 * is_reused
    assert ("tables/center.txt may have changed" in output) != is_reused
    Path("tables/center.txt").write_text("0.25")
    assert run_sample("joined").stderr.count("trained in") == 2


def test_recorded_weights_are_checked_and_updated_under_their_released_keys(harness):
    set_training_time("joined-*", time.time() + 60, 60)
    harness("check", "sample.yaml", "--depth", "weights", "--device", "cpu", "--update")
    harness("check", "sample.yaml", "--depth", "weights", "--device", "cpu")
    updated = json.loads(Path("leaderboards/sample.json").read_bytes())
    assert [job["key"] for job in updated["jobs"]] == [job["key"] for job in RECORD["jobs"]]


@pytest.mark.filterwarnings("ignore:.*Its probe output is unchanged")
def test_a_released_job_loads_without_the_users_files():
    (job,) = Path("runs/jobs").glob("custom-tune-seed0-*")
    for directory in ("lib", "detectors"):
        shutil.rmtree(directory)
    for name in ("gain.txt", "offset.txt"):
        Path(name).write_text("99")
    weights, images = load_file(job / "weights.safetensors"), torch.rand(1, 3, 32, 32)
    expected = torch.conv2d(2 * (images - 0.5), weights["conv.weight"], weights["conv.bias"], padding=1)
    torch.testing.assert_close(load_detector(job, "cpu")(images), expected)
