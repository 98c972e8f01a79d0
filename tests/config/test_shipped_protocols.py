"""Run every shipped protocol on dummy datasets, through to its leaderboard.

Most detectors are replaced by a stub, unless pytest runs with --all-detectors. Those of a protocol that
trains nothing always are, since released weights need a download.
"""

import json
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from harness.config.catalog import DATASETS, DETECTORS, PROTOCOLS
from harness.data.sampling import apportion_samples
from harness.inference.registry import DetectorFile
from harness.runner.plan import make_plan
from tests.dummy_datasets import DummyDatasets
from tests.stubs import write_lama_stub, write_mi_gan_stub
from tests.support import find_table, parse_markdown_tables

REAL_DETECTORS = {"splicing": "rru-net", "inpainting": "mpif-net", "tripinet-robustness": "tripinet"}

SPLICING = (
    "J-LSTM, SG-CRF, MFCN, H-LSTM, ManTra-Net, RRU-Net, DenseFCN, MTSE-Net, TriPINet VGG-11, TriPINet VGG-16"
)
COPY_MOVE = "BusterNet, CMSDNet, TriPINet"
COVERAGE = "COVERAGE (source and target)"
ROBUST = "TriPINet, H-LSTM, ManTra-Net"
INPAINTING = "FCN, MVSS-Net, HP-FCN, IID-Net, MPIF-Net, PSCC-Net"
HOLES = [f"{shape}, {area}%" for shape in ("circle", "rectangle", "irregular") for area in (1, 5, 10)]
NOISES = [f"JPEG 75 + noise {snr} dB" for snr in (50, 40, 30)]
POOLS = "5GAP, 4GAP+1GMP, 2GAP+3GMP, 1GAP+4GMP, 5GMP, 4GMP+1GAP, 3GMP+2GAP, 2GMP+3GAP, 1GMP+4GAP"
FUSIONS = "Add then Add, Cat then Cat, Add then GA, Cat then GA, CMDA then Add, CMDA then Cat"
ON_CPU, SPLICED = "TriPINet (ResNet-18), timm-seg", ["CASIA v1 splices", "Columbia", "Average"]
F1_IOU, RATES = ["F1", "IoU"], ["F1", "IoU", "TPR", "FPR"]

