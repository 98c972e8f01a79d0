"""Render forgery specs to PNG files, in parallel."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from time import monotonic

import numpy as np
from numpy.random import Generator
from PIL import Image

from harness.config.data import GeneratorConfig
from harness.data.image_io import (
    MAX_CONCURRENT_PIXELS,
    InvalidFileError,
    Rgb,
    read_image,
    read_pixel_count,
    resize_image,
)
from harness.data.masks import Mask
from harness.data.regions import OPENCV_INPAINTERS
from harness.data.sample import DataError, FileIssue
from harness.synthesis import inpainters
from harness.synthesis.inpainters import ONNX_INPAINTERS, InpaintFunction, erase_hole, read_filled_image
from harness.synthesis.manipulations import (
    draw_hole,
    draw_noisy_crop,
    draw_transform,
    inpaint_region,
    paste_region,
)
from harness.synthesis.source_images import ForgerySpec, SourceImage
from harness.utils.filesystem import find_corrupt_files, write_atomically
from harness.utils.logging import format_duration, logger

_PIXELS_PER_PROCESS = 100 * 256**2  # the minimum workload that justifies a worker process
_SECONDS_BETWEEN_REPORTS = 30
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"

_read_bundled = cache(read_image)


@dataclass(frozen=True)
class RenderTask:
    """The output paths of one forgery. `filled` is an external inpainter's image for its hole."""

    spec: ForgerySpec
    image: Path
    mask: Path
    filled: Path | None = None

    @property
    def done(self) -> bool:
        return self.image.exists() and self.mask.exists()


def delete_corrupt_files(files: Iterable[Path], cache_path: Path) -> None:
    """Delete the `files` that fail their PNG checksums, so that they are rendered again."""
    for path in find_corrupt_files(files, cache_path, is_valid_png):
        logger.info(f"{path} is corrupt; regenerating it")
        path.unlink(missing_ok=True)


def is_valid_png(path: Path) -> bool:
    data = path.read_bytes()
    try:
        Image.open(BytesIO(data), formats=["PNG"]).verify()
    except Exception:  # Pillow has many ways to fail on arbitrary bytes
        return False
    return data.endswith(_PNG_END)  # Pillow does not verify the IEND chunk


def load_inpainter(settings: GeneratorConfig) -> InpaintFunction:
    if network := ONNX_INPAINTERS.get(settings.inpainter):
        return network.load_session(settings.weights)
    if settings.inpainter == "exemplar":
        return inpainters.load_exemplar_inpainter()
    return OPENCV_INPAINTERS[settings.inpainter]


def render_tasks(
    tasks: list[RenderTask],
    settings: GeneratorConfig,
    size: int,
    *,
    log_prefix: str = "",
    workers: int = -1,
    blank: bool = False,
) -> int:
    """Render the unfinished `tasks` and return their count. With `blank`, leave holes unfilled."""
    if not (tasks := [task for task in tasks if not task.done]):
        return 0
    from joblib import Parallel, delayed, effective_n_jobs

    fill = erase_hole if blank or not any(task.spec.hole for task in tasks) else load_inpainter(settings)
    # Validate all photos first: removing a bad one changes the assignment of all later photos.
    files = {file for task in tasks for photo in task.spec.photos for file in photo.files}
    max_workers = min(
        effective_n_jobs(workers), max(1, MAX_CONCURRENT_PIXELS // max([1, *map(read_pixel_count, files)]))
    )
    _raise_issues(
        Parallel(max_workers, prefer="threads")(
            delayed(_catch_file_issue)(read_image, file, settings.max_value) for file in files
        )
    )
    if settings.inpainter in ONNX_INPAINTERS:  # threads share one copy of the weights
        pool = Parallel(max_workers, require="sharedmem", return_as="generator")
    else:
        processes = min(max_workers, 1 + len(tasks) * size**2 // _PIXELS_PER_PROCESS)
        pool = Parallel(processes if workers == -1 else max_workers, return_as="generator")
    start = last_report = monotonic()
    issues = []
    calls = (delayed(_catch_file_issue)(_write_forgery, task, settings, size, fill) for task in tasks)
    for issue in pool(calls):
        issues.append(issue)
        if monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
            last_report = monotonic()
            remaining = (last_report - start) * (len(tasks) / len(issues) - 1)
            logger.info(
                f"{log_prefix}generated {len(issues):,} of {len(tasks):,}, {format_duration(remaining)} left"
            )
    _raise_issues(issues)
    return len(tasks)


def render_forgery(
    spec: ForgerySpec, settings: GeneratorConfig, size: int, fill: InpaintFunction
) -> tuple[Rgb, Mask]:
    rng = np.random.default_rng([settings.seed, spec.index])
    crops = [
        _crop_center(photo, size, settings.max_value) if settings.photos else _crop_bundled(photo, size, rng)
        for photo in spec.photos
    ]
    host, donor = crops[0], crops[-1]
    if settings.simple:
        return inpaint_region(host, rng) if spec.kind == "inpainting" else paste_region(host, donor, rng)
    if spec.hole:
        mask = draw_hole(*spec.hole, size, rng)
        return np.where(mask[..., None], fill(erase_hole(host, mask), mask), host), mask
    is_copy_move = spec.kind == "copy-move"
    transform = draw_transform(size, settings.rotation, settings.scale, rng, same_image=is_copy_move)
    mark_source = is_copy_move and settings.mark == "both"
    mask = transform.source | transform.target if mark_source else transform.target
    return transform.apply_to(host, donor), mask


def _crop_center(photo: SourceImage, size: int, max_value: int | None) -> Rgb:
    """Return the largest central square, resampled only if its side differs from `size`."""
    pixels = read_image(photo.files[0], max_value)
    side = min(pixels.shape[:2])
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    return resize_image(pixels[top : top + side, left : left + side], size)


def _crop_bundled(photo: SourceImage, size: int, rng: Generator) -> Rgb:
    return draw_noisy_crop(_read_bundled(photo.files[rng.integers(len(photo.files))]), size, rng)


def _write_forgery(task: RenderTask, settings: GeneratorConfig, size: int, fill: InpaintFunction) -> None:
    image, mask = render_forgery(
        task.spec, settings, size, partial(read_filled_image, task.filled) if task.filled else fill
    )
    for path, pixels in ((task.image, image), (task.mask, mask.astype(np.uint8) * 255)):
        with write_atomically(path, fsync=False) as temporary_path:  # PNG checksums detect a partial write
            Image.fromarray(pixels).save(temporary_path)


def _catch_file_issue(function: Callable[..., object], *arguments: object) -> FileIssue | None:
    try:
        function(*arguments)
    except InvalidFileError as error:
        return FileIssue(str(error.path), error.reason)
    return None


def _raise_issues(issues: list[FileIssue | None]) -> None:
    if failures := [issue for issue in issues if issue]:
        raise DataError(failures)
