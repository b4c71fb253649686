"""CSV and TSV manifests with the columns path, domain, label and, optionally, split and client."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from feddg_bench.data.images import has_image_extension
from feddg_bench.data.listing import Item, Listing
from feddg_bench.data.names import IN_DOMAIN_SPLITS, QUOTES, entries, folded, key
from feddg_bench.data.readers.columns import (
    EMPTY,
    Values,
    find_split_column,
    parse_split,
    report_columns,
    require_value,
)
from feddg_bench.data.readers.delimited import NoHeader, read_table, without_decimals
from feddg_bench.errors import InputError, first_few, unknown

_REQUIRED = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "domain": ("domain",),
    "label": ("label", "class", "category"),
}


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


def parse_manifest(path: Path, columns: Mapping[str, str] = {}) -> Manifest:
    """Read a manifest's rows, without looking for their images. `columns` has its own names for ours."""
    required = {
        ours: (key(columns[ours]),) if ours in columns else usual for ours, usual in _REQUIRED.items()
    }
    try:
        header, unread = read_table(path, required)
    except NoHeader as error:
        raise InputError(
            f"{error} Give its own names as in --columns path=NAME,label=NAME,domain=NAME."
        ) from None
    for ours, name in columns.items():
        if key(name) not in map(key, header.names):
            raise InputError(f"{path}: {unknown(f'column for the {ours}:', name, header.names)}")
    records = list(unread)
    clients = [
        index for index, name in enumerate(header.names) if key(name) == key(columns.get("client", "client"))
    ]
    if len(clients) > 1:
        raise InputError(f"{path}, line {header.line}: several columns could be the client. Keep one.")
    if len(set(header.required.values())) < len(required):
        raise InputError(f"--columns gives one column of {path} two of the roles path, label and domain.")
    places: dict[str, int] = {}
    for index, name in enumerate(header.names):
        if index in header.required.values() or index in clients:
            continue
        if name and name not in places:
            places[name] = index
        elif name or any(cells[index] for _, cells in records):
            places[f"{name} (column {index + 1})".strip()] = index
    others = {name: Counter(cells[index] for _, cells in records) for name, index in places.items()}
    if "split" in columns:
        split_column = next((name for name in places if key(name) == key(columns["split"])), None)
        if not split_column:
            raise InputError(f"--columns gives the column '{columns['split']}' two roles.")
    else:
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
        rows.append(Row(line, file, domain, without_decimals(label), split, without_decimals(client)))
    _refuse_stray_signs(path, rows)
    return Manifest(rows, others, split_column)


def _refuse_stray_signs(path: Path, rows: Sequence[Row]) -> None:
    """Refuse a name that only quotes, a period or full-width letters set apart from another."""
    for column in ("domain", "label", "client"):
        first_lines = {getattr(row, column): row.line for row in reversed(rows)}
        for name, line in first_lines.items():
            bare = unicodedata.normalize("NFKC", name).strip(QUOTES).removesuffix(".")
            if bare != name and bare in first_lines and key(bare) != key(name):
                raise InputError(
                    f"{path}, line {line}: the {column} {name} differs from {bare} only by a stray quote or"
                    " sign. Spell them alike."
                )


class _FileFinder:
    """Finds a file whose path was written on another system, or on another machine."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self.foreign_prefixes: list[list[str]] = []
        self.namesakes = cache(_namesakes)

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
        """Return the file at these parts under the base, whatever their letter case, and also by its id."""
        path = self.base
        for part in parts:
            if not (path / part).exists():
                alike = self.namesakes(path).get(folded(part), [])
                if len(alike) > 1:
                    raise InputError(
                        f"'{part}' could be any of {first_few(alike)}, in '{path}'. Write it in full."
                    )
                if not alike:
                    return None
                part = alike[0]
            path /= part
        return path if path.is_file() else None


def _namesakes(folder: Path) -> dict[str, list[str]]:
    """Index a folder's entries by their folded names, and its images also without their extensions."""
    found = defaultdict(list)
    for name in sorted(entry.name for entry in entries(folder)) if folder.is_dir() else []:
        found[folded(name)].append(name)
        if has_image_extension(name):
            found[folded(Path(name).stem)].append(name)
    return found


def read_manifest(path: Path, base: Path, columns: Mapping[str, str]) -> Listing:
    """List a manifest's images, whose paths are relative to `base`."""
    listing, manifest = Listing(path.stem, path, []), parse_manifest(path, columns)
    if key(path.stem) == "metadata" and any(row.split in IN_DOMAIN_SPLITS for row in manifest.rows):
        listing.name = path.parent.name
    finder = _FileFinder(base)
    seen: dict[Path | str, Row] = {}
    repeats = []
    for row in manifest.rows:
        try:
            file = finder.find(row.path)
        except InputError as error:
            raise InputError(f"{path}, line {row.line}: {error}") from None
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
