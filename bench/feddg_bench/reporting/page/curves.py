"""The numbers behind the page's curves: means over seeds, thinned where a page would grow too large."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from feddg_bench.results.curves import MEASURES, finished_rounds
from feddg_bench.results.records import logged_columns
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row

MOST_NUMBERS = 250_000
"""For the runs' curves, and again for the clients'. A number takes about seven bytes."""
MOST_CLIENTS = 30
AVERAGE = ""
"""Stands for all targets, or for no single client."""
_TITLES = {
    "source_val": "Source validation (%)",
    "target_accuracy": "Target accuracy (%)",
    "weight": "Weight",
    "gap": "Gap in loss",
    "global_accuracy": "Validation accuracy of the merged model (%)",
}

Series = dict[tuple[str, str, str], np.ndarray]
"""Values by round, for each target, client and measure."""


def curve_sets(named: Sequence[tuple[str, Results]]) -> list[dict[str, Any]]:
    """For each table: its recipes' curves by target, client and measure, with the rounds that they cover."""
    tables = [table.trainings for _, table in named]
    series = [{row: _series(table, row) for row in table.rows if len(table.cells(row))} for table in tables]
    sizes = [0, 0]
    for own in (own for by_row in series for own in by_row.values()):
        for (_, client, _), values in own.items():
            sizes[bool(client)] += len(values)
    strides = [max(1, math.ceil(size / MOST_NUMBERS)) for size in sizes]
    return [
        _curve_set(table, by_row, strides) | {"name": name}
        for (name, table), by_row in zip(named, series, strict=True)
        if by_row
    ]


def _curve_set(table: Results, by_row: dict[Row, Series], strides: Sequence[int]) -> dict[str, Any]:
    last = max((len(values) for own in by_row.values() for values in own.values()), default=1) - 1
    rounds = [sorted({*range(0, last, stride), last}) for stride in strides]
    titles, recipes = [row.title for row in by_row], []
    for row, own in by_row.items():
        curves: dict[str, dict[str, dict[str, Any]]] = {}
        for (target, client, measure), values in own.items():
            kept = [float(f"{values[r]:.4g}") if r < len(values) else math.nan for r in rounds[bool(client)]]
            title = _TITLES.get(measure) or f"Logged: {measure.removeprefix('log.')}"
            curves.setdefault(target, {}).setdefault(client, {})[title] = [
                value if math.isfinite(value) else None for value in kept
            ]
        recipes.append({"title": row.title if titles.count(row.title) == 1 else row.label, "curves": curves})
    return {
        "recipes": recipes,
        "rounds": rounds[0],
        "clientRounds": rounds[1],
        "targets": table.targets,
        "clientsCut": any(row.spec.clients > MOST_CLIENTS for row in by_row),
    }


def _series(table: Results, row: Row) -> Series:
    rounds = finished_rounds(table, row)
    length = rounds.groupby("run")["round"].max().min() + 1
    played = rounds[rounds["round"] < length].drop_duplicates(["run", "round"])
    chosen = dict(list(played.groupby("target", observed=True)))
    if len(table.targets) > 1:
        chosen[AVERAGE] = played[played.seed.isin(table.scores(row).index)]  # Those that have every target.
    found: Series = {}
    for target, own in chosen.items():
        by_round = own.groupby("round")[MEASURES]
        # A run that didn't track its target has only the last round's score, or none.
        means = by_round.mean().where(by_round.count().eq(by_round.size(), axis=0))
        found |= {
            (target, AVERAGE, name): means[name].to_numpy() for name in MEASURES if means[name].notna().any()
        }
    return found | _client_series(rounds, length)


def _client_series(rounds: pd.DataFrame, length: int) -> Series:
    measures = [*(name for name in _TITLES if name not in MEASURES), *logged_columns(rounds)]
    means = rounds.groupby(["target", "client", "round"], observed=True)[measures].mean()
    by_round = means.unstack("round").reindex(columns=pd.MultiIndex.from_product([measures, range(length)]))
    by_round = by_round.groupby("target", observed=True).head(MOST_CLIENTS)
    values = by_round.to_numpy().reshape(len(by_round), len(measures), length)
    return {
        (target, client, measure): own
        for (target, client), lines in zip(by_round.index, values, strict=True)
        for measure, own in zip(measures, lines, strict=True)
        if not np.isnan(own).all()
    }
