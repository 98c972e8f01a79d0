"""`harness run` from end to end: scores, reuse of finished jobs, and failures."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score

from harness.config.evaluation import IMAGE_METRICS
from tests.support import (
    add_detector,
    create_custom_dataset,
    get_score_row,
    list_job_directories,
    replace_in_file,
    save_image,
)

BRIGHTNESS = "(images.mean(1, keepdim=True) - 0.5) * 8"
OTHER = "images: other, masks: other, split: {test: 1.0, by: image}"


def read_maps_and_masks(subset):
    """Read the files of `subset`, and return the maps that BRIGHTNESS gives and the masks."""
    images = np.array([np.asarray(Image.open(cached.sample.image)) for cached in subset]) / 255
    masks = np.array([np.asarray(Image.open(cached.sample.mask)) for cached in subset])
    return 1 / (1 + np.exp(-(images.mean(axis=3) - 0.5) * 8)).reshape(len(subset), -1), masks.reshape(
        len(subset), -1
    )


def compute_mean_f1(maps, masks, cutoff):
    flagged = np.broadcast_to(maps, masks.shape) > cutoff
    return f1_score(masks, flagged, average="samples", zero_division=0)


def test_record_matches_scores_computed_from_the_files(run):
    add_detector("bright", BRIGHTNESS)
    result = run("--detector", "bright")
    assert "nothing to train" in result.stderr
    dataset = create_custom_dataset()
    (maps, masks), (val_maps, val_masks) = read_maps_and_masks(dataset.test), read_maps_and_masks(dataset.val)
    cutoffs = sorted(np.arange(1, 100) / 100, key=lambda cutoff: round(abs(cutoff - 0.5), 6))
    mean_mask = read_maps_and_masks(dataset.train)[1].mean(axis=0)
    for label, test, val in (("bright", maps, val_maps), ("Mean training mask", mean_mask, mean_mask)):
        cutoff = max(cutoffs, key=lambda cutoff, val=val: compute_mean_f1(val, val_masks, cutoff))
        row = get_score_row(result.record, label)
        assert (row["cut"], row["value"], row["images"]) == (
            cutoff,
            pytest.approx(compute_mean_f1(test, masks, cutoff)),
            8,
        )
    pooled = get_score_row(result.record, "bright", average="pooled", threshold="fixed")["value"]
    assert pooled == pytest.approx(f1_score(masks.ravel(), maps.ravel() > 0.5))
    auc = get_score_row(result.record, "bright", "auc", threshold=None)["value"]
    assert auc == pytest.approx(roc_auc_score(masks, maps, average="samples"), abs=1e-3)
    assert get_score_row(result.record, "Flag everything")["value"] == pytest.approx(
        compute_mean_f1(1, masks, 0)
    )


def test_scores_do_not_depend_on_the_batch_size(run):
    add_detector("bright", BRIGHTNESS)
    replace_in_file("study.yaml", "test: 8", "test: 7, by: image")
    scores_by_size = [
        run("--detector", "bright", "--set", f"train.batch={size}").record["scores"] for size in (1, 2, 4, 8)
    ]
    assert (
        all(scores == scores_by_size[0] for scores in scores_by_size) and scores_by_size[0][0]["images"] == 7
    )


def test_second_run_reads_no_image_and_imports_no_torch(run):
    run()
    before = {path: path.read_bytes() for path in Path("leaderboards").rglob("*.*")}
    program = (
        "import sys; from harness.cli import main; opened = []\n"
        "sys.addaudithook(lambda event, args: event == 'open' and opened.append(str(args[0])))\n"
        "main(['run', 'study.yaml'], standalone_mode=False)\n"
        "large = [path for path in opened if path.endswith(('.png', '.npy', '.safetensors'))]\n"
        "assert 'study.yaml' in opened and not large\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert before == {path: path.read_bytes() for path in Path("leaderboards").rglob("*.*")}


def flip_image(path):
    save_image(path, np.asarray(Image.open(path))[::-1])


CHANGES = {
    "code": lambda: replace_in_file("detectors/tiny.py", "0.1", "0.2"),
    "option": lambda: replace_in_file("study.yaml", "notes: w.bin", "notes: w.bin, width: 5"),
    "weights file": lambda: Path("w.bin").write_text("new"),
    "file named in the code": lambda: Path("detectors/table.bin").write_text("new"),
    "module of an imported module": lambda: Path("lib/deeper.py").write_text("new = 1"),
    "recipe": lambda: replace_in_file("study.yaml", "3e-2", "2e-2"),
    "size": lambda: replace_in_file("study.yaml", "size: 16", "size: 20"),
    "split": lambda: replace_in_file("study.yaml", "test: 8", "test: 8, seed: 1"),
    "image": lambda: flip_image(create_custom_dataset().train.samples[0].sample.image),
    "mask": lambda: flip_image(create_custom_dataset().val.samples[0].sample.mask),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_retrains_the_job_and_its_children(run, change, monkeypatch):
    Path("lib").mkdir()
    Path("lib/my_layers.py").write_text("import deeper")
    Path("lib/deeper.py").touch()
    monkeypatch.syspath_prepend("lib")
    for module in ("my_layers", "deeper"):
        sys.modules.pop(module, None)
    replace_in_file(
        "detectors/tiny.py",
        "from torch import nn",
        "from torch import nn\nimport my_layers\nopen('detectors/table.bin').close()",
    )
    Path("detectors/table.bin").write_text("old")
    Path("w.bin").write_text("old")
    replace_in_file("study.yaml", "[tiny]", "[{name: tiny, options: {notes: w.bin}}]")
    replace_in_file("study.yaml", "[mine]}", "[mine]}\n  tune: {from: main, train_on: mine}")
    run()
    CHANGES[change]()
    assert run().stderr.count("trained in") == 2
    assert len(list_job_directories()) == 4


def test_edit_during_a_run_does_not_reach_it(run):
    add_detector("bright", BRIGHTNESS)
    add_detector("editor", "images[:, :1] * open('detectors/' + 'bright' + '.py', 'w').write('broken')")
    assert get_score_row(run("--detector", "editor", "--detector", "bright").record, "bright")["value"] > 0.6
    assert Path("detectors/bright.py").read_text() == "broken"


def test_new_scoring_labels_or_a_move_never_retrain(run, project, monkeypatch, tmp_path_factory):
    before = get_score_row(run().record, "tiny")["value"]
    monkeypatch.chdir(shutil.copytree(project, tmp_path_factory.mktemp("moved") / "project"))
    replace_in_file("study.yaml", "[tiny]", "[{name: tiny, label: Renamed}]")
    assert get_score_row(run("--set", "score.threshold=best").record, "Renamed")["value"] == before
    assert get_score_row(run("--set", "score.sweep={start: 0.9, stop: 0.9}").record, "Renamed")["cut"] == 0.9
    flip_image(create_custom_dataset().test.samples[0].sample.mask)
    assert get_score_row(run().record, "Renamed")["value"] != before
    assert len(list_job_directories()) == 1


def test_seeds_change_training_but_not_the_split(run):
    single, several = run().record, run("--seeds", "0,1").record
    row = get_score_row(several, "tiny")
    first, second = (seed["value"] for seed in row["seeds"])
    assert first == get_score_row(single, "tiny")["value"] != second
    assert row["value"] == pytest.approx((first + second) / 2)
    assert single["data"] == several["data"]


@pytest.mark.parametrize(
    ("forward", "trainable", "reason"),
    [
        ("images[:, :1] * self.bias / 0", True, "diverged: the training loss was nan in epoch 1"),
        ("1 / 0", True, "ZeroDivisionError: division by zero (broken.py, line 8)"),
        ("images[:, :1, ::2] + self.bias", True, "forward() returned shape (4, 1, 8, 16)"),
        ("images[:, :1] * torch.nan", False, ".png holds NaN"),
    ],
)
def test_failed_job_is_shown_with_its_reason_and_the_others_continue(run, forward, trainable, reason):
    add_detector("broken", forward, trainable=trainable)
    replace_in_file("study.yaml", "[tiny]", "[broken, tiny]")
    replace_in_file("study.yaml", "[mine]}", "[mine]}\n  tune: {from: main, train_on: mine, test_on: mine}")
    record = run(status=1).record
    assert [job["status"] for job in record["jobs"]] == ["failed", "failed", "done", "done"]
    assert reason in record["jobs"][0]["reason"]
    assert "broken" not in {row["detector"] for row in record["scores"]}
    assert (
        f"**Failed:** broken, main, seed 0: {record['jobs'][0]['reason']}"
        in Path("leaderboards/study.md").read_text()
    )


def test_detector_output_stays_out_of_the_json(run):
    add_detector("verbose", "print('hello') or images[:, :1]")
    assert "hello" in run("--detector", "verbose").stderr


def test_all_bad_files_are_named_before_any_training(run):
    Path("images/photo0_0.png").write_bytes(b"")
    Path("images/photo0_1.png").write_bytes(Path("images/photo1_2.png").read_bytes()[:300])
    Path("masks/photo1_2_gt.png").unlink()
    save_image("masks/photo1_3_gt.png", np.ones((8, 16), bool))
    message = run(status=2).stderr
    for expected in (
        "0_0.png: is empty",
        "0_1.png: cannot be decoded",
        "1_2.png: has no mask",
        "1_3_gt.png: is 16×8",
    ):
        assert expected in message
    assert not Path("runs/jobs").exists()


def test_unknown_device_is_refused(run):
    assert "there is no device 'cuda:99'" in run(device="cuda:99", status=2).stderr


@pytest.mark.parametrize(("by", "dropped", "leaked"), [("group", 1, 0), ("image", 0, 1)])
def test_sources_are_followed_across_datasets_and_stages(run, by, dropped, leaked):
    replace_in_file("study.yaml", "test: 8}", f"test: 8, by: {by}}}\n  other: {{{OTHER}}}")
    replace_in_file("study.yaml", "[mine]}", "[mine]}\n  later: {from: main, test_on: other}")
    copied = create_custom_dataset().train.samples[0].sample
    Path("other").mkdir()
    shutil.copy(copied.image, "other/a.png")
    shutil.copy(copied.mask, "other/a_mask.png")
    main, later = run().record["stages"]
    assert (main["dropped"], later["tests"][0]["leaked"]) == (dropped, leaked)
    assert len(list_job_directories()) == 1


def test_authentic_images_move_no_score_and_add_a_false_positive_rate(run):
    before = run().record["scores"]
    save_image("clean/photo90_0.png", np.full((16, 16, 3), 60, np.uint8))
    save_image("images/photo91_0.png", np.full((16, 16, 3), 70, np.uint8))
    save_image("masks/photo91_0.png", np.zeros((16, 16), bool))
    replace_in_file("study.yaml", "masks: masks", "masks: masks\n    authentic: clean")
    after = run().record
    assert [row for row in after["scores"] if row["metric"] not in ("false-alarm", *IMAGE_METRICS)] == before
    alarms = get_score_row(after, "Flag everything", "false-alarm")
    assert (alarms["value"], alarms["images"]) == (1, 2)
    assert "## Authentic images" in Path("leaderboards/study.md").read_text()


def test_thin_forgery_counts_when_resized_and_shows_at_its_own_resolution(run):
    thin = np.zeros((80, 64), bool)
    thin[5] = True
    save_image("thin/a.png", np.zeros((80, 64, 3), np.uint8))
    save_image("thin/a_gt.png", thin)
    replace_in_file("study.yaml", "data:", "data:\n  thin: {images: thin, masks: thin, source: .+}")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [thin]")
    resized = run()
    assert "vanish" in resized.stderr and resized.record["data"][0]["vanished"] == 1
    assert [get_score_row(resized.record, "Flag everything")[key] for key in ("value", "images")] == [0, 1]
    assert get_score_row(run("--set", "score.resolution=original").record, "Flag everything")[
        "value"
    ] == pytest.approx(2 / 81)
