"""Create timm models with hub or local weights. Missing weights raise an error, never load as random."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.models import _builder
from timm.models._helpers import load_state_dict
from timm.models._hub import download_cached_file
from torch import Tensor, nn

from harness.errors import HarnessError, explain_http_error

EXAMPLE_BACKBONES = "vgg16.tv_in1k, resnet18.a1_in1k or convnext_atto.d2_in1k"


def check_model_name(name: str) -> None:
    """Raise HarnessError, with a suggestion, if `name` is not a timm model."""
    if timm.is_model(name) and "." not in name:
        return
    tagged_names = timm.list_models(include_tags=True)
    if name in tagged_names:
        return
    candidates = tagged_names if "." in name else timm.list_models()
    if suggestions := get_close_matches(name.lower(), candidates, n=1):
        raise HarnessError(f"unknown backbone '{name}'; did you mean '{suggestions[0]}'?")
    raise HarnessError(
        f"unknown backbone '{name}'; use the name of a timm model, such as {EXAMPLE_BACKBONES} "
        "('harness list backbones PATTERN' searches them)"
    )


def format_error_summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def timm_model(name: str, *, pretrained: bool, **options: Any) -> Any:
    """Call `timm.create_model(name, **options)`. Raise HarnessError if `pretrained` weights are unavailable.

    Nothing is downloaded on the meta device.
    """
    config = timm.get_pretrained_cfg(name)
    if pretrained and (config is None or not config.has_weights):
        raise HarnessError(
            f"timm has no pretrained weights for backbone '{name}'; "
            "choose another, or set 'pretrained: false' to start from random weights"
        )
    if not pretrained or torch.empty(0).is_meta:
        return timm.create_model(name, **options)
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub client, its HTTP library and the file readers share no base class
        explanation = explain_http_error(error) or (
            f"{format_error_summary(error).rstrip('.')}; check the connection to huggingface.co, "
            "or point HF_HOME at a cache filled on a connected machine"
        )
        raise HarnessError(
            f"cannot load the pretrained weights of backbone '{name}': {explanation}. "
            "Alternatively, name a local file in 'weights' if the detector has that option, "
            "or set 'pretrained: false' to start from random weights"
        ) from error


def load_pretrained_weights(
    module: nn.Module,
    source: Path | str,
    convert: Callable[[dict[str, Any]], dict[str, Tensor]],
    *,
    option: str,
    sha256: str | None = None,
    hub_filename: str | None = None,
) -> None:
    """Load `convert(checkpoint)` strictly into `module`, except on the meta device.

    `source` is a file, a Hugging Face repository, or a URL whose content has the digest `sha256`. Errors name
    `option`, the detector's option for a local file. `hub_filename` selects a file of the repository.
    """
    if torch.empty(0).is_meta:
        return
    is_file = isinstance(source, Path)
    kind = "file" if is_file else "url" if "://" in str(source) else "hf_hub_id"
    location = str(Path(source).expanduser() if is_file else source)
    config = {kind: location, "hf_hub_filename": hub_filename}

    def verify_and_convert(checkpoint: dict[str, Any], _: nn.Module) -> dict[str, Tensor]:
        if kind == "url":
            path = Path(download_cached_file(location))
            if (digest := hashlib.sha256(path.read_bytes()).hexdigest()) != sha256:
                raise ValueError(f"{path} has SHA-256 {digest}, expected {sha256}; delete it")
        return convert(checkpoint)

    scalar = np.float64().__reduce__()[0]  # Training checkpoints store their best score as a NumPy scalar.
    scalar_names = [(scalar, f"numpy.{package}.multiarray.scalar") for package in ("core", "_core")]
    safe_globals: list[Any] = [*scalar_names, np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType]
    try:
        with torch.serialization.safe_globals(safe_globals):
            # Looked up at call time, because `skip_pretrained_weights` replaces this function.
            _builder.load_pretrained(module, config, filter_fn=verify_and_convert)
    except Exception as error:  # the hub client, its HTTP library and the file readers share no base class
        reason = explain_http_error(error) or f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        remedy = "Check" if is_file else "Set 'pretrained: false' for random weights, or name a local file in"
        raise HarnessError(
            f"cannot load pretrained weights from {source}: {reason.rstrip('.')}. {remedy} '{option}'"
        ) from error


def create_feature_extractor(
    name: str, *, pretrained: bool, weights: Path | None, unused: frozenset[str], **options: Any
) -> Any:
    """Create a feature extractor and load all but the `unused` parameters from `weights` or the hub."""
    with _record_key_mismatches() as mismatches:
        if weights is None:
            model = timm_model(name, pretrained=pretrained, features_only=True, **options)
        else:
            model = _create_model_from_file(name, weights, features_only=True, **options)
    unused_modules = {key.rpartition(".")[0] for key in unused}  # Includes their buffers.
    missing_keys = [
        key
        for key, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in mismatches.missing and key.rpartition(".")[0] not in unused_modules
    ]
    if missing_keys:
        raise _create_mismatch_error(name, weights, f"missing {_format_keys(missing_keys)}")
    if weights and (unknown_keys := _find_unknown_keys(name, mismatches.unexpected)):
        raise _create_mismatch_error(name, weights, f"unexpected {_format_keys(unknown_keys)}")
    return model


def _create_model_from_file(name: str, weights: Path, **options: Any) -> Any:
    # With a mismatched `num_classes`, timm discards the checkpoint's head, whatever its shape.
    state_dict = _read_state_dict(weights)
    _check_kernels(name, weights, state_dict)
    overlay = {"state_dict": state_dict, "num_classes": -1}
    options["num_classes"] = timm.get_pretrained_cfg_value(name, "num_classes")
    try:
        # Load through timm, which renames keys of older releases and resamples position embeddings.
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # The exception type varies by model family.
        details = " ".join(line.strip() for line in str(error).splitlines()[:2])[:300].rstrip(".")
        raise _create_mismatch_error(name, weights, f"{type(error).__name__}: {details}") from error


def _check_kernels(name: str, weights: Path, state_dict: dict[str, Tensor]) -> None:
    """Reject mismatched kernel sizes: timm would silently resample another ViT's patch embedding."""
    with torch.device("meta"):
        expected = timm.create_model(name).state_dict()
    keys = [key for key in expected.keys() & state_dict if key.endswith("weight") and expected[key].ndim == 4]
    if mismatched := sorted(key for key in keys if expected[key].shape[2:] != state_dict[key].shape[2:]):
        raise _create_mismatch_error(name, weights, f"kernel size mismatch in {_format_keys(mismatched)}")


