"""Jobs on Ray actors, in an existing cluster or in one that we start on loopback."""

import contextlib
import logging
import math
import os
import site
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest.mock import patch

from feddg_bench.config.study import Resources
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.errors import InputError
from feddg_bench.launch.backlog import Backlog
from feddg_bench.launch.needs import workers_in_memory
from feddg_bench.launch.pool import Events, Lost, Pool, Ready, Room
from feddg_bench.system import allocation

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SURVEYS = 2


def launch(backlog: Backlog, resources: Resources) -> None:
    needs = {
        "CPU": float(resources.threads),
        "GPU": resources.gpus_per_run or float(backlog.jobs[0].device == "cuda"),
        "memory": int((resources.memory_gb or 0) * 1e9),
    }
    with _connected(resources) as (ray, own):
        fitting = max(1, workers_in_memory(backlog.jobs))
        most_workers = resources.jobs or (fitting if own else len(backlog.jobs))
        cluster = _Cluster(ray, needs, most_workers, may_grow=not own)
        Pool(backlog, cluster).run()


class _Cluster:
    def __init__(self, ray: Any, needs: dict[str, float], most: int, may_grow: bool) -> None:
        self._ray, self._needs, self._most, self._may_grow = ray, needs, most, may_grow
        self._room, self._surveyed = Room(1, 1), -math.inf
        options = {"num_cpus": needs["CPU"], "num_gpus": needs["GPU"], "scheduling_strategy": "SPREAD"}
        if needs["memory"]:
            options["memory"] = needs["memory"]
        self._trainer = ray.remote(**options)(_trainer_class())

    def room(self) -> Room:
        if time.monotonic() - self._surveyed > _SECONDS_BETWEEN_SURVEYS:
            self._room, self._surveyed = self._survey(), time.monotonic()
        return self._room

    def start_worker(self, events: Events) -> "_Actor":
        return _Actor(self._ray, self._trainer.remote(), events)

    def _survey(self) -> Room:
        workers = places = 0
        for node in (node["Resources"] for node in self._ray.nodes() if node["Alive"]):
            fitting = min(int(node.get(kind, 0) / need) for kind, need in self._needs.items() if need)
            gpus = int(node.get("GPU", 0))
            if share := self._needs["GPU"]:  # Fractions of two GPUs don't add up to a worker.
                fitting = min(fitting, gpus * max(1, int(1 / share)))
            workers += fitting
            places += min(fitting, gpus if share else 1)
        if self._room.workers and not workers:
            problem = f"No Ray node has what one run asks for: {self._needs}."
            if not self._may_grow:
                raise InputError(f"{problem} Lower --threads, --gpus-per-run or --memory-gb.")
            log.warning(f"{problem} Waiting for the cluster to grow.")
        workers = min(workers, self._most)
        # An autoscaler adds nodes only for actors that are waiting.
        growth = min(workers + 1, self._most - workers) if self._may_grow else 0
        return Room(workers, places, growth)


def _trainer_class() -> type:
    """Make the actors' class. Ray sends a local class whole, so it starts on a node without this package."""

    class Trainer:
        def place(self) -> str:
            import ray

            where = f"node {ray.get_runtime_context().get_node_id()[:8]}"
            if gpus := ray.get_gpu_ids():
                where += f", GPU {','.join(map(str, gpus))}"
            return f"{os.uname().nodename} ({where})"

        def execute(self, job: str) -> str:
            from feddg_bench.engine.execute import execute_remotely

            return execute_remotely(job)

    return Trainer


class _Actor:
    def __init__(self, ray: Any, handle: Any, events: Events) -> None:
        self._ray, self._handle, self._events = ray, handle, events
        self._await(handle.place.remote(), Ready)

    def give(self, job: Job) -> None:
        self._await(self._handle.execute.remote(job.model_dump_json()), Outcome.model_validate_json)

    def stop(self) -> None:
        self._ray.kill(self._handle)

    def _await(self, reference: Any, parse: Callable[[str], Ready | Outcome]) -> None:
        def report(answer: Future[str]) -> None:
            try:
                self._events.put((self, parse(answer.result())))
            except Exception as error:
                cause = str(error).strip().rpartition("\n")[2]
                self._events.put((self, Lost(f"Its Ray worker was lost: {cause}")))

        self._pending = reference  # Ray drops an answer that nothing refers to.
        reference.future().add_done_callback(report)


@contextlib.contextmanager
def _connected(resources: Resources) -> Iterator[tuple[Any, bool]]:
    """Yield the module `ray`, connected, and whether the cluster is our own."""
    address = resources.ray_address or os.environ.get("RAY_ADDRESS")
    with tempfile.TemporaryDirectory() as home:
        with patch.dict(os.environ, {} if address else kept_local(Path(home))):
            import ray

            if ray.is_initialized():
                raise InputError(
                    "This process is connected to Ray already. Call ray.shutdown() first, and name a cluster"
                    " of your own with ray_address."
                )
            try:
                if address:
                    ray.init(address, logging_level=logging.ERROR)
                else:
                    _start_on_loopback(ray)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Can't reach Ray at '{address or 'this machine'}': {error}") from error
        try:
            yield ray, not address
        finally:
            ray.shutdown()


def _start_on_loopback(ray: Any) -> None:
    # Ray reads its variable for this once, and a notebook may have imported it before we set that.
    with patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        ray.init(
            "local",
            num_cpus=allocation.cores(),
            include_dashboard=False,
            logging_level=logging.ERROR,
            object_store_memory=10**8,
        )


def kept_local(home: Path) -> dict[str, str]:
    """Return the environment in which Ray listens on loopback alone and contacts nothing."""
    # Without this file, Ray probes the cloud providers' metadata addresses, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This means loopback, on Linux too.
    }
