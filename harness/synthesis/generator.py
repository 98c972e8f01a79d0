"""Generate a protocol's dataset once, keyed by its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.config.data import DecodingConfig, Forgery, GeneratorConfig
from harness.data.sample import DatasetIndex, Listing, Sample
from harness.errors import MissingDataError
from harness.synthesis import inpainters, rendering
from harness.synthesis.inpainters import LAMA_SIZE, ONNX_INPAINTERS, import_extra, list_filled_images
from harness.synthesis.manipulations import check_holes
from harness.synthesis.rendering import RenderTask, delete_corrupt_files, is_valid_png, render_tasks
from harness.synthesis.source_images import ForgerySpec, SourceImageSet, find_source_images, plan_forgeries
from harness.utils.filesystem import (
    find_corrupt_files,
    get_cached_digests,
    read_checksummed_json,
    write_checksummed_json,
)
from harness.utils.hashing import hash_json
from harness.utils.locks import create_file_lock
from harness.utils.logging import logger

_CLASSICAL_METHOD_TITLES = {
    "telea": "Telea's method (OpenCV)",
    "navier-stokes": "the Navier-Stokes method (OpenCV)",
    "exemplar": "exemplar-based inpainting (G'MIC)",
}
GENERATOR_VERSION = 3  # increment when a change to this package can alter a pixel
SourceImageSets = dict[str | None, SourceImageSet]  # listed once for all the datasets of a run
_VERIFIED_FILENAME = "checked.json"


def _describe_manipulation(kind: Forgery, inputs: "GeneratorInputs") -> str:
    settings = inputs.settings
    if kind == "inpainting":
        areas = ", ".join(f"{area:g}%" for area in settings.areas)
        inpainter = _describe_inpainter(settings, inputs.size, inputs.weights_digest)
        return f"holes ({', '.join(settings.shapes)}) of {areas}, filled by {inpainter}"
    transform = f"turned by up to {settings.rotation:g}° and scaled by a factor of up to {settings.scale:g}"
    marked = "source and target" if settings.mark == "both" else "the target"
    return f"splices, {transform}" if kind == "splicing" else f"copy-moves, {transform}, with {marked} marked"


def _describe_inpainter(settings: GeneratorConfig, size: int, weights_digest: str) -> str:
    if settings.filled:
        return "an outside tool" + (f" ({settings.filled_by})" if settings.filled_by != "outside" else "")
    if not (network := ONNX_INPAINTERS.get(settings.inpainter)):
        return _CLASSICAL_METHOD_TITLES[settings.inpainter]
    pinned = weights_digest == network.digest
    weights = (
        network.repository if pinned else f"other weights than the published, SHA-256 {weights_digest[:12]}"
    )
    resizing = ""
    if settings.inpainter == "lama" and size != LAMA_SIZE:
        resizing = f", on images {'mirrored out' if size < LAMA_SIZE else 'shrunk'} to {LAMA_SIZE} pixels"
    return f"{network.title} ({weights}){resizing}"


@dataclass(frozen=True)
class GeneratorInputs:
    """The lazily resolved inputs of a generated dataset. `root` contains its files and digest cache."""

    settings: GeneratorConfig
    size: int
    data_root: Path
    root: Path
    image_sets: SourceImageSets = field(default_factory=dict)

    def __post_init__(self) -> None:
        if "inpainting" in self.settings.kinds and not self.settings.simple:
            check_holes(self.settings.shapes, self.settings.areas, self.size)

    @cached_property
    def image_set(self) -> SourceImageSet:
        if (photos := self.settings.photos) not in self.image_sets:
            self.image_sets[photos] = find_source_images(photos, self.data_root, self.root)
        return self.image_sets[photos]

    @cached_property
    def specs(self) -> list[ForgerySpec]:
        return plan_forgeries(self.settings, self.image_set.photos, self.root)

    @cached_property
    def weights_digest(self) -> str:
        network = ONNX_INPAINTERS.get(self.settings.inpainter)
        return network.get_weights_digest(self.settings.weights, self.root) if network else ""

    @cached_property
    def filled_digests(self) -> dict[Path, str]:
        directory = self.settings.filled
        return get_cached_digests(list_filled_images(directory), self.root) if directory else {}

    @cached_property
    def method_key(self) -> str:
        """The fingerprint of the settings that all forgeries share, excluding paths."""
        fields = self.settings.model_dump(exclude={"count", "photos", "weights", "filled", "filled_by"})
        return hash_json(GENERATOR_VERSION, self.size, fields, self.settings.photos is None)

    @cached_property
    def credit(self) -> str:
        settings, source = self.settings, self.image_set
        count = len({photo for spec in self.specs for photo in spec.photos})
        if settings.simple:
            return f"Generated from {source.title}."
        methods = "; ".join(_describe_manipulation(kind, self) for kind in settings.kinds)
        summary = f"Generated with seed {settings.seed} from {source.title} ({count:,} used): {methods}."
        return f"{summary} Source dataset: {source.credit}" if source.credit else summary

    def get_export_id(self, spec: ForgerySpec) -> str:
        """Return the filename stem of the exported hole, unique to its source image and geometry."""
        draw_parameters = self.size, self.settings.seed, self.settings.photos is None
        return f"{spec.index:06d}-{hash_json(GENERATOR_VERSION, draw_parameters, spec.identity)}"

    def get_filled_path(self, spec: ForgerySpec) -> Path | None:
        return self._filled_paths[self.get_export_id(spec)] if self.settings.filled and spec.hole else None

    def compute_key(self, spec: ForgerySpec) -> str:
        """Return the fingerprint of every input that determines the forgery's pixels."""
        filled = self.get_filled_path(spec)
        fill_digest = self.filled_digests[filled] if filled else spec.hole and self.weights_digest
        return hash_json(self.method_key, spec.identity, fill_digest)

    def create_task(self, spec: ForgerySpec, images: Path, masks: Path, stem: str) -> RenderTask:
        filled, file = self.get_filled_path(spec), f"{stem}.png"
        image_path, mask_path = images.absolute() / file, masks.absolute() / file
        return RenderTask(spec, image_path, mask_path, filled and filled.absolute())

    def get_attributes(self, spec: ForgerySpec) -> dict[str, str]:
        if not spec.hole:
            return {"kind": spec.kind}
        shape, area = spec.hole
        return {
            "kind": spec.kind,
            "shape": shape,
            "area": f"{area:g}%",
            "inpainter": self.settings.inpainter_name,
        }

    @cached_property
    def _filled_paths(self) -> dict[str, Path]:
        export_ids = [self.get_export_id(spec) for spec in self.specs if spec.hole]
        files, directory = list(self.filled_digests), str(self.settings.filled)
        return inpainters.match_filled_images(export_ids, files, directory) if export_ids else {}


