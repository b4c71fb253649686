"""Plots with a line for each recipe: in one panel while they are few, and else as small multiples."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from feddg_bench.reporting.plots.figure import (
    COLOURS,
    LINES,
    Plot,
    add_legend,
    make_plot,
    new_figure,
    wrapped,
)
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.system.files import file_stem

MOST_LINES = 6
"""More than this in one panel can't be told apart."""
_COLUMNS, _MOST_PANELS = 3, 21
_MARKERS = "osD^vP"
_ALONE = "As named"

Style = dict[str, Any]


def labels(frame: pd.DataFrame) -> dict[str, str]:
    """Each recipe's title, or the recipe itself where two have one title."""
    recipes = frame.drop_duplicates("recipe")
    shown = recipes.title.where(~recipes.title.duplicated(keep=False), recipes.recipe)
    return dict(zip(recipes.recipe, shown, strict=True))


def styles(frame: pd.DataFrame) -> dict[str, Style]:
    """A look for each of a few recipes. They differ in colour and marker, and weightings in their dashes."""
    recipes, named = frame.drop_duplicates("recipe"), labels(frame)
    dashes = pd.factorize(recipes.weighting)[0] if "weighting" in recipes else range(len(recipes))
    return {
        recipe: _style(named[recipe], place, dash)
        for place, (recipe, dash) in enumerate(zip(recipes.recipe, dashes, strict=True))
    }


def _style(label: str, place: int, dash: int) -> Style:
    return {"label": label, "color": COLOURS[place], "marker": _MARKERS[place], "linestyle": LINES[dash]}


def whole_numbers(axis: Axes, most: int = 5) -> None:
    axis.xaxis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1))


@dataclass(frozen=True)
class RecipeLines:
    """How to draw a frame that has the columns recipe and title."""

    draw: Callable[[Axes, pd.DataFrame, Style], None]
    """Draws one recipe's part of the frame."""
    x_title: str
    y_titles: Mapping[str, str]
    """By the values of the column `by`. Each gets a panel, or with many recipes a plot."""
    by: str | None = None
    set_ticks: Callable[[Axes, int], None] = whole_numbers
    """Is given about how many ticks fit."""

    def plots(
        self,
        name: str,
        frame: pd.DataFrame,
        caption: str,
        table: Results,
        rows: Sequence[Row],
        warning: str = "",
    ) -> Iterator[Plot]:
        if frame.recipe.nunique() <= MOST_LINES:
            yield make_plot(name, self._together, frame, caption, table, rows, warning)
            return
        caption += " Each panel has one method, and the first recipe is grey in the others."
        if len(_panels(frame)) > _MOST_PANELS:
            caption += f" The first {_MOST_PANELS} are drawn, and the plot's CSV has all."
        for place, (value, title) in enumerate(self.y_titles.items()):
            own = f"{name}-{file_stem(value) or place}" if place else name
            part = self._part(frame, value)
            # The first plot's twin holds the whole frame, as it does with few recipes.
            yield make_plot(
                own,
                lambda _, part=part, title=title: self._multiples(part, title),  # type: ignore[misc]
                part if place else frame,
                caption,
                table,
                rows,
                warning,
            )

    def _part(self, frame: pd.DataFrame, value: str) -> pd.DataFrame:
        return frame[frame[self.by] == value] if self.by else frame

    def _together(self, frame: pd.DataFrame) -> Figure:
        count, looks = len(self.y_titles), styles(frame)
        figure = new_figure(0.45 + count * (1.45 if count < 3 else 1.1))
        axes = figure.subplots(count, sharex=True, squeeze=False)[:, 0]
        for axis, (value, title) in zip(axes, self.y_titles.items(), strict=True):
            for recipe, curve in self._part(frame, value).groupby("recipe", sort=False):
                self.draw(axis, curve, looks[recipe])
            axis.set_ylabel(wrapped(title, 18 if count > 2 else 24))
        axes[-1].set_xlabel(wrapped(self.x_title, 44))
        self.set_ticks(axes[-1], 6)
        add_legend(figure, [look["label"] for look in looks.values()])
        return figure

    def _multiples(self, frame: pd.DataFrame, y_title: str) -> Figure:
        panels = dict(list(_panels(frame).items())[:_MOST_PANELS])
        curves = dict(list(frame.groupby("recipe", sort=False)))
        variants = list(dict.fromkeys(variant for panel in panels.values() for variant in panel))
        titles, lines = [wrapped(title, 17) for title in panels], math.ceil(len(panels) / _COLUMNS)
        extra = sum(
            max(t.count("\n") for t in titles[at : at + _COLUMNS]) for at in range(0, len(titles), _COLUMNS)
        )
        figure = new_figure(0.55 + 0.92 * lines + 0.11 * extra)
        grid = figure.subplots(lines, _COLUMNS, sharex=True, sharey=True, squeeze=False)
        first, first_label = next(iter(labels(frame).items()))
        grey = {"label": f"{first_label}, for scale", "color": "#BBBBBB", "marker": "", "linestyle": "-"}
        for axis, title, panel in zip(grid.flat, titles, panels.values(), strict=False):
            axis.set_title(title, fontsize=8, pad=2)
            if first not in panel.values():
                self.draw(axis, curves[first], grey)
            for variant, recipe in panel.items():
                place = variants.index(variant)
                self.draw(
                    axis, curves[recipe], _style(variant, place, place) | {"markersize": 2, "linewidth": 0.9}
                )
        for place in range(len(panels), grid.size):
            grid.flat[place].set_visible(False)
            grid.flat[max(0, place - _COLUMNS)].tick_params(labelbottom=True)
        self.set_ticks(grid[0, 0], 3)
        grid[0, 0].yaxis.set_major_locator(MaxNLocator(3))
        grid[lines // 2, 0].set_ylabel(wrapped(y_title, 16 * lines))
        grid[-1, int(len(panels) % _COLUMNS != 1)].set_xlabel(wrapped(self.x_title, 20))
        add_legend(figure, [*(variants if len(variants) > 1 else []), grey["label"]])
        return figure


def _panels(frame: pd.DataFrame) -> dict[str, dict[str, str]]:
    """Each panel's title, with its recipes by what their titles add to it: `A + GA` joins `A`."""
    named, variants = labels(frame), {_ALONE}
    panels: dict[str, dict[str, str]] = {}
    for recipe, label in named.items():
        base, _, added = label.partition(" + ")
        variant = f"+ {added}"
        if added and base in named.values() and len(variants | {variant}) <= MOST_LINES:
            variants.add(variant)
        else:
            base, variant = label, _ALONE
        panels.setdefault(base, {})[variant] = recipe
    return panels
