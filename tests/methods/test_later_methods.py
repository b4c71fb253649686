"""FedADG, FedOMG, PARDON, FedBN, MOON and T3A, against worked examples and second computations."""

import copy
import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from turns import first_turn, wrap

import feddg_bench
from feddg_bench import InputError, Update, check_conformance
from feddg_methods.algorithms import fedadg, moon, pardon
from feddg_methods.algorithms.fedbn import FedBN
from feddg_methods.algorithms.fedomg import FedOMG
from feddg_methods.common import finch
from feddg_methods.stages.t3a import T3A
from helpers import draw_tree, last_model, record_of, train, write_plugin

BRIEF_PARDON = "pardon:decoder_rounds=1:decoder_steps=1"


@pytest.fixture
def rig(tiny):
    def build(recipe, **settings):
        method, model, client = first_turn(recipe, lambda: train(recipe, tiny, settings))
        torch.manual_seed(0)
        return method, model, next(client.data.batches()), client

    return build


def last_models(recipes, data, **settings):
    frame = train(recipes, data, settings)
    return [last_model(frame, name) for name in frame.index]


# FedADG


def test_fedadgs_three_losses(rig, monkeypatch):
    method, model, batch, client = rig("fedadg")
    model.generator.forward = lambda codes: torch.full((len(codes), 64), 0.8)
    model.features = lambda images: torch.full((len(images), 64), 0.3)
    model.discriminator.forward = lambda points, codes: points[:, :1] * codes.sum(1, keepdim=True) / 0.7
    losses = []
    monkeypatch.setattr(fedadg, "smoothed_cross_entropy", lambda *_: 1)
    monkeypatch.setattr(fedadg, "descend", lambda _, loss: losses.append(float(loss)))
    client.memory[fedadg._PLAYING] = torch.empty(0)
    assert method.loss(model, batch, client) == pytest.approx(0.9235)
    assert losses == pytest.approx([0.13, 0.64])


def test_smoothing_is_shared_among_the_other_classes():
    logits = torch.tensor([[1.0, 2, 4]])
    expected = -logits.log_softmax(1)[0] @ torch.tensor([0.1, 0.8, 0.1])
    assert_close(fedadg.smoothed_cross_entropy(logits, torch.tensor([1]), 0.2), expected)


def test_each_of_fedadgs_steps_changes_its_own_network(rig, monkeypatch):
    method, model, _, client = rig("fedadg", local_steps=10)
    descend, changed = fedadg.descend, []

    def watched(optimizer, loss):
        before = copy.deepcopy(model.trainable())
        descend(optimizer, loss)
        changed.append({n.split(".")[0] for n, w in model.trainable().items() if not w.equal(before[n])})

    monkeypatch.setattr(fedadg, "descend", watched)
    method.client_train(model, client)
    classifier = {"backbone", "head"}
    assert changed == 3 * [classifier] + 7 * [{"discriminator"}, {"generator"}, classifier]


def test_fedadg_without_its_game_is_fedavg_and_sends_only_the_generator(tiny):
    plain, ours = last_models("fedavg,fedadg:plain_share=1:smoothing=0", tiny)
    assert_close({name: ours[name] for name in plain}, plain, atol=0, rtol=0)
    assert {name.split(".")[0] for name in ours.keys() - plain.keys()} == {"generator"}
    with torch.device("meta"):
        assert (
            round(sum(w.nbytes for w in fedadg.Generator(7, 4096, 512, False).parameters()) / 1e6, 1) == 16.9
        )


@pytest.mark.parametrize(("trained", "signed"), [("all", False), ("adapter", True)])
def test_the_generator_has_the_features_signs(rig, trained, signed):
    _, model, _, _ = rig("fedadg", train=trained)
    assert bool(model.generator(torch.eye(3)).min() < 0) == signed


# FedOMG


def omg_step(method, moves, weights):
    start = {"w": torch.ones(2), "running_mean": torch.zeros(1)}
    updates = [Update(0, {"w": 1 + torch.tensor(move), "running_mean": torch.ones(1)}, {}) for move in moves]
    merged = method.aggregate(SimpleNamespace(start=start, trainable=["w"]), updates, weights)
    return (merged["w"] - 1).tolist(), merged["running_mean"].item()


@pytest.mark.parametrize(("first", "d"), [(1.0, [0.6, 0.6]), (2.0, [0.8, 0.8472])])
def test_fedomg_gives_the_authors_directions(first, d):
    # With equal weights u is half of a move, and the server's rate is 2 × 0.5.
    moves, method = [[2 * first, 0.0], [0.0, 2.0]], FedOMG(server_lr=0.5)
    assert omg_step(method, moves, [0.5, 0.5]) == (pytest.approx(d, abs=1e-3), 1)
    assert omg_step(method, [*moves, [9.0, 9.0]], [0.5, 0.5, 0]) == (pytest.approx(d, abs=1e-3), 1)
    assert omg_step(FedOMG(buffers="keep"), moves, [0.5, 0.5]) == (
        pytest.approx([x / 3 for x in d], abs=1e-3),
        0,
    )


