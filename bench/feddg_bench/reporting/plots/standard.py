"""The standard plots, each drawn from its frame."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feddg_bench.reporting import notes
from feddg_bench.reporting.captions import sentences
from feddg_bench.reporting.plots.figure import (
    COLOURS,
    LINES,
    MEASURE_TITLES,
    Plot,
    add_legend,
    make_plot,
    new_figure,
    panels_by_target,
    wrapped,
)
from feddg_bench.reporting.plots.recipes import MOST_LINES, RecipeLines, Style, labels, styles
from feddg_bench.reporting.plots.studies import logged_plots
from feddg_bench.results import curves
from feddg_bench.results.metrics import ACCURACY, METRICS
from feddg_bench.results.pairing import Comparison
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.system.files import file_stem

_MOST_LISTED = 40
"""A plot that lists recipes down its side shows this many."""


def standard_plots(stem: str, table: Results, comparisons: Sequence[Comparison]) -> Iterator[Plot]:
    """Plot scores by round and against traffic, moving weights, the gains, and what was logged."""
    trainings, means, weights, logged = table.trainings, {}, {}, {}
    for row in (row for row in trainings.rows if len(trainings.cells(row))):
        rounds = curves.finished_rounds(trainings, row)
        if any(summary.logged_names for summary in trainings.summaries(row)):
            logged[row] = curves.logged_curves(row, rounds)
        if len(trainings.scores(row)):
            means[row] = curves.mean_curves(trainings, row, rounds)
            if row.spec.weighting.controls:
                weights[row] = curves.weight_curves(trainings, row, rounds)
    if means:
        caption = (
            "Scores by round, averaged over the targets. Bands are ± one sample SD over seeds, where there"
            " are several."
        )
        if (selecting := METRICS[table.spec.settings.metric]) is not ACCURACY:
            caption += f" Source validation is in {selecting.words}."
        lines = RecipeLines(_draw_mean, "Round", _measures(frame := pd.concat(means.values())), "measure")
        yield from lines.plots(f"{stem}-rounds", frame, caption, table, list(means))
    if complete := [row for row in table.federated if len(table.scores(row))]:
        yield _traffic_plot(stem, table, complete)
    drawn: Counter[str] = Counter()
    for row, frame in weights.items():
        drawn[name := file_stem(row.spec.weighting.name)] += 1
        caption = (
            f"{row.title}: a client's weight, and its gap (the merged model's validation loss minus its own"
            " model's). Means over the seeds and over each source domain's participants."
        )
        yield make_plot(
            f"{stem}-{name}-{drawn[name]}", partial(_draw_weights, table), frame, caption, table, [row]
        )
    if comparisons:
        yield _gains_plot(stem, table, comparisons)
    if logged:
        yield from logged_plots(stem, table, logged)


def unfinished_plots(table: Results) -> Iterator[Plot]:
    caption = "UNFINISHED runs: scores in the rounds played so far, with a line for each run."
    frame = pd.concat(curves.run_curves(*each) for each in table.unfinished.items())
    name, rows, warning = f"{table.name}-unfinished", list(table.unfinished), "UNFINISHED runs"
    if len(rows) <= MOST_LINES:
        yield make_plot(name, partial(_draw_unfinished, table), frame, caption, table, rows, warning)
    else:
        lines = RecipeLines(_draw_runs, "Round", _measures(frame), "measure")
        yield from lines.plots(name, frame, caption, table, rows, warning)


def _traffic_plot(stem: str, table: Results, rows: Sequence[Row]) -> Plot:
    caption = (
        f"{table.metric.title}, averaged over the targets, against traffic. Bars are ± one sample SD over"
        " seeds, where there are several."
    )
    # One axis can't hold both ways of counting.
    if frozen_counted := not any(table.costs(row, False) for row in rows):
        caption += f" {notes.FROZEN_COUNTED}"
    elif any(table.costs(row, True) for row in rows):
        caption += " Runs that counted their frozen layers as traffic are left out."
    sent = {
        row: fmean(c.bytes_sent for c in costs) for row in rows if (costs := table.costs(row, frozen_counted))
    }
    draw = partial(_draw_traffic if len(sent) <= MOST_LINES else _list_traffic, table)
    caption = sentences(caption, _cut(len(sent)))
    return make_plot(f"{stem}-bytes", draw, curves.traffic(table, sent), caption, table, list(sent))


def _gains_plot(stem: str, table: Results, comparisons: Sequence[Comparison]) -> Plot:
    pairs = [(each.row, each.base) for each in comparisons]
    unlike = notes.precision_notes(table, pairs)
    caption = (
        "Paired gains with 95% Student's t intervals. An open circle has too few distinct pairs for an"
        " interval."
    )
    return make_plot(
        f"{stem}-gains",
        _draw_gains,
        curves.gains(comparisons),
        sentences(caption, _cut(len(pairs)), *unlike),
        table,
        [row for pair in pairs for row in pair],
        "Some pairs differ in precision" if unlike else "",
    )


def _cut(count: int) -> str:
    return f"The first {_MOST_LISTED} are drawn, and the plot's CSV has all." if count > _MOST_LISTED else ""


def _measures(frame: pd.DataFrame) -> dict[str, str]:
    return {measure: title for measure, title in MEASURE_TITLES.items() if (frame.measure == measure).any()}


def _draw_mean(axis: Axes, curve: pd.DataFrame, style: Style) -> None:
    rounds, mean, sd = (curve[column].to_numpy() for column in ("round", "mean", "sd"))
    axis.plot(rounds, mean, markevery=max(1, len(mean) // 5), **style)
    if style["marker"] and curve.sd.notna().any():
        axis.fill_between(rounds, mean - sd, mean + sd, color=style["color"], alpha=0.12, lw=0)


def _draw_runs(axis: Axes, runs: pd.DataFrame, style: Style) -> None:
    for _, curve in runs.groupby(["target", "seed"], observed=True):
        axis.plot(curve["round"], curve.accuracy, markevery=max(1, len(curve) // 5), **style)


def _draw_unfinished(table: Results, frame: pd.DataFrame) -> Figure:
    measures, looks = _measures(frame), styles(frame)
    figure, panels = panels_by_target(table, frame.target, list(measures.values()))
    shown = frame[frame.target.isin(panels)].groupby(["target", "measure", "recipe"], observed=True)
    for (target, measure, recipe), runs in shown:
        _draw_runs(panels[target][list(measures).index(measure)], runs, looks[recipe])
    add_legend(figure, [look["label"] for look in looks.values()])
    return figure


def _traffic_unit(frame: pd.DataFrame) -> tuple[float, str]:
    return (1e9, "GB") if frame.bytes.max() >= 1e9 else (1e6, "MB")


def _draw_traffic(table: Results, frame: pd.DataFrame) -> Figure:
    figure, looks, (unit, unit_name) = new_figure(2.0), styles(frame), _traffic_unit(frame)
    axis = figure.subplots()
    for point in frame.itertuples():
        look, sent = looks[point.recipe], point.bytes / unit
        if pd.notna(point.sd):
            axis.errorbar(sent, point.mean, point.sd, color=look["color"], lw=0.6, capsize=2, alpha=0.6)
        look.update(linestyle="", markersize=5)
        axis.plot(sent, point.mean, **look)
    axis.set(
        xlabel=f"Sent up and down in one run ({unit_name})",
        ylabel=wrapped(f"Target {table.metric.words} (%)", 24),
        xlim=(0, 1.1 * frame.bytes.max() / unit or None),
    )
    add_legend(figure, [look["label"] for look in looks.values()])
    return figure


def _listing(names: Sequence[str], gap: float, panels: int) -> tuple[Figure, np.ndarray]:
    """Make a figure whose panels share these names down their side. Return it with the names' places."""
    heights = np.array([1 + gap + name.count("\n") for name in names])  # In lines of text.
    places, figure = heights.cumsum() - heights / 2, new_figure(0.55 + 0.125 * max(4, heights.sum()))
    axis = figure.subplots(1, panels, sharey=True, squeeze=False)[0, 0]
    axis.set_yticks(places, names, linespacing=1)
    axis.set_ylim(heights.sum(), 0)
    return figure, places


