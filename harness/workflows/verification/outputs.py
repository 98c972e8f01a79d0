"""Checks of a detector's construction and of the output of `forward`."""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args, get_type_hints

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from harness.data.batch import derive_inputs
from harness.detector import Detector, list_forward_inputs
from harness.errors import format_suggestion
from harness.inference.checkpoints import copy_state_dict, load_weights, save_weights
from harness.inference.device import seed_everything
from harness.inference.predictor import compute_loss
from harness.workflows.verification.subject import (
    ContractError,
    DetectorUnderTest,
    UnsupportedSetting,
    calibrate_batch_norm,
    compute_outputs,
    create_adam,
    format_names,
    get_trainable_parameters,
)

_STEP_SIZES = (0.01, 0.1, 0.001, 1, 10, 100)
_MAX_WARMUP_STEPS = 20
# Relative to the largest logit. Another batch size selects other kernels, which round differently.
_SAME_KERNEL_TOLERANCE, _CROSS_KERNEL_TOLERANCE = 1e-5, 1e-3
_BATCH_HINT = "compute every mean, maximum and attention per image, and keep BatchNorm's running statistics"


def check_build(subject: DetectorUnderTest) -> str:
    subject.file.load_class().check(subject.size, **subject.options)
    if lazy := [name for name, weight in subject.detector.named_parameters() if is_lazy(weight)]:
        raise ContractError(f"{format_names(lazy)} must have a shape after __init__; remove lazy layers")
    return f"{sum(weight.numel() for weight in subject.detector.parameters()):,} parameters"


def check_statements(subject: DetectorUnderTest) -> None:
    detector = subject.detector
    for name in ("title", "paper", "fidelity", "departures"):
        if (value := getattr(detector, name)) and value != getattr(subject.file, name):
            raise ContractError(f"listings cannot read {name}; set it to a plain string in the class body")
    choices = get_args(get_args(get_type_hints(Detector)["fidelity"])[0])
    if detector.fidelity not in choices:
        hint = format_suggestion(detector.fidelity, filter(None, choices))
        raise ContractError(f"unknown fidelity '{detector.fidelity}'; {hint}")
    unused: object = detector.unused_parameters
    if isinstance(unused, str):
        raise ContractError(f'unused_parameters must be a tuple; write ("{unused}",)')


@torch.no_grad()
def check_shapes(subject: DetectorUnderTest) -> str:
    size = subject.size
    odd_shape = ((size + 2) | 1, size + 14)
    field_names = _validate_outputs(subject, subject.create_batch(2)[0])
    hint = "; it must take one image, of any size: pad or resize inside"
    if _validate_outputs(subject, subject.create_batch(1, odd_shape)[0], hint) != field_names:
        raise ContractError("forward() returns image_logits for only some batches; return them for all")
    constant_images = torch.arange(2.0, device=subject.device).view(2, 1, 1, 1).repeat(1, 3, size, size)
    for name, logits in compute_outputs(subject.detector, constant_images).items():
        if not logits.isfinite().all():
            raise ContractError(
                f"forward() returned NaN or inf in {name} for a black or white image; guard division and log"
            )
    return f"{size} x {size} and {odd_shape[0]} x {odd_shape[1]}"


