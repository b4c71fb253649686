import re
from collections import Counter

import pytest

import feddg_bench
from feddg_bench import check_conformance
from feddg_bench.config.layers import shared_value
from feddg_bench.config.registry import Registry, kind_of
from helpers import ROOT, write_plugin

PARTS = Registry().parts
METHODS = [name for name, part in PARTS.items() if kind_of(part) == "method"]
FEDERATED = [name for name in METHODS if PARTS[name].trains and not PARTS[name].centralized]
EXAMPLE = ROOT / "examples/fedcoral.py"


@pytest.mark.parametrize(
    "recipe",
    [
        *(f"{name}+ga" if name in FEDERATED else name for name in METHODS),
        *("fedsr+tent+uniform", "dsbn+uniform", "stablefdg+t3a+size", "harmofl:band=full+arfl"),
        # With the cases above, these make the whole check of each method.
        *(pytest.param(f"{name}+size", marks=pytest.mark.slow) for name in FEDERATED),
    ],
)
def test_every_registered_part_conforms(recipe):
    assert check_conformance(recipe) is None


@pytest.mark.parametrize("name", PARTS)
def test_a_search_space_holds_only_values_that_its_fields_take(name):
    for field, search in PARTS[name].search_space.items():
        if field not in Registry().fields(name):
            assert [shared_value(field, value) for value in search.values] == list(search.values)
            continue
        usual = getattr(PARTS[name](), field)
        for value in search.values:
            value = value * usual if search.kind == "times" else value
            assert getattr(Registry().create(name, {field: value}), field) == value


def test_the_example_conforms_with_adam_and_augmentation():
    settings = {"optimizer": "adamw", "lr": 0.01, "augmentation": "paper"}
    assert check_conformance("fedcoral+ga", plugins=EXAMPLE, settings=settings) is None


@pytest.mark.parametrize("method", [name for name in FEDERATED if not PARTS[name].needs_text])
@pytest.mark.slow
def test_every_method_learns_the_demo_task(method):
    # FedDyn's server correction overshoots at first, so it gets all of the preset's rounds.
    settings = {"rounds": 10 if method == "feddyn" else 5, "track_target": False}
    if PARTS[method].needs_mixed_clients:
        settings["domain_mix"] = 0.5
    frame = feddg_bench.run(method, targets="neon", seeds=0, jobs=1, settings=settings)
    assert frame.source_val[0] > 60 and frame.accuracy[0] > 35


FAULTS = {
    "does not repeat": "    def loss(self, model, batch, client):\n"
    "        return super().loss(model, batch, client) * (1 + int.from_bytes(os.urandom(3)) / 2**24)\n",
    "does not resume": "    def loss(self, model, batch, client):\n"
    "        model.calls = getattr(model, 'calls', 0) + 1\n"
    "        return super().loss(model, batch, client) / model.calls\n",
    "does not honour": "    def aggregate(self, server, updates, weights):\n"
    "        return super().aggregate(server, updates, [1] * len(updates))\n",
    "another score": "    def build(self, model, setup):\n"
    "        model.head.register_forward_hook(lambda _, z, out: out if hasattr(model, 'used') else -out)\n"
    "        return model\n"
    "    def augment(self, model, batch, client):\n        model.used = True\n        return batch\n",
    "same model as FedAvg": "    pass\n",
    "depends on the target": "    def loss(self, model, batch, client):\n"
    "        table = client.data._table\n"
    "        return super().loss(model, batch, client) * next(table.load([table.select(3)])).mean()\n",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_catches(fault):
    with pytest.raises(AssertionError, match=fault):
        check_conformance("faulty", plugins=write_plugin(f"class Faulty(Method):\n{FAULTS[fault]}"))


def test_a_merge_may_draw_and_work_in_place():
    plugin = write_plugin(
        "class InPlace(Method):\n    def aggregate(self, server, updates, weights):\n"
        "        updates[0].model['head.bias'].add_(torch.rand_like(server.start['head.bias']) / 1e4)\n"
        "        assert updates[0].model['backbone.layer1.0.weight'].ndim == 4\n"
        "        return super().aggregate(server, updates, weights)\n"
    )
    assert check_conformance("inplace+size", plugins=plugin, settings={"freeze": "layer1"}) is None


def test_the_command_prints_each_promise_of_the_second_example(bench):
    printed = bench("check", ROOT / "examples/hardshift.py", "--set", "HardShift.radius=0.5").raw
    assert re.findall(r"^(\S+), with (\w+) participation$", printed, re.M) == [
        (recipe, clients) for clients in ("full", "partial") for recipe in ("hardshift", "hardshift+ga")
    ]
    promises = Counter(re.findall(r"^  ok +(\w+)", printed, re.M))
    alone = Counter(dict.fromkeys(["repeats", "resumes", "ignores", "gives", "honours", "trains"], 4))
    assert promises == alone + Counter(["keeps", "differs", "resumes"])  # Of a device, and of a stack.
    assert printed.endswith("Every check passed.\n")


def test_the_command_names_each_part_that_fails(bench):
    plugin = write_plugin(
        "class Crashing(Method):\n    def finish(self, model, client):\n"
        "        raise KeyError(client.settings.local_epochs)\n"
        "class Idle(Method):\n    pass\n"
    )
    printed = bench("check", plugin, "--set", "local_epochs=1", "--set", "Rounds=1", expect=1).out
    assert "mine.py, line 7: KeyError: 1" in printed
    assert "ok honours its weights FAILED trains the same model as FedAvg" in printed
    assert printed.endswith("The check failed for: crashing, idle.")


@pytest.mark.parametrize(
    ("body", "flags", "error"),
    [
        ("class _Hidden(Method):\n    pass\n", [], "has no method, weighting or stage to check"),
        ("class Idle(Method):\n    pass\n", ["--set=fedprox.mu=1"], "is for no part of"),
        ("class Idle(Method):\n    pass\n", ["--set=backbone=resnet19"], "resnet19"),
    ],
)
def test_the_command_refuses(bench, body, flags, error):
    assert error in bench("check", write_plugin(body), *flags, expect=2).err
