"""Jobs as Slurm job arrays, through submitit: as many as Slurm takes, and more as those end."""

import contextlib
import io
import logging
import math
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import submitit
from filelock import FileLock

from feddg_bench.config.study import Resources
from feddg_bench.engine.execute import fail
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.errors import InputError, RunError
from feddg_bench.launch.backlog import AllFailAlike, Backlog
from feddg_bench.launch.needs import host_memory, run_seconds
from feddg_bench.launch.slurm_task import Task, read_receipt
from feddg_bench.store import documents
from feddg_bench.store.queue import SLURM_JOB_NAME, slurm_command, slurm_endings, slurm_queue
from feddg_bench.store.runs import Ticket
from feddg_bench.system.files import HEX, refresh, remove

log = logging.getLogger(__name__)

_MOST_TASKS = 1000  # Slurm's default limit for an array.
_PACK_SECONDS = 120
_TIMEOUTS = 50
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0  # Seconds between looks at the queue.
_SECONDS_WHEN_FULL = 60

_QUOTA = re.compile("SubmitJob|temporarily un")  # As in QOSMaxSubmitJobPerUserLimit.
_PERHAPS_TOO_MANY = re.compile(f"{_QUOTA.pattern}|job submit limit|Invalid job array specification")
_ALLOCATION_VARIABLE = re.compile(
    "(SLURMD?|SRUN|SUBMITIT)_(?!CONF|CLUSTERS$|JWT$|PREEMPT_SIGNAL$)|SBATCH_WAIT$"
)

Pack = list[Job]


def launch(backlog: Backlog, resources: Resources) -> None:
    if not shutil.which("sbatch"):
        raise InputError("--launcher slurm needs sbatch, which is not on the PATH. Run this on a login node.")
    Submitter(backlog, resources).run()


def sbatch_parameters(jobs: Sequence[Job], resources: Resources) -> dict[str, Any]:
    """Turn the resources into submitit's parameters."""
    gpus = resources.gpus_per_run or int(jobs[0].device == "cuda")
    if gpus != int(gpus):
        raise InputError("Slurm takes whole GPUs. Give --gpus-per-run a whole number.")
    extra = resources.sbatch_options
    if "job-name" in extra:
        raise InputError(f"The job name is always {SLURM_JOB_NAME}: that is how queued runs are found again.")
    if resources.gpus_per_run and (option := resources.slurm_gpu_option):
        log.warning(f"--slurm {option} asks for the GPUs, so --gpus-per-run has no effect.")
    memory = resources.memory_gb or 1.5 * max(map(host_memory, jobs)) / 1e9
    parameters = {
        "job_name": SLURM_JOB_NAME,
        "time": resources.minutes,
        "partition": resources.partition,
        "cpus_per_task": resources.threads,
        "gres": f"gpu:{int(gpus)}" if gpus and not resources.slurm_gpu_option else None,
        "mem": None if any(name.startswith("mem-per") for name in extra) else f"{math.ceil(memory * 1000)}M",
        "array_parallelism": resources.jobs,
        "signal_delay_s": min(90, 20 * resources.minutes),
        "stderr_to_stdout": True,
        # From 22.05 to 23.11, srun doesn't inherit this.
        "srun_args": [f"--cpus-per-task={extra.get('cpus-per-task', resources.threads)}"],
    }
    further = {name.replace("-", "_"): value or True for name, value in extra.items()}
    if parameters["gres"] and "gres" in further:  # Of another kind than GPUs.
        further["gres"] = f"{parameters['gres']},{further['gres']}"
    return {name: value for name, value in parameters.items() if value} | {
        "wckey": None,
        "additional_parameters": {"requeue": True} | further,
    }


class _Executor(submitit.SlurmExecutor):
    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        """Repeat the script's options as arguments, because only those beat the variables SBATCH_*."""
        lines = submission_file_path.read_text().splitlines()
        options = [word for line in lines if line.startswith("#SBATCH ") for word in shlex.split(line)[1:]]
        return ["sbatch", *options, str(submission_file_path)]


