"""The modules and files that the transforms in a user's files use, found as a detector's are."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from harness.artifacts.job_inputs import (
    Digests,
    find_existing_path,
    hash_used_files,
    iterate_strings,
    resolve_traced_digests,
    strip_external_directories,
)
from harness.config.training import TrainingConfig
from harness.errors import HarnessError
from harness.inference.locations import format_path, make_absolute
from harness.inference.transform_file import TransformFile, list_transform_files
from harness.utils.hashing import hash_json


def resolve_transform_hashes(config: TrainingConfig | None, cache_directory: Path) -> list[str]:
    """Return a hash of each custom transform's inputs. It is run unless a cached trace still applies."""

    def resolve_hash(file: TransformFile) -> str:
        def run_trace() -> bool:
            _load_transform(file)
            return True

        option_files = list(map(format_path, _iterate_option_files(file)))
        location, settings = format_path(file.config.path), file.config.model_dump()
        trace_key = hash_json(version("forgery-harness"), location, settings, option_files)
        return _hash_digests(resolve_traced_digests(file, trace_key, (), run_trace, cache_directory))

    return list(map(resolve_hash, list_transform_files(config)))


def load_transforms(config: TrainingConfig | None, expected_hashes: list[str], cache_directory: Path) -> None:
    """Import each custom transform for a job. Raise HarnessError unless its inputs have the expected hash."""
    for file, expected_hash in zip(list_transform_files(config), expected_hashes, strict=True):
        _load_transform(file)
        if _hash_digests(hash_used_files(file, (), cache_directory)) != expected_hash:
            raise HarnessError(
                f"a module or file that {file.config.name} uses has changed since the run began; run it again"
            )


def _hash_digests(digests: Digests) -> str:
    return hash_json(strip_external_directories(digests))


def _load_transform(file: TransformFile) -> None:
    """Load `file`, and also log the files that it may read for samples other than the synthetic ones."""
    file.load_function()
    log = file.namespace.log
    suffixes = {path.suffix for path in log.list_input_files()}
    listed = [make_absolute(query.partition(" ")[2]) for query in log.queries if query.startswith("listdir ")]
    similar = [path for directory in listed for path in directory.glob("*") if path.suffix in suffixes]
    for path in (*similar, *_iterate_option_files(file)):
        log.add_input_file(path)


def _iterate_option_files(file: TransformFile) -> Iterator[Path]:
    """Yield the files that the options name. A directory needs a /, since a word can match by chance."""
    for text in iterate_strings(file.config.options):
        if (path := find_existing_path(text)) and ("/" in text or path.is_file()):
            paths = sorted(path.rglob("*")) if path.is_dir() else [path]
            yield from (make_absolute(path) for path in paths if path.is_file() and path.suffix != ".pyc")
