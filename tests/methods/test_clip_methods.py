"""Zero-shot, FedCLIP and PromptFL."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import feddg_bench
from feddg_bench import Batch, InputError, Network, average
from feddg_bench.engine.optimizers import make_optimizers
from feddg_bench.hooks.cached import AbsentBackbone, CachedImages
from feddg_bench.hooks.network import Normalize
from feddg_bench.models.text import TextHead
from feddg_methods.algorithms.fedclip import Gate
from helpers import TINY, flags, last_model, open_run, record_of, train, write_plugin

VECTOR = json.loads(Path(__file__).with_name("fedclip-vector.json").read_text())
NAMES = {"w1": "first.weight", "b1": "first.bias", "w2": "second.weight", "b2": "second.bias"}


def gate_state(values):
    return {f"feature_adapter.{NAMES[name]}": torch.tensor(each) for name, each in values.items()}


def error_on_the_vector(run):
    model = Network(AbsentBackbone(4), Normalize([], []), 4, 3)
    texts = torch.nn.functional.normalize(torch.tensor(VECTOR["text_features"]))
    model.feature_adapter, model.head = Gate(4), TextHead(texts, VECTOR["settings"]["logit_scale"])
    method, merged, errors = run.task.method, gate_state(VECTOR["start"]), []
    for r, expected in enumerate(map(gate_state, VECTOR["after_each_round"])):
        sent = []
        for own in VECTOR["clients"]:
            model.load_state_dict(merged)
            pairs = zip(*(torch.tensor(own[key]).split(4) for key in ("features", "labels")), strict=True)
            batches = [Batch(CachedImages(features, 1), labels, labels) for features, labels in pairs]
            data = SimpleNamespace(batches=batches.copy, transform=lambda batch: batch)
            optimizer = make_optimizers(method, model, run.spec.settings, r).main
            method.client_train(model, SimpleNamespace(data=data, optimizer=optimizer, log=lambda *_: None))
            sent.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        merged = average(sent, [0.5, 0.5])
        errors += [float((merged[name] - expected[name]).abs().max()) for name in expected]
    return max(errors)


def test_fedclip_at_its_defaults_passes_the_authors_vector(clip, tiny):
    run = open_run("fedclip:lr=0.01", tiny, clip)
    assert error_on_the_vector(run) < 5e-7 and run.spec.settings.reset_optimizer


@pytest.mark.parametrize("change", ["optimizer=adamw", "beta2=0.999", "weight_decay=0.1"])
def test_another_optimiser_does_not(clip, tiny, change):
    assert error_on_the_vector(open_run(f"fedclip:lr=0.01:{change}", tiny, clip)) > 5e-6


def logits_of(run):
    return run.task.replica.network(next(run.table.load([torch.arange(20)])))


def test_an_even_gate_predicts_as_zero_shot(clip, tiny):
    gated = open_run("fedclip", tiny, clip)
    for weight in gated.task.replica.network.feature_adapter.second.parameters():
        torch.nn.init.zeros_(weight)
    assert_close(logits_of(gated), logits_of(open_run("zero-shot:prompt=a picture of a {}", tiny, clip)))


def test_promptfl_from_the_prompts_words_is_zero_shot(clip, tiny):
    expected = logits_of(open_run("zero-shot", tiny, clip))
    assert_close(logits_of(open_run("promptfl:context=prompt", tiny, clip)), expected)
    assert not torch.allclose(logits_of(open_run("promptfl:context=4", tiny, clip)), expected, atol=1e-3)


def test_only_the_gate_or_the_vectors_travel_and_are_stored(clip, tiny):
    frame = train("zero-shot,fedclip,promptfl:context=4", tiny, clip)
    for recipe, values in {"zero-shot": 0, "fedclip": 2 * 16 * 17, "promptfl:context=4": 4 * 8}.items():
        assert sum(tensor.numel() for tensor in last_model(frame, recipe).values()) == values
        assert record_of(frame, recipe).cost.up.get("model", 0) == 4 * values * 3 * TINY["rounds"]
        assert open_run(recipe, tiny, clip).job.features
    untrained = record_of(frame, "zero-shot")
    assert (untrained.cost.steps, untrained.cost.bytes_sent, len(untrained.rounds)) == (0, 0, 1)


def test_the_table_names_each_text_and_compares_with_zero_shot(bench, clip, tiny):
    methods = "zero-shot,zero-shot:prompt=a picture of a {},fedclip,promptfl+ga"
    options = [*flags(tiny, **clip), "--targets", "d", "--seeds", "0,1", "--jobs", "1"]
    bench("run", "--methods", methods, *options, "--until-round", "2")
    shown = bench("run", "--methods", methods, *options).out
    assert (
        "“a picture of a {}” for Zero-shot, FedCLIP" in shown and "baseline for CLIP is missing" not in shown
    )
    assert "FedCLIP has its own defaults: optimizer=adam, lr=5e-05" in shown
    assert "fedclip zero-shot:prompt=a picture of a {} " in shown and "promptfl+ga zero-shot " in shown
    assert "fedclip:" not in shown


def test_the_users_settings_override_a_methods_defaults(clip, tiny):
    usual = open_run("fedclip", tiny, clip).spec
    assert (usual.settings.lr, usual.settings.prompt, usual.recipe()) == (
        5e-5,
        "a picture of a {}",
        "fedclip",
    )
    # These two are the preset's own values.
    given = open_run("fedclip", tiny, clip | {"lr": 0.1, "prompt": "a photo of a {}."}).spec
    assert given.recipe() == "fedclip:lr=0.1:prompt=a photo of a {}."
    assert open_run(given.recipe(), tiny, clip).spec.id == given.id != usual.id


def test_a_method_cant_have_a_default_that_its_table_must_share(tiny):
    plugin = write_plugin("class Mine(Method):\n    default_settings = {'rounds': 50}\n")
    with pytest.raises(InputError, match="Mine.default_settings: Unknown setting .* 'rounds'"):
        train("mine", tiny, plugins=plugin)


def test_each_is_tuned_in_its_own_space(clip, tiny):
    options = {"dataset": tiny, "preset": "demo", "targets": "d", "seeds": 0, "jobs": 1, "results": "results"}
    chosen = feddg_bench.tune("zero-shot,fedclip,promptfl+ga", trials=3, settings=TINY | clip, **options)
    assert list(chosen.state) == ["done"] * 3
    trials = feddg_bench.report("results", trials=True).set_index(["recipe", "trial"])
    assert trials.run["zero-shot"].nunique() == 1 and trials.run["fedclip"].nunique() == 3
    assert trials.lr["fedclip", 0] == 5e-5 and trials.lr["fedclip"].between(1e-5, 1e-3).all()
    assert trials.lr["promptfl+ga"].between(2e-4, 1e-2).all()
    assert set(trials["promptfl.context"]["promptfl+ga"]) <= {4, 16}


def test_a_plugin_gets_the_classes_and_the_text_encoder(clip, tiny):
    plugin = write_plugin(
        "class Mine(Method):\n    needs_text = True\n    def build(self, model, setup):\n"
        "        model.head = torch.nn.Linear(model.head.in_features, len(setup.classes))\n"
        "        model.head.weight.data = setup.text.features(setup.classes)\n"
        "        model.classes = setup.classes\n        return model\n"
    )
    model = open_run("mine", tiny, clip, plugins=[plugin]).task.replica.network
    assert model.classes == ["cat", "dog", "owl"]
    assert_close(
        model.head.weight, open_run("fedavg:prompt={}", tiny, clip).task.replica.network.head.weight * 0.07
    )
