"""A store's plans, which remember the row, target, seed and trial that each run was asked for."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from feddg_bench.config.settings import row_settings
from feddg_bench.config.study import Study
from feddg_bench.hooks.search import Search
from feddg_bench.store import documents
from feddg_bench.store.documents import Damaged, Frozen
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.store.migrations import stores
from feddg_bench.system.files import HEX, json_digest

log = logging.getLogger(__name__)

FOLDER = "plans"
REMEDY = "Repeat the command that made it. Delete the file if it is still damaged after that."
SEARCH_SEED = 10**9
"""The seed of a search that runs once. No user can ask for it, so it is never reported."""


class Leader(Frozen):
    """The tuned row whose chosen settings another row takes."""

    id: str
    """The same on every data set."""
    recipe: str

    @classmethod
    def of(cls, spec: RunSpec, stage: PartSpec | None, tuning: "Tuning | None") -> "Leader":
        parts = [spec.method.id, spec.weighting.id, stage and stage.id]
        identity = [*parts, row_settings(spec.settings), tuning and tuning.digest()]
        return cls(id=json_digest(identity)[:16], recipe=spec.recipe(stage))


class Tuning(Frozen):
    """How one recipe is searched."""

    trials: int
    space: dict[str, Search]
    rule: str
    """The selection rule whose validation score chooses the trial."""
    held: list[str] = []
    """The settings that were left out of the space because the user gave them."""
    space_file: Path | None = None
    search: str = "per-seed"
    """Or `once`: the trials run on `SEARCH_SEED`, and each reported seed repeats the winner."""
    like: Leader | None = None
    """With one, it has no search of its own. Its space is then that of the settings that it takes."""

    def searches_on(self, seed: int) -> bool:
        return not self.like and (self.search == "per-seed" or seed == SEARCH_SEED)

    def digest(self, only: Iterable[str] | None = None) -> str:
        """Hash the ranges of these settings, or of all."""
        space = self.model_dump(mode="json")["space"]
        return json_digest({name: space[name] for name in (space if only is None else only)})[:16]


class Build(Frozen):
    """What building a method's model has shown."""

    trainable_parameters: int
    parameters: int
    averages_local: bool
    own_backbone: str
    why_uncached: str = ""
    """What it does that cached features can't serve, if anything."""


class PlannedRow(Frozen):
    """One recipe on one data set, at one point of a grid."""

    spec: RunSpec
    """Its target and seed stand for any. With a search, it has trial 0's settings."""
    stage: PartSpec | None = None
    tuning: Tuning | None = None
    study: Study | None = None
    """A study of this row alone, which means the same from any folder."""
    asked_as: str = ""
    """Identifies the row of a suite that asked for it."""
    varied: list[str] = []
    """The settings that `--vary` gave it."""
    added: list[str] = []
    """The parts that `--with` gave it."""
    leader: int | None = None
    """The place of the row that its tuning is `like`."""


class Cell(Frozen):
    """One training of a row. Where another seed or row has the search, only the winner's is ever trained."""

    row: int
    run: str
    targets: list[str]
    seed: int
    source: str | None = None
    trial: int | None = None
    drawn: dict[str, Any] = {}
    """The settings that its trial drew. Trial 0 has the defaults, and draws none."""
    validation: float | None = None
    diverged: bool = False
    """A trial's outcome is noted in these two, so that a loser's folder can be deleted."""


