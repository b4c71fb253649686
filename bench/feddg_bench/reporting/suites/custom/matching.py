"""Finding the stored rows of a suite of format 2, on each of its data sets."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from feddg_bench.analysis.recipes import StoredRecipe, differing
from feddg_bench.analysis.results import Group, Row
from feddg_bench.config.recipe import parse
from feddg_bench.config.settings import OPTIMIZER_SETTINGS, table_settings
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.errors import InputError
from feddg_bench.reporting.suites.custom import CustomSuite, Line, dataset_key
from feddg_bench.reporting.suites.matching import ambiguity, only_best
from feddg_bench.system.files import json_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Panel:
    """One data set's columns of the table."""

    dataset: str
    """As the suite or the command names it."""
    sample: Group | None
    """Any stored table of that data set, preferably one with rows of the suite."""
    rows: dict[int, Row]
    """The rows that were found, by their places in the suite and under its titles."""

    @cached_property
    def group(self) -> Group | None:
        """Those rows alone, as one table."""
        rows = list(self.rows.values())
        return replace(self.sample, spec=rows[0].spec, rows=rows) if self.sample and rows else None

    @property
    def names(self) -> list[str]:
        """The keys under which a row may quote figures for it."""
        return [dataset_key(self.dataset), *([key(self.sample.data.name)] if self.sample else [])]

    @property
    def title(self) -> str:
        known = KNOWN.get(dataset_key(self.dataset))
        return self.sample.data.title if self.sample else known.title if known else Path(self.dataset).stem

    @cached_property
    def domains(self) -> list[tuple[str, ...]]:
        """Each domain's letter, name and other spellings. Empty if neither a run nor the catalog has them."""
        known = KNOWN.get(self.sample.data.name if self.sample else dataset_key(self.dataset))
        usual = (
            {each.name: (each.letter, each.name, *each.spellings) for each in known.domains} if known else {}
        )
        if not self.sample:
            return list(usual.values())
        data = self.sample.data
        return [(*pair, *usual.get(pair[1], ())) for pair in zip(data.letters, data.domains, strict=True)]

    @cached_property
    def targets(self) -> list[int]:
        """The places of the domains that have a column."""
        shown = self.group.targets if self.group else [name for _, name, *_ in self.domains]
        return [place for place, (_, name, *_) in enumerate(self.domains) if name in shown]


def fill_panels(suite: CustomSuite, groups: Sequence[Group]) -> list[Panel]:
    """Find each measured row on each data set. Where several stored rows fit equally well, refuse."""
    panels = []
    for dataset in suite.datasets or dict.fromkeys(group.data.name for group in groups):
        own = [group for group in groups if _is_of(group, suite.beside(dataset))]
        found = _Matcher(suite, dataset).rows([g for g in own if g.trials == (suite.trials or 0)])
        sample = next((group for group, _ in found.values()), next(iter(own), None))
        varied = differing([row.recipe for _, row in found.values()]) if found else []
        rows = {}
        for place, (_, row) in found.items():
            line = suite.rows[place]
            asked = _asked(suite, line, row.recipe)
            telling = [name for name in varied if name in asked and not _is_usual(row.recipe, name)]
            rows[place] = replace(row, telling=telling, given_title=line.given_title)
        panels.append(Panel(dataset, sample, rows))
    if not suite.datasets:
        panels = [panel for panel in panels if panel.rows] or panels
        for name in {name for line in suite.rows for name in line.quoted} - {key(p.dataset) for p in panels}:
            log.warning(f"{suite.source}: the table has no data set {name}, so what it quotes is not shown.")
    return panels


def unasked_settings(suite: CustomSuite, place: int, row: Row) -> set[str]:
    """The parts' settings that a row ran with, and that the suite doesn't give it."""
    asked = _asked(suite, suite.rows[place], row.recipe)
    return {name for name in row.recipe.labelled - asked.keys() if "." in name}


def departures(suite: CustomSuite, row: Row) -> list[str]:
    """The suite's defaults that a row ran without."""
    recipe = row.recipe
    own = (name for name in suite.defaults if name in recipe.settings and name not in recipe.searched)
    return [name for name in own if not recipe.has(name, suite.defaults[name])]


def _is_of(group: Group, dataset: str) -> bool:
    if key(group.data.name) in (key(dataset), dataset_key(dataset)):
        return True
    # A folder may hold a named set under another name.
    plan = next(iter(group.rows[0].entries.values())).folder.plan()
    return bool(plan and Path(plan.request.dataset) == Path(dataset).absolute())


