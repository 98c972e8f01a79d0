"""Image-level and permuted scores in a run: the record, the page and the exports."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from harness.artifacts import job_directory
from harness.artifacts.record import read_record
from harness.config.evaluation import IMAGE_THRESHOLD_METRICS, ToleranceConfig
from harness.metrics.confusion import Counts
from harness.workflows.regression.comparison import compare_scores
from tests.support import (
    add_detector,
    create_custom_dataset,
    find_table,
    get_score_row,
    read_sample,
    replace_in_file,
    save_image,
)


@pytest.fixture
def mixed_resolutions(project):
    """The 16×16 forgeries are tested beside uniform 10×10 authentic images, at their own resolutions."""
    for index in range(4):
        save_image(f"authentic/photo9{index}_real.png", np.full((10, 10, 3), 60 + 50 * index, np.uint8))
    # One pixel holds the image's mean, so its height after resizing depends on the resolution.
    impulse = "(torch.arange(256) == 120).view(1, 1, 16, 16)"
    add_detector("impulse", f"torch.where({impulse}, images.mean((1, 2, 3), keepdim=True), -20)")
    replace_in_file("study.yaml", "[tiny]", "[impulse]\nscore: {resolution: original}")
    replace_in_file("study.yaml", "    split:", "    authentic: authentic\n    split:")


def get_image_auc(record, label):
    return get_score_row(record, label, "image-auc", threshold=None)["value"]


def test_image_auc_at_the_original_resolution_uses_the_unresized_map(run, mixed_resolutions):
    record = run().record
    assert get_image_auc(record, "Flag everything") == get_image_auc(record, "Mean training mask") == 0.5
    means = [read_sample(cached.sample)[0].mean() for cached in create_custom_dataset().test]
    expected = roc_auc_score([True] * 8 + [False] * 4, [*means, 60, 110, 160, 210])
    assert expected < 1 and get_image_auc(record, "impulse") == pytest.approx(expected)


def test_counts_that_the_release_cached_are_not_used(run, mixed_resolutions, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(job_directory, "get_cache_key_suffix", lambda *_: [])  # the release's keys
        run()
    for path in [*Path("runs").glob("floors/*.npz"), *Path("runs").glob("jobs/*/counts/*.npz")]:
        counts = Counts.load(path)
        counts.peak[~counts.forged] = 0
        counts.save(path)
    record = run().record
    assert get_image_auc(record, "Mean training mask") == 0.5 and get_image_auc(record, "impulse") < 1


def test_a_table_ranks_by_an_image_metric_and_names_its_threshold_and_origin(run, mixed_resolutions):
    replace_in_file("study.yaml", "resolution: original", "metrics: [image-f1, f1], average: pooled")
    record, page = run().record, Path("leaderboards/study.md").read_text()
    assert {row["threshold"] for row in record["scores"] if row["metric"] == "image-f1"} == {"fixed", "best"}
    header, impulse, *_ = find_table("Rank", "leaderboards/study.md")
    assert header[2:4] == ["mine image F1", "95% interval"]
    assert impulse[:3] == ["1", "impulse", "**0.800**"]  # it flags all: 8 forgeries and 4 authentic images
    assert "at the fixed threshold 0.5, for lack of authentic validation images" in page
    assert "An image's score is its map's maximum" in page
    assert "image F1, threshold 0.5" in Path("leaderboards/index.md").read_text()
    assert Path("leaderboards/study.csv").read_text().splitlines()[0].endswith("convention,image_score")

    new = read_record(Path("leaderboards/study.json"))
    old = new.replace(scores=[row for row in new.scores if row.metric not in IMAGE_THRESHOLD_METRICS])
    assert not compare_scores("impulse", old, new, ToleranceConfig(), retrained=False).differences
    changed = new.replace(
        scores=[row.replace(value=0) if row.threshold_rule == "fixed" else row for row in new.scores]
    )
    tolerance = ToleranceConfig(scores={"image-f1": 0.1})
    (difference,) = compare_scores("impulse", new, changed, tolerance, retrained=True).differences
    assert difference.name == "main/mine image-f1 image fixed"


def test_every_row_selects_its_image_threshold_on_the_authentic_validation_images(run):
    for index in range(12):
        noise = np.random.default_rng(index).integers(0, 160, (16, 16, 3), np.uint8)
        save_image(f"authentic/photo{index}_real.png", noise)
    add_detector("bright", "4 * images.mean(1, True) - 1")  # above 0.5 in every image
    replace_in_file("study.yaml", "    split:", "    authentic: authentic\n    split:")
    rows = "[bright, {name: tiny, train: {authentic: true}}]\nscore: {metrics: image-f1}"
    replace_in_file("study.yaml", "[tiny]", rows)
    record = run().record
    assert get_score_row(record, "bright", "image-f1")["value"] == 1
    assert get_score_row(record, "bright", "image-f1", threshold="fixed")["value"] < 1
    assert "–" not in {row[2] for row in find_table("Rank", "leaderboards/study.md")}


def test_an_image_metric_without_authentic_images_is_an_explained_blank(run):
    add_detector("constant", "images[:, :1] * 0")
    replace_in_file("study.yaml", "[tiny]", "[constant]\nscore: {metrics: [image-auc, f1]}")
    run()
    assert {row[2] for row in find_table("Rank", "leaderboards/study.md")[1:]} == {"–"}
    for suffix in ("md", "tex"):
        assert "Image-level metrics are blank for mine" in Path(f"leaderboards/study.{suffix}").read_text()


def test_invert_best_ranks_by_the_permuted_score_and_keeps_the_plain_one(run):
    add_detector("silent", "images[:, :1] * 0 - 20")
    replace_in_file("study.yaml", "[tiny]", "[silent]\nscore: {metrics: f1, invert: best}")
    record = run().record
    expected = get_score_row(record, "Flag everything")["value"]
    assert get_score_row(record, "silent")["value"] == 0
    for label in ("silent", "Flag everything"):
        row = get_score_row(record, label, "permuted-f1")
        assert (row["value"], row["oracle"]) == (expected, True)
    header = find_table("Rank", "leaderboards/study.md")[0]
    assert header[2:] == ["mine permuted F1 (oracle)", "95% interval", "mine F1"]
    for name in ("study.tex", "index.md"):
        assert "permuted F1 (oracle)" in Path("leaderboards", name).read_text()
