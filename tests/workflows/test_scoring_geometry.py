"""Maps whose shape differs from their masks': padded, resized, stretched, or missing the batch axis."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import HarnessError, score
from tests.support import replace_in_file, save_image
from tests.workflows.test_scoring import get_value

PROTOCOL_ARGUMENTS = ("--protocol", "study.yaml", "--label", "External")


def create_mask(height, width):
    """Mark a rectangle whose edges lie on multiples of a quarter of each side."""
    mask = np.zeros((height, width), bool)
    mask[height // 2 :, width // 4 : width * 3 // 4] = True
    return mask


def pad_to(array, height, width, fill=0):
    return np.pad(array, ((0, height - array.shape[0]), (0, width - array.shape[1])), constant_values=fill)


@pytest.fixture
def write_project(project):
    """Replace the project's masks and images with ones of `shape`, each with the map `probabilities`."""

    def write_files(shape, probabilities):
        random = np.random.default_rng(0)
        for image_path in sorted(Path("images").iterdir()):
            save_image(image_path, random.integers(0, 256, (*shape, 3), dtype=np.uint8))
            save_image(f"masks/{image_path.stem}_gt.png", create_mask(*shape))
            save_image(f"maps/{image_path.name}", probabilities)

    return write_files


@pytest.mark.parametrize(
    ("mask_shape", "content_shape", "map_shape", "options"),
    [
        pytest.param((32, 48), (32, 48), (128, 128), {}, id="fixed canvas"),
        pytest.param((32, 48), (32, 48), (128, 128), {"resize": True}, id="with resize"),
        pytest.param((28, 44), (28, 44), (32, 48), {}, id="multiple of 16"),
        pytest.param((64, 128), (32, 64), (64, 64), {}, id="shrunk landscape"),
        pytest.param((128, 48), (64, 24), (64, 64), {}, id="shrunk portrait"),
        pytest.param((16, 32), (32, 64), (64, 64), {"enlarged": True}, id="enlarged"),
    ],
)
def test_padding_is_never_scored(mask_shape, content_shape, map_shape, options):
    masks = [create_mask(*mask_shape), np.zeros(mask_shape, bool)]
    contents = [0.9 * create_mask(*content_shape), np.zeros(content_shape)]
    maps = [pad_to(content, *map_shape, fill=1) for content in contents]
    frame = score(maps, masks=masks, padded=True, **options)
    assert get_value(frame) == 1
    assert (get_value(frame, "false-alarm"), get_value(frame, "image-auc", threshold=None)) == (0, 1)


@pytest.mark.parametrize("options", [{}, {"resize": True}])
def test_another_aspect_ratio_needs_stretch(options):
    maps, masks = [create_mask(16, 16)], [create_mask(16, 48)]
    with pytest.raises(HarnessError, match=r"is 16×16, but its mask is 48×16.*--padded.*--stretch"):
        score(maps, masks=masks, **options)
    assert get_value(score(maps, masks=masks, stretch=True)) == 1


@pytest.mark.parametrize("map_shape", [(142, 189), (142, 190), (384, 512), (383, 511)])
def test_resize_allows_for_rounded_sides(map_shape):
    assert get_value(score([np.ones(map_shape)], masks=[np.ones((568, 757), bool)], resize=True)) == 1


def test_resize_rejects_padded_maps_of_square_images():
    mask = create_mask(16, 16)
    with pytest.raises(HarnessError, match=r"look padded: --padded would .* by 1.00;.*--stretch"):
        score([pad_to(mask, 64, 64)], masks=[mask], resize=True)
    assert get_value(score([pad_to(mask, 64, 64)], masks=[mask], stretch=True)) == 0


def test_padded_notes_maps_that_look_enlarged():
    frame = score([pad_to(create_mask(32, 64), 64, 64)], masks=[create_mask(8, 16)], padded=True)
    assert get_value(frame) == 0
    assert any("--padded --enlarged would" in note for note in frame.attrs["notes"])


def test_the_image_score_is_taken_before_resizing():
    forged_map, authentic_map = np.zeros((16, 16)), np.full((16, 16), 0.6)
    forged_map[9, 9] = 0.7  # a quarter of that at most, once halved
    masks = [create_mask(8, 8), np.zeros((8, 8), bool)]
    frame = score([forged_map, authentic_map], masks=masks, resize=True)
    assert get_value(frame, "image-auc", threshold=None) == 1


def test_resized_maps_with_blank_borders_do_not_look_padded():
    mask = pad_to(np.ones((4, 4), bool), 16, 16)
    assert get_value(score([mask.repeat(2, 0).repeat(2, 1)], masks=[mask], resize=True)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"padded": True, "stretch": True}, "not both"), ({"enlarged": True}, "requires --padded")],
)
def test_contradictory_geometry_options_are_rejected(options, message):
    with pytest.raises(HarnessError, match=message):
        score([create_mask(8, 8)], masks=[create_mask(8, 8)], **options)


