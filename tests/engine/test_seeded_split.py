"""The split that a run's seed draws, and the other settings that FedCLIP's protocol needs."""

from pathlib import Path
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feddg_bench
from feddg_bench import InputError
from feddg_bench.config.settings import Settings, batches_per_epoch
from feddg_bench.engine.run import Run
from feddg_bench.reporting import suites
from helpers import flags, open_run, record_of, train, write_plugin

SHARES = {"val_share": 0.2, "test_share": 0.2}


def splits_of(run):
    return [[set(run.table.select(at, use).tolist()) for use in ("train", "val", "test")] for at in range(3)]


def test_each_seed_cuts_each_domain_afresh_and_alike_for_every_target(tiny):
    run = open_run("fedavg", tiny, SHARES)
    splits = splits_of(run)
    assert [list(map(len, own)) for own in splits] == [[12, 3, 3], [17, 5, 5], [22, 7, 7]]
    assert [set(shard.train.tolist()) for shard in run.shards] == [own[0] for own in splits]
    assert splits_of(open_run("fedprox", tiny, SHARES, target="a")) == splits
    other = Run(run.job.model_copy(update={"spec": run.spec.at("d", 1)}), torch.device("cpu"))
    assert all(ours[2] != theirs[2] for ours, theirs in zip(splits, splits_of(other), strict=True))


def test_the_data_check_draws_the_split_that_a_run_gets(bench, tiny):
    bench(
        "data",
        "check",
        tiny,
        "--targets",
        "d",
        "--set",
        "val_share=0.2",
        "--set",
        "test_share=0.2",
        "--out",
        ".",
    )
    drawn = [int(line.rpartition(",")[2]) for line in Path("tiny-clients.csv").read_text().splitlines()[1:]]
    run = open_run("fedavg", tiny, SHARES)
    assert drawn == [
        n for shard in run.shards for n in run.table.labels[shard.train].bincount().tolist() if n
    ]


def test_the_mean_over_all_domains_has_the_whole_target_and_each_test_share(tiny):
    frame = train("fedavg", tiny, SHARES | {"val_mean": "equal"})
    record = record_of(frame, "fedavg")
    counts = {name: (sum(own.correct), sum(own.images)) for name, own in record.selected.counts.items()}
    assert {name: images for name, (_, images) in counts.items()} == {"d": 24, "": 15, "a": 3, "b": 5, "c": 7}
    assert frame.all_domains["fedavg"] == pytest.approx(
        fmean(100 * counts[n][0] / counts[n][1] for n in "abcd")
    )
    assert frame.in_domain_test["fedavg"] == pytest.approx(100 * sum(counts[n][0] for n in "abc") / 15)
    for played in record.rounds:
        assert played.source_val == pytest.approx(fmean(client.global_accuracy for client in played.clients))


@pytest.mark.parametrize(("ties", "chosen"), [("later", 2), ("earlier", 0)])
def test_ties_go_where_the_setting_says(tiny, ties, chosen):
    plugin = write_plugin("class Idle(Method):\n    def batches(self, client):\n        return []\n")
    assert train("idle", tiny, {"val_ties": ties}, plugins=plugin)["round"]["idle"] == chosen


def test_a_short_last_batch_is_kept_unless_it_has_one_image(tiny):
    settings = SHARES | {"local_epochs": 1, "rounds": 1, "last_batch": "keep"}
    # 12 = 8 + 4, 17 = 8 + 8 + 1, and 22 = 8 + 8 + 6.
    assert train("fedavg", tiny, settings).steps["fedavg"] == 2 + 2 + 3


@given(st.integers(2, 500), st.integers(2, 64))
def test_the_count_of_kept_batches_is_pytorchs(images, size):
    batches = torch.arange(images).split(size)
    assert batches_per_epoch(Settings(last_batch="keep"), images, size) == sum(
        len(batch) > 1 for batch in batches
    )


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("fedavg", {"test_share": 0.2}, "needs a val_share"),
        ("fedavg", {"val_share": 0.5, "test_share": 0.5}, "no images to train on"),
        ("fedavg", {"val_share": 0.01}, "val_share takes none"),
        ("fedavg", {"val_mean": "equal", "metric": "macro-f1"}, "val_mean has no use"),
        ("fedavg", {"beta2": 0.9}, "beta2 has no use with optimizer=sgd"),
        ("fedavg:eps=0.1,fedavg:optimizer=adam", {}, "no use with optimizer=sgd"),
    ],
)
def test_settings_that_dont_fit_are_refused(tiny, recipe, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(recipe, tiny, settings)


def test_the_fedclip_suite_has_both_readings_and_says_how_it_was_changed(bench, clip, tiny, no_plots):
    text = Path(suites.__file__).with_name("fedclip.toml").read_text()
    Path("own.toml").write_text(
        text.replace("published.pacs", "published.tiny").replace("P =", "b =").replace("S =", "d =")
    )
    changes = flags(tiny, backbone=clip["backbone"], image_size=16)[4:]  # Without the demo preset.
    options = [*changes, "--dataset", tiny, "--jobs", "1"]
    shown = bench("reproduce", "own.toml", *options, "--seeds", "0").out
    assert shown.index("a plain mean over all domains") < shown.index("on the unseen domain alone")
    assert "published§ 95.15 95.46 95.36 94.99 95.24" in shown and "is our inference" in shown
    assert "Gain: over Zero-shot" in shown and "Prompt: “a picture of a {}”." in shown
    assert "Unlike the suite's protocol, this ran with backbone=clip:sha256:" in shown and "rounds=3" in shown
    frame = feddg_bench.report().set_index(["recipe", "target"])
    ours = " ".join(f"{frame.all_domains['fedclip+uniform', target]:.2f}" for target in "abcd")
    assert f"FedCLIP {ours}" in shown
    assert "6 training(s)" in bench("reproduce", "fedclip", *options, "--targets", "a", "--dry-run").out
    assert (
        "sets val_share itself"
        in bench("reproduce", "fedclip", *options, "--set", "val_share=0.1", expect=2).err
    )
