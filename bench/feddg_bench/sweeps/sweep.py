"""Running planned sweeps to their end, on any launcher."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from feddg_bench.config.request import Resources
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.errors import InputError, first_few
from feddg_bench.store.checkpoint import discard
from feddg_bench.store.locks import require_locks
from feddg_bench.store.queue import live_command
from feddg_bench.store.runs import RunFolder
from feddg_bench.store.searches import note_plain, read_cells, trial_runs
from feddg_bench.sweeps.caching import fill_caches
from feddg_bench.sweeps.launchers.backlog import Backlog
from feddg_bench.sweeps.plan import Sweep
from feddg_bench.sweeps.progress import Monitor

log = logging.getLogger(__name__)

_LIBRARIES = {"ray": "ray", "slurm": "submitit"}


def jobs_of(sweeps: Sequence[Sweep]) -> list[Job]:
    """List each training once, with the stages that any of the sweeps asks of it."""
    jobs: dict[str, Job] = {}
    for job in (job for sweep in sweeps for job in sweep.jobs):
        stages = {stage.id: stage for stage in [*jobs.get(job.spec.id, job).stages, *job.stages]}
        jobs[job.spec.id] = job.model_copy(update={"stages": list(stages.values())})
    return list(jobs.values())


def unfinished(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if not job.is_done()]


def run_sweeps(
    sweeps: Sequence[Sweep],
    resources: Resources,
    after_each: Callable[[Outcome], None] | None = None,
    as_trials: bool = False,
) -> list[Outcome]:
    """Train what isn't stored yet, and return the failures."""
    library = _LIBRARIES.get(resources.launcher)
    if library and not find_spec(library):
        raise InputError(
            f"--launcher {resources.launcher} needs {library}. Install it: pip install {library}"
        )
    jobs = jobs_of(sweeps)
    pending = unfinished(jobs)
    _discard_spent_checkpoints(jobs)
    trials = {job.spec.id for job in jobs} & trial_runs(read_cells(jobs[0].results))
    if not as_trials:
        note_plain(jobs[0].results, trials)
    if (keep := sweeps[0].request.keep_models) in ("selected", "all"):
        with contextlib.suppress(OSError):  # A read-only store.
            for run in trials:
                RunFolder(jobs[0].results, run).keep_at_least(keep)
    for summary in dict.fromkeys(sweep.summary for sweep in sweeps):
        log.info(summary)
    if unused := sorted(set.intersection(*(sweep.unused for sweep in sweeps))):
        log.warning(f"No recipe uses {first_few(unused)}, so the settings for that have no effect.")
    log.info(f"{len(jobs)} training(s), of which {len(jobs) - len(pending)} are done.")
    if len(pending) < len(jobs) and jobs[0].keep_models != "all":
        log.info("--keep-models leaves finished runs as they are. `bench store prune` removes their models.")
    if len(pending) < len(jobs) and jobs[0].log:
        log.info("--log writes nothing for finished runs. `bench report --history` has their curves.")
    if not pending:
        return []

    results = pending[0].results
    check_writable(results)
    require_locks(results)
    fill_caches(pending, resources)
    asked_by = {job.spec.id: sweep for sweep in sweeps for job in sweep.jobs}
    with live_command(results) as command:
        for job in pending:
            job.folder.note_plan(asked_by[job.spec.id].plan_of(job, command))
        launch = import_module(f"feddg_bench.sweeps.launchers.{resources.launcher}").launch
        with Monitor(pending) as monitor:

            def report(outcome: Outcome) -> None:
                monitor.finished(outcome)
                if after_each:
                    after_each(outcome)

            backlog = Backlog(pending, report)
            launch(backlog, resources)
    return backlog.failures


def _discard_spent_checkpoints(jobs: Sequence[Job]) -> None:
    """Delete the checkpoints of finished runs, which a kill just after the record's write leaves."""
    for folder in (job.folder for job in jobs):
        if folder.checkpoint_folder.exists() and folder.is_done(stages=()):
            with contextlib.suppress(OSError):  # A read-only store.
                discard(folder.checkpoint_folder)


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Can't write to the folder '{folder}': {error.strerror}. Choose another."
        ) from error
