"""Verdicts as users meet them: in tables, plots and CSV, under filters, and within a study."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import feddg_bench
from feddg_bench.results.statistics import over_domains
from helpers import flags, report_file
from records import store_row

COLUMNS = "dataset,recipe,over,gain,low,high,verdict,domain_low,domain_high,domain_verdict"


def gains(bench, *words):
    printed = bench("report", "--gains", *words).raw
    return pd.read_csv(io.StringIO(printed)).set_index(["dataset", "recipe", "over"])


def store_gain(recipe, by_domain, seeds=4, dataset="pacs", noise=0.3, **options):
    """Store a row that gains this much over 60, and return its table of gains."""
    table = np.array(by_domain) + np.random.default_rng(len(recipe + dataset)).normal(0, noise, (seeds, 4))
    store_row(recipe, (60 + table).tolist(), dataset, **options)
    return table


@pytest.fixture
def stored():
    store_row("fedavg", [60] * 4)
    return {
        "fedavg+ga": store_gain("fedavg+ga", [3, 3.2, 2.9, 3.1]),
        "fedsr": store_gain("fedsr", [12, 0.1, -0.2, 0.3]),
        "am": store_gain("am", [0.1, 0, 0.2, 0.1], noise=0.05),
        "rsc": store_gain("rsc", [-3, -3, -3, -3]),
    }


def test_the_csv_has_both_answers_corrected_for_the_family(stored, bench):
    assert bench("report", "--gains", "--format=csv").raw.splitlines()[0] == COLUMNS
    found = gains(bench, "--baseline=fedavg").droplevel(["dataset", "over"])
    assert found[["verdict", "domain_verdict"]].agg(" ".join, axis=1).to_dict() == {
        "fedavg+ga": "better better",
        "fedsr": "better undecided",
        "am": "equivalent equivalent",
        "rsc": "worse worse",
    }
    for recipe, table in stored.items():
        expected = stats.ttest_1samp(table.mean(1), 0).confidence_interval(1 - 0.05 / 4)
        assert tuple(found.loc[recipe, ["low", "high"]]) == pytest.approx(tuple(expected))
    frame = feddg_bench.report(gains=True, baseline="fedavg", margin=5)
    assert set(frame.verdict) == {"equivalent"} and ",".join(frame.columns) == COLUMNS


@pytest.mark.parametrize(
    "filters",
    [
        "--methods=fedavg,fedsr",
        "--seeds=0,2",
        "--targets=P",
        "--seeds=1 --targets=A,C --methods=fedsr,fedavg",
    ],
)
def test_no_filter_changes_a_gain(stored, bench, filters):
    whole, part = (gains(bench, "--baseline=fedavg", *words) for words in ([], filters.split()))
    assert ("pacs", "fedsr", "fedavg") in part.index
    pd.testing.assert_frame_equal(part, whole.loc[part.index])
    is_said = "also those that are not shown" in bench("report", "--baseline=fedavg", *filters.split()).out
    assert is_said == (filters != "--methods=fedavg,fedsr")


@pytest.mark.parametrize("layout", ["domains", "averages"])
def test_a_suite_of_some_rows_has_the_same_verdicts_in_its_table_and_plot(stored, bench, layout):
    Path("paper.toml").write_text(
        f'format = 3\nlayout = "{layout}"\nbaseline = "fedavg"\n'
        'rows = [{recipe = "fedavg"}, {recipe = "fedsr"}]\n'
    )
    wanted = gains(bench, "--baseline=fedavg").loc["pacs", "fedsr", "fedavg"]
    bench("report", "--suite=paper.toml", "--out=out")
    latex = Path("out/paper.tex").read_text()
    assert f"{wanted.low:+.2f}, {wanted.high:+.2f}{{]}} & better / undecided" in latex
    drawn = pd.read_csv("out/plots/paper-pacs-gains.csv").iloc[0]
    assert drawn[wanted.index].to_dict() == wanted.to_dict()


def test_a_suites_margin_and_baseline_give_way_to_the_flags(stored, bench):
    rows = 'rows = [{recipe = "fedavg"}, {recipe = "rsc", title = "Theirs"}]'
    Path("paper.toml").write_text(f'format = 3\nmargin = 4\nbaseline = "fedavg"\n{rows}\n')
    assert "equivalent / equivalent" in bench("report", "--suite=paper.toml").out
    printed = bench("report", "--suite=paper.toml", "--margin=1", "--baseline=Theirs").out
    assert "better / better" in printed and "Gain: over Theirs" in printed


def test_a_gain_says_when_one_domain_carries_it(stored, bench):
    rest = stored["fedsr"][:, 1:].mean()
    printed = bench("report", "--baseline=fedavg").out
    assert f"One domain, photo, carries a gain. Without it, that is {rest:+.2f} for fedsr." in printed
    assert (
        f"{rest:+.2f} to {np.delete(stored['fedsr'], stored['fedsr'].mean(0).argmin(), 1).mean():+.2f}"
        in printed
    )


def test_no_credit_without_the_control(stored, bench):
    note = "what GA adds can't be told apart from what uniform weights would. Add fedavg+uniform."
    assert note in bench("report").out and note in bench("report", "--gains").err
    store_gain("fedavg+uniform", [3, 3, 3, 3])
    for filters in ([], ["--methods=fedavg,fedavg+ga"], ["--baseline=fedavg"]):
        assert "told apart" not in bench("report", *filters).out


def test_a_new_domain_pools_the_data_sets(stored, bench):
    store_row("fedavg", [60] * 3, "officehome")
    other = store_gain("fedavg+ga", [1, 2, 0, 5], seeds=3, dataset="officehome")
    expected = over_domains(np.hstack([stored["fedavg+ga"][:3], other])).interval()
    found = gains(bench)
    assert found[["domain_low", "domain_high"]].to_numpy() == pytest.approx(np.array([expected, expected]))
    pd.testing.assert_frame_equal(gains(bench, "--dataset=pacs"), found.loc[["pacs"]])
    assert "those of OfficeHome, PACS are pooled" in bench("report").out


def test_another_protocol_is_not_pooled(stored, bench):
    alone = gains(bench)
    store_row("fedavg", [60] * 4, "officehome", rounds=7)
    store_gain("fedavg+ga", [1, 2, 0, 5], dataset="officehome", rounds=7)
    pd.testing.assert_frame_equal(gains(bench).loc[["pacs"]], alone)


@pytest.mark.parametrize(("seeds", "is_given"), [(2, False), (3, True)])
def test_advice_on_seeds_needs_three(bench, seeds, is_given):
    store_row("fedavg", [60] * seeds)
    store_gain("fedavg+ga", [0, 0, 0, 0], seeds, noise=2)
    assert ("The margin of 1 needs" in bench("report").out) == is_given


def test_the_study_fixes_the_family(bench, tiny, no_plots):
    def run(methods, *words):
        cells = ["--targets=d", "--seeds=0", "--jobs=1", *flags(tiny, rounds=1)]
        return bench("run", f"--methods={methods}", "--baseline=fedavg", *words, *cells).out

    assert "corrected" not in run("fedavg,fedprox")
    assert "corrected" not in run("fedavg,am")
    assert "corrected" not in bench("report", "--baseline=fedavg").out
    assert "the study's 3 comparisons" in run("fedavg,am,fedprox,fedsam", "--margin=2")
    assert set(pd.read_csv(report_file("gains.csv")).over) == {"fedavg"}
    # A smaller command can't shed the comparisons of a study that has been looked at.
    assert "the study's 3 comparisons" in run("fedavg,fedprox")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--baseline=fedsr", "must be one of the study's rows"),
        ("--margin=0", "above 0"),
        ("--margin=nan", "above 0"),
    ],
)
def test_a_bad_baseline_or_margin_is_refused_before_training(bench, tiny, flag, message):
    assert message in bench("run", "--methods=fedavg,am", flag, *flags(tiny), expect=2).err
    assert not Path("results").exists()
