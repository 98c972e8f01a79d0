"""`harness list`, `new` and `verify`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from harness.cli.options import device_option, json_option, repeated_option
from harness.config.catalog import DETECTORS, get_entry_name, list_standalone_detectors
from harness.errors import HarnessError, map_collecting_errors

_STATUS_STYLES = {
    "passed": ("ok", "green"),
    "failed": ("FAILED", "red"),
    "skipped": ("skipped", "yellow"),
    "limited": ("limited", "yellow"),
}


@click.command("list")
@click.argument("kind", type=click.Choice(["detectors", "datasets", "protocols", "backbones"]))
@click.argument("pattern", default="")
@json_option("Print a JSON list.")
def list_command(kind: str, pattern: str, as_json: bool) -> None:
    """List the available detectors, datasets, protocols or timm backbones.

    PATTERN selects names by substring, or by wildcards as in 'vit_*dinov2*'.
    """
    from tabulate import tabulate

    from harness.workflows.catalog import list_backbones, list_entries

    rows = list_backbones(pattern) if kind == "backbones" else list_entries(kind, pattern)
    if as_json:
        click.echo(json.dumps(rows))
    elif rows:
        click.echo(
            tabulate([_format_row(kind, row) for row in rows], tablefmt="plain", disable_numparse=True)
        )
    else:
        click.echo(f"no {kind} match '{pattern}'; try a shorter pattern", err=True)


def _format_row(kind: str, row: dict[str, Any]) -> list[str]:
    if kind == "backbones":
        return [row["name"], (row["licence"] or "") if row["pretrained"] else "(no pretrained weights)"]
    fidelity = [row.get("fidelity", "")] if kind == "detectors" else []
    return [row["name"], row["title"], *fidelity, row["summary"].partition("\n")[0]]


@click.command("new")
@click.argument("name")
def new_command(name: str) -> None:
    """Create a working detector from a template, in detectors/NAME.py."""
    from harness.workflows.catalog import create_detector_file

    name = get_entry_name(path := create_detector_file(name))
    click.echo(f"Wrote {path}. Edit it, then:\n  harness verify {name}\n  harness run demo --detector {name}")


@click.command("verify")
@click.argument("names", nargs=-1, metavar="NAME...")
@click.option("--all", "verify_all", is_flag=True, help="Verify every detector in the catalog.")
@repeated_option(
    "--option", "options", "KEY=VALUE", "An option, such as pretrained=false, for the detectors that take it."
)
@click.option("--quick", is_flag=True, help="Skip the learning check.")
@click.option(
    "--size", type=click.IntRange(16, 4096), default=64, show_default=True, help="The image size in pixels."
)
@device_option
@json_option("Print the results as JSON.")
def verify_command(
    names: tuple[str, ...],
    verify_all: bool,
    options: tuple[str, ...],
    quick: bool,
    size: int,
    device: str | None,
    as_json: bool,
) -> None:
    """Test detectors against the Detector interface. Each NAME is a detector name or a Python file."""
    if bool(names) == verify_all:
        raise click.UsageError("give either the names of detectors or --all")
    paths = list_standalone_detectors() if verify_all else map_collecting_errors(names, DETECTORS.find_path)

    from harness.inference.device import choose_device, configure_process
    from harness.workflows.verification.checks import CheckResult, verify_detector
    from harness.workflows.verification.subject import DetectorUnderTest, load_detector_files

    configure_process(torch_device := choose_device(device))
    stream = sys.stderr if as_json else sys.stdout
    reports: list[dict[str, Any]] = []
    with redirect_stdout(sys.stderr):  # keep detectors' output out of the result
        for path, loaded in load_detector_files(list(dict.fromkeys(paths.values())), options).items():
            click.echo(f"{get_entry_name(path)} ({path})", stream)
            checks = []
            for result in (
                [CheckResult("build", "failed", str(loaded))]
                if isinstance(loaded, HarnessError)
                else verify_detector(DetectorUnderTest(*loaded, size, torch_device), quick=quick)
            ):
                status_label, colour = _STATUS_STYLES[result.status]
                mark = click.style(f"{status_label:8}", colour)
                click.echo(f"  {mark}{result.check:12}{result.message}".rstrip(), stream)
                if click.get_current_context().find_root().params["debug"]:
                    click.echo(result.traceback, err=True, nl=False)
                checks.append({"check": result.check, "status": result.status, "message": result.message})
            passed = all(check["status"] != "failed" for check in checks)
            reports.append(
                {"name": get_entry_name(path), "file": str(path), "passed": passed, "checks": checks}
            )
    failed = [report["name"] for report in reports if not report["passed"]]
    summary = f"Failed: {', '.join(failed)}" if failed else "No check failed."
    click.echo(json.dumps({"passed": not failed, "detectors": reports}) if as_json else summary)
    if failed:
        sys.exit(1)
