"""The terms of the GA paper's Theorem 1, as tables."""

from collections.abc import Mapping

import pandas as pd

from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.tables.scores import mean_cell, name_cell
from feddg_bench.reporting.tables.table import Table, cells
from feddg_bench.results.bound import WEIGHTED_SUM
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row

NO_GUARANTEE = (
    "This is a diagnosis and no guarantee: the bound's last term, λ, is unknown, and the divergence is an"
    " estimate (a proxy A-distance on the model's features, from 0 to 2). It never feeds training or"
    " selection."
)


def terms_table(table: Results, means: Mapping[Row, pd.DataFrame], vc_dim: int | None, delta: float) -> Table:
    body, rules = [], set()
    for row, lines in means.items():
        for target, client, weight, *terms in lines.itertuples(index=False):
            numbers = ["–" if pd.isna(value) else f"{value:.3f}" for value in [weight, *terms, sum(terms)]]
            body.append([name_cell(row), *cells(table.letter(target), client or "weighted sum", *numbers)])
            if client == WEIGHTED_SUM:
                rules.add(len(body))
    return Table(
        f"{table.name}-bound",
        f"Terms of the GA paper's bound on {captions.data_title(table.data)} at the selected round, as means"
        " over the seeds in which a client took part. The gap is in error rate. The sample term uses d ="
        f" {vc_dim or 'the number of trained parameters'} and δ = {delta}. {captions.protocol_text(table)}",
        ["Method", "Target", "Client", "Weight", "Gap", "Divergence", "Sample term", "Sum"],
        body,
        "lllrrrrr",
        rules=rules,
        notes=[NO_GUARANTEE, *notes.row_notes(table)],
    )


def variance_table(table: Results, variances: Mapping[Row, pd.Series]) -> Table:
    return Table(
        f"{table.name}-gap-variance",
        f"Variance of the clients' gaps in error rate on {captions.data_title(table.data)}, in squared"
        " points, averaged over the rounds from 1 and the targets. The GA paper aims to lower it."
        f" {captions.seeds_text(table)}",
        ["Method", "Gap variance"],
        [[name_cell(row), mean_cell(by_seed, len(table.seeds(row)))] for row, by_seed in variances.items()],
        "lr",
        notes=notes.row_notes(table),
    )
