from pathlib import Path

import pandas as pd
import pytest

import feddg_bench
from feddg_bench.reporting import suites
from helpers import draw_tree, flags
from records import PACS, store, store_row

ONE_RUN = ["--targets", "d", "--seeds", "0", "--jobs", "1"]
LOGS = pd.read_csv(Path(suites.__file__).with_name("official-runs.csv"))


def write_suite(*blocks, top=""):
    Path("s.toml").write_text(
        f'format = 1\ntitle = "Mine."\n{top}\n' + "".join(f"[[blocks]]\n{b}\n" for b in blocks)
    )
    return "s.toml"


def test_suites_beside_the_published_figures(bench):
    for dataset, best in (("pacs", "elcfs"), ("officehome", "harmofl")):
        for suffix, score in (("", 60), ("+ga", 61)):
            store_row(
                f"fedavg{suffix}", [score], dataset, stages={"dsbn": score + 10, "tent": score + 20}, rounds=4
            )
            for index, method in enumerate(("elcfs", "fedsr", "fedasam-swa", "ccst")):
                store_row(method + suffix, [score + index / 10], dataset, rounds=4)
            for method, extra in (("fedavg", -20), (best, -10)):
                store_row(
                    method + suffix,
                    [score + extra],
                    dataset,
                    clients_per_domain=10,
                    clients_per_round=10,
                    rounds=4,
                )
    printed = bench("report", "--suite", "all").out
    assert bench("report").out == printed
    assert (
        "PACS 40.00 50.00 60.00 60.10 60.20 60.30 with GA 41.00 51.00 61.00 61.10 61.20 61.30 OfficeHome"
        " 40.00" in printed
    )
    assert (
        "OfficeHome, 10 clients per domain, 10 a round: Best is harmofl" in printed
        and "missing" not in printed
    )
    assert (
        "Method P A C S Avg P A C R Avg" in printed and "DSBN" + " 70.00" * 10 + " with GA 71.00" in printed
    )
    assert "PACS FedSR Avg 60.10 61.10 +1.00 – 83.70 84.66 +0.96" in printed
    assert "OfficeHome harmofl, 10 clients/domain Avg 50.00 51.00 +1.00 – 64.08 65.04 +0.96" in printed
    assert "91.39‡ 83.28" in printed and "fits only 81.39" in printed
    assert "Published" in printed and "differs from the paper's protocol in: rounds=4 (paper: 40)" in printed


def test_a_suite_shows_what_is_missing_and_refuses_to_guess(bench):
    store_row("fedsr", [70])
    printed = bench("report", "--suite", "table1").out
    assert (
        "PACS missing missing missing 70.00 missing missing" in printed
        and "bench reproduce table1 --dataset pacs" in printed
    )
    store("fedsr", PACS[0], 0, 10, lr=0.5)
    assert "several protocols" in bench("report", "--suite", "table1", expect=2).err
    assert "Table 1" not in bench("report").out


def test_a_suites_command_keeps_the_users_settings_and_drops_a_blocks(bench):
    many = {"clients_per_domain": 10, "clients_per_round": 10, "local_steps": 5}
    store("fedavg", "photo", 0, 70, preset="cpu", lr=0.5, **many)
    command = "bench reproduce table1 --dataset pacs --preset cpu --set lr=0.5 --targets photo --seeds 0"
    assert command in bench("report", "--suite", "table1").out
    # Here the user did choose 5 steps, for both blocks.
    store("fedsr", "photo", 0, 70, preset="cpu", lr=0.5, local_steps=5)
    assert "--set local_steps=5 --set lr=0.5 --targets" in bench("report", "--suite", "table1").out


def test_a_row_on_fewer_seeds_is_never_bold(bench):
    store_row("fedsr", [70, 72])
    store_row("fedsr+ga", [90])
    store_row("fedavg", [60, 62])
    printed = bench("report", "--suite", "table1", "--format", "markdown").out
    assert "**90.00**" not in printed and "90.00" in printed and "**71.00 ± 1.41**" in printed


def test_reproduce_trains_and_lays_out_both_tables(bench, no_plots):
    quick = flags("digits", rounds=2, local_steps=1, **{"ccst.decoder_rounds": 1, "ccst.decoder_steps": 1})
    assert (
        "table1 sets clients_per_domain"
        in bench("reproduce", "table1", "--set", "clients_per_domain=5", expect=2).err
    )
    quick += ["--set", "fedasam-swa.start=0", "--seeds", "0", "--targets", "neon", "--jobs", "1"]
    result = bench("reproduce", "all", *quick)
    assert "No recipe uses" not in result.err and "ran as ccst:decoder_rounds=1" in result.out
    assert "14 training(s)" in result.err and "missing" not in result.out
    assert "Data set FedAvg Best ELCFS† FedSR FedASAM* CCST†" in result.out and "Tent" in result.out
    assert all(Path(f"reports/runs/{name}.tex").exists() for name in ("table1", "table2", "table1-published"))


