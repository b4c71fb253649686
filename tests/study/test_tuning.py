"""`bench tune`: equal budgets, choices by validation alone, and no target score of a loser."""

import io
import itertools
import math
import random
import shlex
import shutil
import signal
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import feddg_bench
from feddg_bench import InputError, Search
from feddg_bench.config.spaces import draw, is_at_edge
from feddg_bench.engine.loop import Loop
from feddg_bench.reporting.plots.studies import budget_plots
from feddg_bench.results.loading import load
from feddg_bench.results.trials import expected_best
from feddg_bench.store.runs import RunFolder
from helpers import flags, start, train, write_plugin

QUICK = {"rounds": 2, "local_steps": 3, "batch_size": 8, "track_target": False}
RECIPES = "fedavg,fedprox,fedprox+ga"


def tune(recipes, data, settings=(), **options):
    options = {
        "targets": "d",
        "seeds": 0,
        "jobs": 1,
        "device": "cpu",
        "preset": "demo",
        "trials": 4,
    } | options
    return feddg_bench.tune(
        recipes, dataset=data, settings=QUICK | dict(settings), **{"results": "results"} | options
    )


def trials(store="results"):
    return feddg_bench.report(store, trials=True)


def has_model(run, store="results"):
    return any(Path(store, run).glob("model-*"))


@pytest.fixture(scope="module")
def searched(tiny, tmp_path_factory):
    store = tmp_path_factory.mktemp("searched")
    return store, tune(RECIPES, tiny, seeds="0,1", results=store)


@pytest.fixture
def chosen(searched):
    shutil.copytree(searched[0], "results")
    return searched[1]


def test_each_cell_takes_its_best_validation_and_keeps_only_that_model(chosen):
    listed = trials()
    assert len(listed) == 3 * 2 * 4 and "accuracy" not in listed and chosen.trial.nunique() > 1
    for run in chosen.itertuples():
        rivals = listed[(listed.recipe == run.recipe) & (listed.seed == run.seed)]
        records = [RunFolder(Path("results"), each).record() for each in rivals.run]
        scores = [record.selected.source_val for record in records]
        best = records[scores.index(max(scores))]
        assert (run.run, run.trial, run.accuracy) == (
            best.spec.id,
            scores.index(max(scores)),
            best.selected.accuracy,
        )
        assert (run.lr, run.protocol) == (best.spec.settings.lr, best.spec.protocol)
        assert list(map(has_model, rivals.run)) == list(rivals.chosen)
    assert feddg_bench.report("results").equals(chosen)


def test_rows_share_their_draws_and_seeds_do_not(chosen):
    listed = trials().set_index(["recipe", "seed", "trial"]).sort_index()
    shared = ["lr", "weight_decay", "fedprox.mu"]
    assert listed.loc["fedprox", shared].equals(listed.loc["fedprox+ga", shared])
    assert listed.loc["fedprox"].lr.equals(listed.loc["fedavg"].lr) and listed.loc["fedavg"].lr.nunique() == 7
    assert listed.loc["fedprox+ga"]["ga.step"].between(0.01, 0.2).all()


def test_reports_pair_the_chosen_trials_and_state_the_budget(bench, chosen):
    printed = bench("report", "--results", "results").out
    assert "4 trial(s) for each target and seed, chosen by source validation" in printed
    by_recipe = chosen.groupby("recipe").accuracy.mean()
    assert f"fedprox+ga fedprox {by_recipe['fedprox+ga'] - by_recipe['fedprox']:+.2f}" in printed
    assert "The chosen settings" in printed and "fedprox:" not in printed and "step 0.05" not in printed
    assert set(feddg_bench.report("results", history=True).run) == set(chosen.run)
    assert pd.read_csv(io.StringIO(bench("report", "--results", "results", "--trials").raw)).chosen.sum() == 6
    (plot,) = budget_plots("pacs", load([Path("results")]))
    drawn, own = (
        pd.read_csv(io.StringIO(plot.csv)).query("recipe == 'fedavg'"),
        trials().query("recipe == 'fedavg'"),
    )
    ends = [own.validation.mean(), own.groupby("seed").validation.max().mean()]
    assert list(drawn.expected_best.iloc[[0, -1]]) == pytest.approx(ends)


def test_trial_0_is_the_plain_run_and_more_trials_keep_the_earlier(tiny, chosen, monkeypatch):
    before, played, play = trials().query("recipe == 'fedavg' and seed == 0"), [], Loop.play
    plain = train("fedavg", tiny, QUICK)
    assert plain.run["fedavg"] == before.run.iloc[0]
    assert feddg_bench.report("results").trial.isna().sum() == 1  # Asked for by itself, it has its own row.
    for run in before[~before.chosen].run.iloc[1:]:
        shutil.rmtree(Path("results", run))  # The list of trials is enough.
    monkeypatch.setattr(
        Loop, "play", lambda loop, r: played.append(loop.checkpoint.folder.parent.name) or play(loop, r)
    )
    tune("fedavg", tiny)
    assert not set(played) & set(before.run)
    tune("fedavg", tiny, trials=5)
    assert list(trials().query("trials == 5").run[:4]) == list(before.run)


def test_the_targets_labels_change_no_choice(tiny, chosen):
    shutil.copytree(tiny, "shuffled")
    shuffle = random.Random(0)
    for number, file in enumerate(sorted(Path("shuffled/d").glob("*/*"))):
        file.rename(Path("shuffled/d", shuffle.choice(["cat", "dog", "owl"]), f"moved{number}.png"))
    shuffled = tune("fedprox+ga", "shuffled", seeds="0,1", results="other")
    honest = chosen.query("recipe == 'fedprox+ga'").reset_index()
    assert shuffled[["trial", "model_sha256"]].equals(honest[["trial", "model_sha256"]])
    assert not shuffled.accuracy.equals(honest.accuracy)


