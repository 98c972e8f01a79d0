"""`harness run`, `sweep`, `report`, `check` and `clean`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import click

from harness.cli.options import (
    data_root_option,
    json_option,
    repeated_option,
    runtime_options,
    set_option,
    skip_missing_option,
)
from harness.config.runtime import RuntimeConfig
from harness.errors import HarnessError, format_suggestion, map_collecting_errors
from harness.workflows.regression.report import Depth

_seeds_option = click.option("--seeds", metavar="LIST", help="Training seeds, such as 0,1,2.")


def _add_seeds(overrides: tuple[str, ...], seeds: str | None) -> list[str]:
    return [*overrides, *([f"seeds=[{seeds.strip('[]')}]"] if seeds else [])]


@click.command("run")
@click.argument("protocol")
@repeated_option("--detector", "detectors", "NAME", "Run only this row label, detector name or file.")
@repeated_option("--backbone", "backbones", "NAME", "Use this timm backbone in detectors that take one.")
@set_option
@_seeds_option
@runtime_options
@data_root_option
@skip_missing_option
@click.option("--dry-run", is_flag=True, help="Check the protocol and print its plan. Needs no data.")
@json_option("Print the record, or the plan, as JSON.")
def run_command(
    protocol: str,
    detectors: tuple[str, ...],
    backbones: tuple[str, ...],
    overrides: tuple[str, ...],
    seeds: str | None,
    runtime: RuntimeConfig,
    data_root: Path,
    skip_missing: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Train and score PROTOCOL (a name or a YAML file), and write its page under leaderboards/."""
    from harness.reporting.page import format_summary
    from harness.runner.execution import check_detectors
    from harness.runner.plan import format_plan, make_plan, serialize_plan
    from harness.workflows.experiment import run_plan

    with redirect_stdout(sys.stderr):  # keep detectors' output out of the result
        plan = make_plan(protocol, _add_seeds(overrides, seeds), detectors, backbones)
        if dry_run:
            check_detectors([job for job in plan.jobs if not job.spec.released])  # those would download
        result = None if dry_run else run_plan(plan, data_root, runtime, skip_missing=skip_missing)
    if result is None:
        click.echo(json.dumps(serialize_plan(plan)) if as_json else format_plan(plan))
        return
    record, page, failures = result
    click.echo(json.dumps(record.to_dict()) if as_json else f"\n{format_summary(record)}\n")
    click.echo(f"Leaderboard: {page}", err=as_json)
    if failures:
        sys.exit(1)


@click.command("sweep")
@click.argument("protocol")
@click.option(
    "--grid",
    multiple=True,
    required=True,
    metavar="KEY=A,B,C",
    help="A setting and the values to try. Repeatable.",
)
@repeated_option("--detector", "detectors", "NAME", "Run only this row label, detector name or file.")
@set_option
@_seeds_option
@runtime_options
@data_root_option
@json_option("Print the ranking as JSON.")
def sweep_command(
    protocol: str,
    grid: tuple[str, ...],
    detectors: tuple[str, ...],
    overrides: tuple[str, ...],
    seeds: str | None,
    runtime: RuntimeConfig,
    data_root: Path,
    as_json: bool,
) -> None:
    """Train PROTOCOL with each combination of the --grid values, and rank them on validation data.

    No detector sees a test image. It prints the run command of the best setting, which reuses its jobs.
    """
    from harness.workflows.sweep import format_sweep, run_sweep

    with redirect_stdout(sys.stderr):  # keep detectors' output out of the result
        result = run_sweep(protocol, grid, _add_seeds(overrides, seeds), detectors, data_root, runtime)
    best = list(map(asdict, result.best_trials))
    click.echo(json.dumps(asdict(result) | {"best": best}) if as_json else format_sweep(result))
    if any(trial.failure for trial in result.trials):
        sys.exit(1)


@click.command("report")
@click.argument("name", required=False)
@repeated_option("--drop", "drop", "LABEL", "Remove a row that was added to NAME.")
def report_command(name: str | None, drop: tuple[str, ...]) -> None:
    """Rebuild the pages, plots and exports of leaderboard NAME, or of all, from their records."""
    from harness.artifacts.record import LEADERBOARDS, list_record_paths
    from harness.artifacts.usage_locks import RUNS
    from harness.config.catalog import validate_output_directories
    from harness.workflows.publishing import drop_rows, write_page

    validate_output_directories(None, LEADERBOARDS, RUNS)
    if not (records := {path.stem: path for path in list_record_paths()}):
        raise HarnessError(f"there are no records in {LEADERBOARDS}/; 'harness run' makes them")
    if name is not None:
        if name not in records:
            raise HarnessError(f"there is no leaderboard '{name}'; {format_suggestion(name, records)}")
        records = {name: records[name]}
    if drop:
        if name is None:
            raise HarnessError("name the leaderboard: harness report NAME --drop LABEL")
        drop_rows(records[name], drop)
    map_collecting_errors(records.values(), lambda record: click.echo(write_page(record)))


