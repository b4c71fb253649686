"""Several methods in one recipe."""

import json
import runpy
import shutil
from itertools import combinations
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import feddg_bench
from feddg_bench import InputError, RunError, check_conformance
from feddg_bench.config.registry import Registry, kind_of
from feddg_bench.models.backbones import SmallCNN
from feddg_bench.testing.tiny import Sandbox, tiny_settings, train_afresh
from helpers import ROOT, flags, last_model, open_run, plan_of, record_of, train, write_plugin

PARTS = Registry().parts
METHODS = sorted(name for name, part in PARTS.items() if kind_of(part) == "method" and name != "fedavg")
REFUSED = json.loads(Path(__file__).with_name("refused-pairs.json").read_text())
"""For each reason, the pairs of built-in methods that are refused with it."""
REASONS = {pair: reason for reason, pairs in REFUSED.items() for pair in pairs.split()}
REFERENCES = ("pooled", "single-source", "zero-shot")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """A tiny run's last model, under settings that suit all of the `among` methods."""
    sandbox, known = Sandbox(tmp_path_factory.mktemp("stacks")), {}

    def of(recipe, among):
        on_clip = any(PARTS[name].needs_text for name in among)
        is_mixed = any(PARTS[name].needs_mixed_clients for name in among)
        if (key := (recipe, on_clip, is_mixed)) not in known:
            settings = tiny_settings(PARTS[name] for name in recipe.split("+"))
            settings |= sandbox.clip_settings() if on_clip else {}
            settings |= {"domain_mix": 0.5} if is_mixed else {}
            known[key] = train_afresh(sandbox.job(recipe, settings, "cpu")).last
        return known[key]

    return of


def differ(stack, half):
    """In a tensor that the half has, so that an added layer alone doesn't count."""
    return any(name not in stack or not torch.equal(stack[name], own) for name, own in half.items())


@pytest.mark.slow
@pytest.mark.parametrize("pair", list(combinations(METHODS, 2)), ids="+".join)
def test_every_pair_is_refused_or_differs_from_both_halves(outcome, pair):
    recipe = "+".join(pair)
    if reason := "is a reference row" if set(pair) & set(REFERENCES) else REASONS.get(recipe):
        with pytest.raises(InputError, match=reason) as refusal:
            outcome(recipe, pair)
        assert all(name in str(refusal.value) for name in pair)
    else:
        assert all(differ(outcome(recipe, pair), outcome(half, pair)) for half in pair)


@pytest.mark.parametrize(
    "recipe",
    [
        "am+fedsr+fedsam+fedomg+ga+tent",
        "moon+scaffold+swa+ga",
        pytest.param("ccst+fediir+fedbn+fedgma", marks=pytest.mark.slow),
        pytest.param("elcfs+pardon+fedprox+ga", marks=pytest.mark.slow),
        pytest.param("stablefdg+harmofl+arfl", marks=pytest.mark.slow),
        pytest.param("fedadg+dsu+moon", marks=pytest.mark.slow),
        pytest.param("rsc+mixstyle+dsu+fedasam+ga", marks=pytest.mark.slow),
    ],
)
def test_a_stack_conforms(recipe):
    assert check_conformance(recipe) is None


def test_the_order_of_a_recipe_changes_nothing(tiny):
    first, second = (
        plan_of([text], tiny).jobs[0].spec for text in ("am+fedsr+fedsam+ga", "ga+fedsam+fedavg+am+fedsr")
    )
    assert first == second and first.recipe() == "am+fedsam+fedsr+ga"


BY_HAND = """
import torch.nn.functional as F
from feddg_methods.algorithms.fedsr import FedSR

class Both(FedSR):
    def loss(self, model, batch, client):
        mean, std = model.head.encode(model.features(batch.images))
        z = mean + std * torch.randn_like(std)
        sent = {name: w for name, w in model.trainable().items() if "prior" not in name}
        drift = sum((w - client.start[name]).square().sum() for name, w in sent.items())
        return (
            F.cross_entropy(model.head.classify(z), batch.labels)
            + 0.01 * z.norm(dim=1).mean()
            + 0.001 * model.head.prior.divergence(mean, std, batch.labels).mean()
            + 2 / 2 * drift
        )
"""


def test_fedsr_with_fedprox_is_a_class_that_does_both(tiny):
    frame = train("both,fedsr,fedprox:mu=2+fedsr", tiny, plugins=write_plugin(BY_HAND))
    by_hand, alone, stack = (last_model(frame, name) for name in ("both", "fedsr", "fedprox:mu=2.0+fedsr"))
    assert_close(stack, by_hand, atol=1e-5, rtol=1e-5)
    assert (stack["backbone.layer1.0.weight"] - alone["backbone.layer1.0.weight"]).abs().max() > 1e-3


