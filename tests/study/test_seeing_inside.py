"""Ablations, logged numbers, TensorBoard and `bench diff`."""

import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import feddg_bench
from feddg_bench import InputError, RunError
from feddg_bench.engine.tensorboard import TensorBoard
from feddg_bench.reporting.plots.studies import sensitivity_plots
from feddg_bench.reporting.report import Report
from feddg_bench.results.loading import load
from helpers import flags, report_file, train, write_plugin

LOGGING = """
class Noting(Method):
    def loss(self, model, batch, client):
        loss = super().loss(model, batch, client)
        with open("losses", "a") as file:
            print(client.round, "abc"[client.index], loss.item(), file=file)
        client.log("weight", client.index + 0.5)
        return loss
    def gradients(self, model, batch, client):
        super().gradients(model, batch, client)
        super().gradients(model, batch._replace(labels=batch.labels.roll(1)), client)
class Vector(Method):
    def finish(self, model, client):
        client.log("bias", model.head.bias)
"""


def test_the_history_has_each_steps_first_loss_and_a_hooks_numbers(bench, tiny):
    train("noting,fedprox", tiny, plugins=write_plugin(LOGGING))
    history = feddg_bench.report("results", history=True)
    noted = (
        pd.read_csv("losses", sep=" ", names=["round", "client", "loss"])[::2]
        .groupby(["round", "client"])
        .loss
    )
    own = history.query("recipe == 'noting'")
    assert list(own.train_loss) == pytest.approx(list(noted.mean())) and history.train_loss.notna().all()
    assert list(own["log.weight"]) == [0.5, 1.5, 2.5] * 3 and history["log.weight"].isna().sum() == 9
    printed = pd.read_csv(io.StringIO(bench("report", "--results", "results", "--history").raw))
    pd.testing.assert_frame_equal(
        printed[["train_loss", "log.weight"]], history[["train_loss", "log.weight"]]
    )
    *_, plot = Report(load([Path("results")])).plots()
    drawn = pd.read_csv(io.StringIO(plot.csv)).query("recipe == 'noting' and name == 'train_loss'")
    assert list(drawn["mean"]) == pytest.approx(list(own.groupby("round").train_loss.mean()))
    with pytest.raises(RunError, match="takes one number"):
        train("vector", tiny, plugins="mine.py")


def test_tensorboard_reads_each_round_once_after_a_stop_before_the_log(tiny, monkeypatch):
    finished, settings = TensorBoard.round_finished, {"rounds": 4, "track_target": False}

    def stopping(observer, run, round, numbers):
        if round == 1:
            raise KeyboardInterrupt
        finished(observer, run, round, numbers)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TensorBoard, "round_finished", stopping)
        train("ga", tiny, settings, log="tensorboard")
    train("ga", tiny, settings, log="tensorboard")
    (folder,) = Path("results/tensorboard").glob("fedavg-ga/d-seed0-*")
    events, history = EventAccumulator(str(folder)).Reload(), feddg_bench.report("results", history=True)
    for tag, column in {
        "source_val": "source_val",
        "train_loss/b": "train_loss",
        "weight/b": "weight",
    }.items():
        assert [event.step for event in events.Scalars(tag)] == [0, 1, 2, 3]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(list(history[column][1::3]))
    assert not any("target" in tag for tag in events.Tags()["scalars"])
    assert (
        json.loads(events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0])["ga.step"] == 0.05
    )
    with pytest.raises(InputError, match="Did you mean 'tensorboard'"):
        train("ga", tiny, log="tensorbord")


def test_a_grid_gives_columns_a_table_and_a_plot_with_intervals(bench, tiny, monkeypatch):
    monkeypatch.setattr(
        "feddg_bench.reporting.report.Report.plots",
        lambda self: [*sensitivity_plots(self.results, self._grid)],
    )
    words = [
        "--methods",
        "fedavg,fedprox",
        "--targets",
        "d",
        "--seeds",
        "0,1",
        "--jobs",
        "1",
        *flags(tiny, rounds=1),
    ]
    printed = bench("run", *words, "--vary", "fedprox.mu=0.01,5", "--vary", "clients-per-domain=1,2").out
    runs = pd.read_csv(report_file("runs.csv"))
    assert len(runs) == 12 and set(runs["fedprox.mu"].dropna()) == {0.01, 5}
    scores = runs[(runs["fedprox.mu"] == 5) & (runs.clients_per_domain == 2)].accuracy
    low, high = stats.t.interval(0.95, 1, scores.mean(), scores.sem())
    assert f"fedprox 5.0 2 {scores.mean():.2f} ± {scores.std():.2f} [{low:.2f}, {high:.2f}]" in printed
    drawn = pd.read_csv(next(report_file("plots").glob("*-vary-fedprox-mu.csv"))).set_index(
        ["recipe", "value"]
    )
    assert len(drawn) == 4 and list(
        drawn.loc[("fedprox (clients_per_domain=2)", 5), ["low", "high"]]
    ) == pytest.approx([low, high])


@pytest.mark.parametrize(
    ("recipe", "grid", "message"),
    [
        ("fedavg", {"fedprox.mu": [1, 2]}, "no recipe has that setting"),
        ("fedprox:mu=3", {"fedprox.mu": [1, 2]}, "does a recipe set it"),
        ("fedavg", {"lr": ["0.1", "1e-1"]}, "Is one repeated"),
        ("fedavg", {"lr": [0.1]}, "two or more values"),
        ("fedavg", {"rounds": [1, 2]}, "by --set and by --vary"),
    ],
)
def test_a_grid_that_would_be_ignored_is_refused(tiny, recipe, grid, message):
    with pytest.raises(InputError, match=message):
        train(recipe, tiny, vary=grid)


def test_diff_names_what_differs_and_nothing_else(bench, tiny):
    first = train("fedavg", tiny).iloc[0]
    second = train("fedavg", tiny, {"lr_schedule": "cosine", "precision": "bf16"}).iloc[0]
    printed = bench("diff", first.run[:6], f"results/{second.run}", "--results", "results").out
    for words in (
        "lr_schedule step cosine",
        "Environment. A B --------- ---- ---- precision fp32 bf16",
        "The same in both: code",
        f"{first.accuracy:.2f} {second.accuracy:.2f}",
    ):
        assert words in printed
    recalls = [float(found) for found in re.findall(r"d (?:cat|dog|owl) (\S+)", printed)]
    assert len(recalls) == 3 and sum(recalls) / 3 == pytest.approx(first.accuracy, abs=0.01)
    assert "momentum" not in printed and "first differ in round" in printed
    assert "equal in the 3 round(s)" in bench("diff", first.run, first.run, "--results", "results").out
    assert (
        "No run's id starts with 'zz'" in bench("diff", "zz", first.run, "--results", "results", expect=2).err
    )
