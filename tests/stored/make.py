"""Write a sample of each stored format with this code: python -m tests.stored.make [manifest|job|record]...

A sample is named after its format's number, so those of earlier formats stay. Make one again only while its
format is unreleased.
"""

import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import harness
from harness.artifacts.job_directory import JOB_FORMAT
from harness.artifacts.record import RECORD_FORMAT
from harness.data.splits import MANIFEST_FORMAT

STORED = Path(__file__).parent.resolve()
SAMPLES = {
    "manifest": ("runs/splits/mine-*.json", f"manifest-{MANIFEST_FORMAT}.json"),
    "job": ("runs/jobs/plain-tune-seed0-*", f"job-{JOB_FORMAT}"),
    "record": ("leaderboards/sample.json", f"record-{RECORD_FORMAT}.json"),
}

# It uses nothing of harness.nn, so that no change there can move its maps.
DETECTOR = """\
from torch import nn

from harness import Detector


class Plain(Detector):
    def __init__(self, side: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 1, side, padding="same")

    def forward(self, images):
        return self.conv(images - 0.5)
"""

PROTOCOL = """\
title: A stored sample
size: 16
data:
  mine: {images: images, masks: masks, source: '^(photo\\d+)_', split: {train: 12, val: 4, test: 8}}
detectors: [{name: plain, options: {side: 3}}]
train: {epochs: 3, batch: 4, optimizer: {name: adam, lr: 3e-2}}
stages:
  main: {train_on: mine}
  tune: {from: main, train_on: mine, test_on: mine, attacks: [jpeg 70]}
published:
  - {title: As printed, columns: [Mine], metrics: [f1], rows: {Plain: [0.5]}}
"""


def write_project():
    """Write the project into the working directory. The samples refer to these images, so keep them."""
    for directory in ("images", "masks", "detectors"):
        Path(directory).mkdir()
    for index in range(24):
        mask = np.zeros((16, 16), bool)
        mask[index % 8 : index % 8 + 5, index % 7 : index % 7 + 7] = True
        noise = np.random.RandomState(index).randint(0, 160, (16, 16, 3))  # a stream that NumPy keeps fixed
        name = f"photo{index // 2}_{index}.png"
        Image.fromarray((noise + 90 * mask[..., None]).astype(np.uint8)).save(f"images/{name}")
        Image.fromarray(mask).save(f"masks/{name}")
    Path("detectors/plain.py").write_text(DETECTOR, newline="\n")
    Path("sample.yaml").write_text(PROTOCOL, newline="\n")


def write_samples(kinds):
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        write_project()
        harness.run("sample.yaml", device="cpu")
        for pattern, name in (SAMPLES[kind] for kind in kinds):
            (path,) = Path().glob(pattern)
            shutil.rmtree(STORED / name, ignore_errors=True)
            shutil.move(path, STORED / name)
            print(STORED / name)


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - SAMPLES.keys():
        sys.exit(__doc__)
    write_samples(sys.argv[1:])
