"""Load a protocol: merge `extends` and `--set`, validate it, and check its references."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from harness.config.catalog import DATASETS, PROTOCOLS, normalize_name
from harness.config.data import DatasetConfig
from harness.config.dataset_collections import expand_test_sets
from harness.config.optimization import OptimizerConfig, ScheduleConfig
from harness.config.protocol import Protocol, TableConfig
from harness.config.stage import StageConfig
from harness.config.validation import validate_node
from harness.config.yaml_loader import Node, parse_yaml, read_yaml
from harness.errors import HarnessError, format_suggestion

_SET_PREFIX = "--set "
_CHOICES: dict[str, type[OptimizerConfig | ScheduleConfig]] = {
    "optimizer": OptimizerConfig,
    "schedule": ScheduleConfig,
}
_NOT_INHERITED = ("title", "description", "published")  # they describe the parent's settings
_ReferenceError = tuple[tuple[str | int, ...], str]


def merge_nodes(base: Node, override: Node, key: str = "") -> Node:
    """Merge `override` into `base`, both values of `key`: mappings merge, and other values are replaced.

    The weights of `train_on` are replaced like its list, since a merge would retain the omitted datasets.
    """
    if key == "train_on" or not (isinstance(base.value, dict) and isinstance(override.value, dict)):
        return override
    children = dict(base.value)
    if key in _CHOICES and (name := override.get_child("name")):
        # A different optimizer or schedule inherits only the keys that apply to it.
        for child_key, names in _CHOICES[key].key_applies_to.items():
            if name.value not in names:
                children.pop(child_key, None)
    for child_key, node in override.value.items():
        children[child_key] = merge_nodes(children.get(child_key, Node(None, "")), node, child_key)
    return Node(children, override.location)


def merge_layers(layers: Sequence[Node]) -> Node:
    """Merge `layers` in order. Values that came from `--set`, in any layer, take precedence over all."""
    return reduce(merge_nodes, [*layers, *map(_extract_overrides, layers)])


def _extract_overrides(node: Node) -> Node:
    children = {}
    for key, child in node.value.items():
        if isinstance(child.value, dict):
            if (overrides := _extract_overrides(child)).value:
                children[key] = overrides
        elif child.location.startswith(_SET_PREFIX):
            children[key] = child
    return Node(children, node.location)


def expand_short_forms(node: Node, path: tuple[str, ...] = ()) -> Node:
    """Expand `optimizer: sgd` and a detector's bare name to mappings, so that they merge."""
    if path == ("detectors",) and node.value and not isinstance(node.value, list):
        node = Node([node], node.location)
    if isinstance(node.value, dict):
        children = {key: expand_short_forms(child, (*path, key)) for key, child in node.value.items()}
        return Node(children, node.location)
    if isinstance(node.value, list):
        return Node([expand_short_forms(child, (*path, "*")) for child in node.value], node.location)
    is_named = path == ("detectors", "*") or path[-2:] in [("train", key) for key in _CHOICES]
    return Node({"name": node}, node.location) if is_named and isinstance(node.value, str) else node


def to_override_strings(overrides: Mapping[str, object] | str | Iterable[str]) -> list[str]:
    """Convert the `overrides` of the Python API to `--set` strings, KEY=VALUE."""

    def to_json(value: Any) -> object:
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)  # NumPy's values, and paths

    if isinstance(overrides, Mapping):
        return [
            f"{key}={json.dumps(value, ensure_ascii=False, default=to_json)}"
            for key, value in overrides.items()
        ]
    return [overrides] if isinstance(overrides, str) else list(overrides)


def apply_override(document: Node, override: str) -> Node:
    """Return `document` with one `override`, KEY=VALUE, applied."""
    key, equals, text = override.partition("=")
    location = f"{_SET_PREFIX}{override}"
    path = key.strip().split(".")
    if not equals or not all(path) or not text.strip():
        raise HarnessError(f"{location}: write it as key=value, such as train.epochs=5")
    if path[0] == "extends":
        raise HarnessError(f"{location}: 'extends' can be set only in a file")
    value = parse_yaml(text, location, with_line_numbers=False)
    return _set_value(document, path, value, ())


