"""Write a leaderboard's plots from its record alone."""

from pathlib import Path

from harness.artifacts.record import Record
from harness.reporting.plots.chart import Plot, assign_styles
from harness.reporting.plots.charts import create_charts
from harness.reporting.score_table import ScoreTable
from harness.utils.filesystem import write_atomically
from harness.utils.hashing import hash_json

DRAWING_VERSION = 2  # increment when the rendering of a chart changes, to invalidate stored plots
_FILE_NAMES = {"threshold.svg", "robustness.svg", "cost.svg", "training.svg", "losses.svg"}
_FOOTER_PREFIX = b"<!-- harness plot "


def list_plots(record: Record) -> list[Plot]:
    """Return the file name, title and caption of each plot of `record`, without drawing it."""
    return [chart.plot for chart in create_charts(ScoreTable(record))]


def write_plots(record: Record, output_directory: Path) -> None:
    """Draw the plots that are missing, modified or stale, and remove those that no longer apply.

    A plot's last line is a hash of its inputs and its content. A file without that footer is never removed.
    """
    scores = ScoreTable(record)
    charts, styles = {chart.plot.file_name: chart for chart in create_charts(scores)}, assign_styles(scores)
    for name in sorted(_FILE_NAMES):
        path = output_directory / name
        body, prefix, footer = (path.read_bytes() if path.is_file() else b"").rpartition(_FOOTER_PREFIX)
        inputs = repr((DRAWING_VERSION, charts.get(name), styles))
        if name in charts and footer != _format_footer(inputs, body):
            from harness.reporting.plots.drawing import render_svg  # matplotlib is slow to import

            body = render_svg(charts[name], styles).encode()
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(body + _FOOTER_PREFIX + _format_footer(inputs, body))
        elif name not in charts and prefix:
            path.unlink()


def _format_footer(inputs: str, body: bytes) -> bytes:
    return f"{hash_json(inputs, body.decode(errors='replace'))} -->\n".encode()
