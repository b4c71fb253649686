"""What manifests and Parquet files share: which cells hold no value, and what the further columns mean."""

import difflib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from feddg_bench.data.images import has_image_extension
from feddg_bench.data.listing import Listing
from feddg_bench.data.names import IN_DOMAIN_SPLITS, SPLITS, key, split_named, words_of
from feddg_bench.errors import InputError, first_few

Values = Mapping[str, Counter[str]]
"""How often each value occurs, by the name of its column."""

EMPTY = ("", "n/a", "<na>", "nan", "null")
# By their form, because spreadsheets translate them: #VALUE! is #WERT! in German, and #N/A is #NV.
_SPREADSHEET_ERROR = re.compile(r"#\S+[!?]|#\w/\w|#NV|#GETTING_DATA|#{3,}|Err:\d{3}", re.IGNORECASE)
_WORDS_FOR_SPLIT = ("split", "subset", "set", "fold", "kfold", "partition", "phase", "usage", *SPLITS)
_WORDS_FOR_OTHER_INPUT = (
    *("path", "domain", "label", "class", "category", "target", "client", "weight"),
    *("exclude", "ignore", "skip", "include", "keep", "use"),
)


def require_value(cell: str, column: str, place: str) -> None:
    """Refuse a cell that stands for no value, as it would become a domain, a class or a client of its own."""
    if cell.lower() in EMPTY:
        raise InputError(f"{place}: the {column} is empty ({cell!r}). Mend or remove the row.")
    if _SPREADSHEET_ERROR.fullmatch(cell):
        raise InputError(f"{place}: the {column} is a spreadsheet's error, {cell}. Mend or remove the row.")
    if column == "label" and has_image_extension(cell):
        raise InputError(f"{place}: the label is an image, '{cell}'. Only classification is supported.")


def find_split_column(path: Path, columns: Values) -> str | None:
    """Return the column called split, or else the one in which most values name a split."""
    found = [name for name in columns if key(name) == "split"] or [
        name for name, values in columns.items() if 2 * _count_splits(values) > values.total()
    ]
    if len(found) > 1:
        raise InputError(
            f"{path}: the columns {first_few(found)} could each be the split. Call one 'split', or for"
            " a manifest name it with --columns split=NAME."
        )
    return found[0] if found else None


def parse_split(value: str, column: str, place: str) -> str:
    """Return train, val, test, id_val or id_test for a cell of the split column."""
    if split := _split_in_cell(value):
        return split
    raise InputError(
        f"{place}: the split '{value}' in the column '{column}' is not train, val or test, nor WILDS's"
        " id_val or id_test. Mend it, or remove the column to get a seeded split."
    )


@lru_cache  # A few values fill hundreds of thousands of rows.
def _split_in_cell(value: str) -> str | None:
    return split_named(value) or next((s for s in IN_DOMAIN_SPLITS if key(s) == key(value)), None)


def report_columns(listing: Listing, columns: Values, split_column: str | None) -> None:
    """Name each column that isn't used: in a warning if it looks meant for the benchmark."""
    where, notes, warnings = listing.location.name, listing.notes, listing.warnings
    if split_column and key(split_column) != "split":
        notes.append(f"{where}: the column '{split_column}' gives the split.")
    harmless = []
    for name in columns:
        if name == split_column:
            continue
        if _resembles(name, _WORDS_FOR_SPLIT) or _count_splits(columns[name]):
            outcome = (
                f"The split comes from '{split_column}'."
                if split_column
                else "Any image may be trained on. To give a split, fill a column 'split'."
            )
            warnings.append(f"{where}: the column '{name}' looks like a split, but is not used. {outcome}")
        elif _resembles(name, _WORDS_FOR_OTHER_INPUT):
            warnings.append(
                f"{where}: the column '{name}' is not used. Only the image, its domain, its label and its"
                " split are read."
            )
        else:
            harmless.append(name)
    if harmless:
        notes.append(f"{where}: these columns are not used: {first_few(harmless, 10)}.")


def _count_splits(values: Counter[str]) -> int:
    return sum(count for value, count in values.items() if len(value) < 30 and split_named(value))


def _resembles(name: str, words: Sequence[str]) -> bool:
    """Tell whether a word of the name is one of these, or a long one of them with a slip in its spelling."""
    own = words_of(name)
    long_words = [word for word in words if len(word) > 4]
    return any(word in words or difflib.get_close_matches(word, long_words, cutoff=0.8) for word in own)
