import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.metrics import f1_score

from harness import HarnessError
from harness.api import create_detector, load_detector, predict
from harness.artifacts.trained_job import read_job
from harness.config.runtime import RuntimeConfig
from harness.runner.execution import execute_plan
from harness.runner.plan import make_plan
from harness.workflows import loading
from tests.support import (
    add_detector,
    create_custom_dataset,
    list_job_directories,
    replace_in_file,
    save_image,
)

BRIGHTNESS = "(images.mean(1, keepdim=True) - 0.5) * 8"
IMAGE_PATH = "images/photo0_0.png"
INPUT = torch.linspace(0, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)


def train_job(*overrides, detector=None):
    run = execute_plan(
        make_plan("study.yaml", overrides, [detector] if detector else []), Path("data"), RuntimeConfig("cpu")
    )
    (outcome,) = run.outcomes.values()
    assert not outcome.failure
    return outcome


def read_pixels(path):
    return np.asarray(Image.open(path))


def get_validation_threshold_f1(outcome):
    (results,) = (scores.results for scores in outcome.scores.values())
    return next(
        row for row in results if (row.metric, row.average, row.threshold) == ("f1", "image", "validation")
    )


def predict_logits(job):
    with torch.no_grad():
        return load_detector(job, "cpu")(INPUT)


@pytest.fixture
def bright(project):
    add_detector("bright", BRIGHTNESS)
    return train_job(detector="bright").job_directory.path


@pytest.mark.parametrize("resolution", ["original", "size"])
def test_masks_reproduce_the_leaderboard_score(project, resolution):
    if resolution == "original":
        for path in [*Path("images").iterdir(), *Path("masks").iterdir()]:
            save_image(path, Image.open(path).resize((45, 29), Image.Resampling.NEAREST))
    outcome = train_job(f"score.resolution={resolution}")
    test, published = create_custom_dataset().test, get_validation_threshold_f1(outcome)
    frame = predict(outcome.job_directory.path, [cached.sample.image for cached in test], "out", device="cpu")
    targets = [read_pixels(cached.sample.mask).ravel() for cached in test]
    assert set(frame.threshold) == {published.cut} and 0.3 < published.value < 1
    masks = [read_pixels(path).ravel() == 255 for path in frame["mask"]]
    assert np.mean(list(map(f1_score, targets, masks))) == pytest.approx(published.value, abs=1e-12)
    for path, mask in zip(frame["map"], masks, strict=True):
        assert np.array_equal(read_pixels(path).ravel() / 65535 > published.cut, mask)
    assert list(frame.flagged) == pytest.approx([mask.mean() for mask in masks])


def test_stage_without_tests_uses_the_best_validation_threshold(project):
    add_detector("bright", BRIGHTNESS)
    replace_in_file(
        "study.yaml", ", test_on: [mine]}", "}\n  next: {from: main, train_on: mine, test_on: mine}"
    )
    execute_plan(make_plan("study.yaml", detectors=["bright"]), Path("data"), RuntimeConfig("cpu"))
    val = create_custom_dataset().val
    maps = np.array(
        [1 / (1 + np.exp(4 - 8 * read_pixels(cached.sample.image).mean(2).ravel() / 255)) for cached in val]
    )
    masks = np.array([read_pixels(cached.sample.mask).ravel() for cached in val])

    def compute_mean_f1(threshold):
        return np.mean(2 * ((maps > threshold) & masks).sum(1) / ((maps > threshold).sum(1) + masks.sum(1)))

    thresholds = sorted(np.arange(1, 100) / 100, key=lambda threshold: round(abs(threshold - 0.5), 6))
    detector = load_detector("bright-main", "cpu")
    assert (detector.trained_job.size, detector.trained_job.threshold) == (
        16,
        max(thresholds, key=compute_mean_f1),
    )
    assert not detector.training


def test_the_threshold_follows_the_protocols_sweep(bright):
    assert read_job(bright).threshold != 0.9
    train_job("score.sweep={start: 0.9, stop: 0.9}", detector="bright")
    assert read_job(bright).threshold == 0.9


def test_outputs_follow_the_size_and_exif_orientation(bright, harness):
    upright = np.zeros((90, 40, 3), np.uint8)
    upright[:30] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image("phone.jpg", np.rot90(upright), exif=exif)
    printed = json.loads(harness("predict", "bri", "phone.jpg", "--threshold", "0.5", "--json").stdout)
    (row,) = printed["pictures"]
    assert (row["width"], row["height"], printed["threshold"], printed["size"]) == (40, 90, 0.5, 16)
    values, mask, overlay = (read_pixels(row[kind]) for kind in ("map", "mask", "overlay"))
    assert values.dtype == np.uint16 and values.shape == mask.shape == overlay.shape[:2] == (90, 40)
    assert values[0, 0] / 65535 == pytest.approx(1 / (1 + np.exp(-4)), abs=1e-3)
    assert (mask[:27] == 255).all() and not mask[33:].any()
    assert overlay[10, 20, 2] < 170 < overlay[10, 20, 0] and overlay[60:].max() < 5


