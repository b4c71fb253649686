"""`--compile`: one graph for a whole sweep, the same model as without it, and graph replay made safe."""

import pytest
import timm
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.testing import assert_close

import feddg_bench
from feddg_bench.models import compiling, runner
from feddg_bench.models.backbones import SmallCNN
from helpers import flags, last_model, record_of, train, write_plugin

# Each keeps something of one pass while it makes another.
TWO_PASS_PLUGINS = """
class Accumulates(Method):
    def gradients(self, model, batch, client):
        super().gradients(model, batch, client)
        super().gradients(model, batch._replace(images=batch.images.flip(3)), client)

class KeepsFeatures(Method):
    def gradients(self, model, batch, client):
        first = model.feature_map(batch.images)
        first.mean().backward()
        (model.feature_map(batch.images.flip(3)) - first.detach()).square().mean().backward()
"""
# As MixStyle does, it makes a new function at each step, which tosses a coin.
TAPPING_PLUGIN = """
class Taps(Method):
    def loss(self, model, batch, client):
        scale = 1 + client.index + client.round
        with model.tapped({"layer1": lambda x: x * scale + x.flip(0) if torch.rand(()) < 0.5 else x}):
            return super().loss(model, batch, client)
"""


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    yield
    torch.compiler.reset()


@pytest.fixture
def use_backend(monkeypatch):
    """Put another backend in place of inductor. Returns the modes that were asked for."""
    real_compile, modes = torch.compile, []

    def use(backend):
        def compile(function, mode=None, **options):
            modes.append(mode)
            return real_compile(function, backend=backend, **options)

        monkeypatch.setattr(torch, "compile", compile)
        return modes

    return use


@pytest.fixture
def assert_compiling_changes_nothing(bench, tiny, no_plots):
    def check(recipes, tolerance, plugins=(), **settings):
        given = [*flags(tiny, **settings), *(f"--plugin={plugin}" for plugin in plugins)]
        given += ["--targets", "d", "--seeds", "0", "--jobs", "1", "--results", "compiled"]
        bench("run", "--methods", recipes, *given, "--compile")
        compiled = feddg_bench.report("compiled").set_index("recipe")
        plain = train(recipes, tiny, settings, plugins=plugins)
        for recipe in plain.index:
            assert record_of(compiled, recipe, "compiled").environments[0].compiled
            models = last_model(compiled, recipe, "compiled"), last_model(plain, recipe)
            assert_close(*models, atol=tolerance, rtol=0)

    return check


def assert_whole_graphs(count):
    assert not counters["graph_break"]
    # Frames with no tensors count too, such as that of the hook which watches a plugin's imports.
    assert counters["frames"]["ok"] == counters["frames"]["total"]
    assert counters["stats"]["unique_graphs"] == count


def test_all_methods_clients_and_rounds_share_one_graph(use_backend, assert_compiling_changes_nothing):
    modes = use_backend("eager")
    recipes = "fedsr+ga+tent,rsc,fediir,harmofl,elcfs"
    assert_compiling_changes_nothing(recipes, 0, rounds=2)
    assert_whole_graphs(1)
    assert set(modes) == {None}


def test_with_taps_each_stage_is_one_graph(use_backend, assert_compiling_changes_nothing):
    use_backend("eager")
    assert_compiling_changes_nothing("taps", 0, [write_plugin(TAPPING_PLUGIN)], rounds=2)
    assert_whole_graphs(3)


def test_a_tap_deep_in_a_list_of_blocks_is_applied(use_backend):
    use_backend("eager")
    backbone = timm.create_model("test_vit", img_size=32, depth=3)
    backbone.blocks[1].mlp.register_forward_hook(lambda _, inputs, output: output + 1)
    images = torch.rand(2, 3, 32, 32)
    assert_close(runner.Runner(compile=True)(backbone, images), backbone.forward_features(images))
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert not any("forward" in vars(layer) for layer in backbone.modules())


def test_clients_with_less_than_a_batch_cost_no_compilation(use_backend):
    use_backend("eager")
    run, backbone = runner.Runner(compile=True, batch_size=8), SmallCNN()
    for count in (5, 8, 7, 8):
        images = torch.rand(count, 3, 16, 16)
        assert_close(run(backbone, images), backbone.forward_features(images))
    assert_whole_graphs(1)


def replaying(graph, _):
    """Compile as a CUDA graph behaves: every call returns the same memory, with new values in it."""
    memory = []

    def replay(inputs):
        results = graph(*inputs)
        given = {each.data_ptr() for each in inputs}
        memory[:] = memory or [None if each is None else each.clone() for each in results]
        outputs = []
        for kept, result in zip(memory, results, strict=True):
            is_own = result is not None and result.data_ptr() not in given
            outputs.append(kept.data.copy_(result) if is_own else result)
        return outputs

    replay._boxed_call = True
    return replay


def test_a_second_pass_survives_graph_replay(use_backend, assert_compiling_changes_nothing, monkeypatch):
    modes = use_backend(aot_autograd(fw_compiler=replaying, bw_compiler=replaying))
    monkeypatch.setattr(compiling, "GRAPH_DEVICES", ("cpu",))
    recipes, plugin = "fedsam,elcfs,accumulates,keepsfeatures", write_plugin(TWO_PASS_PLUGINS)
    assert_compiling_changes_nothing(recipes, 1e-5, [plugin], rounds=1)
    assert_whole_graphs(1)
    assert set(modes) == {"reduce-overhead"}


@pytest.mark.parametrize("recipe", ["accumulates", "keepsfeatures"])
def test_without_its_copies_it_would_not(use_backend, assert_compiling_changes_nothing, recipe):
    use_backend(aot_autograd(fw_compiler=replaying, bw_compiler=replaying))
    with pytest.raises(AssertionError, match="not close"):
        assert_compiling_changes_nothing(recipe, 1e-3, [write_plugin(TWO_PASS_PLUGINS)], rounds=1)


@pytest.mark.slow
def test_the_real_compiler(assert_compiling_changes_nothing, monkeypatch):
    """It needs a C++ compiler. On a CPU, inductor accepts CUDA's mode and records no graph."""
    monkeypatch.setattr(compiling, "GRAPH_DEVICES", ("cpu",))
    recipes, plugin = "fedavg+ga,fedprox,fedsam,elcfs,fediir,taps", write_plugin(TAPPING_PLUGIN)
    assert_compiling_changes_nothing(recipes, 1e-4, [plugin], rounds=2)
    assert_whole_graphs(1 + 3)  # The whole backbone, and its stages around the tap.
    assert counters["inductor"]
