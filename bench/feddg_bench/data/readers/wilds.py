"""WILDS's Camelyon17 and iWildCam as they are distributed: a folder with metadata.csv."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from feddg_bench.data.listing import Item, Listing
from feddg_bench.data.names import entries, folded, key, subfolders
from feddg_bench.data.readers.columns import parse_split
from feddg_bench.data.readers.delimited import read_columns
from feddg_bench.errors import InputError, first_few

METADATA = "metadata.csv"
_CAMELYON_CLASSES = {"0": "normal", "1": "tumor"}
_CAMELYON_SPLITS = {"0": "train", "1": "id_val"}
_CAMELYON_HELD_OUT = {"1": "val", "2": "test"}
"""WILDS's code gives these hospitals their roles, whatever the file's column says."""


class WildsSet(NamedTuple):
    name: str
    title: str
    columns: tuple[str, ...]
    item: Callable[..., Item]
    """Makes an item, with a relative path, from a row's place and its cells in those columns."""


def _camelyon17(
    place: str, patient: str, node: str, x: str, y: str, tumor: str, center: str, split: str
) -> Item:
    if tumor not in _CAMELYON_CLASSES or split not in _CAMELYON_SPLITS:
        raise InputError(f"{place}: tumor and split must each be 0 or 1, and are '{tumor}' and '{split}'.")
    center = _number(center, "center", place)
    slide = f"patient_{patient.zfill(3)}_node_{node}"  # A spreadsheet drops the zeros of 004.
    role = _CAMELYON_HELD_OUT.get(center, _CAMELYON_SPLITS[split])
    return Item(
        f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png", f"center_{center}", _CAMELYON_CLASSES[tumor], role
    )


def _iwildcam(place: str, filename: str, y: str, location: str, split: str) -> Item:
    camera = _number(location, "location_remapped", place).zfill(3)
    label = _number(y, "y", place)
    return Item(f"train/{filename}", f"camera_{camera}", label, parse_split(split, "split", place))


def _number(cell: str, column: str, place: str) -> str:
    """Return a cell that numbers a domain or a class, in one spelling."""
    if not re.fullmatch("[0-9]{1,9}", cell):
        raise InputError(
            f"{place}: the {column} must be a whole number, and is '{cell}'. Mend or remove the row."
        )
    return str(int(cell))


_SETS = (
    WildsSet(
        "camelyon17",
        "Camelyon17",
        ("patient", "node", "x_coord", "y_coord", "tumor", "center", "split"),
        _camelyon17,
    ),
    WildsSet("iwildcam", "iWildCam", ("filename", "y", "location_remapped", "split"), _iwildcam),
)
WILDS = {each.name: each for each in _SETS}


def find_wilds(path: Path) -> tuple[WildsSet, Path] | None:
    """Return the set and its metadata, if this is such a file or the folder that holds it."""
    if path.is_dir():
        path = next((Path(e.path) for e in entries(path) if folded(e.name) == METADATA), path)
    if not path.is_file() or path.suffix.lower() not in (".csv", ".tsv"):
        return None
    with path.open("rb") as file:
        start = file.read(8192).replace(b"\0", b"").decode("latin-1").lower()
    headers = [
        set(re.split(r"[^a-z_]+", re.sub(r"(?<=\w)[ -](?=\w)", "_", line))) for line in start.splitlines()
    ]
    # A file that also has a manifest's own columns is read by those.
    headers = [names for names in headers[:20] if not {"domain", "path"} <= names]
    for known in _SETS:
        if any(set(known.columns) <= names for names in headers):
            return known, path
    return None


def locate_wilds(name: str, folder: Path) -> Path | None:
    """Return the metadata of a named set, in this folder or in one like `camelyon17_v1.0` under it."""
    versions = []
    if folder.is_dir():
        versions = [child for child in subfolders(folder) if key(child.name).startswith(name)]
    for place in [folder, *reversed(versions)]:
        if (found := find_wilds(place)) and found[0].name == name:
            return found[1]
    return None


def read_wilds(known: WildsSet, metadata: Path) -> Listing:
    """List the images that the metadata names, each with its WILDS split."""
    listing = Listing(known.name, metadata, [], title=known.title, from_wilds=True)
    folder, seen, repeats = str(metadata.parent), dict[str, Item](), []
    for line, cells in read_columns(metadata, known.columns):
        item = known.item(f"{metadata}, line {line}", *cells)
        item.path, item.shown_as = f"{folder}/{item.path}", f"{item.path} ({metadata.name}, line {line})"
        if (first := seen.setdefault(item.path, item)) is item:
            listing.items.append(item)
        elif (first.domain, first.label, first.split) == (item.domain, item.label, item.split):
            repeats.append(line)
        else:
            raise InputError(f"{item} contradicts {first}, in its domain, label or split.")
    if repeats:
        listing.warnings.append(f"{metadata}: repeated rows count once (lines {first_few(repeats)}).")
    return listing
