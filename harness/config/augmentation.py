"""Attacks on test images, and the entries of `train.augment`."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator

from harness.errors import format_suggestion

FLIPS = ("hflip", "vflip", "transpose")

_NUMBER = r"\d*\.?\d+"
_NAME = re.compile(r"[^\W\d][\w.-]*")  # as typed, for messages: digits and hyphens belong to it
_STEP = re.compile(rf"(?P<name>[a-z]+) *(?:(?P<low>{_NUMBER})(?: *[-–] *(?P<high>{_NUMBER}))?(?: *db)?)?")


@dataclass(frozen=True)
class AttackKind:
    """Valid levels range from `minimum` to `maximum`, in steps of `stride` if it is set."""

    title: str
    level_description: str
    minimum: float
    maximum: float
    stride: int | None = None

    def is_valid_level(self, level: float) -> bool:
        return self.minimum <= level <= self.maximum and not (
            self.stride and (level - self.minimum) % self.stride
        )


ATTACK_KINDS = {
    "jpeg": AttackKind("JPEG {0:g}", "a whole quality from 1 to 100", 1, 100, 1),
    "webp": AttackKind("WebP {0:g}", "a whole quality from 1 to 100", 1, 100, 1),
    "blur": AttackKind("blur {0:g}×{0:g}", "an odd kernel size from 3 to 255", 3, 255, 2),
    "noise": AttackKind("noise {0:g} dB", "a signal-to-noise ratio from 0 to 100 dB", 0, 100),
    "rescale": AttackKind("rescale ×{0:g}", "a factor from 0.05 to 4", 0.05, 4),
}


@dataclass(frozen=True)
class AttackStep:
    name: str
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.name} {self.low:g}" + (f"-{self.high:g}" if self.high > self.low else "")


def parse_attack(attack: str, other_names: tuple[str, ...] = ()) -> list[AttackStep]:
    """Parse `attack`. `other_names` are valid in its position too, and are suggested for an unknown name."""
    return [_parse_step(part.strip(), other_names) for part in attack.split("+")]


def format_attack_title(attack: str) -> str:
    return " + ".join(ATTACK_KINDS[step.name].title.format(step.low) for step in parse_attack(attack))


def _parse_step(text: str, other_names: tuple[str, ...]) -> AttackStep:
    match = _STEP.fullmatch(text.lower())
    if not match or (name := match["name"]) not in ATTACK_KINDS:
        raise ValueError(_explain_invalid_step(text, other_names))
    levels = [float(level) for level in (match["low"], match["high"]) if level]
    if not levels or not all(map(ATTACK_KINDS[name].is_valid_level, levels)):
        raise ValueError(f"'{text}': {name} takes {ATTACK_KINDS[name].level_description}")
    return AttackStep(name, min(levels), max(levels))


def _explain_invalid_step(text: str, other_names: tuple[str, ...]) -> str:
    name = match[0] if (match := _NAME.match(text)) else ""
    if name in other_names:
        return f"'{name}' takes no level and no '+'; list it as an entry of its own"
    if not name or name.lower() in ATTACK_KINDS:
        return f"'{text}' is not an attack; write a name and a level, such as 'jpeg 90'"
    return f"unknown value '{name}'; {format_suggestion(name, [*other_names, *ATTACK_KINDS])}"


def _normalize_attack(value: object, other_names: tuple[str, ...] = ()) -> str:
    if not isinstance(value, str):
        raise ValueError("write it as plain text, such as 'jpeg 90' or 'jpeg 75 + noise 30'")
    return " + ".join(map(str, parse_attack(value, other_names)))


def _validate_attack(value: object) -> str:
    attack = _normalize_attack(value)
    if any(step.high > step.low for step in parse_attack(attack)):
        raise ValueError(f"'{attack}': a range is for 'augment'; to test, list each level")
    return attack


def _validate_augmentation(value: object) -> str:
    return str(value) if value in FLIPS else _normalize_attack(value, FLIPS)


Attack = Annotated[str, BeforeValidator(_validate_attack)]
Augmentation = Annotated[str, BeforeValidator(_validate_augmentation)]
