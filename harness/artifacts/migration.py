"""Find the job directories that release 0.1.0 wrote, and adopt those that are provably up to date.

That release's keys hashed its own source text, and an interrupted job stores no input of its key. So the keys
are computed again from `release_0_1_sources.zip`, which is the output of:

    git archive --format=zip -9 53fbcf5 harness/detector.py harness/nn detectors

An adopted directory keeps its name and key, by which records and users' scripts refer to it.
"""

import ast
import csv
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from harness.artifacts.job_directory import JobDirectory
from harness.artifacts.job_inputs import (
    VARIABLE_PREFIX,
    Digests,
    Job,
    find_existing_path,
    hash_path_options,
    hash_used_files,
    is_hashed_with,
    iterate_strings,
)
from harness.artifacts.snapshot import MODULES, SNAPSHOT_DIRECTORY
from harness.inference.locations import format_path, make_absolute
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.utils.hashing import hash_file, hash_json, hash_source
from harness.utils.logging import logger

RELEASED_VERSION = 1  # what every shipped detector of that release counts as


@cache
def _read_released_sources() -> dict[str, bytes]:
    with ZipFile(Path(__file__).with_name("release_0_1_sources.zip")) as archive:
        return {name: archive.read(name) for name in sorted(archive.namelist()) if name.endswith(".py")}


def get_released_source(file: DetectorFile) -> bytes | None:
    """Return the source that release 0.1.0 shipped for `file`, if its version is still the same."""
    is_same_version = file.is_shipped and file.version == RELEASED_VERSION
    return _read_released_sources().get(f"detectors/{file.path.name}") if is_same_version else None


class Migration:
    """The lookup for one plan, among the job directories at `paths`."""

    def __init__(self, paths: list[Path], cache_directory: Path) -> None:
        self.paths_by_key = {path.name.rpartition("-")[2]: path for path in paths}
        self.cache_directory = cache_directory
        self.inputs: dict[DetectorSpec, list[dict[str, Any]]] = {}
        self.keys: dict[Job, list[str]] = {}
        self.first_run_digests: dict[DetectorSpec, Digests] = {}

    def find_directory(self, job: Job, new: JobDirectory) -> dict[str, Any] | None:
        """Return the `path` and `key` that the release gave the job `new`. Call it for parents first."""
        parent = job.parent
        while parent and not parent.owns_weights:
            parent = parent.parent
        is_expressible = job.training_config and not new.settings.keys() & {"checkpoint", "inference"}
        if not is_expressible or (parent and parent not in self.keys):  # the release had no such job
            return None
        if job.spec not in self.inputs:
            self.inputs[job.spec] = self._list_detector_inputs(job.spec)
        names = ("results_version", "detector", "size", "recipe", "seed", "train", "val")
        self.keys[job] = [
            hash_json({name: new.settings[name] for name in names} | inputs | {"parent": parent_key})
            for index, inputs in enumerate(self.inputs[job.spec])
            for parent_key in [self.keys[parent][index] if parent else None]
        ]
        key = next((key for key in self.keys[job] if key in self.paths_by_key), None)
        return {"path": self.paths_by_key[key], "key": key} if key else None

    def _list_detector_inputs(self, spec: DetectorSpec) -> list[dict[str, Any]]:
        """Return the released key's `code` and `options`, for each set of modules copied into a job."""
        file = spec.file
        source = get_released_source(file) if file.is_shipped else file.source
        copies = [
            path / SNAPSHOT_DIRECTORY
            for path in self.paths_by_key.values()
            if (path / SNAPSHOT_DIRECTORY / file.path.name).is_file()
        ]
        if source is None or not copies or _had_inactive_adapters(spec):
            return []
        shared = [text for name, text in _read_released_sources().items() if name.startswith("harness/")]
        named_digests = list(map(hash_file, _list_named_files(source, file.path.parent)))
        module_sets = dict.fromkeys(tuple(_read_modules(source, copy / MODULES)) for copy in copies)
        codes = [
            hash_json(
                [text.replace(b"\r\n", b"\n").hex() for text in (source, *shared, *modules)] + named_digests
            )
            for modules in module_sets
        ]
        options = spec.options.to_python(keep_null=True)
        options = hash_path_options(options, set(iterate_strings(options)))
        return [{"code": code, "options": options} for code in codes]

    def adopt(self, job: Job, directory: JobDirectory) -> bool:
        """Mark `directory` as the job's, unless it may have been trained with other inputs than today's."""
        if directory.identity_file.exists():  # it was adopted for inputs that have changed since
            return False
        dependencies: Digests = {}
        if not job.spec.file.is_shipped:
            digests = self._trace_first_run(job.spec, directory)
            if reason := _find_unverified_input(job.spec, digests, directory.path):
                logger.info(f"{job}: {directory.path} is not reused, as {reason}")
                return False
            dependencies = {
                name: digest for name, digest in digests.items() if name not in directory.inputs.digests
            }
        with suppress(OSError):  # a read-only directory is checked again by each run
            directory.record_dependencies(dependencies)
        return True

    def _trace_first_run(self, spec: DetectorSpec, directory: JobDirectory) -> Digests:
        from harness.inference.building import trace_first_run

        if spec not in self.first_run_digests:
            trace_first_run(spec, directory.settings["size"])
            path_values = directory.inputs.path_values
            self.first_run_digests[spec] = hash_used_files(spec.file, path_values, self.cache_directory)
        return self.first_run_digests[spec]