@torch.no_grad()
def check_native(subject: DetectorUnderTest) -> str:
    """Run a portrait image that is taller and narrower than `size`, as only `native` inference does."""
    height, width = (3 * subject.size // 2) | 1, max(subject.size // 2, 16) | 1
    try:
        _validate_outputs(subject, subject.create_batch(1, (height, width))[0])
    except ContractError as error:
        raise UnsupportedSetting(f"use inference.mode: tile, not native: {error}") from error
    return f"{height} x {width}"


def _validate_outputs(subject: DetectorUnderTest, images: Tensor, exception_hint: str = "") -> list[str]:
    """Require finite logits of the right type and shape for `images`, and return their field names."""
    context = f"for images of shape {tuple(images.shape)}"
    try:
        outputs = compute_outputs(subject.detector, images)
    except Exception as error:
        raise ContractError(
            f"forward() failed {context}: {subject.file.format_exception(error)}{exception_hint}"
        ) from error
    for name, logits in outputs.items():
        is_map = name == "mask_logits"
        prefix = "forward() returned" if is_map else "forward()'s image_logits are"
        if not isinstance(logits, Tensor):
            expected_type = "a tensor or a harness.DetectorOutput of tensors"
            raise ContractError(f"{prefix} a {type(logits).__name__}; expected {expected_type}")
        actual, expected = tuple(logits.shape), (len(images), 1, *images.shape[2:])[: 4 if is_map else 1]
        if actual != expected:
            if not is_map:
                hint = "return one logit for each image: reshape(len(images))"
            elif actual[:-2] == expected[:-2]:
                hint = "resize the logits to images.shape[-2:]"
            else:
                hint = "return one channel for each image (harness.nn.two_class_logit makes one of two)"
            raise ContractError(f"{prefix} {actual} {context}, expected {expected}; {hint}")
        if not logits.is_floating_point():
            raise ContractError(f"{prefix} {logits.dtype}; expected logits, without a threshold")
        if not logits.isfinite().all():
            raise ContractError(f"{prefix} NaN or inf {context}; guard division, log and sqrt")
    return list(outputs)


def check_logits(subject: DetectorUnderTest) -> None:
    """Require both signs to be reachable: an untrained network's logits may lie in [0, 1] by chance."""
    detector, (images, _) = subject.detector, subject.create_batch(1)
    for (name, logits), sign in product(_predict_outputs(detector, images).items(), (-1, 1)):
        if (sign * logits > 0).any() or (is_reachable := _can_reach_sign(detector, images, name, sign)):
            continue
        if name == "image_logits" and is_reachable is None:  # one value, with no gradient, is no evidence
            continue
        output = "forward()" if name == "mask_logits" else f"forward().{name}"
        if sign < 0 and logits.max() <= 1:
            raise ContractError(
                f"{output} stays within [0, 1], as probabilities do; return logits: "
                "remove the last sigmoid or softmax, or apply torch.logit(p, eps=1e-6)"
            )
        if is_reachable is not None:
            sign_name, layer = ("negative", "ReLU") if sign < 0 else ("positive", "log-probability")
            raise ContractError(f"{output} is never {sign_name}; return logits: remove the last {layer}")


@torch.no_grad()
def _predict_outputs(detector: Detector, images: Tensor) -> dict[str, Tensor]:
    return {name: logits.float() for name, logits in compute_outputs(detector, images).items()}


@torch.backends.cudnn.flags(enabled=False, allow_tf32=False)  # cuDNN's LSTM has no eval-mode backward pass
def _can_reach_sign(detector: Detector, images: Tensor, name: str, sign: int) -> bool | None:
    """Return whether a gradient step gives the output `name` a logit of `sign`; None without a gradient."""
    parameters = list(get_trainable_parameters(detector).values())
    if not parameters:
        return None
    weights, masks = copy_state_dict(detector), torch.full_like(images[:, :1], sign > 0)
    # loss() bypasses a threshold in forward(), and forward() covers parameters that a wrong loss omits.
    objectives = [sign * compute_outputs(detector, images)[name].mean()]
    if name == "mask_logits":
        objectives.insert(0, -compute_loss(detector, images.clone(), masks))
    directions = [
        torch.autograd.grad(objective, parameters, allow_unused=True)
        for objective in objectives
        if objective.requires_grad
    ]
    # A large step in all parameters can overflow or zero a deep network; one in the last two cannot.
    # Only a step in the last bias alone is sure to lower a maximum over pixels.
    for step_size, first, gradients in product(_STEP_SIZES, (0, -2, -1), directions):
        with torch.no_grad():
            pairs = zip(parameters, gradients, strict=True)
            for parameter, gradient in [pair for pair in pairs if pair[1] is not None][first:]:
                parameter.add_(step_size * gradient.nan_to_num().sgn())
        has_sign = (sign * _predict_outputs(detector, images)[name] > 0).any()
        detector.load_state_dict(weights)
        if has_sign:
            return True
    return False if directions else None


def check_batch(subject: DetectorUnderTest) -> None:
    """Require an image's logits to be independent of the other images in its batch."""
    detector, (images, masks) = subject.detector, subject.create_batch()
    pair = images[:2]
    outputs = _predict_nonconstant_outputs(detector, images, masks)
    repeated = _predict_outputs(detector, pair)
    other_image = (torch.rand_like(pair[:1]) > 0.7).float()
    replaced = _predict_outputs(detector, torch.cat([other_image, pair[1:]]))
    single = _predict_outputs(detector, pair[1:])
    for name in outputs:
        logits = outputs[name][1]
        scale = _get_scale(logits)
        jitter = (repeated[name][1] - logits).abs()  # some CUDA kernels add in no fixed order
        if jitter.mean() > _CROSS_KERNEL_TOLERANCE * scale:
            raise ContractError(
                f"two calls in eval mode return different {name}; sample random numbers and update state "
                "only if self.training (F.dropout needs training=self.training)"
            )
        difference = (replaced[name][1] - logits).abs().max()
        tolerance = _SAME_KERNEL_TOLERANCE * scale + 4 * jitter.max()
        if difference > tolerance or _has_cross_image_gradient(detector, pair, name):
            raise ContractError(f"an image's {name} depend on the other images in its batch; {_BATCH_HINT}")
        # The median, because rounding can change a top-k or an argmax, and so a few pixels by a large error.
        difference = (single[name][0] - logits).abs().median()
        if not difference <= _CROSS_KERNEL_TOLERANCE * scale:
            raise ContractError(
                f"an image's {name} differ by {difference:.2g} between a batch of two and a batch of one; "
                "remove any dependence on the batch size or the batch index"
            )


def _get_scale(logits: Tensor) -> Tensor:
    """Return the magnitude that tolerances are relative to. A single logit can be near 0 by cancellation."""
    return logits.abs().max().clamp(min=1 if logits.numel() == 1 else 0)


def _predict_nonconstant_outputs(detector: Detector, images: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """Return the outputs for the first two images. While the second's map is constant, train a few steps."""
    for step in range(_MAX_WARMUP_STEPS + 1):
        calibrate_batch_norm(detector, images, masks)  # otherwise the output may barely depend on the input
        outputs = _predict_outputs(detector, images[:2])
        logits = outputs["mask_logits"][1]
        if logits.min() < logits.max() or not get_trainable_parameters(detector) or step == _MAX_WARMUP_STEPS:
            break
        detector.train().zero_grad()
        torch.autograd.backward(compute_loss(detector, images.clone(), masks.clone()))
        create_adam(detector, 1e-3).step()
    return outputs


@torch.backends.cudnn.flags(enabled=False, allow_tf32=False)
def _has_cross_image_gradient(detector: Detector, pair: Tensor, name: str) -> bool:
    """Return whether the second image's output `name` has a gradient with respect to the first's inputs.

    This finds a dependence too weak to change the output. Without one, the gradient is exactly zero.
    JPEG inputs are not differentiable in the pixels, so they are separate leaves of the graph.
    """
    inputs = derive_inputs(pair, list_forward_inputs(type(detector)))
    leaves = [tensor.requires_grad_() for tensor in (pair.clone(), *inputs.values())]
    try:
        logits = compute_outputs(detector, leaves[0], inputs)[name][1]
        gradients = torch.autograd.grad(logits, leaves, torch.randn_like(logits), materialize_grads=True)
    except RuntimeError:  # a detector need not be differentiable in its input
        return False
    return any(gradient[0].nan_to_num(0, 0, 0).any() for gradient in gradients)


def check_saving(subject: DetectorUnderTest) -> None:
    """Require equal logits after loading the weights into a new instance, as scoring does."""
    detector, reloaded = subject.detector, subject.build_detector(seed=1)
    images, _ = subject.create_batch(1)
    with TemporaryDirectory() as directory:
        save_weights(detector, path := Path(directory, "weights.safetensors"))
        load_weights(reloaded, path)
    outputs = []
    for instance in (detector, reloaded):
        seed_everything("saving")
        outputs.append(_predict_outputs(instance, images))
    for name, expected in outputs[0].items():
        difference = (outputs[1][name] - expected).abs().max()
        if not difference <= _SAME_KERNEL_TOLERANCE * _get_scale(expected):
            raise ContractError(
                f"{name} differ by {difference:.2g} after saving and loading; keep random or learned state "
                "in state_dict(): tensors through register_buffer or nn.Parameter, layers in an nn.ModuleList"
            )
