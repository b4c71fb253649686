"""The frames that plots are drawn from."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from feddg_bench.results.frames import gain_values
from feddg_bench.results.gains import Comparison
from feddg_bench.results.records import logged_columns
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row

MEASURES = ["source_val", "target_accuracy"]


def row_names(row: Row) -> dict[str, str]:
    """The columns that name a row. `base` is the recipe without its weighting."""
    texts = {part.name: ":".join([part.name, *own]) for part, own in row.texts_by_part(row.shown)}
    weighting = texts.pop(row.spec.weighting.name, row.spec.weighting.name)
    base = "+".join(texts.values()) + row.suffix
    return {"recipe": row.label, "title": row.title, "base": base, "weighting": weighting}


def finished_rounds(table: Results, row: Row) -> pd.DataFrame:
    """The history of a row's finished cells, with each client's gap in loss."""
    history, lines, cells = table.history(row), table.of(row), table.cells(row)
    done = set(zip(cells.target, cells.seed, strict=True))
    is_done = np.array([place in done for place in zip(lines.target, lines.seed, strict=True)])
    finished = history[is_done[history.run]]
    finished.insert(0, "gap", finished.global_loss - finished.local_loss)
    return finished


def run_curves(row: Row, rounds: pd.DataFrame) -> pd.DataFrame:
    """Each cell's accuracies by round, with a line for each measure that it has."""
    by_cell = rounds.drop_duplicates(["run", "round"]).groupby(["target", "seed", "round"], observed=True)
    curves = (
        by_cell[MEASURES]
        .mean()
        .reset_index()
        .melt(["target", "seed", "round"], MEASURES, "measure", "accuracy")
    )
    return _named(row, curves.dropna())


def mean_curves(table: Results, row: Row, rounds: pd.DataFrame) -> pd.DataFrame:
    """The mean and SD over seeds of the average over the targets. A seed needs every target."""
    by_seed = run_curves(row, rounds).groupby(["measure", "seed", "round"]).accuracy.agg(["mean", "size"])
    complete = by_seed[by_seed["size"] == len(table.targets)]["mean"]
    over_seeds = complete.groupby(["measure", "round"]).agg(mean="mean", sd="std", seeds="size")
    return _named(row, over_seeds.reset_index())


def against_traffic(curves: pd.DataFrame, rounds: pd.DataFrame) -> pd.DataFrame:
    """Add to a row's mean curves the mean of the bytes that its runs had sent by each round."""
    sent = rounds.drop_duplicates(["run", "round"]).groupby("round").bytes_sent.mean()
    return curves.assign(bytes=curves["round"].map(sent))


def weight_curves(table: Results, row: Row, rounds: pd.DataFrame) -> pd.DataFrame:
    """A client's weight and gap by round, as means over the seeds and a domain's participants."""
    domains = table.data.domains
    # A client is named after its domain, as its run's copy of the data spells it.
    usual = {own: name for r in table.recipes for own, name in zip(r.spec.data.domains, domains, strict=True)}

    def holder(client: str) -> str:
        domain = client if client in usual or table.data.natural_clients else client.rpartition("/")[0]
        return usual.get(domain, client)

    holders = rounds.client.map(holder).astype(str)
    rounds = rounds.assign(
        target=pd.Categorical(rounds.target.astype(str), domains),
        domain=pd.Categorical(holders, list(dict.fromkeys([*domains, *holders.unique()]))),
    )
    means = rounds.groupby(["target", "domain", "round"], observed=True)[["weight", "gap"]].mean()
    return _named(row, means.reset_index())


def logged_curves(row: Row, rounds: pd.DataFrame) -> pd.DataFrame:
    """Each logged number by round, as the mean over the row's runs and their participants."""
    names = {column: column.removeprefix("log.") for column in logged_columns(rounds)}
    means = rounds.groupby("round")[list(names)].mean().rename(columns=names).rename_axis(columns="name")
    return _named(row, means.unstack().dropna().rename("mean").reset_index())


def traffic(table: Results, sent: dict[Row, float]) -> pd.DataFrame:
    """Each row's bytes in one run, beside the mean and SD over seeds of its average accuracy."""
    scores = {row: table.scores(row) for row in sent}
    return pd.DataFrame(
        row_names(row) | {"bytes": sent[row], "mean": own.mean(), "sd": own.std()}
        for row, own in scores.items()
    )


def gains(comparisons: Sequence[Comparison]) -> pd.DataFrame:
    """Each gain with its two answers, the mean that the second is about, and the titles of its rows."""
    lines = [
        gain_values(each)
        | {"title": each.row.title, "over_title": each.base.title, "pooled": each.new_domain.estimate.mean}
        for each in comparisons
    ]
    numbers = dict.fromkeys(["low", "high", "domain_low", "domain_high"], float)
    return pd.DataFrame(lines).astype(numbers)


def _named(row: Row, frame: pd.DataFrame) -> pd.DataFrame:
    names = row_names(row)
    return frame.assign(**names)[[*names, *frame.columns]]