def _list_traffic(table: Results, frame: pd.DataFrame) -> Figure:
    """With many recipes, give each a line that has its score beside its traffic."""
    frame, (unit, unit_name) = frame[:_MOST_LISTED], _traffic_unit(frame)
    figure, places = _listing([wrapped(label, 22) for label in labels(frame).values()], 0.3, 2)
    scores, sent = figure.axes
    scores.errorbar(frame["mean"], places, xerr=frame.sd, fmt="o", color=COLOURS[0], lw=0.7)
    scores.grid(axis="y", color="#EEEEEE")
    scores.set_xlabel(wrapped(f"Target {table.metric.words} (%)", 14))
    sent.barh(places, frame.bytes / unit, color=COLOURS[5])
    sent.set_xlabel(f"Sent in one\nrun ({unit_name})")
    for axis in figure.axes:
        axis.locator_params(axis="x", nbins=3)
    return figure


def _draw_weights(table: Results, frame: pd.DataFrame) -> Figure:
    figure, panels = panels_by_target(table, frame.target, ("Weight", "Gap in loss"))
    frame, holders, title = (
        frame[frame.target.isin(panels)],
        list(frame.domain.cat.categories),
        "source domains",
    )
    if (count := frame.domain.nunique()) > len(COLOURS):
        moves = frame.groupby("domain", observed=True).weight.agg(np.ptp)
        holders = list(moves.nlargest(len(COLOURS)).index)
        title = f"the {len(holders)} of {count} whose weights move most"
    for (target, domain), curve in frame[frame.domain.isin(holders)].groupby(
        ["target", "domain"], observed=True
    ):
        place = holders.index(domain)
        style = {
            "label": domain,
            "color": COLOURS[place % len(COLOURS)],
            "linestyle": LINES[place % len(LINES)],
        }
        for axis, column in zip(panels[target], ("weight", "gap"), strict=True):
            points = curve.dropna(subset=column)
            axis.plot(points["round"], points[column], marker="." if len(points) == 1 else "", **style)
    add_legend(figure, holders, f"{frame.title.iloc[0]}: {title}")
    return figure


def _draw_gains(frame: pd.DataFrame) -> Figure:
    frame = frame[:_MOST_LISTED]
    one_base = frame.over.nunique() == 1
    names = [
        wrapped(gain.title, 24) + ("" if one_base else f"\n{wrapped(f'over {gain.over_title}', 24)}")
        for gain in frame.itertuples()
    ]
    figure, places = _listing(names, 0.7, 1)
    (axis,) = figure.axes
    axis.axvline(0, color="#888888", lw=0.7)
    for place, gain in zip(places, frame.itertuples(), strict=True):
        if has_interval := pd.notna(gain.low):
            axis.plot([gain.low, gain.high], [place, place], color=COLOURS[0], marker="|")
        axis.plot(gain.gain, place, "o", color=COLOURS[0], fillstyle="full" if has_interval else "none")
    bars = "95% interval" if frame.low.notna().any() else "no interval"
    over = f" over {frame.over_title.iloc[0]}" if one_base else ""
    axis.set_xlabel(f"{wrapped(f'Gain{over} (points),', 26)}\n{bars}")
    axis.locator_params(axis="x", nbins=5)
    return figure
