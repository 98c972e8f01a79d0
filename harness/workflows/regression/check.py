"""The `check` workflow: compare pages with their records, then measure again and compare the results."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from harness.artifacts.record import (
    LEADERBOARDS,
    Record,
    list_record_paths,
    read_record,
    redact_local_paths,
    serialize_record,
)
from harness.artifacts.usage_locks import RUNS, scope_usage_locks
from harness.config.catalog import validate_output_directories
from harness.config.runtime import RuntimeConfig
from harness.errors import HarnessError, format_suggestion
from harness.runner.execution import Run, execute_plan
from harness.runner.executors import validate_runtime
from harness.runner.plan import Plan, make_plan
from harness.runner.record_builder import build_record
from harness.utils.locks import check_locking
from harness.utils.logging import logger
from harness.workflows.publishing import publish_run
from harness.workflows.regression.comparison import (
    compare_jobs,
    compare_page_settings,
    compare_scores,
    compare_settings,
)
from harness.workflows.regression.fingerprints import (
    Fingerprints,
    compare_fingerprints,
    get_fingerprints_path,
    measure_fingerprints,
    store_fingerprints,
)
from harness.workflows.regression.pages import check_pages
from harness.workflows.regression.report import CheckReport, Depth, Finding
from harness.workflows.regression.selection import (
    link_recorded_weights,
    select_rows,
    select_rows_with_weights,
    store_jobs,
)


@scope_usage_locks()
def check(
    protocol: str | None = None,
    *,
    depth: Depth | None = None,
    detectors: Sequence[str] = (),
    overrides: Sequence[str] = (),
    data_root: Path = Path("data"),
    runtime: RuntimeConfig | None = None,
    update: bool = False,
) -> CheckReport:
    """Compare the record of `protocol` with a new measurement at `depth`; without one, check all pages.

    The other parameters are the options of `harness check`.
    """
    depth = depth or ("train" if protocol else "pages")
    if depth not in get_args(Depth):
        raise HarnessError(f"unknown depth '{depth}'; {format_suggestion(depth, get_args(Depth))}")
    if not protocol and (depth != "pages" or detectors or overrides or update):
        raise HarnessError("name a protocol; without one, only the pages can be checked")
    if depth == "pages" and (update or detectors):
        raise HarnessError("--depth pages takes no --update or --detector; 'harness report' rebuilds pages")
    if not protocol:
        if not (records := list_record_paths()):
            raise HarnessError(f"there are no records in {LEADERBOARDS}/; 'harness run' makes them")
        return CheckReport(None, depth, check_pages(records))
    plan = make_plan(protocol, overrides)
    if not (path := _find_record_path(plan)) and not (update and depth == "train"):
        raise HarnessError(
            f"{LEADERBOARDS}/ has no record of '{plan.name}'{' with these --set options' * bool(overrides)}; "
            "make one with 'harness run', or with --update at the default depth"
        )
    findings = check_pages([path]) if path else []
    unreadable = [finding.note for finding in findings if finding.part == "record" and finding.is_failure]
    if unreadable and update:
        raise HarnessError(f"{path} cannot be read; restore or remove it before --update\n{unreadable[0]}")
    if unreadable or depth == "pages":
        return CheckReport(plan.name, depth, findings)
    validate_output_directories(data_root, RUNS, LEADERBOARDS)
    if update:  # publishing takes these locks only after the training
        check_locking(RUNS, RUNS / "jobs")
    runtime = runtime or RuntimeConfig()
    validate_runtime(runtime)
    shared_directory = RUNS if runtime.scheduler else None  # remote workers cannot access the local TMPDIR
    if shared_directory:
        shared_directory.mkdir(exist_ok=True)
    with TemporaryDirectory(prefix="harness-check-", dir=shared_directory) as temporary_directory:
        measurement = _Measurement(path, depth, data_root, runtime, Path(temporary_directory), update)
        findings += measurement.collect_findings(plan, detectors)
        return CheckReport(plan.name, depth, findings, measurement.updated)


def _find_record_path(plan: Plan) -> Path | None:
    if not plan.overrides and (path := LEADERBOARDS / f"{plan.name}.json").exists():
        return path
    expected = (plan.name, list(map(redact_local_paths, plan.overrides)))
    for path in list_record_paths():
        if path.stem.rpartition("-")[0] == plan.name and (plan.overrides or plan.name == "index"):
            record = read_record(path)
            if (record.protocol, record.overrides) == expected and not record.missing_datasets:
                return path
    return None


@dataclass
class _Measurement:
    """A run in an empty `temporary_directory`, so that it reuses no cached image, digest or job."""

    path: Path | None
    depth: Depth
    data_root: Path
    runtime: RuntimeConfig
    temporary_directory: Path
    update: bool
    updated: str | None = None

    def collect_findings(self, plan: Plan, requested: Sequence[str]) -> Iterator[Finding]:
        old = read_record(self.path) if self.path else None
        plan, findings = select_rows(plan, old, requested)
        yield from findings
        if old and self.depth == "weights":
            plan, findings = select_rows_with_weights(plan, old)
            if self.update and (untrained := [finding.subject for finding in findings if finding.is_failure]):
                raise HarnessError(f"no weights are on record for {', '.join(untrained)}; use --depth train")
            yield from findings
        baseline_run = self._execute(replace(plan, specs=[]))
        baseline_record = _build_record(baseline_run)
        if self.update and requested and old and old.settings_hash != baseline_record.settings_hash:
            raise HarnessError(
                f"cannot update {self.path} with --detector: its settings hash is {old.settings_hash}, and "
                f"the current one is {baseline_record.settings_hash}; run --update without --detector"
            )
        setting_findings = (
            list(compare_settings(plan, old, baseline_record, self.temporary_directory / "cache"))
            if old
            else []
        )
        yield from setting_findings
        is_comparable = all(finding.status == "passed" for finding in setting_findings)
        if not is_comparable and not (self.update and self.depth == "train"):
            note = "the settings differ; --update at the default depth replaces the record"
            yield Finding("scores", "all rows", note=note, is_skipped=True)
            return
        if old and self.depth == "weights":
            link_recorded_weights(plan, old, baseline_run.data)
        run = self._execute(plan)
        new, fingerprints = _build_record(run), measure_fingerprints(plan, run.data)
        for spec in plan.specs:
            yield compare_jobs(spec.label, old, new)
        if self.path and old and is_comparable:
            yield from self._compare_results(run, self.path, old, new, fingerprints)
        if self.update and not any(outcome.failure for outcome in run.outcomes.values()):
            self._publish(run, old, new, fingerprints)

    def _execute(self, plan: Plan) -> Run:
        run = execute_plan(plan, self.data_root, self.runtime, runs=self.temporary_directory)
        failures = [outcome for outcome in run.outcomes.values() if outcome.failure]
        for log_path in dict.fromkeys(outcome.job_directory.log_path for outcome in failures):
            logger.info(f"{log_path}, which is not kept, reads:\n{log_path.read_text(encoding='utf-8')}")
        return run

    def _compare_results(
        self, run: Run, path: Path, old: Record, new: Record, fingerprints: Fingerprints
    ) -> Iterator[Finding]:
        protocol, ranking_metrics = run.plan.protocol, [table.metrics[0] for table in new.tables]
        tolerance = protocol.tolerance.with_ranking_scores(protocol.score.threshold, ranking_metrics)
        yield compare_page_settings(old, new)
        fingerprints_path = get_fingerprints_path(path)
        yield from compare_fingerprints(fingerprints_path, fingerprints, tolerance.fingerprints, old)
        trained = {job.detector for job in new.jobs if job.epochs and self.depth == "train"}
        labels = {entry.label for entry in old.detectors}
        baseline_labels = [row.detector for row in old.scores if row.detector not in labels]
        measured_labels = [spec.label for spec in run.plan.specs]
        for label in dict.fromkeys([*measured_labels, *run.baseline_scores, *baseline_labels]):
            yield compare_scores(label, old, new, tolerance, retrained=label in trained)

    def _publish(self, run: Run, old: Record | None, new: Record, fingerprints: Fingerprints) -> None:
        if old and self.depth == "weights":
            keys = {job.key for job in old.jobs}
            if edited := sorted({job.detector for job in new.jobs if job.key not in keys}):
                raise HarnessError(
                    f"the job keys of {', '.join(edited)} differ from the record's, so a record of the "
                    "stored weights would misstate its origin; rerun with --depth train --update"
                )
        store_jobs(
            (outcome.job_directory for outcome in run.outcomes.values()), trained=self.depth == "train"
        )
        record, page = publish_run(run, self.path)
        store_fingerprints(get_fingerprints_path(page.with_suffix(".json")), fingerprints, record)
        self.updated = str(page)


def _build_record(run: Run) -> Record:
    """Return the record of `run` after a JSON round trip, so that its types match a stored record's."""
    return Record.model_validate(json.loads(serialize_record(build_record(run))))
