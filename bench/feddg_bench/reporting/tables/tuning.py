"""What a search chose, and the ranges that it chose from."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low
from typing import Any

from feddg_bench.config.spaces import is_at_edge, range_text
from feddg_bench.hooks.search import Search
from feddg_bench.reporting import captions
from feddg_bench.reporting.tables.scores import name_cell
from feddg_bench.reporting.tables.table import Cell, Hint, Table, cells
from feddg_bench.reporting.wording import in_order, name_within, value_text
from feddg_bench.results.results import LEFT_OUT, Results
from feddg_bench.results.rows import Row
from feddg_bench.results.trials import has_ended, winner

_AT_EDGE = "*"
_MOST_TARGETS = 6


def chosen_table(table: Results) -> Table:
    """A line for each row and searched setting, with its choice on each target. It has no target's score."""
    columns = {table.letter(target): [target] for target in table.targets}
    if len(columns) > _MOST_TARGETS:
        columns = {"Chosen": table.targets}
    body: list[list[Cell]] = []
    rules, unfinished, most_searches = set(), [], 0
    for row in (row for row in table.rows if row.tuning and row.searched and not row.like):
        assert row.tuning
        rules.add(len(body))
        searches = [_searches(table, row, targets) for targets in columns.values()]
        chosen = [[row.settings | best.drawn for best in map(winner, own) if best] for own in searches]
        most_searches = max(most_searches, *map(len, chosen))
        for name in in_order(row.searched):
            search = row.tuning.space[name]
            texts = [_typical(search, [settings[name] for settings in own]) for own in chosen]
            body.append(
                [
                    name_cell(row),
                    *cells(name_within(row, name), range_text(search), *texts),
                ]
            )
        trials = [trial for own in searches for search in own for trial in search]
        if not all(map(has_ended, trials)):
            unfinished.append(
                f"{row.title}: {sum(map(has_ended, trials))} of {len(trials)} trials have ended."
            )

    notes = ["The first trial has the defaults, which may lie outside a range.", *unfinished]
    if most_searches > 1:
        notes.append("Each seed has its own search. A cell has their median, or their most frequent choice.")
    if any(cell.text.endswith(_AT_EDGE) for line in body for cell in line[3:]):
        notes += [
            f"{_AT_EDGE} lies at an end of its range.",
            Hint("If that recurs, widen the range with --space."),
        ]
    if diverged := table.trials.diverged.sum():
        notes.append(f"{diverged} trial(s) diverged. They lose, and count.")
    return Table(
        f"{table.name}-chosen",
        f"The chosen settings for each held-out domain of {captions.data_title(table.data)}."
        f" {captions.tuning_text(table)}",
        ["Method", "Setting", "Range", *columns],
        body,
        "lll" + "r" * len(columns),
        rules=rules - {0},
        notes=[*notes, Hint("`bench report --trials` lists every trial.")],
    )


def _searches(table: Results, row: Row, targets: Sequence[str]) -> list[list[Any]]:
    """The trials of each of a row's searches on these targets."""
    left_out = {(run.target, run.seed) for run in table.of(row).itertuples() if run.state == LEFT_OUT}
    return [
        trials
        for (target, seed, _), trials in table.searches(row).items()
        if target in targets and (target, seed) not in left_out
    ]


def _typical(search: Search, values: Sequence[Any]) -> str:
    if not values:
        return "–"
    if search.kind == "choice" or not all(isinstance(value, int | float) for value in values):
        return Counter(map(value_text, values)).most_common(1)[0][0]
    middle, (low, high) = median_low(values), search.values
    return value_text(middle) + (_AT_EDGE if low <= middle <= high and is_at_edge(search, middle) else "")
