"""Each transform against an independent computation, and the validation of mapping entries."""

import io
import json
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage

from harness.config.training import TrainingConfig
from harness.config.transforms import TRANSFORM_KINDS
from harness.data.augmentations import apply_transforms
from harness.data.lazy_image import PADDING, LazyImage, Window
from harness.data.regions import draw_window
from harness.errors import HarnessError
from harness.runner.plan import make_plan

IMAGE, DONOR = np.random.default_rng(0).integers(0, 256, (2, 75, 102, 3), np.uint8)
LABELS = np.pad(np.ones((10, 20), np.uint8), [(5, 60), (12, 70)])
EMPTY_LABELS = np.zeros_like(LABELS)
CUSTOM_SOURCE = """\
def transform(image, mask, rng, shift=1):
    image[..., 0] = rng.integers(256)
    return image[shift:], mask[shift:] == 1
"""


def transform_image(*entries, seed=0, labels=LABELS, image=IMAGE):
    config = TrainingConfig(augment=[{"p": 1} | entry for entry in entries])
    source, donor = LazyImage.from_arrays(image, labels), LazyImage.from_arrays(DONOR[:50], LABELS[:50])
    return apply_transforms(source, config.augment, np.random.default_rng(seed), lambda: donor)


def reencode_image(image_format, quality):
    Image.fromarray(IMAGE).save(file := io.BytesIO(), image_format, quality=quality)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize(
    ("entry", "function"),
    [
        ({"name": "hflip"}, np.fliplr),
        ({"name": "vflip"}, np.flipud),
        ({"name": "transpose"}, lambda array: array.swapaxes(0, 1)),
        *(({"name": "quarter-turns", "range": k}, lambda array, k=k: np.rot90(array, k)) for k in range(4)),
        ({"name": "rotation", "range": 180}, lambda array: np.rot90(array, 2)),
    ],
)
def test_flips_and_turns_move_pixels_and_labels(entry, function):
    pixels, labels = transform_image(entry).read_all()
    assert np.array_equal(pixels, function(IMAGE)) and np.array_equal(labels, function(LABELS))


@pytest.mark.parametrize(
    ("name", "level", "compute_expected", "tolerance"),
    [
        ("brightness-contrast", 0.1, lambda: IMAGE * 1.1 + 25.5, 0.51),
        ("brightness", -0.2, lambda: IMAGE - 51.0, 0),
        ("contrast", 0.5, lambda: IMAGE * 1.5, 0.5),
        ("colour", -0.5, lambda: IMAGE * 0.5, 0.5),
        ("saturation", 0.4, lambda: ImageEnhance.Color(Image.fromarray(IMAGE)).enhance(1.4), 2),  # truncates
        ("hue", 120, lambda: np.roll(IMAGE, 1, axis=2), 0),
        ("jpeg", 70, lambda: reencode_image("JPEG", 70), 0),
        ("webp", 70, lambda: reencode_image("WEBP", 70), 0),
        (
            "blur",
            11,
            lambda: ndimage.gaussian_filter(IMAGE / 1, 2, mode="mirror", radius=5, axes=(0, 1)),
            1.5,
        ),
    ],
)
def test_photometric_transforms_keep_the_labels(name, level, compute_expected, tolerance):
    pixels, labels = transform_image({"name": name, "range": level}).read_all()
    assert np.abs(pixels - np.asarray(compute_expected(), float).clip(0, 255)).max() <= tolerance
    assert np.array_equal(labels, LABELS)


@pytest.mark.parametrize(("name", "level", "variance"), [("noise-variance", 23, 23), ("noise", 20, 100)])
def test_noise_has_its_variance(name, level, variance):
    pixels, _ = transform_image({"name": name, "range": level}, image=np.full_like(IMAGE, 100)).read_all()
    assert pixels.var() == pytest.approx(variance, rel=0.05) and pixels.mean() == pytest.approx(100, abs=0.2)


def test_scale_and_rotation_match_scipy():
    pixels, labels = transform_image({"name": "scale", "range": 1.2}).read_all()
    options = {"zoom": (90 / 75, 122 / 102), "mode": "nearest", "grid_mode": True}
    assert np.abs(pixels[..., 0] - ndimage.zoom(IMAGE[..., 0] / 1, order=1, **options)).max() <= 1
    assert np.array_equal(labels, ndimage.zoom(LABELS, order=0, **options))
    pixels, labels = transform_image({"name": "rotation", "range": 25}).read_all()
    options = {"angle": 25, "reshape": False, "mode": "grid-constant"}
    assert np.abs(pixels - ndimage.rotate(IMAGE / 1, order=1, **options)).mean() < 2
    assert (labels != ndimage.rotate(LABELS, order=0, cval=PADDING, **options)).mean() < 0.001