def _asked(suite: CustomSuite, line: Line, recipe: StoredRecipe) -> dict[str, Any]:
    return recipe.asked_by(line.recipe or "", suite.settings_of(line)) or {}


def _is_usual(recipe: StoredRecipe, name: str) -> bool:
    """Whether a setting has the value that its preset or its part gives it."""
    if "." in name or name not in recipe.usual:
        return name not in recipe.labelled
    return getattr(recipe.spec.settings, name) == recipe.usual[name]


@dataclass(frozen=True)
class _Matcher:
    suite: CustomSuite
    dataset: str

    def rows(self, groups: Sequence[Group]) -> dict[int, tuple[Group, Row]]:
        """Choose the one protocol that the rows ran under, and then each row."""
        fits: dict[str, dict[int, list[tuple[Group, Row]]]] = defaultdict(lambda: defaultdict(list))
        for place, line in self.suite.measured:
            for group in groups:
                for row in (row for row in group.rows if self._fits(line, row)):
                    fits[self._protocol(group)][place].append((group, row))
        by_place = only_best(
            list(fits.values()),
            lambda each: (
                len(each) < len(self.suite.measured),
                min(len(departures(self.suite, row)) for own in each.values() for _, row in own),
            ),
            lambda each: next(iter(each.values()))[0][1].recipe,
            self._problem(f"Runs of {self.dataset}"),
        )
        chosen = {place: self._choose(self.suite.rows[place], own) for place, own in (by_place or {}).items()}
        self._check_optimizers({place: row for place, (_, row) in chosen.items()})
        return chosen

    def _problem(self, runs: str) -> str:
        return f"{runs} in several versions or under several protocols fit {self.suite.name}."

    def _protocol(self, group: Group) -> str:
        """Hash what a fair table holds equal, less the settings that the suite's rows set for themselves."""
        own = {name for line in self.suite.rows for name in line.settings}
        shared = {k: value for k, value in table_settings(group.spec.settings).items() if k not in own}
        return json_digest([*group.spec.given, shared])

    def _fits(self, line: Line, row: Row) -> bool:
        """Whether a row has all that a line asks for, and nothing by which another line differs from it."""
        if row.recipe.unnamed_by(line.recipe or "", self.suite.settings_of(line)) is None:
            return False
        recipe, asked = row.recipe, _asked(self.suite, line, row.recipe)
        return not any(
            name not in asked and recipe.has(name, value) and not _is_usual(recipe, name)
            for name, value in self._variations
        )

    @cached_property
    def _variations(self) -> list[tuple[str, Any]]:
        """Each setting that some row gives itself, with its value."""
        return [each for _, line in self.suite.measured for each in _own_settings(line)]

    def _choose(self, line: Line, fitting: Sequence[tuple[Group, Row]]) -> tuple[Group, Row]:
        def distance(candidate: tuple[Group, Row]) -> tuple[int, ...]:
            recipe = candidate[1].recipe
            unasked = recipe.labelled - _asked(self.suite, line, recipe).keys()
            file, space = recipe.tuning and recipe.tuning.space_file, self.suite.space
            other_space = (file and file.name) != (space and space.name)
            changed = len(departures(self.suite, candidate[1]))
            return other_space, changed, sum("." in name for name in unasked), len(unasked)

        best = only_best(fitting, distance, lambda c: c[1].recipe, self._problem(f"Runs of {line.recipe}"))
        assert best
        return best

    def _check_optimizers(self, rows: dict[int, Row]) -> None:
        """Refuse rows that differ in a setting of the optimiser that the suite doesn't give them."""
        asked = {row.recipe: _asked(self.suite, self.suite.rows[at], row.recipe) for at, row in rows.items()}
        for name in OPTIMIZER_SETTINGS:
            unasked = (each for each in asked if name not in asked[each] and not each.has_own_default(name))
            free = {recipe.settings[name]: recipe for recipe in unasked}
            if len(free) > 1:
                problem = f"The rows of {self.suite.name} ran at several values of {name} on {self.dataset}."
                raise InputError(f"{ambiguity(problem, list(free.values()))}\nOr give it in their recipes.")


def _own_settings(line: Line) -> Iterator[tuple[str, Any]]:
    yield from line.settings.items()
    for part, settings in parse(line.recipe or "").items():
        for name, value in settings.items():
            yield f"{part}.{name}", value
            if name in OPTIMIZER_SETTINGS:
                yield name, value