class Plan(Frozen):
    """A study, with the id of each of its runs."""

    FORMAT: ClassVar[int] = 3

    study: Study | None = None
    rows: list[PlannedRow] = []
    cells: list[Cell] = []
    also_plain: list[str] = []
    """Trials that were in the store as runs of their own, which no plan named."""
    builds: dict[str, Build] = {}
    """By a digest of what was built. A study that reuses this one need not build those again."""

    @property
    def id(self) -> str:
        rows = [
            [row.asked_as, row.stage and row.stage.id, row.tuning and [row.tuning.rule, row.tuning.digest()]]
            for row in self.rows
        ]
        return json_digest([rows, [cell.run for cell in self.cells] or self.also_plain])[:16]

    @property
    def trials(self) -> set[str]:
        return {cell.run for cell in self.cells if cell.trial is not None}

    @property
    def trial_sets(self) -> list[list[Cell]]:
        """The trials that compete for each row, target, seed and source, in their order."""
        return [own for own, deciding in self.choices if own is deciding]

    @property
    def competing_runs(self) -> set[str]:
        return {cell.run for trials in self.trial_sets for cell in trials}

    @property
    def choices(self) -> list[tuple[list[Cell], list[Cell]]]:
        """Each row, target, seed and source's cells by trial, with the trials that choose among them."""
        sets = defaultdict(list)
        for cell in self.cells:
            sets[cell.row, tuple(cell.targets), cell.seed, cell.source].append(cell)
        found = []
        for (place, targets, seed, source), own in sets.items():
            row = self.rows[place]
            place = place if row.leader is None else row.leader
            seed = SEARCH_SEED if row.tuning and row.tuning.search == "once" else seed
            found.append((own, sets.get((place, targets, seed, source), [])))
        return found

    @property
    def search_rule(self) -> str:
        """The rule that chooses its trials. Empty if it is no search."""
        return next((row.tuning.rule for row in self.rows if row.tuning), "")

    @property
    def plain_runs(self) -> set[str]:
        return {cell.run for cell in self.cells if cell.trial is None} | set(self.also_plain)

    def with_outcomes_of(self, others: "Iterable[Plan]") -> "Plan":
        """Add what other plans have noted of its trials."""
        noted = {
            cell.run: {"validation": cell.validation, "diverged": cell.diverged}
            for other in [*others, self]
            if other.search_rule == self.search_rule
            for cell in other.cells
            if cell.validation is not None or cell.diverged
        }
        return self.model_copy(
            update={"cells": [cell.model_copy(update=noted.get(cell.run)) for cell in self.cells]}
        )


@dataclass(frozen=True)
class StoredPlans:
    """All the plans of one store."""

    plans: list[Plan]
    trials: set[str]
    plain_runs: set[str]
    damaged: list[Damaged]

    def has_own_row(self, run: str) -> bool:
        """Tell whether a run was asked for by itself. A run that no plan names was, unless a plan is lost."""
        return run in self.plain_runs or not (run in self.trials or self.damaged)

    def warn_of_damage(self) -> None:
        for damage in self.damaged:
            log.warning(
                f"{damage} Runs that no other plan names may be its trials, and are left out. {REMEDY}"
            )


def plan_files(store: Path) -> list[Path]:
    return stores.search_files(store) + sorted(store.glob(f"{FOLDER}/{HEX * 16}.json"))


def read_plans(store: Path) -> StoredPlans:
    plans, damaged = [], []
    if also_plain := stores.trials_that_are_also_plain(store):
        plans.append(Plan(also_plain=also_plain))
    for file in plan_files(store):
        try:
            plans += filter(None, [documents.read(file, Plan)])
        except Damaged as damage:
            damaged.append(damage)
    trials = {run for plan in plans for run in plan.trials}
    return StoredPlans(plans, trials, {run for plan in plans for run in plan.plain_runs}, damaged)


def write_plan(store: Path, plan: Plan) -> None:
    """Store a plan, and keep what an earlier copy of it knew."""
    file = store / FOLDER / f"{plan.id}.json"
    if earlier := documents.read_or_none(file, Plan):
        also_plain = sorted({*earlier.also_plain, *plan.also_plain})
        plan = plan.with_outcomes_of([earlier]).model_copy(update={"also_plain": also_plain})
    if plan != earlier:
        documents.write(file, plan)


def unnamed_runs_among(runs: set[str], store: Path, stored: StoredPlans) -> list[str]:
    """List those that have a row of their own in a store only because no plan names them."""
    unnamed = runs - stored.plain_runs
    return sorted(run for run in unnamed if stored.has_own_row(run) and (store / run).exists())


def merge_plans(source: Path, store: Path) -> None:
    """Copy a store's plans into another. Do it before the runs, so that no trial shows as a plain run."""
    ours, theirs = read_plans(store), read_plans(source)
    for damage in theirs.damaged:
        raise Damaged(damage.path, f"its trials can't be told from plain runs. {REMEDY.rstrip('.')}")
    plain = unnamed_runs_among(theirs.trials, store, ours) + unnamed_runs_among(ours.trials, source, theirs)
    if plain:
        write_plan(store, Plan(also_plain=plain))
    for plan in theirs.plans:
        write_plan(store, plan)
