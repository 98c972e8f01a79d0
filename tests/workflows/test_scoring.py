import csv
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from harness import HarnessError
from harness.data.image_io import read_image, resize_image
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data
from harness.workflows.scoring.api import score
from harness.workflows.scoring.ground_truth import list_mask_names, match_maps
from tests.support import add_detector, replace_in_file, save_image

REFERENCES = {
    "f1": metrics.f1_score,
    "iou": metrics.jaccard_score,
    "tpr": metrics.recall_score,
    "fpr": lambda ground_truth, flagged: 1 - metrics.recall_score(~ground_truth, ~flagged),
    "mcc": metrics.matthews_corrcoef,
}
LEFT = np.arange(48).reshape(6, 8) % 8 < 3


def create_noisy_maps(count, seed=0):
    """Return `count` 8-bit maps of different sizes and brightnesses, and their masks."""
    rng = np.random.default_rng(seed)
    masks = [rng.random((12 + index, 17)) < 0.3 for index in range(count)]
    maps = [rng.integers(0, 120, mask.shape) + 45 * mask + rng.integers(0, 90) for mask in masks]
    return [values.astype(np.uint8) for values in maps], masks


def write_pairs(maps, masks, prefix=""):
    for index, (values, mask) in enumerate(zip(maps, masks, strict=True)):
        save_image(f"{prefix}maps/{index}.png", values)
        save_image(f"{prefix}masks/{index}_gt.png", mask)


def get_row(rows, metric="f1", average="image", threshold="fixed", **filters):
    rows = rows if isinstance(rows, list) else json.loads(rows.to_json(orient="records", double_precision=15))
    expected = {"metric": metric, "average": average, "threshold": threshold, **filters}
    (matched,) = (row for row in rows if expected.items() <= row.items())
    return matched


def get_value(*arguments, **filters):
    return get_row(*arguments, **filters)["value"]


def compute_f1_curves(maps, masks):
    """Return F1 with shape (images, thresholds), comparing integers: v/255 > k/100."""
    flagged = [[100 * values.astype(int) > 255 * k for k in range(1, 100)] for values in maps]
    pairs = zip(flagged, masks, strict=True)
    return np.array(
        [
            [2 * (values & mask).sum() / (values.sum() + mask.sum()) for values in predictions]
            for predictions, mask in pairs
        ]
    )


@pytest.fixture
def run_score(harness):
    def run_command(*arguments, ground_truth=("--masks", "masks")):
        return json.loads(harness("score", "maps", *ground_truth, "--json", *arguments).stdout)

    return run_command


@pytest.fixture
def get_error(harness):
    return lambda *arguments: harness("score", "maps", "--masks", "masks", *arguments, status=2).stderr


def test_scores_agree_with_scikit_learn(run_score):
    maps, masks = create_noisy_maps(11)
    write_pairs(maps, masks)
    Path("maps/_list.txt").write_text("stray")
    rows = run_score("--threshold", "0.4")["scores"]
    pairs = [(mask.ravel(), values.ravel()) for mask, values in zip(masks, maps, strict=True)]
    ground_truth, pooled = map(np.concatenate, zip(*pairs, strict=True))
    for rule, level in (("fixed", 127), ("validation", 102)):
        for metric, reference in REFERENCES.items():
            mean = np.mean([reference(mask, values > level) for mask, values in pairs])
            assert get_value(rows, metric, "image", rule) == pytest.approx(mean)
            assert get_value(rows, metric, "pooled", rule) == pytest.approx(
                reference(ground_truth, pooled > level)
            )
    for metric, reference in (("auc", metrics.roc_auc_score), ("ap", metrics.average_precision_score)):
        assert get_value(rows, metric, threshold=None) == pytest.approx(
            np.mean([reference(*pair) for pair in pairs])
        )
    curves = compute_f1_curves(maps, masks)
    assert get_value(rows, threshold="best") == pytest.approx(curves.mean(axis=0).max())
    assert get_value(rows, threshold="best-per-image") == pytest.approx(curves.max(axis=1).mean())
    assert {row["threshold"] for row in rows if row["oracle"]} == {"best", "best-per-image"}


