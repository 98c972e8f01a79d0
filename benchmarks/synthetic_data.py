"""Synthetic images, masks, probability maps and projects, so that the benchmarks need no download."""

from collections.abc import Iterator
from itertools import chain, cycle, islice
from pathlib import Path

import cv2
import numpy as np
import yaml
from joblib import Parallel, delayed
from numpy.typing import NDArray
from PIL import Image

from harness.config.data import DatasetConfig
from harness.data.cache import CacheStore
from harness.data.dataset import index_dataset, load_dataset
from harness.data.subset import Subset
from harness.synthesis.source_images import list_bundled_photos

_FILES_PER_DIRECTORY = 500
# Random colours per row and column. With 33, the near-duplicate audit's keys collide as often as on CASIA v1.
# With 32, which is misaligned with the audit's 33 cells, they collide five times as often.
_GRID_SIZE = 33
_DETECTOR_SOURCE = '''\
"""One convolution, so that the harness dominates the run time."""

from torch import nn

from harness import Detector


class Trivial(Detector):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Conv2d(3, 1, 1)

    def forward(self, images):
        return self.layer(images)
'''


def _generate_smooth_noise(rng: np.random.Generator, size: int, cells: int) -> NDArray[np.float32]:
    coarse = rng.standard_normal((cells, cells), np.float32)
    return np.asarray(cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC))


def generate_masks(size: int) -> Iterator[NDArray[np.bool_]]:
    """Yield random blob masks that cover 2% to 40% of a `size`×`size` image."""
    rng = np.random.default_rng(0)
    while True:
        field = _generate_smooth_noise(rng, size, 4)
        yield field > np.quantile(field[::4, ::4], rng.uniform(0.6, 0.98))


def write_maps(file: Path, count: int, size: int) -> None:
    """Write `count` probability maps of moderate accuracy, with almost no tied values, and their masks."""
    rng = np.random.default_rng(1)
    masks = np.stack(list(islice(generate_masks(size), count)))
    errors = np.stack(
        [
            1.5 * _generate_smooth_noise(rng, size, 8) + _generate_smooth_noise(rng, size, size // 4)
            for _ in masks
        ]
    )
    np.savez(file, maps=1 / (1 + np.exp(3 - errors - np.float32(5) * masks)), masks=masks)


def write_pairs(directory: Path, count: int, size: int) -> None:
    """Write `count` JPEG crops of real photos to Tp/ and PNG masks to Gt/, all `size`×`size`."""
    rng = np.random.default_rng(2)
    photos = [Image.open(path).convert("RGB") for path in chain(*list_bundled_photos().values())]
    for name in ("Tp", "Gt"):
        (directory / name).mkdir(parents=True)
    for index, photo, mask in zip(range(count), cycle(photos), generate_masks(size)):
        crop = rng.uniform(0.5, 1) * min(photo.size)
        left, top = (rng.uniform(0, length - crop) for length in photo.size)
        image = photo.resize((size, size), box=(left, top, left + crop, top + crop))
        image.save(directory / "Tp" / f"{index:06}.jpg", quality=90)
        Image.fromarray(mask * np.uint8(255)).save(directory / "Gt" / f"{index:06}.png")


def load_pairs(directory: Path, size: int) -> Subset:
    """Load the output of `write_pairs` through the harness's cache."""
    data = DatasetConfig.model_validate({"images": str(directory / "Tp"), "masks": str(directory / "Gt")})
    store = CacheStore(directory / "cache", size)
    return load_dataset("pairs", data, index_dataset("pairs", data, directory), store).test


def write_samples(directory: Path, indices: range, size: int, kinds: tuple[str, ...]) -> None:
    """Write samples to the `kinds` subdirectories. A sample depends only on its index and `size`."""
    shards = (
        indices[start : start + _FILES_PER_DIRECTORY]
        for start in range(0, len(indices), _FILES_PER_DIRECTORY)
    )
    Parallel(-1)(delayed(_write_shard)(directory, shard, size, kinds) for shard in shards)


def write_project(directory: Path, data: Path, size: int, train: int, val: int, test: int) -> None:
    """Write a trivial detector and study.yaml: one epoch on `data`, with the default split by group."""
    (directory / "detectors").mkdir(parents=True)
    (directory / "detectors" / "trivial.py").write_text(_DETECTOR_SOURCE)
    protocol = {
        "title": "Study",
        "size": size,
        "data": {"made": {"folder": str(data), "split": {"train": train, "val": val, "test": test}}},
        "detectors": ["trivial"],
        "train": {"epochs": 1, "batch": 32, "optimizer": {"name": "adam", "lr": 0.03}, "augment": ["hflip"]},
        "stages": {"main": {"train_on": "made", "test_on": ["made"]}},
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(protocol))


def _write_shard(directory: Path, indices: range, size: int, kinds: tuple[str, ...]) -> None:
    directories = {kind: directory / kind / str(indices[0]) for kind in kinds}
    for shard_directory in directories.values():
        shard_directory.mkdir(parents=True)
    for index in indices:
        rng = np.random.default_rng(index)
        coarse = Image.fromarray(rng.integers(0, 160, (_GRID_SIZE, _GRID_SIZE, 3), np.uint8))
        image = np.array(coarse.resize((size, size), Image.Resampling.BICUBIC))
        image += rng.integers(0, 12, image.shape, np.uint8)
        top, left = rng.integers(size // 3, size=2)
        height, width = rng.integers(size // 8, size * 2 // 3, 2)
        mask = np.zeros((size, size), np.uint8)
        mask[top : top + height, left : left + width] = 255
        image[top : top + height, left : left + width] += 50
        files = {"images": (image, "jpg"), "masks": (mask, "png"), "maps": (image[..., 0], "png")}
        for kind, shard_directory in directories.items():
            pixels, suffix = files[kind]
            Image.fromarray(pixels).save(shard_directory / f"{index}.{suffix}", quality=90, compress_level=1)
