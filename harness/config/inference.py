"""The `inference` section of a protocol: how a detector is applied to an image."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from harness.config.evaluation import EvaluationConfig
from harness.config.validation import Settings

InferenceMode = Literal["resize", "pad", "tile", "native"]
ImageSize = Annotated[int, Field(ge=16, le=8192)]

DEFAULT_SIZE, DEFAULT_OVERLAP = 256, 0.25


@dataclass(frozen=True)
class Inference:
    """Resolved inference settings. `size` is the side of the detector's input, except in `native` mode."""

    size: int
    mode: InferenceMode = "resize"
    overlap: float = DEFAULT_OVERLAP
    antialias: bool = True

    def to_dict(self) -> dict[str, Any]:
        """Return the fields for a key or a file. `antialias` is omitted unless it is false."""
        return {name: value for name, value in asdict(self).items() if name != "antialias" or not value}

    def adapt_evaluation(self, config: EvaluationConfig) -> EvaluationConfig:
        """Return `config` for this mode: all but `resize` score at the original resolution."""
        return config if self.mode == "resize" else config.model_copy(update={"resolution": "original"})

    def format_summary(self) -> str:
        square = f"{self.size}×{self.size}"
        return {
            "resize": f"resized to {square}" + " without antialiasing" * (not self.antialias),
            "pad": f"padded to {square}",
            "tile": f"{square} tiles with {self.overlap * 100:g}% overlap",
            "native": "native resolution",
        }[self.mode]


class InferenceConfig(Settings):
    mode: InferenceMode | None = None
    """`resize` or `pad` as in training, blend overlapping `tile`s, or pass the `native` image.
    Default: as `train.preprocess`, with `tile` for `crop`; for released weights, their authors' mode."""
    overlap: Annotated[float, Field(ge=0, le=0.75)] = DEFAULT_OVERLAP
    """For `tile`: the least overlap of neighboring tiles, as a fraction of `size`, up to 0.75."""
    antialias: bool | None = None
    """For `resize`: as `train.antialias`. Default: as the weights were trained."""

    def resolve(self, default: Inference) -> Inference:
        """Return `default` with the stated settings. Those that the mode ignores keep their defaults."""
        mode = self.mode or default.mode
        antialias = default.antialias if self.antialias is None else self.antialias
        overlap = self.overlap if "overlap" in self.model_fields_set else default.overlap
        return Inference(
            default.size, mode, overlap if mode == "tile" else DEFAULT_OVERLAP, antialias or mode != "resize"
        )