@click.command("check")
@click.argument("protocol", required=False)
@click.option(
    "--depth",
    type=click.Choice(get_args(Depth)),
    help="pages: compare pages with records. weights: also rescore the stored weights. train: also "
    "retrain, within the protocol's tolerance.  [default: train; pages with no PROTOCOL]",
)
@repeated_option("--detector", "detectors", "NAME", "Check only this row label, detector name or file.")
@set_option
@runtime_options
@data_root_option
@click.option("--update", is_flag=True, help="Replace the record with the new measurements.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write a JUnit XML file.")
@json_option("Print the findings as JSON.")
def check_command(
    protocol: str | None,
    depth: Depth | None,
    detectors: tuple[str, ...],
    overrides: tuple[str, ...],
    runtime: RuntimeConfig,
    data_root: Path,
    update: bool,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Measure PROTOCOL again and compare it with its record; exit with status 1 if they differ.

    PROTOCOL is a name or a YAML file. Without it, every page is compared with its record.
    """
    from harness.config.catalog import validate_output_path
    from harness.utils.filesystem import write_text
    from harness.workflows.regression.check import check
    from harness.workflows.regression.report import format_junit_xml, format_text

    if junit:
        validate_output_path(data_root, junit)
    with redirect_stdout(sys.stderr):  # keep detectors' output out of the result
        report = check(
            protocol,
            depth=depth,
            detectors=detectors,
            overrides=overrides,
            data_root=data_root,
            runtime=runtime,
            update=update,
        )
    click.echo(json.dumps(report.to_dict()) if as_json else format_text(report))
    if junit:
        write_text(junit, format_junit_xml(report))
    if not (report.passed or report.updated):
        sys.exit(1)


@click.command("clean")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="List what would be removed, without removing it.")
@data_root_option
@json_option("Print the sizes, or what was removed, as JSON.")
def clean_command(names: tuple[str, ...], dry_run: bool, data_root: Path, as_json: bool) -> None:
    """Show the disk usage of runs/, or remove the named parts of it.

    Each NAME is a kind (such as cache), a job's name or key, unused-jobs (finished, and on no leaderboard) or
    unfinished-jobs. Files in use by a running process are never removed.
    """
    from rich.filesize import decimal

    from harness.artifacts.cleanup import remove_outputs

    if not names:
        _print_disk_usage(as_json)
        return
    removed = remove_outputs(names, data_root, dry_run=dry_run)
    total = sum(removed.values())
    if as_json:
        rows = [{"path": path.as_posix(), "bytes": size} for path, size in removed.items()]
        click.echo(json.dumps({"removed": rows, "bytes": total, "dry_run": dry_run}))
        return
    for path, size in removed.items():
        click.echo(f"{'Would remove' if dry_run else 'Removed'} {path} ({decimal(size)})")
    click.echo(f"{decimal(total)} in all" if removed else "There is nothing of that kind to remove.")


def _print_disk_usage(as_json: bool) -> None:
    from rich.filesize import decimal
    from tabulate import tabulate

    from harness.artifacts.cleanup import KINDS, measure_job_usage, measure_kind_usage
    from harness.artifacts.usage_locks import RUNS, list_usage_locks

    claims = list_usage_locks()
    kinds, jobs = measure_kind_usage(claims), measure_job_usage(claims)
    total = sum(usage.bytes for usage in kinds)
    if as_json:
        lists = {"kinds": list(map(asdict, kinds)), "jobs": list(map(asdict, jobs))}
        click.echo(json.dumps({"bytes": total, **lists}))
        return
    kind_rows = [
        [
            usage.kind + " (a link)" * usage.link + " (in use)" * usage.in_use,
            decimal(usage.bytes),
            KINDS.get(usage.kind, "(never removed)"),
        ]
        for usage in kinds
    ]
    job_rows = [
        [
            job.name,
            decimal(job.bytes),
            job.state + ", in use" * job.in_use,
            ", ".join(job.leaderboards) or "none",
        ]
        for job in jobs
    ]
    tables = (["Kind", "Size", "If removed"], kind_rows), (["Job", "Size", "State", "Leaderboards"], job_rows)
    for header, rows in tables:
        if rows:
            click.echo(tabulate(rows, header, disable_numparse=True, colalign=["left", "right"]) + "\n")
    hint = " 'harness clean NAME...' removes kinds, jobs, unused-jobs or unfinished-jobs." * bool(kinds)
    click.echo(f"{RUNS}/ takes {decimal(total)}.{hint}")
