"""`harness clean`: what it lists, what it removes and what it rejects."""

import json
import shutil
from pathlib import Path

import pytest

from tests.stored.make import STORED
from tests.support import interrupt_in_epoch, list_job_directories, replace_in_file

USED, UNUSED, UNFINISHED = "a-main-seed0-aaaa", "b-main-seed0-bbbb", "c-main-seed0-cccc"


def write_bytes(path, size=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"x" * size)


def list_files():
    return {path.as_posix() for path in Path().rglob("*") if path.is_file() and ".claims" not in path.parts}


@pytest.fixture(autouse=True)
def runs(working_directory):
    for name in (USED, UNUSED):
        write_bytes(f"runs/jobs/{name}/weights.safetensors", 1000)
        Path(f"runs/jobs/{name}/job.json").write_text('{"format": 2}')
    write_bytes(f"runs/jobs/{UNFINISHED}/resume.pt", 300)
    write_bytes("runs/cache/16px-0/images.npy", 5000)
    write_bytes("runs/notes.txt", 7)
    write_bytes("outside/precious/file", 90_000)
    Path("leaderboards").mkdir()
    record = json.loads((STORED / "record-2.json").read_bytes())
    record["jobs"] = [job | {"key": "aaaa"} for job in record["jobs"]]
    Path("leaderboards/study.json").write_text(json.dumps(record))


def test_without_a_name_it_shows_sizes_and_removes_nothing(harness):
    before = list_files()
    usage = json.loads(harness("clean", "--json").stdout)
    assert {row["kind"]: row["bytes"] for row in usage["kinds"]} == {
        "jobs": 2326,
        "cache": 5000,
        "other": 7,
    }
    assert usage["bytes"] == 7333
    assert [[row[key] for key in ("name", "bytes", "state", "leaderboards")] for row in usage["jobs"]] == [
        [USED, 1013, "finished", ["study"]],
        [UNUSED, 1013, "finished", []],
        [UNFINISHED, 300, "unfinished", []],
    ]
    assert "runs/ takes 7.3 kB" in harness("clean").stdout
    assert "Would remove" in harness("clean", "jobs", "--dry-run").stdout
    assert list_files() == before


@pytest.mark.parametrize(
    ("names", "removed_prefix"),
    [
        (["cache"], "runs/cache/"),
        (["unused-jobs"], f"runs/jobs/{UNUSED}/"),
        (["unfinished-jobs"], f"runs/jobs/{UNFINISHED}/"),
        (["aaaa"], f"runs/jobs/{USED}/"),
        ([USED, f"runs/jobs/{USED}/"], f"runs/jobs/{USED}/"),
        (["jobs", USED, "floors"], "runs/jobs/"),
    ],
)
def test_only_named_paths_are_removed(harness, names, removed_prefix):
    sizes = {path: Path(path).stat().st_size for path in list_files()}
    output = json.loads(harness("clean", *names, "--json").stdout)
    assert list_files() == {path for path in sizes if not path.startswith(removed_prefix)} != sizes.keys()
    assert output["bytes"] == sum(sizes[path] for path in sizes.keys() - list_files())


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "runs", "../outside", "outside", "runs/jobs/../../outside", "a-main", "*", "notes.txt"],
)
def test_any_other_name_is_rejected_before_any_removal(harness, name):
    before = list_files()
    assert "unknown name" in harness("clean", "cache", name, status=2).stderr
    assert list_files() == before


@pytest.mark.parametrize(
    ("link", "name"),
    [
        ("runs/generated", "generated"),
        ("runs/cache/16px-0/link", "cache"),
        ("runs/jobs/d-main-seed0-dddd", "dddd"),
        ("runs/jobs", "jobs"),
    ],
)
def test_symlink_is_removed_without_its_target(harness, link, name):
    shutil.rmtree(link, ignore_errors=True)
    Path(link).symlink_to(Path("outside").resolve())
    assert json.loads(harness("clean", "--json").stdout)["bytes"] < 90_000
    harness("clean", "unfinished-jobs", "--dry-run")
    harness("clean", "precious", status=2)
    harness("clean", name)
    assert not Path(link).is_symlink() and Path("outside/precious/file").exists()


def test_data_is_never_removed(harness):
    before = list_files()
    assert "data root" in harness("clean", "cache", "--data-root", "runs/cache/16px-0", status=2).stderr
    assert list_files() == before


def test_clean_unused_jobs_fails_on_corrupt_record(harness):
    Path("leaderboards/study.json").write_text("{")
    assert "study.json" in harness("clean", "unused-jobs", status=2).stderr
    harness("clean", "cache")


def test_remains_of_a_killed_removal_are_removed(harness):
    write_bytes("runs/.removing-0/half")
    Path("runs/.removing-0").chmod(0o555)
    harness("clean", "floors")
    assert not Path("runs/.removing-0").exists()


def test_clean_does_not_create_runs(harness):
    shutil.rmtree("runs")
    assert "0 bytes" in harness("clean").stdout and "nothing" in harness("clean", "cache").stdout
    assert not Path("runs").exists()


def test_groups_exclude_user_directories_and_unpublished_jobs(run, harness):
    replace_in_file("study.yaml", "epochs: 3", "epochs: 1")
    replace_in_file(
        "study.yaml", "[mine]}", "[mine]}\n  tune: {from: main, train_on: mine, train: {epochs: 3}}"
    )
    before = set(list_job_directories())
    with interrupt_in_epoch(2):
        run(status=130)
    (finished,) = (job for job in set(list_job_directories()) - before if (job / "job.json").exists())
    Path("runs/jobs/my-notes").mkdir()
    harness("clean", "unused-jobs", "unfinished-jobs")
    assert finished.exists() and Path("runs/jobs/my-notes").exists()