def test_validation_rule_requires_disjoint_images(run_score, get_error):
    test, (maps, masks) = create_noisy_maps(4), create_noisy_maps(3, seed=1)
    validation = [values // 2 for values in maps], masks
    write_pairs(*test)
    write_pairs(*validation, prefix="val-")
    report = run_score()
    assert "validation" not in {values["threshold"] for values in report["scores"]}
    assert "--validation-maps" in report["notes"][-1]
    save_image("val-maps/blank.png", np.full((6, 8), 90, np.uint8))
    save_image("val-masks/blank.png", np.zeros((6, 8), bool))
    rows = run_score("--validation-maps", "val-maps", "--validation-masks", "val-masks")["scores"]
    chosen = compute_f1_curves(*validation).mean(axis=0).argmax()
    assert (
        get_row(rows, threshold="validation")["cut"]
        == (chosen + 1) / 100
        != get_row(rows, threshold="best")["cut"]
    )
    assert get_value(rows, threshold="validation") == pytest.approx(
        compute_f1_curves(*test)[:, chosen].mean()
    )
    assert "oracle" in get_error("--validation-maps", "maps", "--validation-masks", "masks")


def test_threshold_option_is_excluded_from_the_sweep():
    frame = score([np.where(LEFT, 0.006, 0.002)], masks=[LEFT], threshold=0.004)
    assert (get_value(frame, threshold="validation"), get_value(frame, threshold="best")) == (1, 0)


def _to_16_bit(levels):
    return levels.astype(np.uint16) * 257


FORMATS = {
    "8-bit": lambda levels: save_image("maps/a.png", levels),
    "rgb": lambda levels: save_image("maps/a.bmp", np.dstack([levels] * 3)),
    "rgba": lambda levels: save_image("maps/a.png", Image.fromarray(levels).convert("RGBA")),
    "palette": lambda levels: save_image("maps/a.gif", levels),
    "16-bit": lambda levels: save_image("maps/a.png", _to_16_bit(levels)),
    "16-bit big-endian": lambda levels: save_image("maps/a.TIF", _to_16_bit(levels).astype(">u2")),
    "16-bit pgm": lambda levels: save_image("maps/a.pgm", _to_16_bit(levels)),
    "float tiff": lambda levels: save_image("maps/a.tiff", (levels / 255).astype(np.float32)),
    "uint8": lambda levels: np.save("maps/a.npy", levels[..., None]),
    "uint16": lambda levels: np.save("maps/a.npy", _to_16_bit(levels)[None, None]),
    "float64": lambda levels: np.save("maps/a.jpg.npy", levels[None] / 255),
    "npz": lambda levels: np.savez("maps/a.jpg.npz", anything=levels / 255),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_has_one_scale_and_a_tie_is_not_flagged(run_score, kind):
    save_image("masks/a_mask.png", LEFT)
    Path("maps").mkdir()
    FORMATS[kind](np.where(LEFT, 52, 51).astype(np.uint8))
    best = get_row(run_score()["scores"], threshold="best")
    assert (best["value"], best["cut"]) == (1, 0.2)


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_maps_keep_their_precision(run_score, channels):
    save_image("masks/a.png", LEFT)
    Path("maps").mkdir()
    cv2.imwrite("maps/a.png", np.dstack([(13107 + LEFT).astype(np.uint16)] * channels))
    best = get_row(run_score()["scores"], threshold="best")
    assert (best["value"], best["cut"]) == (1, 0.2)


def test_low_range_maps_are_not_rescaled_and_require_scale(run_score, get_error):
    write_pairs([LEFT.astype(np.uint8)], [LEFT])
    assert "--scale 1" in get_error()
    assert get_value(run_score("--scale", "1")["scores"]) == 1
    assert get_value(run_score("--scale", "255")["scores"]) == 0
    write_pairs([LEFT.astype(np.uint8), LEFT * np.uint8(200)], [LEFT, LEFT])
    rows = run_score()["scores"]
    assert (get_value(rows), get_value(rows, "auc", threshold=None)) == (0.5, 1)
    with pytest.raises(HarnessError, match="is ambiguous"):
        score([LEFT * np.uint16(255)], masks=[LEFT])


def test_constant_and_inverted_maps_and_a_full_mask():
    blank = score([np.zeros(LEFT.shape, np.uint8)], masks=[LEFT])
    assert get_value(blank, "auc", threshold=None) == 0.5 and get_row(blank)["collapsed"]
    inverted = score([~LEFT], masks=[LEFT])
    assert get_value(inverted) == get_value(inverted, "auc", threshold=None) == 0
    assert "inverted" in inverted.attrs["notes"][-1]
    auc = get_row(score([LEFT, LEFT], masks=[LEFT, LEFT | True]), "auc", threshold=None)
    assert (auc["value"], auc["left_out"]) == (1, 1)


def test_all_invalid_files_are_reported_together(get_error):
    grey = LEFT * np.uint8(200)
    images = {
        "heat": (np.dstack([grey, grey, 255 - grey]), "in colour"),
        "overlay": (np.dstack([grey] * 4), "transparent"),
        "small": (grey[:3], "is 8×3, but its mask is 8×6"),
        "turned": (grey.T, "on its side"),
    }
    arrays = {
        "nan": (np.where(LEFT, np.nan, 0), "NaN"),
        "logit": (LEFT - 0.5, "--logits"),
        "wide": (LEFT * 255, "--scale"),
        "classes": (np.stack([LEFT, ~LEFT]), "(2, 6, 8)"),
        "pickle": (np.array([{}]), "cannot be read"),
    }
    messages = {name: expected for name, (_, expected) in (images | arrays).items()}
    messages |= {"several": "--key", "cut": "cannot be read", "empty": "is empty", "absent": "has no map"}
    for name in messages:
        save_image(f"masks/{name}.png", LEFT)
    for name, (pixels, _) in images.items():
        save_image(f"maps/{name}.png", pixels)
    for name, (array, _) in arrays.items():
        np.save(f"maps/{name}.npy", array)
    np.savez("maps/several.npz", map=LEFT, conf=LEFT)
    Path("maps/cut.npz").write_bytes(Path("maps/several.npz").read_bytes()[:90])
    Path("maps/empty.png").touch()
    Path("masks/nan.png").write_text("not an image")
    message = get_error()
    for name, expected in messages.items():
        assert re.search(rf"{name}\.\w+: .*{re.escape(expected)}", message), name
    assert "nan.png: is not an image" in message


def test_key_logits_and_resizing(run_score, get_error):
    save_image("masks/a.png", LEFT.repeat(2, 0).repeat(2, 1))
    Path("maps").mkdir()
    np.savez("maps/a.npz", map=np.where(LEFT, np.log(3), -np.log(3)), conf=LEFT)
    assert "did you mean 'map'" in get_error("--key", "mapp")
    report = run_score("--key", "map", "--logits", "--resize", "--threshold", "0.7")
    # Bilinear doubling leaves the last of the six forged columns at 0.625.
    assert get_value(report["scores"], "tpr", threshold="validation") == pytest.approx(5 / 6)
    assert (get_value(report["scores"]), report["resized"]) == (1, 1)


@pytest.mark.parametrize(
    ("maps", "masks", "pairs"),
    [
        ("1 2 10", "10_gt 1_gt 2-mask", {"1": "1_gt", "2": "2-mask", "10": "10_gt"}),
        (
            "a.jpg b_pred c.jpg_pred_mask",
            "a b.jpg c_gt",
            {"a.jpg": "a", "b_pred": "b.jpg", "c.jpg_pred_mask": "c_gt"},
        ),
        ("a a_map", "a_gt a_map_gt", {"a": "a_gt", "a_map": "a_map_gt"}),
        ("x/a y/a", "y/a_gt x/a_gt", {"x/a": "x/a_gt", "y/a": "y/a_gt"}),
        ("out/a b", "a x/b", {"out/a": "a", "b": "x/b"}),
        ("x/a", "x/b y/a", {}),
        ("a", "x/a y/a", {}),
        ("a", "a_gt a_mask", {}),
        ("a_mask a_pred", "a_mask", {}),
    ],
)
def test_only_unambiguous_names_match(maps, masks, pairs):
    matches = match_maps(
        {Path(name): name for name in maps.split()},
        {Path(name): list_mask_names(name) for name in masks.split()},
    )
    assert {path.as_posix(): mask.as_posix() for mask, path in matches.maps.items()} == pairs


def test_missing_maps_require_partial(run_score, get_error):
    write_pairs(*create_noisy_maps(3))
    Path("maps/1.png").rename("maps/other.png")
    assert "1_gt.png: has no map" in get_error()
    report = run_score("--partial")
    assert (report["forged"], report["missing"]) == (2, 1)
    assert "1 of 3" in report["notes"][0] and "other.png" in report["notes"][1]


def test_pattern_selects_the_maps(run_score, get_error):
    save_image("masks/a.png", LEFT)
    save_image("maps/Out_a.png", LEFT)
    assert "--pattern" in get_error()
    save_image("maps/a.png", ~LEFT)
    save_image("maps/a_pred.png", ~LEFT)
    assert "several maps" in get_error()
    assert get_value(run_score("--pattern", "out_*.png")["scores"]) == 1


def test_masks_may_be_inside_the_map_directory(run_score):
    save_image("maps/a_gt.png", LEFT)
    save_image("maps/a.png", ~LEFT)
    assert get_value(run_score(ground_truth=("--masks", "maps"))["scores"]) == 0
    Path("maps/truth").mkdir()
    Path("maps/a_gt.png").rename("maps/truth/a.png")
    assert get_value(run_score(ground_truth=("--masks", "maps/truth"))["scores"]) == 0


def test_empty_masks_affect_only_image_level_metrics():
    maps, masks = create_noisy_maps(7)
    masks[4:] = [np.zeros_like(array) for array in masks[4:]]
    frame = score(maps, masks=masks)
    assert get_value(frame) == get_value(score(maps[:4], masks=masks[:4]))
    assert get_value(frame, "false-alarm") == pytest.approx(
        np.mean([(array > 127).mean() for array in maps[4:]])
    )
    auc = metrics.roc_auc_score([array.any() for array in masks], [array.max() for array in maps])
    assert get_value(frame, "image-auc", threshold=None) == pytest.approx(auc)


def test_a_card_pairs_by_file_name_and_joins_its_masks(run_score, harness):
    for name in ("1", "2"):
        save_image(f"data/coverage/image/{name}t.tif", LEFT * np.uint8(name))
        save_image(f"data/coverage/image/{name}.tif", ~LEFT * np.uint8(name))
        save_image(f"data/coverage/mask/{name}forged.tif", LEFT)
        save_image(f"data/coverage/mask/{name}copy.tif", LEFT[:, ::-1])
        save_image(f"maps/{name}t.tif.png", LEFT)
    ground_truth = ("--dataset", "coverage")
    report = run_score(ground_truth=ground_truth)
    assert (get_value(report["scores"], "tpr"), report["authentic"]) == (0.5, 0)
    save_image("maps/1.png", ~LEFT)
    assert "2.tif: has no map" in harness("score", "maps", *ground_truth, status=2).stderr
    save_image("maps/2.png", LEFT & False)
    assert get_value(run_score(ground_truth=ground_truth)["scores"], "false-alarm") == 5 / 16


def test_intervals_resample_source_groups(run_score):
    write_pairs([LEFT if index < 6 else ~LEFT for index in range(12)], [LEFT] * 12)
    lines = [
        f"{save_image(f'{index}.png', LEFT * np.uint8(index))},masks/{index}_gt.png,{index // 4}"
        for index in range(12)
    ]
    Path("pairs.csv").write_text("\n".join(["image,mask,source", *lines]))
    low, high = get_row(run_score()["scores"])["interval"]
    assert 0.1 < low < 0.3 and 0.7 < high < 0.9  # 6 of 12, plus or minus 2.2 standard errors
    assert get_row(run_score(ground_truth=("--dataset", "pairs.csv"))["scores"])["interval"] == [0, 1]


def test_api_matches_command_output(run_score, harness):
    maps, masks = create_noisy_maps(3)
    write_pairs(maps, masks)
    printed = run_score()["scores"]
    for frame in (score("maps", masks=Path("masks")), score(maps, masks=[mask * 255 for mask in masks])):
        assert frame["value"].tolist() == [entry["value"] for entry in printed]
    lines = harness("score", "maps", "--masks", "masks").stdout.splitlines()
    (line,) = (entry for entry in lines if re.match(r"pooled +best \*", entry))
    assert f"{get_value(printed, 'f1', 'pooled', 'best'):.4f}" in line


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "one of --masks"),
        ({"masks": [LEFT, LEFT]}, "1 maps and 2 masks"),
        ({"masks": [LEFT * 0.5]}, r"masks\[0\]: must hold"),
        ({"masks": [LEFT & False]}, "marks anything"),
        ({"masks": "masks"}, "both as directories"),
        ({"dataset": "coverage"}, "no names"),
        ({"masks": [LEFT], "threshold": 128}, "a probability"),
        ({"masks": [LEFT], "label": "Mine"}, "requires --protocol"),
        ({"masks": [LEFT], "validation_maps": [LEFT]}, "require each other"),
        ({"masks": [LEFT], "logits": True}, "logits are floats"),
    ],
)
def test_invalid_requests_are_rejected(arguments, expected):
    with pytest.raises(HarnessError, match=expected):
        score([LEFT], **arguments)


