"""Write a markdown gallery of each test set's best and worst cases, from stored thumbnails and counts."""

import json
import shutil
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from math import ceil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from harness.artifacts.job_directory import THUMBNAIL_LEVELS, THUMBNAIL_SIZE, read_thumbnails
from harness.config.protocol import Protocol
from harness.data.subset import Subset
from harness.errors import HarnessError
from harness.metrics.confusion import Counts
from harness.metrics.scores import compute_image_f1, select_validation_threshold
from harness.reporting.tables import escape_markdown, format_code, format_table
from harness.utils.filesystem import make_slug, write_text
from harness.utils.hashing import hash_json
from harness.utils.locks import create_file_lock

GALLERY_VERSION = 1  # increment when the page or its images change, to invalidate existing galleries
CASE_COUNT = 3  # of best cases, and of worst cases
PAGE_NAME = "README.md"
_MANIFEST_NAME = ".drawn.json"
_MAX_COLUMNS = 6
_PADDING, _LINE_HEIGHT = 10, 15
_MAX_LABEL_LINES = 2
# Blue and orange ramps of increasing lightness, legible with color vision deficiency and in grayscale.
_NEGATIVE_RAMP = ((10, 14, 40), (48, 98, 176))
_POSITIVE_RAMP = ((236, 142, 24), (255, 244, 176))


@dataclass(frozen=True)
class PredictionFiles:
    """The stored outputs of one job on one test set."""

    label: str
    job_key: str
    test_counts: Path
    validation_counts: Path | None
    thumbnails: Path


@dataclass(frozen=True)
class GallerySection:
    """A test set, the predictions on it, and the labels of the rows that have none."""

    title: str
    samples: Subset
    predictions: list[PredictionFiles]
    absent_labels: list[str]


@dataclass(frozen=True)
class Tile:
    """RGB `pixels` of shape (H, W, 3), with their caption."""

    pixels: NDArray[np.uint8]
    label: str
    note: str = ""


def write_gallery(
    root: Path, name: str, title: str, protocol: Protocol, sections: Sequence[GallerySection]
) -> Path | None:
    """Write the gallery `root/name/` unless it is up to date, and return the path of its page.

    If no section has predictions, remove the gallery and return None.
    """
    if name in ("", "..") or Path(name).name != name:
        raise HarnessError(f"invalid gallery name '{name}': expected a file name with no directory")
    output_directory = root / name
    sections = [section for section in sections if section.predictions]
    blocks = [f"# Gallery: {escape_markdown(title)}", *_format_introduction(protocol)]
    root.mkdir(parents=True, exist_ok=True)
    with create_file_lock(root / f".{name}.lock"):
        input_hash = _hash_inputs(blocks, sections)
        if _is_up_to_date(output_directory, input_hash):
            return output_directory / PAGE_NAME
        if output_directory.exists():
            shutil.rmtree(output_directory)
        if not sections:
            return None
        output_directory.mkdir()
        for number, section in enumerate(sections, 1):
            blocks += _write_section(section, output_directory, f"{number}-{make_slug(section.title)}")
        write_text(output_directory / PAGE_NAME, "\n\n".join(blocks) + "\n")
        file_names = sorted(path.name for path in output_directory.iterdir())
        write_text(output_directory / _MANIFEST_NAME, json.dumps([input_hash, file_names]))
    return output_directory / PAGE_NAME


def _hash_inputs(header: list[str], sections: list[GallerySection]) -> str:
    """Include each file's size and mtime, because a job can be retrained under the same key."""
    inputs: list[object] = [GALLERY_VERSION, CASE_COUNT, header]
    for section in sections:
        inputs += [section.title, section.absent_labels, [cached.sample.name for cached in section.samples]]
        for files in section.predictions:
            inputs += [files.label, files.job_key]
            for path in filter(None, (files.test_counts, files.validation_counts, files.thumbnails)):
                inputs.append((path.name, (status := path.stat()).st_size, status.st_mtime_ns))
    return hash_json(inputs)


def _is_up_to_date(output_directory: Path, input_hash: str) -> bool:
    with suppress(FileNotFoundError, ValueError):
        stored_hash, file_names = json.loads((output_directory / _MANIFEST_NAME).read_bytes())
        return stored_hash == input_hash and all((output_directory / name).exists() for name in file_names)
    return False


def _format_introduction(protocol: Protocol) -> list[str]:
    size = f"{protocol.size}×{protocol.size}"
    resolution = (
        "its own resolution" if protocol.score.resolution == "original" else f"{size} if it is resized"
    )
    return [
        f"Each test set's {CASE_COUNT} best and {CASE_COUNT} worst forgeries, ranked by the mean over the "
        "detectors of the image's F1. Every detector is at its validation threshold, with its first seed "
        f"({protocol.seeds[0]}); without validation data, at 0.5. These are the extremes, not typical cases.",
        "In a map, **orange to pale yellow is flagged** and blue is not; the lighter, the higher the "
        "probability. In the truth, pale yellow is forged. Each image is shown square and under no attack. "
        f"Its F1 is taken at {resolution}.",
        "These pictures hold dataset images. Check the dataset's terms before you share them.",
    ]


