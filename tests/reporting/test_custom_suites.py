"""Suites of format 2. The expected numbers are worked out by hand from made-up records."""

import csv
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from documents import in_cvpr
from feddg_bench.reporting.plots.figure import Picture, Plot
from records import store, store_row

THREE_ROWS = """
[[rows]]
recipe = "fedsr+ga"
title = "Ours & co"
cite = "us2026"
[[rows]]
title = "FedOMG"
quoted.pacs = { P = 98.0, art_painting = 89.7, C = 81.4, S = 84.3 }
[[rows]]
recipe = "fedavg"
rule_above = true
[[rows]]
recipe = "fedsr"
latex = '\\textsc{FedSR}'
"""


def suite(top="", rows=THREE_ROWS):
    Path("paper.toml").write_text(f"format = 2\n{top}\n{rows}")
    return "paper.toml"


def rows_of(*recipes):
    return "".join(f'[[rows]]\nrecipe = "{each}"\n' for each in recipes)


@pytest.fixture
def stored():
    store_row("fedavg", [70, 72, 74])
    store_row("fedsr", [[90, 60, 60, 50]] * 3)
    store_row("fedsr+ga", [73, 76, 79])
    store_row("fedprox", [99, 99, 99])


@pytest.fixture
def table(bench, no_plots):
    """Lay out a suite, and give its cells, its LaTeX and the warnings."""

    def call(file, *more):
        warnings = bench("report", "--suite", file, "--out", "out", *more).err
        lines = list(csv.reader(Path("out/tables/paper.csv").read_text().splitlines()))
        return lines[: lines.index([])], Path("out/paper.tex").read_text(), warnings

    return call


def test_her_rows_order_titles_marks_and_gains(stored, table):
    top = 'caption = "Short."\nlabel = "tab:main"\ndecimals = 1\nmarks = ["bold", "underline"]'
    cells, latex, warnings = table(suite(top + '\nbaseline = "fedavg"\nenvironment = "table*"'))
    # The differences are 3, 4 and 5, and the store's table has three comparisons. So it is 4 ± 7.649 / √3.
    assert cells[1:] == [
        ["Ours & co", *["76.0 ± 3.0"] * 5, "'+4.0 [-0.4, +8.4]", "undecided / undecided"],
        ["FedOMG§", "98.0", "89.7", "81.4", "84.3", "88.4", "–", ""],
        ["FedAvg", *["72.0 ± 2.0"] * 5, "", ""],
        [
            "FedSR",
            "90.0 ± 0.0",
            "60.0 ± 0.0",
            "60.0 ± 0.0",
            "50.0 ± 0.0",
            "65.0 ± 0.0",
            "'-7.0 [-15.8, +1.8]",
            "undecided / undecided",
        ],
    ]
    assert re.findall(r"textbf\{(\d+)", latex) == ["76", "76", "76", "76", "90"]
    assert re.findall(r"underline\{(\d+)", latex) == ["76", "72", "72", "72", "72"]
    for words in (r"\caption{Short.}", r"\label{tab:main}", r"Ours \& co~\cite{us2026}", "\\midrule\nFedAvg"):
        assert words in latex
    assert r"\textsc{FedSR}" in latex and "resnet18" not in latex and "shrink" not in warnings
    assert "resnet18" in Path("out/paper-protocol.tex").read_text()
    text = in_cvpr(r"\input{out/paper}\input{out/paper-protocol}")
    assert "Table 1: Short." in text and "Quoted from another paper" in text


@pytest.mark.parametrize(("spread", "shown"), [("se", "76.00 ± 1.73"), ("none", "76.00")])
def test_averages_of_two_data_sets(stored, table, spread, shown):
    store_row("fedavg", [50], dataset="officehome")
    cells, latex, _ = table(
        suite(f'datasets = ["Office-Home", "PACS"]\nlayout = "averages"\nspread = "{spread}"')
    )
    assert cells[:3] == [
        ["Method", "OfficeHome", "PACS"],
        ["Ours & co", "missing", shown],
        ["FedOMG§", "–", "88.35"],
    ]
    assert "OfficeHome: Not run: Ours" in latex and "bench reproduce paper.toml --dataset officehome" in latex


