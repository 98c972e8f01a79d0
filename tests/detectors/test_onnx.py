"""The wrapper for ONNX graphs, on pointwise graphs whose output is known."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness as api
from harness import HarnessError
from tests.support import find_table, replace_in_file

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.usefixtures("working_directory")

WEIGHTS = np.array([[1, -2, 3], [-4, 5, 2]], np.float32)
IMAGES = torch.randint(256, (2, 3, 6, 8), generator=torch.Generator().manual_seed(0)) / 255


def save_graph(
    path="net.onnx", weights=WEIGHTS[:1], shape=("N", 3, "H", "W"), activation="Identity", **options
):
    """Save a graph that mixes the channels by `weights`. With `score`, it also returns the map's maximum."""
    helper, equation = onnx.helper, "nhwc,oc->nhwo" if shape[3] == 3 else "nchw,oc->nohw"
    nodes = [
        helper.make_node("Einsum", ["image", "weights"], ["mixed"], equation=equation),
        helper.make_node(activation, ["mixed"], ["map"], **({"axis": 1} if activation == "Softmax" else {})),
        helper.make_node("ReduceMax", ["map"], ["score"], axes=[2, 3], keepdims=0),
    ]
    names = ["map", "score"] if options.pop("score", False) else ["map"]
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names],
        [onnx.numpy_helper.from_array(weights, "weights")],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path, **options
    )
    return path


def mix_channels(images, weights=WEIGHTS[0]):
    return (images * torch.tensor(weights)[:, None, None]).sum(dim=1, keepdim=True)


def standardize(images, mean, std):
    return (images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


@pytest.mark.parametrize("shape", [("N", 3, "H", "W"), (4, 6, 8, 3)])
@pytest.mark.parametrize(
    ("options", "expected_input"),
    [
        ({}, IMAGES),
        ({"normalization": "signed"}, 2 * IMAGES - 1),
        (
            {"normalization": "byte", "mean": [9, 8, 7], "std": [50, 60, 70]},
            standardize(255 * IMAGES, [9, 8, 7], [50, 60, 70]),
        ),
        (
            {"normalization": "imagenet", "channel_order": "bgr"},
            standardize(IMAGES[:, [2, 1, 0]], [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ),
    ],
)
def test_input_options(shape, options, expected_input):
    detector = api.create_detector("onnx", file=save_graph(shape=shape), **options)
    torch.testing.assert_close(detector(IMAGES).mask_logits, mix_channels(expected_input))


@pytest.mark.parametrize(
    ("channel_count", "activation", "output_type"),
    [(1, "Sigmoid", "probabilities"), (2, "Identity", "two-class"), (2, "Softmax", "probabilities")],
)
def test_output_types_give_logits(channel_count, activation, output_type):
    file = save_graph(weights=WEIGHTS[:channel_count], activation=activation)
    detector = api.create_detector("onnx", file=file, output_type=output_type)
    detector.check(16, file=Path(file), output_type=output_type)
    expected = mix_channels(IMAGES, WEIGHTS[0] if channel_count == 1 else WEIGHTS[1] - WEIGHTS[0])
    torch.testing.assert_close(detector(IMAGES).mask_logits, expected, rtol=0, atol=1e-3)


def test_image_output_is_the_image_logit():
    detector = api.create_detector("onnx", file=save_graph(score=True), output="map", image_output="score")
    torch.testing.assert_close(detector(IMAGES).image_logits, mix_channels(IMAGES).amax(dim=(1, 2, 3)))


@pytest.mark.parametrize(
    ("graph_options", "options", "expected"),
    [
        ({"shape": (1, 3, 32, 32)}, {}, "takes only 32×32 images, not 16×16; set size: 32"),
        ({"activation": "Sigmoid"}, {}, "set the option output_type"),
        ({"weights": WEIGHTS, "activation": "Softmax"}, {"output_type": "two-class"}, "sum to 1"),
        ({"weights": WEIGHTS}, {}, "has 2 channels"),
        ({}, {"output_type": "probabilities"}, "is not probabilities"),
        ({"score": True}, {}, "outputs: map, score"),
    ],
)
def test_check_refuses_a_wrong_setting(graph_options, options, expected):
    detector_class = type(api.create_detector("onnx", file=save_graph("valid.onnx")))
    with pytest.raises(HarnessError, match=expected):
        detector_class.check(16, file=Path(save_graph(**graph_options)), **options)


def test_job_follows_external_data_and_outlives_it(harness, project):
    def evaluate_graph(sign):
        shutil.rmtree("graph", ignore_errors=True), Path("graph").mkdir()
        weights = np.full((1, 3), sign, np.float32)
        save_graph(
            "graph/net.onnx", weights, save_as_external_data=True, location="net.data", size_threshold=0
        )
        options = ["--option", "file=graph/net.onnx", "--size", "16", "--dataset", ".", "--json"]
        scores = json.loads(harness("evaluate", "onnx", *options).stdout)["scores"]
        return next(row["value"] for row in scores if row["metric"] == "auc")

    assert evaluate_graph(1) > 0.95
    (job,) = Path("runs/jobs").glob("*/job.json")
    assert evaluate_graph(-1) < 0.05
    shutil.rmtree("graph")
    logits = api.load_detector(job.parent, device="cpu")(IMAGES).mask_logits
    torch.testing.assert_close(logits, IMAGES.sum(dim=1, keepdim=True))


def test_graph_has_its_own_leak_count(run, harness):
    save_graph("net.onnx", np.ones((1, 3), np.float32))
    row = "{name: onnx, label: a, options: {file: net.onnx}}"
    rows = f"{row}, {row.replace('label: a', 'label: b, trained_on: mine')}"
    replace_in_file("study.yaml", "detectors: [tiny]", f"detectors: [{rows}]")
    run()
    assert [row[-1] for row in find_table("Checkpoint", "leaderboards/study.md")[1:]] == ["unknown", "0 of 8"]
    assert "checkpoint" not in harness("check", "study.yaml", "--device", "cpu").output
