import inspect
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image

from harness.config.catalog import DETECTORS
from harness.data.cache import CacheStore
from harness.data.dataset import index_dataset, load_dataset
from harness.data.image_io import read_image
from harness.data.masks import read_aligned_mask
from harness.inference.registry import DetectorFile
from harness.runner.plan import make_plan
from harness.training import checkpoint, trainer

TINY = '''\
"""Two convolutions, with batch statistics and dropout for resuming to get wrong."""

from torch import nn

from harness import Detector


class Tiny(Detector):
    def __init__(self, width: int = 4, notes: str = "") -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.Dropout(0.1), nn.Conv2d(width, 1, 1)
        )

    def forward(self, images):
        return self.layers(images)
'''

PROTOCOL = """\
title: Study
size: 16
data:
  mine:
    images: images
    masks: masks
    source: '^(photo\\d+)_'
    split: {train: 12, val: 4, test: 8}
detectors: [tiny]
train:
  epochs: 3
  batch: 4
  optimizer: {name: adam, lr: 3e-2}
  augment: [hflip, vflip]
stages:
  main: {train_on: mine, test_on: [mine]}
"""

_OFFLINE_OPTIONS = {"backbone": "resnet18", "pretrained": False, "working_size": 64, "tiny": True}


def save_image(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def replace_in_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def add_detector(name, forward, *, trainable=False, loss=None):
    """Write a detector whose methods are the given expressions."""
    lines = [
        "import torch",
        "from harness import Detector",
        "class Mine(Detector):",
        "    def __init__(self):",
        "        super().__init__()",
        "        self.bias = " + ("torch.nn.Parameter(torch.zeros(()))" if trainable else "0"),
        "    def forward(self, images):",
        f"        return {forward}",
    ]
    if loss:
        lines += ["    def loss(self, images, masks):", f"        return {loss}"]
    Path(f"detectors/{name}.py").write_text("\n".join(lines) + "\n")


def get_score_row(record, detector, metric="f1", average="image", threshold="validation", **fields):
    expected = {"detector": detector, "metric": metric, "average": average, "threshold": threshold, **fields}
    (row,) = (row for row in record["scores"] if expected.items() <= row.items())
    return row


def list_job_directories():
    return sorted(path for path in Path("runs/jobs").iterdir() if path.is_dir())


def read_sample(sample):
    image = read_image(sample.image)
    return image, read_aligned_mask(sample, image.shape[:2])


def create_custom_dataset(size=16):
    """Load the `project` fixture's dataset at `size`."""
    data = make_plan("study.yaml").protocol.data["mine"]
    return load_dataset(
        "mine", data, index_dataset("mine", data, Path()), CacheStore(Path("runs/cache"), size)
    )


def create_shipped_detector(name, seed=0):
    torch.manual_seed(seed)
    return DetectorFile(DETECTORS.find_path(name)).load_class()(**get_offline_options(name))


def get_offline_options(name):
    """Return options with which the shipped detector `name` is small and downloads nothing."""
    parameters = inspect.signature(DetectorFile(DETECTORS.find_path(name)).load_class()).parameters
    if "tiny" in parameters:  # It shrinks the default backbone, which ResNet-18 cannot replace.
        parameters = parameters.keys() - {"backbone"}
    return {key: value for key, value in _OFFLINE_OPTIONS.items() if key in parameters}


@contextmanager
def interrupt_in_epoch(epoch):
    """Raise KeyboardInterrupt at the second step of `epoch`, and checkpoint after every earlier epoch."""

    def seed_or_interrupt(*position, seed=trainer.seed_everything):
        if position[1:] == (epoch, 1):
            raise KeyboardInterrupt
        seed(*position)

    with (
        patch.object(checkpoint, "_MAX_SAVE_TIME_FRACTION", 1),
        patch.object(trainer, "seed_everything", seed_or_interrupt),
    ):
        yield


def read_page_tables(page):
    return parse_markdown_tables(Path(page).read_text())


def parse_markdown_tables(text):
    """Return each table in `text` as rows of cells, header first."""
    blocks = [block.splitlines() for block in text.split("\n\n") if block.startswith("|")]
    return [
        [[cell.strip() for cell in line.split("|")[1:-1]] for line in [lines[0], *lines[2:]]]
        for lines in blocks
    ]


def find_table(heading, page):
    return next(table for table in read_page_tables(page) if heading in table[0])
