"""Record the modules that a user's code executes and the files that it reads.

An audit hook sees every file that Python opens. Native readers, such as safetensors and OpenCV, raise no
audit event, so `sys.monitoring` also reports each path that is the first argument of a library's function.
"""

import builtins
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path, PurePath
from stat import S_ISDIR, S_ISREG
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, Literal

from harness.inference.locations import (
    format_path,
    is_credential_path,
    is_library_path,
    is_machine_path,
    is_setting_variable,
    is_temporary_path,
    make_absolute,
)
from harness.utils.hashing import hash_file, hash_json

Caller = Literal["user", "library"]

_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_STAT_FUNCTIONS = {
    id(function) for function in (os.stat, os.lstat, os.access, os.path.exists, os.path.isfile)
}
_MONITORING_TOOL_IDS = (3, 4)  # those that Python assigns to no debugger, coverage tool or profiler

_assigned_variables: set[str] = set()  # by any detector in this process
_current_log: "AccessLog | None" = None
_hook_state = threading.local()


def get_file_stamp(path: Path) -> str:
    """Return a regular file's size and timestamps; else `directory`, `special` or `absent`."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return "absent"
    if not S_ISREG(status.st_mode):
        return "directory" if S_ISDIR(status.st_mode) else "special"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def hash_variable(name: str) -> str:
    """Return a variable's digest; "" if it is unset, or a path, which counts by the files read."""
    value = os.environ.get(name)
    return "" if value is None or (os.sep in value and os.path.lexists(value)) else hash_json(value)


def evaluate_query(query: str) -> str:
    """Return the current result of a key of `AccessLog.queries`, as a digest, since it may be a secret."""
    kind, _, name = query.partition(" ")
    result: object = None
    if kind == "stat":
        result = get_file_stamp(Path(name)), os.path.islink(name) and Path(name).readlink()  # noqa: PTH114
    elif kind == "environ":
        result = os.environ.get(name)
    else:
        with suppress(OSError):
            result = sorted(path.name for path in Path(name).iterdir() if path.name != "__pycache__")
    return hashlib.sha256(ascii(result).encode()).hexdigest()[:16]


