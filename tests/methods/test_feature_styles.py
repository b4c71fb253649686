"""MixStyle, DSU and StableFDG, against worked examples and plain loops."""

import dataclasses
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.testing import assert_close
from turns import first_turn, mixed_styles

from feddg_bench import Batch, InputError, Network, Setup
from feddg_bench.config.settings import Settings
from feddg_bench.hooks.network import Normalize
from feddg_bench.models.backbones import build_backbone
from feddg_methods.algorithms import stablefdg
from feddg_methods.algorithms.dsu import DSU, perturb_styles
from feddg_methods.algorithms.mixstyle import MixStyle, draw_beta
from feddg_methods.algorithms.stablefdg import Highlighter, StableFDG
from helpers import record_of, train

TWO_IMAGES = torch.tensor([[0.0, 2], [2, 6]]).view(2, 1, 1, 2)
SWAP = torch.tensor([1, 0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(backbone, size):
    settings = Settings(backbone=backbone, image_size=size)
    layers, width = build_backbone(settings, None)
    return Network(layers, Normalize([0.5] * 3, [0.5] * 3), width, 7), Setup(settings, 3)


def test_mixstyles_examples():
    assert_close(mixed_styles(TWO_IMAGES, SWAP, torch.full([2], 0.5)).flatten(), torch.tensor([1.0, 4, 1, 4]))
    assert_close(mixed_styles(TWO_IMAGES, SWAP, torch.ones(2)), TWO_IMAGES)


def test_dsus_examples():
    expected = torch.tensor([1.414214, 4.828427, 3.414214, 8.828427])
    assert_close(perturb_styles(TWO_IMAGES, torch.ones(2, 2, 1, 1, 1)).flatten(), expected)
    assert_close(perturb_styles(TWO_IMAGES, torch.zeros(2, 2, 1, 1, 1)), TWO_IMAGES)
    assert_close(DSU(probability=1).perturb(TWO_IMAGES[:1]), TWO_IMAGES[:1])


def test_mixstyle_detaches_its_statistics_and_dsu_does_not():
    maps = TWO_IMAGES.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(mixed_styles(maps, SWAP, torch.full([2], 0.5)).sum(), maps)
    assert_close(gradient.flatten(), torch.tensor([1.5, 1.5, 0.75, 0.75]))
    noise = torch.randn(3, 2, 2, 1, 1, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        perturb_styles, (torch.randn(3, 2, 2, 2).double().requires_grad_(), noise)
    )


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1, 4])
def test_the_shares_follow_a_beta_distribution(alpha):
    draws, edges = draw_beta(alpha, 100_000, torch.device("cpu")), [0.001, 0.05, 0.3, 0.5, 0.8, 0.999]
    below = [float((draws < edge).float().mean()) for edge in edges]
    assert below == pytest.approx(stats.beta(alpha, alpha).cdf(edges), abs=0.005)
    assert draws.min() >= 0 and draws.max() <= 1


def test_the_taps_of_a_resnet_and_the_size_of_the_attention():
    model, setup = network("resnet18", 32)
    stages = [f"layer{number}" for number in (1, 2, 3, 4)]
    assert MixStyle().layers(model) == stages[:3] and MixStyle(stages=2).layers(model) == stages[:2]
    assert DSU().layers(model) == ["conv1", "maxpool", *stages]
    with pytest.raises(ValueError, match="at most 3 stages"):
        MixStyle(stages=4).build(model, setup)
    before = sum(weight.nbytes for weight in model.parameters())
    StableFDG().build(model, setup)
    assert model.head.in_features == 1024 and model(torch.rand(2, 3, 32, 32)).shape == (2, 7)
    assert round((sum(weight.nbytes for weight in model.parameters()) - before) / 1e6, 2) == 0.14


