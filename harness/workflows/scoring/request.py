"""The validated options of `harness score`, and the type of its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, get_args

from numpy.typing import NDArray

from harness.config.data import MaskColour, Orientation
from harness.config.evaluation import Inversion
from harness.errors import HarnessError, format_suggestion
from harness.utils.limits import MAX_PIXEL_VALUE
from harness.workflows.scoring.geometry import Geometry
from harness.workflows.scoring.image_scores import ImageScoreReader
from harness.workflows.scoring.map_io import MapReader

Arrays = Sequence[Any] | NDArray[Any]
Report = dict[str, Any]  # what --json prints

_WITHOUT_PROTOCOL = ("validation_maps", "validation_masks", "threshold", "forged", "partial")
_WITH_DATASET = ("orientation", "max_value")
_WITH_PROTOCOL = ("label", "overrides", "skip_missing")


@dataclass(frozen=True)
class ScoreRequest:
    """The options of `harness score`, one field per option. Construction rejects invalid combinations."""

    maps: Path | Arrays
    data_root: Path
    masks: Path | Arrays | None = None
    dataset: str | None = None
    protocol: str | None = None
    label: str | None = None
    validation_maps: Path | Arrays | None = None
    validation_masks: Path | Arrays | None = None
    threshold: float | None = None
    key: str | None = None
    image_key: str | None = None
    image_scores: Path | None = None
    image_logits: bool = False
    invert: Inversion = "never"
    logits: bool = False
    scale: float | None = None
    resize: bool = False
    stretch: bool = False
    padded: bool = False
    enlarged: bool = False
    map_orientation: Orientation | None = None
    pattern: str | None = None
    forged: MaskColour | None = None
    orientation: Orientation | None = None
    max_value: int | None = None
    partial: bool = False
    overrides: tuple[str, ...] = ()
    skip_missing: bool = False

    def __post_init__(self) -> None:
        if len(self._list_set_options("masks", "dataset", "protocol")) != 1:
            raise HarnessError("set the ground truth with exactly one of --masks, --dataset and --protocol")
        if self.masks is None and not isinstance(self.maps, Path):
            raise HarnessError(
                "arrays have no names to pair by; give them with 'masks', or save them as files"
            )
        if self.protocol is not None and (options := self._list_set_options(*_WITHOUT_PROTOCOL)):
            raise HarnessError(f"a protocol defines its data and thresholds; omit {options[0]}")
        if self.protocol is None and (options := self._list_set_options(*_WITH_PROTOCOL)):
            raise HarnessError(f"{options[0]} requires --protocol")
        if self.protocol is not None and not (self.label or "").strip():
            raise HarnessError("name the row on the leaderboard with --label")
        if len(validation := self._list_set_options("validation_maps", "validation_masks")) == 1:
            raise HarnessError("--validation-maps and --validation-masks require each other")
        if validation and self.threshold is not None:
            raise HarnessError("give --threshold or the validation maps to choose it on, not both")
        if self.threshold is not None and not 0 <= self.threshold < 1:
            raise HarnessError(f"--threshold is a probability, from 0 to below 1, not {self.threshold}")
        if self.scale is not None and self.logits:
            raise HarnessError("logits have no scale; give --logits or --scale, not both")
        if self.scale is not None and not 0 < self.scale < inf:
            raise HarnessError(f"--scale must be a number above 0, not {self.scale}")
        if self.image_key and self.image_scores:
            raise HarnessError("give --image-key or --image-scores, not both")
        if self.image_logits and not (self.image_key or self.image_scores):
            raise HarnessError(
                "--image-logits requires --image-key or --image-scores; the maps take --logits"
            )
        if self.invert not in (inversions := get_args(Inversion)):
            raise HarnessError(
                f"--invert: unknown value '{self.invert}'; {format_suggestion(self.invert, inversions)}"
            )
        if self.invert != "never" and self.protocol is not None:
            raise HarnessError(
                "a protocol defines its scoring; replace --invert with --set score.invert=best"
            )
        if self.padded and self.stretch:
            raise HarnessError("give --padded or --stretch, not both; --padded resizes what it crops")
        if self.enlarged and not self.padded:
            raise HarnessError("--enlarged requires --padded; for maps without padding, give --resize")
        if self.dataset is None and (options := self._list_set_options(*_WITH_DATASET)):
            raise HarnessError(
                f"{options[0]} describes the images of a --dataset, and a protocol sets it under 'data'; "
                "the maps take --map-orientation and --scale"
            )
        if self.max_value is not None and not 1 <= self.max_value <= MAX_PIXEL_VALUE:
            raise HarnessError(f"--max-value must be from 1 to {MAX_PIXEL_VALUE}, not {self.max_value}")
        orientations = get_args(Orientation)
        for option, value in (
            ("--orientation", self.orientation),
            ("--map-orientation", self.map_orientation),
        ):
            if value not in (None, *orientations):
                raise HarnessError(
                    f"{option}: unknown value '{value}'; {format_suggestion(value, orientations)}"
                )
        if self.forged not in (None, *(colours := get_args(MaskColour))):
            raise HarnessError(
                f"--forged: unknown colour '{self.forged}'; {format_suggestion(self.forged, colours)}"
            )

    @property
    def reader(self) -> MapReader:
        return MapReader(self.key, self.logits, self.scale, self.image_key)

    @cached_property
    def image_score_reader(self) -> ImageScoreReader | None:
        """The reader of the tool's own image scores. All splits share it, so no two maps share a CSV row."""
        if not (self.image_key or self.image_scores):
            return None
        return ImageScoreReader(self.image_key, self.image_scores, logits=self.image_logits)

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.resize, self.stretch, self.padded, self.enlarged, self.map_orientation)

    @property
    def input_directories(self) -> list[Path]:
        """The map and mask directories. One that is nested in another is excluded from the outer one."""
        inputs = (self.maps, self.masks, self.validation_maps, self.validation_masks)
        return [path for path in inputs if isinstance(path, Path)]

    def _list_set_options(self, *names: str) -> list[str]:
        return [
            "--set" if name == "overrides" else f"--{name.replace('_', '-')}"
            for name in names
            if (value := getattr(self, name)) is not None
            and value is not False
            and (name != "overrides" or value)
        ]
