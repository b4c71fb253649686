"""Rows that are set side by side on several data sets and backbones: their ranks, and their gains."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
import pandas as pd

from feddg_bench.results.gains import Answer, Comparison
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row, RowKey
from feddg_bench.results.statistics import over_domains, over_seeds


@dataclass(frozen=True, eq=False)
class Entry:
    """One recipe, with its row in each table that has it."""

    rows: dict[Results, Row]
    scores: pd.DataFrame | None
    """By seed, and by data set, table and target. None if it lacks a run, so that luck can't place it."""

    @property
    def row(self) -> Row:
        return next(iter(self.rows.values()))

    @property
    def by_domain(self) -> pd.DataFrame:
        """Its scores by seed and domain. A domain in several tables is still one, and has their mean."""
        assert self.scores is not None
        return self.scores.T.groupby(level=[0, 2], sort=False).mean().T

    @property
    def traffic(self) -> float:
        """The mean bytes of a run."""
        return fmean(run.cost.bytes_sent for table, row in self.rows.items() for run in table.summaries(row))

    @cached_property
    def starts_equal(self) -> bool:
        """Whether its first round's weights lie nearer to equal ones than to the clients' sizes."""
        from_equal = from_sizes = 0.0
        for table, row in self.rows.items():
            for run in table.done(row).drop_duplicates("target").stored:
                record = run.folder.record()
                first = record.rounds[0].clients
                weights = np.array([each.weight for each in first])
                sizes = np.array([record.client_sizes[each.client] for each in first])
                from_equal += abs(weights - 1 / len(first)).sum()
                from_sizes += abs(weights - sizes / sizes.sum()).sum()
        return bool(from_equal < from_sizes) and not np.isclose(from_equal, from_sizes)


def entry_key(row: Row) -> RowKey:
    return row.key._replace(table="")


def entries_of(tables: Sequence[Results], baseline: RowKey) -> dict[RowKey, Entry]:
    """Join the tables' rows by recipe. An entry is whole if it has every target on the baseline's seeds."""
    found: dict[RowKey, dict[Results, Row]] = defaultdict(dict)
    for table in tables:
        for row in table.rows:
            found[entry_key(row)][table] = row
    seeds = sorted({seed for table, row in found[baseline].items() for seed in table.seeds(row)})

    def scores_of(rows: dict[Results, Row]) -> pd.DataFrame | None:
        if len(rows) < len(tables):
            return None
        own = {(table.data.title, place): table.by_seed(rows[table]) for place, table in enumerate(tables)}
        scores = pd.concat(own, axis=1).reindex(seeds)
        return None if scores.isna().any(axis=None) else scores

    return {key: Entry(rows, scores_of(rows)) for key, rows in found.items()}


def mean_ranks(entries: Sequence[Entry]) -> dict[Entry, float]:
    """Rank the whole entries on each target of each table. Stages and references don't compete."""
    means = {
        entry: entry.scores.mean().round(9)
        for entry in entries
        if entry.scores is not None and not (entry.row.stage or entry.row.is_reference)
    }
    ranks = pd.DataFrame(list(means.values())).rank(ascending=False).mean(axis=1)
    return dict(zip(means, ranks, strict=True))


def compared(entry: Entry, base: Entry, comparisons: int, margin: float) -> Comparison | None:
    """The gain over all domains, in which each counts once."""
    if entry.scores is None or base.scores is None:
        return None
    gains = entry.by_domain - base.by_domain
    here = Answer(over_seeds(gains.mean(axis=1)), comparisons, margin)
    return Comparison(
        entry.row, base.row, gains, gains, here, Answer(over_domains(gains), comparisons, margin), []
    )
