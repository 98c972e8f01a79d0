"""Decode mask and array files, and align them with their images.

Images are always decoded as viewers display them. Annotation tools and detectors differ: some apply the
orientation tag and others use the stored pixels, and neither kind records which in the files that it writes.
"""

import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.config.data import Orientation
from harness.data.image_io import (
    InvalidFileError,
    apply_orientation,
    is_lossy,
    is_saved_as_displayed,
    open_image,
    read_16_bit_color,
    read_bit_depth,
    read_orientation,
)
from harness.data.sample import FileIssue
from harness.data.sources.matching import is_array_file
from harness.errors import describe_non_file
from harness.utils.limits import PIXEL_LIMIT_MESSAGE, get_size_error

_INVERSE_TAGS = {6: 8, 8: 6}  # every other orientation is its own inverse
DATA_SETTING = "'orientation: {0}' (--orientation {0})"
Levels = NDArray[np.uint8]  # (H, W, 1) if grey, else (H, W, 3)
BINARY_MASK_HINT = "a mask holds 0 and 1, or black and white"
LOSSLESS_HINT = "lossy compression destroys a mask of 0 and 1, so export the original mask as PNG"
_ALPHA_TOLERANCE = 24  # an alpha channel that stays this close to 255 marks nothing


def read_array(path: Path, select_key: Callable[[list[str]], str]) -> NDArray[Any]:
    """Return the array of a .npy file, or the array of a .npz file that `select_key` selects by name."""
    if not path.is_file():  # opening a pipe would block
        raise InvalidFileError(path, describe_non_file(path))
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else np.asarray(loaded[select_key(loaded.files)])
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidFileError(path, "cannot be read as a NumPy array of numbers") from error
    except MemoryError as error:
        raise InvalidFileError(path, f"does not fit in memory, and may be {PIXEL_LIMIT_MESSAGE}") from error


def align_to_image(
    array: NDArray[Any],
    path: Path,
    image_path: Path,
    image_shape: tuple[int, ...],
    orientation: Orientation | None,
    setting: str = DATA_SETTING,
) -> NDArray[Any]:
    """Return the mask or map `array`, decoded from `path`, aligned with the image as displayed.

    `array` has its own file's tag applied, as `open_image` returns it. `image_shape` is the displayed
    (H, W). With `orientation="exif"` the two files match as displayed, and with "stored" their stored pixels
    match. With None the aspect ratio decides, and it is an error if both fit and give different arrays.
    `setting` is a format string that names the option for that message; its argument is the value.
    """
    if orientation == "exif":
        return array
    tag, image_tag = read_orientation(path), read_orientation(image_path)
    if tag == image_tag:
        return array
    stored = apply_orientation(apply_orientation(array, _INVERSE_TAGS.get(tag, tag)), image_tag)
    if orientation == "stored" or np.array_equal(stored, array):
        return np.ascontiguousarray(stored)
    height, width = image_shape[:2]
    if stored.shape != array.shape and height != width:
        is_transposed = (array.shape[0] > array.shape[1]) != (height > width)
        return np.ascontiguousarray(stored) if is_transposed else array
    if is_saved_as_displayed(path):
        stored_case = f"{image_path} follows that image's stored pixels"
        displayed_case = "it follows that image as viewers display it"
    else:
        stored_case, displayed_case = "their stored pixels match", "they match as viewers display them"
    raise InvalidFileError(
        path,
        f"{_describe_orientation(path, tag)}, but {image_path} "
        f"{_describe_orientation(image_path, image_tag)}, "
        f"and both alignments fit; set {setting.format('stored')} if {stored_case}, "
        f"or {setting.format('exif')} if {displayed_case}",
    )


def _describe_orientation(path: Path, tag: int) -> str:
    if is_saved_as_displayed(path):
        return f"was predicted from an image with EXIF orientation {tag}"
    return "has no EXIF rotation" if tag == 1 else f"has EXIF orientation {tag}"


