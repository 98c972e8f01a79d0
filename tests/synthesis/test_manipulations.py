"""Single manipulations, and the demo's generated dataset."""

import hashlib
import shutil
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from harness.errors import HarnessError
from harness.runner.plan import make_plan
from harness.synthesis import manipulations
from harness.synthesis.generator import generate_forgeries
from harness.synthesis.manipulations import check_holes, draw_hole, draw_transform
from harness.synthesis.source_images import list_bundled_photos
from harness.utils.grouping import find_connected_groups
from tests.support import read_sample

SHAPES = ["circle", "rectangle", "irregular"]


@pytest.mark.parametrize("seed", range(5))
def test_a_forgery_changes_its_region_and_nothing_else(seed):
    rng = np.random.default_rng(seed)
    host, donor = rng.integers(0, 256, (2, 64, 64, 3), np.uint8)
    for image, mask in (
        manipulations.paste_region(host, donor, rng),
        manipulations.paste_region(host, host, rng),
        manipulations.inpaint_region(host, rng),
    ):
        changed = (image != host).any(axis=2)
        assert not changed[~mask].any() and changed[mask].mean() > 0.99
        assert 0.04 < mask.mean() < 0.25


def test_the_motorcycle_images_are_one_source():
    assert [path.name for path in list_bundled_photos()["motorcycle"]] == [
        "motorcycle_left.png",
        "motorcycle_right.png",
    ]


@pytest.mark.parametrize("photo_directory", ["skimage/data", "_skimage2/data"])
def test_bundled_photos_are_identical_in_both_scikit_image_layouts(tmp_path, monkeypatch, photo_directory):
    """The expected digest is that of the files in scikit-image 0.26.0 and scikit-learn 1.10.0."""
    shutil.copytree(list_bundled_photos()["moon"][0].parent, tmp_path / photo_directory)
    (tmp_path / "scikit_image-9.0.dist-info").mkdir()
    (tmp_path / "scikit_image-9.0.dist-info/METADATA").write_text("Name: scikit-image\nVersion: 9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    paths = [path for source_paths in list_bundled_photos().values() for path in source_paths]
    assert sum(path.is_relative_to(tmp_path) for path in paths) == 15
    assert (
        hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16] == "972f2063c2b59875"
    )
    (tmp_path / photo_directory / "moon.png").unlink()
    with pytest.raises(HarnessError, match=r"scikit-image 9\.0 has no moon\.png .* install an earlier"):
        list_bundled_photos()


def test_the_demo_keeps_the_forgeries_that_its_scores_were_measured_on(working_directory):
    settings = make_plan("demo", ["data.generated.generate.count=48"]).protocol.data["generated"].generate
    samples = generate_forgeries("x", settings, 32, working_directory, working_directory).listing.samples
    assert set(Counter(sample.attributes["kind"] for sample in samples).values()) == {16}
    assert [
        len(group) for group in find_connected_groups({sample.name: sample.sources for sample in samples})
    ] == [6] * 8
    digest = hashlib.sha256()
    for sample in samples:
        image, mask = read_sample(sample)
        # Names, sources and masks only: OpenCV's interpolation differs between its releases.
        digest.update(repr((sample.name, sample.sources, image.shape, int(mask.sum()))).encode())
    assert digest.hexdigest()[:16] == "5d392d11ece5f8e6"


@pytest.mark.parametrize("size", [32, 64, 256])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_hole_has_its_shape_and_area(shape, size):
    rng = np.random.default_rng(0)
    for percent in [1, 5, 10, 50] * 4:
        mask = draw_hole(shape, percent, size, rng)
        assert mask.shape == (size, size) and 100 * mask.mean() == pytest.approx(percent, rel=0.05)
        points = np.argwhere(mask)
        farthest = np.linalg.norm(points - points.mean(axis=0), axis=1).max()
        radius = np.sqrt(len(points) / np.pi)
        if shape == "rectangle":
            assert np.prod(np.ptp(points, axis=0) + 1) == len(points)
        elif shape == "circle":
            assert farthest < radius + 0.6
        elif size == 256:
            assert farthest > 1.1 * radius and (percent == 50 or ndimage.label(mask)[1] == 1)


def test_holes_reach_every_side():
    rng = np.random.default_rng(0)
    anywhere = np.any([draw_hole("circle", 10, 32, rng) for _ in range(200)], axis=0)
    assert anywhere.any(axis=0).all() and anywhere.any(axis=1).all()


def test_infeasible_hole_error_suggests_a_valid_size():
    with pytest.raises(HarnessError, match=r"at size 16.* 1% \(circle\).*use size 17"):
        check_holes(SHAPES, [1, 5, 10], 16)
    check_holes(SHAPES, [1, 5, 10], 17)


def test_a_copy_is_its_source_turned_and_scaled():
    # Pixel values encode coordinates, so every pasted pixel identifies its origin.
    y, x = np.mgrid[:256, :256]
    photo = np.stack([x, y, 0 * x], axis=2).astype(np.uint8)
    angles, scales = [], []
    for seed in range(30):
        transform = draw_transform(256, 30, 1.25, np.random.default_rng(seed), same_image=True)
        pasted = transform.apply_to(photo, photo)
        np.testing.assert_array_equal((pasted != photo).any(axis=2), transform.target)
        origins = pasted[transform.target][:, :2]
        assert transform.source[origins[:, 1], origins[:, 0]].mean() > 0.99
        target_points, source_points = x[transform.target] + 1j * y[transform.target], origins @ [1, 1j]
        factor = np.vdot(source_points - source_points.mean(), target_points - target_points.mean()) / (
            len(source_points) * source_points.var()
        )
        assert transform.target.sum() / transform.source.sum() == pytest.approx(abs(factor) ** 2, rel=0.03)
        angles.append(np.angle(factor, deg=True))
        scales.append(abs(factor))
    assert -30.1 < min(angles) < -20 and 20 < max(angles) < 30.1
    assert 0.79 < min(scales) < 0.87 and 1.15 < max(scales) < 1.26


def test_source_and_target_never_overlap_or_vanish_in_small_images():
    for seed in range(300):
        transform = draw_transform(16, 180, 2, np.random.default_rng(seed), same_image=True)
        assert (
            transform.source.any()
            and transform.target.any()
            and not (transform.source & transform.target).any()
        )


def test_the_demo_runs_with_all_four_detectors(harness):
    overrides = ["size=32", "data.generated.generate.count=24", "train.epochs=1"]
    output = harness(
        "run", "demo", *(argument for override in overrides for argument in ("--set", override))
    ).stdout
    for expected in (
        "TriPINet",
        "MPIF-Net",
        " FCN",
        "HP-FCN",
        "Flag everything",
        "ranks nothing",
        "leaderboards/demo",
    ):
        assert expected in output
