"""The `harness` logger and progress bars. Both write to standard error; standard output is for results."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from harness.utils.filesystem import attach_filename_to_error

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_job_log: ContextVar[tuple[str, Path | None]] = ContextVar("job_log", default=("", None))  # prefix and file
_LOG_INTERVAL = 120  # seconds between progress messages

logger = logging.getLogger("harness")
logger.propagate = False


class _Handler(logging.Handler):
    """Print records from INFO up, and append all records to the current job's log file.

    Unlike the standard handlers it lets an OSError propagate, so that a full disk stops the run. It prints
    through the progress bar's console, without the line wrapping of `RichHandler`, which would split paths.
    """

    def emit(self, record: logging.LogRecord) -> None:
        message, (prefix, log_path) = self.format(record), _job_log.get()
        if log_path:
            with attach_filename_to_error(log_path), log_path.open("a", encoding="utf-8") as file:
                print(message, file=file)
        if record.levelno >= logging.INFO:
            _console.print(prefix + message)


logger.addHandler(_Handler())
logger.setLevel(logging.DEBUG)


@contextmanager
def redirect_job_log(title: str, log_path: Path) -> Iterator[None]:
    """Prefix the messages logged in this block with `title`, and append them to `log_path`."""
    token = _job_log.set((f"{title}: ", log_path))
    try:
        yield
    finally:
        _job_log.reset(token)


@dataclass(frozen=True)
class ProgressBar:
    """Both functions do nothing unless the bar `is_visible`, which requires a terminal."""

    is_visible: bool = False
    advance: Callable[[], None] = lambda: None
    set_description: Callable[[str], None] = lambda _: None


@contextmanager
def show_progress(total: int, completed: int = 0) -> Iterator[ProgressBar]:
    """Show a bar of `total` steps, of which `completed` are already done."""
    if not sys.stderr.isatty():
        yield ProgressBar()
        return
    prefix, label = _job_log.get()[0], TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(None), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=_console, transient=True, refresh_per_second=4, speed_estimate_period=600
    ) as bar:
        task = bar.add_task(prefix, total=total, completed=completed)
        yield ProgressBar(
            True, lambda: bar.advance(task), lambda text: bar.update(task, description=prefix + text)
        )


def report_progress[Element](elements: Iterable[Element], total: int, verb: str) -> Iterator[Element]:
    """Yield the `total` images of `elements` under a progress bar. Without one, log now and then."""
    start_time = log_time = time.monotonic()
    with show_progress(total) as bar:
        bar.set_description(f"{verb} {total:,} images")
        for count, element in enumerate(elements, 1):
            yield element
            bar.advance()
            if not bar.is_visible and count < total and (now := time.monotonic()) > log_time + _LOG_INTERVAL:
                remaining, log_time = format_duration((now - start_time) / count * (total - count)), now
                logger.info(f"{verb} image {count:,} of {total:,}, {remaining} left")


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