# The rows, columns and metrics of each table, as the papers have them.
TABLES = {
    "splicing": [(SPLICING, ["CASIA v2", "CASIA v1 splices", "Columbia", "Carvalho", "Average"], F1_IOU)],
    "copy-move": [
        (COPY_MOVE, ["Generated", "CASIA-CMFD (source and target)", "CoMoFoD", COVERAGE, "Average"], F1_IOU),
        (COPY_MOVE, ["CASIA-CMFD (source and target)", "CoMoFoD", COVERAGE, "Average"], F1_IOU),
    ],
    "tripinet-backbones": [("ResNet-18, ResNet-34, ResNet-50, VGG-11, VGG-16, VGG-19", ["CASIA v2"], F1_IOU)],
    "tripinet-ablations": [
        (f"Full model, {rows}", ["CASIA v2"], F1_IOU) for rows in (FUSIONS, POOLS, "BCE, BCE+SSIM, BCE+IoU")
    ],
    "tripinet-robustness": [
        (ROBUST, ["no attack", *(f"JPEG {quality}" for quality in range(100, 40, -10)), "Average"], ["F1"]),
        (
            ROBUST,
            [
                "no attack",
                *(f"blur {kernel_size}×{kernel_size}" for kernel_size in range(5, 30, 6)),
                "Average",
            ],
            ["F1"],
        ),
    ],
    "inpainting": [
        *((INPAINTING, [*HOLES, "Average"], metrics) for metrics in (F1_IOU, ["TPR", "FPR"])),
        (INPAINTING, ["no attack", "JPEG 95", "JPEG 75", *NOISES, "Average"], F1_IOU),
        *((INPAINTING, [inpainter], RATES) for inpainter in ("MI-GAN", "Exemplar", "Telea")),
        (INPAINTING, ["LaMa", "MI-GAN", "Exemplar", "Telea"], ["F1"]),
    ],
    "mpif-net-ablations": [
        ("MPN, MPN-C, MPN-F4, MPN-F16, MPN-F32", ["LaMa"], F1_IOU),
        ("MPN, MPN-B, MPN-F16, MPN-F16-B", ["LaMa"], F1_IOU),
    ],
    "cross-dataset": [
        (
            "TriPINet, timm-seg, ManTra-Net, MVSS-Net, PSCC-Net",
            ["CASIA v1", "Columbia", "COVERAGE (target only)", "NIST16", "IMD2020", "Average"],
            ["F1"],
        )
    ],
    "splicing-cpu": [
        (f"{ON_CPU}, J-LSTM, SG-CRF, MFCN, H-LSTM, RRU-Net, DenseFCN, MTSE-Net", SPLICED, F1_IOU)
    ],
    "splicing-256-cpu": [("timm-seg (256×256 and longer training)", SPLICED, F1_IOU)],
    "copy-move-cpu": [
        (f"{ON_CPU}, BusterNet, CMSDNet", [*first, "CoMoFoD", COVERAGE, "Average"], F1_IOU)
        for first in ([], ["Generated"])
    ],
    "inpainting-cpu": [
        (f"{INPAINTING} (from scratch), timm-seg", columns, metrics)
        for columns, metrics in (
            (["CocoGlide"], F1_IOU),
            (["Telea", "CocoGlide", "Average"], F1_IOU),
            (["no attack", "JPEG 95", "JPEG 75", *NOISES, "Average"], ["F1"]),
        )
    ],
    "backbones-cpu": [
        ("ConvNeXt-Atto, ResNet-18, ResNet-34, ResNet-50, VGG-16, DINOv2-S", ["Columbia"], F1_IOU)
    ],
    "splits-cpu": [
        (ON_CPU, [*(f"{dataset} {split} {seed}" for seed in range(3)), "Average"], ["F1"])
        for dataset in ("Columbia", "CoMoFoD")
        for split in ("random", "grouped")
    ],
    "regression": [("TriPINet (tiny ResNet), MPIF-Net", ["Generated"], F1_IOU)],
    "demo": [("TriPINet (untrained ResNet-18), MPIF-Net, FCN, HP-FCN", ["Generated"], F1_IOU)],
}
TABLES |= {
    f"{name}-gpu": [(f"{row}, timm-seg", *rest) for _, *rest in TABLES[f"{name}-cpu"]]
    for name, row in (
        ("splicing", "TriPINet VGG-16"),
        ("copy-move", "TriPINet VGG-16"),
        ("inpainting", "MPIF-Net"),
    )
}
TABLES |= {f"{name}-strict": TABLES[name] for name in ("splicing", "copy-move")}
FIELD_PROTOCOLS = ("mvss", "cat")
FIELD_ROWS = (
    "IML-ViT, Mesorch, SparseViT, TruFor, CAT-Net (native crops), MVSS-Net, PSCC-Net, ManTra-Net, timm-seg"
)
FIELD_TEST_SETS = ["CASIA v1", "Columbia", "COVERAGE (target only)", "NIST16"]
TABLES["mvss"] = [
    (f"{FIELD_ROWS}, DINO-LoRA (ViT-L rank 64)", [*columns, "Average"], ["F1"])
    for columns in ([*FIELD_TEST_SETS, "IMD2020"], ["no attack", "JPEG 50"], ["no attack", "blur 23×23"])
]
TABLES["cat"] = [(f"{FIELD_ROWS}, DINO-LoRA (ViT-L rank 32)", [*FIELD_TEST_SETS, "Average"], ["F1"])]
TABLES["released"] = [
    (
        ", ".join(make_plan("released").protocol_labels),
        ["COVERAGE (target only)", "CocoGlide", "Columbia", "CASIA v1", "Average"],
        ["AUC", "F1"],
    )
]
PUBLISHED = {"splicing": 1, "copy-move": 2, "tripinet-backbones": 1, "tripinet-ablations": 3, "inpainting": 6}
PUBLISHED |= {"mpif-net-ablations": 2, "mvss": 3, "cat": 2, "released": 1}

