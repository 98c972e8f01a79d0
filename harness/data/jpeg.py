"""The quantized luminance DCT coefficients of an image, for detectors that analyze JPEG compression."""

import io
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from harness.data.image_io import Rgb, read_orientation
from harness.errors import HarnessError

BLOCK_SIZE = 8
_LIBJPEG_LOCK = Lock()  # jpeglib keeps process-wide state, and redirects stderr while it reads


@dataclass(frozen=True)
class JpegData:
    """`coefficients` has each 8×8 block where its pixels are, in natural order, as has `table`, (8, 8)."""

    coefficients: NDArray[np.int16]
    table: NDArray[np.uint16]

    def crop(self, top: int, left: int, height: int, width: int) -> "JpegData":
        """Return the blocks that cover a window which starts on the block grid, padded with zeros."""
        assert top % BLOCK_SIZE == left % BLOCK_SIZE == 0
        window = np.zeros((round_up_to_block(height), round_up_to_block(width)), np.int16)
        covered = self.coefficients[top : top + window.shape[0], left : left + window.shape[1]]
        window[: covered.shape[0], : covered.shape[1]] = covered
        return JpegData(window, self.table)


def round_up_to_block(length: int) -> int:
    return -(-length // BLOCK_SIZE) * BLOCK_SIZE


def import_jpeglib() -> ModuleType:
    try:
        import jpeglib
    except ModuleNotFoundError as error:
        raise HarnessError("JPEG coefficients need jpeglib: pip install 'forgery-harness[jpeg]'") from error
    module: ModuleType = jpeglib
    return module


def read_jpeg_stream(path: Path) -> bytes | None:
    """Return the bytes of the valid image `path`, if it is a JPEG whose luminance blocks lie on its pixels.

    That excludes EXIF rotation, RGB and CMYK components, and subsampled luminance.
    """
    with Image.open(path) as image:
        if not isinstance(image, JpegImageFile) or image.mode not in ("L", "RGB"):
            return None
        identifiers, horizontal_factors, vertical_factors, _ = zip(*image.layer, strict=True)
        # libjpeg's rule for the colour space
        has_transform = "jfif" in image.info or image.info.get(
            "adobe_transform", bytes(identifiers) != b"RGB"
        )
        is_subsampled = any(factors[0] < max(factors) for factors in (horizontal_factors, vertical_factors))
        if is_subsampled or (image.mode == "RGB" and not has_transform):
            return None
    return path.read_bytes() if read_orientation(path) == 1 else None


def read_jpeg_data(image: Rgb, encoded: bytes | None) -> JpegData:
    """Read the coefficients of `encoded`, the JPEG stream that decodes to `image`.

    Without a stream, `image` is encoded at quality 100 without chroma subsampling, as CAT-Net does.
    """
    if encoded is None:
        Image.fromarray(image).save(stream := io.BytesIO(), "JPEG", quality=100, subsampling=0)
        encoded = stream.getvalue()
    jpeglib = import_jpeglib()
    with TemporaryDirectory() as directory:  # jpeglib reads only from paths
        (path := Path(directory, "image.jpg")).write_bytes(encoded)
        with _LIBJPEG_LOCK:
            jpeg = jpeglib.read_dct(str(path))
            blocks, table = jpeg.Y, jpeg.get_component_qt(0)
    plane = blocks.transpose(0, 2, 1, 3).reshape(BLOCK_SIZE * len(blocks), -1)
    return JpegData(plane, np.array(table, np.uint16)).crop(0, 0, *image.shape[:2])
