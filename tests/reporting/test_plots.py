"""The content, layout and caching of plots."""

import subprocess
import sys
from io import StringIO
from itertools import combinations, product
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.colors import to_rgb
from skimage.color import deltaE_ciede2000, rgb2lab

from harness.artifacts.record import (
    ColumnEntry,
    CurveRow,
    Record,
    SeedScore,
    StageEntry,
    TableEntry,
    read_record,
    serialize_record,
)
from harness.reporting.plots import drawing, list_plots, write_plots
from harness.reporting.plots.chart import COLORS, assign_styles
from harness.reporting.plots.charts import create_charts
from harness.reporting.score_table import ScoreTable
from tests.stored.make import STORED
from tests.support import get_score_row

TEMPLATE = read_record(STORED / "record-2.json")
ATTACKS = {
    None: 0.8,
    "jpeg 50": 0.5,
    "jpeg 75": 0.6,
    "jpeg 90": 0.7,
    "blur 11": 0.3,
    "blur 3": 0.75,
    "jpeg 75 + noise 30": 0.2,
    "jpeg 75 + noise 50": 0.4,
}
AREA_FILTER = {"area": ["5%", "10%"]}
SPECIAL_LABELS = ["_a $x^$ <b>&", "n" * 150 + "1", "n" * 150 + "2", "Ünï 改ざん\x00\n", "many words " * 20]


def create_table(attacks=(None,), where=None, **fields):
    columns = [ColumnEntry(stage="tune", dataset="set", attack=name, where=where or {}) for name in attacks]
    return TableEntry(metrics=["f1"], columns=columns, **fields)


def create_stage(name, parent=None, test_sets=()):
    return StageEntry(name=name, parent=parent, train_on=[], dropped_count=0, test_sets=list(test_sets))


def create_record(labels=("A", "B"), attacks=ATTACKS, title="Set", stage="pre"):
    """Create two stages and test the second. Each detector scores 0.01 less than the previous one."""
    evaluation = {"metrics": ["f1"], "average": "pooled", "threshold_rule": "best"}
    test_set = TEMPLATE.stages[-1].test_sets[0].replace(dataset="set")
    record = TEMPLATE.replace(
        seeds=[0],
        evaluation=TEMPLATE.evaluation.replace(
            **evaluation, sweep={"start": 0.25, "stop": 0.75, "step": 0.25}
        ),
        datasets=[TEMPLATE.datasets[0].replace(name="set", title=title)],
        stages=[create_stage(stage), create_stage("tune", stage, [test_set])],
        tables=[create_table(), create_table(attacks, is_breakdown=True)],
        detectors=[TEMPLATE.detectors[0].replace(label=label) for label in labels],
        **{field: [] for field in ("jobs", "scores", "breakdowns", "curves", "table_averages")},
    )
    for index, label in enumerate(labels):
        identity = {"detector": label, "stage": "tune", "dataset": "set", "is_trivial_baseline": False}
        record.curves.append(CurveRow(**identity, f1=[0.3, 0.6, 0.8 - index / 100]))
        for attack, average, rule in product(attacks, ("pooled", "image"), ("best", "validation")):
            value = attacks[attack] - index / 100 if (average, rule) == ("pooled", "best") else 0.1
            row = TEMPLATE.scores[0].replace(
                **identity, attack=attack, metric="f1", average=average, seeds=[]
            )
            row.value, row.interval, row.threshold_rule = value, [value - 0.05, value + 0.02], rule
            row.threshold_value = 0.5 if (attack, average, rule) == (None, "pooled", "validation") else 0.75
            record.scores.append(row)
        for name, seconds in ((stage, 100), ("tune", 10 + index)):
            job = TEMPLATE.jobs[0].replace(
                detector=label, stage=name, seconds=seconds, epochs=3, selected_epoch=2
            )
            job.history = {
                "train_loss": [3, 2, 1],
                "val_loss": [4, 2.5, 3 + index],
                "val_f1": [0.2, 0.5, 0.4],
            }
            scale = index + 1
            job.parameter_count, job.flops, job.images_per_second = (
                1000 * scale,
                5_000_000 * scale,
                90 / scale,
            )
            record.jobs.append(job)
    return record


