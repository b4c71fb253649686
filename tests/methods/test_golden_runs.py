"""Whole runs of the authors' code, replayed through the real round loop."""

import copy
import csv
import re
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from turns import method_class, wrap
from vectors import GOLDEN, assert_matches, images_of, run_on, use_golden_network

import feddg_bench
from feddg_bench import Batch, Federation
from feddg_bench.engine.batches import ClientData
from feddg_methods.weightings.ga import GA
from helpers import ROOT, last_model

RUNS = sorted(name for name, case in GOLDEN.items() if case.get("kind") == "fed")
SCORES = ("local_loss", "local_accuracy", "global_loss", "global_accuracy")


def replay(patch, case, recipe):
    """Run the recipe on the file's batches and random draws. Return what its hooks saw, and the frame."""
    inputs, method, own_batches = case["inputs"], method_class(recipe), ClientData.batches
    seen = SimpleNamespace(client=None, merged=[], trained={})
    draws, noise = iter(inputs.get("draws", ())), iter(inputs.get("noise", ()))

    def listed_batches(data):
        index, listed = seen.client.index, inputs["batches"][seen.client.round][seen.client.index]
        assert [len(batch.ids) for batch in own_batches(data)] == [len(rows) for rows in listed]
        stored = Batch(*map(torch.cat, zip(*data.scan(), strict=True)))
        wanted = images_of(inputs["clients"][index]["train"]["pixels"])
        positions = (wanted[:, None] - stored.images).abs().flatten(2).sum(2).argmin(1)
        return (Batch(*(column[positions[rows]] for column in stored)) for rows in listed)

    def take_turn(hook, model, client):
        seen.client = client
        result = hook(model, client)
        seen.trained[client.index] = copy.deepcopy(model)
        return result

    def aggregate(hook, *arguments):
        seen.merged.append(hook(*arguments))
        return copy.deepcopy(seen.merged[-1])

    def augment(hook, *arguments):
        draw = next(draws)
        uniform = [torch.tensor(draw[name]) for name in ("coin", "own_share") if name in draw]
        with (
            mock.patch("torch.rand", side_effect=uniform),
            mock.patch("torch.randperm", return_value=torch.tensor(draw["partners"])),
        ):
            return hook(*arguments)

    use_golden_network(patch, recipe, inputs)
    patch.setattr(ClientData, "batches", listed_batches)
    for hook, wrapper in {"survey": take_turn, "client_train": take_turn, "aggregate": aggregate}.items():
        wrap(patch, method, hook, wrapper)
    if "draws" in inputs:
        wrap(patch, method, "augment", augment)
    if "noise" in inputs:
        patch.setattr(torch, "randn_like", lambda like: torch.tensor(next(noise)).view_as(like))
    frame = run_on(inputs["clients"], recipe, case["settings"])
    assert next(draws, None) is next(noise, None) is None
    return seen, frame


def check_run(patch, case, recipe):
    seen, frame = replay(patch, case, recipe)
    expected, final = case["expected"], last_model(frame, frame.index[0])
    history = feddg_bench.report("results", history=True).sort_values("client").groupby("round")
    for wanted, merged, (_, rows) in zip(expected["rounds"], seen.merged, history, strict=True):
        assert_matches(case, merged, wanted.get("model", {}))
        columns = {name: list(rows[name]) for name in SCORES} | {"weights": list(rows.weight)}
        assert_matches(case, columns, {name: wanted[name] for name in wanted.keys() - {"model"}})
    assert_matches(case, final, expected.get("swa_model") or expected["rounds"][-1]["model"])

    assert expected.keys() <= {"rounds", "swa_model", "head_gradient", "priors", "prediction"}
    if "head_gradient" in expected:
        assert_matches(case, seen.client.broadcast["gradient"], expected["head_gradient"])
    for index, prior in enumerate(expected.get("priors", ())):
        assert_matches(case, seen.trained[index].state_dict(), prior)
    if "prediction" in expected:
        model, images = seen.trained[0].eval(), images_of(case["inputs"]["clients"][0]["val"]["pixels"])
        model.load_state_dict(final, strict=False)
        assert_matches(case, model(images), expected["prediction"])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_matches_the_authors(monkeypatch, name):
    check_run(monkeypatch, GOLDEN[name], GOLDEN[name]["recipe"])


@pytest.mark.parametrize(
    ("name", "change"), [("ga_fedprox", "fedprox:mu=0.09"), ("fedsam", "fedsam:rho=0.09")]
)
def test_a_slightly_wrong_recipe_does_not(monkeypatch, name, change):
    recipe = GOLDEN[name]["recipe"].replace(change.partition(":")[0], change)
    with pytest.raises(AssertionError, match="not close"):
        check_run(monkeypatch, GOLDEN[name], recipe)


def test_every_golden_file_is_tested():
    tests = "".join(file.read_text() for file in (ROOT / "tests/methods").glob("test_*.py"))
    assert len(RUNS) == 14
    assert not [
        name for name in GOLDEN.keys() - set(RUNS) if not re.search(rf'(GOLDEN\[|each_case\()"{name}"', tests)
    ]


def official_ga_runs():
    """Each GA run's rounds, each a list of its clients' rows. From the logs in AHHHZ975/FedDG-Extension."""
    runs = defaultdict(lambda: defaultdict(list))
    text = (ROOT / "bench/feddg_bench/reporting/suites/official-runs.csv").read_text()
    for row in csv.DictReader(text.splitlines()):
        if row["recipe"].endswith("+ga"):
            runs[row["recipe"], row["target"]][int(row["round"])].append(row)
    return runs


def share_right(row, model):
    """The logs round accuracies to two decimals, which is enough to tell how many images were right."""
    images = {"photo": 171, "art_painting": 208, "cartoon": 237, "sketch": 398}[row["client"]]
    return round(float(row[f"{model}_accuracy"]) / 100 * images) / images


def test_released_ga_gives_the_weights_of_the_official_logs():
    ga, updates, skipped = GA("released"), 0, []
    for run, rounds in official_ga_runs().items():
        memory = {}
        for r, rows in rounds.items():
            gaps = [share_right(row, "local") - share_right(row, "global") for row in rows]
            notes, logged = [], [float(row["next_weight"]) for row in rows]
            federation = Federation(
                round=r,
                rounds=40,
                domains=3,
                sizes=torch.ones(3, dtype=torch.float64),
                cohort=[0, 1, 2],
                memory=memory,
                gaps={"error": dict(enumerate(gaps))}.get,
                training_loss=None,
                log=notes.append,
            )
            before = ga.weights(federation).tolist()
            ga.observe(federation)
            if notes:  # Every gap is 0. The authors' weights became NaN, and ours stay.
                assert torch.tensor(logged).isnan().all() and ga.weights(federation).tolist() == before
                skipped.append((*run, r))
                break
            assert ga.weights(federation).tolist() == pytest.approx(logged, abs=1e-7), (run, r)
            updates += 1
    assert updates == 468 and skipped == [("fedprox+ga", "sketch", 17)]
