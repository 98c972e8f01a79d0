import hashlib

import numpy as np
import pytest
import torch
from torch import nn

from harness.errors import HarnessError
from harness.nn import load_pretrained_weights


def test_download_is_verified_against_its_digest(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    expected, module, path = nn.Linear(2, 2).state_dict(), nn.Linear(2, 2), tmp_path / "weights.th"
    torch.save(expected, path)
    with pytest.raises(HarnessError, match=f"expected {'0' * 64}; delete it.*'my_weights'"):
        load_pretrained_weights(module, path.as_uri(), dict, option="my_weights", sha256="0" * 64)
    assert not torch.equal(module.weight, expected["weight"])
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    load_pretrained_weights(module, path.as_uri(), dict, option="my_weights", sha256=digest)
    torch.testing.assert_close(module.state_dict(), expected)


def test_training_checkpoint_may_hold_a_numpy_scalar(tmp_path):
    expected, module = nn.Linear(2, 2).state_dict(), nn.Linear(2, 2)
    torch.save({"state_dict": expected, "best_score": np.float64(0.5)}, tmp_path / "weights.pth.tar")
    load_pretrained_weights(module, tmp_path / "weights.pth.tar", dict, option="my_weights")
    torch.testing.assert_close(module.state_dict(), expected)