def test_a_killed_search_shows_no_score_and_its_printed_command_ends_it(bench, tiny, chosen, no_plots):
    killer = write_plugin(
        "from feddg_bench import Observer\nclass Killer(Observer):\n"
        "    def round_finished(self, run, round, numbers):\n"
        "        if len(list(Path('killed').glob('*/record.json'))) == 2 and Path('armed').exists():\n"
        "            Path('armed').unlink()\n            os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    Path("armed").touch()
    words = ["--methods", "fedprox+ga", "--trials", "4", "--targets", "d", "--seeds", "0", "--plugin", killer]
    process = start("tune", *words, *flags(tiny, **QUICK), "--jobs", "1", "--results", "killed")
    assert process.wait() == -signal.SIGKILL
    printed = bench("report", "--results", "killed", "--partial")
    assert (
        "fedprox+ga missing" in printed.out
        and "2 of 4 trials have ended" in printed.out
        and "UNFINISHED" not in printed.out
    )
    (command,) = [line for line in printed.raw.splitlines() if line.strip().startswith("bench tune")]
    bench(*shlex.split(command)[1:], "--jobs", "1")
    resumed, unbroken = feddg_bench.report("killed"), chosen.query("recipe == 'fedprox+ga' and seed == 0")
    assert [resumed.run[0], resumed.model_sha256[0]] == [*unbroken.run, *unbroken.model_sha256]


PLUGIN = """
from feddg_bench import Search
@dataclass(frozen=True)
class Fragile(Method):
    scale: float = 2.0
    search_space = {"scale": Search.choice(-1.0)}
    def finish(self, model, client):
        model.head.bias.data += torch.tensor(self.scale).log()
class Same(Stage):
    needs_pixels = False
    def predict(self, model, batches):
        return map(model, batches)
"""


def test_a_diverged_trial_loses_and_counts_and_stages_follow_the_winner(bench, tiny, logged):
    plugin = write_plugin(PLUGIN)
    for _ in range(2):
        frame = tune("fragile,fragile+same", tiny, plugins=plugin, trials=3)
    assert list(frame.trial) == [0, 0] and frame.accuracy.nunique() == 1
    assert list(trials().state) == ["done", "diverged", "diverged"] * 2
    assert sum("failed. Diverged" in line for line in logged) == 2
    bench("store", "merge", "results", "--results", "merged")
    assert feddg_bench.report("merged").equals(frame)


def test_a_space_file_overrides_and_given_settings_are_held(tiny):
    Path("space.toml").write_text('weight_decay = "fixed"\n[FedProx]\nMu = { choice = [0.5] }\n')
    tune("fedprox:lr=0.5", tiny, space="space.toml", trials=2, keep_models="selected")
    listed = trials()
    assert list(listed["fedprox.mu"]) == [0.1, 0.5] and not {"lr", "weight_decay"} & set(listed)
    assert all(map(has_model, listed.run))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lrr = { log = [1, 2] }", "at lrr: Unknown setting 'lrr'. Did you mean 'lr'"),
        ("fedprox.nu = { log = [1, 2] }", "at fedprox.nu: Unknown setting of fedprox"),
        ("lr = { log = [2, 1] }", "at lr: the range from 2 to 1 is empty or reversed"),
        ("lr = { log = [0, 1] }", "at lr: both ends"),
        ("lr = { choice = [] }", "at lr: the choice is empty"),
        ("lr = [1, 2]", "at lr: write"),
        ("lr = { log = [1, inf] }", "at lr: log takes two numbers"),
        ("momentum = { linear = [0.5, 1] }", "at momentum: Bad setting momentum=1"),
        ("rounds = { choice = [1, 2] }", "at rounds: it must be the same for every row"),
        ("batch_size = { choice = [4, 8] }", "at batch_size: it must be the same for every row"),
    ],
)
def test_a_bad_space_is_refused_with_its_file_and_key(tiny, line, message):
    Path("space.toml").write_text(line)
    with pytest.raises(InputError, match=f"space.toml: {message}"):
        tune("fedprox", tiny, space="space.toml")
    assert not Path("results").exists()


def test_a_dry_run_counts_the_trials_and_stores_nothing(bench, tiny):
    printed = bench(
        "tune", "--methods", RECIPES, "--trials", 5, "--seeds", "0,1", *flags(tiny), "--dry-run"
    ).out
    assert "120 training(s): 0 done" in printed and "Estimate" in printed and not Path("results").exists()


@pytest.mark.parametrize(
    ("search", "scale"), [(Search.log(1e-5, 0.1), math.log), (Search.linear(0.9, 0.99), float)]
)
def test_draws_are_uniform_on_their_scale(search, scale):
    values = [draw("x", search, trial, 0) for trial in range(2000)]
    low, high = map(scale, search.values)
    assert stats.kstest(list(map(scale, values)), "uniform", (low, high - low)).pvalue > 0.01
    assert fmean(is_at_edge(search, value) for value in values) == pytest.approx(0.1, abs=0.02)
    assert {draw("x", Search.log(8, 11), trial, 0, whole=True) for trial in range(99)} == {8, 9, 10, 11}


@given(st.lists(st.floats(0, 100), min_size=1, max_size=7))
def test_the_expected_best_is_the_mean_over_all_subsets(scores):
    brute = [fmean(map(max, itertools.combinations(scores, k))) for k in range(1, len(scores) + 1)]
    assert expected_best(scores) == pytest.approx(brute)
