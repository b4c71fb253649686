"""The rows and tables that stored runs are arranged into."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from feddg_bench.analysis.entries import Entry, Pick
from feddg_bench.analysis.metrics import ACCURACY, Metric
from feddg_bench.analysis.recipes import RowKey, StoredRecipe, differing
from feddg_bench.analysis.selection import Rule
from feddg_bench.config.settings import tests_in_domain
from feddg_bench.store.identity import CUSTOM, OWN_BACKBONE, DataSpec, PartSpec, RunSpec, marks
from feddg_bench.store.index import Summary
from feddg_bench.store.records import Cost, Environment, Round

Cell = tuple[str, int]
"""A target and a seed."""


@dataclass(eq=False)
class Row:
    """One recipe with one choice of the optimiser's settings, on every target and seed."""

    entries: dict[Cell, Entry]
    rule: Rule
    telling: Collection[str] = ()
    """The optimiser's settings that differ among its table's rows, and that it has unlike the preset."""
    code: str = ""
    """Tells apart rows of one name, such as two versions of a plugin."""
    metric: Metric = field(default=ACCURACY, kw_only=True)
    given_title: str = field(default="", kw_only=True)
    """A suite's name for it."""

    @property
    def is_reference(self) -> bool:
        """Whether it is not federated. Such a row stands beside the others, and never competes with them."""
        return self.spec.method.is_reference

    @cached_property
    def recipes(self) -> list[StoredRecipe]:
        """Its runs' recipes. They differ only in their spelling, and in whether they tracked the target."""
        return list(dict.fromkeys(entry.recipe for entry in self.entries.values()))

    @property
    def recipe(self) -> StoredRecipe:
        return self.recipes[0]

    @property
    def spec(self) -> RunSpec:
        return self.recipe.spec

    @property
    def stage(self) -> PartSpec | None:
        return self.recipe.stage

    @property
    def parts(self) -> list[PartSpec]:
        return self.recipe.parts

    @property
    def family(self) -> RowKey:
        """Equal for rows that differ only in their weighting."""
        return self.recipe.key._replace(weighting="")

    @cached_property
    def shown(self) -> set[str]:
        """The settings that its label and title show."""
        carried = {name for recipe in self.recipes for name in recipe.labelled if "." not in name}
        return {*self.recipe.labelled, *carried, *self.telling}

    @property
    def suffix(self) -> str:
        return marks(self.parts) + (f" [{self.code}]" if self.code else "")

    @property
    def mark_notes(self) -> list[str]:
        """Say what its marks mean."""
        custom = (part.title for part in self.parts if part.is_custom)
        notes = [
            f"{CUSTOM} {title} here is its user's own code, and not the built-in part." for title in custom
        ]
        if backbone := self.spec.method.own_backbone:
            notes.append(
                f"{OWN_BACKBONE} {self.spec.method.title} doesn't keep to the settings backbone, train and"
                f" freeze. Its backbone is {backbone}."
            )
        return notes

    @cached_property
    def label(self) -> str:
        """The recipe as it is typed."""
        return self.recipe.label(self.shown) + self.suffix

    @cached_property
    def title(self) -> str:
        """The recipe as a paper prints it."""
        titles = [
            part.title + "†" * bool(part.caveat) + (f" ({', '.join(texts)})" if texts else "")
            for part, texts in self.recipe.shown_by_part(self.shown)
        ]
        if self.given_title:
            titles = [self.given_title + "†" * any(part.caveat for part in self.parts)]
        return " + ".join(titles) + " (not federated)" * bool(self.spec.method.centralized) + self.suffix

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({seed for _, seed in self.entries})

    @cached_property
    def picks(self) -> dict[Cell, Pick]:
        """The scores of the cells that are done."""
        return {c: pick for c, entry in self.entries.items() if (pick := entry.pick(self.rule, self.metric))}

    @cached_property
    def summaries(self) -> list[Summary]:
        """The summaries of the cells that are done."""
        done = (member for entry in self.entries.values() if entry.done for member in entry.members)
        return [member.summary for member in done if member.summary]

    def costs(self, frozen_counted: bool) -> list[Cost]:
        """The costs of the runs that counted frozen layers as traffic, as release 1 did, or of the others."""
        has_frozen = bool(self.spec.settings.freeze)
        costs = (summary.cost for summary in self.summaries)
        return [cost for cost in costs if (has_frozen and not cost.frozen_left_out) == frozen_counted]

    @property
    def training_environments(self) -> list[Environment]:
        return [environment for summary in self.summaries for environment in summary.environments]


