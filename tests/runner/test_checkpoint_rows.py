"""Rows with a `checkpoint`, stages that only test, and `evaluate`, `predict` and `download` on them."""

import argparse
import json
import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import f1_score

import harness as api
from harness.config.inference import Inference
from harness.runner.rows import RowRequest
from tests.support import find_table, get_score_row, list_job_directories, replace_in_file

CUT = """\
import torch
from harness import Detector

class Cut(Detector):
    def __init__(self):
        super().__init__()
        self.cut = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, images):
        return 20 * (images.mean(1, True) - self.cut)
"""
TEST_ONLY = """\
size: 16
data:
  mine: {images: images, masks: masks}
detectors: [{name: cut, checkpoint: best.pt}]
stages:
  main: {test_on: [mine]}
"""


@pytest.fixture(autouse=True)
def checkpoint(project):
    Path("detectors/cut.py").write_text(CUT)
    Path("test.yaml").write_text(TEST_ONLY)
    torch.save({"cut": torch.tensor(0.5)}, "best.pt")
    shutil.copytree("images", "both/images")
    shutil.copytree("masks", "both/masks")


def compute_expected_f1(cut):
    scores = []
    for path in Path("images").iterdir():
        flagged = np.asarray(Image.open(path)).mean(2) / 255 > cut
        scores.append(f1_score(np.asarray(Image.open(f"masks/{path.stem}_gt.png")).ravel(), flagged.ravel()))
    return pytest.approx(np.mean(scores))


def add_row(row):
    replace_in_file("study.yaml", "detectors: [tiny]", f"detectors: [{row}]")


def test_checkpoint_is_scored_by_its_content_and_its_leaks_are_unknown(run, harness):
    record = run("--seeds", "0,1", protocol="test.yaml").record
    assert len(record["jobs"]) == 1
    assert get_score_row(record, "cut", threshold="fixed")["value"] == compute_expected_f1(0.5)
    run(protocol="test.yaml")
    assert find_table("Checkpoint", "leaderboards/test.md")[1][3:] == ["unknown", "unknown"]
    assert "0 of 24" not in Path("leaderboards/test.md").read_text()
    harness("check", "test.yaml", "--device", "cpu")
    harness("check", "test.yaml", "--device", "cpu", "--depth", "weights")

    torch.save({"cut": torch.tensor(0.41)}, "best.pt")
    assert "checkpoint" in harness("check", "test.yaml", "--device", "cpu", status=1).output
    record = run(protocol="test.yaml").record
    assert get_score_row(record, "cut", threshold="fixed")["value"] == compute_expected_f1(0.41)


def test_checkpoint_is_trained_only_with_finetune(run):
    add_row(
        "{name: cut, checkpoint: best.pt}, {name: cut, label: tuned, checkpoint: best.pt, finetune: true}"
    )
    record = run("--set", "train.optimizer.lr=1e-4").record
    frozen, tuned = (load_file(path / "weights.safetensors")["cut"].item() for path in list_job_directories())
    assert frozen == 0.5 and 0 < abs(tuned - 0.5) < 0.01
    assert get_score_row(record, "cut")["cut"] is not None  # the stage's validation split selects it


def test_trained_on_counts_leaks(run):
    replace_in_file("study.yaml", "data:\n", "data:\n  everything: {folder: both}\n")
    add_row(
        "{name: cut, label: a, checkpoint: best.pt, trained_on: mine}, "
        "{name: cut, label: b, checkpoint: best.pt, trained_on: everything}, "
        "{name: cut, label: c, checkpoint: best.pt, trained_on: [mine, private]}, "
        "{name: cut, label: d, checkpoint: best.pt, trained_on: [everything, columbia]}"
    )
    assert "columbia" in run(status=2).stderr
    record = run("--skip-missing").record
    page = next(Path("leaderboards").glob("study*.md"))
    leaks = [row[-1] for row in find_table("Checkpoint", page)[1:]]
    assert leaks == ["0 of 8", "8 of 8", "unknown", "at least 8 of 8"]
    assert (
        "8 of 8 test forgeries share a source photo with the data that the checkpoint of b"
        in page.read_text()
    )
    assert record["stages"][0]["tests"][0]["leaked"] == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("detectors.0.checkpoint=null", "it has trainable parameters, but no checkpoint"),
        ("detectors.0.checkpoint=absent.pt", "absent.pt"),
        ("detectors.0.checkpoint=released", "has no released weights"),
        ("detectors.0.name=tiny", "unexpected: cut"),
        ("detectors.0.train.epochs=3", "add 'finetune: true'"),
        ("score.threshold=validation", "give it 'val_on'"),
        ("detectors.0.inference.mode=tiles", "did you mean 'tile'"),
    ],
)
def test_bad_row_is_refused_before_decoding_even_after_another_run(run, override, message):
    run()
    output = run("--set", override, "--set", "size=20", protocol="test.yaml", status=2).stderr
    assert message in output and "decoding" not in output