def _set_value(node: Node, path: Sequence[str], value: Node, parent_keys: tuple[str, ...]) -> Node:
    if not path:
        return merge_nodes(node, expand_short_forms(value, parent_keys), parent_keys[-1])
    step, rest = path[0], path[1:]
    if parent_keys[::2] == ("stages", "train_on") and not isinstance(node.value, dict) and not step.isdigit():
        raise HarnessError(f"{value.location}: 'train_on' has no weights; set all, as in {{{step}: 2, ...}}")
    if isinstance(node.value, list):
        elements = list(node.value)
        for index in _find_list_indices(elements, step, value.location):
            elements[index] = _set_value(elements[index], rest, value, (*parent_keys, "*"))
        return Node(elements, node.location)
    if not isinstance(node.value, dict):
        node = Node({}, value.location)
    child = _set_value(node.get_child(step) or Node(None, value.location), rest, value, (*parent_keys, step))
    if step == "name" and parent_keys:
        return merge_nodes(node, Node({step: child}, node.location), parent_keys[-1])
    return Node(node.value | {step: child}, node.location)


def _find_list_indices(elements: list[Node], step: str, location: str) -> list[int]:
    """Return the indices of the `elements` whose index, name or label equals `step`."""
    names = [
        [*(str(child.value) for key in ("name", "label") if (child := element.get_child(key))), str(index)]
        for index, element in enumerate(elements)
    ]
    if indices := [index for index, aliases in enumerate(names) if step in aliases]:
        return indices
    choices = [name for aliases in names for name in aliases]
    raise HarnessError(f"{location}: no entry '{step}'; {format_suggestion(step, choices)}")


def load_protocol(path: Path, overrides: Sequence[str] = ()) -> tuple[Protocol, Node]:
    """Load the protocol at `path` with `overrides`. Also return the merged document, for error locations."""
    if path.name.startswith("."):  # its name becomes a directory name, and '...yaml' would give '..'
        raise HarnessError(f"{path}: a protocol's name must not start with a dot; rename the file")
    return validate_protocol(_read_with_ancestors(path, ()), overrides)


def validate_protocol(document: Node, overrides: Sequence[str] = ()) -> tuple[Protocol, Node]:
    """Apply `overrides` to `document`, and return it as a protocol and as the merged document."""
    for override in overrides:
        document = apply_override(document, override)
    document = expand_test_sets(document)
    protocol = validate_node(Protocol, document)
    if errors := [
        f"{document.get_location(keys)}: {text}" for keys, text in _find_reference_errors(protocol)
    ]:
        raise HarnessError("\n".join(errors))
    cards = [name for row in protocol.detectors for name in row.trained_on if name not in protocol.data]
    data = protocol.data | dict.fromkeys(filter(DATASETS.list_entries().__contains__, cards), DatasetConfig())
    return protocol.model_copy(update={"data": data}), document


def _read_with_ancestors(path: Path, descendants: tuple[Path, ...]) -> Node:
    document = expand_short_forms(read_yaml(path))
    if not isinstance(document.value, dict):
        raise HarnessError(f"{path}:1:1: expected a mapping with keys such as 'data' and 'stages'")
    extends = document.get_child("extends")
    if not extends or not isinstance(name := extends.value, str):
        return document
    try:
        parent = PROTOCOLS.find_path(str(path.parent / name) if PROTOCOLS.is_path(name) else name, skip=path)
    except HarnessError as error:
        raise HarnessError(f"{extends.location}: {error}") from error
    if any(parent.samefile(seen) for seen in (path, *descendants)):
        raise HarnessError(f"{extends.location}: 'extends' forms a cycle through {parent}; remove one link")
    inherited = _read_with_ancestors(parent, (path, *descendants)).value
    settings = {key: node for key, node in inherited.items() if key not in _NOT_INHERITED}
    return merge_nodes(Node(settings, document.location), document)


