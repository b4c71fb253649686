"""The plot of gains: both intervals of each, in the look of their verdicts."""

from collections.abc import Iterable, Sequence
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feddg_bench.reporting import notes
from feddg_bench.reporting.captions import sentences
from feddg_bench.reporting.plots.figure import (
    COLOURS,
    MOST_LISTED,
    Plot,
    add_legend,
    cut_text,
    listing,
    make_plot,
    wrapped,
)
from feddg_bench.reporting.tables.gains import control_notes, correction_text
from feddg_bench.results import curves
from feddg_bench.results.gains import Comparison
from feddg_bench.results.results import Results

LOOKS = {
    "better": (COLOURS[0], "^"),
    "worse": (COLOURS[1], "v"),
    "equivalent": (COLOURS[2], "s"),
    "undecided": ("#666666", "o"),
}
_PANELS = {
    "These\ndomains": ["gain", "low", "high", "verdict"],
    "A new\ndomain": ["pooled", "domain_low", "domain_high", "domain_verdict"],
}


def gains_plot(stem: str, table: Results, gains: Sequence[Comparison]) -> Plot:
    pairs = [(gain.row, gain.base) for gain in gains]
    unlike = notes.precision_notes(table, pairs)
    caption = sentences(
        "Paired gains, on these domains and on a new one. The band is the margin, and an open mark has no"
        " interval.",
        correction_text(gains),
        cut_text(len(pairs)),
        *control_notes(gains),
        *unlike,
    )
    return make_plot(
        f"{stem}-gains",
        partial(_draw, gains[0].here.margin),
        curves.gains(gains),
        caption,
        table,
        [row for pair in pairs for row in pair],
        "Some pairs differ in precision" if unlike else "",
    )


def _draw(margin: float, frame: pd.DataFrame) -> Figure:
    frame = frame[:MOST_LISTED]
    has_one_base = frame.over.nunique() == 1
    names = [
        wrapped(gain.title, 22) + ("" if has_one_base else f"\n{wrapped(f'over {gain.over_title}', 22)}")
        for gain in frame.itertuples()
    ]
    figure, places = listing(names, 0.7, len(_PANELS))
    draw_gains(figure.axes, places, frame, margin)
    figure.axes[1].tick_params(left=False)
    figure.set_figheight(figure.get_figheight() + 0.3)
    over = f"Over {frame.over_title.iloc[0]}, with" if has_one_base else "With"
    add_legend(figure, LOOKS, f"{over} corrected 95% intervals")
    return figure


def draw_gains(axes: Sequence[Axes], places: Iterable[float], frame: pd.DataFrame, margin: float) -> None:
    """Draw each line of a frame of gains at its place: on these domains, and on a new one."""
    for axis, (title, columns) in zip(axes, _PANELS.items(), strict=True):
        axis.axvspan(-margin, margin, color="#E8E8E8", lw=0)
        axis.axvline(0, color="#888888", lw=0.7)
        for place, (mean, low, high, verdict) in zip(places, frame[columns].to_numpy(), strict=True):
            colour, marker = LOOKS[verdict]
            if has_interval := pd.notna(low):
                axis.plot([low, high], [place, place], color=colour, marker="|")
            filling = "full" if has_interval else "none"
            axis.plot(mean, place, marker, color=colour, fillstyle=filling, label=verdict)
        axis.set_title(title, fontsize=8)
        axis.set_xlabel("Gain (points)")
        axis.locator_params(axis="x", nbins=3)
