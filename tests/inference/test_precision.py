"""`enforce_float32` against each of torch's precision APIs. Imports only torch, to run on any release."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness.inference.precision import enforce_float32

PRECISION_STATEMENTS = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'bf16'",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cudnn.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
    "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
]
OPERATION_SETTINGS = [
    f"torch.backends.{name}.fp32_precision"
    for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
]
FLOAT32_SETTINGS = dict.fromkeys(OPERATION_SETTINGS, "ieee") | {
    "torch.backends.fp32_precision": "ieee",
    "torch.backends.cudnn.fp32_precision": "ieee",
    "torch.backends.mkldnn.fp32_precision": "ieee",
    "torch.get_float32_matmul_precision()": "highest",
    "torch.backends.cuda.matmul.allow_tf32": False,
    "torch.backends.cudnn.allow_tf32": False,
}


def read_settings():
    settings = {}
    for expression in FLOAT32_SETTINGS:
        try:
            settings[expression] = eval(expression)
        except RuntimeError:
            settings[expression] = "inconsistent"
    return settings


def run_python(source, **environment):
    """Return the JSON that `source` prints in a new process, which has torch's default settings."""
    imports = "import json, os, torch\nfrom tests.inference.test_precision import *\n"
    result = subprocess.run(
        [sys.executable, "-c", imports + source],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def record_settings(statements):
    """Return the settings before, inside and after the guard, in a child process that runs `statements`."""
    reader, writer = os.pipe()
    if not (process_id := os.fork()):
        try:
            exec(statements)
            before = read_settings()
            with enforce_float32():
                with torch.backends.cudnn.flags(enabled=False):  # as a detector's forward() may
                    pass
                inside = read_settings()
                torch.set_float32_matmul_precision("medium")
            os.write(writer, json.dumps([statements, before, inside, read_settings()]).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(process_id, 0)
    with os.fdopen(reader) as stream:
        return json.load(stream)


@pytest.mark.parametrize("override", ["0", "1"])
def test_every_pair_of_settings_is_overridden_and_restored(override):
    second_statements = "PRECISION_STATEMENTS" if override == "0" else "['pass']"
    records = run_python(
        f"pairs = [f'{{a}}; {{b}}' for a in PRECISION_STATEMENTS for b in {second_statements}]\n"
        "print(json.dumps([record_settings(pair) for pair in pairs]))",
        TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=override,
    )
    assert records[0][1]["torch.backends.cuda.matmul.allow_tf32"] == (override == "1")
    for statements, before, inside, after in records:
        assert inside == FLOAT32_SETTINGS, statements
        assert after == before, statements


def test_settings_still_inherit_after_the_guard():
    change_parent = "torch.backends.fp32_precision = 'ieee'\nprint(json.dumps(read_settings()))"
    assert run_python(f"with enforce_float32(): pass\n{change_parent}") == run_python(change_parent)


def test_settings_are_restored_after_an_exception():
    before = read_settings()
    with torch.autocast("cpu"):
        with pytest.raises(ZeroDivisionError), enforce_float32():
            raise ZeroDivisionError
        assert torch.is_autocast_enabled("cpu")
    assert read_settings() == before != FLOAT32_SETTINGS


def test_inner_autocast_sees_updated_weights_under_a_callers_autocast():
    layer, inputs, outputs = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1), []
    with torch.autocast("cpu"):
        layer(inputs)
        with enforce_float32():
            assert layer(inputs).dtype == torch.float32
            for weight in (2.0, 3.0):
                torch.nn.init.constant_(layer.weight, weight)
                with torch.autocast("cpu"):
                    outputs.append(layer(inputs).item())
        assert layer(inputs).dtype == torch.bfloat16
    assert outputs == [2.0, 3.0]
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


@pytest.mark.parametrize("variable", ["ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"])
@pytest.mark.parametrize(("mode", "expected_enabled"), [("BF16", False), ("any", False), ("STRICT", True)])
def test_onednn_is_bypassed_if_the_environment_lowers_its_precision(
    monkeypatch, variable, mode, expected_enabled
):
    monkeypatch.setenv(variable, mode)
    with enforce_float32():
        assert torch.backends.mkldnn.enabled == expected_enabled
    assert torch.backends.mkldnn.enabled
