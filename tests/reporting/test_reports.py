import shutil
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench.engine.loop import Loop
from feddg_bench.results.frames import RUN_COLUMNS
from feddg_bench.store.records import ClassCounts
from helpers import flags, train
from records import ENVIRONMENT, store, store_row


@pytest.mark.parametrize(
    ("source_val", "reported"), [((70, 80, 75), "62.00"), ((80, 80, 75), "62.00"), ((80, 70, 75), "60.00")]
)
def test_selection_rules(bench, tiny, monkeypatch, source_val, reported):
    scores = iter(source_val)
    # The three rounds' scores, then those of the last model and of the selected one.
    target = (
        ClassCounts(images=[100], predicted=[n], correct=[n]) for n in (60, 62, 90, 90, int(reported[:2]))
    )
    monkeypatch.setattr(Loop, "validate", lambda *_: (next(scores), [None] * 3))
    monkeypatch.setattr("feddg_bench.engine.target.Target.counts", lambda *_: next(target))
    train("fedavg", tiny, results="results/runs")
    fair = bench("report").out
    assert f"fedavg {reported}" in fair and "90.00" not in fair and "oracle" not in fair.lower()
    assert "fedavg 90.00 75.00" in bench("report", "--select", "last").out
    for format in ("text", "latex", "markdown", "csv", "html"):
        printed = bench("report", "--select", "oracle", "--format", format).out
        assert "90.0" in printed and "oracle" in printed.lower()


def test_oracle_takes_the_best_target_round_and_needs_tracking(bench):
    store("fedavg", "photo", 0, (60, 90, 62))
    assert list(feddg_bench.report(select="oracle")[["round", "accuracy"]].iloc[0]) == [1, 90]
    store("fedavg", "photo", 0, 50, track_target=False, results="untracked")
    assert (
        "track_target=true" in bench("report", "--results", "untracked", "--select", "oracle", expect=2).err
    )


def test_a_small_gain_is_no_win(bench):
    store_row("fedavg", [80, 82, 84])
    store_row("fedavg+ga", [81, 81.5, 84.5])
    printed = bench("report").out
    assert "fedavg 82.00 ± 2.00" in printed
    assert "fedavg+ga fedavg +0.33 [-1.56, +2.23] undecided" in printed
    assert "better" not in printed


def test_a_clear_gain_and_the_uniform_control(bench):
    store_row("fedavg", [70, 75, 80])
    store_row("fedavg+uniform", [73.2, 78, 83])
    store_row("fedavg+ga", [73, 78.1, 83.2])
    printed = bench("report").out
    # The gains' SD is 0.1, and t is 6.205 for two comparisons.
    assert "fedavg+ga fedavg +3.10 [+2.74, +3.46] better" in printed
    assert "fedavg+ga fedavg+uniform +0.03" in printed and "fedavg+ga fedavg S +3.10" in printed
    assert "fedavg fedavg+uniform -3.07" in bench("report", "--baseline", "Uniform").out
    assert "Did you mean" in bench("report", "--baseline", "fedavgg", expect=2).err


def test_the_average_has_each_seeds_own_error_and_the_worst_domain_is_shown(bench):
    store_row("fedavg", [[60, 80, 50, 90], [80, 60, 52, 88]])
    assert (
        "70.00 ± 14.14 70.00 ± 14.14 51.00 ± 1.41 89.00 ± 1.41 70.00 ± 0.00 51.00 ± 1.41"
        in bench("report").out
    )


def test_one_seed_has_no_error_bar(bench):
    store_row("fedavg", [80])
    store_row("fedavg+ga", [81])
    printed = bench("report").out
    assert " ± " not in printed and "One seed gives no interval" in printed


def test_partial_means_are_explained_only_where_they_can_occur(bench):
    store_row("fedavg", [80])
    store("fedsr", "photo", 0, 70)
    printed = bench("report").out
    assert "missing" in printed and "(k/n)" not in printed
    store("fedsr", "photo", 1, 70)
    assert "(k/n)" in bench("report").out


