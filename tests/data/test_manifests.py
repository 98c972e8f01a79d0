import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.dummy_datasets import DummyDatasets
from tests.support import create_custom_dataset, list_job_directories, replace_in_file, save_image

pytestmark = pytest.mark.usefixtures("project")

SPLIT = "{train: 12, val: 4, test: 8}"


def get_sample_names(*numbers):
    return sorted(f"photo{number // 2}_{number}" for number in numbers)


def load_split_names():
    dataset = create_custom_dataset()
    return [[cached.sample.name for cached in part] for part in (dataset.train, dataset.val, dataset.test)]


def write_list(path, numbers):
    Path(path).write_text("".join(f"{name}.png\n" for name in get_sample_names(*numbers)))


@pytest.fixture
def manifest(run):
    record = run("--set", "data.mine.split.seed=5").record
    return record, Path(shutil.copy(f"runs/splits/mine-{record['data'][0]['split']}.json", "kept.json"))


def test_manifest_reproduces_the_split_and_jobs(run, manifest):
    first, path = manifest
    replace_in_file("study.yaml", SPLIT, "kept.json")
    assert load_split_names() == [json.loads(path.read_text())[part] for part in ("train", "val", "test")]
    second = run().record
    assert (second["scores"], second["data"][0]["split"]) == (first["scores"], first["data"][0]["split"])
    assert len(list_job_directories()) == 1


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda: replace_in_file("kept.json", '"photo0_0"', '"photo0_9"'), "does not match its fingerprint"),
        (lambda: replace_in_file("kept.json", '"format": 1', '"format": 7'), "kept.json has format 7"),
        (
            lambda: replace_in_file("kept.json", '"format": 1', '"format": "1"'),
            "format: Input should be a valid integer",
        ),
        (lambda: replace_in_file("kept.json", '"val"', '"valid"'), "is not a split's manifest"),
        (lambda: Path("images/photo0_0.png").unlink(), "that this data lacks, such as 'photo0_0'"),
    ],
)
def test_invalid_manifest_is_rejected(run, manifest, corrupt, message):
    corrupt()
    assert message in run("--set", "data.mine.split=kept.json", status=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        "photo0_0\nphoto0_1\n",
        "\ufeffPHOTO0_0.PNG\r\n\r\n  photo0_1.jpg \r\n",
        '# mine\nD:\\data\\images\\photo0_0.png\n"/home/x/images/photo0_1.png"',
    ],
)
def test_list_defines_one_part_and_sizes_split_the_rest(text):
    Path("test.txt").write_bytes(text.encode())
    replace_in_file("study.yaml", SPLIT, "{train: 18, val: 4, test: test.txt}")
    train, val, test = load_split_names()
    assert (
        test == get_sample_names(0, 1)
        and len(val) == 4
        and sorted(train + val) == get_sample_names(*range(2, 24))
    )


def test_validation_is_drawn_from_the_training_list():
    write_list("train.txt", range(12))
    write_list("test.txt", range(20, 24))
    replace_in_file("study.yaml", SPLIT, "{train: train.txt, val: 2, test: test.txt}")
    train, val, test = load_split_names()
    assert (sorted(train + val), len(val), test) == (
        get_sample_names(*range(12)),
        2,
        get_sample_names(20, 21, 22, 23),
    )


@pytest.mark.parametrize(("by", "dropped", "leaked"), [("group", 2, 0), ("image", 0, 1)])
def test_leaks_in_lists_are_dropped_by_group_and_counted_by_image(run, by, dropped, leaked):
    for part, numbers in (("train", range(11)), ("val", range(17, 24)), ("test", range(11, 17))):
        write_list(f"{part}.txt", numbers)
    replace_in_file("study.yaml", SPLIT, f"{{train: train.txt, val: val.txt, test: test.txt, by: {by}}}")
    (stage,) = run().record["stages"]
    assert (stage["dropped"], stage["tests"][0]["leaked"]) == (dropped, leaked)


def test_every_invalid_list_row_is_reported(run):
    for directory in ("a", "b"):
        save_image(f"images/{directory}/photo50_0.png", np.full((16, 16, 3), ord(directory), np.uint8))
        save_image(f"masks/{directory}/photo50_0.png", np.eye(16, dtype=bool))
    Path("val.txt").write_text("photo0_0\na/photo50_0.png")
    Path("test.txt").write_text("photo0_0.png\nphoto99\nphoto50_0.png")
    message = run("--set", "data.mine.split={val: val.txt, test: test.txt}", status=2).stderr
    assert "3 problems" in message and "test.txt:1: 'photo0_0.png' is also listed at val.txt:1" in message
    assert "test.txt:2: 'photo99' names no image" in message and "'photo50_0.png' names 2 images" in message


def test_the_split_command_writes_manifests_and_trains_nothing(harness):
    report = json.loads(harness("data", "split", "study.yaml", "--json").stdout)
    assert json.loads(Path(report["splits"][0]["manifest"]).read_text())["test"] == load_split_names()[2]
    assert report["leaks"][0]["leaked"] == 0 and not Path("runs/jobs").exists()
    assert "runs/splits/mine-" in harness("data", "split", "study.yaml").stdout


def test_row_does_not_match_an_equal_name_in_another_directory(run):
    shutil.copytree("images", "other")
    Path("test.txt").write_text("images/photo0_0.png\nother/photo1_2.png")
    assert (
        "'other/photo1_2.png' names no image"
        in run("--set", "data.mine.split.test=test.txt", status=2).stderr
    )


def test_card_list_accepts_authentic_images_and_outdated_names(harness):
    DummyDatasets("data", 6).write_datasets("casia2")
    Path("test.txt").write_text("Au/Au_pla_00001.jpg\nTp/Tp_S_CRN_M_N_pla0002_pla0002_10102.tif")
    sizes = "{train: 3, val: 1, test: test.txt}"
    data = f"data.mine={{card: casia2, images: null, masks: null, source: null, split: {sizes}}}"
    (split,) = json.loads(harness("data", "split", "study.yaml", "--json", "--set", data).stdout)["splits"]
    assert json.loads(Path(split["manifest"]).read_text())["test"] == ["10102"]


def test_validation_excludes_test_sources_of_descendant_stages(run):
    shared = create_custom_dataset().val.samples[0].sample
    Path("other").mkdir()
    shutil.copy(shared.image, "other/a.png")
    shutil.copy(shared.mask, "other/a_mask.png")
    later = "data.other={images: other, masks: other}", "stages.later={from: main, test_on: other}"
    assert run("--set", later[0], "--set", later[1]).record["stages"][0]["dropped"] == 1
