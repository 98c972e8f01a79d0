"""The data of a stage: `val_on`, sampling weights, and stages that only test."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from harness.errors import HarnessError
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from tests.support import replace_in_file, save_image


@pytest.fixture(autouse=True)
def second_dataset(project):
    """Add the entry `other`: six unrelated forgeries, with no split."""
    rng = np.random.default_rng(1)
    for index in range(6):
        save_image(f"other/images/{index}.png", rng.integers(0, 256, (16, 16, 3), np.uint8))
        save_image(f"other/masks/{index}.png", np.arange(256).reshape(16, 16) < 64)
    replace_in_file("study.yaml", "data:\n", "data:\n  other: {folder: other}\n")


def prepare_stages(*overrides, **options):
    return prepare_data(make_plan("study.yaml", overrides), Path("data"), **options).stages


def list_images(subset):
    return [cached.sample.image for cached in subset]


def test_val_on_uses_all_of_a_dataset_without_a_split():
    stage = prepare_stages("stages.main.val_on=other", "data.mine.split.val=0")["main"]
    assert list_images(stage.val) == sorted(Path("other/images").iterdir())
    assert (len(stage.train), stage.dropped_count) == (12, 0)


def test_the_plan_and_the_page_show_weights_and_validation_data(harness, run):
    options = ["--set", "stages.main={train_on: {mine: 2}, val_on: other}", "--set", "train.epochs=1"]
    assert "mine: 2 (validates on other)" in harness("run", "study.yaml", "--dry-run", *options).stdout
    assert run(*options).record["stages"][0]["weights"] == {"mine": 2}
    page = next(Path("leaderboards").glob("study*.md")).read_text()
    assert "mine (weight 2); validates on other" in page and "`val_on` uses all" in page


def test_val_on_excludes_images_that_a_descendant_tests_under_another_name():
    copy = "data.copy={folder: other, split: {train: 4, test: 2}}"
    stages = prepare_stages(copy, "stages.main.val_on=other", "stages.later={from: main, test_on: copy}")
    validated, tested = list_images(stages["main"].val), list_images(stages["later"].tests["copy"].images)
    assert sorted(validated + tested) == sorted(Path("other/images").iterdir())
    assert stages["main"].dropped_count == 2


def test_a_test_only_stage_has_no_training_data():
    stages = prepare_stages(
        "stages.plain={test_on: mine, attacks: jpeg 90}",
        "stages.tuned={val_on: mine, test_on: mine}",
        "stages.later={from: tuned, test_on: other}",
    )
    assert [(len(stage.train), len(stage.val)) for stage in stages.values()] == [
        (12, 4),
        (0, 0),
        (0, 4),
        (0, 4),
    ]
    assert stages["plain"].tests["mine"].leaked_count == 0
    assert len(stages["plain"].evaluation_subsets["mine", "jpeg 90"]) == 8


def test_only_relative_weights_change_the_content_hash():
    split = "data.other.split={train: 4, val: 2}"
    plain, weighted, scaled, equal = (
        prepare_stages(split, f"stages.main.train_on={value}")["main"].train
        for value in (
            "[mine, other]",
            "{mine: 3, other: 1}",
            "{mine: 0.3, other: 0.1}",
            "{mine: 1, other: 1}",
        )
    )
    assert weighted.mixture == ((12, Fraction(3, 4)), (4, Fraction(1, 4)))
    assert weighted.content_hash == scaled.content_hash
    assert len({plain.content_hash, weighted.content_hash, equal.content_hash}) == 3


def test_a_mapping_replaces_the_inherited_weights_and_set_changes_one():
    replace_in_file("study.yaml", "folder: other", "folder: other, split: {train: 4, val: 2}")
    replace_in_file("study.yaml", "train_on: mine", "train_on: {mine: 1, other: 2}")
    Path("child.yaml").write_text("extends: study.yaml\nstages: {main: {train_on: {other: 5}}}")
    assert make_plan("child.yaml").protocol.stages["main"].train_on == {"other": 5}
    plan = make_plan("study.yaml", ["stages.main.train_on.other=7"])
    assert plan.protocol.stages["main"].train_on == {"mine": 1, "other": 7}


def test_skip_missing_drops_a_stage_whose_validation_data_is_missing():
    tuned = "stages.tuned={train_on: mine, val_on: other, test_on: mine}"
    assert list(prepare_stages(tuned, "data.other.folder=absent", skip_missing=True)) == ["main"]


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (
            "{train_on: {mine: 0}}",
            r"study.yaml:\d+:\d+: stages.later.train_on.mine: should be greater than 0",
        ),
        ("{train_on: {mine: 1, other: }}", "train_on.other: has no value"),
        ("{train_on: {mien: 1}}", "did you mean 'mine'"),
        ("{train_on: other, val_on: mine}", "give it a split with a 'train' size"),
        ("{val_on: other, test_on: other}", "stage 'later' validates on all of 'other'"),
        ("{train_on: mine, val_on: other}\n  last: {from: later, test_on: other}", "validates on all of"),
        ("{from: main, val_on: other, test_on: mine}", "move 'val_on' there"),
        ("{val_on: other}", "a stage needs"),
    ],
)
def test_an_invalid_stage_is_rejected(stage, message):
    Path("study.yaml").write_text(Path("study.yaml").read_text() + f"  later: {stage}\n")
    with pytest.raises(HarnessError, match=message):
        make_plan("study.yaml")


def test_a_weight_cannot_be_set_in_a_list():
    with pytest.raises(HarnessError, match="'train_on' has no weights"):
        make_plan("study.yaml", ["stages.main.train_on.other=2"])
