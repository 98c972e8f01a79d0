"""Every check must detect an injected defect, and pass valid designs that resemble one."""

import json
from pathlib import Path

import pytest
import torch
from sklearn.metrics import f1_score

from harness.inference.registry import DetectorFile
from harness.workflows.verification import training
from harness.workflows.verification.checks import CHECKS, run_check, verify_detector
from harness.workflows.verification.subject import DetectorUnderTest, create_sample_batch
from harness.workflows.verification.training import check_bf16

SOURCE = """\
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from harness import Detector, DetectorOutput
class Mine(Detector):
    {states}
    def __init__(self, {options}):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh()), nn.Conv2d(8, 1, 1)
        {init}
    def net(self, x):
        return self.head(self.body(x - 0.5))
    def forward(self, x{forward_inputs}):
        {first}
        return {forward}
    def loss(self, x, y{loss_inputs}):
        return {loss}
    {last}
"""
DEFAULT_PARTS = {
    **dict.fromkeys(["states", "options", "init", "first", "forward_inputs", "loss_inputs", "last"], ""),
    "forward": "self.net(x)",
    "loss": "bce(self(x).float(), y)",
}
GATE = "self.gate = nn.Parameter(torch.zeros(()))"
SPARE = "self.spare = nn.Conv2d(8, 1, 1)"
ZERO_HEAD = "nn.init.zeros_(self.head.weight); nn.init.constant_(self.head.bias, -0.01)"
FROZEN = "self.requires_grad_(False)"
DEFAULT_LOSS = "del loss"
JPEG_INPUTS = ", *, jpeg_coefficients, quantization_tables"
JPEG_PLANE = "jpeg_coefficients[..., : x.shape[2], : x.shape[3]] / 1024"
MASK_LOSS = "bce(self.net(x).float(), y)"
VALID_LOSS = "bce(self(x).float(), y, valid_masks)"
SCORES = "self.classifier(self.body(x - 0.5).mean((2, 3)))[:, 0]"


def write_detector(name="mine", **parts):
    path = Path(f"{name}.py")
    path.write_text(SOURCE.format(**DEFAULT_PARTS | parts))
    return path


def create_subject(parts, size=16):
    return DetectorUnderTest(DetectorFile(write_detector(**parts)), {}, size, torch.device("cpu"))


def defect_case(check, fragment, **parts):
    return pytest.param(check, fragment, parts, id=f"{check}: {'; '.join(parts.values())}")


def add_threshold(logits):
    """Post-processing that the loss bypasses, and that makes an untrained network's map constant."""
    return {"forward": f"F.threshold({logits}, 0, -9)", "loss": f"bce({logits}.float(), y)"}


def add_image_head(scores=SCORES, **parts):
    forward = f"DetectorOutput(self.net(x), {scores})"
    loss = "Detector.loss(self, x, y)"
    return {"init": "self.classifier = nn.Linear(8, 1)", "forward": forward, "loss": loss} | parts


def add_image_labels(labels):
    return add_image_head(loss=f"{MASK_LOSS} + bce(self(x).image_logits.float(), {labels})")


def design_case(name, **parts):
    return pytest.param(parts, id=name)