def test_a_bare_tabular_keeps_its_caveats(stored, table):
    store("fedavg", "photo", 3, 99)
    cells, latex, _ = table(suite('environment = "tabular"\nspread = "none"'))
    assert cells[3][1:3] == ["78.75", "72.00 (3/4)"] and r"\begin{table" not in latex
    text = in_cvpr(r"\begin{table*}\input{out/paper}\end{table*}")
    assert "Missing from fedavg" in text and "Quoted" in text


def test_quoted_averages(stored, table):
    def quoting(figures):
        return suite(rows=rows_of("fedavg") + f'[[rows]]\ntitle = "Tent"\nquoted.pacs = {{ {figures} }}')

    cells, _, warnings = table(quoting("P = 96.92, A = 85.94, C = 83.06, S = 91.39, avg = 86.83"))
    assert cells[2][-1] == "86.83" and "rows.1.quoted.pacs: the average 86.83 doesn't fit" in warnings
    file = quoting("P = 96.92, A = 85.94, C = 83.06, S = 81.39, avg = 86.83")
    assert "doesn't fit" not in table(file)[2]
    assert table(file, "--targets", "P,A")[0][2] == ["Tent§", "96.92", "85.94", "91.43"]
    assert table(quoting("P = 96.92"))[0][2] == ["Tent§", "96.92", "–", "–", "–", "–"]


def test_an_ablation_never_fills_a_row_with_another_rows_runs(table):
    store_row("fedsr:l2=0", [60])
    store_row("fedsr:l2=0+ga", [61])
    store_row("fedsr:l2=0+ga", [62], freeze_bn=True)
    store_row("fedavg", [63], freeze_bn=True)
    rows = (
        rows_of("fedavg", "fedsr", "fedsr:l2=0", "fedsr:l2=0+ga", "fedsr:l2=0+ga")
        + "settings.freeze_bn = true"
    )
    cells, *_ = table(suite('layout = "ablation"', rows))
    assert [line[1:] for line in cells] == [
        ["GA", "freeze_bn", "PACS"],
        ["?", "?", "missing"],
        ["?", "?", "missing"],
        ["", "", "60.00"],
        ["✓", "", "61.00"],
        ["✓", "✓", "62.00"],
    ]
    cells, *_ = table(
        suite('layout = "ablation"\nticks = { "Fixed BN" = "freeze_bn", Step = "ga.step" }', rows)
    )
    assert [line[1:3] for line in cells[3:]] == [["", ""], ["", "✓"], ["✓", "✓"]]
    assert "Fixed BN" in in_cvpr(r"\input{out/paper}")


def test_rows_of_two_protocols_never_share_the_table(bench):
    store_row("fedavg", [60])
    store_row("fedsr", [70], rounds=80)
    file = suite(rows=rows_of("fedavg", "fedsr"))
    assert "--where rounds=80" in bench("report", "--suite", file, expect=2).err
    store_row("fedsr", [70], lr=0.5)
    assert "several values of lr" in bench("report", "--suite", file, expect=2).err


@pytest.mark.parametrize("top", ['spread = "sd"\nbaseline = "fedavg"', 'spread = "none"\ndecimals = 1'])
def test_the_warning_of_small_type_agrees_with_latex(stored, table, top):
    _, latex, warnings = table(suite(f'{top}\nenvironment = "table"'))
    in_cvpr(latex.replace(r"\ifdim\dimexpr", r"\typeout{WIDTH \the\wd0}\ifdim\dimexpr"))
    log = Path("paper.log").read_text(errors="replace")
    size = 9 * 237.1 / float(re.search(r"WIDTH ([\d.]+)", log)[1])
    assert (size < 7) == ("baseline" in top) == ("shrinks below 7 pt" in log) == ('"table*"' in warnings)
    if size < 7:
        assert float(re.search(r"about ([\d.]+) pt", warnings)[1]) == pytest.approx(size, rel=0.05)


