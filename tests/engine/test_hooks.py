"""What hooks can rely on: memory, messages, optimisers, taps, local tensors and observers."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from feddg_bench import InputError, RunError
from feddg_bench.engine.batches import scan
from feddg_bench.hooks.tensors import count_bytes, section
from helpers import last_model, open_run, outcomes, record_of, train, write_plugin


def resumes_exactly(recipe, tiny, plugin, settings=()):
    """Train it straight into `results`, and round by round into another store."""
    for until in (1, 2, None):
        train(recipe, tiny, settings, plugins=plugin, results="paused", until_round=until)
    train(recipe, tiny, settings, plugins=plugin)
    return outcomes("paused") == outcomes("results")


def noted():
    return [json.loads(line) for line in Path("noted").read_text().splitlines()]


NOTE = """
import json
def note(*values):
    with open("noted", "a") as file:
        print(json.dumps(values), file=file)
"""


def test_memory_from_share_and_survey_is_kept(tiny):
    plugin = write_plugin(
        NOTE
        + """
class Mine(Method):
    def share(self, model, client):
        client.memory["count"] = torch.tensor(100 * client.index)
    def survey(self, model, client):
        client.memory["count"] += 1
    def finish(self, model, client):
        client.memory["count"] += 10
        note(client.index, client.round, int(client.memory["count"]))
"""
    )
    assert resumes_exactly("mine", tiny, plugin)
    assert noted() == 2 * [[i, r, 100 * i + 11 * (r + 1)] for r in range(3) for i in range(3)]


def test_messages_and_merged_shares_arrive_and_are_counted(tiny):
    plugin = write_plugin(
        NOTE
        + """
class Mine(Method):
    def share(self, model, client):
        return {"x": torch.full((5,), float(client.index))}
    def merge_shares(self, server, shares):
        server.memory["total"] = sum(share["x"][:2] for share in shares)
        return [{"total": server.memory["total"]}]
    def client_messages(self, server, surveys):
        return {i: {"own": server.memory["total"][:1] + i} for i in surveys if i != 1}
    def finish(self, model, client):
        note(client.index, [s["total"].tolist() for s in client.shared], float(client.message.get("own", -1)))
"""
    )
    assert resumes_exactly("mine", tiny, plugin)
    assert noted() == 6 * [[0, [[3, 3]], 3], [1, [[3, 3]], -1], [2, [[3, 3]], 5]]
    cost = record_of(train("mine", tiny, plugins=plugin), "mine").cost
    assert (cost.up["method"], cost.down["method"]) == (3 * 5 * 4, 3 * 2 * 4 + 3 * 2 * 4)


def test_a_message_for_an_absent_client_fails_the_run(tiny):
    plugin = write_plugin("class Mine(Method):\n    def client_messages(self, *_): return {7: {}}\n")
    with pytest.raises(RunError, match="message for 7, which is no participant"):
        train("mine", tiny, plugins=plugin)


OPTIMISING = """
class Regrouping(Method):
    def client_train(self, model, client):
        mine = set(model.backbone.layer2.parameters())
        for group in client.optimizer.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in mine]
        slow = client.settings.learning_rate(client.round) * 0.01 / client.settings.lr
        client.optimizer.add_param_group({"params": list(model.backbone.layer2.parameters()), "lr": slow})
        return super().client_train(model, client)

class Grouped(Method):
    def custom_parameter_groups(self, model, settings):
        return [{"params": model.backbone.layer2.parameters(), "lr": 0.01}]

class Further(Method):
    def further_optimizers(self, model, settings):
        slow = torch.optim.SGD(model.backbone.layer2.parameters(), 0.01, 0.9, weight_decay=5e-4)
        return {"slow": slow}
    def gradients(self, model, batch, client):
        client.further_optimizers["slow"].zero_grad()
        super().gradients(model, batch, client)
        client.further_optimizers["slow"].step()

class Twice(Grouped, Further):
    pass

class Misspelt(Method):
    def custom_parameter_groups(self, model, settings):
        return [{"params": model.head.parameters(), "learning_rate": 0.01}]
