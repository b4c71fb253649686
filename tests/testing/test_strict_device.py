"""The stand-in for a GPU refuses what CUDA refuses. With a GPU, the same cases check those claims on it."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from feddg_bench.config.registry import Registry
from feddg_bench.testing.conformance import device_verdict
from feddg_bench.testing.strict_device import is_supported, strict_device
from feddg_bench.testing.tiny import Sandbox, tiny_settings
from helpers import write_plugin

pytestmark = pytest.mark.skipif(not is_supported(), reason="This torch can't run the stand-in.")

REFUSED = """
x + torch.zeros(3)
x.sum() * torch.ones(3)
torch.cat([x, x.cpu()])
torch.stack([x.sum(), torch.tensor(1.0)])
torch.zeros(3)[x.long()]
torch.tensor(0.0).add_(x.sum())
x.index_select(0, torch.tensor([0]))
x.numpy()
np.asarray(x)
F.cross_entropy(x[None], torch.tensor([1]))
torch.nn.Linear(3, 2)(x)
torch.randn(3, device=x.device, generator=torch.Generator())
torch.tensor([x[0], x[1], x[2]]) + x
torch.from_numpy(np.ones(3)) * x
copy.deepcopy(x) + x.to("cpu")
"""
ALLOWED = """
x + torch.tensor(2.0)
x[torch.tensor([0, 1])]
x[torch.ones(3, dtype=torch.bool)]
torch.empty_like(x).copy_(torch.ones(3)) + x
torch.ones(3).to(x) + torch.ones(3).type_as(x) + x.new_tensor([1, 2, 3])
x.cpu().numpy()
x.tolist()
torch.ones(3).copy_(x) + torch.ones(3)
torch.randn(3, device=x.device, generator=torch.Generator(x.device)) + x
copy.deepcopy(torch.nn.Linear(3, 2).to(x.device))(x)
torch.func.grad(lambda y: (y * x).sum())(x) + x
torch.autograd.grad(x.requires_grad_().square().sum(), x)[0] + x
"""


@pytest.fixture(params=["stand-in", *(["cuda"] if torch.cuda.is_available() else [])])
def run(request):
    def evaluate(code):
        with strict_device() if request.param == "stand-in" else contextlib.nullcontext("cuda") as device:
            return eval(
                code, {"torch": torch, "np": np, "F": F, "copy": copy, "x": torch.ones(3, device=device)}
            )

    return evaluate


@pytest.mark.parametrize("code", REFUSED.strip().splitlines())
def test_what_is_refused(run, code):
    with pytest.raises((RuntimeError, TypeError), match="(?i)cpu"):
        run(code)


@pytest.mark.parametrize("code", ALLOWED.strip().splitlines())
def test_what_is_allowed(run, code):
    assert np.isfinite(run(f"torch.as_tensor({code}).tolist()")).all()


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    return Sandbox(tmp_path_factory.mktemp("sandbox"))


@pytest.mark.parametrize("name", sorted(Registry().parts))
def test_every_built_in_part_would_run_on_a_gpu(sandbox, name):
    part = Registry().parts[name]
    settings = tiny_settings([part]) | {"augmentation": "paper"}
    settings |= sandbox.clip_settings() if getattr(part, "needs_text", False) else {}
    verdict = device_verdict(sandbox, name, settings)
    assert verdict.held, verdict.finding


@pytest.mark.parametrize(
    "changes",
    [
        {"train": "adapter", "views": 2, "augmentation": "paper", "optimizer": "adamw"},
        {"backbone": "test_vit", "image_size": 32, "train": "lora", "reset_optimizer": False},
    ],
)
def test_so_would_frozen_backbones(sandbox, changes):
    verdict = device_verdict(sandbox, "fedprox+ga+t3a", tiny_settings([]) | changes)
    assert verdict.held, verdict.finding


PLANTED = """
class Planted(Method):
    def loss(self, model, batch, client):
        logits = model(batch.images) + torch.zeros(3)
        return 2 * torch.nn.functional.cross_entropy(logits, batch.labels)
"""


def test_bench_check_gives_the_line_of_a_tensor_that_was_left_on_the_cpu(bench, monkeypatch):
    monkeypatch.setattr("feddg_bench.testing.conformance._PARTICIPATION", {})
    plugin = write_plugin(PLANTED)
    line = 1 + next(n for n, text in enumerate(plugin.read_text().splitlines()) if "zeros(3)" in text)
    printed = bench("check", plugin, expect=1).out
    assert f"{plugin.name}, line {line}: WrongDevice: add would mix" in printed

    monkeypatch.setattr("feddg_bench.testing.strict_device._storage", lambda tensor: None)
    assert "skipped torch" in bench("check", plugin).out
