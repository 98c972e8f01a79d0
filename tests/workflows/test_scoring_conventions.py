"""Copy-move datasets that have two ground truths: source and target, or target only."""

import json

import numpy as np
import pytest

from harness import score
from tests.support import save_image
from tests.workflows.test_scoring import get_value

COLUMN_INDEX = np.arange(80).reshape(8, 10) % 10
TARGET, SOURCE = COLUMN_INDEX < 3, COLUMN_INDEX >= 7
# All 3 target columns and 1 of the 3 source columns.
PROBABILITIES = np.select([TARGET, COLUMN_INDEX == 9], [230, 153]).astype(np.uint8)
EXPECTED_F1 = {"source and target": 2 * 4 / (4 + 6), "target only": 2 * 3 / (4 + 3)}
CASIA_NAME = "Tp_S_NNN_S_N_pla00001_pla00001_0000{}"


def write_coverage():
    for index in (1, 2):
        save_image(f"data/coverage/image/{index}t.tif", TARGET * np.uint8(index))
        save_image(f"data/coverage/mask/{index}forged.tif", TARGET)
        save_image(f"data/coverage/mask/{index}copy.tif", SOURCE)
        save_image(f"maps/{index}t.png", PROBABILITIES)


def write_casia_cmfd():
    for index in (1, 2):
        name = CASIA_NAME.format(index)
        save_image(f"data/casia-cmfd/{name}.tif", TARGET * np.uint8(index))
        colors = np.dstack([TARGET, SOURCE, ~(TARGET | SOURCE)]) * np.uint8(255)
        save_image(f"data/casia-cmfd/GT_Mask/{name}.png", colors)
        save_image(f"maps/{name}.png", PROBABILITIES)


@pytest.mark.parametrize(
    ("dataset", "write_dataset"), [("coverage", write_coverage), ("casia-cmfd", write_casia_cmfd)]
)
def test_both_conventions_are_labelled(harness, dataset, write_dataset):
    write_dataset()
    report = json.loads(harness("score", "maps", "--dataset", dataset, "--json").stdout)
    assert {name: get_value(rows) for name, rows in report["conventions"].items()} == pytest.approx(
        EXPECTED_F1
    )
    assert get_value(report["scores"]) == pytest.approx(EXPECTED_F1[report["convention"]]) == 0.8

    _, *sections = harness("score", "maps", "--dataset", dataset).stdout.split("Ground truth: ")
    for section, (convention, f1) in zip(sections, EXPECTED_F1.items(), strict=True):
        fixed_line = next(line for line in section.splitlines() if line.split()[:2] == ["image", "fixed"])
        assert section.startswith(convention) and fixed_line.split()[3] == f"{f1:.4f}"


def test_the_frame_keeps_one_row_for_each_score(working_directory):
    write_coverage()
    frame = score("maps", dataset="coverage", threshold=0.7)
    f1 = frame.query("metric == 'f1' and average == 'image'").set_index("threshold")
    assert f1.index.is_unique and frame.attrs["convention"] == "source and target"
    columns = ["value", "target_only_value"]
    assert f1.loc["fixed", columns].tolist() == pytest.approx(list(EXPECTED_F1.values()))
    assert f1.loc["validation", columns].tolist() == pytest.approx([2 * 3 / (3 + 6), 1])


def test_a_mask_without_a_target_leaves_the_first_convention(harness):
    write_casia_cmfd()
    mask_path = f"data/casia-cmfd/GT_Mask/{CASIA_NAME.format(2)}.png"
    forged = TARGET | SOURCE
    save_image(mask_path, np.dstack([forged & False, forged, ~forged]) * np.uint8(255))
    report = json.loads(harness("score", "maps", "--dataset", "casia-cmfd", "--json").stdout)
    assert list(report["conventions"]) == ["source and target"]
    assert get_value(report["scores"]) == pytest.approx(0.8)
    assert any("'target only' scores are absent" in note and mask_path in note for note in report["notes"])


def test_a_dataset_with_one_convention_has_no_labels(working_directory):
    for directory in ("images", "masks", "maps"):
        save_image(f"{directory}/a.png", TARGET)
    frame = score("maps", dataset=".")
    assert "convention" not in frame.attrs and "target_only_value" not in frame
