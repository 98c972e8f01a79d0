"""The inference modes: pad, tile and native."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import f1_score

from harness import Detector, DetectorOutput, HarnessError
from harness.config.inference import Inference
from harness.data.image_io import read_image
from harness.data.jpeg import read_jpeg_data
from harness.data.loader import create_batch_loader
from harness.data.native import NativeImage
from harness.inference import memory
from harness.inference.predictor import Predictor
from harness.inference.tiling import compute_tile_starts
from harness.runner.execution import create_tasks
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from tests.support import (
    add_detector,
    create_custom_dataset,
    get_score_row,
    list_job_directories,
    replace_in_file,
    save_image,
)

CPU = torch.device("cpu")


class Function(Detector):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def create_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def predict(function, images, inference, batch_size=3):
    named = [(f"{index}.png", NativeImage(image)) for index, image in enumerate(images)]
    return list(Predictor(Function(function), CPU).predict_images(named, inference, batch_size))


@given(st.integers(1, 3000), st.integers(16, 600), st.floats(0, 0.75), st.sampled_from([1, 8]))
def test_tiles_cover_the_image_with_the_overlap(length, size, overlap, alignment):
    starts = compute_tile_starts(length, size, overlap, alignment)
    assert starts[0] == 0 and all(start % alignment == 0 for start in starts)
    assert length <= starts[-1] + size < max(length, size) + alignment
    assert all(0 < gap <= max(size * (1 - overlap), alignment) for gap in np.diff(starts))


@pytest.mark.parametrize("mode", ["pad", "tile", "native"])
def test_pointwise_detector_gives_the_same_map_in_every_mode(mode):
    images = [create_image(*shape) for shape in [(7, 13), (37, 101), (64, 64), (1, 1), (97, 31)]]
    inference = Inference(101 if mode == "pad" else 24, mode)
    outputs = predict(lambda images: 8 * images[:, :1] - 4 * images[:, 2:], images, inference)
    for image, output in zip(images, outputs, strict=True):
        expected = 1 / (1 + np.exp(-(8 * (image[..., 0] / 255) - 4 * (image[..., 2] / 255))))
        np.testing.assert_allclose(output.probabilities, expected, atol=1e-6)


def test_blending_is_the_weighted_mean_of_the_tiles():
    image, size = create_image(41, 50), 16
    (output,) = predict(
        lambda images: images.mean((1, 2, 3), True).expand(-1, 1, size, size) * 9,
        [image],
        Inference(size, "tile", 0.6),
    )
    tent = np.minimum(np.arange(1, size + 1), np.arange(size, 0, -1))
    sums, weights = np.zeros((2, 41, 50))
    for top in compute_tile_starts(41, size, 0.6):
        for left in compute_tile_starts(50, size, 0.6):
            window = np.s_[top : top + size, left : left + size]
            sums[window] += np.outer(tent, tent) / (1 + np.exp(-9 * image[window].mean() / 255))
            weights[window] += np.outer(tent, tent)
    np.testing.assert_allclose(output.probabilities, sums / weights, atol=1e-6)


def test_blending_keeps_a_constant_map_constant():
    (output,) = predict(lambda images: 0 * images[:, :1] + 0.3, [create_image(90, 77)], Inference(32, "tile"))
    assert len(np.unique(output.probabilities)) == 1


@pytest.mark.parametrize("mode", ["pad", "tile"])
def test_padding_is_not_in_the_map(mode):
    image = np.full((10, 20, 3), 255, np.uint8)
    (output,) = predict(lambda images: 9 - 18 * images[:, :1], [image], Inference(32, mode))
    assert output.probabilities.shape == (10, 20) and output.probabilities.max() < 0.01


def test_image_score_is_that_of_the_most_suspicious_tile():
    image = np.zeros((16, 48, 3), np.uint8)
    image[:, 32:] = 255
    (output,) = predict(
        lambda images: DetectorOutput(0 * images[:, :1], images.mean((1, 2, 3))),
        [image],
        Inference(16, "tile", 0),
    )
    assert output.image_score == pytest.approx(1 / (1 + np.exp(-1)))


@pytest.mark.parametrize("mode", ["pad", "tile", "native"])
def test_jpeg_coefficients_are_the_files_own_in_every_window(mode, tmp_path):
    class Coefficients(Detector):
        def forward(self, images, *, jpeg_coefficients):
            return jpeg_coefficients[..., : images.shape[2], : images.shape[3]] / 50

    path = save_image(tmp_path / "image.jpg", create_image(45, 59), quality=60)
    image = NativeImage(np.asarray(Image.open(path)), path.read_bytes())
    inference = Inference(64 if mode == "pad" else 24, mode)
    (output,) = Predictor(Coefficients(), CPU).predict_images([("image", image)], inference, 4)
    expected = read_jpeg_data(image.pixels, image.jpeg).coefficients[:45, :59]
    np.testing.assert_allclose(output.probabilities, 1 / (1 + np.exp(-expected / 50)), atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux overcommits memory")
def test_native_image_that_exhausts_memory_fails_by_name(monkeypatch):
    monkeypatch.setattr(memory, "measure_available_memory", lambda: 2**26)
    with pytest.raises(HarnessError, match=r"0\.png \(30×20\) does not fit in the memory of cpu.*'tile'"):
        predict(lambda images: torch.empty(2**31), [create_image(20, 30)], Inference(16, "native"))
    assert len(torch.empty(2**28))  # the limit is lifted


def test_thin_forgery_survives_every_mode_but_resize(run):
    mask = np.zeros((160, 200), bool)
    mask[81] = True
    save_image("thin/images/a.png", np.repeat(np.where(mask, 200, 30).astype(np.uint8)[..., None], 3, 2))
    save_image("thin/masks/a.png", mask)
    add_detector("bright", "40 * (images[:, :1] - 0.5)")
    Path("thin.yaml").write_text(
        "size: 16\ndata: {d: {folder: thin}}\nstages: {main: {test_on: d}}\ndetectors:\n"
        "- {name: bright, label: resized}\n- {name: bright, label: tiled, inference: {mode: tile}}\n"
        "- {name: bright, label: whole, inference: {mode: native}}\n"
    )
    record = run(protocol="thin.yaml").record
    scores = [
        get_score_row(record, label, threshold="fixed")["value"] for label in ("resized", "tiled", "whole")
    ]
    assert scores == [0, 1, 1]
    assert len(list_job_directories()) == 1
    page = Path("leaderboards/thin.md").read_text()
    assert "native resolution, scored at each image's own resolution (whole)" in page
    assert "tiled and whole: scored at each image's own resolution, beside scores at 16×16" in page
    assert "rows at different resolutions" in Path("leaderboards/index.md").read_text()
    assert "validation threshold" not in page
    assert Path("leaderboards/thin.tex").read_text().count("begin{table*}") == 1
    rows = csv.DictReader(Path("leaderboards/thin.csv").read_text().splitlines())
    assert {(row["detector"], row["inference"], row["resolution"]) for row in rows} == {
        ("resized", "resized to 16×16", "size"),
        ("tiled", "16×16 tiles with 25% overlap", "original"),
        ("whole", "native resolution", "original"),
        ("Flag everything", "", "size"),
    }


def test_predict_uses_the_mode_of_the_row_that_names_a_shared_job(run, harness):
    replace_in_file("study.yaml", "[tiny]", "[tiny, {name: tiny, label: other, inference: {mode: native}}]")
    record = run().record
    result = json.loads(harness("predict", "tiny-main", "images", "--json", "--device", "cpu").stdout)
    assert result["mode"] == "resize"
    assert result["pictures"][0]["threshold"] == get_score_row(record, "tiny")["cut"]


def test_scoring_size_is_in_the_key_only_if_it_selects_the_epoch(project):
    def get_key(select, size):
        overrides = [f"train.select={select}", f"size={size}", "detectors.tiny.size=16"]
        (task,) = create_tasks(prepare_data(make_plan("study.yaml", overrides), Path("data")))
        return task.job_directory.key

    assert len({get_key("f1", size) for size in (16, 24, 32)}) == 3
    assert len({get_key("loss", size) for size in (16, 24, 32)}) == 1


@pytest.mark.parametrize("preprocess", ["crop", "pad"])
def test_run_predict_and_validation_agree(run, harness, preprocess):
    for path in [*Path("images").iterdir(), *Path("masks").iterdir()]:
        Image.open(path).resize((37, 23), Image.Resampling.NEAREST).save(path)
    record = run("--set", f"train.preprocess={preprocess}", "--set", "train.select=f1").record
    assert record["score"]["resolution"] == "original"
    (job,) = list_job_directories()
    result = json.loads(harness("predict", job.name, "images", "--json", "--device", "cpu").stdout)
    assert result["mode"] == {"crop": "tile", "pad": "pad"}[preprocess]
    scores = {
        Path(row["picture"]).stem: f1_score(
            np.asarray(Image.open(f"masks/{Path(row['picture']).stem}_gt.png")).ravel(),
            np.asarray(Image.open(row["mask"])).ravel() > 0,
        )
        for row in result["pictures"]
    }
    manifest = json.loads(next(Path("runs/splits").glob("*.json")).read_text())
    test_f1, val_f1 = (
        np.mean([scores[Path(name).stem] for name in manifest[part]]) for part in ("test", "val")
    )
    assert get_score_row(record, "tiny")["value"] == pytest.approx(test_f1)
    assert max(record["jobs"][0]["history"]["val_f1"]) == pytest.approx(val_f1, abs=1e-4)


def test_mode_retrains_only_if_it_selects_the_epoch(run):
    run()
    assert "already trained" in run("--set", "inference.mode=native").stderr
    replace_in_file("study.yaml", "  epochs: 3", "  epochs: 3\n  select: f1")
    run()
    assert "already trained" not in run("--set", "inference.mode=native").stderr


def test_resizing_without_antialiasing_is_bilinear_in_training_and_inference(project):
    (plain,), (antialiased,) = (
        make_plan("study.yaml", [f"train.antialias={value}", "size=16"]).jobs for value in ("false", "true")
    )
    image = create_image(70, 50)
    expected = torch.nn.functional.interpolate(
        torch.tensor(image).permute(2, 0, 1)[None] / 255, 16, mode="bilinear"
    )
    for job in (plain, antialiased):
        (output,) = predict(lambda images: images[:, :1], [image], job.inference)
        assert np.allclose(output.probabilities, expected[0, 0].sigmoid(), atol=1 / 255) == (job is plain)

    subset = create_custom_dataset(size=20).val
    (batch,) = create_batch_loader(CPU, subset, 4, config=plain.training_config, size=5).iterate_in_order()
    originals = torch.tensor(np.stack([read_image(cached.sample.image) for cached in subset])).permute(
        0, 3, 1, 2
    )
    expected = torch.nn.functional.interpolate(originals / 255, 5, mode="bilinear")
    torch.testing.assert_close(batch.images, expected, atol=1 / 255, rtol=0)
