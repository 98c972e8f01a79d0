"""Read a detector file's metadata, import its class, and validate its options."""

import ast
import inspect
import json
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from harness.config.catalog import ONNX_DETECTOR, get_entry_name, is_shipped_detector, is_wrapper_detector
from harness.config.released import RELEASED, ReleasedWeights
from harness.config.validation import format_validation_error
from harness.config.yaml_loader import Node
from harness.errors import HarnessError
from harness.inference.namespace import Namespace
from harness.utils.hashing import hash_json

if TYPE_CHECKING:
    from harness.detector import Detector


class DetectorFile:
    """Read once, so that an edit during a run cannot put new code's results under the old code's key.

    Nothing in the file runs before `load_class`. It can import modules from `import_directories`, by default
    its own directory and the working directory.
    """

    def __init__(self, path: Path, import_directories: list[Path] | None = None) -> None:
        self.path, self.name, self.source = path, get_entry_name(path), path.read_bytes()
        self.location, self.is_shipped = path.resolve(), is_shipped_detector(path)
        self.is_wrapper = is_wrapper_detector(path)  # its siblings must not hide the model's modules
        file_directories = [] if self.is_wrapper else [self.location.parent]
        self.import_directories = import_directories or [*file_directories, Path.cwd()]
        self._namespace: Namespace | None = None
        try:
            self.syntax_tree = ast.parse(self.source, str(path))
        except SyntaxError as error:
            raise HarnessError(f"{path}:{error.lineno}: {error.msg}") from error
        constants = _parse_class_constants(self.syntax_tree)
        self.title, self.paper = constants.get("title", self.name), constants.get("paper", "")
        self.fidelity, self.departures = constants.get("fidelity", ""), constants.get("departures", "")
        self.checkpoint_antialias = constants.get("checkpoint_antialias") != "False"
        self.inference_mode = constants.get("inference_mode", "")
        if self.inference_mode in ("True", "False", "None"):  # a flag of the user's, with the same name
            self.inference_mode = ""
        self.version = int(constants["version"]) if self.is_shipped else None
        self.summary = (ast.get_docstring(self.syntax_tree) or "").partition("\n")[0]
        self.option_defaults, self.path_options = _parse_options(self.syntax_tree)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, in this process or another, starts with an empty namespace."""
        return vars(self) | {"_namespace": None}

    @property
    def released(self) -> ReleasedWeights | None:
        """The published weights that the detector's class declares, parsed without running the file."""
        node = _find_released_value(self.syntax_tree)
        if node is None:
            return None
        location = f"{self.path}:{node.lineno}"
        try:
            fields = ast.literal_eval(node)
        except (ValueError, TypeError) as error:
            raise HarnessError(f"{location}: 'released' must be a literal, with no names or calls") from error
        try:
            return None if fields is None else ReleasedWeights.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(["released", *map(str, first["loc"])])
            raise HarnessError(f"{location}: {key}: {first['msg']}") from error

    @property
    def namespace(self) -> Namespace:
        """A detector that another one builds shares its namespace."""
        self._namespace = self._namespace or Namespace(self.import_directories)
        return Namespace.get_recording() or self._namespace

    def reset_namespace(self) -> None:
        self._namespace = None

    def record_accesses(self, *, calls: bool = True) -> AbstractContextManager[None]:
        """Log what a user's detector uses within the block; see `Namespace.record`."""
        return nullcontext() if self.is_shipped else self.namespace.record(calls=calls)

    def call_recorded[T](self, function: Callable[[], T]) -> T:
        """Call `function`, which runs this file's code, and log what a user's detector uses."""
        from harness.inference.precision import enforce_float32

        if self.is_shipped:
            return function()
        with enforce_float32():  # a precision that the code selects must not outlast the call
            return self.namespace.run(function)

    def is_default(self, name: str, value: object) -> bool:
        """Return whether the JSON `value` equals the option's literal default, in type too."""
        defaults = self.option_defaults
        return name in defaults and json.dumps(defaults[name], default=repr) == json.dumps(value)

    def _import_module(self) -> ModuleType:
        filename = str(self.location)
        name = f"harness_detector_{hash_json(filename, self.source.hex())}"
        modules = sys.modules if self.is_shipped else self.namespace.detector_modules

        def execute_module() -> None:
            if name not in modules:
                module = ModuleType(name)
                module.__file__ = filename
                sys.modules[name] = module
                try:
                    exec(compile(self.source, filename, "exec"), vars(module))
                except BaseException:
                    del sys.modules[name]
                    raise
                modules[name] = module

        if not self.is_shipped:
            self.namespace.activate()
            self.namespace.log.code_filenames.add(filename)
            if self.namespace is not self._namespace:
                self.namespace.log.sources[self.location] = self.source
        if name not in modules:
            self.call_recorded(execute_module)
        sys.modules[name] = modules[name]
        return modules[name]

    def load_class(self) -> "type[Detector]":
        """Run the file and return the one `Detector` subclass that it defines."""
        from harness.detector import Detector

        try:
            module = self._import_module()
        except Exception as error:
            raise HarnessError(f"{self.path} cannot be imported: {self.format_exception(error)}") from error
        classes = {
            member
            for member in vars(module).values()
            if isinstance(member, type) and issubclass(member, Detector)
            if member.__module__ == module.__name__
        }
        if len(classes) != 1:
            raise HarnessError(f"{self.path} defines {len(classes)} Detector subclasses; expected 1")
        return classes.pop()

    def get_option_types(self) -> dict[str, Any]:
        """Return the annotation and the default of each keyword argument of the detector's `__init__`."""
        constructor = self.load_class().__init__
        try:
            hints = get_type_hints(constructor, include_extras=True)
        except NameError as error:
            raise HarnessError(f"{self.path}: unresolved option annotation: {error}; import it") from error
        return {
            name: (hints.get(name, Any), ... if option.default is option.empty else option.default)
            for name, option in list(inspect.signature(constructor).parameters.items())[1:]
            if option.kind not in (option.VAR_POSITIONAL, option.VAR_KEYWORD)
        }

    def validate_options(self, options: Node) -> dict[str, Any]:
        """Validate a protocol's options against the annotations of the detector's `__init__`."""
        config = ConfigDict(
            extra="forbid", strict=True, arbitrary_types_allowed=True, protected_namespaces=()
        )
        model = create_model("Options", __config__=config, **self.get_option_types())
        try:
            # As JSON, so that a list is accepted for a tuple, and a string for a path.
            validated = model.model_validate_json(json.dumps(options.to_python(keep_null=True)))
        except ValidationError as error:
            raise HarnessError(
                format_validation_error(error, model, options, f"{self.name} options")
            ) from error
        return {name: getattr(validated, name) for name in validated.model_fields_set}

    def format_exception(self, error: Exception) -> str:
        """Format `error` on one line, with the innermost line of this file in its traceback."""
        if isinstance(error, HarnessError):
            return str(error)
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(self.location)]
        location = f" ({self.path.name}, line {lines[-1]})" if lines else ""
        message = str(error).partition("\n")[0]
        return ", ".join([f"{type(error).__name__}: {message}{location}", *getattr(error, "__notes__", [])])