def _read_state_dict(weights: Path) -> dict[str, Tensor]:
    if not (path := weights.expanduser()).is_file():
        raise HarnessError(f"no such weights file: {weights} (working directory: {Path.cwd()})")
    try:
        with torch.device("cpu"):
            state_dict = load_state_dict(str(path), weights_only=True)
    except Exception as error:  # pickle, zip and safetensors share no base class
        raise HarnessError(
            f"cannot read weights from {weights} ({format_error_summary(error).partition('. ')[0]}); "
            "expected a .safetensors file, or a torch.save state_dict of only tensors and numbers"
        ) from error
    tensors = {key: value for key, value in state_dict.items() if isinstance(value, Tensor)}
    if not tensors:
        raise HarnessError(f"{weights} contains no tensors at its top level; save only the state_dict")
    if nan_keys := [key for key, tensor in tensors.items() if tensor.isnan().any()]:
        raise HarnessError(f"{weights} contains NaN in {_format_keys(nan_keys)}; use another file")
    device = torch.empty(0).device
    return {key: tensor.to(device) for key, tensor in tensors.items()}


@dataclass
class _KeyMismatches:
    missing: dict[int, Tensor] = field(default_factory=dict)  # Keyed by id, because timm renames them.
    unexpected: list[str] = field(default_factory=list)


@contextmanager
def _record_key_mismatches() -> Iterator[_KeyMismatches]:
    """Record the missing and unexpected keys of models loaded in this context. timm only logs them."""
    mismatches, hooked_modules = _KeyMismatches(), set[nn.Module]()

    def record_keys(module: nn.Module, keys: Any) -> None:  # The root module's hook runs last.
        tensors = module.state_dict(keep_vars=True)
        mismatches.missing = {id(tensors[key]): tensors[key] for key in keys.missing_keys if key in tensors}
        mismatches.unexpected = list(keys.unexpected_keys)

    def register_hook(parent: nn.Module, *_: object) -> None:
        if parent not in hooked_modules:
            hooked_modules.add(parent)
            hooks.enter_context(parent.register_load_state_dict_post_hook(record_keys))

    with ExitStack() as hooks, nn.modules.module.register_module_module_registration_hook(register_hook):
        logger = logging.getLogger(timm.models.load_pretrained.__module__)
        hooks.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield mismatches


def _find_unknown_keys(name: str, unexpected: list[str]) -> list[str]:
    """Return the keys that the full classifier lacks too, such as those of a deeper model."""
    with torch.device("meta"):
        classifier = timm.create_model(name, num_classes=1)
    return sorted(set(unexpected) - classifier.state_dict().keys())


def _format_keys(keys: list[str]) -> str:
    return f"'{keys[0]}'" + (f" and {len(keys) - 1} more tensors" if len(keys) > 1 else "")


def _create_mismatch_error(name: str, weights: Path | None, reason: str) -> HarnessError:
    if weights is None:
        return HarnessError(f"the hub checkpoint does not match backbone '{name}': {reason}; choose another")
    return HarnessError(
        f"{weights} does not match backbone '{name}': {reason}; use a state_dict of that timm model, "
        "or set 'backbone' to the model that the file was saved from"
    )
