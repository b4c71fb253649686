"""The frames that users get, as CSV and from Python. They hold plain values, and None where there is none."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from feddg_bench.config.values import as_text
from feddg_bench.errors import InputError
from feddg_bench.results.gains import Comparison
from feddg_bench.results.metrics import ACCURACY, Metric
from feddg_bench.results.records import logged_columns
from feddg_bench.results.results import LEFT_OUT, Results
from feddg_bench.results.rows import Row
from feddg_bench.store.identity import marks

RUN_COLUMNS = (
    "dataset", "recipe", "target", "seed", "round", "accuracy", "model_sha256", "source_val", "selection",
    "state", "bytes_up", "bytes_down", "steps", "seconds", "preset", "protocol", "run", "caveat",
)  # fmt: skip
HISTORY_COLUMNS = (
    "dataset", "recipe", "target", "seed", "round", "client", "weight", "local_loss", "global_loss",
    "local_accuracy", "global_accuracy", "source_val", "target_accuracy", "preset", "protocol", "run",
    "caveat", "bytes_sent",
)  # fmt: skip
GAIN_COLUMNS = (
    "dataset", "recipe", "over", "gain", "low", "high", "verdict", "domain_low", "domain_high",
    "domain_verdict",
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


def runs_frame(results: Results, partial: bool = False) -> pd.DataFrame:
    """A line for each recipe, target and seed. One that is not done has no numbers."""
    settings, lines = _differing_settings(results), []
    for table, row in _rows(results):
        for run, values in zip(table.of(row).itertuples(), _names(table, row, settings), strict=True):
            state = "missing" if run.state == "unfinished" and not partial else run.state
            values |= {"selection": results.rule.name, "state": state}
            if run.state != LEFT_OUT:
                lines.append(values | (_numbers(run, table.metric) if run.summary else {}))
    return _frame(lines, [*RUN_COLUMNS, *_further_columns(results), *settings])


def histories(
    results: Results, partial: bool = False
) -> tuple[list[str], Iterator[tuple[Any, pd.DataFrame]]]:
    """Return the history's columns, and for each row the values that name its runs, with their rounds."""
    settings, further = _differing_settings(results), _further_columns(results)

    def rounds_of(table: Results, row: Row) -> pd.DataFrame:
        history = table.history(row)
        return history if partial else history[history.state == "done"]

    logged = set()
    for rounds in itertools.starmap(rounds_of, _rows(results)):
        logged |= {column for column in logged_columns(rounds) if rounds[column].notna().any()}
    columns = [
        *HISTORY_COLUMNS,
        *(["state"] if partial else []),
        *(name for name in ("trial", "source") if name in further),
        *settings,
        *(name for name in ["val_domain"] if name in further),
        *sorted(logged, key=lambda column: ("." in column, column)),
    ]
    return columns, ((list(_names(*each, settings)), rounds_of(*each)) for each in _rows(results))


def history_frame(results: Results, partial: bool = False) -> pd.DataFrame:
    """A line for each round and participating client."""
    columns, rows = histories(results, partial)
    frames = []
    for runs, rounds in rows:
        names = pd.DataFrame(runs).iloc[rounds.run].reset_index(drop=True)
        numbers = rounds.drop(columns=names.columns, errors="ignore").astype({"client": str, "round": int})
        frames.append(pd.concat([names, numbers.reset_index(drop=True)], axis=1).reindex(columns=columns))
    return pd.concat(frames, ignore_index=True).infer_objects()


def trials_frame(results: Results) -> pd.DataFrame:
    """A line for each trial of each search. It holds no score of a target."""
    if results.trials.empty:
        raise InputError("No chosen run belongs to a search. `bench tune` makes those.")
    searched = list(dict.fromkeys(name for row in results.rows for name in row.searched))
    lines = []
    for table, row in _rows(results):
        own = table.trials[table.trials.row == row]
        places = own.assign(place=own.target.map(table.targets.index))
        for trial in places.sort_values(["place", "seed", "source", "trial"]).itertuples():
            state = "diverged" if trial.diverged else "missing" if trial.validation is None else "done"
            settings = row.settings | trial.drawn
            lines.append(
                trial._asdict()
                | {
                    "dataset": table.data.name,
                    "recipe": row.stored_label + row.suffix,
                    "run": trial.stored.id,
                }
                | {"trials": table.trial_count, "state": state}
                | {name: _plain(settings.get(name)) for name in searched}
            )
    return _frame(lines, [*TRIAL_COLUMNS, *searched])


