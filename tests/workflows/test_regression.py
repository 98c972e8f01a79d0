"""`harness check` passes when nothing changed, and fails on each injected fault."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from harness.artifacts.record import read_record
from harness.config.runtime import RuntimeConfig
from harness.data import splits as split
from harness.data.loader import BatchLoader
from harness.metrics import confusion as counts
from harness.runner.execution import execute_plan
from harness.runner.plan import make_plan
from harness.workflows import publishing as publish
from tests.support import add_detector, get_score_row, list_job_directories, replace_in_file, save_image

RECORD, PAGE = Path("leaderboards/study.json"), Path("leaderboards/study.md")
TWO_TERMS = """
    def loss(self, images, masks):
        logits = self(images)
        return nn.functional.binary_cross_entropy_with_logits(logits, masks) + 1e-3 * logits.square().mean()
"""


@pytest.fixture
def check(harness, project, monkeypatch):
    """Check the project's protocol. The result is the JSON, with its findings by status, part and subject."""
    monkeypatch.setattr(
        publish, "write_plots", lambda record, directory: None
    )  # they take longer than training
    monkeypatch.setattr("harness.workflows.regression.pages.list_plots", lambda record: [])

    def run_check(*arguments, status=0):
        result = harness("check", "study.yaml", "--json", "--device", "cpu", *arguments, status=status)
        if status == 2:
            return result.stderr
        report = json.loads(result.stdout)
        for expected_status in ("passed", "failed", "skipped"):
            findings = [finding for finding in report["findings"] if finding["status"] == expected_status]
            report[expected_status] = {(finding["part"], finding["subject"]): finding for finding in findings}
        return report

    return run_check


@pytest.fixture
def recorded(check):
    with Path("detectors/tiny.py").open("a") as file:
        file.write(TWO_TERMS)
    check("--update")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def edit_record(change):
    """Apply `change` to the stored record, and regenerate its pages."""
    record = json.loads(RECORD.read_bytes())
    change(record)
    RECORD.write_text(json.dumps(record))
    publish.write_page(RECORD)


@pytest.mark.parametrize("depth", ["weights", "train"])
def test_passes_and_changes_nothing_when_nothing_changed(check, recorded, depth):
    before = read_all_files()
    report = check("--depth", depth)
    assert not report["skipped"]
    assert {("pages", str(PAGE)), ("fingerprint", "tiny"), ("scores", "tiny")} <= report["passed"].keys()
    assert read_all_files() == before


def test_inverted_masks_fail_though_every_job_is_cached(check, recorded, monkeypatch):
    def invert_masks(self, pixels, original=BatchLoader._to_float_batch):
        batch = original(self, pixels)
        return batch._replace(masks=1 - batch.masks)

    monkeypatch.setattr(BatchLoader, "_to_float_batch", invert_masks)
    failed = check(status=1)["failed"]
    assert failed.keys() == {("scores", "tiny"), ("fingerprint", "tiny")}
    (difference,) = (
        difference
        for difference in failed["scores", "tiny"]["moved"]
        if difference["what"] == "main/mine auc image"
    )
    assert difference["old"] > 0.8 > 0.2 > difference["new"]
    assert (difference["difference"], difference["tolerance"]) == (
        difference["new"] - difference["old"],
        0.05,
    )


@pytest.mark.parametrize("depth", ["weights", "train"])
def test_small_loss_change_fails_only_fingerprint(check, recorded, depth):
    replace_in_file("detectors/tiny.py", " + 1e-3 * logits.square().mean()", "")
    assert check("--depth", depth, status=1)["failed"].keys() == {("fingerprint", "tiny")}


def test_a_changed_split_fails_before_any_training(check, recorded, monkeypatch):
    monkeypatch.setattr(
        split, "hash_json", lambda *parts, original=split.hash_json: original("other", *parts)
    )
    report = check(status=1)
    assert report["failed"]["data", "mine"]["note"] == "the split has changed"
    assert report["skipped"].keys() == {("scores", "all rows")}


def test_changed_mask_and_training_config_fail(check, recorded):
    save_image("masks/photo0_0_gt.png", np.eye(16, dtype=bool))
    replace_in_file("study.yaml", "epochs: 3", "epochs: 4")
    failed = check(status=1)["failed"]
    assert [difference["what"] for difference in failed["data", "mine"]["moved"]] == ["contents"]
    assert [(difference["old"], difference["new"]) for difference in failed["settings", "tiny"]["moved"]] == [
        (3, 4)
    ]
    assert "its settings hash is" in check("--update", "--detector", "tiny", status=2)
    check("--update")
    assert read_record(RECORD).jobs[0].epochs == 4


