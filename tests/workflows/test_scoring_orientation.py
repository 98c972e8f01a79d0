"""Maps of images that have an EXIF orientation."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from harness import HarnessError, score
from tests.support import add_detector, list_job_directories, replace_in_file, save_image
from tests.workflows.test_scoring import get_value
from tests.workflows.test_scoring_geometry import PROTOCOL_ARGUMENTS, pad_to


def create_corner_mask(shape):
    """No flip or rotation of this mask overlaps it."""
    mask = np.zeros(shape, bool)
    mask[:2, 4:6] = True
    return mask


def save_tagged(path, pixels, tag):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    return save_image(path, pixels, exif=exif)


def read_displayed(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image))


def write_tagged_sample(shape, tag):
    """Tag an image and its mask alike. Return the mask as stored and as displayed."""
    stored = create_corner_mask(shape)
    save_tagged("images/a.png", stored * np.uint8(200), tag)
    return stored, read_displayed(save_tagged("masks/a.png", stored, tag))


@pytest.mark.parametrize("ground_truth", [{"masks": "masks"}, {"dataset": "."}])
@pytest.mark.parametrize("suffix", [".png", ".npy"])
@pytest.mark.parametrize(("shape", "tag"), [((16, 24), 3), *(((16, 16), tag) for tag in range(2, 9))])
def test_an_untagged_map_that_fits_both_ways_needs_the_option(
    working_directory, ground_truth, suffix, shape, tag
):
    stored, displayed = write_tagged_sample(shape, tag)
    Path("maps").mkdir()
    for orientation, probabilities in (("stored", stored), ("exif", displayed)):
        (save_image if suffix == ".png" else np.save)(f"maps/a{suffix}", probabilities)
        message = rf"maps/a{suffix}: .*s/a.png has EXIF orientation {tag}.*--map-orientation stored"
        with pytest.raises(HarnessError, match=message):
            score("maps", **ground_truth)
        assert get_value(score("maps", **ground_truth, map_orientation=orientation)) == 1
    assert get_value(score("maps", **ground_truth, map_orientation="stored")) == 0


@pytest.mark.parametrize("tag", [5, 6, 7, 8])
@pytest.mark.parametrize("scale", [1, 2])
def test_the_shape_of_a_map_determines_a_quarter_turn(working_directory, tag, scale):
    for probabilities in write_tagged_sample((16, 24), tag):
        save_image("maps/a.png", probabilities.repeat(scale, 0).repeat(scale, 1))
        assert get_value(score("maps", dataset=".", resize=True)) == 1


def test_a_map_with_the_tag_of_its_image_needs_no_option(working_directory):
    stored, _ = write_tagged_sample((16, 24), 3)
    save_tagged("maps/a.png", stored, 3)
    assert get_value(score("maps", dataset=".")) == 1


@pytest.mark.parametrize("tag", [3, 6])
@pytest.mark.parametrize("canvas_shape", [(32, 32), (32, 40)])
def test_padding_is_cropped_before_the_rotation(working_directory, tag, canvas_shape):
    for orientation, content in zip(("stored", "exif"), write_tagged_sample((16, 24), tag), strict=True):
        save_image("maps/a.png", pad_to(content, *canvas_shape))
        with pytest.raises(HarnessError, match="--map-orientation"):
            score("maps", dataset=".", padded=True)
        assert get_value(score("maps", dataset=".", padded=True, map_orientation=orientation)) == 1
    save_tagged("maps/a.png", pad_to(content, *canvas_shape), tag)
    with pytest.raises(HarnessError, match="side of its padding"):
        score("maps", dataset=".", padded=True)


def test_the_map_of_an_authentic_image_needs_no_option(working_directory):
    mask = create_corner_mask((16, 24))
    for directory in ("images", "masks", "maps"):
        save_image(f"{directory}/forged.png", mask)
    save_tagged("images/authentic.png", ~mask, 3)
    save_image("masks/authentic.png", mask & False)
    save_image("maps/authentic.png", mask)
    assert get_value(score("maps", dataset="."), "false-alarm") == pytest.approx(4 / (16 * 24))


def test_masks_and_maps_have_separate_orientations(harness):
    stored, displayed = write_tagged_sample((16, 24), 3)
    save_image("masks/a.png", displayed)
    save_image("maps/a.png", stored)
    arguments = ("score", "maps", "--dataset", ".", "--json")
    assert "--orientation exif" in harness(*arguments, status=2).stderr
    assert "--map-orientation" in harness(*arguments, "--orientation", "exif", status=2).stderr
    output = harness(*arguments, "--orientation", "exif", "--map-orientation", "stored").stdout
    assert get_value(json.loads(output)["scores"]) == 1
    with pytest.raises(HarnessError, match="describes the images of a --dataset"):
        score("maps", masks="masks", orientation="stored")
    with pytest.raises(HarnessError, match="did you mean 'stored'"):
        score("maps", masks="masks", map_orientation="store")


@pytest.fixture
def rotated_project(project):
    """Every image is white where forged and has orientation 3, as does its mask."""
    mask = create_corner_mask((16, 16))
    for index, image_path in enumerate(sorted(Path("images").iterdir())):
        save_tagged(image_path, np.where(mask, 255, index).astype(np.uint8), 3)
        save_tagged(f"masks/{image_path.stem}_gt.png", mask, 3)


@pytest.mark.parametrize("orientation", ["stored", "exif"])
def test_maps_of_exported_images_are_aligned_with_and_without_an_attack(
    rotated_project, harness, orientation
):
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [mine], attacks: [noise 3]")
    listing = harness("score", "--protocol", "study.yaml", "--export-images", "exported").stdout
    for row in csv.DictReader(listing.splitlines()):
        with Image.open(row["image"]) as image:
            pixels = np.asarray(image) if orientation == "stored" else read_displayed(row["image"])
        save_image(Path("maps", row["map"]), np.atleast_3d(pixels)[..., 0])
    arguments = ("score", "maps", *PROTOCOL_ARGUMENTS, "--json")
    message = harness(*arguments, status=2).stderr
    assert "--map-orientation" in message and "attacks" not in message
    rows = json.loads(harness(*arguments, "--map-orientation", orientation).stdout)["scores"]
    assert get_value(rows, attack=None) == get_value(rows, attack="noise 3") == 1


def test_maps_from_predict_need_the_option_only_for_untagged_masks(rotated_project, run, harness):
    add_detector("bright", "20 * (images[:, :1] - 0.5)")
    replace_in_file("study.yaml", "[tiny]", "[bright]")
    run()
    harness("predict", str(list_job_directories()[0]), "images", "--out", "predictions", "--device", "cpu")
    for arguments in (("--masks", "masks"), ("--dataset", "."), PROTOCOL_ARGUMENTS):
        report = json.loads(harness("score", "predictions/maps", *arguments, "--json").stdout)
        assert get_value(report["scores"]) == 1
    for mask_path in Path("masks").iterdir():
        save_image(mask_path, create_corner_mask((16, 16)))
    with pytest.raises(
        HarnessError, match=r"was predicted from an image .* if masks/\S+ follows that image's"
    ):
        score("predictions/maps", masks="masks")
    assert get_value(score("predictions/maps", masks="masks", map_orientation="stored")) == 1


def test_map_orientation_without_any_tag_is_rejected(working_directory):
    stored, displayed = write_tagged_sample((16, 24), 3)
    save_image("masks/a.png", displayed)
    save_image("maps/a.png", stored)
    for maps, masks in (("maps", "masks"), ([stored], [displayed])):
        with pytest.raises(HarnessError, match=r"--map-orientation stored has no effect.*--dataset"):
            score(maps, masks=masks, map_orientation="stored")
