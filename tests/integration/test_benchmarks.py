"""Smoke tests of the benchmarks, at sizes too small for measurement."""

import time

import psutil
import pytest
import torch
from click.testing import CliRunner

from benchmarks import detectors, gpu, imdlbenco, training
from benchmarks.synthetic_data import write_maps, write_pairs


@pytest.fixture
def no_subprocess(monkeypatch):
    monkeypatch.setattr(training, "run_isolated", lambda function, *arguments: function(*arguments))
    yield
    torch.backends.cudnn.benchmark = False


def test_training_benchmark_times_baseline_and_harness(no_subprocess, monkeypatch):
    monkeypatch.setattr(training, "IMAGE_SIZE", 32)
    table = training.measure_case(
        training.Case("MPIF-Net", "mpif-net", 2, 2, ["hflip"]), "cpu", 1, compiled=False
    )
    (baseline_label, baseline_rate, *_), (harness_label, harness_rate, ratio, *_) = table.rows
    assert (baseline_label, harness_label) == ("plain", "harness")
    assert float(ratio.removesuffix("×")) == pytest.approx(harness_rate / baseline_rate, rel=0.01)


def test_detector_flops_are_counted_at_each_size(working_directory):
    for size in (32, 64):
        write_pairs(working_directory / str(size), 2, size)
    small, *_, large, _, _, _ = detectors.measure_detector("fcn", working_directory, "cpu", {32: 2, 64: 2}, 1)
    assert large == pytest.approx(4 * small)


def test_scoring_benchmark_fails_on_mismatched_scores(working_directory, monkeypatch):
    write_maps(working_directory / "same.npz", 4, 32)
    *_, means = imdlbenco.time_scoring(working_directory / "same.npz", 1)
    monkeypatch.setattr(imdlbenco, "MAP_COUNTS", {32: 4})
    monkeypatch.setattr(imdlbenco, "run_isolated", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(imdlbenco, "run_imdlbenco", lambda *_, **__: means | {"seconds": 1.0})
    assert len(imdlbenco.compare_scoring("", working_directory, 1).rows) == 2
    means["auc"] -= 0.001
    with pytest.raises(Exception, match="auc is"):
        imdlbenco.compare_scoring("", working_directory, 1)


def test_timeout_kills_the_process_group():
    code = "import subprocess, time; print(subprocess.Popen(['sleep', '60']).pid); time.sleep(60)"
    (result,) = gpu.run_commands([["-c", code]], 2)
    assert result.status == "TIMEOUT"
    time.sleep(0.2)
    child = int(result.output)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_failed_part_sets_the_report_and_exit_status(working_directory, monkeypatch):
    monkeypatch.setattr(gpu, "run_isolated", lambda function, device: device)
    monkeypatch.setattr(
        gpu, "list_commands", lambda part, _: [["-c", f"print('ran'); exit({part == 'tripinet'})"]]
    )
    assert CliRunner().invoke(gpu.main, ["checks", "--device", "cpu"]).exit_code == 0
    assert CliRunner().invoke(gpu.main, ["--device", "cpu"]).exit_code == 1
    text = (working_directory / "runs/gpu.md").read_text()
    assert (text.count("## Passed"), text.count("## FAILED"), text.count("\nran\n")) == (3, 1, 4)


def test_checks_verify_every_detector_once(monkeypatch):
    monkeypatch.setattr(gpu, "count_cores", lambda: 16)
    _, *shards = gpu.list_commands("checks", "cuda")
    verified = [name for shard in shards for name in shard[shard.index("pretrained=false") + 1 :]]
    assert len(shards) > 1 and sorted(verified) == sorted(gpu.list_standalone_detectors())
