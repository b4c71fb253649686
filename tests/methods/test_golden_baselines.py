"""The loss weightings, server optimisers and central losses, against the authors' code or a closed form."""

import math
import random
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from vectors import Small, batches, check, each_case, load_into

from feddg_bench import Federation, Update
from feddg_bench.config.registry import Registry
from feddg_methods.algorithms import fedccrl
from feddg_methods.algorithms.feddyn import FedDyn
from feddg_methods.algorithms.fpl import FPL
from feddg_methods.algorithms.gperxan import XAN, GPerXAN
from feddg_methods.stages.tent import Tent
from feddg_methods.weightings.afl import AFL, onto_simplex
from feddg_methods.weightings.qffl import QFFL

PARTS = Registry().parts


def started(case):
    model = Small(3)
    load_into(model, case["start"])
    return model


def weights_of(model):
    return {name: w.detach().clone() for name, w in model.named_parameters()}


def descend(method, model, steps, **known):
    """Take a step of plain SGD on each batch, as a round of its own."""
    client = SimpleNamespace(**{"start": weights_of(model), "memory": {}, "log": lambda *_: None} | known)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for client.round, batch in enumerate(steps):
        optimizer.zero_grad()
        method.gradients(model, batch, client)
        optimizer.step()
    return client


@each_case("domainbed")
def test_the_central_losses(case, monkeypatch):
    monkeypatch.setattr(random, "betavariate", lambda *_: case["share"])
    monkeypatch.setattr(random, "randrange", lambda _, domains: domains - 1)
    model, data = started(case), SimpleNamespace(domains=lambda ids: ids * case["domains"] // len(ids))
    method = PARTS[case["part"]](**case["settings"])
    descend(method, model, batches(case), data=data, settings=SimpleNamespace(rounds=3))
    check("domainbed", model.state_dict(), case["expected"])


@each_case("fedopt")
def test_the_server_optimisers(case):
    method = PARTS[case["part"]](**case["settings"])
    server = SimpleNamespace(
        start={"w": tensor(case["start"]), "running_mean": torch.zeros(5)}, trainable=["w"], memory={}
    )
    for server.round, (moves, expected) in enumerate(
        zip(tensor(case["moves"]), case["expected"], strict=True)
    ):
        updates = [Update(0, {"w": server.start["w"] + own, "running_mean": own}, {}) for own in moves]
        server.start = method.aggregate(server, updates, case["weights"])
        check("fedopt", server.start["w"], expected)
        assert_close(server.start["running_mean"], tensor(case["weights"]) @ moves)


@each_case("feddyn")
def test_feddyn_with_partial_participation(case):
    model, method, memories = started(case), FedDyn(alpha=0.5), [{} for _ in case["inputs"]]
    start = weights_of(model)
    server = SimpleNamespace(start=start, trainable=list(start), memory={}, population_weights=[0.25] * 4)
    for cohort, expected in zip(case["cohorts"], case["expected"], strict=True):
        updates = []
        for index in cohort:
            model.load_state_dict(server.start)
            method.finish(model, descend(method, model, [batches(case)[index]] * 3, memory=memories[index]))
            updates.append(Update(index, weights_of(model), {}))
        server.start = method.aggregate(server, updates, [1 / len(cohort)] * len(cohort))
        check("feddyn", parameters_to_vector(server.start.values()), expected)


@each_case("fpl")
def test_fpls_clusters_and_loss(case):
    model, method, server = started(case), FPL(temperature=0.2), SimpleNamespace(memory={}, start={})
    updates = [Update(0, {}, {name: tensor(own) for name, own in sent.items()}) for sent in case["sent"]]
    method.aggregate(server, updates, [1 / 6] * 6)
    assert server.memory["labels"].tolist() == [0, 0, 1, 1]
    descend(method, model, batches(case), broadcast=method.broadcast(server, []))
    check("fpl", model.state_dict(), case["expected"])


@each_case("gperxan_guide")
def test_gperxans_guide(case):
    model = started(case)
    descend(GPerXAN(), model, batches(case))
    check("gperxan_guide", model.state_dict(), case["expected"])


@pytest.mark.parametrize(("in_share", "expected"), [(0.5, [-0.5, 1.5]), (0.1, [-0.1, 1.9])])
def test_xan_blends_the_two_norms(in_share, expected):
    # BatchNorm leaves (0, 2) as it is, and the instance norm makes it (−1, 1).
    blended = XAN(nn.BatchNorm2d(1), in_share).eval()(tensor([[[[0.0, 2]]]]))
    assert blended.flatten().tolist() == pytest.approx(expected, abs=1e-4)


@each_case("fedccrl_loss")
def test_fedccrls_loss(case, monkeypatch):
    model, views = started(case), map(tensor, case["views"])
    monkeypatch.setattr(fedccrl.FedCCRL, "view", lambda *_: next(views))
    descend(fedccrl.FedCCRL(contrast=0.3, consistency=2), model, batches(case))
    check("fedccrl_loss", model.state_dict(), case["expected"])


def test_fedccrls_terms_in_closed_form():
    plain = torch.eye(2)
    contrast = fedccrl.supervised_contrast(plain.flip(0), plain, torch.arange(2), temperature=1)
    assert float(contrast) == pytest.approx(math.log(2 + math.e) - 0.5)
    assert float(fedccrl.jensen_shannon(100 * torch.eye(3)[:, None])) == pytest.approx(math.log(3))


@each_case("tent_layer_norm")
def test_tent_on_layer_and_group_norms(case):
    backbone = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 6), nn.GroupNorm(2, 6))
    model = nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(6, 3)))
    load_into(model, case["start"])
    logits = Tent(lr=0.1).predict(model, tensor(case["inputs"]))
    check("tent_layer_norm", torch.stack(list(logits)), case["expected"])


