"""Memory is bounded within the input limits, and inputs beyond them are rejected before any work."""

import struct
import subprocess
import sys
import threading
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest

from harness.data import cache, image_io
from harness.data.image_io import read_image, read_pixel_count
from harness.data.sources import list_files, matching
from harness.data.transforms import apply_attack
from tests.support import create_custom_dataset, save_image


def write_png_with_declared_size(path, width, height):
    """Write a 4×4 PNG whose header declares `width`×`height`."""
    data = bytearray(save_image(path, np.zeros((4, 4, 3), np.uint8)).read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path(path).write_bytes(data)
    return Path(path)


def test_200_megapixel_header_raises_no_warning(working_directory):
    with warnings.catch_warnings(action="error"):
        assert read_pixel_count(write_png_with_declared_size("phone.png", 16320, 12240)) == 16320 * 12240


MEMORY_CAPPED_SCRIPT = """
import resource, sys
from harness.cli import main
import harness.workflows.datasets, harness.workflows.scoring.api
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)
for command in sys.argv[1:]:
    print(main(command.split(), standalone_mode=False), flush=True)
    print("END", file=sys.stderr, flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_oversized_inputs_are_rejected_under_memory_cap(project, monkeypatch):
    for name, size in {"0_0": (15_000, 15_000), "0_1": (60_000, 60_000), "1_2": (1, 70_000)}.items():
        write_png_with_declared_size(f"images/photo{name}.png", *size)
    write_png_with_declared_size("large/a.png", 15_000, 15_000)
    save_image("small/a.png", np.eye(4, dtype=bool))
    Path("arrays").mkdir()
    for name, size in {"arrays/a.npy": 0, "huge.csv": 2 * 10**9}.items():
        with Path(name).open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": (10**5, 10**5)}
            )
            file.truncate(size or None)
    pixels = "past the limit of 200 megapixels"
    expected = {
        "data audit images --masks masks": "3 problems",
        "data split study.yaml": pixels,
        "data make out --count 1 --kinds copy-move --photos large": pixels,
        "score large --masks small": pixels,
        "score small --masks large": pixels,
        "score arrays --masks small": pixels,
        "data check huge.csv": "past the limit of 1,000,000,000 bytes",
        "data make out --count 1000000000000": "2000000",
    }
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # each thread reserves address space
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_CAPPED_SCRIPT, *expected], capture_output=True, text=True, check=False
    )
    assert process.stdout.split() == ["2"] * len(expected), process.stderr
    assert "Warning" not in process.stderr
    for expected_text, message in zip(expected.values(), process.stderr.split("END"), strict=False):
        assert expected_text in message


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        (["size=100000"], "8192"),
        ([f"train.epochs={10**30}"], "1000000"),
        ([f"train.batch={10**30}"], "65536"),
        ([f"seeds={10**30}"], "less than or equal"),
        ([f"seeds={list(range(1001))}"], "limit is 1,000"),
        ([f"seeds={list(range(1000))}", f"detectors={['tiny'] * 101}"], "101,000 jobs"),
        (["score.sweep.step=1e-12"], "0.001"),
        ([f"data.mine.split.test={10**90}"], "limit of 5,000,000"),
        ([f"data.mine.split.test={'9' * 5000}"], "split.test"),
        (["data.mine.source=a{99999999999}"], "regular expression"),
    ],
)
def test_out_of_range_setting_is_rejected(harness, project, settings, expected_text):
    arguments = [argument for setting in settings for argument in ("--set", setting)]
    assert expected_text in harness("run", "study.yaml", "--dry-run", *arguments, status=2).stderr


def test_rescale_attack_respects_size_limit():
    with pytest.raises(ValueError, match="80000×4, past the limit"):
        apply_attack(np.zeros((1, 20_000, 3), np.uint8), "rescale 4", np.random.default_rng(0))


def test_too_many_files_or_lines_are_refused(harness, project, monkeypatch):
    for module in (matching, list_files):
        monkeypatch.setattr(module, "MAX_FILES", 23)
    Path("long.csv").write_text("image,mask\n" * 24)
    assert "more than 23 files" in harness("data", "check", ".", status=2).stderr
    assert "limit of 23 lines" in harness("data", "check", "long.csv", status=2).stderr


@pytest.mark.parametrize(("pixels", "max_threads"), [(100, 1), (3 * 16 * 16, 3)])
def test_concurrent_decoding_respects_pixel_budget(project, monkeypatch, pixels, max_threads):
    active_threads, thread_counts = set(), []

    def slow_read(path, max_value):
        active_threads.add(threading.get_ident())
        time.sleep(0.01)
        thread_counts.append(len(active_threads))
        active_threads.remove(threading.get_ident())
        return read_image(path, max_value)

    monkeypatch.setattr(image_io, "MAX_CONCURRENT_PIXELS", pixels)
    monkeypatch.setattr(cache, "read_image", slow_read)
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    create_custom_dataset()
    assert min(max_threads, 2) <= max(thread_counts) <= max_threads
