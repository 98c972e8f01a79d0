"""Copy into a job's directory all that is needed to build its detector again."""

import ast
import os
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import version
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from harness.artifacts.job_inputs import find_existing_path, list_used_files
from harness.inference.locations import is_hidden_path, is_machine_path, make_absolute
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.utils.hashing import hash_file, hash_json

SNAPSHOT_DIRECTORY = "detector"
MODULES = "modules"  # where job format 2 has the user's modules
SNAPSHOT_FILE_KEY = "$kept"  # the option value {"$kept": path} refers to that path in the snapshot
_PROJECT = "project"
_PACKAGE = Path(__file__).parents[1]


def hash_shared_sources() -> str:
    """Return a digest of `harness.Detector` and `harness.nn`, which a job does not copy."""
    files = [_PACKAGE / "detector.py", *sorted((_PACKAGE / "nn").glob("*.py"))]
    return hash_json(list(map(hash_file, files)))


class Snapshot:
    """The `detector/` directory of a job in training. Creating an instance empties it.

    The user's modules and files keep their positions relative to the working directory and the detector's
    file, so that computed paths lead to the copies. The `backbone_files` are in the trained weights already.
    """

    def __init__(
        self,
        spec: DetectorSpec,
        path_values: Collection[str],
        backbone_files: set[Path],
        job_directory: Path,
    ) -> None:
        self.spec, self.path_values, self.root = spec, path_values, job_directory / SNAPSHOT_DIRECTORY
        self.backbone_files = {path.resolve() for path in backbone_files}
        self.copied_paths: list[Path] = []
        self.project_root: Path | None = None
        if self.root.exists():
            shutil.rmtree(self.root)
        self._write_file(spec.file.path.name, spec.file.source)
        options = spec.options.to_python(keep_null=True)
        # A wrapped model is copied among the used files, since it finds its modules and data by its position.
        self.model_path = make_absolute(Path(options["file"]).expanduser()) if spec.file.is_wrapper else None
        if self.model_path:
            self.path_values = set(path_values) - {options["file"]}
        self.copy_used_files()
        if self.model_path not in self.copied_paths:
            self.model_path, self.path_values = None, path_values
        self.options = self._copy_option(options)

    def copy_used_files(self) -> None:
        """Copy the files used since the last call. Hidden files, which may be secret, are skipped."""
        file = self.spec.file
        if file.is_shipped:
            return
        log, (modules, files) = file.namespace.log, list_used_files(file, self.path_values)
        files = [
            path
            for path in files
            if path.is_file() and log.is_unchanged(path) and path.resolve() not in self.backbone_files
            if not is_hidden_path(path) and not is_machine_path(path)
        ]
        if not (new_paths := [path for path in modules + files if path not in self.copied_paths]):
            return
        self._extend_project_root([Path.cwd(), file.location.parent, *(path.parent for path in new_paths)])
        self._write_file(self._get_copy_name(file.location), file.source)
        for path in new_paths:
            if path in log.sources:
                self._write_file(self._get_copy_name(path), log.sources[path])
            else:
                self._copy_path(path, self._get_copy_name(path))
        self.copied_paths += new_paths

    def describe(self) -> dict[str, Any]:
        """Return the entry `detector` of `job.json`. Call it while the detector's namespace is recording."""
        file = self.spec.file
        description: dict[str, Any] = {
            "file": file.path.name,
            "options": self.options,
            "moved": self._map_path_constants(),
            "digests": {
                path.relative_to(self.root).as_posix(): hash_file(path)
                for path in sorted(filter(Path.is_file, self.root.rglob("*")))
            },
            "shared_code": hash_shared_sources(),
            "harness": version("forgery-harness"),
        }
        if file.is_shipped:
            return description
        if self.model_path:
            description["options"] = self.options | {
                "file": {SNAPSHOT_FILE_KEY: self._get_copy_name(self.model_path)}
            }
        log = file.namespace.log
        used_files = [path for path in (*log.sources, *log.list_input_files()) if path.is_file()]
        other_files = [path for path in used_files if path not in self.copied_paths]
        description["uncopied_digests"] = sorted(
            hash_file(path) for path in other_files if path.resolve() not in self.backbone_files
        )
        if self.project_root:
            file.namespace.collect_modules()
            description["location"] = self._get_copy_name(file.location)
            description["working_directory"] = self._get_copy_name(Path.cwd())
            description["modules"] = {}
            for name, roots in file.namespace.list_module_roots().items():
                if copied := [root for root in roots if self._has_copies(root / name, root / f"{name}.py")]:
                    description["modules"][name] = list(map(self._get_copy_name, copied))
        return description

    def _has_copies(self, *paths: Path) -> bool:
        return any(copied.is_relative_to(path) for path in paths for copied in self.copied_paths)

    def _map_path_constants(self) -> dict[str, str]:
        """Map each string in the detector's source that is a copied file's path, or an absolute parent's."""
        syntax = self.spec.file.syntax_tree
        constants = {node.value for node in ast.walk(syntax) if isinstance(node, ast.Constant)}
        return {
            text: self._get_copy_name(make_absolute(path))
            for text in sorted(constant for constant in constants if isinstance(constant, str))
            if not text.endswith("/")
            and (path := find_existing_path(text))
            and self._has_copies(make_absolute(path))
            if (path.is_absolute() or (path.is_file() and path.suffix))
            and make_absolute(path).is_relative_to(self.project_root or path)
        }

    def _extend_project_root(self, directories: list[Path]) -> None:
        previous_root = self.project_root
        self.project_root = Path(os.path.commonpath(filter(None, [previous_root, *directories])))
        if previous_root and previous_root != self.project_root:
            moved = (self.root / _PROJECT).rename(self.root / f".{_PROJECT}")
            (target := self.root / self._get_copy_name(previous_root)).parent.mkdir(parents=True)
            moved.rename(target)

    def _get_copy_name(self, path: Path) -> str:
        assert self.project_root
        return (_PROJECT / path.relative_to(self.project_root)).as_posix()

    def _copy_option(self, value: Any) -> Any:
        """Return the JSON `value` with each path replaced by a reference to its copy."""
        if isinstance(value, dict):
            return {key: self._copy_option(element) for key, element in value.items()}
        if isinstance(value, list):
            return list(map(self._copy_option, value))
        if not isinstance(value, str) or value not in self.path_values:
            return value
        path = Path(value).expanduser()
        source = path.resolve()
        name = f"files/{hash_json(str(source))}/{path.name or source.name}"
        contains_job = self.root.resolve().is_relative_to(source)
        if source not in self.backbone_files and not contains_job and not (self.root / name).exists():
            self._copy_path(source, name)
        return {SNAPSHOT_FILE_KEY: name}

    def _copy_path(self, source: Path, name: str) -> None:
        (target := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source, target)

    def _write_file(self, name: str, content: bytes) -> None:
        (target := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)


