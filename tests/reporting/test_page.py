"""Intervals, warnings and provenance on a page, and its exports and index."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from statistics import stdev

import numpy as np
import pytest
from PIL import Image

from harness.artifacts.record import redact_local_paths
from tests.support import (
    add_detector,
    create_custom_dataset,
    find_table,
    get_score_row,
    read_page_tables,
    replace_in_file,
    save_image,
)

PAGE = Path("leaderboards/study.md")
BRIGHT = "(images[:, :2].mean(1, keepdim=True) - 0.5) * 8"
SPECIAL_LABEL = r"=SUM(A1) 50%_a&b #1 $x$ {\it} [c] ~^<|>"


@pytest.fixture
def ranked_detectors(project):
    replace_in_file("study.yaml", "{train: 12, val: 4, test: 8}", "{train: 2, val: 4, test: 18}")
    add_detector("bright", BRIGHT)
    add_detector("twin", BRIGHT.replace(":2]", "1:]"))
    add_detector("poor", "(images[:, :1] - 0.5).flip(2) * 8")
    replace_in_file("study.yaml", "[tiny]", "[poor, bright]")


def test_tie_is_marked_for_row_added_later(run, ranked_detectors):
    run()
    shutil.rmtree("runs")
    record = run("--detector", "twin").record
    header, *rows = read_page_tables(PAGE)[0]
    assert [row[0][0] for row in rows[:3]] == ["1", "≈", "3"] and rows[2][1] == "poor"
    assert read_page_tables("leaderboards/index.md")[0][1][2] == f"{rows[0][1]} ≈ {rows[1][1]}"
    low, high = get_score_row(record, "poor")["interval"]
    assert rows[2][header.index("95% interval")] == f"{low:.3f} to {high:.3f}"
    assert "add `--detector twin`" in PAGE.read_text()


def test_intervals_resample_source_images(run, ranked_detectors):
    grouped_interval = get_score_row(run().record, "bright")["interval"]
    replace_in_file("study.yaml", "(photo\\d+)_", "(photo)")
    replace_in_file("study.yaml", "{train: 2, val: 4, test: 18}", "{train: 2, val: 2, test: 20, by: image}")
    assert (
        grouped_interval[0] < grouped_interval[1]
        and get_score_row(run().record, "bright")["interval"] is None
    )
    assert "worth only 1 independent source photo," in PAGE.read_text()


def test_seeds_give_mean_and_standard_deviation(run):
    row = get_score_row(run("--seeds", "0,1,2").record, "tiny")
    spread = stdev(seed["value"] for seed in row["seeds"])
    (page,) = PAGE.parent.glob("study-*.md")
    assert row["spread"] == pytest.approx(spread)
    assert read_page_tables(page)[0][1][2] == f"**{row['value']:.3f}** ± {spread:.3f}"


def test_every_average_and_rule_is_shown_with_oracles_marked(run, ranked_detectors):
    record = run().record
    header, first, *_ = find_table("Pooled, 0.5", PAGE)
    scorings = [
        (average, rule)
        for average in ("image", "pooled")
        for rule in ("fixed", "validation", "best", "best-per-image")
    ]
    rows = [get_score_row(record, "bright", average=average, threshold=rule) for average, rule in scorings]
    assert [cell.strip("*") for cell in first[1:]] == [f"{row['value']:.3f}" for row in rows]
    assert ["oracle" in title for title in header[1:]] == [row["oracle"] for row in rows]


def test_scores_are_broken_down_by_forged_area(run, ranked_detectors):
    replace_in_file("study.yaml", "[poor, bright]", "[bright]")
    run()
    forged_fractions = create_custom_dataset().test.gather_pixels(range(18))[:, 3:].mean(axis=(1, 2, 3))
    assert forged_fractions.max() < 0.2 and "By forged area" not in PAGE.read_text()
    large = create_custom_dataset().test.samples[0].sample
    Image.new("1", (16, 16), 1).save(large.mask)
    run()
    header, _, flag_all_row, _ = find_table("40% or more (1)", PAGE)
    small = forged_fractions[1:]
    assert header[1] == "8 to 20% (17)" and flag_all_row[1:] == [
        f"{(2 * small / (1 + small)).mean():.3f}",
        "1.000",
    ]


def test_recorded_command_reproduces_record(run, harness):
    record = run("--set", "title=It's mine", "--seeds", "1").record
    assert f"`{record['command']}`" in next(PAGE.parent.glob("study-*.md")).read_text()
    again = harness(*shlex.split(record["command"])[1:], "--json").stdout
    assert json.loads(again) == record


def test_no_absolute_path_is_published(run, project, tmp_path_factory):
    external_masks = shutil.copytree("masks", tmp_path_factory.mktemp("my data") / "masks")
    add_detector("broken", f"open({str(external_masks / 'gone.txt')!r})")
    paths = "--set", f"data.mine.masks={external_masks}", "--set", f"data.mine.images={project / 'images'}"
    run(
        *paths,
        "--detector",
        str(project / "detectors/broken.py"),
        protocol=str(project / "study.yaml"),
        status=1,
    )
    published = "".join(path.read_text() for path in PAGE.parent.glob("*.*"))
    assert tmp_path_factory.getbasetemp().name not in published and "my data" not in published
    assert "data.mine.images=images" in published and ".../gone.txt" in published


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"in 'C:\Users\Jo Doe\w.pt', line 2", "in '.../w.pt', line 2"),
        ("a={b: /home/jo/x, c: ~/y/z}", "a={b: .../x, c: .../z}"),
        ("a / b, 1/2, https://example.org/a/b, rel/path", "a / b, 1/2, https://example.org/a/b, rel/path"),
    ],
)
def test_only_absolute_paths_are_redacted(text, expected):
    assert redact_local_paths(text) == expected


@pytest.fixture
def special_label_record(run):
    replace_in_file(
        "study.yaml", "[tiny]", f"[{{name: tiny, label: '{SPECIAL_LABEL}'}}]\nscore: {{threshold: best}}"
    )
    return run().record


def test_csv_has_every_score_and_escapes_formulas(special_label_record):
    with PAGE.with_suffix(".csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if not row["where"]]
    assert [float(row["value"]) for row in rows] == [row["value"] for row in special_label_record["scores"]]
    assert (
        rows[0]["detector"] == f"'{SPECIAL_LABEL}"
        and float(rows[0]["low"]) == special_label_record["scores"][0]["interval"][0]
    )


def test_latex_has_both_scorings_and_marks_oracle(special_label_record):
    oracle, default = re.findall(
        r"\\begin\{table\*\}.*?\\end\{table\*\}", PAGE.with_suffix(".tex").read_text(), re.S
    )
    for table, rule in ((oracle, "best"), (default, "validation")):
        assert (
            rf"& \textbf{{{get_score_row(special_label_record, SPECIAL_LABEL, threshold=rule)['value']:.3f}}}"
            in table
        )
        assert ("oracle" in table) == (rule == "best") and r"50\%\_a\&b \#1 \$x\$" in table


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and poppler"
)
def test_latex_compiles_with_special_characters_in_label(special_label_record):
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{leaderboards/study.tex}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, stdin=subprocess.DEVNULL)
    pdf_text = subprocess.run(
        ["pdftotext", "paper.pdf", "-"], check=True, capture_output=True, text=True
    ).stdout
    assert SPECIAL_LABEL in pdf_text


def test_index_lists_every_leaderboard_with_its_leader(run, ranked_detectors):
    record = run().record
    run("--set", "score.threshold=best")
    variant, plain = read_page_tables("leaderboards/index.md")[0][1:]
    assert plain[:4] == [
        "[Study](study.md)",
        "2",
        "bright",
        f"{get_score_row(record, 'bright')['value']:.3f}",
    ]
    assert "score.threshold=best" in variant[0] and "oracle" in variant[4] and "oracle" not in plain[4]


def test_row_below_trivial_baseline_gets_warning(run, ranked_detectors):
    run()
    assert "No better than a map that ignores the image: poor." in PAGE.read_text()


def test_trivial_baseline_warning_is_per_test_set(run, ranked_detectors):
    noise = np.random.default_rng(1).integers(0, 256, (24, 16, 16, 3), np.uint8)
    for pixels, image in zip(noise, sorted(Path("images").iterdir()), strict=True):
        save_image(f"noise/{image.name}", pixels)
    entry = "  noise: {title: Noise, images: noise, masks: masks, split: {train: 2, val: 4, test: 18}}"
    replace_in_file("study.yaml", "detectors:", f"{entry}\ndetectors:")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [mine, noise]")
    run()
    header, *rows = find_table("Average F1", PAGE)
    average = {row[1]: float(row[header.index("Average F1")].strip("*")) for row in rows}
    assert average["bright"] > max(average["*Flag everything*"], average["*Mean training mask*"])
    warnings = dict(
        re.findall(r"- (\w+): no better than a map that ignores the image: (.*)\.", PAGE.read_text())
    )
    assert warnings["mine"] == "poor" and "bright" in warnings["Noise"]


def test_single_source_image_disables_tie_test(run, ranked_detectors):
    Image.new("1", (16, 16), 1).save(create_custom_dataset().test.samples[0].sample.mask)
    replace_in_file("study.yaml", "stages:", "tables: [{by: forged-area}]\nstages:")
    run()
    assert "≈" not in PAGE.read_text() and "no test of the ranking" in PAGE.read_text()


def test_latex_caption_reports_leakage(run):
    replace_in_file("study.yaml", "test: 8", "test: 8, by: image")
    leaked = run().record["stages"][0]["tests"][0]["leaked"]
    assert f"{leaked} of 8 test forgeries share a source photo" in PAGE.with_suffix(".tex").read_text()
