import os
from pathlib import Path

import pytest
import torch

from harness.inference.device import enable_deterministic_algorithms
from tests.support import add_detector, interrupt_in_epoch

WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
# `put_` has no deterministic implementation on the CPU either.
NONDETERMINISTIC = "torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)).sum()"


def read_settings():
    return (
        torch.get_deterministic_debug_mode(),
        torch.backends.cudnn.benchmark,
        os.environ.get(WORKSPACE),
    )


@pytest.mark.parametrize(("before", "inside"), [(None, ":4096:8"), (":16:8", ":16:8"), (":0:0", ":4096:8")])
def test_settings_are_restored_after_an_error(monkeypatch, before, inside):
    monkeypatch.setenv(WORKSPACE, before) if before else monkeypatch.delenv(WORKSPACE, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with pytest.raises(ZeroDivisionError), enable_deterministic_algorithms(strict=True):
        assert read_settings() == (2, False, inside)
        raise ZeroDivisionError
    assert read_settings() == (0, True, before)


def test_training_is_strict_and_settings_do_not_leak(run):
    before, seen = read_settings(), set()

    def record_mode(module, *_):
        seen.add((module.training, torch.get_deterministic_debug_mode()))

    with torch.nn.modules.module.register_module_forward_hook(record_mode):
        (job,) = run("--deterministic").record["jobs"]
    assert job["deterministic"] and "inexact" not in job
    assert seen == {(True, 2), (False, 2), (False, 1)} and read_settings() == before
    assert "float32, deterministic, with" in Path("leaderboards/study.md").read_text()
    assert not run("--seeds", "1").record["jobs"][0]["deterministic"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["forward", "loss"])
def test_nondeterministic_operation_is_logged_once_and_training_continues(run, method):
    methods = {"forward": "images[:, :1] + self.bias", "loss": "self(images).square().mean()"}
    methods[method] += f" * {NONDETERMINISTIC}"
    add_detector("scatter", trainable=True, **methods)
    Path("study.yaml").write_text(Path("study.yaml").read_text().replace("[tiny]", "[scatter, tiny]"))
    result = run("--deterministic")
    scatter, tiny = result.record["jobs"]
    assert (scatter["status"], scatter["deterministic"], tiny["deterministic"]) == ("done", False, True)
    assert scatter["inexact"] == "torch has no deterministic put_"
    assert result.stderr.count("not exactly repeatable") == 1
    assert "Training of scatter is not exactly repeatable" in Path("leaderboards/study.md").read_text()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(True, True, True), (False, True, False), (True, False, False)],
)
def test_resumed_job_is_deterministic_only_if_every_part_was(run, first, second, expected):
    with interrupt_in_epoch(2):
        run(*["--deterministic"] * first, status=130)
    result = run(*["--deterministic"] * second)
    assert "resuming" in result.stderr and result.record["jobs"][0]["deterministic"] is expected
    assert ("begun without" in result.stderr) == (not first)


def test_reuse_of_a_nondeterministic_job_is_logged(run):
    run()
    assert "is reused, though its training was not deterministic" in run("--deterministic").stderr
    run("--deterministic", "--seeds", "1")
    assert "is reused" not in run("--deterministic", "--seeds", "1").stderr
