"""The gallery of best and worst cases."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

from harness import HarnessError
from harness.artifacts.job_directory import THUMBNAIL_SIZE
from harness.config.runtime import RuntimeConfig
from harness.reporting import gallery
from harness.reporting.gallery import Tile, create_palette, draw_grid, write_gallery
from harness.runner.execution import execute_plan
from harness.runner.plan import make_plan
from harness.workflows.experiment import write_run_gallery
from tests.support import (
    add_detector,
    create_custom_dataset,
    list_job_directories,
    read_page_tables,
    replace_in_file,
)

GALLERY_DIRECTORY = Path("runs/galleries/study")


@pytest.fixture(autouse=True)
def channel_detectors(project):
    add_detector("red", "(images[:, 0:1] - 0.5) * 8")
    add_detector("green", "(images[:, 1:2] - 0.3) * 8")


def build_gallery(*detectors, overrides=()):
    run = execute_plan(make_plan("study.yaml", overrides, detectors), Path("data"), RuntimeConfig("cpu"))
    return write_run_gallery(run, "study")


def read_images():
    return {path.name: path.read_bytes() for path in GALLERY_DIRECTORY.glob("*.png")}


def read_tile(path, column):
    """Read a tile of the first row, subsampled to the image size of 16 pixels."""
    left = 10 + column * (THUMBNAIL_SIZE + 10)
    return np.asarray(Image.open(path))[
        10 : 10 + THUMBNAIL_SIZE : THUMBNAIL_SIZE // 16, left : left + THUMBNAIL_SIZE : THUMBNAIL_SIZE // 16
    ]


def test_cases_scores_and_images_match_reference_computation(monkeypatch):
    grids = []
    monkeypatch.setattr(
        "harness.reporting.gallery.draw_grid", lambda tiles: grids.append(tiles) or draw_grid(tiles)
    )
    page = build_gallery("red", "green")
    ((_, *rows),) = read_page_tables(page)
    assert page == GALLERY_DIRECTORY / "README.md" and [row[1] for row in rows] == ["red", "green"]
    cases = {}
    for cached in create_custom_dataset().test:
        image, ground_truth = (
            np.asarray(Image.open(path)) for path in (cached.sample.image, cached.sample.mask)
        )
        maps = 1 / (1 + np.exp(8 * ([0.5, 0.3] - image[..., :2] / 255)))
        flagged = [maps[..., index] > float(row[2]) for index, row in enumerate(rows)]
        cases[cached.sample.name] = (
            image,
            ground_truth,
            flagged,
            [f1_score(ground_truth.flat, mask.flat) for mask in flagged],
        )
    ranked = sorted(cases, key=lambda name: -np.mean(cases[name][3]))
    page_cases = re.findall(r"`(.+)`: mean F1 (.+)\n\n!\[.*\]\((.+)\)", page.read_text())
    assert [name for name, _, _ in page_cases] == ranked[:3] + ranked[:-4:-1]
    for (name, mean, file), tiles in zip(page_cases, grids, strict=True):
        image, ground_truth, flagged, scores = cases[name]
        assert mean == f"{np.mean(scores):.2f}"
        assert [(tile.label, tile.note) for tile in tiles[2:]] == [
            ("1. red", f"F1 {scores[0]:.2f}"),
            ("2. green", f"F1 {scores[1]:.2f}"),
        ]
        assert np.array_equal(read_tile(GALLERY_DIRECTORY / file, 0), image)
        for column, mask in enumerate([ground_truth, *flagged], 1):
            assert np.array_equal(read_tile(GALLERY_DIRECTORY / file, column)[..., 0] > 200, mask)


def test_up_to_date_gallery_imports_no_torch_and_opens_no_image():
    build_gallery("red")
    before = {path: path.stat().st_mtime_ns for path in GALLERY_DIRECTORY.iterdir()}
    script = """
import sys
from pathlib import Path
from harness.config.runtime import RuntimeConfig
from harness.runner.execution import execute_plan
from harness.runner.plan import make_plan
from harness.workflows.experiment import write_run_gallery
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
run = execute_plan(make_plan("study.yaml", detectors=["red"]), Path("data"), RuntimeConfig())
assert write_run_gallery(run, "study") and not [path for path in opened if path.endswith(".png")]
assert write_run_gallery(run, "another") and not {"torch", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert before == {path: path.stat().st_mtime_ns for path in GALLERY_DIRECTORY.iterdir()}


def test_gallery_is_invalidated_by_changed_inputs():
    add_detector("outer", "(images[:, :1] - 0.5) * float(open('gain').read())")
    Path("gain").write_text("8")
    build_gallery("outer")
    versions = [read_images()]

    def retrain_under_the_same_key():
        Path("gain").write_text("-8")
        (list_job_directories()[0] / "job.json").unlink()

    for change in (
        retrain_under_the_same_key,
        lambda: replace_in_file("detectors/outer.py", ":1]", "1:2]"),
        lambda: replace_in_file("study.yaml", "stages:", "score: {sweep: {start: 0.9, stop: 0.9}}\nstages:"),
    ):
        change()
        build_gallery("outer")
        assert read_images() not in versions
        versions.append(read_images())


def test_missing_images_and_thumbnails_are_regenerated():
    build_gallery("red")
    before = read_images()
    next(GALLERY_DIRECTORY.glob("*.png")).unlink()
    build_gallery("red")
    assert read_images() == before
    shutil.rmtree(list_job_directories()[0] / "thumbnails")
    build_gallery("red")
    assert read_images() == before


def test_failed_jobs_are_excluded():
    add_detector("broken", "images[:, :1] * float('nan')")
    page = build_gallery("broken", "red")
    assert [row[1] for row in read_page_tables(page)[0][1:]] == [
        "red"
    ] and "tool): broken." in page.read_text()
    assert build_gallery("broken") is None and not GALLERY_DIRECTORY.exists()


def test_small_test_set_shows_each_image_once_for_first_seed_without_attack():
    replace_in_file("study.yaml", "[tiny]", "[{name: red, label: 'a|b <i>'}]")
    replace_in_file("study.yaml", "test: 8", "test: 3, by: image")
    text = build_gallery(overrides=["seeds=[5, 1]", "stages.main.attacks=[jpeg 50]"]).read_text()
    assert len(set(re.findall("`photo.*`", text))) == len(read_images()) == 3
    assert "first seed (5)" in text and text.count(r"a\|b \<i\>") == 1
    assert all(len(list(job.glob("thumbnails/*"))) == 1 for job in list_job_directories())


def test_name_with_path_component_is_rejected():
    with pytest.raises(HarnessError, match="invalid gallery name"):
        write_gallery(Path("galleries"), "..", "Title", None, [])


def test_long_labels_are_truncated_to_tile_width():
    label = "19. TriPINet (convnext_atto.d2_in1k, pretrained: false, tuning: lora)"
    assert (
        draw_grid(
            [Tile(np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8), label, "F1 0.50")] * 21
        ).width
        <= 880
    )
    for text in (label, "1. " + "W" * 80):
        lines = gallery._wrap_label(text)
        assert lines[-1].endswith("…") and max(map(gallery._load_font().getlength, lines)) <= THUMBNAIL_SIZE


@pytest.mark.parametrize("threshold", [0.01, 0.29, 0.99])
def test_palette_lightness_is_monotonic_with_step_at_threshold(threshold):
    steps = np.diff(create_palette(threshold) @ [0.299, 0.587, 0.114])
    assert steps.min() >= 0 and steps[round(threshold * 200)] > 50
