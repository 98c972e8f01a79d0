"""Turn a sample at its native resolution into one row of a batch: augment, then resize, crop or pad."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from harness.config.training import Preprocess
from harness.config.transforms import CustomTransformConfig, TransformConfig
from harness.data.augmentations import apply_transforms, flip_image
from harness.data.geometry import Shape, compute_fitted_shape, fit_image
from harness.data.image_io import Rgb, resize_image
from harness.data.jpeg import BLOCK_SIZE, JpegData, read_jpeg_data
from harness.data.lazy_image import FORGED, PADDING, Labels, LazyImage, Window
from harness.data.masks import resize_mask
from harness.data.native import read_native_sample
from harness.data.regions import draw_window
from harness.data.subset import Subset
from harness.data.transforms import apply_random_attacks


class SampleAugmentation(NamedTuple):
    """How one position of an epoch is augmented. `rng` draws for `transforms` and for the crop.

    `attacks` and `flips` are the string entries; `flips` has only those that were drawn.
    """

    transforms: Sequence[TransformConfig | CustomTransformConfig]
    rng: Generator
    attacks: Sequence[str]
    attack_seed: list[int]
    flips: Sequence[str]


@dataclass(frozen=True)
class Preprocessor:
    subset: Subset
    mode: Preprocess
    size: int
    with_jpeg: bool
    antialias: bool = True

    @property
    def is_cached(self) -> bool:
        """Whether the cache of resized images holds the results for samples without transforms."""
        is_default = self.mode == "resize" and self.antialias
        return is_default and self.subset.is_decoded and self.size == self.subset.image_size

    def write_sample(
        self, index: int, augmentation: SampleAugmentation | None, pixel_row: Rgb, label_row: Labels
    ) -> JpegData | None:
        """Fill the `size`×`size` arrays `pixel_row` and `label_row`. Return the JPEG data, if `with_jpeg`."""
        image = self._read_sample(index)
        if augmentation:
            rng = augmentation.rng
            image = apply_transforms(
                image, augmentation.transforms, rng, lambda: self._draw_donor(index, rng)
            )
        if self.mode == "crop":
            image = self._crop_image(image, augmentation.rng if augmentation else None)
        elif self.mode == "pad":
            image = self._fit_image(image)
        else:
            image = self._resize_image(image, is_transformed=bool(augmentation and augmentation.transforms))
        if augmentation:  # before padding, which stays black and at the bottom and right
            image = self._apply_string_entries(image, augmentation)
        pixels, labels = image.read_all()
        height, width = image.shape
        for row, values, fill in ((pixel_row, pixels, 0), (label_row, labels, PADDING)):
            row[:height, :width], row[height:], row[:height, width:] = values, fill, fill
        if not self.with_jpeg:
            return None
        has_stream = image.read_jpeg and self.mode != "resize"  # as in the cache of resized images
        jpeg = (
            image.read_jpeg(image.bounds) if image.read_jpeg and has_stream else read_jpeg_data(pixels, None)
        )
        return jpeg.crop(0, 0, self.size, self.size)

    def _read_sample(self, index: int) -> LazyImage:
        image, mask = read_native_sample(self.subset.samples[index], with_jpeg=self.with_jpeg)
        return LazyImage.from_arrays(image.pixels, mask.view(np.uint8), image.jpeg)

    def _draw_donor(self, index: int, rng: Generator) -> LazyImage:
        """Draw another sample of the subset, if it has one."""
        return self._read_sample((index + int(rng.integers(1, max(len(self.subset), 2)))) % len(self.subset))

    def _crop_image(self, image: LazyImage, rng: Generator | None) -> LazyImage:
        """Take a random window, or the central one without `rng`."""
        shape = min(image.shape[0], self.size), min(image.shape[1], self.size)
        stride = BLOCK_SIZE if self.with_jpeg else 1
        top, left = ((image.shape[axis] - shape[axis]) // 2 // stride * stride for axis in (0, 1))
        centre = Window.from_shape(shape, top, left)
        window = draw_window(shape, image.shape, rng, stride) if rng else centre
        pixels, labels = image.read(window)
        if labels[0, 0] == PADDING and labels.min() == PADDING:  # a corner that a rotation left empty
            pixels, labels = image.read(window := centre)
        read_jpeg = image.read_jpeg
        return LazyImage(
            shape,
            LazyImage.from_arrays(pixels, labels).read,
            (lambda part: read_jpeg(part.translate(window.top, window.left))) if read_jpeg else None,
        )

    def _fit_image(self, image: LazyImage) -> LazyImage:
        if (shape := compute_fitted_shape(image.shape, self.size)) == image.shape:
            return image
        pixels, labels = image.read_all()
        return LazyImage.from_arrays(fit_image(pixels, self.size), _resize_labels(labels, shape))

    def _resize_image(self, image: LazyImage, *, is_transformed: bool) -> LazyImage:
        """Without transforms, the result equals the cache of resized images."""
        pixels, labels = image.read_all()
        if is_transformed:
            labels = _resize_labels(labels, (self.size, self.size))
        else:
            labels = np.ascontiguousarray(resize_mask(labels.view(bool), self.size), np.uint8)
        if image.shape != (self.size, self.size):
            pixels = resize_image(pixels, self.size, antialias=self.antialias)
        return LazyImage.from_arrays(pixels, labels)

    def _apply_string_entries(self, image: LazyImage, augmentation: SampleAugmentation) -> LazyImage:
        if augmentation.attacks:
            pixels, labels = image.read_all()
            rng = np.random.default_rng(augmentation.attack_seed)
            if attacked := apply_random_attacks(lambda: pixels, augmentation.attacks, rng):
                image = LazyImage.from_arrays(attacked[0], labels, attacked[1])
        for name in augmentation.flips:
            image = flip_image(image, name)
        return image


def _resize_labels(labels: Labels, shape: Shape) -> Labels:
    """Give a pixel the label that covers at least half of its area, to within a 255th."""
    if labels.shape == shape:
        return labels
    resized = np.zeros(shape, np.uint8)
    for label in range(FORGED, int(labels.max()) + 1):
        coverage = cv2.threshold(labels, label - 1, 255, cv2.THRESH_BINARY)[1]
        if (shape[0] > len(labels)) != (shape[1] > labels.shape[1]):  # OpenCV averages only if no side grows
            coverage = cv2.resize(coverage, (shape[1], len(labels)), interpolation=cv2.INTER_AREA)
        resized += cv2.resize(coverage, shape[::-1], interpolation=cv2.INTER_AREA) > 127
    return resized
