import gc
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

from harness.cli import main
from tests.support import PROTOCOL, TINY, save_image

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

DATA_ROOT = Path(os.environ.get("HARNESS_DATA", "data")).resolve()


def pytest_addoption(parser):
    parser.addoption("--all-detectors", action="store_true", help="run shipped protocols without stubs")


def pytest_collection_finish():
    gc.freeze()  # every job starts with gc.collect(), which need not traverse the imported modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for marker in item.iter_markers("real_data"):
        for name in marker.args:
            if not (DATA_ROOT / name).is_dir():
                pytest.skip(f"needs the dataset '{name}' under HARNESS_DATA")


@pytest.fixture
def data_root():
    return DATA_ROOT


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HARNESS_DATA", raising=False)
    return tmp_path


@pytest.fixture
def project(working_directory):
    """A user's project: 24 images in which the forged part is brighter, a detector and a protocol."""
    rng = np.random.default_rng(0)
    for index in range(24):
        mask = np.zeros((16, 16), bool)
        top, left = rng.integers(0, 9, 2)
        mask[top : top + 4 + index % 4, left : left + 7] = True
        image = rng.integers(0, 160, (16, 16, 3)) + 90 * mask[..., None]
        save_image(f"images/photo{index // 2}_{index}.png", image.astype(np.uint8))
        save_image(f"masks/photo{index // 2}_{index}_gt.png", mask)
    Path("detectors").mkdir()
    Path("detectors/tiny.py").write_text(TINY)
    Path("study.yaml").write_text(PROTOCOL)
    return working_directory


@pytest.fixture
def harness(working_directory):
    """Run the command line, expecting an exit status."""

    def invoke_command(*arguments, status=0):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke_command


@pytest.fixture
def run(harness, project):
    """Run the project's protocol on the CPU. The result has the `record`."""

    def run_protocol(*arguments, status=0, protocol="study.yaml", device="cpu"):
        result = harness("run", protocol, "--json", "--device", device, *arguments, status=status)
        result.record = json.loads(result.stdout) if status < 2 else None
        return result

    return run_protocol