def gains_frame(tables: Sequence[tuple[Results, Sequence[Comparison]]]) -> pd.DataFrame:
    """A line for each comparison. Where a data set has several tables, a last column names them."""
    lines = [gain_values(each) | {"table": table.name} for table, own in tables for each in own]
    is_ambiguous = len({line["table"] for line in lines}) > len({line["dataset"] for line in lines})
    return _frame(lines, [*GAIN_COLUMNS, "table"] if is_ambiguous else [*GAIN_COLUMNS])


def gain_values(gain: Comparison) -> dict[str, Any]:
    values: list[object] = [gain.row.spec.data.name, gain.row.label, gain.base.label, gain.here.estimate.mean]
    for answer in (gain.here, gain.new_domain):
        values += [*(answer.interval or (None, None)), answer.verdict]
    return dict(zip(GAIN_COLUMNS, values, strict=True))


def _rows(results: Results) -> Iterator[tuple[Results, Row]]:
    return ((table, row) for table in results.tables for row in table.rows)


def _frame(lines: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame(
        [[line.get(name) for name in columns] for line in lines], columns=columns, dtype=object
    )


def _names(table: Results, row: Row, settings: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the columns that name each of a row's runs. They are the run's own, and not its table's."""
    namesakes = Counter((each.recipe(each.shown), each.like, each.key.own_settings) for each in table.rows)
    is_ambiguous = namesakes[row.recipe(row.shown), row.like, row.key.own_settings] > 1
    suffix = row.suffix if is_ambiguous else marks([part for part in row.parts if part.is_custom])
    caveat = " ".join([*(part.caveat for part in row.parts if part.caveat), *row.mark_notes])
    for run in table.of(row).itertuples():
        recipe, spec = run.recipe, run.recipe.spec
        values = {
            "dataset": table.data.name,
            "recipe": recipe.stored_label + row.like_mark + suffix,
            "target": run.target,
            "seed": run.seed,
            "source": run.source,
            "trial": run.trial,
            "state": "done" if run.state == "done" else "unfinished",
            "preset": spec.preset,
            "protocol": spec.protocol,
            "run": run.stored and run.stored.id,
            "caveat": caveat,
        }
        own = recipe.settings | run.drawn
        if recipe.tuning and run.trial is None:
            own |= dict.fromkeys(recipe.searched)
            values |= {"run": None, "protocol": None}
        elif shared := {name: value for name, value in run.drawn.items() if "." not in name}:
            values["protocol"] = spec.replace(settings=spec.settings.model_copy(update=shared)).protocol
        yield values | {name: _plain(own.get(name)) for name in settings}


def _numbers(run: Any, metric: Metric) -> dict[str, Any]:
    cost = run.summary.cost
    scores = {
        name: getattr(run, name) for name in ("source_val", "val_domain", "in_domain_test", "all_domains")
    }
    return {
        **{name: None if pd.isna(score) else score for name, score in scores.items()},
        _column_of(metric): run.score,
        "accuracy": run.accuracy,
        "round": int(run.round),
        "model_sha256": run.model_sha256,
        "bytes_up": sum(cost.up.values()),
        "bytes_down": sum(cost.down.values()),
        "steps": cost.steps,
        "seconds": cost.seconds,
    }


def _differing_settings(results: Results) -> list[str]:
    """The shared settings and the parts' that have several values among these runs, or were searched."""
    values = defaultdict(set)
    for recipe in results.recipes:
        for name, value in recipe.settings.items():
            values[name].add(as_text(value))
    searched = {name for recipe in results.recipes for name in recipe.searched}
    return sorted(
        (name for name in values if len(values[name]) > 1 or name in searched), key=lambda n: "." in n
    )


def _further_columns(results: Results) -> list[str]:
    """The columns that only some protocols, metrics and rows fill."""
    tables = results.tables
    is_needed = {
        "trial": any(table.trial_count for table in tables),
        **{_column_of(table.metric): True for table in tables if table.metric is not ACCURACY},
        "source": any(row.by_source for row in results.rows),
        "val_domain": any(table.spec.validation_domains for table in tables),
        "in_domain_test": results.runs.in_domain_test.notna().any(),
        "all_domains": any(table.spec.settings.test_share for table in tables),
    }
    return [column for column in is_needed if is_needed[column]]


def _plain(value: object) -> object:
    return as_text(value) if isinstance(value, list) else value


def _column_of(metric: Metric) -> str:
    return metric.name.replace("-", "_")
