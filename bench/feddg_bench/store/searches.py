"""What `bench tune` stores beside its runs: a file for each recipe, target and seed that lists the trials."""

import contextlib
import logging
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from feddg_bench.hooks.search import Search
from feddg_bench.store import documents
from feddg_bench.store.documents import Damaged, Frozen
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.system.files import HEX, json_digest, write_atomically

log = logging.getLogger(__name__)

FOLDER = "searches"
_ALSO_PLAIN = "also-plain"


class Tuning(Frozen):
    """How one recipe is searched."""

    trials: int
    space: dict[str, Search]
    rule: str
    """The selection rule whose validation score chooses the trial."""
    held: list[str] = []
    """The settings that were left out of the space because the user gave them."""
    space_file: Path | None = None

    def digest(self, only: Iterable[str] | None = None) -> str:
        """Hash the ranges of these settings, or of all."""
        space = self.model_dump(mode="json")["space"]
        return json_digest({name: space[name] for name in (space if only is None else only)})[:16]


class Trial(Frozen):
    run: str
    drawn: dict[str, Any]
    """Empty for trial 0, which has the defaults."""
    validation: float | None = None
    """Noted once it has ended, as is the next, so that a losing trial's folder can be deleted."""
    diverged: bool = False


class SearchedCell(Frozen):
    """The trials of one recipe on one target and seed."""

    FORMAT: ClassVar[int] = 2

    spec: RunSpec
    """That of trial 0."""
    stage: PartSpec | None
    tuning: Tuning
    trials: list[Trial]

    @cached_property
    def id(self) -> str:
        tuning = self.tuning
        return json_digest(
            [self.spec.id, self.stage and self.stage.id, tuning.trials, tuning.rule, tuning.digest()]
        )[:16]


def cell_file(results: Path, cell: SearchedCell) -> Path:
    return results / FOLDER / f"{cell.id}.json"


def cell_files(results: Path) -> list[Path]:
    return sorted((results / FOLDER).glob(f"{HEX * 16}.json"))


def read_cells(results: Path) -> list[SearchedCell]:
    cells = []
    for file in cell_files(results):
        try:
            cells.append(documents.read(file, SearchedCell))
        except Damaged as damage:
            log.warning(f"{damage} Its trials show as plain runs until you repeat its `bench tune`.")
    return list(filter(None, cells))


def write_cell(results: Path, cell: SearchedCell) -> None:
    if documents.read_or_none(cell_file(results, cell), SearchedCell) != cell:
        documents.write(cell_file(results, cell), cell)


def trial_runs(cells: Iterable[SearchedCell]) -> set[str]:
    return {trial.run for cell in cells for trial in cell.trials}


def plain_runs(results: Path) -> set[str]:
    """The trials that were also asked for by themselves, and so keep their own rows."""
    return {file.name for file in (results / FOLDER / _ALSO_PLAIN).glob("[!.]*")}


def note_plain(results: Path, runs: set[str]) -> None:
    with contextlib.suppress(OSError):  # A read-only store.
        for run in runs - plain_runs(results):
            write_atomically(results / FOLDER / _ALSO_PLAIN / run, b"")


def merge_searches(source: Path, results: Path) -> None:
    """Copy the lists of trials that `results` lacks. Call it first, so that no trial shows as a plain run."""
    ours, theirs = read_cells(results), read_cells(source)
    our_trials, their_trials = trial_runs(ours), trial_runs(theirs)
    note_plain(
        results, plain_runs(source) | {run for run in their_trials - our_trials if (results / run).exists()}
    )
    note_plain(results, {run for run in our_trials - their_trials if (source / run).exists()})
    known = {cell.id: cell for cell in ours}
    for cell in theirs:
        pairs = zip(known.get(cell.id, cell).trials, cell.trials, strict=True)
        trials = [own if own.validation is not None or own.diverged else other for own, other in pairs]
        write_cell(results, cell.model_copy(update={"trials": trials}))
