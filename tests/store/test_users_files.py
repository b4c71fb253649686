"""We replace or delete only what we wrote, and what is made to be shared names no local folder."""

import shlex
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import feddg_bench
from feddg_bench.engine.loop import Loop
from helpers import flags, report_file, train, write_plugin

QUICK = {"rounds": 1}
HERS = "Two years of work.\n"
SUITE = 'format = 2\n[[rows]]\nrecipe = "fedavg"\n'


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(HERS)
    return names


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_folder_that_is_no_store_is_neither_pruned_nor_verified(bench):
    write("slurm/train.sh")
    for command in (["prune", "--yes"], ["verify"]):
        assert "is not a store" in bench("store", *command, "--results=.", expect=2).err
    assert Path("slurm/train.sh").exists()


def test_pruning_a_store_in_a_project_leaves_the_projects_files(bench, tiny):
    run = train("fedavg", tiny, results=".").run["fedavg"]
    hers = write(
        *("slurm/train.sh", "slurm/77_0_log.out", "slurm/77_submission.sh", "commands/db.lock"),
        *("auxiliary/notes/checkpoint/best.pt", ".draft.partial", f"{run}/model-tuned.safetensors"),
    )
    ours = write("slurm/12_3_receipt.json", "slurm/12_3_0_log.out", "slurm/12_submission.sh")
    bench("store", "prune", "--results=.", "--keep-models=none", "--yes")
    assert all(Path(name).exists() for name in hers) and not any(Path(name).exists() for name in ours)


def test_an_index_leaves_a_users_file_of_its_name(tiny, monkeypatch):
    monkeypatch.setattr("feddg_bench.store.index.FEWEST_INDEXED", 1)
    train("fedavg", tiny, QUICK, results=".")
    write("index.json")
    assert len(feddg_bench.report(".")) == 1 and Path("index.json").read_text() == HERS


def test_a_cache_leaves_a_users_folder_of_any_name():
    write("digits-1/notes.txt")
    train("fedavg", "digits", QUICK, targets="neon", cache=".")
    assert Path("digits-1/notes.txt").exists()


def test_export_replaces_only_an_export(bench, tiny):
    train("fedavg", tiny, QUICK, results="results/runs")
    safetensors.torch.save_file({"weight": torch.ones(2)}, "model.safetensors")
    write("notes.txt")
    before = contents(".")
    assert "is not from `bench export`" in bench("export", expect=2).err
    bench("export", "--out=notes.txt", expect=2)
    assert contents(".") == before
    for _ in range(2):
        bench("export", "--out=ours.safetensors")


@pytest.mark.parametrize("name", ["paper.tex", "tables/paper.csv", "report.tex", "report.md", "runs.csv"])
def test_a_report_replaces_no_file_of_a_user(bench, tiny, no_plots, name):
    train("fedavg", tiny, QUICK, results="results/runs")
    Path("paper.toml").write_text(SUITE)
    write(f"manuscript/{name}")
    assert name in bench("report", "--suite=paper.toml", "--out=manuscript", expect=2).err
    assert contents("manuscript") == {Path("manuscript", name): HERS.encode()}


def test_a_report_replaces_its_own_files_unless_they_were_edited(bench, tiny, no_plots):
    Path("paper.toml").write_text(SUITE)
    for seeds in ("0", "0,1"):
        train("fedavg", tiny, QUICK, results="results/runs", seeds=seeds)
        bench("report", "--suite=paper.toml", "--out=tables")
    table = Path("tables/paper.tex")
    assert "2 seeds" in table.read_text()
    table.write_text(table.read_text().replace("Accuracy", "Top-1 accuracy"))
    bench("report", "--suite=paper.toml", "--out=tables", expect=2)
    assert "Top-1" in table.read_text()


def test_a_run_is_refused_before_it_trains_if_its_report_has_no_room(bench, tiny):
    write("reports/runs/table2.tex")
    assert "table2.tex" in bench("reproduce", "table2", *flags(tiny), "--seeds=0", expect=2).err
    assert not Path("results").exists()


