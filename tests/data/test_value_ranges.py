"""Images with more than 8 bits per channel."""

import json
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from harness import HarnessError, predict
from harness.config.data import DecodingConfig
from harness.data.cache import CacheStore, read_attacked_image
from harness.data.image_io import InvalidFileError, read_image
from harness.data.sample import Sample
from harness.utils.hashing import hash_file, hash_json
from tests.support import add_detector, get_score_row, list_job_directories, replace_in_file, save_image

RGB = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)
GREY = RGB[..., :1]


def save_high_bit_depth(path, values):
    """Save (H, W, 1) or RGB values without reducing their bit depth."""
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if path.endswith(".jp2") else []  # lossless
    assert cv2.imwrite(path, values[..., ::-1], options)
    return Path(path)


def extend_bit_depth(pixels, bit_depth):
    """Return uint16 values whose 8 highest of `bit_depth` bits are `pixels`, with all lower bits set."""
    shift = bit_depth - 8
    return (pixels.astype(np.uint16) << shift) | np.uint16(2**shift - 1)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
@pytest.mark.parametrize(
    ("name", "pixels"),
    [(f"grey.{suffix}", GREY) for suffix in ("png", "tif", "pgm", "jp2")]
    + [(f"rgb.{suffix}", RGB) for suffix in ("png", "tif", "ppm", "jp2")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_partial_range_requires_max_value(working_directory, name, pixels, bit_depth):
    path, max_value = save_high_bit_depth(name, extend_bit_depth(pixels, bit_depth)), 2**bit_depth - 1
    with pytest.raises(
        InvalidFileError, match=f"{name}: .* to {max_value} .*max_value.*{max_value} for {bit_depth}-bit"
    ):
        read_image(path)
    assert (read_image(path, max_value) == pixels).all()


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
def test_full_range_keeps_the_high_bytes(working_directory, pixels):
    assert (read_image(save_high_bit_depth("bright.png", extend_bit_depth(pixels, 16))) == pixels).all()
    assert (
        read_image(save_high_bit_depth("dark.png", extend_bit_depth(pixels // 8, 16)), 65535) == pixels // 8
    ).all()
    assert (
        read_image(save_high_bit_depth("converted.png", pixels // 8 * np.uint16(257))) == pixels // 8
    ).all()
    assert not read_image(save_high_bit_depth("black.png", pixels * np.uint16(0))).any()
    with pytest.raises(InvalidFileError, match="to 65535, above max_value 4095"):
        read_image(Path("bright.png"), 4095)


def test_max_value_does_not_apply_to_8_bit_images(working_directory):
    for name in ("a.png", "a.tif", "a.ppm", "a.jp2", "a.bmp"):
        assert np.array_equal(read_image(save_image(name, RGB // 8), 4095), RGB // 8)


@pytest.mark.parametrize(
    ("values", "max_value"),
    [(GREY.astype(np.int32), 255), (GREY.astype(np.int32) << 12, 2**20 - 1), (GREY / np.float32(255), 1)],
    ids=["8 bits", "20 bits", "float"],
)
def test_32_bit_image_requires_max_value(working_directory, values, max_value):
    path = save_image("a.tif", values[..., 0])
    with pytest.raises(InvalidFileError, match="set max_value"):
        read_image(path)
    assert (read_image(path, max_value) == GREY).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_non_finite_or_negative_values_are_rejected(working_directory, value):
    with pytest.raises(InvalidFileError, match="finite, non-negative"):
        read_image(save_image("a.tif", np.float32([[0, value]])), 1)


def test_orientation_is_applied_once_to_16_bit_colour(working_directory):
    stored = extend_bit_depth(np.rot90(RGB), 12)
    tifffile.imwrite("a.tif", stored, photometric="rgb", extratags=[(0x0112, "H", 1, 6, True)])
    exif = Image.Exif()
    exif[0x0112] = 6
    metadata = [np.frombuffer(exif.tobytes().removeprefix(b"Exif\0\0"), np.uint8)]
    cv2.imwriteWithMetadata("a.png", stored[..., ::-1], [cv2.IMAGE_METADATA_EXIF], metadata)
    for name in ("a.tif", "a.png"):
        assert np.array_equal(read_image(Path(name), 4095), RGB)


def test_unsupported_tiff_layouts_get_a_remedy(working_directory):
    planes = extend_bit_depth(RGB, 12).transpose(2, 0, 1)
    tifffile.imwrite("planar.tif", planes, photometric="rgb", planarconfig="separate")
    with pytest.raises(InvalidFileError, match=r"planar.*save it as PNG"):
        read_image(Path("planar.tif"), 4095)
    tifffile.imwrite("float.tif", RGB / np.float32(255), photometric="rgb")
    with pytest.raises(InvalidFileError, match="floating-point colour; save it with 8 or 16 bits"):
        read_image(Path("float.tif"))


def cache_sample(sample):
    (cached,), issues = CacheStore(Path("cache"), 16).load_samples("d", [sample])
    assert not issues
    return cached


def hash_as_released(path):
    """Return `CachedSample.content_hash` of an image without a mask, as release 0.1.0 computes it."""
    return hash_json(1, [hash_file(path)], None, None)


def test_tiff_that_declares_12_bits_needs_no_setting(working_directory):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    path = Path("a.tif")
    path.write_bytes(
        b"II*\0\x0c\0\0\0" + b"\xff\xf8\x00\0" + struct.pack("<H", len(tags)) + entries + bytes(4)
    )
    assert read_image(path)[0, :, 0].tolist() == [0xFF, 0x80]
    assert cache_sample(Sample("a", path, None)).content_hash != hash_as_released(path)


def test_contents_change_only_if_max_value_changes_the_pixels(working_directory):
    path = save_high_bit_depth("a.png", extend_bit_depth(RGB, 12))
    dark, bright = (
        cache_sample(Sample("a", path, None, decoding=DecodingConfig(max_value=n))) for n in (65535, 4095)
    )
    assert dark.content_hash == hash_as_released(path) != bright.content_hash
    assert np.array_equal(read_attacked_image(bright, "rescale 1"), RGB)
    cached_samples, issues = CacheStore(Path("cache"), 16).load_samples("d", [Sample("a", path, None)])
    assert not cached_samples and len(issues) == 1


def test_commands_take_max_value(harness, run):
    for path in Path("images").iterdir():
        mask = np.asarray(Image.open(f"masks/{path.stem}_gt.png"))
        save_image(path, np.where(mask, 4000, 300).astype(np.uint16))
    add_detector("bright", "images[:, :1] * 20 - 10")
    for command in ("check", "audit"):
        arguments = ("data", command, "images", "--masks", "masks")
        assert "from 300 to 4000" in harness(*arguments, status=2).output
        harness(*arguments, "--max-value", "4095")
    assert "set max_value" in harness("run", "study.yaml", status=2).output
    replace_in_file("study.yaml", "masks: masks", "masks: masks\n    max_value: 4095")
    assert get_score_row(run("--detector", "bright").record, "bright", threshold="fixed")["value"] == 1

    job, image = str(list_job_directories()[0]), "images/photo0_0.png"
    arguments = ("predict", job, image, "--device", "cpu", "--threshold", "0.5")
    assert "--max-value" in harness(*arguments, status=2).output
    (row,) = json.loads(harness(*arguments, "--max-value", "4095", "--json").stdout)["pictures"]
    assert row["flagged"] == 4 * 7 / 16**2
    assert predict(job, image, threshold=0.5, device="cpu", max_value=4095).flagged[0] == 4 * 7 / 16**2
    with pytest.raises(HarnessError, match="max_value must be from 1"):
        predict(job, image, max_value=0)


def test_forgeries_from_a_misread_photo_are_not_reused(working_directory, harness, monkeypatch):
    Path("photos").mkdir()
    save_high_bit_depth("photos/a.png", extend_bit_depth(RGB, 12))
    arguments = ("data", "make", "made", "--photos", "photos", "--count", "1", "--kinds", "copy-move")
    with monkeypatch.context() as released:  # release 0.1.0 kept the high bytes, without a check
        released.setattr("harness.synthesis.rendering.read_image", lambda path, *_: read_image(path, 65535))
        released.setattr("harness.synthesis.source_images.find_range_dependent_images", lambda *_: set())
        harness(*arguments, "--workers", "1")
    assert "a.png: has integer values from 15 to 4095" in harness(*arguments, status=2).output


def test_generator_takes_max_value(working_directory, harness):
    save_image("narrow/a.png", RGB)
    Path("wide").mkdir()
    save_high_bit_depth("wide/a.png", extend_bit_depth(RGB, 12))
    arguments = ("data", "make", "--count", "1", "--kinds", "copy-move", "--size", "32", "--photos")
    harness(*arguments, "narrow", "expected")
    harness(*arguments, "wide", "actual", "--max-value", "4095")
    expected, actual = (read_image(next(Path(name, "images").iterdir())) for name in ("expected", "actual"))
    assert np.array_equal(actual, expected)
    assert "other settings (max_value)" in harness(*arguments, "wide", "actual", status=2).output
