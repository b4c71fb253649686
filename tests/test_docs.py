"""The docs' quick examples run, their links lead somewhere, and their tables match the code."""

import dataclasses
import re
import runpy
import shlex
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench.analysis.frames import HISTORY_COLUMNS, RUN_COLUMNS
from feddg_bench.config.layers import PRESETS, preset_settings
from feddg_bench.config.registry import Registry
from feddg_bench.config.settings import Settings
from feddg_bench.config.values import as_text
from helpers import ROOT, draw_tree, flags, record_of, train

PAGES = {page.name: page for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    manual = PAGES["README.md"].read_text().partition("## Manual")[2]
    assert set(re.findall(r"\]\(docs/(\w+\.md)\)", manual)) == PAGES.keys() - {"README.md"}


def test_the_reference_pages_are_those_of_todays_code():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    for name, text in pages.items():
        assert PAGES[name].read_text() == text, "Run `make docs`."
    assert all(
        f"{name}`" in pages["api.md"] or f"### {name}\n" in pages["api.md"] for name in feddg_bench.__all__
    )
    surface = (ROOT / "tests/public_surface.txt").read_text()
    assert all(re.search(rf"{flag}[ `]", pages["commands.md"]) for flag in re.findall(r"--[\w-]+", surface))


def test_the_running_page(bench, tiny):
    exec(blocks("running.md", "python")[0], {})
    Path("my.toml").write_text(blocks("running.md", "toml")[0])
    assert (
        "ga:step=0.1" in bench("run", "--methods", "ga", "--config", "my.toml", *flags(tiny), "--dry-run").out
    )
    rows = {
        row[0]: row[1:]
        for row in re.findall(
            r"^\| `(\w+)` " + r"\|(.*?)" * len(PRESETS) + r"\|", PAGES["running.md"].read_text(), re.M
        )
    }
    assert rows.keys() == Settings.model_fields.keys()
    for name in rows.keys() - {"freeze", "momentum", "clients_per_round", "domain_mix"}:
        shown = [cell.strip(" `") or "none" for cell in rows[name]]
        assert shown == [as_text(getattr(preset_settings(preset), name)) for preset in PRESETS[::-1]]


def test_the_reports_page(bench, no_plots):
    train("fedsr,fedsr+ga", "digits", {"rounds": 2}, targets="neon", results="results/runs")
    for line in "".join(blocks("reports.md", "sh")).splitlines():
        assert bench(*shlex.split(line)[1:]).out
    exec(blocks("reports.md", "python")[0], {})
    assert all(
        ", ".join(columns) in PAGES["reports.md"].read_text() for columns in (RUN_COLUMNS, HISTORY_COLUMNS)
    )


def test_the_plugins_page(tiny, capsys):
    Path("parts.py").write_text("".join(blocks("plugins.md", "python")[1:]))
    assert train("noisy+squareroot+mirror", tiny, plugins="parts.py").state.iloc[0] == "done"
    assert capsys.readouterr().err.count("noisy+squareroot d 0") == 3


def test_the_tuning_page(tiny):
    Path("parts.py").write_text(blocks("tuning.md", "python")[0])
    Path("space.toml").write_text(blocks("tuning.md", "toml")[0])
    where = {
        "dataset": tiny,
        "preset": "demo",
        "targets": "d",
        "seeds": 0,
        "jobs": 1,
        "settings": {"rounds": 1},
    }
    feddg_bench.tune("decayed+ga", trials=2, space="space.toml", plugins="parts.py", **where)
    assert feddg_bench.report(trials=True)[["decayed.strength", "ga.step", "lr"]].nunique().min() == 2


def test_the_suites_page(bench, tiny, no_plots):
    Path("suite.toml").write_text(blocks("suites.md", "toml")[-1])
    printed = bench(
        "reproduce", "suite.toml", *flags(tiny), "--seeds", "0", "--targets", "d", "--jobs", "1"
    ).out
    assert "FedIIR (Two clients per domain)" in printed and "missing" not in printed


def test_the_readmes_plot_exists():
    assert (ROOT / re.search(r'<img src="(.*?)"', PAGES["README.md"].read_text())[1]).is_file()


def test_the_methods_page_names_every_part_and_setting():
    text = PAGES["methods.md"].read_text()
    for name, part in Registry().parts.items():
        row = re.search(rf"^\| `{name}` \|.*", text, re.M)[0]
        assert all(f"`{field.name}" in row for field in dataclasses.fields(part)), name


def test_the_public_names_load():
    assert all(getattr(feddg_bench, name) is not None for name in feddg_bench.__all__)


def test_the_clip_page(clip):
    Path("mine.py").write_text(blocks("clip.md", "python")[0])
    Path("names.txt").write_text(blocks("clip.md", "text")[0])
    data = draw_tree(Path("data"), dict.fromkeys("abd", 8), ("7", "n02123045"))
    frame = train("textstart", data, clip, plugins="mine.py", class_names="names.txt")
    assert record_of(frame, "textstart").spec.data.class_words == ["fire engine", "tabby cat"]