@pytest.mark.parametrize(
    "arguments",
    [
        ("--masks", "masks", "--resize"),
        ("--dataset", ".", "--resize"),
        PROTOCOL_ARGUMENTS,
        (*PROTOCOL_ARGUMENTS, "--set", "score.resolution=original"),
    ],
)
@pytest.mark.parametrize("shape", [(32, 48), (32, 32)])
def test_each_form_rejects_padded_maps_without_the_option(write_project, harness, arguments, shape):
    write_project(shape, pad_to(create_mask(*shape), 128, 128))
    assert "--padded" in harness("score", "maps", *arguments, status=2).stderr
    assert not Path("leaderboards").exists()
    report = json.loads(harness("score", "maps", *arguments, "--padded", "--json").stdout)
    assert get_value(report["scores"]) == 1


@pytest.mark.parametrize("resolution", ["size", "original"])
def test_a_protocol_stretches_only_maps_of_its_size_by_default(write_project, harness, resolution):
    arguments = ("score", "maps", *PROTOCOL_ARGUMENTS, "--set", f"score.resolution={resolution}", "--json")
    write_project((32, 48), create_mask(16, 16))
    assert get_value(json.loads(harness(*arguments).stdout)["scores"]) > 0.99
    write_project((32, 48), create_mask(32, 32))
    assert "--stretch" in harness(*arguments, status=2).stderr
    assert get_value(json.loads(harness(*arguments, "--stretch").stdout)["scores"]) == 1


@pytest.mark.parametrize(
    ("content_shape", "options"), [((16, 32), "--padded"), ((32, 64), "--padded --enlarged")]
)
def test_padded_maps_of_the_protocol_size_are_detected(write_project, harness, content_shape, options):
    replace_in_file("study.yaml", "size: 16", "size: 64")
    write_project((16, 32), pad_to(create_mask(*content_shape), 64, 64))
    assert f"look padded: {options} would" in harness("score", "maps", *PROTOCOL_ARGUMENTS, status=2).stderr
    report = json.loads(harness("score", "maps", *PROTOCOL_ARGUMENTS, *options.split(), "--json").stdout)
    assert get_value(report["scores"]) > 0.99


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, np.ndarray.tolist])
@pytest.mark.parametrize("channel_shape", [(), (1,), (3,)])
def test_one_image_is_not_scored_as_a_batch_of_rows(convert, channel_shape):
    mask = np.multiply.outer(create_mask(8, 12), np.ones(channel_shape, bool))
    probabilities = np.ones(mask.shape)
    with pytest.raises(HarnessError, match=r"has shape \(8, 12.*maps=\[array\]"):
        score(convert(probabilities), masks=convert(mask))
    with pytest.raises(HarnessError, match="one image"):
        score([probabilities], masks=[mask], validation_maps=convert(mask), validation_masks=convert(mask))
    # 24 of the 96 flagged pixels are forged.
    assert get_value(score([convert(probabilities)], masks=[convert(mask)])) == pytest.approx(48 / 120)


@pytest.mark.parametrize("shape", [(2, 8, 12), (2, 1, 8, 12), (2, 8, 12, 1)])
def test_a_batch_array_is_scored_by_image(shape):
    masks = np.stack([create_mask(8, 12)] * 2).reshape(shape)
    frame = score(np.stack([masks[0], ~masks[1]]), masks=masks)
    assert (frame.attrs["forged"], get_value(frame)) == (2, 0.5)


def test_mostly_non_zero_mask_arrays_need_forged():
    maps, masks = [create_mask(8, 12)] * 5, [~create_mask(8, 12)] * 5
    with pytest.raises(HarnessError, match=r"75% non-zero.*forged='black'"):
        score(maps, masks=masks)
    assert get_value(score(maps, masks=masks, forged="black")) == 1
    assert get_value(score(maps, masks=masks, forged="white")) == 0


def test_padding_with_false_positives_is_detected():
    mask = create_mask(16, 16)
    probabilities = pad_to(mask, 32, 32)
    probabilities[28:, :4] = True
    with pytest.raises(HarnessError, match=r"look padded: --padded would raise .* by 1.00"):
        score([probabilities], masks=[mask], resize=True)


def test_constant_padding_is_detected_without_an_f1_gain():
    maps, masks = [pad_to(np.full((16, 16), 0.1), 32, 32)] * 2, [create_mask(16, 16)] * 2
    with pytest.raises(HarnessError, match=r"look padded: --padded .* constant in every map"):
        score(maps, masks=masks, resize=True)
    assert get_value(score(maps, masks=masks, stretch=True)) == 0
    assert (
        get_value(score([maps[0], np.full((32, 32), 0.1) + 0.1 * np.eye(32)], masks=masks, resize=True)) == 0
    )


@pytest.mark.parametrize(("size", "probability"), [(0, 1), (4, 0.9), (4, 1), (16, 1)])
def test_sparse_and_binary_maps_do_not_look_padded(size, probability):
    probabilities = pad_to(np.full((size, size), float(probability)), 32, 32)
    mask = np.zeros((16, 16), bool)
    mask[-2:, -2:] = True
    assert get_value(score([probabilities], masks=[mask], resize=True)) == 0
