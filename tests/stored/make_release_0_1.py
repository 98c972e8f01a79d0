"""Write the sample project `release-0.1.0/` with the code of that release, which is commit 53fbcf5:

    PYTHONPATH=CHECKOUT_OF_53fbcf5 python tests/stored/make_release_0_1.py

The sample holds finished jobs of a user's detector and of a shipped one, and a job that was interrupted.
"""

import shutil
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from PIL import Image

SAMPLE = Path(__file__).parent.resolve() / "release-0.1.0"

FILES = {
    "detectors/custom.py": """\
import sys
from pathlib import Path

from torch import nn

from harness import Detector

sys.path.insert(0, "lib")
import sample_layers


class Custom(Detector):
    def __init__(self, offset: Path, kernel_size: int = 3) -> None:
        super().__init__()
        self.offset, self.gain = float(offset.read_text()), float(Path("gain.txt").read_text())
        self.conv = sample_layers.create_conv(kernel_size)

    def forward(self, images):
        return self.conv(self.gain * (images - self.offset))
""",
    "detectors/joined.py": """\
from pathlib import Path

from torch import nn

from harness import Detector


class Joined(Detector):
    def __init__(self) -> None:
        super().__init__()
        self.offset, self.conv = float((Path("tables") / "center.txt").read_text()), nn.Conv2d(3, 1, 1)

    def forward(self, images):
        return self.conv(images - self.offset)
""",
    "lib/sample_layers/__init__.py": "from .conv import create_conv\n",
    "lib/sample_layers/conv.py": """\
import sample_sizes
from torch import nn


def create_conv(kernel_size):
    return nn.Conv2d(sample_sizes.CHANNELS, 1, kernel_size, padding="same")
""",
    "lib/sample_sizes.py": "CHANNELS = 3\n",
    "gain.txt": "2\n",
    "offset.txt": "0.5\n",
    "tables/center.txt": "0.5\n",
    "sample.yaml": """\
size: 32
data:
  mine: {images: images, masks: masks, split: {train: 8, val: 4, test: 4}}
detectors:
  - {name: custom, options: {offset: offset.txt, kernel_size: 3}}
  - joined
  - mpif-net
train: {epochs: 3, batch: 4, optimizer: {name: adam, lr: 3e-2}, augment: [hflip]}
stages:
  main: {train_on: mine}
  tune: {from: main, train_on: mine, test_on: mine}
""",
}


def write_project():
    """Write the project to the working directory. BMP has no compression, so its bytes never change."""
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, newline="\n")
    for directory in ("images", "masks"):
        Path(directory).mkdir()
    for index in range(16):
        mask = np.zeros((32, 32), np.uint8)
        mask[index : index + 10, index % 7 : index % 7 + 14] = 1
        noise = np.random.RandomState(index).randint(0, 160, (32, 32, 3))  # a stream that NumPy keeps fixed
        Image.fromarray((noise + 90 * mask[..., None]).astype(np.uint8)).save(f"images/{index}.bmp")
        Image.fromarray(255 * mask).save(f"masks/{index}.bmp")


def make_sample():
    import harness
    from harness.train import loop

    def interrupt_third_epoch(*position, seed_everything=loop.seed_everything):
        if position[1:] == (3, 1):
            raise KeyboardInterrupt
        seed_everything(*position)

    with TemporaryDirectory() as directory, chdir(directory):
        write_project()
        harness.run("sample.yaml", device="cpu")
        with patch.object(loop, "seed_everything", interrupt_third_epoch), patch("harness.train.checkpoint._SAVING_SHARE", 1), suppress(KeyboardInterrupt):
            harness.run("sample.yaml", detectors="custom", seeds=1, device="cpu")
        shutil.rmtree(SAMPLE, ignore_errors=True)
        shutil.copytree(
            "runs/jobs", SAMPLE / "runs/jobs", ignore=shutil.ignore_patterns("*.lock", "thumbnails")
        )
        (SAMPLE / "leaderboards").mkdir()
        shutil.copy("leaderboards/sample.json", SAMPLE / "leaderboards")


if __name__ == "__main__":
    make_sample()