def test_probability_equal_to_the_threshold_is_negative_in_map_and_mask(project):
    add_detector("half", "images[:, :1] * 0")
    (row,) = predict(train_job(detector="half").job_directory.path, IMAGE_PATH, threshold=0.5).itertuples()
    assert not read_pixels(row.mask).any() and (read_pixels(row.map) == 32767).all()


def test_images_with_the_same_stem_get_distinct_outputs(bright):
    names = ["a/x.png", "a/x.bmp", "a/X.tif", "a/x-png.png", "a/deep/x.png", "b/x.png", "c/x.png"]
    for width, name in enumerate(names, 1):
        save_image(name, np.zeros((3, width, 3), np.uint8))
    rows = [*predict(bright, ["a", "b", "a/x.png"], "out").itertuples()]
    rows += predict(bright, "c", "out").itertuples()
    assert len({row.map.lower() for row in rows}) == len(rows) == 7
    assert all(read_pixels(row.mask).shape[1] == names.index(row.picture) + 1 for row in rows)
    assert {"out/maps/deep/x.png", "out/maps/x-png.png"} <= {row.map for row in rows}
    predict(bright, ["c", "b", "a"], "out")
    assert len(list(Path("out/maps").rglob("*.png"))) == 7


def test_inputs_are_never_overwritten_or_read_back(bright):
    before = {path: path.read_bytes() for path in Path().glob("*/photo*.png")}
    with pytest.raises(HarnessError, match="masks exists"):
        predict(bright, "images", ".")
    for out in ("images", "images", "images/more"):
        assert len(predict(bright, "images", out)) == 24
    for result in ("images/maps", "images/overlays/photo0_0.jpg"):
        with pytest.raises(HarnessError, match="in this command's output directory"):
            predict(bright, result, "images")
    assert len(before) == 48 and all(path.read_bytes() == contents for path, contents in before.items())


def test_outputs_of_two_jobs_are_not_mixed(bright):
    other = train_job().job_directory.path
    old = read_pixels(predict(bright, IMAGE_PATH, "out")["map"][0])
    with pytest.raises(HarnessError, match="another job"):
        predict(other, "images/photo0_1.png", "out")
    assert not np.array_equal(read_pixels(predict(other, IMAGE_PATH, "out")["map"][0]), old)


def test_unreadable_images_are_reported_and_the_others_are_predicted(bright, harness):
    predict(bright, "images/photo0_1.png", "out")
    Path("images/photo0_1.png").write_bytes(Path(IMAGE_PATH).read_bytes()[:200])
    Path("images/empty.jpg").touch()
    Path("none").mkdir()
    result = harness("predict", str(bright), "images", "absent.png", "none", "--out", "out", status=2)
    for fragment in (
        "photo0_1.png: cannot be",
        "empty.jpg: is empty",
        "absent.png: does not",
        "none: contains no",
    ):
        assert fragment in result.stderr
    assert len(list(Path("out/maps").iterdir())) == 23 and IMAGE_PATH in result.stdout
    assert "from 0 to 1" in harness("predict", "bright", IMAGE_PATH, "--threshold", "nan", status=2).stderr


def test_unknown_job_error_lists_the_finished_jobs(project, harness):
    assert "no finished job" in harness("predict", "tiny", IMAGE_PATH, status=2).stderr
    add_detector("bright", BRIGHTNESS)
    execute_plan(make_plan("study.yaml", ["seeds=[0, 1]"], ["bright"]), Path("data"), RuntimeConfig("cpu"))
    first, second = list_job_directories()
    for job_name in ("study", "runs", "runs/jobs", IMAGE_PATH, "bright"):
        message = harness("predict", job_name, IMAGE_PATH, status=2).stderr
        assert str(first) in message and str(second) in message
    for start in ("bright-main-seed1", "runs/jobs/bright-main-seed1", second.name[-16:-4]):
        assert read_job(start).path == second.resolve()
    (first / "job.json").unlink()
    assert "has not finished" in harness("predict", str(first), IMAGE_PATH, status=2).stderr


MULTI_FILE_DETECTOR = """\
from pathlib import Path
import my_parts.scale
from harness import Detector

NEAR = float(Path(__file__).with_name("near.txt").read_text())

class MultiFile(Detector):
    def __init__(self, table: Path) -> None:
        super().__init__()
        self.shift = float(table.read_text()) + float(open("far.txt").read()) + NEAR

    def forward(self, images):
        from my_sign import SIGN
        return SIGN * my_parts.scale.scaled(images[:, :1]) + self.shift
"""


