from pathlib import Path

import pytest

from harness.inference.registry import DetectorFile
from tests.support import get_score_row


def test_template_is_short_and_passes_verification(harness):
    output = harness("new", "mine").stdout
    assert "harness verify mine" in output and "harness run demo --detector mine" in output
    assert [str(path) for path in Path().rglob("*.*")] == [str(Path("detectors/mine.py"))]
    assert len(Path("detectors/mine.py").read_text().splitlines()) < 30
    lines = harness("verify", "mine", "--size", "32", "--device", "cpu").stdout.splitlines()[1:-1]
    assert [line.split()[1] for line in lines if line.split()[0] != "ok"] == ["padding", "image-head"]


def test_template_beats_trivial_baseline_on_small_demo(harness, run):
    harness("new", "mine")
    record = run("--detector", "mine", "--set", "size=32", protocol="demo").record
    assert get_score_row(record, "mine")["value"] > get_score_row(record, "Mean training mask")["value"] + 0.1


@pytest.mark.parametrize(
    ("name", "file", "class_name"),
    [
        ("My_net-2", "my_net_2.py", "MyNet2"),
        ("none", "none.py", "MyNone"),
        ("detector", "detector.py", "MyDetector"),
        ("noise-residual", "noise_residual.py", "MyNoiseResidual"),
    ],
)
def test_names_become_files_and_classes(harness, name, file, class_name):
    harness("new", name)
    assert type(DetectorFile(Path("detectors", file)).load_class()()).__name__ == class_name


@pytest.mark.parametrize(
    "name", ["", "../up", "a/b", "a.py", "_hidden", "2nd", "a b", 'a"b', "a\n", "a--b", "é", "a" * 49, "NUL"]
)
def test_invalid_names_are_rejected(harness, working_directory, name):
    harness("new", name, status=2)
    assert not list(working_directory.iterdir())


def test_shipped_detector_name_is_rejected(harness, working_directory):
    assert "would shadow the shipped" in harness("new", "HP_FCN", status=2).stderr
    assert not list(working_directory.iterdir())


@pytest.mark.parametrize("file", ["my_net.py", "My-Net.py"])
def test_existing_detector_is_not_overwritten_or_duplicated(harness, file):
    Path("detectors").mkdir()
    Path("detectors", file).write_text("work")
    assert "already exists" in harness("new", "my-net", status=2).stderr
    assert [path.read_text() for path in Path("detectors").iterdir()] == ["work"]


def test_file_named_detectors_is_reported(harness):
    Path("detectors").touch()
    assert "detectors is a file" in harness("new", "mine", status=2).stderr
