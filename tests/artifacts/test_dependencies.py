"""A user's detector is keyed by the modules and files that it uses, and its job stores copies of them."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from harness import HarnessError, create_detector, load_detector
from tests.support import (
    create_custom_dataset,
    get_score_row,
    list_job_directories,
    read_sample,
    replace_in_file,
)

IMAGES = torch.linspace(0, 1, 3 * 16 * 16).reshape(1, 3, 16, 16)
TEMPLATE = """\
import importlib.util, os, sys
from pathlib import Path
import cv2, numpy as np, safetensors.torch, timm, torch
from harness import Detector
{top}
class Threshold(Detector):
    def __init__(self, name: str = ""):
        super().__init__()
{init}
    def forward(self, images):
{forward}
        return (images.mean(1, keepdim=True) - self.cutoff / 100) * 30
"""


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_detector(*, top="", init="", forward="", path="detectors/threshold.py"):
    """Write a detector that flags pixels brighter than `self.cutoff` percent, which the snippets must set."""
    blocks = {"init": indent(dedent(init), " " * 8), "forward": indent(dedent(forward), " " * 8)}
    write_file(path, TEMPLATE.format(top=dedent(top), **blocks))
    replace_in_file("study.yaml", "detectors: [", "detectors: [threshold]  # [")


def save_cutoff(path, cutoff):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    writers = {
        ".py": lambda: path.write_text(f"CUTOFF = {cutoff}"),
        ".txt": lambda: path.write_text(str(cutoff)),
        ".pt": lambda: torch.save(cutoff, path),
        ".safetensors": lambda: save_file({"cutoff": torch.tensor(cutoff)}, path),
        ".png": lambda: cv2.imwrite(str(path), np.full((1, 1), cutoff, np.uint8)),
    }
    writers[path.suffix]()


def compute_expected_f1(cutoff):
    scores = []
    for image, mask in (read_sample(item.sample) for item in create_custom_dataset().test):
        flagged = image.mean(2) / 255 > cutoff / 100
        scores.append(2 * (flagged & mask).sum() / (flagged.sum() + mask.sum()))
    return pytest.approx(np.mean(scores), abs=2e-3)


def get_f1(result, label="threshold"):
    return get_score_row(result.record, label, threshold="fixed")["value"]


def assert_loads_with_cutoff(job, cutoff):
    expected = (IMAGES.mean(1, keepdim=True) - cutoff / 100) * 30
    torch.testing.assert_close(load_detector(job, "cpu")(IMAGES), expected)


SPEC_IMPORT = """
spec = importlib.util.spec_from_file_location("theirs", os.path.join("vendor", "theirs" + ".py"))
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
self.cutoff = module.CUTOFF
"""
USES = {
    "joined path": ("weights/best.pt", {"init": "self.cutoff = torch.load(Path('weights') / 'best.pt')"}),
    "path from __file__": (
        "tables/cutoff.txt",
        {
            "top": "TEXT = (Path(__file__).parents[1] / 'tables/cutoff.txt').read_text()",
            "init": "self.cutoff = int(TEXT)",
        },
    ),
    "safetensors": (
        "weights/best.safetensors",
        {"init": "self.cutoff = safetensors.torch.load_file(Path('weights', 'best.safetensors'))['cutoff']"},
    ),
    "opencv": ("tables/a.png", {"init": "self.cutoff = int(cv2.imread('tables/a' + '.png').max())"}),
    "sibling": ("detectors/limits.py", {"top": "import limits", "init": "self.cutoff = limits.CUTOFF"}),
    "working directory": (
        "pack/limits.py",
        {"top": "from pack import limits", "init": "self.cutoff = limits.CUTOFF"},
    ),
    "import in __init__": (
        "vendor/theirs.py",
        {"init": "sys.path.insert(0, 'vendor')\nimport theirs\nself.cutoff = theirs.CUTOFF"},
    ),
    "import_module": ("limits.py", {"init": "self.cutoff = importlib.import_module('limits').CUTOFF"}),
    "import from a file": ("vendor/theirs.py", {"init": SPEC_IMPORT}),
    "import in forward": ("limits.py", {"forward": "import limits\nself.cutoff = limits.CUTOFF"}),
    "appended repository": (
        "vendor/threshold.py",
        {"top": "sys.path.append('vendor')\nimport threshold", "init": "self.cutoff = threshold.CUTOFF"},
    ),
    "read in forward": (
        "tables/a.txt",
        {"forward": "self.cutoff = getattr(self, 'cutoff', 0) or int(Path('tables', 'a.txt').read_text())"},
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_changed_dependency_gives_a_new_job_and_each_job_keeps_its_copy(run, use):
    path, snippets = USES[use]
    write_detector(**snippets)
    save_cutoff(path, 55)
    assert get_f1(run()) == compute_expected_f1(55)
    (first_job,) = list_job_directories()
    assert "already trained" in run().stderr
    save_cutoff(path, 30)
    assert get_f1(run()) == compute_expected_f1(30)
    (second_job,) = set(list_job_directories()) - {first_job}
    save_cutoff(path, 55)
    assert "already trained" in (result := run()).stderr and get_f1(result) == compute_expected_f1(55)
    save_cutoff(path, 99)
    assert_loads_with_cutoff(first_job, 55)
    Path(path).unlink()
    assert_loads_with_cutoff(second_job, 30)


def test_a_job_outlives_the_job_whose_key_it_extends(run, harness):
    path, snippets = USES["read in forward"]
    write_detector(**snippets)
    for cutoff in (55, 30):
        save_cutoff(path, cutoff)
        run()
    harness("clean", "unused-jobs", "cache")
    assert len(list_job_directories()) == 1 and "already trained" in run().stderr


SELECTIONS = {
    "newest": ("sorted(Path('tables').glob('*.txt'))[-1]", lambda _: None),
    "if it exists": (
        "Path('tables/b.txt' if os.path.exists('tables/b.txt') else 'tables/a.txt')",
        lambda _: None,
    ),
    "variable": (
        "Path(os.getenv('TABLE', 'tables/a.txt'))",
        lambda patch: patch.setenv("TABLE", "tables/b.txt"),
    ),
}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_selecting_another_file_gives_a_new_job(run, monkeypatch, selection):
    expression, select = SELECTIONS[selection]
    write_detector(init=f"self.cutoff = int({expression}.read_text())")
    save_cutoff("tables/a.txt", 55)
    run()
    save_cutoff("tables/b.txt", 30)
    select(monkeypatch)
    assert get_f1(run()) == compute_expected_f1(30)


def link(path, target):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).unlink(missing_ok=True)
    Path(path).symlink_to(Path(target).absolute())


def assert_change_is_scored(run, change):
    assert get_f1(run()) == compute_expected_f1(55)
    assert "already trained" in run().stderr
    change()
    assert get_f1(run()) == compute_expected_f1(30)


def test_a_repointed_link_gives_a_new_job(run):
    write_detector(init="self.cutoff = torch.load(Path('current').resolve() / 'best.pt')")
    save_cutoff("v1/best.pt", 55)
    save_cutoff("v2/best.pt", 30)
    link("current", "v1")
    assert_change_is_scored(run, lambda: link("current", "v2"))


@pytest.mark.parametrize(("target", "path"), [("store", "link/best.pt"), ("store/src", "link/../best.pt")])
def test_a_file_behind_a_link_in_a_directory_option_counts(run, target, path):
    write_detector(init=f"self.cutoff = torch.load(os.path.join(name, '{path}'))")
    replace_in_file("study.yaml", "[threshold]", "[{name: threshold, options: {name: vendor/net}}]")
    Path("store/src").mkdir(parents=True)
    save_cutoff("store/best.pt", 55)
    link("vendor/net/link", target)
    assert_change_is_scored(run, lambda: save_cutoff("store/best.pt", 30))


def test_a_variable_that_is_a_setting_counts_and_one_of_the_scheduler_does_not(run, monkeypatch):
    write_detector(init="self.cutoff, self.job_id = int(os.getenv('CUTOFF', 55)), os.getenv('SLURM_JOB_ID')")
    assert_change_is_scored(run, lambda: monkeypatch.setenv("CUTOFF", "30"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert "already trained" in run().stderr


def test_a_file_that_forward_reads_if_it_exists_counts(run):
    write_detector(forward="self.cutoff = int(Path('a.txt').read_text()) if Path('a.txt').exists() else 55")
    assert_change_is_scored(run, lambda: save_cutoff("a.txt", 30))


def test_a_file_that_is_saved_where_it_was_read_counts(run):
    write_detector(
        init="self.cutoff = int(Path('a.txt').read_text())\nPath('a.txt').write_text(str(self.cutoff))"
    )
    save_cutoff("a.txt", 55)
    assert_change_is_scored(run, lambda: save_cutoff("a.txt", 30))


def test_a_file_that_only_the_loss_reads_natively_counts(run):
    write_detector(init="self.cutoff = torch.nn.Parameter(torch.tensor(55.0))")
    loss = "self.cutoff * safetensors.torch.load_file('a' + '.safetensors')['cutoff']"
    replace_in_file(
        "detectors/threshold.py",
        "    def forward",
        f"    def loss(self, *_):\n        return {loss}\n    def forward",
    )
    for cutoff in (1, 2):
        save_cutoff("a.safetensors", cutoff)
        assert "trained in" in run().stderr


def test_credentials_are_neither_hashed_nor_copied_and_the_job_still_loads(run):
    write_detector(
        top="import limits",
        init="self.cutoff = limits.CUTOFF\nopen('.env').close(), open('hf_token.txt').close()",
    )
    save_cutoff("limits.py", 55)
    for name in (".env", "hf_token.txt"):
        write_file(name, "private")
    run()
    write_file("hf_token.txt", "rotated")
    assert "already trained" in run().stderr
    (job,) = list_job_directories()
    assert not [path for path in job.rglob("*") if path.is_file() and b"private" in path.read_bytes()]
    assert_loads_with_cutoff(job, 55)


def test_a_job_that_reads_a_changed_file_in_every_pass_is_refused_on_loading(run):
    write_detector(forward="self.cutoff = int(Path('tables', 'a.txt').read_text())")
    save_cutoff("tables/a.txt", 55)
    run()
    assert_loads_with_cutoff(list_job_directories()[0], 55)
    save_cutoff("tables/a.txt", 30)
    with pytest.raises(HarnessError, match="differs from the file used in training"):
        load_detector(list_job_directories()[0], "cpu")


def test_a_job_whose_modules_fill_a_registry_loads(run):
    write_file("nets/__init__.py", "import importlib\nCUTOFFS = {}\nimportlib.import_module('nets.first')")
    write_file("nets/first.py", "from nets import CUTOFFS\nCUTOFFS['first'] = 55")
    write_detector(top="import nets", init="self.cutoff = nets.CUTOFFS['first']")
    run()
    shutil.rmtree("nets")
    assert_loads_with_cutoff(list_job_directories()[0], 55)


def test_create_detector_uses_the_callers_instance_of_a_module(project, monkeypatch):
    write_detector(top="import caller_limits", init="self.cutoff = caller_limits.CUTOFF")
    save_cutoff("caller_limits.py", 55)
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(importlib.import_module("caller_limits"), "CUTOFF", 30)
    assert create_detector("threshold").cutoff == sys.modules.pop("caller_limits").CUTOFF == 30


def test_a_module_that_comes_to_hide_another_gives_a_new_job(run):
    write_detector(**USES["sibling"][1])
    save_cutoff("limits.py", 55)
    run()
    save_cutoff("detectors/limits.py", 30)
    assert get_f1(run()) == compute_expected_f1(30)


def test_rows_have_their_own_modules_and_their_own_dependencies(run):
    for directory, cutoff in (("first", 55), ("second", 30)):
        write_detector(**USES["sibling"][1], path=f"{directory}/threshold.py")
        save_cutoff(f"{directory}/limits.py", cutoff)
    rows = "[{name: first/threshold.py, label: A}, {name: second/threshold.py, label: B}]"
    replace_in_file("study.yaml", "detectors: [", f"detectors: {rows}  # [")
    result = run()
    assert (get_f1(result, "A"), get_f1(result, "B")) == (compute_expected_f1(55), compute_expected_f1(30))
    save_cutoff("second/limits.py", 40)
    assert run().stderr.count("already trained") == 1
    detectors = [create_detector(f"{directory}/threshold.py") for directory in ("first", "second")]
    assert [detector.cutoff for detector in detectors] == [55, 40]


def test_a_module_that_cannot_be_executed_twice_serves_two_rows(run, monkeypatch):
    monkeypatch.setattr(torch, "registered_names", [], raising=False)
    registration = "import torch\nassert not torch.registered_names\ntorch.registered_names.append('net')\n"
    write_file("limits.py", f"{registration}CUTOFF = 55")
    write_detector(**USES["sibling"][1])
    replace_in_file(
        "study.yaml", "[threshold]", "[threshold, {name: threshold, label: B, options: {name: b}}]"
    )
    assert get_f1(run(), "B") == compute_expected_f1(55)
    torch.registered_names.clear()
    replace_in_file("limits.py", "55", "30")
    assert get_f1(run(), "B") == compute_expected_f1(30)


def test_loading_a_job_leaves_the_callers_modules_and_paths_alone(run, monkeypatch):
    write_detector(**USES["import_module"][1])
    save_cutoff("limits.py", 55)
    run()
    create_detector("tiny")
    monkeypatch.syspath_prepend(Path.cwd())
    module, paths, directory = importlib.import_module("limits"), list(sys.path), Path.cwd()
    module.CUTOFF = 1
    assert_loads_with_cutoff(list_job_directories()[0], 55)
    assert (sys.modules.pop("limits"), set(sys.path), Path.cwd()) == (module, set(paths), directory)


def test_a_sibling_does_not_hide_a_library(run):
    write_file("detectors/colorsys.py", "raise SystemError")
    sys.modules.pop("colorsys", None)
    write_detector(top="import colorsys", init="self.cutoff = 55")
    assert get_f1(run()) == compute_expected_f1(55)


@pytest.mark.parametrize("position", ["top", "init"])
def test_a_missing_module_is_reported_before_any_decoding(run, position):
    write_detector(**{position: "import not_there"})
    output = run(status=2).stderr
    assert "No module named 'not_there'" in output and "decoding" not in output


def test_the_detectors_own_output_and_unused_files_retrain_nothing(run, harness):
    init = """
        if not Path("cache.txt").exists():
            Path("cache.txt").write_text("55")
        self.cutoff, self.unused = int(Path("cache.txt").read_text()), "unused.txt"
    """
    forward = """
        print(np.random.default_rng().random(), file=open("log.txt", "a"))
        cv2.imwrite("debug.png", np.random.default_rng().integers(0, 255, (4, 4), np.uint8))
    """
    write_detector(init=init, forward=forward)
    save_cutoff("unused.txt", 1)
    run()
    harness("clean", "cache")
    save_cutoff("unused.txt", 2)
    run("--set", "score.resolution=original")
    assert "already trained" in run().stderr and len(list_job_directories()) == 1


def test_a_finished_run_imports_no_torch_and_moving_the_project_retrains_nothing(run, tmp_path_factory):
    write_detector(top="import limits", **USES["joined path"][1])
    save_cutoff("weights/best.pt", 55)
    save_cutoff("limits.py", 0)
    run()
    moved = shutil.copytree(Path.cwd(), tmp_path_factory.mktemp("moved") / "project")
    script = "from harness.cli import main; main(['run', 'study.yaml'], standalone_mode=False); import sys"
    for assertion in ("True", "'torch' not in sys.modules"):
        command = [sys.executable, "-c", f"{script}; assert {assertion}"]
        assert (
            "already trained"
            in subprocess.run(command, cwd=moved, check=True, capture_output=True, text=True).stderr
        )


def test_a_file_that_changes_between_two_jobs_of_a_run_fails_the_second(run):
    write_detector(**USES["joined path"][1])
    save_cutoff("weights/best.pt", 55)
    write_detector(
        init="self.cutoff = 1", forward="torch.save(30, 'weights/best.pt')", path="detectors/editor.py"
    )
    jobs = run("--detector", "editor", "--detector", "threshold", status=1).record["jobs"]
    assert "weights/best.pt has changed since the run began" in jobs[1]["reason"]


def test_a_hidden_file_is_not_copied_and_a_changed_one_is_refused_on_loading(run):
    write_detector(init="self.cutoff = int((Path(os.environ['PROJECT']) / '.private.txt').read_text())")
    save_cutoff(".private.txt", 55)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROJECT", str(Path.cwd()))
        run()
        (job,) = list_job_directories()
        assert not list(job.rglob(".private.txt")) and str(Path.cwd()) not in (job / "job.json").read_text()
        assert_loads_with_cutoff(job, 55)
        write_file(".private.txt", "55 ")
        with pytest.raises(
            HarnessError, match=r"reads .*\.private\.txt.* differs from the file used in training"
        ):
            load_detector(job, "cpu")


def test_a_detector_that_compiles_itself_runs_while_it_is_recorded(run):
    write_detector(
        init="self.cutoff, self.identity = 55, torch.compile(lambda x: x * 1, backend='eager')",
        forward="images = self.identity(images)",
    )
    assert get_f1(run()) == compute_expected_f1(55)


@pytest.fixture
def hub(monkeypatch):
    """Serve timm's `test_resnet` in place of the hub, and count the requests."""
    state = SimpleNamespace(weights=timm.create_model("test_resnet").state_dict(), request_count=0)

    def download(*_, **__):
        state.request_count += 1
        return dict(state.weights)

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", download)
    return state