def test_a_missing_run_is_shown_and_never_averaged_over(bench):
    store_row("fedavg", [[90, 70, 70, 50]] * 3)
    store_row("fedsr", [[90, 70, 70, 10]])
    for recipe, seed in (("fedavg", 1), ("fedsr", 0)):
        shutil.rmtree(store(recipe, "sketch", seed, 0).path)
    printed = bench("report").out
    assert "50.00 ± 0.00 (2/3) 70.00 ± 0.00 (2/3)" in printed and "76.67" not in printed
    assert "fedsr 90.00 70.00 70.00 missing missing missing" in printed
    assert "bench run --methods fedavg --dataset pacs --preset paper --targets sketch --seeds 1" in printed
    assert list(feddg_bench.report().state).count("missing") == 2
    assert "Avg of 2/4" in bench("report", "--targets", "P,a").out


def test_different_settings_are_never_pooled_and_can_be_filtered(bench):
    store("fedavg", "photo", 0, 60)
    store("fedavg", "photo", 1, 80, lr=0.01)
    store("fedavg", "art", 2, 40, dataset="officehome")
    printed = bench("report").out
    assert printed.count("Accuracy (%)") == 2 and "60.00 ±" not in printed and "70.00" not in printed
    assert "fedavg 60.00" in printed and "fedavg:lr=0.01 80.00" in printed
    assert "with lr=0.01" in bench("report", "--where", "lr=0.01").out
    assert list(feddg_bench.report(where={"lr": "1e-2"}).accuracy) == [80]
    assert list(feddg_bench.report(dataset="Office-Home").accuracy) == [40]
    assert "They have: 0.001, 0.01" in bench("report", "--where", "lr=5", expect=2).err
    assert "Did you mean 'fedavg'" in bench("report", "--methods", "fedav", expect=2).err


def test_rows_sit_under_their_base_and_the_best_is_bold(bench):
    for recipe, score in {"am+ga": 71, "fedavg+ga": 72, "am": 74, "fedavg": 70}.items():
        store(recipe, "photo", 0, score, stages={"tent": score + 10} if "am" not in recipe else {})
    lines = bench("report", "--format", "markdown").raw.splitlines()[4:10]
    assert [line.removesuffix(" | 80.00 |") for line in lines] == [
        *("| FedAvg | 70.00", "| FedAvg + GA | 72.00", "| am | **74.00**", "| am + GA | 71.00"),
        *("| FedAvg + tent | 80.00", "| FedAvg + GA + tent | **82.00**"),
    ]
    assert "fedavg 2.00 MB 3.00 MB 7" in bench("report").out


@pytest.mark.parametrize(
    ("change", "warned"),
    [
        ({}, False),
        ({"versions": {"numpy": "2"}}, False),
        ({"device": "cuda (A100)"}, True),
        ({"threads": 2}, True),
        ({"precision": "bf16"}, True),
        ({"compiled": True}, True),
    ],
)
def test_the_cost_table_warns_of_seconds_from_unlike_setups(bench, no_plots, change, warned):
    store_row("fedavg", [70])
    store_row("fedsr", [71], environment=ENVIRONMENT.model_copy(update=change))
    bench("report", "--out", "out")
    assert ("don't compare their seconds" in Path("out/report.md").read_text()) == warned


def test_rows_at_their_own_rates_share_a_table_and_are_paired(bench, tiny, no_plots):
    given = [*flags(tiny, rounds=1), "--targets", "d", "--seeds", "0,1", "--jobs", "1"]
    printed = bench("run", "--methods", "fedavg:lr=0.03,fedprox:lr=0.01", *given).out
    assert printed.count("Accuracy (%)") == 1 and "lr=" not in printed.partition("Method")[0]
    frame = feddg_bench.report()
    assert list(frame.lr) == [0.03, 0.03, 0.01, 0.01] and frame.protocol.nunique() == 2
    gain = frame.accuracy[2:].mean() - frame.accuracy[:2].mean()
    compared = bench("report", "--baseline", "fedavg:lr=0.03").out
    assert f"fedprox:lr=0.01 fedavg:lr=0.03 {gain:+.2f}" in compared
    assert "of which 2 are done" in bench("run", "--methods", "fedavg", "--set", "lr=0.03", *given).err


def test_a_script_that_groups_by_recipe_and_protocol_never_averages_two_rates():
    store("fedavg", "photo", 0, 60)
    assert list(feddg_bench.report().columns) == list(RUN_COLUMNS)
    store("fedavg", "photo", 0, 80, lr=0.01)
    store("fedavg", "photo", 0, 70, rounds=2)
    for history in (False, True):
        frame = feddg_bench.report(history=history)
        assert list(frame.columns[-2:]) == ["rounds", "lr"] and set(frame.recipe) == {"fedavg"}
        assert list(frame.groupby(["recipe", "protocol"]).lr.nunique()) == [1, 1, 1]