def draw_figure(record, file_name):
    scores = ScoreTable(record)
    (chart,) = (chart for chart in create_charts(scores) if chart.plot.file_name == file_name)
    with drawing.use_plot_style():
        return drawing.create_figure(chart, assign_styles(scores))


def get_points(axes, label, *, markers=False):
    """Return the concatenated points of the lines of `label`, or of its markers."""
    lines = [
        line for line in axes.lines if line.get_label() == label and (line.get_ls() == "None") == markers
    ]
    return [point for line in lines for point in line.get_xydata().round(6).tolist()]


def get_y_values(axes, label):
    return [y for _, y in get_points(axes, label)]


def get_captions(record):
    return {plot.file_name: plot.caption for plot in list_plots(record)}


def test_caption_names_rows_with_legacy_scores():
    record = create_record()
    record.evaluation.metrics = record.tables[0].metrics = ["iou"]
    record.evaluation.threshold_rule = "validation"
    record.scores = [row.replace(metric="iou", is_legacy=row.detector == "B") for row in record.scores]
    for file_name in ("cost.svg", "robustness.svg"):
        assert "The exception is the IoU of B, which an earlier release" in get_captions(record)[file_name]


def test_plots_name_copy_move_convention():
    record = create_record()
    record.datasets[0].copy_source = False
    assert "Set (target only)" in get_captions(record)["cost.svg"]
    for file_name in ("threshold.svg", "robustness.svg"):
        assert draw_figure(record, file_name).axes[0].get_title() == "Set (target only)"


def test_threshold_curve_matches_recorded_scores(run):
    record = run().record
    (axes,) = draw_figure(Record.model_validate(record), "threshold.svg").axes
    curve, ((_, marker_f1),) = dict(get_points(axes, "tiny")), get_points(axes, "tiny", markers=True)
    for rule, value in {"fixed": curve[0.5], "best": max(curve.values()), "validation": marker_f1}.items():
        assert value == pytest.approx(get_score_row(record, "tiny", threshold=rule)["value"], abs=1e-4)
    for file_name in ("threshold.svg", "training.svg", "losses.svg"):
        assert f"(study/{file_name})" in Path("leaderboards/study.md").read_text()
        assert Path("leaderboards/study", file_name).is_file()


def test_markers_are_at_validation_threshold_of_each_seed():
    record = create_record()
    (axes,) = draw_figure(record, "threshold.svg").axes
    assert get_points(axes, "B") == [[0.25, 0.3], [0.5, 0.6], [0.75, 0.79]]
    assert get_points(axes, "B", markers=True) == [[0.5, 0.6]]
    assert "peaks are oracle figures" in get_captions(record)["threshold.svg"]
    for row in record.scores:
        row.seeds, row.threshold_value = [SeedScore(value=0, threshold_value=0.25), *row.seed_scores], None
    (axes,) = draw_figure(record, "threshold.svg").axes
    assert get_points(axes, "B", markers=True) == [[0.25, 0.3], [0.5, 0.6]]


def test_attack_levels_are_sorted_by_strength():
    rescaled = {"rescale 2": 0.45, "rescale 0.5": 0.35, "rescale 1.5": 0.55, "rescale 0.8": 0.65}
    panels = draw_figure(create_record(attacks=ATTACKS | rescaled), "robustness.svg").axes
    tick_labels = [
        [" ".join(label.get_text().split()) for label in axes.get_xticklabels()] for axes in panels
    ]
    assert list(zip(tick_labels, [get_y_values(axes, "A") for axes in panels], strict=True)) == [
        (["none", "90", "75", "50"], [0.8, 0.7, 0.6, 0.5]),
        (["none", "3", "11"], [0.8, 0.75, 0.3]),
        (["none", "JPEG 75", "50", "30"], [0.8, 0.6, 0.4, 0.2]),
        (["none", "1.5", "2"], [0.8, 0.55, 0.45]),
        (["none", "0.8", "0.5"], [0.8, 0.65, 0.35]),
    ]
    assert {axes.get_ylabel() for axes in panels} == {"F1 (oracle)"}
    assert len({axes.get_ylim() for axes in panels}) == 1
    assert panels[0].collections[0].get_segments()[0][:, 1] == pytest.approx([0.75, 0.82])


