"""Resolve one row of a leaderboard, from a protocol or a command line: its detector and inference."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.artifacts.trained_job import read_stored_inference
from harness.config.catalog import DETECTORS
from harness.config.inference import DEFAULT_SIZE, Inference, InferenceConfig, InferenceMode
from harness.config.loader import merge_layers, merge_nodes
from harness.config.protocol import DetectorConfig
from harness.config.released import RELEASED, ReleasedWeights
from harness.config.training import TrainingConfig
from harness.config.validation import validate_node
from harness.config.yaml_loader import Node
from harness.errors import HarnessError
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.inference.training_arguments import read_training_inference


def create_spec(entry: DetectorConfig, node: Node) -> DetectorSpec:
    try:
        path = DETECTORS.find_path(entry.name)
    except HarnessError as error:
        raise HarnessError(f"{node.get_location(['name'])}: {error}") from error
    file = DetectorFile(path)
    label = " ".join((entry.label or file.title).split())
    spec = DetectorSpec(
        label,
        file,
        get_section(node, "options"),
        get_section(node, "train"),
        inference_overrides=get_section(node, "inference"),
        size=entry.size,
        checkpoint=entry.checkpoint,
        finetune=entry.finetune,
        trained_on=tuple(entry.trained_on),
    )
    location = node.get_location(["checkpoint"])
    if entry.checkpoint == RELEASED and not file.released:
        raise HarnessError(f"{location}: {file.title} has no released weights; give a checkpoint's path")
    if not (released := _get_authors_settings(spec)):
        return spec
    return replace(spec, options=merge_nodes(Node.from_python(released.options, location), spec.options))


def _get_authors_settings(spec: DetectorSpec) -> ReleasedWeights | None:
    """Return the detector's `released`, unless the row has no checkpoint or one in the format of a job."""
    if not spec.checkpoint:
        return None
    path = Path(spec.checkpoint).expanduser()
    is_job_format = path.suffix == ".safetensors" or (path / "job.json").is_file()
    return spec.released or (None if is_job_format else spec.file.released)


def _find_checkpoint_inference(spec: DetectorSpec, default: Inference) -> Inference | None:
    """Return the settings that the row's checkpoint states, else those of the detector's authors."""
    if spec.checkpoint and not spec.released:
        path = Path(spec.checkpoint).expanduser()
        if stated := read_stored_inference(path) or read_training_inference(path):
            return stated
    if released := _get_authors_settings(spec):
        return replace(default, size=released.size or default.size, mode=released.mode)
    return None


def describe_row_inference(spec: DetectorSpec, inference: Inference) -> str:
    """Summarize the `inference` of a command's row, and say so if its size is only the general default."""
    is_default_size = inference.size == DEFAULT_SIZE and not spec.size and inference.mode != "native"
    if is_default_size and not _find_checkpoint_inference(spec, inference):
        hint = "the weights state no size, so pass the --size and --mode that they were trained with"
        return f"{inference.format_summary()}, by default; {hint}"
    return inference.format_summary()


def get_section(node: Node, key: str) -> Node:
    child = node.get_child(key)
    return child if child and child.value is not None else Node({}, node.location)


def resolve_inference(
    spec: DetectorSpec, size: int, settings: Node, training_config: TrainingConfig, *, is_trained: bool
) -> Inference:
    """Return the row's inference, given the protocol's `size` and inference `settings`.

    A stated setting takes precedence, then that of an untrained checkpoint, of the detector, and of training.
    """
    file, preprocess = spec.file, training_config.preprocess
    mode = Node.from_python({"mode": file.inference_mode or None}, f"{file.path}: inference_mode")
    default = Inference(
        size, "tile" if preprocess == "crop" else preprocess, antialias=training_config.antialias
    )
    default = replace(default, mode=validate_node(InferenceConfig, mode).mode or default.mode)
    if spec.checkpoint:
        expected = replace(default, antialias=default.antialias and file.checkpoint_antialias)
        expected = _find_checkpoint_inference(spec, expected) or expected
        default = replace(default, size=expected.size) if is_trained else expected
    config = validate_node(InferenceConfig, merge_layers([settings, spec.inference_overrides]), "inference")
    return config.resolve(replace(default, size=spec.size or default.size))


@dataclass(frozen=True)
class RowRequest:
    """A row as `harness evaluate` and `harness predict` take it. `detector` is a name or a path."""

    detector: str
    checkpoint: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    mode: InferenceMode | None = None
    size: int | None = None

    def to_node(self) -> Node:
        """Return the equivalent entry of a protocol's `detectors`."""
        values = {
            "name": (os.path.expanduser(self.detector), self.detector),  # noqa: PTH111
            "checkpoint": (self.checkpoint, "--checkpoint"),
            "options": (json.loads(json.dumps(dict(self.options), default=os.fspath)), "--option"),
            "inference": ({"mode": self.mode}, "--mode"),
            "size": (self.size, "--size"),
        }
        return Node({key: Node.from_python(*value) for key, value in values.items()}, self.detector)

    def resolve(self) -> tuple[DetectorSpec, Inference]:
        node = self.to_node()
        spec = create_spec(validate_node(DetectorConfig, node), node)
        return spec, resolve_inference(spec, DEFAULT_SIZE, Node({}, ""), TrainingConfig(), is_trained=False)
