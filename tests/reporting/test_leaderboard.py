"""A leaderboard's ranks and gains, from made-up records whose answers are worked out here."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from records import store, store_row

SUITE = """
format = 3
layout = "leaderboard"
datasets = ["pacs", "office31"]
backbones = { small = "resnet18.tv_in1k", large = "resnet50.tv_in1k" }
baseline = "fedavg"
equal_baseline = "fedavg+uniform"
rows = [
    { recipe = "fedavg" },
    { recipe = "fedavg+uniform" },
    { recipe = "fedsr+uniform" },
    { recipe = "fedsr+ga", over = "fedsr+uniform", title = "R&D" },
    { recipe = "fedavg+t3a" },
]
"""
LEVELS = {"fedavg": 70, "fedavg+uniform": 77, "fedsr+uniform": 78, "fedsr+ga": 78.1, "mine": 73}
BACKBONES = ("resnet18.tv_in1k", "resnet50.tv_in1k")
DOMAINS = {"pacs": slice(0, 4), "office31": slice(4, 7)}


@pytest.fixture
def scores():
    """By recipe, and then by backbone, seed and domain."""
    Path("board.toml").write_text(SUITE)
    noise = np.random.RandomState(0)
    made = {recipe: level + noise.normal(0, 0.4, (2, 3, 7)) for recipe, level in LEVELS.items()}
    for recipe, own in made.items():
        for backbone, by_seed in zip(BACKBONES, own, strict=True):
            for dataset, domains in DOMAINS.items():
                stages = {"t3a": 99} if recipe == "fedavg" else {}
                options = {"backbone": backbone, "sizes": (700, 200, 100), "stages": stages}
                store_row(recipe, by_seed[:, domains].tolist(), dataset, **options)
    return made


def gains(bench, *words):
    printed = bench("report", "--suite=board.toml", "--gains", *words).raw
    return pd.read_csv(io.StringIO(printed)).set_index(["recipe", "over"])


def line_of(printed, start):
    return next(line.split() for line in printed.splitlines() if line.startswith(f"{start} "))


def test_each_row_is_measured_against_the_baseline_with_its_starting_weights(bench, scores):
    assert set(gains(bench).index) == {
        ("fedavg+uniform", "fedavg"),
        ("mine", "fedavg"),
        ("fedavg+t3a", "fedavg"),
        ("fedsr+uniform", "fedavg+uniform"),
        ("fedsr+ga", "fedavg+uniform"),
        ("fedsr+ga", "fedsr+uniform"),
    }
    assert {over for _, over in gains(bench, "--baseline=mine").index} == {"mine", "fedsr+uniform"}


def test_a_domain_under_two_backbones_is_one_domain(bench, scores):
    gain, cells = gains(bench).loc["mine", "fedavg"], (scores["mine"] - scores["fedavg"]).mean(0)
    level = 1 - 0.05 / 6
    assert (gain.low, gain.high) == pytest.approx(
        stats.ttest_1samp(cells.mean(1), 0).confidence_interval(level)
    )
    # Seeds can only widen the interval that seven domains give. Fourteen would narrow it.
    low, high = stats.ttest_1samp(cells.mean(0), 0).confidence_interval(level)
    assert (gain.domain_low + gain.domain_high) / 2 == pytest.approx(cells.mean())
    assert 0.9 < (gain.domain_high - gain.domain_low) / (high - low) < 1.5
    assert "over 7 held-out domain(s)" in bench("report", "--suite=board.toml").out


def test_the_table_has_the_means_and_ranks_and_stages_stand_apart(bench, scores):
    printed = bench("report", "--suite=board.toml").raw
    ranks = stats.rankdata([-own.mean(1) for own in scores.values()], axis=0).mean((1, 2))
    for (recipe, own), rank in zip(scores.items(), ranks, strict=True):
        words = [word for word in line_of(printed, recipe) if word != "*"]
        means = [own[backbone, :, domains].mean() for domains in DOMAINS.values() for backbone in (0, 1)]
        assert words[1:13:3] == [f"{mean:.2f}" for mean in means] and words[13] == f"{rank:.1f}"
    assert line_of(printed, "mine")[1] == "*" and line_of(printed, "fedavg+t3a")[13] == "–"
    assert printed.index("\nmine ") < printed.index("\nfedavg ") < printed.index("\nfedavg+t3a ")


def test_no_filter_of_rows_seeds_or_targets_changes_a_figure(bench, scores):
    whole = gains(bench)
    for words in (["--methods=mine"], ["--seeds=0,1"], ["--targets=sketch,dslr"]):
        part = gains(bench, *words)
        assert part.equals(whole.loc[part.index])
        assert "whatever was filtered" in bench("report", "--suite=board.toml", *words).out


def test_a_row_that_lacks_a_run_is_not_placed(bench, scores):
    shutil.rmtree(store("mine", "sketch", 1, 0, backbone=BACKBONES[0]).path)
    printed = bench("report", "--suite=board.toml")
    assert "no rank and no gain" in printed.out and "Missing from mine: sketch seed 1" in printed.out
    assert "mine" not in gains(bench).index.get_level_values(0)


def test_the_files_agree_with_the_table(bench, scores):
    bench("report", "--suite=board.toml", "--out=out")
    assert r"R\&D" in Path("out/board.tex").read_text()
    drawn, listed = pd.read_csv("out/plots/board.csv").dropna(subset="gain"), pd.read_csv("out/gains.csv")
    both = drawn.merge(listed, on=["recipe", "over", "gain", "low", "high", "verdict", "domain_verdict"])
    assert len(both) == len(drawn) == 5


def test_two_protocols_are_never_mixed(bench, scores):
    store_row("fedavg", [50], "vlcs", rounds=3)
    assert "--where rounds=3" in bench("report", "--suite=board.toml", expect=2).err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('layout = "leaderboard"', "", 'at backbones: it needs layout = "leaderboard"'),
        ('baseline = "fedavg"\n', "", "at baseline: a leaderboard needs one"),
        ('over = "fedsr+uniform"', 'over = "fedsr"', "at rows.3.over: Unknown measured row"),
        ('title = "R&D"', 'block = "B"', "at rows.3.block: a leaderboard has no room"),
        ("format = 3", 'format = 3\nwith = "am"', "at with: a leaderboard has no room"),
        ("format = 3", "format = 3\nseeds = [-1]", "at seeds"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(bench, old, new, message):
    Path("board.toml").write_text(SUITE.replace(old, new, 1))
    assert message in bench("reproduce", "board.toml", expect=2).err