def test_untrained_row_is_refused_before_decoding_after_a_stage_tested_its_trained_weights(run):
    run("--set", "stages.later={from: main, test_on: mine}")
    shutil.rmtree(next(Path("runs/cache").glob("16px-*/")))
    output = run("--set", "detectors=[tiny]", protocol="test.yaml", status=2).stderr
    assert "but no checkpoint" in output and "decoding" not in output


def test_evaluate_matches_scikit_learn_for_each_dataset_and_attack(harness):
    shutil.copytree("both", "other")
    arguments = ["cut", "--checkpoint", "best.pt", "--dataset", "both", "other", "--mode", "native"]
    report = json.loads(harness("evaluate", *arguments, "--attack", "jpeg 10", "--json").stdout)
    rows = [
        row
        for row in report["scores"]
        if (row["metric"], row["average"], row["threshold"]) == ("f1", "image", "fixed")
    ]
    assert [(row["dataset"], row["attack"]) for row in rows] == [
        (dataset, attack) for dataset in ("both", "other") for attack in (None, "jpeg 10")
    ]
    assert rows[0]["value"] == compute_expected_f1(0.5) != rows[1]["value"]
    assert rows[0]["interval"][0] < rows[0]["value"] < rows[0]["interval"][1]
    assert f"{rows[0]['value']:.4f}" in harness("evaluate", *arguments).stdout
    frame = api.evaluate("cut", "both", checkpoint=Path("best.pt"), mode="native")
    assert (
        frame.query("metric == 'f1' and average == 'image' and threshold == 'fixed'").value.item()
        == rows[0]["value"]
    )
    assert not Path("leaderboards").exists()


def test_evaluate_takes_the_size_and_mode_of_a_job(run, harness):
    run("--set", "train.preprocess=crop")
    (job,) = list_job_directories()
    report = json.loads(
        harness("evaluate", "tiny", "--checkpoint", str(job), "--dataset", "both", "--json").stdout
    )
    assert (report["inference"]["size"], report["inference"]["mode"]) == (16, "tile")


def test_predict_takes_a_checkpoint_and_refuses_initial_weights(harness):
    path = "images/photo0_0.png"
    (row,) = api.predict("cut", path, checkpoint="best.pt", mode="native").itertuples()
    np.testing.assert_array_equal(
        np.asarray(Image.open(row.mask)) > 0, np.asarray(Image.open(path)).mean(2) > 127.5
    )
    assert "no checkpoint" in harness("predict", "cut", path, status=2).stderr


def test_released_weights_set_the_mode_and_are_found_offline(run, harness, monkeypatch):
    digest = sha256(Path("best.pt").read_bytes()).hexdigest()
    released = {"files": {"best.pt": {"sha256": digest}}, "page": "the authors' page", "licence": "MIT"}
    released |= {"mode": "native", "trained_on": ["casia2"], "note": "a port"}
    replace_in_file("detectors/cut.py", "    def __init__", f"    released = {released}\n\n    def __init__")
    replace_in_file("test.yaml", "best.pt", "released")
    monkeypatch.setenv("HARNESS_WEIGHTS", str(Path("weights").absolute()))
    assert "the authors' page" in harness("download", "test.yaml", status=2).stderr
    assert "native resolution" in harness("run", "test.yaml", "--dry-run").stdout

    Path("weights/cut").mkdir(parents=True, exist_ok=True)
    shutil.move("best.pt", "weights/cut")
    assert "best.pt" in harness("download", "test.yaml").stdout
    record = run(protocol="test.yaml").record
    assert get_score_row(record, "cut", threshold="fixed")["value"] == compute_expected_f1(0.5)
    assert "cut: a port." in Path("leaderboards/test.md").read_text()
    assert find_table("Checkpoint", "leaderboards/test.md")[1][3:] == ["casia2", "unknown"]


