"""Reading CSV and TSV files as spreadsheets and people save them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from feddg_bench.data.images import has_image_extension
from feddg_bench.data.names import QUOTES, key
from feddg_bench.data.readers.columns import require_value
from feddg_bench.errors import InputError
from feddg_bench.system.text import read_text

Records = Iterator[tuple[int, list[str]]]
"""Each row's line and its cells."""


class NoHeader(InputError):
    """A table lacks a column that it must have."""


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    required: dict[str, int]
    """The index of each required column."""


def read_table(path: Path, required: Mapping[str, Sequence[str]]) -> tuple[Header, Records]:
    """Return a file's header and rows. `required` has each needed column's spellings, the best first."""
    lines = read_text(path).split("\n")
    header = _find_header(path, lines, required)
    return header, _records(path, lines, header)


def read_columns(path: Path, columns: Sequence[str]) -> Records:
    """Yield each row's line and its cells in these columns."""
    header, records = read_table(path, {column: (key(column),) for column in columns})
    for line, cells in records:
        yield line, [without_decimals(cells[index]) for index in header.required.values()]


def without_decimals(cell: str) -> str:
    """Turn 3.0 back into 3, which spreadsheets and pandas write that way."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell) if cell.endswith("0") else cell


def _find_header(path: Path, lines: list[str], required: Mapping[str, Sequence[str]]) -> Header:
    """Find the first line that names the required columns. Titles and comments may stand above it."""
    # csv.Sniffer goes by how often a character occurs, so it takes "path;domain;label;age, years" for commas.
    for number, text in enumerate(lines[:20], 1):
        for delimiter in ",;\t| ":
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().strip(QUOTES) for cell in cells]
            found = {
                column: [index for index, name in enumerate(names) if key(name) == spellings[0]]
                or [index for index, name in enumerate(names) if key(name) in spellings]
                for column, spellings in required.items()
            }
            if all(found.values()) and (delimiter != " " or len(names) <= 4):
                if repeated := [column for column, places in found.items() if len(places) > 1]:
                    raise InputError(
                        f"{path}, line {number}: several columns could be the {repeated[0]}. Keep one."
                    )
                return Header(number, delimiter, names, {column: at[0] for column, at in found.items()})
    top = next((text.strip() for text in lines if text.strip()), "")
    needed = ", ".join(spellings[0] for spellings in required.values())
    raise NoHeader(
        f"{path}, line 1: it needs a header with the columns {needed}. It starts with {top[:200]!r}."
    )


def _records(path: Path, lines: list[str], header: Header) -> Records:
    """Yield each row's line and its cells, one for each column."""
    below = (f"{text}\n" for text in lines[header.line :])
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True)
    width, header_keys, end = len(header.names), list(map(key, header.names)), header.line
    try:
        for raw in reader:
            line, end = end + 1, header.line + reader.line_num
            cells = [cell.strip("\0").strip() for cell in raw]
            place = f"{path}, line {line}"
            if end > line:
                _refuse_swallowed_rows(raw, header, place)
            repeats_header = (
                cells and key(cells[0]) == header_keys[0] and list(map(key, cells)) == header_keys
            )
            if not any(cells) or repeats_header or (cells[0].startswith("#") and len(cells) == 1):
                continue
            if any(cells[width:]):
                raise InputError(
                    f"{place}: more cells than columns. Quote text that holds {header.delimiter!r}."
                )
            cells += [""] * (width - len(cells))
            for column, index in header.required.items():
                require_value(cells[index], column, place)
            yield line, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {end + 1}: {error}. Look for an unclosed quote.") from error


def _refuse_swallowed_rows(cells: Sequence[str], header: Header, place: str) -> None:
    """Refuse a quoted cell that runs on into other rows. A note may have several lines of its own."""
    columns = {index: column for column, index in header.required.items()}
    at = header.required.get("path", len(cells))
    paths_have_extensions = at < len(cells) and has_image_extension(cells[at].strip())
    for index, raw_cell in enumerate(cells):
        cell = raw_cell.strip()
        pieces = [piece.strip().strip(QUOTES) for piece in re.split(f"[\n{header.delimiter}]", cell)]
        holds_a_row = cell.count(header.delimiter) >= 2 and (
            any(map(has_image_extension, pieces)) or not paths_have_extensions
        )
        if "\n" in raw_cell and (holds_a_row or (index in columns and "\n" in cell)):
            name = columns.get(index) or (header.names[index] if index < len(header.names) else "last cell")
            raise InputError(
                f"{place}: the {name} has an unclosed quote, so it runs on into the next line. Mend it."
            )
