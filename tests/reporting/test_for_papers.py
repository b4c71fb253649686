"""What a paper needs beside its main table: cost, the choice of notes, and an appendix fit to print."""

import re
from pathlib import Path

import pandas as pd
import pytest

import feddg_bench
from documents import in_cvpr
from feddg_bench.config.settings import Settings
from feddg_bench.reporting.wording import TOPICS
from helpers import ROOT, train
from records import store, store_row


def latex_of(bench, top, rows=("fedavg", "fedavg+ga"), name="paper"):
    listed = ", ".join(f'{{ recipe = "{recipe}" }}' for recipe in rows)
    Path("paper.toml").write_text(f"format = 3\n{top}\nrows = [{listed}]\n")
    bench("report", "--suite=paper.toml", "--out=out")
    return printed_part(Path(f"out/{name}.tex").read_text())


def printed_part(latex):
    return "\n".join(line for line in latex.splitlines() if not line.startswith("%"))


def test_cost_in_the_history_the_plot_and_the_table(bench, tiny):
    runs = train("fedavg,scaffold", tiny, {"train": "head"}, results="results/runs", targets="c,d")
    history = feddg_bench.report(history=True)
    totals = (runs.bytes_up + runs.bytes_down).groupby("recipe").mean()
    assert history.groupby(["recipe", "target"]).bytes_sent.max().groupby("recipe").mean().equals(totals)
    latex = latex_of(
        bench, 'columns = ["parameters", "traffic", "worst", "source-val"]', ["fedavg", "scaffold"]
    )
    own = runs.loc["fedavg"]
    # A head of 64 × 3 weights and 3 biases.
    assert (
        f"& 195 & {totals['fedavg'] / 1e3:.2f} kB &" in latex
        and "Params & Traffic & Worst & Source val" in latex
    )
    assert re.search(f"kB & \\S*{own.accuracy.min():.2f}.? & {own.source_val.mean():.2f}", latex)
    drawn = pd.read_csv("out/plots/paper-tiny-traffic.csv").query("measure == 'target_accuracy'")
    assert drawn.groupby("recipe").bytes.max().to_dict() == totals.to_dict()


def test_notes_can_be_chosen_but_for_marks_and_gaps(bench, no_plots):
    store_row("fedavg", [70, 71, 73], preset="cpu", stages={"tent": 80})
    store_row("fedavg+ga", [72, 72, 75], preset="cpu")
    store("fedsr", "photo", 0, 60, preset="cpu")
    rows, top = ["fedavg", "fedavg+ga", "fedavg+tent", "fedsr"], 'baseline = "fedavg"\n'
    optional = {"spread": "SD over", "protocol": "reduced protocol", "gains": "Without its control"}
    assert all(words in latex_of(bench, top, rows) for words in optional.values())
    for kinds in ([], ["spread"], ["gains", "protocol"]):
        latex = latex_of(bench, f"{top}notes = {kinds}", rows)
        assert {kind for kind, words in optional.items() if words in latex} == set(kinds)
        assert "Missing from fedsr" in latex and "ranked apart" in latex
    assert "% Add fedavg+uniform." in Path("out/paper.tex").read_text()


@pytest.mark.parametrize("file", sorted(ROOT.glob("reports/*/*.tex")), ids=lambda file: file.name)
def test_a_committed_table_can_be_read_and_speaks_to_its_readers(file):
    if file.name == "report.tex":
        pytest.skip("A whole document, which is not committed.")
    latex = printed_part(file.read_text())
    assert not re.search(r"-\{\}-[a-z]|bench [a-z]+", latex)
    assert "GA paper" not in latex or file.parent.name == "reference"
    in_cvpr(latex)
    assert "shrinks below" not in Path("paper.log").read_text(errors="replace")
    assert "Float too large" not in Path("paper.log").read_text(errors="replace")


def test_a_table_spans_the_page_only_if_it_must(bench, no_plots):
    store_row("fedavg", [70, 71])
    store_row("fedavg+ga", [72, 75])
    assert r"\begin{table*}" in latex_of(bench, "")
    assert r"\begin{table}" in latex_of(bench, 'layout = "averages"')
    assert r"\begin{table}" in latex_of(bench, 'environment = "table"')


def test_every_setting_has_words():
    worded = {name for topic in TOPICS.values() for name in topic}
    # The first changes no training, and the others are said with the runs' own values.
    assert Settings.model_fields.keys() - worded == {"track_target", "precision", "metric"}


def test_the_protocol_says_only_what_applies(bench, tiny, no_plots):
    train("fedavg,fedprox:mu=0.5:lr=0.02", tiny, {"clients": 4, "label_skew": 0.5}, results="results/runs")
    latex = latex_of(bench, "", ["fedavg", "fedprox:mu=0.5:lr=0.02"], "paper-protocol")
    for words in ("4 in all", r"$\alpha$ = 0.5", "SGD", "momentum 0.9", "learning rate 0.02; mu = 0.5"):
        assert words in latex
    assert not re.search("beta|LoRA|rank|prompt|for each source domain|none", latex)
