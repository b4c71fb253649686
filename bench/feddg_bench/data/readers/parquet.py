"""Hugging Face Parquet files with the columns image, domain and label."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from feddg_bench.data.cache import generated_folder, require_space, stamp
from feddg_bench.data.listing import Item, Listing
from feddg_bench.data.names import is_litter, key, split_named, splits_among
from feddg_bench.data.readers.columns import find_split_column, parse_split, report_columns, require_value
from feddg_bench.errors import InputError
from feddg_bench.system.files import json_digest
from feddg_bench.system.text import read_yaml_header

_REQUIRED = ("image", "domain", "label")
_UNPACKED_FORMAT = 2
_LONGEST_KEPT_VALUE = 40

Names = Mapping[str, Sequence[str]]
"""The names that a column's numbers stand for, by the column's key."""


class Row(NamedTuple):
    number: int
    content: bytes
    name: str
    domain: str
    label: str
    others: dict[str, str]
    """The start of each other cell, as text."""


def find_parquet(path: Path) -> list[Path]:
    """Return the path if it is a Parquet file, or else those in it and in its folder `data`."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    files = [file for file in path.glob("*") if file.suffix.lower() == ".parquet"]
    files += path.glob("data/*.parquet")
    return sorted(file for file in files if not is_litter(file.name))


def read_rows(path: Path) -> Iterator[Row]:
    """Yield a file's rows, with numbered domains and labels under their names."""
    try:
        file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        columns = {key(name): name for name in file.schema_arrow.names}
        if absent := [name for name in _REQUIRED if name not in columns]:
            raise InputError(f"{path} has no column '{absent[0]}'. It needs image, domain and label.")
        names = _names_in_card(path) | _names_in_schema(path, file.schema_arrow.metadata or {})
        records = (record for batch in file.iter_batches(batch_size=64) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            yield _row(record, columns, names, number, path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _row(record: dict[str, Any], columns: Mapping[str, str], names: Names, number: int, path: Path) -> Row:
    def text(column: str) -> str:
        value, place = record[columns[column]], f"{path}, row {number}"
        if column in _REQUIRED and isinstance(value, dict | list):
            raise InputError(
                f"{place}: the {column} is not one name or number. Only classification is supported, with one"
                " domain and one label for each image."
            )
        if isinstance(value, int) and column in names:
            if 0 <= value < len(names[column]):
                return str(names[column][value])
            if column in _REQUIRED:
                raise InputError(
                    f"{place}: the {column} {value} is not one of the {len(names[column])} named ones."
                )
        is_kept = value is not None if column in _REQUIRED else isinstance(value, str | int | float)
        return str(value) if is_kept else ""

    image = record[columns["image"]]
    if not isinstance(image, dict):
        image = {"bytes" if isinstance(image, bytes) else "path": image}
    name, content = str(image.get("path") or ""), image.get("bytes")
    if content is None:
        content = (path.parent / name).read_bytes() if (path.parent / name).is_file() else b""
    others = {
        columns[column]: text(column)[:_LONGEST_KEPT_VALUE] for column in columns if column not in _REQUIRED
    }
    return Row(number, content, re.split(r"[/\\]", name)[-1], text("domain"), text("label"), others)


def _names_in_schema(path: Path, metadata: Mapping[bytes, bytes]) -> dict[str, Sequence[str]]:
    try:
        features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        named = {name: spec for name, spec in features.items() if isinstance(spec, dict) and "names" in spec}
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} has damaged metadata, so its classes' names can't be read.") from error
    return {key(name): spec["names"] for name, spec in named.items()}


def _names_in_card(path: Path) -> dict[str, Sequence[str]]:
    """Read the names from the YAML header of README.md, the only place where some repositories have them."""
    card = (path.parent.parent if path.parent.name == "data" else path.parent) / "README.md"
    header = read_yaml_header(card) if card.is_file() else {}
    found: dict[str, Sequence[str]] = {}
    try:
        info = header["dataset_info"]
        for feature in (info[0] if isinstance(info, list) else info)["features"]:
            if isinstance(feature.get("dtype"), dict) and "class_label" in feature["dtype"]:
                names = feature["dtype"]["class_label"]["names"]
                names = [names[n] for n in sorted(names, key=int)] if isinstance(names, dict) else names
                if not isinstance(names, list) or any(isinstance(name, dict | list) for name in names):
                    raise ValueError("they are not a list of words")
                found[key(feature["name"])] = list(map(str, names))
    except (LookupError, TypeError, AttributeError):
        pass  # The card describes no features.
    except ValueError as error:
        raise InputError(f"{card}: the classes' names can't be read: {error}.") from error
    return found


def read_parquet(location: Path, files: Sequence[Path], cache: Path) -> Listing:
    """Unpack the files into the cache once, so that they can be read like any other images."""
    listing = Listing(location.stem, location, [], from_parquet=True)
    columns: defaultdict[str, Counter[str]] = defaultdict(Counter)
    other_cells = []
    # The hub's own convention is train-00000-of-00003.parquet.
    named_splits = splits_among(path.stem for path in files)
    for path in files:
        source = [_UNPACKED_FORMAT, str(path), stamp(str(path)), _names_in_card(path)]
        folder = generated_folder(cache / "unpacked" / json_digest(source)[:24], partial(_unpack, path))
        split = named_splits.get(path.stem) or split_named(re.split(r"[-_.]", path.name)[0])
        for number, name, domain, label, others in json.loads((folder / "rows.json").read_bytes()):
            place = f"{path}, row {number}"
            require_value(domain.strip(), "domain", place)
            require_value(label.strip(), "label", place)
            listing.items.append(Item(str(folder / str(number)), domain, label, split, place, name))
            other_cells.append(others)
            for column, value in others.items():
                columns[column][value] += 1
    split_column = find_split_column(location, columns)
    for item, others in zip(listing.items, other_cells, strict=True):
        if split_column and split_column in others:
            item.split = parse_split(others[split_column], split_column, str(item))
    report_columns(listing, columns, split_column)
    return listing


def _unpack(path: Path, folder: Path) -> None:
    require_space(folder, int(1.2 * path.stat().st_size), f"unpack {path}")
    rows = []
    for row in read_rows(path):
        (folder / str(row.number)).write_bytes(row.content)
        rows.append([row.number, row.name, row.domain, row.label, row.others])
    (folder / "rows.json").write_text(json.dumps(rows))
