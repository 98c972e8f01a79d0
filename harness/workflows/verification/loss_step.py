"""One validated call of a detector's `loss`, and its backward pass."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.data.batch import derive_inputs
from harness.detector import Detector, list_forward_inputs, list_loss_inputs, to_loss_terms
from harness.workflows.verification.subject import ContractError, format_names, get_trainable_parameters


class StepResult(NamedTuple):
    loss: float
    terms: dict[str, float]


def run_step(
    detector: Detector,
    images: Tensor,
    masks: Tensor,
    case: str,
    *,
    bf16: bool = False,
    valid_masks: Tensor | None = None,
) -> StepResult:
    """Compute the loss and, in gradient mode, its gradients. Require all to be finite."""

    def call_loss() -> Any:
        inputs = derive_inputs(images, list_loss_inputs(type(detector)))
        if valid_masks is not None:
            inputs["valid_masks"] = valid_masks.clone()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
            return detector.loss(images.clone(), masks.clone(), **inputs)

    try:
        returned = call_loss()
    except Exception as error:
        error.add_note(case)
        raise
    _validate_loss(returned, case)
    loss, terms = to_loss_terms(returned)
    result = StepResult(loss.item(), {name: term.item() for name, term in terms.items()})
    if not torch.is_grad_enabled():
        return result
    if not loss.requires_grad:
        raise ContractError(f"loss() has no gradient {case}; remove detach, item, no_grad or a threshold")
    detector.zero_grad()
    try:
        torch.autograd.backward(loss)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].partition(" Hint:")[0]
        location = _locate_backward_error(detector, call_loss)
        raise ContractError(f"the backward pass failed {case}{location}: {reason}") from error
    if nonfinite := [name for name, grad in get_gradients(detector).items() if not grad.sum().isfinite()]:
        raise ContractError(
            f"the gradient of {format_names(nonfinite)} is not finite {case}"
            f"{_locate_backward_error(detector, call_loss)}; "
            "guard every root, power and division, even in the branch that torch.where drops"
        )
    return result


def _validate_loss(returned: object, case: str) -> None:
    values = {"loss()": returned}
    if isinstance(returned, Mapping):
        for name in returned:
            if not isinstance(name, str) or not name:
                raise ContractError(f"loss() has a term named {name!r}; use a non-empty string")
        values = {f"the term '{name}' of loss()": term for name, term in returned.items()}
    for label, value in values.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            actual = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else None
            raise ContractError(
                f"{label} {actual or f'is a {type(value).__name__}'} {case}; "
                "return a tensor of one number, such as a mean, or a dict of such tensors"
            )
        if not value.isfinite():
            raise ContractError(f"{label} is {value.item()} {case}; guard division, log and empty means")


def _locate_backward_error(detector: Detector, call_loss: Callable[[], Any]) -> str:
    """Return the detector's line whose backward pass fails, from the warning of torch's anomaly mode."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with suppress(RuntimeError), torch.autograd.set_detect_anomaly(True):
            torch.autograd.backward(to_loss_terms(call_loss())[0])
    path = Path(inspect.getfile(type(detector)))
    text = "".join(str(warning.message) for warning in caught)
    lines = re.findall(rf'"{re.escape(str(path))}", line (\d+)', text)
    return f" ({path.name}, line {lines[-1]})" if lines else ""


def get_gradients(detector: Detector) -> dict[str, Tensor]:
    weights = get_trainable_parameters(detector)
    return {name: weight.grad for name, weight in weights.items() if weight.grad is not None}


@contextmanager
def require_forward_inputs(detector: Detector) -> Iterator[None]:
    """Reject a call of `forward` that omits a JPEG input, even an optional one: inference passes them all."""
    forward, input_names = detector.forward, list_forward_inputs(type(detector))

    def call_forward(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(forward).bind_partial(*args, **kwargs).arguments
        if missing := ", ".join(name for name in input_names if arguments.get(name) is None):
            raise ContractError(
                f"loss() calls forward() without {missing}; "
                f"define loss(self, images, masks, *, {', '.join(input_names)}) and pass them on"
            )
        return forward(*args, **kwargs)

    if not input_names:
        yield
        return
    vars(detector)["forward"] = call_forward  # unlike a hook, this also intercepts self.forward(...)
    try:
        yield
    finally:
        del vars(detector)["forward"]
