"""Each method's own checks, against closed forms and second computations."""

import copy
import dataclasses
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence
from torch.func import functional_call
from torch.testing import assert_close
from turns import first_turn

import feddg_bench
from feddg_bench import Server, Update, average
from feddg_bench.config.layers import load_layers
from feddg_bench.config.registry import Registry
from feddg_bench.config.resolve import resolve
from feddg_bench.engine.batches import scan
from feddg_bench.models import backbones
from feddg_methods.algorithms.am import mix_amplitudes
from feddg_methods.algorithms.elcfs import interpolate, low_frequencies
from feddg_methods.algorithms.fedgma import FedGMA
from feddg_methods.algorithms.fediir import head_gradient
from feddg_methods.algorithms.fedsr import ClassPrior
from feddg_methods.algorithms.harmofl import Harmonize
from helpers import NO_NORM, draw_tree, last_model, open_run, record_of, train, write_plugin


@pytest.fixture
def rig(tiny):
    def build(recipe, **settings):
        chosen = {"batch_size": 16} | settings
        method, model, client = first_turn(recipe, lambda: train(recipe, tiny, chosen), index=2)
        torch.manual_seed(0)
        return method, model, next(client.data.batches()), client

    return build


def model_and_data(run):
    """Return a run's untrained model, and each client's training images as one batch."""
    batches = [next(scan(run.table, shard.train)) for shard in run.shards]
    return run.task.replica.network.train(), batches


def next_updates(loop, cohort):
    """Return what these clients would send in the loop's next round."""
    view = loop.server.server_view(loop.checkpoint.rounds, [1 / 3] * 3)
    return [turn.update for turn in loop.train_cohort(view, cohort)]


def gradient_of(loss, model):
    weights = model.trainable()
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def gradient_at(model, offsets, images, labels):
    moved = copy.deepcopy(model)
    weights = {name: (w + offsets[name]).detach().requires_grad_() for name, w in moved.trainable().items()}
    loss = F.cross_entropy(functional_call(moved, weights, images), labels)
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def plain_gradient(model, batch):
    return gradient_at(model, dict.fromkeys(model.trainable(), 0), batch.images, batch.labels)


def grads(model):
    return {name: w.grad for name, w in model.trainable().items()}


@pytest.mark.parametrize(
    "recipe",
    [
        *(
            "fedprox:mu=0",
            "am:probability=0",
            "rsc:drop=0",
            "rsc:drop=0:variant=ga",
            "fedsam:rho=0",
            "fedasam:rho=0",
            "fediir:gamma=0",
        ),
        *("fedgma:tau=0", "harmofl:band=off:rho=0", "elcfs:outer_weight=0"),
        *(
            "mixstyle:probability=0",
            "dsu:probability=0",
            "stablefdg:probability=0:attention=false",
            "moon:mu=0",
        ),
    ],
)
def test_reductions_to_fedavg(tiny, recipe):
    frame = train(["fedavg", recipe], tiny, {"augmentation": "paper"})
    assert_close(*(last_model(frame, name) for name in frame.index), atol=0, rtol=0)


def test_one_client_is_ordinary_training(tmp_path):
    data = draw_tree(tmp_path / "two", {"a": 30, "d": 9})
    settings = {"rounds": 4, "batch_size": 64}
    model, (batch,) = model_and_data(open_run("fedavg", data, settings))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    for _ in range(8):
        optimizer.zero_grad()
        F.cross_entropy(model(batch.images), batch.labels).backward()
        optimizer.step()
    frame = train("fedavg,scaffold,scaffold:variant=released", data, settings)
    assert_close(last_model(frame, "fedavg"), dict(model.state_dict()), atol=1e-3, rtol=1e-3)
    for recipe in ("scaffold", "scaffold:variant=released"):
        assert_close(last_model(frame, recipe), last_model(frame, "fedavg"), atol=0, rtol=0)


def test_a_full_batch_round_is_one_step_on_the_pooled_data(tiny):
    plugin = write_plugin(NO_NORM)
    settings = {"rounds": 1, "local_steps": 1, "batch_size": 64, "momentum": 0, "weight_decay": 0}
    model, batches = model_and_data(open_run("nonorm", tiny, settings, plugins=[plugin]))
    images, labels, _ = map(torch.cat, zip(*batches, strict=True))
    step = gradient_of(F.cross_entropy(model(images), labels), model)
    expected = {name: w.detach() - 0.1 * step[name] for name, w in model.trainable().items()}
    assert_close(last_model(train("nonorm", tiny, settings, plugins=plugin), "nonorm"), expected)


