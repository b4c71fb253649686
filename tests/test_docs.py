"""The docs' quick examples run, their links lead somewhere, and their tables match the code."""

import dataclasses
import re
import runpy
import shlex
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench.config.layers import PRESETS, preset_settings
from feddg_bench.config.registry import Registry
from feddg_bench.config.settings import Settings
from feddg_bench.config.values import as_text
from feddg_bench.results.frames import HISTORY_COLUMNS, RUN_COLUMNS
from helpers import ROOT, draw_tree, flags, record_of, train
from records import store_row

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


def test_every_flag_in_the_manual_exists():
    commands = re.findall(
        r"^bench .*|`(?:bench |--)[^`]*`", "".join(map(Path.read_text, PAGES.values())), re.M
    )
    used = set(re.findall(r"--[a-z-]+", " ".join(commands))) - {"--help"}
    assert len(used) > 40 and used <= set(re.findall(r"--[a-z-]+", PAGES["commands.md"].read_text()))


def test_the_running_page(bench, tiny):
    exec(blocks("running.md", "python")[0], {})
    Path("my.toml").write_text(blocks("running.md", "toml")[0])
    assert (
        "ga:step=0.1" in bench("run", "--methods", "ga", "--config", "my.toml", *flags(tiny), "--dry-run").out
    )
    rows = {
        row[0]: row[1:]
        for row in re.findall(
            r"^\| `(\w+)` " + r"\|(.*?)" * len(PRESETS) + r"\|", PAGES["settings.md"].read_text(), re.M
        )
    }
    assert rows.keys() == Settings.model_fields.keys()
    for name in rows.keys() - {"freeze", "momentum", "clients_per_round", "domain_mix"}:
        shown = [cell.strip(" `") or "none" for cell in rows[name]]
        assert shown == [as_text(getattr(preset_settings(preset), name)) for preset in PRESETS[::-1]]


def test_the_reports_page(bench, no_plots):
    train("fedsr,fedsr+ga", "digits", {"rounds": 2}, targets="neon", results="results/runs")
    Path("paper.toml").write_text('format = 3\nrows = [{ recipe = "fedsr" }]')
    for line in "".join(blocks("reports.md", "sh")).splitlines():
        assert bench(*shlex.split(line)[1:]).out
    bench(*shlex.split(blocks("models.md", "sh")[-1])[1:])
    exec(blocks("models.md", "python")[0], {})
    assert all(
        ", ".join(columns) in PAGES["reports.md"].read_text() for columns in (RUN_COLUMNS, HISTORY_COLUMNS)
    )


def test_the_extending_page(tiny, capsys):
    Path("parts.py").write_text("".join(blocks("extending.md", "python")[1:]))
    assert train("noisy+squareroot+mirror", tiny, plugins="parts.py").state.iloc[0] == "done"
    assert capsys.readouterr().err.count("noisy+squareroot d 0") == 3


def test_the_search_spaces(tiny):
    Path("parts.py").write_text(blocks("extending.md", "python")[0])
    Path("space.toml").write_text(blocks("running.md", "toml")[1])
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


def test_the_suite(bench, no_plots):
    Path("suite.toml").write_text(blocks("reports.md", "toml")[0])
    store_row("fedavg", [70])
    printed = bench("report", "--suite", "suite.toml").out
    assert "FedOMG§ 98.0" in printed and "FedAvg 70.0" in printed and "Not run: Ours" in printed


def test_the_readmes_plot_exists():
    assert (ROOT / re.search(r'<img src="(.*?)"', PAGES["README.md"].read_text())[1]).is_file()


def test_the_methods_page_names_every_part_and_setting():
    text = PAGES["methods.md"].read_text()
    for name, part in Registry().parts.items():
        row = re.search(rf"^\| `{name}` \|.*", text, re.M)[0]
        assert all(f"`{field.name}" in row for field in dataclasses.fields(part)), name


def test_the_public_names_load():
    assert all(getattr(feddg_bench, name) is not None for name in feddg_bench.__all__)


def test_the_clip_example(clip):
    Path("mine.py").write_text(blocks("extending.md", "python")[2])
    Path("names.txt").write_text(blocks("models.md", "text")[0])
    data = draw_tree(Path("data"), dict.fromkeys("abd", 8), ("7", "n02123045"))
    frame = train("textstart", data, clip, plugins="mine.py", class_names="names.txt")
    assert record_of(frame, "textstart").spec.data.class_words == ["fire engine", "tabby cat"]