def pack(jobs: Sequence[Job], seconds: Iterable[float], at_once: int | None) -> list[Pack]:
    """Split jobs into tasks of about two minutes, but into no more than one array holds."""
    fewest_per_task = math.ceil(len(jobs) / _MOST_TASKS)
    most_per_task = max(fewest_per_task, math.ceil(len(jobs) / (at_once or 1)))
    packs: list[Pack] = []
    filled = 0.0
    for job, duration in zip(jobs, seconds, strict=True):
        is_long = filled + duration > _PACK_SECONDS
        if not packs or len(packs[-1]) >= (fewest_per_task if is_long else most_per_task):
            packs.append([])
            filled = 0.0
        packs[-1].append(job)
        filled += duration
    return packs


@dataclass
class _Queued:
    jobs: Pack
    ours: bool
    """False if another command submitted it, perhaps with other jobs and other stages."""


class Submitter:
    """Keeps Slurm's queue filled from a backlog, and settles the tasks that have left it."""

    def __init__(self, backlog: Backlog, resources: Resources) -> None:
        self._backlog, self._at_once = backlog, resources.jobs
        self._logs = backlog.jobs[0].results / "slurm"
        self._parameters = sbatch_parameters(backlog.jobs, resources)
        self._clusters = resources.sbatch_options.get("clusters") or os.environ.get("SBATCH_CLUSTERS", "")
        self._queued: dict[str, _Queued] = {}
        self._seconds: dict[tuple[str, str], float] = {}
        self._array_size = _MOST_TASKS
        self._full_until = 0.0

    def run(self) -> None:
        self._logs.mkdir(parents=True, exist_ok=True)
        log.info(
            f"Logs are in {self._logs}. Submitted jobs go on if you stop this command; `scancel --name"
            f" {SLURM_JOB_NAME}` then ends them."
        )
        pause = _SHORTEST_PAUSE
        while self._backlog:
            try:
                # Under a lock, so that two commands can't both find a run unqueued.
                with FileLock(self._logs / "submit.lock"):
                    self._poll()
            except AllFailAlike:
                if ours := [task for task, queued in self._queued.items() if queued.ours]:
                    slurm_command("scancel", self._clusters, *ours)
                raise
            time.sleep(pause if self._backlog else 0)
            pause = min(1.1 * pause, _LONGEST_PAUSE)

    def _poll(self) -> None:
        try:
            queue = slurm_queue(self._clusters)
            ended = [task for task in self._queued if task not in queue]
            endings = slurm_endings(self._clusters) if ended else {}
        except RunError as error:
            log.warning(f"{error} Trying again shortly.")
            return
        for task in ended:
            self._settle(task, self._queued.pop(task), endings.get(task, ""))
        self._backlog.unblock()
        if queue.keys() - self._queued.keys():
            self._adopt(queue)
        if ended or time.monotonic() > self._full_until:
            self._top_up()

    def _adopt(self, queue: dict[str, str]) -> None:
        """Wait for the jobs that another command has queued, in place of queueing them again."""
        for job in [*self._backlog.retries.values(), *self._backlog.fresh.values()]:
            refresh(job.folder.path)
            ticket = job.folder.ticket()
            if ticket and ticket.job in queue and ticket.clusters == self._clusters:
                queued = self._queued.setdefault(ticket.job, _Queued([], ours=False))
                queued.jobs.append(self._backlog.start(job))

    def _settle(self, task: str, queued: _Queued, ending: str) -> None:
        """Give the backlog the outcome of each job of a task that has ended, or the job itself if untried."""
        receipt = read_receipt(self._logs, task)
        outcomes = {outcome.run: outcome for outcome in receipt.outcomes}
        state, _, node = ending.partition(" ")
        place = receipt.node or node or "a node"
        cancelled = state in ("CANCELLED", "")  # Slurm forgets a cancelled task that never started.
        blame_next_job = queued.ours and not receipt.complete
        untried = []
        for job in queued.jobs:
            refresh(job.folder.path)
            outcome = outcomes.get(job.spec.id)
            if outcome and (queued.ours or outcome.state != "done"):
                self._note_time(job, outcome)
            elif job.is_done():
                outcome = Outcome(run=job.spec.id, state="done")
            elif blame_next_job:
                how = "was cancelled, or lost" if cancelled else f"ended as {state}"
                reason = job.folder.failure() or f"Its Slurm job {how}. See '{self._logs / task}_0_log.out'."
                outcome = fail(job, reason, retry=not cancelled)
                blame_next_job = cancelled  # A crash fails one job, and cancelling fails all that are left.
            else:
                untried.append(job)
                continue
            self._backlog.settle(outcome, place)
        self._backlog.put_back(untried)

    def _note_time(self, job: Job, outcome: Outcome) -> None:
        if outcome.state == "done":
            # The longest, because a run that resumed near its end says little.
            self._seconds[_kind(job)] = max(outcome.seconds, self._seconds.get(_kind(job), 0))

    def _top_up(self) -> None:
        backlog = self._backlog
        fresh, broken = list(backlog.fresh.values()), backlog.broken_places()
        seconds = (self._seconds.get(_kind(job)) or run_seconds(job) for job in fresh)
        by_nodes_to_avoid: dict[frozenset[str], list[Pack]] = {}
        retries = [[job] for job in backlog.retries.values()]
        for jobs in retries + pack(fresh, seconds, self._at_once):
            by_nodes_to_avoid.setdefault(frozenset(broken | backlog.failed_at(jobs[0])), []).append(jobs)
        for avoided, packs in by_nodes_to_avoid.items():
            if not self._submit_what_fits(packs, set(avoided)):
                return

    def _submit_what_fits(self, packs: list[Pack], avoided: set[str]) -> bool:
        """Submit arrays, halving their size while Slurm refuses it. Tell whether there is room for more."""
        size = self._array_size
        while packs:
            # An array's own limit on running tasks takes no account of our other arrays.
            room = self._at_once - len(self._queued) if self._at_once and self._queued else size
            if (size := min(size, room, len(packs))) < 1:
                return False
            try:
                self._submit(packs[:size], avoided)
                packs = packs[size:]
            except submitit.core.utils.FailedJobError as error:
                refusal = " ".join(str(error).split())
                if _PERHAPS_TOO_MANY.search(refusal) and size > 1:
                    size //= 2
                    self._array_size = size if "array" in refusal else self._array_size
                elif _QUOTA.search(refusal) or (_PERHAPS_TOO_MANY.search(refusal) and self._queued):
                    self._wait_for_room(refusal)
                    return False
                elif avoided:  # No other node can run it. Allow those where it failed, and then all.
                    broken = self._backlog.broken_places()
                    avoided = broken if avoided > broken else set()
                else:
                    raise InputError(f"Slurm refused the jobs: {refusal}") from error
        return True

    def _wait_for_room(self, refusal: str) -> None:
        if not self._full_until:
            log.warning(
                f"Slurm takes no more jobs for now ({refusal}). Leave this command running: it submits the"
                f" other {self._backlog.waiting} training(s) as jobs end."
            )
        self._full_until = time.monotonic() + _SECONDS_WHEN_FULL

    def _submit(self, packs: list[Pack], avoided: set[str]) -> None:
        extra = dict(self._parameters["additional_parameters"])
        if avoided:
            extra["exclude"] = ",".join(filter(None, [extra.get("exclude"), *sorted(avoided)]))
        executor = _Executor(self._logs, max_num_timeout=_TIMEOUTS)
        executor.update_parameters(**self._parameters | {"additional_parameters": extra})
        texts = [[job.model_dump_json() for job in jobs] for jobs in packs]
        # With these, sbatch would block, or a job's srun would obey the allocation that this command runs in.
        outside = {name: value for name, value in os.environ.items() if not _ALLOCATION_VARIABLE.match(name)}
        try:
            with patch.dict(os.environ, outside, clear=True), contextlib.redirect_stderr(io.StringIO()):
                handles = executor.map_array(Task(), [self._logs] * len(packs), texts)
        except submitit.core.utils.FailedJobError:
            for unclaimed in self._logs.glob(f"{HEX * 32}.pkl"):
                remove(unclaimed)
            raise
        for jobs, handle in zip(packs, handles, strict=True):
            self._queued[handle.job_id] = _Queued([self._backlog.start(job) for job in jobs], ours=True)
            for job in jobs:
                documents.write(job.folder.ticket_file, Ticket(job=handle.job_id, clusters=self._clusters))
        self._backlog.announce_set_aside(avoided & self._backlog.broken_places())
        log.info(
            f"Submitted {sum(map(len, packs))} training(s) in {len(packs)} task(s) as Slurm job"
            f" {handles[0].job_id.partition('_')[0]}."
        )


def _kind(job: Job) -> tuple[str, str]:
    """Jobs of one kind take about equally long."""
    return job.spec.comparison, job.spec.method.name
