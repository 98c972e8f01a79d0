"""The `harness` command. Subcommands import their workflows lazily, so that `--help` is fast."""

from typing import Any

import click

from harness.artifacts.usage_locks import RUNS, scope_usage_locks
from harness.cli.checkpoints import download_command, evaluate_command
from harness.cli.data import data_group
from harness.cli.detectors import list_command, new_command, verify_command
from harness.cli.experiments import check_command, clean_command, report_command, run_command, sweep_command
from harness.cli.predictions import predict_command, score_command
from harness.errors import HarnessError, format_error, translate_path_errors
from harness.utils.filesystem import describe_disk_error
from harness.utils.signals import Terminated, raise_on_sigterm


class _MainGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept `--debug` at any position before a `--`."""
        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(
            ctx, sorted(args[:end], key=lambda argument: argument != "--debug") + args[end:]
        )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with raise_on_sigterm(), scope_usage_locks(), translate_path_errors():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently
        except (HarnessError, OSError, MemoryError) as error:
            if ctx.params["debug"]:
                raise
            click.echo(describe_disk_error(error, RUNS) or format_error(error), err=True)
            ctx.exit(2)
        except KeyboardInterrupt as interrupt:
            click.echo("\nInterrupted. The same command resumes from the last checkpoint.", err=True)
            ctx.exit(143 if isinstance(interrupt, Terminated) else 130)


@click.group(
    cls=_MainGroup,
    commands=[
        *(run_command, report_command, check_command, clean_command, score_command, predict_command),
        *(
            evaluate_command,
            sweep_command,
            download_command,
            data_group,
            list_command,
            new_command,
            verify_command,
        ),
    ],
)
@click.help_option("-h", "--help")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
@click.version_option(package_name="forgery-harness")
def main(debug: bool) -> None:
    """Train and score image-forgery localizers under a paper's protocol.

    Start with: harness run demo
    """
