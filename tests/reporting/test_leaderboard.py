"""Rankings, markdown escaping, and the merging of records."""

import json
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from harness.reporting.tables import escape_markdown, format_code, format_table
from tests.support import add_detector, get_score_row, read_page_tables, replace_in_file

PAGE, RECORD = Path("leaderboards/study.md"), Path("leaderboards/study.json")
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def test_rows_are_ranked_with_best_in_bold_above_trivial_baselines(run):
    add_detector("blank", "images[:, :1] * 0 - 9")
    add_detector("bright", "(images.mean(1, keepdim=True) - 0.5) * 8")
    replace_in_file("study.yaml", "[tiny]", "[blank, bright]\nscore: {metrics: [f1, fpr]}")
    replace_in_file("study.yaml", "data:", "data:\n  all: {images: images, masks: masks}")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [mine, all]")
    replace_in_file("study.yaml", "test: 8", "test: 8, by: image")
    record = run().record
    header, first, second, *baselines = read_page_tables(PAGE)[0]
    assert header[2:] == [
        "mine F1",
        "mine FPR",
        "all F1",
        "all FPR",
        "Average F1",
        "95% interval",
        "Average FPR",
    ]
    mine_f1, all_f1 = (get_score_row(record, "bright", dataset=name)["value"] for name in ("mine", "all"))
    assert first[:2] == ["1", "bright"]
    assert first[2:7:2] == [f"**{value:.3f}**" for value in (mine_f1, all_f1, (mine_f1 + all_f1) / 2)]
    assert second[:4] == ["2", "blank", "0.000†", "**0.0000**†"]
    assert [row[:2] for row in baselines] == [["", "*Flag everything*"], ["", "*Mean training mask*"]]
    summary = PAGE.read_text().partition("## Plots")[0]
    assert "† Collapsed" in summary and "oracle" not in summary


def test_oracle_scoring_is_labelled_and_shown_with_default_scoring(run):
    replace_in_file("study.yaml", "stages:", "score: {average: pooled, threshold: best}\nstages:")
    replace_in_file("study.yaml", "test: 8", "test: 8, by: image")
    record = run().record
    paper_row, default_row = (
        get_score_row(record, "tiny", average="pooled", threshold="best"),
        get_score_row(record, "tiny"),
    )
    assert paper_row["oracle"] and not default_row["oracle"]
    assert [read_page_tables(PAGE)[0][1][index] for index in (2, -1)] == [
        f"**{row['value']:.3f}**" for row in (paper_row, default_row)
    ]
    page = PAGE.read_text()
    assert "pooled" in page and "**oracle**" in page and "safe" not in page
    leaked = record["stages"][0]["tests"][0]["leaked"]
    assert f"split by image: {leaked} of 8 test forgeries share a source photo" in page


def test_page_is_rebuilt_from_record_without_local_paths(run, harness, project):
    run()
    written = PAGE.read_bytes()
    PAGE.unlink()
    harness("report")
    assert PAGE.read_bytes() == written
    assert str(project) not in PAGE.read_text() + RECORD.read_text()


def test_single_detector_run_keeps_other_rows(run):
    add_detector("red", "images[:, :1]")
    first = get_score_row(run().record, "tiny")
    run("--detector", "red")
    record = json.loads(RECORD.read_text())
    assert get_score_row(record, "tiny") == first
    assert [entry["detector"] for entry in record["detectors"]] == ["tiny", "red"]
    assert run("--detector", "red").record == run().record == record


def test_page_lists_detectors_that_were_not_run(run):
    add_detector("red", "images[:, :1]")
    replace_in_file("study.yaml", "[tiny]", "[tiny, red]")
    run("--detector", "red")
    assert "In the protocol, but not run: tiny." in PAGE.read_text()
    run("--detector", "tiny")
    assert "not run" not in PAGE.read_text()


def test_replaced_record_is_backed_up(run):
    first = run().record
    replace_in_file("detectors/tiny.py", "self.layers(images)", "1 / 0")
    assert "kept as runs/replaced/study-" in run(status=1).stderr
    assert [json.loads(path.read_text()) for path in Path("runs/replaced").iterdir()] == [first]
    assert read_page_tables(PAGE)[0][1][:3] == ["", "tiny", "failed"]


def test_overrides_and_changed_splits_get_separate_pages(run):
    add_detector("red", "images[:, :1]")
    run()
    before = PAGE.read_bytes(), RECORD.read_bytes()
    assert run("--set", "train.epochs=1").record["overrides"] == ["train.epochs=1"]
    replace_in_file("study.yaml", "test: 8", "test: 8, seed: 3")
    assert [entry["detector"] for entry in run("--detector", "red").record["detectors"]] == ["red"]
    assert (PAGE.read_bytes(), RECORD.read_bytes()) == before
    assert len(list(PAGE.parent.glob("study-*.md"))) == 2
    assert "other data or settings" in (PAGE.parent / "index.md").read_text()


