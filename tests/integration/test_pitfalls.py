"""Each kind of unusual or invalid file, through every command that reads it."""

import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from harness.data.image_io import InvalidFileError
from harness.data.masks import read_mask
from tests.data.test_decoding import create_palette_image
from tests.support import add_detector, get_score_row, list_job_directories, replace_in_file, save_image

IMAGE, MASK = Path("images/photo0_0.png"), Path("masks/photo0_0_gt.png")
COMMANDS = {
    "run": "run study.yaml --device cpu",
    "split": "data split study.yaml",
    "check": "data check images --masks masks",
    "audit": "data audit images --masks masks",
    "score-dataset": "score maps --dataset .",
    "score-protocol": "score maps --protocol study.yaml --label Theirs",
    "score-masks": "score maps --masks masks",
}


def read_pixels(path):
    return np.asarray(Image.open(path))


@pytest.fixture
def maps(project):
    for path in Path("images").iterdir():
        save_image(f"maps/{path.name}", read_pixels(path)[..., 0])


def create_three_level_mask():
    labels = np.zeros((96, 96), np.uint8)
    labels[8:40, 8:40], labels[50:90, 45:85] = 128, 255
    return labels


def save_blurred_labels():
    save_image(IMAGE, np.zeros((96, 96, 3), np.uint8))
    save_image(MASK, create_three_level_mask(), format="JPEG")


def invert_masks():
    for path in Path("masks").iterdir():
        save_image(path, ~read_pixels(path))


def replace_with_broken_link(path):
    path.unlink()
    path.symlink_to("gone.png")


DEFECTS = {
    "no mask": (MASK.unlink, ["photo0_0.png: has no mask"]),
    "two masks": (lambda: shutil.copy(MASK, "masks/photo0_0.png"), [MASK.name, "masks/photo0_0.png"]),
    "red and green": (
        lambda: save_image(
            MASK, np.where(read_pixels(MASK)[..., None], [0, 255, 0], [255, 0, 0]).astype(np.uint8)
        ),
        [MASK.name, "which colour is forged"],
    ),
    "another size": (lambda: save_image(MASK, read_pixels(MASK)[:, :15]), ["15×16", "16×16"]),
    "blurred labels": (save_blurred_labels, [MASK.name, "third value, near 128"]),
    "mostly white": (invert_masks, ["% white", "black"]),
    "empty mask": (lambda: MASK.write_bytes(b""), [f"{MASK.name}: is empty"]),
    "dangling mask": (lambda: replace_with_broken_link(MASK), [f"{MASK.name}: is a link to gone.png"]),
    "truncated image": (lambda: IMAGE.write_bytes(IMAGE.read_bytes()[:200]), [f"{IMAGE.name}: cannot be"]),
}
# `score --masks` reads no images, so it cannot detect these defects.
INAPPLICABLE = [("no mask", "score-masks"), ("truncated image", "score-masks")]


@pytest.mark.parametrize(
    ("defect", "command"), [case for case in product(DEFECTS, COMMANDS) if case not in INAPPLICABLE]
)
def test_every_command_reports_the_defect(harness, maps, defect, command):
    apply_defect, expected_fragments = DEFECTS[defect]
    apply_defect()
    output = harness(*COMMANDS[command].split(), status=2).output
    assert [fragment for fragment in expected_fragments if fragment not in output] == []
    assert not list(Path().glob("runs/jobs/*/*"))


def test_score_accepts_mostly_white_masks_with_explicit_colour(harness, maps):
    command = [*COMMANDS["score-masks"].split(), "--json"]
    clean = harness(*command).stdout
    invert_masks()
    assert harness(*command, "--forged", "black").stdout == clean
    assert harness(*command, "--forged", "white").stdout != clean


def test_score_reports_maps_without_a_mask(harness, maps):
    MASK.unlink()
    assert "1 maps fit no mask" in harness(*COMMANDS["score-masks"].split()).output


BLURS = {
    "jpeg 95": lambda image: save_image("m.jpg", image, quality=95),
    "jpeg 50": lambda image: save_image("m.jpg", image, quality=50),
    "smaller": lambda image: save_image("m.png", image.resize((61, 61), Image.Resampling.BILINEAR)),
    "larger": lambda image: save_image("m.png", image.resize((250, 250), Image.Resampling.LANCZOS)),
    "both": lambda image: save_image("m.jpg", image.resize((150, 150), Image.Resampling.BICUBIC), quality=75),
}


