"""CSV and TSV manifests with the columns path, domain, label and, optionally, split and client."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from feddg_bench.data.images import has_image_extension
from feddg_bench.data.listing import Item, Listing
from feddg_bench.data.names import IN_DOMAIN_SPLITS, entries, folded, key
from feddg_bench.data.readers.columns import (
    EMPTY,
    Values,
    find_split_column,
    parse_split,
    report_columns,
    require_value,
)
from feddg_bench.errors import InputError, first_few
from feddg_bench.system.text import read_text

_REQUIRED = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "domain": ("domain",),
    "label": ("label", "class", "category"),
}
_QUOTES = "\"'“”‘’"


class Row(NamedTuple):
    line: int
    path: str
    domain: str
    label: str
    split: str | None
    client: str = ""


class Manifest(NamedTuple):
    rows: list[Row]
    other_columns: Values
    """All but the path, the domain, the label and the client."""
    split_column: str | None


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    required: dict[str, int]
    """Where the path, the domain and the label stand."""


def parse_manifest(path: Path) -> Manifest:
    """Read a manifest's rows, without looking for their images."""
    lines = read_text(path).split("\n")
    header = _find_header(path, lines, _REQUIRED)
    records = list(_records(path, lines, header))
    clients = [index for index, name in enumerate(header.names) if key(name) == "client"]
    if len(clients) > 1:
        raise InputError(f"{path}, line {header.line}: several columns could be the client. Keep one.")
    places: dict[str, int] = {}
    for index, name in enumerate(header.names):
        if index not in [*header.required.values(), *clients] and (
            name or any(cells[index] for _, cells in records)
        ):
            places[name if name and name not in places else f"{name} (column {index + 1})".strip()] = index
    others = {name: Counter(cells[index] for _, cells in records) for name, index in places.items()}
    split_column = find_split_column(path, others)
    if split_column and [key(name) for name in header.names].count(key(split_column)) > 1:
        raise InputError(f"{path}, line {header.line}: several columns could be the split. Keep one.")

    rows = []
    for line, cells in records:
        file, domain, label = (cells[index] for index in header.required.values())
        place = f"{path}, line {line}"
        split = split_column and parse_split(cells[places[split_column]], split_column, place)
        client = cells[clients[0]] if clients and cells[clients[0]].lower() not in EMPTY else ""
        if client:
            require_value(client, "client", place)
        rows.append(Row(line, file, domain, _without_decimals(label), split, _without_decimals(client)))
    _refuse_stray_signs(path, rows)
    return Manifest(rows, others, split_column)


def read_columns(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line and its cells in these columns, from a file that is read as a manifest is."""
    lines = read_text(path).split("\n")
    header = _find_header(path, lines, {column: (key(column),) for column in columns})
    for line, cells in _records(path, lines, header):
        yield line, [_without_decimals(cells[index]) for index in header.required.values()]


def _without_decimals(cell: str) -> str:
    """Spreadsheets and pandas turn 3 into 3.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell) if cell.endswith("0") else cell


def _find_header(path: Path, lines: list[str], required: Mapping[str, Sequence[str]]) -> _Header:
    """Find the first line that names the required columns. Titles and comments may stand above it."""
    # csv.Sniffer goes by how often a character occurs, so it takes "path;domain;label;age, years" for commas.
    for number, text in enumerate(lines[:20], 1):
        for delimiter in ",;\t| ":
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().strip(_QUOTES) for cell in cells]
            found = {
                column: [index for index, name in enumerate(names) if key(name) == column]
                or [index for index, name in enumerate(names) if key(name) in spellings]
                for column, spellings in required.items()
            }
            if all(found.values()) and (delimiter != " " or len(names) <= 4):
                if repeated := [column for column, places in found.items() if len(places) > 1]:
                    raise InputError(
                        f"{path}, line {number}: several columns could be the {repeated[0]}. Keep one."
                    )
                return _Header(number, delimiter, names, {column: at[0] for column, at in found.items()})
    *first, last = required
    raise InputError(
        f"{path}, line 1: a manifest needs a header with the columns {', '.join(first)} and {last}."
    )


