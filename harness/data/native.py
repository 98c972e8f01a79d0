"""Samples at their native resolution. Each is decoded once, as far as the disk budget allows."""

from dataclasses import dataclass
from pathlib import Path

from harness.data.cache import CachedSample, get_content_hash, hash_inputs, read_attacked_stream
from harness.data.image_io import Rgb, read_image, reserve_pixel_budget
from harness.data.jpeg import read_jpeg_stream
from harness.data.lazy import read_file_stamp
from harness.data.masks import Mask, read_aligned_mask
from harness.data.native_cache import NativeCache, NativeEntry, get_native_cache
from harness.errors import HarnessError
from harness.utils.hashing import hash_file, hash_json


@dataclass(frozen=True)
class NativeImage:
    """`jpeg` is the JPEG stream that decodes to `pixels`, if it was requested and there is one."""

    pixels: Rgb
    jpeg: bytes | None = None


def read_native_image(cached: CachedSample, *, with_jpeg: bool = False) -> NativeImage:
    """Return the image of `cached`, after its attack if it has one. The array may be read-only.

    Attacked images are not cached, so that the levels of a robustness test do not use up the budget.
    """
    if cached.attack:
        pixels, stream = read_attacked_stream(cached, cached.attack)
        return NativeImage(pixels, stream if with_jpeg else None)
    return read_native_sample(cached, with_jpeg=with_jpeg)[0]


def read_image_file(path: Path, max_value: int | None = None, *, with_jpeg: bool = False) -> NativeImage:
    """Decode the file at `path` as `read_native_image` does, without a cache. `harness predict` uses it."""
    return NativeImage(read_image(path, max_value), read_jpeg_stream(path) if with_jpeg else None)


def read_native_mask(cached: CachedSample) -> Mask:
    """Return the ground truth of `cached` at the size of its file. The array may be read-only."""
    if not cached.attack and (entry := _get_cache(cached).read_entry(_get_key(cached))):
        return entry.mask
    return read_aligned_mask(cached.sample, cached.read_shape())


def read_native_sample(cached: CachedSample, *, with_jpeg: bool = False) -> tuple[NativeImage, Mask]:
    """Return the image and the ground truth of `cached`, which has no attack. The arrays may be read-only."""
    assert not cached.attack
    cache, key, sample = _get_cache(cached), _get_key(cached), cached.sample
    if not (entry := cache.read_entry(key)):
        with reserve_pixel_budget(sample.image):
            pixels = read_image(sample.image, sample.decoding.max_value)
            mask = read_aligned_mask(sample, pixels.shape[:2])
            entry = NativeEntry(pixels, mask, read_jpeg_stream(sample.image) or b"")
            _check_files_unchanged(cached)
            cache.write_entry(key, entry)
    return NativeImage(entry.pixels, bytes(entry.jpeg) if with_jpeg and entry.jpeg else None), entry.mask


def _check_files_unchanged(cached: CachedSample) -> None:
    """Raise HarnessError if a file was edited after it was hashed, since its pixels would get a stale key."""
    sample, get_digest = cached.sample, hash_file if cached.is_decoded else read_file_stamp
    if sample.generated:  # hashed by its pixels, in a directory that only the harness writes
        return
    key = hash_inputs(sample, {path: get_digest(path) for path in (sample.image, *sample.masks)})
    if get_content_hash(key, cached.metadata) != cached.content_hash:
        raise HarnessError(f"{sample.image} or its mask has changed since the run began; run it again")


def _get_cache(cached: CachedSample) -> NativeCache:
    return get_native_cache(cached.cache.directory.parent)


def _get_key(cached: CachedSample) -> str:
    """The hash of a sample that is not decoded covers only names, sizes and times, so add its location."""
    return cached.content_hash if cached.is_decoded else hash_json(cached.content_hash, cached.image_digest)
