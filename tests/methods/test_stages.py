import copy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from feddg_bench import InputError, Stage
from feddg_bench.engine.run import Run
from feddg_bench.results.metrics import ACCURACY
from feddg_methods.stages.dsbn import DSBN
from feddg_methods.stages.tent import Tent
from helpers import NO_NORM, open_run, train, write_plugin


def accuracy_after(target, stage, model):
    return ACCURACY.read(target.count(target.predictions_after(stage, model)))


@pytest.fixture
def model(tiny):
    return open_run("fedsr", tiny).task.replica.network.eval()


@pytest.fixture
def batches():
    torch.manual_seed(0)
    return [torch.rand(size, 3, 16, 16) ** power for size, power in ((12, 1), (12, 2), (8, 0.5))]


def logits(stage, model, batches):
    return list(stage.predict(copy.deepcopy(model), batches))


def test_dsbn_takes_the_targets_statistics_and_changes_no_weight(model, batches):
    before = copy.deepcopy(model)
    found = list(DSBN().predict(model, batches))
    assert_close(dict(model.named_parameters()), dict(before.named_parameters()), atol=0, rtol=0)
    convolution, norm, _ = model.backbone.layer1
    inputs = convolution(model.normalize(torch.cat(batches)))
    assert_close(norm.running_mean, inputs.mean((0, 2, 3)))
    assert_close(norm.running_var, inputs.var((0, 2, 3), correction=0))
    assert_close(found[0], model.eval()(batches[0]))


def test_tent_reduces_to_online_dsbn(model, batches):
    online = logits(DSBN(online=True), model, batches)
    assert_close(logits(Tent(lr=0), model, batches), online)
    assert_close(logits(Tent(lr=0.1, episodic=True), model, batches), online)
    adapted = logits(Tent(lr=0.1), model, batches)
    assert_close(adapted[0], online[0])
    assert not torch.allclose(adapted[1], online[1])


def test_tent_lowers_entropy_through_scales_and_shifts_alone(model, batches):
    before = copy.deepcopy(model)
    found = list(Tent(lr=0.01).predict(model, batches[:1] * 6))
    changed = {name for name, w in model.named_parameters() if not torch.equal(w, before.get_parameter(name))}
    assert changed == {f"backbone.layer{n}.1.{kind}" for n in (1, 2, 3) for kind in ("weight", "bias")}
    first, last = (torch.distributions.Categorical(logits=found[i]).entropy().mean() for i in (0, -1))
    assert last < first


def test_frozen_layers_are_not_adapted(tiny, batches):
    model = open_run("fedavg", tiny, {"freeze": "layer1"}).task.replica.network.eval()
    before = copy.deepcopy(model.backbone.layer1.state_dict())
    for stage in (DSBN(), Tent()):
        list(stage.predict(model, batches))
    assert_close(model.backbone.layer1.state_dict(), before, atol=0, rtol=0)


def test_a_model_without_batch_norm_is_refused_before_training(tiny):
    plugin = write_plugin(NO_NORM)
    with pytest.raises(InputError, match="dsbn can't run: it adapts BatchNorm"):
        train("nonorm+dsbn", tiny, plugins=plugin)
    assert not Path("results").exists()


def test_stages_reuse_the_training_in_any_order(tiny, monkeypatch):
    recipes = ["dsbn:batch_size=8", "tent:batch_size=8:lr=0.1"]
    together = train(recipes[::-1], tiny, results="together")
    base = train("fedavg", tiny)
    stored = {file: file.read_bytes() for file in Path("results").glob("*/*.safetensors")}
    monkeypatch.delattr(Run, "train")
    later = [train(recipe, tiny).accuracy.iloc[0] for recipe in recipes]
    assert later == list(together.accuracy)
    assert set(together.model_sha256) == set(base.model_sha256)
    assert stored and all(file.read_bytes() == content for file, content in stored.items())


def test_a_stage_gets_shuffled_unlabelled_batches_and_no_short_last_one(tiny):
    run, seen = open_run("fedavg", tiny), []

    class Watching(Stage):
        def predict(self, model, batches):
            seen.extend(batches)
            return map(model, batches)

    model = run.task.replica.network.eval()
    assert accuracy_after(run.target, Watching(10), model) == run.target.accuracy(model)
    assert [len(batch) for batch in seen] == [10, 14]
    by_class = next(run.target._table.load([run.target._indices]))
    places = [int((by_class == image).flatten(1).all(1).nonzero()) for image in seen[0]]
    assert len({place // 8 for place in places}) == 3


def test_a_stage_on_a_record_without_weights_trains_the_model_again(tiny):
    expected = train("tent", tiny, results="whole").accuracy.iloc[0]
    train("fedavg", tiny)
    for file in Path("results").glob("*/*.safetensors"):
        file.unlink()
    assert train("fedavg", tiny).state.iloc[0] == "done"
    assert train("tent", tiny).accuracy.iloc[0] == expected
