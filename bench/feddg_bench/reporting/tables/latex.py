"""Tables as booktabs LaTeX that pdflatex compiles whatever users named things."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from feddg_bench.reporting.tables.measure import SMALLEST, TIGHT_PADDING, fitted, natural_width, tightened
from feddg_bench.reporting.tables.render import one_line
from feddg_bench.reporting.tables.table import TICK, Cell, Hint, Table

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
    " upsilon phi chi psi omega"
)
_SYMBOLS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{chr(ord("α") + i): "o" if name == "o" else f"$\\{name}$" for i, name in enumerate(_GREEK.split())},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "–": "--",
    "—": "---",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "§": r"$^\mathsection$",
    TICK: r"\ifdefined\checkmark$\checkmark$\else$\surd$\fi{}",
    "Δ": r"$\Delta$",
    "Σ": r"$\Sigma$",
    "√": r"$\surd$",
    "·": r"$\cdot$",
    "−": "$-$",
    "’": "'",
    "‘": "{`}",
    "“": "{``}",
    "”": "{''}",
    "\xa0": "~",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "œ": r"\oe{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_ROWS_PER_PAGE = 36
_TERM_AND_TEXT = r"@{}p{0.2\linewidth}p{\dimexpr0.8\linewidth-2\tabcolsep}@{}"


@lru_cache(maxsize=4096)
def escape(text: str) -> str:
    """Write text with the LaTeX kernel's own macros, where pylatexenc's would need further packages."""

    def character(original: str) -> str:
        if original in _SYMBOLS or original.isascii():
            return _SYMBOLS.get(original, original)
        base, *marks = list(unicodedata.normalize("NFD", original))
        if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
            return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
        return f"{{[}}U+{ord(original):04X}{{]}}"  # pdflatex has no glyph for it.

    plain = re.sub(
        r"(?<![\w-])-(?=\d+\.\d|\d+(?:$|[],]| \[))", "−", unicodedata.normalize("NFC", one_line(text))
    )
    pieces = [character(each) for each in plain]
    return "".join(piece + "{}" * (plain[i : i + 2] in ("--", "''")) for i, piece in enumerate(pieces))


def _cell(table: Table, cell: Cell) -> str:
    text = cell.latex or escape(tightened(table, cell.text))
    return f"\\textbf{{{text}}}" if cell.bold else f"\\underline{{{text}}}" if cell.underline else text


def _head(table: Table) -> list[str]:
    spans, underlines, first = [], [], 1
    for text, width in table.spanners:
        spans.append(f"\\multicolumn{{{width}}}{{c}}{{{escape(text)}}}")
        underlines += [f"\\cmidrule(lr){{{first}-{first + width - 1}}}"] if text else []
        first += width
    above = [" & ".join(spans) + r" \\", " ".join(underlines)] if spans else []
    return [*above, " & ".join(map(escape, table.header)) + r" \\"]


def as_latex(table: Table) -> str:
    """Write a table for `\\input`. It needs booktabs. With graphicx, a float that is too wide shrinks."""
    hints = [note for note in table.notes if isinstance(note, Hint)]
    table = fitted(replace(table, notes=[note for note in table.notes if not isinstance(note, Hint)]))
    if table.environment == "tabular":
        lines = _bare(table)
    else:
        # A float can't break across pages, so a long table becomes several.
        starts = range(0, max(1, len(table.rows)), _ROWS_PER_PAGE)
        lines = [line for start in starts for line in _float(table, start, last=start == starts[-1])]
    comments = [*hints, *(f"To fill a gap: {command}" for command in table.shared_commands)]
    return "\n".join([*lines, *(f"% {one_line(comment)}" for comment in comments)]) + "\n"


def _tabular(table: Table, start: int, stop: int, below: Sequence[str] = ()) -> str:
    body = []
    for index, row in enumerate(table.rows[start:stop], start):
        if index in table.rules and index > start:
            body.append(r"\midrule" if table.drawn_rules else r"\addlinespace")
        texts = [_cell(table, cell) for cell in row]
        if table.align == "pp":
            texts[0] = f"\\raggedright {texts[0]}"
        body.append(" & ".join(texts) + r" \\")
    columns = _TERM_AND_TEXT if table.align == "pp" else table.align
    head = [f"\\begin{{tabular}}{{{columns}}}", r"\toprule", *_head(table), r"\midrule"]
    return "\n".join([*head, *body, r"\bottomrule", *below, r"\end{tabular}"])


def _caption(table: Table, continued: bool = False) -> list[str]:
    caption = f"\\caption{{{'Continued. ' * continued}{table.caption_latex or escape(table.caption)}}}"
    return [caption] if continued else [caption, f"\\label{{{table.label or f'tab:{table.name}'}}}"]


def _bare(table: Table) -> list[str]:
    """The tabular alone. Its notes are inside it, so that they can't be left behind."""
    span = f"\\multicolumn{{{len(table.header)}}}{{p{{{0.9 * natural_width(table) - 12:.0f}pt}}}}"
    notes = [f"{span}{{\\footnotesize\\raggedright {escape(note)}}} \\\\" for note in table.notes]
    comments = [f"% {one_line(line)}" for line in _caption(table)]
    return [*comments, _tabular(table, 0, len(table.rows), notes) + "%"]


def _float(table: Table, start: int, last: bool) -> list[str]:
    notes = "\n".join(escape(note) + r"\par" for note in table.notes)
    remedy = "Use table* or fewer columns" if table.environment == "table" else "Use fewer columns"
    warning = f"\\PackageWarning{{feddg-bench}}{{{table.name} shrinks below {SMALLEST} pt. {remedy}}}"
    return [
        f"\\begin{{{table.environment}}}[{'!htbp' if table.environment == 'table' else '!tp'}]",
        r"\centering",
        *_caption(table, continued=bool(start)),
        r"\smallskip\small" + (f"\\setlength\\tabcolsep{{{TIGHT_PADDING}pt}}" if table.tight else ""),
        f"\\sbox0{{{_tabular(table, start, start + _ROWS_PER_PAGE)}}}",
        f"\\ifdim\\dimexpr1em*\\linewidth/\\wd0\\relax<{SMALLEST}pt{warning}\\fi",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0",
        *([f"\\par\\smallskip{{\\footnotesize\\raggedright\n{notes}}}"] if notes and last else []),
        f"\\end{{{table.environment}}}",
    ]


def _standalone(table: Table) -> Table:
    """Make a table a plain float, without the user's own macros and citations, which only her paper has."""
    rows = [[replace(cell, latex=None) for cell in row] for row in table.rows]
    return replace(table, rows=rows, environment="table", caption_latex=None)


def as_document(tables: Sequence[Table]) -> str:
    preamble = (
        "\\documentclass{article}\n\\usepackage[margin=2cm]{geometry}\n\\usepackage{booktabs,graphicx}\n"
    )
    # LaTeX holds only so many floats in waiting.
    body = "".join(
        as_latex(_standalone(each)) + "\\clearpage\n" * (at % 6 == 5) for at, each in enumerate(tables)
    )
    return f"{preamble}\\begin{{document}}\n{body}\\end{{document}}\n"
