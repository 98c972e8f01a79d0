"""Path handling, and the error messages for invalid input."""

import os
import shutil
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.runner.plan import make_plan
from tests.support import PROTOCOL, add_detector, replace_in_file

INVALID_PATH_FACTORIES = {
    "empty file": Path.touch,
    "empty directory": Path.mkdir,
    "dangling link": lambda path: path.symlink_to("gone"),
    "link to itself": lambda path: path.symlink_to(path.name),
}
SPLIT_COMMAND = "data split study.yaml --set data.mine."


@pytest.mark.parametrize("kind", INVALID_PATH_FACTORIES)
@pytest.mark.parametrize(
    "command",
    [
        "run wrong.yaml",
        "check wrong.yaml",
        "run study.yaml --dry-run --detector wrong.py",
        *(f"data check wrong{suffix}" for suffix in ("", ".csv", ".json", ".yaml")),
        "data audit wrong --masks masks",
        "data make out --count 1 --photos wrong",
        "score wrong --masks masks",
        "score images --masks wrong",
        "score images --dataset wrong",
        "predict wrong images",
        *(
            SPLIT_COMMAND + setting
            for setting in ("images=wrong", "authentic=wrong", "split=wrong.json", "split.test=wrong.txt")
        ),
    ],
)
def test_invalid_path_gives_short_error_with_its_name(harness, project, command, kind):
    name = next(word for word in command.replace("=", " ").split() if word.startswith("wrong"))
    INVALID_PATH_FACTORIES[kind](Path(name))
    message = harness(*command.split(), status=2).stderr
    assert name in message
    assert len([line for line in message.splitlines() if "decoding" not in line]) <= 3


def test_unknown_home_directory_is_reported(harness):
    assert "home directory" in harness("data", "check", "~no-such-user/data", status=2).stderr


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_rejected_without_blocking(harness, project):
    os.mkfifo("pairs.csv")
    assert "pairs.csv: is not a regular file" in harness("data", "check", "pairs.csv", status=2).stderr


@pytest.mark.parametrize("command", ["--debug data check x", "data --debug check x", "data check x --debug"])
def test_debug_flag_works_at_any_position(harness, command):
    with pytest.raises(HarnessError, match="unknown dataset"):
        harness(*command.split())


def test_detector_exception_reports_source_line(run):
    add_detector("faulty", "torch.nn.functional.conv2d(images, torch.ones(1, 5, 1, 1))")
    message = run("--detector", "faulty", status=1).stderr
    assert "(faulty.py, line 8)" in message
    assert "Traceback" not in message
    assert 'faulty.py", line 8, in forward' in next(Path("runs/jobs").glob("faulty*/*log*")).read_text()


PATHS = """\
extends: a/base.yaml
detectors: [./detectors/tiny.py]
data:
  mine: {images: a/b/images, masks: a/b/masks, authentic: a/real}
  whole: {folder: a/b, split: {test: a/names.txt}}
  listed: {pairs: a/pairs.csv, split: a/split.json}
  carded: {card: a/card.yaml}
  made: {generate: {count: 2, photos: a/real, kinds: inpainting, filled: a/filled}}
  deep: {generate: {count: 2, inpainter: lama, weights: a/lama.onnx}}
"""


def test_backslashes_are_equivalent_to_slashes(project, harness):
    Path("a/b").mkdir(parents=True)
    for name in ("images", "masks"):
        shutil.move(name, "a/b")
    Path("a/base.yaml").write_text(PROTOCOL)
    Path("a/card.yaml").write_text("title: A\nauthentic: {images: x}")
    shutil.copytree("a/b/masks", "a/real")
    results = []
    for slash in "/\\":
        Path("study.yaml").write_text(PATHS.replace("/", slash))
        plan = make_plan("study.yaml")
        split = harness("data", "split", "study.yaml", "--json").stdout
        results.append((plan.protocol.model_dump(), plan.specs[0].file.path, split))
    assert results[0] == results[1]


@pytest.mark.parametrize("path", [r'"data\new\train"', r'"data\images"', r'"C:\Users\me"'])
def test_backslashes_in_double_quotes_are_explained(project, harness, path):
    replace_in_file("study.yaml", "images: images", f"images: {path}")
    message = harness("run", "study.yaml", status=2).stderr
    assert message.startswith("study.yaml:5:")
    assert "a backslash is an escape" in message
