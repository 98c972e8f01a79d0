import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness.data.image_io import InvalidFileError, read_image, resize_image
from harness.data.masks import read_mask, resize_mask
from harness.data.sample import Sample
from tests.support import read_sample, save_image

MASK = np.zeros((48, 64), bool)
MASK[5:29, 11:40] = True
GREY = np.add.outer(np.arange(48) * 2, np.arange(64) * 2).astype(np.uint8)
RGB = np.stack([GREY, 255 - GREY, GREY // 2], axis=2)


def paint_mask(inside, outside):
    return np.where(MASK[..., None], inside, outside).astype(np.uint8)


def create_palette_image(colours, indices):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette(colours)
    return image


MASKS = {
    "zero-one.png": MASK.astype(np.uint8),
    "full.png": MASK.astype(np.uint8) * 255,
    "one-bit.png": MASK,
    "palette.png": create_palette_image([0, 0, 0, 255, 255, 255], MASK),
    "reversed-palette.png": create_palette_image([255, 255, 255, 0, 0, 0], ~MASK),
    "dark-red-palette.png": create_palette_image([0, 0, 0, 128, 0, 0], MASK),
    "rgba.png": paint_mask([255] * 4, [0, 0, 0, 255]),
    "transparent-ground.png": paint_mask([255] * 4, [0, 0, 0, 0]),
    "alpha-only.png": paint_mask([255] * 4, [255, 255, 255, 0]),
    "sixteen.png": MASK.astype(np.uint16) * 65535,
    "sixteen-zero-one.png": MASK.astype(np.uint16),
    "sixteen-255.tif": MASK.astype(np.uint16) * 255,
    "float.tif": MASK.astype(np.float32),
    "soft-edged.png": (MASK * 128 + np.roll(MASK, 1, 0) * 127).astype(np.uint8),
    "grey.jpg": MASK.astype(np.uint8) * 255,
    "colour.jpg": paint_mask([255] * 3, [0] * 3),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_mask_encoding_decodes_to_the_same_mask(tmp_path, name):
    assert (read_mask(save_image(tmp_path / name, MASKS[name])) == MASK).all()


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (paint_mask([0, 255, 0], [255, 0, 0]), "which colour is forged"),
        (paint_mask([255, 0, 0], [255, 255, 255]), "which colour is forged"),
        (paint_mask([0, 0, 0, 255], [0, 0, 0, 0]), "transparency"),
        (np.pad(MASK.astype(np.uint8), 1, constant_values=255), "areas of 0, 1, 255"),
        (MASK.astype(np.uint8) * 100, "brightest value is 100"),
    ],
)
def test_ambiguous_mask_is_rejected(tmp_path, pixels, message):
    with pytest.raises(InvalidFileError, match=message):
        read_mask(save_image(tmp_path / "mask.png", pixels))


def test_explicit_colour_resolves_ambiguity(tmp_path):
    path = save_image(tmp_path / "mask.png", paint_mask([0, 200, 0], [200, 0, 0]))
    assert (read_mask(path, "green") == MASK).all()
    with pytest.raises(InvalidFileError, match="not in blue"):
        read_mask(path, "blue")
    assert (read_mask(path, "red") == ~MASK).all()
    assert (read_mask(save_image(tmp_path / "plain.png", ~MASK), "black") == MASK).all()


@pytest.mark.parametrize(
    ("name", "pixels", "options", "expected"),
    [
        ("a.bmp", RGB, {}, RGB),
        ("a.tiff", RGB, {}, RGB),
        ("a.webp", RGB, {"lossless": True}, RGB),
        ("really-png.jpg", RGB, {"format": "PNG"}, RGB),
        ("grey.png", GREY, {}, GREY[..., None]),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), {}, RGB),
        ("rgba.png", np.dstack([RGB, GREY]), {}, RGB),
        ("sixteen.png", GREY.astype(np.uint16) * 257, {}, GREY[..., None]),
    ],
)
def test_every_image_mode_decodes_to_rgb(tmp_path, name, pixels, options, expected):
    image = read_image(save_image(tmp_path / name, pixels, **options))
    assert image.shape == (48, 64, 3)
    assert (image == expected).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # displayed rotated 90 degrees clockwise
    path = save_image(tmp_path / f"phone.{suffix}", np.rot90(RGB), exif=exif)
    assert np.abs(read_image(path).astype(int) - RGB).mean() < 3


def test_mask_size_mismatch_requires_a_repair(tmp_path):
    image, mask = save_image(tmp_path / "a.png", RGB), save_image(tmp_path / "m.png", np.rot90(MASK, -1))
    with pytest.raises(InvalidFileError, match=r"48×64, but a\.png is 64×48"):
        read_sample(Sample("a", image, mask))
    assert (read_sample(Sample("a", image, mask, repair="turn-left"))[1] == MASK).all()


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 12), st.integers(0, 99))
def test_masks_resize_by_exact_area(height, width, size, seed):
    mask = np.random.default_rng(seed).random((height, width)) < 0.5
    upsampled = mask.repeat(size, 0).repeat(size, 1).reshape(size, height, size, width)
    assert (resize_mask(mask, size) == (upsampled.mean(axis=(1, 3)) >= 0.5)).all()


def test_images_resize_with_antialiased_bilinear_filtering():
    image = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    tensor = torch.tensor(image).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(tensor, (16, 16), mode="bilinear", antialias=True)
    assert np.abs(resize_image(image, 16) - expected[0].permute(1, 2, 0).numpy()).max() < 1.01


@pytest.mark.parametrize(
    ("foreground", "background", "forged", "message"),
    [
        ((0, 0, 0, 255), (255, 255, 255, 0), None, "is transparent where"),
        ((255, 0, 0, 255), (0, 0, 0, 255), "white", "but not in white"),
        ((255, 0, 0, 255), (255, 255, 255, 255), "black", "but not in black"),
    ],
)
def test_mask_that_contradicts_the_forged_setting_is_rejected(
    tmp_path, foreground, background, forged, message
):
    pixels = np.where(np.eye(8, dtype=bool)[..., None], foreground, background).astype(np.uint8)
    with pytest.raises(InvalidFileError, match=message):
        read_mask(save_image(tmp_path / "mask.png", pixels), forged)
