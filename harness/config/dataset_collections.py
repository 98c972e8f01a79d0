"""Expand IMDLBenCo's test-set files, which map display names to sources, into one data entry per source."""

import json
from collections import Counter
from pathlib import Path

from harness.config.yaml_loader import MAX_BYTES, Node
from harness.errors import HarnessError

_REFERENCE_KEYS = {"stages": ("val_on", "test_on"), "tables": ("datasets",)}


def resolve_source_path(text: str, collection_path: Path) -> Path:
    """Return the source `text` of a collection, relative to its directory or else the working directory."""
    path = Path(text.strip().replace("\\", "/"))
    candidates = (collection_path.parent / path, path)
    return next(filter(Path.exists, candidates), path)


def read_test_sets(path: Path) -> dict[str, Path] | None:
    """Return the source of each display name in `path`; None unless it is a JSON file of one object."""
    if path.suffix.lower() != ".json":
        return None
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES)
        if not text.lstrip().startswith("{"):
            return None
        pairs = [
            (" ".join(name.split()), source) for name, source in json.loads(text, object_pairs_hook=list)
        ]
    except (OSError, ValueError, RecursionError):  # reported when the file is read as a list of pairs
        return None
    invalid = [name for name, source in pairs if not (name and isinstance(source, str) and source.strip())]
    if invalid or not pairs:
        example = '{"Columbia": "columbia.json"}'
        reason = f"; '{invalid[0]}' does not" if invalid else ""
        raise HarnessError(f"{path}: it must map each test set's name to a path, as in {example}{reason}")
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise HarnessError(f"{path}: '{repeated[0]}' is listed twice; keep one")
    return {name: resolve_source_path(source, path) for name, source in pairs}


def expand_test_sets(document: Node) -> Node:
    """Replace each data entry whose `pairs` is a test-set file, and the references to it, by its test sets.

    They are named by their display names, and inherit the entry's other keys.
    """
    data = document.get_child("data")
    if not data or not isinstance(data.value, dict):
        return document
    entries: dict[str, Node] = {}
    members: dict[str, list[str]] = {}
    for name, entry in data.value.items():
        pairs = entry.get_child("pairs")
        if not (pairs and isinstance(pairs.value, str) and (test_sets := _read_entry(pairs))):
            entries[name] = entry
            continue
        members[name] = list(test_sets)
        shared = {key: node for key, node in entry.value.items() if key not in ("pairs", "title")}
        for member, path in test_sets.items():
            if member in entries or (member != name and member in data.value):
                raise HarnessError(
                    f"{pairs.location}: '{member}' is already under 'data'; rename one of them"
                )
            source = {"pairs" if path.is_file() else "folder": Node(path.as_posix(), pairs.location)}
            entries[member] = Node(shared | source, entry.location)
    sections = {
        key: _expand_references(section, _REFERENCE_KEYS[key], members)
        for key, section in document.value.items()
        if key in _REFERENCE_KEYS
    }
    return Node(document.value | sections | {"data": Node(entries, data.location)}, document.location)


def _read_entry(pairs: Node) -> dict[str, Path] | None:
    try:
        return read_test_sets(Path(pairs.value.replace("\\", "/")).expanduser())
    except RuntimeError:  # an unknown home directory, which validation reports
        return None
    except HarnessError as error:
        raise HarnessError(f"{pairs.location}: {error}") from error


def _expand_references(section: Node, keys: tuple[str, ...], members: dict[str, list[str]]) -> Node:
    """Replace the names of `members` under `keys` in each entry of `section`, a list or a mapping."""

    def expand_entry(entry: Node) -> Node:
        if train_on := entry.get_child("train_on"):
            value = train_on.to_python()
            for name in map(str, value if isinstance(value, list | dict) else [value]):
                if members.get(name, [name]) != [name]:
                    reason = (
                        f"'{name}' is a file of test sets; train on a balanced file, or on its sets by name"
                    )
                    raise HarnessError(f"{train_on.location}: {reason}")
        for key in keys:
            if (child := entry.get_child(key)) and isinstance(child.value, str | list):
                names = [
                    Node(name, node.location)
                    for node in (child.value if isinstance(child.value, list) else [child])
                    for name in members.get(str(node.value), [node.value])
                ]
                entry = Node(entry.value | {key: Node(names, child.location)}, entry.location)
        return entry

    if members and isinstance(section.value, dict):
        return Node({name: expand_entry(entry) for name, entry in section.value.items()}, section.location)
    if members and isinstance(section.value, list):
        return Node(list(map(expand_entry, section.value)), section.location)
    return section
