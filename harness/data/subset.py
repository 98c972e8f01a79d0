"""An ordered set of cached samples, from one dataset or several."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.data.cache import CachedSample
from harness.data.masks import read_aligned_mask, resize_mask
from harness.utils.hashing import hash_json

MAX_DECODED_MASKS = 1_000


class MixtureComponent(NamedTuple):
    """`size` consecutive samples of a subset, which make up the fraction `weight` of each epoch."""

    size: int
    weight: Fraction


@dataclass(frozen=True)
class Subset:
    """`mixture` partitions `samples` for weighted sampling. It is empty if all samples weigh the same."""

    samples: tuple[CachedSample, ...] = ()
    mixture: tuple[MixtureComponent, ...] = ()

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[CachedSample]:
        return iter(self.samples)

    @staticmethod
    def concatenate(subsets: Iterable["Subset"]) -> "Subset":
        return Subset(tuple(cached for subset in subsets for cached in subset))

    @staticmethod
    def create_mixture(subsets: Sequence["Subset"], weights: Sequence[Fraction]) -> "Subset":
        """Concatenate non-empty `subsets` with relative `weights`. A nested mixture divides its weight."""
        components = [
            MixtureComponent(size, share * weight / sum(weights))
            for subset, weight in zip(subsets, weights, strict=True)
            for size, share in subset.mixture or [(len(subset), Fraction(1))]
        ]
        return Subset(Subset.concatenate(subsets).samples, tuple(components) if len(components) > 1 else ())

    @property
    def image_size(self) -> int:
        return self.samples[0].cache.size

    @cached_property
    def is_decoded(self) -> bool:
        """Whether every sample is in a cache of resized pixels, as `gather_pixels` requires."""
        return all(cached.is_decoded for cached in self)

    @cached_property
    def content_hash(self) -> str:
        """The hash of the pixels of all samples, in order, and of the mixture if there is one."""
        hashes = [cached.content_hash for cached in self]
        mixture = [[size, str(weight)] for size, weight in self.mixture]
        return hash_json(hashes, mixture) if mixture else hash_json(hashes)

    @cached_property
    def sources(self) -> set[str]:
        return {source for cached in self for source in cached.sources}

    @cached_property
    def namespaces(self) -> set[str | None]:
        """The prefixes of the source names, up to the slash; None for a sample without named sources."""
        names = [source for cached in self for source in cached.sample.sources or [None]]
        return {source and source[: source.find("/") + 1] for source in names}

    def exclude_related(self, other: "Subset") -> "Subset":
        """Return the samples that share no source photo with `other`."""
        return Subset(tuple(cached for cached in self if other.sources.isdisjoint(cached.sources)))

    def select_evenly(self, max_count: int) -> "Subset":
        """Return at most `max_count` evenly spaced samples."""
        return Subset(self.samples[:: -(-len(self) // max_count) or 1])

    def list_resized_masks(self) -> list[NDArray[np.uint8]]:
        """Return the (size, size) masks of all samples, or of a bounded selection if some are not decoded."""
        selection = self if self.is_decoded else self.select_evenly(MAX_DECODED_MASKS)
        masks = []
        for cached in selection:
            if cached.is_decoded:
                masks.append(cached.cache.masks[cached.row])
            else:
                mask = read_aligned_mask(cached.sample, cached.read_shape())
                masks.append(resize_mask(mask, self.image_size).astype(np.uint8))
        return masks

    def gather_pixels(self, indices: Sequence[int]) -> NDArray[np.uint8]:
        """Copy the samples at `indices` into (N, 4, size, size): RGB, then the mask, to flip together."""
        pixels = np.empty((len(indices), 4, self.image_size, self.image_size), np.uint8)
        for row, cached in zip(pixels, (self.samples[index] for index in indices), strict=True):
            row[:3], row[3] = cached.cache.images[cached.row], cached.cache.masks[cached.row]
        return pixels
