"""Image-level and permuted scores of external maps."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import logit

from harness import HarnessError, score
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from harness.workflows.scoring.leaderboard import list_required_images
from tests.support import replace_in_file, save_image
from tests.workflows.test_scoring import LEFT, get_row, get_value

MAXIMA, SCORES = [0.9, 0.95, 0.2, 0.2], [0.4, 0.1, 0.2, 0.3]  # only the first image is forged


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_maps(scores=SCORES, prefix=""):
    Path(f"{prefix}maps").mkdir()
    for index, (maximum, image_score) in enumerate(zip(MAXIMA, scores, strict=True)):
        np.savez(f"{prefix}maps/{index}_pred.npz", map=maximum * LEFT, score=image_score)
        save_image(f"{prefix}masks/{index}_gt.png", LEFT & (index == 0))


def test_the_default_image_score_is_the_maps_maximum():
    write_maps()
    frame = score("maps", masks="masks", key="map")
    values = [get_value(frame, f"image-{name}") for name in ("sensitivity", "specificity", "f1", "accuracy")]
    assert values == pytest.approx([1, 2 / 3, 2 / 3, 3 / 4])
    assert get_row(frame, "image-auc", threshold=None)["image_score"] == "maximum"


@pytest.mark.parametrize("is_logit", [False, True])
@pytest.mark.parametrize("options", [{"image_key": "score"}, {"image_scores": "scores.csv", "key": "map"}])
def test_a_tools_own_score_replaces_the_maximum(options, is_logit):
    scores = logit(SCORES) if is_logit else SCORES
    write_maps(scores)
    rows = [f"{index}.JPG,{value}" for index, value in enumerate(scores)]
    Path("scores.csv").write_text("\n".join(["name,score", *reversed(rows), ""]))
    frame = score("maps", masks="masks", image_logits=is_logit, **options)
    row = get_row(frame, "image-auc", threshold=None)
    assert (row["value"], row["image_score"]) == (1, "head")
    assert (get_value(frame, "image-sensitivity"), get_value(frame)) == (0, 1)


def test_the_image_threshold_comes_from_validation_images_and_not_from_the_pixel_threshold():
    write_maps()
    write_maps([0.255, 0.1, 0.1, 0.1], prefix="val-")
    options = {"masks": "masks", "image_key": "score"}
    frame = score("maps", validation_maps="val-maps", validation_masks="val-masks", **options)
    row = get_row(frame, "image-specificity", threshold="validation")
    assert (row["cut"], row["value"]) == pytest.approx((0.25, 2 / 3))
    frame = score("maps", threshold=0.35, **options)
    assert set(frame.query("metric == 'image-f1'").threshold) == {"fixed", "best"}
    assert any("Image-level metrics have no validation rule" in note for note in frame.attrs["notes"])


@pytest.mark.parametrize(
    ("value", "key", "message"),
    [
        (np.nan, "score", "image score NaN"),
        (2.5, "score", "2.5, outside 0 to 1.*--image-logits"),
        ([0.1, 0.9], "score", r"shape \(2,\).*one number"),
        (0.5, "scor", "no array 'scor'.*'score'"),
    ],
)
def test_an_invalid_image_score_is_refused(value, key, message):
    write_maps([value, *SCORES[1:]])
    with pytest.raises(HarnessError, match=message):
        score("maps", masks="masks", key="map", image_key=key)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,0.5\n1,0.5\n2,0.5", "3_pred.npz.*has no row"),
        ("0.jpg,0.5\n0.png,0.5", "csv:2: '0' is listed twice"),
        ("0,0.5\n1,high", "csv:2: expected name,score"),
        ("0,0.5\n1,0.5\n2,0.5\n3,0.5", "matches the row '0'"),  # the validation maps have the same names
    ],
)
def test_an_invalid_csv_file_is_refused(text, message):
    write_maps()
    write_maps(prefix="val-")
    Path("scores.csv").write_text(text)
    validation = {"validation_maps": "val-maps", "validation_masks": "val-masks"}
    with pytest.raises(HarnessError, match=message):
        score("maps", masks="masks", key="map", image_scores="scores.csv", **validation)


def test_image_scores_without_authentic_images_are_refused():
    write_maps()
    for index in range(1, 4):
        Path(f"masks/{index}_gt.png").unlink()
    with pytest.raises(HarnessError, match="need authentic images"):
        score("maps", masks="masks", image_key="score")


def test_invert_best_adds_oracle_rows_and_keeps_the_plain_ones():
    frame = score([0.9 * LEFT, 0.9 * ~LEFT], masks=[LEFT, LEFT], invert="best", threshold=0.3)
    for rule in ("fixed", "validation"):
        row = get_row(frame, "permuted-f1", threshold=rule)
        assert (get_value(frame, threshold=rule), row["value"], row["oracle"]) == (0.5, 1, True)


def test_a_protocol_without_validation_data_lists_only_test_images(project):
    replace_in_file("study.yaml", "train_on: mine, ", "")
    rows = list_required_images(prepare_data(make_plan("study.yaml"), Path()))
    assert [row["part"] for row in rows] == ["test"] * 8
