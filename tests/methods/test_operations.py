"""A step fits a GPU: no waits, few uploads, and no operation for each tensor beyond its passes."""

import runpy
from unittest import mock

import pytest
import torch
from torch import nn

from feddg_bench.data.table import upload
from feddg_bench.hooks.network import Network, Normalize
from feddg_bench.models import backbones
from feddg_methods.stages.dsbn import DSBN
from feddg_methods.stages.t3a import T3A
from feddg_methods.stages.tent import Tent
from helpers import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/operations.py"))
TWO_PASSES = ("fedsam", "fedasam", "harmofl", "elcfs")
VARIANTS = ("rsc:variant=ga:spatial_prob=1", "rsc:spatial_prob=0", "harmofl:band=full", "ccst:style=single")


def count(recipe, data, added_layers):
    class Deeper(backbones.SmallCNN):
        def __init__(self):
            super().__init__()
            for _ in range(added_layers):
                self.layer3.insert(2, nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64)))

    settings = {"augmentation": "paper", "batch_size": 8, "local_steps": 3}
    if (name := recipe.partition(":")[0]) in ("ccst", "pardon"):
        settings |= {f"{name}.decoder_rounds": 1, f"{name}.decoder_steps": 1}
    with mock.patch.object(backbones, "SmallCNN", Deeper):
        return BENCHMARK["count_step"](recipe, settings, dataset=data, preset="demo", targets="d")


@pytest.mark.parametrize("recipe", [*BENCHMARK["built_in_methods"](), *VARIANTS])
def test_a_step_never_waits_and_grows_only_by_its_passes(tiny, recipe):
    if recipe in ("am", "dsu", "mixstyle", "stablefdg"):
        recipe += ":probability=1"
    recipe = {"rsc": "rsc:spatial_prob=1"}.get(recipe, recipe)
    shallow, deep = (count(recipe, tiny, added_layers) for added_layers in (0, 2))
    assert (deep.uploads, deep.waits) == (2, 0)
    # Two added blocks, each with a convolution and a BatchNorm forward and back, and BatchNorm's counter.
    passes = 2 if recipe.partition(":")[0] in TWO_PASSES else 1
    frozen_passes = 2 if recipe == "moon" else 0
    # An instance norm and a blend, forward and back. Torch 2.11 takes one more operation for them.
    own_layer = (20, 21) if recipe == "gperxan" else (0,)
    assert (deep.operations - shallow.operations) / 2 - (5 * passes + 2 * frozen_passes) in own_layer


@pytest.mark.parametrize(
    "stage", [Tent(), Tent(episodic=True, steps=2), DSBN(online=True), T3A(supports=2)], ids=repr
)
def test_a_stages_step_never_waits(stage):
    with torch.device("meta"):
        model = Network(backbones.SmallCNN(), Normalize([0.5] * 3, [0.5] * 3), 64, 3)
        batches = [torch.empty(8, 3, 16, 16)] * 3
    with BENCHMARK["counting"]() as tally:
        assert len(list(stage.predict(model, batches))) == 3
    assert (+tally).keys() == {"operations"}


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: (x + 1).view(-1)[1:].relu(), {"operations": 2}),
        (lambda x: torch.ones(3) + 1, {}),
        (lambda x: x.sum().item(), {"operations": 1, "waits": 1}),
        (lambda x: x.cpu(), {"waits": 1}),
        (lambda x: x[[0, 2]], {"operations": 1, "uploads": 1, "waits": 1}),
        (lambda x: x[torch.tensor([0, 2])], {"operations": 1, "uploads": 1, "waits": 1}),
        (lambda x: x.new_tensor([1, 2]), {"uploads": 1, "waits": 1}),
        (lambda x: torch.ones(3).to(x.device), {"uploads": 1, "waits": 1}),
        (lambda x: upload(torch.ones(3), x.device), {"uploads": 1}),
        (lambda x: torch._foreach_add_([x, x, x], [x, x, x]), {"operations": 1}),
        (lambda x: torch._foreach_add_([x, x, x], [x, x, x.T]), {"operations": 3}),
    ],
)
def test_the_counter_sees_each_kind_of_work(work, expected):
    square = torch.empty(3, 3, device="meta")
    with BENCHMARK["counting"]() as tally:
        work(square)
    assert +tally == expected
