"""Assign each trainable parameter its learning-rate scale and weight decay."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from harness.config.optimization import OptimizerConfig, ParameterGroupConfig
from harness.errors import HarnessError

_HEAD_NAME = "head.weight"  # represents the detector's own layers, in place of a timm model's classifier
_MAX_SUGGESTIONS = 8


def create_parameter_groups(detector: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Return torch's parameter groups, one for each distinct pair of `lr_scale` and `weight_decay`."""
    matched_groups = _match_groups(detector, config.groups)
    layer_scales = _compute_layer_scales(detector, config.layer_decay) if config.layer_decay else {}
    weights_by_settings = defaultdict(list)
    for name, weight in detector.named_parameters():
        if weight.requires_grad:
            lr_scale, weight_decay = layer_scales.get(weight, 1.0), config.weight_decay
            if group := matched_groups.get(weight):
                lr_scale *= group.lr_scale
                weight_decay = weight_decay if group.weight_decay is None else group.weight_decay
            if not config.decay_norm_and_bias and (weight.dim() <= 1 or name.endswith(".bias")):
                weight_decay = 0.0
            weights_by_settings[lr_scale, weight_decay].append(weight)
    return [
        {"params": weights, "lr_scale": lr_scale, "weight_decay": weight_decay}
        for (lr_scale, weight_decay), weights in weights_by_settings.items()
    ]


def _match_groups(
    detector: nn.Module, groups: Sequence[ParameterGroupConfig]
) -> dict[Tensor, ParameterGroupConfig]:
    """Return each parameter's first matching group. A tied parameter matches by any of its names."""
    weights = dict(detector.named_parameters(remove_duplicate=False))
    matched_groups: dict[Tensor, ParameterGroupConfig] = {}
    for index, group in enumerate(groups):
        matches = [weight for name, weight in weights.items() if fnmatchcase(name, group.match)]
        trainable = [weight for weight in matches if weight.requires_grad]
        prefix = f"train.optimizer.groups.{index}.match: '{group.match}' matches"
        if not matches:
            raise HarnessError(f"{prefix} no parameter; {_suggest_patterns(group.match, weights)}")
        if not trainable:
            raise HarnessError(f"{prefix} only frozen parameters; remove the group")
        if all(weight in matched_groups for weight in trainable):
            raise HarnessError(f"{prefix} only parameters of earlier groups; list it before them")
        matched_groups = dict.fromkeys(trainable, group) | matched_groups
    return matched_groups


def _suggest_patterns(pattern: str, weights: dict[str, nn.Parameter]) -> str:
    paths = [name.split(".") for name, weight in weights.items() if weight.requires_grad]

    def list_patterns(depth: int) -> list[str]:
        return list(dict.fromkeys(".".join(path[:depth] + ["*"] * (len(path) > depth)) for path in paths))

    candidates = [
        *list_patterns(1),
        *list_patterns(pattern.count(".")),
        *list_patterns(pattern.count(".") + 1),
    ]
    closest = get_close_matches(pattern, candidates, n=1)
    top_level = ", ".join(f"'{name}'" for name in list_patterns(1)[:_MAX_SUGGESTIONS])
    return (f"did you mean '{closest[0]}'? The" if closest else "the") + f" detector has {top_level}"


def _compute_layer_scales(detector: nn.Module, layer_decay: float) -> dict[Tensor, float]:
    """Return `layer_decay` to the power of each backbone parameter's distance from the head, in layers."""
    from timm.models._manipulate import group_with_matcher

    scales: dict[Tensor, float] = {}
    for weights, matcher in _find_backbones(detector):
        layers = group_with_matcher(iter((weights | {_HEAD_NAME: None}).items()), matcher, reverse=True)
        head_layer = max(layers.values())
        scales |= {weight: layer_decay ** (head_layer - layers[name]) for name, weight in weights.items()}
    if layer_decay < 1 and not any(scale < 1 and weight.requires_grad for weight, scale in scales.items()):
        raise HarnessError(
            "train.optimizer.layer_decay: the detector has no trainable timm backbone, or other module with "
            "timm's group_matcher(), to define its layers; remove layer_decay, and set lr_scale in groups"
        )
    return scales


def _find_backbones(module: nn.Module) -> Iterator[tuple[dict[str, Tensor], Any]]:
    """Yield the parameters and the layer matcher of each outermost timm model in `module`."""
    model: Any = module
    if _has_matcher(module):
        yield dict(module.named_parameters()), model.group_matcher(coarse=False)
    elif "pretrained_cfg" in vars(module) and not any(map(_has_matcher, module.children())):
        yield _describe_feature_extractor(module, model.pretrained_cfg["architecture"])
    else:
        for child in module.children():
            yield from _find_backbones(child)


def _has_matcher(module: nn.Module) -> bool:
    return hasattr(type(module), "group_matcher")  # a wrapper may forward attributes, and rename parameters


def _describe_feature_extractor(extractor: nn.Module, architecture: str) -> tuple[dict[str, Tensor], Any]:
    """Recover what `features_only` discards: the matcher, and names such as `stages.0` for `stages_0`."""
    import timm

    with torch.random.fork_rng([]), torch.device("meta"):
        classifier: Any = timm.create_model(architecture)
    if not _has_matcher(classifier):
        raise HarnessError(
            f"train.optimizer.layer_decay: timm defines no layers for '{architecture}'; "
            "remove layer_decay, and set lr_scale in groups"
        )
    original_names = {name.replace(".", "_"): name for name, _ in classifier.named_modules()}
    weights: dict[str, Tensor] = {}
    for name, weight in extractor.named_parameters():
        child, separator, remainder = name.partition(".")
        weights[original_names.get(child, child) + separator + remainder] = weight
    return weights, classifier.group_matcher(coarse=False)
