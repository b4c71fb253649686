"""Runs a backlog on long-lived workers, so that a short run waits for no scheduler and no import."""

import itertools
import queue
from dataclasses import dataclass
from typing import Protocol

from feddg_bench.engine.execute import fail
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.errors import RunError
from feddg_bench.launch.backlog import Backlog

POLL_SECONDS = 0.5
_FAILED_STARTS = 10
_ELSEWHERE = ""  # Stands for the places that no worker has reached yet.


@dataclass(frozen=True)
class Ready:
    place: str


@dataclass(frozen=True)
class Lost:
    reason: str


class Worker(Protocol):
    """Reports `Ready`, then an outcome for each job, and `Lost` if it dies."""

    def give(self, job: Job) -> None: ...

    def stop(self) -> None: ...


Events = queue.SimpleQueue[tuple[Worker, Ready | Outcome | Lost]]


@dataclass(frozen=True)
class Room:
    workers: int
    """How many workers fit now."""
    places: int
    """How many GPUs or nodes they are spread over."""
    growth: int = 0
    """How many more to ask for, so that a cluster that can grow does."""


class Site(Protocol):
    """A machine or a cluster that workers can be started on."""

    def room(self) -> Room: ...

    def start_worker(self, events: Events) -> Worker: ...


class Pool:
    """Starts workers and gives them jobs until the backlog is empty.

    A worker that fails a run is replaced. One at a broken place stays idle, so that no other starts there.
    """

    def __init__(self, backlog: Backlog, site: Site) -> None:
        self._backlog, self._site = backlog, site
        self._events: Events = queue.SimpleQueue()
        self._starting: set[Worker] = set()
        self._places: dict[Worker, str] = {}
        self._busy: dict[Worker, Job] = {}
        self._failed_starts = 0

    def run(self) -> None:
        try:
            while self._backlog:
                self._backlog.unblock()
                room = self._site.room()
                self._assign_jobs(room)
                self._resize(room)
                try:
                    event = self._events.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    continue
                self._handle(*event)
        finally:
            for worker in [*self._starting, *self._places]:
                worker.stop()

    def _idle(self) -> list[Worker]:
        return [worker for worker in self._places if worker not in self._busy]

    def _assign_jobs(self, room: Room) -> None:
        backlog, places = self._backlog, set(self._places.values())
        if len(self._places) < room.workers and len(places) < room.places:
            places.add(_ELSEWHERE)
        # A broken place, or one where a job has failed before, is used only if there is no other.
        usable = (places - backlog.broken_places()) or places
        backlog.announce_set_aside(places - usable)
        for worker in self._idle():
            offered = [*backlog.retries.values(), *itertools.islice(backlog.fresh.values(), 1)]
            for job in offered:
                allowed = (usable - backlog.failed_at(job)) or usable
                if self._places[worker] in allowed:
                    self._busy[worker] = backlog.start(job)
                    worker.give(job)
                    break

    def _resize(self, room: Room) -> None:
        if not self._backlog.waiting and not self._backlog.is_blocked:
            for worker in [*self._starting, *self._idle()]:
                self._dismiss(worker)
        free = room.workers + room.growth - len(self._places)
        while len(self._starting) < min(free, self._backlog.waiting):
            self._starting.add(self._site.start_worker(self._events))

    def _dismiss(self, worker: Worker) -> None:
        self._starting.discard(worker)
        self._places.pop(worker, None)
        worker.stop()

    def _handle(self, worker: Worker, event: Ready | Outcome | Lost) -> None:
        if worker in self._starting:
            self._started(worker, event)
        elif worker in self._places and not isinstance(event, Ready):
            job, place = self._busy.pop(worker, None), self._places[worker]
            # An error can leave a process unusable, as any CUDA error does.
            if isinstance(event, Lost) or (event.state == "failed" and event.retry):
                self._dismiss(worker)
            if job:
                self._backlog.settle(fail(job, event.reason) if isinstance(event, Lost) else event, place)

    def _started(self, worker: Worker, event: Ready | Outcome | Lost) -> None:
        if isinstance(event, Ready):
            self._starting.remove(worker)
            self._places[worker], self._failed_starts = event.place, 0
            return
        self._dismiss(worker)
        self._failed_starts += 1
        if self._failed_starts >= _FAILED_STARTS:
            raise RunError(f"{_FAILED_STARTS} workers in a row could not start. {event.reason}")
