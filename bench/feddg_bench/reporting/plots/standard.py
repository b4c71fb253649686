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
    MOST_LISTED,
    Plot,
    add_legend,
    cut_text,
    listing,
    make_plot,
    new_figure,
    panels_by_target,
    wrapped,
)
from feddg_bench.reporting.plots.gains import gains_plot
from feddg_bench.reporting.plots.recipes import MOST_LINES, RecipeLines, Style, labels, styles
from feddg_bench.reporting.plots.studies import logged_plots
from feddg_bench.results import curves
from feddg_bench.results.gains import Comparison
from feddg_bench.results.metrics import ACCURACY, METRICS
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.system.files import file_stem


def standard_plots(stem: str, table: Results, comparisons: Sequence[Comparison]) -> Iterator[Plot]:
    """Plot scores by round and against traffic, moving weights, the gains, and what was logged."""
    trainings, means, by_traffic, weights, logged = table.trainings, {}, {}, {}, {}
    for row in (row for row in trainings.rows if len(trainings.cells(row))):
        rounds = curves.finished_rounds(trainings, row)
        if any(summary.logged_names for summary in trainings.summaries(row)):
            logged[row] = curves.logged_curves(row, rounds)
        if len(trainings.scores(row)):
            means[row] = curves.mean_curves(trainings, row, rounds)
            if not row.is_reference and not trainings.costs(row, frozen_counted=True):
                by_traffic[row] = curves.against_traffic(means[row], rounds)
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
        if by_traffic:
            yield from _against_traffic(stem, table, by_traffic, caption)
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
        yield gains_plot(stem, table, comparisons)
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


def _against_traffic(
    stem: str, table: Results, by_row: dict[Row, pd.DataFrame], caption: str
) -> Iterator[Plot]:
    frame = pd.concat(by_row.values())
    unit, unit_name = _traffic_unit(frame)

    def draw(axis: Axes, curve: pd.DataFrame, style: Style) -> None:
        _draw_mean(axis, curve.assign(round=curve.bytes / unit), style)

    def set_ticks(axis: Axes, most: int) -> None:
        axis.locator_params(axis="x", nbins=most)

    lines = RecipeLines(draw, f"Sent so far ({unit_name})", _measures(frame), "measure", set_ticks)
    caption = caption.replace("by round", "against the bytes sent up and down by the end of each round")
    return lines.plots(f"{stem}-traffic", frame, caption, table, list(by_row))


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
    caption = sentences(caption, cut_text(len(sent)))
    return make_plot(f"{stem}-bytes", draw, curves.traffic(table, sent), caption, table, list(sent))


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


def _list_traffic(table: Results, frame: pd.DataFrame) -> Figure:
    """With many recipes, give each a line that has its score beside its traffic."""
    frame, (unit, unit_name) = frame[:MOST_LISTED], _traffic_unit(frame)
    figure, places = listing([wrapped(label, 22) for label in labels(frame).values()], 0.3, 2)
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
