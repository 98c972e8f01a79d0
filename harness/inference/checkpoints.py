"""Save and load weights, and build detectors without their pretrained weights."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from harness.errors import HarnessError
from harness.nn import backbone
from harness.nn.timm_weights import create_feature_extractor
from harness.utils.filesystem import write_atomically


def copy_state_dict(detector: nn.Module) -> dict[str, Tensor]:
    """Copy the `state_dict` to contiguous CPU tensors that share no memory."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in detector.state_dict().items()
    }


def save_weights(detector: nn.Module, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(copy_state_dict(detector)))  # `save_file` hides the OSError


def load_weights(detector: nn.Module, path: Path) -> None:
    detector.load_state_dict(load_file(path))


@dataclass
class SkippedWeights:
    """The `files` passed to a `Backbone`, and the `parameters` left without pretrained values."""

    files: set[Path] = field(default_factory=set)
    parameters: list[weakref.ref[Tensor]] = field(default_factory=list)

    def add_module(self, module: nn.Module, *_: Any, **__: Any) -> None:
        self.parameters += map(weakref.ref, module.parameters())


@contextmanager
def record_backbone_files() -> Iterator[set[Path]]:
    """Collect the weights files passed to any `Backbone` built in this context."""
    paths: set[Path] = set()
    load_features = backbone.create_feature_extractor  # type: ignore[attr-defined]

    def record_file(name: str, *, weights: Path | None, **options: Any) -> Any:
        if weights:
            paths.add(weights.expanduser())
        return load_features(name, weights=weights, **options)

    with patch.object(backbone, "create_feature_extractor", record_file):
        yield paths


class _NoWeights(dict[str, Any]):
    """A placeholder for a torchvision checkpoint."""


@contextmanager
def skip_pretrained_weights() -> Iterator[SkippedWeights]:
    """Make `Backbone`, timm and torchvision skip their pretrained weights, and block downloads.

    The options are unchanged, since `pretrained` may also select a detector's layers or input range.
    """
    skipped = SkippedWeights()
    load_state_dict = nn.Module.load_state_dict

    def skip_features(name: str, *, pretrained: bool, weights: Path | None, **options: Any) -> Any:
        model = create_feature_extractor(name, pretrained=False, weights=None, **options)
        if pretrained or weights:
            skipped.add_module(model)
        return model

    def load_unless_placeholder(module: nn.Module, state_dict: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(state_dict, _NoWeights):
            return skipped.add_module(module)
        return load_state_dict(module, state_dict, *arguments, **options)

    def reject_download(url: str, *_: Any, **__: Any) -> NoReturn:
        raise HarnessError(f"loading must not download {url}; put that file in torch's hub cache")

    with (
        patch.object(backbone, "create_feature_extractor", skip_features),
        record_backbone_files() as skipped.files,
        patch("timm.models._builder.load_pretrained", skipped.add_module),
        patch("torchvision.models.WeightsEnum.get_state_dict", lambda *_, **__: _NoWeights()),
        patch.object(nn.Module, "load_state_dict", load_unless_placeholder),
        patch("torch.hub.download_url_to_file", reject_download),
        patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
    ):
        yield skipped
