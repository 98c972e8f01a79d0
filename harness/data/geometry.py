"""The geometry of `pad`, which training and inference share."""

from harness.data.image_io import Rgb

Shape = tuple[int, int]


def compute_fitted_shape(shape: tuple[int, ...], size: int) -> Shape:
    """Return the height and width of `shape`, shrunk only if the longer of them exceeds `size`."""
    height, width = shape[:2]
    factor = min(size / max(height, width), 1)
    return max(round(height * factor), 1), max(round(width * factor), 1)


def fit_image(image: Rgb, size: int) -> Rgb:
    """Return `image` at its fitted shape, not yet padded. Shrinking averages the pixels of each area."""
    import cv2

    height, width = compute_fitted_shape(image.shape, size)
    if (height, width) == image.shape[:2]:
        return image
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).view(image.dtype)
