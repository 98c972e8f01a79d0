"""The inputs that determine a detector's behavior: its options, and the user's modules and files."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from harness.config.catalog import is_shipped_detector
from harness.config.inference import Inference
from harness.config.training import TrainingConfig
from harness.errors import HarnessError
from harness.inference.access_log import evaluate_query, hash_variable
from harness.inference.locations import format_path, make_absolute
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.inference.released import list_checkpoint_files, locate_checkpoint
from harness.inference.transform_file import TransformFile
from harness.utils.filesystem import get_cached_digests, read_checksummed_json, write_checksummed_json
from harness.utils.hashing import hash_file, hash_json, hash_source

MODIFIED = "modified"  # the digest of a file that changed after it was read; it matches no file

VARIABLE_PREFIX = "$"

# Keyed by `format_path`, or by `$NAME` for an environment variable. "" means that either is absent.
Digests = dict[str, str]
TracedFile = DetectorFile | TransformFile


@dataclass(frozen=True, eq=False)
class Job:
    """One detector, stage and seed. Without a training configuration it only tests.

    Such a job tests the weights of its `parent` or, without one, a checkpoint or a training-free detector.
    """

    spec: DetectorSpec
    stage: str
    seed: int
    training_config: TrainingConfig | None
    parent: "Job | None"
    inference: Inference

    @property
    def owns_weights(self) -> bool:
        """Whether the job has a directory of its own, instead of its parent's."""
        return bool(self.training_config) or not self.parent

    @property
    def last_training_config(self) -> TrainingConfig | None:
        """The configuration that last trained the job's weights, in its own stage or an earlier one."""
        return self.training_config or (self.parent.last_training_config if self.parent else None)

    def __str__(self) -> str:
        return f"{self.spec.label}, {self.stage}, seed {self.seed}"


@dataclass(frozen=True)
class DetectorInputs:
    """`options` has a name and a digest in place of each of the `path_values`.

    `digests` covers the other modules and files that the detector uses while it is imported and built.
    `checkpoint_digest` covers the row's checkpoint, if it has one.
    """

    options: dict[str, Any] = field(default_factory=dict)
    path_values: frozenset[str] = frozenset()
    digests: Digests = field(default_factory=dict)
    checkpoint_digest: str | None = None


def resolve_inputs(spec: DetectorSpec, cache_directory: Path) -> DetectorInputs:
    """Hash a row's inputs. A user's detector is built to find them, unless a cached trace still applies."""
    checkpoint_digest = hash_checkpoint(spec, cache_directory)
    return replace(_resolve_code_inputs(spec, cache_directory), checkpoint_digest=checkpoint_digest)


def hash_checkpoint(spec: DetectorSpec, cache_directory: Path) -> str | None:
    """Return the SHA-256 of the row's checkpoint, which may be downloaded, or a hash of its files'."""
    if not spec.checkpoint:
        return None
    digests = get_cached_digests(list_checkpoint_files(locate_checkpoint(spec)), cache_directory / "traces")
    if len(digests) == 1:
        return next(iter(digests.values()))
    return hash_json([(path.name, digest) for path, digest in digests.items()])


def _resolve_code_inputs(spec: DetectorSpec, cache_directory: Path) -> DetectorInputs:
    file, path_values = spec.file, find_path_values(spec)
    options = hash_path_options(spec.options.to_python(keep_null=True), path_values)
    if file.is_shipped:
        return DetectorInputs(options, path_values)
    location = format_path(make_absolute(file.path))
    trace_key = hash_json(version("forgery-harness"), location, hash_source(file.source), options)
    if path_values:  # equal files in two directories may import different modules
        trace_key = hash_json(trace_key, sorted(path_values))

    def run_trace() -> bool:
        from harness.inference.building import trace_build

        return trace_build(spec)

    digests = resolve_traced_digests(file, trace_key, path_values, run_trace, cache_directory)
    return DetectorInputs(options, path_values, digests)


def resolve_traced_digests(
    file: TracedFile,
    trace_key: str,
    path_values: Collection[str],
    run_trace: Callable[[], bool],
    cache_directory: Path,
) -> Digests:
    """Return the digests of what `file` uses, from the cached trace `trace_key` if that still applies.

    Otherwise `run_trace` fills the file's access log, and returns whether the log is complete.
    """
    trace_path = cache_directory / "traces" / f"{trace_key}.json"
    if (trace := read_checksummed_json(trace_path)) and _is_trace_current(trace, file, cache_directory):
        return dict(trace["digests"])
    is_complete = run_trace()
    digests, log = hash_used_files(file, path_values, cache_directory), file.namespace.log
    if is_complete:
        module_names = sorted({*log.imported_names, *file.namespace.list_module_roots()})
        origins = {name: file.namespace.resolve_module(name) for name in module_names}
        write_checksummed_json(trace_path, {"digests": digests, "queries": log.queries, "origins": origins})
    return digests


