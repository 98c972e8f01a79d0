"""Upper limits on inputs and settings, checked before the work starts."""

MAX_PIXELS = 200_000_000  # in an image, a mask or a map
MAX_IMAGE_SIDE = 65_535  # as in JPEG
MAX_PIXEL_VALUE = 2**32 - 1  # for the setting max_value
MAX_FILES = 5_000_000  # under a directory, and lines in a list or a table
MAX_TEXT_BYTES = 1_000_000_000  # in a list or a table
MAX_GENERATED_IMAGES = 2_000_000
MAX_EPOCHS = 1_000_000
MAX_BATCH_SIZE = 65_536
MAX_SEED = 2**64 - 1
MAX_SEED_COUNT = 1_000
MAX_STAGES = 200
MAX_JOBS = 100_000
PIXEL_LIMIT_MESSAGE = (
    f"past the limit of {MAX_PIXELS // 10**6} megapixels and {MAX_IMAGE_SIDE:,} pixels a side; "
    "crop it or scale it down"
)


def get_size_error(width: int, height: int) -> str | None:
    """Return an error message if an image of `width`×`height` exceeds the limits, else None."""
    if width * height <= MAX_PIXELS and max(width, height) <= MAX_IMAGE_SIDE:
        return None
    return f"is {width}×{height}, {PIXEL_LIMIT_MESSAGE}"