def test_averaging():
    small = {"mean": torch.tensor([4.0]), "count": torch.tensor(3)}
    large = {"mean": torch.tensor([0.0]), "count": torch.tensor(8)}
    for merged in (average([large, small], [30, 10]), average([small, large], [10, 30])):
        assert_close(merged, {"mean": torch.tensor([1.0]), "count": torch.tensor(8)})
    same = {"w": torch.randn(1000)}
    assert torch.equal(average([same] * 3, [0.17, 0.31, 0.52])["w"], same["w"])


@pytest.mark.parametrize("weights", [[2, -1], [1, float("nan")], [1, float("inf")], [0, 0]])
def test_averaging_refuses_weights_that_give_no_mean(weights):
    with pytest.raises(ValueError, match="finite weights ≥ 0"):
        average([{"w": torch.ones(1)}, {"w": torch.zeros(1)}], weights)


def test_fedprox_adds_exactly_mu_times_the_drift(rig):
    method, model, batch, client = rig("fedprox:mu=0.3")
    with torch.no_grad():
        for w in model.parameters():
            w += 0.1 * torch.randn_like(w)
    plain = plain_gradient(model, batch)
    expected = {name: plain[name] + 0.3 * (w - client.start[name]) for name, w in model.trainable().items()}
    method.gradients(model, batch, client)
    assert_close(grads(model), expected)


def test_fedprox_in_closed_form_is_its_loss(tiny):
    """The spare weight has no gradient but the proximal term's."""
    plugin = write_plugin(
        "class Written(Method):\n    def loss(self, model, batch, client):\n"
        "        drift = sum((w - client.start[n]).square().sum() for n, w in model.trainable().items())\n"
        "        return super().loss(model, batch, client) + 0.1 / 2 * drift\n"
    )

    class WithSpare(backbones.SmallCNN):
        def __init__(self):
            super().__init__()
            self.spare = torch.nn.Parameter(torch.ones(2))

    with mock.patch.object(backbones, "SmallCNN", WithSpare):
        frame = train("fedprox,written", tiny, plugins=plugin)
    closed, written = (last_model(frame, recipe) for recipe in ("fedprox", "written"))
    assert_close(closed, written)
    assert closed["backbone.spare"].max() < 1


def test_fedsr_divergence_is_the_library_kl():
    prior, labels = ClassPrior(3, 5), torch.tensor([2, 0, 2, 1])
    with torch.no_grad():
        prior.mean.normal_(), prior.raw_std.normal_(), prior.scale.fill_(0.7)
    mean, std = torch.randn(4, 5), torch.rand(4, 5) + 0.1
    wanted = Normal(prior.mean[labels], F.softplus(prior.raw_std[labels]))
    assert_close(
        prior.divergence(mean, std, labels), kl_divergence(Normal(0.7 * mean, 0.7 * std), wanted).sum(1)
    )
    assert_close(prior.divergence(wanted.loc / 0.7, wanted.scale / 0.7, labels), torch.zeros(4))
    prior.scale.data.fill_(-1)
    assert prior.divergence(mean, std, labels).isfinite().all()


def test_fedsr_loss_and_prediction(rig):
    method, model, batch, client = rig("fedsr")
    mean, std = model.head.encode(model.features(batch.images))
    torch.manual_seed(1)
    z = mean + std * torch.randn_like(std)
    for l2 in (0, 0.5):
        torch.manual_seed(1)
        loss = dataclasses.replace(method, l2=l2, cmi=0).loss(model, batch, client)
        assert_close(
            loss, F.cross_entropy(model.head.classify(z), batch.labels) + l2 * z.square().sum(1).sqrt().mean()
        )
    probabilities = [model.head.classify(mean + std * draw).softmax(1) for draw in model.head.draws]
    assert len(probabilities) == 20
    assert_close(model(batch.images), torch.stack(probabilities).mean(0).log())


