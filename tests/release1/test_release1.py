"""What release 1 stored still opens, whole. `stored/` was written by it, through `study.py`."""

import csv
import io
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import feddg_bench
from feddg_bench.engine.loop import Loop
from feddg_bench.store.checkpoint import Checkpoint
from feddg_bench.store.runs import run_folders
from helpers import train

HERE = Path(__file__).parent
STUDY = runpy.run_path(str(HERE / "study.py"))
WITH_GA = "a7c80777787e4141"


@pytest.fixture(autouse=True)
def study(scratch_folder):
    shutil.copytree(HERE / "stored", ".", dirs_exist_ok=True)
    STUDY["draw_data"]()


def record(store, run=WITH_GA):
    return next(folder.record() for folder in run_folders(Path(store)) if folder.id == run)


def losses(rounds):
    return [n for played in rounds for c in played.clients for n in (c.weight, c.local_loss, c.global_loss)]


def test_its_csv_has_the_same_values(bench):
    def rows(text):
        return sorted(csv.DictReader(io.StringIO(text)), key=lambda row: row["recipe"])

    before = rows(Path("finished.csv").read_text())
    now = rows(bench("report", "--results", "finished", "--format", "csv").raw)
    assert [{column: row[column] for column in before[0]} for row in now] == before


def test_its_finished_runs_are_found_and_take_a_new_stage(monkeypatch):
    before = record("finished")
    play = Loop.play
    monkeypatch.setattr(
        Loop, "play", lambda loop, r: pytest.fail() if loop.task.is_classifier else play(loop, r)
    )
    frame = feddg_bench.run(
        "old,old+root,old+mirror,old+ga+tent", seeds=0, results="finished", **STUDY["OPTIONS"]
    )
    assert list(frame.state) == ["done"] * 4 and record("finished") == before


def test_its_half_finished_run_goes_on_to_the_same_end(monkeypatch):
    played, play = [], Loop.play
    monkeypatch.setattr(
        Loop, "play", lambda loop, r: played.extend([r] * loop.task.is_classifier) or play(loop, r)
    )
    feddg_bench.run("old+ga", seeds=0, results="unfinished", **STUDY["OPTIONS"])
    resumed, unbroken = record("unfinished"), record("finished")
    assert played == [2, 3] and resumed.rounds[:2] == unbroken.rounds[:2]
    # Another CPU rounds otherwise.
    assert losses(resumed.rounds) == pytest.approx(losses(unbroken.rounds), abs=1e-5)
    timeless = {"seconds", "checkpoint_seconds"}
    assert resumed.cost.model_dump(exclude=timeless) == unbroken.cost.model_dump(exclude=timeless)


def test_an_auxiliary_networks_optimiser_is_read_as_its_clients_until_that_is_saved_again():
    (folder,) = Path("unfinished/auxiliary").glob("*/checkpoint")
    checkpoint = Checkpoint(folder, torch.device("cpu"))
    assert "optimizers/main by position/1/exp_avg" in checkpoint.load("client-0")
    checkpoint.save("client-0", {"optimizers/main/bias/exp_avg": torch.ones(3)})
    assert list(checkpoint.load("client-0")) == ["optimizers/main/bias/exp_avg"]


def test_its_plugin_trains_the_same_from_the_start():
    feddg_bench.run("old+ga", seeds=0, results="fresh", **STUDY["OPTIONS"])
    assert losses(record("fresh").rounds) == pytest.approx(losses(record("finished").rounds), abs=1e-5)


def test_its_plan_gives_the_status_and_the_command_that_fills_the_gap(bench):
    assert "stopped 2/4" in bench("status", "--results", "unfinished").out
    printed = bench("report", "--results", "unfinished").out
    for words in ("bench run", "old+ga", "--set rounds=4", "--plugin /tmp/study/old_plugin.py"):
        assert words in printed


def test_its_suite_finds_its_runs(bench):
    printed = bench("report", "--results", "finished", "--suite", "suite.toml").out
    assert "Ours" in printed and "100.00" in printed


def test_its_exported_model_predicts_as_it_was_scored(bench):
    model = feddg_bench.load_model("exported.safetensors", plugins="old_plugin.py")
    files = sorted(Path("data/d").glob("*/*"))
    assert model.predict(files) == [file.parent.name for file in files]
    bench("export", "--results", "finished", "--run", WITH_GA, "--out", "again.safetensors")
    again, images = (
        feddg_bench.load_model("again.safetensors", plugins="old_plugin.py"),
        torch.rand(2, 3, 8, 8),
    )
    assert torch.equal(again(images), model(images))


def test_a_built_in_auxiliary_network_keeps_its_folder():
    train("ccst", "data", {"rounds": 1, "ccst.decoder_rounds": 1, "ccst.decoder_steps": 1})
    assert [folder.name for folder in Path("results/auxiliary").iterdir()] == ["b61d41b8c83108af"]
