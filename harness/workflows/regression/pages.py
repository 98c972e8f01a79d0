"""Check that a record is consistent and that its pages match it."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import fmean

from harness.artifacts.record import Record, read_record
from harness.errors import HarnessError
from harness.reporting.plots import list_plots
from harness.workflows.publishing import INDEX_PATH, render_derived_files, render_index
from harness.workflows.regression.comparison import format_key, index_scores
from harness.workflows.regression.report import Difference, Finding, find_differences

_TOLERANCE = 1e-9
_UPPER_BOUND_RULES = {"validation": "best", "best": "best-per-image"}
_HINT = "'harness report' writes it from the record"
_CORRUPTION_ERRORS = (LookupError, TypeError, ValueError, AttributeError)
_CONTEXT_LENGTH = 12  # characters before the first that differs


def find_contradictions(record: Record) -> Iterator[Difference]:
    """Yield the scores of `record` (as `old`) that conflict with what its other scores imply (as `new`)."""
    rows = index_scores(record.scores)
    for key, row in rows.items():
        if (value := row.value) is None:
            continue
        name = f"{key.detector}: {format_key(key)}"
        if values := [seed.value for seed in row.seed_scores if seed.value is not None]:
            yield from find_differences(f"{name}, as the mean of its seeds", value, fmean(values), _TOLERANCE)
        if (key.metric, key.average) == ("f1", "pooled") and (iou := rows.get(key._replace(metric="iou"))):
            for f1_seed, iou_seed in zip(row.seed_scores, iou.seed_scores, strict=True):
                implied = iou_seed.value and 2 * iou_seed.value / (1 + iou_seed.value)
                yield from find_differences(
                    f"{name}, as 2 IoU / (1 + IoU)", f1_seed.value, implied, _TOLERANCE
                )
        upper_bounds = {"F1": key._replace(metric="f1")} if key.metric == "iou" and not row.is_legacy else {}
        rule = _UPPER_BOUND_RULES.get(key.threshold or "")
        # Per-image best thresholds need not maximize a pooled score.
        if rule and key.metric in ("f1", "iou", "mcc") and (key.average, key.threshold) != ("pooled", "best"):
            upper_bounds[f"at '{rule}'"] = key._replace(threshold=rule)
        for bound_name, bound_key in upper_bounds.items():
            if (bound := rows.get(bound_key)) and (bound.value is None or value > bound.value + _TOLERANCE):
                yield Difference(f"{name}, as no more than {bound_name}", value, bound.value)


def check_pages(paths: Sequence[Path]) -> list[Finding]:
    """Check the records at `paths`, the files derived from them, and the index page."""
    findings: list[Finding] = []
    for path in paths:
        try:
            findings += _check_record(path)
        except HarnessError as error:
            findings.append(Finding("record", str(path), note=str(error), is_failure=True))
        except _CORRUPTION_ERRORS as error:
            note = f"it is corrupt ({type(error).__name__}: {error}); restore it"
            findings.append(Finding("record", str(path), note=note, is_failure=True))
    try:
        return [*findings, _check_text(INDEX_PATH, render_index())]
    except _CORRUPTION_ERRORS:
        note = "a record is corrupt; 'harness check', with no protocol, names it"
        return [*findings, Finding("pages", str(INDEX_PATH), note=note, is_failure=True)]


def _check_record(path: Path) -> Iterator[Finding]:
    record = read_record(path)
    contradictions = list(find_contradictions(record))
    yield Finding(
        "record", str(path), contradictions, "its scores contradict one another" if contradictions else ""
    )
    yield from (_check_text(file, text) for file, text in render_derived_files(path).items())
    for plot in list_plots(record):
        is_missing = not (file := path.with_suffix("") / plot.file_name).is_file()
        yield Finding("pages", str(file), note=f"it is missing; {_HINT}" * is_missing, is_failure=is_missing)


def _check_text(path: Path, expected: str) -> Finding:
    if not path.is_file():
        return Finding("pages", str(path), note=f"it is missing; {_HINT}", is_failure=True)
    actual_bytes, expected_bytes = path.read_bytes(), expected.encode()
    if actual_bytes == expected_bytes:
        return Finding("pages", str(path))
    if actual_bytes.replace(b"\r\n", b"\n") == expected_bytes.replace(b"\r\n", b"\n"):
        note = "its line endings were changed; put 'leaderboards/** -text' in .gitattributes"
        return Finding("pages", str(path), note=f"{note}, and run 'harness report'", is_failure=True)
    lines = zip_longest(
        actual_bytes.splitlines(keepends=True), expected_bytes.splitlines(keepends=True), fillvalue=b""
    )
    line_number, pair = next(
        (line_number, pair) for line_number, pair in enumerate(lines, 1) if pair[0] != pair[1]
    )
    old, new = (line.decode(errors="replace") for line in pair)
    column = next(
        (index for index, characters in enumerate(zip_longest(old, new)) if characters[0] != characters[1]), 0
    )
    start = max(0, column - _CONTEXT_LENGTH)
    first = Difference(f"line {line_number}", old[start:].rstrip("\n"), new[start:].rstrip("\n"))
    note = f"it (old) differs from its record (new): it was edited, or another release wrote it; {_HINT}"
    return Finding("pages", str(path), [first], note)
