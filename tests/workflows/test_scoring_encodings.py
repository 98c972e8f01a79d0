"""Masks, maps and images in encodings that could be read as blank or as nearly black."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from matplotlib.image import imsave
from PIL import ExifTags, Image

from harness import HarnessError, score
from tests.support import save_image
from tests.workflows.test_scoring import get_value
from tests.workflows.test_scoring_geometry import create_mask

MASK = create_mask(16, 24)
GROUND_TRUTHS = [{"masks": "masks"}, {"dataset": "."}]


@pytest.fixture
def samples(working_directory):
    """Two images with perfect maps. Only `a` has its mask."""
    for index, name in enumerate("ab", start=1):
        save_image(f"images/{name}.png", MASK * np.uint8(100 * index))
        save_image(f"maps/{name}.png", MASK)
    save_image("masks/a.png", MASK)


MASK_WRITERS = {
    "48-bit 0 and 1": lambda: cv2.imwrite("masks/b.png", np.dstack([MASK.astype(np.uint16)] * 3)),
    "48-bit 0 and 255": lambda: cv2.imwrite("masks/b.png", np.dstack([MASK * np.uint16(255)] * 3)),
    "npz": lambda: np.savez("masks/b.npz", MASK.astype(np.uint8)),
    "npy": lambda: np.save("masks/b_gt.npy", MASK[None]),
}


@pytest.mark.parametrize("ground_truth", GROUND_TRUTHS)
@pytest.mark.parametrize("encoding", MASK_WRITERS)
def test_a_mask_encoding_gives_the_score_of_a_plain_mask(samples, ground_truth, encoding):
    MASK_WRITERS[encoding]()
    frame = score("maps", **ground_truth)
    assert (frame.attrs["forged"], get_value(frame)) == (2, 1)


@pytest.mark.parametrize("ground_truth", GROUND_TRUTHS)
def test_a_mask_that_decodes_as_blank_is_rejected(samples, ground_truth):
    path = save_image("masks/b.jpg", MASK.astype(np.uint8), quality=10)
    with pytest.raises(HarnessError, match=r"b.jpg: .*lossy"):
        score("maps", **ground_truth)
    path.unlink()
    save_image("masks/b.png", np.dstack([MASK & False] * 3 + [MASK]) * np.uint8(127))
    with pytest.raises(HarnessError, match=r"b.png: .*transparency"):
        score("maps", **ground_truth)


def test_array_files_beside_image_masks_are_not_masks(samples):
    save_image("masks/b.png", MASK)
    np.save("masks/a_gt.npy", ~MASK)
    np.save("masks/statistics.npy", np.arange(3))
    assert get_value(score("maps", masks="masks")) == 1


def test_array_masks_and_maps_may_share_a_directory(working_directory):
    np.savez("a_gt.npz", MASK)
    save_image("a.png", MASK)
    save_image("b_gt.png", MASK)
    np.save("b_mask.npy", ~MASK)
    assert get_value(score(".", masks=".")) == 0.5


def test_two_masks_of_one_image_are_joined(samples):
    save_image("masks/a_2.png", MASK[::-1])
    Path("list.csv").write_text("image,mask\nimages/a.png,masks/a.png\nimages/a.png,masks/a_2.png\n")
    frame = score("maps", dataset="list.csv")
    assert (frame.attrs["forged"], get_value(frame, "tpr")) == (1, 0.5)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("maximum", [1, 255, 1023, 4095, 16383])
def test_16_bit_maps_in_a_narrower_range_need_a_scale(samples, maximum, channel_count):
    save_image("masks/b.png", MASK)
    for name in "ab":
        cv2.imwrite(f"maps/{name}.png", np.dstack([MASK * np.uint16(maximum)] * channel_count))
    with pytest.raises(HarnessError, match=rf"nothing above {maximum} \(maps/a.png\).*--scale {maximum},"):
        score("maps", masks="masks")
    assert get_value(score("maps", masks="masks", scale=maximum)) == 1


def test_8_bit_maps_do_not_hide_the_range_of_16_bit_maps():
    with pytest.raises(HarnessError, match=r"16-bit maps hold nothing above 200 \(maps\[1\]\)"):
        score([MASK * np.uint8(200), MASK * np.uint16(200)], masks=[MASK, MASK])


@pytest.mark.parametrize("quality", [10, 95])
def test_jpeg_maps_of_0_and_1_are_rejected(samples, quality):
    save_image("jpeg/a.jpg", MASK.astype(np.uint8), quality=quality)
    with pytest.raises(HarnessError, match=r"a.jpg.*Lossy compression"):
        score("jpeg", masks="masks")


def test_maps_that_matplotlib_stretched_are_rejected(samples):
    probabilities = 0.1 + 0.2 * MASK + np.linspace(0, 0.01, 24)
    imsave("maps/a.png", probabilities, cmap="gray")
    with pytest.raises(HarnessError, match=r"Matplotlib wrote the maps, such as maps/a.png.*--scale 255"):
        score("maps", masks="masks")
    assert get_value(score("maps", masks="masks", scale=255)) == 1
    imsave("maps/a.png", probabilities, cmap="gray", vmin=0, vmax=1)
    assert get_value(score("maps", masks="masks")) == 0


def test_12_bit_images_of_a_dataset_take_max_value(samples, harness):
    save_image("masks/b.png", MASK)
    save_image("images/b.png", MASK * np.uint16(4000))
    arguments = ("score", "maps", "--dataset", ".", "--json")
    assert "--max-value" in harness(*arguments, status=2).stderr
    assert get_value(json.loads(harness(*arguments, "--max-value", "4095").stdout)["scores"]) == 1


def test_a_48_bit_map_follows_its_own_orientation_tag(samples):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    metadata = [np.frombuffer(exif.tobytes()[6:], np.uint8)]
    stored = np.dstack([MASK[::-1, ::-1] * np.uint16(60000)] * 3)
    cv2.imwriteWithMetadata("maps/a.png", stored, [cv2.IMAGE_METADATA_EXIF], metadata)
    assert get_value(score("maps", masks="masks", map_orientation="exif")) == 1