PRETRAINED_LAYER = "timm.create_model('test_resnet', pretrained=True).conv1[0]"


@pytest.mark.parametrize("detector", ["threshold", "{name: timm-seg, options: {backbone: test_resnet}}"])
def test_only_a_job_that_starts_from_pretrained_weights_asks_the_hub(run, harness, hub, detector):
    write_detector(
        init=f"self.cutoff, self.layer = 55, {PRETRAINED_LAYER}",
        forward="images = images + self.layer(images).mean()",
    )
    replace_in_file("study.yaml", "[threshold]", f"[{detector}]")
    replace_in_file("study.yaml", "size: 16", "size: 64")
    run()
    harness("clean", "cache")
    run("--set", "score.resolution=original")
    assert "trained in" in run("--set", "stages.tune={from: main, train_on: mine, test_on: [mine]}").stderr
    assert hub.request_count == 1


@pytest.mark.parametrize(
    "init",
    [
        f"layer = {PRETRAINED_LAYER}\nself.get_weight = lambda: layer.weight",
        f"weight = {PRETRAINED_LAYER}.weight.detach().clone()\nself.get_weight = lambda: weight",
    ],
    ids=["unregistered module", "derived constant"],
)
def test_pretrained_values_outside_the_state_dict_are_not_left_random(run, hub, init):
    hub.weights["conv1.0.weight"].fill_(55)
    write_detector(init=init, forward="self.cutoff = self.get_weight().mean()")
    assert get_f1(run()) == compute_expected_f1(55)
    assert not load_file(list_job_directories()[0] / "weights.safetensors")
    assert get_f1(run("--set", "score.resolution=original")) == compute_expected_f1(55)


def test_the_record_of_a_job_lists_its_dependencies(run):
    write_detector(top="import limits", **USES["joined path"][1])
    save_cutoff("weights/best.pt", 55)
    save_cutoff("limits.py", 0)
    run()
    settings = json.loads((list_job_directories()[0] / "job.json").read_bytes())["settings"]
    assert [name for name, _ in settings["dependencies"]] == ["limits.py", "weights/best.pt"]
