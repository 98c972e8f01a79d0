"""The entries of `train.augment` that are mappings: shipped transforms, and those in a user's file."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    Tag,
    field_serializer,
    model_validator,
)

from harness.config.augmentation import ATTACK_KINDS, FLIPS, AttackKind, Augmentation
from harness.config.validation import OneOrMore, PathText, Settings, normalize_path, optional_field
from harness.errors import describe_non_file, format_suggestion
from harness.utils.hashing import hash_source

CUSTOM_FUNCTION = "transform"
_CUSTOM_SIGNATURE = f"def {CUSTOM_FUNCTION}(image, mask, rng)"

Probability = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class TransformKind:
    """`levels` limits the `range`, if there is one. `defaults` has every key besides `name` and `p`."""

    levels: AttackKind | None = None
    defaults: dict[str, Any] = field(default_factory=dict)


def _create_kind(
    description: str, limits: tuple[float, float], default_range: list[float], **defaults: str
) -> TransformKind:
    levels = AttackKind("", f"{description} from {limits[0]:g} to {limits[1]:g}", *limits)
    return TransformKind(levels, {"range": default_range, **defaults})


def _create_forgery_kind(**defaults: str) -> TransformKind:
    return _create_kind("a fraction of each side", (0.001, 1), [0.05, 0.8], shape="rectangle", **defaults)


_RELATIVE_CHANGE = _create_kind("a relative change", (-1, 1), [-0.1, 0.1])
TRANSFORM_KINDS = {
    **dict.fromkeys(FLIPS, TransformKind()),
    "scale": TransformKind(ATTACK_KINDS["rescale"], {"range": [0.8, 1.2]}),
    "quarter-turns": TransformKind(AttackKind("", "a whole number from 0 to 3", 0, 3, 1), {"range": [0, 3]}),
    "rotation": _create_kind("an angle in degrees", (-180, 180), [-30, 30]),
    **dict.fromkeys(
        ["brightness-contrast", "brightness", "contrast", "colour", "saturation"], _RELATIVE_CHANGE
    ),
    "hue": _create_kind("an angle in degrees", (-180, 180), [-10, 10]),
    "jpeg": TransformKind(ATTACK_KINDS["jpeg"], {"range": [70, 100]}),
    "webp": TransformKind(ATTACK_KINDS["webp"], {"range": [70, 100]}),
    "blur": TransformKind(ATTACK_KINDS["blur"], {"range": [3, 7]}),
    "noise": TransformKind(ATTACK_KINDS["noise"], {"range": [25, 40]}),
    "noise-variance": _create_kind("a variance in squared grey levels", (0, 255**2), [3, 23]),
    "copy-move": _create_forgery_kind(mark="target"),
    "splicing": _create_forgery_kind(),
    "inpainting": _create_forgery_kind(inpainter="either"),
}


class TransformConfig(Settings):
    """A shipped transform. Dumps hold its defaults, so that spelling one out changes no job key."""

    name: str
    """A transform's name, or the path of a Python file that defines one."""
    p: Probability = 0.5
    """The probability that it acts on a sample."""
    range: Annotated[OneOrMore[float], Field(min_length=1, max_length=2)] | None = optional_field(None)
    """The lowest and highest level, drawn uniformly, or a single level. Each transform has a default."""
    shape: Literal["rectangle", "irregular"] | None = optional_field(None)
    """The region of `copy-move`, `splicing` and `inpainting`. Default: `rectangle`."""
    mark: Literal["target", "both"] | None = optional_field(None)
    """Whether `copy-move` marks its `target` as forged, or `both` regions. Default: `target`."""
    inpainter: Literal["telea", "navier-stokes", "either"] | None = optional_field(None)
    """The algorithm of `inpainting`. Default: `either`, with equal probability."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(name := values.get("name"), str):
            return values
        if name not in TRANSFORM_KINDS:
            raise ValueError(f"unknown transform '{name}'; {format_suggestion(name, TRANSFORM_KINDS)}")
        return TRANSFORM_KINDS[name].defaults | {
            key: value for key, value in values.items() if value is not None
        }

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        kind = TRANSFORM_KINDS[self.name]
        if surplus := sorted(self.model_fields_set - {"name", "p", *kind.defaults}):
            raise ValueError(f"'{surplus[0]}' does not apply to {self.name}; remove it")
        if kind.levels and self.range:
            text = ", ".join(f"{level:g}" for level in self.range)
            if not all(map(kind.levels.is_valid_level, self.range)):
                raise ValueError(f"range [{text}]: {self.name} takes {kind.levels.level_description}")
            if self.range != sorted(self.range):
                raise ValueError(f"range [{text}]: write the lower level first")
        return self

    def __str__(self) -> str:
        levels = " to ".join(f"{level:g}" for level in dict.fromkeys(self.range or []))
        defaults = TRANSFORM_KINDS[self.name].defaults
        options = [
            f"{key} {value}"
            for key, value in self
            if key in defaults.keys() - {"range"} and value != defaults[key]
        ]
        return f"{self.name} {levels}".strip() + f" ({', '.join([f'p {self.p:g}', *options])})"


class CustomTransformConfig(Settings):
    """The transform in the file `name`. Further keys are its keyword arguments.

    Validation reads the file and sets `digest`, unless that is given, as in a dump.
    """

    model_config = ConfigDict(extra="allow")

    name: PathText
    p: Probability = 0.5
    digest: str
    _source: bytes | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _hash_file(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict) or "digest" in values:
            return validate(values)
        source = _read_source(normalize_path(values["name"]))
        config = validate(values | {"digest": hash_source(source)})
        _check_signature(config.name, source, config.options)
        config._source = source
        return config

    @field_serializer("name")
    def _serialize_without_local_path(self, name: str) -> str:
        return Path(name).name if Path(name).expanduser().is_absolute() else Path(name).as_posix()

    @property
    def path(self) -> Path:
        """The absolute path of the file, without `..`."""
        path = Path(self.name).expanduser()
        return path.parent.resolve() / path.name

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    def read_source(self) -> bytes:
        """Return the source code that `digest` identifies."""
        source = self._source or _read_source(self.name)
        if hash_source(source) != self.digest:
            raise ValueError(f"{self.name} does not have the digest {self.digest}; remove the key 'digest'")
        return source

    def __str__(self) -> str:
        options = [f"{key} {value}" for key, value in self.options.items()]
        return f"{Path(self.name).name} ({', '.join([f'p {self.p:g}', *options])})"


def _read_source(name: str) -> bytes:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"{name}: {describe_non_file(path)}; its path starts at the working directory")
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from error


def _check_signature(name: str, source: bytes, options: dict[str, Any]) -> None:
    """Check `options` against the function in `source`, without running the file."""
    try:
        functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    except SyntaxError as error:
        raise ValueError(f"{name}:{error.lineno}: {error.msg}") from error
    arguments = functions[CUSTOM_FUNCTION].args if CUSTOM_FUNCTION in functions else None
    if not arguments or len(positional := [*arguments.posonlyargs, *arguments.args]) < 3:
        raise ValueError(f"{name} must define '{_CUSTOM_SIGNATURE}'")
    defaults = [
        *[None] * (len(positional) - len(arguments.defaults)),
        *arguments.defaults,
        *arguments.kw_defaults,
    ]
    parameters = zip([*positional, *arguments.kwonlyargs][3:], defaults[3:], strict=True)
    is_required = {parameter.arg: default is None for parameter, default in parameters}
    if reserved := is_required.keys() & CustomTransformConfig.model_fields.keys():
        raise ValueError(f"{name}: '{min(reserved)}' is a key of the entry itself; rename the parameter")
    if not arguments.kwarg and (unknown := [key for key in options if key not in is_required]):
        raise ValueError(
            f"{name} has no option '{unknown[0]}'; {format_suggestion(unknown[0], ['p', *is_required])}"
        )
    if missing := [key for key in is_required if is_required[key] and key not in options]:
        raise ValueError(f"{name} requires the option '{missing[0]}'; add it")


def _get_entry_tag(value: object) -> str:
    if isinstance(value, dict):
        return "custom" if str(value.get("name")).endswith(".py") else "shipped"
    if isinstance(value, Settings):
        return "custom" if isinstance(value, CustomTransformConfig) else "shipped"
    return "text"


def _reject_bare_name(value: object) -> object:
    if isinstance(value, str) and value not in (*FLIPS, *ATTACK_KINDS):
        name = value if value.endswith(".py") else value.partition(" ")[0]
        if name.endswith(".py") or name in TRANSFORM_KINDS.keys() - {*FLIPS, *ATTACK_KINDS}:
            raise ValueError(f"write '{name}' as a mapping, such as {{name: {name}, p: 0.5}}")
    return value


def _reject_repeated_text(entries: list[Any]) -> list[Any]:
    if repeated := [entry for entry in entries if isinstance(entry, str) and entries.count(entry) > 1]:
        raise ValueError(f"{repeated[0]!r} is listed twice; keep one")
    return entries


AugmentEntry = str | TransformConfig | CustomTransformConfig
_ValidatedEntry = Annotated[
    Annotated[Augmentation, BeforeValidator(_reject_bare_name), Tag("text")]
    | Annotated[TransformConfig, Tag("shipped")]
    | Annotated[CustomTransformConfig, Tag("custom")],
    Discriminator(_get_entry_tag),
]
AugmentList = Annotated[OneOrMore[_ValidatedEntry], AfterValidator(_reject_repeated_text)]