def test_fedomg_without_matching_is_fedavg(tiny):
    assert_close(*last_models("fedavg,fedomg:kappa=0:server_lr=1", tiny, rounds=1))
    assert omg_step(FedOMG(), [[0.0, 0.0]] * 2, [0.5, 0.5])[0] == [0, 0]


# PARDON


def at_angles(*degrees):
    radians = torch.tensor(degrees).deg2rad()
    return torch.stack([radians.cos(), radians.sin()], 1)


def test_finch_links_first_neighbours_and_then_their_means():
    points = at_angles(0.0, 80, 1, 81, 10, 11, 70, 71, 13) * torch.arange(1, 10)[:, None]
    assert finch.first_level(points).tolist() == [0, 1, 0, 1, 2, 2, 3, 3, 2]
    assert finch.coarsest_level(points).tolist() == [0, 1, 0, 1, 0, 0, 1, 1, 0]
    for count in (1, 2, 3):
        assert finch.coarsest_level(points[:count]).tolist() == [0] * count


def test_finch_agrees_with_its_papers_adjacency(monkeypatch):
    monkeypatch.setattr(finch, "_ROWS_AT_ONCE", 7)
    points = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    nearest = F.cosine_similarity(points[:, None], points, dim=2).fill_diagonal_(-2).argmax(1)
    links = torch.eye(40) + F.one_hot(nearest, 40)
    reachable = torch.matrix_power((links @ links.T).double(), 40) > 0
    clusters = finch.first_level(points)
    assert torch.equal(clusters[:, None] == clusters, reachable)


def test_clusters_count_the_same_in_a_clients_style():
    # Means of 0 and 2, with mean squares of 1 and 5.
    styles = torch.tensor([[0.0, 1]] * 5 + [[2.0, 1]] * 2)[..., None]
    assert_close(pardon.client_style(styles).flatten(), torch.tensor([1, 2**0.5]))


def test_the_interpolation_style_is_the_lower_median_of_the_clusters():
    styles = torch.tensor([[1.0, 8], [3, 10], [9, 2], [11, 4]])[..., None]
    assert pardon.interpolation_style(styles).flatten().tolist() == [2, 3]
    assert_close(pardon.interpolation_style(styles[:3]), styles[:3].mean(0, keepdim=True))


def test_the_triplets_example():
    # The second anchor is its own positive, and is nearer to it than to its negative by more than the margin.
    anchors, positives = torch.tensor([[3.0, 0], [0.6, 0.8]]), torch.tensor([[0, 2.0], [0.6, 0.8]])
    assert float(pardon.triplet_loss(anchors, positives, torch.tensor([0, 1]), 0.3)) == pytest.approx(
        0.819786 / 2
    )
    assert pardon.triplet_loss(anchors, positives, torch.tensor([1, 1]), 0.3) == 0


def test_pardons_loss(rig):
    method, model, batch, client = rig(BRIEF_PARDON)
    images, labels, (style,) = batch.images[:2], torch.tensor([0, 1]), client.shared
    z = model.eval().features(images)
    copies = model.features(client.auxiliary.transfer(images, style["styles"].expand(2, -1, -1), 0.5))
    a, p = F.normalize(z), F.normalize(copies)
    expected = (
        F.cross_entropy(model.head(z), labels)
        + 0.75 * F.triplet_margin_loss(a, p, p.flip(0), margin=0.3, eps=0)
        + 0.2 * (z.square().mean() + copies.square().mean())
    )
    assert_close(method.loss(model, batch._replace(images=images, labels=labels), client), expected)


def test_pardon_sends_one_style_each_way_and_has_a_decoder_of_its_own(tiny, tmp_path):
    frame = train([BRIEF_PARDON, BRIEF_PARDON.replace("pardon", "ccst")], tiny, {"rounds": 1})
    record = record_of(frame, next(name for name in frame.index if "pardon" in name))
    assert record.cost.up["method"] == record.cost.down["method"] == 3 * 2 * 64 * 4
    assert record.spec.method.caveat.startswith("PARDON is approximated")
    assert len(list((tmp_path / "results/auxiliary").iterdir())) == 2


# FedBN


def test_fedbn_is_fedavg_in_round_0_and_for_one_client(tiny, tmp_path):
    assert_close(*last_models("fedavg,fedbn", tiny, rounds=1))
    assert_close(*last_models("fedavg,fedbn", draw_tree(tmp_path / "two", {"a": 30, "d": 9})))


