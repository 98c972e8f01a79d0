import unicodedata
from pathlib import Path

import pytest

from harness.config.data import DatasetConfig
from harness.data.dataset import index_dataset
from harness.errors import HarnessError

pytestmark = pytest.mark.usefixtures("working_directory")


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def list_dataset(name="mine", **data):
    data = data or ({"images": "i", "masks": "m"} if name == "mine" else {})
    return index_dataset(name, DatasetConfig.model_validate(data), Path("data")).listing


def get_name_pairs(listing):
    assert not listing.issues
    return {sample.image.name: sample.mask and sample.mask.name for sample in listing.samples}


def test_files_pair_by_name_and_other_files_are_ignored():
    create_files("i/1.JPG", "i/2.jpeg", "i/10.webp", "m/1_gt.png", "m/2_MASK.png", "m/10.png")
    create_files("i/_list.txt", "i/Thumbs.db", "i/._1.JPG", "i/__MACOSX/3.jpg")
    assert get_name_pairs(list_dataset()) == {
        "1.JPG": "1_gt.png",
        "2.jpeg": "2_MASK.png",
        "10.webp": "10.png",
    }


def test_names_pair_across_unicode_forms():
    create_files("i/été 1.png", unicodedata.normalize("NFD", "m/été 1_gt.png"))
    assert len(get_name_pairs(list_dataset())) == 1


def test_repeated_names_pair_within_their_subdirectories():
    create_files("i/a/1.png", "i/b/1.png", "m/a/1.png", "m/b/1.png")
    assert [(sample.image.parent.name, sample.mask.parent.name) for sample in list_dataset().samples] == [
        ("a", "a"),
        ("b", "b"),
    ]


@pytest.mark.parametrize("masks", ["i", "i/masks"])
def test_masks_may_be_in_or_below_the_image_directory(masks):
    create_files("i/1.png", f"{masks}/1_mask.png")
    assert get_name_pairs(list_dataset(images="i", masks=masks)) == {"1.png": "1_mask.png"}


def test_mask_does_not_pair_across_subdirectories():
    create_files("i/a/x.png", "i/b/y.png", "m/b/x_gt.png", "m/y.png")
    dataset_index = index_dataset("mine", DatasetConfig(images="i", masks="m"), Path())
    assert [issue.file for issue in dataset_index.listing.issues] == ["i/a/x.png"]
    assert dataset_index.missing_count == 1


def test_array_files_are_masks_unless_the_mask_also_exists_as_an_image():
    create_files("i/1.heic", "i/2.png", "i/3.png", "i/4.npy", "m/1.npz", "m/2_gt.NPY", "m/3.png", "m/3.npy")
    assert get_name_pairs(list_dataset()) == {"1.heic": "1.npz", "2.png": "2_gt.NPY", "3.png": "3.png"}


def test_missing_and_ambiguous_masks_are_reported():
    create_files("i/lone.png", "i/two.png", "m/two_gt.png", "m/two_mask.png", "i/x.png", "i/x.jpg", "m/x.png")
    assert {(issue.file, issue.reason) for issue in list_dataset().issues} == {
        ("i/lone.png", "has no mask"),
        ("i/two.png", "several masks fit it: m/two_gt.png, m/two_mask.png"),
        ("m/x.png", "fits several images: i/x.jpg, i/x.png"),
    }


def test_casia1_pairs_renamed_files_by_serial_and_uses_mask_attributes():
    create_files(
        "data/casia1/deep/Tp/Sp_D_NNN_A_nat0052_nat0052_0325.jpg",
        "data/casia1/deep/Tp/Sp_D_NNN_A_ani0099_ani0100.0325.jpg",
        "data/casia1/deep/Tp/Sp_D_NRN_A_sce0011_cha0011_0542.jpg",
        "data/casia1/gt/CM/Sp_S_NNN_A_nat0052_nat0052_0325_gt.png",
        "data/casia1/gt/Sp/Sp_D_NNN_A_ani0099_ani0100.0325_gt.png",
        "data/casia1/Au/Au_nat_0052.JPG",
    )
    listing = list_dataset("casia1", authentic=True)
    assert not listing.issues
    assert {
        sample.image.name: (sample.attributes.get("kind"), sample.sources) for sample in listing.samples
    } == {
        "Sp_D_NNN_A_nat0052_nat0052_0325.jpg": ("copy-move", ("casia/nat0052",)),
        "Sp_D_NNN_A_ani0099_ani0100.0325.jpg": ("splicing", ("casia/ani0099", "casia/ani0100")),
        "Au_nat_0052.JPG": (None, ("casia/nat0052",)),
    }


def test_columbia_uses_only_the_unsuffixed_edgemask():
    masks = [f"edgemask/a_01_edgemask{suffix}.jpg" for suffix in ("", "_3", "_old", "_old_3")]
    create_files(*(f"data/columbia/4cam_splc/{name}" for name in ["a_01.tif", *masks]))
    assert get_name_pairs(list_dataset("columbia")) == {"a_01.tif": "a_01_edgemask.jpg"}


@pytest.mark.parametrize(
    "table",
    [
        "real;fake;mask\nr,s;fake/x.png;mask/a b_7_mask.png\n",
        "real,fake,mask\nr,fake/x.png,mask/a b_7_mask.png\n",
        "\ufeffReal, Fake ,Mask\r\n\r\nr,fake\\x.png, mask\\a b_7_mask.png\r\n",
    ],
)
def test_cocoglide_pairs_through_its_table(table):
    create_files("data/cocoglide/CocoGlide/fake/x.png", "data/cocoglide/CocoGlide/mask/a b_7_mask.png")
    Path("data/cocoglide/CocoGlide/table.csv").write_bytes(table.encode())
    listing = list_dataset("cocoglide")
    assert get_name_pairs(listing) == {"x.png": "a b_7_mask.png"}
    assert listing.samples[0].sources == ("coco/7",)


def test_missing_dataset_error_has_url_and_directory():
    with pytest.raises(HarnessError, match=r"Columbia is not in data/columbia\. Get it from https://www\.ee"):
        list_dataset("columbia")
