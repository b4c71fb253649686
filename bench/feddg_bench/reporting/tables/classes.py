"""The tables of scores by class."""

import pandas as pd

from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.tables.standard import MOST_TARGET_COLUMNS
from feddg_bench.reporting.tables.table import Cell, Hint, Table, cells
from feddg_bench.results.metrics import MACRO_F1
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row


def class_table(table: Results) -> Table:
    """Lay out a line for each target and class, and a column for each recipe."""
    table = table.only(row for row in table.rows if len(table.cells(row)))
    words, means = _words(table), {row: _means(table, row) for row in table.rows}
    targets, rules = table.targets[:MOST_TARGET_COLUMNS], set()
    body: list[list[Cell]] = []
    for target in targets:
        rules.add(len(body))
        for name in table.data.classes:
            if any((target, name) in own for own in means.values()):
                body.append(
                    cells(table.letter(target), name, *(_text(own, target, name) for own in means.values()))
                )
    remarks = notes.row_notes(table) + notes.gap_notes(table)
    if lacking := [row.label for row, own in means.items() if not own]:
        remarks.append(_lack(table, ", ".join(lacking)))
    if len(targets) < len(table.targets):
        remarks += [
            f"These are {len(targets)} of the {len(table.targets)} targets.",
            Hint("--targets chooses others."),
        ]
    return Table(
        f"{table.name}-classes",
        f"{words} (%) of each class that a held-out domain of {captions.data_title(table.data)} has, as the"
        f" mean over the finished runs. {captions.selection_text(table)} {captions.protocol_text(table)}",
        ["Target", "Class", *(row.title for row in table.rows)],
        body,
        "ll" + "r" * len(table.rows),
        rules=rules - {0},
        notes=remarks,
    )


def row_class_table(table: Results, row: Row) -> Table:
    """Lay out one row's scores, with a line for each class and a column for each target."""
    if not (means := _means(table, row)):
        return Table(
            "", _lack(table, row.label) if table.summaries(row) else "No run has finished.", [], [], ""
        )
    scored = {target for target, _ in means}
    targets = [target for target in table.targets if target in scored]
    return Table(
        "",
        f"{_words(table)} (%), as the mean over the finished runs. {captions.selection_text(table)}",
        ["Class", *map(table.letter, targets)],
        [cells(name, *(_text(means, target, name) for target in targets)) for name in table.data.classes],
        "l" + "r" * len(targets),
    )


def _words(table: Results) -> str:
    return "F1" if table.metric is MACRO_F1 else "Recall"


def _means(table: Results, row: Row) -> dict[tuple[str, str], float]:
    means: pd.Series = table.class_scores(row)[_words(table).lower()]
    return dict(means.items())


def _text(means: dict[tuple[str, str], float], target: str, name: str) -> str:
    return f"{means[target, name]:.2f}" if (target, name) in means else "–"


def _lack(table: Results, labels: str) -> str:
    if not table.rule.kept:
        return f"The rule {table.rule.name} chooses rounds whose counts by class are not kept."
    return (
        f"The counts by class are missing from {labels}, as earlier versions of feddg-bench didn't keep them."
    )
