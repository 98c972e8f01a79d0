"""Write a record, its page and its exports under `leaderboards/`, and back up any scores that it replaces."""

import shlex
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from filelock import FileLock

from harness.artifacts.migration import get_released_source
from harness.artifacts.record import (
    LEADERBOARDS,
    DetectorEntry,
    Record,
    list_record_paths,
    read_record,
    serialize_record,
)
from harness.artifacts.usage_locks import RUNS, acquire_usage_lock
from harness.config.catalog import DETECTORS, validate_output_directories
from harness.errors import HarnessError, format_suggestion
from harness.inference.registry import DetectorFile
from harness.reporting.exports import format_csv, format_latex
from harness.reporting.page import INDEX_NOTE, format_index_page, format_page
from harness.reporting.plots import write_plots
from harness.reporting.score_table import join_words
from harness.runner.execution import Run
from harness.runner.record_builder import build_record
from harness.utils.filesystem import write_atomically, write_text
from harness.utils.hashing import hash_file, hash_json, hash_source
from harness.utils.locks import create_file_lock
from harness.utils.logging import logger

INDEX_PATH = LEADERBOARDS / "index.md"
_BACKUP_DIRECTORY = RUNS / "replaced"
_ROW_FIELDS = ("jobs", "scores", "breakdowns", "curves", "table_averages")  # lists of rows with a `detector`


def publish_run(run: Run, path: Path | None = None) -> tuple[Record, Path]:
    """Write the record and page of `run`, and return the record and the page's path.

    `path` overrides the record's path. A run with overrides or missing data gets a separate leaderboard, and
    so does a run of selected detectors whose settings hash differs from the existing record's.
    """
    record, plan = build_record(run), run.plan
    changes = (*plan.overrides, *plan.missing)
    name = f"{plan.name}-{hash_json(changes)[:6]}" if changes or plan.name == INDEX_PATH.stem else plan.name
    path = path or LEADERBOARDS / f"{name}.json"
    validate_output_directories(run.data.data_root, LEADERBOARDS, RUNS)
    with _create_lock():
        if plan.is_partial and path.exists() and read_record(path).settings_hash != record.settings_hash:
            record.main_leaderboard = path.stem
            path = LEADERBOARDS / f"{name}-{record.settings_hash[:6]}.json"
        if path.exists():
            old = read_record(path)
            if old.settings_hash == record.settings_hash:
                record = merge_records(old, record, keep_all=plan.is_partial)
            _back_up_replaced_scores(old, record, path)
        else:
            for suffix in (".md", ".csv", ".tex"):
                _back_up_user_file(path.with_suffix(suffix))
        write_text(path, serialize_record(record))
        return record, _write_derived_files(path)


def drop_rows(path: Path, labels: Collection[str]) -> None:
    """Remove the ad hoc detectors `labels` from the record at `path`."""
    with _create_lock():
        old = read_record(path)
        ad_hoc_labels = [detector.label for detector in old.detectors if detector.is_ad_hoc]
        for label in labels:
            if label not in ad_hoc_labels:
                raise HarnessError(
                    f"{path} has no added row '{label}'; {format_suggestion(label, ad_hoc_labels)}"
                )
        new = old.replace(
            detectors=[detector for detector in old.detectors if detector.label not in labels],
            **{
                field: [row for row in getattr(old, field) if row.detector not in labels]
                for field in _ROW_FIELDS
            },
        )
        _back_up_replaced_scores(old, new, path)
        write_text(path, serialize_record(new))


def write_page(record_path: Path) -> Path:
    """Rebuild the page, plots and exports of the record at `record_path`, and the index."""
    with _create_lock():  # otherwise a stale page could overwrite that of a concurrent run
        return _write_derived_files(record_path)


def render_derived_files(record_path: Path) -> dict[Path, str]:
    """Return the expected page, CSV and LaTeX of the record at `record_path`, by path."""
    record, name = read_record(record_path), record_path.stem
    texts = {".md": format_page(record, name), ".csv": format_csv(record), ".tex": format_latex(record)}
    return {record_path.with_suffix(suffix): text for suffix, text in texts.items()}


def render_index() -> str:
    """Return the expected content of the index. It omits unreadable records, which `harness report` names."""
    records = {}
    for path in list_record_paths():
        with suppress(HarnessError):
            records[path.stem] = read_record(path)
    return format_index_page(records)


