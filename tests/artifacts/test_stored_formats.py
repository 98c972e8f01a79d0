"""Files that earlier code wrote must still open. `python -m tests.stored.make` makes the samples."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from scipy.signal import correlate
from scipy.special import expit

from tests.stored.make import SAMPLES, STORED, write_project
from tests.support import list_job_directories, replace_in_file

RUN = ("run", "sample.yaml", "--device", "cpu")
SPLIT = "{train: 12, val: 4, test: 8}"


def parametrize_samples(kind):
    return pytest.mark.parametrize("sample", sorted(STORED.glob(f"{kind}-*")), ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def sample_project(working_directory):
    write_project()


def increment_format(path):
    stored = json.loads(Path(path).read_bytes())
    Path(path).write_text(json.dumps({"format": stored["format"] + 1, "laid out": "otherwise"}))


def test_each_current_format_has_a_sample():
    assert [name for _, name in SAMPLES.values() if not (STORED / name).exists()] == []


@parametrize_samples("manifest")
def test_stored_manifest_decides_a_run(harness, sample):
    stored = json.loads(sample.read_bytes())
    shutil.copy(sample, "split.json")
    replace_in_file("sample.yaml", SPLIT, "split.json")
    (data,) = json.loads(harness(*RUN, "--json").stdout)["data"]
    assert [data[key] for key in ("train", "val", "test", "split")] == [12, 4, 8, stored["fingerprint"]]
    listed = json.loads(harness("score", "--protocol", "sample.yaml", "--list-images", "--json").stdout)
    assert sorted(Path(row["image"]).stem for row in listed if row["part"] == "test") == sorted(
        stored["test"]
    )


@parametrize_samples("job")
@pytest.mark.parametrize("shared_code", ["as it is", "changed"])
def test_stored_job_predicts_from_its_weights(harness, monkeypatch, sample, shared_code):
    if shared_code == "changed":
        monkeypatch.setattr("harness.workflows.loading.hash_shared_sources", lambda: "another")
    shutil.rmtree("detectors")
    shutil.copytree(sample, "job")
    output = json.loads(harness("predict", "job", "images/photo0_0.png", "--device", "cpu", "--json").stdout)
    assert output["threshold"] == json.loads((sample / "threshold.json").read_bytes())["threshold"]
    weights = load_file(sample / "weights.safetensors")
    pixels = np.asarray(Image.open("images/photo0_0.png")).transpose(2, 0, 1) / 255 - 0.5
    padded = np.pad(pixels, [(0, 0), (1, 1), (1, 1)])
    expected = expit(correlate(padded, weights["conv.weight"][0], "valid")[0] + weights["conv.bias"])
    actual = np.asarray(Image.open(Path(output["out"], "maps", "photo0_0.png"))) / 65535
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@parametrize_samples("record")
def test_stored_record_gives_its_page_and_exports(harness, sample):
    Path("leaderboards").mkdir()
    path = Path(shutil.copy(sample, "leaderboards"))
    harness("report")
    harness("check")
    record = json.loads(sample.read_bytes())
    with path.with_suffix(".csv").open(encoding="utf-8") as file:
        exported = [(row["detector"], row["value"]) for row in csv.DictReader(file)]
    scores = [
        (row["detector"], "" if row["value"] is None else str(row["value"])) for row in record["scores"]
    ]
    assert exported[: len(scores)] == scores
    selector = {key: record["score"][key] for key in ("average", "threshold")} | {
        "metric": "f1",
        "attack": None,
    }
    headline = [row["value"] for row in record["scores"] if selector.items() <= row.items()]
    for suffix in (".md", ".tex"):
        text = path.with_suffix(suffix).read_text(encoding="utf-8")
        assert headline and all(f"{value:.3f}" in text for value in headline)
    assert path.read_bytes() == sample.read_bytes()


def assert_rejected(harness, path, commands, status=2):
    before, version = Path(path).read_bytes(), json.loads(Path(path).read_bytes())["format"]
    for arguments in commands:
        message = " ".join(harness(*arguments, status=status).output.split())
        name = Path(path).parent.name if Path(path).name == "job.json" else Path(path).name
        assert name in message and f"format {version}" in message and "upgrade" in message, arguments
    assert Path(path).read_bytes() == before


def test_newer_manifest_is_rejected(harness):
    increment_format(shutil.copy(STORED / SAMPLES["manifest"][1], "split.json"))
    replace_in_file("sample.yaml", SPLIT, "split.json")
    scoring = ("score", "masks", "--protocol", "sample.yaml", "--label", "Outside")
    other_commands = [("data", "split", "sample.yaml"), ("check", "sample.yaml", "--update"), scoring]
    assert_rejected(harness, "split.json", [RUN, *other_commands])


def test_newer_job_or_record_is_rejected_and_unmodified(harness):
    harness(*RUN)
    record, job = Path("leaderboards/sample.json"), list_job_directories()[0]
    original = record.read_bytes()
    increment_format(record)
    scoring = ("score", "masks", "--protocol", "sample.yaml", "--label", "Outside")
    assert_rejected(harness, record, [RUN, ("report",), scoring, ("clean",), ("clean", "unused-jobs")])
    assert_rejected(harness, record, [("check", "sample.yaml", "--update")])
    assert_rejected(harness, record, [("check",), ("check", "sample.yaml")], status=1)
    record.write_bytes(original)

    increment_format(job / "job.json")
    commands = [RUN, ("predict", str(job), "images"), ("clean", job.name), ("clean", "jobs")]
    commands += [("check", "sample.yaml", "--depth", "weights"), ("check", "sample.yaml", "--update")]
    assert_rejected(harness, job / "job.json", commands)
    (job / "weights.safetensors").rename(job / "named-otherwise")
    assert_rejected(harness, job / "job.json", commands[:-1])
    assert "newer format (4)" in harness("clean").stdout
