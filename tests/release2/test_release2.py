"""What release 2 stored still opens, whole, and what it computed is still computed.

It wrote `stored/` through `study.py`, and `digests.json` through `digests.py`.
"""

import csv
import io
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import feddg_bench
from feddg_bench.engine.loop import Loop
from feddg_bench.models.features import FeatureCache
from feddg_bench.store.runs import run_folders

HERE = Path(__file__).parent
STUDY, DIGESTS = (runpy.run_path(str(HERE / name)) for name in ("study.py", "digests.py"))
SAVED = json.loads(DIGESTS["FILE"].read_text())
MENDED = ("dsu", "fedadg", "fedbn", "mixstyle", "stablefdg")
"""The parts whose results have changed on purpose."""


@pytest.fixture
def study(scratch_folder):
    shutil.copytree(HERE / "stored", ".", dirs_exist_ok=True)
    STUDY["draw_data"]()


@pytest.fixture
def played(monkeypatch):
    """The numbers of the rounds that are trained, rehearsals on made-up features aside."""
    rounds, play = [], Loop.play

    def watched(loop, r):
        if loop.checkpoint.folder.is_relative_to(Path.cwd()):
            rounds.append(r)
        return play(loop, r)

    monkeypatch.setattr(Loop, "play", watched)
    return rounds


def with_ga(store):
    records = (folder.record() for folder in run_folders(Path(store)))
    return next(record for record in records if record and record.spec.weighting.name == "ga")


@pytest.mark.parametrize("name", sorted(SAVED["parts"].keys() - set(MENDED)))
def test_a_part_gives_what_it_gave(name, tmp_path):
    before, now = SAVED["parts"][name], DIGESTS["outcomes"](name, tmp_path)
    if DIGESTS["arithmetic"]() != SAVED["arithmetic"]:
        # Another CPU or torch rounds otherwise, so only a loss can stand for the models.
        rounded = {"selected": None, "last": None, "accuracy": None}
        now = {case: found | rounded for case, found in now.items()}
        before = {
            case: found | rounded | {"first_loss": pytest.approx(found["first_loss"], rel=1e-3)}
            for case, found in before.items()
        }
    assert now == before


@pytest.mark.parametrize(
    ("name", "flag"), [("runs", "--format=csv"), ("trials", "--trials"), ("history", "--history")]
)
def test_its_csv_has_the_same_values(study, bench, name, flag):
    before = list(csv.DictReader(io.StringIO(Path(f"{name}.csv").read_text())))
    now = csv.DictReader(io.StringIO(bench("report", "--results=finished", flag).raw))
    assert before and [{column: row[column] for column in before[0]} for row in now] == before


def test_its_search_and_its_plain_run_are_found(study, bench, played, no_plots):
    # The upgrade step for a search whose default range has changed.
    Path("old.toml").write_text("lr = { log = [1e-4, 1e-2] }")
    Path("paper.toml").write_text('space = "old.toml"\n' + Path("paper.toml").read_text())
    printed = bench(*STUDY["TUNED"]).out
    bench(*STUDY["PLAIN"], "--results=finished")
    assert not played and "Ours" in printed and "missing" not in printed
    assert "found no problem" in bench("store", "verify", "--results=finished").out


def test_its_half_finished_run_goes_on_from_its_features(study, bench, played, no_plots, monkeypatch):
    monkeypatch.setattr(FeatureCache, "_features_of", lambda *_: pytest.fail("They were computed again."))
    bench(*STUDY["PLAIN"], "--results=unfinished")
    resumed, unbroken = with_ga("unfinished"), with_ga("finished")
    assert played == [2, 3] and resumed.rounds[:2] == unbroken.rounds[:2]
    ours, theirs = ([c.global_loss for c in each.rounds[-1].clients] for each in (resumed, unbroken))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert (resumed.cost.up, resumed.cost.down) == (unbroken.cost.up, unbroken.cost.down)


def test_its_exported_model_predicts_as_it_was_scored(study, bench):
    model = feddg_bench.load_model("exported.safetensors", plugins="second_plugin.py")
    files = sorted(Path("data/d").glob("*/*"))
    right = [guess == file.parent.name for guess, file in zip(model.predict(files), files, strict=True)]
    assert 100 * sum(right) / len(right) == with_ga("finished").selected.accuracy
    bench(*STUDY["EXPORT"])
    again = feddg_bench.load_model("exported.safetensors", plugins="second_plugin.py")
    images = torch.rand(2, 3, 8, 8)
    assert torch.equal(again(images), model(images))


def test_commands_are_repeated_over_its_files(study, bench):
    for name in ("REPORT", "CHECK"):
        bench(*STUDY[name])
    assert Path("written/plots/data-94d4ed-ga-1.png").exists()


def test_the_upgrade_steps_find_its_run_on_data_with_a_copy(study, bench, played, no_plots):
    bench(*STUDY["WITH_A_COPY"], "--set=precision=auto", "--set=copies=score")
    assert not played
    bench(*STUDY["WITH_A_COPY"], "--set=precision=auto")
    assert played


@pytest.mark.parametrize("recipe", ["fedasam-swa:start=0.25", "swa:start=0.25+fedasam"])
def test_fedasam_with_swa_is_a_stack_that_finds_its_runs(study, bench, played, no_plots, recipe):
    printed = bench("run", f"--methods={recipe}", *STUDY["SWA"][1:], "--results=swa-finished").out
    assert not played and "fedasam+swa:start=0.25" in printed


def test_its_half_averaged_model_goes_on(study, bench, played, no_plots):
    bench("run", *STUDY["SWA"], "--results=swa-unfinished")
    assert played == [3]
    bench("export", "--results=swa-unfinished", "--cache=cache", "--out=resumed.safetensors")
    images = torch.rand(2, 3, 8, 8)
    resumed, unbroken = (feddg_bench.load_model(f"{name}.safetensors") for name in ("resumed", "swa"))
    torch.testing.assert_close(resumed(images), unbroken(images), atol=1e-4, rtol=1e-4)


def test_its_search_over_fedasam_with_swa_keeps_its_trials(study, bench):
    before = list(csv.DictReader(io.StringIO(Path("swa-trials.csv").read_text())))
    now = list(csv.DictReader(io.StringIO(bench("report", "--results=swa", "--trials").raw)))
    for old, new in {"validation": "validation", "run": "run", "fedasam-swa.rho": "fedasam.rho"}.items():
        assert len(before) == 2 and [row[old] for row in before] == [row[new] for row in now]