@pytest.mark.parametrize("depth", ["weights", "train"])
def test_inclusive_threshold_fails_despite_wide_tolerance(check, monkeypatch, depth):
    add_detector("tied", "(images.mean(1, keepdim=True) > 0.5).float() - 1")  # the bright part is at 0.5
    replace_in_file("study.yaml", "[tiny]", "[tied]\ntolerance: {scores: {f1: 0.99}}")
    check("--update")

    def count_inclusively(prediction, cuts, original=counts._count_prediction):
        return original(prediction, np.nextafter(cuts, np.float32(0)))

    monkeypatch.setattr(counts, "_count_prediction", count_inclusively)
    differences = check("--depth", depth, status=1)["failed"]["scores", "tied"]["moved"]
    (difference,) = (
        difference for difference in differences if difference["what"] == "main/mine f1 image fixed"
    )
    assert difference["old"] == 0 and difference["new"] > 0.5


def test_edited_page_fails_at_every_depth(check, recorded, harness):
    cell = f"{get_score_row(read_record(RECORD).to_dict(), 'tiny')['value']:.3f}"
    replace_in_file(PAGE, cell, "0.999")
    for depth in ("pages", "weights", "train"):
        assert check("--depth", depth, status=1)["failed"].keys() == {("pages", str(PAGE))}
    text = harness("check", status=1).stdout
    assert "0.999" in text and cell in text and "tolerance" in text
    harness("report")
    harness("check")
    for path in (PAGE.with_suffix(".csv"), publish.INDEX_PATH):
        path.unlink()
        assert ("pages", str(path)) in check("--depth", "pages", status=1)["failed"]


def test_edited_record_with_regenerated_page_fails(check, recorded):
    def create_shift(offset):
        return lambda record: (row := get_score_row(record, "tiny")).update(value=row["value"] + offset)

    edit_record(create_shift(-0.002))
    check("--depth", "pages")
    assert check("--depth", "weights", status=1)["failed"].keys() == {("scores", "tiny")}
    edit_record(create_shift(0.3))
    assert check("--depth", "pages", status=1)["failed"].keys() == {("record", str(RECORD))}


def test_missing_and_extra_rows_fail(check, recorded):
    edit_record(
        lambda record: record["scores"].remove(get_score_row(record, "tiny", "tpr", threshold="fixed"))
    )
    (difference,) = check(status=1)["failed"]["scores", "tiny"]["moved"]
    assert (difference["what"], difference["old"]) == ("main/mine tpr image fixed", "absent")
    replace_in_file("study.yaml", "[tiny]", "[{name: tiny, label: other}]")
    for depth in ("weights", "train"):
        assert check("--depth", depth, status=1)["failed"].keys() == {("scores", "tiny"), ("scores", "other")}


def test_a_failed_job_fails_and_is_never_published(check, recorded):
    replace_in_file("detectors/tiny.py", "1e-3 *", "float('nan') *")
    before = read_all_files()
    assert "diverged" in check("--update", status=1)["failed"]["jobs", "tiny"]["note"]
    assert read_all_files() == before


def test_update_publishes_and_stores_weights(check, recorded, run):
    (job_directory,) = list_job_directories()
    weights = (job_directory / "weights.safetensors").read_bytes()
    check("--update")
    assert [path.read_bytes() for path in Path("runs/replaced").rglob("*.safetensors")] == [weights]
    replace_in_file("detectors/tiny.py", "1e-3 *", "1e-1 *")
    assert "misstate" in check("--depth", "weights", "--update", status=2)
    assert ("fingerprint", "tiny") in check("--update")["failed"]
    check("--depth", "weights")
    assert "already trained" in run().stderr


def test_fingerprints_can_be_added_to_a_run_without_training(check, run):
    run()
    assert check("--depth", "weights")["skipped"].keys() == {("fingerprint", "tiny")}
    check("--depth", "weights", "--update")
    assert not check("--depth", "weights")["skipped"]
    shutil.rmtree("runs")
    assert "--depth train" in check("--depth", "weights", status=2)


