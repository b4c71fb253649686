"""What a search needs beyond its trials' training: the losers' removal, and the winners' further jobs."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from feddg_bench.config.study import WHILE_LEADING
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.results.trials import chosen_cells, has_ended, leading, outcome, winner
from feddg_bench.store.checkpoint import discard
from feddg_bench.store.identity import PartSpec
from feddg_bench.store.index import StoredRun
from feddg_bench.store.plans import Plan, read_plans
from feddg_bench.store.runs import RunFolder
from feddg_bench.system.files import remove


def open_trials(plan: Plan, jobs: Sequence[Job]) -> list[Job]:
    """The competing trials, less those that have diverged, and the losers whose folders were deleted."""
    competing, lost = plan.competing_runs, {cell.run for cell in plan.cells if has_ended(cell)}
    lost -= {best.run for trials in plan.trial_sets if (best := leading(trials))}
    return [
        job
        for job in jobs
        if job.spec.id in competing
        if job.folder.record_file.exists() or not (job.spec.id in lost or job.folder.has_diverged())
    ]


def jobs_of_winners(plan: Plan, jobs: Sequence[Job]) -> list[Job]:
    """The jobs that the chosen trials still need: their stages, and their repeats on other seeds and rows."""
    stages: dict[str, dict[str, PartSpec]] = {}
    for cell in chosen_cells(plan):
        own = stages.setdefault(cell.run, {})
        if stage := plan.rows[cell.row].stage:
            own[stage.id] = stage
    chosen = (
        job.model_copy(update={"stages": list(stages[job.spec.id].values())})
        for job in jobs
        if job.spec.id in stages
    )
    return [job for job in chosen if not job.is_done()]


def expected_repeats(plan: Plan, jobs: Sequence[Job]) -> list[Job]:
    """The jobs that repeat a search's choice. Until it is made, trial 0 stands in."""
    runs = {
        own[(winner(deciding) or own[0]).trial or 0].run
        for own, deciding in plan.choices
        if own is not deciding
    }
    runs -= plan.competing_runs
    return [job for job in jobs if job.spec.id in runs]


class _TrialSet(NamedTuple):
    """Identifies the trials that compete for one cell."""

    rule: str
    first_run: str
    last_run: str


class Losers:
    """Deletes a trial's models as soon as it has lost in every search, unless a user has asked for them."""

    def __init__(self, store: Path, plan: Plan) -> None:
        self._store = store
        self._leaders: dict[_TrialSet, tuple[float, int, str]] = {}
        """For each set of trials: the best score so far, minus that trial's number, and its run."""
        self._entries: dict[str, list[tuple[_TrialSet, int]]] = defaultdict(list)
        """For each run: the sets that it is a trial of, with its number there."""
        # Another search that shares a trial may still need its model.
        for each in [plan, *(other for other in read_plans(store).plans if other.trials & plan.trials)]:
            for trials in each.trial_sets:
                trial_set = _TrialSet(each.search_rule, trials[0].run, trials[-1].run)
                for number, trial in enumerate(trials):
                    self._entries[trial.run].append((trial_set, number))
        for run in self._entries:
            self._enter(run)

    def after(self, finished: Outcome) -> None:
        for run in self._enter(finished.run):
            if all(self._leaders.get(key, (0, 0, ""))[2] != run for key, _ in self._entries[run]):
                self._delete_weights(RunFolder(self._store, run))

    def _enter(self, run: str) -> set[str]:
        """Set a run against its sets' leaders. If it has ended, return it and the runs that it has beaten."""
        stored, candidates = StoredRun(self._store, run), set()
        for trial_set, number in self._entries[run]:
            if ended := outcome(stored, trial_set.rule):
                candidates.add(run)
            if "validation" in ended:
                rivals = [(ended["validation"], -number, run), *filter(None, [self._leaders.get(trial_set)])]
                self._leaders[trial_set] = max(rivals)
                candidates |= {each for *_, each in rivals}
        return candidates

    def _delete_weights(self, folder: RunFolder) -> None:
        with contextlib.suppress(Timeout), folder.lock().acquire(blocking=False):
            if (claim := folder.claim()) and claim.keep_models == WHILE_LEADING:
                discard(folder.checkpoint_folder)
                for file in folder.model_files():
                    remove(file)