STUB_SOURCE = """\
import torch
from harness import Detector
class Stub(Detector):
    title = {title!r}
    def __init__(self, {options}):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 1, 1).requires_grad_({is_trainable})
    def forward(self, images):
        return self.layer(images)
"""


@pytest.fixture(scope="module")
def dummy_data(tmp_path_factory):
    root = DummyDatasets(tmp_path_factory.mktemp("data")).write_datasets(*DATASETS.list_entries())
    checkpoint = root / "stub.safetensors"
    save_file({"layer.weight": torch.ones(1, 3, 1, 1), "layer.bias": torch.tensor([-2.0])}, checkpoint)
    return root, {
        "checkpoint": checkpoint,
        "lama": write_lama_stub(root / "lama.onnx"),
        "mi-gan": write_mi_gan_stub(root / "mi-gan.onnx"),
    }


def list_size_overrides(plan, weights):
    yield from ("size=32", "train.epochs=1", "train.batch=4")
    if plan.name in FIELD_PROTOCOLS:
        yield from ("train.schedule.warmup_epochs=0.5", "train.accumulate=2", "train.samples_per_epoch=8")
    if plan.name == "mvss":
        yield from ("stages.jpeg.attacks=jpeg 50", "stages.blur.attacks=blur 23")
    if plan.name == "cat":  # it inherits the attacks of mvss
        yield from ("stages.jpeg=null", "stages.blur=null", "tables=[{title: Without attacks}]")
    for index, spec in enumerate(plan.specs):
        if spec.size:
            yield f"detectors.{index}.size={64 if spec.size > plan.protocol.size else 24}"
        if spec.checkpoint:
            yield f"detectors.{index}.checkpoint={weights['checkpoint']}"
        for option, value in (("pretrained", "false"), ("working_size", 64), ("tiny", "true")):
            if option in spec.file.get_option_types():
                yield f"detectors.{index}.options.{option}={value}"
    for name in plan.protocol.datasets:
        data = plan.protocol.data[name]
        if data.split:
            test = (40 if data.generate else 4) * bool(data.split.test)
            yield f"data.{name}.split={{train: 8, val: 4, test: {test}}}"
        if name == "casia2" and plan.name in FIELD_PROTOCOLS:  # includes the image that leaks into CASIA v1
            yield "data.casia2.split={train: 0.95, val: 0.05}"
        if data.card == "tampcoco":  # as at its real size
            yield f"data.{name}.lazy=true"
        if data.generate:
            yield f"data.{name}.generate.count=54"
        if data.generate and data.generate.inpainter in weights:
            yield f"data.{name}.generate.weights={weights[data.generate.inpainter]}"
        if data.generate and data.generate.simple:
            yield f"data.{name}.split={{train: 0.5, val: 0.25, test: 0.25}}"