def federation(losses, memory, cohort=None, domains=None):
    sizes = torch.arange(1, len(losses) + 1).double()
    cohort, domains = cohort or range(len(losses)), domains or len(losses)
    return Federation(0, 9, domains, sizes, cohort, memory, None, lambda client, _: losses[client], None)


@each_case("afl")
def test_afl(case):
    afl, memory = AFL(step=0.2), {}
    assert afl.weights(federation(case["losses"][0], memory)).tolist() == [0.25] * 4
    for losses, expected in zip(case["losses"], case["expected"], strict=True):
        afl.observe(federation(losses, memory))
        check("afl", afl.weights(federation(losses, memory)), expected)


def test_afl_moves_weight_among_the_participants_alone():
    afl, among_four = AFL(step=0.2), federation([3, 0, 1, 0], {}, cohort=[0, 2], domains=2)
    afl.weights(among_four)
    afl.observe(among_four)
    # The step is 0.2 × 2/4, and the losses are 1 above and below their mean.
    assert afl.weights(among_four).tolist() == pytest.approx([0.35, 0.25, 0.15, 0.25])


@pytest.mark.parametrize("seed", range(20))
def test_no_corner_of_the_simplex_lies_beyond_the_projection(seed):
    point = torch.randn(2 + seed, generator=torch.Generator().manual_seed(seed)).double()
    nearest = onto_simplex(point, tensor(0.5))
    assert nearest.min() >= 0 and float(nearest.sum()) == pytest.approx(0.5)
    assert ((0.5 * torch.eye(len(point)) - nearest) @ (point - nearest)).max() < 1e-12


def test_qffl_weighs_by_a_power_of_the_last_loss():
    memory = {}
    assert QFFL(q=2).weights(federation([1, 3, 9], memory, [0, 1])).tolist() == pytest.approx([1, 9, 4])
    assert QFFL(q=2).weights(federation([7, 7, 5], memory, [2])).tolist() == pytest.approx([1, 9, 25])
    assert QFFL(q=0).weights(federation([0, 1, 5], {})).tolist() == [1, 1, 1]
