"""Stale results are never reused. See also the changes that retrain a job, in test_run.py."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from tests.support import (
    add_detector,
    create_custom_dataset,
    get_score_row,
    interrupt_in_epoch,
    list_job_directories,
    replace_in_file,
    save_image,
)


def overwrite_in_place(path, data):
    """Write `data` to `path`, preserving its size and modification time."""
    before = path.stat()
    assert len(data) == before.st_size and data != path.read_bytes()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("part", "file", "jobs"), [("train", "image", 2), ("test", "mask", 1)])
def test_edit_that_keeps_size_and_time_is_detected(run, part, file, jobs):
    path = getattr(getattr(create_custom_dataset(), part).samples[0].sample, file)
    pixels = np.asarray(Image.open(path))
    save_image(path, pixels, compress_level=0)
    before = run().record["scores"]
    overwrite_in_place(
        path, save_image("edited.png", np.roll(pixels, 3, axis=1), compress_level=0).read_bytes()
    )
    after = run().record["scores"]
    assert after != before and len(list_job_directories()) == jobs
    shutil.rmtree("runs")
    assert run().record["scores"] == after


@pytest.mark.parametrize("restarted", [False, True])
def test_edited_module_runs_as_edited(run, monkeypatch, restarted):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("lib").mkdir()
    (module := Path("lib/my_sign.py")).write_text("SIGN = +1")
    monkeypatch.syspath_prepend("lib")
    sys.modules.pop("my_sign", None)
    add_detector("bright", "SIGN * (images.mean(1, keepdim=True) - 0.5)")
    replace_in_file("detectors/bright.py", "import torch", "from my_sign import SIGN")

    def compute_auc():
        return get_score_row(run("--detector", "bright").record, "bright", "auc", threshold=None)["value"]

    before = compute_auc()
    overwrite_in_place(module, b"SIGN = -1")
    if restarted:  # only the bytecode on disk is left
        for name in [name for name in sys.modules if name.startswith(("my_sign", "harness_detector_"))]:
            del sys.modules[name]
    assert compute_auc() == pytest.approx(1 - before, abs=1e-2) and before > 0.8


@pytest.mark.parametrize("child", ["finished", "interrupted"])
def test_descendants_retrain_when_the_parents_weights_change(run, harness, monkeypatch, child):
    # The buffer simulates nondeterminism that no key covers, as on CUDA. Later stages load it.
    replace_in_file(
        "detectors/tiny.py", "from torch import nn", "import os\nimport torch\nfrom torch import nn"
    )
    noise = "self.register_buffer('noise', torch.tensor(float(os.environ['CUDA_NOISE'])))"
    replace_in_file("detectors/tiny.py", "super().__init__()", f"super().__init__()\n        {noise}")
    replace_in_file("study.yaml", "epochs: 3", "epochs: 1")
    tune = "tune: {from: main, train_on: mine, train: {epochs: 3}}"
    replace_in_file("study.yaml", "[mine]}", f"[mine]}}\n  {tune}\n  zlast: {{from: tune, train_on: mine}}")
    monkeypatch.setenv("CUDA_NOISE", "1")
    if child == "interrupted":
        with interrupt_in_epoch(3):
            run(status=130)
        assert list(Path("runs/jobs").glob("*-tune-*/resume.pt"))
    else:
        run()
        harness("clean", list_job_directories()[0].name)
        assert run().stderr.count("trained in") == 1  # the same weights again
    harness("clean", list_job_directories()[0].name)
    monkeypatch.setenv("CUDA_NOISE", "2")
    run()
    assert [load_file(job / "weights.safetensors")["noise"] for job in list_job_directories()] == [2, 2, 2]
    assert list(Path("runs/replaced").glob("job-*/*-tune-*/*.csv"))
    assert "trained in" not in run().stderr


def test_moving_the_data_root_or_the_project_retrains_nothing(run, project, monkeypatch, tmp_path_factory):
    for name in ("images", "masks"):
        shutil.copytree(name, f"data/carded/{name}")
    Path("datasets").mkdir()
    card = {"images": "images/(?P<name>[^/]+)", "masks": "masks/(?P<name>[^/]+)_gt", "forged": "white"}
    metadata = {"title": "Carded", "credit": "Us.", "terms": "None.", "download": "Nowhere."}
    cards = {"carded": {"forgeries": card}, "album": {"authentic": {"images": "[^/]+"}}}
    for name, lists in cards.items():
        Path(f"datasets/{name}.yaml").write_text(json.dumps(metadata | lists))
    rng = np.random.default_rng(1)
    for directory in ("data/album", "photos"):
        for index in range(6):
            save_image(f"{directory}/{index}.png", rng.integers(0, 256, (48, 48, 3), np.uint8))
    split = "split: {train: 2, val: 2, test: 2, by: image}"
    entries = [f"carded: {{{split}}}"] + [
        f"from-{photos}: {{generate: {{count: 6, kinds: copy-move, photos: {photos}}}, {split}}}"
        for photos in ("album", "photos")
    ]
    replace_in_file("study.yaml", "data:", "\n  ".join(["data:", *entries]))
    replace_in_file("study.yaml", "size: 16", "size: 32")
    replace_in_file("study.yaml", "train_on: mine", "train_on: [carded, from-album, from-photos]")
    replace_in_file(
        "study.yaml", "[mine]}", "[carded, from-album]}\n  tune: {from: main, train_on: mine, test_on: mine}"
    )
    record, new_root = run().record, tmp_path_factory.mktemp("moved")

    def assert_no_retraining():
        result = run("--data-root", str(new_root / "root"))
        assert result.record == record and "jobs to run" not in result.stderr
        return result.stderr

    shutil.move("data", new_root / "root")
    assert "generated" not in assert_no_retraining()
    monkeypatch.chdir(shutil.copytree(project, new_root / "project"))
    shutil.rmtree(project / "runs")
    assert "generated" not in assert_no_retraining()
    shutil.rmtree("runs/generated")
    shutil.rmtree("runs/cache")
    assert "generated" in assert_no_retraining()


def test_module_that_a_notebook_imported_before_its_edit_runs_as_edited(run, monkeypatch):
    Path("lib").mkdir()
    Path("lib/early_sign.py").write_text("SIGN = -1")
    monkeypatch.syspath_prepend("lib")
    assert importlib.import_module("early_sign").SIGN == -1
    Path("lib/early_sign.py").write_text("SIGN = 1.0")
    add_detector("bright", "SIGN * (images.mean(1, keepdim=True) - 0.5)")
    replace_in_file("detectors/bright.py", "import torch", "from early_sign import SIGN")
    assert get_score_row(run("--detector", "bright").record, "bright", "auc", threshold=None)["value"] > 0.8


def test_named_file_that_changes_during_a_run_fails_its_job(run):
    Path("w.bin").write_text("old")
    add_detector("editor", "images[:, :1] * open('w' + '.' + 'bin', 'w').write('new')")
    replace_in_file("study.yaml", "[tiny]", "[editor, {name: tiny, options: {notes: w.bin}}]")
    assert "has changed since the run began" in run(status=1).record["jobs"][1]["reason"]


def test_restored_weights_invalidate_the_counts_of_their_replacement(run, monkeypatch):
    replace_in_file(
        "detectors/tiny.py", "self.layers(images)", "self.layers(images) * (1 + self.training * TILT())"
    )
    replace_in_file(
        "detectors/tiny.py",
        "import nn",
        "import nn\nimport os\nTILT = lambda: int(os.getenv('CUDA_TILT', 0))",
    )
    first, (job,) = run().record["scores"], list_job_directories()
    backup = {name: (job / name).read_bytes() for name in ("weights.safetensors", "job.json")}
    (job / "weights.safetensors").write_bytes(b"")
    monkeypatch.setenv("CUDA_TILT", "5")
    assert run().record["scores"] != first
    for name, data in backup.items():
        (job / name).write_bytes(data)
    assert run().record["scores"] == first
