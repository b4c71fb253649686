"""The steps of the methods that GA's paper doesn't have, against their authors' own code."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor
from turns import mixed_styles
from vectors import GOLDEN, Small, batches, check, each_case, load_into

from feddg_bench import Batch, Update
from feddg_methods.algorithms import fedadg, stablefdg
from feddg_methods.algorithms.dsu import perturb_styles
from feddg_methods.algorithms.fedomg import FedOMG
from feddg_methods.algorithms.moon import MOON
from feddg_methods.algorithms.pardon import PARDON
from feddg_methods.common import finch
from feddg_methods.stages.t3a import T3A


def check_tap(name, case, tap):
    maps = tensor(case["maps"], requires_grad=True)
    output = tap(maps)
    (gradient,) = torch.autograd.grad(output, maps, tensor(case["upstream"]))
    expected = {key: case["expected"][key] for key in ("output", "gradient")}
    check(name, {"output": output, "gradient": gradient}, expected)


def sgd(*modules):
    return torch.optim.SGD(
        [w for module in modules for w in module.parameters()], 0.1, 0.9, weight_decay=1e-5
    )


def draws(case):
    return tensor(case["partners"]), tensor(case["own_share"])


@each_case("mixstyle")
def test_mixstyle(case):
    check_tap("mixstyle", case, lambda maps: mixed_styles(maps, *draws(case)))


@each_case("dsu")
def test_dsu(case):
    check_tap("dsu", case, lambda maps: perturb_styles(maps, tensor(case["noise"])[..., None, None]))


@each_case("stablefdg_explore")
def test_stablefdgs_exploration(case):
    chosen = tensor(case.get("chosen", []), dtype=torch.long)
    check_tap("stablefdg_explore", case, lambda maps: stablefdg.explore(maps, chosen, 3, *draws(case)))


@each_case("stablefdg_attention")
def test_stablefdgs_attention(case, monkeypatch):
    monkeypatch.setattr(stablefdg, "_ATTENTION_CHANNELS", 2)
    pool, maps = stablefdg.Highlighter(3), tensor(case["maps"])
    load_into(pool, {name: case[name.replace(".", "_")] for name in pool.state_dict()})
    check(
        "stablefdg_attention",
        {"train": pool(maps, tensor(case["labels"])), "eval": pool(maps)},
        case["expected"],
    )


@each_case("fedadg")
def test_fedadgs_game(case, monkeypatch):
    monkeypatch.setattr(fedadg, "_NOISE_SIZE", 2)
    model, noise = Small(7), iter(case["noise"])
    model.generator, model.discriminator = fedadg.Generator(7, 3, 4, False), fedadg.Discriminator(7, 3, 4)
    load_into(model, case["start"])
    model.discriminator.projection.copy_(tensor(case["projection"]))
    further = {name: sgd(model.get_submodule(name)) for name in ("generator", "discriminator")}
    client = SimpleNamespace(
        optimizer=sgd(model.linear, model.head), further_optimizers=further, memory={fedadg._PLAYING: 1}
    )
    monkeypatch.setattr(torch, "rand", lambda *_, **__: tensor(next(noise)))
    for batch in batches(case):
        fedadg.descend(client.optimizer, fedadg.FedADG().loss(model, batch, client))
    check("fedadg", model.state_dict(), case["expected"])


def test_fedadgs_discriminator_starts_as_large_as_the_authors():
    torch.manual_seed(0)
    made = fedadg.Discriminator(7, 1024, 512)
    for weight in (made.projection, made.layers[0].weight, made.layers[2].weight):
        # He et al.'s variance, which is six times that of PyTorch's default.
        assert weight.detach().std() == pytest.approx(math.sqrt(2 / weight.shape[1]), rel=0.05)


@each_case("moon")
def test_moon(case):
    model, method = Small(3, normalised=True), MOON(mu=5)
    load_into(model, case["start"])
    start, previous = ({name: tensor(v) for name, v in case[key].items()} for key in ("start", "previous"))
    optimizer = sgd(model)
    for batch in batches(case):
        optimizer.zero_grad()
        method.loss(model, batch, SimpleNamespace(start=start, memory=previous)).backward()
        optimizer.step()
    check("moon", model.state_dict(), case["expected"])


@each_case("fedomg")
def test_fedomg(case):
    server = SimpleNamespace(start={"w": tensor(case["start"])}, trainable=["w"])
    updates = [Update(index, {"w": tensor(own)}, {}) for index, own in enumerate(case["clients"])]
    merged = FedOMG(kappa=case["kappa"]).aggregate(server, updates, case["weights"])
    check("fedomg", merged["w"], case["expected"])


@each_case("t3a")
def test_t3a(case):
    inputs, model = (
        GOLDEN["t3a"]["inputs"],
        SimpleNamespace(head=nn.Linear(4, 3), features=lambda given: given),
    )
    load_into(model.head, {name: inputs[name] for name in ("weight", "bias")})
    logits = T3A(supports=case["supports"]).predict(model, map(tensor, inputs["batches"]))
    check("t3a", torch.stack(list(logits)), case["expected"])


@each_case("pardon_finch")
def test_pardons_clusters(case):
    def together(clusters):
        return [[first == second for second in clusters] for first in clusters]

    for level, cluster in {"first": finch.first_level, "coarsest": finch.coarsest_level}.items():
        assert together(cluster(tensor(case["items"])).tolist()) == together(case["expected"][level])


@each_case("pardon_loss")
def test_pardons_loss(case, monkeypatch):
    model, copier = Small(3), SimpleNamespace(transfer=lambda *_: tensor(case["copies"]))
    load_into(model, case["start"])
    monkeypatch.setattr(torch, "rand", lambda *_, **__: torch.eye(6)[case["negatives"]])
    batch = Batch(tensor(case["inputs"]), tensor(case["labels"]), None)
    loss = PARDON().loss(model, batch, SimpleNamespace(auxiliary=copier, shared=[{"styles": None}]))
    loss.backward()
    check("pardon_loss", loss, case["expected"]["loss"])
    check("pardon_loss", {name: w.grad for name, w in model.named_parameters()}, case["expected"]["gradient"])
