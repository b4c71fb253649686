"""Finding the stored rows that a suite asks for, by their resolved settings."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from feddg_bench.analysis.queries import where_flags
from feddg_bench.analysis.recipes import StoredRecipe, differing
from feddg_bench.analysis.results import Group, Row
from feddg_bench.config.layers import overlay
from feddg_bench.config.recipe import parse
from feddg_bench.config.settings import OPTIMIZER_SETTINGS
from feddg_bench.data.catalog import KNOWN
from feddg_bench.errors import InputError
from feddg_bench.reporting.suites import Block, Item, Suite, built_in_suites
from feddg_bench.store.identity import marks

Candidate = TypeVar("Candidate")


@dataclass(frozen=True)
class Slot:
    """One method of one block on one data set, with a row or None for each of its recipes."""

    dataset: str
    block: Block
    item: Item
    group: Group | None
    rows: Sequence[Row | None]

    @property
    def found(self) -> list[Row]:
        return [row for row in self.rows if row]

    @property
    def mark(self) -> str:
        parts = [part for row in self.found for part in row.parts]
        return "†" * any(part.caveat for part in parts) + marks(parts)

    @property
    def title(self) -> str:
        return self.item.heading + self.mark


def fill_slots(suite: Suite, groups: Sequence[Group]) -> list[Slot]:
    """Find each recipe of a suite on each data set. Where several stored rows fit equally well, refuse."""
    first, groups = next(iter(KNOWN)), [group for group in groups if not group.trials]
    datasets = sorted({group.data.name for group in groups}, key=lambda name: (name != first, name))
    return [
        slot
        for dataset in datasets
        for block in suite.blocks
        for slot in _BlockMatcher(suite, block, dataset).slots([g for g in groups if g.data.name == dataset])
    ]


def complete_suites(groups: Sequence[Group]) -> list[Suite]:
    """The built-in suites that have each of their recipes among these runs, under one protocol."""
    complete = []
    for suite in built_in_suites():
        with contextlib.suppress(InputError):
            slots = fill_slots(suite, groups) if suite.select in (None, groups[0].rule.name) else []
            if slots and all(None not in slot.rows for slot in slots):
                complete.append(suite)
    return complete


@dataclass(frozen=True)
class _BlockMatcher:
    suite: Suite
    block: Block
    dataset: str

    def slots(self, groups: Sequence[Group]) -> Iterator[Slot]:
        group = self._choose_group(groups)
        rows = {text: self._choose_row(group, text) if group else None for text in self._texts(self.block)}
        self._check_optimizers({text: row for text, row in rows.items() if row})
        for item in self.block.methods:
            slot = Slot(
                self.dataset,
                self.block,
                item,
                group,
                [rows[t] for t in self.suite.recipes(item, self.dataset)],
            )
            if len({row.family for row in slot.found}) > 1:
                base, weighted = slot.found
                raise InputError(
                    f"{base.label} and {weighted.label} differ in more than their weighting, so they are no"
                    " pair. Train both with the same code and settings, or choose runs with --where."
                )
            yield slot

    def _texts(self, block: Block) -> list[str]:
        return [text for item in block.methods for text in self.suite.recipes(item, self.dataset)]

    def _fitting(self, group: Group, text: str) -> list[Row]:
        return [row for row in group.rows if self._spelling(row, text)]

    def _spelling(self, row: Row, text: str) -> StoredRecipe | None:
        """One of a row's recipes that has the parts of `text`, and all that it and the block set."""
        return next((r for r in row.recipes if r.unnamed_by(text, self.block.settings) is not None), None)

    def _choose_group(self, groups: Sequence[Group]) -> Group | None:
        surprises, samples = {}, {}
        for group in groups:
            fitting = [(row, text) for text in self._texts(self.block) for row in self._fitting(group, text)]
            if fitting:
                surprises[group], samples[group] = (
                    min(self._surprises(*each) for each in fitting),
                    fitting[0][0],
                )
        problem = f"Runs of {self.dataset} under several protocols fit {self.suite.name}."
        return only_best(list(surprises), surprises.__getitem__, lambda group: samples[group].recipe, problem)

    def _choose_row(self, group: Group, text: str) -> Row | None:
        def distance(row: Row) -> tuple[int, int, int]:
            recipe = self._spelling(row, text) or row.recipe
            defaults = self.block.presets.get(recipe.spec.preset, {})
            met = {name for name, value in defaults.items() if recipe.has(name, value)}
            unnamed = (recipe.unnamed_by(text, self.block.settings) or set()) - met
            return sum("." in name for name in unnamed), self._surprises(row, text), len(unnamed)

        problem = f"Runs of {text} in several versions or under several protocols fit {self.suite.name}."
        return only_best(self._fitting(group, text), distance, lambda row: row.recipe, problem)

    def _surprises(self, row: Row, text: str) -> int:
        """Count the settings that the suite sets elsewhere and that this row has at another value than usual.

        That keeps a block that leaves a setting alone from taking the runs of one that changes it.
        """
        recipe, preset = row.recipe, row.spec.preset
        usual = recipe.usual | overlay({}, self.block.presets.get(preset, {}))
        blocks = self.suite.blocks
        named = {name for block in blocks for name in [*block.settings, *block.presets.get(preset, {})]}
        typed = (own for block in blocks for text in self._texts(block) for own in parse(text).values())
        named |= {name for own in typed for name in own if name in OPTIMIZER_SETTINGS}
        free = (named & usual.keys() & recipe.settings.keys()) - self._asked(row, text)
        return sum(not recipe.has(name, usual[name]) for name in free)

    def _asked(self, row: Row, text: str) -> set[str]:
        return set(row.recipe.asked_by(text, self.block.settings) or ())

    def _check_optimizers(self, rows: dict[str, Row]) -> None:
        """Refuse rows that differ in a setting of the optimiser that the suite doesn't give them."""
        for name in OPTIMIZER_SETTINGS:
            free = [row.recipe for text, row in rows.items() if name not in self._asked(row, text)]
            free = [recipe for recipe in free if not recipe.has_own_default(name)]
            if free and name in differing(free):
                raise ambiguity(
                    f"Runs of {self.dataset} under several protocols fit {self.suite.name}.",
                    list({recipe.settings[name]: recipe for recipe in free}.values()),
                )


def only_best(
    candidates: Sequence[Candidate],
    distance: Callable[[Candidate], int | tuple[int, ...]],
    recipe_of: Callable[[Candidate], StoredRecipe],
    problem: str,
) -> Candidate | None:
    """The nearest candidate, or None if there is none. A tie is refused."""
    distances = list(map(distance, candidates))
    best = [each for each, own in zip(candidates, distances, strict=True) if own == min(distances)]
    if len(best) > 1:
        raise ambiguity(problem, list(map(recipe_of, best)))
    return best[0] if best else None


def ambiguity(problem: str, recipes: Sequence[StoredRecipe]) -> InputError:
    choices = "".join(f"\n  {flags}" for flags in where_flags(recipes))
    return InputError(f"{problem} Choose one with --where, by adding one of these:{choices}")
