"""Checks of the parameters that `forward` and `loss` request, and of how they use them."""

import inspect
import math
import re
from difflib import get_close_matches

import torch

from harness.data.batch import derive_inputs, needs_jpeg_data
from harness.data.jpeg import import_jpeglib
from harness.detector import JPEG_INPUTS, Detector, list_forward_inputs, list_loss_inputs
from harness.inference.device import seed_everything
from harness.workflows.verification.loss_step import run_step
from harness.workflows.verification.subject import (
    CheckSkipped,
    ContractError,
    DetectorUnderTest,
    get_trainable_parameters,
    require_trainable,
)

_GROUND_TRUTH_NAME = re.compile(r"((valid|edge|gt)_)?(mask|label|target|gt)s?")
_MIN_NAME_SIMILARITY = 0.8
_PADDING_TOLERANCE = 1e-5  # relative; the two losses come from the same kernels


def check_signatures(subject: DetectorUnderTest) -> str:
    """Reject parameters that the harness never passes, unless the detector's own `loss` can pass them."""
    detector_class = type(subject.detector)
    forward_parameters = list(inspect.signature(detector_class.forward).parameters.values())[2:]
    loss_parameters = list(inspect.signature(detector_class.loss).parameters.values())[3:]
    for parameter in forward_parameters:
        is_requested = parameter.default is parameter.empty or detector_class.loss is Detector.loss
        if is_requested and _GROUND_TRUTH_NAME.fullmatch(parameter.name):
            raise ContractError(
                f"forward() requests '{parameter.name}', but it never receives a mask or a label; "
                "use masks and valid_masks in loss()"
            )
    for method_name, parameters, allowed in [
        ("forward", forward_parameters, JPEG_INPUTS),
        ("loss", loss_parameters, ("valid_masks", *JPEG_INPUTS)),
    ]:
        for name in (parameter.name for parameter in parameters if parameter.name not in allowed):
            if matches := get_close_matches(name, allowed, 1, _MIN_NAME_SIMILARITY):
                raise ContractError(f"{method_name}() is never passed '{name}'; did you mean '{matches[0]}'?")
    input_names = dict.fromkeys(list_forward_inputs(detector_class) + list_loss_inputs(detector_class))
    if needs_jpeg_data(input_names):
        import_jpeglib()
    return ", ".join(input_names)


@torch.no_grad()
def check_inputs(subject: DetectorUnderTest) -> None:
    detector, (images, masks) = subject.detector, subject.create_batch(2)
    calls = [("forward", {"images": images}, list_forward_inputs(type(detector)))]
    if get_trainable_parameters(detector):
        calls.append(("loss", {"images": images, "masks": masks}, list_loss_inputs(type(detector))))
    for method_name, positional, input_names in calls:
        originals = positional | derive_inputs(images, input_names)
        copies = {name: tensor.clone() for name, tensor in originals.items()}
        detector.train(method_name == "loss")
        method = detector.loss if method_name == "loss" else detector
        method(*(copies[name] for name in positional), **{name: copies[name] for name in input_names})
        for name, expected in originals.items():
            if not torch.equal(copies[name], expected):
                raise ContractError(
                    f"{method_name}() changes its {name} in place; write x = x - y, not x -= y"
                )


def check_padding(subject: DetectorUnderTest) -> None:
    """Require a loss that takes `valid_masks` to be finite with padding, and independent of its labels."""
    detector = require_trainable(subject)
    if "valid_masks" not in list_loss_inputs(type(detector)):
        raise CheckSkipped("no loss() of its own takes valid_masks")
    # The top and bottom splices, so that both images keep forged pixels and their image-level label.
    images, masks = (tensor[2:] for tensor in subject.create_batch())
    valid_masks = torch.zeros_like(masks)
    valid_masks[..., : 3 * subject.size // 8] = 1
    images, masks = images * valid_masks, masks * valid_masks
    filled_masks = valid_masks * torch.arange(2, device=masks.device).view(2, 1, 1, 1)
    for kind, targets in [("half-forged", masks), ("one empty and one full", filled_masks)]:
        case = f"in train mode with padding and {kind} masks"
        run_step(detector.train(), images, targets, case, valid_masks=valid_masks)
    # The margin allows for edge maps and downsampled masks, which spread a label to neighboring pixels.
    relabeled_masks = masks.clone()
    relabeled_masks[..., 3 * subject.size // 4 :] = 1
    values = []
    for targets in (masks, relabeled_masks):
        seed_everything("padding")
        with torch.no_grad():
            step = run_step(detector.eval(), images, targets, "with padding", valid_masks=valid_masks)
        terms = {f"the term '{name}' of loss()": value for name, value in step.terms.items()}
        values.append(terms or {"loss()": step.loss})
    for label, expected in values[0].items():
        if not math.isclose(actual := values[1][label], expected, rel_tol=_PADDING_TOLERANCE):
            raise ContractError(
                f"{label} changes from {expected:.6g} to {actual:.6g} with the labels of padding; "
                "weight every pixel by valid_masks, or remove that parameter"
            )
