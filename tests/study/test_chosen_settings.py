"""Settings that are chosen in one place and used in another: `--search once`, and a row's `like`."""

import shutil
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench import InputError
from feddg_bench.store.plans import SEARCH_SEED
from feddg_bench.store.runs import run_folders
from helpers import flags, report_file

pytestmark = pytest.mark.usefixtures("no_plots")
CELLS = ["--targets=d", "--jobs=1"]
SEARCHED = ["lr", "weight_decay", "head_lr_factor"]


@pytest.fixture(autouse=True)
def rates():
    """A range of rates that beat the useless one of trial 0."""
    Path("rates.toml").write_text("lr = { log = [0.03, 0.3] }")


def specs():
    return [folder.record().spec for folder in run_folders(Path("results/runs"))]


def tune_once(bench, tiny, *words, methods="fedprox"):
    command = ["tune", f"--methods={methods}", "--trials=4", "--search=once", *CELLS, *words]
    return bench(*command, "--space=rates.toml", *flags(tiny, rounds=2, lr=1e-9))


def test_once_searches_on_a_seed_that_is_not_reported_and_repeats_the_winner(bench, tiny):
    assert "7 training(s)" in tune_once(bench, tiny, "--dry-run").out
    printed = tune_once(bench, tiny, methods="fedprox,fedprox+t3a").out
    assert "4 trial(s) for each target on one further seed" in printed and str(SEARCH_SEED) not in printed
    assert sorted(spec.seed for spec in specs()) == [0, 1, 2, *[SEARCH_SEED] * 4]
    trials, runs = feddg_bench.report(trials=True, methods="fedprox"), feddg_bench.report()
    best = trials.loc[trials.validation.idxmax()]
    assert len(trials) == 4 and best.trial > 0 and best.chosen
    assert list(runs.seed) == [0, 1, 2] * 2 and set(runs.state) == {"done"}
    for spec in (spec for spec in specs() if spec.seed != SEARCH_SEED):
        assert all(spec.all_settings()[name] == best[name] for name in [*SEARCHED, "fedprox.mu"])


def test_further_seeds_keep_the_search(bench, tiny):
    tune_once(bench, tiny, "--seeds=0")
    assert "1 more training(s)" in tune_once(bench, tiny, "--seeds=0,5").err
    assert len(specs()) == 6
    assert "One seed (5)" in bench("report", "--seeds=5").out


def test_only_the_repeats_show_a_target_and_keep_their_models(bench, tiny):
    tune_once(bench, tiny, "--seeds=0")
    by_seed = {spec.seed: spec.id for spec in specs()}
    assert "shows no score of its target" in bench("diff", *by_seed.values()).out
    assert "seed 0" in bench("export").out
    assert set(feddg_bench.report(history=True).run) == {by_seed[0]}


def test_a_lost_repeat_has_a_command_that_fills_it(bench, tiny):
    tune_once(bench, tiny, "--seeds=0,1")
    shutil.rmtree(Path("results/runs", next(spec.id for spec in specs() if spec.seed == 1)))
    printed = bench("report").out
    assert "Missing from fedprox: d seed 1" in printed and "--search once" in printed


def test_the_two_kinds_of_search_never_share_a_table(bench, tiny):
    tune_once(bench, tiny, "--seeds=0")
    tune_once(bench, tiny, "--seeds=0", "--search=per-seed")
    assert bench("report").out.count("on each held-out domain") == 2


def test_a_search_needs_trials(tiny):
    with pytest.raises(InputError, match="search is for a study with trials"):
        feddg_bench.run("fedavg", dataset=tiny, search="once")


ABLATION = """
format = 3
{top}
rows = [
    {{ recipe = "fedprox{typed}+ga", title = "Ours" }},
    {{ like = "Ours", recipe = "fedprox", title = "No GA" }},
    {{ like = "Ours", settings = {{ "fedprox.mu" = 0 }}, title = "No pull" }},
    {{ recipe = "fedprox" }},
]
"""


def reproduce(bench, tiny, top, typed="", *words):
    Path("paper.toml").write_text(ABLATION.format(top=top, typed=typed))
    return bench("reproduce", "paper.toml", "--seeds=0,1", *CELLS, *flags(tiny, rounds=2), *words)


@pytest.mark.parametrize(("search", "trainings"), [("per-seed", 2 * 6 + 4), ("once", 2 * 5 + 4)])
def test_a_row_takes_the_settings_chosen_for_the_one_that_it_is_like(bench, tiny, search, trainings):
    printed = reproduce(
        bench, tiny, f'trials = 3\nsearch = "{search}"\nspace = "rates.toml"', "", "--set=lr=1e-9"
    ).out
    assert "missing" not in printed and "No GA has no search of its own" in printed
    by_id, runs = {spec.id: spec.all_settings() for spec in specs()}, feddg_bench.report()
    assert len(by_id) <= trainings and runs.trial.max() > 0
    for _, cell in runs.groupby("seed"):
        ours, no_ga, no_pull = (
            by_id[cell.set_index("recipe").run[recipe]]
            for recipe in ("fedprox+ga", "fedprox [like fedprox+ga]", "fedprox:mu=0.0+ga [like fedprox+ga]")
        )
        assert no_ga == {name: value for name, value in ours.items() if not name.startswith("ga.")}
        assert no_pull == ours | {"fedprox.mu": 0}
    assert "fedprox [like fedprox+ga],fedprox+ga," in report_file("gains.csv").read_text()
    before = Path("reports/runs/paper.tex").read_text()
    bench("report", "--suite=paper.toml", "--out=again")
    assert Path("again/paper.tex").read_text() == before


def test_without_a_search_it_takes_the_typed_settings(bench, tiny):
    assert "missing" not in reproduce(bench, tiny, "", ":mu=0.5:lr=0.02").out
    found = {(spec.weighting.name, spec.method.settings["mu"], spec.settings.lr) for spec in specs()}
    assert found == {("ga", 0.5, 0.02), ("size", 0.5, 0.02), ("ga", 0, 0.02), ("size", 0.1, 0.1)}
    assert "missing" not in bench("report", "--suite=paper.toml").out


def test_parts_are_added_to_both_rows(bench, tiny):
    printed = reproduce(bench, tiny, "trials = 2", "", "--with=am").out
    assert "missing" not in printed and "takes the settings chosen for am+fedprox+ga" in printed


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{ like = "Our" }', "Did you mean 'Ours'"),
        ('{ like = "No GA" }', "row with settings of its own"),
        ('{ like = "Ours", recipe = "single-source" }', "other sources or targets"),
    ],
)
def test_a_row_that_cannot_follow_is_refused(bench, tiny, row, message):
    Path("paper.toml").write_text(ABLATION.format(top="trials = 2", typed="").replace("\n]", f"\n{row}]"))
    assert message in bench("reproduce", "paper.toml", *flags(tiny), expect=2).err