def test_peak_memory_is_bounded(working_directory):
    mask = np.tri(512, dtype=bool)
    write_pairs([mask] * 64, [mask] * 64)
    score([LEFT], masks=[LEFT])  # imports
    tracemalloc.start()
    score("maps", masks="masks")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 * mask.size * 4


def run_tool(harness, *arguments, output_directory="maps"):
    """Simulate an external tool whose map is the red channel. Return the rows of the image list."""
    listed = harness("score", "--protocol", "study.yaml", *(arguments or ["--list-images"])).stdout
    rows = list(csv.DictReader(listed.splitlines()))
    for row in rows:
        save_image(Path(output_directory, row["map"]), read_image(Path(row["image"]))[..., 0])
    return rows


PROTOCOL_ARGUMENTS = ("--protocol", "study.yaml", "--label", "Their tool")


def read_leaderboard():
    return json.loads(Path("leaderboards/study.json").read_text())


@pytest.mark.parametrize("resolution", ["size", "original"])
def test_external_maps_match_the_scores_of_the_same_detector(run, harness, run_score, resolution):
    # Off the grid of thresholds, where the round trip through logits could tip a tie.
    add_detector("red", "torch.logit(images[:, :1] * 255 / 256.3)")
    replace_in_file("study.yaml", "[tiny]", f"[red]\nscore: {{resolution: {resolution}}}")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [mine], attacks: [noise 20]")
    internal = [row for row in run().record["scores"] if not row["floor"]]
    assert len(run_tool(harness, "--export-images", "exported")) == 4 + 8 + 8
    external = run_score("--scale", "256.3", ground_truth=PROTOCOL_ARGUMENTS)["scores"]
    keys = ("attack", "metric", "average", "threshold", "cut", "images", "interval")
    assert [[row[key] for key in keys] for row in external] == [
        [row[key] for key in keys] for row in internal
    ]
    assert [row["value"] for row in external] == pytest.approx([row["value"] for row in internal])
    assert [
        row for row in read_leaderboard()["scores"] if row["detector"] == internal[0]["detector"]
    ] == internal
    assert "Their tool" in Path("leaderboards/study.md").read_text()
    assert "another --label" in harness("score", "maps", *PROTOCOL_ARGUMENTS[:3], " red", status=2).stderr