"""


def test_three_ways_to_a_second_rate_agree_and_resume(tiny):
    plugin, recipes = write_plugin(OPTIMISING), "regrouping,grouped,further,fedavg"
    assert resumes_exactly(recipes, tiny, plugin)
    frame = train(recipes, tiny, plugins=plugin)
    for recipe in ("regrouping", "further"):
        assert_close(last_model(frame, recipe), last_model(frame, "grouped"), atol=1e-5, rtol=1e-4)
    assert frame.model_sha256["grouped"] != frame.model_sha256["fedavg"]


def test_a_groups_rate_follows_the_schedule(tiny):
    run = open_run("grouped", tiny, {"rounds": 5, "head_lr_factor": 3}, plugins=[write_plugin(OPTIMISING)])
    rates = [group["lr"] for r in (0, 4) for group in run.task.optimizers(r).main.param_groups]
    assert rates == pytest.approx([0.1, 0.3, 0.01, 0.01, 0.03, 0.001])


@pytest.mark.parametrize(("recipe", "message"), [("twice", "two groups"), ("misspelt", "'learning_rate'")])
def test_wrong_groups_are_refused_at_planning(tiny, recipe, message):
    with pytest.raises(InputError, match=message):
        train(recipe, tiny, plugins=write_plugin(OPTIMISING))


@pytest.mark.parametrize(
    "backbone", ["small-cnn", "resnet10t", "test_vit", "test_convnext", "test_efficientnet"]
)
def test_a_tap_sees_and_changes_each_named_stage(tiny, backbone):
    settings = {"backbone": backbone, "image_size": 32, "precision": "bf16"}
    model, images = open_run("fedavg", tiny, settings).task.replica.network.eval(), torch.rand(2, 3, 32, 32)
    before, seen = model(images), []
    assert len(model.stage_names()) >= 3
    for name in model.stage_names():
        with model.tapped({name: lambda output: seen.append(output.dtype) or output}):
            assert torch.equal(model(images), before)
        with model.tapped({name: lambda output: output.flip(0)}):
            assert_close(model(images), before.flip(0), atol=1e-3, rtol=1e-2)
            assert not torch.equal(model(images), before)
    assert seen == [torch.float32] * len(model.stage_names()) and torch.equal(model(images), before)
    with pytest.raises(ValueError, match="layer to tap"), model.tapped({"layer9": abs}):
        pass


def test_a_plugins_auxiliary_network_is_not_taken_from_other_settings(tiny):
    plugin = write_plugin(
        NOTE
        + """
from feddg_bench import Auxiliary
class Copying(Auxiliary):
    def build(self, model, setup):
        return torch.nn.Linear(2, 1)
    def client_train(self, network, client):
        network.weight.data[0] = torch.tensor([client.settings.lr, client.settings.rounds])
class Mine(Method):
    def auxiliary(self):
        return Copying(rounds=1)
    def finish(self, model, client):
        note(*client.auxiliary.weight[0].tolist())
"""
    )
    for lr, rounds in ((0.25, 1), (0.5, 1), (0.5, 2)):
        train("mine,mine+uniform", tiny, {"lr": lr, "rounds": rounds}, plugins=plugin)
        assert noted()[-1] == [lr, rounds]
    assert len(list(Path("results/auxiliary").iterdir())) == 3


def test_a_negative_variance_is_blamed_on_its_client(tiny):
    plugin = write_plugin(
        "class Mine(Method):\n    def finish(self, model, client):\n"
        "        model.backbone.layer2[1].running_var[3] *= -1 if client.index == 1 else 1\n"
    )
    with pytest.raises(
        RunError, match=r"round 0, on the client b: the tensor backbone.layer2.1.running_var is a"
    ):
        train("mine", tiny, plugins=plugin)


LOCAL = """
class ByName(Method):
    local = ("backbone.layer1.1", "backbone.layer2.1", "backbone.layer3.1")
class ByPattern(Method):
    local = ("backbone.layer?.1",)
class ByType(Method):
    local = (torch.nn.BatchNorm2d,)
class Buffer(Method):
    local = ("backbone.layer1.1.running_mean",)
class Validated(Method):
    local = ("spare",)
    def build(self, model, setup):
        model.spare = torch.nn.Linear(2, 2)
        return model
    def client_eval(self, model, batches):
        loss, accuracy = super().client_eval(model, batches)
        return loss + model.spare.bias.sum(), accuracy
