"""What a store or a plan lists: a line for each row, target, seed, source and trial."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from feddg_bench.errors import InputError
from feddg_bench.results.rows import Row
from feddg_bench.results.trials import best_or_pending, outcome
from feddg_bench.store.index import StoredRun, list_runs
from feddg_bench.store.plans import Cell, Plan, PlannedRow, read_plans


class Line(NamedTuple):
    """One run in one cell. Nothing of the run is read until it is asked for."""

    recipe: Row
    """As this run was asked for. Runs that were asked for in other words may share its row."""
    target: str
    seed: int
    source: str | None = None
    stored: StoredRun | None = None
    trial: int | None = None
    drawn: Mapping[str, Any] = {}
    validation: float | None = None
    diverged: bool = False


def lines_of_plan(store: Path, plan: Plan) -> list[Line]:
    """List the runs of one plan under the names that it gave them, and those that its gains are over."""
    rows = [replace(row_of(planned), position=place) for place, planned in enumerate(plan.rows)]
    lines = list(_planned_lines(store, plan, rows, {}))
    return lines + _stored_bases(store, rows, lines) if any(row.added for row in rows) else lines


def _stored_bases(store: Path, rows: list[Row], lines: list[Line]) -> list[Line]:
    """Find the runs of the same rows without the parts of `--with`, on the same targets and seeds."""
    cells, keys = {(line.target, line.seed) for line in lines}, {row.key for row in rows}
    stored = [line for line in lines_of_store(store) if (line.target, line.seed) in cells]
    bases = {
        base: replace(base, position=row.position)
        for base in {line.recipe for line in stored}
        for row in rows
        if base.key not in keys and row.extends(base)
    }
    return [line._replace(recipe=bases[line.recipe]) for line in stored if line.recipe in bases]


def lines_of_store(store: Path) -> list[Line]:
    """List a store's runs, each alone and with each of its stages, and the trials of its searches."""
    listed, stored = list_runs(store), read_plans(store)
    stored.warn_of_damage()
    runs, lines = {each.run.id: each.run for each in listed}, list[Line]()
    asking: dict[tuple[str, str | None], list[PlannedRow]] = defaultdict(list)
    tuned: dict[object, Row] = {}
    for plan in stored.plans:
        if plan.trials:
            rows = map(row_of, plan.rows)
            # A search may be stored in hundreds of plans, which then share their rows.
            alike = [
                tuned.setdefault((r.key, r.spec.protocol, r.stored_label, r.asked_as, r.added), r)
                for r in rows
            ]
            lines += _planned_lines(store, plan, alike, runs)
            continue
        for cell in plan.cells:
            planned = plan.rows[cell.row]
            asking[cell.run, planned.stage.id if planned.stage else None].append(planned)

    plain: dict[object, Row] = {}
    for run, template, target, seed in filter(lambda each: stored.has_own_row(each.run.id), listed):
        for stage in [None, *template.stages]:
            askers = asking.get((run.id, stage.id if stage else None), [])
            if not (row := plain.get(key := (id(template), id(stage), *map(id, askers)))):
                asked_as = frozenset(each.asked_as for each in askers)
                added = frozenset(max((each.added for each in askers), key=len, default=()))
                row = plain[key] = Row(
                    template.spec, stage, None, askers[0].study if askers else None, asked_as, added=added
                )
            targets = template.spec.shared_targets or [target]
            lines += [Line(row, each, seed, template.spec.source, run) for each in targets]
    if not lines:
        raise InputError(
            f"'{store}' holds no readable run. `bench run` makes some, and --results names another store."
        )
    return lines


def row_of(planned: PlannedRow) -> Row:
    asked_as, varied = frozenset([planned.asked_as]), tuple(planned.varied)
    return Row(
        planned.spec, planned.stage, planned.tuning, planned.study, asked_as, varied, frozenset(planned.added)
    )


def _planned_lines(store: Path, plan: Plan, rows: list[Row], runs: dict[str, StoredRun]) -> Iterator[Line]:
    def line_of(cell: Cell, target: str) -> Line:
        run = runs.get(cell.run) or runs.setdefault(cell.run, StoredRun(store, cell.run))
        trial = cell.trial, cell.drawn, cell.validation, cell.diverged
        return Line(rows[cell.row], target, cell.seed, cell.source, run, *trial)

    def chosen_line(own: list[Cell], deciding: list[Cell], target: str) -> Line:
        trials = [line_of(cell, target) for cell in deciding]
        trials = [line._replace(**outcome(line.stored, plan.search_rule)) for line in trials if line.stored]
        if (best := best_or_pending(trials)).trial is not None:
            return line_of(own[best.trial], target)
        return best._replace(recipe=rows[own[0].row], seed=own[0].seed)

    for own, deciding in plan.choices:
        if own is deciding:
            yield from (line_of(cell, target) for cell in own for target in cell.targets)
        else:
            yield from (chosen_line(own, deciding, target) for target in own[0].targets)


def studies_in(stores: Sequence[Path]) -> list[list[Row]]:
    """The rows that each command has asked for together. Release 2 kept none, so its searches go by table."""
    studies = defaultdict(list)
    for place, plan in enumerate(plan for store in stores for plan in read_plans(store).plans):
        for row in map(row_of, plan.rows):
            studies[place if plan.study else row.key.table].append(row)
    return list(studies.values())