def test_fedsr_class_tables_persist_and_are_never_sent(tiny):
    run = open_run("fedsr", tiny)
    tables = []
    for until in (1, 2):
        loop = run.train(until)
        tables.append([loop.checkpoint.load(f"client-{i}")["local/head.prior.raw_std"] for i in range(2)])
    assert not any("prior" in name for name in loop.server.model)
    assert not torch.equal(*tables[1])
    assert (tables[1][0] - 1).abs().sum() > 2 * (tables[0][0] - 1).abs().sum() > 0


@pytest.mark.parametrize("variant", ["stable", "after_step", "released"])
def test_scaffold_control_variates(tiny, variant):
    settings = {"momentum": 0, "weight_decay": 0}
    run = open_run(f"scaffold:variant={variant}+ga", tiny, settings)
    loop, name = run.train(1), "head.weight"
    assert_close(loop.server.model, open_run("ga", tiny, settings).train(1).server.model, atol=0, rtol=0)
    c, old = (loop.checkpoint.load(entry)[name] for entry in ("server", "extras-0"))

    (update,) = next_updates(loop, [0])
    lr = 1 if variant == "released" else 0.1
    assert_close(update.extras[name], old - c + (loop.server.model[name] - update.model[name]) / (2 * lr))


def test_under_plain_sgd_scaffolds_correction_may_come_after_the_step(tiny):
    settings = {"momentum": 0, "weight_decay": 0, "rounds": 5, "head_lr_factor": 0.5}  # The rate falls, too.
    frame = train("fedavg,scaffold,scaffold:variant=after_step", tiny, settings)
    plain, before, after = (last_model(frame, recipe) for recipe in frame.index)
    error, effect = ((each["head.weight"] - before["head.weight"]).norm() for each in (after, plain))
    assert error < effect / 100


@pytest.mark.parametrize(
    ("preset", "part", "field", "value"),
    [
        ("cpu", "fedprox", "mu", 0.01),
        ("paper", "fedprox", "mu", 0.1),
        ("paper", "scaffold", "variant", "stable"),
    ]
    + [(preset, "scaffold", "variant", "after_step") for preset in ("cpu", "probe", "clip")],
)
def test_a_preset_with_adamw_has_its_own_values_for_the_drift_methods(preset, part, field, value):
    assert getattr(resolve(part, load_layers(preset, None, {}), Registry()).method, field) == value


def test_scaffold_corrections_cancel_over_all_clients(tiny):
    settings = {"clients_per_domain": 2, "clients_per_round": 3}
    loop = open_run("scaffold+ga:step=0.3", tiny, settings).train(3)
    c, weights = loop.checkpoint.load("server")["head.bias"], loop.ledger.population_weights
    variates = [loop.checkpoint.load(f"extras-{i}").get("head.bias", 0) for i in range(6)]
    assert len(set(weights)) > 1 and c.abs().sum() > 0
    assert_close(sum(a * (c - own) for a, own in zip(weights, variates, strict=True)), torch.zeros(3))


def test_amplitude_mix():
    images, partners, share = torch.randn(4, 3, 9, 9), torch.tensor([1, 2, 3, 0]), torch.rand(4)
    assert_close(mix_amplitudes(images, partners, torch.ones(4)), images)
    assert_close(mix_amplitudes(images, torch.arange(4), share), images)
    spectrum, own = np.fft.fft2(images.numpy()), share.view(-1, 1, 1, 1).numpy()
    expected = (own * abs(spectrum) + (1 - own) * abs(spectrum[partners])) * np.exp(1j * np.angle(spectrum))
    np.testing.assert_allclose(
        np.fft.fft2(mix_amplitudes(images, partners, share).numpy()), expected, atol=1e-3
    )


def test_elcfs_interpolation_matches_a_full_fourier_transform():
    images, others, share = torch.rand(3, 3, 20, 20), torch.rand(3, 3, 20, 20) ** 2, torch.rand(3)
    bank = low_frequencies(others, 2)[0].abs()
    assert_close(interpolate(images, bank, torch.zeros(3)), images)
    spectrum, theirs = (np.fft.fftshift(np.fft.fft2(x.numpy()), (2, 3)) for x in (images, others))
    amplitude, window, weight = abs(spectrum), np.s_[..., 8:13, 8:13], share.view(-1, 1, 1, 1).numpy()
    amplitude[window] = (1 - weight) * amplitude[window] + weight * abs(theirs[window])
    expected = np.fft.ifft2(np.fft.ifftshift(amplitude * np.exp(1j * np.angle(spectrum)), (2, 3))).real.clip(
        0, 1
    )
    np.testing.assert_allclose(interpolate(images, bank, share), expected, atol=1e-4)


