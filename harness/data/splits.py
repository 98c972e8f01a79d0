"""Seeded splits, and the manifests that record them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

from pydantic import ValidationError

from harness.config.data import SPLIT_NAMES, SplitBy, SplitConfig
from harness.config.validation import Settings
from harness.data.sources.list_files import read_json
from harness.errors import HarnessError
from harness.utils.filesystem import make_slug, write_text
from harness.utils.grouping import find_connected_groups
from harness.utils.hashing import hash_json

_FILL_ORDER = ("test", "val", "train")  # in this order, so that a smaller `train` keeps the same test set
MANIFEST_FORMAT = 1


def split_names(sources: Mapping[str, Iterable[str]], split: SplitConfig) -> dict[str, list[str]]:
    """Assign sample names to the three parts of `split`. `sources` maps each name to its source photos."""
    sizes = compute_part_sizes(split, len(sources))
    groups = find_connected_groups(sources) if split.by == "group" else [[name] for name in sources]
    groups.sort(key=lambda group: hash_json(split.seed, group[0]))
    parts = {}
    for part in _FILL_ORDER:
        if part == "train":
            names = [name for group in groups for name in group]
            if not sizes[part] or sum(sizes.values()) != len(sources):  # else it takes all that remain
                names = sorted(names, key=lambda name: hash_json(split.seed, name))[: sizes[part]]
        else:
            names, groups = take_groups(groups, sizes[part])
        if sizes[part] and not names:
            raise HarnessError(f"its images share so few source photos that none is left for '{part}'")
        parts[part] = sorted(names)
    return parts


def compute_part_sizes(split: SplitConfig, total: int) -> dict[str, int]:
    """Return the size of each part of `split`. Fractions that sum to 1 give sizes that sum to `total`."""
    requested = {part: getattr(split, part) for part in _FILL_ORDER}
    exact = [
        Fraction(str(size)).limit_denominator(10**6) * (total if isinstance(size, float) else 1)
        for size in requested.values()
    ]
    if sum(exact) > total:
        raise HarnessError(f"the split asks for {float(sum(exact)):g} forged images, and there are {total}")
    ends = [int(end + Fraction(1, 2)) for end in accumulate(exact)]
    sizes = {part: end - start for part, start, end in zip(_FILL_ORDER, [0, *ends], ends, strict=False)}
    for part in _FILL_ORDER:
        if requested[part] and not sizes[part]:
            raise HarnessError(
                f"'{part}: {requested[part]}' of {total} forged images rounds to 0; increase it"
            )
    return sizes


def scale_counts(split: SplitConfig, total: int, missing_count: int) -> SplitConfig:
    """Scale the counts of `split` down to `total`, if a copy without `missing_count` would have met them."""
    sizes = {part: getattr(split, part) for part in _FILL_ORDER}
    counts = {part: size for part, size in sizes.items() if isinstance(size, int) and size}
    share = 1 - sum(Fraction(str(size)) for size in sizes.values() if isinstance(size, float))
    available, requested = int(share * total), sum(counts.values())
    if not share * total < requested <= share * (total + missing_count):
        return split
    scaled = {part: max(round(count * available / requested), 1) for part, count in counts.items()}
    largest = max(counts, key=counts.__getitem__)
    scaled[largest] += available - sum(scaled.values())
    return split.model_copy(update=scaled) if scaled[largest] > 0 else split


def take_groups(groups: list[list[str]], size: int) -> tuple[list[str], list[list[str]]]:
    """Take whole groups while they fit in `size`, and one more if that reduces the distance to `size`."""
    taken: list[str] = []
    remaining = []
    for group in groups:
        if len(taken) + len(group) <= size:
            taken += group
        else:
            remaining.append(group)
    if remaining and len(taken) < size:
        smallest = min(remaining, key=len)
        if not taken or len(smallest) < 2 * (size - len(taken)):
            remaining.remove(smallest)
            taken += smallest
    return taken, remaining


@dataclass(frozen=True)
class Manifest:
    """The sample names in each part. `by` is None without a split, and `seed` if list files define it.

    The authentic images that a train or val list names are `excluded_authentic` if that removed them from the
    test set, and `unused_authentic` if the data entry did not include them. `authentic` holds the authentic
    names of `train` and `val`, if they have been assigned for `train.authentic`.
    """

    parts: dict[str, list[str]]
    by: SplitBy | None = None
    seed: int | None = None
    excluded_authentic: list[str] = field(default_factory=list)
    unused_authentic: list[str] = field(default_factory=list)
    authentic: dict[str, list[str]] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        parts = [self.parts[part] for part in SPLIT_NAMES]
        return hash_json([*parts, *filter(None, (self.excluded_authentic, self.authentic))])

    def write(self, dataset: str, directory: Path) -> Path:
        header = {"dataset": dataset, "fingerprint": self.fingerprint, "by": self.by, "seed": self.seed}
        stored: dict[str, object] = {"format": MANIFEST_FORMAT, **header}
        stored |= {part: self.parts[part] for part in SPLIT_NAMES}
        for key in ("excluded_authentic", "unused_authentic", "authentic"):
            if names := getattr(self, key):
                stored[key] = names
        path = directory / f"{make_slug(dataset)}-{self.fingerprint}.json"
        write_text(path, json.dumps(stored, indent=1, ensure_ascii=False) + "\n")
        return path


class _ManifestFile(Settings):
    format: int
    dataset: str
    fingerprint: str
    by: SplitBy | None
    seed: int | None
    train: list[str]
    val: list[str]
    test: list[str]
    excluded_authentic: list[str] = []
    unused_authentic: list[str] = []
    authentic: dict[str, list[str]] = {}


def read_manifest(path: Path, names: Iterable[str]) -> Manifest:
    """Read and validate the manifest at `path`. All of its samples must be among `names`."""
    if path.suffix.lower() != ".json":
        raise HarnessError(
            f"{path} is not a .json manifest; a list of names goes under 'train', 'val' or 'test'"
        )
    data = read_json(path)
    if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] != MANIFEST_FORMAT:
        raise HarnessError(
            f"{path} has format {data['format']!r}, and this release reads {MANIFEST_FORMAT}; upgrade"
        )
    try:
        stored = _ManifestFile.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        reason = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise HarnessError(f"{path} is not a split's manifest ({reason})") from error
    parts = {part: getattr(stored, part) for part in SPLIT_NAMES}
    manifest = Manifest(
        parts, stored.by, stored.seed, stored.excluded_authentic, stored.unused_authentic, stored.authentic
    )
    if manifest.fingerprint != stored.fingerprint:
        raise HarnessError(f"{path} does not match its fingerprint; restore it, or use lists of names")
    if absent := sorted({name for part in SPLIT_NAMES for name in parts[part]} - set(names)):
        reason = f"names {len(absent)} forgeries that this data lacks, such as '{absent[0]}'"
        raise HarnessError(f"{path} {reason}")
    return manifest
