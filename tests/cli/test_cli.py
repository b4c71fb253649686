import csv
import io
import os
import pty
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from feddg_bench.config.registry import Registry
from feddg_bench.config.study import Resources
from feddg_bench.study.resources import choose_preset, worker_device
from helpers import flags, report_file, train


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--methods fedsrr", "Did you mean 'fedsr'"),
        ("--methods fedsr+gaa", "Did you mean 'ga'"),
        ("--methods fedprox:mue=1", "Did you mean 'mu'"),
        ("--methods fedprox:mu=-1", "greater than or equal to 0"),
        ("--methods fedprox:mu=inf", "must be finite"),
        ("--methods ga:variant=relased", "Did you mean 'released'"),
        ("--methods ga+uniform", "two weightings"),
        ("--methods ga+arfl", "two weightings"),
        ("--methods fedsr+", "empty part"),
        ("--methods fedsr:l2=0,cmi=0", "a setting with no part"),
        ("--methods fedsr+ga,GA+FedSR", "given twice"),
        ("--methods fedasam-swa --set rounds=3", "would average no model"),
        ("--methods ccst:style_net=vgg", "go together"),
        ("--methods fedavg --set round=3", "Did you mean 'rounds'"),
        ("--methods fedavg --set rounds=0", "rounds=0"),
        ("--methods fedavg --set lr", "KEY=VALUE"),
        ("--methods fedavg --set fedprx.mu=1", "Did you mean 'fedprox'"),
        ("--methods fedavg --set local_epochs=1 --set local_steps=1", "not both"),
        ("--methods fedavg --set backbone=resnt18", "Did you mean 'resnet18'"),
        ("--methods fedavg --set backbone=resnet18.tv_1k", "Did you mean 'resnet18.tv_in1k'"),
        ("--methods fedavg --set freeze=layr1", "Did you mean 'layer1'"),
        ("--methods fedavg --set weights=nowhere.pth", "does not exist"),
        ("--methods fedavg --targets neom", "Did you mean 'neon'"),
        ("--methods fedavg --seeds 0,0,0", "seed 0 is given twice"),
        ("--methods fedavg --seeds 0-9999", "at most 20,000"),
        ("--methods fedavg --seeds 0-999999999", "limit"),
        ("--methods fedavg --preset cpuu", "Did you mean 'cpu'"),
        ("--methods fedavg --dataset pasc", "Did you mean 'pacs'"),
        ("--methods fedavg --dataset pacs", "bench data download pacs"),
        ("--methods fedavg --dataset ./foldr/x", "Did you mean 'folder/x'"),
        ("--methods fedavg --data folder", "Name your set with --dataset"),
        ("--methods fedavg --config no.toml", "does not exist"),
        ("--methods fedavg --device gpu", "Unknown device"),
        ("--methods fedavg --launcher slrum", "Did you mean 'slurm'"),
        ("--methods fedavg --jobs 0", "at least 1"),
        ("--methods fedavg --reports /dev/null/x", "Can't write"),
    ],
)
def test_bad_input_is_refused_before_any_training(bench, arguments, message):
    Path("folder").mkdir()
    result = bench("run", *arguments.split(), expect=2)
    assert message in result.err and not result.out
    assert not Path("results").exists()


