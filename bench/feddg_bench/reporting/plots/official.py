"""Our curves over those of the official runs, for the rounds that we have run."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from feddg_bench.reporting.plots.figure import (
    COLOURS,
    MEASURE_TITLES,
    Plot,
    add_legend,
    make_plot,
    panels_by_target,
)
from feddg_bench.reporting.suites.layout import twin_heading
from feddg_bench.reporting.suites.official import CAUTION, counterparts, official_runs
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.results.results import Results
from feddg_bench.system.files import file_stem

_COLUMNS = ["line", "source", "target", "seed", "state", "round", "measure", "accuracy"]
_OURS, _THEIRS = "here", "official"


def official_plots(suite: Suite, panels: Sequence[Panel], with_unfinished: bool) -> Iterator[Plot]:
    """Draw a plot for each method that has official runs and some rounds of ours."""
    for pair, names in counterparts(suite, panels):
        headings = [pair.title, f"{pair.title} {twin_heading(suite, panels)}"][: len(names)]
        rounds: list[dict[str, object]] = []
        for heading, row, name in zip(headings, pair.rows, names, strict=True):
            if row:
                ours = pair.block.history(row).drop_duplicates(["run", "round"])
                ours = ours if with_unfinished else ours[ours.state == "done"]
                rounds += [each | {"line": heading} for each in _with_official_rounds(ours, name)]
        if rounds:
            frame = pd.DataFrame(rounds).melt(_COLUMNS[:-2], list(MEASURE_TITLES), "measure", "accuracy")
            yield make_plot(
                f"{suite.name}-curves-{file_stem(names[0])}",
                partial(_draw, pair.block, headings),
                frame.dropna(subset="accuracy").astype({"seed": "Int64"}),
                f"{pair.title}: a line for each of our seeds, over the official run's. {CAUTION}",
                pair.block,
                list(filter(None, pair.rows)),
                "UNFINISHED runs" if (frame.state == "unfinished").any() else "",
            )


def _with_official_rounds(ours: pd.DataFrame, recipe: str) -> Iterator[dict[str, object]]:
    for played in ours.to_dict("records"):
        yield played | {"source": _OURS, "state": "done" if played["state"] == "done" else "unfinished"}
    for target, last in ours.groupby("target", observed=True)["round"].max().items():
        for number, played in enumerate(official_runs()[recipe, target][: last + 1]):
            scores = {measure: getattr(played, measure) for measure in MEASURE_TITLES}
            yield scores | {
                "source": _THEIRS,
                "target": target,
                "seed": None,
                "state": "done",
                "round": number,
            }


def _draw(table: Results, headings: Sequence[str], frame: pd.DataFrame) -> Figure:
    figure, panels = panels_by_target(table, frame.target, list(MEASURE_TITLES.values()))
    for (line, source, target, measure, _), curve in frame.groupby(
        ["line", "source", "target", "measure", "seed"], dropna=False
    ):
        ours = source == _OURS
        marker = "o" if ours else "x"
        panels[target][list(MEASURE_TITLES).index(measure)].plot(
            curve["round"],
            curve.accuracy,
            label=f"{line}, {source}",
            color=COLOURS[headings.index(line)],
            linestyle="-" if ours else ":",
            linewidth=0.8,
            marker=marker if len(curve) <= 10 else "",
            zorder=2 + ours,
        )
    order = [f"{line}, {source}" for line in headings for source in (_OURS, _THEIRS)]
    add_legend(figure, order, "Official runs are single and unseeded")
    return figure