def test_fedbn_keeps_each_clients_layers_and_scores_their_mean(tmp_path, monkeypatch):
    found = []

    def set_layer(_, model, client):
        layer = model.backbone.layer1[1]
        found.append(layer.weight[0].item())
        layer.weight.data.fill_([1, 3][client.index])
        layer.running_mean.fill_([0, 2][client.index])

    wrap(monkeypatch, FedBN, "client_train", set_layer)
    (state,) = last_models(
        "fedbn+uniform", draw_tree(tmp_path / "three", {"a": 18, "b": 27, "d": 9}), rounds=2
    )
    layer = [state[f"backbone.layer1.1.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
    assert_close(F.batch_norm(torch.full((1, 16), 2.0), *layer, eps=1e-12), torch.full((1, 16), 2.0))
    assert found == [1, 1, 1, 3]


@pytest.mark.slow
def test_fedbn_is_near_fedavg_on_the_demo():
    frame = feddg_bench.run("fedavg,fedbn", targets="neon", seeds=0, jobs=1, settings={"track_target": False})
    accuracy = frame.set_index("recipe").accuracy
    assert accuracy["fedbn"] > accuracy["fedavg"] - 10


# MOON


def test_moons_examples():
    z, other = torch.tensor([[2.0, 0]], requires_grad=True), torch.tensor([[0.0, 3]])
    assert moon.contrast(z, z.detach(), other, 0.5).item() == pytest.approx(0.126928, abs=1e-6)
    loss = moon.contrast(z, other, other, 0.5)
    assert loss.item() == pytest.approx(math.log(2)) and not torch.autograd.grad(loss, z)[0].any()


def test_moon_contrasts_with_two_frozen_models(rig):
    method, model, batch, client = rig("moon:mu=5")
    frozen = [copy.deepcopy(model).eval()]
    method.client_train(model, client)
    frozen.append(copy.deepcopy(model).eval())
    super(moon.MOON, method).loss(model, batch, client).backward()
    client.optimizer.step()

    twin = copy.deepcopy(model)
    z = twin.features(batch.images)
    cosines = torch.stack([F.cosine_similarity(z, each.features(batch.images)) for each in frozen], 1)
    expected = F.cross_entropy(twin.head(z), batch.labels) + 5 * F.cross_entropy(
        cosines / 0.5, 0 * batch.labels
    )
    assert_close(method.loss(model, batch, dataclasses.replace(client, round=1)), expected)
    assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert model.training


def test_moons_round_0_is_fedavg(tiny):
    assert_close(*last_models("fedavg,moon", tiny, rounds=1), atol=0, rtol=0)


def test_moons_projection_gives_a_frozen_backbone_features_to_train(rig):
    _, model, batch, _ = rig("moon:projection=5", train="head")
    assert model.features(batch.images).shape == (8, 5) and len(model.trainable()) == 6


# T3A


def adapted(stage, head, batches):
    return torch.cat(list(stage.predict(SimpleNamespace(head=head, features=lambda z: z), batches)))


@pytest.mark.parametrize(("supports", "expected"), [(1, 13), (None, 12.747549)])
def test_t3as_example(supports, expected):
    head = nn.Linear(2, 2, bias=False)
    nn.init.eye_(head.weight)
    assert_close(
        adapted(T3A(supports=supports), head, [torch.tensor([[5.0, 12]])]), torch.tensor([[5.0, expected]])
    )


@pytest.mark.parametrize("supports", [1, 3, None])
def test_t3a_agrees_with_a_loop_over_classes(supports):
    torch.manual_seed(0)
    head, batches = nn.Linear(6, 4).requires_grad_(False), torch.randn(45, 6).split(8)
    head.bias[3] = -50  # This class never has a support.
    seen, expected = list(head.weight), []
    for batch in batches:
        seen += list(batch)
        seen.sort(key=lambda z: float(torch.distributions.Categorical(logits=head(z)).entropy()))
        chosen = [[z / z.norm() for z in seen if head(z).argmax() == k][:supports] for k in range(4)]
        expected.append(batch @ F.normalize(torch.stack([sum(own, torch.zeros(6)) for own in chosen])).T)
    assert_close(adapted(T3A(supports=supports), head, batches), torch.cat(expected))


def test_a_plugin_that_has_one_of_these_names_gets_no_presets_settings(tiny):
    plugin = write_plugin("class FedOMG(Method):\n    pass\n")
    assert train("fedomg", tiny, {"rounds": 1}, plugins=plugin).state.iloc[0] == "done"


# Frozen backbones


@pytest.mark.parametrize(
    ("recipe", "settings", "reason"),
    [
        *((name, {"train": "head"}, "only the head trains") for name in ("fedadg", "moon", "pardon")),
        ("moon", {"freeze": "layer?"}, "only the head trains"),
        ("fedbn", {"train": "adapter"}, "has none that train"),
        ("fedsr+t3a", {}, "head is not one"),
    ],
)
def test_a_part_with_nothing_to_act_on_is_refused(tiny, recipe, settings, reason):
    with pytest.raises(InputError, match=reason):
        train(recipe, tiny, settings)


def test_four_parts_read_cached_features_and_pardon_says_why_not(tiny, logged):
    frame = train(["fedadg", "fedomg", "moon+t3a", BRIEF_PARDON], tiny, {"train": "adapter", "rounds": 2})
    said = " ".join(logged)
    assert said.count("runs without cached features") == 1 and "same model" not in said
    assert "pardon runs without cached features, as it reads or changes pixels" in said
    assert set(frame.state) == {"done"}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fedadg+ga", "fedomg+ga", "moon+t3a+ga"])
def test_they_conform_on_cached_features(recipe):
    assert check_conformance(recipe, settings={"train": "adapter"}) is None
