"""The detector under test, its options and its sample data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from harness.config.optimization import OptimizerConfig
from harness.config.yaml_loader import Node, parse_option
from harness.data.batch import Inputs
from harness.data.image_io import read_image
from harness.detector import Detector, DetectorOutput
from harness.errors import HarnessError, format_suggestion, map_collecting_errors
from harness.inference.device import move_to_device, seed_everything
from harness.inference.precision import enforce_float32
from harness.inference.predictor import Predictor, compute_loss
from harness.inference.registry import DetectorFile
from harness.synthesis.manipulations import draw_noisy_crop
from harness.synthesis.source_images import list_bundled_photos
from harness.training.optimizer import create_optimizer

LoadedDetector = tuple[DetectorFile, dict[str, Any]]


@cache
def create_sample_batch(image_size: int) -> tuple[Tensor, Tensor]:
    """Return four images whose left, right, top and bottom halves are spliced, and their masks.

    Halves suit an output as coarse as 2 x 2. Each pixel is forged in two of the four, so no constant map has
    an F1 above 2/3. The spliced half is brighter and smoother, for detectors of color and of noise.
    """
    rng, sources = np.random.default_rng(0), list_bundled_photos()
    hosts, donors = (
        np.array([draw_noisy_crop(source, image_size, rng) for _ in range(4)]) / 255
        for source in (read_image(sources[name][0]) for name in ("astronaut", "coffee"))
    )
    hosts = 0.1 + 0.35 * hosts + rng.normal(0, 0.05, hosts.shape)
    donors = 0.55 + 0.4 * np.array([cv2.GaussianBlur(donor, (0, 0), 1.5) for donor in donors])
    top, left = np.indices((image_size, image_size)) < image_size // 2
    masks = np.array([left, ~left, top, ~top])[..., None]
    images = np.where(masks, donors, hosts).clip(0, 1)
    return _to_tensor(images), _to_tensor(masks)


def _to_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.tensor(pixels.transpose(0, 3, 1, 2)).to(torch.float32, memory_format=torch.contiguous_format)


class ContractError(HarnessError):
    """A violation of the `Detector` contract. The message states the fix."""


class CheckSkipped(Exception):
    """A check does not apply. The message states the reason."""


class UnsupportedSetting(Exception):
    """A valid detector cannot run with a protocol setting. The message states the alternative."""


@dataclass
class DetectorUnderTest:
    file: DetectorFile
    options: dict[str, Any]
    size: int
    device: torch.device

    @cached_property
    def detector(self) -> Detector:
        """Shared by the checks, since a large network takes longer to build than to run."""
        return self.build_detector()

    def discard_detector(self) -> None:
        vars(self).pop("detector", None)

    @enforce_float32()  # undoes a precision that the constructor selects
    def build_detector(self, seed: int = 0) -> Detector:
        seed_everything(seed, "initialisation")
        return move_to_device(self.file.load_class()(**self.options), self.device)

    def create_batch(self, count: int = 4, shape: tuple[int, int] | None = None) -> tuple[Tensor, Tensor]:
        """Return new copies of up to four images and masks. `shape` is (height, width)."""
        height, width = shape or (self.size, self.size)
        crops = (tensor[:count, :, :height, :width] for tensor in create_sample_batch(max(height, width)))
        images, masks = (crop.to(self.device).clone(memory_format=torch.contiguous_format) for crop in crops)
        return images, masks


def get_trainable_parameters(detector: Detector) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in detector.named_parameters() if weight.requires_grad}


def require_trainable(subject: DetectorUnderTest) -> Detector:
    if not get_trainable_parameters(subject.detector):
        raise CheckSkipped("nothing to train")
    return subject.detector


def create_adam(detector: Detector, learning_rate: float) -> torch.optim.Optimizer:
    return create_optimizer(detector, OptimizerConfig(name="adam", lr=learning_rate))


def predict_logits(detector: Detector, images: Tensor) -> Tensor:
    return Predictor(detector, images.device).predict_logits(images.clone())


def compute_outputs(detector: Detector, images: Tensor, inputs: Inputs | None = None) -> dict[str, Tensor]:
    """Return the unvalidated eval-mode logits by field of `DetectorOutput`, in the caller's gradient mode."""
    output = Predictor(detector, images.device).run_forward(images.clone(), inputs)
    mask_logits, image_logits = output if isinstance(output, DetectorOutput) else (output, None)
    return {"mask_logits": mask_logits} | ({} if image_logits is None else {"image_logits": image_logits})


@torch.no_grad()
def calibrate_batch_norm(detector: Detector, images: Tensor, masks: Tensor) -> None:
    """Set the running statistics to this batch's. Unlike torch's `update_bn`, skip frozen layers."""
    momenta = {layer: layer.momentum for layer in detector.modules() if isinstance(layer, _NormBase)}
    if not momenta or not get_trainable_parameters(detector):
        return
    for layer in momenta:
        layer.momentum = 1.0
    compute_loss(detector.train(), images.clone(), masks.clone())
    for layer, momentum in momenta.items():
        layer.momentum = momentum


def format_names(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def load_detector_files(
    paths: Sequence[Path], options: Sequence[str]
) -> dict[Path, LoadedDetector | HarnessError]:
    """Map each path to its file and KEY=VALUE `options`, or to its import error. Invalid options raise."""
    option_nodes = dict(map(parse_option, options))
    files, import_errors = {}, {}
    for path in paths:
        try:
            file = DetectorFile(path)
            file.get_option_types()
            files[path] = file
        except HarnessError as error:
            import_errors[path] = error
    option_names = sorted({name for file in files.values() for name in file.get_option_types()})
    for key, node in option_nodes.items():
        if key not in option_names and not import_errors:
            raise HarnessError(
                f"{node.location}: unknown option '{key}'; {format_suggestion(key, option_names)}"
            )

    def validate_options(path: Path) -> LoadedDetector:
        file = files[path]
        accepted = {key: node for key, node in option_nodes.items() if key in file.get_option_types()}
        return file, file.validate_options(Node(accepted, "--option"))

    loaded = map_collecting_errors(files, validate_options)
    return {path: import_errors[path] if path in import_errors else loaded[path] for path in paths}
