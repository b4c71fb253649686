"""A run's id, the key that tables compare by, and the settings that came after release 1."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feddg_bench import InputError
from feddg_bench.config.request import join_names, names, rejoin
from feddg_bench.config.settings import Settings, as_stored
from helpers import last_model, open_run, plan_of, train, write_plugin


@pytest.fixture
def spec(tiny):
    return lambda recipe, **settings: open_run(recipe, tiny, settings).spec


def test_a_later_setting_changes_an_id_only_off_its_default(spec):
    plain = spec("fedavg")
    assert spec("fedavg", lr_schedule="step", freeze_bn=False).id == plain.id
    assert len({plain.id, spec("fedavg", lr_schedule="cosine").id, spec("fedavg", freeze_bn=True).id}) == 3
    assert len(as_stored(Settings())) == 21  # As many as release 1 had.


def test_one_training_has_one_id_however_its_settings_were_given(tiny, spec):
    Path("my.toml").write_text("lr = 3e-2\n[fedprox]\nmu = 0.5\n")
    ids = {
        plan_of("fedprox+ga", tiny, config="my.toml").jobs[0].spec.id,
        spec("fedprox:lr=0.03:mu=0.5+ga").id,
        spec("ga:lr=0.03+fedprox:mu=.5").id,
        spec("fedprox:mu=0.5+ga", lr=0.03).id,
        spec("fedprox:lr=0.03+ga", lr=0.2, **{"fedprox.mu": 0.5}).id,
    }
    assert len(ids) == 1


def test_rows_may_differ_in_their_optimiser_and_not_in_their_budget(spec):
    plain = spec("fedavg")
    for row in (spec("fedprox:lr=0.01:optimizer=adamw"), spec("fedavg", track_target=False)):
        assert row.comparison == plain.comparison and row.protocol != plain.protocol
    for other in ({"rounds": 4}, {"batch_size": 4}, {"freeze_bn": True}, {"clients_per_domain": 2}):
        assert spec("fedavg", **other).comparison != plain.comparison
    with pytest.raises(InputError, match="rounds must be the same for every row"):
        spec("fedavg:rounds=9")
    assert spec("tent:lr=0.5").settings.lr == plain.settings.lr  # Tent's own field wins.


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_schedules_match_pytorchs(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7, 0.3 * (schedule == "constant"))
    for r in range(7):
        assert Settings(rounds=7, lr=0.3, lr_schedule=schedule).learning_rate(r) == pytest.approx(
            *scheduler.get_last_lr()
        )
        optimizer.step()
        scheduler.step()


def test_freeze_bn_keeps_the_statistics_and_trains_the_scales(tiny):
    start = open_run("fedavg", tiny).task.replica.network.state_dict()
    trained = last_model(train("fedavg", tiny, {"freeze_bn": True}), "fedavg")
    assert trained.keys() == {name for name in start if "running" not in name and "tracked" not in name}
    assert not any(torch.equal(tensor, start[name]) for name, tensor in trained.items())
    with pytest.raises(InputError, match="has no BatchNorm"):
        train("fedavg", tiny, {"freeze_bn": True, "backbone": "test_vit", "image_size": 32})


def test_a_list_in_a_recipe_survives_its_commas(tiny):
    plugin = write_plugin("@dataclass(frozen=True)\nclass Mine(Method):\n    layers: tuple[str, ...] = ()\n")
    jobs = plan_of("mine:layers=x,y+ga,fedavg,mine:layers=y,z:lr=0.5", tiny, plugins=plugin).jobs
    assert [job.spec.method.settings.get("layers") for job in jobs] == [["x", "y"], None, ["y", "z"]]
    assert plan_of(",".join(job.spec.recipe() for job in jobs), tiny, plugins=plugin).jobs == jobs


def test_a_setting_under_a_table_is_traced_to_its_file(tiny):
    Path("my.toml").write_text("[ga]\nstep = 0.1\nrounds = 4\n")
    with pytest.raises(InputError, match=r"my.toml: rounds stands under \[ga\]"):
        train("fedavg", tiny, config="my.toml")


@given(st.lists(st.text('ab ,"', min_size=1).map(str.strip).filter(bool), min_size=1))
def test_names_are_read_as_they_were_written(values):
    assert names(join_names(values)) == values


def test_a_name_with_a_comma_needs_no_quotes():
    assert rejoin(names("paris,boston,ma"), ["Boston, MA", "Paris"]) == ["paris", "Boston, MA"]
