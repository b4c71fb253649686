"""What is drawn is what the records hold. The expected values come from their JSON, by plain loops."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

import pandas as pd
import pytest
from matplotlib.figure import Figure

from helpers import ROOT
from records import store, store_row

STORE = ROOT / "results/reference"


@pytest.fixture
def figures(monkeypatch):
    """The figures of a report, in their order. They are not rendered."""
    drawn = {}
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: drawn.setdefault(id(self), self))
    return drawn.values()


def records(label, clients):
    bodies = [json.loads(file.read_text())["body"] for file in STORE.glob("*/record.json")]
    return [
        body
        for body in bodies
        if f"{body['spec']['method']['label']}+{body['spec']['weighting']['label']}" == label
        and body["spec"]["settings"]["clients_per_domain"] == clients
    ]


def lines_by_legend(figure, axis):
    """Find each line as a reader does: by the legend entry with its colour and dashes."""
    legend = figure.legends[0]
    looks = [(handle.get_color(), handle.get_linestyle()) for handle in legend.legend_handles]
    names = dict(zip(looks, (text.get_text() for text in legend.get_texts()), strict=True))
    return {names[line.get_color(), line.get_linestyle()]: dict(line.get_xydata()) for line in axis.lines}


@pytest.mark.parametrize("clients", [1, 10])
def test_weights_and_gaps_carry_their_own_domains_names(bench, figures, clients):
    bench(
        "report",
        "--results",
        STORE,
        "--methods",
        "ga",
        "--where",
        f"clients_per_domain={clients}",
        "--out",
        ".",
    )
    expected = defaultdict(list)
    for record in records("fedavg+ga", clients):
        for r, played in enumerate(record["rounds"]):
            for client in played["clients"]:
                place = record["spec"]["target"], client["client"].partition("/")[0], r
                expected["weight", *place].append(client["weight"])
                expected["gap", *place].append(client["global_loss"] - client["local_loss"])
    expected = pytest.approx({place: fmean(values) for place, values in expected.items()})

    figure, drawn = list(figures)[2], {}
    targets = {"P": "photo", "A": "art_painting", "C": "cartoon", "S": "sketch"}
    for left, right in zip(figure.axes[::2], figure.axes[1::2], strict=True):
        target = targets[left.get_ylabel().removeprefix("Target ")]
        for column, axis in (("weight", left), ("gap", right)):
            for domain, points in lines_by_legend(figure, axis).items():
                drawn |= {(column, target, domain, r): value for r, value in points.items()}
    assert drawn == expected
    twin = pd.read_csv(next(Path("plots").glob("*-ga-1.csv"))).melt(
        ["target", "domain", "round"], ["weight", "gap"]
    )
    assert twin.set_index(["variable", "target", "domain", "round"]).value.to_dict() == expected


def test_rounds_traffic_and_gains_are_drawn_from_the_records(bench, figures):
    bench("report", "--results", STORE, "--methods", "fedsr,fedsr+ga", "--out", ".")
    rounds, traffic, _, gains = figures
    averages = {}
    for title, label in (("FedSR", "fedsr+size"), ("FedSR + GA", "fedsr+ga")):
        runs = records(label, 1)
        by_seed = [[run for run in runs if run["spec"]["seed"] == seed] for seed in range(3)]
        curve = {
            r: [fmean(run["rounds"][r]["source_val"] for run in own) for own in by_seed] for r in range(10)
        }
        assert lines_by_legend(rounds, rounds.axes[0])[title] == pytest.approx(
            {r: fmean(v) for r, v in curve.items()}
        )
        twin = pd.read_csv(next(Path("plots").glob("*-rounds.csv"))).query("title == @title")
        assert list(twin.sd) == pytest.approx(list(map(stdev, curve.values())))

        averages[title] = fmean(run["selected"]["accuracy"] for run in runs)
        sent = fmean(sum(run["cost"]["up"].values()) + sum(run["cost"]["down"].values()) for run in runs)
        (point,) = (line for line in traffic.axes[0].lines if line.get_label() == title)
        assert list(point.get_xydata()[0]) == pytest.approx([sent / 1e9, averages[title]])
    gain = averages["FedSR + GA"] - averages["FedSR"]
    _, interval, dot = gains.axes[0].lines
    assert [fmean(interval.get_xdata()), *dot.get_xdata()] == pytest.approx([gain, gain])
    assert pd.read_csv(next(Path("plots").glob("*-gains.csv"))).gain[0] == pytest.approx(gain)


def test_our_curves_lie_over_the_official_ones_for_the_rounds_that_ran(bench, figures):
    store_row("fedavg", [(50, 60)], rounds=2)
    bench("report", "--suite", "baselines", "--targets", "P", "--out", ".")
    figure = next(iter(figures))
    lines = lines_by_legend(figure, figure.axes[1])
    assert lines == {"FedAvg, here": {0: 50, 1: 60}, "FedAvg, official": {0: 89.46, 1: 91.74}}


def test_many_recipes_get_small_multiples_that_fit_a_column(bench, figures):
    names = ["fedavg", *(f"m{number}" for number in range(1, 8))]
    for place, name in enumerate(names):
        store("fedavg+uniform" if place == 7 else name, "photo", 0, (place, place + 10), rounds=2)
    bench("report", "--select", "oracle", "--out", ".")
    _, on_target, *_, traffic = figures
    panels = {
        axis.get_title(): {line.get_label(): list(line.get_ydata()) for line in axis.lines}
        for axis in on_target.axes
        if axis.lines
    }
    assert panels == {"FedAvg": {"As named": [0, 10], "+ uniform": [7, 17]}} | {
        f"m{n}": {"FedAvg, for scale": [0, 10], "As named": [n, n + 10]} for n in range(1, 7)
    }
    scores = traffic.axes[0]
    listed = dict(
        zip((t.get_text() for t in scores.get_yticklabels()), scores.lines[0].get_xdata(), strict=True)
    )
    assert listed["m3"] == 13 and listed["FedAvg + uniform"] == 17
    for figure in figures:
        assert figure.get_figwidth() == 3.25 and not figure.get_suptitle()
        assert any("ORACLE" in axis.get_xlabel() for axis in figure.axes)


def test_a_name_that_no_font_has_is_warned_of(bench, figures):
    store("é\U0010fffd", "photo", 0, 50)
    store("жα", "photo", 0, 50)
    warnings = bench("report", "--out", ".").err
    assert warnings.count("No installed font") == 1 and "é\U0010fffd" in warnings and "ж" not in warnings


def test_a_repeated_report_draws_only_what_has_changed(bench, monkeypatch):
    store_row("fedavg", [(50, 60)], rounds=2)
    store_row("fedavg", [(50, 60)], "officehome", rounds=2)
    bench("report", "--out", ".")

    def written():
        return {file: file.stat().st_mtime_ns for file in Path("plots").iterdir()}

    before, saved, save = written(), [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *given, **options: saved.append(save(*given, **options)))
    bench("report", "--out", ".")
    assert not saved and written() == before
    store_row("fedavg", [(50, 60), (70, 80)], rounds=2)
    bench("report", "--out", ".")
    changed = {file.name.partition("-")[0] for file, time in written().items() if time != before[file]}
    assert changed == {"pacs"} and len(saved) == len(list(Path("plots").glob("pacs*.p??")))


def test_blocks_with_the_same_recipes_have_plots_of_their_own(bench):
    rows = ""
    for clients, score in {3: 60, 6: 70}.items():
        store("fedavg", "photo", 0, score, clients=clients)
        rows += f'[[rows]]\nrecipe = "fedavg"\nblock = "{clients} clients"\nsettings.clients = {clients}\n'
    Path("paper.toml").write_text(f"format = 3\n{rows}")
    bench("report", "--suite=paper.toml", "--targets=P", "--out=.")
    drawn = [pd.read_csv(f"plots/paper-pacs-{number}-rounds.csv") for number in (1, 2)]
    assert [own.query("measure == 'target_accuracy'")["mean"].max() for own in drawn] == [60, 70]
