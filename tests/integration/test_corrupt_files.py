"""A corrupt stored file is detected and never used."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from harness.artifacts.job_directory import JobDirectory
from harness.data.cache import Cache
from harness.metrics.confusion import Counts, Prediction, count_predictions
from harness.synthesis.rendering import is_valid_png
from harness.utils.filesystem import CorruptFileError, read_checksummed_json, write_checksummed_json
from tests.support import interrupt_in_epoch, list_job_directories, replace_in_file, save_image


def flip_bit(data, index=None):
    index = min(len(data) // 2, 100) if index is None else index
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


CORRUPTIONS = {"emptied": lambda data: b"", "truncated": lambda data: data[:-3], "flipped": flip_bit}
STORED_FILE_PATTERNS = [
    "generated/*/images/*.png",
    "generated/*/masks/*.png",
    "generated/**/*.json",
    "cache/*/*.npy",
    "cache/*/facts.json",
    "cache/**/digests.json",
    "cache/scenes-*.json",
    "floors/*.npz",
    "jobs/*/*/*.npz",
    "jobs/*/threshold.json",
    "jobs/*/weights.safetensors",
    "jobs/*/job.json",
]


@pytest.fixture(autouse=True)
def skip_plots():
    with (
        patch("harness.workflows.publishing.write_plots"),
        patch("harness.workflows.experiment.write_gallery", return_value=None),
    ):
        yield


def read_weights():
    return [(job_directory / "weights.safetensors").read_bytes() for job_directory in list_job_directories()]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_every_kind_of_stored_file_is_recomputed(run, corruption):
    replace_in_file(
        "study.yaml", "data:", "data:\n  made: {generate: {count: 3, simple: true}, split: {test: 1.0}}"
    )
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [mine, made]")
    replace_in_file("study.yaml", "epochs: 3", "epochs: 1")
    expected = run().record["scores"], read_weights()
    for pattern in STORED_FILE_PATTERNS:
        corrupt_files = {
            path: CORRUPTIONS[corruption](path.read_bytes()) for path in Path("runs").glob(pattern)
        }
        for path, data in corrupt_files.items():
            path.write_bytes(data)
        result = run()
        assert corrupt_files and all(path.read_bytes() != data for path, data in corrupt_files.items()), (
            pattern
        )
        assert (result.record["scores"], read_weights()) == expected, pattern
        assert ("trained in" in result.stderr) == pattern.endswith(("safetensors", "job.json")), pattern


@pytest.mark.parametrize(
    ("corruption", "both"), [("flipped", False), ("truncated", False), ("emptied", True)]
)
def test_corrupt_checkpoint_falls_back_to_the_previous_one(run, corruption, both):
    run()
    expected = read_weights()
    Path("runs").rename("first")
    with interrupt_in_epoch(3):
        run(status=130)
    for path in list_job_directories()[0].glob("resume*.pt" if both else "resume.pt"):
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    stderr = run().stderr
    assert "resume.pt is corrupt" in stderr and ("resuming after epoch 1" in stderr) != both
    assert read_weights() == expected and not list(Path("runs").rglob("resume*"))


@pytest.mark.parametrize(
    ("pattern", "quick_check"),
    [
        (
            "cache/*/images.npy",
            lambda: patch.object(
                Cache, "_get_digests", lambda cache: read_checksummed_json(cache.index_path)["digests"]
            ),
        ),
        (
            "jobs/*/weights.safetensors",
            lambda: patch.object(JobDirectory, "list_corrupt_files", lambda *_: []),
        ),
    ],
)
def test_corruption_with_unchanged_timestamps_is_detected_on_use(run, pattern, quick_check):
    expected = run().record["scores"]
    (path,) = Path("runs").glob(pattern)
    path.write_bytes(flip_bit(path.read_bytes(), path.stat().st_size - 9))
    list_job_directories()[0].joinpath("counts").rename("lost")
    with quick_check():
        assert f"{path} is corrupt and was not used" in run(status=2).stderr
    assert run().record["scores"] == expected


def test_threshold_of_a_stage_without_tests_is_recomputed(run, harness):
    replace_in_file("study.yaml", "stages:", "stages:\n  bare: {train_on: mine, train: {epochs: 1}}")
    run()
    before = (path := list_job_directories()[0] / "threshold.json").read_bytes()
    path.write_bytes(flip_bit(before, before.index(b".") + 1))
    assert "threshold.json is corrupt" in harness("predict", str(path.parent), "images", status=2).stderr
    assert "trained in" not in run().stderr and path.read_bytes() == before


def iterate_bit_flips(path):
    original = path.read_bytes()
    for index in range(len(original)):
        path.write_bytes(flip_bit(original, index))
        yield index


def test_no_flipped_byte_changes_what_is_read(working_directory):
    write_checksummed_json(json_path := working_directory / "a.json", {"a": [1, 0.25, "b"]})
    assert all(read_checksummed_json(json_path) is None for _ in iterate_bit_flips(json_path))
    image_path = save_image("a.png", np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    assert is_valid_png(image_path) and not any(
        is_valid_png(image_path) for _ in iterate_bit_flips(image_path)
    )
    counts = count_predictions(
        [Prediction("a", np.float32([[0.2, 0.7]]), np.array([[False, True]]), True)], [0.1]
    )
    counts.save(path := working_directory / "a.npz")
    for _ in iterate_bit_flips(path):
        try:
            loaded = Counts.load(path)
        except CorruptFileError:
            continue
        np.testing.assert_equal(vars(loaded), vars(counts))  # the byte is unchecked metadata, such as a date
