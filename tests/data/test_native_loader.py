"""Batches under `crop`, `pad` and natively augmented `resize`."""

import threading
from dataclasses import replace

import jpeglib
import numpy as np
import pytest
import torch
from PIL import Image

from harness.config.training import TrainingConfig
from harness.config.transforms import TRANSFORM_KINDS
from harness.data.geometry import compute_fitted_shape
from harness.data.loader import BatchLoader, create_batch_loader
from harness.data.masks import _resize_by_area
from harness.data.preprocessing import _resize_labels
from harness.data.subset import Subset
from harness.detector import JPEG_INPUTS
from tests.data.native_support import SHAPES, create_subset, find_window, load_epoch, load_subset
from tests.support import read_sample

pytestmark = pytest.mark.usefixtures("working_directory")

ALL_ENTRIES = [*({"name": name} for name in TRANSFORM_KINDS), "hflip", "transpose", "jpeg 50-90"]


def assert_epochs_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_array_equal(actual[name], expected[name], name)


def test_validation_crop_is_central_and_padded_at_the_bottom_and_right():
    subset = create_subset()
    epoch = load_epoch(subset, preprocess="crop", augment=ALL_ENTRIES, position=None)
    for index, (top, left) in enumerate([(8, 16), (0, 0), (16, 4), (0, 0), (0, 23), (3, 0)]):
        image, mask = (
            array[top : top + 24, left : left + 24] for array in read_sample(subset.samples[index].sample)
        )
        margins = [(0, 24 - side) for side in mask.shape]
        assert np.array_equal(epoch["images"][index], np.pad(image, [*margins, (0, 0)]))
        assert np.array_equal(epoch["masks"][index], np.pad(mask, margins))
        assert np.array_equal(epoch["valid_masks"][index], np.pad(np.ones_like(mask), margins))


def test_repeats_of_a_sample_get_their_own_crops_at_every_offset():
    subset = create_subset([(26, 25)])
    image, _ = read_sample(subset.samples[0].sample)
    epoch = load_epoch(subset, preprocess="crop", samples_per_epoch=48)
    offsets = [find_window(crop, image)[0] for crop in epoch["images"]]
    assert len(offsets) == 48 and set(offsets) == set(np.ndindex(3, 2))
    assert np.array_equal(epoch["masks"], epoch["images"][..., 0] > 127)


@pytest.mark.parametrize("preprocess", ["resize", "pad"])
def test_repeats_of_a_sample_get_their_own_attacks(preprocess):
    epoch = load_epoch(
        create_subset([(24, 24)]), preprocess=preprocess, samples_per_epoch=24, augment="noise 20"
    )
    assert len(np.unique(epoch["images"], axis=0)) > 6


def test_pad_shrinks_only_larger_images_and_string_entries_leave_the_padding():
    expected_shapes = [(17, 24), (12, 20), (24, 14), (24, 24), (7, 24), (24, 7)]
    assert [compute_fitted_shape(shape, 24) for shape in SHAPES] == expected_shapes
    epoch = load_epoch(
        create_subset(), preprocess="pad", augment=["hflip", "vflip", "noise 30"], samples_per_epoch=18
    )
    for image, mask, valid in zip(*epoch.values(), strict=True):
        height, width = int(valid[:, 0].sum()), int(valid[0].sum())
        assert (height, width) in expected_shapes and valid.sum() == height * width
        assert not image[valid == 0].any() and mask.any()
        assert (image[..., 0][mask == 1] > 110).all() and (image[..., 0][mask == 0] < 145).all()


@pytest.mark.parametrize("shape", [(13, 17), (90, 71), (20, 90), (90, 20)])
def test_labels_are_resized_by_area(shape):
    mask = np.kron(np.random.default_rng(0).random((10, 10)) < 0.5, np.ones((4, 4), bool))[:37, :39]
    assert (_resize_labels(mask.astype(np.uint8), shape) == _resize_by_area(mask, *shape)).mean() > 0.97


@pytest.mark.parametrize("position", [(3, 2, 0), None])
def test_native_resize_equals_the_cache_of_resized_images(position):
    subset = create_subset()
    other_size = load_subset([cached.sample for cached in subset], 16)
    settings = {
        "augment": ["hflip", "jpeg 50-90", "transpose", "rescale 0.5 + noise 30"],
        "position": position,
    }
    settings["input_names"] = ("valid_masks", *JPEG_INPUTS)
    assert_epochs_equal(load_epoch(other_size, **settings), load_epoch(subset, **settings))
    assert type(create_batch_loader(torch.device("cpu"), subset, 4, size=24)) is BatchLoader


