"""Keeping only some of a data set's classes."""

from collections.abc import Sequence
from pathlib import Path

from feddg_bench.config.request import names, rejoin
from feddg_bench.data.listing import Listing
from feddg_bench.data.names import key
from feddg_bench.errors import InputError, missing, unknown
from feddg_bench.system.text import read_text


def keep_classes(listing: Listing, wanted: Sequence[str]) -> None:
    """Keep the images of these classes. A single name is that of a file of classes, or of a named subset."""
    present = {key(label): label for label in sorted({item.label for item in listing.items})}
    kept = set()
    for name in rejoin(_class_names(listing, wanted), present.values()):
        if key(name) not in present:
            raise unknown("class", name, present.values())
        kept.add(present[key(name)])
    if len(kept) < 2:
        raise InputError(f"--classes keeps {len(kept)} class(es), and a classifier needs two.")
    if len(kept) < len(present):
        listing.title = f"{listing.full_title} ({len(kept)} of {len(present)} classes)"
        listing.items = [item for item in listing.items if item.label in kept]
        listing.class_subset = True


def _class_names(listing: Listing, wanted: Sequence[str]) -> Sequence[str]:
    if len(wanted) > 1:
        return wanted
    if listing.known and key(wanted[0]) in listing.known.subsets:
        return listing.known.subsets[key(wanted[0])]
    file = Path(wanted[0]).expanduser()
    if file.is_file():
        lines = read_text(file, max_line_length=10_000).split("\n")
        lines = [line for line in lines if not line.lstrip().startswith("#")]
        return [name for line in lines for name in names(line.replace("\t", ",").replace(";", ","))]
    if file.suffix or len(file.parts) > 1:
        raise missing("file of classes", file)
    return wanted