def check_generator(
    settings: GeneratorConfig,
    size: int,
    data_root: Path,
    root: Path,
    image_sets: SourceImageSets | None = None,
) -> None:
    """Raise MissingDataError unless the dataset is complete under `root` or all its inputs are available."""
    inputs = GeneratorInputs(settings, size, data_root, root, {} if image_sets is None else image_sets)
    if _load_complete_record(inputs):
        return
    loaders: dict[str, Callable[[], object]] = {"photos": lambda: inputs.image_set}
    if network := ONNX_INPAINTERS.get(settings.inpainter):
        loaders["extra"] = lambda: import_extra("onnxruntime", "deep-inpainters")
        loaders["weights"] = lambda: network.resolve_weights_file(settings.weights)
    elif directory := settings.filled:
        loaders["filled"] = lambda: list_filled_images(directory)
    else:
        loaders["extra"] = lambda: rendering.load_inpainter(settings)
    if missing := _load_inputs(loaders)[1]:
        raise missing


def generate_forgeries(
    name: str,
    settings: GeneratorConfig,
    size: int,
    data_root: Path,
    root: Path,
    image_sets: SourceImageSets | None = None,
) -> DatasetIndex:
    """Render the files that are missing under `root`, and return the dataset's index.

    A complete dataset stays usable without its photos or weights, if the remaining inputs are unchanged.
    """
    inputs = GeneratorInputs(settings, size, data_root, root, {} if image_sets is None else image_sets)
    available, missing = _load_inputs(
        {
            "photos": lambda: hash_json([[spec.name, spec.identity] for spec in inputs.specs]),
            "weights": lambda: inputs.weights_digest,
            "filled images": lambda: hash_json(sorted(inputs.filled_digests.values())),
        }
    )
    record: dict[str, Any]
    if not missing:
        record = {"inputs": available, "credit": inputs.credit, "samples": _render_dataset(name, inputs)}
        write_checksummed_json(_get_record_path(inputs), record)
    elif (previous := _load_complete_record(inputs)) and available.items() <= previous["inputs"].items():
        record = previous
        missing_inputs = " and ".join(key for key in previous["inputs"] if key not in available)
        logger.info(f"{name}: its {missing_inputs} are missing; using the cached forgeries")
    else:
        raise missing
    specs = inputs.specs if settings.photos and "photos" in available else []
    used = {photo for spec in specs for photo in spec.photos}
    decoding = DecodingConfig(max_value=settings.max_value)
    photos = [
        Sample(photo.name, photo.files[0], None, sources=photo.sources, decoding=decoding)
        for photo in sorted(used, key=lambda photo: photo.files)
    ]
    return DatasetIndex(Listing(_build_samples(record, inputs), []), name, record["credit"], photos=photos)


