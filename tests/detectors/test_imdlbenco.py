"""The wrapper for models with IMDLBenCo's interface, on a small model that is spread over three modules."""

import argparse
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

import harness as api
from harness import HarnessError
from harness.detector import to_loss_terms

MODEL = """\
import torch
from IMDLBenCo.registry import MODELS, POSTFUNCS
from torch import nn
from torch.nn import functional as F

from constants import EDGE_WEIGHT
from .layers import create_head


@POSTFUNCS.register_module()
def smallnet_post_func(sample):
    sample["brightness"] = sample["image"].mean(dim=0, keepdim=True).numpy()


@MODELS.register_module()
class SmallNet(nn.Module):
    def __init__(self, width: int = 4, image_size: int | None = None):
        super().__init__()
        self.head = create_head(width)

    def forward(self, image, mask, edge_mask, brightness, **others):
        logits = self.head(torch.cat([image, brightness], dim=1))
        region = F.binary_cross_entropy_with_logits(logits, mask)
        edge = F.binary_cross_entropy_with_logits(logits, mask, edge_mask)
        loss = region + EDGE_WEIGHT * edge
        return {
            "backward_loss": loss,
            "pred_mask": logits.sigmoid(),
            "pred_label": logits.amax(dim=(1, 2, 3)).sigmoid().squeeze(),
            "visual_loss": {"region": region, "edge": edge, "combined": loss},
        }
"""
LAYERS = """\
from torch import nn


def create_head(width):
    return nn.Sequential(nn.Conv2d(4, width, 3, padding=1), nn.Conv2d(width, 1, 1))
"""


@pytest.fixture
def model_file(working_directory):
    Path("models").mkdir()
    for name, source in {"small": MODEL, "layers": LAYERS, "constants": "EDGE_WEIGHT = 2\n"}.items():
        Path(f"models/{name}.py").write_text(source)
    return "models/small.py"


@pytest.fixture
def detector(model_file):
    return api.create_detector("imdlbenco", file=model_file)


def record_calls(detector):
    """Return a list that receives the keyword arguments and the result of each call of the model."""
    calls = []
    detector.model.register_forward_hook(lambda _, __, *call: calls.append(call), with_kwargs=True)
    return calls


def predict_with_outputs(detector, maps, scores=None):
    detector.model.forward = lambda **_: {"pred_mask": maps, "pred_label": scores}
    return detector(torch.rand(1, 3, 1, 4))


def test_forward_gives_normalized_images_and_no_ground_truth(detector):
    calls, images = record_calls(detector), torch.rand(1, 3, 8, 10)
    output = detector(images)
    ((inputs, outputs),) = calls
    torch.testing.assert_close(inputs["image"][:, 2], (images[:, 2] - 0.406) / 0.225)
    assert not any(inputs[name].any() for name in ("mask", "edge_mask", "label"))
    assert inputs["shape_mask"].all() and inputs["shape"].tolist() == [[8, 10]]
    torch.testing.assert_close(output.mask_logits.sigmoid(), outputs["pred_mask"])
    torch.testing.assert_close(output.image_logits.sigmoid(), outputs["pred_label"][None])
    assert not [name for name in sys.modules if name.startswith("IMDLBenCo")]


def test_loss_is_backward_loss_with_an_edge_band_that_ignores_padding(detector):
    calls, masks, valid_masks = record_calls(detector), torch.zeros(2, 1, 24, 24), torch.zeros(2, 1, 24, 24)
    valid_masks[..., :20, :18], masks[0, :, 6:20, 5:18] = 1, 1
    loss, terms = to_loss_terms(detector.loss(torch.rand(2, 3, 24, 24), masks, valid_masks=valid_masks))
    ((inputs, outputs),) = calls
    assert loss.requires_grad and loss == outputs["backward_loss"] and terms == outputs["visual_loss"]
    cross, mask = np.zeros((7, 7), bool), masks[0, 0, :20, :18].bool().numpy()
    cross[3], cross[:, 3] = True, True
    expected = ndimage.binary_dilation(mask, cross) & ndimage.binary_dilation(~mask, cross)
    np.testing.assert_array_equal(inputs["edge_mask"][0, 0], np.pad(expected, ((0, 4), (0, 6))))
    assert inputs["label"].tolist() == [1, 0] and inputs["shape"].tolist() == [[20, 18]] * 2


