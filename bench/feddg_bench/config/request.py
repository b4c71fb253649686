"""A request for a sweep, as the command line and the Python API both state it."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from feddg_bench.errors import InputError, unknown

AnyPath = str | PathLike[str]

RESULTS = Path("results/runs")
REPORTS = Path("reports/runs")
TRIALS = 20
MAX_RUNS = 20_000
MAX_THREADS = 1024
KEEP_MODELS = ("all", "selected", "none")
WHILE_LEADING = "while-leading"
"""What a search's trial keeps if the user says nothing: all of its models, until another trial beats it."""
FEWEST_MODELS_FIRST = ("none", WHILE_LEADING, "selected", "all")
LOGGERS = ("tensorboard",)
SPLIT_MODES = ("leave-one-out", "fixed")
LAUNCHERS = ("local", "ray", "slurm")


@dataclass(frozen=True)
class Request:
    """What to train."""

    recipes: str | list[str]
    """A list, or `R1,R2`, which only the parts themselves can split: a setting may hold commas."""
    dataset: str = "digits"
    data: Path | None = None
    preset: str | None = None
    targets: list[str] | None = None
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    config: Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    plugins: list[Path] = field(default_factory=list)
    results: Path = RESULTS
    cache: Path | None = None
    skip_unreadable: bool = False
    until_round: int | None = None
    keep_models: str = "all"
    log: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    """The classes to keep: their names, or the one name of a file or a named subset."""
    class_names: Path | None = None
    """A file that gives classes the words for their prompts."""


@dataclass(frozen=True)
class Resources:
    """Where to train it. Nothing here is part of a run's id."""

    launcher: str = "local"
    device: str = "auto"
    jobs: int | None = None
    threads: int = 1
    compile: bool = False
    traceback: bool = False
    gpus_per_run: float | None = None
    ray_address: str | None = None
    partition: str | None = None
    minutes: int = 240
    memory_gb: float | None = None
    slurm: Mapping[str, str] = field(default_factory=dict)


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


def with_roles(
    settings: Mapping[str, Any],
    sources: str | Iterable[str],
    val_domains: str | Iterable[str],
    split: str | None,
) -> dict[str, Any]:
    """Add the settings that --sources, --val-domains and --split stand for."""
    roles: dict[str, Any] = {"sources": names(sources), "val_domains": names(val_domains)}
    roles = {name: domains for name, domains in roles.items() if domains}
    if split:
        if split.strip().lower() not in SPLIT_MODES:
            raise unknown("value of --split:", split, SPLIT_MODES)
        roles["fixed_split"] = split.strip().lower() == "fixed"
    if twice := sorted(roles.keys() & settings.keys()):
        raise InputError(f"The setting {twice[0]} is given twice, once by its own flag. Keep one.")
    return {**settings, **roles}


def kept_classes(value: AnyPath | Iterable[str]) -> list[str]:
    """Read --classes. A file's name stays whole, whatever it holds."""
    is_file = isinstance(value, PathLike) or (isinstance(value, str) and os.path.isfile(value))  # noqa: PTH113
    return [str(value)] if is_file else names(value)  # type: ignore[arg-type]