class Unfinished(NamedTuple):
    """A training that has played some of its rounds."""

    row: Row
    target: str
    seed: int
    history: list[Round]


@dataclass(eq=False)
class Group:
    """The rows of one table: they share their data, split, partition, backbone and budget."""

    spec: RunSpec
    """One of its runs' specs, for what they all share."""
    rule: Rule
    rows: list[Row] = field(default_factory=list)
    metric: Metric = field(default=ACCURACY, kw_only=True)

    @property
    def data(self) -> DataSpec:
        return self.spec.data

    @cached_property
    def digest(self) -> str:
        """Its protocol if it has only one, and otherwise its comparison key."""
        protocols = {recipe.spec.protocol for row in self.rows for recipe in row.recipes}
        return protocols.pop() if len(protocols) == 1 else self.spec.comparison

    @property
    def name(self) -> str:
        """The start of its files' names and LaTeX labels."""
        tuned = f"-tuned{self.trials}" if self.trials else ""
        stem = f"{file_stem(self.data.name) or 'data'}-{self.digest[:6]}"
        return stem + tuned + self.rule.suffix + self.metric.suffix

    @property
    def trials(self) -> int:
        """The trials that each of its rows was given for each target and seed. 0 if it isn't tuned."""
        tuning = self.rows[0].recipe.tuning
        return tuning.trials if tuning else 0

    @cached_property
    def shared_settings(self) -> dict[str, Any]:
        """The settings that belong to no part and are the same in all of its runs."""
        varied = differing([recipe for row in self.rows for recipe in row.recipes])
        varied += [name for row in self.rows for name in row.recipe.searched]
        left_out = {*varied, *self.data.idle_settings}
        return {k: v for k, v in self.spec.settings.model_dump(mode="json").items() if k not in left_out}

    @cached_property
    def targets(self) -> list[str]:
        asked = {target for row in self.rows for target, _ in row.entries}
        return [domain for domain in self.data.domains if domain in asked]

    @cached_property
    def trainings(self) -> list[Row]:
        """A row for each training, without the stages that share it."""
        rows: dict[RowKey, Row] = {}
        for row in self.rows:
            plain = {recipe: replace(recipe, stage=None) for recipe in row.recipes}
            training = rows.setdefault(plain[row.recipe].key, replace(row, entries={}, given_title=""))
            training.given_title = training.given_title if row.stage else row.given_title
            for cell, entry in row.entries.items():
                training.entries.setdefault(cell, entry.under(plain[entry.recipe]))
        return list(rows.values())

    @cached_property
    def unfinished(self) -> list[Unfinished]:
        return [
            Unfinished(row, *cell, history)
            for row in self.trainings
            for cell in self.gaps(row)
            if cell in row.entries and (history := row.entries[cell].history())
        ]

    @property
    def federated(self) -> list[Row]:
        return [row for row in self.rows if not row.is_reference]

    @cached_property
    def has_in_domain_test(self) -> bool:
        picks = (pick for row in self.rows for pick in row.picks.values())
        return tests_in_domain(self.spec.settings) and any(pick.in_domain is not None for pick in picks)

    def letter(self, domain: str) -> str:
        return self.data.letters[self.data.domains.index(domain)]

    def scores(self, row: Row, target: str | None = None, measure: str = "score") -> dict[int, float]:
        """A row's scores by seed. Without a target: the average of each seed that has every target."""
        targets = [target] if target else self.targets
        return {
            seed: sum(getattr(row.picks[name, seed], measure) for name in targets) / len(targets)
            for seed in row.seeds
            if all((name, seed) in row.picks for name in targets)
        }

    def cells(self, row: Row) -> list[Cell]:
        """Every cell that a row should have."""
        return [(target, seed) for target in self.targets for seed in row.seeds]

    def gaps(self, row: Row) -> list[Cell]:
        """The cells of a row that are not done."""
        return [cell for cell in self.cells(row) if cell not in row.picks]


def file_stem(name: str) -> str:
    """Make a user's name safe in file names and LaTeX labels."""
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in name)[:40].strip("-")
