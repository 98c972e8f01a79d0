"""The contract of every catalogued detector. `harness verify --all` also checks that each one learns."""

import pytest
import torch

from harness.config.catalog import DETECTORS, list_standalone_detectors
from harness.inference.registry import DetectorFile
from harness.workflows.verification.checks import run_check, verify_detector
from harness.workflows.verification.subject import DetectorUnderTest
from harness.workflows.verification.training import check_learning
from tests.support import get_offline_options


def create_detector_under_test(name, device="cpu"):
    return DetectorUnderTest(
        DetectorFile(DETECTORS.find_path(name)), get_offline_options(name), 64, torch.device(device)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", list_standalone_detectors())
def test_passes_the_quick_checks(name, device):
    failed = [
        result
        for result in verify_detector(create_detector_under_test(name, device), quick=True)
        if result.status == "failed"
    ]
    assert not failed, "\n".join(f"{result.check}: {result.message}\n{result.traceback}" for result in failed)


@pytest.mark.parametrize("name", ["fcn", "hp-fcn", "mpif-net"])
def test_learns_four_images(name):
    result = run_check("learning", check_learning, create_detector_under_test(name))
    assert result.status == "passed", result.message