QUICK_DEFECTS = [
    defect_case("build", "division by zero (mine.py, line 11)", init="1 / 0"),
    defect_case("build", "'size 16'", states="check = classmethod(lambda cls, size: int(f'size {size}'))"),
    defect_case("build", "lazy", init="self.head = nn.LazyConv2d(1, 1)"),
    defect_case("statements", "plain string", states="title = 'a'.upper()"),
    defect_case("statements", "did you mean 'reconstruction'", states="fidelity = 'reconstructed'"),
    defect_case("statements", 'write ("head",)', states="unused_parameters = ('head')"),
    defect_case("signatures", "never receives a mask", forward_inputs=", masks"),
    defect_case("signatures", "requests 'label'", forward_inputs=", label=None", last=DEFAULT_LOSS),
    defect_case("signatures", "requests 'valid_masks'", forward_inputs=", *, valid_masks"),
    defect_case("signatures", "forward() requires the parameter 'depth'", forward_inputs=", depth"),
    defect_case("signatures", "loss() requires the parameter 'edges'", loss_inputs=", edges"),
    defect_case("signatures", "did you mean 'valid_masks'", loss_inputs=", valid_mask=None"),
    defect_case("signatures", "did you mean 'quantization_tables'",
        forward_inputs=", quantisation_tables=None"),
    defect_case("shapes", "image_logits are (2, 1)", **add_image_head(f"{SCORES}[:, None]")),
    defect_case("shapes", "image_logits are () for", **add_image_head(f"{SCORES}.squeeze()")),
    defect_case("shapes", "image_logits are a list", **add_image_head(f"{SCORES}.tolist()")),
    defect_case("shapes", "image_logits are NaN", **add_image_head(f"{SCORES} / 0")),
    defect_case("shapes", "in image_logits for a black", **add_image_head("x.mean((1, 2, 3)).log()")),
    defect_case("shapes", "only some batches", **add_image_head(f"{SCORES} if len(x) > 1 else None")),
    defect_case("shapes", "returned a ndarray", init=FROZEN, forward="x.numpy()[:, :1]"),
    defect_case("shapes", "(1, 3, 19, 30)", forward_inputs=JPEG_INPUTS,
        forward="self.net(x) + jpeg_coefficients"),
    defect_case("logits", "image_logits stays within [0, 1]", **add_image_head(f"{SCORES}.sigmoid()")),
    defect_case("loss", "term named 0", loss=f"{{0: {MASK_LOSS}}}"),
    defect_case("loss", "empty mapping", loss="{}"),
    defect_case("loss", "'edge' of loss() is a float", loss=f"dict(mask={MASK_LOSS}, edge=0.0)"),
    defect_case("loss", "'edge' of loss() has shape (2,)",
        loss=f"dict(mask={MASK_LOSS}, edge=y.sum((1, 2, 3)))"),
    defect_case("loss", "'edge' of loss() is nan",
        loss=f"dict(mask={MASK_LOSS}, edge=x[:, :1][y > 0].mean())"),
    defect_case("loss", "['edge', 'mask'] with half-forged",
        loss=f"dict(mask={MASK_LOSS}) | (dict(edge=y.std()) if self.training and y.std() else {{}})"),
    defect_case("loss", "without jpeg_coefficients, quantization_tables", forward_inputs=JPEG_INPUTS),
    defect_case("loss", "without jpeg_coefficients;", forward_inputs=", jpeg_coefficients=None",
        loss="bce(self.forward(x), y)"),
    defect_case("inputs", "forward() changes its quantization_tables", forward_inputs=JPEG_INPUTS,
        first="quantization_tables.detach().div_(255)", last=DEFAULT_LOSS),
    defect_case("padding", "loss() changes from", loss_inputs=", *, valid_masks"),
    defect_case("padding", "term 'dice' of loss() changes", loss_inputs=", valid_masks",
        loss=f"dict(mask={VALID_LOSS}, dice=-(self(x).sigmoid() * y).mean())"),
    defect_case("padding", "nan in train mode with padding", loss_inputs=", valid_masks",
        loss="(bce(self(x).float(), y, valid_masks, reduction='none') / valid_masks).mean()"),
    defect_case("gradients", "does not reach classifier", **add_image_head(loss=MASK_LOSS)),
    defect_case("image-head", "classifier.weight, classifier.bias, which loss() does not train",
        **add_image_head(loss=MASK_LOSS, states="unused_parameters = ('classifier',)")),
    defect_case("image-head", "higher for forged", **add_image_labels("1 - y.amax((1, 2, 3))")),
    defect_case("image-head", "higher for forged", **add_image_labels("torch.ones(len(y))")),
    defect_case("batch", "image_logits depend on the other",
        **add_image_head(f"{SCORES} + x.detach().mean()")),
    defect_case("batch", "other images", forward_inputs=JPEG_INPUTS, last=DEFAULT_LOSS,
        forward="self.net(x) + 1e-9 * jpeg_coefficients.mean()"),
    defect_case("saving", "image_logits differ",
        **add_image_head("self.net(x).mean((1, 2, 3)) + self.offset", init="self.offset = torch.rand(())")),
    defect_case("shapes", "(mine.py, line 13)", first="x = x[:, :2]"),
    defect_case("shapes", "returned a tuple", forward="self.net(x), x"),
    defect_case("shapes", "one channel", forward="self.body(x)"),
    defect_case("shapes", "one channel", forward="self.net(x).squeeze()"),
    defect_case("shapes", "(1, 1, 18, 30)",
        forward="F.interpolate(F.avg_pool2d(self.net(x), 2), scale_factor=2)"),
    defect_case("shapes", "(1, 1, 30, 19)", forward="self.net(x).mT"),
    defect_case("shapes", "line 16); it must take one image, of any size",
        forward="self.net(x) + torch.eye(16)"),
    defect_case("shapes", "torch.bool", forward="self.net(x) > 0"),
    defect_case("shapes", "NaN", forward="self.net((x - 0.5).sqrt())"),
    defect_case("shapes", "black or white", forward="self.net(x / x.std((1, 2, 3), keepdim=True))"),
    defect_case("logits", "probabilities", forward="self.net(x).sigmoid()"),
    defect_case("logits", "probabilities", forward="self.body(x).softmax(1)[:, :1] * self.net(x).sigmoid()"),
    defect_case("logits", "probabilities", init=FROZEN, forward="x[:, :1]"),
    defect_case("logits", "never positive", forward="F.logsigmoid(self.net(x))"),
    defect_case("logits", "never negative", forward="(self.net(x) + 2).relu()"),
    defect_case("loss", "shape (2, 1, 16, 16)", loss="bce(self(x), y, reduction='none')"),
    defect_case("loss", "a float", loss="bce(self(x), y).item()"),
    defect_case("loss", "no gradient", loss="bce(self(x).detach(), y)"),
    defect_case("loss", "nan in train mode with empty masks", loss="bce(self(x), y) - self(x)[y > 0].mean()"),
    defect_case("loss", "nan in train mode with full masks", loss="bce(self(x), y) + self(x)[y < 1].mean()"),
    defect_case("loss", "line 18), in eval mode", loss="bce(self(x) if self.training else None, y)"),
    defect_case("loss", "empty masks (mine.py, line 18)", loss="bce(self(x), y)"
        " + ((self(x) * y) ** 2).sum().sqrt()"),
    defect_case("loss", "backward pass failed in train mode with empty masks (mine.py, line 15)",
        first="z = self.net(x).tanh()", forward="z.mul_(9)"),
    defect_case("inputs", "forward() changes its images", first="x -= 0.1"),
    defect_case("inputs", "loss() changes its masks", loss="bce(self(x), y.mul_(0.9))"),
    defect_case("gradients", "does not reach spare.weight, spare.bias", init=SPARE),
    defect_case("gradients", "reach spare.bias;", init=SPARE, states="unused_parameters = ('spare.weight',)"),
    defect_case("gradients", "does not reach spare", init=SPARE, states="unused_parameters = ('spar',)"),
    defect_case("gradients", "body.0.weight, body.0.bias is zero",
        forward="self.head((9 * self.body(x)).round())"),
    defect_case("batch", "other images", first="x = x - x.mean() + 0.5"),
    defect_case("batch", "other images",
        init="self.body.append(nn.BatchNorm2d(8, track_running_stats=False))"),
    defect_case("batch", "other images", forward="self.net(x) + 1e-3 * x.detach().amax(0)[:1]"),
    defect_case("batch", "other images", init=GATE, forward="self.net(x) + 1e-6 * self.gate * x.mean()"),
    defect_case("batch", "other images", init=ZERO_HEAD, **add_threshold("self.net(x - x.mean() + 0.5)")),
    defect_case("batch", "batch of one", forward="self.net(x) / len(x)"),
    defect_case("batch", "two calls", forward="F.dropout(self.net(x))"),
    defect_case("saving", "register_buffer", init="self.mix = torch.rand(3, 1, 1)", first="x = x * self.mix"),
    defect_case("saving", "ModuleList", init="self.more = [nn.Conv2d(3, 3, 1)]", first="x = self.more[0](x)"),
    defect_case("saving", "after saving", init="self.seen = 0", first="self.seen += self.training",
        forward="self.net(x) + self.seen / 100"),
    defect_case("bf16", "line 15), on channels-last", first="x.view(len(x), -1)"),
    defect_case("bf16", "line 16), under bfloat16", forward="self.net(x).lerp(x[:, :1], 0.1)"),
    defect_case("bf16", "CUDA's autocast rejects",
        loss="F.binary_cross_entropy(self(x).float().sigmoid(), y)"),
    defect_case("bf16", "in float32 but", forward="(self.net(x) + 1001.9).float() - 1001.9"),
]  # fmt: skip

