"""Images and masks whose EXIF orientations differ."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.config.data import DecodingConfig
from harness.data.cache import CacheStore
from harness.data.image_io import InvalidFileError, open_image, read_image, read_orientation
from harness.data.mask_io import align_to_image
from harness.data.sample import Sample
from tests.support import (
    add_detector,
    get_score_row,
    list_job_directories,
    read_sample,
    replace_in_file,
    save_image,
)

# From the EXIF standard: the stored pixels of an array that is displayed under each orientation.
TO_STORED = {
    1: lambda displayed: displayed,
    2: np.fliplr,
    3: lambda displayed: np.rot90(displayed, 2),
    4: np.flipud,
    5: lambda displayed: displayed.swapaxes(0, 1),
    6: np.rot90,
    7: lambda displayed: np.rot90(displayed, 2).swapaxes(0, 1),
    8: lambda displayed: np.rot90(displayed, -1),
}


def create_mask(height=24, width=24):
    mask = np.zeros((height, width), bool)
    mask[1:6, 3:11] = True
    return mask


def save_tagged(path, stored_pixels, tag, **options):
    exif = Image.Exif()
    exif[0x0112] = tag
    return save_image(path, stored_pixels, exif=exif, **options)


def save_tagged_image(path, displayed_mask, tag, **options):
    """Save an image that is displayed white where `displayed_mask` is true."""
    return save_tagged(path, TO_STORED[tag](displayed_mask).astype(np.uint8) * 255, tag, **options)


def read_aligned_mask(image_path, mask_path, orientation=None):
    image, mask = read_sample(Sample("a", image_path, mask_path, decoding=DecodingConfig(orientation)))
    assert np.array_equal(image[..., 0] > 127, mask)
    return mask


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp"])
@pytest.mark.parametrize("tag", range(2, 9))
def test_orientation_is_required_when_both_alignments_fit(working_directory, tag, suffix):
    mask = create_mask()
    image_path = save_tagged_image(f"a.{suffix}", mask, tag)
    stored_path, displayed_path = (
        save_image("stored.png", TO_STORED[tag](mask)),
        save_image("displayed.png", mask),
    )
    for mask_path in (stored_path, displayed_path):
        message = rf"{mask_path}: has no EXIF rotation, but a\.{suffix} has EXIF orientation {tag}.*stored"
        with pytest.raises(InvalidFileError, match=message):
            read_aligned_mask(image_path, mask_path)
    assert np.array_equal(read_aligned_mask(image_path, stored_path, "stored"), mask)
    assert np.array_equal(read_aligned_mask(image_path, displayed_path, "exif"), mask)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("tag", range(5, 9))
def test_shape_determines_alignment_of_a_transposed_image(working_directory, tag, suffix):
    mask = create_mask(16, 24)
    image_path = save_tagged_image(f"a.{suffix}", mask, tag)
    for pixels in (mask, TO_STORED[tag](mask)):
        assert np.array_equal(read_aligned_mask(image_path, save_image("mask.png", pixels)), mask)


@pytest.mark.parametrize("image_tag", range(1, 9))
@pytest.mark.parametrize("mask_tag", range(2, 9))
def test_tagged_mask_is_ambiguous_unless_tags_are_equal(working_directory, image_tag, mask_tag):
    mask = create_mask()
    image_path = save_tagged_image("a.png", mask, image_tag)
    stored_path = save_tagged("stored.png", TO_STORED[image_tag](mask), mask_tag)
    assert np.array_equal(read_aligned_mask(image_path, stored_path, "stored"), mask)
    displayed_path = save_tagged_image("displayed.png", mask, mask_tag)
    assert np.array_equal(read_aligned_mask(image_path, displayed_path, "exif"), mask)
    if image_tag == mask_tag:
        assert np.array_equal(read_aligned_mask(image_path, stored_path), mask)
    else:
        with pytest.raises(InvalidFileError, match=f"has EXIF orientation {mask_tag}, but"):
            read_aligned_mask(image_path, stored_path)


def test_blank_mask_needs_no_orientation(working_directory):
    blank = np.zeros((24, 24), bool)
    assert not read_aligned_mask(save_tagged_image("a.png", blank, 3), save_image("mask.png", blank)).any()


def test_geometric_repair_applies_to_the_displayed_files(working_directory):
    mask = create_mask(16, 24)
    sample = Sample(
        "a", save_tagged_image("a.png", mask, 6), save_image("m.png", np.rot90(mask, -1)), repair="turn-left"
    )
    assert np.array_equal(read_sample(sample)[1], mask)


def test_orientation_after_png_pixel_data_is_read(working_directory):
    exif = Image.Exif()
    exif[0x0112] = 3
    chunk = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    data = save_image("a.png", create_mask()).read_bytes()
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("a.png").write_bytes(data[:-12] + framed + data[-12:])  # the last 12 bytes are IEND
    assert read_orientation(Path("a.png")) == 3
    assert np.array_equal(open_image(Path("a.png")), np.rot90(create_mask(), 2))


def pack_exif(*entries):
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.filterwarnings("ignore:.*(EXIF|Metadata)")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "tag"),
    [
        (pack_exif(struct.pack("<HHII", 0x0112, 3, 1, 8), struct.pack("<HHI4s", 0x011B, 2, 3, b"72")), 8),
        (pack_exif(struct.pack("<HHII", 0x0112, 3, 1, 3), struct.pack("<HHII", 0x010F, 11, 1, 7)), 3),
        (pack_exif(struct.pack("<HHII", 0x0112, 3, 1, 0)), 1),
        (pack_exif(struct.pack("<HHI4s", 0x0112, 2, 3, b"up")), 1),
        (b"Exif\0\0not a TIFF header", 1),
        (b"Exif\0\0II*\0\x08", 1),
    ],
    ids=["text resolution", "float make", "orientation 0", "text orientation", "no header", "truncated"],
)
def test_malformed_exif_does_not_prevent_decoding(working_directory, exif, tag, suffix):
    mask = create_mask(16, 24)
    path = save_image(f"a.{suffix}", TO_STORED[tag](mask).astype(np.uint8) * 255, exif=exif)
    assert np.array_equal(read_image(path)[..., 0] > 127, mask)
    assert read_orientation(path) == tag


def test_cache_is_not_shared_between_orientation_settings(working_directory):
    mask = create_mask()
    paths = save_tagged_image("a.png", mask, 3), save_image("mask.png", mask)
    store = CacheStore(Path("cache"), 24)
    (displayed,), _ = store.load_samples("d", [Sample("a", *paths, decoding=DecodingConfig("exif"))])
    (stored,), _ = store.load_samples("d", [Sample("a", *paths, decoding=DecodingConfig("stored"))])
    assert np.array_equal(displayed.cache.masks[0], mask)
    assert np.array_equal(stored.cache.masks[0], np.rot90(mask, 2))
    assert stored.content_hash != displayed.content_hash
    cached_samples, (issue,) = store.load_samples("d", [Sample("a", *paths)])
    assert not cached_samples and "both alignments fit" in issue.reason


@pytest.fixture
def tagged_project(project):
    """Make every image equal to its mask in stored pixels, and give it EXIF orientation 3."""
    for path in Path("images").iterdir():
        mask = np.asarray(Image.open(f"masks/{path.stem}_gt.png"))
        save_tagged(path, mask.astype(np.uint8) * 255, 3)
    add_detector("bright", "images[:, :1] * 20 - 10")


@pytest.mark.parametrize("command", ["check", "audit"])
def test_data_commands_take_an_orientation(tagged_project, harness, command):
    arguments = ("data", command, "images", "--masks", "masks")
    assert "--orientation stored" in harness(*arguments, status=2).output
    harness(*arguments, "--orientation", "stored")


@pytest.mark.parametrize("resolution", ["size", "original"])
def test_run_aligns_masks_with_stored_pixels(tagged_project, harness, run, resolution):
    assert "'orientation: stored'" in harness("run", "study.yaml", status=2).output
    replace_in_file("study.yaml", "masks: masks", "masks: masks\n    orientation: stored")
    record = run("--detector", "bright", "--set", f"score.resolution={resolution}").record
    assert get_score_row(record, "bright")["value"] == 1


@pytest.mark.parametrize("orientation", [None, "exif", "stored"])
def test_predicted_maps_align_under_every_setting(tagged_project, harness, run, orientation):
    run("--detector", "bright", "--set", "data.mine.orientation=stored")
    image_path = save_tagged_image("photo.png", create_mask(16, 16), 6)
    output = harness(
        "predict", str(list_job_directories()[0]), "photo.png", "--device", "cpu", "--json"
    ).stdout
    (row,) = json.loads(output)["pictures"]
    for path in map(Path, (row["map"], row["mask"])):
        values = align_to_image(np.asarray(open_image(path)), path, image_path, (16, 16), orientation)
        assert np.array_equal(values > values.max() / 2, create_mask(16, 16))


def test_score_aligns_the_maps_that_predict_writes(tagged_project, harness, run):
    run("--detector", "bright", "--set", "data.mine.orientation=stored")
    harness("predict", str(list_job_directories()[0]), "images", "--out", "out", "--device", "cpu")
    Path("d").mkdir()
    for name in ("images", "masks"):
        Path(name).rename(f"d/{name}")
    output = harness("score", "out/maps", "--dataset", "d", "--orientation", "stored", "--json").stdout
    assert {row["value"] for row in json.loads(output)["scores"] if row["metric"] == "f1"} == {1}
    # Without the images, only the maps show that the masks may follow either orientation.
    assert "EXIF orientation 3" in harness("score", "out/maps", "--masks", "d/masks", status=2).output
