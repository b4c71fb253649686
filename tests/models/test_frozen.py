"""What is trained, and that only that is sent and stored."""

from pathlib import Path

import pytest
import timm
import torch
from torch.testing import assert_close

import feddg_bench
from feddg_bench import InputError, RunError, average
from feddg_bench.hooks.tensors import count_bytes
from feddg_bench.models.adapters import LowRank
from feddg_bench.models.replica import Replica
from feddg_bench.store import documents
from feddg_bench.store.journal import INDEX, read_journal
from helpers import last_model, open_run, record_of, train, write_plugin

VIT = {"backbone": "test_vit", "image_size": 32, "optimizer": "adamw", "lr": 0.01, "rounds": 2}


def network(tiny, settings, recipe="fedavg"):
    """With its backbone: fresh augmentation rules cached features out."""
    return open_run(recipe, tiny, settings | {"augmentation": "crop"}).task.replica.network


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({"train": "head"}, 64 * 3 + 3),
        ({"train": "adapter"}, 64 * 3 + 3 + 2 * 64 * 96 + 96 + 64),
        ({"train": "lora", "lora_rank": 2}, 64 * 3 + 3 + 6 * 2 * (64 + 192)),
        ({"train": "lora", "lora_rank": 2, "lora_merge": "fixed_a"}, 64 * 3 + 3 + 6 * 2 * 192),
    ],
)
def test_only_what_trains_travels_and_the_export_is_whole(bench, tiny, logged, settings, sent):
    frame = train("fedavg", tiny, VIT | settings)
    assert count_bytes(last_model(frame, "fedavg")) == 4 * sent
    assert frame.bytes_down["fedavg"] == 2 * 3 * 4 * sent
    assert any(f"Parameters that train: {sent:,} of" in line for line in logged)
    bench("export", "--results", "results")
    files = sorted((tiny / "d").glob("*/*"))
    predicted = feddg_bench.load_model("model.safetensors").predict(files)
    correct = sum(name == file.parent.name for name, file in zip(predicted, files, strict=True))
    assert 100 * correct / len(files) == pytest.approx(frame.accuracy["fedavg"])


@pytest.mark.parametrize(("backbone", "side"), [("test_vit", 32), ("eva02_tiny_patch14_224", 28)])
def test_lora_starts_as_the_frozen_model_and_moves_b_first(tiny, backbone, side):
    settings, images = VIT | {"backbone": backbone, "image_size": side}, torch.rand(2, 3, side, side)
    adapted, frozen = (network(tiny, settings | {"train": kind}).train() for kind in ("lora", "head"))
    assert torch.equal(adapted(images), frozen(images)) and not adapted.backbone.training
    adapted(images)[:, 0].sum().backward()
    changes = [layer for layer in adapted.modules() if isinstance(layer, LowRank)]
    assert len(changes) == len(adapted.backbone.blocks)
    assert all(change.b.grad.any() and not change.a.grad.any() for change in changes)


def test_merging_loras_factors_is_not_exact():
    change = LowRank(1, 1, rank=1, train_a=True)
    change.load_state_dict(average([{k: torch.full((1, 1), v) for k in "ab"} for v in (1.0, 3.0)], [1, 1]))
    assert change(torch.zeros(1, 1)).item() == 4  # The mean of the products is 5.


def test_the_adapter_starts_as_the_identity(tiny):
    images = torch.rand(2, 3, 16, 16)
    assert torch.equal(*(network(tiny, {"train": kind})(images) for kind in ("head", "adapter")))


def test_freeze_takes_parameters_and_patterns(tiny):
    model = network(tiny, VIT | {"freeze": "cls_token,pos_embed,patch_embed,*.attn.proj.bias,blocks.[0-4]"})
    trained = {name.removeprefix("backbone.") for name in model.trainable()}
    assert {name.split(".")[0] for name in trained} == {"blocks", "norm", "head"}
    assert {name.split(".")[1] for name in trained if "blocks" in name} == {"5"}
    assert "blocks.5.attn.proj.weight" in trained and "blocks.5.attn.proj.bias" not in trained
    with pytest.raises(InputError, match="Did you mean 'cls_token'"):
        network(tiny, VIT | {"freeze": "class_token"})


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("dsbn", {"train": "adapter"}, "none that train"),
        ("dsbn", VIT | {"train": "lora"}, "none that train"),
        ("tent", {"train": "adapter"}, "none that train"),
        ("rsc", {"train": "adapter"}, "this backbone is frozen"),
        ("rsc", VIT | {"train": "lora"}, "convolutional"),
        ("fedavg", {"train": "lora"}, "small-cnn has none"),
        ("fedavg", {"lora_rank": 4}, "lora_rank has no use with train=all"),
        ("fedavg:lora_rank=4", {"train": "head"}, "no use with train=head"),
        ("fedavg", {"train": "head", "freeze": "layer1"}, "freeze has no use"),
        ("fedavg", {"views": 2, "augmentation": "paper"}, "views has no use with train=all"),
        ("fedavg", {"train": "head", "views": 2}, "augmentation=none"),
    ],
)
def test_what_cannot_work_is_refused_at_planning(tiny, recipe, settings, message):
    with pytest.raises(InputError, match=message):
        train(recipe, tiny, settings)
    assert not Path("results").exists()