LEARNING_DEFECTS = [
    defect_case("learning", "same map", first="x = torch.ones_like(x)"),
    defect_case("learning", "reached 0.", init="self.map = nn.Parameter(torch.zeros(4, 1, 16, 16))",
        forward="self.map[: len(x)]"),
    defect_case("learning", "high logits where the mask is 1", loss="bce(-self(x), y)"),
    defect_case("learning", "loss()", loss="bce(self(x), y.mT)"),
    defect_case("learning", "loss()", init=SPARE, loss="bce(self.spare(self.body(x - 0.5)), y)"),
    defect_case("learning", "same for a mask and its opposite",
        loss="bce(self(x), (x[:, :1] > 0.55).float())",
        init="nn.init.zeros_(self.head.weight)"),
    defect_case("learning", "reached", init=GATE, forward="x[:, :1] - 0.55",
        loss="(self.gate - y.mean()) ** 2"),
]  # fmt: skip


LIMITATIONS = [
    defect_case("native", "tile, not native: forward() failed", init="self.offsets = torch.zeros(20, 32)",
        forward="self.net(x) + self.offsets[: x.shape[2], : x.shape[3]]"),
    defect_case("micro-batch", "2 or more: ValueError", init="self.norm = nn.BatchNorm2d(1)",
        forward="self.net(x) + self.norm(self.net(x).mean((2, 3), keepdim=True))"),
    defect_case("micro-batch", "nan in train mode with one image",
        loss=f"{MASK_LOSS} + (x.sum() * 0 / (len(x) - 1) if self.training else 0)"),
]  # fmt: skip