@pytest.mark.parametrize(
    ("method", "size", "changed"),
    [
        (MixStyle(probability=1), 64, ["layer1", "layer2"]),
        (MixStyle(probability=1), 112, ["layer1", "layer2", "layer3"]),
        (MixStyle(probability=1, smallest_map=4), 64, ["layer1", "layer2", "layer3"]),
        (DSU(probability=1), 64, ["layer1", "layer2"]),
        (DSU(probability=1), 224, ["layer1", "layer2", "layer3", "layer4"]),
        (StableFDG(probability=1), 64, ["layer1", "layer2"]),
    ],
)
def test_maps_under_7_by_7_are_passed_over(method, size, changed):
    model, setup = network("resnet18", size)
    model, outputs, inputs = method.build(model, setup).train(), {}, {}
    stages = [f"layer{number}" for number in (1, 2, 3, 4)]
    for stage, following in zip(stages, [*stages[1:], "global_pool"], strict=True):
        own, following = map(model.backbone.get_submodule, (stage, following))
        own.register_forward_hook(lambda _, given, output, stage=stage: outputs.update({stage: output}))
        following.register_forward_pre_hook(lambda _, given, stage=stage: inputs.update({stage: given[0]}))
    batch = Batch(torch.rand(4, 3, size, size), torch.tensor([0, 1, 0, 1]), torch.arange(4))
    method.loss(model, batch, SimpleNamespace(message={}))
    assert [stage for stage in inputs if not torch.equal(inputs[stage], outputs[stage])] == changed


@pytest.mark.parametrize("method", [MixStyle(), DSU(), StableFDG()])
def test_a_method_with_no_map_to_tap_is_refused(method):
    with pytest.raises(ValueError, match="taps none under 7 × 7. Raise image_size"):
        method.build(*network("resnet18", 12))


def test_a_transformer_is_refused():
    model, setup = network("test_vit", 32)
    for method in (MixStyle(), DSU(), StableFDG()):
        with pytest.raises(ValueError, match="needs a convolutional backbone"):
            method.build(model, setup)


def test_a_frozen_backbone_is_tapped_without_the_cache(tiny, logged):
    train("mixstyle,dsu,stablefdg", tiny, {"train": "head", "rounds": 1})
    for name in ("mixstyle", "dsu", "stablefdg"):
        assert f"{name} runs without cached features, as it uses the backbone's layers" in " ".join(logged)
    with pytest.raises(InputError, match="train=adapter needs attention=false"):
        train("stablefdg", tiny, {"train": "adapter"})


def test_a_layers_output_is_had_without_the_later_layers():
    model, _ = network("small-cnn", 16)
    images = torch.rand(2, 3, 16, 16)
    model.backbone.layer3.register_forward_pre_hook(lambda *_: pytest.fail("It ran on."))
    assert_close(model.output_of("layer1", images), model.backbone.layer1(model.normalize(images)))


def test_a_style_of_2_explores_to_5_from_a_mean_of_1():
    maps = torch.tensor([[-1.0, 1], [1, 3]]).view(2, 1, 1, 2)
    unmixed = stablefdg.explore(maps, torch.tensor([1]), 3, torch.arange(3), torch.ones(3))
    assert_close(unmixed.flatten(), torch.tensor([-1.0, 1, 1, 3, 4, 6]))


def test_copies_go_to_the_rarest_class():
    labels = torch.tensor([0, 0, 0, 1])
    assert labels[stablefdg.choose_copies(labels, 4)].tolist() == [1, 1, 0, 1]
    assert set(stablefdg.choose_copies(labels, 100).tolist()) == {0, 1, 2, 3}
    for count in range(1, 40):
        labels = torch.randint(6, (12,)).square()
        sizes = Counter(labels.tolist())
        for label in labels[stablefdg.choose_copies(labels, count)].tolist():
            assert sizes[label] == min(sizes.values())
            sizes[label] += 1