class Unused(Method):
    local = ("spare",)
    def build(self, model, setup):
        model.spare = torch.nn.Linear(2, 2)
        return model
"""


def test_local_tensors_are_averaged_for_scoring_if_that_reads_them(tiny):
    frame = train("byname,bypattern,bytype,fedbn,buffer,validated,unused", tiny, plugins=write_plugin(LOCAL))
    assert frame.model_sha256[["byname", "bypattern", "bytype", "fedbn"]].nunique() == 1
    assert "backbone.layer1.1.running_mean" in last_model(frame, "buffer")
    assert "spare.bias" in last_model(frame, "validated") and "spare.bias" not in last_model(frame, "unused")


@pytest.mark.parametrize("recipe", ["fedbn", "bytype"])
def test_the_model_that_is_validated_meets_the_target(tiny, recipe):
    plugin = write_plugin(LOCAL)
    run = open_run(recipe, tiny, plugins=[plugin])
    loop = run.train()
    owned = [section("local", loop.checkpoint.load(f"client-{index}")) for index in range(3)]
    record, model = run.finish(loop), run.task.replica.network.eval()
    stored = last_model(train(recipe, tiny, plugins=plugin, results="results/runs"), recipe, "results/runs")
    name, sizes = "backbone.layer2.1.running_mean", [len(shard.train) for shard in run.shards]
    assert_close(
        stored[name], sum(size * local[name] for size, local in zip(sizes, owned, strict=True)) / sum(sizes)
    )

    model.load_state_dict(stored)
    for shard, client in zip(run.shards, record.rounds[-1].clients, strict=True):
        (batch,) = scan(run.table, shard.val)
        loss = F.cross_entropy(model(batch.images), batch.labels).item()
        assert loss == pytest.approx(client.global_loss, 1e-5)
    assert record.cost.up["model"] == 9 * count_bytes(loop.server.model) + 3 * count_bytes(owned[0])


def test_gaps_on_local_tensors_pay_for_their_mean(tiny):
    # BatchNorm's four float32 for each of 112 channels and three counters, in two rounds of three gaps.
    cost, local = record_of(train("fedbn+ga", tiny), "fedbn+ga").cost, 112 * 16 + 3 * 8
    assert cost.down["weighting"] == 6 * local and cost.up["weighting"] == 3 * 8 + 6 * (local + 8)
    shutil.rmtree("results")
    assert resumes_exactly("fedbn+ga", tiny, [], {"clients_per_round": 2})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('local = "head"', "must be a tuple"),
        ('local = ("haed",)', "'haed', which is not in the model"),
        ("local = (torch.nn.LayerNorm,)", "'LayerNorm', which is not in the model"),
        ("local = (3,)", "names, patterns and types"),
        ('local = ("*",)', "nothing to merge"),
    ],
)
def test_a_wrong_local_is_refused_at_planning(tiny, line, message):
    with pytest.raises(InputError, match=re.escape(message)):
        train("mine", tiny, plugins=write_plugin(f"class Mine(Method):\n    {line}\n"))
    assert not Path("results").exists()


@pytest.mark.parametrize("tracked", [True, False])
def test_an_observer_sees_each_round_once_and_the_target_only_if_tracked(tiny, tracked):
    plugin = write_plugin(
        NOTE
        + """
from feddg_bench import Observer
class Watching(Observer):
    def run_started(self, run, round):
        note("started", round, run.recipe, run.settings["ga.step"])
    def round_finished(self, run, round, numbers):
        note(round, numbers["source_val"], numbers["weight/b"], numbers.get("target_accuracy"))
    def run_stopped(self, run):
        note("stopped")
"""
    )
    for until in (2, None):
        frame = train("ga", tiny, {"track_target": tracked}, plugins=plugin, until_round=until)
    rounds = record_of(frame, "fedavg+ga").rounds
    seen = [[r, p.source_val, p.clients[1].weight, p.target_accuracy] for r, p in enumerate(rounds)]
    first, second = (["started", r, "fedavg+ga", 0.05] for r in (0, 2))
    assert noted() == [first, *seen[:2], ["stopped"], second, seen[2], ["stopped"]]
    assert (seen[0][3] is not None) == tracked
    assert frame.run.iloc[0] == train("ga", tiny, {"track_target": tracked}).run.iloc[0]