def test_every_check_has_an_injected_defect():
    assert {case.values[0] for case in QUICK_DEFECTS + LEARNING_DEFECTS + LIMITATIONS} == set(CHECKS)


@pytest.mark.parametrize(("check", "fragment", "parts"), LIMITATIONS)
def test_unsupported_setting_is_reported_without_failing(command, check, fragment, parts):
    report = json.loads(command(str(write_detector(**parts)), "--json").stdout)
    limited = [entry for entry in report["detectors"][0]["checks"] if entry["status"] == "limited"]
    assert report["passed"] and [entry["check"] for entry in limited] == [check]
    assert fragment in limited[0]["message"]


@pytest.mark.parametrize(("check", "fragment", "parts"), QUICK_DEFECTS)
def test_injected_defect_fails_only_the_expected_check(working_directory, check, fragment, parts):
    results = verify_detector(create_subject(parts), quick=True)
    failed = {result.check: result.message for result in results if result.status == "failed"}
    assert list(failed) == [check], failed
    assert fragment in failed[check]


@pytest.mark.parametrize(("check", "fragment", "parts"), LEARNING_DEFECTS)
def test_a_detector_that_cannot_learn_fails(working_directory, monkeypatch, check, fragment, parts):
    monkeypatch.setattr(training, "_LEARNING_RATES", (1e-2,))
    result = run_check(check, training.check_learning, create_subject(parts))
    assert result.status == "failed" and fragment in result.message, result


