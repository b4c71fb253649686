"""The terms of the GA paper's Theorem 1."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.store.records import ClientRound

WEIGHTED_SUM = ""
"""Stands in place of a client's name for the sum over the clients."""
TERMS = ["gap", "divergence", "sample"]


class Measured(NamedTuple):
    """What is measured of one client at the selected round."""

    client: ClientRound
    divergence: float | None
    parameters: int
    size: int
    clients: int


def sample_term(size: int, clients: int, vc_dim: int, delta: float) -> float:
    roots = math.sqrt(math.log(vc_dim / delta)) + math.sqrt(math.log(clients * vc_dim / delta))
    return roots / math.sqrt(2 * size)


def error_gaps(turns: pd.DataFrame) -> pd.Series:
    """The merged model's error rate minus that of the client's own model."""
    return (turns.local_accuracy.astype(float) - turns.global_accuracy.astype(float)) / 100


def mean_terms(
    table: Results,
    row: Row,
    measured: Mapping[tuple[str, str], list[Measured]],
    vc_dim: int | None,
    delta: float,
) -> pd.DataFrame:
    """Average a row's terms over its seeds. Each target's clients are followed by their weighted sum."""
    frames = []
    for run in table.done(row).itertuples():
        own = measured[run.stored.id, run.target]
        terms = pd.DataFrame(each.client.model_dump() for each in own).assign(
            gap=error_gaps,
            divergence=pd.Series([each.divergence for each in own], dtype=float),
            sample=[sample_term(each.size, each.clients, vc_dim or each.parameters, delta) for each in own],
        )[["client", "weight", *TERMS]]
        terms.loc[len(terms)] = [WEIGHTED_SUM, 1.0, *terms[TERMS].mul(terms.weight, axis=0).sum(skipna=False)]
        frames.append(terms.assign(target=run.target))
    by_client = pd.concat(frames).groupby(["target", "client"], sort=False)
    means = by_client.agg(lambda values: values.mean(skipna=False)).reset_index()
    order = means.target.map(table.targets.index) + (means.client == WEIGHTED_SUM) / 2
    return means.loc[order.sort_values(kind="stable").index]


def gap_variances(table: Results, row: Row) -> pd.Series:
    """By seed, the variance of a round's gaps in squared points, averaged over the rounds and the targets.

    Round 0 is left out, since no weighting can have acted on it. A seed needs every target.
    """
    turns = table.history(row).query("state == 'done' and round > 0")
    by_round = (
        turns.assign(gap=100 * error_gaps(turns)).groupby(["seed", "target", "round"], observed=True).gap
    )
    by_target = by_round.var(ddof=0)[by_round.count() > 1].groupby(["seed", "target"], observed=True).mean()
    by_seed = by_target.groupby("seed")
    return by_seed.mean()[by_seed.count() == len(table.targets)]
