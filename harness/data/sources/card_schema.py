"""The schema of a dataset card: a public dataset's file layout and mask encoding."""

import re
from pathlib import Path
from string import Template
from typing import Self

from pydantic import PositiveInt, model_validator

from harness.config.data import MaskColour
from harness.config.validation import OneOrMore, Pattern, Settings, validate_node
from harness.config.yaml_loader import read_yaml
from harness.data.sample import Repair
from harness.data.sources.matching import normalize_keys
from harness.errors import HarnessError


def compile_path_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` to match a suffix of a path without its extension, ignoring letter case."""
    return re.compile(f"(?:^|/)(?:{pattern})$", re.IGNORECASE)


class PairTable(Settings):
    """A CSV `file` that pairs images with masks, and the names of its two path columns."""

    file: str
    image: str
    mask: str


class FileRules(Settings):
    images: Pattern
    sources: OneOrMore[str] = []
    attributes: dict[str, str | dict[str, str]] = {}
    count: PositiveInt | None = None

    @property
    def templates(self) -> list[str]:
        return [*self.sources, *(value for value in self.attributes.values() if isinstance(value, str))]

    def list_invalid_templates(self) -> list[str]:
        return _list_invalid_templates(self.templates, [self.images])

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        if invalid := self.list_invalid_templates():
            raise ValueError(f"'{invalid[0]}' may use only $name of a pattern's (?P<name>...)")
        return self


class ForgeryRules(FileRules):
    masks: Pattern
    forged: MaskColour = "white"
    copy_source: Pattern | None = None
    variants: Pattern | None = None
    images_from: str | None = None
    pair_by: OneOrMore[str] = ["name"]
    table: PairTable | None = None
    mask_name: dict[Pattern, str] = {}
    leave_out: list[str] = []
    skip_empty_files: bool = False
    repairs: dict[str, Repair] = {}

    @property
    def separates_copy_source(self) -> bool:
        """Return whether the masks distinguish a copy-move's source from its target."""
        return bool(self.copy_source) or self.forged == "not-blue"

    def list_invalid_templates(self) -> list[str]:
        # Templates may also use a table's columns, which are unknown until the table is read.
        patterns = [self.images] if self.mask_name else [self.images, self.masks]
        return [] if self.table else _list_invalid_templates(self.templates, patterns)

    @model_validator(mode="after")
    def _check_mask_name(self) -> Self:
        if self.mask_name and (self.table or self.images_from or self.pair_by != ["name"]):
            raise ValueError("'mask_name' replaces 'table', 'images_from' and 'pair_by'; keep only one")
        for pattern, replacement in self.mask_name.items():
            try:
                re.sub(pattern, replacement, "")
            except (re.error, IndexError) as error:
                raise ValueError(
                    f"'mask_name' has the invalid replacement '{replacement}': {error}"
                ) from error
        return self

    @model_validator(mode="after")
    def _check_capture_groups(self) -> Self:
        pairing_keys = [] if self.table else self.pair_by
        required_groups = {
            "images": ["name", *pairing_keys],
            "masks": pairing_keys,
            "copy_source": ["name"],
            "variants": ["name", "variant"],
        }
        for field, keys in required_groups.items():
            for key in keys if (pattern := getattr(self, field)) else []:
                if key not in compile_path_pattern(pattern).groupindex:
                    raise ValueError(f"'{field}' must capture (?P<{key}>...)")
        return self


def _list_invalid_templates(templates: list[str], patterns: list[str]) -> list[str]:
    captured = {key for pattern in patterns for key in compile_path_pattern(pattern).groupindex}
    return [
        template.template
        for template in map(Template, templates)
        if not template.is_valid() or not captured.issuperset(template.get_identifiers())
    ]


class CardTemplates:
    """The `sources` and `attributes` of `rules`, parsed once for all files."""

    def __init__(self, rules: FileRules, title: str) -> None:
        self.title, self.sources = title, list(map(self._to_format_string, rules.sources))
        self.attributes = {
            attribute: self._to_format_string(rule) if isinstance(rule, str) else normalize_keys(rule)
            for attribute, rule in rules.attributes.items()
        }

    def _to_format_string(self, text: str) -> str:
        """Convert `$name` to `%(name)s`, which is several times faster to substitute."""
        template = Template(text.replace("%", "%%"))
        if not template.is_valid():
            raise HarnessError(f"{self.title}: the card has the invalid template '{text}'")
        return template.substitute({name: f"%({name})s" for name in template.get_identifiers()})

    def substitute(self, captures: dict[str, str]) -> tuple[tuple[str, ...], dict[str, str]]:
        """Return the sources and the attributes of the file with `captures`."""
        try:
            sources = tuple(dict.fromkeys([template % captures for template in self.sources]))
            return sources, {
                name: rule % captures if isinstance(rule, str) else rule.get(captures.get(name, ""), "")
                for name, rule in self.attributes.items()
            }
        except KeyError as error:
            raise HarnessError(f"{self.title}: the card uses {error}, which its table lacks") from error


class Card(Settings):
    title: str
    credit: str = ""
    terms: str = ""
    download: str = ""
    forgeries: ForgeryRules | None = None
    authentic: FileRules | None = None

    @model_validator(mode="after")
    def _check_has_files(self) -> Self:
        if not self.forgeries and not self.authentic:
            raise ValueError("a card needs 'forgeries', 'authentic' or both")
        return self


def read_card(path: Path) -> Card:
    return validate_node(Card, read_yaml(path))
