"""The table of a grid of settings."""

from collections.abc import Sequence

from feddg_bench.config.values import as_text
from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.tables.scores import average_heading, score_cell
from feddg_bench.reporting.tables.table import Hint, Table, cells
from feddg_bench.results.grid import Point
from feddg_bench.results.results import Results


def grid_table(results: Results, points: Sequence[Point]) -> Table:
    varied, body = points[0].row.varied, []
    for row, recipe, values, score in points:
        interval = score and score.interval()
        body.append([
            *cells(recipe, *(as_text(values[name]) if name in values else "" for name in varied)),
            score_cell(results, row),
            *cells(f"[{interval[0]:.2f}, {interval[1]:.2f}]" if interval else "–"),
            score_cell(results, row, measure="source_val"),
        ])  # fmt: skip
    return Table(
        f"{results.name}-vary",
        f"{results.metric.title} (%) on the held-out domains of {captions.data_title(results.data)}, by"
        f" {' and '.join(varied)}. {captions.seeds_text(results)} {captions.selection_text(results)}"
        f" {captions.protocol_text(results)}",
        ["Method", *varied, average_heading(results), "95% interval", "Source val"],
        body,
        "l".ljust(4 + len(varied), "r"),
        rules={place for place in range(1, len(points)) if points[place].recipe != points[place - 1].recipe},
        notes=[
            *notes.row_notes(results),
            Hint("Choosing a value from this table would tune on the target. `bench tune` chooses fairly."),
        ],
    )
