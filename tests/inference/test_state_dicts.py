"""Checkpoints of other programs load strictly, and files that are not checkpoints are identified."""

import argparse
import re
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from harness import Detector
from harness.errors import HarnessError
from harness.inference.state_dicts import load_checkpoint


class Net(Detector):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)


class ConvertingNet(Net):
    def convert_state_dict(self, state_dict):
        return {name.replace("/", "."): tensor for name, tensor in state_dict.items()}


@pytest.fixture
def tensors():
    return {name: tensor + 1 for name, tensor in Net().state_dict().items()}


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def assert_loads(path, expected, detector_class=Net):
    detector = detector_class()
    load_checkpoint(detector, path)
    torch.testing.assert_close(dict(detector.state_dict()), expected, rtol=0, atol=0)


def assert_refused(path, expected):
    with pytest.raises(HarnessError, match=re.escape(expected)):
        load_checkpoint(Net(), path)


CONTAINERS = {
    "bare": lambda tensors: tensors,
    "distributed": lambda tensors: add_prefix("module._orig_mod.", tensors),
    "imdlbenco": lambda tensors: {
        "model": tensors,
        "optimizer": {"state": {0: {"step": torch.ones(())}}, "param_groups": [{"lr": 0.1}]},
        "args": argparse.Namespace(output_dir=Path("output"), seed=42),
    },
    "numpy": lambda tensors: {"state_dict": tensors, "best": np.float64(0.5), "scores": np.ones(2, "f4")},
    "lightning": lambda tensors: {
        "state_dict": add_prefix("net.", tensors),
        "pytorch-lightning_version": "2",
    },
    "unknown entry": lambda tensors: {"generator": tensors, "epoch": 3},
    "equal copy": lambda tensors: {"model": tensors, "ema": dict(tensors), "loss": {"weight": torch.ones(2)}},
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_torch_containers_load(tmp_path, tensors, container):
    torch.save(CONTAINERS[container](tensors), tmp_path / "a.pth.tar")
    assert_loads(tmp_path / "a.pth.tar", tensors)


def test_job_directory_loads_only_its_weights(tmp_path, tensors):
    save_file(tensors, tmp_path / "weights.safetensors")
    torch.save({"other": torch.ones(1)}, tmp_path / "probe.pt")
    (tmp_path / "job.json").write_text("{}")
    assert_loads(tmp_path, tensors)


def test_directory_keys_start_with_file_stems(tmp_path):
    source = Net()
    (tmp_path / "nested").mkdir()
    torch.save(add_prefix("module.", source.conv.state_dict()), tmp_path / "nested" / "conv.pth")
    save_file(source.norm.state_dict(), tmp_path / "norm.safetensors")
    assert_loads(tmp_path, dict(source.state_dict()), ConvertingNet)


def test_directory_of_epochs_is_refused(tmp_path, tensors):
    for epoch in (1, 2):
        torch.save(tensors, tmp_path / f"checkpoint-{epoch}.pth")
    assert_refused(tmp_path, "has several checkpoints")


def test_own_keys_are_not_converted(tmp_path, tensors):
    class FailingNet(Net):
        def convert_state_dict(self, state_dict):
            return {"conv.weight": state_dict["stem.weight"]}

    torch.save(tensors, tmp_path / "a.pth")
    assert_loads(tmp_path / "a.pth", tensors, FailingNet)
    torch.save({"stem.bias": torch.ones(2)}, tmp_path / "a.pth")
    with pytest.raises(HarnessError, match=r"'stem\.weight' is missing"):
        load_checkpoint(FailingNet(), tmp_path / "a.pth")


def test_tied_tensors_and_step_counters_may_be_omitted(tmp_path, tensors):
    source, target = Net(), Net()
    source.alias, target.alias = source.conv, target.conv
    source.norm.num_batches_tracked = None
    save_model(source, tmp_path / "a.safetensors")
    load_checkpoint(target, tmp_path / "a.safetensors")
    assert torch.equal(target.conv.weight, source.conv.weight)


@pytest.mark.parametrize("entry", ["model_ema", "teacher", "state_dict"])
def test_second_set_of_weights_is_refused(tmp_path, tensors, entry):
    torch.save({"model": tensors, entry: add_prefix("module.", Net().state_dict())}, tmp_path / "a.pth")
    assert_refused(tmp_path / "a.pth", f"['model'], ['{entry}']")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"conv.bias": None}, "missing: conv.bias"),
        ({"head.bias": torch.ones(1)}, "unexpected: head.bias"),
        ({"conv.bias": torch.ones(3)}, "wrong shape: conv.bias is (3,), expected (2,)"),
        ({"conv.bias": torch.ones(2, dtype=torch.int8)}, "wrong type: conv.bias is torch.int8"),
        ({"norm.running_var": torch.tensor([1, torch.inf])}, "NaN or infinite: norm.running_var"),
    ],
)
def test_mismatched_tensor_is_named(tmp_path, tensors, changes, expected):
    changed = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    torch.save(changed, tmp_path / "a.pth")
    assert_refused(tmp_path / "a.pth", expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"<!DOCTYPE html>", "is an HTML page"),
        (b"plain text", "not a PyTorch or safetensors checkpoint"),
        (b"\x40\0\0\0\0\0\0\0{", "truncated or corrupt"),
        (nn.Conv2d(1, 1, 1), "a whole pickled model"),
        ({"ratio": Fraction(1, 2)}, "a pickled fractions.Fraction"),
        ({"epoch": 3}, "holds no state dict; its entries are: epoch"),
        (torch.ones(1), "holds a Tensor"),
    ],
)
def test_other_content_is_identified(tmp_path, content, expected):
    path = tmp_path / "a.pth"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    assert_refused(path, expected)


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_archive_is_identified(tmp_path, tensors, archive_format):
    torch.save(tensors, tmp_path / "a.pth")
    assert_refused(
        Path(shutil.make_archive(tmp_path / "b", archive_format, tmp_path, "a.pth")), "is an archive"
    )


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions load this format with weights_only")
def test_legacy_format_is_identified(tmp_path, tensors):
    torch.save(tensors, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    assert_refused(tmp_path / "a.pth", "the format of PyTorch before 1.6")


def test_truncated_checkpoint_is_identified(tmp_path, tensors):
    torch.save(tensors, path := tmp_path / "a.pth")
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(path, "is truncated")
