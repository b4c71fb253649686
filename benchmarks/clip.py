"""FedCLIP and zero-shot on PACS's cached features beside a bare loop, and PromptFL's step beside a full one.

python benchmarks/clip.py --data ~/data

Times are the process's own CPU seconds. The features are computed first if the cache lacks them.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F

from feddg_bench.config.study import Resources, Study
from feddg_bench.engine.devices import configured
from feddg_bench.engine.execute import execute
from feddg_bench.engine.run import Run
from feddg_bench.study.plan import plan
from feddg_methods.algorithms.fedclip import Gate

CPU = torch.device("cpu")
COMMAND = """
import sys, feddg_bench
from feddg_bench.models import clip
towers, load = [], clip._tensors
clip._tensors = lambda file, tower: towers.append(tower) or load(file, tower)
recipe, results, data, cache = sys.argv[1:]
where = dict(dataset="pacs", data=data or None, cache=cache or None, results=results, device="cpu", jobs=1)
feddg_bench.run(recipe, preset="clip", targets="sketch", seeds=0, **where)
print(len(towers), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def cpu_seconds(function, *arguments):
    started = time.process_time()
    result = function(*arguments)
    return time.process_time() - started, result


def bare_loop(clients, texts, settings) -> int:
    """Train and average, with no validation, target or file. Return the number of steps."""
    gate, steps = Gate(texts.shape[1]), 0
    merged = {name: tensor.clone() for name, tensor in gate.state_dict().items()}
    for _ in range(settings.rounds):
        summed = {name: torch.zeros_like(tensor) for name, tensor in merged.items()}
        for features, labels in clients:
            gate.load_state_dict(merged)
            optimizer = torch.optim.Adam(gate.parameters(), 5e-5, (0.9, 0.98), 1e-6, 0.2, fused=True)
            for ids in torch.randperm(len(labels)).split(32)[: len(labels) // 32]:
                logits, diagonal = F.normalize(gate(features[ids])) @ texts[labels[ids]].T, torch.arange(32)
                optimizer.zero_grad()
                ((F.cross_entropy(logits, diagonal) + F.cross_entropy(logits.T, diagonal)) / 2).backward()
                optimizer.step()
                steps += 1
            for name, tensor in gate.state_dict().items():
                summed[name] += tensor / len(clients)
        merged = summed
    return steps


def fedclip(study: Study) -> None:
    study = study.replace(seeds=[0, 1, 2], settings={"local_epochs": 1, "rounds": 5})
    jobs = plan(study, Resources(device="cpu")).jobs
    run, ratios = Run(jobs[0], CPU), []
    clients = [
        (next(run.table.load([each.train])).features, run.table.labels[each.train]) for each in run.shards
    ]
    for job in jobs:
        with configured(CPU, 1):
            bare, steps = cpu_seconds(
                bare_loop, clients, run.task.replica.network.head.weight, job.spec.settings
            )
        ours = cpu_seconds(execute, job)[0]
        assert job.folder.record().cost.steps == steps
        ratios.append(ours / bare)
        print(f"FedCLIP, {steps} steps: {ours:.2f} s against the bare loop's {bare:.2f} s.")
    print(f"The median is {statistics.median(ratios):.2f} times as long.")


def towers(study: Study) -> None:
    """Count the towers that a whole command loads, planning included."""
    for recipe in ("zero-shot", "fedclip"):
        plan(study.replace(methods=[recipe]), Resources(device="cpu"))  # Stores its texts.
        arguments = [recipe, study.results, study.data or "", study.cache or ""]
        loaded, peak = subprocess.check_output([sys.executable, "-c", COMMAND, *arguments], text=True).split()
        print(
            f"A command for {recipe} loads {loaded} tower(s), and peaks at {int(peak) * 1024 / 1e9:.2f} GB."
        )


def promptfl(study: Study) -> None:
    run = Run(plan(study.replace(methods=["promptfl"]), Resources(device="cpu")).jobs[0], CPU)
    model, indices = run.task.replica.network, run.shards[0].train[:32]
    images, labels = next(run.table.load([indices])), run.table.labels[indices]
    theirs = open_clip.create_model(run.spec.settings.backbone.replace("clip:", "hf-hub:", 1)).eval()
    context, count = model.head.context, len(model.head.context)
    tokens = open_clip.tokenize([f"{'x ' * count}{name}." for name in run.spec.data.class_words])

    def with_context(layer, inputs, embedded):
        return torch.cat([embedded[:, :1], context.expand(len(tokens), -1, -1), embedded[:, 1 + count :]], 1)

    def full(images):
        return theirs.logit_scale.exp() * F.normalize(images.features) @ theirs.encode_text(tokens, True).T

    def step(network):
        loss = F.cross_entropy(network(images), labels)
        return torch.autograd.grad(loss, context)[0]

    theirs.requires_grad_(False).token_embedding.register_forward_hook(with_context)
    timings = [[cpu_seconds(step, network) for network in (model, full)] for _ in range(5)]
    torch.testing.assert_close(timings[0][0][1], timings[0][1][1], atol=1e-3, rtol=1e-3)
    cut, whole = (statistics.median(seconds for seconds, _ in own) for own in zip(*timings, strict=True))
    print(
        f"A PromptFL step: {cut:.2f} s against {whole:.2f} s for 77 tokens: {whole / cut:.1f} times as fast."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cache", type=Path)
    given = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        where = {"data": given.data, "cache": given.cache, "results": Path(scratch)}
        study = Study(
            methods="fedclip", datasets=["pacs"], preset="clip", targets=["sketch"], seeds=[0], **where
        )
        for measure in (fedclip, towers, promptfl):
            measure(study)


if __name__ == "__main__":
    main()
