"""Post-processing attacks: compression, blur, noise and rescaling."""

import io
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image

from harness.config.augmentation import ATTACK_KINDS, parse_attack
from harness.data.image_io import Rgb
from harness.utils.limits import get_size_error


def apply_attack(image: Rgb, attack: str, rng: Generator) -> Rgb:
    """Apply each step of `attack`, such as 'blur 3 + jpeg 90', to `image`. Rescaling changes its size."""
    return apply_attack_with_stream(image, attack, rng)[0]


def apply_attack_with_stream(image: Rgb, attack: str, rng: Generator) -> tuple[Rgb, bytes | None]:
    """Apply `attack`, and also return the stream of its last step if that is JPEG compression."""
    stream = None
    for step in parse_attack(attack):
        level = draw_level(step.low, step.high, ATTACK_KINDS[step.name].stride, rng)
        stream = encode_jpeg(image, level) if step.name == "jpeg" else None
        image = decode_jpeg(stream) if stream else ATTACKS[step.name](image, level, rng)
    return image, stream


def apply_random_attacks(
    read_pixels: Callable[[], Rgb], attacks: Sequence[str], rng: Generator
) -> tuple[Rgb, bytes | None] | None:
    """Apply each of `attacks` with probability 0.5, and restore the size. Return None if none was drawn."""
    result = None
    for attack in attacks:
        if rng.random() < 0.5:
            image = result[0] if result else read_pixels()
            result = apply_attack_with_stream(image, attack, rng)
            if result[0].shape != image.shape:
                result = _resample_image(result[0], *image.shape[:2]), None
    return result


def draw_level(low: float, high: float, stride: int | None, rng: Generator) -> float:
    if low == high:
        return low
    if stride:
        return int(rng.choice(np.arange(low, high + 1, stride)))
    return rng.uniform(low, high)


def encode_jpeg(image: Rgb, quality: float) -> bytes:
    """Use OpenCV, which gives the same pixels as Pillow but releases the GIL while encoding."""
    import cv2

    settings = [cv2.IMWRITE_JPEG_QUALITY, int(quality)]
    is_encoded, encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), settings)
    if not is_encoded:
        raise ValueError(f"cannot encode {image.shape[1]}×{image.shape[0]} pixels as JPEG")
    return encoded.tobytes()


def decode_jpeg(stream: bytes) -> Rgb:
    import cv2

    decoded = np.asarray(cv2.imdecode(np.frombuffer(stream, np.uint8), cv2.IMREAD_COLOR))
    return cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB).view(np.uint8)


def _compress_webp(image: Rgb, quality: float, rng: Generator) -> Rgb:
    Image.fromarray(image).save(file := io.BytesIO(), "WEBP", quality=int(quality))
    return np.asarray(Image.open(file))


def _apply_blur(image: Rgb, kernel_size: float, rng: Generator) -> Rgb:
    import cv2

    return np.asarray(cv2.GaussianBlur(np.ascontiguousarray(image), (int(kernel_size), int(kernel_size)), 0))


def _add_noise(image: Rgb, snr: float, rng: Generator) -> Rgb:
    power = np.dot(np.bincount(image.ravel(), minlength=256), np.arange(256) ** 2) / image.size
    return add_gaussian_noise(image, np.sqrt(power / 10 ** (snr / 10)), rng)


def add_gaussian_noise(image: Rgb, deviation: float, rng: Generator) -> Rgb:
    values = rng.standard_normal(image.shape, np.float32)
    values *= deviation
    values += image
    return np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)


def _rescale_image(image: Rgb, factor: float, rng: Generator) -> Rgb:
    height, width = (max(1, round(side * factor)) for side in image.shape[:2])
    if reason := get_size_error(width, height):
        raise ValueError(f"the result {reason}")
    return _resample_image(image, height, width)


def _resample_image(image: Rgb, height: int, width: int) -> Rgb:
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


# All but `jpeg`, which also has a stream.
ATTACKS: dict[str, Callable[[Rgb, float, Generator], Rgb]] = {
    "webp": _compress_webp,
    "blur": _apply_blur,
    "noise": _add_noise,
    "rescale": _rescale_image,
}
