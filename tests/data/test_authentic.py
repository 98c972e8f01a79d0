"""`train.authentic`: which authentic images are trained on, validated on and tested."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from harness.config.training import TrainingConfig
from harness.errors import HarnessError
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from tests.support import replace_in_file, save_image

AUTHENTIC = "train.authentic=true"


@pytest.fixture(autouse=True)
def authentic_images(project):
    """Add the originals of the 12 photos, and 12 images from which no forgery was made."""
    rng = np.random.default_rng(2)
    for index in range(24):
        save_image(f"originals/photo{index}_original.png", rng.integers(0, 256, (16, 16, 3), np.uint8))
    replace_in_file("study.yaml", "    masks: masks\n", "    masks: masks\n    authentic: originals\n")


def prepare(*overrides, detectors=()):
    return prepare_data(make_plan("study.yaml", overrides, detectors), Path("data"))


def select_splits(data, stage="main"):
    stage_data = data.stages[stage].select_training_data(TrainingConfig(authentic=True))
    return stage_data.train, stage_data.val, stage_data.tests["mine"].images


def list_photos(subset, *, forged):
    return {cached.sample.image.stem.split("_")[0] for cached in subset if cached.metadata.forged == forged}


def test_originals_follow_their_forgeries_and_the_rest_follow_the_proportions():
    before, after = prepare(), prepare(AUTHENTIC)
    splits = select_splits(after)
    for subset, unrelated_count in zip(splits, (6, 2, 4), strict=True):
        hosts, originals = list_photos(subset, forged=True), list_photos(subset, forged=False)
        assert hosts <= originals and len(originals - hosts) == unrelated_count
    assert len(set().union(*(list_photos(subset, forged=False) for subset in splits))) == 24
    assert after.datasets["mine"].manifest.parts == before.datasets["mine"].manifest.parts
    plain = after.stages["main"].select_training_data(TrainingConfig())
    assert plain.train.content_hash == before.stages["main"].train.content_hash
    assert plain.val.content_hash == before.stages["main"].val.content_hash
    assert len(list_photos(before.stages["main"].tests["mine"].images, forged=False)) == 4 + 12


def test_test_sets_do_not_depend_on_the_selected_rows():
    rows = "detectors=[tiny, {name: tiny, label: other, train: {authentic: true}}]"
    selected, expected = prepare(rows, detectors=["tiny"]), prepare(AUTHENTIC)
    assert select_splits(selected)[2].content_hash == select_splits(expected)[2].content_hash


def test_an_added_row_cannot_train_on_images_that_the_listed_rows_test():
    shutil.copy("detectors/tiny.py", "detectors/added.py")
    replace_in_file("study.yaml", "[tiny]", "[{name: tiny, train: {authentic: false}}]")
    replace_in_file("study.yaml", "  epochs: 3", "  authentic: true")
    with pytest.raises(HarnessError, match="add it to 'detectors'"):
        prepare(detectors=["added"])


def test_a_descendant_does_not_test_what_an_ancestor_trained_on():
    data = prepare(
        "stages.main.train.authentic=true", "stages.later={from: main, train_on: mine, test_on: mine}"
    )
    train, val, _ = select_splits(data)
    tested = list_photos(data.stages["later"].tests["mine"].images, forged=False)
    assert len(tested) == 8 and tested.isdisjoint(list_photos([*train, *val], forged=False))


def test_a_source_without_forgeries_is_weighted_and_leaks_no_copy():
    shutil.copytree("originals", "copies")
    data = prepare(
        AUTHENTIC,
        "data.copies={authentic: copies, split: {train: 1.0}}",
        "stages.main={train_on: {mine: 3, copies: 1}, val_on: mine}",
    )
    train, val, test = select_splits(data)
    assert [(size, float(weight)) for size, weight in train.mixture] == [(24, 0.75), (12, 0.25)]
    assert list_photos(train, forged=False).isdisjoint(list_photos([*val, *test], forged=False))
    assert (len(data.stages["main"].train), data.stages["main"].train.mixture) == (12, ())


def write_lists(**parts):
    for part, (photos, originals) in parts.items():
        names = [f"photo{photo}_{2 * photo + copy}.png" for photo in photos for copy in (0, 1)]
        Path(f"{part}.txt").write_text("\n".join(names + [f"photo{n}_original.png" for n in originals]))
    return "data.mine.split={train: train.txt, val: val.txt, test: test.txt}"


@pytest.mark.parametrize(("by", "trained", "leaked_count"), [("group", {20}, 0), ("image", {3, 20}, 2)])
def test_lists_name_their_authentic_images(by, trained, leaked_count):
    split = write_lists(train=([0, 1], [3, 20]), val=([2], [21]), test=([3], []))
    data = prepare(AUTHENTIC, split, f"data.mine.split.by={by}")
    train, val, test = (list_photos(subset, forged=False) for subset in select_splits(data))
    assert (train, val) == ({f"photo{index}" for index in trained}, {"photo21"})
    assert test.isdisjoint(train | val)
    assert data.stages["main"].tests["mine"].leaked_count == leaked_count


def test_a_manifest_keeps_the_assignment_when_images_are_added():
    first = prepare(AUTHENTIC, "data.mine.split.seed=3")
    for index in range(30, 40):
        save_image(f"originals/photo{index}_new.png", np.full((16, 16, 3), index, np.uint8))
    second = prepare(AUTHENTIC, f"data.mine.split={first.manifests['mine']}")
    for before, after in zip(select_splits(first)[:2], select_splits(second)[:2], strict=True):
        assert before.content_hash == after.content_hash


def test_a_stage_that_only_tests_excludes_the_authentic_training_images_of_a_manifest():
    first = prepare(AUTHENTIC)
    second = prepare(f"data.mine.split={first.manifests['mine']}", "stages.other={test_on: mine}")
    assert second.stages["other"].tests["mine"].images.content_hash == select_splits(first)[2].content_hash


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([AUTHENTIC, "data.mine.authentic=false"], r"set data.mine.authentic to a directory"),
        (
            ["data.real={authentic: originals}", "stages.main.test_on=real"],
            "'real' has only authentic images",
        ),
        (
            [
                "data.real={authentic: originals, split: {train: 4, val: 4}}",
                "stages.main.train_on=[mine, real]",
            ],
            "with 'train.authentic: true'",
        ),
        (
            [
                AUTHENTIC,
                "data.real={authentic: originals, split: {train: 4, val: 4}}",
                "stages.main.train_on=real",
            ],
            "'train_on' has no forgery",
        ),
        (["data.casia2={authentic: originals}"], "'casia2' is a dataset card"),
    ],
)
def test_a_conflict_is_rejected_with_a_fix(overrides, message):
    with pytest.raises(HarnessError, match=message):
        prepare(*overrides)


def test_the_log_and_the_page_give_the_counts(run):
    result = run("--set", AUTHENTIC, "--set", "train.epochs=1")
    expected = "adds 12 training and 4 validation images"
    assert expected in result.stderr
    assert any(expected in page.read_text() for page in Path().rglob("study*.md"))