OLD_HABITS = """
class Whole(Method):
    '''FedAvg, by a plugin that expects every tensor in every state.'''
    def client_train(self, model, client):
        model.load_state_dict(client.start)
        super().client_train(model, client)
        return {name: tensor - client.start[name] for name, tensor in model.state_dict().items()}
    def aggregate(self, server, updates, weights):
        return average([{name: u.model[name] for name in u.extras} for u in updates], weights)

class Meddling(Method):
    def finish(self, model, client):
        model.backbone.layer1[0].weight.data *= 0.9

class Rebuilding(Method):
    def build(self, model, setup):
        model.backbone.layer1[0].weight.data *= 2
        return model
from feddg_bench import average
"""


def test_plugins_still_find_frozen_tensors_and_cannot_change_them_unseen(bench, tiny):
    plugin, settings = write_plugin(OLD_HABITS), {"freeze": "layer1"}
    frame = train("fedavg,whole,rebuilding", tiny, settings, plugins=plugin)
    assert frame.model_sha256["whole"] == frame.model_sha256["fedavg"]
    bench("export", "--results", "results", "--methods", "rebuilding")
    exported = feddg_bench.load_model("model.safetensors", plugins=plugin).network.backbone.layer1[0].weight
    assert_close(exported, 2 * network(tiny, settings).backbone.layer1[0].weight)
    with pytest.raises(RunError, match="changed a frozen tensor"):
        train("meddling", tiny, settings, plugins=plugin)


def test_export_says_when_the_weights_cannot_be_had(bench, tiny, monkeypatch):
    torch.save(timm.create_model("test_vit", img_size=32).state_dict(), "start.pth")
    train("fedavg", tiny, VIT | {"train": "head", "weights": "start.pth"})
    bench("export", "--results", "results")
    Path("start.pth").rename("moved.pth")
    assert "start.pth" in bench("export", "--results", "results", expect=2).err

    train("fedavg", tiny, {"freeze": "layer1"}, results="random")
    monkeypatch.setattr("feddg_bench.system.streams._number", lambda *_: 1)  # As if PyTorch drew otherwise.
    assert "differ from those that it began with" in bench("export", "--results", "random", expect=2).err


def test_a_run_that_release_1_began_keeps_its_count_and_tables_keep_the_two_apart(bench, tiny):
    settings = {"freeze": "layer1"}
    with pytest.MonkeyPatch.context() as patch:  # Release 1 sent everything, and didn't say so.
        patch.setattr(
            "feddg_bench.engine.run.Replica", lambda model, device, local, _: Replica(model, device, local)
        )
        train("fedavg", tiny, settings, until_round=1)
    (checkpoint,) = Path("results").glob("*/checkpoint")
    journal = read_journal(checkpoint)
    del journal.notes["cost"]["frozen_left_out"]
    documents.write(checkpoint / INDEX, journal)

    old, new = (record_of(train("fedavg", tiny, settings, seeds=seed), "fedavg") for seed in (0, 1))
    whole = count_bytes(network(tiny, settings).state_dict())
    assert (old.cost.down["model"], old.frozen) == (9 * whole, None)
    assert new.cost.down["model"] == 9 * (whole - 4 * (16 * 27 + 4 * 16) - 8)
    printed = bench("report", "--results", "results").out
    for mark, record in (("fedavg ‡", old), ("fedavg", new)):
        assert f"{mark} {sum(record.cost.up.values()) / 1e3:.2f} kB" in printed
    assert (
        record_of(train("fedavg", tiny, settings, results="fresh"), "fedavg", "fresh").rounds[2].clients
        == old.rounds[2].clients
    )


@pytest.mark.parametrize("recipe", ["fedavg", "fedsr", "moon:projection=8", "stablefdg"])
def test_a_zero_head_starts_with_no_opinion_and_changes_no_other_weight(tiny, recipe):
    zero, drawn = (open_run(recipe, tiny, {"head_init": start}).task.replica for start in ("zero", "random"))
    logits = zero.load(zero.initial).eval()(torch.rand(2, 3, 16, 16))
    assert logits.max() == logits.min()
    assert len([name for name, own in zero.initial.items() if not own.equal(drawn.initial[name])]) == 2
