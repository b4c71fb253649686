"""Choosing among a search's trials, by validation alone."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from feddg_bench.results.selection import rule_named
from feddg_bench.store.index import StoredRun
from feddg_bench.store.plans import SEARCH_SEED, Cell, Plan, read_plans

if TYPE_CHECKING:
    from feddg_bench.results.lines import Line

Trial = TypeVar("Trial", "Line", Cell)


def outcome(run: StoredRun, rule: str) -> dict[str, Any]:
    """What the store says of a trial now: its `validation` score, or that it has `diverged`, or nothing."""
    if summary := run.summary:
        by = rule_named(rule)
        return {"validation": by.validation(by.model_of(summary) or summary.selected), "diverged": False}
    return {"diverged": True} if run.folder.has_diverged() else {}


def with_outcomes(store: Path, plan: Plan) -> Plan:
    """Note in each trial's cell how it has ended, if it has."""
    cells = [
        cell.model_copy(update=outcome(StoredRun(store, cell.run), plan.search_rule)) for cell in plan.cells
    ]
    return plan.model_copy(update={"cells": cells})


def has_ended(trial: "Line | Cell") -> bool:
    return trial.validation is not None or trial.diverged


def leading(trials: Sequence[Trial]) -> Trial | None:
    """The best trial so far. Ties go to the earlier one, and one with no score never leads."""
    scored = (trial for trial in trials if trial.validation is not None)
    return max(scored, key=lambda trial: trial.validation or 0, default=None)


def winner(trials: Sequence[Trial]) -> Trial | None:
    """The best trial, once all have ended."""
    return leading(trials) if all(map(has_ended, trials)) else None


def chosen_cells(plan: Plan) -> list[Cell]:
    """The reported cells of a search whose trials are chosen by now."""
    winners = ((own, winner(deciding)) for own, deciding in plan.choices if own[0].seed != SEARCH_SEED)
    return [own[best.trial or 0] for own, best in winners if best]


def may_show_target(store: Path, run: str) -> bool:
    """Tell whether a run was asked for by itself, or has won a search."""
    stored = read_plans(store)
    searches = (with_outcomes(store, plan) for plan in stored.plans if run in plan.trials)
    return stored.has_own_row(run) or any(cell.run == run for each in searches for cell in chosen_cells(each))


def best_or_pending(trials: "Sequence[Line]") -> "Line":
    """The winner's line. Until there is one, a line with no trial, whose run says what is wrong."""
    if best := winner(trials):
        return best
    pending = [trial for trial in trials if not has_ended(trial)]
    failed = (trial for trial in pending if trial.stored and trial.stored.folder.failure())
    return next(failed, (pending or trials)[0])._replace(trial=None, drawn={})


def expected_best(scores: Sequence[float]) -> list[float]:
    """For each k from 1, the mean of the best score over all sets of k of these trials."""
    ordered, count = sorted(scores), len(scores)
    return [
        sum(score * (math.comb(below, k - 1) / math.comb(count, k)) for below, score in enumerate(ordered))
        for k in range(1, count + 1)
    ]
