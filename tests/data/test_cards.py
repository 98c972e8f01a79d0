"""Every card, on a dummy dataset and, where available, on the real lists of file names."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from harness.config.catalog import DATASETS
from harness.config.data import DatasetConfig
from harness.data.cache import CacheStore
from harness.data.dataset import index_dataset, load_dataset
from harness.data.sources.card_schema import ForgeryRules
from harness.data.sources.cards import index_card_photos
from harness.errors import HarnessError
from harness.utils.grouping import find_connected_groups
from tests.dummy_datasets import MIN_FORGED_LEVEL, DummyDatasets
from tests.support import read_sample, save_image

pytestmark = pytest.mark.usefixtures("working_directory")

COUNTS = {  # forged and authentic, for a dummy dataset of count 4
    "autosplice": (8, 4),
    "carvalho": (4, 4),
    "casia-cmfd": (4, 0),
    "casia1": (8, 8),
    "casia2": (4, 4),
    "cocoglide": (4, 4),
    "columbia": (4, 4),
    "comofod": (4, 4),
    "compraise": (0, 8),
    "coverage": (4, 4),
    "defacto": (4, 0),
    "diverse-inpainting": (4, 0),
    "fantastic-reality": (4, 4),
    "imd2020": (4, 4),
    "in-the-wild": (4, 0),
    "korus": (4, 4),
    "nist16": (4, 4),
    "places2": (0, 12),
    "tampcoco": (16, 0),
    "tgif": (16, 4),
}


def list_samples(card, **settings):
    listing = index_dataset(card, DatasetConfig(**settings), Path("data")).listing
    assert not listing.issues
    return listing.samples


def load_card(card, **settings):
    data = DatasetConfig.model_validate(settings)
    return load_dataset(card, data, index_dataset(card, data, Path("data")), CacheStore(Path("cache"), 16))


@pytest.mark.parametrize("card", DATASETS.list_entries())
def test_card_lists_files_and_masks_match_forged_regions(harness, card):
    root = DummyDatasets("data", 4).write_datasets(card) / card
    for extra_file in ("Thumbs.db", "__MACOSX/._001_F.png", "list.txt"):
        (root / extra_file).parent.mkdir(exist_ok=True)
        (root / extra_file).touch()
    report = json.loads(harness("data", "check", card, "--json").stdout)
    assert (report["forged"], report["authentic"], report["problems"]) == (*COUNTS[card], [])
    for sample in list_samples(card) if report["forged"] else []:
        image, mask = read_sample(sample)
        assert np.array_equal(mask, image.mean(axis=2) > MIN_FORGED_LEVEL)


def test_photos_in_category_directories_have_distinct_sources():
    DummyDatasets("data", 4).write_datasets("places2")
    photos = index_card_photos("places2", Path("data")).listing
    assert len({sample.sources for sample in photos.samples}) == 12 and not photos.issues


def test_casia_versions_share_source_names():
    DummyDatasets("data", 4).write_datasets("casia1", "casia2")
    first, second = (
        {photo for sample in list_samples(card) for photo in sample.sources} for card in ("casia1", "casia2")
    )
    assert first & second == {"casia/ani0001"}


@pytest.mark.parametrize(
    ("card", "expected_sizes", "expected_source"),
    [
        ("autosplice", [3, 3], "autosplice/39401"),
        ("compraise", [2, 2], "raise/r00000000t"),
        ("defacto", [1, 1], "coco/7001"),
        ("fantastic-reality", [2, 2], "fantastic-reality/0005001"),
        ("korus", [2, 2], "raise/r00000000t"),
        ("tampcoco", [1, 1, 1, 1, 2, 2], "coco/1501"),
        ("tgif", [5, 5], "coco/9001"),
    ],
)
def test_images_are_grouped_by_source_photo(card, expected_sizes, expected_source):
    DummyDatasets("data", 2).write_datasets(card)
    sources = {sample.name: sample.sources for sample in list_samples(card, authentic=bool(COUNTS[card][1]))}
    assert sorted(map(len, find_connected_groups(sources))) == expected_sizes
    assert any(expected_source in names for names in sources.values())


def test_tampcoco_parts_share_masks_and_empty_images_are_skipped(harness):
    root = DummyDatasets("data", 2).write_datasets("tampcoco") / "tampcoco"
    empty = root / "cm_images/60_000000000009.jpg_000000000009.jpg.jpg"
    empty.touch()
    samples = list_samples("tampcoco")
    assert {(*sample.attributes.values(), sample.mask.parent.name) for sample in samples} == {
        ("splicing", "sp", "sp_masks"),
        ("copy-move", "cm", "cm_masks"),
        ("copy-move", "bcm", "bcm_masks"),
        ("copy-move", "bcmc", "bcm_masks"),
    }
    assert "1 empty image files are skipped" in harness("data", "check", "tampcoco").stdout
    rows = [f"{sample.image.relative_to(root)},{sample.mask.relative_to(root)}" for sample in samples]
    Path("train.txt").write_text("\n".join([*rows[4:], f"{empty.relative_to(root)},cm_masks/absent.png"]))
    Path("val.txt").write_text("\n".join(rows[:4]))
    dataset = load_card("tampcoco", split={"train": "train.txt", "val": "val.txt"})
    assert (len(dataset.train), len(dataset.val)) == (4, 4)


def test_entries_share_a_listing_only_if_they_list_the_same_files():
    DummyDatasets("data", 1).write_datasets("tgif")
    card_indices = {}
    first, second, with_authentic = (
        index_dataset(
            "part", DatasetConfig(card="tgif", **settings), Path("data"), card_indices
        ).listing.samples
        for settings in ({"where": {"part": "ps-sp"}}, {"where": {"part": "sd2-fr"}}, {"authentic": True})
    )
    assert first[0] is second[0]
    assert (len(first), len(with_authentic)) == (4, 5)


def test_rewritten_mask_name_reports_missing_and_duplicate_masks():
    root = DummyDatasets("data", 3).write_datasets("autosplice") / "autosplice"
    (root / "Mask/39400_mask.png").rename(root / "Mask/39401_mask.tif")
    listing = index_dataset("autosplice", DatasetConfig(), Path("data")).listing
    assert [sample.name for sample in listing.samples] == ["39402_0", "39402_1"]
    reasons = [issue.reason.partition(":")[0] for issue in listing.issues]
    assert reasons == ["has no mask"] * 2 + ["several masks fit it"] * 2


def test_autosplice_defaults_to_the_quality_of_its_authentic_images():
    DummyDatasets("data", 1).write_datasets("autosplice")
    assert {sample.image.parent.name for sample in list_samples("autosplice")} == {"Forged_JPEG75"}
    dataset = load_card("autosplice", variants=True, where={"variant": "jpeg100"})
    assert [cached.sample.image.parent.name for cached in dataset.test] == ["Forged_JPEG100"] * 2


def test_tgif_filter_selects_forgeries_and_authentic_images_of_one_split():
    DummyDatasets("data", 3).write_datasets("tgif")
    dataset = load_card("tgif", authentic=True, where={"split": "testing", "part": ["sd2-sp", "sdxl-fr"]})
    assert [(cached.sample.image.parts[2], cached.sample.mask.name) for cached in dataset.test] == [
        ("sd2-sp", "9002_mask_bbox.png_ps_mask.png"),
        ("sdxl-fr", "9002_mask_bbox_1024.png"),
    ]
    assert [cached.sample.image.name for cached in dataset.authentic] == ["9002_orig.png"]


def test_defacto_resizes_any_mask_of_another_size():
    DummyDatasets("data", 3).write_datasets("defacto")
    sample = list_samples("defacto")[-1]
    _, expected = read_sample(sample)
    save_image(sample.mask, expected[::2, ::2])
    assert np.array_equal(read_sample(sample)[1], expected)


def test_not_black_refuses_a_lossy_mask(harness):
    root = DummyDatasets("data", 1).write_datasets("in-the-wild") / "in-the-wild"
    (mask,) = root.glob("*/masks/*.png")
    mask.unlink()
    save_image(mask.with_suffix(".jpg"), np.eye(40, 48, dtype=np.uint8) * 255)
    assert "compression noise" in harness("data", "check", "in-the-wild", status=2).stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask_name": {"a": r"\2"}}, "invalid replacement"),
        ({"mask_name": {"a": "b"}, "images_from": "casia2"}, "keep only one"),
    ],
)
def test_invalid_mask_name_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ForgeryRules.model_validate({"images": "(?P<name>a)", "masks": "(?P<name>b)", **settings})


def test_casia_cmfd_reports_missing_casia2_images(harness):
    shutil.rmtree(DummyDatasets("data", 4).write_datasets("casia-cmfd") / "casia2")
    assert "CASIA v2 is not in data/casia2" in harness("data", "check", "casia-cmfd", status=2).stderr


def test_missing_mask_directory_gives_one_error(harness):
    shutil.rmtree(DummyDatasets("data", 4).write_datasets("casia2") / "casia2/CASIA 2 Groundtruth")
    assert "data/casia2 lacks the masks of CASIA v2" in harness("data", "check", "casia2", status=2).stderr


def test_coverage_supports_target_only_and_reports_missing_source_mask(harness):
    DummyDatasets("data", 4).write_datasets("coverage")
    _, target = read_sample(list_samples("coverage", copy_source=False)[0])
    assert target[:, :16].any() and not target[:, 16:].any()
    Path("data/coverage/mask/2copy.tif").unlink()
    assert "2t.tif: has no mask" in harness("data", "check", "coverage", status=2).stdout


def test_variants_follow_their_base_and_do_not_affect_the_split():
    DummyDatasets("data", 10).write_datasets("comofod")
    split = {"train": 5, "val": 2, "test": 3, "by": "image"}
    base, full = load_card("comofod", split=split), load_card("comofod", split=split, variants=True)
    filtered = load_card("comofod", split=split, variants=True, where={"variant": "jc9"})
    assert base.manifest == full.manifest == filtered.manifest
    numbers = [cached.sample.name for cached in base.test]
    suffixes = ("F.png", "F_IB1.png", "F_JC9.jpg")
    assert {cached.sample.image.name for cached in full.test} == {
        f"{number}_{suffix}" for number in numbers for suffix in suffixes
    }
    assert [cached.sample.mask.name for cached in filtered.test] == [f"{number}_B.png" for number in numbers]


def test_unrepairable_mask_is_excluded_and_corrected_mask_is_used():
    dummy = DummyDatasets("data", 4)
    stem, root = "Tp_D_CNN_M_N_sec00011_cha00085_11227", dummy.write_datasets("casia2") / "casia2"
    mask = root / f"CASIA 2 Groundtruth/{stem}_gt.png"
    dummy.write_pair(root / f"Tp/{stem}.jpg", mask)
    corrected = load_card("casia2")
    save_image(mask, np.ones((48, 40), bool))
    original = load_card("casia2")
    assert [(len(dataset.test), dataset.excluded_count) for dataset in (corrected, original)] == [
        (5, 0),
        (4, 1),
    ]
    assert corrected.manifest == original.manifest and not original.authentic


def test_inverted_mask_is_repaired_and_corrected_mask_is_unchanged():
    dummy, forged = DummyDatasets("data", 4), np.arange(48 * 64).reshape(48, 64) >= 12 * 64
    stem, root = "Sp_D_NNN_A_cha0039_nat0019_0320", dummy.write_datasets("casia1") / "casia1"
    save_image(root / f"{stem}.jpg", np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
    for mask in (~forged, forged):
        save_image(root / f"{stem}_gt.png", mask)
        [sample] = [candidate for candidate in list_samples("casia1") if candidate.image.stem == stem]
        assert (read_sample(sample)[1] == forged).all()
    (root / f"{stem}_gt.png").write_text("not an image")
    with pytest.raises(HarnessError, match=f"{stem}_gt.png"):
        load_card("casia1")


@pytest.mark.parametrize(
    "stem",
    [
        "Tp_D_CRN_L_N_art00028_art00028_11282_gt",
        "Tp_S_CRN_L_N_art00028_xxx00000_11282_gt3",
        "Tp_D_CRN_L_N_art00028_xxx00002_11282_gt",
    ],
)
def test_casia2_takes_kind_and_sources_from_the_corrected_name(stem):
    DummyDatasets("data").write_pair(
        f"data/casia2/Tp/{stem.rpartition('_')[0]}.jpg", f"data/casia2/Gt/{stem}.png"
    )
    [sample] = list_samples("casia2")
    assert (sample.sources, sample.attributes) == (("casia/art0028", "casia/xxx0002"), {"kind": "splicing"})


def test_split_counts_are_scaled_only_if_the_complete_dataset_would_meet_them():
    DummyDatasets("data", 20).write_datasets("casia2")
    dataset = load_card("casia2", split={"train": 3000, "val": 10, "test": 1000, "by": "image"})
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (14, 1, 5) and dataset.is_split_scaled
    dataset = load_card("casia2", split={"train": 0.5, "val": 400, "test": 600, "by": "image"})
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (10, 4, 6)
    assert not load_card("casia2", split={"train": 10, "val": 2, "test": 3}).is_split_scaled
    with pytest.raises(HarnessError, match="asks for 5124 forged images, and there are 20"):
        load_card("casia2", split={"train": 5000, "val": 24, "test": 100})


def test_array_files_are_listed_as_masks_and_never_as_images():
    root = DummyDatasets("data", 2).write_datasets("coverage") / "coverage"
    for name in ("1forged", "1copy"):
        (root / f"mask/{name}.tif").rename(root / f"mask/{name}.npz")
    for name in ("mask/2forged.npy", "image/1t.npy", "image/3.npy"):
        (root / name).touch()
    assert [[path.name for path in sample.masks] for sample in list_samples("coverage", authentic=True)] == [
        ["1forged.npz", "1copy.npz"],
        ["2forged.tif", "2copy.tif"],
        [],
        [],
    ]


def write_small_files(images, masks):
    """Write distinct 8×8 `images`, and the same mask to each path in `masks`."""
    rng, mask = np.random.default_rng(0), save_image("mask.png", np.eye(8, dtype=bool)).read_bytes()
    for path in images:
        save_image(path, rng.integers(0, 256, (8, 8, 3), np.uint8))
    for path in map(Path, masks):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(mask)


@pytest.mark.real_data("name-lists")
def test_casia2_real_names_split_into_published_sizes(data_root):
    images, masks = (
        (data_root / f"name-lists/casia2-{kind}.txt").read_text().split() for kind in ("images", "masks")
    )
    write_small_files(
        [f"data/casia2/Tp/{name}" for name in images], [f"data/casia2/Gt/{name}" for name in masks]
    )
    sizes = {"train": 4500, "val": 122, "test": 501}
    by_image, by_group = (load_card("casia2", split=sizes | {"by": by}) for by in ("image", "group"))
    for dataset in (by_image, by_group):
        assert [len(part) for part in (dataset.train, dataset.val, dataset.test)] == [4500, 122, 501]
    assert sum(item.sample.attributes["kind"] == "splicing" for item in by_image.forgeries) == 1828
    assert by_group.largest_group_size == 3020

    def list_photos(part):
        return {photo for item in part for photo in item.sample.image.name.split("_")[5:7]}

    train, val, test = map(list_photos, (by_group.train, by_group.val, by_group.test))
    assert not train & val and not train & test and not val & test
    assert list_photos(by_image.train) & list_photos(by_image.test)

    with (data_root / "name-lists/casia2-renames.csv").open() as file:
        for row in csv.DictReader(file):
            Path("data/casia2/Tp", row["corrected"]).rename(Path("data/casia2/Tp", row["original"]))
            corrected, original = (f"{Path(row[key]).stem}_gt.png" for key in ("corrected", "original"))
            Path("data/casia2/Gt", corrected).rename(Path("data/casia2/Gt", original))
    renamed = load_card("casia2", split=sizes)
    assert renamed.manifest == by_group.manifest
    assert sum(item.sample.attributes["kind"] == "splicing" for item in renamed.forgeries) == 1828


@pytest.mark.real_data("name-lists")
def test_nist16_real_table_gives_expected_forgeries_and_groups(data_root):
    table = Path("data/nist16/reference/manipulation/NC2016-manipulation-ref.csv")
    table.parent.mkdir(parents=True)
    shutil.copy(data_root / "name-lists" / table.name, table)
    rows = list(csv.DictReader(table.read_text().splitlines(), delimiter="|"))
    masks = {f"data/nist16/{row['ProbeMaskFileName']}" for row in rows if row["IsTarget"] == "Y"}
    write_small_files([f"data/nist16/{row['ProbeFileName']}" for row in rows], masks)
    forged = list_samples("nist16")
    assert (len(forged), len(list_samples("nist16", authentic=True))) == (564, 1124)
    assert len(find_connected_groups({sample.name: sample.sources for sample in forged})) == 69


@pytest.mark.real_data("name-lists")
def test_every_known_size_mismatch_has_a_repair(data_root):
    with (data_root / "name-lists/size-mismatches.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["dataset"] in ("casia2", "imd2020")]
    for row in rows:
        image = Path("data", row["dataset"], row["image"])
        suffix = "gt" if row["dataset"] == "casia2" else "mask"
        write_small_files([image], [])
        save_image(image.with_name(f"{image.stem}_{suffix}.png"), np.ones((9, 7), bool))
    assert [
        (len(dataset.test), dataset.excluded_count) for dataset in map(load_card, ("casia2", "imd2020"))
    ] == [
        (10, 7),
        (0, 1),
    ]