PENALTIES = """
class Small(Method):
    def penalty_on_features(self, model, features, batch, client):
        return features.square().mean()

class Flat(Method):
    def loss(self, model, batch, client):
        return super().loss(model, batch, client) + model.head.weight.abs().sum()

class Sparse(Method):
    def penalty_on_features(self, model, features, batch, client):
        return 3 * features.abs().mean()

class Whole(Method):
    def loss(self, model, batch, client):
        features = model.features(batch.images)
        return torch.nn.functional.cross_entropy(model.head(features), batch.labels)

class Summed(Method):
    def loss(self, model, batch, client):
        z = model.features(batch.images)
        base = torch.nn.functional.cross_entropy(model.head(z), batch.labels)
        return base + z.square().mean() + model.head.weight.abs().sum() + 3 * z.abs().mean()
"""


def test_penalties_add_up_and_the_base_loss_counts_once(tiny):
    recipes = ["summed", "flat+small+sparse", "flat+small+sparse+whole"]
    frame = train(recipes, tiny, {"lr": 0.01}, plugins=write_plugin(PENALTIES))
    for stack in recipes[1:]:
        assert_close(last_model(frame, stack), last_model(frame, "summed"), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("recipe", "passes"),
    [("moon+small+sparse+flat+fedprox", 1), ("whole+small", 1), ("rsc+small", 1), ("fedsam+fedsr+small", 2)],
)
def test_one_pass_serves_all_and_a_sharp_step_takes_two(tiny, monkeypatch, recipe, passes):
    run, counted = open_run(recipe, tiny, plugins=[write_plugin(PENALTIES)]), []
    forward = SmallCNN.forward_features
    monkeypatch.setattr(
        SmallCNN,
        "forward_features",
        lambda *given: counted.append(torch.is_grad_enabled()) or forward(*given),
    )
    run.train(until=1)
    assert sum(counted) == 3 * 2 * passes


@pytest.mark.parametrize(
    "neutral",
    [
        *("fedprox:mu=0", "moon:mu=0", "am:probability=0", "fedsam:rho=0", "fediir:gamma=0", "rsc:drop=0"),
        *("mixstyle:probability=0", "dsu:probability=0", "elcfs:outer_weight=0", "fedgma:tau=0"),
    ],
)
def test_a_neutral_part_changes_no_bit(tiny, neutral):
    base = "fedsr"
    frame = train([base, f"{base}+{neutral}"], tiny, {"augmentation": "paper"})
    assert len(frame) == 2 and len({record_of(frame, name).last.model_sha256 for name in frame.index}) == 1


def test_each_keeps_its_settings_traffic_and_caveat(tiny):
    frame = train("fedprox:mu=0.01+moon:mu=2,elcfs,scaffold,elcfs+scaffold,fedavg", tiny)
    settings = record_of(frame, "fedprox:mu=0.01+moon:mu=2.0").spec.all_settings()
    assert (settings["fedprox.mu"], settings["moon.mu"]) == (0.01, 2)
    for sent in (frame.bytes_up, frame.bytes_down):
        assert sent["elcfs+scaffold"] + sent["fedavg"] == sent["elcfs"] + sent["scaffold"]
    assert frame.caveat["elcfs+scaffold"] == frame.caveat["elcfs"] != ""


COUNTER = """
class {name}(Method):
    def share(self, model, client):
        return dict(x=torch.tensor({step}))

    def survey(self, model, client):
        client.memory["x"] = client.memory.get("x", 0) + torch.tensor({step})
        return dict(x=client.memory["x"])

    def broadcast(self, server, surveys):
        server.memory["x"] = server.memory.get("x", 0) + torch.tensor({step})
        return dict(x=server.memory["x"] + surveys[0]["x"])

    def client_messages(self, server, surveys):
        return {{index: dict(x=torch.tensor({step} * index)) for index in surveys}}

    def finish(self, model, client):
        assert [int(each["x"]) for each in client.shared] == [{step}] * 3
        assert client.broadcast["x"] == 2 * {step} * (client.round + 1)
        assert client.message["x"] == {step} * client.index
        client.log("x", client.memory["x"])
        return dict(x=torch.tensor({step}))

    def aggregate(self, server, updates, weights):
        assert [int(update.extras["x"]) for update in updates] == [{step}] * 3
        return super().aggregate(server, updates, weights)
"""


def test_each_keeps_its_memory_and_messages_under_the_same_names(tiny):
    plugin = write_plugin(COUNTER.format(name="One", step=1) + COUNTER.format(name="Ten", step=10))
    train("one+ten", tiny, plugins=plugin)
    last = feddg_bench.report("results", history=True).iloc[-1]
    assert (last["log.one.x"], last["log.ten.x"]) == (3, 30)


