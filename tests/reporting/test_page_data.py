"""Dataset metadata on a leaderboard: the copy-move convention, and authentic images in training lists."""

import csv
from pathlib import Path

import numpy as np
import pytest

from harness.artifacts.record import Record, serialize_record
from tests.support import add_detector, get_score_row, read_page_tables, replace_in_file, save_image

RECORD = Path("leaderboards/study.json")
PAGE = RECORD.with_suffix(".md")
PROTOCOL = """\
size: 16
data:
  both: {card: coverage, split: {train: 4, val: 2, test: 2, by: image}}
  target: {card: coverage, copy_source: false, split: {train: 4, val: 2, test: 2, by: image}}
  mine: {images: images, masks: masks}
detectors: [bright]
train: {epochs: 1, batch: 4}
stages:
  main: {train_on: both, test_on: [both, target, mine]}
score: {metrics: [f1], threshold: fixed}
"""


@pytest.fixture
def coverage_record(run):
    """In each image the target is bright, and the source, of the same area, is not."""
    rng = np.random.default_rng(0)
    target, source = np.zeros((2, 16, 16), bool)
    target[:4, :8] = source[8:12, :8] = True
    for number in range(1, 9):
        image = rng.integers(0, 100, (16, 16, 3)) + 150 * target[..., None]
        save_image(f"data/coverage/image/{number}t.png", image.astype(np.uint8))
        save_image(f"data/coverage/mask/{number}forged.png", target)
        save_image(f"data/coverage/mask/{number}copy.png", source)
    add_detector("bright", "(images.mean(1, keepdim=True) - 0.5) * 8")
    Path("study.yaml").write_text(PROTOCOL)
    return run().record


def test_every_output_names_the_copy_move_convention(coverage_record):
    header, row, *_ = read_page_tables(PAGE)[0]
    cells = dict(zip(header, row, strict=True))
    assert cells["COVERAGE (source and target) F1"] == "**0.667**"
    assert cells["COVERAGE (target only) F1"] == "**1.000**"
    assert "mine F1" in cells
    assert read_page_tables("leaderboards/index.md")[0][1][4].endswith(
        "COVERAGE (source and target), COVERAGE (target only)"
    )
    assert r"\shortstack{COVERAGE\\(target only)}" in RECORD.with_suffix(".tex").read_text(encoding="utf-8")
    with RECORD.with_suffix(".csv").open(encoding="utf-8") as file:
        conventions = {(row["dataset"], row["convention"]) for row in csv.DictReader(file)}
    assert conventions == {("both", "source and target"), ("target", "target only"), ("mine", "")}


def test_a_record_without_the_convention_names_none_until_a_run_adds_it(coverage_record, run, harness):
    for entry in coverage_record["data"]:
        entry.pop("copy_source", None)
    RECORD.write_text(serialize_record(Record.model_validate(coverage_record)), encoding="utf-8")
    harness("report")
    outputs = "".join(path.read_text(encoding="utf-8") for path in RECORD.parent.rglob("*.*"))
    assert "source and target" not in outputs and "target only" not in outputs
    harness("check", "study.yaml", "--device", "cpu")
    add_detector("red", "images[:, :1]")
    record = run("--detector", "red").record
    assert get_score_row(record, "bright", dataset="target") and "(target only)" in PAGE.read_text(
        encoding="utf-8"
    )


def test_the_page_counts_authentic_images_in_the_training_list(run):
    rng = np.random.default_rng(1)
    for index in range(5):
        save_image(f"authentic/photo9{index}_real.png", rng.integers(0, 160, (16, 16, 3), np.uint8))
    replace_in_file("study.yaml", "    split:", "    authentic: authentic\n    split:")
    assert "untrained_authentic" not in run().record["data"][0]
    names = [f"photo{index // 2}_{index}.png" for index in range(16)] + [
        "photo90_real.png",
        "photo91_real.png",
        "photo92_real.png",
    ]
    Path("train.txt").write_text("\n".join(names))
    Path("test.txt").write_text("\n".join(f"photo{index // 2}_{index}.png" for index in range(16, 24)))
    replace_in_file(
        "study.yaml", "{train: 12, val: 4, test: 8}", "{train: train.txt, val: 4, test: test.txt}"
    )
    assert run().record["data"][0]["untrained_authentic"] == 3
    assert "name 3 authentic images, which are neither trained nor tested on" in PAGE.read_text("utf-8")
