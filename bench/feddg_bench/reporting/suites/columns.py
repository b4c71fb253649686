"""The further columns that a suite's `columns` asks for."""

from collections.abc import Callable
from statistics import fmean

from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.tables.scores import Style, mark_best, score_cell, worst_target_cell
from feddg_bench.reporting.tables.table import Cell, size_text
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row

Column = tuple[str, list[Cell]]
"""A heading, and a cell for each of the suite's lines."""


def _traffic(table: Results, row: Row, style: Style) -> Cell:
    costs = table.costs(row, frozen_counted=False)
    is_whole = costs and not table.costs(row, frozen_counted=True) and not row.is_reference
    return Cell(size_text(fmean(cost.bytes_sent for cost in costs)) if is_whole else "–")


def _parameters(table: Results, row: Row, style: Style) -> Cell:
    counts = [summary.trained_parameters for summary in table.summaries(row)]
    if not counts or None in counts:
        return Cell("–")
    mean = fmean(count or 0 for count in counts)
    return Cell(
        f"{mean / 1e6:.2f}M" if mean >= 1e6 else f"{mean / 1e3:.1f}k" if mean >= 1e3 else f"{mean:.0f}"
    )


def _source_val(table: Results, row: Row, style: Style) -> Cell:
    return score_cell(table, row, measure="source_val", style=style)


_COLUMNS: dict[str, tuple[str, Callable[[Results, Row, Style], Cell], str]] = {
    "worst": ("Worst", worst_target_cell, "Worst: the held-out domain with the lowest mean."),
    "source-val": ("Source val", _source_val, "Source val: the score on the clients' validation images."),
    "traffic": ("Traffic", _traffic, "Traffic: sent up and down in one run, summed over the clients."),
    "parameters": ("Params", _parameters, "Params: those that are trained."),
}


def further_column(panel: Panel, name: str) -> Column:
    heading, cell_of, _ = _COLUMNS[name]
    suite, cells = panel.suite, [Cell("–") for _ in panel.suite.lines]
    for block_name, block in panel.blocks.items():
        own = {place: row for place, row in panel.rows.items() if suite.lines[place].block == block_name}
        for place, row in own.items():
            cells[place] = cell_of(block, row, suite.style)
        for rivals in (suite.places if suite.weighting else [tuple(own)]) if name == "worst" else []:
            mark_best(block, {own[at]: cells[at] for at in rivals if at in own}, suite.style)
    return heading, cells


def column_note(name: str) -> str:
    return _COLUMNS[name][-1]
