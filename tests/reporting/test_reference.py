"""The committed records are sound, and the committed tables and the docs' figures follow from them."""

import re
import shutil
from pathlib import Path

import pytest

from feddg_bench.config.layers import preset_settings
from feddg_bench.config.registry import Registry
from feddg_bench.store.runs import run_folders
from helpers import ROOT

SUITES = {"reference": "all", "fedclip": "fedclip"}
MANY_CLIENTS = {"clients_per_domain": 10, "clients_per_round": 10, "local_steps": 5}


def copy_records(name):
    """Copy a store's records, without what a local run leaves beside them."""
    patterns = ("*/record.json", "*/stage-*.json")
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


def test_the_results_page_repeats_the_reports_rows():
    lines = (ROOT / "docs/results.md").read_text().splitlines()
    rows = {line for line in lines if line.startswith("|") and ("±" in line or "\\[" in line)}
    reported = {line for file in ROOT.glob("reports/*/report.md") for line in file.read_text().splitlines()}
    assert rows and rows <= reported
