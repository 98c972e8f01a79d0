"""Validate YAML nodes against pydantic models, with errors that name the file, line and key."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from harness.config.yaml_loader import Node
from harness.errors import HarnessError, format_suggestion

Element = TypeVar("Element")

_NUMBER = re.compile(r"[-+.e\d]*\d")
OneOrMore = Annotated[
    list[Element], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]


def _validate_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from error
    return pattern


def _reject_duplicates(values: list[Any]) -> list[Any]:
    if duplicates := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"{duplicates[0]!r} is listed twice; keep one")
    return values


def normalize_path(text: str) -> str:
    """Return `text` with forward slashes, so that a protocol written on Windows works everywhere."""
    if re.search(r"[\x00-\x1f\x85\u2028\u2029]", text):
        raise ValueError(
            f"{text!r} is not a valid path; in double quotes a backslash is an escape, so write / for it"
        )
    text = text.replace("\\", "/")
    try:
        Path(text).expanduser()
    except RuntimeError as error:
        raise ValueError(f"'{text}' starts at no known home directory; write ~/ or ./ before it") from error
    return text


PathText = Annotated[str, AfterValidator(normalize_path)]
Distinct = AfterValidator(_reject_duplicates)
Pattern = Annotated[str, AfterValidator(_validate_regex)]


class Settings(BaseModel):
    """Base class of configuration models: immutable, with no unknown keys and no type coercion."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def optional_field(default: Any) -> Any:
    """Declare a field that dumps omit at its `default`, so that it changes no stored hash."""
    return Field(default, exclude_if=lambda value: value == default)


def validate_node[Model: BaseModel](model: type[Model], node: Node, prefix: str = "") -> Model:
    try:
        return model.model_validate(node.to_python())
    except ValidationError as error:
        raise HarnessError(format_validation_error(error, model, node, prefix)) from error


def format_validation_error(
    error: ValidationError, model: type[BaseModel], node: Node, prefix: str = ""
) -> str:
    """Format each error as a line `file:line:column: key.path: cause; fix`. `prefix` starts the key path."""
    lines: dict[tuple[object, ...], str] = {}
    for detail in error.errors():
        path = _get_document_path(node, detail["loc"])
        is_key_error = detail["type"] in ("missing", "extra_forbidden")
        label = ".".join(
            map(str, [*prefix.split(), *(path[:-1] if detail["type"] == "extra_forbidden" else path)])
        )
        line = ": ".join(filter(None, [node.get_location(path), label, _format_reason(detail, model)]))
        # A union fails once per member; report only the first failure.
        lines.setdefault((*path, detail["loc"][-1] if is_key_error else None), line)
    return "\n".join(lines.values())


def _get_document_path(node: Node, location: Sequence[str | int]) -> list[str | int]:
    """Return the steps of a pydantic `location` that exist in `node`, which excludes union member names."""
    path = []
    for step in location:
        if child := node.get_child(step):
            path.append(step)
            node = child
    return path


def _format_reason(detail: ErrorDetails, model: type[BaseModel]) -> str:
    kind, value, location = detail["type"], detail["input"], detail["loc"]
    if kind == "extra_forbidden":
        suggestion = format_suggestion(location[-1], _list_keys(model, location[:-1]))
        return f"unknown key '{location[-1]}'; {suggestion}"
    if kind == "missing":
        return f"'{location[-1]}' is missing; add it"
    if kind == "literal_error" and (choices := re.findall(r"'([^']*)'", detail["ctx"]["expected"])):
        return f"unknown value {value!r}; {format_suggestion(value, choices)}"
    if value == {} and kind.endswith("_type"):
        return "has no value; give it one, or remove the key"
    if kind == "value_error":
        return str(detail["ctx"]["error"])
    if kind in ("model_type", "dict_type"):
        return f"should hold 'key: value' pairs, not {value!r}"
    if kind == "string_type" and isinstance(value, int | float):
        return f"should be text; put {value} in quotes"
    if kind in ("int_type", "float_type") and isinstance(value, str) and _NUMBER.fullmatch(value):
        number = "whole number" if kind == "int_type" else "number"
        return f"should be a {number}, with no quotes or leading zeros, not {value!r}"
    if kind == "too_long":
        return f"lists {len(value):,}, and the limit is {detail['ctx']['max_length']:,}"
    if kind == "bool_type":
        return f"should be true or false, not {value!r}"
    return f"{detail['msg'].removeprefix('Input ')}, not {value!r}"


def _list_keys(model: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    keys: dict[str, Any] = {
        field.alias or name: field.annotation for name, field in model.model_fields.items()
    }
    for index, step in enumerate(location):
        if step in keys and (nested_model := _find_model(keys[str(step)])):
            return _list_keys(nested_model, location[index + 1 :])
    return list(keys)


def _find_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model, get_args(annotation))), None)
