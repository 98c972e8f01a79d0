"""Infer a timm model's stages, strides and supported input sizes by running it on the meta device."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import timm
import torch
from torch import Tensor, nn

from harness.errors import HarnessError
from harness.nn.timm_weights import EXAMPLE_BACKBONES, check_model_name, format_error_summary

_SINGLE_STRIDE_STAGE_COUNT = 4  # Feature maps taken from a single-stride model.
_PROBE_IMAGE_SIZE = 129  # Large enough for every model, and odd after each halving with ceil.
_MAX_BORDER_LOSS = 4  # Feature-map cells that unpadded convolutions may remove.
_ODD_PROBE_SIZE = (159, 143)  # Odd after each halving with floor.


@dataclass(frozen=True)
class SizeConstraints:
    """Supported input sizes: one `fixed` size, or any of at least `minimum` divisible by `multiple`."""

    fixed: tuple[int, int] | None = None
    multiple: int = 1
    minimum: int = 1

    def fit_size(self, height: int, width: int, multiple: int = 1) -> tuple[int, int]:
        """Return `fixed`, or round `height` and `width` up to a supported size divisible by `multiple`."""
        step = math.lcm(self.multiple, multiple)
        height, width = (math.ceil(max(length, self.minimum) / step) * step for length in (height, width))
        return self.fixed or (height, width)


@dataclass(frozen=True)
class BackboneSpec:
    """Properties of the feature extractor that `timm.create_model` builds from `options`."""

    options: dict[str, Any]
    sizes: SizeConstraints
    widths: tuple[int, ...]
    strides: tuple[int, ...]
    channels_last: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    unused: frozenset[str]  # Names of parameters that receive no gradient.
    called_modules: frozenset[str]  # Names of modules that the forward pass calls.


@cache
def get_backbone_spec(name: str, max_stages: int, fixed_size: int | None) -> BackboneSpec:
    """Describe the first `max_stages` stages of model `name`. Raise HarnessError if it is unsupported."""
    check_model_name(name)
    with _use_meta_device():
        try:
            feature_info = _create_extractor(name).feature_info
        except Exception as error:
            reason = f"timm cannot extract its feature maps ({format_error_summary(error)})"
            raise _create_unsupported_error(name, reason) from error
        return _get_spec_for_stages(name, _select_stages(feature_info, max_stages), fixed_size)


@cache
def _get_spec_for_stages(name: str, stages: tuple[int, ...], fixed_size: int | None) -> BackboneSpec:
    return _trace_model(name, *_create_most_flexible_model(name, {"out_indices": stages}, fixed_size))


@cache
def supports_input_channels(name: str, max_stages: int, fixed_size: int | None, channels: int) -> bool:
    """Return whether the model accepts `channels` inputs and timm can adapt its pretrained stem."""
    spec = get_backbone_spec(name, max_stages, fixed_size)
    with _use_meta_device(), suppress(Exception):
        classifier: Any = timm.create_model(name)
        first_conv = classifier.pretrained_cfg["first_conv"]
        stem_names = [first_conv] if isinstance(first_conv, str) else first_conv
        stems = [classifier.get_submodule(stem_name) for stem_name in stem_names]
        if all(stem.weight.dim() == 4 and stem.weight.shape[1] == 3 for stem in stems):
            model = _create_extractor(name, in_chans=channels, **spec.options)
            return _supports_size(model, spec.sizes.fit_size(_PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE), channels)
    return False


def check_resized_weights(name: str, options: dict[str, Any]) -> None:
    """Raise HarnessError if timm cannot adapt pretrained weights to `img_size`. Downloads nothing."""
    with _use_meta_device():
        overlay = {"state_dict": timm.create_model(name).state_dict()}
        try:
            _create_extractor(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
        except Exception as error:
            raise HarnessError(
                f"timm cannot adapt the pretrained weights of backbone '{name}' to {options['img_size']}; "
                "remove 'fixed_size' to resize the images instead"
            ) from error


def _create_unsupported_error(name: str, reason: str) -> HarnessError:
    return HarnessError(f"cannot use backbone '{name}': {reason}; try {EXAMPLE_BACKBONES}")


def force_qkv_module_calls(model: nn.Module) -> None:
    """Make attention modules call their qkv layer. Reading its weight directly would bypass an adapter."""
    for module in model.modules():
        if hasattr(module, "qkv_bias_separate"):
            vars(module)["qkv_bias_separate"] = True


@contextmanager
def _use_meta_device() -> Iterator[None]:
    # Specs are cached, so probing must not advance the RNG that initialises the detector's weights.
    with (
        torch.random.fork_rng([]),
        torch.device("meta"),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _create_extractor(name: str, **options: Any) -> Any:
    return timm.create_model(name, features_only=True, **options)


def _select_stages(feature_info: Any, max_stages: int) -> tuple[int, ...]:
    block_count = len(feature_info)
    if len(set(feature_info.reduction(list(range(block_count))))) > 1:
        return tuple(feature_info.out_indices[:max_stages])
    stage_count = min(_SINGLE_STRIDE_STAGE_COUNT, max_stages, block_count)
    return tuple(block_count * (index + 1) // stage_count - 1 for index in range(stage_count))


def _create_most_flexible_model(
    name: str, options: dict[str, Any], fixed_size: int | None
) -> tuple[Any, dict[str, Any], SizeConstraints]:
    """Build the model with the fewest input size constraints. Return it, its options and the constraints."""
    is_fixed_size = timm.get_pretrained_cfg_value(name, "fixed_input_size")
    dynamic_options = options | {"dynamic_img_size": True} if is_fixed_size else options
    try:
        model = _create_extractor(name, **dynamic_options)
    except TypeError:  # The model has no dynamic_img_size parameter, and may not need it.
        model, dynamic_options = _create_extractor(name, **options), options
    stride = model.feature_info.reduction()[-1]
    # Padding to whole attention windows can triple the cost, so a model with a declared size keeps it.
    window_sizes = (1,) if is_fixed_size else (1, 2, 3, 4, 8)
    if sizes := _infer_size_constraints(model, [1, *(stride * window_size for window_size in window_sizes)]):
        return model, dynamic_options, sizes
    size = (fixed_size, fixed_size) if fixed_size else tuple(model.pretrained_cfg["input_size"][1:])
    options = options | {"img_size": size} if fixed_size and is_fixed_size else options
    try:
        return _create_extractor(name, **options), options, SizeConstraints(fixed=size)
    except Exception as error:
        reason = f"timm cannot build it for {size[0]}×{size[1]} ({format_error_summary(error)})"
        raise _create_unsupported_error(name, reason) from error


def _infer_size_constraints(model: nn.Module, multiples: list[int]) -> SizeConstraints | None:
    for multiple in multiples:
        sizes = SizeConstraints(multiple=multiple)
        probe_size, _ = sizes.fit_size(_PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE)
        test_sizes = [(probe_size, probe_size + multiple), sizes.fit_size(*_ODD_PROBE_SIZE)]
        if all(_supports_size(model, size) for size in test_sizes):
            if _supports_size(model, sizes.fit_size(32, 32)):
                return sizes
            supported_sizes = (size for size in (64, 96) if _supports_size(model, sizes.fit_size(size, size)))
            return replace(sizes, minimum=next(supported_sizes, probe_size))
    return None


def _supports_size(model: Any, size: tuple[int, int], channels: int = 3) -> bool:
    """Return whether the model accepts `size`. An unsupported size may raise or yield wrong shapes."""
    with suppress(Exception), torch.no_grad():
        outputs, feature_info = model(torch.empty(2, channels, *size)), model.feature_info
        shapes = [output.movedim(-1 if _is_channels_last(model) else 1, 1).shape for output in outputs]
        return [shape[1] for shape in shapes] == feature_info.channels() and all(
            abs(output_length - input_length / stride) <= _MAX_BORDER_LOSS
            for shape, stride in zip(shapes, feature_info.reduction(), strict=True)
            for output_length, input_length in zip(shape[2:], size, strict=True)
        )
    return False


def _is_channels_last(model: nn.Module) -> bool:
    return getattr(model, "output_fmt", "NCHW") == "NHWC"


def _trace_model(name: str, model: Any, options: dict[str, Any], sizes: SizeConstraints) -> BackboneSpec:
    force_qkv_module_calls(model)
    called_modules: set[nn.Module] = set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: called_modules.add(module))
    height, width = sizes.fit_size(_PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE)
    try:
        outputs: list[Tensor] = model(torch.empty(2, 3, height, width))
        torch.stack([features.sum() for features in outputs]).sum().backward()
    except Exception as error:
        reason = f"a dry run at {height}×{width} on the meta device failed ({format_error_summary(error)})"
        raise _create_unsupported_error(name, reason) from error
    widths, channels_last = model.feature_info.channels(), _is_channels_last(model)
    if [features.dim() == 4 and features.shape[3 if channels_last else 1] for features in outputs] != widths:
        shapes = ", ".join("×".join(map(str, features.shape[1:])) for features in outputs)
        raise _create_unsupported_error(
            name, f"expected feature maps of widths {widths}, got shapes {shapes}"
        )
    return BackboneSpec(
        options,
        sizes,
        tuple(widths),
        tuple(model.feature_info.reduction()),
        channels_last,
        model.pretrained_cfg["mean"],
        model.pretrained_cfg["std"],
        unused=frozenset(key for key, parameter in model.named_parameters() if parameter.grad is None),
        called_modules=frozenset(key for key, module in model.named_modules() if module in called_modules),
    )
