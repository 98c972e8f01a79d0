"""Decode each image once, into memory-mapped arrays in a directory named by a hash of the inputs."""

import shutil
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.image_io import (
    FULL_RANGE,
    InvalidFileError,
    Rgb,
    get_pixel_digests,
    read_bit_depth,
    read_image,
    read_image_shape,
    reserve_pixel_budget,
    resize_image,
)
from harness.data.mask_io import find_erased_masks, has_only_low_bytes
from harness.data.masks import MaskSizeError, read_aligned_mask, read_mask, resize_mask
from harness.data.near_duplicates import SIGNATURE_BYTES, SIGNATURE_VERSION, compute_signature
from harness.data.sample import DataError, FileIssue, Sample
from harness.data.transforms import apply_attack_with_stream
from harness.utils.concurrency import map_in_threads
from harness.utils.filesystem import (
    CorruptFileError,
    attach_filename_to_error,
    get_cached_digests,
    read_checksummed_json,
    sync_to_disk,
    write_checksummed_json,
)
from harness.utils.hashing import hash_file, hash_json
from harness.utils.locks import create_file_lock
from harness.utils.logging import logger

DECODING_VERSION = 1  # increment when a change to decoding, attacks or resizing can change a pixel

METADATA_ONLY_SIZE = 16  # the image size when only metadata and signatures are needed
FORGED_AREA = "forged-area"
FORGED_AREA_BINS = {"under 2%": 0.02, "2 to 8%": 0.08, "8 to 20%": 0.2, "20 to 40%": 0.4, "40% or more": 2.0}


@dataclass(frozen=True)
class Cache:
    directory: Path
    size: int

    @cached_property
    def images(self) -> NDArray[np.uint8]:
        """(N, 3, size, size)"""
        return self._load_array("images")

    @cached_property
    def masks(self) -> NDArray[np.uint8]:
        """(N, size, size), 1 where forged"""
        return self._load_array("masks")

    @cached_property
    def signatures(self) -> NDArray[np.uint8]:
        """(N, SIGNATURE_BYTES), computed at the original resolution"""
        return self._load_array("signatures")

    @property
    def index_path(self) -> Path:
        return self.directory / "facts.json"

    def write_index(self, metadata: list["ImageMetadata"]) -> None:
        """Sync the arrays, and mark them as complete by storing their digests with `metadata`."""
        for path in self.directory.glob("*.npy"):
            sync_to_disk(path)
        write_checksummed_json(
            self.index_path, {"facts": list(map(vars, metadata)), "digests": self._get_digests()}
        )

    def read_metadata(self) -> list["ImageMetadata"] | None:
        """Return None if the arrays are incomplete or, judging by size and timestamps, modified."""
        stored = read_checksummed_json(self.index_path)
        if not stored or stored["digests"] != self._get_digests():
            return None
        return [ImageMetadata(**values) for values in stored["facts"]]

    def _get_digests(self) -> dict[str, str]:
        digests = get_cached_digests(self.directory.glob("*.npy"), self.directory)
        return {path.stem: digest for path, digest in digests.items()}

    def _load_array(self, name: str) -> NDArray[np.uint8]:
        """Verify the digest before the first use, since disk corruption changes no timestamp."""
        path, stored = self.directory / f"{name}.npy", read_checksummed_json(self.index_path)
        if not stored or not path.exists() or hash_file(path) != stored["digests"][name]:
            self.index_path.unlink(missing_ok=True)
            raise CorruptFileError(path)
        return np.asarray(np.load(path, mmap_mode="r"))


@dataclass(frozen=True)
class ImageMetadata:
    """The properties of a decoded sample. `forged_share` is from 0 to 1.

    `is_excluded` marks a mask with a defect that its card lists and cannot repair. `uses_low_bits` marks
    files that release 0.1.0 decoded to different pixels, by discarding those bits.
    """

    height: int
    width: int
    forged: bool
    is_empty_after_resize: bool
    is_excluded: bool
    forged_share: float
    uses_low_bits: bool


_CACHE_FORMAT = [SIGNATURE_VERSION, *(field.name for field in fields(ImageMetadata))]


