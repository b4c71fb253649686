"""A study's gains, each with two answers: on these domains, and on a new one."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from feddg_bench.config.recipe import DEFAULT_WEIGHTING
from feddg_bench.results.lines import studies_in
from feddg_bench.results.pairing import Pair, pairs_among
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row, RowKey
from feddg_bench.results.statistics import Estimate, Interval, Verdict, over_domains, over_seeds, verdict

_KeyPair = tuple[RowKey, RowKey]
_FEWEST_SEEDS_FOR_ADVICE = 3


@dataclass(frozen=True)
class Answer:
    """An estimate with its corrected interval, from which alone the verdict follows."""

    estimate: Estimate
    comparisons: int
    margin: float

    @cached_property
    def interval(self) -> Interval | None:
        return self.estimate.interval(self.comparisons)

    @property
    def verdict(self) -> Verdict:
        return verdict(self.interval, self.margin)


class Control(NamedTuple):
    """A weighting that should have run in place of a row's own."""

    row: Row
    name: str


@dataclass(frozen=True, eq=False)
class Comparison:
    """A row's gain over its base."""

    row: Row
    base: Row
    cells: pd.DataFrame
    """The gain by seed and target, with NaN where a run is missing."""
    pooled: pd.DataFrame
    """The same on all data sets of the study, by seed and by data set and target. It has no gap."""
    here: Answer
    """On these domains, with seeds as the noise."""
    new_domain: Answer
    absent_controls: list[Control]

    @property
    def by_seed(self) -> pd.Series:
        return self.cells.dropna().mean(axis=1)

    @property
    def by_domain(self) -> pd.Series:
        return self.pooled.mean()

    @property
    def without_each_domain(self) -> pd.Series:
        """The mean gain as each domain is left out. Empty if there is only one."""
        gains = self.by_domain
        return ((gains.sum() - gains) / (len(gains) - 1)).dropna()

    @property
    def carried_by(self) -> tuple[str, str] | None:
        """The data set and domain without which over half of a gain that matters is gone."""
        mean, rest = self.new_domain.estimate.mean, self.without_each_domain
        matters = abs(mean) >= self.here.margin or self.here.verdict in ("better", "worse")
        return (rest / mean).idxmin() if matters and len(rest) and (rest / mean).min() < 0.5 else None

    @property
    def can_plan_seeds(self) -> bool:
        return bool(self.here.interval) and len(self.by_seed) >= _FEWEST_SEEDS_FOR_ADVICE

    def on(self, target: str) -> Answer | None:
        """The gain on one target. Its family has every target of every comparison."""
        if target not in self.cells or self.cells[target].isna().all():
            return None
        comparisons = self.here.comparisons * len(self.cells.columns)
        return Answer(over_seeds(self.cells[target].dropna()), comparisons, self.here.margin)


class Gains:
    """Compares rows on all of their runs and within their whole study, whatever a filter shows of those."""

    def __init__(
        self, shown: Results, baselines: Collection[RowKey], margin: float, further: Sequence[Pair] = ()
    ) -> None:
        """`further` are pairs that a suite asks for. Its rows may belong to several tables."""
        self.margin = margin
        self._tables = {row.key: (table, row) for table in shown.unfiltered.tables for row in table.rows}
        studies = studies_in(shown.stores)
        self._rows = {row.key: row for study in studies for row in study}
        self._rows |= {key: row for key, (_, row) in self._tables.items()}
        pairs = [*pairs_among(self._rows.values(), baselines), *further]
        self._pairs = dict.fromkeys((row.key, base.key) for row, base in pairs)
        self._studies = {frozenset(row.key for row in study) for study in studies if len(study) > 1}
        self._on_any_data: dict[RowKey, list[Row]] = defaultdict(list)
        for _, row in self._tables.values():
            self._on_any_data[row.key_on_any_data].append(row)
        self._made: dict[_KeyPair, Comparison | None] = {}

    def within(self, table: Results) -> list[Comparison]:
        """The comparisons among a table's rows, in its order."""
        rows = {row.key: row for row in table.rows}
        places = {key: place for place, key in enumerate(rows)}
        pairs = sorted((places[row], places[base]) for row, base in self._pairs if {row, base} <= rows.keys())
        ordered = list(rows.values())
        return list(filter(None, (self.of(ordered[row], ordered[base]) for row, base in pairs)))

    def of(self, row: Row, base: Row) -> Comparison | None:
        """Compare two rows, unless no seed has all of their targets."""
        if (pair := (row.key, base.key)) not in self._made:
            self._made[pair] = self._compare(row, base)
        return (made := self._made[pair]) and replace(made, row=row, base=base)

    def _compare(self, row: Row, base: Row) -> Comparison | None:
        cells = self._cells(row, base)
        if cells.dropna().empty:
            return None
        family, pooled = self._family(row.key, base.key), self._pooled(row, base, cells)
        on_any_data = {tuple(self._rows[key].key_on_any_data for key in pair) for pair in family}
        return Comparison(
            row,
            base,
            cells,
            pooled,
            Answer(over_seeds(cells.dropna().mean(axis=1)), len(family), self.margin),
            Answer(over_domains(pooled), len(on_any_data), self.margin),
            [*self._absent_controls(row, base), *self._absent_controls(base, row)],
        )

    def _cells(self, row: Row, base: Row) -> pd.DataFrame:
        """The differences on the targets that both rows were asked for."""
        ours, theirs = (
            table.asked_scores(own) for table, own in (self._tables[row.key], self._tables[base.key])
        )
        return (ours - theirs)[[target for target in ours if target in theirs]]

    def _family(self, *pair: RowKey) -> Collection[tuple[RowKey, ...]]:
        """The comparisons of the largest study that has both rows. If none has, those of their table."""
        table = {key for key in self._tables if key.table in {side.table for side in pair}}
        studies = [study for study in self._studies if study.issuperset(pair)] or [frozenset(table)]
        return max(({pair, *filter(study.issuperset, self._pairs)} for study in studies), key=len)

    def _pooled(self, row: Row, base: Row, cells: pd.DataFrame) -> pd.DataFrame:
        """Add the same pair on each other data set that has it once, with several seeds."""
        elsewhere = defaultdict(list)
        for ours in self._on_any_data[row.key_on_any_data]:
            for theirs in self._on_any_data[base.key_on_any_data]:
                if ours.spec.given == theirs.spec.given and ours.spec.data.name != row.spec.data.name:
                    elsewhere[ours.spec.data.title].append(self._cells(ours, theirs).dropna())
        by_data = {row.spec.data.title: cells.dropna()}
        by_data |= {title: own for title, (own, *more) in elsewhere.items() if len(own) > 1 and not more}
        pooled = pd.concat(dict(sorted(by_data.items())), axis=1).dropna()
        return pooled if len(pooled) > 1 else pd.concat({row.spec.data.title: cells.dropna()}, axis=1)

    def _absent_controls(self, row: Row, other: Row) -> list[Control]:
        weighting, (table, _) = row.spec.weighting, self._tables[row.key]
        if weighting.name == other.spec.weighting.name:
            return []
        ran = {
            each.spec.weighting.name
            for each in table.rows
            if each.family == row.family or (each.is_like(row) and each.spec.method.id == row.spec.method.id)
            if len(table.cells(each))
        }
        return [Control(row, name) for name in weighting.controls if name not in (*ran, DEFAULT_WEIGHTING)]
