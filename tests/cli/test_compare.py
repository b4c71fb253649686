"""`bench compare`, on a tiny leaderboard that stands in for the shipped one."""

import re
import shutil
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench.config.layers import preset_settings
from feddg_bench.reporting.suites import files, shipped
from feddg_bench.store import documents
from feddg_bench.store.runs import run_folders
from feddg_bench.study.bundling import write_bundle
from feddg_methods.weightings.ga import GA
from helpers import draw_image, draw_tree, write_plugin

SUITE = """
format = 3
layout = "leaderboard"
datasets = ["tiny"]
backbones = {{ net = "{backbone}" }}
preset = "demo"
settings = {{ rounds = 2, local_steps = 2, batch_size = 8, track_target = false }}
trials = 2
search = "once"
seeds = [3, 4]
baseline = "fedavg"
equal_baseline = "fedavg+uniform"
rows = [{{ recipe = "fedavg" }}, {{ recipe = "fedavg+uniform" }}, {{ recipe = "fedavg+ga" }}]
"""
MINE = "class Mine(Method):\n    def loss(self, *given):\n        return 2 * super().loss(*given)\n"
HERE = "--device=cpu", "--jobs=1"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaderboard")
    draw_tree(folder / "data/tiny", {"a": 18, "b": 27, "c": 36})
    (folder / "leaderboard.toml").write_text(SUITE.format(backbone=preset_settings("demo").backbone))
    return folder


@pytest.fixture(autouse=True)
def leaderboard(home, bench, monkeypatch):
    monkeypatch.setattr(files, "__file__", str(home / "files.py"))
    monkeypatch.setattr(shipped, "BUNDLE", home / "leaderboard.zip")
    monkeypatch.setattr("feddg_bench.reporting.leaderboard.Leaderboard.plots", lambda self: [])
    shutil.copytree(home / "data", "data")
    if not shipped.BUNDLE.exists():
        trained = bench("reproduce", "leaderboard", "--results", home / "runs", "--reports", home, *HERE)
        (home / "printed.txt").write_text(trained.raw)
        write_bundle(home / "runs", "leaderboard", shipped.BUNDLE, brief=True)


def trained_here():
    return {
        folder.record().spec.method.name for folder in run_folders(Path("results/compare")) if folder.claim()
    }


def test_it_is_printed_with_no_data_and_leaves_no_file(bench, home):
    shutil.rmtree("data")
    assert bench("compare").raw == (home / "printed.txt").read_text()
    assert not list(Path().iterdir())
    assert "Add --methods" in bench("compare", "--plugin", write_plugin(MINE), expect=2).err


def test_only_her_rows_are_trained_and_a_bundle_of_them_gives_the_same_table(bench):
    words = "compare", "--plugin", write_plugin(MINE), "--methods=mine,mine+ga,ga", *HERE
    assert " 0 to do" in bench("compare", "--methods=ga", *HERE, "--dry-run").out
    assert not Path("results").exists()
    placed = bench(*words)
    assert "is the same, bit for bit" in placed.err and trained_here() == {"mine"}
    assert re.search(r"^mine \* .* fedavg  ", placed.raw, re.M)
    assert re.search(r"^mine\+ga \* .* fedavg\+uniform  ", placed.raw, re.M)
    assert set(feddg_bench.report("results/compare").seed) == {3, 4}

    bench("bundle", "--results=results/compare", "--suite=leaderboard", "--out=hers.zip")
    bench("report", "--results=hers.zip", "--out=again")
    assert Path("again/leaderboard.tex").read_text() == Path("reports/runs/leaderboard.tex").read_text()


def test_the_leaderboards_own_rows_are_not_built_again(bench, monkeypatch):
    monkeypatch.delattr("feddg_bench.study.building._build")
    assert " 0 to do" in bench("compare", "--methods=ga", *HERE, "--dry-run").out


def test_another_data_set_trains_the_baselines_unless_a_lab_shares_them(bench, monkeypatch):
    draw_tree(Path("data/lab"), {"x": 27, "y": 18, "z": 21})
    first = bench("compare", "--dataset=lab", *HERE)
    assert trained_here() == {"fedavg"} and "agrees" not in first.err and "has none" not in first.err
    bench("bundle", "--results=results/compare", "--suite=leaderboard", "--out=lab.zip")
    monkeypatch.delattr("feddg_bench.engine.run.Run.train")
    assert bench("compare", "--dataset=lab", "--reuse=lab.zip", "--results=other", *HERE).raw == first.raw
    assert bench("report", "--results=lab.zip").raw.startswith(first.raw)


def refusal(bench, *words, expect=2):
    message = bench("compare", "--methods=am", *words, *HERE, expect=expect).err
    assert "bench reproduce leaderboard" in message and not list(Path("results").glob("*/*"))
    return message


def test_other_data_is_refused(bench):
    draw_image(Path("data/tiny/a/cat/0.png"), "another")
    assert "your tiny has 81 images" in refusal(bench)


def test_a_part_that_has_changed_is_refused(bench, monkeypatch):
    plugin = write_plugin("class Uniform(Weighting):\n    def weights(self, f):\n        return f.sizes**0\n")
    assert "uniform here is a plugin" in refusal(bench, "--plugin", plugin)
    with monkeypatch.context() as patch:
        patch.setattr(GA, "search_space", {})
        assert "fedavg+ga has other settings or ranges" in refusal(bench)
    monkeypatch.setattr(GA, "version", 2)
    assert "ga is at version 2, and they are of version 1" in refusal(bench)


@pytest.mark.parametrize(("points", "agrees"), [(0.2, True), (3, False)])
def test_a_machine_that_rounds_otherwise_must_agree_in_the_first_rounds(
    bench, home, monkeypatch, points, agrees
):
    for folder in run_folders(shutil.copytree(home / "runs", Path("theirs"))):
        record = folder.record()
        last = record.last.model_copy(update={"model_sha256": "0", "accuracy": record.last.accuracy + 5})
        rounds = [each.model_copy(update={"source_val": each.source_val + points}) for each in record.rounds]
        documents.write(folder.record_file, record.model_copy(update={"last": last, "rounds": rounds}))
    monkeypatch.setattr(shipped, "BUNDLE", Path("theirs.zip").absolute())
    write_bundle(Path("theirs"), "leaderboard", shipped.BUNDLE)
    if agrees:
        assert "agrees in its first rounds" in bench("compare", "--methods=fedavg", *HERE).err
    else:
        assert "nothing is compared" in refusal(bench, expect=1)