def test_job_loads_without_the_original_files(project, monkeypatch, tmp_path_factory):
    files = {
        "detectors/own.py": MULTI_FILE_DETECTOR,
        "detectors/near.txt": "1",
        "far.txt": "2",
        "table.txt": "4",
        "lib/my_parts/__init__.py": "",
        "lib/my_parts/scale.py": "import my_factor as f\ndef scaled(x): return x * f.FACTOR",
        "lib/my_factor.py": "FACTOR = 3",
        "lib/my_sign.py": "SIGN = -1",
    }
    Path("lib/my_parts").mkdir(parents=True)
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend("lib")
    replace_in_file("study.yaml", "[tiny]", f"[{{name: own, options: {{table: '{project / 'table.txt'}'}}}}]")
    outcome = train_job()
    assert str(project) not in (outcome.job_directory.path / "job.json").read_text()
    moved = shutil.copytree(outcome.job_directory.path, tmp_path_factory.mktemp("elsewhere") / "copy")
    for name in files:
        Path(name).write_text("99")
    sys.modules["my_factor"].FACTOR = sys.modules["my_sign"].SIGN = 99
    assert torch.allclose(predict_logits(moved), 7 - 3 * INPUT[:, :1])
    monkeypatch.chdir(moved.parent)
    shutil.rmtree(project)
    assert torch.allclose(predict_logits("copy"), 7 - 3 * INPUT[:, :1])


BACKBONES = """\
from pathlib import Path
import timm, torch, torchvision
from harness import Detector
from harness.nn import Backbone

class Three(Detector):
    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.ours = Backbone("test_resnet", pretrained=True, weights=weights, max_stages=1)
        self.theirs = timm.create_model("test_resnet", pretrained=True).conv1[0]
        self.vision = torchvision.models.squeezenet1_1(weights="DEFAULT").features[0]
        self.requires_grad_(False)

    def forward(self, images):
        parts = self.ours(images)[0], self.theirs(images), self.vision(images)
        return sum(torch.nn.functional.interpolate(part[:, :1], images.shape[2:]) for part in parts)
"""


def test_loading_needs_no_pretrained_weights(project, monkeypatch):
    import torchvision

    Path("detectors/three.py").write_text(BACKBONES)
    save_file(timm.create_model("test_resnet").state_dict(), "start.safetensors")
    replace_in_file("study.yaml", "[tiny]", "[{name: three, options: {weights: start.safetensors}}]")
    hubs = {
        "timm.models._builder.load_state_dict_from_hf": load_file("start.safetensors"),
        "torchvision.models._api.load_state_dict_from_url": torchvision.models.squeezenet1_1().state_dict(),
    }
    for name, state in hubs.items():
        monkeypatch.setattr(name, lambda *_, state=state, **__: dict(state))
    job = train_job().job_directory.path
    expected = create_detector("three", weights=Path("start.safetensors")).eval()(INPUT)
    for name in hubs:
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("it tried to download"))
    Path("start.safetensors").unlink()
    assert torch.equal(predict_logits(job), expected)
    assert [path.name for path in (job / "detector").iterdir()] == ["three.py"]


def test_changed_code_raises_or_warns_on_load(project, monkeypatch):
    add_detector("shared", "__import__('harness.nn').nn.at_least_float32(images[:, :1])")
    job = train_job(detector="shared").job_directory.path
    monkeypatch.setattr(loading, "hash_shared_sources", lambda: "new")
    with pytest.warns(UserWarning, match=r"harness\.nn .* probe output is unchanged"):
        load_detector(job)
    monkeypatch.setattr("harness.nn.at_least_float32", lambda values: values * 1.02)
    with pytest.raises(HarnessError, match=r"probe output differs .* harness\.nn"):
        load_detector(job)
    replace_in_file(job / "detector/shared.py", ":1]", "1:2]")
    with pytest.raises(HarnessError, match=r"shared\.py is missing or modified"):
        load_detector(job)


def test_stochastic_detector_loads_and_preserves_the_rng_state(project):
    add_detector("noisy", "torch.randn_like(images[:, :1])")
    job, state = train_job(detector="noisy").job_directory.path, torch.get_rng_state()
    first, second = (read_pixels(predict(job, IMAGE_PATH, out)["map"][0]) for out in "ab")
    assert np.array_equal(first, second) and torch.equal(state, torch.get_rng_state())


def test_create_detector_validates_options(project):
    assert create_detector("tiny", width=7).layers[0].out_channels == 7
    assert create_detector(Path("detectors/tiny.py")).layers[0].out_channels == 4
    invalid_options = {
        "did you mean 'width'": {"widht": 7},
        "whole number": {"width": "7"},
        "must be": {"width": {7}},
    }
    for reason, options in invalid_options.items():
        with pytest.raises(HarnessError, match=reason):
            create_detector("tiny", **options)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_large_image_uses_bounded_memory_and_no_pandas(bright):
    save_image("large/1.jpg", Image.open(IMAGE_PATH).resize((5616, 3744), Image.Resampling.NEAREST))
    script = f"""
import re, sys
from harness.cli import main
def measure_peak(path):
    main(["predict", "bright", path, "--out", "out", "--device", "cpu"], standalone_mode=False)
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
small = measure_peak("{IMAGE_PATH}")
assert (per_pixel := (measure_peak("large") - small) / (5616 * 3744)) < 24, per_pixel
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert Image.open("out/maps/1.png").size == (5616, 3744)


@pytest.mark.cuda
def test_cuda_map_matches_the_cpu(project):
    job = train_job().job_directory.path
    on_cpu, on_cuda = (
        read_pixels(predict(job, IMAGE_PATH, name, device=name)["map"][0]) for name in ("cpu", "cuda")
    )
    assert np.abs(on_cpu.astype(int) - on_cuda).max() <= 2