def _records(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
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


def _refuse_swallowed_rows(cells: Sequence[str], header: _Header, place: str) -> None:
    """Refuse a quoted cell that runs on into other rows. A note may have several lines of its own."""
    columns = {index: column for column, index in header.required.items()}
    at = header.required.get("path", len(cells))
    paths_have_extensions = at < len(cells) and has_image_extension(cells[at].strip())
    for index, raw_cell in enumerate(cells):
        cell = raw_cell.strip()
        pieces = [piece.strip().strip(_QUOTES) for piece in re.split(f"[\n{header.delimiter}]", cell)]
        holds_a_row = cell.count(header.delimiter) >= 2 and (
            any(map(has_image_extension, pieces)) or not paths_have_extensions
        )
        if "\n" in raw_cell and (holds_a_row or (index in columns and "\n" in cell)):
            name = columns.get(index) or (header.names[index] if index < len(header.names) else "last cell")
            raise InputError(
                f"{place}: the {name} has an unclosed quote, so it runs on into the next line. Mend it."
            )


def _refuse_stray_signs(path: Path, rows: Sequence[Row]) -> None:
    """Refuse a name that only quotes, a period or full-width letters set apart from another."""
    for column in ("domain", "label", "client"):
        first_lines = {getattr(row, column): row.line for row in reversed(rows)}
        for name, line in first_lines.items():
            bare = unicodedata.normalize("NFKC", name).strip(_QUOTES).removesuffix(".")
            if bare != name and bare in first_lines and key(bare) != key(name):
                raise InputError(
                    f"{path}, line {line}: the {column} {name} differs from {bare} only by a stray quote or"
                    " sign. Spell them alike."
                )


class _Finder:
    """Finds a file whose path was written on another system, or on another machine."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self.foreign_prefixes: list[list[str]] = []
        self.children = cache(lambda folder: entries(folder) if folder.is_dir() else [])

    def find(self, written: str) -> Path | None:
        if (self.base / written).is_file():
            return self.base / written
        parts = [part for part in re.split(r"[/\\]", written) if part not in ("", ".")]
        if not re.match(r"[/\\~]|[A-Za-z]:", written):
            return self._follow(parts)
        # A prefix that fitted once is the only one tried, so a missing file can't match a namesake.
        for prefix in self.foreign_prefixes:
            if parts[: len(prefix)] == prefix:
                return self._follow(parts[len(prefix) :])
        for cut in range(len(parts)):
            if found := self._follow(parts[cut:]):
                self.foreign_prefixes.append(parts[:cut])
                return found
        return None

    def _follow(self, parts: list[str]) -> Path | None:
        """Return the file at these parts under the base, whatever their letter case."""
        path = self.base
        for part in parts:
            if not (path / part).exists():
                alike = [entry.name for entry in self.children(path) if folded(entry.name) == folded(part)]
                if len(alike) != 1:
                    return None
                part = alike[0]
            path /= part
        return path if path.is_file() else None


def read_manifest(path: Path, base: Path) -> Listing:
    """List a manifest's images, whose paths are relative to `base`."""
    listing, manifest = Listing(path.stem, path, []), parse_manifest(path)
    if key(path.stem) == "metadata" and any(row.split in IN_DOMAIN_SPLITS for row in manifest.rows):
        listing.name = path.parent.name
    finder = _Finder(base)
    seen: dict[Path | str, Row] = {}
    repeats = []
    for row in manifest.rows:
        try:
            file = finder.find(row.path)
        except (OSError, ValueError):  # Not a possible path on this system.
            file = None
        first = seen.setdefault(file.resolve() if file else row.path, row)
        if first is row:
            shown = f"{row.path} ({path}, line {row.line})"
            listing.items.append(
                Item(str(file or ""), row.domain, row.label, row.split, shown, client=row.client)
            )
            continue
        for column in ("domain", "label", "split", "client"):
            here, there = getattr(row, column), getattr(first, column)
            if here and key(here) != key(there):
                raise InputError(
                    f"{path}, line {row.line}: {row.path} has the {column} '{here}', "
                    f"but line {first.line} gives it '{there}'."
                )
        repeats.append(row.line)
    if repeats:
        listing.warnings.append(f"{path}: repeated rows count once (lines {first_few(repeats)}).")
    report_columns(listing, manifest.other_columns, manifest.split_column)
    return listing
