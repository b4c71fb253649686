"""Training what the store lacks of a planned study, on any launcher."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from feddg_bench.config.study import WHILE_LEADING, Resources
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.errors import InputError, first_few
from feddg_bench.launch import searching
from feddg_bench.launch.backlog import Backlog
from feddg_bench.launch.progress import Monitor
from feddg_bench.launch.reusing import copy_runs, with_reused_outcomes
from feddg_bench.results.trials import with_outcomes
from feddg_bench.store.checkpoint import discard
from feddg_bench.store.claims import Claim
from feddg_bench.store.locks import require_locks
from feddg_bench.store.plans import Plan, read_plans, unnamed_runs_among, write_plan
from feddg_bench.store.queue import live_command
from feddg_bench.study.caching import fill_caches
from feddg_bench.study.plan import Planned
from feddg_bench.system.files import require_writable

log = logging.getLogger(__name__)

_LIBRARIES = {"ray": "ray", "slurm": "submitit"}


def as_the_store_has_it(planned: Planned) -> Planned:
    """Add what the store knows of a search's trials, and drop the jobs of those that need not run again."""
    store = planned.study.results.absolute()
    if not planned.study.trials:
        return planned
    stored = read_plans(store)
    plan = planned.plan.with_outcomes_of(stored.plans)
    plan = plan.model_copy(update={"also_plain": unnamed_runs_among(plan.trials, store, stored)})
    return replace(planned, plan=plan, jobs=searching.open_trials(plan, planned.jobs))


def train(planned: Planned, resources: Resources) -> tuple[Plan, list[Outcome]]:
    """Train what isn't stored yet. Return the plan with its trials' outcomes, and the failures."""
    library = _LIBRARIES.get(resources.launcher)
    if library and not find_spec(library):
        raise InputError(
            f"--launcher {resources.launcher} needs {library}. Install it: pip install {library}"
        )
    store, every_job = planned.jobs[0].results, planned.jobs
    if planned.study.reuse:
        planned = with_reused_outcomes(planned)
        require_writable(store)
        require_locks(store)
        write_plan(store, as_the_store_has_it(planned).plan)  # First, so that no trial shows as a plain run.
        copy_runs(planned)
    planned = as_the_store_has_it(planned)
    plan, pending = planned.plan, [job for job in planned.jobs if not job.is_done()]
    _announce(planned, len(pending))
    if pending:
        require_writable(store)
        require_locks(store)
        write_plan(store, plan)
    with contextlib.suppress(OSError):  # A read-only store can still be reported on.
        write_plan(store, plan)
        _tidy(planned)
    if not planned.study.trials:
        return plan, launch(pending, planned, resources)

    losers = searching.Losers(store, plan) if planned.study.models_kept == WHILE_LEADING else None
    if planned.study.keep_models == "none" and any(row.stage for row in plan.rows):
        pending = [job.model_copy(update={"keep_models": "selected"}) for job in pending]
    failures = launch(pending, planned, resources, losers.after if losers else None)
    plan = with_outcomes(store, plan)
    with contextlib.suppress(OSError):
        write_plan(store, plan)
    failures = [failure for failure in failures if not failure.diverged]
    return plan, failures + _follow_winners(replace(planned, plan=plan, jobs=every_job), resources)


def _follow_winners(planned: Planned, resources: Resources) -> list[Outcome]:
    """Run the chosen trials' stages, and train their repeats as plain runs."""
    jobs, trials = searching.jobs_of_winners(planned.plan, planned.jobs), planned.plan.competing_runs
    if staged := [job for job in jobs if job.spec.id in trials]:
        log.info("Running the chosen trials' stages.")
    failures = [failure for failure in launch(staged, planned, resources) if not failure.diverged]
    kept = planned.study.keep_models or "all"
    as_plain = {"keep_models": kept, "is_trial": False}
    if repeats := [job.model_copy(update=as_plain) for job in jobs if job.spec.id not in trials]:
        log.info(f"{len(repeats)} more training(s) take the chosen settings.")
    return failures + launch(
        repeats, replace(planned, study=planned.study.replace(keep_models=kept)), resources
    )


def _announce(planned: Planned, pending: int) -> None:
    study, done = planned.study, len(planned.jobs) - pending
    for paragraph in planned.summary:
        log.info(paragraph)
    if planned.unused:
        log.warning(
            f"No recipe uses {first_few(sorted(planned.unused))}, so the settings for that have no effect."
        )
    log.info(f"{len(planned.jobs)} training(s), of which {done} are done.")
    if done and study.keep_models in ("selected", "none"):
        log.info("--keep-models leaves finished runs as they are. `bench store prune` removes their models.")
    if done and study.log:
        log.info("--log writes nothing for finished runs. `bench report --history` has their curves.")


def _tidy(planned: Planned) -> None:
    """Protect the models that this study wants from a search, and delete finished runs' checkpoints."""
    for job in planned.jobs:
        if job.keep_models in ("selected", "all"):
            job.folder.keep_at_least(job.keep_models)
        # A kill just after the record's write leaves one.
        if job.folder.checkpoint_folder.exists() and job.folder.is_done(stages=()):
            discard(job.folder.checkpoint_folder)


def launch(
    jobs: Sequence[Job],
    planned: Planned,
    resources: Resources,
    after_each: Callable[[Outcome], None] | None = None,
) -> list[Outcome]:
    """Claim these jobs' runs and execute them. Return the failures."""
    if not jobs:
        return []
    fill_caches(jobs, resources)
    studies = {cell.run: planned.plan.rows[cell.row].study for cell in planned.plan.cells}
    with live_command(jobs[0].results) as command:
        for job in jobs:
            claim = Claim(
                spec=job.spec,
                stages=job.stages,
                study=studies[job.spec.id] or planned.study,
                keep_models=planned.study.models_kept,
                files=job.part_files,
                command=command,
            )
            job.folder.note_claim(claim)
        with Monitor(jobs) as monitor:

            def report(outcome: Outcome) -> None:
                monitor.finished(outcome)
                if after_each:
                    after_each(outcome)

            backlog = Backlog(jobs, report)
            import_module(f"feddg_bench.launch.{resources.launcher}").launch(backlog, resources)
    return backlog.failures
