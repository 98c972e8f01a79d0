"""The base class of all detectors, and how the harness calls their `forward` and `loss`."""

import inspect
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.errors import HarnessError

JPEG_INPUTS = ("jpeg_coefficients", "quantization_tables")
_ALLOWED_INPUTS = {"forward": JPEG_INPUTS, "loss": ("valid_masks", *JPEG_INPUTS)}


class DetectorOutput(NamedTuple):
    """The logits of a detector with an image-level head: (N, 1, H, W) for pixels, and (N,) for images."""

    mask_logits: Tensor
    image_logits: Tensor | None = None


class Detector(nn.Module):
    """A forgery localizer. The keyword arguments of `__init__` are its options in a protocol.

    Listings read `title`, `paper`, `fidelity`, `departures` and `released` from the source, so they must be
    literals. `unused_parameters` names the parameters or modules that are expected to get no gradient.
    `version` represents a shipped detector's code in job keys; increment it when its outputs change.
    `released` describes the authors' published weights, with the keys of `ReleasedWeights`.
    `inference_mode`, also a literal, replaces the default of `inference.mode`, as for a training-free method.
    `checkpoint_antialias = False` says that other programs' checkpoints were trained without antialiasing.

    `forward` and `loss` request further inputs by naming them as parameters:

    - `valid_masks` (`loss` only): float, (N, 1, H, W), and 0 on padding.
    - `jpeg_coefficients`: the quantized luminance DCT coefficients as float, (N, 1, H, W), with H and W
      rounded up to multiples of 8. Each 8×8 block lies where its pixels do.
    - `quantization_tables`: their table as float, (N, 8, 8).
    """

    title: ClassVar[str] = ""
    version: ClassVar[int] = 1
    paper: ClassVar[str] = ""
    fidelity: ClassVar[Literal["", "complete description", "reconstruction", "own design"]] = ""
    departures: ClassVar[str] = ""
    unused_parameters: ClassVar[tuple[str, ...]] = ()
    inference_mode: ClassVar[Literal["", "resize", "pad", "tile", "native"]] = ""
    checkpoint_antialias: ClassVar[bool] = True
    released: ClassVar[dict[str, Any] | None] = None

    def __init__(self) -> None:
        super().__init__()

    @classmethod
    def check(cls, size: int, **options: Any) -> None:
        """Raise HarnessError if these options cannot work on `size`×`size` images. It must be cheap.

        It runs before any job trains. `options` holds the validated options that the protocol sets.
        """

    def forward(self, images: Tensor, *_: Any, **inputs: Any) -> Tensor | DetectorOutput:
        """Map RGB in [0, 1], (N, 3, H, W), to forgery logits, (N, 1, H, W), or to a `DetectorOutput`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(images)")

    def loss(self, images: Tensor, masks: Tensor, *_: Any, **inputs: Any) -> Tensor | dict[str, Tensor]:
        """Return the training loss: a scalar, or named scalars that are summed.

        If one is named `total`, it alone is the loss, and the others are only logged.
        `masks` is float, (N, 1, H, W), and 1 where forged. The default is the cross-entropy of the pixels
        that are not padding, plus that of any image-level head. It passes JPEG `inputs` on to `forward`.
        """
        valid_masks = inputs.pop("valid_masks", None)
        output = self(images, **inputs)
        mask_logits, image_logits = output if isinstance(output, DetectorOutput) else (output, None)
        mask_loss = F.binary_cross_entropy_with_logits(mask_logits.float(), masks, valid_masks)
        if valid_masks is not None:
            mask_loss = mask_loss / valid_masks.mean()
        if image_logits is None:
            return mask_loss
        image_loss = F.binary_cross_entropy_with_logits(image_logits.float(), masks.amax(dim=(1, 2, 3)))
        return {"mask": mask_loss, "image": image_loss}

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Map the tensors of a checkpoint in the authors' format to the keys of `state_dict()`.

        For a directory of files, each key starts with its file's stem and a slash: `HRNet/conv1.weight`.
        """
        return state_dict


def list_forward_inputs(detector_class: type[Detector]) -> tuple[str, ...]:
    """Return the names of the further inputs that `forward` requests."""
    return _list_inputs(detector_class.forward, "forward", positional_count=2)


def list_loss_inputs(detector_class: type[Detector], *, has_padding: bool = False) -> tuple[str, ...]:
    """Return the names of the further inputs that `loss` requests. The default loss needs `forward`'s."""
    if detector_class.loss is Detector.loss:
        return ("valid_masks",) * has_padding + list_forward_inputs(detector_class)
    return _list_inputs(detector_class.loss, "loss", positional_count=3)


def _list_inputs(method: Callable[..., Any], method_name: str, positional_count: int) -> tuple[str, ...]:
    allowed = _ALLOWED_INPUTS[method_name]
    parameters = list(inspect.signature(method).parameters.values())[positional_count:]
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name not in allowed and parameter.default is parameter.empty and not is_variadic:
            raise HarnessError(
                f"{method_name}() requires the parameter '{parameter.name}', which is never passed; "
                f"it can request only {', '.join(allowed)}"
            )
    return tuple(parameter.name for parameter in parameters if parameter.name in allowed)


def to_loss_terms(loss: Tensor | Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Convert the result of `Detector.loss` to a float32 scalar and its named terms, if it has any."""
    if not isinstance(loss, Mapping):
        return loss.float().reshape(()), {}
    if not loss:
        raise HarnessError("loss() returned an empty mapping; expected at least one term")
    terms = {name: term.float().reshape(()) for name, term in loss.items()}
    if "total" in terms:
        return terms.pop("total"), terms
    return reduce(torch.add, terms.values()), terms
