"""The transforms that mapping entries of `train.augment` name. Each maps a `LazyImage` to another."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from harness.config.augmentation import FLIPS
from harness.config.transforms import TRANSFORM_KINDS, CustomTransformConfig, TransformConfig
from harness.data.custom_transforms import apply_custom_transform
from harness.data.geometry import Shape
from harness.data.image_io import Rgb
from harness.data.jpeg import JpegData, read_jpeg_data
from harness.data.lazy_image import PADDING, LazyImage, Patch, Window
from harness.data.regions import copy_move_region, draw_region, inpaint_region, splice_region
from harness.data.transforms import ATTACKS, add_gaussian_noise, decode_jpeg, draw_level, encode_jpeg

_MCU_SIZE = 16  # JPEG's minimum coded unit with 4:2:0 chroma subsampling
_LUMA_WEIGHTS = np.array([[0.299, 0.587, 0.114]] * 3)
_TURN_FLIPS = [(), ("transpose", "vflip"), ("hflip", "vflip"), ("transpose", "hflip")]  # counter-clockwise


def apply_transforms(
    image: LazyImage,
    entries: Sequence[TransformConfig | CustomTransformConfig],
    rng: Generator,
    draw_donor: Callable[[], LazyImage],
) -> LazyImage:
    """Apply `entries` in order, each with its probability. `draw_donor` returns an image to splice from."""
    for entry in entries:
        if rng.random() >= entry.p:
            continue
        if isinstance(entry, CustomTransformConfig):
            image = LazyImage.from_arrays(*apply_custom_transform(entry, *image.read_all(), rng))
        else:
            image = _apply_transform(image, entry, rng, draw_donor)
    return image


def _apply_transform(
    image: LazyImage, entry: TransformConfig, rng: Generator, draw_donor: Callable[[], LazyImage]
) -> LazyImage:
    if entry.name in FLIPS:
        return flip_image(image, entry.name)
    levels = TRANSFORM_KINDS[entry.name].levels
    assert levels and entry.range
    draw = partial(draw_level, entry.range[0], entry.range[-1], levels.stride, rng)
    if entry.shape:
        height, width = (max(round(side * draw()), 1) for side in image.shape)
        donor = draw_donor() if entry.name == "splicing" else image
        shape = min(height, donor.shape[0]), min(width, donor.shape[1])
        region = draw_region(shape, entry.shape == "irregular", rng)
    match entry.name:
        case "scale":
            return _scale_image(image, draw())
        case "quarter-turns":
            for name in _TURN_FLIPS[int(draw())]:
                image = flip_image(image, name)
            return image
        case "rotation":
            return _rotate_image(image, draw())
        case "brightness-contrast":
            return _adjust_levels(image, 1 + draw(), 255 * draw())
        case "brightness":
            return _adjust_levels(image, 1, 255 * draw())
        case "contrast":
            return _adjust_levels(image, 1 + draw(), 0)
        case "colour":
            return _adjust_levels(image, np.array([1 + draw() for _ in range(3)]), 0)
        case "saturation":
            return _mix_channels(image, _LUMA_WEIGHTS + (1 + draw()) * (np.eye(3) - _LUMA_WEIGHTS))
        case "hue":  # a rotation about the grey axis
            return _mix_channels(image, cv2.Rodrigues(np.full(3, np.radians(draw()) / np.sqrt(3)))[0])
        case "jpeg":
            return _compress_jpeg(image, draw())
        case "blur":
            kernel_size = int(draw())
            return image.map_pixels(
                lambda pixels: ATTACKS["blur"](pixels, kernel_size, rng), kernel_size // 2
            )
        case "noise-variance":
            return image.map_pixels(partial(add_gaussian_noise, deviation=np.sqrt(draw()), rng=rng))
        case "copy-move":
            return copy_move_region(image, region, rng, marks_source=entry.mark == "both")
        case "splicing":
            return splice_region(image, donor, region, rng)
        case "inpainting":
            method = (
                rng.choice(["telea", "navier-stokes"]) if entry.inpainter == "either" else entry.inpainter
            )
            return inpaint_region(image, region, str(method), rng)
    pixels, labels = image.read_all()  # `webp` and `noise` depend on the whole image
    return LazyImage.from_arrays(ATTACKS[entry.name](pixels, draw(), rng), labels)


def flip_image(image: LazyImage, name: str) -> LazyImage:
    """Apply `hflip`, `vflip` or `transpose`."""
    height, width = image.shape

    def read(window: Window) -> Patch:
        top, left, bottom, right = window
        flip: Callable[[Any], Any]
        if name == "hflip":
            source, flip = Window(top, width - right, bottom, width - left), partial(cv2.flip, flipCode=1)
        elif name == "vflip":
            source, flip = Window(height - bottom, left, height - top, right), partial(cv2.flip, flipCode=0)
        else:
            source, flip = Window(left, top, right, bottom), cv2.transpose
        pixels, labels = image.read(source)
        return np.asarray(flip(pixels), np.uint8), np.asarray(flip(labels), np.uint8)

    return LazyImage((width, height) if name == "transpose" else image.shape, read)


def _scale_image(image: LazyImage, factor: float) -> LazyImage:
    height, width = (max(round(side * factor), 1) for side in image.shape)
    if (height, width) == image.shape:
        return image
    y_step, x_step = image.shape[0] / height, image.shape[1] / width
    to_source = np.array([[x_step, 0, (x_step - 1) / 2], [0, y_step, (y_step - 1) / 2]])
    warped = _warp_image(image, (height, width), to_source, cv2.BORDER_REPLICATE)

    def read(window: Window) -> Patch:
        if window != warped.bounds:
            return warped.read(window)
        pixels, labels = image.read_all()  # the same mapping, but faster
        return (
            np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)),
            np.asarray(cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)),
        )

    return LazyImage(warped.shape, read)


def _rotate_image(image: LazyImage, degrees: float) -> LazyImage:
    """Rotate counter-clockwise about the centre. The shape is kept, and the corners become padding."""
    centre = (image.shape[1] - 1) / 2, (image.shape[0] - 1) / 2
    to_source = cv2.getRotationMatrix2D(centre, -degrees, 1)
    return _warp_image(image, image.shape, to_source, cv2.BORDER_CONSTANT) if degrees else image


def _warp_image(image: LazyImage, shape: Shape, to_source: NDArray[Any], border: int) -> LazyImage:
    """Resample bilinearly. The affine matrix `to_source` maps an output (x, y) to its input."""

    def read(window: Window) -> Patch:
        corners = np.array([(x, y, 1) for y in window[::2] for x in window[1::2]]) @ to_source.T
        last = np.array(image.shape[::-1]) - 1
        start = np.clip(corners.min(axis=0) - 1, 0, last).astype(int)
        stop = np.clip(corners.max(axis=0) + 2, 0, last).astype(int) + 1
        pixels, labels = image.read(Window(*start[::-1].tolist(), *stop[::-1].tolist()))
        matrix = np.column_stack([to_source[:, :2], corners[0] - start])

        def warp(array: NDArray[np.uint8], interpolation: int, fill: int) -> NDArray[np.uint8]:
            flags, size = interpolation | cv2.WARP_INVERSE_MAP, window.shape[::-1]
            return np.asarray(cv2.warpAffine(array, matrix, size, None, flags, border, (fill,) * 3))

        return warp(pixels, cv2.INTER_LINEAR, 0), warp(labels, cv2.INTER_NEAREST, PADDING)

    return LazyImage(shape, read)


def _adjust_levels(image: LazyImage, gain: float | NDArray[np.float64], offset: float) -> LazyImage:
    """Compute `gain` × value + `offset`, with one gain or one for each channel."""
    table = np.rint(np.arange(256)[:, None, None] * gain + offset).clip(0, 255).astype(np.uint8)
    return image.map_pixels(lambda pixels: cv2.LUT(pixels, table))


def _mix_channels(image: LazyImage, matrix: NDArray[Any]) -> LazyImage:
    return image.map_pixels(lambda pixels: cv2.transform(pixels, matrix))


def _compress_jpeg(image: LazyImage, quality: float) -> LazyImage:
    """Encode only the units of a window and their neighbours, from which the decoder interpolates chroma."""

    @cache
    def compress(window: Window) -> tuple[Window, bytes, Rgb, NDArray[np.uint8]]:
        start = (edge // _MCU_SIZE * _MCU_SIZE for edge in window[:2])
        stop = (-(-edge // _MCU_SIZE) * _MCU_SIZE for edge in window[2:])
        extent = Window(*start, *stop).expand(_MCU_SIZE, image.bounds)
        pixels, labels = image.read(extent)
        stream = encode_jpeg(pixels, quality)
        return extent, stream, decode_jpeg(stream), labels

    def read(window: Window) -> Patch:
        extent, _, pixels, labels = compress(window)
        return window.select(pixels, extent), window.select(labels, extent)

    def read_jpeg(window: Window) -> JpegData:
        extent, stream, pixels, _ = compress(window)
        return read_jpeg_data(pixels, stream).crop(
            window.top - extent.top, window.left - extent.left, *window.shape
        )

    return LazyImage(image.shape, read, read_jpeg)