@pytest.mark.parametrize(
    "parts",
    [
        design_case("plain"),
        design_case("logits that start within 0 and 1", forward="self.net(x) + 0.5"),
        design_case("a prior far below zero", init="nn.init.constant_(self.head.bias, -4)"),
        design_case("a gate that starts at zero", init=GATE, forward="self.gate * self.net(x)"),
        design_case("a threshold that starts at zero", init=ZERO_HEAD, **add_threshold("self.net(x)")),
        design_case("a module declared unused", init=SPARE, states="unused_parameters = ('spare',)"),
        design_case("a frozen module", init=f"{SPARE}.requires_grad_(False)"),
        design_case("dropout", init="self.body.append(nn.Dropout(0.5))"),
        design_case("slow statistics", init="self.body.insert(1, nn.BatchNorm2d(8, momentum=1e-5)); "
               "self.body[0].bias.data += 9"),
        design_case("a 2 x 2 output",
               forward="F.interpolate(F.adaptive_avg_pool2d(self.net(x), 2), x.shape[2:], mode='bilinear')"),
        design_case("a fixed size",
            forward="F.interpolate(self.net(F.interpolate(x, (24, 24))), x.shape[2:])"),
        design_case("noise alone",
            first="x = 9 * (x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)).abs()"),
        design_case("an input with no gradient", first="x = torch.from_numpy(x.numpy())"),
        design_case("rounding that follows the batch size", forward="self.net(x) * (1 + 1e-6 * len(x))"),
        design_case("an image-level head", **add_image_head()),
        design_case("image logits from the map", **add_image_head("self.net(x).amax((1, 2, 3))", init="")),
        design_case("a term in train mode only",
            loss=f"dict(mask={MASK_LOSS}) | (dict(auxiliary={MASK_LOSS}) if self.training else {{}})"),
        design_case("masks that its own loss passes", forward_inputs=", masks=None",
            loss="bce(self(x, y).float(), y)"),
        design_case("valid masks, with an edge weight", loss_inputs=", *, valid_masks",
            loss="bce(self(x).float(), y, valid_masks * (1 + F.max_pool2d(y, 5, 1, 2)))"),
        design_case("JPEG inputs", forward_inputs=JPEG_INPUTS, forward=f"self.net(x + {JPEG_PLANE})",
            loss_inputs=", jpeg_coefficients, quantization_tables", loss="Detector.loss(self, x, y, "
            "jpeg_coefficients=jpeg_coefficients, quantization_tables=quantization_tables)"),
        design_case("a loss of shape (1,)", loss="bce(self(x).float(), y)[None]"),
    ],
)  # fmt: skip
def test_valid_designs_pass(working_directory, parts):
    results = verify_detector(create_subject(parts))
    expected = dict.fromkeys(CHECKS, "passed")
    expected["padding"] = "passed" if "valid_masks" in parts.get("loss_inputs", "") else "skipped"
    expected["image-head"] = "passed" if "DetectorOutput" in parts.get("forward", "") else "skipped"
    assert [result for result in results if result.status != expected[result.check]] == []


def test_cpu_dilated_bfloat16_kernel_bug_does_not_fail_the_detector(working_directory):
    layers = "nn.Conv2d(3, 115, 1), nn.Conv2d(115, 230, 3, padding=8, dilation=8), nn.Conv2d(230, 8, 1)"
    overflow_hook = "self.body[1].weight.register_hook(lambda grad: grad / (grad.abs() < 1e3))"
    result = run_check(
        "bf16",
        check_bf16,
        create_subject({"init": f"self.body = nn.Sequential({layers}); {overflow_hook}"}, 32),
    )
    assert result.status == "passed", result


def test_network_that_needs_a_low_learning_rate_passes(working_directory):
    initial = "self.start = self.head.weight.detach().clone()"
    unstable_loss = "bce(self(x), y) / ((self.head.weight - self.start).abs().max() < 0.004)"
    parts = {"init": f"nn.init.zeros_(self.head.bias); nn.init.zeros_(self.head.weight); {initial}"}
    result = run_check("learning", training.check_learning, create_subject(parts | {"loss": unstable_loss}))
    assert result.status == "passed" and result.message.endswith("at 0.0001"), result


