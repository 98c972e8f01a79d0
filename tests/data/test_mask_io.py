"""Mask encodings that can lose the forged region, array masks, and HEIC files."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from harness.data.cache import CacheStore
from harness.data.image_io import InvalidFileError, read_image
from harness.data.masks import read_mask
from harness.data.sample import Sample
from harness.utils.hashing import hash_file, hash_json
from tests.support import list_job_directories, save_image

MASK = np.zeros((24, 32), bool)
MASK[3:11, 5:17] = True
MASK_SHARE = "12.5%"  # 8 * 12 of 24 * 32 pixels
IMAGE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


def paint_mask(inside, outside, dtype=np.uint8):
    return np.where(MASK[..., None], inside, outside).astype(dtype)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("alpha", [[], [255], [65535]])
@pytest.mark.parametrize("value", [1, 255, 65535])
def test_16_bit_colour_mask_is_read(working_directory, value, alpha, suffix):
    cv2.imwrite(f"m.{suffix}", paint_mask([value] * 3 + alpha, [0] * 3 + alpha, np.uint16))
    assert np.array_equal(read_mask(Path(f"m.{suffix}")), MASK)


def test_16_bit_colour_mask_keeps_its_channel_order(working_directory):
    cv2.imwrite("m.png", paint_mask([0, 0, 255], [255, 0, 0], np.uint16))  # BGR
    assert np.array_equal(read_mask(Path("m.png"), "red"), MASK)


@pytest.mark.parametrize(("value", "was_read_correctly"), [(0, True), (255, False), (65535, True)])
def test_contents_change_only_for_masks_that_the_release_misread(
    working_directory, value, was_read_correctly
):
    cv2.imwrite("m.png", paint_mask([value] * 3, [0] * 3, np.uint16))
    sample = Sample("a", save_image("a.png", IMAGE), Path("m.png"))
    released_contents = hash_json(1, [hash_file(sample.image), hash_file(sample.mask)], None, None)
    for _ in ("decoded", "cached"):
        (cached,), _ = CacheStore(Path("cache"), 16).load_samples("d", [sample])
        assert (cached.content_hash == released_contents) == was_read_correctly


@pytest.mark.parametrize(
    ("inside", "outside", "message"),
    [
        ([0, 0, 0, 127], [0, 0, 0, 0], "alpha from 0 to 127"),
        ([0, 0, 0, 1], [0, 0, 0, 0], "alpha from 0 to 1"),
        ([0, 0, 0, 128], [0, 0, 0, 255], "alpha from 128 to 255"),
        ([255, 255, 255, 100], [255, 255, 255, 0], "alpha from 0 to 100"),
        ([0, 0, 0, 100], [255, 255, 255, 0], "is transparent where"),
    ],
)
def test_mask_in_the_alpha_channel_is_rejected(working_directory, inside, outside, message):
    with pytest.raises(InvalidFileError, match=message):
        read_mask(save_image("m.png", paint_mask(inside, outside)))


def test_translucent_white_and_nearly_opaque_black_are_read(working_directory):
    assert np.array_equal(
        read_mask(save_image("m.png", paint_mask([255, 255, 255, 100], [0, 0, 0, 0]))), MASK
    )
    assert not read_mask(save_image("m.png", paint_mask([0, 0, 0, 254], [0, 0, 0, 255]))).any()


def test_other_masks_that_would_decode_as_blank_are_rejected(working_directory):
    indexed = Image.fromarray(MASK.astype(np.uint8)).convert("P")
    indexed.putpalette([0] * 6)
    with pytest.raises(InvalidFileError, match="several palette indices"):
        read_mask(save_image("m.png", indexed))
    with pytest.raises(InvalidFileError, match=r"brightest value is 0\.00392"):
        read_mask(save_image("m.tif", MASK / np.float32(255)))
    cv2.imwrite("alpha.png", paint_mask([0, 0, 0, 255], [0, 0, 0, 0], np.uint16))
    with pytest.raises(InvalidFileError, match="transparency alone"):
        read_mask(Path("alpha.png"))


def check_dataset(harness, *options, status=0):
    for path in Path("d/masks").iterdir():
        save_image(f"d/images/{path.stem}.png", IMAGE)
    return json.loads(harness("data", "check", "d", "--json", *options, status=status).stdout)


@pytest.mark.parametrize("options", [(), ("--forged", "black")])
@pytest.mark.parametrize("quality", [30, 75, 95])
@pytest.mark.parametrize("suffix", ["jpg", "webp"])
def test_lossy_mask_of_0_and_1_is_rejected(harness, suffix, quality, options):
    save_image("d/masks/a.png", MASK)
    save_image(f"d/masks/b.{suffix}", MASK.astype(np.uint8), quality=quality)
    for _ in ("decoded", "cached"):
        report = check_dataset(harness, *options, status=2)
        (issue,) = report["problems"]
        assert issue["file"] == f"d/masks/b.{suffix}" and "as PNG" in issue["reason"]
        assert (report["forged"], report["authentic"]) == (1, 0)


def test_blank_jpeg_mask_is_authentic_beside_jpeg_masks_of_0_and_255(harness):
    save_image("d/masks/a.jpg", MASK.astype(np.uint8) * 255)
    save_image("d/masks/b.jpg", np.zeros(MASK.shape, np.uint8))
    report = check_dataset(harness)
    assert (report["forged"], report["authentic"]) == (1, 1)


def test_lossless_webp_mask_of_0_and_1_is_read(working_directory):
    assert np.array_equal(read_mask(save_image("m.webp", MASK.astype(np.uint8), lossless=True)), MASK)


def test_array_masks_are_read(harness):
    Path("d/masks").mkdir(parents=True)
    np.save("d/masks/bool.npy", MASK)
    np.save("d/masks/batch.npy", MASK[None, None].astype(np.float32))
    np.save("d/masks/big-endian.npy", (MASK * 65535).astype(">u2"))
    np.save("d/masks/rgb.npy", paint_mask([255] * 3, [0] * 3))
    np.savez("d/masks/int64.npz", MASK[..., None].astype(np.int64))
    np.savez_compressed("d/masks/named.npz", boxes=np.arange(4), mask=MASK.astype(np.float16) * 255)
    for path in Path("d/masks").iterdir():
        assert np.array_equal(read_mask(path), MASK)
    report = check_dataset(harness)
    assert report["forged"] == 6 and MASK_SHARE in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": MASK, "b": MASK}, r"2 arrays \(a, b\); name one of them 'mask'"),
        ({}, "0 arrays"),
        ({"a": np.stack([MASK, MASK])}, r"shape \(2, 24, 32\)"),
        ({"a": np.zeros((0, 4))}, r"shape \(0, 4\)"),
        ({"a": np.int64(1)}, r"shape \(\)"),
        ({"a": MASK * 2 - 1}, "outside 0 to 65535"),
        ({"a": np.where(MASK, np.nan, 0)}, "outside 0 to 65535"),
        ({"a": MASK * 2}, "brightest value is 2"),
        ({"a": np.array([["a"]])}, "has dtype <U1"),
        ({"a": np.array([{}])}, "cannot be read as a NumPy array"),
    ],
)
def test_invalid_array_mask_is_rejected(working_directory, arrays, message):
    np.savez("m.npz", **arrays)
    with pytest.raises(InvalidFileError, match=message):
        read_mask(Path("m.npz"))


def save_heic(path, brand=b"heic"):
    """Write the file type box with which a HEIF file starts."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(b"\0\0\0\x18ftyp" + brand + b"\0\0\0\0mif1heic" + bytes(100))
    return Path(path)


@pytest.mark.parametrize("brand", [b"heic", b"heix", b"mif1"])
@pytest.mark.parametrize("name", ["a.heic", "renamed.jpg"])
def test_heic_is_recognized_by_content(working_directory, name, brand):
    with pytest.raises(InvalidFileError, match=r"HEIC.*heif-convert"):
        read_image(save_heic(name, brand))


def test_every_command_reports_a_heic_file(harness, run):
    run("--set", "train.epochs=1")
    save_heic("images/photo20_0.HEIC")
    save_image("masks/photo20_0_gt.png", MASK)
    Path("list.csv").write_text("image,mask\nimages/photo20_0.HEIC,masks/photo20_0_gt.png\n")
    save_heic("photos/photo20_0.HEIC")
    job = str(list_job_directories()[0])
    for command in (
        "run study.yaml",
        "data check images --masks masks",
        "data check list.csv",
        "data audit photos",
        "data make made --photos photos --count 1 --kinds copy-move",
        f"predict {job} images --device cpu",
        f"predict {job} photos/photo20_0.HEIC --device cpu",
    ):
        assert "photo20_0.HEIC: is a HEIC/HEIF image" in harness(*command.split(), status=2).output, command
