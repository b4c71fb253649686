"""What all plots share: their size and style, their legends, and their files."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from feddg_bench.reporting import captions
from feddg_bench.reporting.notes import caveats
from feddg_bench.reporting.plots.fonts import families_for, undrawable_texts
from feddg_bench.reporting.tables.render import csv_text
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.system.files import file_digest, json_digest

WIDTH = 3.25
"""In inches: a column of a CVPR paper."""
MOST_TARGETS = 8
"""A plot with a panel for each target shows this many. Its CSV twin has them all."""
MOST_LISTED = 40
"""A plot that lists recipes down its side shows this many."""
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
class Picture:
    png: bytes
    pdf: bytes
    undrawable: frozenset[str] = frozenset()
    """Its texts that have characters which no installed font has."""


@dataclass(frozen=True)
class Plot:
    """A figure, which is drawn only when its picture is asked for.

    It has no title. Its caption goes into its files' metadata, and its frame into a CSV file beside them.
    """

    name: str
    draw: Callable[[pd.DataFrame], Figure]
    frame: pd.DataFrame
    caption: str

    @cached_property
    def csv(self) -> str:
        lines = self.frame.astype(object).where(self.frame.notna(), None).itertuples(index=False)
        return csv_text([self.frame.columns, *lines])

    def picture(self, png_file: Path | None = None) -> Picture:
        """Draw it, unless this file and the PDF beside it show just this already."""
        stamp = f"feddg-bench {json_digest([self.name, self.csv, self.caption, _drawing_code()])[:16]}"
        files = [png_file, png_file.with_suffix(".pdf")] if png_file else []
        contents = [file.read_bytes() for file in files if file.is_file()]
        if len(contents) == 2 and all(stamp.encode() in content for content in contents):
            return Picture(*contents)  # type: ignore[arg-type]
        # Every name in a figure comes from its frame or its caption.
        texts, png, pdf = self.csv + self.caption, io.BytesIO(), io.BytesIO()
        style: dict[Any, Any] = _STYLE | {"font.family": families_for(texts)}
        with matplotlib.rc_context(style), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The report says so once, by name.
            figure = self.draw(self.frame)
            # Laid out once here. A figure that kept a layout engine would be drawn twice for each file.
            ConstrainedLayoutEngine().execute(figure)
            figure.set_layout_engine(None)
            if undrawable := undrawable_texts(figure, texts):
                stamp = ""  # So that it is drawn again once there is a font.
            figure.savefig(png, format="png", metadata={"Description": self.caption, "Comment": stamp})
            figure.savefig(
                pdf, format="pdf", metadata={"CreationDate": None, "Subject": self.caption, "Keywords": stamp}
            )
        return Picture(png.getvalue(), pdf.getvalue(), undrawable)


@cache
def _drawing_code() -> list[str]:
    return [matplotlib.__version__, *map(file_digest, sorted(Path(__file__).parent.glob("*.py")))]


def make_plot(
    name: str,
    draw: Callable[[pd.DataFrame], Figure],
    frame: pd.DataFrame,
    caption: str,
    table: Results,
    rows: Sequence[Row],
    warning: str = "",
) -> Plot:
    """Make a plot of some of a table's rows. What a reader must not miss stands under its axis."""

    def marked(frame: pd.DataFrame) -> Figure:
        figure = draw(frame)
        axes = [axis for axis in figure.axes if axis.get_xlabel()]
        for mark in filter(None, [captions.unfair_rule_mark(table.rule), warning]):
            axes[0].set_xlabel(f"{axes[0].get_xlabel()}\n{wrapped(mark, 30)}")
        further_lines = max(axis.get_xlabel().count("\n") for axis in figure.axes)
        figure.set_figheight(figure.get_figheight() + 0.14 * further_lines)
        return figure

    place = f"{captions.data_title(table.data)}. {captions.protocol_text(table)}"
    return Plot(name, marked, frame, captions.sentences(captions.lead(table), caption, place, *caveats(rows)))


def new_figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), dpi=200, layout="constrained")


def wrapped(text: str, width: int = 30) -> str:
    return textwrap.fill(text, width)


def listing(names: Sequence[str], gap: float, panels: int) -> tuple[Figure, np.ndarray]:
    """Make a figure whose panels share these names down their side. Return it with the names' places."""
    heights = np.array([1 + gap + name.count("\n") for name in names])  # In lines of text.
    places, figure = heights.cumsum() - heights / 2, new_figure(0.55 + 0.125 * max(4, heights.sum()))
    axis = figure.subplots(1, panels, sharey=True, squeeze=False)[0, 0]
    axis.set_yticks(places, names, linespacing=1)
    axis.set_ylim(heights.sum(), 0)
    return figure, places


def cut_text(listed: int) -> str:
    return f"The first {MOST_LISTED} are drawn, and the plot's CSV has all." if listed > MOST_LISTED else ""


def panels_by_target(
    table: Results, targets: Iterable[str], titles: Sequence[str]
) -> tuple[Figure, dict[str, Sequence[Axes]]]:
    """Make a figure over the rounds with a line of panels for each target, and a column for each title."""
    present = set(targets)
    shown = [target for target in table.targets if target in present][:MOST_TARGETS]
    figure = new_figure(0.65 + 0.9 * len(shown))
    grid = figure.subplots(len(shown), len(titles), sharex=True, squeeze=False)
    for axis in grid.flat:
        axis.yaxis.set_major_locator(MaxNLocator(3))
    for axes, target in zip(grid, shown, strict=True):
        axes[0].set_ylabel(wrapped(f"Target {table.letter(target)}", 14))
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
    texts, title = [wrapped(label, 46) for label in shown], wrapped(title, 46)
    figure.legend(
        [lines[label] for label in shown],
        texts,
        title=title or None,
        loc="outside lower center",
        ncols=columns,
        columnspacing=1,
        handlelength=2.6,
    )
    height = sum(len(text.splitlines()) for text in texts) / columns + len(title.splitlines())
    figure.set_figheight(figure.get_figheight() + 0.16 * height)
