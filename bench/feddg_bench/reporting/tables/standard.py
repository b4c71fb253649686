"""The standard tables: accuracy, cost, and the rounds of unfinished runs."""

from itertools import product
from statistics import fmean

import pandas as pd

from feddg_bench.config.recipe import DEFAULT_WEIGHTING
from feddg_bench.config.settings import tests_in_domain
from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.captions import sentences
from feddg_bench.reporting.commands import fill_commands
from feddg_bench.reporting.tables.scores import (
    average_heading,
    mark_best,
    name_cell,
    score_cell,
    worst_target_cell,
)
from feddg_bench.reporting.tables.table import Cell, Hint, Table, cells, size_text
from feddg_bench.results.metrics import METRICS
from feddg_bench.results.results import Results

_MOST_UNFINISHED_LINES = 60
MOST_TARGET_COLUMNS = 12
"""A table of more targets shows only their average and the worst."""


def accuracy_table(table: Results) -> Table:
    rows, targets = table.rows, table.targets
    columns = [("Method", list(map(name_cell, rows)))]
    if len(targets) <= MOST_TARGET_COLUMNS:
        columns += [(table.letter(name), [score_cell(table, row, name) for row in rows]) for name in targets]
    if len(targets) > 1:
        columns.append((average_heading(table), [score_cell(table, row) for row in rows]))
        columns.append(("Worst", [worst_target_cell(table, row) for row in rows]))
    for _, column in columns[1:]:
        mark_best(table, dict(zip(rows, column, strict=True)))
    for heading, measure in _side_measures(table).items():
        columns.append((heading, [score_cell(table, row, measure=measure) for row in rows]))
    if any(table.seeds(row) != table.seeds(rows[0]) for row in rows):
        columns.append(("Seeds", cells(*(len(table.seeds(row)) for row in rows))))

    remedies = fill_commands(table)
    return Table(
        table.name + ("" if table.metric.suffix else "-accuracy"),
        sentences(
            captions.lead(table),
            f"{table.metric.title} (%) on each held-out domain of {captions.data_title(table.data)}.",
            captions.seeds_text(table),
            captions.selection_text(table),
            captions.protocol_text(table),
        ),
        [heading for heading, _ in columns],
        [list(line) for line in zip(*(column for _, column in columns), strict=True)],
        "l".ljust(len(columns), "r"),
        rules={place for place in range(1, len(rows)) if rows[place].family != rows[place - 1].family},
        notes=notes.row_notes(table) + _protocol_notes(table) + notes.gap_notes(table) + remedies.notes,
        commands=remedies.commands,
    )


def _side_measures(table: Results) -> dict[str, str]:
    """The headings of the columns that follow the targets', with the measures that they show."""
    selecting, measures = METRICS[table.spec.settings.metric], {}
    unit = "" if selecting is table.metric else f" ({selecting.words})"
    if tests_in_domain(table.spec.settings) and table.runs.in_domain_test.notna().any():
        measures["In-domain test"] = "in_domain_test"
    if table.spec.validation_domains:
        measures[f"Val domain{unit}"] = "val_domain"
    return measures | {f"Source val{unit}": "source_val"}


def _protocol_notes(table: Results) -> list[str]:
    found: list[str] = []
    if len(table.targets) > MOST_TARGET_COLUMNS:
        found.append(Hint(f"The CSV has each of the {len(table.targets)} targets."))
    if table.spec.validation_domains and not table.rule.reads_val_domain:
        found += [
            "The validation domain chose nothing here.",
            Hint("--select val-domain lets it choose the round."),
        ]
    return found


def cost_table(table: Results) -> Table:
    rows = [row for row in table.rows if table.summaries(row)]
    ways = [counted for counted in (False, True) if any(table.costs(row, counted) for row in rows)]
    mark = "‡" if len(ways) > 1 else ""
    body = []
    for row, frozen_counted in product(rows, ways):
        if not (costs := table.costs(row, frozen_counted)):
            continue
        names = [sentences(name, mark if frozen_counted else "") for name in (row.title, row.label)]
        adapting = [adapted.seconds for adapted in table.done(row).adapted if adapted]
        shared = [part.shares for part in row.parts if part.shares and part.name != DEFAULT_WEIGHTING]
        extra = fmean(cost.auxiliary_steps for cost in costs)
        body.append([
            Cell(names[0], typed=names[1]),
            *cells(
                size_text(fmean(sum(cost.up.values()) for cost in costs)),
                size_text(fmean(sum(cost.down.values()) for cost in costs)),
                f"{fmean(cost.steps for cost in costs):,.0f}" + (f" + {extra:,.0f}" if extra else ""),
                f"{fmean(cost.seconds for cost in costs) + fmean(adapting or [0]):,.0f}",
                "; ".join(shared) or "nothing",
            ),
        ])  # fmt: skip
    return Table(
        f"{table.name}-cost",
        f"Mean cost of one run on {captions.data_title(table.data)}. Bytes are summed over clients and"
        " include side channels. Steps after a plus sign train an auxiliary network."
        f" {captions.seconds_text(table, rows)} {captions.protocol_text(table)}",
        ["Method", "Up", "Down", "Steps", "Seconds", "Shared beyond weights and size"],
        body,
        "lrrrrl",
        notes=notes.caveats(rows) + ([sentences(mark, notes.FROZEN_COUNTED)] if True in ways else []),
    )


def unfinished_table(table: Results) -> Table:
    """The latest rounds of the runs that have begun and not ended."""
    runs = [
        (row, rounds.drop_duplicates("round"))
        for row, history in table.unfinished.items()
        for _, rounds in history.groupby("run")
    ]
    latest, rules = max(1, _MOST_UNFINISHED_LINES // len(runs)), set()
    body: list[list[Cell]] = []
    for row, rounds in runs:
        if body and min(latest, len(rounds)) > 1:
            rules.add(len(body))
        played = f"{len(rounds)}/{table.spec.settings.rounds}"
        for each in rounds.tail(latest).itertuples():
            on_target = "–" if pd.isna(each.target_accuracy) else f"{each.target_accuracy:.2f}"
            numbers = each.seed, played, each.round, f"{each.source_val:.2f}", on_target
            body.append([name_cell(row), *cells(table.letter(each.target), *numbers)])
    remarks = notes.caveats(table.unfinished)
    if any(len(rounds) > latest for _, rounds in runs):
        remarks += [
            f"Each run's last {latest} round(s) are shown.",
            Hint("--partial --history prints them all."),
        ]
    if table.spec.settings.metric != "accuracy":
        remarks.append(f"Source val is in {METRICS[table.spec.settings.metric].words}.")
    if any(rounds.target_accuracy.isna().any() for _, rounds in runs):
        remarks.append(Hint("A run scores the target in each round only with track_target=true."))
    return Table(
        f"{table.name}-unfinished",
        f"UNFINISHED runs on {captions.data_title(table.data)}: accuracy (%) in the rounds played so far,"
        " which count from 0. These are not results, and no round has been selected."
        f" {captions.protocol_text(table)}",
        ["Method", "Target", "Seed", "Played", "Round", "Source val", "Target accuracy"],
        body,
        "llrrrrr",
        rules=rules,
        notes=remarks,
    )