def read_levels(path: Path) -> tuple[Levels, NDArray[np.bool_] | None]:
    """Return the colours of the mask at `path` and, if only some of its pixels are opaque, those pixels."""
    if is_array_file(path):
        return _scale_to_levels(path, _read_mask_array(path)), None
    image = open_image(path)
    if image.mode.startswith(("I", "F")):
        return _scale_to_levels(path, np.atleast_3d(np.asarray(image))), None
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))[..., None], None
    rgba = np.asarray(image.convert("RGBA"))
    if not rgba[..., :3].any() and read_bit_depth(path) == 16:  # Pillow keeps only the high bytes
        values = read_16_bit_color(path)
        rgba = rgba.copy()
        channel_count = 3 if rgba[..., 3].any() else values.shape[2]
        rgba[..., :channel_count] = values[..., :channel_count]
    if image.mode == "P" and np.ptp(np.asarray(image)) and (rgba == rgba[0, 0]).all():
        raise InvalidFileError(
            path, f"has several palette indices that all map to one colour; {BINARY_MASK_HINT}"
        )
    return _split_alpha(path, rgba[..., :3], rgba[..., 3:])


def has_only_low_bytes(path: Path) -> bool:
    """Return whether `path` is a 16-bit colour mask that is blank in its high bytes but not its low bytes."""
    if is_array_file(path) or read_bit_depth(path) != 16:
        return False
    image = open_image(path)
    if image.mode.startswith("I") or np.asarray(image.convert("RGB")).any():
        return False
    return bool(read_16_bit_color(path)[..., :3].any())


def find_erased_masks(is_all_zero: Mapping[Path, bool]) -> list[FileIssue]:
    """Return an issue for each lossy mask of all zeros, unless the dataset has a lossy mask that is not.

    JPEG quantizes a mask of 0 and 1 to all zeros, which no single file can tell from an authentic image's.
    """
    suspects = [path for path, is_zero in is_all_zero.items() if is_zero and is_lossy(path)]
    if suspects and any(not is_zero and is_lossy(path) for path, is_zero in is_all_zero.items()):
        return []
    reason = (
        f"is all zeros, as is every lossy mask of this data; {LOSSLESS_HINT}. "
        "If the image is authentic, save its blank mask as PNG too"
    )
    return [FileIssue(str(path), reason) for path in suspects]


def _read_mask_array(path: Path) -> NDArray[Any]:
    """Return (H, W, 1) or (H, W, 3)."""

    def select_key(keys: list[str]) -> str:
        if len(keys) != 1 and "mask" not in keys:
            raise InvalidFileError(
                path, f"holds {len(keys)} arrays ({', '.join(keys)}); name one of them 'mask'"
            )
        return "mask" if "mask" in keys else keys[0]

    stored = array = read_array(path, select_key)
    if array.dtype.kind not in "buif":
        raise InvalidFileError(path, f"has dtype {array.dtype}; {BINARY_MASK_HINT}")
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    if not array.size or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)):
        raise InvalidFileError(path, f"has shape {stored.shape}; save one (H, W) array for each image")
    if reason := get_size_error(array.shape[1], array.shape[0]):
        raise InvalidFileError(path, reason)
    return np.atleast_3d(array)


def _scale_to_levels(path: Path, values: NDArray[Any]) -> Levels:
    minimum, maximum = values.min().item(), values.max().item()
    if not (minimum >= 0 and maximum <= 65535):
        raise InvalidFileError(path, f"has values outside 0 to 65535; {BINARY_MASK_HINT}")
    if 0 < maximum <= 0.5:
        raise InvalidFileError(path, f"its brightest value is {maximum:g}; {BINARY_MASK_HINT}")
    if maximum > 255:
        values = values / 257
    return np.asarray(np.rint(values) if values.dtype.kind == "f" else values, np.uint8)


def _split_alpha(path: Path, color: Levels, alpha: Levels) -> tuple[Levels, NDArray[np.bool_] | None]:
    minimum, maximum = int(alpha.min()), int(alpha.max())
    if minimum == maximum or minimum >= 255 - _ALPHA_TOLERANCE:
        return color, None
    if not (color == color[0, 0]).all():
        return color, alpha[..., 0] > (127 if maximum > 127 else maximum // 2)
    if color.min() <= 127 or not minimum <= 127 < maximum:
        raise InvalidFileError(
            path,
            f"is drawn in transparency alone, with alpha from {minimum} to {maximum}, "
            f"so either side may be forged; {BINARY_MASK_HINT}",
        )
    return alpha, None
