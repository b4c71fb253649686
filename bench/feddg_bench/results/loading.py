"""From a store's lines to `Results`, in which only like is ever set beside like."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from feddg_bench.errors import InputError, first_few
from feddg_bench.results import trials
from feddg_bench.results.filters import Filter
from feddg_bench.results.lines import Line, lines_of_plan, lines_of_store
from feddg_bench.results.metrics import ACCURACY, Metric
from feddg_bench.results.naming import named_rows
from feddg_bench.results.results import LEFT_OUT, Results, runs_frame, scored_line
from feddg_bench.results.rows import Row
from feddg_bench.results.selection import SOURCE_VAL, Rule
from feddg_bench.store.bundle import as_stores
from feddg_bench.store.plans import SEARCH_SEED, Plan, Tuning
from feddg_bench.store.runs import RunFolder

log = logging.getLogger(__name__)
Key = TypeVar("Key", bound=Hashable)


def load(
    stores: Sequence[Path],
    plan: Plan | None = None,
    chosen: Filter = Filter(),  # noqa: B008
    rule: Rule = SOURCE_VAL,
    metric: Metric | None = None,
) -> Results:
    """Read the runs of a plan, or else all the chosen runs of these stores."""
    if not stores:
        raise InputError("Name at least one store of runs.")
    stores = as_stores(stores)
    if rule.reads_target and metric not in (None, ACCURACY):
        raise InputError(f"Rounds keep only their accuracy, so --select {rule.name} takes no other --metric.")
    lines = [
        line for store in stores for line in (lines_of_plan(store, plan) if plan else lines_of_store(store))
    ]
    kept = _with_a_score_under(rule, chosen.apply(lines))

    @cache
    def load_unfiltered() -> Results:
        protocols = {recipe.key_on_any_data.table for recipe in {line.recipe for line in kept}}
        scored = {
            recipe
            for recipe in {line.recipe for line in lines}
            if recipe.key_on_any_data.table in protocols and not rule.lack_of(recipe.spec)
            if rule is SOURCE_VAL or not recipe.stage
        }
        return _results([line for line in lines if line.recipe in scored], Filter(), rule, metric, [])

    disagreements: list[str] = []
    results = _results(kept, chosen, rule, metric, disagreements)
    if disagreements:
        log.warning(
            f"{len(disagreements)} run(s) are stored more than once, with models or scores that disagree."
            f" {first_few(disagreements, 3, '; ')}."
        )
    results = replace(results, stores=stores, load_unfiltered=None if chosen.is_empty else load_unfiltered)
    return _showable(results, chosen)


def _results(
    lines: Sequence[Line], chosen: Filter, rule: Rule, metric: Metric | None, disagreements: list[str]
) -> Results:
    runs, all_trials = [], []
    tables = _grouped(lines, lambda line: line.recipe.key.table).values()
    for table in sorted(tables, key=lambda table: _table_order(table[0].recipe)):
        by_key = _grouped(_one_run_for_each_place(table, disagreements), lambda line: line.recipe.key)
        rows = {
            row: by_key[row.key] for row in named_rows(list(dict.fromkeys(line.recipe for line in table)))
        }
        targets = _targets(rows)
        for row, own in rows.items():
            own = [line for line in own if line.target in targets]
            if row.tuning:
                own, searched = _chosen_and_trials(row.tuning, own)
                all_trials += [(row, *trial, is_chosen) for trial, is_chosen in searched]
            for line in _with_missing(row, own, targets):
                is_wanted = chosen.allows_trial(line)
                values = scored_line(row, line if is_wanted else line._replace(stored=None), rule, metric)
                runs.append(values if is_wanted else values | {"state": LEFT_OUT})
    listed = pd.DataFrame(all_trials, columns=["row", *Line._fields, "chosen"], dtype=object)
    return Results(runs_frame(runs), listed, rule, metric)


def _chosen_and_trials(tuning: Tuning, lines: Sequence[Line]) -> tuple[list[Line], list[tuple[Line, bool]]]:
    """Return a tuned row's line for each reported cell, and its trials, each with whether it won."""
    reported, searched = [], []
    for (_, seed, _), cell in _grouped(lines, _cell).items():
        if not tuning.searches_on(seed):  # Its plan has chosen already.
            reported.append(max(cell, key=lambda line: line.trial is not None))
            continue
        best = trials.best_or_pending(cell)
        searched += [(trial, trial.trial == best.trial) for trial in cell]
        if seed != SEARCH_SEED:
            reported.append(best)
    return reported, searched


