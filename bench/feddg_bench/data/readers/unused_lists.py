"""Noticing lists of images that lie with a data set's folders, and that we don't read."""

import re
from collections.abc import Collection
from itertools import groupby
from pathlib import Path

from feddg_bench.data.images import EXTENSIONS
from feddg_bench.data.listing import Listing
from feddg_bench.data.names import entries, key, subfolders
from feddg_bench.data.readers.lists import list_folders, search_bases
from feddg_bench.errors import InputError, first_few

_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".json", ".jsonl", ".pkl")
_IMAGE_NAME = re.compile(rf"\w({'|'.join(map(re.escape, EXTENSIONS))})\b", re.IGNORECASE)
_BYTES_TO_LOOK_AT = 4096


def warn_of_unused_lists(listing: Listing, used: Collection[Path]) -> None:
    """Add a warning for each folder with such lists."""
    root, known = listing.location, listing.known
    domains = {key(name) for name in {item.domain for item in listing.items}}
    beside = [folder for base in search_bases(listing) for folder in list_folders(base)]
    unused = [
        file
        for folder in dict.fromkeys(beside + subfolders(root))
        for file in _text_files(folder)
        if file not in used and _lists_images(file, None if file.is_relative_to(root) else domains)
    ]
    if used:
        outcome = f"The split comes from those in '{next(iter(used)).parent}'."
    elif known and known.lists:
        names = " and ".join(f"<domain>_{known.lists[split]}" for split in ("train", "val"))
        outcome = f"{known.title}'s split is read only from a whole set of {names}."
    else:
        outcome = "To train on their split, write it in a manifest."
    for folder, files in groupby(unused, key=lambda file: file.parent):
        shown = first_few([file.name for file in files], 4)
        listing.warnings.append(f"These lists in '{folder}' are not used: {shown}. {outcome}")


def _text_files(folder: Path) -> list[Path]:
    try:
        found = entries(folder)
    except InputError:
        return []  # A folder beside the set need not be readable.
    return [Path(entry.path) for entry in found if entry.name.lower().endswith(_SUFFIXES) and entry.is_file()]


def _lists_images(file: Path, domains: set[str] | None) -> bool:
    """Tell from a file's start whether it names images, and one of these domains if any are given."""
    try:
        with file.open("rb") as opened:
            start = opened.read(_BYTES_TO_LOOK_AT).replace(b"\0", b"").decode(errors="ignore")
    except OSError:
        return False
    words = map(key, re.split(r"""[/\\\r\n\t,;"']""", start))
    return bool(_IMAGE_NAME.search(start)) and (domains is None or not domains.isdisjoint(words))