@pytest.mark.parametrize("preprocess", ["resize", "crop", "pad"])
def test_batches_depend_on_seed_and_position_only(preprocess, monkeypatch):
    subset, settings = (
        create_subset(),
        {"preprocess": preprocess, "augment": ALL_ENTRIES, "samples_per_epoch": 13},
    )
    expected = load_epoch(subset, workers=1, **settings)
    assert len(expected["images"]) == 12  # a last batch of one is dropped
    assert_epochs_equal(load_epoch(subset, workers=5, **settings), expected)
    monkeypatch.setenv("HARNESS_CACHE_GB", "0")
    resumed = load_epoch(subset, position=(0, 1, 2), **settings)
    assert_epochs_equal(resumed, {name: array[8:] for name, array in expected.items()})
    for position in [(1, 1, 0), (0, 2, 0)]:
        assert not np.array_equal(
            load_epoch(subset, position=position, **settings)["images"], expected["images"]
        )


def test_rotation_marks_its_corners_as_padding_and_no_crop_is_all_padding():
    augment = [{"name": "rotation", "range": 45, "p": 1}]
    epoch = load_epoch(create_subset([(40, 200)]), preprocess="crop", augment=augment, samples_per_epoch=24)
    assert epoch["valid_masks"].any(axis=(1, 2)).all() and not epoch["valid_masks"].all()
    assert epoch["images"][epoch["valid_masks"] == 0].mean() < 3
    assert not epoch["masks"][epoch["valid_masks"] == 0].any()


def test_donors_are_other_samples_of_the_subset():
    subset = create_subset([(24, 24)] * 4)
    images = [read_sample(cached.sample)[0] for cached in subset]
    authentic = load_subset([replace(cached.sample, mask=None) for cached in subset])
    augment = [{"name": "splicing", "range": 0.25, "p": 1}]
    epoch = load_epoch(Subset(authentic.samples[:2]), preprocess="pad", augment=augment, samples_per_epoch=8)
    for image, mask in zip(epoch["images"], epoch["masks"] == 1, strict=True):
        (host,) = (index for index in range(4) if np.array_equal(images[index][~mask], image[~mask]))
        assert find_window(image[mask].reshape(6, 6, 3), images[1 - host])


def test_pixels_are_scaled_exactly_as_in_the_cache_of_resized_images():
    subset, device = create_subset([(24, 24)] * 2), torch.device("cpu")
    loader = create_batch_loader(device, subset, 2, config=TrainingConfig(preprocess="pad"))
    images = next(loader.iterate_in_order()).images
    assert images.is_contiguous() and torch.equal(
        images, next(BatchLoader(subset, 2, device).iterate_in_order()).images
    )


@pytest.mark.cuda
def test_pinned_batches_equal_those_on_the_cpu():
    subset, config = (
        create_subset(),
        TrainingConfig(preprocess="crop", augment=ALL_ENTRIES, samples_per_epoch=40),
    )
    iterators = [
        create_batch_loader(
            torch.device(name), subset, 4, config=config, input_names=["valid_masks"]
        ).iterate_shuffled(0, 1, config.augment)
        for name in ("cuda", "cpu")
    ]
    torch.testing.assert_close(*map(list, iterators), check_device=False)


def test_closing_the_iterator_ends_its_threads():
    config = TrainingConfig(preprocess="crop", samples_per_epoch=1000)
    loader = create_batch_loader(torch.device("cpu"), create_subset(), 2, config=config, workers=3)
    threads = set(threading.enumerate())
    iterator = loader.iterate_shuffled(0, 1, [])
    assert next(iterator).inputs == {}
    assert set(threading.enumerate()) > threads
    iterator.close()
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("is_recompressed", [False, True])
def test_crops_are_aligned_and_have_the_coefficients_of_the_stream(is_recompressed):
    subset = create_subset([(83, 99)], suffix="jpg", quality=90)
    path = subset.samples[0].sample.image
    if is_recompressed:
        Image.open(path).save(path := "recompressed.jpg", quality=60)
    augment = [{"name": "jpeg", "range": 60, "p": 1}] * is_recompressed
    epoch = load_epoch(
        subset, preprocess="crop", input_names=JPEG_INPUTS, samples_per_epoch=8, augment=augment
    )
    expected = jpeglib.read_dct(str(path))
    for image, _, coefficients, table in zip(*epoch.values(), strict=True):
        ((top, left),) = find_window(image, np.asarray(Image.open(path)))
        assert top % 8 == left % 8 == 0
        blocks = expected.Y[top // 8 : top // 8 + 3, left // 8 : left // 8 + 3]
        assert np.array_equal(coefficients, np.block([list(row) for row in blocks]))
        assert np.array_equal(table, expected.qt[0])


@pytest.mark.parametrize("name", ["hflip", "brightness", "blur", "copy-move"])
def test_a_change_of_pixels_drops_the_stream(name):
    augment = [{"name": "jpeg", "p": 1}, {"name": name, "p": 1}]
    subset = create_subset([(12, 20)], suffix="jpg", quality=70)
    epoch = load_epoch(subset, preprocess="pad", input_names=JPEG_INPUTS, augment=augment)
    assert (epoch["quantization_tables"] == 1).all()  # quality 100
    assert epoch["jpeg_coefficients"].shape == (1, 24, 24) and not epoch["jpeg_coefficients"][:, 16:].any()
