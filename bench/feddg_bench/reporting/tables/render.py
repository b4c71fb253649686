"""Tables as text, Markdown and CSV. Whatever users named things stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable

from rich.cells import cell_len

from feddg_bench.reporting.tables.table import Cell, Table

_BOLD, _UNDERLINED = 1, 4  # A terminal's codes.
_LINE = 110


def one_line(text: str) -> str:
    """Replace line breaks and control characters by spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def full_header(table: Table) -> list[str]:
    """The header with its spanners' texts worked in, for formats whose cells can't span columns."""
    above = [text for text, width in table.spanners for _ in range(width)] or [""] * len(table.header)
    return [
        f"{top}: {name}" if top and name else top or name
        for top, name in zip(above, table.header, strict=True)
    ]


def _look(cell: Cell) -> int:
    return _BOLD if cell.bold else _UNDERLINED if cell.underline else 0


def as_text(table: Table, colour: bool = False) -> str:
    lines = [[one_line(text) for text in table.header]]
    lines += [[one_line(cell.typed or cell.text) for cell in row] for row in table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if table.align.endswith("p"):
        indent = sum(widths[:-1]) + 2 * len(widths[:-1])
        widths[-1] = min(widths[-1], max(40, _LINE - indent))
        for line in lines:
            line[-1] = f"\n{' ' * indent}".join(textwrap.wrap(line[-1], widths[-1], break_on_hyphens=False))
    spanned, first = [], 0
    for text, count in table.spanners:
        widths[first] += max(0, cell_len(text) - sum(widths[first : first + count]) - 2 * (count - 1))
        spanned.append(
            one_line(text).center(sum(widths[first : first + count]) + 2 * (count - 1), "-" if text else " ")
        )
        first += count

    def joined(texts: list[str], looks: list[int]) -> str:
        padded = []
        for text, look, width, side in zip(texts, looks, widths, table.align, strict=True):
            gap, text = (
                " " * (width - cell_len(text)),
                f"\x1b[{look}m{text}\x1b[0m" if look and colour else text,
            )
            padded.append(text + gap if side in "lp" else gap + text)
        return "  ".join(padded).rstrip()

    def wrapped(text: str) -> str:
        return textwrap.fill(one_line(text), _LINE, break_long_words=False, break_on_hyphens=False)

    return "\n".join([
        *([wrapped(table.caption), ""] if table.caption else []),
        *(["  ".join(spanned).rstrip()] if spanned else []),
        joined(lines[0], [_BOLD] * len(widths)),
        "  ".join("-" * width for width in widths),
        *(joined(line, list(map(_look, row))) for line, row in zip(lines[1:], table.rows, strict=True)),
        *([""] if table.notes else []),
        *map(wrapped, table.notes),
        *(["To fill the gaps:"] if table.commands else []),
        *(f"  {one_line(command)}" for command in table.commands),
    ]) + "\n"  # fmt: skip


def _markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _markdown_cell(cell: Cell) -> str:
    text = _markdown(cell.text)
    return f"**{text}**" if cell.bold else f"<ins>{text}</ins>" if cell.underline else text


def as_markdown(table: Table) -> str:
    lines = [
        list(map(_markdown, full_header(table))),
        [{"l": ":--", "p": ":--", "c": ":-:", "r": "--:"}[side] for side in table.align],
        *(list(map(_markdown_cell, row)) for row in table.rows),
    ]
    blocks = [
        _markdown(table.caption),
        "\n".join(f"| {' | '.join(line)} |" for line in lines),
        "\n".join(f"- {_markdown(note)}" for note in table.notes),
        *(
            ["To fill the gaps:", "\n".join(f"    {one_line(line)}" for line in table.shared_commands)]
            if table.commands
            else []
        ),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _inert(value: object) -> object:
    """Keep a text on one line, and keep a spreadsheet from running it as a formula."""
    if not isinstance(value, str):
        return value
    is_formula = re.match(r"\s*[=+\-@]", value) and not re.fullmatch(r"[+-]\d+\.\d+", value)
    return "'" * bool(is_formula) + one_line(value)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return output.getvalue()


def as_csv(table: Table) -> str:
    """The cells, then an empty line, the caption and the notes."""
    remarks = [[], [table.caption], *([note] for note in table.notes)]
    return csv_text([full_header(table), *([cell.text for cell in row] for row in table.rows), *remarks])
