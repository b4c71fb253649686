"""Runs at the leaderboard's protocol on all of PACS, beside a bare loop with the same steps and scoring.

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
from feddg_bench.engine.run import Run
from feddg_bench.models.adapters import Adapter
from feddg_bench.reporting.suites.files import load_suites
from feddg_bench.study.plan import plan
from feddg_bench.system.files import size_of

CPU = torch.device("cpu")
WORKER = (
    "import sys; from feddg_bench.engine.execute import execute_remotely; execute_remotely(sys.argv[1]);"
    " print(open('/proc/self/status').read())"
)


def bare_loop(clients, target, settings) -> int:
    """Train, average, validate and select, with no hook and no file. Return the number of steps."""
    width, steps = target[0].shape[1], 0
    model = nn.Sequential(Adapter(width), nn.Linear(width, 7))
    total = sum(len(labels) for (_, labels), _ in clients)

    def groups():
        rates = settings.lr, settings.lr * settings.head_lr_factor
        return [{"params": layer.parameters(), "lr": lr} for layer, lr in zip(model, rates, strict=True)]

    @torch.no_grad()
    def score(features, labels):
        logits = model(features)
        return F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).sum().item()

    merged = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    best = -1, merged
    for _ in range(settings.rounds):
        summed = {name: torch.zeros_like(tensor) for name, tensor in merged.items()}
        for (features, labels), validation in clients:
            model.load_state_dict(merged)
            optimizer = torch.optim.AdamW(groups(), settings.lr, fused=True)
            for ids in torch.randperm(len(labels)).split(settings.batch_size)[: settings.local_steps]:
                optimizer.zero_grad()
                F.cross_entropy(model(features[ids]), labels[ids]).backward()
                optimizer.step()
                steps += 1
            score(*validation)
            for name, tensor in model.state_dict().items():
                summed[name] += tensor * (len(labels) / total)
        model.load_state_dict(merged := summed)
        if (correct := sum(score(*validation)[1] for _, validation in clients)) >= best[0]:
            best = correct, merged
    for state in (merged, best[1]):
        model.load_state_dict(state)
        score(*target)
    return steps


def timed(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def measure(study: Study) -> None:
    jobs = plan(study, Resources(device="cpu")).jobs
    (warm_up, _), (alone, _), *pairs = zip(jobs[::2], jobs[1::2], strict=True)
    execute(warm_up)
    run = Run(warm_up, CPU)

    def images(indices):
        return next(run.table.load([indices])).features, run.table.labels[indices]

    clients = [(images(shard.train), images(shard.val)) for shard in run.shards]
    target = images(run.table.select(run.split.targets["sketch"]))
    bare, fedavg, fedsr = [], [], []
    for ours, theirs in pairs:
        with configured(CPU, 1):
            seconds, steps = timed(bare_loop, clients, target, ours.spec.settings)
        bare.append(seconds)
        fedavg.append(timed(execute, ours)[0])
        fedsr.append(timed(execute, theirs)[0])
        assert ours.folder.record().cost.steps == theirs.folder.record().cost.steps == steps
    bare, fedavg, fedsr = map(statistics.median, (bare, fedavg, fedsr))
    print(f"FedAvg: {fedavg:.2f} s, or {fedavg / bare:.2f} times the bare loop's {bare:.2f} s.")
    print(f"FedSR: {fedsr:.2f} s, or {fedsr / fedavg:.2f} times FedAvg.")
    print(f"A FedAvg run stores up to {max(size_of(job.folder.path) for job, _ in pairs) / 1e6:.2f} MB.")

    alone.folder.path.mkdir(parents=True)
    # A process's own figure, because the system's accounting would carry over this process's peak.
    status = subprocess.check_output([sys.executable, "-c", WORKER, alone.model_dump_json()], text=True)
    assert alone.folder.record()
    print(f"A worker's peak memory: {int(status.partition('VmHWM:')[2].split()[0]) * 1024 / 1e9:.2f} GB.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="a folder that holds PACS")
    parser.add_argument("--backbone", default="dinov2", help="dinov2 or resnet18")
    parser.add_argument("--repeats", type=int, default=15)
    given = parser.parse_args()
    (suite,) = load_suites("leaderboard")
    with tempfile.TemporaryDirectory() as scratch:
        measure(
            Study(
                methods="fedavg,fedsr",
                datasets=["pacs"],
                data=given.data,
                preset=suite.preset,
                settings=suite.settings | {"backbone": suite.backbones[given.backbone]},
                targets=["sketch"],
                seeds=list(range(100, 102 + given.repeats)),
                results=Path(scratch),
            )
        )


if __name__ == "__main__":
    main()