def merge_records(old: Record, new: Record, *, keep_all: bool) -> Record:
    """Add to `new` the rows that only `old` has. Both records must have the same settings hash.

    An ad hoc detector is kept if it has scores, and any other detector only with `keep_all`.
    """
    new_detectors = {detector.label: detector for detector in new.detectors}
    scored_labels = {row.detector for row in old.scores}
    kept = {}
    for detector in old.detectors:
        if (label := detector.label) not in new_detectors:
            if label in scored_labels if detector.is_ad_hoc else keep_all:
                kept[label] = detector.replace(is_outdated=_is_outdated(detector))
        elif label in scored_labels and _is_label_conflict(detector, new_detectors[label]):
            raise HarnessError(
                f"label '{label}' already belongs to another detector; set a different title or label, "
                "or remove the existing row with 'harness report --drop'"
            )
    labels = [detector.label for detector in old.detectors + new.detectors]
    order = list(dict.fromkeys(labels + [row.detector for row in new.scores]))
    fields: dict[str, list[Any]] = {
        "detectors": sorted([*kept.values(), *new.detectors], key=lambda entry: order.index(entry.label))
    }
    for field in _ROW_FIELDS:
        rows = [row for row in getattr(old, field) if row.detector in kept] + getattr(new, field)
        fields[field] = sorted(rows, key=lambda row: order.index(row.detector))
    return new.replace(**fields)


def _get_path_or_name(detector: DetectorEntry) -> str:
    """Return the path that was passed to `--detector`, or else the detector's name."""
    arguments = shlex.split(detector.added_by)[1:2]
    return (
        str(PurePath(arguments[0])) if arguments and DETECTORS.is_path(arguments[0]) else detector.name or ""
    )


def _is_label_conflict(old: DetectorEntry, new: DetectorEntry) -> bool:
    if not new.is_ad_hoc or old.name != new.name:
        return new.is_ad_hoc
    paths = {_get_path_or_name(old), _get_path_or_name(new)} - {new.name}
    return len(paths) == 2 and old.source_hash != new.source_hash


def _is_outdated(detector: DetectorEntry) -> bool:
    """Compare a shipped detector by version, and a user's detector by source hash."""
    with suppress(HarnessError):  # if the file is unavailable, keep the stored flag
        if detector.source_hash:
            file = DetectorFile(DETECTORS.find_path(_get_path_or_name(detector)))
            if file.is_shipped and detector.version:
                return detector.version != file.version
            sources = filter(None, (file.source, get_released_source(file)))
            return detector.source_hash not in map(hash_source, sources)
    return detector.is_outdated


def _create_lock() -> FileLock:
    RUNS.mkdir(exist_ok=True)
    return create_file_lock(RUNS / ".leaderboards.lock")


def _write_derived_files(record_path: Path) -> Path:
    for path, text in render_derived_files(record_path).items():
        write_text(path, text)
    write_plots(read_record(record_path), record_path.with_suffix(""))
    if INDEX_PATH.exists() and INDEX_NOTE.encode() not in INDEX_PATH.read_bytes():
        _back_up_user_file(INDEX_PATH)
    write_text(INDEX_PATH, render_index())
    return record_path.with_suffix(".md")


def _back_up_replaced_scores(old: Record, new: Record, path: Path) -> None:
    old_hashes, new_hashes = ({hash_json(row.to_dict()) for row in record.scores} for record in (old, new))
    if old_hashes - new_hashes:
        backup_path = _BACKUP_DIRECTORY / f"{path.stem}-{hash_json(old.to_dict())[:8]}.json"
        acquire_usage_lock(backup_path)
        write_text(backup_path, serialize_record(old))
        new_labels = {detector.label for detector in new.detectors}
        removed = [detector.label for detector in old.detectors if detector.label not in new_labels]
        suffix = f", and rows that are no longer there ({join_words(removed)})" if removed else ""
        logger.info(f"{path} held other scores{suffix}; that record is kept as {backup_path}")


def _back_up_user_file(path: Path) -> None:
    if path.is_file():
        backup_path = _BACKUP_DIRECTORY / f"{path.stem}-{hash_file(path)[:8]}{path.suffix}"
        acquire_usage_lock(backup_path)
        with write_atomically(backup_path) as temporary_path:
            shutil.copyfile(path, temporary_path)
        logger.info(f"{path} was not generated from a record; it is kept as {backup_path}")