def test_exported_attacks_match_the_cached_inputs(project, harness):
    replace_in_file("study.yaml", "size: 16", "size: 24")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [mine], attacks: [jpeg 70 + noise 20]")
    run_tool(harness, "--export-images", "exported")
    stage = prepare_data(make_plan("study.yaml"), Path()).stages["main"]
    for item in stage.evaluation_subsets["mine", "jpeg 70 + noise 20"]:
        image = read_image(Path("exported/attacks/jpeg-70-noise-20/mine", item.sample.image.name))
        assert (resize_image(image, 24).transpose(2, 0, 1) == item.cache.images[item.row]).all()


def test_protocol_requires_complete_subsets_and_resizes_maps(project, harness, run_score):
    replace_in_file("study.yaml", "size: 16", "size: 24")
    rows = run_tool(harness)
    for entry in rows:
        Path("maps", entry["map"]).rename(Path("maps", Path(entry["map"]).name))
    Path("maps/mine").rmdir()
    report = run_score(ground_truth=PROTOCOL_ARGUMENTS)
    assert "12 of 12 maps were resized (bilinear) to 24×24" in report["notes"][0]
    assert get_row(report["scores"], threshold="validation")["images"] == 8
    first, *others = (Path("maps", Path(row["map"]).name) for row in rows if row["part"] == "validation")
    first.unlink()
    assert f"{first.name}: has no map" in harness("score", "maps", *PROTOCOL_ARGUMENTS, status=2).stderr
    for entry in others:
        entry.unlink()
    assert "the validation rule is absent" in harness("score", "maps", *PROTOCOL_ARGUMENTS).stdout
    assert "validation" not in {
        row["threshold"] for row in read_leaderboard()["scores"] if row["detector"] == "Their tool"
    }
    assert (
        "another --label"
        in harness("score", "maps", *PROTOCOL_ARGUMENTS[:3], "Flag everything", status=2).stderr
    )
    assert (
        "omit --threshold"
        in harness("score", "maps", *PROTOCOL_ARGUMENTS, "--threshold", "0", status=2).stderr
    )


