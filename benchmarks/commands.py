"""Time each command from start to exit, on a small and a large synthetic project."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click

from benchmarks.measurement import Table, print_report
from benchmarks.process_monitor import probe_command, time_command
from benchmarks.synthetic_data import write_project, write_samples

_SIZES = ((40, 128), (1000, 384))  # (image count, image size)
_TRAINING_SIZE = 64
_RUN_COMMAND = "run study.yaml --device cpu"


@dataclass(frozen=True)
class Command:
    """A `harness` command line. Paths that match `cleanup_patterns` are deleted before each repeat."""

    title: str
    line: str
    cleanup_patterns: tuple[str, ...] = ()

    def prepare_arguments(self, directory: Path) -> list[str]:
        """Delete `cleanup_patterns` under `directory`, and return the command's arguments."""
        for path in [path for pattern in self.cleanup_patterns for path in directory.glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return self.line.split()


_HELP, _LIST = Command("`--help`", "--help"), Command("`list detectors`", "list detectors")
_COLD = Command("`run`, from nothing", _RUN_COMMAND, ("runs", "leaderboards"))
_CACHED = Command("`run`, finished", _RUN_COMMAND)
_NO_DATA = (
    _HELP,
    _LIST,
    *(Command(f"`list {kind}`", f"list {kind}") for kind in ("datasets", "protocols", "backbones")),
    Command("`run --dry-run`", "run study.yaml --dry-run"),
    Command("`new`", "new mine", ("detectors/mine.py",)),
    Command("`verify`, of that new detector", "verify mine --device cpu"),
)


def create_tables(repeats: int = 3, scale: float = 1) -> list[Table]:
    sizes = [(max(20, round(count * scale)), size) for count, size in _SIZES]
    with TemporaryDirectory() as temp_directory:
        projects = [_create_project(Path(temp_directory, str(size)), count, size) for count, size in sizes]
        startup = [[command.title, *_measure_command(command, projects[0], repeats)] for command in _NO_DATA]
        probes = list(_probe_commands(projects[0]))
        rows: dict[str, list[float]] = {}
        for directory, (count, size) in zip(projects, sizes, strict=True):
            for command in _list_data_commands(count, size):
                rows.setdefault(command.title, []).extend(_measure_command(command, directory, repeats))
    columns = [title for count, size in sizes for title in (f"{count:,} images of {size}²", "CPU")]
    data_rows = [[title, *seconds] for title, seconds in rows.items()]
    unit = f"seconds, median of {repeats}"
    return [
        Table(f"Commands that read no data: {unit}", ["Command", "Clock", "CPU"], startup),
        Table(f"Commands on data: {unit}", ["Command", *columns], data_rows),
        Table("What a command touches", ["Command", "Imports torch", "Image files opened"], probes),
    ]


def _list_data_commands(count: int, size: int) -> list[Command]:
    """List the commands that read data, in dependency order."""
    return [
        Command("`data check`", "data check made", ("runs",)),
        Command("`data audit`, once checked", "data audit made", ("runs/cache/scenes-*",)),
        _COLD,
        _CACHED,
        Command("`data split`, once run", "data split study.yaml"),
        Command("`report`", "report"),
        Command("`check`, of the pages", "check"),
        Command("`score --masks`", "score made/maps --masks made/masks"),
        Command("`predict`, on half", "predict trivial made/images/0 --out out --device cpu", ("out",)),
        Command(
            "`data make`, a fifth as many", f"data make new --count {count // 5} --size {size}", ("new",)
        ),
        Command("`clean`", "clean"),
    ]


def _create_project(directory: Path, count: int, size: int) -> Path:
    for half in (range(count // 2), range(count // 2, count)):
        write_samples(directory / "made", half, size, ("images", "masks", "maps"))
    write_project(directory, Path("made"), _TRAINING_SIZE, count * 6 // 10, count // 10, count * 3 // 10)
    return directory


def _measure_command(command: Command, directory: Path, repeats: int) -> list[float]:
    timings = [time_command(command.prepare_arguments(directory), directory) for _ in range(repeats)]
    return [median(timing.wall for timing in timings), median(timing.cpu for timing in timings)]


def _probe_commands(directory: Path) -> Iterator[list[object]]:
    """Probe each command. The cold run is a positive control for the probe."""
    for command in (_COLD, _CACHED, _HELP, _LIST):
        imports_torch, image_count = probe_command(command.prepare_arguments(directory), directory)
        yield [command.title, "yes" if imports_torch else "no", image_count]


@click.command(help=__doc__)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Scales the image count.")
def main(repeats: int, scale: float) -> None:
    print_report("Commands", create_tables(repeats, scale))


if __name__ == "__main__":
    main()
