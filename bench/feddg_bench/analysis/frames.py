"""Results as rows of plain values, for CSV and for pandas."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from feddg_bench.analysis.entries import Entry
from feddg_bench.analysis.metrics import ACCURACY, Metric
from feddg_bench.analysis.results import Cell, Group, Row
from feddg_bench.config.values import as_text
from feddg_bench.errors import InputError
from feddg_bench.store.identity import marks
from feddg_bench.store.records import Round, logged_column

RUN_COLUMNS = (
    "dataset", "recipe", "target", "seed", "round", "accuracy", "model_sha256", "source_val", "selection",
    "state", "bytes_up", "bytes_down", "steps", "seconds", "preset", "protocol", "run", "caveat",
)  # fmt: skip
HISTORY_COLUMNS = (
    "dataset", "recipe", "target", "seed", "round", "client", "weight", "local_loss", "global_loss",
    "local_accuracy", "global_accuracy", "source_val", "target_accuracy", "preset", "protocol", "run",
    "caveat",
)  # fmt: skip
TRIAL_COLUMNS = (
    "dataset",
    "recipe",
    "target",
    "seed",
    "trial",
    "trials",
    "state",
    "validation",
    "chosen",
    "run",
)

client_scores = attrgetter(
    *HISTORY_COLUMNS[HISTORY_COLUMNS.index("weight") : HISTORY_COLUMNS.index("source_val")]
)


class RunHistory(NamedTuple):
    """A run's rounds, between the values of the columns that stand before and after them."""

    before: list[Any]
    rounds: list[Round]
    after: list[Any]
    validated: bool
    """Whether the column val_domain follows them."""
    logged: Sequence[str]
    """The names of the logged numbers, whose columns come last."""


class Frame(NamedTuple):
    """Named columns, and rows that are made as they are read."""

    columns: Sequence[str]
    rows: Iterable[Sequence[Any]]


def runs_frame(groups: Sequence[Group], partial: bool = False) -> Frame:
    """A row for each recipe, target and seed. One that is not done has no numbers."""
    settings = _differing_settings(groups)
    columns = [*RUN_COLUMNS, *_trial_column(groups), *_protocol_columns(groups), *settings]
    begun = {(g, run.row.recipe.key, run.target, run.seed) for g in groups if partial for run in g.unfinished}

    def rows() -> Iterator[list[Any]]:
        for group, row, cell, entry, values in _described_runs(groups, settings):
            values |= {"selection": group.rule.name, "state": "missing"}
            own = entry and row.spec.source and entry.pick(group.rule, group.metric)
            if entry and entry.summary and (pick := own or row.picks.get(cell)):
                cost = entry.summary.cost
                values |= pick._asdict() | {"steps": cost.steps, "seconds": cost.seconds}
                values |= {_column_of(group.metric): pick.score, "in_domain_test": pick.in_domain}
                values |= {"bytes_up": sum(cost.up.values()), "bytes_down": sum(cost.down.values())}
                values["state"] = "done"
            elif entry and entry.folder.failure():
                values["state"] = "failed"
            elif (group, row.recipe.key._replace(stage=""), *cell) in begun:
                values["state"] = "unfinished"
            yield [values.get(column) for column in columns]

    return Frame(columns, rows())


def histories(
    groups: Sequence[Group], partial: bool = False, read: Callable[[Entry], list[Round]] = Entry.history
) -> tuple[list[str], Iterator[RunHistory]]:
    """The history's columns, and its runs one at a time. `partial` adds unfinished ones, and `state`."""
    settings = _differing_settings(groups)
    source, validated = (name in _protocol_columns(groups) for name in ("source", "val_domain"))
    columns = [
        *HISTORY_COLUMNS,
        *["state"] * partial,
        *_trial_column(groups),
        *["source"] * source,
        *settings,
    ]
    leading, trailing = columns[: columns.index("round")], columns[columns.index("preset") :]
    logged = _logged_names(groups, partial)

    def runs() -> Iterator[RunHistory]:
        for _, _, _, entry, values in _described_runs(groups, settings):
            if entry and (entry.done or partial):
                values["state"] = "done" if entry.done else "unfinished"
                yield RunHistory(
                    [values[c] for c in leading],
                    read(entry),
                    [values[c] for c in trailing],
                    validated,
                    logged,
                )

    return columns + ["val_domain"] * validated + list(map(logged_column, logged)), runs()


def history_frame(groups: Sequence[Group], partial: bool = False) -> Frame:
    """A row for each round and participating client."""
    columns, runs = histories(groups, partial)
    rows = (
        (
            *(*before, r, client.client, *client_scores(client), played.source_val, played.target_accuracy),
            *(*after, *[played.val_domain] * validated, *map(client.logged.get, logged)),
        )
        for before, rounds, after, validated, logged in runs
        for r, played in enumerate(rounds)
        for client in played.clients
    )
    return Frame(columns, rows)


