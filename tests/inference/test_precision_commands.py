"""Every command runs a detector in float32, and leaves the caller's precision settings unchanged."""

from pathlib import Path

import numpy as np
import pytest
import torch

from harness.data.loader import BatchLoader
from harness.detector import Detector
from harness.inference.precision import enforce_float32
from harness.inference.predictor import Predictor
from tests.inference.test_precision import OPERATION_SETTINGS, PRECISION_STATEMENTS, read_settings, run_python
from tests.support import create_custom_dataset, list_job_directories

CPU = torch.device("cpu")
ASSERTING_DETECTOR = """\
import torch
from harness import Detector

{import_statement}

class Asserting(Detector):
    def __init__(self):
        super().__init__()
        {constructor_statement}
        self.layer = torch.nn.Conv2d(3, 1, 1)

    def forward(self, images):
        precisions = [{settings}]
        assert set(precisions) <= {{"ieee", "none"}}, precisions
        logits = self.layer(images - 0.5)
        assert logits.dtype == torch.float32 or {allow_autocast}
        return logits
"""


@pytest.fixture(autouse=True)
def restore_precision():
    with enforce_float32():
        torch.backends.fp32_precision = "none"
        yield


def write_detector(import_statement="", constructor_statement="", allow_autocast="False"):
    source = ASSERTING_DETECTOR.format(settings=", ".join(OPERATION_SETTINGS), **locals())
    Path("detectors/asserting.py").write_text(source)


@pytest.mark.parametrize("location", ["import_statement", "constructor_statement"])
def test_a_precision_that_a_detector_selects_is_overridden(run, harness, location):
    statement = "torch.set_float32_matmul_precision('medium')"
    write_detector(**{location: statement})
    run("--detector", "asserting")
    harness(
        "predict", str(list_job_directories()[0]), "images/photo0_0.png", "--out", "maps", "--device", "cpu"
    )
    write_detector(**{location: statement}, allow_autocast="True")  # for the bf16 check
    harness("verify", "asserting", "--quick", "--device", "cpu")


def test_a_callers_precision_and_autocast_are_overridden_and_restored(run, harness):
    write_detector()
    torch.backends.fp32_precision = "tf32"
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    before = read_settings()
    with torch.autocast("cpu"):
        run("--detector", "asserting")
        harness(
            "predict",
            str(list_job_directories()[0]),
            "images/photo0_0.png",
            "--out",
            "maps",
            "--device",
            "cpu",
        )
        write_detector(allow_autocast="True")
        harness("verify", "asserting", "--quick", "--device", "cpu")
        assert torch.is_autocast_enabled("cpu")
    assert read_settings() == before


def test_validation_is_in_float32_where_training_uses_autocast(run, monkeypatch):
    monkeypatch.setattr("harness.inference.device._has_bf16", lambda _: True)
    write_detector(allow_autocast="self.training")
    run("--detector", "asserting")


class WideDetector(Detector):
    """A convolution and a matrix product that are wide enough for TF32 kernels."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = torch.nn.Conv2d(3, 128, 1)
        self.convolution = torch.nn.Conv2d(128, 128, 3, padding=1)
        self.linear = torch.nn.Linear(128, 128)

    def forward(self, images):
        features = self.convolution(self.stem(images)).permute(0, 2, 3, 1).contiguous()
        return self.linear(features)[:, None, :, :, 0]


def test_the_callers_settings_apply_between_two_maps(project):
    torch.set_float32_matmul_precision("high")
    maps = Predictor(WideDetector(), CPU).predict_maps(BatchLoader(create_custom_dataset().test, 2, CPU))
    next(maps)
    assert torch.get_float32_matmul_precision() == "high"


def measure_cuda_errors():
    """Return the largest error of `predict_image` and of a direct call, relative to float64 on the CPU."""
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None].double() / 255
    expected = WideDetector().double()(pixels)[0, 0]
    detector = WideDetector().cuda()
    results = (
        Predictor(detector, torch.device("cuda")).predict_image(image),
        detector(pixels.float().cuda())[0, 0],
    )
    return [((logits.cpu() - expected).abs().max() / expected.abs().max()).item() for logits in results]


# Between the unit roundoffs of float32, 6e-8, and of TF32, 5e-4.
MAX_FLOAT32_ERROR = 2e-5
requires_tf32 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs TF32"
)


@pytest.mark.cuda
@pytest.mark.parametrize("statement", PRECISION_STATEMENTS)
def test_cuda_logits_have_float32_accuracy(statement):
    exec(statement)
    with torch.autocast("cuda"):
        guarded_error, autocast_error = measure_cuda_errors()
    assert guarded_error < MAX_FLOAT32_ERROR < autocast_error


@pytest.mark.cuda
@requires_tf32
def test_cuda_maps_have_float32_accuracy(project):
    subset = create_custom_dataset(64).test
    expected = np.array(
        [
            output.probabilities
            for output in Predictor(WideDetector(), CPU).predict_maps(BatchLoader(subset, 4, CPU))
        ]
    )
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True
    detector, batches = WideDetector().cuda(), BatchLoader(subset, 4, torch.device("cuda"))
    guarded = np.array(
        [output.probabilities for output in Predictor(detector, batches.device).predict_maps(batches)]
    )
    with torch.no_grad():
        direct = torch.cat([detector(images)[:, 0].sigmoid() for images, *_ in batches.iterate_in_order()])
    assert np.abs(guarded - expected).max() < 2e-6 < np.abs(direct.cpu().numpy() - expected).max()


@pytest.mark.cuda
@requires_tf32
@pytest.mark.parametrize("variable", ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"])
def test_cuda_logits_have_float32_accuracy_if_the_environment_enables_tf32(variable):
    guarded_error, _ = run_python(
        "from tests.inference.test_precision_commands import measure_cuda_errors\n"
        "print(json.dumps(measure_cuda_errors()))",
        **{variable: "1"},
    )
    assert guarded_error < MAX_FLOAT32_ERROR


@pytest.mark.cuda
@pytest.mark.parametrize("compile_mode", ["never", "always"])
def test_cuda_commands_override_and_restore_the_callers_precision(run, harness, compile_mode):
    torch.backends.fp32_precision = "tf32"
    before = read_settings()
    write_detector(allow_autocast="self.training")
    detector_name = "asserting" if compile_mode == "never" else "tiny"
    with torch.autocast("cuda"):
        (job,) = run("--detector", detector_name, "--compile", compile_mode, device="cuda").record["jobs"]
        harness("predict", str(list_job_directories()[0]), "images/photo0_0.png", "--out", "maps")
        harness("verify", "tiny", "--quick")
    assert job["compiled"] == (compile_mode == "always")
    assert read_settings() == before
