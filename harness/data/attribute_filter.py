"""Apply a data entry's `where` filter to its samples."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from harness.data.image_io import InvalidFileError
from harness.data.masks import read_mask
from harness.data.sample import (
    AUTHENTIC_LABELS,
    MISSING_VALUES,
    Sample,
    get_attribute,
    matches_filter,
    normalize_label,
)
from harness.errors import HarnessError, format_suggestion

_NO_MANIPULATION_VALUES = AUTHENTIC_LABELS | MISSING_VALUES | {"0", "false", "n", "no"}


def filter_samples(
    samples: list[Sample], where: Mapping[str, list[str]], *, allow_blank_masks: bool
) -> list[Sample]:
    """Return the samples that match `where`, and the authentic ones that it does not apply to.

    With `allow_blank_masks`, a blank mask is equivalent to none. Masks are decoded only as needed.
    """
    if not where:
        return samples
    check_attributes([sample.attributes for sample in samples], where)

    def is_authentic(sample: Sample) -> bool:
        return not sample.mask or (allow_blank_masks and _has_blank_masks(sample))

    authentic_where = {
        key: _list_authentic_values(samples, key, values, is_authentic) for key, values in where.items()
    }
    return [
        sample
        for sample in samples
        if matches_filter(sample.attributes, where)
        or (matches_filter(sample.attributes, authentic_where) and is_authentic(sample))
    ]


def _has_blank_masks(sample: Sample) -> bool:
    try:
        return not any(read_mask(path, sample.forged).any() for path in sample.masks)
    except InvalidFileError:  # decoding reports it if `where` keeps the sample
        return False


def check_attributes(images: Sequence[Mapping[str, str]], where: Mapping[str, list[str]]) -> None:
    """Raise if `where` has an attribute or a value that none of `images` has."""
    known = sorted({key for attributes in images for key in attributes})
    for attribute, values in where.items() if images else ():
        if normalize_label(attribute) not in map(normalize_label, known):
            raise HarnessError(f"unknown attribute '{attribute}'; {format_suggestion(attribute, known)}")
        present = sorted({get_attribute(attributes, attribute) for attributes in images})
        for value in values:
            if normalize_label(value) not in map(normalize_label, present):
                raise HarnessError(f"no image has {attribute} '{value}'; {format_suggestion(value, present)}")


def _list_authentic_values(
    samples: list[Sample], attribute: str, requested: list[str], is_authentic: Callable[[Sample], bool]
) -> list[str]:
    """Return the values of `attribute` with which an authentic image passes the filter.

    Beside the `requested` ones, these are the empty value and those that only state that the image is not
    manipulated: `kind: splicing` keeps `kind=authentic`, whereas `part: test` excludes `part=train`.
    """
    groups: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[normalize_label(get_attribute(sample.attributes, attribute))].append(sample)
    authentic_only_values = {value for value, group in groups.items() if all(map(is_authentic, group))}
    neutral_values = {"", *(_NO_MANIPULATION_VALUES & authentic_only_values)}
    stated_values = authentic_only_values - neutral_values - set(map(normalize_label, requested))
    known_values = groups.keys() - neutral_values - stated_values
    if stated_values and not any(is_authentic(sample) for value in known_values for sample in groups[value]):
        raise HarnessError(
            f"authentic images have {attribute} '{min(stated_values)}', which no forgery has, so it is "
            f"ambiguous whether 'where' excludes them; add the value to 'where.{attribute}' to keep them, "
            "or delete their rows"
        )
    return [*requested, *neutral_values]
