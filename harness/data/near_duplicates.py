"""Group near-duplicate images, which were made from the same host photo, by perceptual signatures.

An image is averaged down to a square grid. Where four cells meet, the *response* is the mixed second
difference: the sum of one diagonal minus that of the other. It is zero on gradients, horizons, plain borders
and letterboxing, and its sign is invariant to brightness and contrast. Sums are integers, below 2**24 along
columns and below 2**53 in total, so float32 and then float64 are exact in any order.
Two images match if they share a hash key and their tiles agree. No other image affects the result.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from harness.data.image_io import Rgb
from harness.data.masks import Mask
from harness.utils.filesystem import attach_filename_to_error

SIGNATURE_VERSION = 1

Grid = NDArray[np.float32]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
Words = NDArray[np.uint64]  # one bit per response of a tile

TILE = 8  # responses per tile side, so that a tile's bits fill one word
FINE, COARSE = 8, 4  # tiles per image side
POSITIVE, NEGATIVE, STRONG, FORGED = range(4)  # the bit planes
POSES = 8  # a pose's bits: 4 transposes, then 2 flips vertically and 1 horizontally
_MIN_IMAGE_SIZE = 24  # pixels; smaller images would match by chance
_MIN_RESPONSE, _STRONG_RESPONSE = 0.25, 8  # grey levels
_MIN_BITS_PER_SIGN, _MIN_KEY_BITS = 4, 14  # for a key to be valid
_MIN_COMPARED_BITS = 32  # for a tile to be compared
_MIN_STRONG_BITS = 16  # for a tile to count against a match
_CENTER_DIVISOR = 4  # at least 1/4 of the central tiles must agree
_MIN_AGREEING_TILES = {"fine": 6, "coarse": 4}
_BATCH_SIZE = 512
_PREFILTER_PLANES = [POSITIVE, NEGATIVE, FORGED]
_MIRRORED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


def spool_to_disk(parts: Iterable[NDArray[Any]], directory: Path | None) -> NDArray[np.uint8]:
    """Concatenate the bytes of `parts` in a memory-mapped temporary file in `directory`."""
    # Written as a stream: writing through a memory map turns a full disk into a crash.
    with attach_filename_to_error(directory or Path(gettempdir())), TemporaryFile(dir=directory) as file:
        file.writelines(part.tobytes() for part in parts)
        file.flush()
        return np.asarray(np.memmap(file, np.uint8, "r"))


def _create_key_windows() -> NDArray[np.int64]:
    """Return (96, 20) indices of the coarse responses whose signs form each key.

    The indices are spaced apart, so that a logo or caption determines few of them. Most windows are blocks.
    The others follow two edges, which may be all that a large pasted region leaves unchanged.
    """
    indices = np.arange((COARSE * TILE) ** 2).reshape(COARSE * TILE, -1)
    tops, lefts = np.arange(9) * 25 // 8, np.arange(8) * 23 // 7
    blocks = [indices[top : top + 7 : 2, left : left + 9 : 2] for top in tops for left in lefts]
    edges = [np.rot90(indices, turns)[1:3] for turns in range(5)]
    borders = [np.vstack(pair)[:, x : x + 9 : 2] for pair in pairwise(edges) for x in range(1, 22, 4)]
    return np.reshape(blocks + borders, (-1, 20))


_KEY_WINDOWS = _create_key_windows()
_BIT_WEIGHTS = (1 << np.arange(_KEY_WINDOWS.shape[1])).astype(np.float32)
SIGNATURE_DTYPE = np.dtype(
    [
        ("keys", "<u4", (len(_KEY_WINDOWS), POSES)),  # 0 where the window has too little detail
        ("fine", "u1", (2, 4, FINE, FINE, TILE)),  # upright or transposed, plane, tile, row of bits
        ("coarse", "u1", (2, 4, COARSE, COARSE, TILE)),
    ]
)
SIGNATURE_BYTES: int = SIGNATURE_DTYPE.itemsize


def compute_signature(image: Rgb, mask: Mask) -> NDArray[np.uint8]:
    """Return (SIGNATURE_BYTES,) from `image` (H, W, 3) and `mask` (H, W) at their original resolution."""
    record = np.zeros(1, SIGNATURE_DTYPE)
    if min(mask.shape) >= _MIN_IMAGE_SIZE:
        grey, marked = _reduce_to_grey(image), _reduce_to_grey(mask * np.uint8(255))
        coarse = _compute_bit_planes(grey, marked, COARSE)
        record["keys"] = _compute_keys(coarse)
        record["coarse"] = _pack_tiles(coarse, COARSE)
        record["fine"] = _pack_tiles(_compute_bit_planes(grey, marked, FINE), FINE)
    return record.view(np.uint8)


def _reduce_to_grey(pixels: NDArray[np.uint8]) -> Grid:
    """Convert to grey, and downsample by integer factors to at most 2,048 pixels per side."""
    image = Image.fromarray(pixels)
    factors = image.width // 2048 + 1, image.height // 2048 + 1
    return np.asarray(image.convert("L").reduce(factors)).astype(np.float32)


def _compute_bit_planes(grey: Grid, marked: Grid, tiles: int) -> NDArray[np.bool_]:
    row_weights, column_weights = (_compute_cell_weights(pixels, tiles * TILE + 1) for pixels in grey.shape)
    sums = (row_weights @ grey).astype(np.float64) @ column_weights.T
    responses = sums[1:, 1:] + sums[:-1, :-1] - sums[1:, :-1] - sums[:-1, 1:]  # grey levels times grey.size
    cells = row_weights @ marked @ column_weights.T > 0
    forged = cells[1:, 1:] | cells[1:, :-1] | cells[:-1, 1:] | cells[:-1, :-1]
    faint, strong = _MIN_RESPONSE * grey.size, _STRONG_RESPONSE * grey.size
    return np.stack([responses >= faint, responses <= -faint, abs(responses) >= strong, forged])


@lru_cache(maxsize=16)
def _compute_cell_weights(pixels: int, cells: int) -> Grid:
    """Return (cells, pixels): the overlap of each pixel with each cell, in units of 1/cells."""
    before = np.arange(cells + 1.0)[:, None] * pixels - np.arange(float(pixels)) * cells
    return np.asarray(np.diff(before.clip(0, cells, out=before), axis=0), np.float32)


def _pack_tiles(planes: NDArray[np.bool_], tiles: int) -> NDArray[np.uint8]:
    return np.packbits([planes, planes.mT]).reshape(2, 4, tiles, TILE, tiles).mT


def _compute_keys(planes: NDArray[np.bool_]) -> NDArray[np.int64]:
    signs = planes[POSITIVE].astype(np.int8) - planes[NEGATIVE]
    posed = [pose for x in (signs, signs.T) for pose in (x, -x[:, ::-1], -x[::-1], x[::-1, ::-1])]
    windows = np.reshape(posed, (POSES, -1)).take(_KEY_WINDOWS, axis=1)
    keys, negative_keys = (np.array([windows > 0, windows < 0], np.float32) @ _BIT_WEIGHTS).astype(np.int64)
    positive, negative = np.bitwise_count(keys), np.bitwise_count(negative_keys)
    has_both_signs = np.minimum(positive, negative) >= _MIN_BITS_PER_SIGN
    detailed = has_both_signs & (positive + negative >= _MIN_KEY_BITS)
    return np.asarray(np.where(detailed, keys, 0).T)


def label_duplicates(signatures: NDArray[np.uint8], temporary_directory: Path | None = None) -> Indices:
    """Label each row of `signatures`, (N, SIGNATURE_BYTES), with the first row of its duplicate group.

    Uses 10 kB per image in `temporary_directory` until it returns.
    """
    records = np.ascontiguousarray(signatures).reshape(-1).view(SIGNATURE_DTYPE).reshape(len(signatures))
    labels = np.arange(len(records))
    if len(records) < 2:
        return labels
    keys = records["keys"]
    batches = (records[start : start + _BATCH_SIZE] for start in range(0, len(records), _BATCH_SIZE))
    excerpts = spool_to_disk(map(_extract_prefilter_tiles, batches), temporary_directory).view(np.uint64)
    excerpts = excerpts.reshape(len(records), POSES, len(_PREFILTER_PLANES), -1)
    for window in range(keys.shape[1]):
        for first, second, poses in _iterate_candidate_pairs(keys[:, window].copy(), labels):
            possible = _prefilter_pairs(excerpts[first, 0], excerpts[second, poses])
            first, second, poses = first[possible], second[possible], poses[possible]
            # Images with a common border share many keys. Compare each pair only at the first.
            earlier = keys[first, :window, 0]
            new = ~((earlier == keys[second, :window, poses]) & (earlier > 0)).any(axis=1)
            if not new.any():
                continue
            first, second, poses = first[new], second[new], poses[new]
            same = _match_pairs(records, first, second, poses)
            if same.any():
                _merge_labels(labels, first[same], second[same])
    return labels


def _iterate_candidate_pairs(
    keys: NDArray[np.uint32], labels: Indices
) -> Iterator[tuple[Indices, Indices, Indices]]:
    """Yield batches of (upright row, other row, pose) with equal `keys`, (N, POSES), in one window.

    Pairs with equal `labels` are skipped, and the caller may merge labels between batches.
    """
    rows, poses = np.nonzero(keys)
    ranks = keys[rows, poses].astype(np.int64) << 32 | labels[rows]
    order = np.argsort(ranks)
    rows, poses, ranks = rows[order], poses[order], ranks[order]
    first, key = rows[poses == 0], ranks[poses == 0] >> 32
    cursor, stop = ranks.searchsorted(key << 32), ranks.searchsorted((key + 1) << 32)
    while len(first):
        is_distinct = labels[first] != labels[rows[cursor]]
        pending = np.flatnonzero(is_distinct)
        for start in range(0, len(pending), _BATCH_SIZE):
            batch = pending[start : start + _BATCH_SIZE]
            yield first[batch], rows[cursor[batch]], poses[cursor[batch]]
        # Skip an image's own group in one step, so that near-duplicates do not take quadratic time.
        cursor[~is_distinct] = ranks.searchsorted(ranks[cursor[~is_distinct]], "right")
        cursor[is_distinct] += 1
        first, cursor, stop = first[cursor < stop], cursor[cursor < stop], stop[cursor < stop]


def _extract_prefilter_tiles(records: NDArray[np.void]) -> Words:
    """Return (N, POSES, plane, tile): the coarse tiles, then the central fine tiles, in every pose."""
    rows, poses = np.divmod(np.arange(len(records) * POSES), POSES)
    posed = (_apply_poses(records[grid], rows, poses) for grid in ("coarse", "fine"))
    coarse, fine = (_view_as_words(bits)[_PREFILTER_PLANES] for bits in posed)
    tiles = [words.reshape(len(words), len(rows), -1) for words in (coarse, fine[..., 1:-1, 1:-1])]
    return np.concatenate(tiles, axis=2).swapaxes(0, 1).reshape(len(records), POSES, len(coarse), -1)


def _prefilter_pairs(first: Words, second: Words) -> Flags:
    """Return true for every pair that `_match_pairs` accepts, and for few chance key collisions."""
    left, right = (np.ascontiguousarray(words.swapaxes(0, 1)) for words in (first, second))
    unmasked = ~(left[-1] | right[-1])
    is_comparable = np.bitwise_count(unmasked) >= _MIN_COMPARED_BITS
    agreements = [_find_agreeing_tiles(left, right, bits) for bits in (unmasked, ~(left[-1] & right[-1]))]
    coarse, center = np.split(np.stack([is_comparable, *agreements]), [COARSE**2], axis=2)
    _, agreeing, loose_agreeing = coarse.sum(axis=2, dtype=np.uint8)
    on_coarse = (agreeing >= _MIN_AGREEING_TILES["coarse"]) | (2 * loose_agreeing > coarse.shape[2])
    compared, agreeing, loose_agreeing = center.sum(axis=2, dtype=np.uint8)
    on_center = _CENTER_DIVISOR * agreeing >= compared
    return np.asarray(on_coarse | on_center | (_CENTER_DIVISOR * loose_agreeing >= center.shape[2]))


def _match_pairs(records: NDArray[np.void], first: Indices, second: Indices, poses: Indices) -> Flags:
    same = np.zeros(len(first), bool)
    for grid, min_tile_count in _MIN_AGREEING_TILES.items():
        left = _view_as_words(records[grid][first, 0])
        right = _view_as_words(_apply_poses(records[grid], second, poses))
        same |= _match_unmasked_tiles(left, right, min_tile_count) | _match_tile_majority(left, right)
    return same


def _apply_poses(planes: NDArray[np.uint8], rows: Indices, poses: Indices) -> NDArray[np.uint8]:
    bits = np.ascontiguousarray(planes[rows, poses // 4])
    words = bits.view(np.uint64)  # a byte for each row of a tile
    upside_down, mirrored = poses & 2 > 0, poses & 1 > 0
    words[upside_down] = words[upside_down, :, ::-1].byteswap()
    words[mirrored] = _MIRRORED_BYTES.take(bits[mirrored]).view(np.uint64)[:, :, :, ::-1]
    reflected = np.flatnonzero(upside_down ^ mirrored)[:, None]
    bits[reflected, [POSITIVE, NEGATIVE]] = bits[reflected, [NEGATIVE, POSITIVE]]
    return bits


def _view_as_words(bits: NDArray[np.uint8]) -> Words:
    """Return (plane, pair, tile row, tile column)."""
    return np.ascontiguousarray(bits).view(np.uint64)[..., 0].swapaxes(0, 1)


def _match_unmasked_tiles(left: Words, right: Words, min_tile_count: int) -> Flags:
    unmasked = ~(left[FORGED] | right[FORGED])
    compared = np.bitwise_count(unmasked) >= _MIN_COMPARED_BITS
    agreeing = _find_agreeing_tiles(left, right, unmasked)
    strong = np.maximum(*(np.bitwise_count(unmasked & image[STRONG]) for image in (left, right)))
    tiles = np.stack([compared, agreeing, compared & ~agreeing & (strong >= _MIN_STRONG_BITS)])
    # The center must pass separately, or all images with the same patterned border would match.
    whole, center = tiles.sum(axis=(2, 3)), tiles[..., 1:-1, 1:-1].sum(axis=(2, 3))
    passed = _has_enough_agreement(whole, divisor=3) & _has_enough_agreement(center, _CENTER_DIVISOR)
    return np.asarray(passed & (agreeing.sum(axis=(1, 2)) >= min_tile_count))


def _has_enough_agreement(counts: Indices, divisor: int) -> Flags:
    compared, agreeing, conflicting = counts
    return np.asarray((divisor * agreeing >= compared) & (agreeing >= conflicting))


def _match_tile_majority(left: Words, right: Words) -> Flags:
    """Match despite an inverted or very large mask. Bits forged in both images are not compared."""
    agreeing = _find_agreeing_tiles(left, right, ~(left[FORGED] & right[FORGED]))
    whole, center = agreeing.mean(axis=(1, 2)), agreeing[:, 1:-1, 1:-1].mean(axis=(1, 2))
    return np.asarray((whole > 0.5) & (center >= 1 / _CENTER_DIVISOR))


def _find_agreeing_tiles(left: Words, right: Words, valid_bits: Words) -> Flags:
    """Return the tiles in which equal signs outnumber opposite ones by half of the compared bits."""
    opposite = (left[POSITIVE] & right[NEGATIVE]) | (left[NEGATIVE] & right[POSITIVE])
    # Only the rarer sign counts, twice: smooth shading has one sign throughout, whatever the photo.
    equal_counts = [np.bitwise_count(valid_bits & left[sign] & right[sign]) for sign in (POSITIVE, NEGATIVE)]
    margin = 2 * np.minimum(*equal_counts).astype(np.int16) - np.bitwise_count(valid_bits & opposite)
    compared = np.bitwise_count(valid_bits)
    return np.asarray((compared >= _MIN_COMPARED_BITS) & (2 * margin >= compared))


def _merge_labels(labels: Indices, first: Indices, second: Indices) -> None:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(first)), (labels[first], labels[second])), shape=(len(labels),) * 2)
    parts = connected_components(links, directed=False)[1]
    labels[:] = np.unique(parts, return_index=True)[1][parts[labels]]
