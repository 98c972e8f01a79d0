"""Render a chart with matplotlib. All lengths are in points."""

import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from math import ceil, log10
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FixedLocator, LogLocator, MaxNLocator, NullLocator

from harness.reporting.plots.chart import Chart, LineStyle, Panel

_FIGURE_WIDTH = 830
_AXES_HEIGHTS = (320, 230, 175, 135)  # by the number of columns
_Y_AXIS_WIDTH, _LEGEND_HANDLE_WIDTH = 65, 66
_CHARACTER_WIDTH, _LINE_HEIGHT = 7, 15  # approximate, for wrapping and for the figure height
_TICK_STEPS = [1, 2, 5, 10]
_MAX_LINEAR_RATIO = 50  # above this ratio of losses, one outlier would flatten a linear plot
_RC_PARAMS = {
    "font.size": 12,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.parse_math": False,
    "text.hinting": "none",
    "svg.fonttype": "none",  # the viewer's fonts cover scripts that matplotlib's do not
    "svg.hashsalt": "harness",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#666666",
    "axes.axisbelow": True,
    "axes.titlesize": 12,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "xtick.labelsize": 11,
    "ytick.labelsize": 11,
    "legend.frameon": False,
    "legend.handlelength": 3.2,
    "legend.columnspacing": 1.5,
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Override the user's matplotlib settings, and silence the warnings about missing glyphs."""
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def render_svg(chart: Chart, styles: dict[str, LineStyle]) -> str:
    """Render `chart` as SVG text that is reproducible byte for byte."""
    buffer = StringIO()
    with use_plot_style():
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        create_figure(chart, styles).savefig(buffer, format="svg", metadata=metadata)
    return re.sub(r'(?<=<path )(id="\w+" )?d="[^"]*"', _minify_path, buffer.getvalue())


def _minify_path(match: re.Match[str]) -> str:
    """Round coordinates to 0.1 and drop implicit line commands, which halves the file size."""
    tokens = [token for token in match[0].split() if token != "L" or "C" in match[0]]
    return re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.1f}", " ".join(tokens))


def create_figure(chart: Chart, styles: dict[str, LineStyle]) -> Figure:
    """Create the figure of `chart`. Call this function, and draw its result, inside `use_plot_style`."""
    panel_count = len(chart.panels)
    column_count = chart.column_count or (2 if panel_count == 4 else min(panel_count, 3 + (panel_count > 9)))
    row_count, axes_width = ceil(panel_count / column_count), _FIGURE_WIDTH / column_count - _Y_AXIS_WIDTH
    figure = Figure(dpi=72, facecolor="white")
    legend_line_count, label_line_count = _add_legend(figure, chart, styles), 0
    grid, first_axes = figure.add_gridspec(row_count, column_count), dict[str, Axes]()
    for index, panel in enumerate(chart.panels):
        axes = figure.add_subplot(grid[index], sharey=first_axes.get(panel.y_label))
        if chart.share_y:
            first_axes.setdefault(panel.y_label, axes)
        axes.set_title(_wrap_text(panel.title, axes_width, max_lines=3))
        axes.set_xlabel(_wrap_text(panel.x_label, axes_width, max_lines=2))
        axes.set_ylabel(panel.y_label)
        label_line_count = max(label_line_count, f"{axes.get_title()}{axes.get_xlabel()}".count("\n"))
        _draw_series(axes, panel, styles, axes_width)
        _configure_x_axis(axes, panel, axes_width)
        _configure_y_axis(axes, allow_log=not chart.share_y)
    row_height = _AXES_HEIGHTS[column_count - 1] * (1 if chart.share_y else 0.7)
    row_height += _LINE_HEIGHT * (label_line_count + 5)
    height = row_count * row_height + (_LINE_HEIGHT + 4) * (legend_line_count + 1)
    figure.set_size_inches(_FIGURE_WIDTH / 72, height / 72)
    ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.08).execute(figure)
    for axes in figure.axes:  # the solver's last digits vary between processes, and SVG ids hash them
        axes.set_position(tuple(np.round(axes.get_position().bounds, 4)))
    return figure


def _add_legend(figure: Figure, chart: Chart, styles: dict[str, LineStyle]) -> int:
    """Add the legend above the panels, and return its height in lines."""
    labels = {series.label for panel in chart.panels for series in panel.series}
    titles = chart.legend_titles or {label: label for label in styles if label in labels}
    max_width = _FIGURE_WIDTH / min(len(titles), 2) - _LEGEND_HANDLE_WIDTH - 20
    texts = [_wrap_text(title, max_width, max_lines=2) for title in titles.values()]
    max_columns = _FIGURE_WIDTH // (_LEGEND_HANDLE_WIDTH + _estimate_width(texts))
    row_count = ceil(len(texts) / max_columns)
    handles = [
        Line2D([], [], **_get_line_kwargs(styles[key]), **_get_marker_kwargs(styles[key])) for key in titles
    ]
    figure.legend(handles, texts, loc="outside upper center", ncols=ceil(len(texts) / row_count))
    return row_count * max(text.count("\n") + 1 for text in texts)


