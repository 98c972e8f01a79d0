"""Files of pairs and split lists: other projects' formats, repeated rows, filters and authentic images."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from harness.config.data import DatasetConfig
from harness.data.cache import CacheStore
from harness.data.dataset import index_dataset, load_dataset
from harness.errors import HarnessError
from harness.utils.grouping import find_connected_groups
from tests.dummy_datasets import DummyDatasets
from tests.support import read_sample, replace_in_file, save_image

pytestmark = pytest.mark.usefixtures("working_directory")

FORGED_ROWS = [f"fake/{index}.png,gt/{index}.png" for index in range(6)]


@pytest.fixture
def images():
    """Six forgeries in fake/, whose masks in gt/ mark two rows of 16, and six authentic images in real/."""
    rng = np.random.default_rng(0)
    for index in range(6):
        save_image(f"fake/{index}.png", rng.integers(0, 256, (16, 16, 3), np.uint8))
        save_image(f"real/r{index}.png", rng.integers(0, 256, (16, 16, 3), np.uint8))
        mask = np.zeros((16, 16), bool)
        mask[index : index + 2] = True
        save_image(f"gt/{index}.png", mask)


def write_lines(path, *lines):
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def create_dataset(name="custom", **settings):
    data = DatasetConfig.model_validate(settings)
    return load_dataset(name, data, index_dataset(name, data, Path("data")), CacheStore(Path("cache"), 16))


def list_stems(subset):
    return [cached.sample.image.stem for cached in subset]


PEER_LISTS = {
    "mvss.txt": "./my set/0.png ./my gt/0.png 1\r\n./my set/1.png ./my gt/1.png 3\r\n./real/r0.png None 0",
    "cat-net.txt": "my set/0.png,my gt/0.png,0.jpg\nmy set/1.png,my gt/1.png,1.jpg\nreal/r0.png,None,2.jpg",
    "tabs.tsv": "# comment\nmy set\\0.png\tmy gt\\0.png\n\nmy set\\1.png\tmy gt\\1.png\nreal\\r0.png\t0\n",
    "quoted.csv": '"my set/0.png";"my gt/0.png"\n"my set/1.png";"my gt/1.png"\n;\n"real/r0.png";\n',
    "excel.csv": "sep=|\nmy set/0.png|my gt/0.png\nmy set/1.png | my gt/1.png\nreal/r0.png|Negative\n",
    "title.csv": "Run 1;;\nmask,image\nmy gt/0.png,my set/0.png\nmy gt/1.png,my set/1.png\nNone,real/r0.png",
    "null.json": '[["my set/0.png", "my gt/0.png"], ["my set/1.png", "my gt/1.png"], ["real/r0.png", null]]',
}


@pytest.mark.parametrize("name", PEER_LISTS)
def test_peer_list_is_read_as_pairs_and_as_a_split_list(images, name):
    Path("fake").rename("my set")
    Path("gt").rename("my gt")
    Path(name).write_bytes(PEER_LISTS[name].encode())
    dataset = create_dataset(pairs=name)
    assert [str(cached.sample.mask) for cached in dataset.test] == ["my gt/0.png", "my gt/1.png"]
    assert list_stems(dataset.authentic) == ["r0"]
    dataset = create_dataset(images="my set", masks="my gt", authentic="real", split={"train": name})
    assert list_stems(dataset.train) == ["0", "1"]
    assert list_stems(dataset.authentic) == ["r1", "r2", "r3", "r4", "r5"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("fake/1.png", r"list.txt:2: 'fake/1.png' has no mask"),
        ("fake/1.png 1", r"list.txt:2: 'fake/1.png' has no mask"),
        ("fake/1.png None 1", r"list.txt:2: 'fake/1.png' has label 1 \(forged\) and no mask"),
        ("./fake/0.png None 0", "rows 1 and 2 both list fake/0.png, as forged and as authentic"),
        ("fake/0.png gt/1.png 2", "rows 1 and 2 both list fake/0.png, with label '1' and '2'"),
    ],
)
def test_ambiguous_pair_row_is_rejected(images, row, message):
    with pytest.raises(HarnessError, match=message):
        create_dataset(pairs=write_lines("list.txt", "fake/0.png gt/0.png 1", row))


def test_repeated_row_counts_once_however_its_path_is_spelled(images, harness):
    Path("link").symlink_to("fake")
    spellings = [
        "fake/0.png",
        "./fake/0.png",
        "gt/../fake//0.png",
        "link/0.png",
        Path("fake/0.png").absolute(),
    ]
    write_lines("list.csv", "image,mask", *FORGED_ROWS[:2], *(f"{path},./gt/0.png" for path in spellings))
    expected = create_dataset(pairs=write_lines("clean.txt", *FORGED_ROWS[:2]))
    dataset = create_dataset(pairs="list.csv")
    assert (dataset.test.content_hash, dataset.manifest) == (expected.test.content_hash, expected.manifest)
    assert "such as rows 2 and 4; each counts once" in harness("data", "check", "list.csv").stdout


def test_masks_of_one_image_are_joined_in_any_row_order(images):
    rows = [f"fake/0.png,gt/{index}.png" for index in (0, 1, 5)]
    dataset = create_dataset(pairs=write_lines("list.txt", *rows), split={"test": "list.txt"})
    [cached] = dataset.test
    assert np.flatnonzero(read_sample(cached.sample)[1].all(axis=1)).tolist() == [0, 1, 2, 5, 6]
    assert cached.metadata.forged_share == 5 / 16
    assert (
        create_dataset(pairs=write_lines("list.txt", *rows[::-1])).test.content_hash
        == dataset.test.content_hash
    )


def test_equal_stems_get_distinct_names_from_absolute_and_relative_paths(images):
    shutil.copytree("fake", "other")
    write_lines("list.txt", FORGED_ROWS[0], f"{Path('other/0.png').absolute()},gt/1.png")
    assert create_dataset(pairs="list.txt").manifest.parts["test"] == ["fake/0.png", "other/0.png"]


@pytest.mark.parametrize(
    ("where", "expected_forged", "expected_authentic"),
    [
        ({"part": "test"}, ["1", "2"], ["r1", "r3"]),
        ({"kind": "splicing"}, ["0", "1"], ["r0", "r1", "r2", "r3"]),
        ({"kind": "splicing", "part": ["train", "val"]}, ["0"], ["r0", "r2", "r3"]),
        ({"attack": "jpeg"}, ["2"], ["r2"]),
    ],
)
def test_where_filters_authentic_rows(images, where, expected_forged, expected_authentic):
    write_lines(
        "list.csv",
        "image,mask,part,kind,attack",
        f"{FORGED_ROWS[0]},train,splicing,none",
        f"{FORGED_ROWS[1]},test,splicing,none",
        f"{FORGED_ROWS[2]},test,removal,jpeg",
        "real/r0.png,,train,authentic,none",
        "real/r1.png,,Test,None,none",
        "real/r2.png,,val,,jpeg",
        "real/r3.png,,,Real,none",
    )
    dataset = create_dataset(pairs="list.csv", where=where)
    assert (list_stems(dataset.test), list_stems(dataset.authentic)) == (expected_forged, expected_authentic)


def test_where_rejects_an_attribute_whose_authentic_values_are_all_unknown(images):
    write_lines("list.csv", "image,mask,origin", f"{FORGED_ROWS[0]},casia", "real/r0.png,,coco")
    with pytest.raises(HarnessError, match=r"authentic images have origin 'coco'.*'where\.origin'"):
        create_dataset(pairs="list.csv", where={"origin": "casia"})
    assert list_stems(create_dataset(pairs="list.csv", where={"origin": ["casia", "coco"]}).authentic) == [
        "r0"
    ]


SPELLINGS = ["café noir", "café noir", "CAFÉ\u00a0NOIR", unicodedata.normalize("NFD", "Café  noir\u200b")]


def test_attributes_and_sources_ignore_case_unicode_form_and_spacing(images, harness):
    values = [*SPELLINGS, "cafe noir", "other"]
    sources = [*SPELLINGS, "N/A", "N/A"]
    write_lines(
        "list.csv",
        "image,mask,Shot\u00a0Type,source",
        *map(",".join, zip(FORGED_ROWS, values, sources, strict=True)),
    )
    dataset = create_dataset(pairs="list.csv", where={"SHOT type": "Café Noir"})
    assert list_stems(dataset.test) == ["0", "1", "2", "3"]
    report = json.loads(harness("data", "check", "list.csv", "--json").stdout)
    assert report["attributes"] == {"shot type": {"café noir": 4, "cafe noir": 1, "other": 1}}
    groups = json.loads(harness("data", "audit", "list.csv", "--json").stdout)["groups"]
    assert groups == [[f"fake/{index}.png" for index in range(4)]]


def test_source_pattern_ignores_case_unicode_form_and_spacing(images):
    for index, prefix in enumerate([*SPELLINGS[:3], unicodedata.normalize("NFD", "café noir"), "café vert"]):
        for directory in ("fake", "gt"):
            save_image(f"named/{directory}/{prefix}_{index}.png", np.eye(16, dtype=bool))
    data = DatasetConfig(images="named/fake", masks="named/gt", source=r"^(café \w+)_")
    listing = index_dataset("custom", data, Path()).listing
    groups = find_connected_groups({sample.name: sample.sources for sample in listing.samples})
    assert sorted(map(len, groups)) == [1, 4] and not listing.issues


@pytest.mark.parametrize("template", ["Scene {}", "SCENE {}", "authentic scene {}"])
def test_source_names_do_not_collide_with_content_groups(images, harness, template):
    rows = [f"{row},{template.format(index // 2)}" for index, row in enumerate(FORGED_ROWS)]
    write_lines("list.csv", "image,mask,source", *rows, *(f"real/r{index}.png,," for index in range(6)))
    groups = json.loads(harness("data", "audit", "list.csv", "--authentic", "--json").stdout)["groups"]
    assert sorted(groups) == [[f"fake/{index}.png", f"fake/{index + 1}.png"] for index in (0, 2, 4)]


@pytest.mark.parametrize("row", ["Au/3.tif", "image/3.tif", "3.tif", "3", "./COVER/x/3.tif None 0"])
@pytest.mark.parametrize("has_originals", [False, True])
def test_listed_original_is_never_matched_to_its_forgery(row, has_originals):
    root = DummyDatasets("data", 4).write_datasets("coverage")
    if not has_originals:
        (root / "coverage/image/3.tif").unlink()
    dataset = create_dataset("coverage", split={"test": write_lines("test.txt", "1t.tif", "x/2t.tif", row)})
    assert list_stems(dataset.test) == ["1t", "2t"]


@pytest.mark.parametrize("row", ["Real/2.png", "elsewhere/2.png,None", "2.jpg 0"])
def test_absent_authentic_image_is_not_matched_to_a_forgery_of_the_same_stem(images, row):
    shutil.rmtree("real")
    dataset = create_dataset(images="fake", masks="gt", split={"test": write_lines("test.txt", "0.png", row)})
    assert list_stems(dataset.test) == ["0"]
    assert "test.txt lists 1 authentic images that this data lacks" in dataset.list_notes[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("fake/2.png None 0", "is listed as authentic, but is a forgery"),
        ("r2.png 1", "is listed as forged, but is authentic"),
        ("r2.png,gt/2.png", "names no image"),
    ],
)
def test_split_row_that_contradicts_the_data_is_rejected(images, row, message):
    split = {"test": write_lines("test.txt", "0.png", row)}
    with pytest.raises(HarnessError, match=f"test.txt:2: .* {message}"):
        create_dataset(images="fake", masks="gt", authentic="real", split=split)


def test_split_rows_that_the_card_or_where_excludes_are_noted():
    root = DummyDatasets("data", 2).write_datasets("casia1")
    names = sorted(path.name for path in (root / "casia1/Sp").iterdir())
    write_lines("test.txt", *names, "Sp/Sp_D_NRN_A_sce0011_cha0011_0542.jpg,Gt/absent_gt.png")
    dataset = create_dataset("casia1", where={"kind": "splicing"}, split={"test": "test.txt"})
    assert [stem[:4] for stem in list_stems(dataset.test)] == ["Sp_D", "Sp_D"]
    assert [note.partition(", such")[0] for note in dataset.list_notes] == [
        "test.txt lists 2 images that 'where' excludes",
        "test.txt lists 1 images that the dataset card excludes",
    ]


@pytest.fixture
def list_split(images):
    return {
        "train": write_lines("train.txt", "0.png", "1.png", "r0.png 0", "real/r1.png", "real/absent.png"),
        "val": write_lines("val.txt", "2.png", "real/r2"),
        "test": write_lines("test.txt", "3.png", "real/r3.png"),
    }


@pytest.mark.parametrize("authentic", [False, "real"])
def test_authentic_training_images_are_not_tested_under_lists_or_their_manifest(list_split, authentic):
    first = create_dataset(images="fake", masks="gt", authentic=authentic, split=list_split)
    assert list_stems(first.authentic) == (["r3", "r4", "r5"] if authentic else [])
    assert first.untrained_authentic_count == 4
    manifest_path = first.manifest.write("custom", Path("splits"))
    reused = create_dataset(images="fake", masks="gt", authentic="real", split=str(manifest_path))
    assert (list_stems(reused.authentic), reused.untrained_authentic_count) == (["r3", "r4", "r5"], 4)


def test_manifest_fingerprint_covers_the_excluded_authentic_images(list_split):
    settings = {"images": "fake", "masks": "gt", "authentic": "real"}
    manifest_path = create_dataset(**settings, split=list_split).manifest.write("custom", Path("splits"))
    replace_in_file(manifest_path, "authentic/r0", "authentic/r5")
    with pytest.raises(HarnessError, match="does not match its fingerprint"):
        create_dataset(**settings, split=str(manifest_path))


def test_split_command_reports_untrained_authentic_images(list_split, harness):
    protocol = {
        "size": 16,
        "data": {"custom": {"images": "fake", "masks": "gt", "authentic": "real", "split": list_split}},
        "detectors": ["fcn"],
        "stages": {"main": {"train_on": "custom", "test_on": "custom"}},
    }
    result = harness("data", "split", write_lines("lists.yaml", json.dumps(protocol)))
    assert "4 authentic images in the train and val lists are not trained on" in result.stderr


@pytest.mark.parametrize("preamble", [[], ["# from list.png"], ["Run 1"]])
def test_data_row_above_the_header_is_rejected(images, preamble):
    write_lines("list.csv", *preamble, FORGED_ROWS[0], "image,mask", FORGED_ROWS[1])
    for settings in ({"pairs": "list.csv"}, {"images": "fake", "masks": "gt", "split": {"test": "list.csv"}}):
        with pytest.raises(HarnessError, match=f"list.csv:{len(preamble) + 1}: .*looks like a data row"):
            create_dataset(**settings)


@pytest.mark.parametrize(("above", "below"), [("0", "1.png"), ("cat", "1")])
def test_name_without_an_extension_above_the_header_is_rejected(images, above, below):
    with pytest.raises(HarnessError, match=r"test.txt:1: .*header is on line 2"):
        create_dataset(
            images="fake", masks="gt", split={"test": write_lines("test.txt", above, "image", below)}
        )


def test_label_column_is_the_class(images):
    split = {"test": write_lines("test.csv", "image,Label", "fake/0.png,1", "clean/2.png,0")}
    assert list_stems(create_dataset(images="fake", masks="gt", split=split).test) == ["0"]
    write_lines("list.csv", "image,mask,label", f"{FORGED_ROWS[0]},1", "fake/4.png,None,1")
    with pytest.raises(HarnessError, match=r"list.csv:3: .* label 1 \(forged\) and no mask"):
        create_dataset(pairs="list.csv")


@pytest.mark.parametrize("labels", ["011", "121", "abc"])
def test_label_column_that_is_not_the_class_is_an_attribute(images, labels):
    rows = map(",".join, zip([*FORGED_ROWS[:2], "real/r0.png,"], labels, strict=True))
    dataset = create_dataset(
        pairs=write_lines("list.csv", "image,mask,label", *rows), split={"test": "list.csv"}
    )
    assert [cached.attributes["label"] for cached in (*dataset.test, *dataset.authentic)] == list(labels)


@pytest.mark.parametrize("root", ["", "/mnt/real-data/"])
@pytest.mark.parametrize("row", ["Au/nature/2.jpg", "real_images/2.jpg", "casia-au/a/b/2.png"])
def test_authentic_directory_is_recognized_at_any_depth(images, root, row):
    split = {"test": write_lines("test.txt", f"{root}fake/0.png", root + row)}
    assert list_stems(create_dataset(images="fake", masks="gt", split=split).test) == ["0"]


def test_directory_shared_with_the_forgery_is_not_authentic(images):
    shutil.copytree("fake", "real_world/fake")
    split = {"test": write_lines("test.txt", "real_world/fake/0.jpg", "1.png")}
    assert list_stems(create_dataset(images="real_world/fake", masks="gt", split=split).test) == ["0", "1"]


@pytest.mark.parametrize("mask", ["", "blank.png"])
def test_where_treats_a_blank_mask_as_no_mask(images, mask):
    save_image("blank.png", np.zeros((16, 16), bool))
    Path("gt/2.png").write_bytes(b"corrupt, but excluded")
    rows = [
        "image,mask,kind",
        f"{FORGED_ROWS[0]},splicing",
        f"{FORGED_ROWS[1]},",
        f"{FORGED_ROWS[2]},removal",
    ]
    write_lines("list.csv", *rows, f"real/r0.png,{mask},authentic", f"real/r1.png,{mask},")
    dataset = create_dataset(pairs="list.csv", where={"kind": "splicing"})
    assert (list_stems(dataset.test), list_stems(dataset.authentic)) == (["0"], ["r0", "r1"])
    write_lines("list.csv", *rows, f"real/r0.png,{mask},coco")
    with pytest.raises(HarnessError, match="authentic images have kind 'coco'"):
        create_dataset(pairs="list.csv", where={"kind": "splicing"})
