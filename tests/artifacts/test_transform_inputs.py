"""The job key covers what a user's transform uses, and the transform runs wherever its job does."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.artifacts.transform_inputs import load_transforms, resolve_transform_hashes
from harness.config.training import TrainingConfig
from harness.data.custom_transforms import apply_custom_transform
from harness.errors import HarnessError
from tests.support import list_job_directories, replace_in_file, save_image

SOURCE = """\
from pathlib import Path

import cv2
from levels import OFFSET

DIRECTORY = Path(__file__).parent


def transform(image, mask, rng, table="absent"):
    texture = cv2.imread(str(sorted(DIRECTORY.glob("textures/*.png"))[0]))
    image[:] = OFFSET + texture.max()
    return image, mask
"""
ENTRY = {"name": "transforms/mine.py", "p": 1, "table": "table.txt"}
CACHE = Path("runs/cache")


@pytest.fixture(autouse=True)
def transform_files(working_directory):
    for name in ("a", "b"):
        save_texture(name, 10)
    Path("transforms/mine.py").write_text(SOURCE)
    Path("transforms/levels.py").write_text("from base import BASE\nOFFSET = BASE + 1\n")
    Path("base.py").write_text("BASE = 2\n")
    Path("table.txt").write_text("1")


def save_texture(name, level):
    save_image(f"transforms/textures/{name}.png", np.full((2, 2), level, np.uint8))


def load_and_apply():
    """Return the hashes of the transform's inputs, and the grey level that it outputs."""
    config = TrainingConfig(augment=ENTRY)
    load_transforms(config, hashes := resolve_transform_hashes(config, CACHE), CACHE)
    arrays = np.zeros((4, 4, 3), np.uint8), np.zeros((4, 4), np.uint8)
    return hashes, apply_custom_transform(config.augment[0], *arrays, np.random.default_rng(0))[0].max()


@pytest.mark.parametrize(
    ("edit_file", "expected_level"),
    [
        (lambda: replace_in_file("transforms/levels.py", "1", "5"), 17),
        (lambda: replace_in_file("base.py", "2", "3"), 14),
        (lambda: save_texture("a", 20), 23),
        (lambda: save_texture("b", 20), 13),  # listed, but not read for the synthetic samples
        (lambda: save_texture("c", 20), 13),
        (lambda: Path("table.txt").write_text("22"), 13),
    ],
)
def test_an_edited_input_changes_the_hash(edit_file, expected_level):
    old_hashes, level = load_and_apply()
    Path("transforms/textures/notes.txt").write_text("unused")
    assert level == 13 and load_and_apply() == (old_hashes, 13)
    edit_file()
    new_hashes, level = load_and_apply()
    assert new_hashes != old_hashes and level == expected_level and "levels" not in sys.modules
    with pytest.raises(HarnessError, match="has changed since the run began"):
        load_transforms(TrainingConfig(augment=ENTRY), old_hashes, CACHE)


def test_a_cached_trace_does_not_run_the_transform(capsys):
    replace_in_file("base.py", "BASE", "print('imported')\nBASE")
    hashes = [resolve_transform_hashes(TrainingConfig(augment=ENTRY), CACHE) for _ in range(2)]
    assert hashes[0] == hashes[1] and capsys.readouterr().out == "imported\n"


def test_a_transform_may_require_a_large_image():
    replace_in_file("transforms/mine.py", "    return", "    assert len(image) > 1000\n    return")
    assert len(resolve_transform_hashes(TrainingConfig(augment=ENTRY), CACHE)) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import cv2", "import absent_module", "mine.py:3: ModuleNotFoundError"),
        ("return image,", "return image / 255,", "returned a float64 image"),
        ("    return", "    import late\n    return", "imports 'late' inside a function"),
    ],
)
def test_a_faulty_transform_is_refused_before_decoding(run, old, new, message):
    Path("late.py").touch()
    replace_in_file("transforms/mine.py", old, new)
    assert message in run("--set", "train.augment=[{name: transforms/mine.py}]", status=2).output
    assert not list(CACHE.glob("*px-*"))


def test_the_record_omits_the_directory_of_a_path_option(run, working_directory):
    entry = ENTRY | {"table": str(working_directory / "table.txt")}
    Path("child.yaml").write_text(f"extends: study.yaml\ntrain: {{epochs: 1, augment: [{entry}]}}\n")
    record = run(protocol="child.yaml").stdout
    assert "table.txt" in record and str(working_directory) not in record


def test_editing_the_transform_or_its_module_retrains_in_any_process(run, harness):
    # The detector has a module of the same name as the transform's.
    Path("detectors/levels.py").write_text("WIDTH = 4\n")
    replace_in_file("detectors/tiny.py", "from torch import", "from levels import WIDTH\nfrom torch import")
    arguments = ["--set", "train={epochs: 1, preprocess: crop, augment: [{name: transforms/mine.py, p: 1}]}"]
    harness("data", "preview", "study.yaml", *arguments, "--out", "preview.png")
    assert np.asarray(Image.open("preview.png"))[4, 4, 0] == 13
    for device in ("cpu,cpu", "cpu"):
        run(*arguments, device=device)
        assert len(list_job_directories()) == 1
    for job_count, name in enumerate(["levels", "mine"], 2):
        replace_in_file(f"transforms/{name}.py", " + ", " * ")
        run(*arguments)
        assert len(list_job_directories()) == job_count
