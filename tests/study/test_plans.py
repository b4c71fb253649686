"""A store remembers what each run was asked for, and each study keeps its own report."""

import html
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import feddg_bench
from feddg_bench.store.runs import RunFolder
from helpers import flags, plan_of, report_file, write_plugin
from records import store_row

ONE_CELL = ["--targets=d", "--seeds=0", "--jobs=1"]
WATCHING = """
from feddg_bench import Observer
class Watching(Observer):
    def round_finished(self, run, round, numbers):
        with open("seen.txt", "a") as file:
            print(*numbers, file=file)
"""

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def tune(bench, tiny):
    def call(*more, methods="fedavg"):
        return bench("tune", "--methods", methods, "--trials=4", *flags(tiny), *ONE_CELL, *more)

    return call


def trials():
    return feddg_bench.report(trials=True)


def gap_commands(printed):
    return [shlex.split(line)[1:] for line in printed.splitlines() if line.startswith("  bench ")]


def test_where_chooses_among_the_chosen_trials(bench, tune):
    tune("--seeds=1-3")
    every = feddg_bench.report()
    assert every.lr.nunique() > 1
    for rate in set(every.lr):
        assert list(feddg_bench.report(where={"lr": rate}).run) == list(every.run[every.lr == rate])
    loser = min(set(trials().lr) - set(every.lr))
    assert f"No chosen trial has lr={loser}" in bench("report", f"--where=lr={loser}", expect=2).err


def test_the_command_for_a_gap_is_that_of_its_own_search(bench, tune):
    tune("--val-domains=c", "--select=val-domain")
    whole = feddg_bench.report(select="val-domain")
    shutil.rmtree(Path("results/runs", whole.run[0]))
    (command,) = gap_commands(bench("report", "--select=val-domain").raw)
    assert "4 training(s), of which 3 are done" in bench(*command, "--jobs=1").err
    again = feddg_bench.report(select="val-domain")
    assert again.drop(columns="seconds").equals(whole.drop(columns="seconds"))


def test_a_damaged_plan_is_found_and_never_shows_its_losers(bench, tune):
    tune()
    whole = feddg_bench.report()
    (plan,) = Path("results/runs/plans").iterdir()
    plan.write_bytes(plan.read_bytes()[:200])
    assert str(plan) in bench("store", "verify", expect=1).out
    assert str(plan) in bench("report", expect=2).err
    tune()
    assert feddg_bench.report().equals(whole) and "no problem" in bench("store", "verify").out


def test_no_diff_observer_or_export_shows_a_losers_target(bench, tune):
    tune("--plugin", write_plugin(WATCHING), "--keep-models=all")
    seen = Path("seen.txt").read_text()
    assert "source_val" in seen and "target" not in seen
    (winner,), (first, second, _) = (trials().run[trials().chosen == side] for side in (True, False))
    between_losers = bench("diff", first, second)
    assert "target accuracy – –" in between_losers.out and "Recall" in between_losers.out
    assert not re.search(r"^d +(cat|dog|owl)", between_losers.raw, re.M)
    assert len(re.findall(r"^ +\d .* – +–$", between_losers.raw, re.M)) == 3
    score = RunFolder(Path("results/runs"), winner).record().selected.accuracy
    assert f"target accuracy {score:.2f} –" in bench("diff", winner, first).out
    assert "no chosen trial" in bench("export", "--run", first, expect=2).err
    assert f"{score:.2f}%" in bench("export").out


def test_a_stage_runs_after_its_training_has_lost_a_search(bench, tiny, tune):
    Path("space.toml").write_text("lr = { choice = [0.1] }")
    tune("--space=space.toml", "--set=lr=1e-9")
    plain = trials().iloc[0]
    assert not plain.chosen and not list(Path("results/runs", plain.run).glob("model-*"))
    command = ["run", "--methods=fedavg+tent", *flags(tiny, lr=1e-9), *ONE_CELL]
    assert bench(*command).out == bench(*command, "--results=afresh").out


