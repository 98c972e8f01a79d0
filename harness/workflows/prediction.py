"""`harness predict`: maps, masks and overlays for a user's images."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from threading import Lock

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.catalog import validate_output_path
from harness.data.image_io import (
    APPLIED_ORIENTATION_KEY,
    InvalidFileError,
    Rgb,
    read_orientation,
    reserve_pixel_budget,
)
from harness.data.masks import Mask
from harness.data.native import read_image_file
from harness.data.sample import DataError, FileIssue
from harness.data.sources.matching import list_image_files, normalize_filename
from harness.errors import HarnessError
from harness.inference.counting import ScoredMap, resize_probability_map
from harness.metrics.confusion import Map
from harness.runner.rows import RowRequest
from harness.utils.concurrency import map_in_threads
from harness.utils.filesystem import write_atomically, write_text
from harness.utils.limits import MAX_PIXEL_VALUE
from harness.utils.logging import show_progress
from harness.workflows.prediction_source import PredictionSource, resolve_source

_INDEX_FILENAME = "harness-predictions.json"
_OUTPUT_SUFFIXES = {"maps": ".png", "masks": ".png", "overlays": ".jpg"}
_TINT, _OPACITY = (255, 160, 0), 0.45
_UINT16_MAX = 65535
_MAX_THREADS = 4  # bounds the memory: one image and its outputs per thread


@dataclass(frozen=True)
class PredictionRow:
    """The fields are public. `flagged` is the fraction of pixels above `threshold`; `peak` the maximum."""

    picture: str
    width: int
    height: int
    threshold: float
    flagged: float
    peak: float
    map: str
    mask: str
    overlay: str
    image_score: float  # from the image-level head, else the maximum before resizing


@dataclass(frozen=True)
class Predictions:
    source: PredictionSource
    threshold: float
    output_directory: Path
    rows: list[PredictionRow]
    issues: list[FileIssue]

    def raise_for_issues(self) -> None:
        if self.issues:
            note = (
                f"\nThe predictions for the other images are in {self.output_directory}" if self.rows else ""
            )
            raise HarnessError(f"{DataError(self.issues)}{note}")


def predict_images(
    request: RowRequest,
    input_paths: Sequence[Path],
    out: Path | None,
    threshold: float | None,
    device: str | None,
    max_value: int | None = None,
) -> Predictions:
    """Write a probability map, a mask and an overlay for each image file or directory in `input_paths`."""
    if max_value is not None and not 1 <= max_value <= MAX_PIXEL_VALUE:
        raise HarnessError(f"max_value must be from 1 to {MAX_PIXEL_VALUE}, not {max_value}")
    source = resolve_source(request)
    threshold = source.threshold if threshold is None else threshold
    if not 0 <= threshold <= 1:
        raise HarnessError(f"threshold must be from 0 to 1, not {threshold}")
    out = (out or RUNS / "predictions" / source.name).expanduser()
    validate_output_path(None, out)
    acquire_usage_lock(out)
    if not input_paths:
        raise HarnessError("no input paths; expected image files or directories")
    images, problems = _find_images(input_paths, out)
    predictions = Predictions(source, float(threshold), out, [], problems)
    if images:
        _predict_all(images, predictions, device, max_value)
    return predictions


def _predict_all(
    images: dict[Path, Path], predictions: Predictions, device_name: str | None, max_value: int | None
) -> None:
    from harness.inference.device import choose_device
    from harness.inference.predictor import Predictor, get_default_batch_size
    from harness.workflows.loading import use_seed

    source = predictions.source
    predictor = Predictor(source.load_detector(device_name), choose_device(device_name))
    batch_size = source.batch_size or get_default_batch_size(source.inference.size)
    lock = Lock()  # threads share the detector and the random generators

    def predict_file(path: Path, files: list[Path]) -> PredictionRow:
        image = read_image_file(path, max_value, with_jpeg=predictor.needs_jpeg)
        try:
            with lock, use_seed(source.seed, "scoring"):
                (output,) = predictor.predict_images([(path.name, image)], source.inference, batch_size)
        except HarnessError as error:
            raise InvalidFileError(path, str(error)) from error
        except Exception as error:
            raise InvalidFileError(path, f"the detector raised {type(error).__name__}: {error}") from error
        if np.isnan(output.probabilities.max()):
            raise InvalidFileError(path, f"the output of {source.detector} contains NaN")
        return _write_outputs(path, image.pixels, output, predictions.threshold, files)

    names = _assign_names(images, predictions.output_directory, source.key)

    def try_predict_file(path: Path) -> PredictionRow | FileIssue:
        files = _list_output_paths(predictions.output_directory, names[path])
        try:
            with reserve_pixel_budget(path):
                return predict_file(path, files)
        except InvalidFileError as error:
            for stale in files:
                stale.unlink(missing_ok=True)
            return FileIssue(str(path), error.reason)

    results = map_in_threads(try_predict_file, names, _MAX_THREADS)
    with show_progress(len(names)) as bar, closing(results):
        for result in results:
            if isinstance(result, PredictionRow):
                predictions.rows.append(result)
            else:
                predictions.issues.append(result)
            bar.advance()


def _write_outputs(
    path: Path, image: Rgb, output: ScoredMap, threshold: float, files: list[Path]
) -> PredictionRow:
    height, width = image.shape[:2]
    values = resize_probability_map(output.probabilities, (height, width))
    mask, peak = values > np.float32(threshold), float(values.max())
    metadata = PngInfo()
    if (tag := read_orientation(path)) != 1:  # so that scoring needs no setting to align the results
        metadata.add_text(APPLIED_ORIENTATION_KEY, str(tag))
    _save_image(_quantize_map(values, mask, threshold), files[0], compress_level=3, pnginfo=metadata)
    del values
    _save_image(mask.view(np.uint8) * np.uint8(255), files[1], pnginfo=metadata)
    _save_image(_draw_overlay(image, mask), files[2], quality=92, subsampling=0)
    image_score = float(output.probabilities.max()) if output.image_score is None else output.image_score
    flagged = np.count_nonzero(mask) / mask.size
    return PredictionRow(
        str(path),
        width,
        height,
        threshold,
        float(flagged),
        peak,
        str(files[0]),
        str(files[1]),
        str(files[2]),
        image_score,
    )


def _quantize_map(values: Map, mask: Mask, threshold: float) -> NDArray[np.uint16]:
    """Quantize `values`, overwriting them. No pixel is rounded across `threshold`, so `mask` is preserved."""
    values *= _UINT16_MAX
    levels = np.rint(values, out=values).astype(np.uint16)
    probabilities = np.arange(_UINT16_MAX + 1, dtype=np.float32) / _UINT16_MAX
    cutoff = int(np.count_nonzero(probabilities <= np.float32(threshold)))
    np.maximum(levels, min(cutoff, _UINT16_MAX), out=levels, where=mask)
    np.minimum(levels, cutoff - 1, out=levels, where=~mask)
    return levels


def _draw_overlay(image: Rgb, mask: Mask) -> Rgb:
    """Tint the region of `mask`, and outline it in black and white."""
    canvas, region = np.array(image, order="C"), mask.view(np.uint8)
    blend = np.c_[np.eye(3) * (1 - _OPACITY), np.multiply(_TINT, _OPACITY)]
    cv2.copyTo(cv2.transform(canvas, blend), region, canvas)
    outlines, _ = cv2.findContours(region, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    thickness = max(1, round(max(mask.shape) / 700))
    if min(mask.shape) >= 128:  # two lines would obscure a small image
        cv2.drawContours(canvas, outlines, -1, (0, 0, 0), 3 * thickness - 1)
    cv2.drawContours(canvas, outlines, -1, (255, 255, 255), thickness)
    return canvas


def _save_image(pixels: NDArray[np.uint8 | np.uint16], path: Path, **options: int | PngInfo) -> None:
    with write_atomically(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, None, **options)


def _find_images(input_paths: Sequence[Path], out: Path) -> tuple[dict[Path, Path], list[FileIssue]]:
    """Map each distinct image to its path relative to its input directory. Skip earlier predictions."""
    images: dict[Path, tuple[Path, Path]] = {}
    problems = []
    for path in map(Path.expanduser, input_paths):
        if (output_root := _find_output_root(path)) == out.resolve():
            problems.append(
                FileIssue(str(path), "is in this command's output directory; choose another --out")
            )
        elif path.is_dir():
            files = [
                file for file in list_image_files(path) if _find_output_root(file) in (None, output_root)
            ]
            for file in files:
                images.setdefault(file.resolve(), (file, file.relative_to(path)))
            if not files:
                problems.append(FileIssue(str(path), "contains no image"))
        elif path.exists():
            images.setdefault(path.resolve(), (path, Path(path.name)))
        else:
            problems.append(FileIssue(str(path), "does not exist"))
    return dict(images.values()), problems


def _find_output_root(path: Path) -> Path | None:
    """Return the output directory whose maps, masks or overlays contain `path`."""
    resolved = path.resolve()
    roots = (parent.parent for parent in (resolved, *resolved.parents) if parent.name in _OUTPUT_SUFFIXES)
    return next((root for root in roots if (root / _INDEX_FILENAME).exists()), None)


def _list_output_paths(out: Path, name: str) -> list[Path]:
    return [out / kind / f"{name}{suffix}" for kind, suffix in _OUTPUT_SUFFIXES.items()]


def _assign_names(images: Mapping[Path, Path], out: Path, job_key: str) -> dict[Path, str]:
    """Assign each image a unique output name, and store it in the index for later calls."""
    sources = {path: Path(os.path.relpath(path.resolve(), out.resolve())).as_posix() for path in images}
    names = _reconcile_index(out, job_key, set(sources.values()))
    used_names = {normalize_filename(name) for name in names.values()}
    stems = {path: images[path].with_suffix("").as_posix() for path in images if sources[path] not in names}
    stem_counts = Counter(map(normalize_filename, stems.values()))
    for path, stem in stems.items():
        names[sources[path]] = name = next(
            name
            for name in _generate_names(
                stem, path.suffix, is_unique=stem_counts[normalize_filename(stem)] == 1
            )
            if normalize_filename(name) not in used_names
            and (name == stem or normalize_filename(name) not in stem_counts)
            and not any(map(os.path.lexists, _list_output_paths(out, name)))
        )
        used_names.add(normalize_filename(name))
    write_text(out / _INDEX_FILENAME, json.dumps({"job": job_key, "names": names}, indent=2) + "\n")
    return {path: names[source] for path, source in sources.items()}


def _generate_names(stem: str, suffix: str, *, is_unique: bool) -> Iterator[str]:
    if is_unique:
        yield stem
    suffixed = f"{stem}-{suffix[1:]}".rstrip("-")
    yield suffixed
    yield from (f"{suffixed}-{number}" for number in count(2))


def _reconcile_index(out: Path, job_key: str, sources: set[str]) -> dict[str, str]:
    """Return the stored output names. Delete another job's outputs if `sources` replaces them all."""
    if out.exists() and not out.is_dir():
        raise HarnessError(f"--out {out} is a file; expected a directory")
    if not (out / _INDEX_FILENAME).exists():
        for path in (out / kind for kind in _OUTPUT_SUFFIXES):
            if path.is_file() or any(path.glob("*")):
                raise HarnessError(f"{path} exists, and `predict` did not write it; choose another --out")
        return {}
    try:
        index = json.loads((out / _INDEX_FILENAME).read_bytes())
        names, stored_key = dict(index["names"]), index["job"]
    except (ValueError, KeyError, TypeError) as error:
        raise HarnessError(f"{out / _INDEX_FILENAME} is corrupt; choose another --out") from error
    if stored_key != job_key:
        other_names = [name for source, name in names.items() if source not in sources]
        if any(path.exists() for name in other_names for path in _list_output_paths(out, name)):
            raise HarnessError(f"{out} has predictions of another job, {stored_key}; choose another --out")
        for path in (path for name in names.values() for path in _list_output_paths(out, name)):
            if path.resolve().is_relative_to(out.resolve()):
                path.unlink(missing_ok=True)
    return names
