"""Reading lists of names, seeds and pairs, as the command line and the Python API give them."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path

from feddg_bench.errors import InputError, unknown

AnyPath = str | PathLike[str]

_COLUMNS = ("path", "label", "domain", "split", "client")
MAX_RUNS = 20_000


def names(value: str | Iterable[str]) -> list[str]:
    """Read names from `a,b` or from a list. One that holds a comma may stand in double quotes."""
    pieces = (
        next(csv.reader([" ".join(value.splitlines())], skipinitialspace=True), [])
        if isinstance(value, str)
        else value
    )
    return [piece.strip() for piece in pieces if piece.strip()]


def join_names(values: Iterable[str]) -> str:
    """Write names so that `names` reads them back."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values)
    return line.getvalue()


def rejoin(pieces: Sequence[str], valid: Iterable[str]) -> list[str]:
    """Put back together the valid names, such as `Boston, MA`, that `names` split at their commas."""
    whole = {tuple(names(name.casefold().split(","))): name for name in valid}
    joined, start = [], 0
    while start < len(pieces):
        spans = (
            tuple(piece.casefold() for piece in pieces[start : end + 1]) for end in range(start, len(pieces))
        )
        span = next(filter(whole.__contains__, spans), ())
        joined.append(whole[span] if len(span) > 1 else pieces[start])
        start += len(span) or 1
    return joined


def paths(value: AnyPath | Iterable[AnyPath]) -> list[Path]:
    return [Path(value)] if isinstance(value, str | PathLike) else list(map(Path, value))


def seed_list(value: str | int | Iterable[int]) -> list[int]:
    """Read seeds from `0,1,2`, `0-4` or numbers."""
    pieces = names(value) if isinstance(value, str) else [value] if isinstance(value, int) else value
    seeds: list[int] = []
    for piece in pieces:
        match = re.fullmatch(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", str(piece))
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InputError(f"The seed '{piece}' is not a whole number from 0 up, or a range like 0-4.")
        if len(seeds) + len(span) > MAX_RUNS:
            raise InputError(f"That is more seeds than the limit of {MAX_RUNS:,} trainings allows.")
        seeds += span
    if not seeds:
        raise InputError("Give at least one seed.")
    if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise InputError(
            f"The seed {repeated[0]} is given twice. Repeats would be identical runs, with false error bars."
        )
    return seeds


def assignments(texts: Iterable[str], flag: str) -> dict[str, str]:
    """Read `KEY=VALUE` texts. A later one overrides an earlier."""
    values = {}
    for text in texts:
        key, _, value = text.partition("=")
        if not key.strip() or not value.strip():
            raise InputError(f"{flag} takes KEY=VALUE, not '{text}'.")
        values[key.strip()] = value.strip()
    return values


def column_names(value: Mapping[str, str] | str | Iterable[str] | None) -> dict[str, str]:
    """Read --columns: the name that a manifest has for each of our columns."""
    texts = [f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else names(value or [])
    given: dict[str, str] = {}
    for text in texts:
        ((typed, name),) = assignments([text], "--columns").items()
        if (column := typed.lower()) not in _COLUMNS:
            raise unknown("column for --columns:", typed, _COLUMNS)
        if given.setdefault(column, name) != name:
            raise InputError(f"--columns names the {column} twice, as '{given[column]}' and '{name}'.")
    return given


def kept_classes(value: AnyPath | Iterable[str]) -> list[str]:
    """Read --classes. A file's name stays whole, whatever it holds."""
    is_file = isinstance(value, PathLike) or (isinstance(value, str) and os.path.isfile(value))  # noqa: PTH113
    return [str(value)] if is_file else names(value)  # type: ignore[arg-type]