def test_attacks_on_filtered_test_set_use_breakdown_scores():
    record = create_record(attacks={None: 0.8, "jpeg 75": 0.6})
    record.tables[1] = create_table([None, "jpeg 75"], AREA_FILTER)
    record.breakdowns = [row.replace(where=AREA_FILTER, value=row.value + 0.1) for row in record.scores]
    (axes,) = draw_figure(record, "robustness.svg").axes
    assert get_y_values(axes, "A") == [0.9, 0.7]
    assert axes.get_title() == "Set; only where area is 5% or 10%"


def test_cost_sums_required_stages_and_omits_unknown_values():
    record = create_record("ABC")
    record.stages.append(create_stage("unrelated"))
    record.jobs.append(record.jobs[2].replace(stage="unrelated", seconds=5000))
    record.jobs[0].flops = 0
    record.seeds, record.jobs = [0, 1], record.jobs + [job.replace(seed=1) for job in record.jobs]
    panels = draw_figure(record, "cost.svg").axes
    assert {axes.get_xlabel(): get_points(axes, "B", markers=True) for axes in panels} == {
        "Parameters": [[2000, 0.79]],
        "FLOPs per image": [[1e7, 0.79]],
        "Images per second": [[45, 0.79]],
        "Training time in seconds": [[111, 0.79]],
    }
    assert [len(get_points(axes, "A", markers=True)) for axes in panels] == [1, 0, 1, 1]
    assert "covers only pre and tune" in get_captions(record)["cost.svg"]


def test_training_curves_mark_selected_epoch_and_scale_losses_separately():
    record = create_record()
    record.jobs[2].history["val_loss"] = [4000, 2.5, 4]
    axes, _ = draw_figure(record, "training.svg").axes
    assert get_points(axes, "A") == [[1, 0.2], [2, 0.5], [3, 0.4]]
    assert get_points(axes, "A", markers=True) == [[2, 0.5]]
    first, second = draw_figure(record, "losses.svg").axes
    assert (get_y_values(first, "A"), get_y_values(first, "B")) == ([4, 2.5, 3] * 2, [])
    assert list(first.lines[0].get_ydata()) == [3, 2, 1]
    assert get_points(first, "A", markers=True) == [[0, 2.5], [1, 2.5]]
    assert (first.get_yscale(), second.get_yscale()) == ("linear", "log")


def test_failed_and_external_rows_omit_missing_data_and_keep_styles_stable():
    record = create_record(["failed", "external", "B", "C"])
    record.jobs[:4] = [record.jobs[1].replace(status="failed", history={}, parameter_count=None)]
    record.curves.pop(0)
    record.scores = [
        row
        for row in record.scores
        if row.detector != "failed" and (row.detector, row.attack) != ("external", "jpeg 75")
    ]
    figures = {file_name: draw_figure(record, file_name) for file_name in get_captions(record)}
    assert np.isnan(get_y_values(figures["robustness.svg"].axes[0], "external")).tolist() == [0, 0, 1, 0]
    assert [text.get_text() for text in figures["cost.svg"].legends[0].texts] == ["B", "C"]
    lines = [line for figure in figures.values() for axes in figure.axes for line in axes.lines]
    assert len(figures) == 5 and not any(line.get_label() == "failed" for line in lines)
    styles = {(line.get_color(), line.get_marker()) for line in lines if line.get_label() == "B"}
    assert styles == {(COLORS[2], "None"), (COLORS[2], "^")}


def test_tables_with_detector_subsets_get_separate_panels():
    record = create_record("ABC")
    record.tables = [create_table(title=name, detectors=list(name)) for name in ("AB", "AC")]
    labels_by_title = {
        axes.get_title(): "".join(label for label in "ABC" if get_points(axes, label))
        for axes in draw_figure(record, "threshold.svg").axes
    }
    assert labels_by_title == {"Set; AB": "AB", "Set; AC": "AC"}


def test_record_without_curves_or_jobs_has_no_plots():
    assert list_plots(create_record("A", attacks={None: 0.8}).replace(curves=[], jobs=[])) == []


