"""Low-rank adapters on a backbone, through peft."""

import re

import torch
from torch import nn

from harness.errors import HarnessError
from harness.nn.backbone import Backbone
from harness.nn.backbone_spec import force_qkv_module_calls

# timm initialises the scale of a residual branch to zero, or to a constant of at most 1e-4.
_MAX_SUPPRESSING_SCALE = 2e-4
_RESIDUAL_SCALE = 0.1


def add_lora(backbone: Backbone, rank: int) -> None:
    """Freeze `backbone` and add zero-initialised adapters of `rank` to its linear and dense conv layers.

    If its weights are random, residual scales that start at or near zero are set to 0.1.
    """
    try:
        with torch.device("cpu"):  # Tensors created at import must not be on the meta device.
            from peft import LoraConfig, inject_adapter_in_model
    except ImportError as error:
        raise HarnessError(
            f"LoRA requires peft ({error}); run pip install 'forgery-harness[lora]', or change 'tuning'"
        ) from error
    targets = {
        name: layer
        for name, layer in backbone.body.named_modules()
        if _is_adaptable(layer) and name in backbone.spec.called_modules
        if f"{name}.weight" not in backbone.spec.unused
    }
    adaptable_fraction = sum(map(_count_parameters, targets.values())) / _count_parameters(backbone.body)
    if adaptable_fraction < 0.5:
        raise HarnessError(
            f"cannot use LoRA on backbone '{backbone.name}': only {adaptable_fraction:.0%} of its weights "
            "are in linear or dense convolution layers, expected at least 50%; change 'backbone' or 'tuning'"
        )
    backbone.freeze()
    if backbone.has_random_weights:
        _raise_residual_scales(backbone.body)
    force_qkv_module_calls(backbone.body)
    # peft matches a regex against the full name, but a list of names by suffix.
    pattern = "|".join(map(re.escape, targets))
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), backbone.body)
    for name, layer in targets.items():
        _copy_attributes(layer, backbone.body.get_submodule(name))


def _copy_attributes(layer: nn.Module, wrapper: nn.Module) -> None:
    """Copy attributes that peft's wrapper lacks and some models read, such as `kernel_size`."""
    for name, value in vars(layer).items():
        if not name.startswith("_") and not hasattr(wrapper, name):
            setattr(wrapper, name, value)


def _raise_residual_scales(model: nn.Module) -> None:
    """Raise near-zero residual scales, which would cancel the output of every adapter in their branch."""
    for name, parameter in model.named_parameters():
        if parameter.is_meta or parameter.min() != parameter.max():
            continue
        value = parameter.max().item()
        is_normalisation_scale = parameter.dim() == 1 and name.endswith(".weight")
        if 0 < value < _MAX_SUPPRESSING_SCALE or (value == 0 and is_normalisation_scale):
            nn.init.constant_(parameter, _RESIDUAL_SCALE)


def _is_adaptable(layer: nn.Module) -> bool:
    # peft builds a convolution's adapter from the layer's own class, which is wrong for timm's subclasses.
    return isinstance(layer, nn.Linear) or (type(layer) is nn.Conv2d and layer.groups == 1)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
