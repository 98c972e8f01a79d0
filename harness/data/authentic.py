"""Assign authentic images to the training and validation splits, without moving any forgery."""

from collections.abc import Mapping, Sequence

from harness.data.cache import CachedSample
from harness.data.splits import Manifest, take_groups
from harness.utils.grouping import find_connected_groups
from harness.utils.hashing import hash_json


def assign_authentic_images(
    forged: Sequence[CachedSample],
    authentic: Sequence[CachedSample],
    manifest: Manifest,
    listed: Mapping[str, set[str]],
    seed: int,
) -> dict[str, list[str]]:
    """Return the names of the `authentic` images of `train` and `val`. The others remain test images.

    `listed` holds the authentic names of each part that a list defines. If the `train` or `val` list has any,
    those lists are complete. Any other part is drawn from the `train` list if there is one, as for forgeries.
    """
    named = {part: listed[part] for part in ("train", "val") if part in listed}
    named = named if any(named.values()) else {}
    names = {cached.sample.name for cached in authentic}
    forgery_count = len({cached.sample.family for cached in forged})
    if "train" in named:
        pool, forgery_count = named["train"], len(manifest.parts["train"]) + len(manifest.parts["val"])
    elif manifest.excluded_authentic and not listed:  # a manifest that merges its train and val lists
        pool = set(manifest.excluded_authentic)
        forgery_count = len(manifest.parts["train"]) + len(manifest.parts["val"])
    else:
        pool = names.difference(*listed.values())
    shares = {part: len(manifest.parts[part]) / forgery_count for part in ("val", "train")}
    candidates = [cached for cached in authentic if cached.sample.name in pool]
    parts = _split_by_source(forged, candidates, manifest, shares, seed) | named
    if "train" in named:
        parts["train"] = named["train"] - parts["val"]
    return {part: sorted(parts[part] & names) for part in ("train", "val")}


def _split_by_source(
    forged: Sequence[CachedSample],
    authentic: Sequence[CachedSample],
    manifest: Manifest,
    shares: Mapping[str, float],
    seed: int,
) -> dict[str, set[str]]:
    """Give each source group to the most held-out part that has a forgery of it, and the rest by `shares`."""
    sources = {cached.sample.name: cached.sources for cached in authentic}
    unrelated, parts = find_connected_groups(sources), dict[str, set[str]]()
    for part in ("test", "val", "train"):
        families = set(manifest.parts[part])
        photos = {photo for cached in forged if cached.sample.family in families for photo in cached.sources}
        related = [group for group in unrelated if any(sources[name] & photos for name in group)]
        parts[part] = {name for group in related for name in group}
        unrelated = [group for group in unrelated if group[0] not in parts[part]]
    unrelated.sort(key=lambda group: hash_json(seed, group[0]))
    count = sum(map(len, unrelated))
    test_size = round(count * (1 - sum(shares.values())))
    for part, size in (("test", test_size), ("val", round(count * shares["val"]))):
        taken, unrelated = take_groups(unrelated, size)
        parts[part].update(taken)
    if shares["train"]:
        parts["train"].update(name for group in unrelated for name in group)
    return parts