@dataclass(frozen=True, eq=False, slots=True)
class CachedSample:
    """A validated sample at `row` of `cache`. `content_hash` covers all inputs that determine its pixels.

    `duplicate_groups` names the near-duplicate groups that the audit assigned to it. `attack` has been
    applied to the cached pixels. Unless it `is_decoded`, it is not validated and has no row, only `forged` of
    its `metadata` is set, and `image_digest` identifies the file's location.
    """

    sample: Sample
    image_digest: str
    content_hash: str
    metadata: ImageMetadata
    cache: Cache
    row: int
    duplicate_groups: frozenset[str] = frozenset()
    attack: str | None = None

    @property
    def is_decoded(self) -> bool:
        return self.row >= 0

    def read_shape(self) -> tuple[int, int]:
        """Return the (H, W) of the image, which takes reading its file unless the sample `is_decoded`."""
        if self.is_decoded:
            return self.metadata.height, self.metadata.width
        return read_image_shape(self.sample.image)

    @property
    def attributes(self) -> dict[str, str]:
        area = list(FORGED_AREA_BINS)[bisect(list(FORGED_AREA_BINS.values()), self.metadata.forged_share)]
        return {**self.sample.attributes, FORGED_AREA: area}

    @property
    def sources(self) -> set[str]:
        """The identifiers of its known source photos. Copies of one file always share one."""
        return {*self.sample.sources, *self.duplicate_groups, self.image_digest}


@dataclass(frozen=True)
class _DecodedSample:
    """One row for each array of a cache."""

    rows: tuple[NDArray[Any], ...]
    metadata: ImageMetadata


@dataclass(frozen=True)
class CacheStore:
    """The caches under `root` for images of `size` × `size` pixels."""

    root: Path
    size: int

    def load_samples(self, name: str, samples: list[Sample]) -> tuple[list[CachedSample], list[FileIssue]]:
        """Return the valid `samples` of the dataset `name`, and the issues. If any fails, cache nothing."""
        get_digests = get_pixel_digests if all(sample.generated for sample in samples) else get_cached_digests
        paths = [path for sample in samples for path in (sample.image, *sample.masks)]
        digests = get_digests(paths, self.root)
        content_hashes = [hash_inputs(sample, digests) for sample in samples]
        # The settings determine which files are rejected, and a cache hit skips those checks.
        settings = [astuple(sample.decoding) for sample in samples]
        cache = self._get_cache(content_hashes, settings)
        shapes = {"masks": (self.size, self.size), "signatures": (SIGNATURE_BYTES,)}
        results, issues = self._ensure_cache(
            cache, shapes, samples, lambda row: _decode_sample(samples[row], self.size), f"{name}: decoding"
        )
        cached_samples = []
        for row, (sample, key, metadata) in enumerate(zip(samples, content_hashes, results, strict=True)):
            if metadata:
                key = get_content_hash(key, metadata)
                cached_samples.append(CachedSample(sample, digests[sample.image], key, metadata, cache, row))
        is_all_zero = {
            path: cached.metadata.forged_share == (1 if cached.sample.forged == "black" else 0)
            for cached in cached_samples
            if not cached.metadata.is_excluded
            for path in cached.sample.masks
        }
        erased = find_erased_masks(is_all_zero)
        erased_paths = {Path(issue.file) for issue in erased}
        valid_samples = [cached for cached in cached_samples if erased_paths.isdisjoint(cached.sample.masks)]
        return valid_samples, issues + erased

    def apply_attack(
        self, name: str, cached_samples: Sequence[CachedSample], attack: str
    ) -> tuple[CachedSample, ...]:
        """Return `cached_samples` with `attack` applied before resizing. Masks are unchanged."""
        content_hashes = [hash_json(cached.content_hash, attack) for cached in cached_samples]
        cache = self._get_cache(content_hashes)
        _, issues = self._ensure_cache(
            cache,
            {"masks": (self.size, self.size)},
            [cached.sample for cached in cached_samples],
            lambda row: _attack_sample(cached_samples[row], attack, self.size),
            f"{name}: applying {attack} to",
        )
        if issues:
            raise DataError(issues)
        return tuple(
            replace(cached, content_hash=content_hashes[row], cache=cache, row=row, attack=attack)
            for row, cached in enumerate(cached_samples)
        )

    def _get_cache(self, *inputs: object) -> Cache:
        return Cache(self.root / f"{self.size}px-{hash_json(_CACHE_FORMAT, *inputs)}", self.size)

    def _ensure_cache(
        self,
        cache: Cache,
        shapes: dict[str, tuple[int, ...]],
        samples: list[Sample],
        decode: Callable[[int], _DecodedSample | list[FileIssue]],
        log_prefix: str,
    ) -> tuple[list[ImageMetadata | None], list[FileIssue]]:
        def decode_within_budget(row: int) -> _DecodedSample | list[FileIssue]:
            with reserve_pixel_budget(samples[row].image):
                return decode(row)

        with create_file_lock(f"{cache.directory}.lock"):
            if (known := cache.read_metadata()) is not None:
                return [*known], []
            if cache.index_path.exists():
                logger.info(f"{cache.directory} is corrupt or out of date; rebuilding it")
            shutil.rmtree(
                cache.directory, ignore_errors=True
            )  # not overwritten: another run may have it mapped
            logger.info(f"{log_prefix} {len(samples):,} images")
            row_shapes = {"images": (3, self.size, self.size), **shapes}
            array_shapes = {name: (len(samples), *shape) for name, shape in row_shapes.items()}
            try:
                with closing(map_in_threads(decode_within_budget, range(len(samples)))) as results:
                    metadata, issues = _write_arrays(cache.directory, array_shapes, results)
                if not issues:
                    cache.write_index(list(filter(None, metadata)))
            finally:
                if not cache.index_path.exists():
                    shutil.rmtree(cache.directory, ignore_errors=True)
        return metadata, issues


