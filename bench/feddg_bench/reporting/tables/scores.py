"""The cells that hold scores, and the one rule for which of them are marked."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from feddg_bench.reporting.tables.table import Cell
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row


@dataclass(frozen=True)
class Style:
    decimals: int = 2
    spread: str = "sd"
    """sd, se or none."""
    marks: tuple[str, ...] = ("bold",)
    """For the best, and then the second."""


USUAL = Style()


def name_cell(row: Row) -> Cell:
    return Cell(row.title, typed=row.label, row=row)


def mean_cell(values: Collection[float], expected: int, style: Style = USUAL) -> Cell:
    """The mean over seeds with its spread. A cell that lacks some of its seeds says so, and isn't ranked."""
    if not len(values):
        return Cell("–")
    text = f"{fmean(values):.{style.decimals}f}"
    printed, spread = float(text), float(np.std(list(values), ddof=1)) if len(values) > 1 else None
    if spread is not None and style.spread != "none":
        spread /= len(values) ** 0.5 if style.spread == "se" else 1
        text += f" ± {spread:.{style.decimals}f}"
    return Cell(text, printed) if len(values) == expected else Cell(f"{text} ({len(values)}/{expected})")


def score_cell(
    table: Results, row: Row, target: str | None = None, measure: str = "score", style: Style = USUAL
) -> Cell:
    """A row's score on one target, or on the average of all."""
    if table.cells(row)[measure].isna().any():  # Some of its runs didn't take this measure.
        return Cell("–")
    if len(scores := table.scores(row, target, measure)):
        return mean_cell(scores, len(table.seeds(row)), style)
    if measure not in ("score", "all_domains"):
        return Cell("–")
    runs = table.of(row)
    states = runs.state[runs.target == target] if target else runs.state
    return Cell("failed" if (states == "failed").any() else "missing")


def worst_target_cell(table: Results, row: Row, style: Style = USUAL) -> Cell:
    whole = table.by_seed(row).dropna()
    if whole.empty:
        return score_cell(table, row, style=style)
    return mean_cell(whole[whole.mean().idxmin()], len(table.seeds(row)), style)


def mark_best(table: Results, column: Mapping[Row, Cell], style: Style = USUAL) -> None:
    """Mark the best of a column's cells by their printed figures, so that a tie marks both.

    References never compete. Stages see the target's images, so they compete only with each other.
    A row on other seeds could win by luck alone, so only those with the most seeds do.
    """
    for has_stage in (False, True):
        peers = [row for row in column if bool(row.stage) == has_stage and not row.is_reference]
        seeds = max(map(table.seeds, peers), key=len, default=[])
        rivals = [column[row] for row in peers if table.seeds(row) == seeds and column[row].value is not None]
        if len(rivals) < 2:
            continue
        best_first = sorted({cell.value or 0 for cell in rivals}, reverse=True)
        for mark, value in zip(style.marks, best_first, strict=False):
            for cell in (cell for cell in rivals if cell.value == value):
                setattr(cell, mark, True)


def average_heading(table: Results) -> str:
    count, total = len(table.targets), len(table.spec.possible_targets)
    return "Avg" if count == total else f"Avg of {count}/{total}"
