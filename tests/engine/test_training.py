"""The engine: pairing, isolation from the target, clients, costs and backbones."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import feddg_bench
from feddg_bench import InputError, RunError
from feddg_bench.config.settings import Settings
from feddg_bench.data.partition import partition
from feddg_bench.data.splits import Split
from feddg_bench.engine.optimizers import make_optimizers
from feddg_bench.hooks.tensors import count_bytes
from helpers import (
    ROOT,
    draw_image,
    draw_tree,
    flags,
    last_model,
    open_run,
    outcomes,
    record_of,
    train,
    write_plugin,
)

RESNET = {"backbone": "resnet10t", "image_size": 32, "rounds": 2, "local_steps": 1, "lr": 0.01}


@pytest.mark.slow
def test_the_demo_has_a_real_shift():
    frame = feddg_bench.run("fedavg", seeds=0, jobs=1)
    assert len(frame) == 4 and frame.accuracy.min() > 25
    assert frame.accuracy.mean() < frame.source_val.mean() - 15


def test_a_run_is_the_same_alone_and_after_another(tiny):
    alone = train("fedsr", tiny, results="alone")
    torch.manual_seed(123)
    state = torch.get_rng_state()
    assert train("fedavg,fedsr", tiny).model_sha256["fedsr"] == alone.model_sha256["fedsr"]
    assert torch.equal(torch.get_rng_state(), state)


def test_seeds_are_paired_across_recipes(tiny):
    frame = train(
        "fedsr,fedsr+ga", tiny, {"clients_per_domain": 2, "clients_per_round": 3, "augmentation": "paper"}
    )
    base, weighted = (record_of(frame, recipe) for recipe in frame.index)
    assert base.initial_sha256 == weighted.initial_sha256
    assert [c.local_loss for c in base.rounds[0].clients] == [
        c.local_loss for c in weighted.rounds[0].clients
    ]
    cohorts = [
        [tuple(c.client for c in played.clients) for played in record.rounds] for record in (base, weighted)
    ]
    assert cohorts[0] == cohorts[1] and len(set(cohorts[0])) > 1
    assert record_of(train("fedsr", tiny, seeds=1), "fedsr").initial_sha256 != base.initial_sha256


def test_the_targets_labels_and_tracking_change_no_training(tiny):
    shutil.copytree(tiny, "shuffled")
    shuffle = random.Random(0)
    for number, file in enumerate(sorted(Path("shuffled/d").glob("*/*"))):
        file.rename(Path("shuffled/d", shuffle.choice(["cat", "dog", "owl"]), f"moved{number}.png"))
    cases = [(tiny, {}), ("shuffled", {}), (tiny, {"track_target": False})]
    honest, shuffled, untracked = (
        train("fedsr+ga", data, {"rounds": 8} | extra).iloc[0] for data, extra in cases
    )
    assert len({(run.model_sha256, run["round"]) for run in (honest, shuffled, untracked)}) == 1
    assert untracked.accuracy == honest.accuracy > shuffled.accuracy


def test_a_diverged_run_is_named_and_the_others_go_on(bench, tiny, no_plots):
    plugin = write_plugin(
        "class Bad(Method):\n    def finish(self, model, client):\n        if client.round == 2 and"
        " client.index == 1:\n            model.head.bias.data[0] = float('nan')\n"
    )
    where = ["--targets", "d", "--seeds", "0", "--jobs", "1"]
    result = bench("run", "--methods", "bad,fedprox", "--plugin", plugin, *flags(tiny), *where, expect=1)
    for text in (result.out, result.err, bench("status").out):
        assert "round 2, on the client b: the tensor head.bias" in text
    assert "bad failed" in result.out
    assert list(feddg_bench.report().state) == ["failed", "done"]
    with pytest.raises(RunError, match="round 2"):
        train("bad", tiny, plugins=plugin)


def clients_of(sizes):
    for domain, size in sizes.items():
        for index in range(size + 2):
            split = "train" if index < size else "val"
            draw_image(Path(f"data/{domain}/{split}/{index % 2}/{index}.png"), (domain, index))
    return "data"


def test_small_clients_all_take_steps():
    settings = {"batch_size": 16, "local_epochs": 1, "rounds": 1, "image_size": 32, "backbone": "resnet10t"}
    assert train("fedavg", clients_of({"a": 17, "b": 5, "d": 4}), settings).steps["fedavg"] == 2
    with pytest.raises(InputError, match="client c would have 1 training image"):
        train("fedavg", clients_of({"c": 1}), settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients_per_domain": 100}, "300 clients for 105 images"),
        ({"clients_per_domain": 10}, "would have 1 training image"),
        ({"clients_per_domain": 5000}, "the limit is 10,000"),
        ({"clients_per_round": 4}, "more than the 3 clients"),
    ],
)
def test_impossible_federations_are_refused(tiny, settings, message):
    with pytest.raises(InputError, match=message):
        train("fedavg", tiny, settings)


class Images:
    client_names = None

    def __init__(self, sizes):
        self.sizes = sizes

    def select(self, domain, split):
        return 1000 * domain + (
            torch.arange(self.sizes[domain]) if split == "train" else 900 + torch.arange(5)
        )


@given(
    st.lists(st.integers(40, 200), min_size=3, max_size=3),
    st.integers(1, 4),
    st.floats(0, 1),
    st.integers(0, 9),
)
def test_partitions_deal_every_source_image_once(sizes, each, mix, seed):
    settings = Settings(clients_per_domain=each, domain_mix=mix)
    shards = partition(Images([*sizes, 50]), Split({"a": 0, "b": 1, "c": 2}, {"d": 3}), settings, seed)
    for split in ("train", "val"):
        dealt = torch.cat([getattr(shard, split) for shard in shards]).sort().values
        assert torch.equal(dealt, torch.cat([Images(sizes).select(domain, split) for domain in range(3)]))
    for index, shard in enumerate(shards):
        for domain, size in enumerate(sizes):
            expected = mix * size / (3 * each) + (1 - mix) * size / each * (index // each == domain)
            assert abs(int((shard.train // 1000 == domain).sum()) - expected) <= 2


def test_clients_without_validation_images_still_train(tiny):
    frame = train("ga", tiny, {"clients_per_domain": 5})
    clients = record_of(frame, "fedavg+ga").rounds[-1].clients
    unscored = [client.weight for client in clients if client.local_loss is None]
    assert unscored == pytest.approx([1 / 15] * 6)
    assert len({client.weight for client in clients}) > 3


def test_bytes_follow_from_the_tensors(tiny):
    frame = train("fedavg,ga,scaffold,elcfs,fediir", tiny)
    model = last_model(frame, "fedavg")
    size, weights = (
        count_bytes(model),
        count_bytes({k: v for k, v in model.items() if "running" not in k and "tracked" not in k}),
    )
    up, down = (frame[column] - frame[column]["fedavg"] for column in ("bytes_up", "bytes_down"))
    assert (frame.bytes_up["fedavg"], frame.bytes_down["fedavg"], frame.steps["fedavg"]) == (
        9 * size + 24,
        9 * size,
        18,
    )
    assert (up["fedavg+ga"], down["fedavg+ga"]) == (6 * 8, 0)
    assert (up["scaffold"], down["scaffold"]) == (9 * weights, 6 * weights)
    assert (up["elcfs"], down["elcfs"]) == (8 * 27 * 4, 2 * 8 * 27 * 4)
    assert (up["fediir"], down["fediir"]) == (9 * (195 * 4 + 8), 9 * 195 * 4)


def test_ga_pays_for_clients_that_report_and_then_sit_out(tiny):
    frame = train("fedavg,ga", tiny, {"clients_per_round": 2, "rounds": 6})
    cohorts = [{c.client for c in played.clients} for played in record_of(frame, "fedavg").rounds]
    leavers = sum(len(cohorts[r] - cohorts[r + 1]) for r in range(5))
    extra = frame.bytes_down["fedavg+ga"] - frame.bytes_down["fedavg"]
    assert leavers and extra == leavers * count_bytes(last_model(frame, "fedavg"))


def test_the_learning_rate_falls_in_round_32_of_40():
    assert [Settings().learning_rate(r) for r in (0, 31, 32, 39)] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])
    assert Settings(rounds=1).learning_rate(0) == 1e-3


def test_momentum_persists_unless_it_is_reset(tiny):
    kept, reset = (
        record_of(train("fedavg", tiny, {"reset_optimizer": value}), "fedavg") for value in (False, True)
    )
    assert kept.rounds[0] == reset.rounds[0] and kept.rounds[1] != reset.rounds[1]


def test_a_gradient_in_another_layout_is_not_scrambled(tiny):
    model = open_run("fedavg", tiny).task.replica.network
    weight = model.backbone.layer2[0].weight
    before, weight.grad = weight.detach().clone(), torch.randn(weight.shape)
    expected = before - 0.5 * weight.grad
    make_optimizers(feddg_bench.Method(), model, Settings(lr=0.5, weight_decay=0), 0).main.step()
    assert_close(weight.detach(), expected)


def test_frozen_layers_stay_and_remembering_them_changes_nothing(tiny, monkeypatch):
    settings = RESNET | {"freeze": "conv1,bn1,layer1"}
    start = open_run("fedavg", tiny, settings).task.replica.network
    with torch.no_grad():
        start.eval()(torch.rand(2, 3, 32, 32))
    assert start._run_backbone.memo._outputs
    frame = train("fedavg,harmofl", tiny, settings)
    stored = last_model(frame, "fedavg")
    for name, tensor in start.state_dict().items():
        frozen = name.startswith(("backbone.conv1", "backbone.bn1", "backbone.layer1"))
        assert name not in stored if frozen else not torch.equal(tensor, stored[name]), name
    monkeypatch.setattr("feddg_bench.models.memo.TrunkMemo.forward_features", lambda *_: None)
    train("fedavg,harmofl", tiny, settings, results="plain")
    assert outcomes("plain") == outcomes("results")


def test_remembering_frozen_layers_never_hides_a_methods_changes(tiny):
    model = open_run("fedavg", tiny, RESNET | {"freeze": "conv1,bn1,layer1"}).task.replica.network.eval()
    backbone, images = model.backbone, torch.rand(2, 3, 32, 32)
    changes = [
        lambda: backbone.bn1.bias.add_(1),
        lambda: setattr(backbone, "layer3", torch.nn.Sequential(backbone.layer3, torch.nn.Tanh())),
        lambda: backbone.layer1.register_forward_hook(lambda *call: 2 * call[-1]),
    ]
    for change in changes:
        with torch.no_grad():
            before = model(images)
            change()
            after = model(images)
        assert not torch.equal(before, after)
        assert_close(after, model(images).detach())


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_efficientnet"])
def test_other_timm_backbones(tiny, backbone):
    assert train("fedsr", tiny, RESNET | {"backbone": backbone, "rounds": 1}).steps["fedsr"] == 3


def test_a_weights_file_is_used_and_known_by_its_content(tiny):
    donor = timm.create_model("resnet10t")
    torch.save({f"module.{name}": tensor for name, tensor in donor.state_dict().items()}, "start.pth")
    run = open_run("fedavg", tiny, RESNET | {"weights": "start.pth"})
    assert_close(run.task.replica.network.backbone.layer4[0].conv1.weight, donor.layer4[0].conv1.weight)
    shutil.copy("start.pth", "copy.pth")
    assert open_run("fedavg", tiny, RESNET | {"weights": "copy.pth"}).spec.id == run.spec.id
    with pytest.raises(InputError, match="doesn't hold weights of small-cnn"):
        open_run("fedavg", tiny, {"weights": "start.pth"})
    torch.save(torch.nn.Linear(2, 2), "pickled.pth")
    with pytest.raises(InputError, match="can be read safely"):
        open_run("fedavg", tiny, {"weights": "pickled.pth"})


def test_weights_that_wont_download_are_never_replaced(bench, tiny, monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    message = bench("run", "--methods", "fedavg", "--dataset", tiny, "--preset", "paper", expect=2).err
    assert "resnet18.tv_in1k" in message and "weights=FILE" in message and "backbone=" in message
    assert not Path("results").exists()


def test_bf16_is_used_and_recorded(tiny):
    frames = [train("fedsam", tiny, {"precision": precision, "rounds": 1}) for precision in ("fp32", "bf16")]
    full, half = (record_of(frame, "fedsam") for frame in frames)
    assert [record.environments[0].precision for record in (full, half)] == ["fp32", "bf16"]
    assert 0 < abs(full.rounds[0].clients[0].local_loss - half.rounds[0].clients[0].local_loss) < 0.05


@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="No GPU.")
@pytest.mark.parametrize(
    "recipe", ["fedsr+tent", "elcfs", "ccst", "scaffold", "harmofl:band=full", "rsc+arfl"]
)
def test_conformance_on_a_gpu(recipe):
    assert feddg_bench.check_conformance(recipe, settings={"augmentation": "paper"}, device="auto") is None


def test_records_hold_no_path_and_only_the_kept_models(tmp_path):
    frame = train(
        "fedcoral", draw_tree(tmp_path / "own", {"a": 12, "d": 6}), plugins=ROOT / "examples/fedcoral.py"
    )
    folder, record = Path("results", frame.run["fedcoral"]), record_of(frame, "fedcoral")
    text = (folder / "record.json").read_text()
    assert json.loads(text)["format"] == 3 and str(tmp_path) not in text and str(ROOT) not in text
    assert len(list(folder.rglob("*.safetensors"))) == len({record.selected.round, record.last.round})


@pytest.mark.slow
def test_memory_is_flat_from_30_to_300_clients():
    plugin = write_plugin(
        "class Hoard(Method):\n    def finish(self, model, client):\n"
        "        client.memory['four megabytes'] = torch.ones(2**20)\n"
    )
    script = "import feddg_bench, resource, sys\nfor each in (10, 100):\n" + (
        "    chosen = dict(clients_per_domain=each, clients_per_round=10, local_steps=1,"
        " track_target=False)\n    feddg_bench.run('hoard+ga', plugins=sys.argv[1], settings=chosen,"
        " targets='neon', seeds=0, device='cpu')\n   "
        " print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    few, many = map(int, subprocess.check_output([sys.executable, "-c", script, plugin]).split())
    # About 55 more clients have had a turn. Holding their state would add 220 MB, a fifth of the total.
    assert many < 1.05 * few
