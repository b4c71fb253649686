"""`--dry-run`: the trainings of a study, and their time and disk from a few timed steps."""

import math
from collections.abc import Sequence
from datetime import timedelta

import torch

from feddg_bench.config.study import Resources
from feddg_bench.engine.devices import choose_device, configured
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.rates import Rates, measure_rates
from feddg_bench.engine.run import feature_cache
from feddg_bench.launch.local import usable_gpus, worker_devices
from feddg_bench.launch.reusing import as_if_copied, with_reused_outcomes
from feddg_bench.launch.searching import expected_repeats
from feddg_bench.launch.training import as_the_store_has_it
from feddg_bench.reporting.tables.render import as_text
from feddg_bench.reporting.tables.table import Table, cells, size_text
from feddg_bench.study.caching import cache_workers, distinct_caches
from feddg_bench.study.plan import Planned
from feddg_bench.study.workload import Workload, workload


def dry_run(planned: Planned, resources: Resources) -> str:
    """List the trainings with their states, and estimate those that are left."""
    planned = as_if_copied(with_reused_outcomes(planned))
    known = as_the_store_has_it(planned)
    repeats = expected_repeats(known.plan, planned.jobs)
    jobs = known.jobs + repeats
    pending = [job for job in jobs if not job.is_done()]
    done = {job.spec.id: job.folder.rounds_done() for job in pending}
    body = []
    for job in jobs:
        spec, stages = job.spec, " ".join(stage.label for stage in job.stages)
        state = _state(job, done.get(spec.id))
        body.append(cells(spec.id, spec.data.name, spec.marked_recipe, stages, spec.place, spec.seed, state))
    notes = [f"{len(jobs)} training(s): {len(jobs) - len(pending)} done, {len(pending)} to do."]
    if repeats:
        notes.append(
            f"The last {len(repeats)} take a search's choice, and show the defaults until it is made."
        )
    if untrained := [job for job in pending if not job.folder.is_done([])]:
        notes.append(_estimate(untrained, done, resources))
    header = ["Run", "Data set", "Recipe", "Stages", "Target", "Seed", "State"]
    return as_text(Table("plan", " ".join(planned.summary), header, body, "lllllrl", notes=notes))


def _state(job: Job, rounds_done: int | None) -> str:
    """Describe a job. `rounds_done` is None if it asks for nothing more."""
    if rounds_done is not None:
        return f"resumes at round {rounds_done}" if rounds_done else "to do"
    is_paused = job.until_round and not job.folder.is_done([])
    return f"paused at round {job.folder.rounds_done()}" if is_paused else "done"


def _estimate(jobs: Sequence[Job], done: dict[str, int], resources: Resources) -> str:
    local = resources.launcher == "local"
    device = choose_device(jobs[0].device if local or jobs[0].device == "cpu" else "auto")
    rates: dict[object, Rates] = {}
    workloads: dict[object, Workload] = {}
    seconds, kept, scratch = 0.0, 0, 0
    for job in jobs:
        spec, settings = job.spec, job.spec.settings
        # Rows that differ only in a rate or a coefficient cost the same, and a search has hundreds of them.
        costly = {name: value for name, value in spec.all_settings().items() if not isinstance(value, float)}
        method = spec.comparison, spec.method.name, str(costly)
        if method not in rates:
            rates[method] = measure_rates(job, device, steps=50 if job.features else 3)
        federation = spec.comparison, settings.batch_size, spec.place, spec.method.name
        if federation not in workloads:
            workloads[federation] = workload(job)
        rate, work = rates[method], workloads[federation]
        seconds += work.seconds(rate, (job.until_round or spec.rounds) - done[spec.id])
        kept += 2 * rate.model_bytes
        scratch = max(scratch, 3 * rate.model_bytes + 2 * work.clients * rate.client_bytes)

    at_once = min(resources.jobs or 1, len(jobs))
    if local:
        at_once = len(worker_devices(jobs, resources, usable_gpus(jobs[0].device)))
    total, wall = (timedelta(seconds=math.ceil(value)) for value in (seconds, seconds / at_once))
    return (
        f"Estimate: {total} of training on this machine's {device.type}, or {wall} with {at_once} at a time."
        f" Disk: up to {size_text(kept)} of models, and {size_text(scratch)} of checkpoints for each run in"
        " progress. It leaves out start-up, stages, auxiliary networks and a weighting's own passes."
    ) + "".join(_caching_estimate(job, device, resources) for job in distinct_caches(jobs))


def _caching_estimate(job: Job, device: torch.device, resources: Resources) -> str:
    with configured(device, threads=1):
        cache = feature_cache(job, device)
        if not (images := cache.images_left()):
            return ""
        seconds = images * cache.seconds_per_image() / cache_workers(device, resources)
    duration, size = timedelta(seconds=math.ceil(seconds)), size_text(cache.bytes_left())
    return (
        f" Computing the features of {images:,} images comes first, and takes {duration} and {size} of disk."
    )