def _find_reference_errors(protocol: Protocol) -> Iterator[_ReferenceError]:
    for name, data in protocol.data.items():
        if data.is_card:
            try:
                DATASETS.find_path(data.card or name)
            except HarnessError as error:
                hint = "custom data takes 'images' and 'masks', 'folder' or 'pairs'"
                yield ("data", name, "card"), f"{error} ({hint})"
        elif data.is_authentic_directory and normalize_name(name) in DATASETS.list_entries():
            reason = f"'{name}' is a dataset card; write 'authentic: true', or give the entry another name"
            yield ("data", name, "authentic"), reason
    earlier_stages: list[str] = []
    # By stage: each dataset that its lineage validates on in full, with the stage that does so.
    unsplit_validation_sets: dict[str | None, dict[str, str]] = {}
    for name, stage in protocol.stages.items():
        if stage.parent and stage.parent not in earlier_stages:
            hint = format_suggestion(stage.parent, earlier_stages)
            yield ("stages", name, "from"), f"no earlier stage is named '{stage.parent}'; {hint}"
        earlier_stages.append(name)
        inherited = unsplit_validation_sets.get(stage.parent, {})
        unsplit_validation_sets[name] = inherited | {
            dataset: name
            for dataset in stage.val_on
            if dataset in protocol.data and not protocol.data[dataset].split
        }
        for key in ("train_on", "val_on", "test_on"):
            for index, dataset in enumerate(datasets := getattr(stage, key)):
                message = _find_dataset_error(protocol, stage, dataset, key)
                if key == "test_on" and (validator := unsplit_validation_sets[name].get(dataset)):
                    message = (
                        f"stage '{validator}' validates on all of '{dataset}'; to test on it too, "
                        "give it a split with 'val' and 'test' sizes"
                    )
                if message:
                    yield ("stages", name, key, dataset if isinstance(datasets, dict) else index), message
    if not any(stage.test_on for stage in protocol.stages.values()):
        yield ("stages",), "no stage has 'test_on', so there is nothing to score; add it to one"
    for index, table in enumerate(protocol.tables):
        yield from ((("tables", index, key), message) for key, message in _find_table_errors(protocol, table))


def _find_table_errors(protocol: Protocol, table: TableConfig) -> Iterator[tuple[str, str]]:
    if unknown := [name for name in table.stages if name not in protocol.stages]:
        yield "stages", f"no stage is named '{unknown[0]}'; {format_suggestion(unknown[0], protocol.stages)}"
        return
    stages = [protocol.stages[name] for name in table.stages or protocol.stages]
    tested = dict.fromkeys(dataset for stage in stages for dataset in stage.test_on)
    for name in table.datasets:
        if name not in tested:
            yield "datasets", f"the table's stages do not test on '{name}'; {format_suggestion(name, tested)}"
    if table.stages and not tested:
        yield "stages", "none of the table's stages has 'test_on'"
    if table.attacks and not any(stage.attacks for stage in stages):
        yield "attacks", "none of the table's stages lists 'attacks'"


def _find_dataset_error(protocol: Protocol, stage: StageConfig, dataset: str, stage_key: str) -> str | None:
    if dataset not in protocol.data:
        if dataset in DATASETS.list_entries():
            return f"'{dataset}' is not under 'data'; add it there"
        return f"'{dataset}' is not under 'data'; {format_suggestion(dataset, protocol.data)}"
    split = protocol.data[dataset].split
    if stage_key == "train_on" and stage.val_on and not (split and split.can_have_split("train")):
        return f"to train on '{dataset}', give it a split with a 'train' size"
    if (
        stage_key == "train_on"
        and not stage.val_on
        and not (split and all(map(split.can_have_split, ("train", "val"))))
    ):
        return f"to train on '{dataset}', give it a split with 'train' and 'val' sizes, or set 'val_on'"
    if stage_key == "val_on" and split and not split.can_have_split("val"):
        return f"to validate on '{dataset}', give its split a 'val' size"
    if stage_key == "test_on" and split and not split.can_have_split("test"):
        return f"to test on '{dataset}', give its split a 'test' size"
    return None
