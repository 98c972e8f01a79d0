"""Align a map with its mask: crop the padding, apply the EXIF orientation, then resize."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from harness.config.data import Orientation
from harness.data.image_io import read_orientation
from harness.data.mask_io import align_to_image
from harness.data.masks import Mask
from harness.inference.counting import resize_probability_map
from harness.metrics.confusion import FIXED_THRESHOLD, Map
from harness.workflows.scoring.map_io import InvalidMapError

Shape = tuple[int, ...]  # (height, width)

_ORIENTATION_SETTING = "--map-orientation {0}"
_TRANSPOSING_TAGS = (5, 6, 7, 8)
_MAX_MEAN_F1_GAIN = 0.1


@dataclass(frozen=True)
class PaddingEvidence:
    """How one map fits one candidate crop. `f1_gain` is None for an authentic image.

    `has_edge` is true if most of the crop's last row and column differ from the constant outside it.
    A sparse map is constant outside many crops, but has no such edge.
    """

    f1_gain: float | None
    is_constant_outside: bool
    is_constant_inside: bool
    has_edge: bool


@dataclass(frozen=True)
class Geometry:
    """How maps relate to their images. The flags are the options of the same names.

    A map of `protocol_size`×`protocol_size` is a resized image, whatever that image's aspect ratio.
    """

    resize: bool = False
    stretch: bool = False
    padded: bool = False
    enlarged: bool = False
    map_orientation: Orientation | None = None
    protocol_size: int | None = None

    def align_map(
        self, probabilities: Map, image_shape: Shape, mask: Mask, paths: tuple[Path, Path] | None
    ) -> Map:
        """Return the part of `probabilities` that covers the image, oriented as viewers display the image.

        `paths` are the files of the map and of the image, which hold the EXIF orientations.
        """
        if paths is None or self._matches_as_displayed(probabilities, image_shape, mask, paths):
            self._check_shape(probabilities.shape, image_shape)
            return self.crop_padding(probabilities, image_shape)
        is_transposed = len({read_orientation(path) in _TRANSPOSING_TAGS for path in paths}) == 2
        stored_shape = image_shape[::-1] if is_transposed else image_shape
        self._check_shape(probabilities.shape, stored_shape)
        return align_to_image(self.crop_padding(probabilities, stored_shape), *paths, image_shape, "stored")

    def _matches_as_displayed(
        self, probabilities: Map, image_shape: Shape, mask: Mask, paths: tuple[Path, Path]
    ) -> bool:
        """Raise `InvalidFileError` if the map fits both the displayed and the stored pixels of its image."""
        has_image_size = sorted(probabilities.shape) == sorted(image_shape)
        if self.padded and not has_image_size and read_orientation(paths[0]) != 1:
            raise InvalidMapError(
                "has an EXIF rotation, so the side of its padding is unknown; remove the tag"
            )
        is_transposed = np.ediff1d(probabilities.shape) * np.ediff1d(image_shape) < 0
        if not (self.map_orientation or self.padded or is_transposed or mask.any()):
            return True  # no score of an authentic image depends on the orientation
        # The shape of a fixed canvas is no evidence, so let both orientations fit, as with a square image.
        is_canvas = (self.padded or self.stretch) and not has_image_size
        shape = (1, 1) if is_canvas else image_shape
        aligned = align_to_image(probabilities, *paths, shape, self.map_orientation, _ORIENTATION_SETTING)
        return aligned is probabilities  # any other result is in the stored pixels' alignment

    def _check_shape(self, map_shape: Shape, image_shape: Shape) -> None:
        """Raise `InvalidMapError` unless the options determine how `map_shape` covers `image_shape`."""
        if map_shape == image_shape or map_shape == (self.protocol_size, self.protocol_size):
            return
        sizes = f"is {map_shape[1]}×{map_shape[0]}, but its mask is {image_shape[1]}×{image_shape[0]}"
        if map_shape == image_shape[::-1]:
            raise InvalidMapError(f"{sizes}: it is on its side; rotate it to the orientation of its image")
        if self.padded or self.stretch:
            return
        if not has_same_aspect_ratio(map_shape, image_shape):
            raise InvalidMapError(
                f"{sizes}, another aspect ratio; add --padded if the tool padded the image at the bottom "
                "and right, or --stretch if it resized the image to this shape"
            )
        if not self.resize:
            raise InvalidMapError(
                f"{sizes}; add --resize if the tool resized the image, or --padded if it padded the image "
                "at the bottom and right"
            )

    def crop_padding(self, probabilities: Map, image_shape: Shape) -> Map:
        """Return the part of `probabilities` that covers the image."""
        if not self.padded:
            return probabilities
        scale = min(np.divide(probabilities.shape, image_shape))
        scale = scale if self.enlarged else min(scale, 1)
        height, width = (max(1, round(length * scale)) for length in image_shape)
        return probabilities[:height, :width]

    def measure_padding_evidence(
        self, probabilities: Map, content: Map, image_shape: Shape, mask: Mask
    ) -> dict[str, PaddingEvidence]:
        """Return the evidence for each padding option that would not crop the map to `content`.

        A square image's padded map has the shape of a resized one, so only its content shows the padding.
        """
        evidence: dict[str, PaddingEvidence] = {}
        is_rotated = not np.may_share_memory(probabilities, content)
        if self.stretch or self.enlarged or is_rotated or probabilities.shape == image_shape:
            return evidence
        tried_shapes = {probabilities.shape, content.shape}
        for options, geometry in _PADDING_OPTIONS.items():
            cropped = geometry.crop_padding(probabilities, image_shape)
            if cropped.shape in tried_shapes:
                continue
            tried_shapes.add(cropped.shape)
            f1_gain = _compute_f1(cropped, mask) - _compute_f1(content, mask) if mask.any() else None
            evidence[options] = _measure_crop(probabilities, cropped, f1_gain)
        return evidence


_PADDING_OPTIONS = {
    "--padded": Geometry(padded=True),
    "--padded --enlarged": Geometry(padded=True, enlarged=True),
}


def _measure_crop(probabilities: Map, cropped: Map, f1_gain: float | None) -> PaddingEvidence:
    height, width = cropped.shape
    fill_value = probabilities[-1, -1]
    sides = [(probabilities[height:], cropped[-1]), (probabilities[:, width:], cropped[:, -1])]
    is_constant_outside = all((padding == fill_value).all() for padding, _ in sides)
    has_edge = all(np.mean(edge != fill_value) > 0.5 for padding, edge in sides if padding.size)
    is_binary = np.isin(probabilities, (0, 1)).all()
    is_constant_inside = bool((cropped == fill_value).all())
    return PaddingEvidence(f1_gain, is_constant_outside, is_constant_inside, has_edge and not is_binary)


def describe_padding(evidence_by_map: Sequence[dict[str, PaddingEvidence]]) -> str | None:
    """Name the padding options that the maps fit, if there are any.

    The gains come from the ground truth, so they must never select a geometry.
    """
    evidence_by_options = {
        options: [map_evidence[options] for map_evidence in evidence_by_map if options in map_evidence]
        for options in _PADDING_OPTIONS
    }
    mean_gains = {
        options: fmean([crop.f1_gain for crop in crops if crop.f1_gain is not None] or [0])
        for options, crops in evidence_by_options.items()
    }
    options = max(mean_gains, key=mean_gains.__getitem__)
    if mean_gains[options] > _MAX_MEAN_F1_GAIN:
        return f"{options} would raise their mean F1 by {mean_gains[options]:.2f}"
    for options, crops in evidence_by_options.items():
        if mean_gains[options] >= -_MAX_MEAN_F1_GAIN and _has_constant_padding(crops):
            return f"{options} would crop a region that is constant in every map"
    return None


def _has_constant_padding(crops: list[PaddingEvidence]) -> bool:
    """Whether all maps are constant outside the crop, and most non-uniform ones have an edge."""
    edges = [crop.has_edge for crop in crops if not crop.is_constant_inside]
    return all(crop.is_constant_outside for crop in crops) and fmean(edges or [0]) > 0.5


def has_same_aspect_ratio(shape: Shape, reference_shape: Shape) -> bool:
    """Return whether one scale factor takes `reference_shape` to `shape`, up to rounding."""
    (height, width), (reference_height, reference_width) = shape, reference_shape
    return abs(height * reference_width - width * reference_height) < reference_height + reference_width


def resize_map(probabilities: Map, shape: Shape) -> Map:
    """Resize with the antialiased bilinear filter that images get."""
    return (
        probabilities
        if probabilities.shape == shape
        else resize_probability_map(probabilities, (shape[0], shape[1]))
    )


def _compute_f1(probabilities: Map, mask: Mask) -> float:
    flagged = resize_map(probabilities, mask.shape) > FIXED_THRESHOLD
    return float(2 * np.count_nonzero(flagged & mask) / (np.count_nonzero(flagged) + np.count_nonzero(mask)))
