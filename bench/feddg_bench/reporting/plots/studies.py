"""Plots of searches, of ablations, and of what clients logged."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from feddg_bench.config.values import as_text
from feddg_bench.reporting.plots.figure import Plot
from feddg_bench.reporting.plots.recipes import RecipeLines, Style
from feddg_bench.results.grid import Point
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.trials import expected_best
from feddg_bench.system.files import file_stem

_MOST_LOGGED = 6


def _draw_line(x: str, y: str, axis: Axes, curve: pd.DataFrame, style: Style) -> None:
    axis.plot(curve[x], curve[y], markevery=max(1, len(curve) // 5), **style)


def budget_plots(stem: str, table: Results) -> Iterator[Plot]:
    """Draw the expected best validation score against the number of trials."""
    trainings, lines, rows = table.trainings, [], []
    for row in trainings.rows:
        if not row.like and trainings.of(row).trial.notna().all():
            searches = trainings.searches(row).values()
            best = [expected_best([trial.validation or 0 for trial in trials]) for trials in searches]
            means = map(fmean, zip(*best, strict=True))
            lines += [(row.label, row.title, k, mean) for k, mean in enumerate(means, 1)]
            rows.append(row)
    caption = (
        "The expected best validation score among a random k of the trials, averaged over targets and seeds."
        " A trial that diverged scores 0."
    )
    frame = pd.DataFrame(lines, columns=["recipe", "title", "trials", "expected_best"])
    if rows:
        draw = partial(_draw_line, "trials", "expected_best")
        drawing = RecipeLines(draw, "Trials", {"": "Expected best validation (%)"})
        yield from drawing.plots(f"{stem}-trials", frame, caption, table, rows)


def logged_plots(stem: str, table: Results, logged: Mapping[Row, pd.DataFrame]) -> Iterator[Plot]:
    """Draw the training loss by round, and each number that a hook logged."""
    frame = pd.concat(logged.values())
    names = sorted(frame.name.unique(), key=lambda name: (name != "train_loss", name))
    caption = (
        "What clients logged in training, as means over their steps, the participants, targets and seeds."
    )
    if len(names) > _MOST_LOGGED:
        caption += f" The first {_MOST_LOGGED} numbers are drawn, and the plot's CSV has all."
    titles = {name: "Training loss" if name == "train_loss" else name for name in names[:_MOST_LOGGED]}
    if titles:
        drawing = RecipeLines(partial(_draw_line, "round", "mean"), "Round", titles, "name")
        yield from drawing.plots(f"{stem}-logged", frame, caption, table, list(logged))


def sensitivity_plots(results: Results, points: Sequence[Point]) -> Iterator[Plot]:
    """For each varied setting, draw the average target score against its value."""
    for name in points[0].row.varied:
        if not (having := [point for point in points if point.score and name in point.values]):
            continue
        columns = ["recipe", "title", "value", "mean", "low", "high"]
        frame = pd.DataFrame([_sensitivity_line(point, name) for point in having], columns=columns)
        frame = frame.astype({"low": float, "high": float})
        measure = f"Target {results.metric.words}"
        caption = (
            f"{measure}, averaged over the targets, against {name}. Bars are 95% Student's t intervals"
            " over seeds, where those differ."
        )
        scale = _Scale(list(frame.value.unique()))
        drawing = RecipeLines(scale.draw, name, {"": f"{measure} (%)"}, set_ticks=scale.set_ticks)
        rows = [point.row for point in having]
        yield from drawing.plots(f"{results.name}-vary-{file_stem(name)}", frame, caption, results, rows)


def _sensitivity_line(point: Point, name: str) -> tuple[object, ...]:
    assert point.score
    others = ", ".join(f"{key}={as_text(value)}" for key, value in point.values.items() if key != name)
    recipe = f"{point.recipe} ({others})" if others else point.recipe
    return (
        recipe,
        recipe,
        as_text(point.values[name]),
        point.score.mean,
        *(point.score.interval() or (None, None)),
    )


class _Scale:
    """An axis for a setting's values. Numbers stand at their values, unless one would hide the others."""

    def __init__(self, values: Sequence[str]) -> None:
        numbers = pd.to_numeric(pd.Series(values), errors="coerce")
        self._numeric = bool(numbers.notna().all())
        positive = numbers[numbers > 0]
        wide = self._numeric and positive.min() <= positive.max() / 20
        self._logarithmic = wide and len(positive) == len(numbers)
        if not self._numeric:
            numbers = pd.Series(range(len(values)))
        elif wide and not self._logarithmic:
            numbers = numbers.rank()  # A logarithmic axis has no zero.
        self._places = dict(sorted(zip(values, numbers, strict=True), key=lambda pair: pair[1]))

    def draw(self, axis: Axes, curve: pd.DataFrame, style: Style) -> None:
        curve = curve.assign(x=curve.value.map(self._places)).sort_values("x")
        style = style if self._numeric else {**style, "linestyle": ""}
        axis.plot(curve.x, curve["mean"], **style)
        reach = (curve.high - curve["mean"]).to_numpy()
        axis.errorbar(
            curve.x, curve["mean"], reach, fmt="none", color=style["color"], lw=0.6, capsize=2, alpha=0.6
        )

    def set_ticks(self, axis: Axes, most: int) -> None:
        if self._logarithmic:
            axis.set_xscale("log")
            axis.xaxis.set_minor_locator(NullLocator())
        shown = list(self._places.items())[:: -(-len(self._places) // most) if self._numeric else 1]
        axis.set_xticks([place for _, place in shown], [value for value, _ in shown])
        if sum(len(value) + 1 for value, _ in shown) > 6 * most:
            for each in axis.figure.axes:
                each.tick_params(axis="x", labelrotation=90)
