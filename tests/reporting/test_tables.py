"""A protocol's tables, its published scores, and rows for other backbones."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from harness.artifacts.record import read_record
from harness.inference.profiling import count_flops
from harness.runner.plan import make_plan
from tests.support import (
    add_detector,
    create_custom_dataset,
    find_table,
    get_score_row,
    read_page_tables,
    replace_in_file,
)

PAGE = Path("leaderboards/study.md")
AREAS = ("10%", "5%", "1%")


@pytest.fixture
def with_attributes(project):
    rows = [f"images/photo{n // 2}_{n}.png,masks/photo{n // 2}_{n}_gt.png,{AREAS[n % 3]}" for n in range(24)]
    Path("pairs.csv").write_text("\n".join(["image,mask,area", *rows]))
    replace_in_file("study.yaml", "images: images\n    masks: masks", "pairs: pairs.csv")
    replace_in_file("study.yaml", "{train: 12, val: 4, test: 8}", "{train: 4, val: 4, test: 16}")
    add_detector("red", "(images[:, :1] - 0.5) * 8")
    replace_in_file("study.yaml", "[tiny]", "[red]")


@pytest.mark.parametrize("rule", ["validation", "best"])
def test_breakdown_scores_subset_at_threshold_of_whole_test_set(run, with_attributes, rule):
    tables = "tables: [{by: area}, {title: Large, where: {area: [5%, 10%]}}]"
    replace_in_file("study.yaml", "stages:", f"score: {{metrics: f1, threshold: {rule}}}\n{tables}\nstages:")
    threshold, test = get_score_row(run().record, "red", threshold=rule)["cut"], create_custom_dataset().test
    images, masks = np.split(test.gather_pixels(range(16)), [3], axis=1)
    flagged = 1 / (1 + np.exp(-(images[:, 0] / 255 - 0.5) * 8)) > threshold

    def format_expected_cell(*areas):
        selected = np.array([AREAS[int(cached.sample.name.split("_")[1]) % 3] in areas for cached in test])
        value = f1_score(
            masks.reshape(16, -1)[selected], flagged.reshape(16, -1)[selected], average="samples"
        )
        return f"**{value:.3f}**"

    by_area, large = read_page_tables(PAGE)[:2]
    assert by_area[0][2:5] == ["1% F1", "5% F1", "10% F1"]
    assert by_area[1][2:5] + large[1][2:3] == [
        *map(format_expected_cell, ["1%", "5%", "10%"]),
        format_expected_cell("5%", "10%"),
    ]
    assert "Only forgeries whose area is 5% or 10%" in PAGE.read_text()


def test_attribute_names_and_values_are_normalized(run, with_attributes):
    spellings = ("copy move", "copy move", "Copy\u00a0Move", "splicing")
    header, *rows = Path("pairs.csv").read_text().splitlines()
    lines = [f"{header},kind", *(f"{row},{spellings[index % 4]}" for index, row in enumerate(rows))]
    Path("pairs.csv").write_text("\n".join(lines), encoding="utf-8")
    tables = "[{by: Kind, where: {KIND: [SPLICING, COPY MOVE]}}, {where: {kind: Copy Move}}]"
    replace_in_file("study.yaml", "stages:", f"score: {{metrics: f1}}\ntables: {tables}\nstages:")
    run()
    by_kind, filtered = read_page_tables(PAGE)[:2]
    assert by_kind[0][2:4] == ["splicing F1", "copy move F1"]
    assert filtered[1][2] == by_kind[1][3] != by_kind[1][2]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("{by: aera}", "did you mean 'area'?"),
        ("{where: {area: 7%}}", "no image has area '7%'"),
        ("{stages: mian}", "did you mean 'main'?"),
        ("{datasets: other}", "do not test on 'other'"),
        ("{detectors: blue}", "no row is labelled 'blue'"),
        ("{attacks: true}", "lists 'attacks'"),
    ],
)
def test_invalid_table_is_rejected_before_training(run, with_attributes, table, message):
    assert message in run("--set", f"tables=[{table}]", status=2).stderr
    assert not Path("runs/jobs").exists()


def test_matrix_has_one_row_per_stage(run):
    other = "other: {images: images, masks: masks, split: {train: 4, val: 4, test: 4, by: image}}"
    replace_in_file("study.yaml", "data:", f"tables: [{{matrix: true, metrics: f1}}]\ndata:\n  {other}")
    replace_in_file("study.yaml", "by: image}}", "by: image, seed: 1}}")
    replace_in_file("study.yaml", "[mine]}", "[mine, other]}\n  second: {train_on: other, test_on: [other]}")
    record = run().record
    values = [
        get_score_row(record, "tiny", stage=stage, dataset=name)["value"]
        for stage, name in (("main", "mine"), ("main", "other"), ("second", "other"))
    ]
    first, second, third = (f"{value:.3f}" for value in values)
    rows = [[cell.strip("†") for cell in row] for row in read_page_tables(PAGE)[0][1:3]]
    assert rows == [["tiny", "main", first, second], ["tiny", "second", "–", third]]


def test_published_scores_are_separate_and_not_inherited(run):
    published = "{title: Theirs, columns: [A, B], metrics: f1, rows: {Rival: [0.990, null], X: [0.5, 0.125]}}"
    replace_in_file("study.yaml", "stages:", f"published: [{published}]\nstages:")
    run()
    ranking, published_table = read_page_tables(PAGE)[0], find_table("As published", PAGE)
    assert published_table == [
        ["As published", "A F1", "B F1"],
        ["Rival", "0.990", "–"],
        ["X", "0.500", "0.125"],
    ]
    assert ranking[1][:2] == ["1", "tiny"]
    Path("variant.yaml").write_text("extends: study.yaml")
    assert not make_plan("variant.yaml").protocol.published


def test_backbone_option_adds_rows_with_costs(run):
    replace_in_file("detectors/tiny.py", 'notes: str = ""', 'backbone: str = "4"')
    replace_in_file(
        "detectors/tiny.py", "        self.layers =", "        width = int(backbone)\n        self.layers ="
    )
    add_detector("red", "images[:, :1]")
    replace_in_file("study.yaml", "[tiny]", "[red, {name: tiny, label: Narrow, options: {backbone: '2'}}]")
    run("--backbone", "2", "--backbone", "50")
    costs = find_table("GFLOPs", PAGE)
    assert [row[:3] for row in costs[1:]] == [["Narrow", "–", "63"], ["tiny (50)", "–", "1,551"]]
    jobs = read_record(PAGE.with_suffix(".json")).jobs
    assert [job.flops for job in jobs] == [2 * 16 * 16 * width * (27 + 1) for width in (2, 50)]
    assert all(job.images_per_second > 0 for job in jobs)
    assert "no row takes" in run("--detector", "red", "--backbone", "2", status=2).stderr


def test_unknown_backbone_is_rejected_before_training(run):
    message = run(
        "--detector", "tripinet", "--backbone", "resnet18", "--backbone", "resnet81", status=2
    ).stderr
    assert "unknown backbone 'resnet81'" in message and not Path("runs/jobs").exists()


def test_flops_include_attention_and_lstms():
    class Fused(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(8, 4)

        def forward(self, images):
            return self.lstm(torch.nn.functional.scaled_dot_product_attention(images, images, images)[0])

    attention, gates = 3 * 2 * (8 * 8 * 8), 24 * 4 * 4 * (8 + 4)
    assert count_flops(Fused(), torch.rand(1, 3, 8, 8)) == 2 * (attention + gates)