def get_inference(detector, checkpoint, **settings):
    return RowRequest(detector, checkpoint, **settings).resolve()[1]


def test_training_arguments_set_the_size_and_mode():
    def save_checkpoint(**arguments):
        arguments = argparse.Namespace(image_size=48, output_dir=Path(), best=np.float64(1), **arguments)
        torch.save({"model": torch.nn.Linear(1, 1).state_dict(), "args": arguments}, "checkpoint-3.pth")

    save_checkpoint(if_padding=True, if_resizing=False)
    assert get_inference("cut", "checkpoint-3.pth") == Inference(48, "pad")
    assert get_inference("cut", "checkpoint-3.pth", size=32, mode="tile") == Inference(32, "tile")
    save_checkpoint(if_padding=False, if_resizing=True)
    assert get_inference("iml-vit", "checkpoint-3.pth") == Inference(48, "resize", antialias=False)
    save_checkpoint()  # another program's `args`
    assert get_inference("cut", "checkpoint-3.pth") == Inference(256)


def test_file_in_the_authors_format_takes_their_settings():
    for name in ("iml-vit", "mesorch", "trufor", "cat-net", "pscc-net"):
        assert get_inference(name, "best.pt") == get_inference(name, "released") != Inference(256)
    assert RowRequest("pscc-net", "best.pt").resolve()[0].options.to_python() == {
        "resize_probabilities": True
    }
    assert get_inference("trufor", "weights.safetensors") == Inference(256)


def test_default_size_is_reported_as_an_assumption(harness):
    arguments = ["predict", "cut", "--checkpoint", "best.pt", "images/photo0_0.png"]
    assert "the weights state no size" in harness(*arguments).stdout
    assert "the weights state no size" not in harness(*arguments, "--size", "256").stdout


def test_evaluate_prints_the_rows_of_score_and_one_legend(harness):
    shutil.copytree("both", "other")
    row_options = ["cut", "--checkpoint", "best.pt", "--mode", "native"]
    harness("predict", *row_options, "both/images", "--out", "out")
    expected = json.loads(harness("score", "out/maps", "--dataset", "both", "--json").stdout)["scores"]
    actual = json.loads(harness("evaluate", *row_options, "--dataset", "both", "--json").stdout)["scores"]
    assert [list(row) for row in actual] == [["dataset", "attack", *row] for row in expected]
    output = harness("evaluate", *row_options, "--dataset", "both", "other", "--trained-on", "both").stdout
    assert output.count("* oracle") == 1 and output.count("leaked: 24 of 24") == 2


def test_partial_copy_of_the_training_data_gives_only_a_lower_bound(harness):
    def get_leak_count(dataset):
        arguments = ["cut", "--checkpoint", "best.pt", "--size", "16", "--trained-on", "partial", "--json"]
        report = json.loads(harness("evaluate", *arguments, "--dataset", dataset).stdout)
        return report["datasets"][dataset]["leaked"]

    shutil.copytree("both", "partial")
    shutil.copytree("both", "unrelated")
    for path in Path("partial/images").iterdir():
        if not path.name.startswith("photo0_"):
            path.unlink()
    for pattern in ("images/photo0_*", "masks/photo0_*"):
        for path in Path("unrelated").glob(pattern):
            path.unlink()
    assert get_leak_count("both").startswith("at least ")
    assert get_leak_count("unrelated") == "unknown"


def test_frozen_weights_have_an_unknown_overlap(run):
    replace_in_file("detectors/cut.py", "torch.tensor(2.0)", "torch.tensor(0.5), requires_grad=False")
    add_row("cut")
    run()
    assert "cut: the weights were not trained here" in Path("leaderboards/study.md").read_text()