# Machado, Oliveira and Fernandes, 2009, at full severity, on linear RGB.
@pytest.mark.parametrize(
    "simulation_matrix",
    [
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    ],
    ids=["deuteranopia", "protanopia"],
)
def test_styles_are_distinct_under_color_vision_deficiency(simulation_matrix):
    linear = np.array([to_rgb(color) for color in COLORS]) ** 2.2
    simulated = rgb2lab((linear @ np.transpose(simulation_matrix)).clip(0, 1) ** (1 / 2.2))
    assert min(deltaE_ciede2000(*pair) for pair in combinations(simulated, 2)) > 14
    record = create_record(list(map(str, range(35))))
    styles = [style for style in assign_styles(ScoreTable(record)).values() if style.marker]
    assert len({(style.color, style.dashes) for style in styles}) == 35
    assert len({(style.color, style.marker) for style in styles}) == 35


def list_visible_tick_labels(axis):
    low, high = axis.get_view_interval()
    pairs = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True)
    return [label for location, label in pairs if low <= location <= high]


@pytest.mark.parametrize(
    "labels", [SPECIAL_LABELS, [f"Variant {index}" for index in range(13)]], ids=["special", "many"]
)
def test_labels_are_not_clipped_and_do_not_overlap(labels):
    dense_attacks = {f"jpeg {level}": 0.5 for level in range(100, 0, -5)}
    record = create_record(labels, ATTACKS | dense_attacks, title="Long $title$ " * 20, stage="stage" * 20)
    for file_name in get_captions(record):
        figure = draw_figure(record, file_name)
        texts = list(figure.legends[0].texts)
        assert len({text.get_text() for text in texts}) == (1 if file_name == "losses.svg" else len(labels))
        with drawing.use_plot_style():
            renderer = RendererSVG(*figure.bbox.size, StringIO())
            figure.draw(renderer)
            for axes in figure.axes:
                texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
                texts += list_visible_tick_labels(axes.xaxis) + list_visible_tick_labels(axes.yaxis)
            boxes = {text: text.get_window_extent(renderer) for text in texts if text.get_text()}
        boxes |= {axes: axes.bbox for axes in figure.axes}
        assert [
            artist for artist, box in boxes.items() if figure.bbox.count_contains(box.corners()) < 4
        ] == []
        assert [pair for pair in combinations(boxes, 2) if boxes[pair[0]].overlaps(boxes[pair[1]])] == []


def test_labels_are_literal_svg_text(tmp_path):
    write_plots(create_record(SPECIAL_LABELS).replace(jobs=[]), tmp_path)
    texts = list(ElementTree.parse(tmp_path / "threshold.svg").getroot().itertext())
    assert {"_a $x^$ <b>&", "Ünï 改ざん"} <= set(texts)


def test_only_stale_plots_are_redrawn_and_user_files_are_kept(tmp_path, monkeypatch):
    record, rc_params = create_record(), dict(matplotlib.rcParams.copy())
    write_plots(record, tmp_path)
    assert dict(matplotlib.rcParams.copy()) == rc_params
    redrawn = []
    monkeypatch.setattr(drawing, "render_svg", lambda chart, _: redrawn.append(chart.plot.file_name) or "")
    record.curves[0].f1[0] = 0.31
    (tmp_path / "robustness.svg").write_bytes((tmp_path / "robustness.svg").read_bytes()[1:])
    write_plots(record, tmp_path)
    assert sorted(redrawn) == ["robustness.svg", "threshold.svg"]
    (tmp_path / "cost.svg").write_text("user content")
    write_plots(record.replace(jobs=[]), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"threshold.svg", "robustness.svg", "cost.svg"}


def test_output_is_identical_in_process_with_custom_matplotlibrc(tmp_path):
    (tmp_path / "record.json").write_text(serialize_record(create_record()), encoding="utf-8")
    record = read_record(tmp_path / "record.json")
    write_plots(record, tmp_path / "parent")
    (tmp_path / "matplotlibrc").write_text("font.size: 30\ntext.usetex: True\nsavefig.transparent: True\n")
    script = (
        "import sys; from pathlib import Path\n"
        "from harness.artifacts.record import read_record\n"
        "from harness.reporting.plots import write_plots\n"
        "record = read_record(Path('record.json')); write_plots(record, Path('parent'))\n"
        "assert 'matplotlib' not in sys.modules\n"
        "write_plots(record, Path('child')); assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for name in get_captions(record):
        assert (tmp_path / "parent" / name).read_bytes() == (tmp_path / "child" / name).read_bytes()
