"""One image of a dataset, its attributes, and the issues that its files can have."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from harness.config.data import DecodingConfig, MaskColour
from harness.errors import HarnessError

MISSING_VALUES = frozenset({"", "-", "#n/a", "n/a", "nan", "none", "null"})
# Conventional names of the authentic class, as a directory name or an attribute value.
AUTHENTIC_LABELS = frozenset(
    {
        "au",
        "auth",
        "authentic",
        "genuine",
        "negative",
        "orig",
        "original",
        "originals",
        "pristine",
        "real",
        "untampered",
    }
)

_INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_REPAIRS = ("invert", "mostly-forged", "turn-left", "turn-right", "resize", "set-aside")
SOURCE_AND_TARGET, TARGET_ONLY = "source and target", "target only"  # the ground truths of a copy-move


@lru_cache(maxsize=65536)
def normalize_label(text: str) -> str:
    """Fold letter case, Unicode form and whitespace. The result has no upper-case ASCII letter."""
    folded = unicodedata.normalize("NFKC", _INVISIBLE_CHARACTERS.sub("", text)).casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())


def _validate_repair(repair: str) -> str:
    if repair not in _REPAIRS and not re.fullmatch(r"crop (0|1|0\.\d+)", repair):
        raise ValueError(f"unknown repair '{repair}'; choose from {', '.join(_REPAIRS)}, or crop 0 to crop 1")
    return repair


Repair = Annotated[str, AfterValidator(_validate_repair)]


@dataclass(frozen=True, slots=True)
class Sample:
    """The files of one image. `name` is unique within its dataset. Without a `mask` it is authentic.

    `sources` names its source photos, where known; they are stored normalized. The ground truth is the union
    of `masks`: `mask`, the `copy_source` of a copy-move, and `extra_masks`. A post-processed copy is a
    `variant_of` the sample whose split it shares. A `generated` sample is hashed by its pixels, since Pillow
    releases can compress the same pixels to different bytes.
    """

    name: str
    image: Path
    mask: Path | None
    forged: MaskColour | None = None
    repair: Repair | None = None
    sources: tuple[str, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)
    copy_source: Path | None = None
    variant_of: str | None = None
    generated: bool = False
    decoding: DecodingConfig = field(default_factory=DecodingConfig)
    extra_masks: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", tuple(map(normalize_label, self.sources)))

    @property
    def masks(self) -> list[Path]:
        return [path for path in (self.mask, self.copy_source, *self.extra_masks) if path]

    def remove_copy_source(self) -> "Sample":
        """Return a card's sample with only the target of its copy-move marked as forged."""
        if self.forged == "not-blue":  # BusterNet's colours: red is the target and green is the source
            return replace(self, forged="red")
        return replace(self, copy_source=None)

    @property
    def family(self) -> str:
        return self.variant_of or self.name


def get_attribute(attributes: Mapping[str, str], name: str) -> str:
    """Return the value of the attribute `name`, in any spelling of `name`; empty if there is none."""
    return next(
        (value for key, value in attributes.items() if normalize_label(key) == normalize_label(name)), ""
    )


def matches_filter(attributes: Mapping[str, str], where: Mapping[str, Sequence[str]]) -> bool:
    """Return whether each attribute in `where` has one of its listed values, after normalization."""
    return all(
        normalize_label(get_attribute(attributes, name)) in map(normalize_label, values)
        for name, values in where.items()
    )


@dataclass(frozen=True, order=True)
class FileIssue:
    file: str
    reason: str


@dataclass(frozen=True)
class Listing:
    """Training weighs the values of the attribute `balanced_attribute` equally."""

    samples: list[Sample]
    issues: list[FileIssue]
    notes: Sequence[str] = ()
    balanced_attribute: str | None = None


@dataclass(frozen=True)
class DatasetIndex:
    """A dataset's files, and the metadata that a leaderboard shows.

    `missing_count` is the number of forgeries that a card, or a mask without an image, shows to be absent,
    and `surplus_count` the number above the card's count. `photos` are the source photos of generated
    forgeries. `unused_authentic` holds a card's authentic images if the data entry omits them. The two
    patterns and `excluded_names` are the card's `images` patterns and its `leave_out`.
    """

    listing: Listing
    title: str
    credit: str = ""
    missing_count: int = 0
    surplus_count: int = 0
    published_authentic_count: int | None = None
    photos: Sequence[Sample] = ()
    forgery_pattern: str | None = None
    unused_authentic: Sequence[Sample] = ()
    names_are_paths: bool = False
    authentic_pattern: str | None = None
    excluded_names: frozenset[str] = frozenset()


class DataError(HarnessError):
    def __init__(self, issues: Sequence[FileIssue]) -> None:
        lines = [f"  {issue.file}: {issue.reason}" for issue in sorted(set(issues))]
        count = "1 problem" if len(lines) == 1 else f"{len(lines)} problems"
        super().__init__("\n".join([f"{count}:", *lines]))
