"""Memory bounds for large inputs, and startup cost of listing commands."""

import subprocess
import sys
import threading
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from harness.data import near_duplicates
from harness.data.cache import CacheStore
from harness.data.duplicate_groups import assign_duplicate_groups
from harness.data.near_duplicates import SIGNATURE_BYTES
from harness.utils.concurrency import map_in_threads
from tests.support import create_custom_dataset


@pytest.mark.parametrize("arguments", [["--help"], ["list", "detectors"]])
def test_help_and_list_read_no_image_and_import_no_torch(project, arguments):
    script = (
        "import sys; opened = []\n"
        "sys.addaudithook(lambda event, args: event == 'open' and opened.append(str(args[0])))\n"
        f"from harness.cli import main; main({arguments}, standalone_mode=False)\n"
        "assert opened and not [path for path in opened if path.endswith('.png')]\n"
        "assert not {'torch', 'numpy', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_thread_pool_preserves_order_and_bounds_prefetch(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    assert list(map_in_threads(str, range(100))) == list(map(str, range(100)))
    tasks, threads = iter(range(1000)), threading.active_count()
    results = map_in_threads(str, tasks)
    assert next(results) == "0" and next(tasks) < 20
    results.close()
    assert threading.active_count() <= threads


def test_audit_does_not_copy_signatures_into_memory(project, monkeypatch):
    monkeypatch.setattr(near_duplicates, "_BATCH_SIZE", 32)
    count, template = 2000, create_custom_dataset().train.samples[0]
    cache = SimpleNamespace(
        signatures=np.random.default_rng(0).integers(0, 256, (count, SIGNATURE_BYTES), "u1")
    )
    samples = [replace(template, content_hash=str(row), cache=cache, row=row) for row in range(count)]
    before = set(Path("runs/cache").iterdir())
    tracemalloc.start()
    try:
        grouped = assign_duplicate_groups(samples, CacheStore(Path("runs/cache"), 16))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (
        len({sample.duplicate_groups for sample in grouped}) == count and peak < count * SIGNATURE_BYTES / 3
    )
    assert [path.suffix for path in set(Path("runs/cache").iterdir()) - before] == [".json"]
