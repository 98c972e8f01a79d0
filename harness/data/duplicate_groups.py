"""Assign decoded samples to groups of near-duplicates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from harness.data.cache import CachedSample, CacheStore
from harness.data.near_duplicates import SIGNATURE_BYTES, SIGNATURE_VERSION, label_duplicates, spool_to_disk
from harness.utils.filesystem import read_checksummed_json, write_checksummed_json
from harness.utils.hashing import hash_json
from harness.utils.logging import logger


def assign_duplicate_groups(
    samples: Sequence[CachedSample], store: CacheStore, photos: Sequence[CachedSample] = ()
) -> list[CachedSample]:
    """Return `samples` with `duplicate_groups` set from their signatures. The labels are cached in `store`.

    Forgeries are grouped without the authentic images, which must affect no split and no score. A crop does
    not match its source photo, so a forgery also joins the groups of the `photos` that its sources name.
    A sample that is not decoded is returned unchanged.
    """
    forgery_groups = _label_duplicate_groups(
        [*(sample for sample in samples if sample.metadata.forged), *photos], store
    )
    groups_by_source: dict[str, set[str]] = defaultdict(set)
    for photo in photos:
        for source in photo.sample.sources:
            groups_by_source[source] |= {forgery_groups[photo.content_hash], photo.image_digest}
    joint_groups = _label_duplicate_groups([*samples, *photos], store)
    related_groups = defaultdict(set)
    for content_hash, group in forgery_groups.items():
        related_groups[joint_groups[content_hash]].add(group)

    def get_groups(cached: CachedSample) -> set[str]:
        if cached.metadata.forged:
            source_photo_groups = (groups_by_source[source] for source in cached.sample.sources)
            return {forgery_groups[cached.content_hash]}.union(*source_photo_groups)
        return related_groups[joint_groups[cached.content_hash]] | {
            f"authentic {joint_groups[cached.content_hash]}"
        }

    return [
        replace(sample, duplicate_groups=frozenset(get_groups(sample))) if sample.is_decoded else sample
        for sample in samples
    ]


def _label_duplicate_groups(samples: Sequence[CachedSample], store: CacheStore) -> dict[str, str]:
    """Map the content hash of each of `samples` to the name of its near-duplicate group."""
    distinct = dict(sorted({sample.content_hash: sample for sample in samples if sample.is_decoded}.items()))
    if not distinct:
        return {}
    cache_path = store.root / f"scenes-{hash_json(SIGNATURE_VERSION, list(distinct))}.json"
    if (labels := read_checksummed_json(cache_path)) is None:
        logger.info(f"comparing the content of {len(distinct):,} images")
        rows = (sample.cache.signatures[sample.row] for sample in distinct.values())
        signatures = spool_to_disk(rows, store.root).reshape(-1, SIGNATURE_BYTES)
        write_checksummed_json(cache_path, labels := label_duplicates(signatures, store.root).tolist())
    # In upper case, so that it cannot equal a name in `Sample.sources`, which are case-folded.
    return {content_hash: f"SCENE {label}" for content_hash, label in zip(distinct, labels, strict=True)}
