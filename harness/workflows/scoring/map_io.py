"""Read external maps as probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from harness.data.image_io import is_lossy, open_image, read_16_bit_color, read_bit_depth
from harness.data.mask_io import read_array
from harness.data.masks import Mask
from harness.data.sources.matching import is_array_file
from harness.errors import HarnessError, format_suggestion
from harness.metrics.confusion import Map
from harness.utils.limits import get_size_error

_TYPE_MAXIMA = {"u1": 255, "u2": 65535}
_SCALE_HINT = "set the stored value of probability 1 with --scale"

RawArray = NDArray[Any]
_MAX_12_BIT, _MAX_14_BIT = 4095, 16383
_MAX_LOSSY_BINARY = 4  # the ringing that JPEG adds to values of 0 and 1


class InvalidMapError(HarnessError):
    """An unusable map. The message is a predicate that follows the map's name."""


@dataclass(frozen=True)
class MapReader:
    """The options that decode a map. `scale` is the stored value of probability 1."""

    key: str | None = None
    logits: bool = False
    scale: float | None = None
    image_key: str | None = None  # an array that is not the map

    def read(self, source: Path | Callable[[], RawArray]) -> RawArray:
        """Return the stored values of `source`, a file or an array's loader, with shape (H, W)."""
        if not isinstance(source, Path):
            return to_2d_array(source())
        array = read_array(source, self._select_key) if is_array_file(source) else _read_pixels(source)
        return to_2d_array(array)

    def to_probabilities(self, stored: RawArray) -> Map:
        """Convert `stored` to float32 in [0, 1], or raise `InvalidMapError` if it is out of range."""
        low, high = stored.min(), stored.max()
        if np.isnan(high):
            raise InvalidMapError("holds NaN")
        if self.logits:
            return _apply_sigmoid(stored)
        scale = self.scale or get_type_maximum(stored) or 1
        if low < 0 or float(high) > scale:
            hint = "if they are logits, add --logits; else " if stored.dtype.kind == "f" else ""
            raise InvalidMapError(f"holds {low!s} to {high!s}, outside 0 to {scale:g}; {hint}{_SCALE_HINT}")
        values = stored.astype(np.float32)
        # In float32, 51 / 255 equals 0.2 exactly, but 51 * (1 / 255) does not.
        values /= np.float32(1 if stored.dtype == bool else scale)
        return values

    def _select_key(self, keys: list[str]) -> str:
        keys = [key for key in keys if key != self.image_key or key == self.key]
        if self.key is None and len(keys) != 1:
            raise InvalidMapError(f"holds {len(keys)} arrays ({', '.join(keys)}); name the map with --key")
        return keys[0] if self.key is None else require_key(self.key, keys)


def require_key(key: str, keys: list[str]) -> str:
    if key not in keys:
        raise InvalidMapError(f"holds no array '{key}'; {format_suggestion(key, keys)}")
    return key


def get_type_maximum(stored: RawArray) -> int | None:
    """Return 255 for uint8, 65535 for uint16 in either byte order, and None for any other dtype."""
    return _TYPE_MAXIMA.get(stored.dtype.str[1:])


def to_2d_array(array: RawArray) -> RawArray:
    """Reduce `array`, which may have axes of length 1 or three equal channels, to shape (H, W)."""
    if array.dtype.kind not in "buif":
        raise InvalidMapError(f"holds {array.dtype}, not real numbers")
    shape = array.shape
    while array.ndim > 2 and 1 in (array.shape[0], array.shape[-1]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.ndim == 3 and array.size and 3 in (array.shape[0], array.shape[-1]):
        array, *others = np.moveaxis(array, -1, 0) if array.shape[-1] == 3 else array
        if not all(np.array_equal(array, channel, equal_nan=True) for channel in others):
            raise InvalidMapError("is in colour, like a heat map; save the raw values in one channel")
    if array.ndim != 2 or not array.size:
        raise InvalidMapError(f"has shape {shape}; save the forged class as one (H, W) array per image")
    if reason := get_size_error(array.shape[1], array.shape[0]):
        raise InvalidMapError(reason)
    return array


def to_boolean_mask(array: RawArray) -> Mask:
    values = to_2d_array(array)
    mask: Mask = values != 0
    maximum = values.max().item()
    if maximum not in (0, 1, 255) or values.min() < 0 or (values[mask] != maximum).any():
        raise InvalidMapError("must hold 0 and 1, 0 and 255, or booleans")
    return mask


def _apply_sigmoid(logits: RawArray) -> Map:
    from scipy.special import expit

    if logits.dtype.kind != "f":
        raise InvalidMapError(f"holds {logits.dtype}, and logits are floats; omit --logits")
    return np.asarray(expit(logits.astype(np.float32, copy=False)))


def _read_pixels(path: Path) -> RawArray:
    image = open_image(path)
    if image.mode == "I" and path.suffix.lower() == ".pgm":  # Pillow widens its 16 bits to 32
        return np.asarray(image).astype(np.uint16)
    if image.mode in ("1", "L", "F") or image.mode.startswith("I"):
        return np.asarray(image)
    channels: RawArray
    if read_bit_depth(path) == 16:
        channels = read_16_bit_color(path)
    else:
        channels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    if (channels[..., 3:] != get_type_maximum(channels)).any():
        raise InvalidMapError("is partly transparent, like an overlay; save the raw values in one channel")
    return channels[..., :3]


@dataclass(frozen=True)
class ValueRange:
    """The stored values of one map. `type_maximum` is 255 or 65535, or None for any other type.

    `is_autoscaled` says that Matplotlib wrote the file and that it spans the whole range of its type.
    """

    name: str
    type_maximum: int | None
    maximum: float
    is_binary: bool
    is_faint_and_lossy: bool
    is_autoscaled: bool


def measure_range(name: str, stored: RawArray, path: Path | None, *, is_binary: bool) -> ValueRange:
    """Describe the values `stored`, which come from `path` or, if that is None, from memory."""
    type_maximum, maximum = get_type_maximum(stored), stored.max().item()
    is_faint_and_lossy = is_autoscaled = False
    if path and type_maximum == 255 and not is_array_file(path):
        is_faint_and_lossy = maximum <= _MAX_LOSSY_BINARY and is_lossy(path)
        is_autoscaled = maximum == 255 and stored.min() == 0 and _is_from_matplotlib(path)
    return ValueRange(name, type_maximum, maximum, is_binary, is_faint_and_lossy, is_autoscaled)


def check_scale(ranges: Sequence[ValueRange]) -> None:
    """Raise if the default scale is ambiguous. One faint map among brighter ones is not."""
    for type_maximum in (255, 65535):
        same_type = [value_range for value_range in ranges if value_range.type_maximum == type_maximum]
        if same_type and (scale := _suggest_scale(same_type, type_maximum)):
            brightest = max(same_type, key=lambda value_range: value_range.maximum)
            raise HarnessError(
                f"the {type_maximum.bit_length()}-bit maps hold nothing above {brightest.maximum} "
                f"({brightest.name}), so their scale is ambiguous; set the stored value of probability 1, "
                f"such as --scale {scale}, or --scale {type_maximum} if the probabilities are that low"
                + ". Lossy compression destroys maps of 0 and 1; save those as PNG"
                * brightest.is_faint_and_lossy
            )
    graded = [value_range for value_range in ranges if not value_range.is_binary]
    if graded and all(value_range.is_autoscaled for value_range in graded):
        raise HarnessError(
            f"Matplotlib wrote the maps, such as {graded[0].name}, and each spans 0 to 255: imsave stretches "
            "a map to its own range. Save them as .npy or with vmin=0, vmax=1; if they were, add --scale 255"
        )


def _suggest_scale(ranges: Sequence[ValueRange], type_maximum: int) -> int | None:
    """Return the narrower range that the maps fit, or None if they use that of their type."""
    if all(value_range.is_faint_and_lossy for value_range in ranges):
        return 1
    maximum = max(value_range.maximum for value_range in ranges)
    if type_maximum == 65535 and maximum == _MAX_14_BIT:
        return _MAX_14_BIT
    scales = (1,) if type_maximum == 255 else (1, 255, 1023, _MAX_12_BIT)
    return next((scale for scale in scales if 0 < maximum <= scale), None)


def _is_from_matplotlib(path: Path) -> bool:
    with Image.open(path) as image:
        return str(image.info.get("Software")).startswith("Matplotlib")
