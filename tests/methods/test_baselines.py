"""The loss weightings, server optimisers and central losses in real runs."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from turns import first_turn

from feddg_bench import InputError
from feddg_bench.engine.batches import _even_batches
from feddg_methods.algorithms.fedccrl import FedCCRL
from feddg_methods.common.feature_styles import styles_of
from helpers import last_model, plan_of, train

CENTRAL = ("coral", "groupdro", "irm", "mixup", "vrex")


@pytest.mark.parametrize("settings", [{}, {"clients": 6}], ids=["a client a domain", "two clients a domain"])
@pytest.mark.parametrize("recipe", [*CENTRAL, "fedprox+irm+ga"])
def test_a_loss_across_domains_is_refused_where_no_client_has_two(tiny, recipe, settings):
    with pytest.raises(InputError, match=r"compares the domains within a client.*--set domain_mix"):
        plan_of([recipe], tiny, settings)
    assert not Path("results").exists()


def test_clients_with_one_domain_train_beside_one_with_two(tiny):
    frame = train(CENTRAL, tiny, {"clients": 2})
    assert set(frame.state) == {"done"} and frame.model_sha256.is_unique


def test_a_client_knows_each_images_domain(tiny):
    _, _, client = first_turn("coral", lambda: train("coral", tiny, {"clients": 1, "batch_size": 7}))
    files = [client.data._table.columns["domain"][index] for index in client.data._indices]
    assert client.data.domains(torch.arange(len(files))).tolist() == files and set(files) == {0, 1, 2}
    for batch in client.data.batches(by_domain=True, copies=2):
        assert client.data.domains(batch.ids).tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("seed", range(20))
def test_even_batches_hold_equal_shares_and_go_through_each_domain_in_turn(seed):
    order = torch.Generator().manual_seed(seed)
    count, size = (int(torch.randint(2, limit, (), generator=order)) for limit in (7, 17))
    domains = torch.cat([torch.arange(count), torch.randint(count, (30,), generator=order)])
    drawn = _even_batches(domains, size, 12, order)
    for ids in drawn:
        present, shares = domains[ids].unique_consecutive(return_counts=True)
        assert 2 <= len(present) == len(present.unique()) and len(ids) <= max(size, 4)
        assert len(shares.unique()) == 1 and shares[0] >= 2
    uses = Counter(torch.cat(drawn).tolist())
    for domain in range(count):
        own = [uses[image] for image in (domains == domain).nonzero().flatten().tolist()]
        assert max(own) - min(own) <= 1


@pytest.mark.parametrize(
    ("recipe", "plain"),
    [("afl:step=0", "uniform"), ("qffl:q=0", "uniform"), ("fedavgm:server_momentum=0", "fedavg")],
)
def test_a_neutral_setting_gives_the_control(tiny, recipe, plain):
    frame = train([recipe, plain], tiny)
    assert_close(*(last_model(frame, name) for name in frame.index), atol=1e-5, rtol=1e-4)


def test_fpl_sends_each_classs_mean_features(tiny):
    method, model, client = first_turn(
        "fpl", lambda: train("fpl", tiny, {"augmentation": "none", "batch_size": 99})
    )
    sent = method.finish(model, client)
    images, labels, _ = map(torch.cat, zip(*client.data.scan(), strict=True))
    features = model.features(images).detach()
    assert_close(sent["prototypes"], torch.stack([features[labels == own].mean(0) for own in sent["labels"]]))


def test_gperxan_shares_the_instance_norms_and_keeps_the_batch_norms(tiny):
    _, _, client = first_turn("gperxan", lambda: train("gperxan", tiny))
    layer = "backbone.layer1.1."
    assert {name.removeprefix(layer) for name in client.start if layer in name} == {"weight", "bias", "score"}


def test_fedccrl_gives_a_client_the_others_styles_and_moves_its_images_towards_them(monkeypatch):
    monkeypatch.setattr("torchvision.transforms.v2.AugMix", lambda: lambda images: images)
    monkeypatch.setattr("feddg_methods.algorithms.fedccrl.draw_beta", lambda _, count, __: torch.zeros(count))
    noise = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    surveys = {3: {"styles": styles_of(noise)}, 5: {"styles": styles_of(0.6 + noise / 4)}}
    client = SimpleNamespace(message=FedCCRL().client_messages(None, surveys)[3])
    assert_close(FedCCRL().view(noise, client), 0.6 + noise / 4, atol=1 / 250, rtol=0)
    assert FedCCRL().client_messages(None, {3: surveys[3]}) == {}


@pytest.mark.parametrize(
    "recipe", ["fedavgm", "fedadam", "feddyn", "fpl", "coral", "irm", "vrex", "groupdro"]
)
def test_a_part_reads_cached_features_with_ga(tiny, recipe):
    settings = {"train": "adapter", "augmentation": "none", "domain_mix": 0.5}
    assert all(job.features for job in plan_of([f"{recipe}+ga", "afl", "qffl"], tiny, settings).jobs)
