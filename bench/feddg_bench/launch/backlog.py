"""The jobs that a study has yet to finish, and what every launcher does when one fails.

A *place* is a GPU or a node. One that fails several runs in a row is set aside, and gets no more.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.errors import RunError
from feddg_bench.store.locks import is_held
from feddg_bench.system.files import refresh, remove

log = logging.getLogger(__name__)

_STRIKES = 3
_ATTEMPTS = _STRIKES + 1  # Broken places that pass runs among them are set aside before the last attempt.
# A study stops when this many trainings in a row fail for the same reason.
_ALIKE_AT_THE_START, _ALIKE_LATER = 5, 25


class AllFailAlike(RunError):
    """A study was stopped, because the rest of it would only repeat one failure."""


class Backlog:
    """Hands out jobs and takes their outcomes. It is true while any job is neither done nor given up."""

    def __init__(self, jobs: Sequence[Job], report: Callable[[Outcome], None]) -> None:
        self.jobs = jobs
        self.fresh = {job.spec.id: job for job in jobs}
        """The jobs that wait for any worker, in their order."""
        self.retries: dict[str, Job] = {}
        """The jobs that wait for another attempt."""
        self.failures: list[Outcome] = []
        self._report = report
        self._unfinished = dict(self.fresh)
        self._blocked: dict[Path, list[Job]] = defaultdict(list)
        self._failed_at: dict[str, list[str]] = defaultdict(list)
        self._failed_in_round: dict[str, int] = {}
        self._strikes: dict[str, set[str]] = defaultdict(set)
        self._announced: set[str] = set()
        self._alike_failures: list[tuple[Job, Outcome]] = []

    def __bool__(self) -> bool:
        return bool(self._unfinished)

    @property
    def waiting(self) -> int:
        """The number of jobs that could start now."""
        return len(self.fresh) + len(self.retries)

    @property
    def is_blocked(self) -> bool:
        """Whether some job waits for a lock that another process holds."""
        return bool(self._blocked)

    def unblock(self) -> None:
        """Offer the jobs again whose locks have come free."""
        for lock in [lock for lock in self._blocked if not is_held(lock)]:
            self.put_back(self._blocked.pop(lock))

    def start(self, job: Job) -> Job:
        del (self.retries if job.spec.id in self.retries else self.fresh)[job.spec.id]
        return job

    def put_back(self, jobs: Iterable[Job]) -> None:
        """Return jobs that were handed out and not attempted to the front of the queue."""
        returned = {job.spec.id: job for job in jobs}
        self.retries |= {run: job for run, job in returned.items() if self._failed_at.get(run)}
        self.fresh = {run: job for run, job in returned.items() if run not in self.retries} | self.fresh

    def broken_places(self) -> set[str]:
        """Name the places that have failed several runs in a row, not counting runs that fail anywhere."""
        return {place for place, runs in self._strikes.items() if len(runs) >= _STRIKES}

    def failed_at(self, job: Job) -> set[str]:
        return set(self._failed_at.get(job.spec.id, ()))

    def announce_set_aside(self, avoided: set[str]) -> None:
        """Say once that a place gets no more runs. A launcher calls this if it has others to use."""
        for place in sorted(avoided - self._announced):
            log.warning(f"{place} failed {_STRIKES} runs in a row, and is set aside.")
        self._announced |= avoided

    def settle(self, outcome: Outcome, place: str) -> None:
        """Take the outcome of an attempt: report it, or queue its job again."""
        job = self._unfinished[outcome.run]
        refresh(job.folder.path)
        if outcome.state == "busy":
            self._blocked[outcome.lock or job.folder.lock_file].append(job)
        elif outcome.state == "failed" and outcome.retry and self._deserves_retry(job, place):
            log.warning(f"{job.spec} failed on {place}, and will be tried again. {outcome.reason}")
            remove(job.folder.failure_file)
            self.retries[outcome.run] = job
        else:
            self._close(job, outcome, place)

    def _deserves_retry(self, job: Job, place: str) -> bool:
        run, rounds = job.spec.id, job.folder.rounds_done()
        places = self._failed_at[run]
        if rounds > self._failed_in_round.get(run, rounds):  # It made progress, so count afresh.
            places.clear()
        self._failed_in_round[run] = rounds
        self._strikes[place].add(run)
        places.append(place)
        # Launchers use a place twice only if there is no other.
        return len(places) < _ATTEMPTS and places.count(place) < 2

    def _close(self, job: Job, outcome: Outcome, place: str) -> None:
        del self._unfinished[outcome.run]
        self._report(outcome)
        if outcome.state == "failed":
            self.failures.append(outcome)
            for runs in self._strikes.values():  # It was the run's own fault.
                runs.discard(outcome.run)
        if outcome.state == "done" or outcome.diverged:  # Either way, the worker did its part.
            self._strikes.pop(place, None)
            self._alike_failures.clear()
            return
        if self._alike_failures and _general_reason(self._alike_failures[-1][1]) != _general_reason(outcome):
            self._alike_failures.clear()
        self._alike_failures.append((job, outcome))
        self._stop_if_all_fail_alike()

    def _stop_if_all_fail_alike(self) -> None:
        ended = len(self.jobs) - len(self._unfinished)
        enough = _ALIKE_AT_THE_START if len(self._alike_failures) == ended else _ALIKE_LATER
        if not self._unfinished or len(self._alike_failures) < enough:
            return
        # One broken recipe must not stop the others.
        failing = {_part_names(job) for job, _ in self._alike_failures}
        if all(_part_names(job) in failing for job in self._unfinished.values()):
            raise AllFailAlike(
                f"{len(self._alike_failures)} trainings in a row failed alike, so the other"
                f" {len(self._unfinished)} are left until you repeat the command. The cause:"
                f" {self._alike_failures[-1][1].reason}"
            )


def _general_reason(failure: Outcome) -> str:
    """Return a failure's reason without the quoted names, ids and numbers that differ from run to run."""
    return re.sub(r"'[^' ]*'|\w*\d\w*", "", failure.reason)


def _part_names(job: Job) -> tuple[str, ...]:
    return tuple(part.name for part in (*job.spec.parts(), *job.stages))