def test_her_titles_and_order_reach_the_plots(stored, bench, monkeypatch):
    monkeypatch.setattr(Plot, "picture", lambda *_: Picture(b"", b""))
    bench("report", "--suite", suite('baseline = "fedavg"'), "--out", "out")
    for name in ("rounds", "bytes"):
        assert list(pd.read_csv(f"out/plots/paper-pacs-{name}.csv").title.unique()) == [
            "Ours & co",
            "FedAvg",
            "FedSR",
        ]
    assert list(pd.read_csv("out/plots/paper-pacs-gains.csv").gain) == [4, -7]

    printed = bench("report", "--methods", "fedsr+ga,fedprox,fedavg", "--out", "typed").out
    assert printed.index("fedsr+ga") < printed.index("fedprox") < printed.index("fedavg")
    drawn = pd.read_csv(next(Path("typed/plots").glob("*-rounds.csv")))
    assert list(drawn.recipe.unique()) == ["fedsr+ga", "fedprox", "fedavg"]


@pytest.mark.parametrize(
    ("top", "row", "message"),
    [
        ("decimal = 1", "", "decimal: Unknown key 'decimal'. Did you mean 'decimals'"),
        ("decimals = true", "", "decimals: input should be a valid integer"),
        ('spread = "std"', "", "spread: input should be 'sd', 'se' or 'none'"),
        ('marks = ["bold", "bold"]', "", "marks: "),
        ('label = "a}b"', "", "label: "),
        ('baseline = "fedsr"', "", "baseline: Unknown measured row 'fedsr'"),
        ('space = "s.toml"', "", "space: it needs trials"),
        ('ticks.GA = "ga"', "", "ticks.GA: Unknown part or setting 'ga'"),
        ('datasets = ["pacs", "PACS"]', "", "datasets: "),
        ("", 'recipe = "FedAvg"', "rows.1.recipe: rows.0 has"),
        ("", 'recipe = "am"\ntitel = "A"', "rows.1.titel: Unknown key"),
        ("", 'recipe = "am+"', "rows.1.recipe: "),
        ("", "recipe = 'am'\nlatex = '\\textbf{A'", "rows.1.latex: its braces"),
        ("", 'title = "A"', "rows.1: a row has either"),
        ("", "quoted.pacs.P = 1", "rows.1: a quoted row needs a title"),
        ("", 'title = "A"\nquoted.pacs.X = 1', "rows.1.quoted.pacs.x: Unknown domain"),
        ("", 'title = "A"\nquoted.pacs = { P = 1, photo = 2 }', "rows.1.quoted.pacs.photo: "),
        ("", 'title = "A"\nquoted.pacs.P = 981', "rows.1.quoted.pacs.P: "),
        ('datasets = ["pacs"]', 'title = "A"\nquoted.pac.P = 1', "rows.1.quoted.pac: Unknown data set"),
    ],
)
def test_a_wrong_key_or_value_is_refused_by_name(bench, top, row, message):
    file = suite(top, rows_of("fedavg") + f"[[rows]]\n{row}" * bool(row))
    assert f"paper.toml: at {message}" in bench("reproduce", file, expect=2).err


def test_a_tuned_suite_trains_what_it_lacks(bench, tiny, no_plots):
    given = ["--preset", "demo", "--seeds", "0", "--targets", "d", "--jobs", "1"]
    top = f"datasets = ['{tiny}']\ntrials = 2\nsettings = {{ rounds = 1, local_steps = 2, batch_size = 8 }}"
    assert "every row has 2 trial(s)" in bench("reproduce", suite(top, rows_of("fedavg")), *given).out
    file = suite(top, rows_of("fedprox", "fedavg"))
    printed = bench("report", "--suite", file).raw
    assert "Not run with 2 trial(s): fedprox" in printed
    command = shlex.split(re.search(r"bench (reproduce .*)", printed)[1])
    assert "missing" not in bench(*command, "--jobs", "1").out
    assert len(list(Path("results/runs").glob("*/record.json"))) == 4
    protocol = Path("reports/runs/paper-protocol.tex").read_text()
    assert protocol.count("learning rate (") == 1 and re.search(
        r"Tuning & Every row .* learning rate \(", protocol
    )
    assert "FedProx & searched: mu" in protocol and "FedAvg &" not in protocol
