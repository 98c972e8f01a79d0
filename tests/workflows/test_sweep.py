import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from harness.inference.predictor import Predictor
from harness.workflows.sweep import parse_grid
from tests.support import add_detector, list_job_directories, replace_in_file

GRID = ("--grid", "train.optimizer.lr=1e-6,3e-2", "--grid", "detectors.tiny.options.width=2,4")


def test_grid_keeps_spelling_and_nested_values():
    assert parse_grid(["a=1e-4, 2", "b=[1,2],{name: sgd}"]) == [
        (first, second) for first in ("a=1e-4", "a=2") for second in ("b=[1, 2]", 'b={"name": "sgd"}')
    ]


def test_sweep_ranks_on_validation_images_and_its_command_reuses_the_job(project, harness, monkeypatch):
    predicted, predict_subset = set(), Predictor.predict_subset

    def record_subset(self, subset, *arguments):
        predicted.update(cached.sample.name for cached in subset)
        return predict_subset(self, subset, *arguments)

    monkeypatch.setattr(Predictor, "predict_subset", record_subset)
    result = json.loads(harness("sweep", "study.yaml", *GRID, "--device", "cpu", "--json").stdout)
    assert predicted == set(json.loads(next(Path("runs/splits").glob("*.json")).read_text())["val"])
    assert not Path("leaderboards").exists() and len(list_job_directories()) == 4
    scores = [trial["score"] for trial in result["trials"]]
    assert scores == sorted(scores, reverse=True) and result["best"] == result["trials"][:1]

    rerun = harness(*shlex.split(result["best"][0]["command"])[1:], "--device", "cpu", "--json")
    assert "already trained" in rerun.stderr and len(list_job_directories()) == 4
    (job,) = json.loads(rerun.stdout)["jobs"]
    assert job["history"]["val_f1"][job["chosen_epoch"] - 1] == pytest.approx(scores[0], abs=1e-4)
    assert result["best"][0]["command"] in harness("sweep", "study.yaml", *GRID).stdout


def test_sweep_needs_no_test_dataset_and_averages_seeds(project, harness):
    replace_in_file("study.yaml", "data:\n", "data:\n  columbia:\n")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [columbia]")
    arguments = ("sweep", "study.yaml", "--grid", "train.epochs=1", "--device", "cpu", "--json", "--seeds")
    scores = [
        json.loads(harness(*arguments, seeds).stdout)["best"][0]["score"] for seeds in ("0", "1", "0,1")
    ]
    assert scores[2] == pytest.approx(np.mean(scores[:2]))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("seeds=0,1", "average over seeds"),
        ("train.epochs", "KEY=A,B,C"),
        ("train.epochs=1,0", "greater than 0"),
        ("data.mine.split.seed=0,1", "changes the validation data"),
    ],
)
def test_bad_grid_is_refused_before_training(project, harness, grid, message):
    assert message in harness("sweep", "study.yaml", "--grid", grid, status=2).stderr
    assert not list(Path().glob("runs/jobs/*/weights.safetensors"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["score.metrics=image-auc"], "needs authentic validation images"),
        (
            ["data.all={images: images, masks: masks}", "stages.other={test_on: all}"],
            "validates on 4 test images of 'all' in stage 'other'",
        ),
    ],
)
def test_unusable_validation_data_is_refused_before_training(project, harness, overrides, message):
    add_detector("bright", "images[:, :1]")
    options = [part for override in ["detectors=[bright]", *overrides] for part in ("--set", override)]
    assert message in harness("sweep", "study.yaml", "--grid", "size=16,20", *options, status=2).stderr
    assert not list(Path().glob("runs/jobs/*/weights.safetensors"))
