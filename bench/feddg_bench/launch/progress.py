"""One progress display for every launcher. It reads the store, which is all that they have in common."""

import logging
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from feddg_bench.engine.jobs import Job, Outcome

log = logging.getLogger(__name__)

_MOST_BARS = 12
_SECONDS_BETWEEN_LINES = 30


def _rounds_asked(job: Job) -> int:
    return job.until_round or job.spec.rounds


def _rounds_stored(job: Job) -> int:
    asked = _rounds_asked(job)
    return asked if job.folder.record_file.exists() else min(asked, job.folder.rounds_done())


class Monitor:
    """Shows a study's progress: as bars on a terminal, and as plain lines in a log."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._open = {job.spec.id: job for job in jobs}
        self._job_count, self._total_rounds = len(jobs), sum(map(_rounds_asked, jobs))
        self._started = self._last_line = time.monotonic()
        self._rounds = {job.spec.id: _rounds_stored(job) for job in jobs}
        self._rounds_done = self._rounds_at_start = self._rounds_logged = sum(self._rounds.values())
        self._finish_at: float | None = None
        self._active: set[str] = set()
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

        console = Console(stderr=True)
        self._bars: Progress | None = None
        if console.is_terminal:
            title, note = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[note]}")
            self._bars = Progress(
                title, BarColumn(), note, console=console, transient=True, auto_refresh=False
            )
        self._tasks: dict[str, TaskID] = {}

    def __enter__(self) -> "Monitor":
        if self._bars:
            self._bars.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if self._bars:
            self._bars.stop()

    def finished(self, outcome: Outcome) -> None:
        with self._lock:
            job = self._open.pop(outcome.run)
            self._advance(job, _rounds_asked(job))
            self._active.discard(outcome.run)
            position = f"[{self._job_count - len(self._open)}/{self._job_count}]"
        if outcome.state == "failed":
            log.error(f"{position} {job.spec} failed. {outcome.reason}")
        elif not self._bars:
            log.info(f"{position} {job.spec}: done{self._time_left() if self._open else ''}")

    def _advance(self, job: Job, rounds: int) -> None:
        if rounds > self._rounds[job.spec.id]:
            self._rounds_done += rounds - self._rounds[job.spec.id]
            self._rounds[job.spec.id] = rounds
            self._active.add(job.spec.id)
            now = time.monotonic()
            seconds_per_round = (now - self._started) / (self._rounds_done - self._rounds_at_start)
            self._finish_at = now + seconds_per_round * (self._total_rounds - self._rounds_done)

    def _time_left(self) -> str:
        if self._finish_at is None:
            return ""
        return f", about {timedelta(seconds=max(1, round(self._finish_at - time.monotonic())))} left"

    def _watch(self) -> None:
        # Large studies are polled less often, to spare a shared file system.
        while not self._stop.wait(0.5 + len(self._open) / 100):
            for job in list(self._open.values()):
                rounds = _rounds_stored(job)
                with self._lock:
                    self._advance(job, rounds)
            with self._lock:
                self._show()

    def _show(self) -> None:
        done, runs = self._rounds_done, f"{self._job_count - len(self._open)} of {self._job_count} trainings"
        if not self._bars:
            if done > self._rounds_logged and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                log.info(f"{done} of {self._total_rounds} rounds, {runs}{self._time_left()}")
                self._rounds_logged, self._last_line = done, time.monotonic()
            return
        percent = 100 * done // self._total_rounds
        rows = {"": (runs, done, self._total_rounds, f"{percent}%{self._time_left()}")}
        for run in sorted(self._active)[:_MOST_BARS]:
            spec = self._open[run].spec
            total = _rounds_asked(self._open[run])
            rows[run] = (f"  {spec}", self._rounds[run], total, f"{self._rounds[run]}/{total} rounds")
        for run in self._tasks.keys() - rows.keys():
            self._bars.remove_task(self._tasks.pop(run))
        for run, (description, completed, total, note) in rows.items():
            if run not in self._tasks:
                self._tasks[run] = self._bars.add_task(description, total=total, note=note)
            self._bars.update(self._tasks[run], description=description, completed=completed, note=note)
        self._bars.refresh()
