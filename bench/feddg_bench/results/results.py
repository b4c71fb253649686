"""Runs with their scores, as one frame."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from feddg_bench.results import scoring
from feddg_bench.results.lines import Line
from feddg_bench.results.metrics import ACCURACY, METRICS, Metric
from feddg_bench.results.records import RowReader
from feddg_bench.results.rows import Row, differing
from feddg_bench.results.selection import Rule
from feddg_bench.store.identity import DataSpec, RunSpec
from feddg_bench.store.index import Summary
from feddg_bench.store.records import Cost, Environment
from feddg_bench.system.files import file_stem

LEFT_OUT = "left out"
"""The state of a tuned cell whose chosen trial a filter has passed over."""


@dataclass(frozen=True, eq=False)
class Results:
    """The runs of some rows. Each of its `tables` has one data set, partition, backbone and budget."""

    runs: pd.DataFrame
    """A line for each row, target, seed and source, with the columns of `Line` and of `scoring`. A search has
    only its chosen trials here."""
    trials: pd.DataFrame
    """A line for each trial, with no score of a target."""
    rule: Rule
    asked_metric: Metric | None = None
    """Without one, a table shows the metric that its runs select by."""
    stores: Sequence[Path] = ()
    load_unfiltered: "Callable[[], Results] | None" = None
    _reader: RowReader = field(default_factory=RowReader)

    @property
    def unfiltered(self) -> "Results":
        """The results of the same protocols, with all that a filter has left out."""
        return self.load_unfiltered() if self.load_unfiltered else self

    # Its rows

    @cached_property
    def _by_row(self) -> dict[Row, pd.DataFrame]:
        return dict(list(self.runs.groupby("row", sort=False)))

    @cached_property
    def rows(self) -> list[Row]:
        return list(self._by_row)

    def of(self, row: Row) -> pd.DataFrame:
        """A row's lines."""
        return self._by_row[row]

    @cached_property
    def _done(self) -> dict[Row, pd.DataFrame]:
        return {row: lines[lines.state == "done"] for row, lines in self._by_row.items()}

    def done(self, row: Row) -> pd.DataFrame:
        return self._done[row]

    def only(self, rows: Iterable[Row] | Mapping[Row, Row]) -> "Results":
        """The results of these rows, in their order. A mapping gives each a renamed copy to stand as."""
        originals = rows if isinstance(rows, Mapping) else {row: row for row in rows}
        runs = [self.of(old).assign(row=new) for new, old in originals.items()]
        trials = [
            self._trials_of[old].assign(row=new) for new, old in originals.items() if old in self._trials_of
        ]
        trials = trials or [self.trials[:0]]
        return replace(
            self, runs=pd.concat(runs, ignore_index=True), trials=pd.concat(trials, ignore_index=True)
        )

    @cached_property
    def _trials_of(self) -> dict[Row, pd.DataFrame]:
        return dict(list(self.trials.groupby("row", sort=False)))

    @cached_property
    def tables(self) -> "list[Results]":
        by_key = defaultdict(list)
        for row in self.rows:
            by_key[row.key.table].append(row)
        return list(map(self.only, by_key.values()))

    @cached_property
    def trainings(self) -> "Results":
        """The same trainings, without the stages that share them."""
        if not any(row.stage for row in self.rows):
            return self
        plain = {row.key: row for row in self.rows if not row.stage}
        lines = {
            (run.row, run.target, run.seed, run.source): run._asdict() for run in self.runs.itertuples(False)
        }
        found: dict[tuple[Any, ...], Any] = {
            place: line for place, line in lines.items() if not place[0].stage
        }
        for (row, *place), line in lines.items():
            bare = plain.setdefault(row.key._replace(stage=""), replace(row, stage=None, given_title=""))
            if row.stage and not found.get((bare, *place), {}).get("stored"):
                own = Line(*(line[name] for name in Line._fields))._replace(recipe=bare)
                found[bare, *place] = scored_line(bare, own, self.rule, self.asked_metric)
        standing_as = {row: plain[row.key._replace(stage="")] for row in self.rows}
        trials = self.trials.assign(row=self.trials.row.map(standing_as))
        trials = trials.drop_duplicates(["row", "target", "seed", "source", "trial"])
        return replace(self, runs=runs_frame(found.values()), trials=trials)

    @cached_property
    def unfinished(self) -> dict[Row, pd.DataFrame]:
        """The history of each training's runs that have begun and not ended."""
        trainings = self.trainings
        begun = (
            row for row in trainings.rows if trainings.of(row).state.isin(["unfinished", "failed"]).any()
        )
        found = {row: trainings.history(row).query("state != 'done'") for row in begun}
        return {row: rounds for row, rounds in found.items() if len(rounds)}

    @property
    def federated(self) -> list[Row]:
        return [row for row in self.rows if not row.is_reference]

    # What a table's rows share

    @property
    def spec(self) -> RunSpec:
        return self.rows[0].spec

    @property
    def data(self) -> DataSpec:
        return self.spec.data

    @property
    def metric(self) -> Metric:
        return metric_of(self.rows[0], self.rule, self.asked_metric)

    @property
    def trial_count(self) -> int:
        """The trials that each row was given for each target and seed. 0 if it isn't tuned."""
        tuning = self.rows[0].tuning
        return tuning.trials if tuning else 0

    @cached_property
    def recipes(self) -> list[Row]:
        """Each way in which its runs were asked for."""
        return list(self.runs.recipe.unique())

    @cached_property
    def digest(self) -> str:
        """Its protocol if it has only one, and otherwise its comparison key."""
        protocols = {recipe.spec.protocol for recipe in self.recipes}
        return protocols.pop() if len(protocols) == 1 else self.spec.comparison

    @cached_property
    def name(self) -> str:
        """The start of its files' names and LaTeX labels."""
        tuning = self.rows[0].tuning
        tuned = f"-tuned{tuning.trials}{'-once' if tuning.search == 'once' else ''}" if tuning else ""
        return f"{self.data_name}-{self.digest[:6]}{tuned}{self.rule.suffix}{self.metric.suffix}"

    @property
    def data_name(self) -> str:
        return file_stem(self.data.name) or "data"

    @cached_property
    def shared_settings(self) -> dict[str, Any]:
        """The settings that belong to no part and are the same in all of its runs."""
        left_out = {*differing(self.recipes), *self.data.idle_settings}
        left_out.update(*(row.searched for row in self.rows))
        return {k: v for k, v in self.spec.settings.model_dump(mode="json").items() if k not in left_out}

    @cached_property
    def targets(self) -> list[str]:
        asked = set(self.runs.target)
        return [domain for domain in self.data.domains if domain in asked]

    def letter(self, domain: str) -> str:
        return self.data.letters[self.data.domains.index(domain)]

    # One row's numbers

    @cached_property
    def _seeds(self) -> dict[Row, list[int]]:
        return {row: sorted(set(self.of(row).seed)) for row in self.rows}

    def seeds(self, row: Row) -> list[int]:
        return self._seeds[row]

    @cached_property
    def _cells(self) -> dict[Row, pd.DataFrame]:
        return {
            row: _over_sources(self.of(row), self.rule) if row.by_source else self.done(row)
            for row in self.rows
        }

    def cells(self, row: Row) -> pd.DataFrame:
        """The scores of each target and seed that is done."""
        return self._cells[row]

    @cached_property
    def _by_seed(self) -> dict[tuple[Row, str], pd.DataFrame]:
        return {}

    def by_seed(self, row: Row, measure: str = "score") -> pd.DataFrame:
        """A row's scores with a line for each seed and a column for each target."""
        if (row, measure) not in self._by_seed:
            scores = self.cells(row).pivot(index="seed", columns="target", values=measure)
            self._by_seed[row, measure] = scores.reindex(columns=self.targets)
        return self._by_seed[row, measure]

    def scores(self, row: Row, target: str | None = None, measure: str = "score") -> pd.Series:
        """A row's scores by seed. Without a target: the average of each seed that has every target."""
        scores = self.by_seed(row, measure)
        return (scores[target] if target else scores.mean(axis=1, skipna=False)).dropna()

    def asked_scores(self, row: Row) -> pd.DataFrame:
        """The same as `by_seed`, on the targets that this row was asked for."""
        lines = self.of(row)
        asked = set(lines.target[lines.stored.notna()])
        return self.by_seed(row)[[target for target in self.targets if target in asked]]

    def gaps(self, row: Row) -> list[tuple[str, int]]:
        """The targets and seeds that a row lacks."""
        cells, lines = self.cells(row), self.of(row)
        passed_over = lines[lines.state == LEFT_OUT]
        there = {place for own in (cells, passed_over) for place in zip(own.target, own.seed, strict=True)}
        return [place for place in product(self.targets, self.seeds(row)) if place not in there]

    def searches(self, row: Row) -> dict[tuple[str, int, str | None], list[Any]]:
        """A tuned row's trials, for each target, seed and source that was searched."""
        found = defaultdict(list)
        for trial in self._trials_of.get(row, self.trials[:0]).itertuples():
            found[trial.target, trial.seed, trial.source].append(trial)
        return found

    def costs(self, row: Row, frozen_counted: bool) -> list[Cost]:
        """The costs of a row's runs that counted frozen layers as traffic, or of the others."""
        costs = (summary.cost for summary in self.summaries(row))
        has_frozen = bool(row.spec.settings.freeze)
        return [cost for cost in costs if (has_frozen and not cost.frozen_left_out) == frozen_counted]

    def summaries(self, *rows: Row) -> list[Summary]:
        """Those of the rows' finished runs."""
        return [summary for row in rows for summary in self.done(row).summary]

    def environments(self, *rows: Row) -> list[Environment]:
        return [environment for summary in self.summaries(*rows) for environment in summary.environments]

    def history(self, row: Row) -> pd.DataFrame:
        """A line for each round and participant of a row's runs, the unfinished ones' too."""
        return self._reader.history(self.of(row), self.rule)

    def class_scores(self, row: Row) -> pd.DataFrame:
        """A row's mean recall and F1 by target and class. Empty if a run kept no counts by class."""
        return self._reader.class_scores(self.of(row), self.rule)


def metric_of(row: Row, rule: Rule, asked: Metric | None) -> Metric:
    return asked or (ACCURACY if rule.reads_target else METRICS[row.spec.settings.metric])


def scored_line(row: Row, line: Line, rule: Rule, metric: Metric | None) -> dict[str, Any]:
    return {"row": row} | line._asdict() | scoring.scored(line, rule, metric_of(row, rule, metric))


def runs_frame(lines: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    columns = ["row", *Line._fields, *scoring.COLUMNS]
    # As objects, so that pandas leaves each None as it is.
    frame = pd.DataFrame(
        [[line.get(name) for name in columns] for line in lines], columns=columns, dtype=object
    )
    return frame.astype({"seed": int} | dict.fromkeys(scoring.SCORES, float))


def _over_sources(lines: pd.DataFrame, rule: Rule) -> pd.DataFrame:
    """Average each cell that has all of its sources. An oracle takes the best source too."""
    whole = lines.groupby(["target", "seed"]).filter(lambda cell: (cell.state == "done").all())
    by_cell = whole.groupby(["target", "seed"], as_index=False)
    if rule.reads_target:
        return whole.sort_values("score", kind="stable").groupby(["target", "seed"]).tail(1)
    return by_cell[list(scoring.SCORES)].mean()