def test_a_search_draws_the_settings_of_each(tiny):
    options = {"targets": "d", "seeds": 0, "jobs": 1, "preset": "demo", "results": "results", "trials": 2}
    settings = {"rounds": 1, "local_steps": 1}
    feddg_bench.tune("fedprox,moon,fedprox+moon", dataset=tiny, settings=settings, **options)
    drawn = feddg_bench.report("results", trials=True).query("trial == 1").set_index("recipe")
    assert drawn["fedprox.mu"]["fedprox+moon"] == drawn["fedprox.mu"]["fedprox"] != 0.1
    assert drawn["moon.mu"]["fedprox+moon"] == drawn["moon.mu"]["moon"]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("fedadg+scaffold", "fedadg and scaffold each need the hook `client_train`"),
        ("whole+summed", "summed and whole each need the hook `loss`.*penalty_on_features"),
        ("whole+fedsr", "whole needs the hook `loss` for itself, and so never runs fedsr's"),
        ("fedsam+fedasam", "fedasam and fedsam both have the same hook `gradients`"),
        ("pooled+fedsr", "pooled is a reference row"),
        ("fedsr+am+fedsr", "fedsr twice"),
    ],
)
def test_a_clash_is_refused_at_planning(tiny, recipe, message):
    with pytest.raises(InputError, match=message):
        plan_of([recipe], tiny, plugins=[write_plugin(PENALTIES)])


def test_a_method_that_sometimes_skips_another_fails_the_run(tiny):
    plugin = write_plugin(
        "class Wary(Method):\n    def augment(self, model, batch, client):\n"
        "        return super().augment(model, batch, client) if client.round else batch\n"
    )
    with pytest.raises(RunError, match="wary can't stack with am: its `augment` doesn't always call super"):
        train("am+wary", tiny, plugins=plugin)


def test_a_plugin_of_release_2_stacks():
    for name in ("second_plugin.py", "second_helper.py"):
        shutil.copy(ROOT / "tests/release2/stored" / name, name)
    assert check_conformance("second+fedsam+am+ga", plugins="second_plugin.py") is None


def test_a_stack_is_exported_whole(tiny, bench):
    frame = train("fedsr+harmofl", tiny)
    bench("export", "--results=results", "--out=model.safetensors")
    files = sorted((tiny / "d").glob("*/*"))
    guesses = feddg_bench.load_model("model.safetensors").predict(files)
    right = [guess == file.parent.name for guess, file in zip(guesses, files, strict=True)]
    assert 100 * sum(right) / len(right) == pytest.approx(frame.accuracy.iloc[0])


def operations_a_step(recipe, data):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += 1
            return operation(*args, **kwargs or {})

    def count(steps):
        run = open_run(recipe, data, {"train": "adapter", "augmentation": "none", "local_steps": steps})
        assert run.job.features
        run.train(until=1)
        with Counting() as counting:
            run.train(until=2)
        return counting.count

    return (count(3) - count(1)) / 6


def test_on_cached_features_a_stacks_step_is_the_sum_of_its_parts_work(tiny):
    parts = ["fedprox", "fedsr", "moon", "scaffold"]
    base, stack, *alone = (operations_a_step(recipe, tiny) for recipe in ["fedavg", "+".join(parts), *parts])
    assert max(alone) < stack <= base + sum(each - base for each in alone)


def test_check_tries_a_stack_and_names_the_methods_that_clash(bench):
    plugin = write_plugin(
        "class Half(Method):\n    def aggregate(self, server, updates, weights):\n" + HALF_STEP
    )
    printed = bench("check", plugin).out
    assert "as a stack ok differs from both halves ok resumes bit for bit" in printed
    assert "half can't stack with fedomg: half and fedomg each need the hook `aggregate`" in printed
    assert "can't stack with fedsr" not in printed


HALF_STEP = """        from feddg_bench import average
        return average([server.start, *(update.model for update in updates)], [1, *weights])
"""


def test_list_shows_the_hooks_that_each_method_takes(bench):
    printed = bench("list").out
    assert "Hooks: build loss_of_features!" in printed and "Hooks: gradients Shares" in printed


def test_the_example_stacks(bench, tiny, no_plots):
    recipe, plugin = "fedsr+fedcoral+ga+tent", ROOT / "examples/fedcoral.py"
    assert recipe in runpy.run_path(str(plugin))["__doc__"]
    assert (
        recipe
        in bench("run", "--plugin", plugin, "--methods", recipe, "--targets=d", "--seeds=0", *flags(tiny)).out
    )
