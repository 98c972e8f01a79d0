"""A job's key changes when its result would, and only then. Tests of users' files: test_dependencies.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.artifacts.job_key import select_non_defaults
from harness.config.evaluation import EvaluationConfig
from harness.config.optimization import OptimizerConfig, ScheduleConfig
from harness.config.training import TrainingConfig
from tests.support import list_job_directories, replace_in_file

REPOSITORY = Path(__file__).parents[2]


def test_the_defaults_that_keys_omit_are_frozen():
    """Add a new field here. Changing a value would give stored jobs' keys another meaning."""
    assert dict(TrainingConfig()) == {
        "epochs": 100,
        "batch": 16,
        "accumulate": 1,
        "optimizer": OptimizerConfig(),
        "schedule": ScheduleConfig(),
        "preprocess": "resize",
        "antialias": True,
        "authentic": False,
        "samples_per_epoch": None,
        "augment": [],
        "select": "loss",
        "clip_grad_norm": None,
        "ema": None,
        "early_stopping": None,
        "precision": "auto",
    }
    assert dict(OptimizerConfig()) == {
        "name": "adam",
        "lr": 1e-3,
        "weight_decay": 0,
        "betas": [0.9, 0.999],
        "momentum": 0.9,
        "decay_norm_and_bias": True,
        "layer_decay": None,
        "groups": [],
    }
    assert dict(ScheduleConfig()) == {
        "name": "constant",
        "factor": 0.5,
        "patience": 5,
        "every": 10,
        "power": 0.9,
        "interval": "epoch",
        "warmup_epochs": 0,
        "min_lr": 0,
    }


def test_the_default_of_invert_is_frozen_and_omitted_from_the_settings_hash():
    assert EvaluationConfig().invert == "never" and "invert" not in EvaluationConfig().model_dump()


def test_a_new_field_counts_only_where_it_is_set():
    class ExtendedRecipe(TrainingConfig):
        label_smoothing: float = 0

    fields = {"epochs": 3, "batch": 16, "optimizer": {"name": "sgd", "lr": 1e-3}}
    expected = {"epochs": 3, "optimizer": {"name": "sgd"}}
    assert select_non_defaults(ExtendedRecipe(**fields)) == expected
    assert select_non_defaults(ExtendedRecipe(**fields, label_smoothing=1)) == expected | {
        "label_smoothing": 1
    }


def test_stating_a_default_retrains_nothing(run):
    run()
    replace_in_file("study.yaml", "[tiny]", "[{name: tiny, options: {width: 4}}]")
    assert "already trained" in run("--set", "train.select=loss").stderr


@pytest.mark.parametrize(("annotation", "job_count"), [("str", 1), ("Path | None", 2)])
def test_only_a_path_option_counts_by_content(run, annotation, job_count):
    replace_in_file("detectors/tiny.py", 'notes: str = ""', f"notes: {annotation} = None")
    replace_in_file("detectors/tiny.py", "from torch", "from pathlib import Path\nfrom torch")
    replace_in_file("study.yaml", "[tiny]", "[{name: tiny, options: {notes: drafts}}]")
    Path("drafts").mkdir()
    run()
    Path("drafts/monday.txt").write_text("new")
    run()
    assert len(list_job_directories()) == job_count


class Checkout:
    """A copy of the source tree, whose shipped files a test can edit."""

    def __init__(self, root):
        self.root = root
        for name in ("harness", "detectors"):
            shutil.copytree(REPOSITORY / name, root / name)

    def run(self, *arguments):
        """Return the job's key, and whether it was reused."""
        command = [
            sys.executable,
            "-m",
            "harness",
            "run",
            "study.yaml",
            "--device",
            "cpu",
            "--json",
            *arguments,
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(self.root), *sys.path])}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["jobs"][-1]["key"], "already trained" in result.stderr


@pytest.fixture
def checkout(project, tmp_path_factory):
    replace_in_file("study.yaml", "epochs: 3", "epochs: 1")
    return Checkout(tmp_path_factory.mktemp("checkout"))


def test_a_comment_in_every_shipped_file_changes_no_key(checkout):
    replace_in_file("study.yaml", "[tiny]", "[tiny, mpif-net]")
    checkout.run()
    directories = list_job_directories()
    for path in checkout.root.rglob("*.py"):
        path.write_text(path.read_text(encoding="utf-8") + "# a comment\n", encoding="utf-8")
    assert checkout.run()[1] and list_job_directories() == directories


def test_a_shipped_detector_retrains_after_its_numbers_or_version_change_but_not_after_a_rename(checkout):
    replace_in_file("study.yaml", "[tiny]", "[hp-fcn]")
    path, (original_key, _) = checkout.root / "detectors/hp_fcn.py", checkout.run()
    replace_in_file(path, "L2_PENALTY", "WEIGHT_PENALTY")
    assert checkout.run() == (original_key, True)
    replace_in_file(path, "PENALTY = 1e-5", "PENALTY = 1e-3")
    edited_key, is_reused = checkout.run()
    assert not is_reused and checkout.run() == (edited_key, True)
    replace_in_file(path, "version = 1", "version = 2")
    assert len({original_key, edited_key, checkout.run()[0]}) == 3


def test_a_users_copy_of_a_shipped_detector_counts_by_its_source(checkout):
    path = Path(shutil.copy(checkout.root / "detectors/mpif_net.py", checkout.root / "detectors/variant.py"))
    replace_in_file("study.yaml", "[tiny]", "[variant]")
    checkout.run()
    path.write_text(path.read_text(encoding="utf-8") + "EDITED = True\n", encoding="utf-8")
    assert not checkout.run()[1]