def _parse_class_constants(module: ast.Module) -> dict[str, str]:
    return {
        ast.unparse(line.targets[0] if isinstance(line, ast.Assign) else line.target): str(line.value.value)
        for block in module.body
        if isinstance(block, ast.ClassDef)
        for line in block.body
        if isinstance(line, ast.Assign | ast.AnnAssign) and isinstance(line.value, ast.Constant)
    }


def _find_released_value(module: ast.Module) -> ast.expr | None:
    values = (
        line.value
        for block in module.body
        if isinstance(block, ast.ClassDef)
        for line in block.body
        if isinstance(line, ast.Assign | ast.AnnAssign)
        and ast.unparse(line.targets[0] if isinstance(line, ast.Assign) else line.target) == "released"
    )
    return next(values, None)


def _parse_options(module: ast.Module) -> tuple[dict[str, Any], set[str]]:
    """Return the literal defaults of the detector's `__init__`, and the parameters annotated as paths."""
    constructors = [
        statement.args
        for block in module.body
        if isinstance(block, ast.ClassDef)
        and any(ast.unparse(base).endswith("Detector") for base in block.bases)
        for statement in block.body
        if isinstance(statement, ast.FunctionDef) and statement.name == "__init__"
    ]
    if len(constructors) != 1:
        return {}, set()
    (arguments,) = constructors
    parameters = [*arguments.args, *arguments.kwonlyargs]
    defaults = {}
    for parameter, node in zip(
        parameters[::-1], [*arguments.defaults, *arguments.kw_defaults][::-1], strict=False
    ):
        with suppress(ValueError):  # not a literal
            defaults[parameter.arg] = ast.literal_eval(node or ast.Pass())
    annotations = {parameter.arg: parameter.annotation for parameter in parameters}
    return defaults, {name for name, node in annotations.items() if node and "Path" in ast.unparse(node)}


@dataclass(frozen=True, eq=False)
class DetectorSpec:
    """A detector with its options: one row of the leaderboard."""

    label: str
    file: DetectorFile
    options: Node
    training_overrides: Node
    cli_arguments: tuple[str, ...] = ()  # the command-line arguments that add an ad hoc detector
    inference_overrides: Node = field(default_factory=lambda: Node({}, ""))
    size: int | None = None
    checkpoint: str | None = None
    finetune: bool = False
    trained_on: tuple[str, ...] = ()

    @property
    def is_frozen(self) -> bool:
        """Whether the row evaluates its checkpoint, and is never trained."""
        return bool(self.checkpoint) and not self.finetune

    @property
    def weights_source(self) -> str | None:
        """Its checkpoint, or its ONNX graph, which also holds weights that were trained elsewhere."""
        is_graph = self.file.is_wrapper and self.file.name == ONNX_DETECTOR
        return self.checkpoint or (self.options.to_python().get("file") if is_graph else None)

    @property
    def released(self) -> ReleasedWeights | None:
        """The description of its checkpoint, if that is `released`."""
        return self.file.released if self.checkpoint == RELEASED else None

    @property
    def is_ad_hoc(self) -> bool:
        return bool(self.cli_arguments)
