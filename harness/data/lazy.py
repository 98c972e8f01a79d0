"""Samples of a large training source, which are decoded only when training draws them."""

import os
from collections.abc import Sequence
from functools import cache
from itertools import batched
from pathlib import Path

from harness.config.data import LAZY_THRESHOLD, DatasetConfig
from harness.data.cache import Cache, CachedSample, CacheStore, ImageMetadata, hash_inputs
from harness.data.sample import FileIssue, Sample
from harness.utils.concurrency import map_in_threads

_STAT_BATCH_SIZE = 2_000  # samples per task; threads hide the latency of a network file system
# Until a sample is decoded, its size is unknown, and it counts as forged if it has a mask.
_METADATA = {forged: ImageMetadata(0, 0, forged, False, False, 0.0, False) for forged in (False, True)}


def is_lazy(data: DatasetConfig, sample_count: int) -> bool:
    """Return whether the training split of the entry `data`, with `sample_count` images, stays undecoded."""
    if data.lazy is not None:
        return data.lazy
    can_train = data.split and data.split.can_have_split("train")
    return bool(can_train) and not data.generate and sample_count > LAZY_THRESHOLD


class FileIdentifier:
    """Names a file by its location, which replaces the digest of a file that has not been read."""

    def __init__(self) -> None:
        self._resolve_directory = cache(os.path.realpath)

    def identify_file(self, path: Path) -> str:
        directory, name = os.path.split(path)
        # In upper case, so that it cannot equal a name in `Sample.sources`, which are case-folded.
        return f"FILE {self._resolve_directory(directory)}/{name}"


def read_file_stamp(path: Path, stat: os.stat_result | None = None) -> str:
    """Return what replaces the digest of `path` in a content hash. `stat` saves a system call."""
    stat = stat or path.stat()
    return f"{path.name} {stat.st_size} {stat.st_mtime_ns}"


def create_lazy_samples(
    samples: Sequence[Sample], store: CacheStore
) -> tuple[list[CachedSample], list[FileIssue]]:
    """Return `samples` as if from `store`, without opening a file, and the issues that stat reveals.

    The content hash covers each file's name, size and modification time.
    """
    placeholder, identifier = Cache(store.root / "lazy", store.size), FileIdentifier()  # never created

    def create_sample(sample: Sample) -> CachedSample | FileIssue:
        try:
            stats = {path: path.stat() for path in (sample.image, *sample.masks)}
        except OSError as error:
            return FileIssue(str(error.filename), str(error.strerror))
        if empty := [path for path, stat in stats.items() if not stat.st_size]:
            return FileIssue(str(empty[0]), "is an empty file")
        stamps = {path: read_file_stamp(path, stat) for path, stat in stats.items()}
        identity, metadata = identifier.identify_file(sample.image), _METADATA[bool(sample.mask)]
        return CachedSample(sample, identity, hash_inputs(sample, stamps), metadata, placeholder, row=-1)

    batches = map_in_threads(
        lambda batch: list(map(create_sample, batch)),
        batched(samples, _STAT_BATCH_SIZE),
    )
    results = [result for batch in batches for result in batch]
    return (
        [result for result in results if isinstance(result, CachedSample)],
        [result for result in results if isinstance(result, FileIssue)],
    )
