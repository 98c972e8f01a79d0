"""Compile the LaTeX export, and read the text back from the PDF."""

import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest

from harness.artifacts.record import read_record
from harness.reporting.exports import CHARACTER_MACRO_DEFINITION, escape_latex, format_latex
from tests.stored.make import STORED

needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and poppler"
)
ALPHA = "\N{GREEK SMALL LETTER ALPHA}"


def compile_document(body, preamble="", engine="pdflatex"):
    """Return the PDF's text without whitespace. The second pass reads the list of tables."""
    header = r"\documentclass{article}\usepackage{booktabs}" + preamble
    Path("paper.tex").write_text(f"{header}\\begin{{document}}\n{body}\n\\end{{document}}", encoding="utf-8")
    for _ in range(2):
        subprocess.run([engine, "-halt-on-error", "paper.tex"], check=True, stdin=subprocess.DEVNULL)
    assert b"Missing character" not in Path("paper.log").read_bytes()
    text = subprocess.check_output(["pdftotext", "-raw", "paper.pdf", "-"], encoding="utf-8")
    return "".join(text.split())


def write_export(title):
    record = read_record(STORED / "record-2.json")
    record.title = record.datasets[0].title = title
    for table in record.tables:
        table.title = ""
    Path("export.tex").write_text(format_latex(record), encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ALPHA}≥1", r"{\ensuremath{\alpha}}{\ensuremath{\geq}}1"),
        ("--set a---b 1–2", "-{}-set a-{}-{}-b 1--2"),
        (unicodedata.normalize("NFD", "Müller"), "Müller"),
    ],
)
def test_escape_latex(text, expected):
    assert escape_latex(text) == expected


@needs_latex
def test_export_with_greek_symbols_and_cjk_compiles_with_booktabs_alone(working_directory):
    write_export(f"{ALPHA} ≥ 模型")
    text = compile_document(r"\listoftables\input{export.tex}")
    assert text.count(f"{ALPHA}≥[U+6A21][U+578B]") >= 3  # list of tables, caption and column heading


@needs_latex
def test_every_character_compiles(working_directory):
    code_points = [*range(0x3100), 0x4E00, 0xAC00, 0xD800, *range(0xFB00, 0x10000), 0x1D538, 0x1F600]
    lines = [rf"x{escape_latex(chr(code_point))}x\par" for code_point in code_points]
    assert "x[U+1F600]x" in compile_document("\n".join([CHARACTER_MACRO_DEFINITION, *lines]))


@needs_latex
def test_cjk_text_is_typeset_in_a_cjk_environment(working_directory):
    if subprocess.run(["kpsewhich", "CJKutf8.sty", "gbsnu6a.tfm"], capture_output=True).returncode:
        pytest.skip("needs CJKutf8 and the gbsn font")
    write_export("模型")
    body = r"\begin{CJK}{UTF8}{gbsn}\input{export.tex}\clearpage\end{CJK}"
    text = compile_document(body, r"\usepackage{CJKutf8}")
    assert "模型" in text and "U+" not in text


@needs_latex
@pytest.mark.skipif(not shutil.which("xelatex"), reason="needs XeLaTeX")
def test_xelatex_typesets_other_scripts(working_directory):
    write_export("Юля")
    preamble = r"\usepackage{fontspec}\setmainfont{DejaVu Serif}"
    assert "Юля" in compile_document(r"\input{export.tex}", preamble, "xelatex")
