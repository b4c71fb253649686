"""Every command and flag that a report prints is run as it is printed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import feddg_bench
from helpers import draw_tree, flags, write_plugin
from records import store

pytestmark = pytest.mark.usefixtures("no_plots")
MINE = (
    "@dataclass(frozen=True)\nclass Mine(Method):\n    k: int = 1\n    text: str = 'x'\n"
    "    layers: tuple[int, ...] = ()\n    table: Path | None = None\n"
)
ONE_RUN = ["--targets", "d", "--seeds", "0", "--jobs", "1"]


def printed_commands(text):
    return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  bench ")]


def results(**options):
    return feddg_bench.report(**options).drop(columns="seconds")


def test_the_printed_command_really_fills_the_gap(bench):
    plugin = write_plugin(MINE, "my plugin.py")
    draw_tree(Path("it's data"), {"Boston, MA": 12, "b": 12, "c": 12})
    Path("a:b+c.txt").write_text("1")
    own = {"mine.k": 2, "mine.table": "a:b+c.txt", "mine.text": "a+b:c"}
    arguments = ["--plugin", plugin, *flags("it's data", rounds=1, **own), "--seeds", "0,1", "--jobs", "1"]
    arguments += ["--targets", "Boston, MA,b", "--results", "my runs"]
    bench("run", "--methods", "mine:layers=1,2:lr=0.05+ga+dsbn", *arguments)
    whole = results(results="my runs")
    shutil.rmtree(Path("my runs", whole.run[0]))
    command = printed_commands(bench("report", "--results", "my runs").raw)[-1]
    assert "1 training(s), of which 0 are done" in bench(*command).err
    assert results(results="my runs").equals(whole)

    # Records alone don't say where the plugin is, so no command could run.
    shutil.rmtree(Path("my runs", whole.run[0]))
    shutil.rmtree("my runs/plans")
    for plan in Path("my runs").glob("*/plan.json"):
        plan.unlink()
    report = bench("report", "--results", "my runs")
    assert not printed_commands(report.raw) and "doesn't say where the plugin of mine is" in report.out


def test_a_suites_command_trains_just_the_rows_that_it_lacks(bench, tiny):
    plugin = write_plugin(MINE, "my plugin.py")
    Path("my suite.toml").write_text(
        'format = 1\ntitle = "Mine."\n[[blocks]]\nsettings = { "ga.step" = 0.1 }\n'
        'methods = [{ recipe = "mine:k=3:lr=0.05" }, { recipe = "fedavg" }]\n'
    )
    given = ["--plugin", plugin, *flags(tiny, rounds=1, **{"mine.text": "y"}), *ONE_RUN]
    bench("run", "--methods", "mine:k=3:lr=0.05", *given)
    (command,) = printed_commands(bench("report", "--suite", "my suite.toml").raw)
    assert "4 training(s), of which 1 are done" in bench(*command, "--jobs", "1").err
    assert "missing" not in bench("report", "--suite", "my suite.toml").out


def test_the_demos_hint_runs(bench, monkeypatch):
    plugin = write_plugin(
        "@dataclass(frozen=True)\nclass Mine(Method):\n    name = 'r&d'\n    k: int\n", "my plugin.py"
    )
    given = [
        "--plugin",
        plugin,
        *flags("digits", rounds=1, **{"r&d.k": 2}),
        "--seeds",
        "0",
        "--targets",
        "neon",
    ]
    hint = printed_commands(bench("run", "--methods", "r&d", *given).err)[-1]
    domains = dict.fromkeys(("photo", "art_painting", "cartoon", "sketch"), 6)
    draw_tree(Path("data/PACS"), domains, ("dog", "horse"))
    assert "r&d:k=2" in bench(*hint, "--preset", "demo", "--dry-run").out


def choices(bench, *report):
    """Follow each choice that a refusal offers."""
    offered = re.findall(r"^  (--where .*)", bench(*report, expect=2).err, re.M)
    return [bench(*report, *shlex.split(line)).out for line in offered]


def test_two_versions_of_a_plugin_can_be_chosen_by_their_code(bench, tiny):
    Path("s.toml").write_text('format = 1\ntitle = ""\n[[blocks]]\nmethods = [{ recipe = "mine" }]\n')
    for title in ("First", "Later"):
        plugin = write_plugin(f"class Mine(Method):\n    title = '{title}'\n")
        bench("reproduce", "s.toml", "--plugin", plugin, *flags(tiny, rounds=1), *ONE_RUN)
    chosen = choices(bench, "report", "--suite", "s.toml", "--format", "markdown")
    assert sorted(("First" in out, "Later" in out) for out in chosen) == [(False, True), (True, False)]
    assert not any("missing" in out for out in chosen)
    code = re.search(r"mine \[(\w+)\]", bench("report").out)[1]
    assert list(results(where={"code": code}).recipe) == ["mine", "mine+ga"]
    assert "No stored run has code=zzzz" in bench("report", "--where", "code=zzzz", expect=2).err


@pytest.mark.parametrize("other", [{"lr": 0.5}, {"rounds": 3}, {"preset": "cpu"}, {"freeze": ["a", "b"]}])
@pytest.mark.parametrize("recipe", ["fedsr", "ccst"])
def test_each_offered_protocol_can_be_chosen(bench, recipe, other):
    store("fedsr", "photo", 0, 61)
    store(recipe, "photo", 0, 72, **other)
    chosen = choices(bench, "report", "--suite", "table1")
    assert sorted(("61.00" in out, "72.00" in out) for out in chosen) == [(False, True), (True, False)]
