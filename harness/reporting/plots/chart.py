"""The content and line styles of a chart, as plain values that need no matplotlib."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Literal

from harness.reporting.score_table import ScoreTable

TRAINING_LOSS = ""  # the series label of the training loss, in the panel of any detector
# The colors are distinct under deuteranopia and protanopia. The three lengths are coprime, so (color, dashes)
# is unique for 35 detectors, and (color, marker) for 63.
COLORS = ("#0060b0", "#e69f00", "#000000", "#56b4e9", "#c03a00", "#44aa99", "#5a1a5e")
_MARKERS = "os^DvPX<>"
_DASHES = ((), (8, 1.6), (1, 1.2), (3.5, 1.3, 1, 1.3), (3, 2.8))
_BASELINE_DASHES = ((1.5, 2), (9, 3))
_GRAY = "#777777"


@dataclass(frozen=True)
class Plot:
    """A plot's file name, and its title and caption in plain text."""

    file_name: str
    title: str
    caption: str


@dataclass(frozen=True)
class Series:
    """A line with gaps where `y` is None, `markers` at (x, y), and `error_bars` as (x, low, high)."""

    label: str
    x: Sequence[float] = ()
    y: Sequence[float | None] = ()
    markers: Sequence[tuple[float, float]] = ()
    error_bars: Sequence[tuple[float, float, float]] = ()


@dataclass(frozen=True)
class Panel:
    """A subplot. On the categorical scales "levels" and "stages", `tick_labels[i]` is at x = i."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    x_scale: Literal["threshold", "epochs", "log", "levels", "stages"]
    tick_labels: Sequence[str] = ()


@dataclass(frozen=True)
class Chart:
    """A grid of panels. With `share_y`, those with equal `y_label` share their y range."""

    plot: Plot
    panels: list[Panel]
    share_y: bool = True
    column_count: int | None = None
    legend_titles: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LineStyle:
    color: str
    dashes: tuple[float, ...]
    marker: str = ""
    width: float = 1.0


def assign_styles(scores: ScoreTable) -> dict[str, LineStyle]:
    """Map series labels to styles. Trivial baselines and the training loss are thin and gray."""
    labels = [detector.label for detector in scores.record.detectors]
    styles = {
        label: LineStyle(color, dashes, marker, width=1.6)
        for label, color, dashes, marker in zip(labels, cycle(COLORS), cycle(_DASHES), cycle(_MARKERS))
    }
    for label, dashes in zip(scores.baseline_labels, cycle(_BASELINE_DASHES)):
        styles[label] = LineStyle(_GRAY, dashes)
    return styles | {TRAINING_LOSS: LineStyle(_GRAY, ())}
