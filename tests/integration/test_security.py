import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from harness.cli import main
from harness.config.yaml_loader import parse_yaml
from harness.errors import HarnessError
from harness.runner.plan import make_plan
from tests.stored.make import STORED
from tests.support import interrupt_in_epoch, list_job_directories, replace_in_file, save_image

JOB = str(STORED / "job-2")


def take_snapshot(root, excluded=()):
    """Return each path's ctime and content. A directory's ctime also reveals temporary files."""
    paths = [path for path in Path(root).rglob("*") if not any(map(path.is_relative_to, excluded))]
    return {path: (path.lstat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture
def root(project, tmp_path_factory, monkeypatch):
    """A data root with the project's images as the dataset `carded`, and maps of them."""
    root = tmp_path_factory.mktemp("outer") / "root"
    for name in ("images", "masks"):
        shutil.copytree(name, root / "carded" / name)
    for image in Path("images").iterdir():
        save_image(root / "maps" / image.name, np.asarray(Image.open(image))[..., 0])
    card = {"images": "images/(?P<name>[^/]+)", "masks": "masks/(?P<name>[^/]+)_gt", "forged": "white"}
    card_metadata = {"title": "Carded", "credit": "Us.", "terms": "None.", "download": "Nowhere."}
    Path("datasets").mkdir()
    Path("datasets/carded.yaml").write_text(json.dumps(card_metadata | {"forgeries": card}))
    replace_in_file(
        "study.yaml", "images: images\n    masks: masks\n    source: '^(photo\\d+)_'", "card: carded"
    )
    replace_in_file("study.yaml", "test: 8", "test: 8, by: image")
    monkeypatch.setenv("HARNESS_DATA", str(root))
    return root


def test_no_command_writes_in_the_data_root(root, run, harness):
    before, maps = take_snapshot(root.parent), str(root / "maps")
    run("--set", "stages.main.attacks=jpeg 70")
    harness("data", "check", "carded")
    harness("data", "audit", "carded")
    harness("data", "split", "study.yaml")
    harness("score", maps, "--dataset", "carded")
    harness("score", maps, "--masks", str(root / "carded/masks"))
    harness("score", maps, "--protocol", "study.yaml", "--label", "Outside")
    harness(
        "predict", list_job_directories()[0].name, str(root / "carded/images/photo0_0.png"), "--device", "cpu"
    )
    harness("clean", "jobs", "cache")
    assert take_snapshot(root.parent) == before


@pytest.mark.parametrize(
    "route", ["straight", "by a link to the root", "to a dataset that the root links to"]
)
def test_output_inside_data_root_is_rejected(root, harness, route):
    Path("link").symlink_to(root)
    (root.parent / "disk").mkdir()
    (root / "linked").symlink_to(root.parent / "disk")
    out = str({"s": root, "b": Path("link"), "t": root / "linked"}[route[0]] / "out")
    before = take_snapshot(root.parent)
    for arguments in (
        ("data", "make", out, "--count", "1"),
        ("predict", JOB, "images", "--out", out),
        ("score", "--protocol", "study.yaml", "--export-images", out),
        ("check", "--junit", out),
    ):
        assert "inside the data root" in harness(*arguments, status=2).stderr
    assert take_snapshot(root.parent) == before


def test_working_directory_can_be_data_root(root, run):
    before = take_snapshot(shutil.copytree(root / "carded", "carded"))
    assert run("--data-root", ".").record["scores"] and take_snapshot("carded") == before


def test_working_directory_inside_dataset_is_rejected(root, project, harness, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, root / "carded" / "project"))
    Path("leaderboards").mkdir()
    shutil.copy(STORED / "record-2.json", "leaderboards")
    before = take_snapshot(root.parent)
    for arguments in (
        ("run", "study.yaml"),
        ("check", "study.yaml", "--update"),
        ("report",),
        ("data", "check", "carded"),
        ("data", "audit", "carded"),
        ("data", "split", "study.yaml"),
        ("data", "make", str(project / "made"), "--count", "1"),
        ("score", "../../maps", "--dataset", "carded"),
        ("score", "../../maps", "--protocol", "study.yaml", "--label", "Outside"),
        ("predict", JOB, "images"),
        ("new", "mine"),
        ("clean", "cache"),
    ):
        assert "inside the data root" in harness(*arguments, status=2).stderr, arguments
    assert take_snapshot(root.parent) == before


@pytest.mark.parametrize("link", ["runs", "runs/cache", "runs/jobs", "leaderboards"])
def test_output_symlink_into_data_root_is_rejected(root, run, link):
    Path(link).parent.mkdir(exist_ok=True)
    Path(link).symlink_to(root / "carded")
    before = take_snapshot(root.parent)
    assert "inside the data root" in run(status=2).stderr
    assert take_snapshot(root.parent) == before


@pytest.mark.parametrize("name", ["../../../escaped", "{outer}/escaped", ".."])
def test_protocol_names_cannot_escape_output_directories(project, run, harness, monkeypatch, name):
    name = name.format(outer=project)
    home = project / "a/b/c/home"
    for directory in ("images", "masks", "detectors"):
        shutil.copytree(directory, home / directory)
    monkeypatch.chdir(home)
    split = {"train": 12, "val": 4, "test": 8, "by": "image"}
    protocol = {
        "title": name,
        "size": 16,
        "data": {
            name: {"title": name, "images": "images", "masks": "masks", "split": split},
            f"{name}/made": {"generate": {"count": 2, "kinds": "copy-move"}},
        },
        "detectors": [{"name": "tiny", "label": name}],
        "train": {"epochs": 1},
        "stages": {name: {"train_on": name, "test_on": [name, f"{name}/made"], "attacks": "jpeg 70"}},
        "tables": [{"title": name, "attacks": True}],
    }
    Path("named.yaml").write_text(json.dumps(protocol))
    outputs = [home / directory for directory in ("runs", "leaderboards", "exported")]
    for directory in outputs:
        directory.mkdir()
    before = take_snapshot(project, outputs)
    assert run(protocol="named.yaml").record["title"] == name
    harness("score", "--protocol", "named.yaml", "--export-images", "exported")
    assert take_snapshot(project, outputs) == before


def test_protocol_name_starting_with_dot_is_rejected(run):
    shutil.copy("study.yaml", "...yaml")
    assert "must not start with a dot" in run(protocol="...yaml", status=2).stderr


class _Touch:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_pickled_call_in_job_directory_is_not_executed(run, harness):
    with interrupt_in_epoch(2):
        run(status=130)
    (job,) = list_job_directories()
    torch.save({"detector": _Touch()}, job / "resume.pt")
    stderr = CliRunner().invoke(main, ["run", "study.yaml", "--device", "cpu"]).stderr
    assert "resuming" not in stderr
    shutil.copytree(JOB, "copy")
    torch.save({"conv.weight": _Touch()}, "copy/weights.safetensors")
    harness("predict", "copy", "images", "--device", "cpu", status=2)
    assert not Path("touched").exists()


def build_nested_aliases(first, levels):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, levels + 1)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (build_nested_aliases("x", 9), "more than 100,000 values"),
        (build_nested_aliases("x" * 5000, 4), "characters"),
        ("a: &a {<<: *a}", "an alias contains itself"),
        ("[" * 5000, "nested too deeply"),
        ("a: !!python/object/apply:os.getcwd []", "tags are not allowed"),
        ('a: "data\\images"', "write / or use single quotes"),
    ],
    ids=range(6),
)
def test_yaml_rejects_tags_and_unbounded_expansion(text, expected):
    with pytest.raises(HarnessError, match=expected):
        parse_yaml(text, "file")


def test_oversized_protocol_is_not_parsed(project):
    Path("long.yaml").write_text("#" * 1_000_001)
    with pytest.raises(HarnessError, match="past the limit"):
        make_plan("long.yaml")


def test_extends_cycle_is_detected_through_symlink(project):
    Path("sub").mkdir()
    Path("a.yaml").write_text("extends: sub/b.yaml")
    Path("sub/b.yaml").write_text("extends: ../link.yaml")
    Path("link.yaml").symlink_to("a.yaml")
    with pytest.raises(HarnessError, match="cycle"):
        make_plan("a.yaml")