def test_seeds_are_drawn_as_in_k_means_plus_plus():
    points = torch.tensor([[0.0], [1], [3]])
    left_out = torch.stack([~stablefdg.mark_seeds(points, 2) for _ in range(1500)]).float().mean(0)
    expected = torch.tensor([4 / 5 + 4 / 13, 9 / 10 + 9 / 13, 1 / 10 + 1 / 5]) / 3
    assert_close(left_out, expected, atol=0.035, rtol=0)
    assert stablefdg.mark_seeds(torch.zeros(6, 2), 3).sum() == 3


@pytest.mark.parametrize("deviation", [2.0, -1.0])
def test_half_a_batch_is_shifted_to_the_lent_style(deviation):
    maps = torch.randn(8, 1, 4, 4)
    lent = {"mean": torch.tensor([9, deviation]).view(2, 1, 1, 1), "spread": torch.zeros(2, 1, 1, 1)}
    shifted = stablefdg.shift(maps, lent)
    moved = shifted.mean((1, 2, 3)) > 5
    assert_close(shifted[~moved], maps[~moved])
    assert_close(shifted[moved].mean((1, 2, 3)), torch.full([4], 9.0))
    assert_close(shifted[moved].std((1, 2, 3)), torch.full([4], max(deviation, 0.0)))


def test_the_attentions_examples():
    pool, maps = Highlighter(1).requires_grad_(False), torch.tensor([2.0, 0]).view(1, 1, 1, 2)
    for weight in pool.parameters():
        weight.zero_()
    pool.query.bias[0] = pool.key.bias[1] = 1
    assert_close(pool(maps), torch.tensor([[1.0, 1]]))
    # The keys become e1 and e2, and the query is e1.
    pool.key.weight[:2, 0] = torch.tensor([0.5, -0.5])
    assert_close(pool(maps), torch.tensor([[1, 1.462117]]))


def test_attention_asks_with_the_next_classmate():
    pool, maps, labels = Highlighter(3), torch.randn(5, 3, 2, 2), torch.tensor([4, 1, 4, 2, 4])
    expected = []
    for image, partner in enumerate([2, 1, 4, 3, 0]):
        z, other = (maps[index].flatten(1).T for index in (image, partner))
        queries = (F.normalize(pool.query(z)) + F.normalize(pool.query(other))) / 2
        scores = (queries @ F.normalize(pool.key(z)).T).mean(0)
        expected.append(torch.cat([z.mean(0), scores.softmax(0) @ z]))
    assert_close(pool(maps, labels), torch.stack(expected))


def test_a_batch_is_enlarged_once_and_a_survey_covers_all_images(tiny):
    method, model, client = first_turn("stablefdg", lambda: train("stablefdg:probability=1", tiny))
    sizes = []
    model.head.register_forward_pre_hook(lambda _, given: sizes.append(tuple(given[0].shape)))
    method.loss(model, next(client.data.batches()), client)
    assert sizes == [(16, 128)]

    survey = method.survey(model, dataclasses.replace(client, round=1))
    maps = model.backbone.layer1(model.normalize(torch.cat([batch.images for batch in client.data.scan()])))
    styles = torch.stack([maps.mean((2, 3)), (maps.var((2, 3)) + 1e-6).sqrt()], 1)[..., None, None]
    assert_close(survey, {"mean": styles.mean(0), "spread": styles.std(0, correction=0)})


def test_each_participant_gets_one_others_styles(tiny, monkeypatch):
    for clients in ([3], [0, 5], [1, 2, 4, 7]):
        lenders = StableFDG().client_messages(None, {client: client for client in clients})
        assert sorted(lenders) == sorted(lenders.values()) == (clients if len(clients) > 1 else [])
        assert all(client != lender for client, lender in lenders.items())

    shifts = []
    monkeypatch.setattr(stablefdg, "shift", lambda maps, lent: shifts.append(lent) or maps)
    frame = train("stablefdg:probability=1", tiny)
    cost = record_of(frame, frame.index[0]).cost
    # Two rounds of three clients. A report is the mean and the spread of 2 × 16 numbers.
    assert cost.up["method"] == cost.down["method"] == 2 * 3 * 64 * 4 and len(shifts) == 2 * 3 * 2