@pytest.mark.parametrize(
    "parts",
    [
        design_case("frozen", init=FROZEN, forward="x[:, :1] - 0.5"),
        design_case("constant", init=FROZEN, forward="x[:, :1] * 0 - 5"),
        design_case("NumPy", forward="torch.from_numpy(x.numpy().astype(float)[:, :1] - 0.5)"),
        design_case("JPEG inputs", forward_inputs=JPEG_INPUTS, forward=JPEG_PLANE),
        design_case("image logits", forward="DetectorOutput(x[:, :1] - 0.5, x.mean((1, 2, 3)) - 0.2)"),
    ],
)
def test_a_detector_with_nothing_to_train_is_valid(working_directory, parts):
    results = verify_detector(create_subject({"init": "del self.body, self.head"} | parts))
    others = {result.check: result.status for result in results if result.status != "passed"}
    skipped_checks = ["loss", "padding", "gradients", "image-head", "micro-batch", "learning"]
    assert others == dict.fromkeys(skipped_checks, "skipped")


@pytest.mark.parametrize("image_size", [16, 33])
def test_no_constant_map_fits_the_sample_masks(image_size):
    _, masks = create_sample_batch(image_size)
    assert (masks.sum(0) == 2).all()
    assert f1_score(masks.flatten(), torch.ones(masks.numel())) == pytest.approx(2 / 3)


@pytest.fixture
def command(harness):
    return lambda *arguments, status=0: harness(
        "verify", "--quick", "--size", "16", "--device", "cpu", *arguments, status=status
    )


def test_stdout_is_only_json_and_an_invalid_file_does_not_stop_others(command):
    write_detector("noisy", first="print('hello')")
    write_detector("unreadable", init="(")
    write_detector("unimportable", states="import no_such_module")
    report = json.loads(command("unreadable.py", "unimportable.py", "noisy.py", "--json", status=1).stdout)
    unreadable, unimportable, noisy = report["detectors"]
    assert [entry["passed"] for entry in (report, unreadable, unimportable, noisy)] == [
        False,
        False,
        False,
        True,
    ]
    assert "unreadable.py:" in unreadable["checks"][0]["message"]
    assert "(unimportable.py, line 7)" in unimportable["checks"][0]["message"]
    assert [entry["check"] for entry in noisy["checks"]] == list(CHECKS)
    assert noisy["checks"][-1] == {"check": "learning", "status": "skipped", "message": "--quick"}


def test_failure_is_reported_once_with_a_traceback_under_debug(harness, command):
    write_detector(forward="x.no_such_method()")
    result = command("mine.py", status=1)
    assert result.stdout.count("FAILED") == 1 and "fix shapes first" in result.stdout
    assert result.stdout.endswith("Failed: mine\n") and "Traceback" not in result.output
    assert "Traceback" in harness("--debug", "verify", "mine.py", status=1).stderr


def test_options_are_passed_to_the_detectors_that_accept_them(command):
    write_detector("wide", options="width: int = 1", init="print('width', width)")
    write_detector("plain")
    assert "width 7" in command("wide.py", "plain.py", "--option", "width=7").stderr


def test_all_verifies_the_catalog_at_the_requested_size(command, monkeypatch, working_directory):
    monkeypatch.setattr("harness.config.catalog._SHIPPED", working_directory / "nowhere")
    Path("detectors").mkdir()
    write_detector("detectors/one")
    write_detector("detectors/two", first="assert x.shape[2] < 24")
    command("--all")
    assert command("--all", "--size", "24", status=1).stdout.endswith("Failed: two\n")


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ([], "names of detectors or --all"),
        (["mine.py", "--all"], "names of detectors or --all"),
        (["hp-fnc"], "did you mean 'hp-fcn'"),
        (["absent.py"], "no such file"),
        (["mine.py", "--option", "width"], "KEY=VALUE"),
        (["mine.py", "--option", "widht=2"], "did you mean 'width'"),
        (["mine.py", "--option", "width=wide"], "--option width=wide: mine.options.width: should be a valid"),
        (["mine.py", "--size", "2"], "--size"),
        (["mine.py", "--device", "abacus"], "no device 'abacus'"),
    ],
)
def test_invalid_arguments_exit_with_status_2(command, arguments, fragment):
    write_detector(options="width: int = 1")
    result = command(*arguments, status=2)
    assert fragment in result.stderr and not result.stdout
