"""The leaderboard's one plot: each row's mean score, and its gain with both verdicts."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.plots.figure import Plot, add_legend, listing
from feddg_bench.reporting.plots.gains import LOOKS, draw_gains
from feddg_bench.reporting.suites.board import Board
from feddg_bench.reporting.tables.leaderboard import base_text, gain_text
from feddg_bench.results import curves

_PAGE_WIDTH = 6.875


def leaderboard_plot(board: Board) -> Plot:
    entries = [entry for entry in board.entries if entry.scores is not None]
    lines = [
        {
            "title": entry.row.title,
            "kind": "reference" if entry.row.is_reference else "stage" if entry.row.stage else "ranked",
            "added": board.is_added(entry),
            "rank": board.ranks.get(entry),
            "score": entry.by_domain.to_numpy().mean(),
        }
        for entry in entries
    ]
    gains = curves.gains(list(board.gains.values())).drop(columns=["dataset", "title"])
    gains.index = pd.Index([entries.index(entry) for entry in board.gains])
    first = board.tracks[0].results
    caption = captions.sentences(
        captions.lead(first),
        f"The rows of {board.suite.name} in the order of their mean ranks. The band is the margin.",
        base_text(board),
        gain_text(board),
        *notes.caveats(entry.row for entry in entries),
    )
    measure = "\n".join(
        filter(None, [f"Target {first.metric.words} (%)", captions.unfair_rule_mark(first.rule)])
    )
    return Plot(
        board.suite.name, partial(_draw, board.margin, measure), pd.DataFrame(lines).join(gains), caption
    )


def _draw(margin: float, measure: str, frame: pd.DataFrame) -> Figure:
    figure, places = listing([" ".join(title.split()) for title in frame.title], 0.15, 3)
    figure.set_size_inches(_PAGE_WIDTH, figure.get_figheight() + 0.3)
    scores, *panels = figure.axes
    scores.plot(frame.score, places, "o", color="black")
    scores.set_title("Mean over\nthe domains", fontsize=8)
    scores.set_xlabel(measure)
    scores.grid(axis="y", color="#EEEEEE", lw=0.5)
    for label, is_added in zip(scores.get_yticklabels(), frame.added, strict=True):
        label.set_fontweight("bold" if is_added else "normal")

    has_gain = frame.verdict.notna().to_numpy()
    draw_gains(panels, places[has_gain], frame[has_gain], margin)
    bases = panels[-1].secondary_yaxis("right")
    bases.set_ticks(places[has_gain], [f"over {title}" for title in frame.over_title[has_gain]])
    bases.tick_params(length=0, labelsize=7, labelcolor="#555555")
    bases.spines["right"].set_visible(False)
    for axis in panels:
        axis.tick_params(left=False)
    for place in frame.index[frame.kind != frame.kind.shift()][1:]:
        for axis in figure.axes:
            axis.axhline((places[place - 1] + places[place]) / 2, color="#888888", lw=0.5)
    add_legend(figure, LOOKS, "With corrected 95% intervals", columns=4)
    return figure
