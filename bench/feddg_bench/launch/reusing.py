"""`--reuse`: counting the runs of other stores and of bundles as done."""

import logging
from collections import Counter, defaultdict
from dataclasses import replace

from feddg_bench.results.trials import chosen_cells, with_outcomes
from feddg_bench.store.bundle import as_stores
from feddg_bench.store.identity import PartSpec
from feddg_bench.store.merge import merge_run
from feddg_bench.store.plans import read_plans
from feddg_bench.store.runs import RunFolder, require_store
from feddg_bench.study.plan import Planned

log = logging.getLogger(__name__)


def with_reused_outcomes(planned: Planned) -> Planned:
    """Note how the trials of a search have ended in the other stores. A loser's run then isn't needed."""
    plan = planned.plan
    for store in as_stores(planned.study.reuse):
        require_store(store)
        if plan.trials:
            plan = with_outcomes(store, plan.with_outcomes_of(read_plans(store).plans))
    return replace(planned, plan=plan)


def as_if_copied(planned: Planned) -> Planned:
    """Point each job that the store lacks at another store that has it, for a dry run."""
    stores, jobs = as_stores(planned.study.reuse), []
    for job in planned.jobs:
        having = (
            store for store in [job.results, *stores] if RunFolder(store, job.spec.id).record_file.exists()
        )
        jobs.append(job.model_copy(update={"results": next(having, job.results)}) if stores else job)
    return replace(planned, jobs=jobs)


def copy_runs(planned: Planned) -> None:
    """Copy into the store what the other ones have of a study's runs."""
    plan = planned.plan
    stages: dict[str, list[PartSpec]] = defaultdict(list)
    for cell in chosen_cells(plan) if plan.trials else plan.cells:
        stages[cell.run] += filter(None, [plan.rows[cell.row].stage])
    for named, store in zip(planned.study.reuse, as_stores(planned.study.reuse), strict=True):
        verdicts = Counter[str]()
        for job in planned.jobs:
            source = RunFolder(store, job.spec.id)
            if not source.record_file.exists() or source.path == job.folder.path:
                continue
            # A further stage needs the run's model, which another machine couldn't train again bit for bit.
            if not source.model_files() and not all(source.stage_file(s).exists() for s in stages[source.id]):
                verdicts["lacks its model"] += 1
            else:
                merged = merge_run(source, job.folder)
                verdicts[merged.verdict] += 1
                for problem in merged.problems + ([merged.detail] if merged.verdict == "different" else []):
                    log.warning(problem)
        if verdicts:
            log.info(f"Copied {verdicts['copied']} run(s) from {named}.")
        else:
            log.warning(
                f"{named} has none of this study's runs. Their data, settings and code must be equal."
            )