def hash_inputs(sample: Sample, digests: Mapping[Path, str]) -> str:
    """Hash the files and settings that determine the pixels of `sample`.

    A setting that only confirms the default decoding is omitted, so that it keeps trained jobs valid.
    """
    settings: list[str | int] = ["stored"] if sample.decoding.orientation == "stored" else []
    if sample.decoding.max_value and sample.decoding.max_value != FULL_RANGE:
        settings.append(sample.decoding.max_value)
    file_digests = [digests[path] for path in (sample.image, *sample.masks)]
    return hash_json(DECODING_VERSION, file_digests, sample.forged, sample.repair, *settings)


def get_content_hash(input_hash: str, metadata: ImageMetadata) -> str:
    return hash_json(input_hash, "low bits") if metadata.uses_low_bits else input_hash


def _write_arrays(
    directory: Path, shapes: dict[str, tuple[int, ...]], results: Iterator[_DecodedSample | list[FileIssue]]
) -> tuple[list[ImageMetadata | None], list[FileIssue]]:
    directory.mkdir(parents=True, exist_ok=True)
    metadata: list[ImageMetadata | None] = []
    issues = []
    # Written as streams: writing through a memory map turns a full disk into a crash.
    with attach_filename_to_error(directory), ExitStack() as stack:
        files = [stack.enter_context((directory / f"{name}.npy").open("wb")) for name in shapes]
        for file, shape in zip(files, shapes.values(), strict=True):
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        for result in results:
            if isinstance(result, list):
                issues += result
                metadata.append(None)
                continue
            metadata.append(result.metadata)
            for file, row in zip(files, result.rows, strict=True):
                file.write(row.tobytes())
    return metadata, issues


def _decode_sample(sample: Sample, size: int) -> _DecodedSample | list[FileIssue]:
    try:
        image = read_image(sample.image, sample.decoding.max_value)
        try:
            mask, is_excluded = read_aligned_mask(sample, image.shape[:2]), False
        except MaskSizeError:
            if sample.repair != "set-aside":
                raise
            mask, is_excluded = np.zeros(image.shape[:2], bool), True
        uses_low_bits = read_bit_depth(sample.image) == 12 or any(map(has_only_low_bytes, sample.masks))
    except InvalidFileError as error:
        return [FileIssue(str(error.path), error.reason), *_find_mask_issues(sample)]
    resized_mask, is_marked = resize_mask(mask, size), bool(mask.any())
    share = np.count_nonzero(mask) / mask.size
    is_forged, is_empty = is_marked or is_excluded, is_marked and not resized_mask.any()
    height, width = mask.shape
    metadata = ImageMetadata(height, width, is_forged, is_empty, is_excluded, share, uses_low_bits)
    rows = resize_image(image, size).transpose(2, 0, 1), resized_mask, compute_signature(image, mask)
    return _DecodedSample(rows, metadata)


def read_attacked_image(cached: CachedSample, attack: str) -> Rgb:
    """Return the image at its original resolution after `attack`, seeded by the image and the attack."""
    return read_attacked_stream(cached, attack)[0]


def read_attacked_stream(cached: CachedSample, attack: str) -> tuple[Rgb, bytes | None]:
    """Return the attacked image, and the JPEG stream that decodes to it if `attack` ends in one."""
    rng = np.random.default_rng(int(hash_json(cached.image_digest, attack), 16))
    image = read_image(cached.sample.image, cached.sample.decoding.max_value)
    return apply_attack_with_stream(image, attack, rng)


def _attack_sample(cached: CachedSample, attack: str, size: int) -> _DecodedSample | list[FileIssue]:
    try:
        image = read_attacked_image(cached, attack)
    except (InvalidFileError, OSError, ValueError) as error:  # the codecs have limits on size
        return [FileIssue(str(cached.sample.image), f"cannot undergo {attack}: {error}")]
    rows = resize_image(image, size).transpose(2, 0, 1), cached.cache.masks[cached.row]
    return _DecodedSample(rows, cached.metadata)


def _find_mask_issues(sample: Sample) -> Iterator[FileIssue]:
    """Check the masks separately, so that an invalid image does not hide an invalid mask."""
    for path in sample.masks:
        try:
            read_mask(path, sample.forged)
        except InvalidFileError as error:
            yield FileIssue(str(error.path), error.reason)
