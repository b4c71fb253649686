"""What a search chose, and the ranges that it chose from."""

from feddg_bench.config.spaces import is_at_edge, range_text
from feddg_bench.config.values import as_text
from feddg_bench.reporting import captions
from feddg_bench.reporting.notes import distinct
from feddg_bench.reporting.tables.scores import name_cell
from feddg_bench.reporting.tables.table import Cell, Table, cells
from feddg_bench.results.results import LEFT_OUT, Results
from feddg_bench.results.trials import has_ended, winner
from feddg_bench.store.plans import SEARCH_SEED

_AT_EDGE = "*"


def chosen_table(table: Results) -> Table:
    """The chosen trial's settings for each row, target and seed. It shows no score of the target."""
    spaces = {row: row.tuning.space for row in table.rows if row.tuning and not row.like}
    names = distinct(name for space in spaces.values() for name in space)
    body: list[list[Cell]] = []
    rules, has_edges = set(), False
    for row, space in spaces.items():
        rules.add(len(body))
        left_out = {(run.target, run.seed) for run in table.of(row).itertuples() if run.state == LEFT_OUT}
        searches = table.searches(row)
        for target, seed, source in sorted(
            searches, key=lambda cell: (table.targets.index(cell[0]), cell[1])
        ):
            if (target, seed) in left_out:
                continue
            trials = searches[target, seed, source]
            if best := winner(trials):
                values = {name: as_text((row.settings | best.drawn)[name]) for name in space}
                for name in (name for name, value in best.drawn.items() if is_at_edge(space[name], value)):
                    values[name] += _AT_EDGE
                    has_edges = True
                texts = [str(best.trial), f"{best.validation:.2f}", *(values.get(name, "") for name in names)]
            else:
                ended = sum(map(has_ended, trials))
                texts = ["all diverged" if ended == len(trials) else f"{ended}/{table.trial_count} ended"]
                texts += ["–"] * (1 + len(names))
            place = table.letter(target) + (f" from {source}" if source else "")
            body.append([name_cell(row), *cells(place, "all" if seed == SEARCH_SEED else seed, *texts)])
    ranges = distinct(
        f"{name}: {range_text(search)}" for space in spaces.values() for name, search in space.items()
    )
    notes = [f"Trial 0 has the defaults. The others draw {'; '.join(ranges) or 'nothing'}."]
    if has_edges:
        notes.append(
            f"{_AT_EDGE} lies in the outer 5% of its range. If that recurs, widen the range with --space."
        )
    if diverged := table.trials.diverged.sum():
        notes.append(f"{diverged} trial(s) diverged. They lose, and count.")
    return Table(
        f"{table.name}-chosen",
        f"The chosen settings on {captions.data_title(table.data)}. {captions.protocol_text(table)}",
        ["Method", "Target", "Seed", "Trial", "Validation", *names],
        body,
        "ll".ljust(5 + len(names), "r"),
        rules=rules - {0},
        notes=notes,
    )
