"""Awkward names stay text in LaTeX, HTML, Markdown and CSV."""

import csv
from html.parser import HTMLParser
from pathlib import Path

import pytest

from documents import compiled
from feddg_bench.reporting.tables.latex import as_document, as_latex
from feddg_bench.reporting.tables.table import Table, cells
from helpers import draw_tree, report_file, train, write_plugin

DOMAINS = ["R&D_50%", "=SUM(A1)", "<img src=x>|*a*", "$\\input{x}$ #~^é中"]
PLUGIN = (
    "class Odd(Method):\n    name = 'r&d_50%'\n    title = '[R&D_50%] </td><script>'\n    shares = '@all {of}"
    " it'\n"
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("awkward"))
        data = draw_tree(Path("-my_set & co"), dict.fromkeys(DOMAINS, 12)).absolute()
        train(
            "r&d_50%,r&d_50%+ga",
            data,
            {"rounds": 2},
            targets=[],
            seeds="0,1",
            plugins=write_plugin(PLUGIN),
            reports="out",
        )
        return report_file("", "out").absolute()


def test_the_standalone_document_compiles(written):
    text = compiled((written / "report.tex").read_text())
    assert "=SUM(A1)" in text and "50%" in text and "input" in text and "[U+4E2D]" in text


def test_each_table_can_be_input_with_booktabs_alone(written):
    inputs = [f"\\input{{{file}}}" for file in written.glob("tables/*.tex")]
    assert len(inputs) == 5
    text = compiled(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}{''.join(inputs)}\\end{{document}}"
    )
    assert "Table 4" in text


def test_every_character_and_a_long_table_compile():
    rows = [
        cells(chr(code) + "x" + chr(code) * 2, code)
        for code in [*range(0x250), *range(0x391, 0x3CA), 0x1F600]
    ]
    table = Table("all", "[*]", ["[a]", "*b"], rows, "lr", notes=["\\par %"], commands=["a\n\\stop"])
    text = compiled(as_document([table]))
    assert "128512" in text and "Continued" in text
    assert as_latex(Table("t", "", ["a"], [cells("-1.50 fedasam-swa")], "l")).count("$-$") == 1


def test_the_page_is_self_contained_and_inert(written):
    tags, sources, texts = [], [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            sources.extend(value for name, value in attributes if name in ("src", "href"))

        handle_data = texts.append

    Page().feed((written / "report.html").read_text())
    assert tags.count("script") == 4 and set(DOMAINS) <= set(texts)
    assert sum(source.startswith("data:image/png") for source in sources) == tags.count("img") == 6
    assert all(source.startswith(("data:", "#")) for source in sources)


def test_no_csv_cell_is_a_formula(written):
    found = [cell for file in written.rglob("*.csv") for row in csv.reader(file.open()) for cell in row]
    assert "'=SUM(A1)" in found and "R&D_50%" in found
    for cell in found:
        assert not cell.startswith(("=", "@")) and (cell[:1] not in ("+", "-") or abs(float(cell)) < 101)


def test_markdown_keeps_its_columns(written):
    from markdown_it import MarkdownIt

    html = MarkdownIt().enable("table").render((written / "report.md").read_text())
    assert "&lt;img src=x&gt;|*a*</th>" in html and "<script>" not in html and html.count("<table>") == 5
