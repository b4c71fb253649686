"""Clients that are drawn for a round, and miss it."""

import pytest

from feddg_bench import InputError, check_conformance
from helpers import open_run, plan_of, record_of, train

MANY = {"clients_per_domain": 3, "clients_per_round": 6, "client_dropout": 0.5, "rounds": 4, "batch_size": 4}


def cohorts(record):
    return [[client.client for client in played.clients] for played in record.rounds]


def test_those_who_miss_a_round_are_the_same_for_all_and_cost_nothing(tiny):
    frame = train("fedavg,fedsr+ga", tiny, MANY)
    plain, with_ga = (record_of(frame, recipe) for recipe in frame.index)
    whole = record_of(train("fedavg", tiny, MANY | {"client_dropout": 0}, "whole"), "fedavg", "whole")
    assert cohorts(plain) == cohorts(with_ga)
    assert all(set(some) <= set(drawn) for some, drawn in zip(cohorts(plain), cohorts(whole), strict=True))
    turns = sum(map(len, cohorts(plain)))
    assert turns < 24 and plain.cost.steps == 2 * turns
    assert plain.cost.up["model"] * 24 == whole.cost.up["model"] * turns
    assert plain.cost.down["model"] * 24 == whole.cost.down["model"] * turns
    assert plain.spec.comparison != whole.spec.comparison


@pytest.mark.parametrize("chance", [0.2, 0.9])
def test_the_share_that_takes_part_is_that_of_rounds_with_anyone(tiny, chance):
    server = open_run("fedavg", tiny, MANY | {"client_dropout": chance}).train(until=1).server
    sizes = [len(server.cohort(r)) for r in range(2000)]
    assert min(sizes) >= 1
    assert sum(sizes) / 2000 == pytest.approx(6 * (1 - chance) / (1 - chance**6), abs=0.08)


@pytest.mark.parametrize("variant", ["paper", "released"])
def test_ga_copes(variant):
    assert check_conformance(f"fedavg+ga:variant={variant}", settings={"client_dropout": 0.3}) is None


def test_it_is_refused_where_it_could_have_no_effect(tiny):
    with pytest.raises(InputError, match="client_dropout.*clients_per_round=1"):
        plan_of(["fedavg"], tiny, MANY | {"clients_per_round": 1})