def _write_section(section: GallerySection, output_directory: Path, prefix: str) -> Iterator[str]:
    """Save the section's images as `PREFIX-*.png`, and yield its markdown blocks."""
    validation_counts = [
        Counts.load(files.validation_counts) if files.validation_counts else None
        for files in section.predictions
    ]
    test_counts = [Counts.load(files.test_counts) for files in section.predictions]
    thresholds = list(map(select_validation_threshold, validation_counts))
    f1 = np.array(list(map(compute_image_f1, test_counts, validation_counts)))  # (detectors, images)
    forged = np.flatnonzero(test_counts[0].forged)
    ranking: list[int] = forged[np.argsort(-f1[:, forged].mean(axis=0), kind="stable")].tolist()
    best = ranking[: min(CASE_COUNT, (len(ranking) + 1) // 2)]
    worst = ranking[len(best) :][::-1][:CASE_COUNT]
    thumbnails = [read_thumbnails(files.thumbnails, best + worst) for files in section.predictions]
    labels = [files.label for files in section.predictions]

    yield f"## {escape_markdown(section.title)}"
    header = ["No.", "Detector", "Threshold", f"Mean F1 of {len(forged):,} forgeries"]
    rows = [
        [row + 1, escape_markdown(label), f"{thresholds[row]:g}", f"{f1[row, forged].mean():.3f}"]
        for row, label in enumerate(labels)
    ]
    yield format_table(header, rows, left=[1])
    if absent := ", ".join(section.absent_labels):
        yield f"No maps (a failed job, or an outside tool): {escape_markdown(absent)}."
    mask_palette = np.array([_NEGATIVE_RAMP[0], _POSITIVE_RAMP[1]], np.uint8)
    for kind, indices in {"best": best, "worst": worst}.items():
        if indices:
            yield f"### {kind.capitalize()} cases"
        for rank, index in enumerate(indices, 1):
            cached, file_name = section.samples.samples[index], f"{prefix}-{kind}-{rank}.png"
            tiles = [
                Tile(cached.cache.images[cached.row].transpose(1, 2, 0), "Image"),
                Tile(mask_palette[cached.cache.masks[cached.row]], "Truth"),
            ]
            for row, label in enumerate(labels):
                pixels = create_palette(thresholds[row])[thumbnails[row][index]]
                tiles.append(Tile(pixels, f"{row + 1}. {label}", f"F1 {f1[row, index]:.2f}"))
            draw_grid(tiles).save(output_directory / file_name, compress_level=1)
            note = "; its forgery vanishes when resized" if cached.metadata.is_empty_after_resize else ""
            yield f"{format_code(cached.sample.name)}: mean F1 {f1[:, index].mean():.2f}{note}"
            yield f"![The image, the truth and each detector's map]({file_name})"


def create_palette(threshold: float) -> NDArray[np.uint8]:
    """Return an RGB color per thumbnail level, (LEVELS + 1, 3), with a discontinuity at `threshold`."""
    negative_count = int(np.count_nonzero(np.arange(THUMBNAIL_LEVELS + 1) / THUMBNAIL_LEVELS <= threshold))
    negative = np.linspace(*_NEGATIVE_RAMP, negative_count)
    positive = np.linspace(*_POSITIVE_RAMP, THUMBNAIL_LEVELS + 1 - negative_count)
    return np.concatenate([negative, positive]).round().astype(np.uint8)


def draw_grid(tiles: Sequence[Tile]) -> Image.Image:
    """Draw `tiles` at the thumbnail size, in rows of equal length."""
    row_count = ceil(len(tiles) / _MAX_COLUMNS)
    column_count = ceil(len(tiles) / row_count)
    labels = [_wrap_label(tile.label) for tile in tiles]
    width, height = (
        THUMBNAIL_SIZE + _PADDING,
        THUMBNAIL_SIZE + _PADDING + 3 + _LINE_HEIGHT * (1 + max(map(len, labels))),
    )
    canvas = Image.new("RGB", (_PADDING + column_count * width, _PADDING + row_count * height), "white")
    draw = ImageDraw.Draw(canvas)
    for index, (tile, lines) in enumerate(zip(tiles, labels, strict=True)):
        left, top = _PADDING + index % column_count * width, _PADDING + index // column_count * height
        resampling = Image.Resampling.NEAREST if len(tile.pixels) <= THUMBNAIL_SIZE else Image.Resampling.BOX
        canvas.paste(
            Image.fromarray(tile.pixels).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), resampling), (left, top)
        )
        for line_index, line in enumerate([*lines, tile.note]):
            font = _load_font(bold=line_index == len(lines))
            draw.text((left, top + THUMBNAIL_SIZE + 3 + line_index * _LINE_HEIGHT), line, "black", font)
    return canvas


@cache
def _load_font(*, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Load matplotlib's font without the slow import. Pillow's default font lacks accents and Greek."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    file_name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    path = Path(spec.origin).parent / "mpl-data/fonts/ttf" / file_name
    return ImageFont.truetype(path, 12, layout_engine=ImageFont.Layout.BASIC)


@cache
def _wrap_label(label: str) -> tuple[str, ...]:
    """Wrap `label` to the tile width, and truncate it after `_MAX_LABEL_LINES` lines."""
    lines: list[str] = []
    while label and len(lines) < _MAX_LABEL_LINES:
        length = _get_max_line_length(label)
        if length < len(label) and len(lines) == _MAX_LABEL_LINES - 1:
            return (*lines, label[: _get_max_line_length(label, "…")].rstrip() + "…")
        if length < len(label) and (space_index := label.rfind(" ", 4, length + 1)) > 0:
            length = space_index
        lines.append(label[:length])
        label = label[length:].lstrip()
    return tuple(lines)


def _get_max_line_length(label: str, suffix: str = "") -> int:
    lengths = range(1, len(label) + 1)
    return bisect(
        lengths, float(THUMBNAIL_SIZE), key=lambda length: _load_font().getlength(label[:length] + suffix)
    )