def finished_tables(results: Results) -> list[Results]:
    """Each table's rows that have a finished run."""
    found = [
        table.only(rows) for table in results.tables if (rows := list(filter(table.summaries, table.rows)))
    ]
    if not found:
        raise InputError("None of the chosen runs has finished. `bench status` lists them.")
    return found


def one_finished_run(stores: Sequence[Path], chosen: Filter, id_start: str) -> RunFolder:
    """Find the one training that a command means. Of a search's trials, only the chosen ones count."""
    lines: list[Any] = chosen.apply([line for store in as_stores(stores) for line in lines_of_store(store)])
    if any(line.recipe.tuning for line in lines):
        runs = load(stores, None, chosen).runs
        lines = [*(line for line in lines if not line.recipe.tuning), *runs[runs.trial.notna()].itertuples()]
    finished = [
        line for line in lines if line.stored and line.stored.id.startswith(id_start) and line.stored.summary
    ]
    # Of a run that several stores hold, the first finished copy counts.
    found = {line.stored.id: line for line in reversed(finished) if not line.recipe.stage}
    if not found and finished:
        raise InputError(
            "No finished run matches. A stage's adapted model isn't kept: name the recipe without it."
        )
    if not found:
        raise InputError("No finished run matches, and no chosen trial. `bench status` lists the runs.")
    if len(found) > 1:
        runs = [
            f"{run} ({line.recipe.spec.at(line.target, line.seed)})" for run, line in reversed(found.items())
        ]
        raise InputError(
            f"{len(found)} runs match. Choose one with --run, or --methods, --targets and --seeds:"
            f" {first_few(runs, 4, '; ')}."
        )
    return next(iter(found.values())).stored.folder


def _grouped(lines: Iterable[Line], key_of: Callable[[Line], Key]) -> dict[Key, list[Line]]:
    groups = defaultdict(list)
    for line in lines:
        groups[key_of(line)].append(line)
    return groups


def _cell(line: Line) -> tuple[str, int, str | None]:
    return line.target, line.seed, line.source


def _table_order(row: Row) -> tuple[object, ...]:
    spec = row.spec
    return spec.data.name, spec.settings.clients_per_domain, spec.protocol, row.key.table


def _with_a_score_under(rule: Rule, lines: list[Line]) -> list[Line]:
    """Leave out, with a warning, the lines that a rule can't score."""
    if rule is not SOURCE_VAL and any(line.recipe.stage for line in lines):
        log.warning(
            f"Stages adapt the model that source validation selected, so --select {rule.name} leaves"
            " them out."
        )
        lines = [line for line in lines if not line.recipe.stage]
    kept = [line for line in lines if not rule.lack_of(line.recipe.spec)]
    if not kept:
        lack = f" It needs {rule.lack_of(lines[0].recipe.spec)}." if lines else ""
        raise InputError(f"No chosen run has a score under --select {rule.name}.{lack}")
    every, scored = ({(line.recipe.key, *_cell(line)) for line in each} for each in (lines, kept))
    if every != scored:
        lack = next(filter(None, (rule.lack_of(line.recipe.spec) for line in lines)))
        log.warning(f"{len(every - scored)} run(s) are left out, as --select {rule.name} needs {lack}.")
    return kept