def test_ad_hoc_rows_are_checked_or_reported_as_skipped(check, recorded, run):
    for name in ("bright", "gone"):
        add_detector(name, "images.mean(1, keepdim=True) - 0.5")
    run("--detector", "bright", "--detector", "gone")
    result = execute_plan(make_plan("study.yaml"), Path("data"), RuntimeConfig("cpu"))
    publish.publish_run(
        replace(result, external_scores={"Other tool": result.baseline_scores["Flag everything"]})
    )
    Path("detectors/gone.py").unlink()
    replace_in_file("detectors/bright.py", "0.5", "0.55")
    report = check(status=1)
    assert report["failed"].keys() == {("scores", "bright")}
    assert {("scores", "gone"), ("scores", "Other tool")} <= report["skipped"].keys()
    assert ("scores", "bright") in check("--detector", "tiny")["skipped"]
    assert "external tool" in check("--detector", "Other tool", status=2)


def test_junit_lists_differences_and_escapes_labels(check):
    replace_in_file("study.yaml", "[tiny]", '[{name: tiny, label: "a<b & \\x01"}]')
    check("--update")
    replace_in_file("detectors/tiny.py", "self.layers(images)", "-self.layers(images)")
    check("--depth", "weights", "--junit", "out/check.xml", status=1)
    (suite,) = ElementTree.parse("out/check.xml").getroot()
    failures = {case.get("classname"): case for case in suite if case.find("failure") is not None}
    assert failures.keys() == {"fingerprint", "scores"} and suite.get("failures") == "2"
    assert failures["scores"].get("name") == "a<b & \ufffd"
    assert "auc image" in failures["scores"].find("failure").text


def test_run_with_overrides_is_compared_with_separate_record(check):
    seeds = "--set", "seeds=[0,1]"
    path = Path(check(*seeds, "--update")["updated"]).with_suffix(".json")
    assert path != RECORD and not check(*seeds, "--depth", "weights")["skipped"]
    record = json.loads(path.read_bytes())
    get_score_row(record, "tiny")["interval"][0] -= 0.01
    path.write_text(json.dumps(record))
    (difference,) = check(*seeds, "--depth", "weights", status=1)["failed"]["scores", "tiny"]["moved"]
    assert difference["what"] == "main/mine f1 image validation: interval[0]"


def test_invalid_input_is_reported(check, recorded, harness):
    assert "name a protocol" in harness("check", "--depth", "train", status=2).stderr
    assert "no record" in check("--set", "train.epochs=1", status=2)
    replace_in_file("study.yaml", "[tiny]", "[tiny]\ntolerance: {detectors: {tinny: {f1: 0.1}}}")
    assert "did you mean 'tiny'" in check(status=2)
    RECORD.write_text('{"format": 2}')
    assert "is corrupt" in harness("check", status=1).stdout


def test_pages_are_checked_without_torch_or_data(harness):
    Path("leaderboards").mkdir()
    shutil.copy(Path(__file__).parents[1] / "stored" / "record-2.json", "leaderboards")
    harness("report")
    code = "import sys; sys.modules['torch'] = None; from harness.cli import main; main(['check'])"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert process.returncode == 0 and "No drift" in process.stdout, process.stdout + process.stderr
    if plots := sorted(Path("leaderboards/record-2").glob("*")):
        plots[0].unlink()
        assert str(plots[0]) in harness("check", status=1).stdout


def test_ranking_threshold_rule_is_compared_by_default(run, harness):
    add_detector(
        "shifted", "(images.mean(1, keepdim=True) - 0.5) * 8 + self.bias", trainable=True, loss="self.bias**2"
    )
    replace_in_file("study.yaml", "[tiny]", "[shifted]\nscore: {threshold: fixed}")
    run()
    replace_in_file("detectors/shifted.py", "+ self.bias", "+ self.bias + 1")
    assert "f1 image fixed" in harness("check", "study.yaml", "--device", "cpu", status=1).stdout


def test_retraining_discards_stale_fingerprint(run, harness):
    harness("check", "study.yaml", "--device", "cpu", "--update")
    replace_in_file("study.yaml", "3e-2", "2e-2")
    run()
    assert "has no fingerprint" in harness("check", "study.yaml", "--device", "cpu").stdout


def test_ad_hoc_detector_with_syntax_error_fails(run, harness):
    add_detector("red", "images[:, :1]")
    run("--detector", "tiny", "--detector", "red")
    replace_in_file("detectors/red.py", "class Mine", "clas Mine")
    assert "red.py:3" in harness("check", "study.yaml", "--device", "cpu", status=1).stdout
