"""Checks of the loss, the gradients, bfloat16 autocast and overfitting one batch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from harness.detector import Detector
from harness.inference.device import convert_to_channels_last, seed_everything
from harness.inference.predictor import compute_loss
from harness.workflows.verification.loss_step import get_gradients, require_forward_inputs, run_step
from harness.workflows.verification.subject import (
    ContractError,
    DetectorUnderTest,
    UnsupportedSetting,
    calibrate_batch_norm,
    compute_outputs,
    create_adam,
    format_names,
    get_trainable_parameters,
    predict_logits,
    require_trainable,
)

_PRODUCT_NAMES = ("convolution", "convolution_backward", "mm", "addmm", "bmm")
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in _PRODUCT_NAMES}
_GRADIENT_STEPS = 3
_BF16_TOLERANCE = 0.1  # of the loss
_LEARNING_RATES = (1e-3, 1e-4, 3e-3, 1e-2)
_MAX_STEPS, _WARMUP_STEPS, _EVAL_INTERVAL, _MAX_PLATEAU_STEPS = 300, 10, 10, 60
_MIN_F1 = 0.9  # a map that ignores the image reaches 2/3 at most


class _CudaAutocastMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.binary_cross_entropy and torch.is_autocast_enabled(args[0].device.type):
            raise RuntimeError("CUDA's autocast rejects binary_cross_entropy; use the form with_logits")
        return func(*args, **(kwargs or {}))


class _Float32AccumulationMode(TorchDispatchMode):
    """Accumulates bfloat16 products in float32 and rounds once, as a GPU does.

    torch's CPU kernels take minutes without bfloat16 hardware. With it, they compute a wrong weight
    gradient for some dilated convolutions.
    """

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        is_cpu_bf16 = all(tensor.is_cpu and tensor.dtype == torch.bfloat16 for tensor in tensors)
        if func not in _PRODUCTS or not is_cpu_bf16:
            return func(*args, **(kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            exact = func(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {}))
        return tree_map_only(Tensor, Tensor.bfloat16, exact)


def check_loss(subject: DetectorUnderTest) -> str:
    detector, (images, masks) = require_trainable(subject), subject.create_batch(2)
    cases = {"empty": torch.zeros_like(masks), "full": torch.ones_like(masks), "half-forged": masks}
    train_names: dict[str, list[str]] = {}
    eval_names: dict[str, list[str]] = {}
    with require_forward_inputs(detector):
        for kind, targets in cases.items():
            is_partial = kind == "half-forged"  # check_gradients takes that backward pass
            if not is_partial or train_names["empty"]:
                with torch.set_grad_enabled(not is_partial):
                    step = run_step(detector.train(), images, targets, f"in train mode with {kind} masks")
                train_names[kind] = sorted(step.terms)
            with torch.no_grad():  # validation's last batch may hold one image
                step = run_step(detector.eval(), images[:1], targets[:1], f"in eval mode with {kind} masks")
            eval_names[kind] = sorted(step.terms)
    for names in (train_names, eval_names):  # an auxiliary term may exist in train mode only
        for kind in names:
            if names[kind] != names["empty"]:
                raise ContractError(
                    f"loss() has the terms {names['empty']} with empty masks, but {names[kind]} with {kind} "
                    "masks; return the same names for every batch, with 0 where a term does not apply"
                )
    return ", ".join(train_names["empty"])


@torch.no_grad()
def check_micro_batch(subject: DetectorUnderTest) -> None:
    """Compute the train-mode loss of one image, which batch normalization of pooled features rejects."""
    detector, (images, masks) = require_trainable(subject), subject.create_batch(1)
    try:
        run_step(detector.train(), images, masks, "in train mode with one image")
    except Exception as error:
        subject.discard_detector()  # its running statistics may be NaN
        raise UnsupportedSetting(
            f"keep train.batch / train.accumulate at 2 or more: {subject.file.format_exception(error)}"
        ) from error


def _list_required_parameters(detector: Detector) -> list[str]:
    """Return the names of the trainable parameters that `unused_parameters` does not cover."""
    prefixes = tuple(f"{entry}." for entry in detector.unused_parameters)
    weights, named = get_trainable_parameters(detector), detector.named_parameters(remove_duplicate=False)
    unused_ids = {id(weight) for name, weight in named if f"{name}.".startswith(prefixes)}
    return [name for name, weight in weights.items() if id(weight) not in unused_ids]


def check_gradients(subject: DetectorUnderTest) -> None:
    detector = require_trainable(subject)
    zero_names = _find_zero_gradients(subject, detector, _list_required_parameters(detector))
    if missing := [name for name in zero_names if name not in get_gradients(detector)]:
        raise ContractError(
            f"the loss does not reach {format_names(missing)}; remove them, or list them in unused_parameters"
        )
    for seed in (1, 2):  # a narrow ReLU layer can start dead by chance
        zero_names = zero_names and _find_zero_gradients(subject, subject.build_detector(seed), zero_names)
    if zero_names:
        raise ContractError(
            f"the gradient of {format_names(zero_names)} is zero in all {_GRADIENT_STEPS} steps; look for a "
            "zero factor, rounding or saturation, try a larger --size, or list them in unused_parameters"
        )


def _find_zero_gradients(subject: DetectorUnderTest, detector: Detector, names: list[str]) -> list[str]:
    """Return the `names` with no gradient in several steps; a zero-initialized gate needs more than one."""
    optimizer, (images, masks) = create_adam(detector, 1e-4), subject.create_batch()
    detector.train()
    for step in range(_GRADIENT_STEPS):
        pair = [step, step + 1]
        run_step(detector, images[pair], masks[pair], f"in training step {step + 1}")
        optimizer.step()
        gradients = get_gradients(detector)
        if not (names := [name for name in names if name not in gradients or not gradients[name].any()]):
            break
    return names


def check_bf16(subject: DetectorUnderTest) -> None:
    """Emulate training on CUDA: channels-last tensors, and the loss under bfloat16 autocast."""
    detector, (images, masks) = subject.detector, subject.create_batch(2)
    if is_trainable := bool(get_trainable_parameters(detector)):
        detector.eval()
        seed_everything("bf16")
        with torch.no_grad():
            exact = run_step(detector, images[:1], masks[:1], "in eval mode").loss
    convert_to_channels_last(detector)
    images = images.contiguous(memory_format=torch.channels_last)
    try:
        predict_logits(detector, images[:1])
    except Exception as error:
        error.add_note("on channels-last images")
        raise
    if not is_trainable:
        return
    case = "under bfloat16 autocast, channels-last"
    with _CudaAutocastMode(), _Float32AccumulationMode():  # type: ignore[no-untyped-call]
        seed_everything("bf16")
        with torch.no_grad():
            rounded = run_step(detector, images[:1], masks[:1], case, bf16=True).loss
        detector.train()
        run_step(detector, images, masks, case, bf16=True)
    if abs(rounded - exact) > _BF16_TOLERANCE * max(abs(exact), 0.1):
        raise ContractError(
            f"the loss is {exact:.3g} in float32 but {rounded:.3g} {case}; "
            "run the part that needs precision on float32, within harness.nn.without_autocast"
        )


def check_learning(subject: DetectorUnderTest) -> str:
    require_trainable(subject)
    subject.discard_detector()
    best_f1 = 0.0
    for seed, rate in enumerate(_LEARNING_RATES):
        detector, (images, masks) = subject.build_detector(seed), subject.create_batch()
        calibrate_batch_norm(detector, images, masks)
        if _compute_f1(detector, images, masks) > 0.75:  # by chance; the F1 must come from training
            masks = 1 - masks
        for step, f1 in _fit_batch(detector, images, masks, rate):
            if f1 >= _MIN_F1:
                _check_loss_explains_f1(detector, images, masks)
                return f"F1 {f1:.2f} after {step} steps of Adam at {rate:g}"
            best_f1 = max(best_f1, f1)
    logits = predict_logits(detector, images)
    hint = (
        "forward() returns the same map for all four, so check that it depends on the image"
        if torch.allclose(logits, logits[:1], atol=1e-6)
        else "check that loss() trains what forward() returns, with high logits where the mask is 1"
    )
    rates = ", ".join(f"{rate:g}" for rate in _LEARNING_RATES)
    raise ContractError(
        f"F1 on four training images reached {best_f1:.2f}, not {_MIN_F1}, with Adam at {rates}; {hint}"
    )


def _fit_batch(detector: Detector, images: Tensor, masks: Tensor, rate: float) -> Iterator[tuple[int, float]]:
    """Yield the step and the F1 periodically, until the loss stops decreasing."""
    optimizer, best_loss, best_step = create_adam(detector, rate), math.inf, 0
    for step in range(1, _MAX_STEPS + 1):
        seed_everything("learning", step)
        optimizer.param_groups[0]["lr"] = rate * min(step / _WARMUP_STEPS, 1)
        loss = compute_loss(detector.train(), images.clone(), masks.clone())
        if not loss.requires_grad or not math.isfinite(value := loss.item()):
            return
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if value + 0.002 * abs(value) < best_loss:
            best_loss, best_step = value, step
        if step % _EVAL_INTERVAL == 0:
            calibrate_batch_norm(detector, images, masks)
            yield step, _compute_f1(detector, images, masks)
            if step - best_step >= _MAX_PLATEAU_STEPS:
                return


def _compute_f1(detector: Detector, images: Tensor, masks: Tensor) -> float:
    """Return the pooled F1 at threshold 0.5. The batch is reversed, so memorizing batch indices fails."""
    predicted = predict_logits(detector, images.flip(0)).flip(0) > 0
    return float(2 * (predicted * masks).sum() / (predicted.sum() + masks.sum()))


def _check_loss_explains_f1(detector: Detector, images: Tensor, masks: Tensor) -> None:
    """Reject an F1 reached by chance: with an untrained head, or with a loss that ignores the masks."""
    parameters = get_trainable_parameters(detector)
    untrained = [name for name in _list_required_parameters(detector) if parameters[name].grad is None]
    if untrained and (logits := compute_outputs(detector, images)["mask_logits"]).requires_grad:
        grads = torch.autograd.grad(logits.sum(), [parameters[name] for name in untrained], allow_unused=True)
        if used := [name for name, grad in zip(untrained, grads, strict=True) if grad is not None]:
            names = format_names(used)
            raise ContractError(f"forward() uses {names}, which loss() does not train; add a loss term")
    losses = []
    for targets in (masks, 1 - masks):
        seed_everything("learning")
        with torch.no_grad():
            losses.append(compute_loss(detector, images.clone(), targets.clone()).item())
    if losses[0] == losses[1]:
        raise ContractError("loss() is the same for a mask and its opposite; it must depend on `masks`")
