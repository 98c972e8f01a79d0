"""The cache of images at their native resolution, and their JPEG streams."""

import errno
import io
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from harness.data import native, native_cache
from harness.data.cache import CacheStore, read_attacked_image
from harness.data.lazy import create_lazy_samples
from harness.data.native import read_image_file, read_native_image, read_native_mask
from harness.data.native_cache import NativeCache, NativeEntry
from harness.data.sample import Sample
from harness.errors import HarnessError
from tests.data.native_support import create_subset
from tests.support import read_sample, save_image

pytestmark = pytest.mark.usefixtures("working_directory")

ENTRY = NativeEntry(np.full((10, 10, 3), 7, np.uint8), np.ones((10, 10), bool), b"")  # 428 bytes on disk


@pytest.fixture(autouse=True)
def log_info(monkeypatch):
    """Record messages, on a disk that is never short of space."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**12))
    monkeypatch.setattr(native_cache.logger, "info", mock := Mock())
    return mock


def list_entries():
    return sorted(Path().rglob("*.raw"))


def assert_samples_are_read(subset):
    for cached in subset:
        image, mask = read_sample(cached.sample)
        assert np.array_equal(read_native_image(cached).pixels, image)
        assert np.array_equal(read_native_mask(cached), mask)


def test_each_image_is_decoded_once(monkeypatch):
    subset = create_subset()
    monkeypatch.setattr(native, "read_image", read_image := Mock(wraps=native.read_image))
    assert_samples_are_read([*subset, *subset])
    assert read_image.call_count == len(list_entries()) == len(subset)


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:99], lambda data: data[::-1], lambda data: bytes(len(data))],
)
def test_a_corrupt_entry_is_replaced(corrupt):
    assert_samples_are_read(subset := create_subset([(20, 30)]))
    (path,) = list_entries()
    path.write_bytes(corrupt(expected := path.read_bytes()))
    native_cache._get_cache.cache_clear()  # as in a new process
    assert_samples_are_read(subset)
    assert path.read_bytes() == expected


def test_processes_share_the_budget_and_log_once(log_info):
    caches = [NativeCache(Path("cache"), 3 * 428) for _ in range(2)]
    for index in range(8):
        caches[index % 2].write_entry(str(index), ENTRY)
    assert [path.stem for path in list_entries()] == ["0", "1", "2"]
    assert log_info.call_count == 2 and "HARNESS_CACHE_GB" in log_info.call_args[0][0]
    list_entries()[0].unlink()  # a reservation without its file, as a kill leaves
    NativeCache(Path("cache"), 3 * 428).write_entry("new", ENTRY)
    assert np.array_equal(caches[0].read_entry("new").pixels, ENTRY.pixels)


@pytest.mark.parametrize("cause", ["little free space", "write error", "no budget"])
def test_files_are_read_directly_without_space(cause, monkeypatch, log_info):
    subset = create_subset()
    log_info.reset_mock()
    if cause == "little free space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=native_cache.MIN_FREE_BYTES))
    elif cause == "write error":
        monkeypatch.setattr(Path, "replace", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    else:
        monkeypatch.setenv("HARNESS_CACHE_GB", "0")
    assert_samples_are_read(subset)
    assert not list_entries() and log_info.call_count == (cause != "no budget")


@pytest.mark.parametrize("value", ["20GB", "-1", "nan", "inf"])
def test_an_invalid_budget_is_refused_before_decoding(run, monkeypatch, value):
    monkeypatch.setenv("HARNESS_CACHE_GB", value)
    assert f"HARNESS_CACHE_GB is '{value}'" in run(status=2).output
    assert not list(Path().rglob("*.npy"))


def test_undecoded_files_with_equal_names_sizes_and_times_are_distinct():
    paths = [save_image(f"{value}/image.bmp", np.full((9, 9, 3), value, np.uint8)) for value in (1, 2)]
    for path in paths:
        os.utime(path, (0, 0))
    samples = [Sample(str(path), path, None) for path in paths]
    assert_samples_are_read(create_lazy_samples(samples, CacheStore(Path("cache"), 16))[0])
    assert [path.parts[0] for path in list_entries()] == ["cache"] * 2


@pytest.mark.parametrize(
    ("name", "mode", "options", "has_stream"),
    [
        ("a.jpg", "RGB", {}, True),
        ("a.jpg", "L", {"progressive": True}, True),
        ("a.png", "RGB", {"format": "JPEG"}, True),
        ("a.jpg", "RGB", {"format": "PNG"}, False),
        ("a.jpg", "RGB", {"keep_rgb": True}, False),
        ("a.jpg", "CMYK", {}, False),
        ("a.jpg", "RGB", {"orientation": 3}, False),
    ],
)
def test_only_upright_luminance_streams_are_returned(name, mode, options, has_stream):
    exif = Image.Exif()
    exif[0x0112] = options.get("orientation", 1)
    path = save_image(name, Image.new(mode, (20, 12)), exif=exif, **options)
    assert read_image_file(path, with_jpeg=True).jpeg == (path.read_bytes() if has_stream else None)


@pytest.mark.parametrize("attack", [None, "noise 30 + jpeg 60", "jpeg 60 + blur 3"])
def test_the_stream_decodes_to_the_pixels(attack):
    cached = replace(create_subset([(21, 30)], suffix="jpg").samples[0], attack=attack)
    assert read_native_image(cached).jpeg is None
    image = read_native_image(cached, with_jpeg=True)
    assert not attack or np.array_equal(image.pixels, read_attacked_image(cached, attack))
    if attack == "jpeg 60 + blur 3":
        assert image.jpeg is None
    else:
        assert np.array_equal(Image.open(io.BytesIO(image.jpeg)), image.pixels)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("filename", ["images/0.png", "masks/0.png"])
def test_a_file_edited_after_hashing_is_not_cached_under_its_old_key(filename, is_lazy):
    (cached,) = create_subset([(12, 20)])
    if is_lazy:
        (cached,), _ = create_lazy_samples([cached.sample], CacheStore(Path("runs/cache"), 24))
    save_image(filename, np.zeros((12, 20), np.uint8))
    with pytest.raises(HarnessError, match="has changed since the run began"):
        read_native_image(cached)
    assert not list_entries()