def test_datasets_with_equal_file_names_require_subdirectories(project, harness, run_score):
    for index, mask in enumerate([LEFT, ~LEFT]):
        save_image(f"other/images/photo0_{index}.png", np.dstack([mask * np.uint8(200)] * 3))
        save_image(f"other/masks/photo0_{index}.png", mask)
    replace_in_file("study.yaml", "data:\n", "data:\n  other: {folder: other}\n")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [mine, other]")
    run_tool(harness)
    assert (
        get_value(
            run_score(ground_truth=PROTOCOL_ARGUMENTS)["scores"], "auc", threshold=None, dataset="other"
        )
        == 1
    )
    assert "subdirectories" in harness("score", "maps/other", *PROTOCOL_ARGUMENTS, status=2).stderr
    Path("maps/other").rename("elsewhere")
    report = run_score(ground_truth=PROTOCOL_ARGUMENTS)
    assert {row["dataset"] for row in report["scores"]} == {"mine"}
    assert "test images of other" in report["notes"][-1]


def test_stage_directory_overrides_the_maps(project, harness, run_score):
    stages = (
        "  tuned: {from: main, train_on: mine, test_on: [mine]}\n  again: {from: tuned, test_on: [mine]}\n"
    )
    Path("study.yaml").write_text(Path("study.yaml").read_text() + stages)
    for row in run_tool(harness):
        mask = Image.open(f"masks/{Path(row['image']).stem}_gt.png")
        save_image(Path("maps/stages/tuned", row["map"]), mask)
    rows = run_score(ground_truth=PROTOCOL_ARGUMENTS)["scores"]
    assert (
        get_value(rows, stage="main") < get_value(rows, stage="tuned") == get_value(rows, stage="again") == 1
    )
    Path("maps/stages/tuned").rename("maps/stages/tund")
    assert "did you mean 'tuned'" in harness("score", "maps", *PROTOCOL_ARGUMENTS, status=2).stderr


def test_the_command_imports_neither_torch_nor_pandas(project, harness):
    run_tool(harness)
    program = (
        "import sys; from harness.cli import main\n"
        f"protocol = {PROTOCOL_ARGUMENTS}\n"
        "for options in [('--masks', 'masks', '--partial'), ('--dataset', '.', '--partial'), protocol]:\n"
        "    assert not main(['score', 'maps', *options], standalone_mode=False)\n"
        "assert not {'torch', 'pandas'} & set(sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