def test_a_users_suite(bench, tiny, no_plots):
    text = (
        'format = 1\ntitle = "Mine."\nlayout = "Domains"\nweighting = "uniform"\n'
        '[[blocks]]\nmethods = [{recipe = "fedprox:mu=1"}]\n'
    )
    Path("my suite.toml").write_text(text, "utf-8-sig")
    printed = bench("reproduce", "my suite.toml", *flags(tiny), "--seeds", "0", "--jobs", "1").out
    assert "with uniform" in printed and "missing" not in printed and "Published" not in printed
    Path("my suite.toml").write_text(text.replace("recipe", "recipes"))
    assert "blocks.0.methods.0.recipe" in bench("reproduce", "my suite.toml", expect=2).err


def test_a_suite_finds_the_runs_that_it_has_trained(bench, tiny, no_plots):
    blocks = {
        "step": '{ "ga.step" = 0.1, clients_per_round = 3, backbone = "Small-CNN" }',
        "usual": "{}",
        "rate": '{ LR = "5e-2" }',
        "mixed": "{ domain_mix = 0.5 }",
    }
    suite = write_suite(
        *(f'heading = "{h}"\nsettings = {s}\nmethods = [{{ recipe = "fedavg" }}]' for h, s in blocks.items())
    )
    trained = bench("reproduce", suite, *flags(tiny, rounds=2), *ONE_RUN)
    assert "7 training(s)" in trained.err
    runs = feddg_bench.report().set_index(["recipe", "lr", "domain_mix"]).accuracy
    for printed in (trained.out, bench("report", "--suite", suite).out):
        assert "missing" not in printed and "step: fedavg+ga ran as fedavg+ga:step=0.1." in printed
        assert "usual: fedavg" not in printed and "local_steps=2, lr=0.05" in printed.partition("rate: ")[2]
        assert (
            f"(mixed) {runs['fedavg', 0.1, 0.5]:.2f}" in printed
            and "mixed: Preset demo (a toy protocol) with batch_size=8, domain_mix=0.5" in printed
        )


def test_a_backbone_matches_without_its_tag(bench):
    store("fedavg", "photo", 0, 61)
    store("fedavg", "photo", 0, 72, backbone="resnet50.tv_in1k")
    suite = write_suite('settings = { backbone = "resnet18" }\nmethods = [{ recipe = "fedavg" }]')
    assert "FedAvg 61.00 with GA" in bench("report", "--suite", suite).out


def test_keys_in_any_case_count_and_no_weighting_means_no_twin(bench, no_plots):
    block = "presets.Demo = { rounds = 1 }\n"
    block += 'methods = [{ recipe = "fedprox", on.Digits = { recipe = "fedprox:mu=0.5" } }]'
    suite = write_suite(block, top='weighting = "None"')
    result = bench("reproduce", suite, "--set", "local_steps=1", "--targets", "neon", "--seeds", "0")
    assert (
        "1 training(s)" in result.err
        and "with " not in result.out.partition("Method")[2].partition("digits:")[0]
    )
    assert "digits: fedprox is FedProx (mu=0.5)" in result.out and "rounds=1" in result.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "presets.dem = { rounds = 1 }",
            "s.toml: at blocks.0.presets: Unknown preset 'dem'. Did you mean 'demo'",
        ),
        ("presets.cpu = { round = 1 }", "s.toml: at blocks.0.presets.cpu: Unknown setting 'round'"),
        ("presets = { cpu = {}, CPU = {} }", "spellings of one name"),
        ("settings = { rounds = 0 }", "s.toml: at blocks.0.settings: Bad setting rounds=0"),
        (
            '[[blocks.methods]]\nrecipe = "am"\non.digit = { recipe = "rsc" }',
            "on.digit: Unknown data set 'digit'",
        ),
    ],
)
def test_a_key_that_names_nothing_is_refused(bench, line, message):
    suite = write_suite(f'{line}\n[[blocks.methods]]\nrecipe = "fedavg"')
    assert message in bench("reproduce", suite, expect=2).err


@pytest.mark.parametrize(
    "top", ['source = "x"', 'weighting = "size"', 'weighting = "none"\npublished_table = 1']
)
def test_a_suites_own_keys_are_never_ignored(bench, top):
    assert (
        "s.toml: " in bench("reproduce", write_suite('methods = [{ recipe = "am" }]', top=top), expect=2).err
    )