def test_a_stage_never_competes_with_rows_that_saw_no_target(bench):
    store_row("fedavg", [70], stages={"t3a": 90})
    store_row("fedsr", [80])
    Path("s.toml").write_text(
        'format = 2\nrows = [{recipe = "fedavg"}, {recipe = "fedsr"}, {recipe = "t3a"}]'
    )
    for suite in ([], ["--suite=s.toml"]):
        printed = bench("report", "--format=markdown", *suite).out
        assert "**80.00**" in printed and "90.00" in printed and "**90.00**" not in printed


def test_each_study_keeps_its_own_report(bench, tiny):
    for name, recipe in (("one", "fedavg"), ("two", "fedsr")):
        Path(f"{name}.toml").write_text(f'format = 3\nrows = [{{ recipe = "{recipe}" }}]')
        bench("reproduce", f"{name}.toml", *flags(tiny), *ONE_CELL)
    found = {
        file.parent.name[:8]: list(pd.read_csv(file).recipe) for file in Path("reports").rglob("runs.csv")
    }
    assert found == {"tiny-one": ["fedavg"], "tiny-two": ["fedsr"]}
    assert {file.name for file in Path("reports/runs").glob("*.tex")} >= {"one.tex", "two.tex"}


def test_a_rows_command_from_the_page_leaves_the_page_alone(bench, tiny):
    shutil.copytree(tiny, "tiny")
    bench("run", "--methods=fedavg,fedsr", *flags("tiny"), *ONE_CELL)
    page = report_file("report.html")
    before = page.read_text()
    command = html.unescape(re.search(r"bench (run --methods fedsr [^<\n]*)", before)[1])
    assert "1 training(s), of which 1 are done" in bench(*shlex.split(command)).err
    assert page.read_text() == before and report_file("report.html") != page


def test_a_tuned_suite_has_one_space_for_all_of_its_rows(bench, tiny):
    Path("space.toml").write_text("[ga]\nstep = { choice = [0.2] }")
    Path("s.toml").write_text(
        'format = 2\ntrials = 2\nspace = "space.toml"\n'
        'rows = [{ recipe = "fedavg", settings = { freeze_bn = false } }, { recipe = "fedavg+ga" }]'
    )
    assert "missing" not in bench("reproduce", "s.toml", *flags(tiny), *ONE_CELL).out
    assert list(trials()["ga.step"].dropna()) == [0.05, 0.2]
    shutil.rmtree(Path("results/runs", feddg_bench.report(methods="fedavg").run[0]))
    (command,) = gap_commands(bench("report").raw)
    assert "no recipe has ga" in bench(*command, "--jobs=1").err
    assert set(feddg_bench.report().state) == {"done"}


def test_a_grid_lists_its_data_once(tiny, monkeypatch):
    from feddg_bench.study import datasets

    calls, real = [], datasets.list_images
    monkeypatch.setattr(datasets, "list_images", lambda *given: calls.append(given) or real(*given))
    planned = plan_of("fedavg", tiny, vary={"lr": [n / 100 for n in range(1, 21)]})
    assert (len(planned.jobs), len(calls)) == (20, 1)


def test_a_stage_is_listed_with_no_search_space(bench):
    methods, _, stages = bench("list").raw.partition("\nStages\n")
    assert "Search space" in methods and "Search space" not in stages


def test_repeated_lists_add_up(bench, tiny):
    lists = ["--methods=fedavg", "--methods=fedsr", "--targets=c", "--targets=d", "--seeds=0", "--seeds=1,2"]
    printed = bench("run", *lists, *flags(tiny), "--vary=lr=0.1", "--vary=lr=0.2", "--dry-run")
    assert "24 training(s)" in printed.out + printed.err and "Only" not in printed.err
    store_row("fedavg", [60, 70, 80])
    store_row("fedsr", [60, 70, 80])
    lists = [word.replace("=c", "=P").replace("=d", "=S") for word in lists[:-1]]
    assert len(bench("report", "--format=csv", *lists, "--seeds=2").raw.splitlines()) == 1 + 2 * 2 * 2
