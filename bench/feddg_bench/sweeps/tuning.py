"""Running a planned search: its trials, the models that are kept, and the chosen trials' stages."""

import contextlib
import dataclasses
from collections import defaultdict
from pathlib import Path

from filelock import Timeout

from feddg_bench.analysis.arranging import arrange
from feddg_bench.analysis.entries import Entry, tuned_entries
from feddg_bench.analysis.results import Group
from feddg_bench.analysis.selection import rule_named
from feddg_bench.analysis.trials import leader, with_outcomes
from feddg_bench.config.request import WHILE_LEADING, Resources
from feddg_bench.engine.jobs import Outcome
from feddg_bench.store import searches
from feddg_bench.store.checkpoint import discard
from feddg_bench.store.index import StoredRun, unlisted_run
from feddg_bench.store.runs import RunFolder
from feddg_bench.sweeps.plan import Sweep
from feddg_bench.sweeps.searching import PlannedSearch
from feddg_bench.sweeps.sweep import check_writable, run_sweeps
from feddg_bench.system.files import remove


def open_trials(search: PlannedSearch) -> Sweep:
    """The search's sweep, less the trials that have diverged and the losers whose folders were deleted."""
    results, planned = search.sweep.jobs[0].results, {cell.id for cell in search.cells}
    stored = [cell for cell in searches.read_cells(results) if cell.id in planned]
    lost = {t.run for cell in stored for t in cell.trials if t.diverged or t.validation is not None}
    lost -= {cell.trials[best].run for cell in stored if (best := leader(cell.trials)) is not None}
    jobs = [
        job
        for job in search.sweep.jobs
        if job.folder.record_file.exists() or not (job.spec.id in lost or job.folder.has_diverged())
    ]
    return dataclasses.replace(search.sweep, jobs=jobs)


def run_search(search: PlannedSearch, resources: Resources, keep_losers: bool) -> list[Outcome]:
    """Train the open trials, and then the winners' stages. Return the failures, divergences aside."""
    results = search.sweep.jobs[0].results
    check_writable(results)
    stored = {cell.id: cell for cell in searches.read_cells(results)}
    new_trials = searches.trial_runs(search.cells) - searches.trial_runs(stored.values())
    searches.note_plain(results, {run for run in new_trials if (results / run).exists()})
    for cell in search.cells:
        if cell.id not in stored:
            searches.write_cell(results, stored.setdefault(cell.id, cell))

    sweep, tidier = open_trials(search), _Tidier(results, list(stored.values()))
    if not keep_losers:
        sweep = dataclasses.replace(
            sweep, request=dataclasses.replace(sweep.request, keep_models=WHILE_LEADING)
        )
    if any(cell.stage for cell in search.cells) and sweep.request.keep_models == "none":
        sweep = dataclasses.replace(
            sweep, jobs=[j.model_copy(update={"keep_models": "selected"}) for j in sweep.jobs]
        )
    failures = (
        run_sweeps([sweep], resources, None if keep_losers else tidier.after, as_trials=True)
        if sweep.jobs
        else []
    )
    entries = _entries(search)
    for entry in entries:
        assert entry.contest
        searches.write_cell(results, entry.contest.cell.model_copy(update={"trials": entry.contest.trials}))

    by_id, staged = {job.spec.id: job for job in search.sweep.jobs}, []
    for entry in entries:
        if entry.stage and entry.summary and not entry.done:
            staged.append(by_id[entry.folder.id].model_copy(update={"stages": [entry.stage]}))
    if staged:
        stages = dataclasses.replace(sweep, jobs=staged, summary="Running the chosen trials' stages.")
        failures += run_sweeps([stages], resources, as_trials=True)
    return [failure for failure in failures if not failure.diverged]


def search_groups(*planned: PlannedSearch) -> list[Group]:
    """Arrange the chosen trials of just these searches."""
    entries = [entry for search in planned for entry in _entries(search)]
    return arrange(entries, rule_named(planned[0].cells[0].tuning.rule))


def _entries(search: PlannedSearch) -> list[Entry]:
    results = search.sweep.jobs[0].results
    stored = {cell.id: cell.trials for cell in searches.read_cells(results)}
    cells = [cell.model_copy(update={"trials": stored.get(cell.id, cell.trials)}) for cell in search.cells]
    return tuned_entries(results, cells, {})


class _Tidier:
    """Deletes a trial's models as soon as it has lost in every search, unless a user has asked for them."""

    def __init__(self, results: Path, cells: list[searches.SearchedCell]) -> None:
        self._results = results
        self._cells: dict[str, list[searches.SearchedCell]] = defaultdict(list)
        self._finished: dict[str, StoredRun] = {}
        for cell in cells:
            for trial in cell.trials:
                self._cells[trial.run].append(cell)

    def after(self, outcome: Outcome) -> None:
        for run in searches.trial_runs(self._cells[outcome.run]):
            folder = RunFolder(self._results, run)
            ended = folder.has_diverged() or (folder.model_files() and self._read(run).summary)
            if ended and run not in map(self._leading_run, self._cells[run]):
                self._delete_weights(folder)

    def _leading_run(self, cell: searches.SearchedCell) -> str | None:
        best = leader(with_outcomes(cell, self._read))
        return None if best is None else cell.trials[best].run

    def _read(self, run: str) -> StoredRun:
        found = self._finished.get(run) or unlisted_run(self._results, run, self._cells[run][0].spec)
        return self._finished.setdefault(run, found) if found.summary else found

    def _delete_weights(self, folder: RunFolder) -> None:
        with contextlib.suppress(Timeout), folder.lock().acquire(blocking=False):
            if (plan := folder.plan()) and plan.request.keep_models == WHILE_LEADING:
                discard(folder.checkpoint_folder)
                for file in folder.model_files():
                    remove(file)