@dataclass
class AccessLog:
    """What a user's code has used so far. Paths are absolute.

    `sources` holds each executed module's source, and `stamps` each file's stamp at its first read. `queries`
    holds the existence tests, directory listings and environment variables that may have selected them.
    `variables` holds the digests of those variables that the code read itself and that may be settings.
    """

    code_filenames: set[str] = field(default_factory=set)
    sources: dict[Path, bytes] = field(default_factory=dict)
    stamps: dict[Path, str] = field(default_factory=dict)
    written_paths: set[Path] = field(default_factory=set)
    rewritten_digests: dict[Path, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    new_paths: set[Path] = field(default_factory=set)
    imported_names: set[str] = field(default_factory=set)
    queries: dict[str, str] = field(default_factory=dict)
    start_time_ns: int = field(default_factory=time.time_ns)

    def list_input_files(self) -> list[Path]:
        """Return the files that were read, except modules and the code's own output."""
        for path, digest in list(self.rewritten_digests.items()):
            if not self.is_unchanged(path) and path.is_file() and hash_file(path) == digest:
                self.stamps[path] = get_file_stamp(
                    path
                )  # as for a configuration that is saved where it was read
        rewritten_paths = set(filter(self.is_unchanged, self.rewritten_digests))
        excluded = {*(self.written_paths - rewritten_paths), *self.sources, *map(Path, self.code_filenames)}
        return [path for path in self.stamps if path not in excluded and not is_credential_path(path)]

    def list_absent_paths(self) -> list[Path]:
        """Return the paths whose existence the code has tested, and that still do not exist."""
        paths = [
            make_absolute(query.removeprefix("stat ")) for query in self.queries if query.startswith("stat ")
        ]
        return [path for path in paths if path not in self.written_paths and get_file_stamp(path) == "absent"]

    def list_variables(self) -> dict[str, str]:
        """Return `variables`, except those that a detector's code assigns."""
        return {name: digest for name, digest in self.variables.items() if name not in _assigned_variables}

    def is_unchanged(self, path: Path) -> bool:
        return get_file_stamp(path) == self.stamps[path]

    def add_input_file(self, path: Path) -> None:
        if (stamp := get_file_stamp(path)) in ("directory", "special", self.stamps.get(path)):
            return
        is_new = stamp != "absent" and path.stat().st_ctime_ns > self.start_time_ns
        # A subprocess writes unobserved. Its output is new, and either temporary or written more than once.
        if path in self.new_paths or (is_new and is_temporary_path(path) and path not in self.stamps):
            self.written_paths.add(path)
        elif is_new and path not in self.stamps:
            self.new_paths.add(path)
        self.stamps.setdefault(path, stamp)

    def merge(self, other: "AccessLog") -> None:
        self.code_filenames |= other.code_filenames
        self.sources |= other.sources
        self.stamps |= other.stamps
        self.written_paths |= other.written_paths
        self.imported_names |= other.imported_names
        self.queries |= other.queries
        self.variables |= other.variables

    @contextmanager
    def record_imports_and_opens(self) -> Iterator[None]:
        """Record through the audit hook and the source loader. This is cheap enough for a whole job."""
        global _current_log
        _install_audit_hook()
        previous_log, _current_log = _current_log, self
        try:
            with _replace_method(SourceFileLoader, "get_code", self._get_code):
                yield
        finally:
            _current_log = previous_log

    @contextmanager
    def record_calls(self) -> Iterator[None]:
        """Also record paths passed to native code, existence tests and environment variables."""
        monitoring = sys.monitoring
        tool_id = next(filter(lambda tool_id: not monitoring.get_tool(tool_id), _MONITORING_TOOL_IDS))
        known_paths = set(self.stamps)
        monitoring.use_tool_id(tool_id, "forgery-harness")
        monitoring.register_callback(tool_id, monitoring.events.CALL, self._handle_call)
        monitoring.restart_events()
        monitoring.set_events(tool_id, monitoring.events.CALL)
        try:
            with _replace_method(type(os.environ), "__getitem__", self._get_variable):
                yield
        finally:
            monitoring.set_events(tool_id, monitoring.events.NO_EVENTS)
            monitoring.register_callback(tool_id, monitoring.events.CALL, None)
            monitoring.free_tool_id(tool_id)
            # A call does not say whether it reads or writes, as cv2.imread and cv2.imwrite show.
            self.written_paths |= {
                path for path in self.stamps.keys() - known_paths if not self.is_unchanged(path)
            }

    def _find_caller(self, frame: FrameType | None, *, is_import: bool = False) -> Caller | None:
        """Return who acts in `frame`: the user's code, a library that it called, or (None) neither."""
        caller: Caller = "user"
        while frame:
            filename, function_name = frame.f_code.co_filename, frame.f_code.co_name
            if filename in self.code_filenames:
                return caller
            module_name = str(frame.f_globals.get("__name__")).partition(".")[0]
            if filename.startswith("<frozen importlib"):
                if not is_import and function_name != "get_data":  # pkgutil.get_data reads package data
                    return None
            elif module_name == "linecache" or (function_name == "<module>" and _is_library_file(filename)):
                return None
            elif module_name not in sys.stdlib_module_names:
                caller = "library"
            frame = frame.f_back
        return None

    def _select_path(self, argument: object, frame: FrameType | None) -> Path | None:
        """Return `argument` as an absolute path if it is one of the user's, accessed on the user's behalf."""
        if not isinstance(argument, str | bytes | os.PathLike) or not (caller := self._find_caller(frame)):
            return None
        path = make_absolute(os.fsdecode(argument))
        return None if is_library_path(path) or (caller == "library" and is_machine_path(path)) else path

    def _add_query(self, query: str) -> None:
        if query not in self.queries:
            self.queries[query] = evaluate_query(query)

    def handle_audit_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if event == "import":
            if self._find_caller(frame) == "user":
                self.imported_names.add(arguments[0].partition(".")[0])
        elif event == "os.putenv":
            if self._find_caller(frame):
                _assigned_variables.add(os.fsdecode(arguments[0]))
        elif event == "os.rename":
            if path := self._select_path(arguments[1], frame):
                self.written_paths.add(path)
        elif path := self._select_path("." if arguments[0] is None else arguments[0], frame):
            if event != "open":
                self._add_query(f"listdir {format_path(path)}")
            elif arguments[2] & _WRITE_FLAGS:
                if path in self.stamps and path not in self.written_paths and path.is_file():
                    self.rewritten_digests[path] = hash_file(path)
                self.written_paths.add(path)
            else:
                self.add_input_file(path)

    def _handle_call(self, code: CodeType, offset: int, function: object, first_argument: object) -> object:
        """Return DISABLE for a call site that passes no path to a library, so that it is reported once."""
        is_stat = id(function) in _STAT_FUNCTIONS
        if not is_stat and not (
            issubclass(type(first_argument), str | PurePath) and self._may_read(function)
        ):
            return sys.monitoring.DISABLE
        with _suspend_hooks() as was_suspended:
            if not was_suspended and (path := self._select_path(first_argument, sys._getframe(1))):
                if is_stat:
                    self._add_query(f"stat {format_path(path)}")
                elif get_file_stamp(path) != "absent":
                    self.add_input_file(path)
        return None

    def _may_read(self, function: object) -> bool:
        """The standard library raises audit events, and the calls within our own code are monitored."""
        if getattr(getattr(function, "__code__", None), "co_filename", None) in self.code_filenames:
            return False
        if not isinstance(module_name := getattr(function, "__module__", None), str):
            return isinstance(function, BuiltinFunctionType) and function.__self__ is None
        if module_name == "builtins":  # also what a class written in Rust reports, such as safe_open
            return not hasattr(builtins, getattr(function, "__name__", ""))
        package_name = module_name.partition(".")[0]
        return package_name != "harness" and package_name not in sys.stdlib_module_names

    def _get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        """Compile the user's modules from source: bytecode goes stale if an edit keeps size and mtime."""
        path = make_absolute(loader.path)
        if is_library_path(path) or not self._find_caller(sys._getframe(2), is_import=True):
            return original(loader, name)
        with _suspend_hooks():
            source = self.sources[path] = path.read_bytes()
        self.code_filenames.add(str(path))
        return loader.source_to_code(source, str(path))

    def _get_variable(self, original: Callable[..., str], environment: object, name: str) -> str:
        with _suspend_hooks() as was_suspended:
            if not was_suspended and isinstance(name, str) and self._find_caller(sys._getframe(2)) == "user":
                self._add_query(f"environ {name}")
                if is_setting_variable(name) and self._is_read_directly(sys._getframe(2)):
                    self.variables.setdefault(name, hash_variable(name))
        return original(environment, name)

    def _is_read_directly(self, frame: FrameType) -> bool:
        """Return whether the user's code called `os.getenv` or a method of `os.environ` in `frame`."""
        while frame.f_back and frame.f_code.co_name in ("get", "getenv", "__contains__", "setdefault"):
            if frame.f_code.co_filename in self.code_filenames:
                break
            frame = frame.f_back
        return frame.f_code.co_filename in self.code_filenames


@cache
def _is_library_file(filename: str) -> bool:
    return not filename.startswith("<") and is_library_path(make_absolute(filename))


@contextmanager
def _replace_method(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Call `wrapper(original, *arguments)` in place of the method `name` of the class `owner`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(original, *arguments))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _suspend_hooks() -> Iterator[bool]:
    """Keep this module's own file accesses out of the log. Yield whether the hooks were suspended already."""
    was_suspended = getattr(_hook_state, "suspended", False)
    _hook_state.suspended = True
    try:
        yield was_suspended
    finally:
        _hook_state.suspended = was_suspended


@cache
def _install_audit_hook() -> None:
    """Install the hook on first use, since Python cannot remove one."""
    events = frozenset({"open", "import", "os.listdir", "os.scandir", "os.rename", "os.putenv"})

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and (log := _current_log):
            with _suspend_hooks() as was_suspended:
                if not was_suspended:
                    log.handle_audit_event(event, arguments, sys._getframe().f_back)

    sys.addaudithook(hook)