@pytest.mark.parametrize("blur", BLURS)
@pytest.mark.parametrize("labels", [(128, 255), (60, 255), (200, 255), (76, 150), (0, 128), (0, 115)])
def test_third_or_dim_value_is_detected_after_blur(working_directory, blur, labels):
    image = Image.fromarray(np.array([0, *labels], np.uint8)[create_three_level_mask() // 127])
    with pytest.raises(InvalidFileError, match=r"third value|brightest"):
        read_mask(BLURS[blur](image))


def test_two_shades_of_one_colour_are_rejected(working_directory):
    with pytest.raises(InvalidFileError, match="third value"):
        read_mask(save_image("m.png", create_three_level_mask()[..., None] * np.array([1, 0, 0], np.uint8)))


@pytest.mark.parametrize("blur", BLURS)
@pytest.mark.parametrize(("feather", "white"), [(0, 255), (0, 200), (2, 255), (6, 255), (12, 255)])
def test_soft_edges_and_thin_lines_are_accepted(working_directory, blur, feather, white):
    mask = np.zeros((96, 96), np.uint8)
    mask[10:70, 10:70] = mask[85:87] = white
    path = BLURS[blur](Image.fromarray(mask).filter(ImageFilter.GaussianBlur(feather)))
    assert (read_mask(path) == (read_pixels(path) > 127)).all()


def rotate_with_exif(array):
    exif = Image.Exif()
    exif[0x0112] = 6
    return np.rot90(array), {"exif": exif}


IMAGE_ENCODINGS = [
    (".JPG", lambda array: (array, {"format": "PNG"})),
    (".tiff", lambda array: (Image.fromarray(array).convert("CMYK"), {})),
    (".bmp", lambda array: (array[..., 0], {})),
    (".webp", lambda array: (array, {"lossless": True})),
    (".png", lambda array: (np.dstack([array, array[..., 0]]), {})),
    (".png", lambda array: (array[..., 0].astype(np.uint16) * 257, {})),
    (".png", rotate_with_exif),
]
MASK_ENCODINGS = [
    (".png", lambda array: (array.astype(np.uint8), {})),
    (".png", lambda array: (array, {})),
    (".png", lambda array: (create_palette_image([255, 255, 255, 0, 0, 0], ~array), {})),
    (".png", lambda array: (Image.fromarray(array).convert("RGBA"), {})),
    (".tif", lambda array: (array.astype(np.uint16) * 65535, {})),
    (".jpeg", lambda array: (array.astype(np.uint8) * 255, {"quality": 95})),
]


def test_commands_give_equal_results_for_every_encoding(harness, run, working_directory):
    rng = np.random.default_rng(0)
    pairs = [(rng.integers(0, 160, (48, 64), np.uint8), np.zeros((48, 64), bool)) for _ in range(12)]
    for index, (grey, mask) in enumerate(pairs):
        mask[index : 20 + index, 5 : 30 + index] = True
        grey[mask] += 60
    replace_in_file("study.yaml", "train: 12, val: 4, test: 8", "train: 3, val: 2, test: 7")
    add_detector("bright", "images[:, :1] * 8 - 4")

    def run_commands(image_encodings, mask_encodings):
        for name in ("images", "masks", "maps", "made", "out", "runs", "leaderboards"):
            shutil.rmtree(name, ignore_errors=True)
        for index, (grey, mask) in enumerate(pairs):
            save_image(f"maps/photo{index}_été 1.png", grey)
            for stem, encodings, array in (
                (f"images/photo{index}_été 1", image_encodings, np.dstack([grey] * 3)),
                (f"masks/photo{index}_été 1_gt", mask_encodings, mask),
            ):
                suffix, encode = encodings[index % len(encodings)]
                image, options = encode(array)
                save_image(stem + suffix, image, **options)
        outputs = {"run": [row["value"] for row in run("--detector", "bright").record["scores"]]}
        for name in ("check", "audit", "score-masks", "score-dataset"):
            outputs[name] = json.loads(harness(*COMMANDS[name].split(), "--json").stdout)
        harness("predict", str(list_job_directories()[0]), "images", "--out", "out", "--device", "cpu")
        outputs["predict"] = [read_pixels(path).tobytes() for path in sorted(Path("out/maps").iterdir())]
        harness("data", "make", "made", "--photos=images", "--count=12", "--size=32", "--kinds=copy-move")
        outputs["make"] = sorted(read_pixels(path).tobytes() for path in Path("made").rglob("*.png"))
        return outputs

    reference = [(".png", lambda array: (array, {}))]
    expected, outputs = run_commands(reference, reference), run_commands(IMAGE_ENCODINGS, MASK_ENCODINGS)
    assert (len(expected["predict"]), len(expected["make"])) == (12, 24)
    assert [name for name in expected if outputs[name] != expected[name]] == []


def test_degenerate_maps_and_a_full_mask_in_a_run(run):
    for path in Path("images").iterdir():
        mask = read_pixels(f"masks/{path.stem}_gt.png")
        save_image(path, np.where(mask, 200 + read_pixels(path)[..., 0] // 8, read_pixels(path)[..., 0] // 8))
    shutil.copytree("images", "full/images")
    shutil.copytree("masks", "full/masks")
    save_image(f"full/{MASK}", np.ones((16, 16), bool))
    save_image(f"full/{IMAGE}", np.full((16, 16), 250, np.uint8))
    for directory in ("images", "masks"):  # other pixels, so that no training image is dropped for them
        for path in Path("full", directory).iterdir():
            save_image(path, np.pad(read_pixels(path), 1, "edge"))
    add_detector("inverted", "4 - images[:, :1] * 8")
    add_detector("constant", "images[:, :1] * 0 - 3")
    record = run(
        *("--set", "detectors=[inverted, constant]", "--set", "data.full.folder=full"),
        *("--set", "stages.main.test_on=[mine, full]"),
    ).record
    assert get_score_row(record, "inverted", threshold="fixed", dataset="mine")["value"] == 0
    auc = get_score_row(record, "constant", "auc", threshold=None, dataset="full")
    assert (auc["value"], auc["images"], auc["left_out"]) == (0.5, 23, 1)
    assert "collapsed" in next(Path().rglob("study*.md")).read_text().lower()


def test_predict_reports_detector_and_image_of_nan_output(run, harness):
    add_detector("fragile", "images[:, :1] / images.amax()")
    run("--detector", "fragile")
    save_image("black.png", np.zeros((16, 16), np.uint8))
    message = harness("predict", "fragile", "black.png", "--device", "cpu", status=2).stderr
    assert "black.png: the output of fragile contains NaN" in message
