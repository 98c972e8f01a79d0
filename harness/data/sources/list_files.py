"""Parse lists of images: JSON, tables with a header, and headerless text."""

import csv
import io
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.data.sample import normalize_label
from harness.data.sources.matching import FILE_EXTENSION_PATTERN
from harness.errors import HarnessError, describe_non_file, format_error
from harness.utils.limits import MAX_FILES, MAX_TEXT_BYTES

IGNORED_LINE = re.compile(r'[\s,;|"]*|#.*|sep=.?')  # empty cells, a comment, or Excel's delimiter hint
FILE_EXTENSION = re.compile(rf"{FILE_EXTENSION_PATTERN}\b", re.IGNORECASE)

_MAX_HEADER_LINE = 50
_NAME_CELL = re.compile(r"[^\s,;|]*[\d/\\][^\s,;|]*(?:[,;|\t]|$)")  # one word with a digit or a slash
LIST_SUFFIXES = (".csv", ".json", ".lst", ".tsv", ".txt")
_NO_MASK_VALUES = ("", "negative", "none")
_PATH = rf"\S.*?{FILE_EXTENSION_PATTERN}"
_FIRST_DELIMITER = re.compile(rf"{_PATH}[\"']?(?: *([,;|\t])|\s)", re.IGNORECASE)
# In a space-separated line, a path may contain spaces: it ends at its extension.
_SPACE_SEPARATED_FIELD = re.compile(rf"(?:none|negative|{_PATH}[\"']?)(?!\S)|\S+", re.IGNORECASE)
_BINARY_LABEL = re.compile(r"[01](\.0+)?")
_CLASS_LABEL = re.compile(r"\d+(\.0+)?")


@dataclass(frozen=True)
class Row:
    """A table row at line number `line`. `cells` is keyed by the normalized column names."""

    line: int
    cells: dict[str, str]


def read_text(path: Path) -> str:
    """Read the UTF-8 text at `path`, within the limits on size and line count."""
    try:
        if not path.is_file():
            raise HarnessError(f"{path}: {describe_non_file(path)}")
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise HarnessError(f"{path}: is past the limit of {MAX_TEXT_BYTES:,} bytes; list fewer files")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise HarnessError(format_error(error)) from error
    except UnicodeDecodeError as error:
        raise HarnessError(f"{path}: not readable as text ({error.reason}); save it as UTF-8") from error
    if "\0" in text:
        raise HarnessError(f"{path}: not readable as text; save it as UTF-8")
    if text.count("\n") > MAX_FILES:
        raise HarnessError(f"{path}: is past the limit of {MAX_FILES:,} lines; list fewer files")
    return text


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise HarnessError(f"{path}:{error.lineno}:{error.colno}: bad JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise HarnessError(
            f"{path}: bad JSON: it is nested too deeply, or has a number that is too long"
        ) from error


def find_header(text: str, required: list[str]) -> tuple[int, str] | None:
    """Return the line index and delimiter of the header that has the `required` columns, if there is one.

    Lines above it, such as a title or Excel's `sep=;`, are not part of the table.
    """
    for index, line in enumerate(text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE]):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            names = {normalize_label(name).strip('"') for name in line.split(delimiter)}
            if names.issuperset(map(normalize_label, required)):
                return index, delimiter
    return None