def _render_dataset(name: str, inputs: GeneratorInputs) -> list[dict[str, Any]]:
    # Filenames contain the key, so a file that exists is never stale.
    directory = inputs.root / inputs.method_key
    images, masks, cache_path = directory / "images", directory / "masks", directory / _VERIFIED_FILENAME
    stems = {spec: f"{spec.name}-{inputs.compute_key(spec)}" for spec in inputs.specs}
    tasks = [inputs.create_task(spec, images, masks, stem) for spec, stem in stems.items()]
    inputs.root.mkdir(parents=True, exist_ok=True)
    files = [path for task in tasks for path in (task.image, task.mask)]
    with create_file_lock(f"{directory}.lock"):
        delete_corrupt_files(files, cache_path)
        if rendered_count := render_tasks(tasks, inputs.settings, inputs.size, log_prefix=f"{name}: "):
            logger.info(f"{name}: generated {rendered_count:,} forgeries")
            delete_corrupt_files(files, cache_path)  # caches the verification for the next run
    return [
        {
            "name": spec.name,
            "file": task.image.name,
            "sources": spec.sources,
            "attributes": inputs.get_attributes(spec),
        }
        for spec, task in zip(inputs.specs, tasks, strict=True)
    ]


def _get_record_path(inputs: GeneratorInputs) -> Path:
    return inputs.root / inputs.method_key / f"{hash_json(inputs.settings.model_dump())}.json"


def _build_samples(record: dict[str, Any], inputs: GeneratorInputs) -> list[Sample]:
    directory = inputs.root / inputs.method_key
    return [
        Sample(
            entry["name"],
            directory / "images" / entry["file"],
            directory / "masks" / entry["file"],
            sources=tuple(entry["sources"]),
            attributes=entry["attributes"],
            generated=True,
        )
        for entry in record["samples"]
    ]


def _load_complete_record(inputs: GeneratorInputs) -> dict[str, Any] | None:
    """Return the record last written for these settings, unless a file is missing or corrupt."""
    record: dict[str, Any] | None = read_checksummed_json(_get_record_path(inputs))
    if not record:
        return None
    files = [file for sample in _build_samples(record, inputs) for file in (sample.image, *sample.masks)]
    corrupt_files = find_corrupt_files(
        files, inputs.root / inputs.method_key / _VERIFIED_FILENAME, is_valid_png
    )
    return record if not corrupt_files and all(map(Path.exists, files)) else None


def _load_inputs(
    loaders: dict[str, Callable[[], object]],
) -> tuple[dict[str, object], MissingDataError | None]:
    """Call every loader; return the available values and one error that lists the missing ones."""
    values, missing = {}, []
    for name, load in loaders.items():
        try:
            values[name] = load()
        except MissingDataError as error:
            missing.append(str(error))
    return values, MissingDataError("\n".join(missing)) if missing else None
