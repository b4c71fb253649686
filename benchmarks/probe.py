"""FedAvg at the `probe` preset on all of PACS, beside a bare loop and beside the same run without the cache.

python benchmarks/probe.py --data ~/data

It needs an otherwise idle machine. The features are computed first if the cache lacks them.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from feddg_bench.config.study import Resources, Study
from feddg_bench.engine.devices import configured
from feddg_bench.engine.execute import execute
from feddg_bench.engine.rates import measure_rates
from feddg_bench.engine.run import Run
from feddg_bench.models.adapters import Adapter
from feddg_bench.study.plan import plan
from feddg_bench.study.workload import workload
from feddg_bench.system.files import size_of

CPU = torch.device("cpu")
WORKER = (
    "import sys; from feddg_bench.engine.execute import execute_remotely; execute_remotely(sys.argv[1]);"
    " print(open('/proc/self/status').read())"
)
SWEEP = """
import sys, feddg_bench
from feddg_bench.launch.progress import Monitor
seconds, finished = [], Monitor.finished
Monitor.finished = lambda monitor, outcome: seconds.append(outcome.seconds) or finished(monitor, outcome)
seeds, results, data = sys.argv[1:]
where = dict(dataset="pacs", data=data or None, results=results, device="cpu", jobs=1)
feddg_bench.run("fedavg", preset="probe", seeds=range(int(seeds)), **where)
print(*seconds)
"""


def bare_loop(clients: list[tuple[torch.Tensor, torch.Tensor]], settings) -> int:
    """Train and average, with no validation, target or file. Return the number of steps."""
    width, steps = clients[0][0].shape[1], 0
    model = nn.Sequential(Adapter(width), nn.Linear(width, 7))
    merged = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    total = sum(len(labels) for _, labels in clients)
    for _ in range(settings.rounds):
        summed = {name: torch.zeros_like(tensor) for name, tensor in merged.items()}
        for features, labels in clients:
            model.load_state_dict(merged)
            optimizer = torch.optim.AdamW(model.parameters(), settings.lr, fused=True)
            for ids in torch.randperm(len(labels)).split(settings.batch_size)[
                : len(labels) // settings.batch_size
            ]:
                optimizer.zero_grad()
                F.cross_entropy(model(features[ids]), labels[ids]).backward()
                optimizer.step()
                steps += 1
            for name, tensor in model.state_dict().items():
                summed[name] += tensor * (len(labels) / total)
        merged = summed
    return steps


def timed(function, *arguments, **options):
    started = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - started, result


def one_run(study: Study) -> None:
    warm_up, alone, *jobs = plan(study.replace(seeds=list(range(7))), Resources(device="cpu")).jobs
    execute(warm_up)
    run, settings = Run(warm_up, CPU), warm_up.spec.settings
    clients = [
        (next(run.table.load([each.train])).features, run.table.labels[each.train]) for each in run.shards
    ]
    bare, ours = [], []
    for job in jobs:
        with configured(CPU, 1):
            seconds, steps = timed(bare_loop, clients, settings)
        bare.append(seconds)
        ours.append(timed(execute, job)[0])
        assert job.folder.record().cost.steps == steps
    bare, ours = statistics.median(bare), statistics.median(ours)
    print(f"A run: {ours:.2f} s against the bare loop's {bare:.2f} s, or {ours / bare:.2f} times as long.")
    print(f"It stores {max(size_of(job.folder.path) for job in jobs) / 1e6:.2f} MB.")

    rates, work = measure_rates(warm_up.model_copy(update={"features": None}), CPU), workload(warm_up)
    uncached = settings.rounds * (work.steps * rates.step + work.scored * rates.new_image)
    print(f"Uncached, from a few timed steps: {uncached:,.0f} s, or {uncached / ours:,.0f} times as long.")

    alone.folder.path.mkdir(parents=True)
    # A process's own figure, because the system's accounting would carry over this process's peak.
    status = subprocess.check_output([sys.executable, "-c", WORKER, alone.model_dump_json()], text=True)
    assert alone.folder.record()
    print(f"A worker's peak memory: {int(status.partition('VmHWM:')[2].split()[0]) * 1024 / 1e9:.2f} GB.")


def sweep(data: Path | None, results: Path, seeds: int) -> None:
    """Time a whole command, imports included, up to its reports."""
    command = [sys.executable, "-c", SWEEP, str(seeds), results, data or ""]
    seconds, printed = timed(subprocess.check_output, command, text=True)
    runs = list(map(float, printed.split()))
    print(f"A sweep of {len(runs)} runs: {seconds:.0f} s, with {1 - sum(runs) / seconds:.1%} outside them.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="a folder that holds PACS")
    parser.add_argument("--seeds", type=int, default=25, help="of the sweep, for each of the four targets")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        one_run(
            Study(
                methods="fedavg",
                datasets=["pacs"],
                data=given.data,
                preset="probe",
                targets=["sketch"],
                results=Path(scratch, "one"),
            )
        )
        if given.seeds:
            sweep(given.data, Path(scratch, "sweep"), given.seeds)


if __name__ == "__main__":
    main()