def test_tracking_the_target_splits_no_table_and_counts_no_run_twice(bench):
    store("fedavg", "photo", 0, 60, track_target=False)
    store("fedavg", "photo", 0, 60)
    store("fedavg", "photo", 1, 62, track_target=False)
    result = bench("report")
    assert result.out.count("Accuracy (%)") == 1 and "fedavg 61.00 ± 1.41" in result.out
    assert "track_target" not in result.out and not result.err
    assert "1 run(s) are left out" in bench("report", "--select", "oracle").err


def test_a_gain_says_when_its_sides_ran_in_different_precisions(bench):
    bf16 = ENVIRONMENT.model_copy(update={"precision": "bf16"})
    for recipe in ("fedsr", "fedsr+ga"):
        store(recipe, "photo", 0, 60, environment=bf16)
        store(recipe, "photo", 1, 60)
    assert "different precisions" not in bench("report").out
    store("fedsr+ga", "photo", 1, 61, environment=bf16)
    note = "fedsr + GA over fedsr: the two sides ran in different precisions in 1 of 2 pairs of runs (bf16"
    assert note in bench("report").out and bench("report", "--suite", "table1").out.count(note) == 4


def test_a_subsample_is_captioned_as_one(bench):
    store("fedsr", "photo", 0, 60)
    assert "not the published" not in bench("report").out
    store("fedsr", "photo", 0, 60, images=3331, results="third")
    printed = bench("report", "--results", "third", "--suite", "table1", "--format", "latex").raw
    captions = [line for line in printed.splitlines() if line.startswith("\\caption")]
    assert ["PACS (3,331 images, not the published 9,991)" in line for line in captions] == [True] * 4


def test_repeated_flags_are_followed_or_pointed_out(bench):
    for lr, results in ((0.1, "a"), (0.2, "a"), (0.3, "b")):
        store("fedavg", "photo", 0, 100 * lr, lr=lr, results=results)
    store("fedavg", "photo", 0, 10.0, lr=0.1, results="b")
    both = ["report", "--results", "a", "--results", "b"]
    result = bench(*both, "--where", "lr=0.1", "--where", "LR=0.3")
    assert "=0.1 10.00" in result.out and "=0.3 30.00" in result.out and "20.00" not in result.out
    assert not result.err and list(feddg_bench.report(["a", "b"]).accuracy) == [10, 20, 30]
    assert "--format is given 2 times" in bench(*both, "--format", "csv", "--format=text").err
    assert (
        "--data is given 2 times" in bench("data", "check", "x", "--data", "a", "--data", "b", expect=2).err
    )
    refused = bench("run", "--methods", "x", "--set", "lr=1", "--set", "lr=2", expect=2)
    assert "--set lr=1 has no effect" in refused.err
    store("fedavg", "photo", 0, 11, lr=0.1, results="b")
    assert "with models or scores that disagree" in bench(*both).err


def test_unfinished_runs_are_shown_apart_and_only_when_asked_for(bench, tiny, no_plots):
    given = ["run", "--methods", "fedavg,ga", *flags(tiny), "--targets", "d", "--seeds", "0", "--jobs", "1"]
    paused = bench(*given, "--until-round", "2")
    assert "UNFINISHED" in paused.out and "Accuracy (%)" not in paused.out
    assert paused.err.endswith(
        "2 training(s) are unfinished. Repeat the command without --until-round to go on.\n"
    )
    plain = bench("report").out
    assert "UNFINISHED" not in plain and "fedavg missing" in plain and "--partial" in plain
    assert feddg_bench.report(history=True).empty
    runs, so_far = (feddg_bench.report(partial=True, history=history) for history in (False, True))
    assert set(runs.state) == set(so_far.state) == {"unfinished"} and runs.accuracy.isna().all()
    shown, last = bench("report", "--partial").out, so_far.iloc[-1]
    assert (
        "fedavg missing" in shown
        and f"fedavg+ga d 0 2/3 1 {last.source_val:.2f} {last.target_accuracy:.2f}" in shown
    )

    assert "UNFINISHED" not in bench(*given).out
    whole = feddg_bench.report(history=True).query("round < 2").reset_index(drop=True)
    assert whole.equals(so_far.drop(columns="state"))
