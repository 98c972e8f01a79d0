"""The manual's examples run, its generated content is current, and its links resolve."""

import re
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
import yaml

from harness.data.image_io import read_image
from harness.runner.plan import make_plan
from scripts import findings, generate_reference
from tests.dummy_datasets import DummyDatasets
from tests.support import get_score_row, parse_markdown_tables, save_image

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def extract_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def read_python_example(page_name):
    (source,) = (
        source for page in PAGES if page.name == page_name for source in extract_examples(page, "python")
    )
    return source


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "example",
    [pytest.param(source, id=page.stem) for page in PAGES for source in extract_examples(page, "yaml")],
)
def test_yaml_example_is_a_valid_protocol(working_directory, example):
    """An example without `stages` is a fragment, and extends the demo."""
    settings = yaml.safe_load(example)
    protocol_text = example if "stages" in settings else f"extends: demo\n{example}"
    Path("example.yaml").write_text(protocol_text, encoding="utf-8")
    plan = make_plan("example.yaml")
    assert plan.jobs and settings.get("data", {}).keys() <= plan.protocol.data.keys()


def test_every_python_example_is_tested():
    tested_pages = re.findall(r'python_example\("(.*?)"\)', Path(__file__).read_text(encoding="utf-8"))
    assert sorted(page.name for page in PAGES for _ in extract_examples(page, "python")) == sorted(
        tested_pages
    )


def test_detector_example_adds_a_leaderboard_row(run):
    Path("detectors/my_net.py").write_text(read_python_example("detectors.md"))
    assert get_score_row(run("--detector", "my-net").record, "My net")["images"] == 8


def test_own_model_example_trains_both_heads(run):
    source = read_python_example("own-model.md").replace("bool = True", "bool = False")
    Path("detectors/my_model.py").write_text(source)
    run("--detector", "my-model", "--set", "train.preprocess=crop", "--set", "train.epochs=1")
    header = next(Path("runs/jobs").glob("*/history.csv")).read_text().splitlines()[0]
    assert "mask" in header and "image" in header


def test_transform_example_posterizes(project, harness):
    Path("posterize.py").write_text(read_python_example("augmentation.md"))
    entry = "train.augment={name: posterize.py, p: 1, max_bits: 4}"
    harness("data", "preview", "study.yaml", "--set", entry, "--count", "1", "--out", "preview.png")
    image = read_image(Path("preview.png"))[4:20, 4:20]
    assert image.any() and not (image % 2).any()


def test_python_api_example_runs(project, capsys):
    exec(read_python_example("python.md"), {})
    assert "Mean training mask" in capsys.readouterr().out


def test_slurm_example_passes_valid_arguments(monkeypatch):
    """Slurm is unavailable, so the cluster and `harness.run` are mocks."""
    monkeypatch.setitem(sys.modules, "dask_jobqueue", MagicMock())
    with patch("harness.run", autospec=True) as run:
        exec(read_python_example("many-gpus.md"), {})
    assert run.call_args.kwargs.keys() == {"scheduler", "device"}


def test_scoring_example_runs(working_directory):
    data_root = DummyDatasets("data", 2).write_datasets("casia1")
    for image_path in data_root.glob("casia1/[SA]*/*.jpg"):
        save_image(f"maps/{image_path.stem}.png", np.full((40, 48), 90, np.uint8))
    masks = np.eye(8, dtype=bool)[None]
    namespace = {"probabilities": 0.4 * masks, "masks": masks}
    exec(read_python_example("external-predictions.md"), namespace)
    assert set(namespace["frame"].query("metric == 'f1'").value) >= {0, 1}  # at thresholds 0.5 and 0.35


def test_prediction_example_runs(run):
    Path("study.yaml").write_text(Path("study.yaml").read_text().replace("main:", "train:"))
    run("--detector", "mpif-net", "--set", "train.epochs=1")
    for image_path in ("photo.jpg", "holiday/beach.jpg"):
        save_image(image_path, np.zeros((20, 30, 3), np.uint8))
    namespace = {"images": torch.rand(2, 3, 16, 16)}
    exec(read_python_example("prediction.md"), namespace)
    assert len(namespace["frame"]) == 2 and namespace["masks"].shape == (2, 1, 16, 16)


def test_reference_pages_match_generator_output():
    for path, expected_text in generate_reference.render_pages().items():
        assert path.read_text(encoding="utf-8") == expected_text, "run scripts/generate_reference.py"


def test_results_tables_match_committed_records():
    assert findings.PAGE.read_text(encoding="utf-8") == findings.format_page(), "run scripts/findings.py"


def test_readme_protocol_matches_splicing_cpu(working_directory):
    (example,) = extract_examples(README, "yaml")
    Path("example.yaml").write_text(example, encoding="utf-8")
    shown, shipped = (make_plan(name).protocol.model_dump() for name in ("example.yaml", "splicing-cpu"))
    assert all(entry in shipped["detectors"] for entry in shown["detectors"])
    del shown["train"]["epochs"], shipped["train"]["epochs"]  # every stage overrides it
    shipped["data"]["casia1"]["title"] = None
    for key in ("size", "seeds", "data", "train", "stages", "score"):
        assert shown[key] == shipped[key]


def test_readme_leaderboard_matches_committed_record():
    (_, *rows), *_ = parse_markdown_tables(README.read_text(encoding="utf-8"))
    record = findings.read_record(findings.get_record_path("splicing-cpu"))
    test_sets = ("pretrain", "casia1"), ("columbia", "columbia")
    assert len(rows) == 4
    for label, *cells in rows:
        scores = [findings.get_f1(record, label.strip("*"), *test, ("pooled", "best")) for test in test_sets]
        assert cells == [f"{score:.3f}" for score in scores]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    pattern = r"\b(?:harness|scripts|tests)/[\w/]+\.py"
    paths = re.findall(pattern, page.read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []
