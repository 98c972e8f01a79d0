"""Decode image files to oriented 8-bit RGB, hash their pixels, and resize images."""

import os
import re
import struct
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from threading import Condition
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from harness.data.sources.matching import is_array_file
from harness.errors import HarnessError, describe_non_file
from harness.utils.filesystem import _compute_cached
from harness.utils.hashing import hash_json
from harness.utils.limits import MAX_PIXELS, PIXEL_LIMIT_MESSAGE, get_size_error

Rgb = NDArray[np.uint8]  # (H, W, 3)

# Pillow's decompression bomb check warns above 89 megapixels; make it raise at our limit instead.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# The PNG text key under which `harness predict` records the EXIF orientation that it has already applied.
APPLIED_ORIENTATION_KEY = "Applied EXIF orientation"
FULL_RANGE = 65535  # the maximum value of a 16-bit channel
# Sensors and converters write 8, 10, 12 or 14 bits into 16- and 32-bit files, and leave the high bits zero.
_PARTIAL_RANGES = (255, 1023, 4095, 16383)
_SET_MAX_VALUE = "set max_value (--max-value) to the value of white"
_UNSUPPORTED_FORMATS = {
    rb"....ftyp(he[iv][cxms]|m[is]f1)(?!.*avi[fs])": (
        "is a HEIC/HEIF image, which Pillow cannot decode; replace it with a PNG, for example from "
        "'heif-convert IN.heic OUT.png' or, on macOS, 'sips -s format png IN.heic --out OUT.png'"
    ),
    rb"II\*\0|MM\0\*": (
        "is a corrupt TIFF, or has a pixel format that Pillow cannot decode, such as floating-point colour; "
        "save it with 8 or 16 bits per channel"
    ),
}
# For each EXIF orientation: Pillow's method; whether to transpose an array, and then which axes to flip.
_ORIENTATIONS: dict[int, tuple[Image.Transpose | None, bool, tuple[int, ...]]] = {
    1: (None, False, ()),
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, (1,)),
    3: (Image.Transpose.ROTATE_180, False, (0, 1)),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, (0,)),
    5: (Image.Transpose.TRANSPOSE, True, ()),
    6: (Image.Transpose.ROTATE_270, True, (1,)),
    7: (Image.Transpose.TRANSVERSE, True, (0, 1)),
    8: (Image.Transpose.ROTATE_90, True, (0,)),
}
MAX_CONCURRENT_PIXELS = 150_000_000  # a larger image is decoded with no other in flight
_budget_changed = Condition()
_waiting_tickets: deque[object] = deque()  # FIFO, so that small images cannot starve a large one
_reserved_pixels: list[int] = []

warnings.simplefilter("error", Image.DecompressionBombWarning)

# glibc keeps freed blocks of up to 32 MB for their thread, which would multiply the memory by the threads.
Image.core.set_block_size(64 * 2**20)  # type: ignore[attr-defined]


class InvalidFileError(HarnessError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path, self.reason = path, reason


def open_image(path: Path) -> Image.Image:
    """Decode `path` in full, and apply its EXIF orientation."""
    with _open_header(path) as image:
        image.verify()  # the checksums of a PNG's pixel data, which decoding skips
    with _open_header(path) as image:
        image.load()  # applies and removes the tag of a TIFF
        # ImageOps.exif_transpose also serializes the other tags, which fails if one has the wrong type.
        method, _, _ = _ORIENTATIONS[_get_orientation_tag(image)]
        return image.copy() if method is None else image.transpose(method)


def apply_orientation(array: NDArray[Any], tag: int) -> NDArray[Any]:
    """Return a view of the stored pixels `array`, (H, W, ...), as displayed under EXIF orientation `tag`."""
    _, transpose, flipped_axes = _ORIENTATIONS[tag]
    return np.flip(array.swapaxes(0, 1) if transpose else array, flipped_axes)


def read_orientation(path: Path) -> int:
    """Return the EXIF orientation, 1 to 8, already applied to the pixels that `open_image` returns."""
    if is_array_file(path):
        return 1
    with _open_header(path) as image:
        if image.format == "PNG" and _has_trailing_chunks(path):
            image.load()
        tag = _get_orientation_tag(image)
        applied_tag = str(image.info.get(APPLIED_ORIENTATION_KEY))
        return int(applied_tag) if tag == 1 and applied_tag in map(str, _ORIENTATIONS) else tag


def is_saved_as_displayed(path: Path) -> bool:
    """Whether `path` has no EXIF rotation, but records the one that was applied to its source image."""
    if read_orientation(path) == 1:
        return False
    with _open_header(path) as image:
        return APPLIED_ORIENTATION_KEY in image.info and _get_orientation_tag(image) == 1


def _get_orientation_tag(image: Image.Image) -> int:
    """Return 1 for a missing, invalid or unparsable tag, which viewers ignore too."""
    try:
        # The PNG subclass overrides getexif to decode the pixels first.
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return int(tag) if tag in _ORIENTATIONS else 1


def _has_trailing_chunks(png_path: Path) -> bool:
    """Return whether metadata follows the pixel data, where Pillow reads it only after decoding."""
    with png_path.open("rb") as file:
        file.seek(8)
        previous_type = b""
        while len(header := file.read(8)) == 8:
            length, chunk_type = struct.unpack(">I4s", header)
            if previous_type == b"IDAT" and chunk_type != b"IDAT":
                return bool(chunk_type != b"IEND")
            previous_type = chunk_type
            file.seek(length + 4, os.SEEK_CUR)
    return False


def read_image_shape(path: Path) -> tuple[int, int]:
    """Return the (H, W) of `read_image(path)`, from the header alone for a JPEG or an ordinary PNG."""
    with _open_header(path) as image:
        if image.format == "JPEG" or (image.format == "PNG" and not _has_trailing_chunks(path)):
            _, is_transposed, _ = _ORIENTATIONS[_get_orientation_tag(image)]
            return (image.width, image.height) if is_transposed else (image.height, image.width)
    width, height = open_image(path).size
    return height, width


def read_pixel_count(path: Path) -> int:
    """Return the pixel count from the header of `path`, or 0 for an invalid file, which decoding reports."""
    try:
        with _open_header(path) as image:
            return image.width * image.height
    except InvalidFileError:
        return 0


@contextmanager
def _open_header(path: Path) -> Iterator[ImageFile]:
    try:
        if not path.is_file():  # opening a pipe would block
            raise InvalidFileError(path, describe_non_file(path))
        with Image.open(path) as image:
            if reason := get_size_error(*image.size):
                raise InvalidFileError(path, reason)
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InvalidFileError(path, f"is {PIXEL_LIMIT_MESSAGE}") from error
    except UnidentifiedImageError as error:
        raise InvalidFileError(path, _describe_unidentified_file(path)) from error
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:
        raise InvalidFileError(path, f"cannot be decoded: {error}") from error


def _describe_unidentified_file(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(64)
    for signature, reason in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, header, re.DOTALL):
            return reason
    return "is not an image" if header else "is empty"


def is_lossy(path: Path) -> bool:
    """Return whether the file at `path` uses a lossy codec."""
    if is_array_file(path):
        return False
    with _open_header(path) as image:
        if image.format == "WEBP":
            return b"VP8L" not in path.read_bytes()  # the chunk type of lossless WebP
        return image.format in ("JPEG", "MPO", "AVIF") or image.info.get("compression") == "jpeg"


def read_bit_depth(path: Path) -> int:
    """Return the bits per channel that the header of `path` declares, or 8 if it declares fewer."""
    with _open_header(path) as image:
        if isinstance(image, TiffImageFile):
            return int(max(8, *image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))))
        if image.mode.startswith(("I", "F")):
            return 32 if image.mode == "F" else 16
        if image.format == "JPEG2000":
            data = path.read_bytes()
            precision = data[data.index(b"\xff\x4f\xff\x51") + 42] + 1  # Ssiz in the SIZ marker segment
            return 16 if precision == 16 else 8  # Pillow scales other precisions by their declared range
        arguments = image.tile[0].args if image.format in ("PNG", "PPM") and image.tile else None
        return 16 if arguments in ("RGB;16B", "RGBA;16B", "LA;16B", ("RGB", FULL_RANGE)) else 8


def read_16_bit_color(path: Path) -> NDArray[np.uint16]:
    """Return all 16 bits of a colour file, of which Pillow keeps 8, as oriented RGB or RGBA."""
    import cv2

    with _open_header(path) as image:
        # OpenCV returns wrong values for a planar TIFF, without an error.
        if isinstance(image, TiffImageFile) and (
            image.mode == "CMYK" or image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
        ):
            raise InvalidFileError(
                path, "is a planar or CMYK TIFF whose low 8 of 16 bits are needed; save it as PNG"
            )
        image.load()
        tag = _get_orientation_tag(image)  # 1 for a TIFF, which both Pillow and OpenCV orient when decoding
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.ndim != 3:
        raise InvalidFileError(path, "has 16-bit channels that OpenCV cannot decode; save it as PNG")
    return apply_orientation(np.asarray(values[..., [2, 1, 0, 3][: values.shape[2]]], np.uint16), tag)


def read_image(path: Path, max_value: int | None = None) -> Rgb:
    """Decode `path` to 8-bit RGB, with its EXIF orientation applied.

    `max_value` is the value of white in a file with more than 8 bits per channel. Without it, such a file
    must use more than 14 of 16 bits, since a dark image and a narrower range are indistinguishable.
    """
    image, bit_depth = open_image(path), read_bit_depth(path)
    if image.mode.startswith(("I", "F")):
        declared_maximum = 4095 if bit_depth == 12 else max_value
        image = Image.fromarray(_scale_to_8_bits(path, np.asarray(image), declared_maximum))
    elif bit_depth == 16 and max_value is None:
        if np.asarray(image)[..., :3].max() <= 64:  # 14 bits, which some of Pillow's decoders round up
            _check_full_range(path, read_16_bit_color(path)[..., :3])
    elif bit_depth == 16 and max_value != FULL_RANGE:
        return _scale_to_8_bits(path, read_16_bit_color(path)[..., :3], max_value)
    mode = "RGBA" if "transparency" in image.info else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))[..., :3]


def depends_on_value_range(path: Path) -> bool:
    """Return whether `read_image` needs a `max_value` or a declared 12-bit range to decode `path`."""
    try:
        if (bit_depth := read_bit_depth(path)) >= 16:
            read_image(path)
    except InvalidFileError:
        return True
    return bit_depth == 12


def _describe_values(values: NDArray[Any]) -> str:
    kind = "floating-point" if values.dtype.kind == "f" else "integer"
    return f"has {kind} values from {values.min()!s} to {values.max()!s}"


def _check_full_range(path: Path, values: NDArray[Any]) -> None:
    """Raise InvalidFileError unless `values` show that their range is 0 to 65535."""
    maximum = values.max().item()
    if values.dtype.kind == "f" or maximum > FULL_RANGE:
        reason = f"in 32-bit pixels, whose scale is unknown; {_SET_MAX_VALUE}"
        raise InvalidFileError(path, f"{_describe_values(values)} {reason}")
    # Multiples of 257 are 8-bit values that were scaled to the full range.
    if maximum <= _PARTIAL_RANGES[-1] and (values % 257).any():
        limit = next(limit for limit in _PARTIAL_RANGES if maximum <= limit)
        raise InvalidFileError(
            path,
            f"{_describe_values(values)} in a file of 16 or more bits, so its range is ambiguous; "
            f"{_SET_MAX_VALUE}: {limit} for {limit.bit_length()}-bit data, {FULL_RANGE} for a dark image",
        )


def _scale_to_8_bits(path: Path, values: NDArray[Any], max_value: int | None) -> NDArray[np.uint8]:
    maximum = values.max().item()
    if not 0 <= values.min().item() <= maximum < np.inf:
        raise InvalidFileError(path, f"{_describe_values(values)}; save it with finite, non-negative values")
    if max_value is None:
        _check_full_range(path, values)
        max_value = FULL_RANGE
    if maximum > max_value:
        raise InvalidFileError(
            path, f"{_describe_values(values)}, above max_value {max_value}; {_SET_MAX_VALUE}"
        )
    if values.dtype.kind == "f" or max_value < 255:
        return np.asarray(np.rint(values * np.float32(255 / max_value)), np.uint8)
    # For a maximum of 2**n - 1, this keeps the 8 high bits.
    return np.multiply(values, 256 / (max_value + 1), out=np.empty(values.shape, np.uint8), casting="unsafe")


def resize_image(image: Rgb, size: int, *, antialias: bool = True) -> Rgb:
    if not antialias:
        import cv2

        return np.asarray(cv2.resize(image, (size, size), interpolation=cv2.INTER_LINEAR), np.uint8)
    return np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR))


@contextmanager
def reserve_pixel_budget(path: Path) -> Iterator[None]:
    """Block until the image at `path` fits in the pixel budget that all threads share. Not reentrant."""
    pixel_count, ticket = read_pixel_count(path), object()

    def is_admitted() -> bool:
        fits = not _reserved_pixels or sum(_reserved_pixels) + pixel_count <= MAX_CONCURRENT_PIXELS
        return fits and _waiting_tickets[0] is ticket

    with _budget_changed:
        _waiting_tickets.append(ticket)
        try:
            _budget_changed.wait_for(is_admitted)
            _reserved_pixels.append(pixel_count)
        finally:
            _waiting_tickets.remove(ticket)
            _budget_changed.notify_all()
    try:
        yield
    finally:
        with _budget_changed:
            _reserved_pixels.remove(pixel_count)
            _budget_changed.notify_all()


def get_pixel_digests(paths: Iterable[Path], root: Path) -> dict[Path, str]:
    """Hash the decoded pixels of generated images, which must be valid. Results are cached in `root`."""

    def hash_pixels(path: Path) -> str:
        with Image.open(path) as image:
            return hash_json(image.mode, image.size, sha256(image.tobytes()).hexdigest())

    return _compute_cached(paths, root / "pixel-digests.json", hash_pixels)


def find_range_dependent_images(paths: Iterable[Path], root: Path) -> set[Path]:
    """Return the `paths` for which `depends_on_value_range` holds. Results are cached in `root`."""
    cache_path = root / "value-ranges.json"
    results = _compute_cached(
        paths, cache_path, lambda path: "dependent" if depends_on_value_range(path) else ""
    )
    return {path for path, result in results.items() if result}
