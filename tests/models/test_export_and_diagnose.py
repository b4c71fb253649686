import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import feddg_bench
from feddg_bench import InputError
from feddg_bench.engine.diagnose import proxy_a_distance
from feddg_bench.results.bound import sample_term
from helpers import train, write_plugin


@pytest.mark.parametrize("recipe", ["fedsr+ga", "harmofl:band=full"])
def test_an_exported_model_reproduces_its_target_accuracy(bench, cache, recipe):
    frame = train(
        recipe, "digits", {"local_steps": 25, "batch_size": 16}, targets="neon", results="results/runs"
    )
    bench("export", "--methods", recipe, "--out", "my model.safetensors")
    shutil.rmtree("results")
    model, files = feddg_bench.load_model("my model.safetensors"), sorted(cache.glob("unpacked/*/neon/*/*"))
    right = sum(label == file.parent.name for label, file in zip(model.predict(files), files, strict=True))
    assert 20 < 100 * right / len(files) == frame.accuracy.iloc[0] < 100
    with safe_open("my model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == model.classes == list("0123456789")
        assert json.loads(file.metadata()["preprocessing"])["mean"] == [0.485, 0.456, 0.406]


def test_export_refusals(bench, tiny):
    plugin = write_plugin("class Mine(Method): pass\n")
    frame = train("fedavg,mine,tent", tiny, plugins=plugin, results="results/runs")
    assert "2 runs match" in bench("export", expect=2).err
    assert "adapted model isn't kept" in bench("export", "--methods", "tent", expect=2).err
    bench("export", "--run", frame.run["mine"][:8])
    with pytest.raises(InputError, match="plugin 'mine'"):
        feddg_bench.load_model("model.safetensors")
    assert feddg_bench.load_model("model.safetensors", plugins=plugin).image_size == 16
    content = Path("model.safetensors").read_bytes()
    Path("model.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(InputError, match="damaged"):
        feddg_bench.load_model("model.safetensors", plugins=plugin)


@pytest.mark.parametrize("shift", [0, 1, 12])
def test_the_proxy_a_distance_of_two_normals(shift):
    first, second = np.random.default_rng(0).normal(size=(2, 3000, 2))
    best_error = math.erfc(shift / 2 / math.sqrt(2)) / 2
    assert proxy_a_distance(first, second[:2000] + np.array([shift, 0])) == pytest.approx(
        2 * (1 - 2 * best_error), abs=0.08
    )


def test_the_sample_term():
    assert sample_term(size=50, clients=math.e**5, vc_dim=math.e**3, delta=1 / math.e) == pytest.approx(
        (2 + 3) / 10
    )


def test_diagnose_tabulates_the_terms_and_changes_no_run(bench, tiny):
    shutil.copytree(tiny, "own")
    train("fedavg,ga,ga+tent", "own", results="results/runs")
    before = {file: file.read_bytes() for file in Path("results").rglob("*.json")}
    Path("own").rename("moved")
    printed = bench("diagnose", "--vc-dim", "100", "--delta", "0.1", "--data", "moved").out
    assert "no guarantee" in printed and "λ, is unknown" in printed and "weighted sum" in printed

    chosen = feddg_bench.report(methods="fedavg")["round"][0]
    history = feddg_bench.report(methods="fedavg", history=True).assign(
        gap=lambda h: h.local_accuracy - h.global_accuracy
    )
    gap = history[history["round"] == chosen].gap.iloc[0] / 100
    assert (
        f"fedavg d a {15 / 72:.3f} {gap:.3f}" in printed and f"{sample_term(15, 3, 100, 0.1):.3f}" in printed
    )
    assert (
        f"fedavg {history[history['round'] > 0].groupby('round').gap.var(ddof=0).mean():.2f} fedavg+ga"
        in printed
    )
    assert len(list(Path("reports/runs/plots").glob("*.png"))) == 3
    assert before == {file: file.read_bytes() for file in Path("results").rglob("*.json")}

    next(Path("moved").glob("a/*/*")).unlink()
    assert "differs" in bench("diagnose", "--data", "moved", expect=2).err
