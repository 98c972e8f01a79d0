"""`harness evaluate` and `download`, and the options that describe a detector outside a protocol."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, get_args

import click

from harness.cli.options import (
    Command,
    data_root_option,
    device_option,
    json_option,
    repeated_option,
    set_option,
)
from harness.config.inference import InferenceMode
from harness.config.runtime import RuntimeConfig
from harness.config.yaml_loader import parse_option


class _EvaluateCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept several values after `--dataset`, `--attack` or `--trained-on`, once DETECTOR is given."""
        expanded: list[str] = []
        flag = None
        for argument in args:
            if argument.startswith("-"):
                flag = argument if argument in ("--dataset", "--attack", "--trained-on") else None
            elif flag and expanded[-1] != flag and not args[0].startswith("-"):
                expanded.append(flag)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


def row_options(command: Command) -> Command:
    """Add `--checkpoint`, `--option`, `--mode` and `--size` to `command`."""
    decorators: list[Callable[[Command], Command]] = [
        click.option(
            "--checkpoint",
            metavar="FILE|released",
            help="The weights: a file, a directory, or the authors' released ones.",
        ),
        click.option(
            "--option",
            "options",
            multiple=True,
            metavar="KEY=VALUE",
            callback=lambda context, option, values: {
                key: node.to_python(keep_null=True) for key, node in map(parse_option, values)
            },
            help="An option of the detector, such as backbone=resnet18. Repeatable.",
        ),
        click.option(
            "--mode",
            type=click.Choice(get_args(InferenceMode)),
            help="The inference mode.  [default: that of the weights, else resize]",
        ),
        click.option(
            "--size", type=int, help="The input size in pixels.  [default: that of the weights, else 256]"
        ),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


@click.command("evaluate", cls=_EvaluateCommand)
@click.argument("detector")
@repeated_option("--dataset", "datasets", "NAME", "A card, a directory or a file of pairs.")
@row_options
@repeated_option("--attack", "attacks", "ATTACK", "Also score under this attack, such as 'jpeg 90'.")
@repeated_option("--trained-on", "trained_on", "NAME", "The checkpoint's training data, for the leak count.")
@click.option("--authentic", is_flag=True, help="Include the authentic images of cards.")
@set_option
@device_option
@data_root_option
@json_option("Print the scores as JSON.")
def evaluate_command(
    detector: str,
    datasets: tuple[str, ...],
    checkpoint: str | None,
    options: dict[str, Any],
    mode: InferenceMode | None,
    size: int | None,
    device: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Score DETECTOR (a name or a Python file) on whole datasets, without training or a protocol."""
    from harness.runner.rows import RowRequest
    from harness.workflows.evaluation import evaluate_detector, format_evaluation

    with redirect_stdout(sys.stderr):  # keep detectors' output out of the result
        request = RowRequest(detector, checkpoint, options, mode, size)
        report = evaluate_detector(request, datasets, runtime=RuntimeConfig(device), **settings)
    click.echo(json.dumps(report) if as_json else format_evaluation(report))


@click.command("download")
@click.argument("protocol")
@repeated_option("--detector", "detectors", "NAME", "Only this row label, detector name or file.")
@repeated_option("--backbone", "backbones", "NAME", "Use this timm backbone in detectors that take one.")
@set_option
def download_command(
    protocol: str, detectors: tuple[str, ...], backbones: tuple[str, ...], overrides: tuple[str, ...]
) -> None:
    """Fetch the released weights, backbones and inpainters of PROTOCOL, so that it then runs offline."""
    from harness.workflows.download import download_weights

    with redirect_stdout(sys.stderr):
        lines = download_weights(protocol, overrides, detectors, backbones)
    click.echo("\n".join(lines))