@pytest.mark.parametrize("inner_lr", [0, 0.5])
def test_elcfs_outer_loss_reaches_the_weights(rig, inner_lr):
    method, model, batch, client = rig(f"elcfs:inner_lr={inner_lr}")
    view, inner, one_pass = (
        method.view(batch.images, client),
        plain_gradient(model, batch),
        copy.deepcopy(model),
    )
    outer = gradient_at(model, {name: -inner_lr * g for name, g in inner.items()}, view, batch.labels)
    one_pass(batch.images)
    torch.manual_seed(0)
    method.gradients(model, batch, client)
    assert_close(grads(model), {name: inner[name] + outer[name] for name in inner})
    assert outer["head.weight"].abs().sum() > 0
    assert_close(model.state_dict(), one_pass.state_dict(), atol=0, rtol=0)


def test_elcfs_borrows_only_from_other_sources(rig):
    method, _, batch, client = rig("elcfs")
    assert [tuple(shared["bank"].shape) for shared in client.shared] == [(n, 3, 3, 3) for n in (1, 3, 4)]
    client.shared[client.index]["bank"].fill_(float("nan"))
    assert all(method.view(batch.images, client).isfinite().all() for _ in range(5))


def test_harmofl_layer():
    first, second = torch.rand(4, 3, 8, 8), torch.rand(4, 3, 8, 8) ** 3
    wanted = 0.9 * torch.fft.fft2(first).abs().mean(0) + 0.1 * torch.fft.fft2(second).abs().mean(0)
    dc, full = Harmonize(1), Harmonize(8)
    for layer in (dc, full):
        layer.observe(first), layer.observe(second)
    spectrum = torch.fft.fft2(first)
    assert_close(torch.fft.fft2(full(first)), torch.polar(wanted, spectrum.angle()), atol=1e-4, rtol=1e-4)
    spectrum[..., 0, 0] = wanted[:, 0, 0]
    assert_close(dc(first), torch.fft.ifft2(spectrum).real)


@pytest.mark.parametrize("band", ["dc", "full"])
def test_harmofl_amplitude_is_a_uniform_mean_and_then_fixed(tiny, band):
    run, name = open_run(f"harmofl:band={band}", tiny), "preprocess.amplitude"
    fresh = open_run(f"harmofl:band={band}:rho=0.06", tiny).train(0)
    updates = next_updates(fresh, [0, 1, 2])
    after_one = run.train(1).server.model[name]
    assert_close(after_one, torch.stack([update.model[name] for update in updates]).mean(0))
    assert after_one.min() > 0 and torch.equal(run.train(3).server.model[name], after_one)


@pytest.mark.parametrize("recipe", ["fedsam", "fedasam"])
def test_sharpness_aware_step(rig, recipe):
    method, model, batch, client = rig(recipe)
    plain, one_pass = plain_gradient(model, batch), copy.deepcopy(model)
    adaptive = recipe == "fedasam"
    scales = {
        n: w.detach().abs() + 0.2 if adaptive and "weight" in n else 1 for n, w in model.trainable().items()
    }
    F.cross_entropy(one_pass(batch.images), batch.labels).backward()
    ascent = method.ascent(one_pass)
    assert torch.cat([(ascent[n] / scales[n]).flatten() for n in ascent]).norm().item() == pytest.approx(
        method.rho, 1e-4
    )
    norm = torch.cat([(scales[n] * g).flatten() for n, g in plain.items()]).norm()
    assert_close(ascent, {n: method.rho * scales[n] ** 2 * g / norm for n, g in plain.items()})

    expected = gradient_at(model, ascent, batch.images, batch.labels)
    method.gradients(model, batch, client)
    assert_close(grads(model), expected)
    assert_close(model.state_dict(), one_pass.state_dict(), atol=0, rtol=0)