@pytest.mark.parametrize("name", PROTOCOLS.list_entries())
def test_protocol_produces_tables_of_its_paper(harness, dummy_data, name, request):
    root, weights = dummy_data
    plan = make_plan(name)
    settings = [
        argument for override in list_size_overrides(plan, weights) for argument in ("--set", override)
    ]
    is_trained = any(job.training_config for job in plan.jobs)
    Path("detectors").mkdir()
    for detector in {spec.file.name for spec in plan.specs} - {REAL_DETECTORS.get(name)}:
        if not (is_trained and request.config.getoption("--all-detectors")):
            file = DetectorFile(DETECTORS.find_path(detector))
            options = ", ".join(f"{option}=None" for option in file.get_option_types())
            Path("detectors", file.path.name).write_text(
                STUB_SOURCE.format(title=file.title, options=options, is_trainable=is_trained)
            )
    result = harness("run", name, "--data-root", str(root), "--device", "cpu", "--json", *settings)
    record, (page,) = json.loads(result.stdout), Path("leaderboards").glob(f"{name}-*.md")
    sections = page.read_text().partition("Forged test images only")[0].split("\n## ")
    shown = [tables for section in sections if (tables := parse_markdown_tables(section))]
    baselines = ["*Flag everything*", *["*Mean training mask*"] * is_trained]
    for tables, (labels, columns, metrics) in zip(shown, TABLES[name], strict=True):
        scores = {}
        for header, *rows in tables:
            label_index = header.index("Detector")
            assert {row[label_index] for row in rows} == {*labels.split(", "), *baselines}
            scores |= {
                title: cells
                for title, *cells in zip(header, *rows, strict=True)
                if title.endswith((*RATES, "AUC"))
            }
        assert scores.keys() == {f"{column} {metric}" for column in columns for metric in metrics}
        assert all(
            0 <= float(cell.split()[0].strip("*†")) <= 1 for cells in scores.values() for cell in cells
        )
    is_default_scoring = (record["score"]["average"], record["score"]["threshold"]) == ("image", "validation")
    has_default_scores = "per image, at the validation threshold" in "".join(sections)
    assert has_default_scores == (is_trained and not is_default_scoring)
    assert len(record["published"]) == PUBLISHED.get(name, 0)
    if name.endswith("strict"):
        assert is_default_scoring and not any(
            test["leaked"] for stage in record["stages"] for test in stage["tests"]
        )
    if name in FIELD_PROTOCOLS:
        stage = record["stages"][0]
        leaked_counts = {test["dataset"]: test["leaked"] for test in stage["tests"]}
        assert stage["dropped"] == 0 and leaked_counts["casia1"] > 0
    if name == "splicing":
        published = find_table("As published", page)
        assert ["RTAG", "0.815", "–", "0.823", "–", "–"] in published
        assert not {"C2R-Net", "RTAG", "MCNL-Net"} & {row["detector"] for row in record["scores"]}


@pytest.mark.parametrize("name", ["splicing", "copy-move"])
def test_published_averages_match_published_values(name):
    for published in make_plan(name).protocol.published:
        for scores in (row for row in published.rows.values() if None not in row):
            for *values, average in (scores[::2], scores[1::2]):
                assert sum(values) / len(values) == pytest.approx(average, abs=1e-3)


@pytest.mark.parametrize("name", FIELD_PROTOCOLS)
def test_published_field_averages_match_published_values(name):
    tables = [table for table in make_plan(name).protocol.published if table.columns[-1] == "Average"]
    rows = [row for table in tables for row in table.rows.values() if None not in row]
    assert len(rows) >= 5
    for *values, average in rows:
        assert sum(values) / len(values) == pytest.approx(average, abs=1e-3)


def get_training_jobs(name):
    return {job.spec.file.name: job for job in make_plan(name).jobs if job.training_config}


@pytest.mark.parametrize("name", FIELD_PROTOCOLS)
def test_only_cat_net_keeps_the_original_pixels_and_no_row_is_antialiased(name):
    jobs = get_training_jobs(name)
    cat_net = jobs.pop("cat-net")
    config = cat_net.training_config
    assert (config.preprocess, config.augment, cat_net.inference.mode) == ("crop", [], "tile")
    assert all(len(job.training_config.augment) == 9 for job in jobs.values())
    if name == "mvss":
        assert jobs.pop("iml-vit").inference.format_summary() == "padded to 1024×1024"
    for job in jobs.values():
        assert job.inference.mode == job.training_config.preprocess == "resize"
        assert not job.inference.antialias and not job.training_config.antialias


def test_cat_repeats_the_rows_of_mvss_except_for_two():
    mvss, cat = (make_plan(name).protocol.detectors for name in FIELD_PROTOCOLS)
    differing_names = [first.name for first, second in zip(mvss, cat, strict=True) if first != second]
    assert differing_names == ["iml-vit", "dino-lora"]


def test_cat_draws_1840_images_from_each_of_seven_sources():
    protocol = make_plan("cat").protocol
    weights = list(map(Fraction, protocol.stages["train"].sampling_weights.values()))
    for job in get_training_jobs("cat").values():
        assert apportion_samples(job.training_config.samples_per_epoch, weights) == [1840] * 7
