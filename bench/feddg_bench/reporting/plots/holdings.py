"""Who holds what: each client's training images, by domain and by class."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from feddg_bench.reporting.plots.figure import Plot, new_figure

_COLUMNS = ("client", "domain", "class", "images")
_COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
    "#F0E442",
    "#882255",
    "#999933",
)
_MOST_NAMED_CLIENTS = 12
_LONGEST_NAME = 16


def holdings_plot(lines: Sequence[tuple[str, str, str, int]], caption: str) -> Plot:
    """Draw counts by client, domain and class as two panels of stacked bars."""
    return Plot("clients", _draw, pd.DataFrame(lines, columns=list(_COLUMNS)), caption)


def _draw(frame: pd.DataFrame) -> Figure:
    figure, clients = new_figure(4.4), frame.client.unique()
    axes = figure.subplots(2, sharex=True)
    for axis, column in zip(axes, ("domain", "class"), strict=True):
        _stack(
            axis, frame.groupby(["client", column]).images.sum().unstack(fill_value=0).loc[clients], column
        )
    if len(clients) <= _MOST_NAMED_CLIENTS:
        axes[1].set_xticks(range(len(clients)), [name[:_LONGEST_NAME] for name in clients], rotation=90)
    axes[1].set(xlabel="Client", xlim=(-0.5, len(clients) - 0.5))
    return figure


def _stack(axis: Axes, counts: pd.DataFrame, kind: str) -> None:
    """Stack the largest columns in colours, and the others together in grey."""
    largest = counts.sum().nlargest(len(_COLOURS)).index
    named = [name for name in counts.columns if name in largest]
    layers = [
        (name[:_LONGEST_NAME], counts[name], colour) for name, colour in zip(named, _COLOURS, strict=False)
    ]
    if others := len(counts.columns) - len(named):
        layers.append((f"{others} more", counts.drop(columns=named).sum(axis=1), "#BBBBBB"))
    edges, below, drawn = np.arange(len(counts) + 1) - 0.5, np.zeros(len(counts)), []
    for _, images, colour in layers:
        above = below + images.to_numpy()
        drawn.append(axis.stairs(above, edges, baseline=below, fill=True, color=colour, linewidth=0))
        below = above
    if len(counts) <= _MOST_NAMED_CLIENTS:
        axis.vlines(edges, 0, below.max(), color="white", linewidth=1.5)
    axis.set(ylabel="Training images", ylim=(0, 1.03 * below.max()))
    axis.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    labels = [label for label, _, _ in layers]
    axis.legend(
        drawn[::-1],
        labels[::-1],
        title=kind.capitalize(),
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize=7,
        labelspacing=0.2,
        handlelength=1,
    )
