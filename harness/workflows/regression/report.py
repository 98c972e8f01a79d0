"""The findings of a check, as text and as JUnit XML."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree

from tabulate import tabulate

Depth = Literal["pages", "weights", "train"]
_STATUS_LABELS = {"passed": "ok", "failed": "FAILED", "skipped": "not checked"}
_MAX_LISTED_DIFFERENCES = 12
_MAX_CELL_WIDTH = 36
_INVALID_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Difference:
    """A value that differs from the record. Without a `tolerance`, equality was required."""

    name: str
    old: Any
    new: Any
    tolerance: float | None = None

    @property
    def delta(self) -> float | None:
        return self.new - self.old if _is_number(self.old) and _is_number(self.new) else None

    def to_dict(self) -> dict[str, Any]:
        values = {"what": self.name, "old": self.old, "new": self.new}
        return values | {"tolerance": self.tolerance, "difference": self.delta}


@dataclass(frozen=True)
class Finding:
    """The result of one `part` of the check for a page, dataset or row. `note` explains a skip."""

    part: str
    subject: str
    differences: Sequence[Difference] = ()
    note: str = ""
    is_failure: bool = False
    is_skipped: bool = False

    @property
    def status(self) -> Literal["passed", "failed", "skipped"]:
        return "failed" if self.differences or self.is_failure else "skipped" if self.is_skipped else "passed"


@dataclass(frozen=True)
class CheckReport:
    """All findings. If --update wrote the page `updated`, they refer to the previous record."""

    protocol: str | None
    depth: Depth
    findings: list[Finding]
    updated: str | None = None

    @property
    def passed(self) -> bool:
        return all(finding.status != "failed" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        findings = [
            {"part": finding.part, "subject": finding.subject, "status": finding.status, "note": finding.note}
            | {"moved": [difference.to_dict() for difference in finding.differences]}
            for finding in self.findings
        ]
        about = {"protocol": self.protocol, "depth": self.depth, "updated": self.updated}
        return {"passed": self.passed, **about, "findings": findings}


def create_presence_difference(name: str, *, was_present: bool) -> Difference:
    return Difference(name, *(("present", "absent") if was_present else ("absent", "present")))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def find_differences(name: str, old: Any, new: Any, tolerance: float | None = None) -> Iterator[Difference]:
    """Yield the leaves of the JSON values `old` and `new` that differ; numbers by more than `tolerance`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from find_differences(f"{name} {key}".strip(), old.get(key), new.get(key), tolerance)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from find_differences(f"{name}[{index}]", pair[0], pair[1], tolerance)
    elif tolerance is not None and _is_number(old) and _is_number(new):
        if abs(new - old) > tolerance:
            yield Difference(name, old, new, tolerance)
    elif old != new:
        yield Difference(name, _stringify_nonfinite(old), _stringify_nonfinite(new))


def _stringify_nonfinite(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def format_text(report: CheckReport) -> str:
    """Format `report` for a terminal: passed findings first, then skipped, then failed."""
    order = ["passed", "skipped", "failed"]
    findings = sorted(report.findings, key=lambda finding: order.index(finding.status))
    files = [
        finding for finding in findings if finding.status == "passed" and finding.part in ("pages", "record")
    ]
    lines = [f"{'ok':13}pages: {len(files)} files"] if files else []
    for finding in findings:
        if finding not in files and (
            finding.status != "passed" or finding.part in ("scores", "fingerprint") or finding.note
        ):
            lines.append(f"{_STATUS_LABELS[finding.status]:13}{_format_heading(finding)}")
        if finding.differences:
            shown = sorted(finding.differences, key=_get_tolerance_ratio, reverse=True)[
                :_MAX_LISTED_DIFFERENCES
            ]
            omitted_count = len(finding.differences) - len(shown)
            table = _format_table(shown).splitlines() + [
                f"and {omitted_count} more; --json has them all"
            ] * bool(omitted_count)
            lines += [*(f"    {line}" for line in table), ""]
    return "\n".join([*lines, _format_conclusion(report)])


def format_junit_xml(report: CheckReport) -> str:
    counts = Counter(finding.status for finding in report.findings)
    name = _sanitize_xml(f"harness check {report.protocol or ''}".strip())
    totals = {"tests": counts.total(), "failures": counts["failed"], "skipped": counts["skipped"]}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(count) for key, count in totals.items()}, errors="0", name=name
    )
    for finding in report.findings:
        case = ElementTree.SubElement(
            suite, "testcase", classname=finding.part, name=_sanitize_xml(finding.subject)
        )
        if finding.status != "passed":
            tag = "failure" if finding.status == "failed" else "skipped"
            detail = ElementTree.SubElement(case, tag, message=_sanitize_xml(_format_heading(finding)))
            detail.text = _sanitize_xml(_format_table(finding.differences)) if finding.differences else None
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _format_heading(finding: Finding) -> str:
    return ": ".join(filter(None, [finding.part, finding.subject, finding.note]))


def _format_conclusion(report: CheckReport) -> str:
    counts = Counter(finding.status for finding in report.findings)
    summary = f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} not checked"
    if report.updated:
        return f"Updated {report.updated}. Against the former record: {summary}."
    return f"{'No drift' if report.passed else 'FAILED'} at depth '{report.depth}': {summary}."


def _get_tolerance_ratio(difference: Difference) -> float:
    delta, tolerance = difference.delta, difference.tolerance
    return abs(delta) / tolerance if delta and tolerance else math.inf


def _format_table(differences: Sequence[Difference]) -> str:
    rows = [
        [
            difference.name,
            _format_cell(difference.old),
            _format_cell(difference.new),
            "" if difference.delta is None else f"{difference.delta:+.3g}",
            "equal" if difference.tolerance is None else f"{difference.tolerance:.3g}",
        ]
        for difference in differences
    ]
    return tabulate(rows, ["", "old", "new", "difference", "tolerance"], disable_numparse=True)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_CELL_WIDTH else text[: _MAX_CELL_WIDTH - 1] + "…"


def _sanitize_xml(text: str) -> str:
    return _INVALID_XML.sub("\ufffd", text)