def test_newer_record_format_is_rejected(run, harness):
    run()
    replace_in_file(RECORD, '"format": 2', '"format": 99')
    assert "study.json has format 99" in harness("report", status=2).stderr


@pytest.mark.parametrize(
    "label",
    [
        "a|b",
        "a\\|b \\\\| c",
        "*x* _y_ __z__",
        "<img src=x>",
        "[a](b) ![c](d)",
        "`c` \\",
        "a_b &amp; ~~s~~",
        "# 1",
        "1. x",
        "- x",
        "---",
    ],
)
def test_escaped_text_renders_literally(label):
    in_cell, standalone = (
        MARKDOWN.parse(source)
        for source in (format_table(["h"], [[escape_markdown(label)]], [0]), escape_markdown(label))
    )
    assert [token.type for token in standalone] == ["paragraph_open", "inline", "paragraph_close"]
    for tokens in (in_cell, standalone):
        inline = [token for token in tokens if token.type == "inline"][-1]
        assert [(child.type, child.content) for child in inline.children] == [("text", label)]


def list_code(markdown):
    """Return the contents of the code spans and code blocks, as a renderer parses them."""
    tokens = [child for token in MARKDOWN.parse(markdown) for child in token.children or [token]]
    return [token.content for token in tokens if token.type in ("code_inline", "code_block")]


@pytest.mark.parametrize("value", ["a|b", "(a\\|b)", "`|`", "||"])
def test_code_span_with_pipe_stays_in_its_cell(value):
    assert list_code(
        format_table([format_code(value), "h"], [[format_code(value), format_code("last")]], [0])
    ) == [
        value,
        value,
        "last",
    ]


def test_overrides_are_preserved_in_index_and_commands(run):
    overrides = ["data.mine.source=^(photo\\d+|scan\\d+)_", "description=|\n  one\n\n  two $HOME"]
    run("--set", overrides[0], "--set", overrides[1])
    index = Path("leaderboards/index.md").read_text(encoding="utf-8")
    assert list_code(index)[0] == overrides[0]
    assert ">F1, per image, threshold validation</td>" in MARKDOWN.render(index)
    (page,) = PAGE.parent.glob("study-*.md")
    snippets = list_code(page.read_text(encoding="utf-8"))
    assert snippets[0] == f"--set '{overrides[0]}'"
    (command,) = (snippet for snippet in snippets if snippet.startswith("harness run"))
    assert shlex.split(command)[3:] == ["--set", overrides[0], "--set", overrides[1]]


def read_labels():
    return [entry["detector"] for entry in json.loads(RECORD.read_text())["detectors"]]


def test_ad_hoc_row_is_kept_marked_outdated_and_droppable(run, harness):
    add_detector("red", "images[:, :1]")
    run("--detector", "red")
    replace_in_file("study.yaml", "    images:", "    title: Mine\n    images:")
    replace_in_file("study.yaml", "stages:", "score: {metrics: [f1, auc]}\nstages:")
    run()
    assert read_labels() == ["red", "tiny"] and "has changed" not in PAGE.read_text()
    add_detector("red", "-images[:, :1]")
    run()
    assert "red: its file has changed since this row was measured" in PAGE.read_text()
    assert "no added row 'tiny'" in harness("report", "study", "--drop", "tiny", status=2).stderr
    assert "no longer there (red)" in harness("report", "study", "--drop", "red").stderr
    assert read_labels() == ["tiny"] and "| red " not in PAGE.read_text()


def test_failed_ad_hoc_row_is_removed_by_next_run(run):
    add_detector("broken", "1 / 0")
    run("--detector", "broken", status=1)
    run()
    assert read_labels() == ["tiny"]


def test_label_conflict_between_detector_files_is_rejected(run):
    for version in (1, 2):
        add_detector("net", f"images[:, :1] * {version}")
        Path(f"v{version}").mkdir()
        Path("detectors/net.py").rename(f"v{version}/net.py")
    first = run("--detector", "v1/net.py").record
    assert (
        "label 'net' already belongs to another detector" in run("--detector", "v2/net.py", status=2).stderr
    )
    assert json.loads(RECORD.read_text()) == first


def test_user_files_are_backed_up_and_invalid_record_is_ignored(run):
    PAGE.parent.mkdir()
    for name in ("study.md", "study.tex", "index.md"):
        (PAGE.parent / name).write_text(f"my {name}")
    (PAGE.parent / "stray.json").write_text('{"format": 1}')
    run()
    assert {path.read_text() for path in Path("runs/replaced").iterdir()} == {
        "my study.md",
        "my study.tex",
        "my index.md",
    }