def test_diagnose_and_data_check_replace_no_file_of_a_user(bench, tiny):
    train("fedavg", tiny, QUICK, results="results/runs")
    hers = write("a/diagnosis.md", "b/tiny-contact-sheet.png", "c/tiny-clients.csv")
    bench("diagnose", "--out=a", expect=2)
    for folder in "bc":
        bench("data", "check", tiny, "--out", folder, expect=2)
    assert all(Path(name).read_text() == HERS for name in hers)


def tune(tiny, trials, **options):
    options |= {
        "targets": "d",
        "seeds": 0,
        "jobs": 1,
        "device": "cpu",
        "preset": "demo",
        "results": "results",
    }
    settings = {"rounds": 1, "local_steps": 3, "batch_size": 8}
    feddg_bench.tune("fedavg", dataset=tiny, settings=settings, trials=trials, **options)
    return feddg_bench.report("results", trials=True)


def models():
    return set(Path("results").glob("*/model-*"))


def test_a_later_search_leaves_the_models_that_were_kept(tiny):
    tune(tiny, 4, keep_models="all")
    kept = models()
    tune(tiny, 5)
    assert len(kept) == 4 and kept <= models()


def test_a_later_stage_leaves_the_models_that_were_kept(tiny):
    train("fedavg", tiny)
    kept = models()
    train("fedavg+tent", tiny, keep_models="none")
    assert kept and models() == kept


@pytest.mark.parametrize("options", [{}, {"keep_models": "none"}])
def test_a_run_that_is_made_during_a_search_keeps_its_model(tiny, monkeypatch, options):
    settings = {"rounds": 1, "local_steps": 3, "lr": 0.5}
    Path("space.toml").write_text(
        'lr = { choice = [0.5] }\nweight_decay = "fixed"\nhead_lr_factor = "fixed"\n'
    )
    play, plain = Loop.play, []

    def with_a_run_beside(loop, r):
        if not plain:
            plain.append(None)
            plain[0] = train("fedavg", tiny, settings).run["fedavg"]
        return play(loop, r)

    monkeypatch.setattr(Loop, "play", with_a_run_beside)
    # Every trial ties, so trial 0 wins.
    monkeypatch.setattr(Loop, "validate", lambda loop, state, where: (50.0, loop.channel.validate(state)))
    trials = tune(tiny, 2, space="space.toml", **options)
    assert list(trials.run[~trials.chosen]) == plain and list(Path("results", plain[0]).glob("model-*"))


FAILING = (
    "class Mine(Method):\n    def finish(self, model, client):\n        open(Path.cwd() / 'absent.pt')\n"
)


def test_nothing_that_is_made_to_be_shared_has_an_absolute_path(bench, tiny, tmp_path, monkeypatch):
    home = tmp_path / "Ada O'Hara"
    shutil.copytree(tiny, home / "data/tiny")
    (home / "project").mkdir()
    monkeypatch.chdir(home / "project")
    train("fedavg", tiny, QUICK, results="first")
    bench("export", "--results=first", "--out=first.safetensors")
    backbone = feddg_bench.load_model("first.safetensors").network.backbone
    torch.save(backbone.state_dict(), home / "start.pt")

    arguments = [*flags(home / "data/tiny", rounds=1, weights=home / "start.pt"), "--targets=d"]
    arguments += ["--plugin", write_plugin(FAILING), "--results", home / "runs", "--cache", home / "cache"]
    printed = bench("run", "--methods=fedavg,mine", *arguments, "--seeds=0", "--jobs=1", expect=1).raw
    bench("export", "--results", home / "runs", "--out=reports/runs/model.safetensors")
    for file, content in contents("reports").items():
        assert b"Hara" not in content and tmp_path.name.encode() not in content, file
    page = report_file("report.html").read_text()
    assert "--dataset PATH/TO/tiny" in page and "--plugin mine.py" in page and "mine.py, line" in page
    assert shlex.quote(str(home / "data/tiny")) in printed
