"""A job's stored output for a synthetic image, which detects a change in its detector."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from harness.data.image_io import Rgb, resize_image
from harness.detector import Detector
from harness.errors import HarnessError
from harness.inference.predictor import Predictor
from harness.utils.filesystem import write_atomically

PROBE_FILENAME = "probe.npz"
_MAX_PROBE_LOGIT = 30.0
# The mean error allowed between devices, relative to the logits' standard deviation and mean magnitude.
_STD_TOLERANCE, _MAGNITUDE_TOLERANCE = 1e-2, 1e-3


def create_probe_image(image_size: int) -> Rgb:
    """Return a smooth image with a little noise, and a noisier patch."""
    rng = np.random.default_rng(0)
    image = resize_image(rng.integers(0, 224, (6, 6, 3), np.uint8), image_size).copy()
    image += rng.integers(0, 8, image.shape, np.uint8)
    patch = image[image_size // 4 : image_size // 2, image_size // 4 : image_size // 2]
    patch += rng.integers(0, 24, patch.shape, np.uint8)
    return image


def save_probe(detector: Detector, image_size: int, device: torch.device, job_path: Path) -> bool:
    """Store a synthetic image and its logits. Return False, and store nothing, if the logits are random."""
    image = create_probe_image(image_size)
    logits = _predict_probe_logits(Predictor(detector, device), image)
    error, tolerance = _compare_logits(logits, _predict_probe_logits(Predictor(detector, device), image))
    if error * 10 > tolerance:  # the margin is reserved for other devices
        return False
    with write_atomically(job_path / PROBE_FILENAME) as temporary_path:
        np.savez_compressed(temporary_path, picture=image, logits=logits)
    return True


def find_probe_mismatch(predictor: Predictor, job_path: Path) -> str | None:
    """Describe how the logits for the job's probe image differ from the stored ones; None if they match."""
    image, stored_logits = _read_probe(job_path / PROBE_FILENAME)
    error, tolerance = _compare_logits(stored_logits, _predict_probe_logits(predictor, image))
    return None if error <= tolerance else f"mean absolute error {error:.3g}, tolerance {tolerance:.3g}"


def _read_probe(path: Path) -> tuple[Rgb, NDArray[np.float32]]:
    try:
        with path.open("rb") as stream, np.load(stream) as probe:
            return probe["picture"], probe["logits"]
    except PermissionError:
        raise
    except Exception as error:  # zipfile, zlib and numpy share no base class
        raise HarnessError(
            f"{path.name} is {'corrupt' if path.exists() else 'missing'}, so the detector cannot be checked "
            f"against its output after training; restore {path} from a copy, or delete {path.parent} and "
            "run its protocol again"
        ) from error


def _predict_probe_logits(predictor: Predictor, image: Rgb) -> NDArray[np.float32]:
    logits = predictor.predict_image(image)
    return logits.nan_to_num().clamp(-_MAX_PROBE_LOGIT, _MAX_PROBE_LOGIT).cpu().numpy()


def _compare_logits(expected: NDArray[np.float32], actual: NDArray[np.float32]) -> tuple[float, float]:
    """Return the mean absolute error and its tolerance."""
    tolerance = _STD_TOLERANCE * expected.std() + _MAGNITUDE_TOLERANCE * np.abs(expected).mean()
    return float(np.abs(expected - actual).mean()), float(tolerance)
