"""What all plots share: their size and style, their legends, and their files."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from feddg_bench.analysis.results import Group, Row
from feddg_bench.reporting import captions
from feddg_bench.reporting.plots.fonts import families_for, undrawable_texts
from feddg_bench.reporting.tables.render import csv_text

WIDTH = 3.25
"""In inches: a column of a CVPR paper."""
MOST_TARGETS = 8
"""A plot with a panel for each target shows this many. Its CSV twin has them all."""
# Okabe and Ito's palette, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)))
MEASURE_TITLES = {"source_val": "Source validation (%)", "target_accuracy": "Target accuracy (%)"}
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("font.size", "axes.titlesize", "axes.labelsize"), 9),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize", "legend.title_fontsize"), 8),
    "axes.formatter.useoffset": False,  # A narrow range would show 94.85 as 0.00.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
}


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    png: bytes
    pdf: bytes
    csv: str
    """The frame that it was drawn from."""
    undrawable: frozenset[str] = frozenset()
    """Its texts that have characters which no installed font has."""


def make_plot(
    name: str,
    draw: Callable[[pd.DataFrame], Figure],
    frame: pd.DataFrame,
    caption: str,
    group: Group,
    rows: Sequence[Row],
    warning: str = "",
) -> Plot:
    """Draw a frame, and keep it as the plot's CSV twin.

    A figure has no title. Its caption, with the protocol, goes into its files' metadata. What a reader must
    not miss, such as `warning`, stands under its axis.
    """
    place = f"{captions.data_title(group.data)}. {captions.protocol_text(group)}"
    unfair = captions.unfair_rule_mark(group.rule)
    caption = " ".join([*[f"{unfair}."] * bool(unfair), caption, place, *captions.caveats(rows)])

    def marked(frame: pd.DataFrame) -> Figure:
        figure = draw(frame)
        axes = [axis for axis in figure.axes if axis.get_xlabel()]
        for mark in filter(None, [unfair, warning]):
            axes[0].set_xlabel(f"{axes[0].get_xlabel()}\n{wrapped(mark, 30)}")
        figure.set_figheight(
            figure.get_figheight() + 0.14 * max(a.get_xlabel().count("\n") for a in figure.axes)
        )
        return figure

    return rendered(name, marked, frame, caption)


def rendered(name: str, draw: Callable[[pd.DataFrame], Figure], frame: pd.DataFrame, caption: str) -> Plot:
    """Draw a frame in the common style, as PNG and PDF."""
    lines = frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    twin, png, pdf = csv_text([frame.columns, *lines]), io.BytesIO(), io.BytesIO()
    # Every name in a figure comes from its frame or its caption.
    style: dict[Any, Any] = _STYLE | {"font.family": families_for(twin + caption)}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The report says so once, by name.
        figure = draw(frame)
        # Laid out once here. A figure that kept a layout engine would be drawn twice for each file.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(png, format="png", metadata={"Description": caption})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Subject": caption})
        undrawable = undrawable_texts(figure, twin + caption)
    return Plot(name, caption, png.getvalue(), pdf.getvalue(), twin, undrawable)


def new_figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), dpi=200, layout="constrained")


def wrapped(text: str, width: int = 30) -> str:
    return textwrap.fill(text, width)


def panels_by_target(
    group: Group, targets: Iterable[str], titles: Sequence[str]
) -> tuple[Figure, dict[str, Sequence[Axes]]]:
    """Make a figure over the rounds with a line of panels for each target, and a column for each title."""
    present = set(targets)
    shown = [target for target in group.targets if target in present][:MOST_TARGETS]
    figure = new_figure(0.65 + 0.9 * len(shown))
    grid = figure.subplots(len(shown), len(titles), sharex=True, squeeze=False)
    for axis in grid.flat:
        axis.yaxis.set_major_locator(MaxNLocator(3))
    for axes, target in zip(grid, shown, strict=True):
        axes[0].set_ylabel(wrapped(f"Target {group.letter(target)}", 14))
    for top, bottom, title in zip(grid[0], grid[-1], titles, strict=True):
        top.set_title(title, fontsize=8)
        bottom.set_xlabel("Round")
        bottom.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return figure, dict(zip(shown, grid, strict=True))


def add_legend(figure: Figure, order: Iterable[str], title: str = "", columns: int = 2) -> None:
    """Name the lines below the axes by their own labels, so that no name can slip to another line."""
    lines = {line.get_label(): line for axis in figure.axes for line in axis.lines}
    shown = [label for label in dict.fromkeys(order) if label in lines]
    columns = columns if max(map(len, shown), default=0) <= 20 else 1
    texts = [wrapped(label, 46) for label in shown]
    figure.legend(
        [lines[label] for label in shown],
        texts,
        title=wrapped(title, 46) or None,
        loc="outside lower center",
        ncols=columns,
        columnspacing=1,
        handlelength=2.6,
    )
    figure.set_figheight(
        figure.get_figheight() + 0.16 * (sum(1 + t.count("\n") for t in texts) / columns + bool(title))
    )
