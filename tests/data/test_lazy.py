"""A lazy dataset, whose training split is neither decoded nor hashed in advance."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.data import dataset, lazy, subset
from harness.data.image_io import read_image, read_image_shape
from harness.data.native import read_native_image, read_native_mask
from harness.errors import HarnessError
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from tests.support import save_image

LAZY = "data.mine.lazy=true"


@pytest.fixture(autouse=True)
def minimal_spot_check(project, monkeypatch):
    monkeypatch.setattr(dataset, "_SPOT_CHECK_COUNT", 1)


def prepare_stage(*overrides):
    return prepare_data(make_plan("study.yaml", overrides), Path("data")).stages["main"]


def test_only_the_training_split_of_a_large_dataset_is_lazy(monkeypatch):
    eager = prepare_stage()
    monkeypatch.setattr(lazy, "LAZY_THRESHOLD", 23)
    stage = prepare_stage()
    assert eager.train.is_decoded and not stage.train.is_decoded
    assert stage.val.content_hash == eager.val.content_hash
    assert stage.tests["mine"].images.content_hash == eager.tests["mine"].images.content_hash
    assert (stage.tests["mine"].has_named_sources, stage.tests["mine"].is_content_audited) == (True, False)
    for cached, expected in zip(stage.train, eager.train.gather_pixels(range(12)), strict=True):
        assert np.array_equal(read_native_image(cached).pixels.transpose(2, 0, 1), expected[:3])
        assert np.array_equal(read_native_mask(cached), expected[3])
    assert prepare_stage("data.mine.lazy=false").train.content_hash == eager.train.content_hash


def test_the_threshold_counts_only_the_images_that_where_keeps(monkeypatch):
    monkeypatch.setattr(lazy, "LAZY_THRESHOLD", 23)
    images = sorted(Path("images").iterdir())
    rows = [f"{path},masks/{path.stem}_gt.png,{'ab'[index % 2]}" for index, path in enumerate(images)]
    Path("pairs.csv").write_text("\n".join(["image,mask,part", *rows]))
    entry = "data.mine={images: null, masks: null, pairs: pairs.csv, split: {train: 4, val: 2, test: 2}}"
    assert not prepare_stage(entry).train.is_decoded
    assert prepare_stage(entry, "data.mine.where.part=a").train.is_decoded


def test_a_replaced_file_changes_the_hash_and_fails_by_name_when_read():
    before = prepare_stage(LAZY).train
    assert prepare_stage(LAZY).train.content_hash == before.content_hash
    path = before.samples[-1].sample.mask
    stat = path.stat()
    path.write_bytes(b"x" * stat.st_size)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns + 10**9))
    after = prepare_stage(LAZY).train
    assert after.content_hash != before.content_hash
    with pytest.raises(HarnessError, match=path.name):
        read_native_mask(after.samples[-1])


def test_a_corrupt_test_image_is_reported_before_training():
    path = prepare_stage(LAZY).tests["mine"].images.samples[0].sample.image
    path.write_bytes(b"corrupt")
    with pytest.raises(HarnessError, match=path.name):
        prepare_stage(LAZY)


def test_a_file_that_another_entry_tests_is_not_trained_on():
    copy = "data.copy={images: ./images/../images, masks: masks, split: {test: 12, seed: 1}}"
    stage = prepare_stage(LAZY, copy, "data.mine.source=null", "stages.main.test_on=copy")
    tested = {cached.sample.name for cached in stage.tests["copy"].images}
    assert 0 < len(stage.train) < 12 and tested.isdisjoint(cached.sample.name for cached in stage.train)


def test_the_source_photo_of_a_generated_test_image_is_not_trained_on():
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 64, 64, 3), np.uint8)):
        save_image(f"photos/{index}.png", pixels)
    stage = prepare_stage(
        "train.authentic=true",
        "data.real={authentic: photos, lazy: true, split: {train: 1.0}}",
        "data.generated={generate: {count: 2, photos: photos, kinds: copy-move}}",
        "stages.main={train_on: [mine, real], val_on: mine, test_on: generated}",
    )
    assert stage.count_authentic_images()[0] == 6 - 2


def test_the_trivial_baseline_reads_a_bounded_selection_of_masks(monkeypatch):
    monkeypatch.setattr(subset, "MAX_DECODED_MASKS", 5)
    all_masks = prepare_stage("size=32").train.list_resized_masks()
    assert len(all_masks) == 12
    assert np.array_equal(prepare_stage(LAZY, "size=32").train.list_resized_masks(), all_masks[::3])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_the_shape_from_the_header_is_that_of_the_decoded_image(suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(f"rotated.{suffix}", np.zeros((6, 10, 3), np.uint8), exif=exif)
    assert read_image_shape(path) == read_image(path).shape[:2]
