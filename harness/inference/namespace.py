"""Give each user's detector its own instances of the non-library modules that it imports.

A module that Python has cached would hide its imports and reads from the access log, may predate an edit,
and may be another detector's module of the same name.
"""

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from harness.inference.access_log import AccessLog
from harness.inference.locations import format_path, is_library_path, make_absolute

_NEVER_REIMPORTED = ("__main__", "__mp_main__", "harness", "numpy", "torch", "torchvision")
_PRIVATE_PREFIXES = ("harness_detector_", "harness_kept_", "harness_transform_")


class Namespace:
    """One detector's modules, `sys.path` entries and access log. At most one is active in a process.

    `import_directories` are searched after all of `sys.path`, so that a user's `timm.py` or `config.py`
    hides neither a library nor a repository that the detector appends. With `shares_caller_modules`, the
    modules that the caller has imported are used as they are, and are not logged.
    """

    _active: ClassVar["Namespace | None"] = None
    _recording: ClassVar["Namespace | None"] = None
    _retained_entries: ClassVar[list[str]] = []
    _retained_directories: ClassVar[list[str]] = []
    _by_filename: ClassVar[dict[str, "Namespace"]] = {}  # the last one to execute each file without an error

    def __init__(self, import_directories: list[Path]) -> None:
        self.import_directories = list(dict.fromkeys(map(str, import_directories)))
        self.log = AccessLog()
        self.shares_caller_modules = False
        self._shared_names: set[str] = set()
        self.modules: dict[str, ModuleType] = {}
        self.detector_modules: dict[str, ModuleType] = {}
        self._displaced_modules: dict[str, ModuleType] = {}
        self._prepended_entries: list[str] = []
        self._appended_entries: list[str] = []
        self._initial_entries: list[str] = []
        self._is_recording_calls = False

    @classmethod
    def get_recording(cls) -> "Namespace | None":
        return cls._recording

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a top-level module in the import directories. This class is last in `sys.meta_path`."""
        directories = cls._active.import_directories if cls._active else cls._retained_directories
        return PathFinder.find_spec(name, directories) if path is None and directories else None

    def activate(self) -> None:
        """Put this namespace's modules and import directories in place of the active namespace's."""
        if Namespace._active is self:
            return
        if Namespace._active:
            Namespace._active.deactivate()
        Namespace._active = self
        self._displaced_modules = {name: sys.modules[name] for name in self.modules if name in sys.modules}
        sys.modules.update(self.modules | self.detector_modules)
        self._initial_entries = [entry for entry in sys.path if entry not in self._retained_entries]
        sys.path[:] = [*self._prepended_entries, *self._initial_entries, *self._appended_entries]
        if Namespace not in sys.meta_path:
            sys.meta_path.append(Namespace)
        importlib.invalidate_caches()

    def deactivate(self, *, keep_import_paths: bool = False) -> None:
        """Restore the caller's modules and `sys.path`.

        With `keep_import_paths`, this namespace's import paths stay in effect whenever none is active.
        """
        if Namespace._active is not self or Namespace._recording:
            return
        Namespace._active = None
        for name, module in self.modules.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
        sys.modules.update(self._displaced_modules)
        import_entries = self._list_import_entries()
        if keep_import_paths:
            self._retained_entries[:] = dict.fromkeys([*import_entries, *self._retained_entries])
            self._retained_directories[:] = dict.fromkeys(
                [*self.import_directories, *self._retained_directories]
            )
        # The detector may have prepended an entry that was there already.
        other_entries = [entry for entry in sys.path if entry not in import_entries]
        for entry in self._prepended_entries:
            if other_entries.count(entry) > self._initial_entries.count(entry):
                other_entries.remove(entry)
        sys.path[:] = dict.fromkeys([*other_entries, *self._retained_entries])

    def _list_import_entries(self) -> list[str]:
        entries = [*self._prepended_entries, *self._appended_entries]
        return [entry for entry in entries if entry not in self._initial_entries]

    @contextmanager
    def record(self, *, calls: bool = True) -> Iterator[None]:
        """Activate the namespace and log what the user's code uses. `calls` adds `AccessLog.record_calls`."""
        with ExitStack() as stack:
            if Namespace._recording is not self:
                stack.enter_context(self._isolate())
                stack.enter_context(self.log.record_imports_and_opens())
            if calls and not self._is_recording_calls:
                stack.enter_context(self.log.record_calls())
                self._is_recording_calls = True
                stack.callback(setattr, self, "_is_recording_calls", False)
            yield

    @contextmanager
    def _isolate(self) -> Iterator[None]:
        self.activate()
        caller_names = [name for name in _list_user_modules() if name not in self.modules]
        self._shared_names = set(caller_names if self.shares_caller_modules else ())
        hidden_modules = {
            name: sys.modules.pop(name) for name in caller_names if name not in self._shared_names
        }
        previous_entries = list(sys.path)
        Namespace._recording = self
        try:
            yield
        finally:
            Namespace._recording = None
            self.collect_modules()
            user_packages = {name.partition(".")[0] for name in self.modules}
            for name, module in hidden_modules.items():
                is_displaced = name.partition(".")[0] in user_packages
                (self._displaced_modules if is_displaced else sys.modules)[name] = module
            added_entries = list(sys.path)
            for entry in reversed(previous_entries):
                with suppress(ValueError):
                    added_entries.remove(entry)
            leading_entries = sys.path[: len(added_entries)]
            self._prepended_entries[:0] = [entry for entry in added_entries if entry in leading_entries]
            self._appended_entries += [entry for entry in added_entries if entry not in leading_entries]

    def collect_modules(self) -> None:
        """Add the modules imported so far to `modules`. Call it only while recording."""
        shared_packages = {name.partition(".")[0] for name in self._shared_names}
        names = [name for name in _list_user_modules() if name.partition(".")[0] not in shared_packages]
        self.modules = {name: sys.modules[name] for name in names}
        for module in self.modules.values():
            filename = getattr(module, "__dict__", {}).get("__file__")
            if filename and not filename.endswith(".py"):  # an extension module, or bytecode alone
                self.log.add_input_file(make_absolute(filename))

    def run[T](self, function: Callable[[], T]) -> T:
        """Call `function` while recording.

        A module that registers classes with a library may fail when it is executed a second time. Then
        retry with the instances that earlier namespaces made, and inherit all that those have used.
        """
        with self.record():
            try:
                result = function()
            except Exception:
                donors = {self._by_filename.get(filename, self) for filename in self.log.code_filenames}
                if not (usable_donors := [donor for donor in donors - {self} if donor._is_current()]):
                    raise
                for donor in usable_donors:
                    sys.modules.update(donor.modules)
                    self.detector_modules |= donor.detector_modules
                    self.log.merge(donor.log)
                result = function()
        self._by_filename.update(dict.fromkeys(self.log.code_filenames, self))
        return result

    def _is_current(self) -> bool:
        log = self.log
        return all(
            path.is_file() and path.read_bytes() == source for path, source in log.sources.items()
        ) and all(map(log.is_unchanged, log.list_input_files()))

    def list_module_roots(self) -> dict[str, list[Path]]:
        """Return, for each top-level module, the directories from which that name imports it."""
        roots = {
            name: [path.parent for path in _get_module_paths(module) if path.name in (name, f"{name}.py")]
            for name, module in self.modules.items()
            if "." not in name
        }
        return {name: directories for name, directories in roots.items() if directories}

    def resolve_module(self, name: str) -> str | None:
        """Return the file that `import name` would find, before the detector's code changes `sys.path`."""
        spec = PathFinder.find_spec(name, [*list_user_import_paths(), *self.import_directories])
        return format_path(make_absolute(spec.origin)) if spec and spec.origin else None


def list_user_import_paths() -> list[str]:
    """Return the absolute entries of `sys.path`, except those of libraries and of the active namespace."""
    import_entries = (
        Namespace._active._list_import_entries() if Namespace._active else Namespace._retained_entries
    )
    paths = [make_absolute(entry) for entry in sys.path if entry not in import_entries]
    return list(dict.fromkeys(str(path) for path in paths if not is_library_path(path)))


def _list_user_modules() -> list[str]:
    """Return the names in `sys.modules` whose top-level package is no installed library."""
    modules = sys.modules.copy()
    packages = {
        name
        for name, module in modules.items()
        if "." not in name and name not in _NEVER_REIMPORTED and not name.startswith(_PRIVATE_PREFIXES)
        if (paths := _get_module_paths(module)) and not any(map(is_library_path, paths))
    }
    return [name for name in modules if name.partition(".")[0] in packages]


def _get_module_paths(module: ModuleType) -> list[Path]:
    """Return a package's directories, or a module's file. `vars` triggers no lazy module's import."""
    attributes = getattr(module, "__dict__", {})
    locations = list(attributes.get("__path__") or []) or [attributes.get("__file__")]
    return [make_absolute(location) for location in locations if isinstance(location, str)]