def _had_inactive_adapters(spec: DetectorSpec) -> bool:
    """The release froze a random backbone's residual scales at zero, which cancelled its LoRA adapters."""
    options = spec.options.to_python()
    return options.get("tuning") == "lora" and options.get("pretrained") is False and "weights" not in options


def _list_named_files(source: bytes, detector_directory: Path) -> list[Path]:
    """Return the files whose names are string constants in `source`, which the released key covered."""
    constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    names = [constant for constant in constants if isinstance(constant, str) and Path(constant).suffix]
    paths = [find_existing_path(name, start) for name in names for start in (Path(), detector_directory)]
    return [path for path in paths if path and path.is_file()]


def _read_modules(source: bytes, modules_directory: Path) -> Iterator[bytes]:
    """Yield a job's copies of the user's modules, in the order in which the release hashed them."""
    names = _list_imported_packages(source) if modules_directory.is_dir() else []
    for name in names:
        package_files = sorted((modules_directory / name).rglob("*.py"))
        for path in [*modules_directory.glob(f"{name}.py"), *package_files]:
            yield (module_source := path.read_bytes())
            with suppress(SyntaxError):
                imported = _list_imported_packages(module_source)
                names += [package for package in imported if package not in names]


def _list_imported_packages(source: bytes) -> list[str]:
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [
        node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level
    ]
    return sorted({name.partition(".")[0] for name in names})


def _find_unverified_input(spec: DetectorSpec, digests: Digests, job_directory: Path) -> str | None:
    """Return why one of the files in `digests` may not be what the job was trained with, if any may not."""
    file, modules_directory = spec.file, job_directory / SNAPSHOT_DIRECTORY / MODULES
    option_paths = filter(None, map(find_existing_path, iterate_strings(spec.options.to_python())))
    named_files = _list_named_files(file.source, file.path.parent)
    hashed_roots = list(map(make_absolute, [*named_files, *option_paths]))
    copies = {
        copy.relative_to(modules_directory).as_posix(): copy for copy in modules_directory.rglob("*.py")
    }
    start_time = _find_training_start_time(job_directory, file)
    for name, digest in digests.items():
        path = make_absolute(name)
        if not digest or any(is_hashed_with(path, root) for root in hashed_roots):
            continue
        if name.startswith(VARIABLE_PREFIX):
            return f"it may have been trained with another value of {name}"
        module_copies = [copy for module, copy in copies.items() if path.as_posix().endswith(f"/{module}")]
        if any(hash_source(copy.read_bytes()) == hash_source(path.read_bytes()) for copy in module_copies):
            continue
        if module_copies or start_time is None or _get_change_time(path) >= start_time:
            return f"{name} may have changed since it was trained"
    for path in file.namespace.log.list_absent_paths():
        is_project_directory = (
            path.parent.is_dir() and path.parent != Path.cwd() and path.is_relative_to(Path.cwd())
        )
        if is_project_directory and (start_time is None or _get_change_time(path.parent) >= start_time):
            return f"{format_path(path)} may have existed when it was trained"
    return None


def _find_training_start_time(job_directory: Path, file: DetectorFile) -> float | None:
    """Return when the job copied its detector; None if resuming or copying has moved that timestamp."""
    history = job_directory / "history.csv"
    with suppress(OSError, ValueError, KeyError):
        start_time = (job_directory / SNAPSHOT_DIRECTORY / file.path.name).stat().st_mtime
        if not history.exists():  # nothing was trained, so running the job again costs little
            return None
        rows = csv.DictReader(history.read_text(encoding="utf-8").splitlines())
        if history.stat().st_mtime - start_time >= sum(float(row["seconds"]) for row in rows):
            return start_time
    return None


def _get_change_time(path: Path) -> float:
    """Return when `path` last changed, or a directory or link that leads to it from the working directory."""
    ancestors = [parent for parent in path.parents if not Path.cwd().is_relative_to(parent)]
    return max(path.stat().st_ctime, *(entry.lstat().st_ctime for entry in (path, *ancestors)))