def parse_table(path: Path, text: str, required: list[str]) -> list[Row]:
    """Parse the `text` of `path` as a table with a header, separated by commas, semicolons, tabs or bars."""
    lines = text.split("\n")
    if not (location := find_header(text, required)):
        number, line = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (1, ""))
        expected = " and ".join(f"'{column}'" for column in required)
        raise HarnessError(
            f"{path}:{number}: it must start with a header that has {expected}, not {line[:200]!r}"
        )
    offset, delimiter = location
    reader = csv.reader(io.StringIO("\n".join(lines[offset:])), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(offset + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise HarnessError(f"{path}:{offset + reader.line_num}: {error}") from error
    (start, names), *rows = [record for record in records if any(record[1])]
    header = [normalize_label(name) for name in names]
    if absent := [column for column in required if normalize_label(column) not in header]:
        raise HarnessError(f"{path}:{start}: the header has no column '{absent[0]}'; check its quotes")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise HarnessError(f"{path}:{start}: the header has '{repeated[0]}' twice; keep one")
    width = max(index for index, name in enumerate(header, 1) if name)
    for number, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise HarnessError(f"{path}:{number}: the row has {len(cells)} cells, and the header {width}")
    name_index = header.index(normalize_label(required[0]))
    has_bare_names = any(not FILE_EXTENSION.search(cells[name_index]) for _, cells in rows)
    for number, line in enumerate(map(str.strip, lines[:offset]), 1):
        # If the table's names lack extensions, no title can be distinguished from a name.
        is_data = has_bare_names or FILE_EXTENSION.search(line) or _NAME_CELL.match(line)
        if is_data and not IGNORED_LINE.fullmatch(line):
            raise HarnessError(
                f"{path}:{number}: {line[:200]!r} looks like a data row, but the header is on line {start}; "
                "move the header to the first line, or start this line with '#' if it is a title"
            )
    return [
        Row(number, {name: cell for name, cell in zip(header, cells, strict=False) if name})
        for number, cells in rows
    ]


@dataclass(frozen=True)
class ListEntry:
    """One row of a list. `is_authentic` is None if the row has neither a mask field nor a class label.

    `columns` holds the other cells of a table, or the class label of a headerless list.
    """

    row_number: int
    image: str
    mask: str | None = None
    is_authentic: bool | None = None
    columns: dict[str, str] = field(default_factory=dict)


def read_list_entries(path: Path, required_columns: list[str]) -> list[ListEntry]:
    """Read a list in any supported format. A header is recognized by `required_columns`."""
    if path.suffix.lower() == ".json":
        rows = _read_json_rows(path, allow_names="mask" not in required_columns)
    else:
        text = read_text(path)
        lines = {
            number: line.strip()
            for number, line in enumerate(text.split("\n"), 1)
            if not IGNORED_LINE.fullmatch(line.strip())
        }
        # Without a file name in its first line, a file of pairs is a table whose header lacks a column.
        first_line = next(iter(lines.values()), None)
        has_bad_header = "mask" in required_columns and first_line and not FILE_EXTENSION.search(first_line)
        if not has_bad_header and not find_header(text, required_columns):
            return [_parse_line(path, number, line) for number, line in lines.items()]
        rows = parse_table(path, text, required_columns)
    entries = [_create_entry(path, row) for row in rows]
    return [_apply_label(path, entry) for entry in entries] if _has_class_labels(entries) else entries


def _has_class_labels(entries: list[ListEntry]) -> bool:
    """Whether a table's `label` column is the class: 0 or 1, and never 0 in a row that has a mask."""
    return all(
        _BINARY_LABEL.fullmatch(label) and not (entry.mask and float(label) == 0)
        for entry in entries
        if (label := entry.columns.get("label"))
    )


def _apply_label(path: Path, entry: ListEntry) -> ListEntry:
    """Set `is_authentic` from the class label of `entry`, if it has one."""
    if not (label := entry.columns.get("label")):
        return entry
    is_authentic = float(label) == 0
    if entry.is_authentic and not is_authentic:
        raise HarnessError(
            f"{path}:{entry.row_number}: '{entry.image}' has label {label} (forged) and no mask; give its "
            "mask, or label 0. If 'label' is not the class, give that column another name in a header"
        )
    return replace(entry, is_authentic=is_authentic)


def _read_json_rows(path: Path, *, allow_names: bool) -> list[Row]:
    elements, rows = read_json(path), []
    for number, element in enumerate(elements if isinstance(elements, list) else [None], 1):
        match element:
            case [str(image), str() | None as mask]:
                rows.append(Row(number, {"image": image.strip(), "mask": (mask or "").strip()}))
            case str(image) if allow_names:
                rows.append(Row(number, {"image": image.strip()}))
            case _:
                raise HarnessError(
                    f'{path}: it must be a list of ["image", "mask"] pairs, with the mask "Negative" for an '
                    f"authentic image; entry {number} is not"
                )
    return rows


def _create_entry(path: Path, row: Row) -> ListEntry:
    columns = dict(row.cells)
    image, mask = columns.pop("image"), columns.pop("mask", None)
    if not image:
        raise HarnessError(f"{path}: row {row.line} names no image")
    is_authentic = None if mask is None else normalize_label(mask) in _NO_MASK_VALUES
    mask_path = mask.replace("\\", "/") if mask and not is_authentic else None
    return ListEntry(row.line, image.replace("\\", "/"), mask_path, is_authentic, columns)


def _parse_line(path: Path, number: int, line: str) -> ListEntry:
    """Parse `image [mask] [class label]`. Further paths, such as CAT-Net's JPEG versions, are ignored."""
    image, *others = _split_fields(path, number, line)
    label = next(filter(_CLASS_LABEL.fullmatch, others[:2]), None)
    cells = {"image": image} | ({"mask": others[0]} if others and others[0] != label else {})
    return _apply_label(path, _create_entry(path, Row(number, cells | ({"label": label} if label else {}))))


def _split_fields(path: Path, number: int, line: str) -> list[str]:
    """Split `line` at the delimiter that follows its first file extension."""
    match = _FIRST_DELIMITER.match(line)
    if match and not match[1]:
        fields = _SPACE_SEPARATED_FIELD.findall(line)
    elif match:
        try:
            fields = next(csv.reader([line], delimiter=match[1], skipinitialspace=True))
        except csv.Error as error:
            raise HarnessError(f"{path}:{number}: invalid CSV ({error}); check its delimiters") from error
    else:
        fields = [line]
    return [re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip()) for text in fields]
