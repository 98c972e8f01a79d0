"""Export a record's scores as CSV, and its tables as LaTeX."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from harness.artifacts.record import Record, ScoreRow, TableEntry
from harness.reporting.score_table import (
    DEFAULT_SCORING,
    METRIC_NAMES,
    TIE_MARK,
    Cell,
    Row,
    ScoreTable,
    get_column_titles,
    get_conventions,
    join_words,
)
from harness.reporting.tables import (
    COLLAPSE_NOTE,
    LEGACY_THRESHOLD_NOTE,
    TIE_NOTE,
    describe_evaluation,
    describe_metrics,
    describe_scope,
    group_metrics,
)
from harness.reporting.warnings import describe_leakage, describe_unverified_rows
from harness.reporting.weights import get_inferences, get_resolution

_FLAT_KEYS = (
    *("detector", "stage", "dataset", "attack", "where", "metric", "average", "threshold", "value", "low"),
    *("high", "spread", "cut", "images", "left_out", "oracle", "floor", "collapsed", "legacy"),
)
_OPTIONAL_KEYS = ("image_score",)  # exported only if a score has them
_INFERENCE_KEYS = ("inference", "resolution")  # exported unless every row resizes to the protocol's size
_MAX_LATEX_COLUMNS = 10
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # or it would be read as an option of the line break before it
    "]": "{]}",
    "*": "{*}",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "≈": r"$\approx$",
}

# The LaTeX kernel reads these from UTF-8 itself.
_KERNEL_CHARACTERS = re.compile(
    "[ -~\u00a1-\u0125\u0128-\u0137\u0139-\u013e\u0141-\u0148\u014a-\u0165\u0168-\u017e"
    "\u2014\u2018\u2019\u201c\u201d\u2022\u2026\u2030\u20ac\u2122]"
)
# Half of pylatexenc's conversions need other packages. Those of these characters need none.
_CONVERTIBLE_CHARACTERS = re.compile(
    "[\u0386-\u038f\u0391-\u03ce\u03d1\u03d5\u03d6\u03f1\u03f5"  # Greek
    "\u2032-\u2034\u2070-\u209c"  # primes, superscripts and subscripts
    "\u2190-\u2199\u21d0-\u21d5\u27f5-\u27fa"  # arrows
    "\u2113\u2206\u220f\u2211\u2217-\u221a\u2227-\u222b\u223c\u2299\u22c5\u22c6"  # operators
    "ℏ∀∂∃∇∈∉∋∓∝∞∠∥≃≅≠≡≤≥≪≫⊂⊃⊆⊇⊕⊖⊗⊥⋯△▽]"
)
# The default font encoding, OT1, has no glyphs for these.
_T1_CHARACTERS = "«»ÐÞðþĄąĐđĘęĮįŊŋŲųǪǫ„\u02db\u201a\u2039\u203a"

CHARACTER_MACRO = r"\HarnessCharacter"
# Fully expandable, so that a caption's entry in the list of tables does not depend on the definition.
CHARACTER_MACRO_DEFINITION = "\n".join(
    [
        "% A character that the document cannot typeset prints as its code point. To typeset it, use XeLaTeX",
        r"% or LuaLaTeX with a font that has it. Under pdfLaTeX, CJK text needs \usepackage{CJKutf8} and",
        r"% \begin{CJK}{UTF8}{gbsn}\input{...}\end{CJK}",
        rf"\providecommand{{{CHARACTER_MACRO}}}[2]{{\ifnum0\ifdefined\Umathchar1\fi"
        r"\ifcsname CJK@enc\endcsname1\fi\ifcsname u8:\detokenize{#1}\endcsname1\fi>0 #1\else{[U+#2]}\fi}",
    ]
)


def flatten_scores(scores: list[ScoreRow]) -> list[dict[str, Any]]:
    """Convert `scores` to dictionaries of scalars, keyed by the CSV and DataFrame column names."""
    rows, optional_keys = [], _list_optional_keys(scores)
    for score in scores:
        where = "; ".join(f"{key}={','.join(values)}" for key, values in score.where.items())
        low, high = score.interval or (None, None)
        row = score.to_dict() | {"where": where or None, "low": low, "high": high, "legacy": score.is_legacy}
        rows.append({key: row[key] for key in _FLAT_KEYS} | {key: row.get(key) for key in optional_keys})
    return rows


def _list_optional_keys(scores: list[ScoreRow]) -> list[str]:
    return [key for key in _OPTIONAL_KEYS if any(getattr(score, key) for score in scores)]


def format_csv(record: Record) -> str:
    """Format the scores and breakdowns of `record` as CSV."""

    def escape_formula(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-+=@]", value) else value

    buffer, conventions = io.StringIO(), get_conventions(record)
    scores = record.scores + record.breakdowns
    inferences, has_inference = get_inferences(record), any(job.inference for job in record.jobs)
    keys = [*_FLAT_KEYS, "convention", *_list_optional_keys(scores), *_INFERENCE_KEYS * has_inference]
    writer = csv.DictWriter(buffer, keys, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in flatten_scores(scores):
        cells = {key: escape_formula(value) for key, value in row.items()}
        inference = inferences.get((row["detector"], row["stage"]))
        cells["inference"] = inference and inference.format_summary()
        cells["resolution"] = get_resolution(record, inference)
        writer.writerow(cells | {"convention": conventions.get(row["dataset"])})
    return buffer.getvalue()


def format_latex(record: Record) -> str:
    """Format the tables of `record` as LaTeX floats, under the protocol's scoring and the default one."""
    blocks, configured = ["% Needs \\usepackage{booktabs}"], ScoreTable(record).scoring
    for scoring in dict.fromkeys([configured, DEFAULT_SCORING]):
        scores = ScoreTable(record, *scoring)
        for table in record.tables if scoring == configured else record.list_validated_tables():
            if (
                not table.is_breakdown
                and scores.list_labels(table)
                and any(map(scores.has_data, table.columns))
            ):
                blocks += _format_floats(scores, table)
    if any(CHARACTER_MACRO in block for block in blocks):
        blocks.insert(1, CHARACTER_MACRO_DEFINITION)
    return "\n\n".join(blocks) + "\n"


