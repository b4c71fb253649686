"""RSC's two variants, each against the code that it follows."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from turns import first_turn
from vectors import GOLDEN, assert_matches

from feddg_bench import Batch
from feddg_bench.store.migrations.documents import upgrade
from feddg_methods.algorithms.rsc import RSC
from helpers import record_of, train

CASE = GOLDEN["rsc"]
MODES = {"spatial": 1, "channel": 0}


def pooled_linear(weight, bias=None):
    """A network whose images are their own feature map."""
    return SimpleNamespace(
        feature_map=lambda z: z, pool=lambda z: z.mean((2, 3)), head=lambda z: F.linear(z, weight, bias)
    )


def client_in(round, images=160, **length):
    settings = SimpleNamespace(**{"batch_size": 16, "local_steps": None, "local_epochs": None} | length)
    return SimpleNamespace(round=round, settings=settings, data=range(images))


def golden_inputs():
    given = {name: torch.tensor(values) for name, values in CASE["inputs"].items()}
    z = (given["u"][:, :, None] * given["v"][:, None]).view(8, 100, 7, 7)
    return pooled_linear(given["head.weight"].view(3, 100), given["head.bias"]), z, given["labels"]


def hidden_by(mask):
    return [(row == 0).nonzero().flatten().tolist() for row in mask.flatten(1)]


@pytest.mark.parametrize("mode", MODES)
def test_the_default_hides_what_huang_et_al_hide(mode):
    (model, z, labels), method, client = (
        golden_inputs(),
        RSC(spatial_prob=MODES[mode]),
        client_in(0, local_epochs=5),
    )
    mask = method.mask(model, z, labels, method.masked_share(client))
    assert hidden_by(mask) == CASE["not_matched_today"][mode]["hidden"]
    loss = method.loss(model, Batch(z, labels, None), client)
    assert_close(loss, F.cross_entropy(model.head(model.pool(z * mask)), labels))


@pytest.mark.parametrize("mode", MODES)
def test_the_ga_variant_hides_what_gas_code_hides(mode):
    (model, z, labels), method = golden_inputs(), RSC(spatial_prob=MODES[mode], variant="ga")
    drawn = torch.tensor(CASE["inputs"][f"{mode}_draw"])
    with mock.patch("torch.rand_like", lambda scores: torch.ones_like(scores).scatter(1, drawn, 0.0)):
        mask = method.mask(model, z, labels, method.masked_share(client_in(30, local_epochs=5)))
    assert hidden_by(mask) == CASE["expected"][mode]["hidden"]
    assert_matches(CASE, model.head(model.pool(z * mask)), CASE["expected"][mode]["logits"])


@pytest.mark.parametrize(
    ("length", "shares"),
    [
        ({"local_epochs": 5}, {0: 0.3, 1: 0.3, 2: 0.5, 3: 0.5, 4: 0.7, 6: 0.9, 39: 0.9}),
        ({"local_steps": 25}, {3: 0.3, 4: 0.5, 8: 0.7}),  # Ten steps are an epoch.
        ({"local_steps": 5, "images": 9}, {1: 0.3, 2: 0.5}),  # One is.
    ],
)
def test_the_masked_share_rises_every_ten_epochs_unless_it_is_given(length, shares):
    for r, share in shares.items():
        assert RSC().masked_share(client_in(r, **length)) == share
        assert RSC(batch_share=0).masked_share(client_in(r, **length)) == 0


@pytest.mark.parametrize(
    ("variant", "mode", "side", "count"),
    [
        *[("huang", "spatial", 7, 17), ("huang", "spatial", 3, 3), ("huang", "spatial", 1, 0)],
        *[("huang", "channel", 7, 160), ("ga", "spatial", 7, 16), ("ga", "channel", 7, 160)],
    ],
)
def test_how_much_of_resnet_18s_map_is_hidden(variant, mode, side, count):
    torch.manual_seed(0)
    model, z = pooled_linear(0.05 * torch.randn(7, 512)), torch.rand(16, 512, side, side)
    mask = RSC(spatial_prob=MODES[mode], variant=variant).mask(model, z, torch.arange(16) % 7, 1 / 3)
    assert sorted(map(len, hidden_by(mask))) == 11 * [0] + 5 * [count]


@pytest.mark.parametrize("variant", ["huang", "ga"])
def test_finding_the_mask_leaves_the_model_alone(tiny, variant):
    method, model, client = first_turn("rsc", lambda: train(f"rsc:variant={variant}", tiny))
    batch = next(client.data.batches())
    z, before = model.feature_map(batch.images), copy.deepcopy(model.state_dict())
    mask = method.mask(model, z, batch.labels, 0.5)
    assert all(w.grad is None for w in model.parameters()) and not mask.requires_grad
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_record_says_which_rule_it_was_trained_with(tiny):
    frame = train("rsc,rsc:variant=ga", tiny, {"rounds": 1})
    huang, ga = (record_of(frame, recipe).spec.method for recipe in ("rsc", "rsc:variant=ga"))
    assert huang.version == ga.version == 2 and "Huang" in huang.note and "at random" in ga.note
    first = huang.model_dump(exclude={"note", "aliases", "controls"})
    first |= {"version": 1, "settings": {"drop": 1 / 3, "batch_share": 1 / 3, "spatial_prob": 0.5}}
    assert "at random" in upgrade("StageRecord", 1, {"stage": first})["stage"]["note"]


def test_the_first_releases_arguments_keep_their_places():
    assert RSC(0.1, 0.2, 0.3) == RSC(drop=0.1, batch_share=0.2, spatial_prob=0.3)