def trials_frame(groups: Sequence[Group]) -> Frame:
    """A row for each trial of each search. It holds no score of a target."""
    tuned = [(group, row, row.recipe.tuning) for group in groups for row in group.rows if row.recipe.tuning]
    if not tuned:
        raise InputError("No chosen run belongs to a search. `bench tune` makes those.")
    searched = list(dict.fromkeys(name for *_, tuning in tuned for name in tuning.space))

    def rows() -> Iterator[list[Any]]:
        for group, row, tuning in tuned:
            for (target, seed), entry in _runs_in(group, row):
                if not entry:
                    continue
                assert entry.contest
                for number, trial in enumerate(entry.contest.trials):
                    state = (
                        "diverged" if trial.diverged else "missing" if trial.validation is None else "done"
                    )
                    values = row.recipe.settings | trial.drawn
                    yield [
                        *(group.data.name, row.recipe.stored_label + row.suffix, target, seed, number),
                        *(tuning.trials, state, trial.validation, number == entry.contest.chosen, trial.run),
                        *(_plain(values.get(name)) for name in searched),
                    ]

    return Frame([*TRIAL_COLUMNS, *searched], rows())


def _trial_column(groups: Sequence[Group]) -> list[str]:
    return ["trial"] * any(group.trials for group in groups)


def _logged_names(groups: Sequence[Group], partial: bool) -> list[str]:
    names = {
        name for group in groups for row in group.rows for run in row.summaries for name in run.logged_names
    }
    begun = (run.history for group in groups if partial for run in group.unfinished)
    names |= {name for history in begun for played in history for c in played.clients for name in c.logged}
    return sorted(names, key=lambda name: (logged_column(name) != name, name))


def _differing_settings(groups: Sequence[Group]) -> list[str]:
    """The shared settings and the parts' that have several values among these runs, or were searched."""
    recipes = [recipe for group in groups for row in group.rows for recipe in row.recipes]
    values = defaultdict(set)
    for recipe in recipes:
        for name, value in recipe.settings.items():
            values[name].add(as_text(value))
    searched = {name for recipe in recipes for name in recipe.searched}
    return sorted(
        (name for name in values if len(values[name]) > 1 or name in searched), key=lambda name: "." in name
    )


def _plain(value: object) -> object:
    return as_text(value) if isinstance(value, list) else value


def _column_of(metric: Metric) -> str:
    return metric.name.replace("-", "_")


def _protocol_columns(groups: Sequence[Group]) -> list[str]:
    """The columns that only some protocols, metrics and rows fill."""
    needed = {
        **{_column_of(group.metric): True for group in groups if group.metric is not ACCURACY},
        "source": any(row.spec.source for group in groups for row in group.rows),
        "val_domain": any(group.spec.validation_domains for group in groups),
        "in_domain_test": any(group.has_in_domain_test for group in groups),
        "all_domains": any(group.spec.settings.test_share for group in groups),
    }
    return [column for column in needed if needed[column]]


def _runs_in(group: Group, row: Row) -> Iterator[tuple[Cell, Entry | None]]:
    for cell in group.cells(row):
        for entry in row.entries[cell].members if cell in row.entries else [None]:
            yield cell, entry


def _described_runs(
    groups: Sequence[Group], settings: Sequence[str]
) -> Iterator[tuple[Group, Row, Cell, Entry | None, dict[str, Any]]]:
    """Every cell's run, with the columns that name it. They are the run's own, and not its table's."""
    for group in groups:
        namesakes = Counter(
            (row.label.removesuffix(row.suffix), row.recipe.key.optimizer) for row in group.rows
        )
        for row in group.rows:
            ambiguous = namesakes[row.label.removesuffix(row.suffix), row.recipe.key.optimizer] > 1
            caveat = " ".join([*(part.caveat for part in row.parts if part.caveat), *row.mark_notes])
            suffix = row.suffix if ambiguous else marks([part for part in row.parts if part.is_custom])
            for cell, entry in _runs_in(group, row):
                recipe = entry.recipe if entry else row.recipe
                values = {
                    "dataset": group.data.name,
                    "recipe": recipe.stored_label + suffix,
                    "target": cell[0],
                    "seed": cell[1],
                    "preset": recipe.spec.preset,
                    "protocol": recipe.spec.protocol,
                    "run": entry and entry.run.id,
                    "caveat": caveat,
                    "source": entry and recipe.spec.source,
                }
                own = recipe.settings
                if entry and entry.contest and entry.contest.chosen is not None:
                    own = own | entry.drawn
                    values |= {"trial": entry.contest.chosen, "protocol": entry.spec.protocol}
                elif recipe.tuning:
                    own = own | dict.fromkeys(recipe.tuning.space)
                    values |= {"run": None, "protocol": None}
                yield (
                    group,
                    row,
                    cell,
                    entry,
                    {"trial": None} | values | {name: _plain(own.get(name)) for name in settings},
                )
