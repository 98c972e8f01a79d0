"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, get_args

import click

from harness.config.catalog import resolve_data_root
from harness.config.runtime import TRACKERS, CompileMode, RuntimeConfig

Command = Callable[..., None]


def repeated_option(flag: str, name: str, metavar: str, description: str) -> Callable[[Command], Command]:
    return click.option(flag, name, multiple=True, metavar=metavar, help=f"{description} Repeatable.")


def json_option(description: str) -> Callable[[Command], Command]:
    return click.option("--json", "as_json", is_flag=True, help=description)


data_root_option = click.option(
    "--data-root",
    type=click.Path(path_type=Path),
    callback=lambda context, option, path: resolve_data_root(path),
    help="The directory that has a subdirectory per dataset.  [default: $HARNESS_DATA, else data]",
)
set_option = repeated_option("--set", "overrides", "KEY=VALUE", "Override a setting, as in train.epochs=5.")
skip_missing_option = click.option(
    "--skip-missing", is_flag=True, help="Skip the stages and test sets whose datasets are missing."
)
device_option = click.option(
    "--device", metavar="NAME", help="cuda, cuda:N, mps or cpu.  [default: the first available]"
)


def runtime_options(command: Command) -> Command:
    """Add the runtime options to `command`, which receives them as one argument, `runtime`."""

    @click.option(
        "--device",
        metavar="NAME",
        help="cuda, cuda:N, mps or cpu. A list such as cuda:0,cuda:1, or all, runs a job on each.  "
        "[default: the first available]",
    )
    @click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster.")
    @click.option("--deterministic", is_flag=True, help="Use deterministic CUDA algorithms where they exist.")
    @click.option(
        "--compile",
        type=click.Choice(get_args(CompileMode)),
        default="auto",
        help="Train with torch.compile. auto: on CUDA, for long jobs.  [default: auto]",
    )
    @click.option(
        "--tracker",
        "trackers",
        type=click.Choice(TRACKERS),
        multiple=True,
        help="Log losses, validation scores and sample predictions during training. Repeatable.",
    )
    @click.option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Threads that load each job's training images.  [default: by the CPU count]",
    )
    @wraps(command)
    def call_with_runtime(
        device: str | None,
        scheduler: str | None,
        deterministic: bool,
        compile: CompileMode,
        trackers: tuple[str, ...],
        workers: int | None,
        **arguments: Any,
    ) -> None:
        runtime = RuntimeConfig(device, scheduler, deterministic, compile, trackers, workers)
        command(runtime=runtime, **arguments)

    return call_with_runtime