@pytest.mark.parametrize(
    "values", [[0, 1e-30, 1e-12, 1e-7], [0.5, 1 - 1e-6, 1 - 2e-7, 1], [-0.1, 0.2, 0.5, 1.1]]
)
def test_extreme_probabilities_keep_their_ranking(detector, values):
    logits = predict_with_outputs(detector, torch.tensor(values).view(1, 1, 1, 4)).mask_logits.flatten()
    assert logits.isfinite().all() and (logits.sigmoid().diff() > 0).all()
    assert (logits.sigmoid() > 0.5).tolist() == [value > 0.5 for value in values]


@pytest.mark.parametrize(
    ("maps", "scores", "expected"),
    [
        (torch.tensor([[[[-3.0, 0, 1, 2]]]]), None, "pred_mask spans -3 to 2, so it is not probabilities"),
        (torch.zeros(1, 1, 8, 8), None, "set size: 8"),
        (torch.zeros(1, 1, 1, 4), torch.tensor(4.0), "image_head: false"),
        (None, None, "no tensor 'pred_mask'"),
    ],
)
def test_invalid_output_is_refused(detector, maps, scores, expected):
    with pytest.raises(HarnessError, match=expected):
        predict_with_outputs(detector, maps, scores)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "Small"}, "set the option 'model' to one of SmallNet"),
        ({"arguments": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        ({"arguments": {"image_size": 512}}, "set size: 512"),
    ],
)
def test_invalid_option_is_refused_before_training(run, model_file, options, expected):
    row = {"name": "imdlbenco", "options": {"file": model_file} | options}
    assert expected in run("--set", f"detectors=[{json.dumps(row)}]", status=2).stderr


def test_checkpoint_is_evaluated(harness, project, model_file, detector):
    state_dict = {name: torch.zeros_like(tensor) for name, tensor in detector.model.state_dict().items()}
    state_dict["head.0.weight"][0, 3, 1, 1] = state_dict["head.1.weight"][0, 0] = 1  # the logit is brightness
    torch.save({"model": state_dict, "epoch": 3, "args": argparse.Namespace(seed=42)}, "checkpoint-3.pth")
    options = ["--option", f"file={model_file}", "--checkpoint", "checkpoint-3.pth", "--size", "16"]
    report = json.loads(harness("evaluate", "imdlbenco", *options, "--dataset", ".", "--json").stdout)
    assert min(row["value"] for row in report["scores"] if row["metric"] == "auc") > 0.95


def test_job_follows_imported_modules_and_outlives_them(run, harness, model_file):
    def train_model(file):
        run("--set", f"detectors=[{{name: imdlbenco, options: {{file: {file}}}}}]", "--set", "train.epochs=1")
        return set(Path("runs/jobs").glob("*/job.json"))

    jobs = train_model(model_file)
    assert train_model(model_file) == jobs
    shutil.copytree("models", "variant")
    Path("variant/constants.py").write_text("EDGE_WEIGHT = 3\n")
    assert len(train_model("variant/small.py")) == 2
    Path("models/layers.py").write_text(LAYERS.replace("3, padding=1", "1"))
    assert len(train_model(model_file)) == 3
    shutil.rmtree("models"), shutil.rmtree("variant")
    job = jobs.pop().parent
    for _ in range(2):  # the second load finds the job's modules imported
        assert api.load_detector(job, device="cpu").model.head[0].kernel_size == (3, 3)
    harness("predict", str(job), "images/photo0_0.png", "--device", "cpu")


def test_passes_the_quick_checks(harness, model_file, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    harness("verify", "imdlbenco", "--option", f"file={model_file}", "--quick", "--size", "32")