def _format_floats(scores: ScoreTable, table: TableEntry) -> Iterator[str]:
    record = scores.record
    if table.is_matrix:
        titles, rows = scores.create_matrix(table)
    else:
        titles, rows = get_column_titles(record, table), scores.rank_rows(table)
        titles += ["Average"] * (len(titles) > 1)
    for metrics in group_metrics(table.metrics, len(titles), _MAX_LATEX_COLUMNS):
        columns = [(index, metric) for index in range(len(titles)) for metric in metrics]
        cells = [row.cells[metric][index] for row in rows for index, metric in columns]
        caption = [
            f"{(table.title or record.title).rstrip('.')}.",
            *([f"Run with {join_words(record.overrides)}."] if record.overrides else []),
            *["Averages cover only the columns that have data."] * bool(record.missing_datasets),
            *describe_scope(scores, table),
            *describe_metrics(scores, metrics),
            describe_evaluation(record),
            *describe_leakage(record, {column.test_set for column in table.columns}),
            *describe_unverified_rows(record),
            *[TIE_NOTE] * any(row.is_tied for row in rows),
            *[COLLAPSE_NOTE] * any(cell.is_collapsed for cell in cells),
            *[LEGACY_THRESHOLD_NOTE] * any(cell.is_legacy for cell in cells),
        ]
        body = [_format_row(row, columns, std_column=columns[-len(metrics)]) for row in rows]
        body.insert(sum(not row.is_trivial_baseline for row in rows), r"\midrule")
        lines = [
            r"\begin{table*}",
            r"\centering\small\setlength{\tabcolsep}{4pt}\setlength{\belowcaptionskip}{4pt}",
            rf"\caption{{{escape_latex(' '.join(caption))}}}",
            rf"\begin{{tabular}}{{l{'r' * len(columns)}}}",
            *(r"\toprule", *_format_header(titles, metrics), r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table*}",
        ]
        yield "\n".join(lines)


def _format_header(titles: list[str], metrics: list[str]) -> Iterator[str]:
    width, headings = len(metrics), []
    for title in titles:
        lines = list(map(escape_latex, re.split(r", |(?= \+ )|(?= \()", title)))
        heading = r"\shortstack{" + r"\\".join(lines) + "}" if len(lines) > 1 else lines[0]
        headings.append(rf"\multicolumn{{{width}}}{{c}}{{{heading}}}")
    yield " & ".join(["", *headings]) + r" \\"
    starts = range(2, 2 + len(titles) * width, width)
    yield " ".join(rf"\cmidrule(lr){{{start}-{start + width - 1}}}" for start in starts)
    yield " & ".join(["Detector", *(METRIC_NAMES[metric] for metric in metrics * len(titles))]) + r" \\"


def _format_row(row: Row, columns: list[tuple[int, str]], std_column: tuple[int, str]) -> str:
    """To save width, only `std_column` shows the standard deviation over seeds."""
    label = escape_latex(f"{row.label}{f', {row.stage}' * bool(row.stage)}{f' {TIE_MARK}' * row.is_tied}")
    cells = [
        _format_cell(row.cells[metric][index], (index, metric) == std_column) for index, metric in columns
    ]
    return " & ".join([rf"\emph{{{label}}}" if row.is_trivial_baseline else label, *cells]) + r" \\"


def _format_cell(cell: Cell, show_std: bool) -> str:
    text = escape_latex(cell.text.replace("-", "−"))
    text = (rf"\textbf{{{text}}}" if cell.is_best else text) + escape_latex(cell.marks)
    if show_std and cell.seed_std is not None:
        text += rf"{{\tiny$\pm${cell.format_number(cell.seed_std)}}}"
    return text


def escape_latex(text: str) -> str:
    """Return `text` as one line of LaTeX. It needs `CHARACTER_MACRO_DEFINITION` if it uses that macro."""
    line = unicodedata.normalize("NFC", " ".join(text.split()))
    # An empty group keeps consecutive hyphens from forming a dash.
    return "{}".join("".join(map(_escape_character, part)) for part in re.split("(?<=-)(?=-)", line))


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character in _T1_CHARACTERS:
        return rf"{{\fontencoding{{T1}}\selectfont{_convert_character(character)}}}"
    if _KERNEL_CHARACTERS.match(character):
        return character
    if _CONVERTIBLE_CHARACTERS.match(character) and (conversion := _convert_character(character)):
        return f"{{{conversion}}}"
    code_point = f"{ord(character):04X}"
    if unicodedata.category(character) in ("Cc", "Cs"):  # invalid in TeX's input
        return f"{{[U+{code_point}]}}"
    return f"{CHARACTER_MACRO}{{{character}}}{{{code_point}}}"


def _convert_character(character: str) -> str | None:
    from pylatexenc.latexencode import get_builtin_uni2latex_dict

    conversions: dict[int, str] = {0x1EA: r"\k{O}", 0x1EB: r"\k{o}", **get_builtin_uni2latex_dict()}
    return conversions.get(ord(character))
