"""What only whole records hold: a row's rounds, and its scores by class."""

import os
import pickle
import tempfile
import weakref
from operator import attrgetter
from typing import Any

import pandas as pd

from feddg_bench.results.metrics import by_class
from feddg_bench.results.selection import Rule
from feddg_bench.store.records import Record, Round, logged_column

_MOST_BYTES_IN_MEMORY = 10_000_000
CLIENT_SCORES = ("weight", "local_loss", "global_loss", "local_accuracy", "global_accuracy")
ROUND_SCORES = ("source_val", "target_accuracy", "bytes_sent", "val_domain")
_client_scores, _round_scores = attrgetter(*CLIENT_SCORES), attrgetter(*ROUND_SCORES)


class RowReader:
    """Parses a row's records once, for every table, plot and page."""

    def __init__(self) -> None:
        # A large store's histories wait on disk, as they would take hundreds of megabytes.
        self._histories = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._histories.close)
        self._read: dict[object, tuple[int, pd.DataFrame]] = {}
        """For each row: where its history starts, and its class means."""

    def history(self, lines: pd.DataFrame, rule: Rule) -> pd.DataFrame:
        self._histories.seek(self._once(lines, rule)[0])
        return pickle.load(self._histories)

    def class_scores(self, lines: pd.DataFrame, rule: Rule) -> pd.DataFrame:
        return self._once(lines, rule)[1]

    def _once(self, lines: pd.DataFrame, rule: Rule) -> tuple[int, pd.DataFrame]:
        key = lines.row.iloc[0].key, tuple(lines.stored), tuple(lines.target)
        if key not in self._read:
            history, classes = _read_row(lines, rule)
            self._read[key] = self._histories.seek(0, os.SEEK_END), classes
            pickle.dump(history, self._histories)
        return self._read[key]


def _read_row(lines: pd.DataFrame, rule: Rule) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the history and the class means of a row's lines. `run` is a line's place among them."""
    turns: list[tuple[Any, ...]] = []
    logged, classes, has_counts = [], [], True
    records: dict[object, Record | None] = {}
    for place, line in enumerate(lines.itertuples(index=False)):
        if line.state == "done":
            if line.stored not in records:
                # A training that serves several targets is kept, so that it is parsed once.
                records = records if line.recipe.spec.shared_targets else {}
                records[line.stored] = line.stored.folder.record()
            record = records[line.stored]
            assert record
            rounds = record.rounds
            classes += (own := _class_scores(line, record, rule))
            has_counts = has_counts and bool(own)
        else:
            has_rounds = line.state in ("unfinished", "failed") and not line.recipe.tuning
            rounds = line.stored.folder.history_so_far() if has_rounds else []
        for number, played in enumerate(rounds):
            turns += _turns(place, number, played.on_target(line.target))
            logged += [client.logged for client in played.clients]
    means = pd.DataFrame(classes if has_counts else [], columns=["target", "name", "recall", "f1"])
    return _history(lines, turns, logged), means.groupby(["target", "name"], sort=False).mean()


def _turns(run: int, number: int, played: Round) -> list[tuple[Any, ...]]:
    scores = _round_scores(played)
    return [(run, number, client.client, *_client_scores(client), *scores) for client in played.clients]


def _history(lines: pd.DataFrame, turns: list[tuple[Any, ...]], logged: list[dict[str, Any]]) -> pd.DataFrame:
    history = pd.DataFrame(turns, columns=["run", "round", "client", *CLIENT_SCORES, *ROUND_SCORES])
    # Small types, since a large store has millions of turns.
    types = {"run": "int32", "round": "int32", "client": "category", "bytes_sent": "int64"}
    history = history.astype(dict.fromkeys([*CLIENT_SCORES, *ROUND_SCORES], float) | types)
    of_lines = lines[["target", "seed", "state"]].astype(
        {"target": "category", "seed": "int32", "state": "category"}
    )
    numbers = pd.DataFrame(logged if any(logged) else None, dtype=float).rename(columns=logged_column)
    return pd.concat([of_lines.iloc[history.run].reset_index(drop=True), history, numbers], axis=1)


def logged_columns(history: pd.DataFrame) -> list[str]:
    """The columns of the numbers that clients logged."""
    return list(history.columns[history.columns.get_loc(ROUND_SCORES[-1]) + 1 :])


def _class_scores(line: Any, record: Record, rule: Rule) -> list[tuple[str, str, float, float]]:
    folder, stage = line.stored.folder, line.recipe.stage
    scored = folder.stage_record(folder.stage_file(stage), record) if stage else rule.model_of(record)
    if not (counts := scored and scored.counts.get(line.target)):
        return []
    names = record.spec.data.classes
    return [(line.target, names[label], score.recall, score.f1) for label, score in by_class(counts)]
