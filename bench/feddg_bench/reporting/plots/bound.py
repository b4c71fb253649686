"""The terms of the GA paper's Theorem 1, as plots."""

from collections.abc import Mapping
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from feddg_bench.reporting.plots.figure import COLOURS, Plot, make_plot, new_figure, wrapped
from feddg_bench.reporting.tables.bound import NO_GUARANTEE
from feddg_bench.results.bound import WEIGHTED_SUM
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row

_MOST_BARS = 40


def terms_plot(table: Results, row: Row, means: pd.DataFrame, number: int) -> Plot:
    """Draw a row's terms by target and client. In the frame, the weighted sum has no client."""
    frame = means.assign(recipe=row.label, title=row.title)
    caption = f"{row.title}: the bound's terms by target and client. {NO_GUARANTEE}"
    return make_plot(
        f"{table.name}-bound-{number}", partial(_draw_terms, table), frame, caption, table, [row]
    )


def variance_plot(table: Results, variances: Mapping[Row, pd.Series]) -> Plot:
    lines = [
        (row.label, row.title, bool(row.spec.weighting.controls), seed, variance)
        for row, by_seed in variances.items()
        for seed, variance in by_seed.items()
    ]
    frame = pd.DataFrame(lines, columns=["recipe", "title", "has_controls", "seed", "gap_variance"])
    caption = "The variance of the clients' gaps. Each dot is a seed."
    return make_plot(f"{table.name}-gap-variance", _draw_variances, frame, caption, table, list(variances))


def _draw_terms(table: Results, frame: pd.DataFrame) -> Figure:
    shown = frame if len(frame) <= _MOST_BARS else frame[frame.client == WEIGHTED_SUM]
    figure = new_figure(0.9 + 0.15 * len(shown))
    axes = figure.subplots(1, 3, sharey=True)
    colours = [COLOURS[client == WEIGHTED_SUM] for client in shown.client]
    for axis, term in zip(axes, ("gap", "divergence", "sample"), strict=True):
        axis.barh(range(len(shown)), shown[term].astype(float).fillna(0), color=colours)
        axis.set_xlabel(term.capitalize())
        axis.locator_params(axis="x", nbins=2)
    labels = [
        f"{table.letter(bar.target)[:10]}: {(bar.client or 'weighted')[:12]}" for bar in shown.itertuples()
    ]
    axes[0].set_yticks(range(len(shown)), labels)
    axes[0].set(ylim=(len(shown) - 0.5, -0.5), ylabel="Target: client")
    figure.supxlabel(wrapped(f"{frame.title.iloc[0]}. Estimates, no guarantee.", 50), fontsize=8)
    return figure


def _draw_variances(frame: pd.DataFrame) -> Figure:
    recipes = [seeds for _, seeds in frame.groupby("recipe", sort=False)]
    figure = new_figure(0.6 + 0.28 * len(recipes))
    axis = figure.subplots()
    for place, seeds in enumerate(recipes):
        axis.barh(place, seeds.gap_variance.mean(), color=COLOURS[int(seeds.has_controls.any())], height=0.6)
        axis.plot(seeds.gap_variance, [place] * len(seeds), "o", color="black", markersize=2)
    axis.set_yticks(range(len(recipes)), [wrapped(seeds.title.iloc[0], 24) for seeds in recipes])
    axis.set(ylim=(len(recipes) - 0.5, -0.5), xlabel="Gap variance (points²)")
    return figure
