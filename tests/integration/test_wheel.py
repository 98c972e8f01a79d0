"""The wheel, installed outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from harness.config.catalog import DATASETS, DETECTORS, PROTOCOLS

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **options):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", output_directory, cwd=ROOT)
    (wheel_path,) = output_directory.iterdir()
    return wheel_path


def test_wheel_contains_catalogs_and_no_images(wheel, working_directory):
    files = [Path(path) for path in ZipFile(wheel).namelist() if ".dist-info/" not in path]
    assert {path.parts[0] for path in files} == {"harness"}
    assert {path.suffix for path in files} == {".py", ".yaml", ".typed", ".zip"}
    entries = [
        path for catalog in (DATASETS, DETECTORS, PROTOCOLS) for path in catalog.list_entries().values()
    ]
    shipped = {path.relative_to("harness/shipped") for path in files if "shipped" in path.parts}
    entries += (ROOT / "datasets/corrected-names").glob("*.yaml")
    assert shipped == {path.relative_to(ROOT) for path in entries}


def test_demo_runs_from_wheel_in_empty_directory(wheel, working_directory, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    installed = {"env": os.environ | {"PYTHONPATH": str(site)}}
    detector_path = run_python(
        "-c", "from harness.config.catalog import DETECTORS; print(DETECTORS.find_path('fcn'))", **installed
    )
    assert Path(detector_path.strip()).is_relative_to(site)
    overrides = ["--set", "train.epochs=1", "--set", "data.generated.generate.count=48", "--set", "size=32"]
    record = json.loads(run_python(site / "bin/harness", "run", "demo", "--json", *overrides, **installed))
    assert len({row["detector"] for row in record["scores"]}) == 4 + 2  # and the trivial baselines
    assert list(Path("leaderboards").glob("demo-*.md"))
