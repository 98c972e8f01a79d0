"""The optimizer, the learning-rate schedule and early stopping, in a protocol's `train` section."""

import inspect
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from harness.config.validation import Settings, optional_field
from harness.utils.limits import MAX_EPOCHS

Rate = Annotated[float, Field(ge=0, lt=1)]
Epochs = Annotated[int, Field(gt=0, le=MAX_EPOCHS)]
NonNegative = Annotated[float, Field(ge=0)]

_ADAM_BETAS = [0.9, 0.999]
# The default hyperparameters of the optimizers that are torch's own, and are validated without importing it.
TORCH_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adam": {"betas": _ADAM_BETAS},
    "adamw": {"betas": _ADAM_BETAS},
    "sgd": {"momentum": 0.9},
}


@cache
def _get_optimizer_defaults(name: str) -> dict[str, Any]:
    """Return the default `betas` and `momentum`, if `name` takes them. Raise ValueError if it is unusable."""
    if name in TORCH_OPTIMIZERS:
        return TORCH_OPTIMIZERS[name]
    optim = import_module("timm.optim")

    if name not in (names := optim.list_optimizers()):
        matches = get_close_matches(name.lower(), TORCH_OPTIMIZERS, cutoff=0.75)
        if matches := matches or get_close_matches(name.lower(), map(str, names)):
            raise ValueError(f"unknown value '{name}'; did you mean '{matches[0]}'?")
        choices = f"{', '.join(TORCH_OPTIMIZERS)}, or timm.optim.list_optimizers()"
        raise ValueError(f"unknown value '{name}'; choose from {choices}")
    if (info := optim.get_optimizer_info(name)).second_order:
        raise ValueError(f"'{name}' needs second derivatives, which training does not compute; use adamw")
    try:
        signature = inspect.signature(optim.get_optimizer_class(name))
    except (AssertionError, ImportError) as error:
        raise ValueError(f"'{name}' is not available: {error}; choose another optimizer") from error
    defaults: dict[str, Any] = {"momentum": 0.9} if info.has_momentum else {}
    if info.has_betas and (parameter := signature.parameters.get("betas")):
        defaults["betas"] = parameter.default and list(parameter.default)
    return defaults


@dataclass(frozen=True)
class _OptimizersTaking:
    """The names of the optimizers that take the hyperparameter `key`."""

    key: str

    def __contains__(self, name: object) -> bool:
        with suppress(ValueError):
            return isinstance(name, str) and self.key in _get_optimizer_defaults(name)
        return False


class _NamedChoice(Settings):
    """A choice by `name`. `key_applies_to` has the names that accept each key that not all of them do."""

    name: str
    key_applies_to: ClassVar[dict[str, Container[str]]]

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        for key, names in self.key_applies_to.items():
            if key in self.model_fields_set and self.name not in names:
                examples = names if isinstance(names, tuple) else [n for n in TORCH_OPTIMIZERS if n in names]
                raise ValueError(
                    f"'{key}' is a setting of {' and '.join(examples)}, not {self.name}; remove it"
                )
        return self

    @model_serializer(mode="wrap")
    def _serialize_applicable_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {
            key: value
            for key, value in dump(self).items()
            if self.name in self.key_applies_to.get(key, (self.name,))
        }

    def format_summary(self) -> str:
        shown = [
            self._format_setting(key, value) for key, value in self.model_dump().items() if key != "name"
        ]
        return f"{self.name} ({', '.join(filter(None, shown))})" if any(shown) else self.name

    def _format_setting(self, key: str, value: Any) -> str:
        return "" if value in (0, None, _ADAM_BETAS) else f"{key} {value}"


class ParameterGroupConfig(Settings):
    match: Annotated[str, Field(min_length=1)]
    """A shell-style pattern for whole parameter names, such as `encoder.*`."""
    lr_scale: NonNegative = optional_field(1.0)
    """The multiplier of the learning rate."""
    weight_decay: NonNegative | None = optional_field(None)
    """The weight decay coefficient. Default: the optimizer's."""

    def format_summary(self) -> str:
        settings = [f"{key} {value}" for key, value in self.model_dump(exclude={"match"}).items()]
        return f"{' and '.join(settings) or 'defaults'} for `{self.match}`"