def test_a_suites_runs_are_counted_before_any_is_planned(bench, monkeypatch):
    monkeypatch.setattr("feddg_bench.study.plan.RowBuilder", None)
    assert "That is 22,400 trainings" in bench("reproduce", "all", "--seeds", "0-399", expect=2).err


def test_the_baselines_stand_beside_the_official_runs(bench):
    for method, schedule in (
        ("fedavg", "step"),
        ("fedprox", "constant"),
        ("scaffold:variant=released", "constant"),
    ):
        store_row(method, [80], lr_schedule=schedule)
        store_row(f"{method}+ga:variant=released", [81], lr_schedule=schedule)
    store_row("fedprox", [10])
    sizes = LOGS.client.map({"photo": 1499, "art_painting": 1840, "cartoon": 2107, "sketch": 3531})
    rounds = (
        LOGS.assign(val=LOGS.global_accuracy * sizes)
        .query("round < 40")
        .groupby(["recipe", "target", "round"])
    )
    rounds = rounds.agg(val=("val", "sum"), score=("target_accuracy", "first"))
    theirs = rounds.round(6).sort_values(["val", "round"]).groupby(["recipe", "target"]).score.last()

    printed = bench("report", "--suite", "baselines").out
    assert printed == bench("report").out and "Official" not in bench("report", "--suite", "all").out
    for recipe in LOGS.recipe.unique():
        figures = [*theirs[recipe][list(PACS)], theirs[recipe].mean()]
        ours = "81.00 " if "+" in recipe else "80.00 "
        assert ours * 5 + " ".join(f"{figure:.2f}" for figure in figures) in printed.replace("‡", "")
    assert all(
        words in printed for words in ("single unseeded", "went to NaN", "AHHHZ975", "in: no setting.")
    )
    assert "19.65‡" in bench("report", "--suite", "baselines", "--select", "last").out


def test_an_unfinished_run_stands_beside_the_official_range(bench):
    data = draw_tree(Path("PACS"), dict.fromkeys(PACS, 12), ("dog", "horse"))
    given = ["--targets", "S", "--seeds", "1", "--jobs", "1", "--until-round", "1"]
    bench("run", "--methods", "ga:variant=released", *flags(data), *given)
    printed = bench("report", "--suite", "baselines", "--partial", "--out", "out").out
    ours = feddg_bench.report(partial=True, history=True).set_index("client")
    assert f"photo {ours.local_accuracy['photo']:.1f} (97.7 to 99.4)" in printed
    assert f"the target {ours.target_accuracy.iloc[0]:.1f} (39.5 to 68.3)" in printed
    assert "small-cnn (paper: resnet18.tv_in1k)" in Path("out/tables/baselines-unfinished.csv").read_text()
    curves = pd.read_csv("out/plots/baselines-curves-fedavg.csv").query("measure == 'target_accuracy'")
    logged = LOGS.query("recipe == 'fedavg+ga' and target == 'sketch' and round == 0").target_accuracy.iloc[0]
    assert list(curves.accuracy) == pytest.approx([ours.target_accuracy.iloc[0], logged])
    assert (
        list(curves.state) == ["unfinished", "done"]
        and "UNFINISHED" not in bench("report", "--suite", "baselines").out
    )


def test_a_file_of_format_1_gives_the_table_of_its_twin_in_todays_format(bench):
    for recipe, score in (("fedavg", 60), ("fedavg+ga", 61), ("fedsr", 63), ("fedsr+ga", 62)):
        store_row(recipe, [score, score + 2], clients_per_domain=2)
    methods = 'methods = [{ recipe = "fedavg" }, { recipe = "fedsr", title = "SR" }]'
    old = write_suite(
        f'heading = "Two"\nsettings = {{ clients_per_domain = 2 }}\n{methods}', top='layout = "averages"'
    )
    printed = bench("report", "--suite", old, "--format=markdown").out
    Path(old).write_text(
        'format = 3\ntitle = "Mine."\nlayout = "methods"\nweighting = "ga"\n'
        "settings = { clients_per_domain = 2 }\n"
        'rows = [{ recipe = "fedavg", block = "Two" }, { recipe = "fedsr", title = "SR", block = "Two" }]'
    )
    assert bench("report", "--suite", old, "--format=markdown").out == printed
    assert (
        "| PACS | 61.00 ± 1.41 | **64.00 ± 1.41** | | with GA | **62.00 ± 1.41** | 63.00 ± 1.41 |" in printed
    )