def _draw_series(axes: Axes, panel: Panel, styles: dict[str, LineStyle], axes_width: float) -> None:
    # Offset the detectors at each attack level, so that their error bars do not overlap.
    dodged = [series.label for series in panel.series if series.markers and panel.x_scale == "levels"]
    spacing = min(4 * len(panel.tick_labels) / axes_width, 0.4 / max(len(dodged), 1))
    offsets = {label: spacing * (index - (len(dodged) - 1) / 2) for index, label in enumerate(dodged)}
    for series in panel.series:
        style, offset = styles[series.label], offsets.get(series.label, 0)
        kwargs: dict[str, Any]
        if series.x:
            kwargs = _get_line_kwargs(style) | {"marker": "." if len(series.x) == 1 else "None"}
            x, y = np.add(series.x, offset), np.array(series.y, float)
            axes.plot(x, y, label=series.label, zorder=2 + bool(style.marker), **kwargs)
        if series.error_bars:
            x, low, high = np.transpose(series.error_bars)
            axes.vlines(x + offset, low, high, color=style.color, linewidth=1, alpha=0.55)
        if series.markers:
            kwargs = _get_marker_kwargs(style) | {"color": style.color, "linestyle": "none", "clip_on": False}
            x, y = np.transpose(series.markers)
            axes.plot(x + offset, y, label=series.label, zorder=4, in_layout=False, **kwargs)


def _get_line_kwargs(style: LineStyle) -> dict[str, Any]:
    return {"color": style.color, "linewidth": style.width, "linestyle": (0, style.dashes or None)}


def _get_marker_kwargs(style: LineStyle) -> dict[str, Any]:
    size = 8.5 if style.marker in "osD" else 11  # the other shapes fill less of their bounding box
    return {"marker": style.marker, "markersize": size, "markeredgecolor": "white", "markeredgewidth": 0.6}


def _configure_x_axis(axes: Axes, panel: Panel, axes_width: float) -> None:
    if panel.x_scale == "threshold":
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_locator(MaxNLocator(5 if axes_width > 170 else 2, steps=_TICK_STEPS))
        axes.xaxis.set_major_formatter("{x:g}")
    elif panel.x_scale == "epochs":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=_TICK_STEPS, min_n_ticks=1))
    elif panel.x_scale == "log":
        axes.set_xscale("log")
        axes.set_xlim(_configure_log_axis(axes.xaxis))
    else:
        count = len(panel.tick_labels)
        label_width = max(axes_width / count, 5 * _CHARACTER_WIDTH)
        labels = [
            "\n".join(_wrap_text(line, label_width, max_lines=2) for line in label.rsplit("\n", 1))
            for label in panel.tick_labels
        ]
        axes.xaxis.set_major_locator(
            FixedLocator(range(count), nbins=int(axes_width / _estimate_width(labels)))
        )
        axes.xaxis.set_major_formatter(lambda x, _: labels[round(x)])
        axes.set_xlim(-0.5, count - 0.5)
        if panel.x_scale == "stages":
            axes.tick_params("x", length=0, labelsize=10)
            for index in range(1, count, 2):
                axes.axvspan(index - 0.5, index + 0.5, color="#f3f3f3", linewidth=0, zorder=0)


def _configure_y_axis(axes: Axes, *, allow_log: bool) -> None:
    low, high = axes.yaxis.get_data_interval()
    if allow_log and 0 < low * _MAX_LINEAR_RATIO < high:
        axes.set_yscale("log")
        axes.set_ylim(_configure_log_axis(axes.yaxis))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS, min_n_ticks=3))
    axes.grid(axis="y")


def _configure_log_axis(axis: Axis) -> tuple[float, float]:
    """Set the ticks, and return limits that span at least a decade, so that small differences look small."""
    low, high = axis.get_data_interval()
    decades = log10(high / low)
    axis.set_major_locator(LogLocator(subs=(1, 3) if decades < 2 else (1,)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: EngFormatter(sep="")(value) if value >= 1000 else f"{value:g}")
    margin = 10 ** max(0.08 * decades, (1.1 - decades) / 2)
    return low / margin, high * margin


def _wrap_text(text: str, width: float, max_lines: int) -> str:
    """Wrap `text` to `width`. Elide the middle of any excess, since labels often differ only at the end."""
    length = int(width // _CHARACTER_WIDTH)
    text = " ".join("".join(character if character.isprintable() else " " for character in text).split())
    lines = textwrap.wrap(text, length)
    if len(lines) > max_lines:
        lines[max_lines - 1 :] = [f"…{text[1 - length :]}"]
    return "\n".join(lines)


def _estimate_width(texts: list[str]) -> int:
    return _CHARACTER_WIDTH * max(len(line) for text in texts for line in text.split("\n"))
