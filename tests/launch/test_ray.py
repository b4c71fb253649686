"""Against real Ray clusters on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from feddg_bench.launch.ray import kept_local
from helpers import flags, outcomes, start, train, wait_for, write_plugin

pytestmark = pytest.mark.slow

MORTAL = """
import feddg_methods.algorithms.fedsr
HERE = Path(__file__).parent

class Mortal(feddg_methods.algorithms.fedsr.FedSR):
    def finish(self, model, client):
        with open(HERE / "trained", "a") as log:
            print(client.round, client.index, torch.get_num_threads(), file=log)
        if client.round == 1:
            try:
                (HERE / "armed").unlink()
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.SIGKILL)
"""

# Every Python process of the cluster notes, and refuses, a connection to another host.
WATCH_HOSTS = """
import pathlib, sys
def watch(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in ("", None, "localhost", "127.0.0.1", "::1"):
        pathlib.Path(__file__).with_name("contacted").write_text(repr(host))
        raise OSError("not on loopback")
sys.addaudithook(watch)
"""


# A head and a second node with one core each. A line on standard input kills the second.
# The head comes from ray.init: one that is started in any other way calls Ray's statistics server.
TWO_NODES = """
import sys
import ray
from ray.cluster_utils import Cluster

options = {"num_cpus": 1, "object_store_memory": 10**8}
checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
ray.init("local", **options, include_dashboard=False, _system_config=checks)
cluster = Cluster()
cluster.head_node, cluster.global_state = ray._private.worker._global_node, ray._private.state.state
second = cluster.add_node(**options)
print("address", cluster.address, second.node_id, flush=True)
sys.stdin.readline()
second.kill_all_processes(check_alive=False, allow_graceful=False)
sys.stdin.read()
"""

HELD = """
import sys
HERE = Path(__file__).parent

class Held(Method):
    def finish(self, model, client):
        if "ray" in sys.modules:
            node = sys.modules["ray"].get_runtime_context().get_node_id()
            with open(HERE / "trained", "a") as log:
                print(client.round, client.index, node, os.getpid(), file=log)
            while client.round == 1 and (HERE / f"hold-{node}").exists():
                (HERE / "held").touch()
                time.sleep(0.1)
            while client.round == 1 and not (HERE / "held").exists():  # Or the head could take every run.
                time.sleep(0.1)
"""


@pytest.fixture
def environment():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(WATCH_HOSTS)
    path = os.pathsep.join(filter(None, [str(Path("site").absolute()), os.environ.get("PYTHONPATH")]))
    return {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {"PYTHONPATH": path}


def test_a_node_killed_in_mid_run_loses_one_round(tiny, environment):
    environment |= kept_local(Path.cwd())
    plugin, pipes = write_plugin(HELD), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=environment, **pipes) as cluster:
        _, address, second = next(line for line in cluster.stdout if line.startswith("address")).split()
        assert address.startswith("127.0.0.1:")
        Path(f"hold-{second}").touch()
        where = [
            "--targets",
            "d",
            "--seeds",
            "0-3",
            "--results",
            "ray",
            "--launcher",
            "ray",
            "--ray-address",
            address,
        ]
        process = start(
            "run", "--methods", "held+ga", "--plugin", plugin, *flags(tiny), *where, env=environment
        )
        try:
            wait_for(Path("held").exists, process)
            print("kill", file=cluster.stdin, flush=True)
            printed, messages = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0 and "missing" not in printed, messages
    assert f"(node {second[:8]}), and will be tried again" in messages
    assert not Path("site/contacted").exists(), Path("site/contacted").read_text()

    trained = [line.split() for line in Path("trained").read_text().splitlines()]
    assert [sum(line[:2] == [round, "0"] for line in trained) for round in "012"] == [4, 5, 4]
    # Five attempts. The head's worker is let go if it is idle before the death is noticed.
    assert len({pid for *_, pid in trained}) <= 3, "A node's runs share one process."
    train("held+ga", tiny, seeds="0-3", plugins=plugin)
    assert outcomes("ray") == outcomes("results")


def test_our_own_ray_stays_on_loopback_and_replaces_a_killed_worker(tiny, environment):
    plugin = write_plugin(MORTAL)
    Path("armed").touch()
    where = ["--targets", "d", "--seeds", "0", "--launcher", "ray", "--results", "ray"]
    process = start(
        "run", "--methods", "mortal+ga+tent", "--plugin", plugin, *flags(tiny), *where, env=environment
    )
    wait_for(Path("trained").exists, process)
    family = {member.pid for member in psutil.Process(process.pid).children(recursive=True)}
    listening = {
        c.laddr.ip
        for c in psutil.net_connections("tcp")
        if c.pid in family and c.status == psutil.CONN_LISTEN
    }
    printed, messages = process.communicate()
    assert process.returncode == 0 and "missing" not in printed, messages
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not Path("site/contacted").exists(), Path("site/contacted").read_text()

    trained = Path("trained").read_text().splitlines()
    assert not Path("armed").exists() and (trained.count("0 0 1"), trained.count("1 0 1")) == (1, 2)
    train("mortal+ga", tiny, plugins=plugin)
    assert outcomes("ray") == outcomes("results")


IMPORTED_FIRST = """
import ray
from feddg_bench import InputError
from feddg_bench.config.study import Resources
from feddg_bench.launch.ray import _connected

with _connected(Resources()):
    print("at", ray.nodes()[0]["NodeManagerAddress"])
    try:
        _connected(Resources()).__enter__()
    except InputError as error:
        print(error)
"""


def test_a_ray_that_was_imported_first_stays_on_loopback():
    Path("sitecustomize.py").write_text(WATCH_HOSTS)
    watched = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path.cwd()), os.environ.get("PYTHONPATH", "")])
    }
    printed = subprocess.check_output([sys.executable, "-c", IMPORTED_FIRST], env=watched, text=True)
    assert "at 127.0.0.1" in printed and "connected to Ray already" in printed
    assert not Path("contacted").exists()
