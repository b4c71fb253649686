"""The committed records are sound, and the committed tables and the docs' figures follow from them."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from feddg_bench.config.layers import preset_settings
from feddg_bench.config.registry import Registry
from feddg_bench.store.runs import run_folders
from helpers import ROOT

SUITES = {"reference": "all", "fedclip": "fedclip", "study": ROOT / "results/study.toml"}
STUDY = ROOT / "reports/study"
MANY_CLIENTS = {"clients_per_domain": 10, "clients_per_round": 10, "local_steps": 5}


def copy_records(name):
    """Copy a store's records, without what a local run leaves beside them."""
    patterns = ("*/record.json", "*/stage-*.json", "searches/*.json")
    found = [file for pattern in patterns for file in (ROOT / "results" / name).glob(pattern)]
    assert found
    for file in found:
        file.parent.relative_to(ROOT).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, file.relative_to(ROOT))
    return found


@pytest.mark.parametrize("name", SUITES)
def test_the_tables_match_the_records(bench, name, no_plots):
    copy_records(name)
    bench("report", "--results", f"results/{name}", "--suite", SUITES[name], "--out", "rebuilt")

    def tables(folder):
        return {
            file.name: file.read_text()
            for file in {*folder.glob("*.tex"), folder / "report.md"} - {folder / "report.tex"}
        }

    committed = tables(ROOT / "reports" / name)
    assert len(committed) > 2
    assert tables(Path("rebuilt")) == committed, "Rebuild it with `make`."


@pytest.mark.parametrize("name", SUITES)
def test_the_records_are_small_hold_no_path_and_are_of_todays_parts(name):
    files, parts = copy_records(name), Registry().parts
    assert sum(file.stat().st_size for file in files) < 10e6
    assert not [file for file in files if re.search(r'"(~?/|[A-Za-z]:\\)', file.read_text())]
    specs = [folder.record().spec for folder in run_folders(Path("results", name))]
    assert specs
    for spec in specs:
        assert all(part.version == parts[part.name].version for part in spec.parts())


def test_the_reference_records_are_of_todays_preset():
    copy_records("reference")
    preset = preset_settings("cpu").model_copy(update={"precision": "auto", "copies": "score"})
    settings = {folder.record().spec.settings for folder in run_folders(Path("results/reference"))}
    assert settings == {preset, preset.model_copy(update=MANY_CLIENTS)}


def test_the_study_is_whole_and_each_chosen_trial_validated_best():
    cell = ["recipe", "target", "seed"]
    chosen = pd.read_csv(STUDY / "runs.csv").set_index(cell)
    trials = pd.read_csv(STUDY / "trials.csv").groupby(cell)
    assert set(chosen.state.eq("done").groupby("recipe").sum()) == {4 * 10}
    assert trials.size().to_dict() == dict.fromkeys(chosen.index, 4)
    assert trials.validation.max().to_dict() == chosen.source_val.to_dict()


def test_the_results_page_repeats_the_reports_rows(bench):
    lines = (ROOT / "docs/results.md").read_text().splitlines()
    rows = {line for line in lines if line.startswith("|") and ("±" in line or "\\[" in line)}
    reported = {
        line for name in SUITES for line in (ROOT / "reports" / name / "report.md").read_text().splitlines()
    }
    copy_records("study")
    reported |= set(bench("report", "--results=results/study", "--format=markdown").raw.splitlines())
    assert rows and rows <= reported


def test_the_readmes_headline_has_the_studys_gains():
    (file,) = STUDY.glob("plots/*-tuned4-gains.png")
    means = pd.read_csv(STUDY / "runs.csv").groupby("recipe").accuracy.mean()
    gains = {
        control: [means[f"{base}+ga"] - means[base + control] for base in ("fedavg", "fedprox", "fedsr")]
        for control in ("", "+uniform")
    }
    readme = " ".join((ROOT / "README.md").read_text().replace("−", "-").split())
    assert str(file.relative_to(ROOT)) in readme
    assert "adds {:.1f} points to FedAvg and {:.1f} to FedProx".format(*gains[""]) in readme
    assert "by {:+.1f}, {:+.1f} and {:+.1f}".format(*gains["+uniform"]) in readme