def test_run_prints_a_table_and_writes_reports(bench, tiny):
    result = bench(
        "run", "--methods", "fedsr,fedsr+ga", *flags(tiny, rounds=2), "--seeds", "0,1", "--jobs", "1"
    )
    assert "Method a b c d Avg Worst" in result.out and "fedsr+ga" in result.out and "±" in result.out
    assert "[16/16]" in result.err and "\x1b" not in result.err + result.raw
    assert "\\toprule" in report_file("tables/tiny-accuracy.tex").read_text()
    at_the_top = {"report.html", "report.md", "report.tex", "runs.csv", "history.csv", "gains.csv"}
    assert {file.name for file in report_file("").iterdir()} == at_the_top | {"tables", "plots"}
    assert report_file("plots/tiny-rounds.pdf").is_file() and str(report_file("")) in result.err

    runs = list(csv.DictReader(io.StringIO(bench("report", "--format", "csv").raw)))
    assert list(runs[0])[:7] == ["dataset", "recipe", "target", "seed", "round", "accuracy", "model_sha256"]
    assert len({run["model_sha256"] for run in runs}) == len(runs) == 16
    history = list(
        csv.DictReader(io.StringIO(bench("report", "--history", "--methods", "fedsr", "--targets", "d").raw))
    )
    assert len(history) == 2 * 2 * 3
    assert [float(row["weight"]) for row in history[:3]] == [15 / 72, 24 / 72, 33 / 72]


def test_a_setting_that_no_recipe_uses_is_pointed_out(bench, tiny, no_plots):
    arguments = [*flags(tiny, rounds=1, **{"ga.step": 0.1}), "--targets", "d", "--seeds", "0"]
    assert "No recipe uses ga" in bench("run", "--methods", "fedavg", *arguments).err


def test_the_demo_ends_by_saying_how_to_run_pacs(bench, no_plots):
    result = bench("run", "--methods", "fedsr", "--set", "rounds=1", "--seeds", "0", "--targets", "neon")
    assert result.err.endswith("bench data download pacs\n  bench run --methods fedsr --dataset pacs\n")


def test_dry_run_lists_estimates_and_trains_nothing(bench, tiny):
    train("fedavg", tiny)
    before = sorted(Path("results").rglob("*"))
    where = ["--targets", "d", "--seeds", "0", "--results", "results", "--dry-run"]
    result = bench("run", "--methods", "fedavg,elcfs+ga,ccst,ccst+tent,fediir", *flags(tiny), *where)
    assert "fedavg d 0 done" in result.out and "ccst tent d 0 to do" in result.out
    assert "4 training(s): 1 done, 3 to do. Estimate: 0:00:" in result.out
    assert sorted(Path("results").rglob("*")) == before


def test_list_shows_settings_sources_and_what_is_shared(bench):
    listed = bench("list").out
    assert all(f" {name} " in listed for name in Registry().parts)
    assert "Settings: mu=0.1" in listed and "amplitudes of single images" in listed and "CVPR 2023" in listed


def test_a_terminal_gets_bars_with_time_left(tiny):
    screen, terminal = pty.openpty()
    command = ["run", "--methods", "fedavg", *flags(tiny, rounds=60), "--seeds", "0", "--targets", "d"]
    process = subprocess.Popen(
        [sys.executable, "-m", "feddg_bench", *command], stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal)
    shown = b""
    while b"left" not in shown or b"/60 rounds" not in shown:
        shown += os.read(screen, 4096)
    process.kill()
    process.wait()
    assert "━" in shown.decode(errors="replace")


@pytest.mark.parametrize(
    "command", ["--help", "run --help", "status --results results", "report --results results"]
)
def test_light_commands_do_not_import_torch(tiny, command):
    train("fedavg,ga", tiny, seeds="0,1")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "feddg_bench", *command.split()],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported and not imported & {"torch", "matplotlib"}
    assert "pandas" not in imported or "--help" not in command


def test_the_default_preset_follows_the_workers_and_not_the_login_node():
    def preset(dataset, **resources):
        return choose_preset(
            SimpleNamespace(preset=None, suite=None), dataset, worker_device(Resources(**resources))
        )[0]

    assert (
        preset("pacs", launcher="slurm", gpus_per_run=1)
        == preset("pacs", launcher="ray", device="cuda")
        == "paper"
    )
    assert preset("pacs", launcher="slurm") == preset("pacs", device="cpu") == "cpu"
    assert preset("digits", launcher="slurm", gpus_per_run=1) == "demo"
