import numpy as np
import pytest

from harness import HarnessError, load_detector
from tests.support import list_job_directories


def test_unreadable_probe_is_reported_with_a_remedy(run, harness):
    run()
    (job_directory,) = list_job_directories()
    path = job_directory / "probe.npz"
    original = path.read_bytes()
    middle = len(original) // 3
    np.savez(path, unrelated=np.zeros(1))
    corrupt_contents = [
        path.read_bytes(),
        b"",
        b"<html>",
        original[:middle],
        original[:middle] + bytes([original[middle] ^ 1]) + original[middle + 1 :],
    ]
    for contents in corrupt_contents:
        path.write_bytes(contents)
        with pytest.raises(HarnessError, match=r"probe\.npz is corrupt.*restore.*run its protocol again"):
            load_detector(job_directory, "cpu")
    path.unlink()
    result = harness("predict", str(job_directory), "images/photo0_0.png", "--device", "cpu", status=2)
    assert "probe.npz is missing" in result.stderr and "run its protocol again" in result.stderr
    path.write_bytes(original)
    load_detector(job_directory, "cpu")