def test_swa_reports_the_plain_mean_under_every_rule(tiny):
    base = open_run("fedasam", tiny, {"rounds": 6})
    collected = [base.train(until).server.model for until in (5, 6)]
    frame = train("fedasam+swa:start=0.5", tiny, {"rounds": 6})
    for name, tensor in last_model(frame, frame.index[0]).items():
        if tensor.is_floating_point():
            assert_close(tensor, (collected[0][name] + collected[1][name]) / 2)
    picks = [feddg_bench.report("results", select=rule) for rule in ("source-val", "last", "oracle")]
    assert len({(pick.model_sha256[0], pick.accuracy[0]) for pick in picks}) == 1


@pytest.mark.parametrize("factor", [1, 3])
def test_swa_cycles_each_groups_own_learning_rate(tiny, factor):
    plugin = write_plugin(
        "import json\nfrom feddg_methods.algorithms.swa import SWA\n"
        "class Logged(SWA):\n    def finish(self, model, client):\n"
        "        rates = {id(w): g['lr'] for g in client.optimizer.param_groups for w in g['params']}\n"
        "        pair = [rates[id(w)] for w in (model.backbone.layer1[0].weight, model.head.weight)]\n"
        "        Path(f'rates-{client.round}').write_text(json.dumps(pair))\n        return {}\n"
    )
    settings = {"rounds": 10, "local_steps": 1, "head_lr_factor": factor}
    train("logged:cycle=2:start=0.5", tiny, settings, plugins=plugin)
    # The cycle takes over from round 5, and the schedule's fall at round 8 has no part in it.
    for r, rate in {4: 0.1, 5: 1e-4, 6: 0.05005, 7: 1e-4, 8: 0.05005, 9: 1e-4}.items():
        assert json.loads(Path(f"rates-{r}").read_text()) == pytest.approx([rate, factor * rate])


def test_swa_runs_have_a_new_version_only_if_they_cycle(tiny):
    frame = train("fedasam+swa:start=0.1,fedasam+swa:start=0.1:cycle=2", tiny, {"local_steps": 1})
    parts = [record_of(frame, recipe).spec.method for recipe in frame.index]
    assert {part.settings["cycle"]: part.version for part in parts} == {1: 1, 2: 2}


def test_fedgma_masks_disagreement_in_weights_only():
    start = {"w": torch.zeros(2), "buffer": torch.zeros(2)}
    moves = torch.tensor([[3.0, 3.0], [3.0, 6.0], [-3.0, 9.0]])
    server = Server(0, None, start, ["w"], {}, [], None)
    updates = [Update(i, {"w": move, "buffer": move}, {}) for i, move in enumerate(moves)]
    merged = FedGMA().aggregate(server, updates, [1 / 3] * 3)
    assert_close(merged, {"w": torch.tensor([1 / 3, 6]), "buffer": torch.tensor([1.0, 6])})
    assert_close(FedGMA().aggregate(server, updates[:1] * 3, [1 / 3] * 3), updates[0].model)


def test_fediir_differentiates_through_the_head_gradient(rig):
    method, model, batch, client = rig("fediir:gamma=2")
    features = model.features(batch.images)
    logits = model.head(features)
    error = (logits.softmax(1) - F.one_hot(batch.labels, 3)) / len(logits)
    closed_form = torch.cat([(error.T @ features).flatten(), error.sum(0)])
    assert_close(head_gradient(model, F.cross_entropy(logits, batch.labels)), closed_form)

    client.broadcast["gradient"] = target = torch.randn_like(closed_form)
    expected = gradient_of(
        F.cross_entropy(logits, batch.labels) + 2 * (closed_form - target).square().sum(), model
    )
    assert_close(gradient_of(method.loss(model, batch, client), model), expected, atol=1e-4, rtol=1e-3)


def test_fediir_averages_over_batches_without_bias_correction(rig):
    method, server = rig("fediir")[0], Server(0, None, {}, [], {}, [], None)
    surveys = [
        {"sum": torch.tensor([total]), "batches": torch.tensor(count)}
        for total, count in ((3.0, 3), (5.0, 1))
    ]
    assert [method.broadcast(server, surveys)["gradient"].item() for _ in range(2)] == pytest.approx(
        [0.1, 0.195]
    )
