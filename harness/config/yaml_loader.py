"""Parse YAML into nodes that record their file, line and column."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from harness.errors import HarnessError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # aliases can expand a short file exponentially
MAX_CHARACTERS = 10_000_000
_TAG = "tag:yaml.org,2002:"
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")


@dataclass(frozen=True)
class Node:
    """A scalar, a list of nodes or a dict of nodes. `location` is its location, `file:line:column`."""

    value: Any
    location: str

    @staticmethod
    def from_python(value: Any, location: str) -> "Node":
        """Convert plain Python data, giving every part of it the same `location`."""
        if isinstance(value, dict):
            value = {key: Node.from_python(element, location) for key, element in value.items()}
        elif isinstance(value, list):
            value = [Node.from_python(element, location) for element in value]
        return Node(value, location)

    def to_python(self, keep_null: bool = False) -> Any:
        """Return the value as plain Python data. Keys set to null are dropped unless `keep_null`."""
        if isinstance(self.value, dict):
            children = {key: node for key, node in self.value.items() if keep_null or node.value is not None}
            return {key: node.to_python(keep_null) for key, node in children.items()}
        if isinstance(self.value, list):
            return [node.to_python(keep_null) for node in self.value]
        return self.value

    def get_child(self, key: str | int) -> "Node | None":
        if isinstance(self.value, dict):
            return self.value.get(key)
        if isinstance(self.value, list) and isinstance(key, int) and key < len(self.value):
            element: Node = self.value[key]
            return element
        return None

    def get_location(self, path: Sequence[str | int]) -> str:
        """Return the location of the value at `path`, or of its closest existing ancestor."""
        child = self.get_child(path[0]) if path else None
        return child.get_location(path[1:]) if child else self.location


def parse_option(option: str) -> tuple[str, Node]:
    """Parse a value of `--option`, KEY=VALUE."""
    key, _, text = option.partition("=")
    location = f"--option {option}"
    if not key.strip() or not text.strip():
        raise HarnessError(f"{location}: expected KEY=VALUE, such as pretrained=false")
    return key.strip(), parse_yaml(text, location, with_line_numbers=False)


def read_yaml(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise HarnessError(f"{path}: {error.strerror}") from error
    if len(text) > MAX_BYTES:
        raise HarnessError(f"{path} is past the limit of {MAX_BYTES:,} bytes for a protocol or card")
    return parse_yaml(text, str(path))


def parse_yaml(text: str | bytes, source: str, *, with_line_numbers: bool = True) -> Node:
    """Parse `text`. Locations name `source` and, if `with_line_numbers`, the line and column."""
    reader = _Reader(source, with_line_numbers)
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return reader.convert_node(root) if root else Node(None, source)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        location = reader.format_location(error.problem_mark)
        raise HarnessError(f"{location}: bad YAML: {problem}{_get_syntax_hint(error)}") from error
    except yaml.reader.ReaderError as error:
        raise HarnessError(f"{source}: not readable as text ({error.reason}); save it as UTF-8") from error
    except RecursionError as error:
        raise HarnessError(f"{source}: nested too deeply, or an alias contains itself") from error


def _get_syntax_hint(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    lines = (mark.buffer or "").splitlines()[max(mark.line - 1, 0) : mark.line + 1] if mark else []
    if any("\N{NO-BREAK SPACE}" in line for line in lines):
        return "; there is a no-break space here, so type a plain one"
    if "double-quoted" in (error.context or "") and "escape" in (error.problem or ""):
        return "; in double quotes a backslash is an escape, so write / or use single quotes"
    return "; indent with spaces, not tabs" if "'\\t'" in (error.problem or "") else ""


@dataclass
class _Reader:
    source: str
    lines: bool
    value_count: int = 0
    character_count: int = 0

    def format_location(self, mark: Any) -> str:
        return f"{self.source}:{mark.line + 1}:{mark.column + 1}" if self.lines else self.source

    def convert_node(self, node: yaml.Node, key: yaml.Node | None = None) -> Node:
        location = self.format_location((key or node).start_mark)
        self.value_count += 1
        scalars = [part.value for part in (node, key) if isinstance(part, yaml.ScalarNode)]
        self.character_count += sum(map(len, scalars))
        if self.character_count > MAX_CHARACTERS:
            raise HarnessError(f"{self.source}: expands to more than {MAX_CHARACTERS:,} characters")
        if self.value_count > MAX_VALUES:
            raise HarnessError(f"{self.source}: expands to more than {MAX_VALUES:,} values")
        if node.tag.removeprefix(_TAG) not in ("str", "seq", "map"):
            raise HarnessError(
                f"{location}: YAML tags are not allowed; remove {node.tag.replace(_TAG, '!!')}"
            )
        if isinstance(node, yaml.MappingNode):
            return Node(self.convert_mapping(node), location)
        if isinstance(node, yaml.ScalarNode):
            return Node(node.value if node.style else _parse_scalar(node.value), location)
        return Node([self.convert_node(element) for element in node.value], location)

    def convert_mapping(self, node: yaml.MappingNode) -> dict[str, Node]:
        children: dict[str, Node] = {}
        for key, value in node.value:
            location = self.format_location(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise HarnessError(f"{location}: a key must be plain text")
            if key.value in children:
                first = children[key.value].location
                raise HarnessError(f"{location}: '{key.value}' is repeated (first at {first}); keep one")
            children[key.value] = self.convert_node(value, key)
            if ":" in key.value and children[key.value].value == {}:
                raise HarnessError(f"{location}: put a space after the colon in '{key.value}'")
        if base := children.pop("<<", None):
            if not isinstance(base.value, dict):
                raise HarnessError(f"{base.location}: '<<' takes one mapping")
            return base.value | children
        return children


def _parse_scalar(text: str) -> object:
    """Parse an unquoted scalar. Unlike in PyYAML, `1e-4` is a number, and `yes`, `010` and dates are text.

    An empty scalar is an empty mapping, not null, so that a forgotten value never selects the default.
    """
    if not text:
        return {}
    if _INTEGER.fullmatch(text) and len(text) < 100:  # Python refuses to convert far longer ones
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _CONSTANTS.get(text.lower(), text)