@pytest.mark.parametrize("name", sorted(TRANSFORM_KINDS.keys() - {"noise-variance"}))
def test_a_window_equals_that_part_of_the_whole_result(name):
    for seed in range(12):
        options = {"shape": "irregular"} if seed % 2 and "shape" in TRANSFORM_KINDS[name].defaults else {}
        options |= {"mark": "both"} if seed % 3 and name == "copy-move" else {}
        image, rng = transform_image({"name": name, **options}, seed=seed), np.random.default_rng(seed)
        window = draw_window(rng.integers(1, 45, 2).tolist(), image.shape, rng)
        for actual, whole in zip(image.read(window), image.read_all(), strict=True):
            difference = np.abs(actual.astype(int) - window.select(whole, image.bounds))
            if name in ("scale", "rotation"):  # coordinates are rounded, so a label can fall on either side
                assert difference.mean() < (2 if actual.ndim == 3 else 0.02)
            else:
                assert not difference.any()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "entry",
    [
        {"name": "copy-move"},
        {"name": "splicing"},
        {"name": "inpainting", "inpainter": "telea"},
        {"name": "inpainting", "inpainter": "navier-stokes"},
    ],
)
def test_forgeries_add_their_rectangle_to_the_mask(entry, seed):
    entry = entry | {"range": 0.4}
    pixels, labels = transform_image(entry, seed=seed, labels=EMPTY_LABELS).read_all()
    assert np.array_equal(transform_image(entry, seed=seed).read_all()[1], labels | LABELS)
    assert np.array_equal(pixels[labels == 0], IMAGE[labels == 0])
    left, top, width, height = cv2.boundingRect(labels)
    assert (height, width, labels.sum()) == (30, 41, 30 * 41)
    if inpainter := entry.get("inpainter"):
        method = cv2.INPAINT_TELEA if inpainter == "telea" else cv2.INPAINT_NS
        assert np.array_equal(pixels, cv2.inpaint(IMAGE, labels, 3, method))
    else:
        source = IMAGE if entry["name"] == "copy-move" else DONOR
        errors = cv2.matchTemplate(source, pixels[top : top + 30, left : left + 41], cv2.TM_SQDIFF_NORMED)
        assert errors.min() < 1e-5


def test_irregular_copy_move_can_mark_its_source():
    entry = {"name": "copy-move", "shape": "irregular", "range": 0.2}
    pixels, target = transform_image(entry, labels=EMPTY_LABELS).read_all()
    assert np.array_equal((pixels != IMAGE).any(axis=2), target) and 150 < target.sum() < 15 * 20
    source = transform_image(entry | {"mark": "both"}, labels=EMPTY_LABELS).read_all()[1] - target
    assert np.array_equal(IMAGE[source == 1], pixels[target == 1])


@pytest.mark.parametrize("name", ["copy-move", "inpainting"])
def test_a_forgery_that_changes_no_pixel_marks_none(name):
    assert np.array_equal(transform_image({"name": name, "range": 1}).read_all()[1], LABELS)


def test_probability_and_range_are_respected():
    entry, black = {"name": "brightness", "range": [0.2, 0.6], "p": 0.25}, np.zeros_like(IMAGE)
    images = [transform_image(entry, seed=seed, image=black) for seed in range(400)]
    offsets = np.array([image.read(Window(0, 0, 1, 1))[0].max() for image in images])
    assert 75 < np.count_nonzero(offsets) < 125
    assert 51 <= offsets[offsets > 0].min() < 58 and 146 < offsets.max() <= 153


