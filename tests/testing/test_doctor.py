"""`bench doctor` passes a sound device, and names the part that a planted fault spoils."""

import re

import pytest
import torch

from feddg_bench.config.registry import Registry
from feddg_bench.engine.rates import Rates
from feddg_bench.testing.doctor import DrawsOnTheCPU, check_paths
from feddg_bench.testing.forecast import forecast
from feddg_bench.testing.tiny import Sandbox
from helpers import write_plugin

PATHS = "a ViT", "LoRA", "features", "prefetching", "bf16", "--compile"
FAULTS = """
class WrongKernel(Method):
    def loss(self, model, batch, client):
        return super().loss(model, batch, client) * (1.2 if torch.backends.mkldnn.enabled else 1)

class Unrepeatable(Method):
    def loss(self, model, batch, client):
        return super().loss(model, batch, client) * (1 + int.from_bytes(os.urandom(3)) / 2**34)

class Forgetful(Method):
    def loss(self, model, batch, client):
        model.calls = getattr(model, "calls", 0) + 1
        return super().loss(model, batch, client) / model.calls

class Crashing(Method):
    def finish(self, model, client):
        raise RuntimeError("no kernel image")

class WrongStage(Stage):
    def predict(self, model, batches):
        return (model(images) + torch.backends.mkldnn.enabled for images in batches)

class Sound(Method):
    pass
"""


@pytest.mark.slow
def test_the_cpu_passes(bench):
    printed = bench("doctor", "--device", "cpu").raw
    assert re.findall(r"^  (.{14}).*agrees", printed, re.M) == [
        name.ljust(14) for name in ["workers", *sorted(Registry().parts), *PATHS]
    ]
    assert f"torch {torch.__version__.partition('+')[0]}" in printed and "images a second" in printed


def test_planted_faults_are_named(bench, monkeypatch):
    def only_the_plugins(plugins):
        registry = Registry(plugins)
        registry.parts = {name: part for name, part in registry.parts.items() if name not in Registry().parts}
        return registry

    monkeypatch.setattr("feddg_bench.testing.doctor.Registry", only_the_plugins)
    for check in ("check_workers", "check_paths"):
        monkeypatch.setattr(f"feddg_bench.testing.doctor.{check}", lambda *_: [])
    printed = bench("doctor", "--device", "cpu", "--plugin", write_plugin(FAULTS), expect=1).raw
    verdicts = dict(
        re.findall(r"^  (\S+) .*?(agrees|differs|not repeat|not resume|no kernel)", printed, re.M)
    )
    assert verdicts == {
        "crashing": "no kernel",
        "forgetful": "not resume",
        "sound": "agrees",
        "unrepeatable": "not repeat",
        "wrongkernel": "differs",
        "wrongstage": "differs",
    }
    assert "for: crashing, forgetful, unrepeatable, wrongkernel, wrongstage." in printed


def test_planted_faults_of_other_paths_are_named(tmp_path, monkeypatch):
    def wrong_in_bf16(runner, backbone, inputs):
        return (-1 if runner._bf16 or runner._compiled_for else 1) * backbone.forward_features(inputs)

    def out_of_order(table, batches):
        return (table._read(indices.flip(0)) for indices in batches)

    monkeypatch.setattr("feddg_bench.testing.doctor._NETWORKS", {})
    monkeypatch.setattr("feddg_bench.models.runner.Runner.__call__", wrong_in_bf16)
    monkeypatch.setattr("feddg_bench.data.table.ImageTable._prefetch", out_of_order)
    assert {finding.subject: finding.problem for finding in check_paths(Sandbox(tmp_path), "cpu")} == {
        "prefetching": "changes the result.",
        "bf16": "is far from fp32.",
        "--compile": "differs from the uncompiled run.",
    }


def test_the_hours_follow_from_the_tables_images(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "feddg_bench.testing.forecast.measure_rates", lambda *_, **__: Rates(0.016, 0, 0, 0, 0)
    )
    speed = forecast(Sandbox(tmp_path), "cpu")
    # Five methods with one client a domain and two with a third of the clients, each with and without GA.
    images = (10 + 4 / 3) * 3 * 40 * 5 * 3 * 0.9 * 9991
    # An epoch drops its last short batch.
    assert (
        speed == pytest.approx((1000, 14 * 4 * 3, images / 1000 / 3600), rel=0.01) and speed.trainings == 168
    )


def test_another_device_is_given_the_cpus_draws():
    def draws(device):
        torch.manual_seed(0)
        noise = torch.randn(3, device=device), torch.empty(5, device=device, dtype=torch.float64).uniform_()
        return noise, torch.rand(1)

    _, next_on_the_cpu = draws("cpu")
    device = "cuda" if torch.cuda.is_available() else "meta"
    with DrawsOnTheCPU():
        torch.manual_seed(0)
        noise = torch.randn(3, device=device)
        torch.empty(5, dtype=torch.float64).uniform_()
        assert noise.device.type == device and torch.rand(1) == next_on_the_cpu
    assert draws(device)[1] != next_on_the_cpu
