"""Short runs of every built-in part on the digits. Running this file writes `digests.json`."""

import json
import tempfile
from pathlib import Path

import torch

import feddg_bench
from feddg_bench.config.registry import Registry, kind_of
from feddg_bench.engine.devices import configured
from feddg_bench.hooks.tensors import digest
from feddg_bench.store.runs import RunFolder
from feddg_bench.testing.tiny import Sandbox, tiny_settings

FILE = Path(__file__).with_name("digests.json")
PARTICIPATION = {"full": {}, "partial": {"clients_per_domain": 2, "clients_per_round": 3}}


def arithmetic():
    """A digest that is the same on machines that round alike. It uses none of our arithmetic."""
    with configured(torch.device("cpu"), threads=1), torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.Flatten()]
        network = torch.nn.Sequential(*layers, torch.nn.Linear(16 * 14 * 14, 10), torch.nn.LogSoftmax(1))
        network(torch.fft.fft2(torch.randn(8, 3, 16, 16)).abs())[:, 0].sum().backward()
    gradients = {name: weight.grad for name, weight in network.named_parameters()}
    return f"torch {torch.__version__.partition('+')[0]} {digest(gradients)[:16]}"


def outcomes(name, scratch):
    """What a part gives, alone and with GA, with all clients in each round and with half of them."""
    parts, found = [Registry().find(each) for each in Registry().parse(name)], {}
    part = parts[0]
    takes_ga = kind_of(part) != "weighting" and getattr(part, "trains", True)
    recipes = [name, f"{name}+ga"] if takes_ga and not getattr(part, "centralized", None) else [name]
    settings = tiny_settings(parts) | {"augmentation": "paper"}
    options = {"targets": "neon", "seeds": 0, "jobs": 1, "device": "cpu", "results": scratch / "results"}
    if getattr(part, "needs_text", False):
        settings |= Sandbox(scratch).clip_settings()
        options["class_names"] = scratch / "names.txt"
        options["class_names"].write_text("".join(f"{n},{'abcdefghij'[n]}\n" for n in range(10)))
    for participation, clients in PARTICIPATION.items():
        frame = feddg_bench.run(recipes, settings=settings | clients, **options)
        for line in frame.itertuples():
            record = RunFolder(scratch / "results", line.run).record()
            case = [record.spec.weighting.name, participation, record.spec.source]
            found[", ".join(filter(None, case))] = {
                "run": line.run,
                "up": record.cost.up,
                "down": record.cost.down,
                "steps": record.cost.steps,
                "first_loss": record.rounds[0].clients[0].global_loss,
                "selected": record.selected.model_sha256[:16],
                "last": record.last.model_sha256[:16],
                "accuracy": line.accuracy,
            }
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parts = {name: outcomes(name, Path(scratch)) for name in sorted(Registry().parts)}
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in parts.items()]
    FILE.write_text(f'{{"arithmetic": "{arithmetic()}", "parts": {{\n' + ",\n".join(lines) + "\n}}\n")