class OptimizerConfig(_NamedChoice):
    name: str = "adam"
    """`adam`, `adamw`, `sgd`, or a first-order optimizer of timm. `optimizer: NAME` is the short form."""
    lr: Annotated[float, Field(gt=0)] = 1e-3
    """The initial learning rate, after any warm-up."""
    weight_decay: NonNegative = 0.0
    """The weight decay coefficient."""
    betas: Annotated[list[Rate], Field(min_length=2, max_length=3)] | None = _ADAM_BETAS
    """The decay rates of the moment estimates. timm's optimizers default to their own."""
    momentum: Rate = 0.9
    """For `sgd` and others with momentum: the momentum factor."""
    decay_norm_and_bias: bool = optional_field(True)
    """Whether weight decay also applies to biases and other one-dimensional parameters."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = optional_field(None)
    """The learning-rate multiplier per layer of a timm backbone, from the head towards the input."""
    groups: list[ParameterGroupConfig] = optional_field([])
    """Settings by parameter name. A parameter belongs to the first group that matches it."""
    key_applies_to = {key: _OptimizersTaking(key) for key in ("betas", "momentum")}

    @model_validator(mode="before")
    @classmethod
    def _fill_default_betas(cls, values: Any) -> Any:
        """State the optimizer's own default, so that the job key distinguishes it from Adam's."""
        name = values.get("name") if isinstance(values, dict) else None
        if name in _OptimizersTaking("betas") and name not in TORCH_OPTIMIZERS:
            return {"betas": _get_optimizer_defaults(name)["betas"]} | values
        return values

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        _get_optimizer_defaults(name)
        return name

    @model_validator(mode="after")
    def _validate_beta_count(self) -> Self:
        default = _get_optimizer_defaults(self.name).get("betas", _ADAM_BETAS)
        if self.betas != default and len(self.betas or ()) != (count := len(default or _ADAM_BETAS)):
            raise ValueError(f"'betas' of {self.name} should list {count} numbers, not {self.betas}")
        return self

    @property
    def depends_on_detector(self) -> bool:
        """Whether these settings can be validated only with the detector's parameters."""
        return bool(self.groups or self.layer_decay) or self.name not in TORCH_OPTIMIZERS

    def _format_setting(self, key: str, value: Any) -> str:
        if key == "groups":
            return ", ".join(group.format_summary() for group in self.groups)
        if key == "decay_norm_and_bias":
            return "no decay on norms and biases"
        return super()._format_setting(key, value)


class ScheduleConfig(_NamedChoice):
    name: Literal["constant", "plateau", "step", "cosine", "linear", "poly"] = "constant"
    """The learning-rate schedule. `schedule: NAME` is the short form."""
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """For `plateau` and `step`: the multiplier of the learning rate at each decay."""
    patience: Epochs = 5
    """For `plateau`: decay after this many consecutive epochs without a lower validation loss."""
    every: Epochs = 10
    """For `step`: the number of epochs between decays."""
    power: Annotated[float, Field(gt=0)] = 0.9
    """For `poly`: the exponent of the remaining fraction of training."""
    interval: Literal["epoch", "step"] = optional_field("epoch")
    """Whether `cosine`, `linear` and `poly` decay after each epoch or after each optimizer step."""
    warmup_epochs: NonNegative = optional_field(0.0)
    """The epochs in which the learning rate rises linearly from 0, at each step."""
    min_lr: NonNegative = optional_field(0.0)
    """The learning rate at which the decay ends."""
    key_applies_to = {
        "factor": ("plateau", "step"),
        "patience": ("plateau",),
        "every": ("step",),
        "power": ("poly",),
        "min_lr": ("plateau", "step", "cosine", "linear", "poly"),
    }


class EarlyStoppingConfig(Settings):
    patience: Epochs
    """Stop after this many consecutive epochs without a better validation score."""