def test_dumps_hold_the_defaults_and_validate_again():
    entries = ["hflip", {"name": "scale", "range": [0.8, 1.2], "p": 1}, {"name": "copy-move", "p": 0.1}]
    config = TrainingConfig(augment=[*entries, entries[2]])
    assert "hflip, scale 0.8 to 1.2 (p 1), copy-move 0.05 to 0.8 (p 0.1)" in config.format_summary()
    assert config.model_dump()["augment"][2] == entries[2] | {
        "range": [0.05, 0.8],
        "shape": "rectangle",
        "mark": "target",
    }
    assert TrainingConfig.model_validate(json.loads(config.model_dump_json())) == config
    assert not config.has_padding and TrainingConfig(augment={"name": "rotation"}).has_padding


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{name: scal}", "unknown transform 'scal'; did you mean 'scale'"),
        ("{p: 1}", "'name' is missing"),
        ("{name: jpeg, rang: 3}", "unknown key 'rang'; did you mean 'range'"),
        ("{name: jpeg, p: 20}", "train.augment.1.p: should be less than or equal to 1"),
        ("{name: blur, range: [3, 8]}", "range [3, 8]: blur takes an odd kernel size"),
        ("{name: jpeg, range: [90, 70]}", "write the lower level first"),
        ("{name: hflip, range: 1}", "'range' does not apply to hflip"),
        ("{name: splicing, mark: both}", "'mark' does not apply to splicing"),
        ("copy-move", "write 'copy-move' as a mapping"),
        ("{name: absent.py}", "absent.py: "),
        ("{name: mine.py, shif: 2}", "mine.py has no option 'shif'; did you mean 'shift'"),
        ("{name: detectors/tiny.py}", "must define 'def transform(image, mask, rng)'"),
    ],
)
def test_invalid_entries_are_refused_with_their_location(project, entry, message):
    Path("mine.py").write_text(CUSTOM_SOURCE)
    Path("child.yaml").write_text(f"extends: study.yaml\ntrain:\n  augment:\n    - hflip\n    - {entry}\n")
    with pytest.raises(HarnessError, match=r"^child\.yaml:5:") as error:
        make_plan("child.yaml")
    assert message in str(error.value)


def test_custom_transform_runs_the_source_that_was_hashed(tmp_path):
    (path := tmp_path / "mine.py").write_text(CUSTOM_SOURCE)
    config = pickle.loads(pickle.dumps(TrainingConfig(augment={"name": str(path), "p": 1, "shift": 3})))
    path.unlink()
    dump = config.model_dump()
    assert dump["augment"] == [{"name": "mine.py", "p": 1, "shift": 3, "digest": config.augment[0].digest}]
    assert "mine.py (p 1, shift 3)" in TrainingConfig.model_validate(dump).format_summary()
    image = LazyImage.from_arrays(original := IMAGE.copy(), LABELS)
    pixels, labels = apply_transforms(image, config.augment, np.random.default_rng(0), None).read_all()
    assert np.array_equal(pixels[..., 1:], IMAGE[3:, :, 1:]) and not np.ptp(pixels[..., 0])
    assert np.array_equal(labels, LABELS[3:]) and np.array_equal(original, IMAGE)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("image", "returned ndarray; expected (image, mask)"),
        ("image / 255, mask", "returned a float64 image"),
        ("image[1:], mask", "a mask of shape (75, 102); expected its image's (74, 102)"),
        ("image, mask * 255", "mask with values from 0 to 255"),
        ("image, mask * 2", "mask with values from 0 to 2"),
        ("1 / 0", "mine.py:2: ZeroDivisionError"),
    ],
)
def test_invalid_custom_result_names_the_file(working_directory, result, message):
    Path("mine.py").write_text(f"def transform(image, mask, rng):\n    return {result}\n")
    with pytest.raises(HarnessError, match=r"^mine\.py") as error:
        transform_image({"name": "mine.py"})
    assert message in str(error.value)


def test_preview_draws_samples_beside_their_masks(project, harness):
    arguments = ["data", "preview", "study.yaml", "--set", "size=20", "--set", "train.preprocess=pad"]
    assert "runs/galleries/study-preview.png" in harness(*arguments, "--count", "14").stdout  # over an epoch
    grid = np.asarray(Image.open("runs/galleries/study-preview.png"))
    assert grid.shape == (5 * 24 + 4, 6 * 24 + 4, 3)
    image, mask = grid[4:24, 4:24], grid[4:24, 28:48, 0]
    assert (mask[16:] == 128).all() and not image[16:].any()
    assert image[mask == 255].min() >= 90 and image[mask == 0].max() < 160
    assert "did you mean 'main'" in harness(*arguments, "--stage", "mian", status=2).output
    assert "ends in .png" in harness(*arguments, "--out", "study.yaml", status=2).output


def test_preview_skips_rows_that_are_not_trained(project, harness):
    rows = "detectors=[{name: tiny, label: frozen, checkpoint: absent.pt}, tiny]"
    arguments = ["data", "preview", "study.yaml", "--count", "1", "--set", rows]
    assert "frozen" not in harness(*arguments).stdout
    assert "frozen trains nothing" in harness(*arguments, "--detector", "frozen", status=2).output
    stages = "stages.main={train_on: [], test_on: mine}"
    assert "study trains nothing" in harness(*arguments, "--set", stages, status=2).output