def load_snapshot(root: Path, description: Mapping[str, Any]) -> "tuple[DetectorFile, AliasFinder]":
    """Return the detector in the snapshot `root` and its modules' finder, given `Snapshot.describe()`."""
    if "location" in description:
        module_roots = description["modules"]
    else:  # job format 2, or a detector that uses no other file
        paths = [Path(name) for name in description["digests"]]
        module_roots = {
            path.parts[1].removesuffix(".py"): [MODULES] for path in paths if path.parts[0] == MODULES
        }
    directories = list(dict.fromkeys(root / name for names in module_roots.values() for name in names))
    path = root / description.get("location", description["file"])
    file, names = DetectorFile(path, [path.parent, *directories]), frozenset(module_roots)
    package = _SnapshotPackage(f"harness_kept_{hash_json(str(root), description['digests'])}", names)
    if names and package.name not in sys.modules:
        spec = ModuleSpec(package.name, None, is_package=True)
        spec.submodule_search_locations = list(map(str, directories))
        sys.modules[package.name] = module_from_spec(spec)
        sys.meta_path.insert(0, package)
    if names or description["moved"]:
        moved = {name: str(root / copy) for name, copy in description["moved"].items()}
        file.source = ast.unparse(_ImportRewriter(package, moved).visit(file.syntax_tree)).encode()
    return file, AliasFinder(package)


@dataclass(frozen=True)
class _SnapshotPackage:
    """Find the snapshot's modules, under private names: NAME.my_layers for my_layers."""

    name: str
    modules: frozenset[str]

    def has_module(self, module: str) -> bool:
        return module.partition(".")[0] in self.modules

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{self.name}.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin, self)
        return spec


@dataclass(frozen=True)
class AliasFinder(Loader):
    """Resolve the original names of the snapshot's modules, for `importlib.import_module` and `pickle`."""

    package: _SnapshotPackage

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if self.package.has_module(name) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"{self.package.name}.{module.__name__}")


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, package: _SnapshotPackage) -> None:
        super().__init__(name, path)
        self.package = package

    def get_code(self, fullname: str) -> CodeType:
        syntax = _ImportRewriter(self.package, {}).visit(ast.parse(self.get_data(self.path), self.path))
        code: CodeType = compile(ast.fix_missing_locations(syntax), self.path, "exec")
        return code


class _ImportRewriter(ast.NodeTransformer):
    def __init__(self, package: _SnapshotPackage, moved: Mapping[str, str]) -> None:
        self.package, self.moved = package, moved

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        lines: list[ast.stmt] = []
        for alias in node.names:
            if not self.package.has_module(alias.name):
                lines.append(ast.Import([alias]))
                continue
            lines.append(ast.Import([ast.alias(f"{self.package.name}.{alias.name}", alias.asname)]))
            if not alias.asname:  # 'import a.b' binds a
                lines.append(ast.ImportFrom(self.package.name, [ast.alias(alias.name.partition(".")[0])], 0))
        return [ast.copy_location(line, node) for line in lines]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if not node.level and self.package.has_module(node.module or ""):
            node.module = f"{self.package.name}.{node.module}"
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_sibling_path = isinstance(node.func, ast.Attribute) and node.func.attr == "with_name"
        return node if is_sibling_path else self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        if isinstance(node.value, str):
            node.value = self.moved.get(node.value, node.value)
        return node