def _one_run_for_each_place(table: Sequence[Line], disagreements: list[str]) -> list[Line]:
    """Count a run once that several stores or plans hold, or that ran with and without track_target."""
    domains, respelt = table[0].recipe.spec.data.domains, []
    for line in table:
        if (own := line.recipe.spec.data.domains) != domains:  # Another copy of the same data.
            target, source = (name and domains[own.index(name)] for name in (line.target, line.source))
            line = line._replace(target=target, source=source)  # type: ignore[arg-type]
        if line.recipe.tuning and line.stored:
            line = line._replace(**trials.outcome(line.stored, line.recipe.tuning.rule))
        respelt.append(line)
    found = []
    for rivals in _grouped(respelt, lambda line: (line.recipe.key, *_cell(line), line.trial)).values():
        found.append(best := max(rivals, key=_merit) if len(rivals) > 1 else rivals[0])
        others = {line.stored.folder.path for line in rivals if line.stored and _disagree(line, best)}
        if others and best.stored:
            disagreements.append(
                f"{best.recipe.stored_label}, target {best.target}, seed {best.seed}:"
                f" '{best.stored.folder.path}' counts, and not " + " or ".join(f"'{path}'" for path in others)
            )
    return sorted(found, key=lambda line: line.trial or 0)


def _merit(line: Line) -> tuple[object, ...]:
    """Prefer a finished run, then one with more metrics, one that tracked the target, and the furthest."""
    assert line.stored
    summary, stage = line.stored.summary, line.recipe.stage
    return (
        bool(summary and (not stage or stage.id in summary.stages)),
        bool(summary),
        trials.has_ended(line),
        bool(summary and summary.selected.scores),
        line.recipe.spec.settings.track_target,
        0 if summary else line.stored.folder.rounds_done(),
    )


def _disagree(*lines: Line) -> bool:
    summaries = (line.stored.summary for line in lines if line.stored and lines[0] is not lines[1])
    return len({(each.selected.model_sha256, each.selected.accuracy) for each in summaries if each}) > 1


def _targets(rows: dict[Row, list[Line]]) -> list[str]:
    """A table's targets. A training on one source is scored on every other domain, asked for or not."""
    asked = {line.target for row, lines in rows.items() if not row.by_source for line in lines}
    for row, lines in rows.items():
        if row.by_source:
            sources = {
                cell: len({each.source for each in own}) for cell, own in _grouped(lines, _place).items()
            }
            whole = {t for (t, _), count in sources.items() if count == len(row.spec.sources_for(t))}
            asked |= whole & asked or whole or {target for target, _ in sources}
    return [domain for domain in next(iter(rows)).spec.data.domains if domain in asked]


def _place(line: Line) -> tuple[str, int]:
    return line.target, line.seed


def _with_missing(row: Row, lines: Sequence[Line], targets: Sequence[str]) -> Iterator[Line]:
    """Yield a line for each of a table's targets, and each of the row's seeds and sources."""
    by_cell, seeds = {_cell(line): line for line in lines}, sorted({line.seed for line in lines})
    for target in targets:
        sources: Sequence[str | None] = row.spec.sources_for(target) if row.by_source else [None]
        for cell in ((target, seed, source) for seed in seeds for source in sources):
            yield by_cell.get(cell) or Line(lines[0].recipe, *cell)


def _showable(results: Results, chosen: Filter) -> Results:
    """Leave out the rows that a filter has emptied, and the tables whose metric some runs can't give."""
    rows = [row for row in results.rows if (results.of(row).state != LEFT_OUT).any()]
    if not rows:
        conditions = (f"{name}={value}" for name, values in chosen.where.items() for value in values)
        raise InputError(
            f"No chosen trial has {' and '.join(conditions)}. `bench report --trials` lists them."
        )
    problems = []
    for table in results.tables:
        if lacking := int(table.runs[table.runs.state == "done"].score.isna().sum()):
            rows = [row for row in rows if row not in table.rows]
            problems.append(
                f"The counts by class are missing from {lacking} run(s) on {table.data.title}, so their table"
                f" has no {table.metric.words}. Leave them out with the filters, or train them again with"
                " another --results."
            )
    if not rows:
        raise InputError(problems[0])
    for problem in problems:
        log.warning(problem)
    return results if rows == results.rows else results.only(rows)
