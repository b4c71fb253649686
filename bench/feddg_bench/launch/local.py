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

from feddg_bench.config.study import Resources
from feddg_bench.engine.execute import execute
from feddg_bench.engine.gpus import Gpu, survey
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.launch.backlog import Backlog
from feddg_bench.launch.needs import run_memory, workers_in_memory
from feddg_bench.launch.pool import POLL_SECONDS, Events, Lost, Pool, Ready, Room
from feddg_bench.launch.worker import OUTCOME_MARK
from feddg_bench.system import allocation

log = logging.getLogger(__name__)

_MOST_RUNS_PER_GPU = 4


def launch(backlog: Backlog, resources: Resources) -> None:
    gpus = usable_gpus(backlog.jobs[0].device)
    devices = worker_devices(backlog.jobs, resources, gpus)
    log.info(f"{len(devices)} at a time, with {resources.threads} thread(s) each.")
    # This process would keep an exclusive GPU, and shut out the workers of a search's next step.
    if len(devices) == 1 and (resources.jobs == 1 or not any(gpu.exclusive for gpu in gpus)):
        _work_here(backlog, devices[0])
    else:
        Pool(backlog, _Machine(devices, resources.threads)).run()


def usable_gpus(device: str) -> list[Gpu]:
    gpus = survey(device) if device.startswith("cuda") else []
    for gpu in gpus:
        if gpu.problem:
            log.warning(f"{gpu.name} is left out. {gpu.problem}")
    return [gpu for gpu in gpus if not gpu.problem]


def worker_devices(jobs: Sequence[Job], resources: Resources, gpus: Sequence[Gpu] = ()) -> list[str]:
    """Name the device of each worker to start."""
    fitting = min(allocation.cores() // resources.threads, workers_in_memory(jobs))
    slots = _gpu_slots(gpus, max(map(run_memory, jobs))) if gpus else [jobs[0].device]
    if gpus or slots == ["mps"]:
        fitting = min(fitting, len(slots))
    exclusive = {gpu.name for gpu in gpus if gpu.exclusive}
    offered = itertools.chain(slots, itertools.cycle(slot for slot in slots if slot not in exclusive))
    wanted = min(resources.jobs or max(1, fitting), len(jobs))
    devices = list(itertools.islice(offered, wanted))
    if len(devices) < wanted:
        log.warning(f"--jobs {resources.jobs} is more than fit: each GPU here serves one process at a time.")
    if len(devices) * resources.threads > allocation.cores():
        log.warning(
            f"{len(devices)} job(s) of {resources.threads} thread(s) will share {allocation.cores()} core(s)."
        )
    return devices


def _gpu_slots(gpus: Sequence[Gpu], memory: int) -> list[str]:
    """List each GPU once for every run that fits half its free memory. They take turns, the freest first."""
    ranked = sorted(gpus, key=lambda gpu: gpu.free_bytes, reverse=True)
    slots = [
        gpu.name
        for runs in range(1, _MOST_RUNS_PER_GPU + 1)
        for gpu in ranked
        if gpu.free_bytes >= runs * 2 * memory and (runs == 1 or not gpu.exclusive)
    ]
    return slots or [ranked[0].name]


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
