"""Jobs on this machine: in this process, or in `--jobs` worker processes."""

import contextlib
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

import torch

from feddg_bench.config.study import Resources
from feddg_bench.engine.devices import require_usable
from feddg_bench.engine.execute import execute
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.errors import InputError
from feddg_bench.launch.backlog import Backlog
from feddg_bench.launch.needs import host_memory, run_memory
from feddg_bench.launch.pool import POLL_SECONDS, Events, Lost, Pool, Ready, Room
from feddg_bench.launch.worker import OUTCOME_MARK
from feddg_bench.system import allocation

log = logging.getLogger(__name__)

_MOST_RUNS_PER_GPU = 4


def launch(backlog: Backlog, resources: Resources) -> None:
    devices = worker_devices(backlog.jobs, resources)
    log.info(f"{len(devices)} at a time, with {resources.threads} thread(s) each.")
    if len(devices) == 1:
        _work_here(backlog, devices[0])
    else:
        Pool(backlog, _Machine(devices, resources.threads)).run()


def worker_devices(jobs: Sequence[Job], resources: Resources) -> list[str]:
    """Name the device of each worker to start."""
    device = jobs[0].device
    fitting = min(allocation.cores() // resources.threads, allocation.memory() // max(map(host_memory, jobs)))
    slots = [device]
    if device.startswith("cuda"):
        slots = _gpu_slots(device, max(map(run_memory, jobs)))
        fitting = min(fitting, len(slots))
    count = resources.jobs or (1 if device == "mps" else max(1, fitting))
    if count * resources.threads > allocation.cores():
        log.warning(
            f"{count} job(s) of {resources.threads} thread(s) will share {allocation.cores()} core(s)."
        )
    return list(itertools.islice(itertools.cycle(slots), min(count, len(jobs))))


def _gpu_slots(device: str, memory: int) -> list[str]:
    """List each GPU once for every run that fits half its free memory. They take turns, the freest first."""
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "cuda" else [device]
    free = {}
    for name in names:
        try:
            require_usable(torch.device(name))
            free[name] = torch.cuda.mem_get_info(name)[0]
        except InputError as error:
            if name == names[-1] and not free:
                raise
            log.warning(f"{name} is left out. {error}")
    ranked = sorted(free, key=free.__getitem__, reverse=True)
    slots = []
    for runs in range(1, _MOST_RUNS_PER_GPU + 1):
        slots += [name for name in ranked if free[name] >= runs * 2 * memory]
    return slots or ranked[:1]


def _work_here(backlog: Backlog, device: str) -> None:
    """Train in this process, where a debugger can reach. There is no other worker to retry a failure on."""
    while backlog:
        backlog.unblock()
        if not backlog.fresh:
            time.sleep(POLL_SECONDS)
            continue
        job = backlog.start(next(iter(backlog.fresh.values())))
        with contextlib.redirect_stdout(sys.stderr):
            outcome = execute(job.model_copy(update={"device": device}), wait=False)
        backlog.settle(outcome.model_copy(update={"retry": False}), device)


class _Machine:
    def __init__(self, devices: list[str], threads: int) -> None:
        self.free_devices, self.threads = list(devices), threads
        self._room = Room(len(devices), len(set(devices)))

    def room(self) -> Room:
        return self._room

    def start_worker(self, events: Events) -> "_Process":
        return _Process(self, events)


class _Process:
    def __init__(self, machine: _Machine, events: Events) -> None:
        self._machine, self._device = machine, machine.free_devices.pop(0)
        pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        self._process = subprocess.Popen(
            # -P, so that a file in the user's folder can't stand in for a library.
            [sys.executable, "-P", "-m", "feddg_bench.launch.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=os.environ | dict.fromkeys(pools, str(machine.threads)) | {"PYTHONIOENCODING": "utf-8"},
            process_group=0,  # Ctrl-C reaches the parent alone, which then ends its workers.
        )
        events.put((self, Ready(self._device)))
        threading.Thread(target=self._relay, args=(events,), daemon=True).start()

    def give(self, job: Job) -> None:
        line = job.model_copy(update={"device": self._device}).model_dump_json()
        with contextlib.suppress(BrokenPipeError):  # Its death is reported by `_relay`.
            print(line, file=self._process.stdin, flush=True)

    def stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            if self._process.stdin:
                self._process.stdin.close()
        self._process.wait()
        self._machine.free_devices.append(self._device)

    def _relay(self, events: Events) -> None:
        for line in self._process.stdout or ():
            if line.startswith(OUTCOME_MARK):
                events.put((self, Outcome.model_validate_json(line.removeprefix(OUTCOME_MARK))))
            elif line.strip():
                log.warning(line.rstrip())
        events.put((self, Lost(f"Its worker {_ending(self._process.wait())}.")))


def _ending(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory: try fewer --jobs"
    if code < 0:
        return f"ended with {signal.Signals(-code).name}"
    return f"ended with exit status {code}"
