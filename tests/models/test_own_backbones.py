"""A user's own network as the backbone."""

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import feddg_bench
from feddg_bench import InputError
from feddg_bench.config.registry import Registry, kind_of
from feddg_bench.testing.tiny import tiny_settings
from helpers import ROOT, flags, last_model, open_run, plan_of, record_of, train, write_plugin

LABNET = """
from torch import nn
from feddg_bench import Backbone

class Net(nn.Module):
    def __init__(self, width, gives):
        super().__init__()
        sizes = [(3, 8, 1), (8, 8, 1), (8, 8, 2), (8, width, 2)]
        self.blocks = nn.Sequential(*(
            nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU())
            for a, b, stride in sizes
        ))
        self.gives = gives

    def forward(self, images):
        maps = self.blocks(images)
        return {"map": maps, "tokens": maps.flatten(2).mT, "vector": maps.mean((2, 3))}[self.gives]

@dataclass(frozen=True)
class LabNet(Backbone):
    width: int = 12
    gives: str = "map"

    def build(self):
        return Net(self.width, self.gives)
"""
OURS = {"backbone": "labnet"}
PARTS = Registry().parts
BASELINES = [n for n, p in PARTS.items() if kind_of(p) != "weighting" and not getattr(p, "needs_text", False)]


@pytest.fixture
def plugin():
    return write_plugin(LABNET)


@pytest.mark.parametrize(
    "gives", ["map", *(pytest.param(other, marks=pytest.mark.slow) for other in ("tokens", "vector"))]
)
@pytest.mark.slow
def test_it_trains_under_every_baseline(tiny, plugin, gives):
    recipes = {name: name for name in BASELINES}
    if gives != "map":
        recipes |= {"stablefdg": "stablefdg:attention=false", "rsc": "rsc:spatial_prob=0"}
    settings = tiny_settings(PARTS[name] for name in BASELINES) | OURS | {"labnet.gives": gives, "rounds": 2}
    frame = train(list(recipes.values()), tiny, settings, plugins=plugin)
    assert set(frame.state) == {"done"} and len(set(frame.index)) == len(recipes)


@pytest.mark.parametrize("recipe", ["fedavg", "rsc:spatial_prob=0.0"])
def test_tokens_and_maps_are_pooled_by_their_mean(tiny, plugin, recipe):
    frames = [
        train(recipe, tiny, OURS | {"labnet.gives": g}, plugins=plugin) for g in ("vector", "tokens", "map")
    ]
    first, *others = (last_model(frame, recipe) for frame in frames)
    for other in others:
        assert_close(other, first, atol=1e-4, rtol=1e-4)


def test_its_code_and_settings_are_in_the_id(tiny, plugin):
    def run_id(file=plugin, **settings):
        return plan_of(["fedavg"], tiny, OURS | settings, plugins=[file]).jobs[0].spec.id

    wider = run_id(**{"labnet.width": 24})
    assert run_id() == run_id(**{"labnet.width": "12"}) != wider == run_id(backbone="LabNet:width=24")
    assert run_id(write_plugin(LABNET.replace("ReLU", "GELU"), "other.py")) != run_id()


def test_layers_are_frozen_and_tapped_by_their_own_names(tiny, plugin):
    run = open_run("fedavg", tiny, OURS | {"freeze": "blocks.[0-1]"}, plugins=[plugin])
    model = run.task.replica.load(run.task.replica.initial)
    assert model.stage_names() == [f"blocks.{index}" for index in range(4)]
    assert {name.split(".")[2] for name in model.trainable() if "backbone" in name} == {"2", "3"}
    with model.tapped({"blocks.3": torch.zeros_like}):
        assert not model.features(torch.rand(2, 3, 16, 16)).any()


