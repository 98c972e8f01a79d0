"""Export a generated dataset with pairs.csv, or its unfilled holes for an external inpainter."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.data.sources.custom import METADATA_FILENAME, PAIRS_FILENAME
from harness.data.sources.matching import walk_files
from harness.errors import HarnessError
from harness.synthesis.generator import GeneratorInputs
from harness.synthesis.rendering import RenderTask, delete_corrupt_files, render_tasks
from harness.synthesis.source_images import resolve_source_directory
from harness.utils.filesystem import remove_partial_files, write_text
from harness.utils.hashing import hash_json
from harness.utils.locks import create_file_lock


@dataclass(frozen=True)
class ExportResult:
    """The total number of images, and the number that this call rendered."""

    count: int
    new_count: int


def write_dataset(directory: Path, inputs: GeneratorInputs, workers: int) -> ExportResult:
    """Write images, masks and pairs.csv to `directory`. pairs.csv exists only if the dataset is complete."""
    _check_output_directory(directory, inputs)
    images, masks = directory / "images", directory / "masks"
    tasks = [inputs.create_task(spec, images, masks, spec.name) for spec in inputs.specs]
    keys = {task: inputs.compute_key(task.spec) for task in tasks}
    with _open_directory(directory, inputs, keys, holes=False):
        new_count = render_tasks(tasks, inputs.settings, inputs.size, workers=workers)
        write_text(directory / PAIRS_FILENAME, _format_pairs_csv(tasks, inputs))
    return ExportResult(len(tasks), new_count)


def write_holes(directory: Path, inputs: GeneratorInputs, workers: int) -> ExportResult:
    _check_output_directory(directory, inputs)
    export_ids = {spec: inputs.get_export_id(spec) for spec in inputs.specs if spec.hole}
    if not export_ids:
        raise HarnessError("these settings make no holes; use --kinds inpainting")
    images, masks = directory / "holed", directory / "masks"
    keys = {inputs.create_task(spec, images, masks, name): name for spec, name in export_ids.items()}
    with _open_directory(directory, inputs, keys, holes=True):
        new_count = render_tasks(list(keys), inputs.settings, inputs.size, workers=workers, blank=True)
    return ExportResult(len(keys), new_count)


def _check_output_directory(directory: Path, inputs: GeneratorInputs) -> None:
    if directory.exists() and not directory.is_dir():
        raise HarnessError(f"{directory} is a file; expected a directory")
    settings = inputs.settings
    photos = resolve_source_directory(settings.photos, inputs.data_root) if settings.photos else None
    for source in (photos, Path(settings.filled).expanduser() if settings.filled else None):
        if source and directory.resolve().is_relative_to(source.resolve()):
            raise HarnessError(f"{directory} is inside {source}, an input directory; choose another")


@contextmanager
def _open_directory(
    directory: Path, inputs: GeneratorInputs, keys: dict[RenderTask, str], *, holes: bool
) -> Iterator[None]:
    """Lock `directory`, and delete its stale and corrupt files."""
    inputs.root.mkdir(parents=True, exist_ok=True)
    prefix = inputs.root / hash_json(str(directory.resolve()))
    with create_file_lock(prefix.with_suffix(".lock")):
        _prepare_directory(directory, inputs, keys, holes=holes)
        files = [path for task in keys for path in (task.image, task.mask)]
        delete_corrupt_files(files, prefix.with_suffix(".json"))
        yield


def _serialize_settings(inputs: GeneratorInputs, *, holes: bool) -> dict[str, Any]:
    """Return the settings with paths hashed, because the exported directory may be shared."""
    fields: dict[str, Any] = inputs.settings.model_dump() | {"size": inputs.size, "export-holes": holes}
    if fields["photos"]:
        fields["photos"] = resolve_source_directory(fields["photos"], inputs.data_root)
    for key in ("photos", "weights", "filled"):
        if fields[key]:
            fields[key] = hash_json(str(Path(fields[key]).expanduser().resolve()))
    return fields


def _prepare_directory(
    directory: Path, inputs: GeneratorInputs, keys: dict[RenderTask, str], *, holes: bool
) -> None:
    """Reject untracked files or changed settings, delete stale files, and write the metadata file."""
    settings, metadata_path = _serialize_settings(inputs, holes=holes), directory / METADATA_FILENAME
    previous_settings, previous_keys, tracked = settings, {}, set()
    try:
        if metadata_path.exists():
            metadata = json.loads(metadata_path.read_bytes())
            previous_settings, previous_keys = metadata["settings"], metadata["files"]
            tracked = {*previous_keys, PAIRS_FILENAME}
    except (ValueError, KeyError, TypeError) as error:
        raise HarnessError(f"{metadata_path} is corrupt; delete its directory, or choose another") from error
    paths = walk_files(directory) if directory.exists() else []
    present = {path.relative_to(directory).as_posix() for path in paths}
    changed = [key for key in settings | previous_settings if previous_settings.get(key) != settings.get(key)]
    if changed and present & tracked:  # a directory without generated files accepts any settings
        raise HarnessError(
            f"{directory} was made with other settings ({', '.join(changed)}); delete it, or choose another"
        )
    if untracked := sorted(present - tracked):
        raise HarnessError(f"{directory} contains other files, such as {untracked[0]}; use an empty one")
    files = {
        f"{path.parent.name}/{path.name}": key
        for task, key in keys.items()
        for path in (task.image, task.mask)
    }
    kept = {file for file in present if file in files and previous_keys[file] == files[file]}
    if kept != files.keys() or present - kept - {PAIRS_FILENAME}:
        (directory / PAIRS_FILENAME).unlink(missing_ok=True)
    for file in present - kept - {PAIRS_FILENAME}:
        (directory / file).unlink()
    remove_partial_files(directory, locked=True)
    credit = "" if holes else inputs.credit
    write_text(metadata_path, json.dumps({"settings": settings, "credit": credit, "files": files}))


def _format_pairs_csv(tasks: list[RenderTask], inputs: GeneratorInputs) -> str:
    rows = [
        {
            "image": f"images/{task.image.name}",
            "mask": f"masks/{task.mask.name}",
            "source": task.spec.photos[0].sources[0],
            "donor": task.spec.photos[1].sources[0] if task.spec.photos[1:] else "",
            **inputs.get_attributes(task.spec),
        }
        for task in tasks
    ]
    text = io.StringIO()
    columns = dict.fromkeys(column for row in rows for column in row)
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
