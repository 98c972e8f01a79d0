"""Records in which an earlier release scored IoU, MCC or image AUC under another definition."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from harness.artifacts.record import Record, read_record, serialize_record
from tests.stored.make import STORED
from tests.support import add_detector, get_score_row, read_page_tables, replace_in_file, save_image

RECORD = Path("leaderboards/study.json")
PAGE = RECORD.with_suffix(".md")
BRIGHTNESS = "(images.mean(1, keepdim=True) - 0.5) * 8"


def read_csv_rows():
    with RECORD.with_suffix(".csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def legacy_record(run, harness):
    """A record ranked by IoU, where the per-image IoU of 'bright' is 0.456 at its own threshold."""
    add_detector("bright", BRIGHTNESS)
    add_detector("red", "0.5 - images[:, :1]")
    replace_in_file("study.yaml", "[tiny]", "[bright, red]\nscore: {metrics: [iou]}")
    record = run().record
    for row in record["scores"] + record["breakdowns"] + record["standings"]:
        if (row["detector"], row["average"], row["threshold"]) == ("bright", "image", "validation"):
            if "table" in row:
                row["seeds"] = [0.456]
            elif row["metric"] == "iou":
                row |= {"value": 0.456, "cut": 0.01}
    RECORD.write_text(serialize_record(Record.model_validate(record)), encoding="utf-8")
    return record


def test_every_output_marks_a_legacy_score_beside_current_scores(legacy_record, run):
    run("--detector", "red")
    _, bright, red, *_ = read_page_tables(PAGE)[0]
    assert bright[2] == "**0.456**‡" and "‡" not in red[2]
    assert "‡ Scored by an earlier release" in PAGE.read_text(encoding="utf-8")
    assert read_page_tables("leaderboards/index.md")[0][1][3] == "0.456‡"
    assert "not at F1's" in Path("leaderboards/index.md").read_text(encoding="utf-8")
    latex = RECORD.with_suffix(".tex").read_text(encoding="utf-8")
    assert r"\textbf{0.456}$^\ddagger$" in latex and "not at F1's" in latex
    marked = [row for row in read_csv_rows() if row["legacy"] == "True"]
    assert {(row["detector"], row["metric"], row["cut"]) for row in marked} == {("bright", "iou", "0.01")}

    run()
    assert "‡" not in PAGE.read_text(encoding="utf-8") and "legacy" not in RECORD.read_text(encoding="utf-8")


def test_reading_preserves_values_and_compares_thresholds_per_seed(working_directory):
    stored = json.loads((STORED / "record-2.json").read_bytes())
    for row in stored["scores"]:
        if row["threshold"] == "validation":
            row["seeds"] = [{"value": row["value"], "cut": 0.4}, {"value": row["value"], "cut": 0.5}]
    stored["breakdowns"] = []
    index, changed = next(
        (index, row)
        for index, row in enumerate(stored["scores"])
        if (row["metric"], row["threshold"]) == ("mcc", "validation")
    )
    changed["seeds"][1]["cut"] = 0.6
    Path("record.json").write_text(json.dumps(stored))
    scores = read_record(Path("record.json")).to_dict()["scores"]
    assert scores[index].pop("legacy") and scores == stored["scores"]


def test_check_skips_legacy_scores_with_the_reason_and_compares_the_others(legacy_record, harness):
    arguments = ("check", "study.yaml", "--device", "cpu")
    assert "another release wrote it" in harness("check", status=1).stdout
    harness("report")
    for depth in ("weights", "train"):
        output = harness(*arguments, "--depth", depth).stdout
        assert "gave IoU and MCC their own validation thresholds" in output
    get_score_row(legacy_record, "red", "iou")["value"] /= 2  # at F1's threshold, so it is compared
    RECORD.write_text(serialize_record(Record.model_validate(legacy_record)), encoding="utf-8")
    harness("report")
    assert "main/mine iou image validation" in harness(*arguments, status=1).stdout


def test_an_image_auc_from_resized_maps_is_marked_and_not_compared(run, harness):
    rng = np.random.default_rng(0)
    for index in range(4):
        save_image(f"authentic/photo9{index}_real.png", rng.integers(0, 160, (24, 24, 3), np.uint8))
    add_detector("bright", BRIGHTNESS)
    replace_in_file("study.yaml", "[tiny]", "[bright]\nscore: {resolution: original}")
    replace_in_file("study.yaml", "    split:", "    authentic: authentic\n    split:")
    record = run().record
    assert "‡" not in PAGE.read_text(encoding="utf-8")
    row = get_score_row(record, "Mean training mask", "image-auc", threshold=None)
    del row["before_resize"]
    row["value"] = 0.75
    RECORD.write_text(serialize_record(Record.model_validate(record)), encoding="utf-8")
    harness("report")
    page = PAGE.read_text(encoding="utf-8")
    assert "0.750‡" in page and "highest value after resizing" in page and "not at F1's" not in page
    assert "took the image score after resizing" in harness("check", "study.yaml", "--device", "cpu").stdout