def test_its_features_are_cached_and_its_model_is_exported(tiny, plugin, bench):
    settings = OURS | {"train": "adapter", "augmentation": "none", "labnet.width": 20}
    assert plan_of(["fedsr"], tiny, settings, plugins=[plugin]).jobs[0].features.width == 20
    frame = train("fedsr", tiny, settings, plugins=plugin)
    assert "labnet" in bench("report", "--results=results").out
    assert "labnet" in bench("export", "--results=results", "--out=model.safetensors", expect=2).err
    bench("export", "--results=results", "--out=model.safetensors", "--plugin", plugin)
    with pytest.raises(InputError, match="labnet"):
        feddg_bench.load_model("model.safetensors")
    files = sorted((tiny / "d").glob("*/*"))
    guesses = feddg_bench.load_model("model.safetensors", plugins=plugin).predict(files)
    right = [guess == file.parent.name for guess, file in zip(guesses, files, strict=True)]
    assert 100 * sum(right) / len(right) == pytest.approx(frame.accuracy["fedsr"])


def test_it_loads_a_file_of_weights(tiny, plugin):
    state = Registry([plugin]).create("labnet", {}).build().state_dict()
    save_file(state, "weights.safetensors")
    run = open_run("fedavg", tiny, OURS | {"weights": "weights.safetensors"}, plugins=[plugin])
    assert_close(run.task.replica.initial["backbone.blocks.2.0.weight"], state["blocks.2.0.weight"])


@pytest.mark.slow
def test_workers_and_grids_find_it_and_captions_name_it(tiny, plugin, bench, no_plots):
    command = ["run", "--plugin", plugin, "--methods=fedavg", "--targets=d", "--seeds=0", "--jobs=2"]
    printed = bench(*command, "--vary=labnet.width=6,10", *flags(tiny, backbone="labnet")).out
    assert "width=6" in printed and "width=10" in printed
    assert len(feddg_bench.report(where={"labnet.width": 10})) == 1


@pytest.mark.slow
def test_check_takes_a_backbone(plugin, bench):
    assert "Every check passed" in bench("check", plugin).out


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (("return {", "return maps, {"), {}, "must give one tensor: a vector .* it gave tuple"),
        (("maps = self.blocks(images)", "maps = self.blocks(images)[:1]"), {}, r"shape \(1, 12, 4, 4\)"),
        (("(3, 8, 1)", "(1, 8, 1)"), {}, "can't take 2 × 3 × 16 × 16 images"),
        (("self.blocks(images)", "self.blocks(images + torch.rand(()))"), {}, "the same finite features"),
        (("return Net(", "Net("), {}, "must return an nn.Module, and gave NoneType"),
        (("    width: int", "    stages = ('block.1',)\n    width: int"), {}, "Did you mean 'blocks.1'"),
        (("", ""), {"labnet.widht": 3}, "Did you mean 'width'"),
        (("", ""), {"pretrained": True}, "pretrained has no use with labnet"),
        (("", ""), {"backbone": "labnt"}, "Did you mean 'labnet'"),
    ],
)
def test_one_that_does_not_fit_is_refused_at_planning(tiny, change, settings, message):
    with pytest.raises(InputError, match=message):
        plan_of(["fedavg"], tiny, OURS | settings, plugins=[write_plugin(LABNET.replace(*change))])


def test_it_is_no_part_of_a_recipe(tiny, plugin):
    with pytest.raises(InputError, match="Use --set backbone=labnet"):
        plan_of(["fedavg+labnet"], tiny, plugins=[plugin])


@pytest.mark.slow
def test_the_transformers_example_trains_a_head_on_dinov2(tiny):
    pytest.importorskip("transformers")
    settings = {"backbone": "hub", "train": "head", "augmentation": "none", "image_size": 56, "lr": 0.01}
    frame = train("fedavg", tiny, settings, plugins=ROOT / "examples/hub_backbone.py")
    trained = last_model(frame, "fedavg")
    assert trained.keys() == {"head.weight", "head.bias"} and trained["head.weight"].shape == (3, 384)
    record = record_of(frame, "fedavg")
    assert record.last.model_sha256 != record.initial_sha256