def strip_external_directories(digests: Digests) -> list[tuple[str, str]]:
    """Sort `digests`. A file outside the working directory counts by its name, so that it can move."""
    return sorted(
        (Path(name).name if Path(name).is_absolute() else name, digest) for name, digest in digests.items()
    )


def _is_trace_current(trace: dict[str, Any], file: TracedFile, cache_directory: Path) -> bool:
    return (
        all(evaluate_query(query) == result for query, result in trace["queries"].items())
        and all(file.namespace.resolve_module(name) == origin for name, origin in trace["origins"].items())
        and hash_files(trace["digests"], cache_directory) == trace["digests"]
    )


def hash_files(names: Collection[str], cache_directory: Path) -> Digests:
    """Return the current digest of each file. A data file is read again only if its `stat` has changed."""
    variables = {name: hash_variable(name[1:]) for name in names if name.startswith(VARIABLE_PREFIX)}
    paths = {name: Path(name) for name in names if name not in variables}
    data_files = [path for path in paths.values() if path.suffix != ".py"]
    digests = get_cached_digests(data_files, cache_directory / "traces") if data_files else {}
    for path in paths.values():
        with suppress(OSError):
            digests[path] = digests[path] if path in digests else _hash_module(path, path.read_bytes())
    return variables | {name: digests.get(path, "") for name, path in paths.items()}


def _hash_module(path: Path, source: bytes) -> str:
    return f"version {DetectorFile(path).version}" if is_shipped_detector(path) else hash_source(source)


def hash_used_files(file: TracedFile, path_values: Collection[str], cache_directory: Path) -> Digests:
    """Return the digests of all that `file` has used in this process, except what `path_values` cover."""
    log, (modules, files) = file.namespace.log, list_used_files(file, path_values)
    digests = hash_files(list(map(format_path, files)), cache_directory)
    digests |= {VARIABLE_PREFIX + name: digest for name, digest in log.list_variables().items()}
    digests |= {format_path(path): MODIFIED for path in files if not log.is_unchanged(path)}
    return digests | {format_path(path): _hash_module(path, log.sources[path]) for path in modules}


def list_used_files(file: TracedFile, path_values: Collection[str]) -> tuple[list[Path], list[Path]]:
    """Return the modules and the other files that `file` has used, except what `path_values` cover."""
    roots = [make_absolute(Path(value).expanduser()) for value in path_values]

    def exclude_covered(paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if not any(is_hashed_with(path, root) for root in roots)]

    return exclude_covered(file.namespace.log.sources), exclude_covered(file.namespace.log.list_input_files())


def is_hashed_with(path: Path, root: Path) -> bool:
    """Return whether the digest of a path option `root` covers `path`. It follows no link to a directory."""
    return path.is_relative_to(root) and not any(
        parent.is_symlink() for parent in path.parents if parent != root and parent.is_relative_to(root)
    )


def check_inputs_unchanged(spec: DetectorSpec, expected: DetectorInputs, cache_directory: Path) -> None:
    """Raise HarnessError if a detector that was just built used other inputs than its job's key covers."""
    options = hash_path_options(spec.options.to_python(keep_null=True), expected.path_values)
    changed = [f"option '{name}'" for name, value in options.items() if value != expected.options[name]]
    if hash_checkpoint(spec, cache_directory) != expected.checkpoint_digest:
        changed.append(f"checkpoint {spec.checkpoint}")
    if not spec.file.is_shipped:
        digests = hash_used_files(spec.file, expected.path_values, cache_directory)
        changed += [name for name, digest in expected.digests.items() if digests.get(name, digest) != digest]
    if changed:
        raise HarnessError(f"the content of {changed[0]} has changed since the run began; run it again")


def find_path_values(spec: DetectorSpec) -> frozenset[str]:
    """Return the option values that are paths of existing files or directories.

    A word such as `notes` can equal a directory's name by chance, so it is a path only in a `Path` option.
    """
    return frozenset(
        text
        for name, value in spec.options.to_python(keep_null=True).items()
        for text in iterate_strings(value)
        if (path := find_existing_path(text))
        and (name in spec.file.path_options or "/" in text or (path.suffix and path.is_file()))
    )


def iterate_strings(value: object) -> Iterator[str]:
    """Yield each string in the JSON `value`, except keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from iterate_strings(element)


def hash_path_options(value: Any, path_values: Collection[str]) -> Any:
    """Replace each of the `path_values` in the JSON `value` by its file name and a digest of its contents."""
    if isinstance(value, dict):
        return {key: hash_path_options(element, path_values) for key, element in value.items()}
    if isinstance(value, list):
        return [hash_path_options(element, path_values) for element in value]
    if not isinstance(value, str) or value not in path_values or not (path := find_existing_path(value)):
        return value
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return {"file": path.name, "contents": hash_json(list(map(hash_file, files)))}


def find_existing_path(text: str, start: Path = Path()) -> Path | None:
    # os.path returns False for text that cannot be a path, where pathlib raises.
    path = start / os.path.expanduser(text)  # noqa: PTH111
    return path if text and os.path.exists(path) else None  # noqa: PTH110
