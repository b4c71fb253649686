"""Fixed roles, metrics and reference rows, from training to the table."""

import random
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, recall_score

import feddg_bench
from feddg_bench import InputError
from feddg_bench.results.metrics import BALANCED_ACCURACY, MACRO_F1
from feddg_bench.results.selection import SOURCE_VAL, VAL_DOMAIN
from feddg_bench.store.records import ClassCounts, Round
from feddg_bench.store.runs import run_folders
from helpers import ROOT, flags, open_run, record_of, train

STORE = "results/runs"


def counted(labels, guesses):
    pairs = list(zip(labels, guesses, strict=True))
    return ClassCounts(
        images=[labels.count(k) for k in range(4)],
        predicted=[guesses.count(k) for k in range(4)],
        correct=[pairs.count((k, k)) for k in range(4)],
    )


def test_a_class_that_is_only_predicted_adds_no_term():
    assert MACRO_F1.read(counted([0, 0, 1, 1], [0, 2, 1, 1])) == pytest.approx(83.3333, abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2), st.integers(0, 9))
def test_metrics_of_added_counts_are_scikit_learns(pairs, cut):
    labels, guesses = map(list, zip(*pairs, strict=True))
    counts = counted(labels[:cut], guesses[:cut]) + counted(labels[cut:], guesses[cut:])
    for metric, theirs in ((MACRO_F1, f1_score), (BALANCED_ACCURACY, recall_score)):
        expected = theirs(labels, guesses, labels=sorted(set(labels)), average="macro", zero_division=0)
        assert metric.read(counts) == pytest.approx(100 * expected)


def test_ties_go_to_the_earlier_round_only_on_a_validation_domain():
    history = [
        Round(source_val=score, val_domain=score, target_accuracy=None, bytes_sent=0, clients=[], notes=[])
        for score in (1, 5, 5, 2)
    ]
    assert (VAL_DOMAIN.choose(history), SOURCE_VAL.choose(history)) == (1, 2)


def shuffled(tiny, domain):
    root, shuffle = shutil.copytree(tiny, Path(f"shuffled-{domain}")), random.Random(0)
    for number, file in enumerate(sorted(root.glob(f"{domain}/*/*"))):
        file.rename(root / domain / shuffle.choice(["cat", "dog", "owl"]) / f"moved{number}.png")
    return root


def test_held_out_labels_reach_no_model(tiny):
    def record(data):
        frame = train("ga", data, {"rounds": 6, "clients": 4}, sources="a,b", val_domains="c")
        return record_of(frame, "fedavg+ga")

    def training(record):
        rounds = [(played.source_val, played.clients) for played in record.rounds]
        return rounds, record.last.model_sha256, record.selected.model_sha256

    def choice(record):
        return [played.val_domain for played in record.rounds], record.by_val_domain.model_sha256

    honest, other_target, other_validation = map(record, [tiny, shuffled(tiny, "d"), shuffled(tiny, "c")])
    assert training(honest) == training(other_target) == training(other_validation)
    assert choice(honest) == choice(other_target) and choice(honest)[0] != choice(other_validation)[0]
    assert honest.last.accuracy == other_validation.last.accuracy != other_target.last.accuracy


def test_fixed_sources_train_once_for_all_targets_and_resume(bench, tiny, no_plots):
    options = {"sources": "b,a", "targets": (), "results": STORE}
    train("fedavg,tent", tiny, until_round=1, **options)
    (command,) = [line for line in bench("report").raw.splitlines() if "--methods tent" in line]
    bench(*shlex.split(command)[1:], "--jobs", "1")
    both = feddg_bench.report().set_index(["recipe", "target"])
    assert len(run_folders(Path(STORE))) == 1 and list(both.state) == ["done"] * 4
    history = feddg_bench.report(history=True, methods="fedavg", where={"sources": "B,A"})
    for target in "cd":
        alone = train("fedavg,tent", tiny, sources="a,b", targets=target)
        for recipe in alone.index:
            assert both.loc[recipe, target].accuracy == alone.accuracy[recipe]
            assert both.loc[recipe, target].model_sha256 == alone.model_sha256[recipe]
        own = [played.target_accuracy for played in record_of(alone, "fedavg").rounds]
        assert list(history[history.target == target].target_accuracy[::2]) == own


def test_a_validation_domain_alone_leaves_the_others_out_in_turn(tiny):
    frame = train("fedavg", tiny, {"rounds": 1}, val_domains="c", targets=())
    assert list(frame.target) == ["a", "b", "d"] and frame.run.nunique() == 3
    assert all(len(f.record().client_sizes) == 2 for f in run_folders(Path("results")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": "a,d"}, "d is a source, so it can't be a target"),
        ({"val_domains": "d"}, "d is a validation domain"),
        ({"sources": "a,b", "val_domains": "b"}, "both a source and a validation domain"),
        ({"sources": "a,b,c,d", "targets": ()}, "none is left as the target"),
        ({"val_domains": "a,b,c"}, "no source is left"),
        ({"sources": "a,e"}, "Unknown domain 'e'"),
        ({"select": "val-domain"}, "needs a validation domain"),
        ({"split": "fxed"}, "Did you mean 'fixed'"),
    ],
)
def test_bad_roles_are_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        train("fedavg", tiny, **options)
    assert not Path("results").exists()


def test_macro_f1_is_scikit_learns_on_the_exported_model(bench, tiny):
    data = shuffled(tiny, "d")
    train("fedavg", data, {"rounds": 5, "metric": "macro-f1"}, val_domains="c", results=STORE)
    for rule in ("source-val", "val-domain"):
        bench("export", "--select", rule)
        model, run = feddg_bench.load_model("model.safetensors"), feddg_bench.report(select=rule).iloc[0]

        def f1(domain, average="macro", model=model):
            files = sorted(data.glob(f"{domain}/*/*"))
            return 100 * f1_score([file.parent.name for file in files], model.predict(files), average=average)

        assert run.macro_f1 == pytest.approx(f1("d")) and run.val_domain == pytest.approx(f1("c"))
        assert run.accuracy == pytest.approx(f1("d", "micro")) and run.accuracy != run.macro_f1
        printed = bench("report", "--select", rule, "--per-class").out
        assert f"fedavg {run.macro_f1:.2f}" in printed and "Macro-F1 (%)" in printed
        assert "d cat {:.2f} d dog {:.2f} d owl {:.2f}".format(*f1("d", None)) in printed
    assert "Source val (macro-F1)" in bench("report", "--metric", "accuracy").out


def test_source_validation_adds_the_clients_counts_first(tiny):
    run = open_run("fedavg", tiny, {"rounds": 1, "metric": "macro-f1", "clients": 6})
    loop, images = run.train(), torch.cat([shard.val for shard in run.shards])
    guesses = run.task.replica.load(loop.server.model).eval()(next(run.table.load([images]))).argmax(1)
    expected = 100 * f1_score(run.table.labels[images], guesses, average="macro")
    assert loop.checkpoint.history[0].source_val == pytest.approx(expected)


def test_release_1s_records_say_that_their_counts_are_missing(bench):
    old = ["report", "--results", ROOT / "tests/release1/stored/finished"]
    assert "counts by class are missing" in bench(*old, "--metric", "macro-f1", expect=2).err
    assert "counts by class are missing" in bench(*old, "--per-class").out


def test_a_search_can_choose_by_the_validation_domain(tiny):
    options = {"dataset": tiny, "preset": "demo", "seeds": 0, "jobs": 1, "device": "cpu"}
    roles = {"sources": "a", "val_domains": "b", "select": "val-domain"}
    chosen = feddg_bench.tune(
        "fedavg", trials=3, settings={"rounds": 2, "local_steps": 2}, **options, **roles
    )
    scores = [max(r.val_domain for r in folder.record().rounds) for folder in run_folders(Path(STORE))]
    assert len(scores) == 3 and list(chosen.target) == ["c", "d"] and set(chosen.val_domain) == {max(scores)}


def test_with_one_source_both_references_are_fedavg(tiny):
    frame = train("fedavg,pooled,single-source", tiny, sources="b")
    assert frame.model_sha256.nunique() == 1 and list(frame.bytes_up > 0) == [True, False, False]
    with pytest.raises(InputError, match="pooled is a reference row"):
        train("pooled+ga", tiny)


def test_references_stand_in_the_table_and_never_win(bench, tiny):
    frame = train("fedavg,fedavg+ga,pooled,single-source", tiny, {"rounds": 2}, results=STORE, reports="out")
    assert len(run_folders(Path(STORE))) == 6 and frame.steps["pooled"] == frame.steps["fedavg"]
    assert record_of(frame, "pooled", STORE).client_sizes == {"all sources": 15 + 24 + 33}
    singles = frame.loc["single-source"]
    assert list(singles.source) == ["a", "b", "c"] and set(feddg_bench.report().target) == {"d"}
    alone = train("fedavg", tiny, {"rounds": 2}, sources="b").iloc[0]
    assert (alone.model_sha256, alone.accuracy) == (singles.model_sha256.iloc[1], singles.accuracy.iloc[1])
    lines = bench("report", "--format", "markdown").raw.splitlines()
    pooled, single = [line for line in lines if "(not federated)" in line][:2]
    assert f"| {singles.accuracy.mean():.2f} |" in single and "**" not in pooled + single
    best = feddg_bench.report(select="oracle", methods="single-source").accuracy.max()
    assert f"single-source {best:.2f}" in bench("report", "--select", "oracle").out
    more = train("single-source", tiny, {"rounds": 2}, targets="a,b,c,d", results=STORE)
    assert len(more) == 12 and len(run_folders(Path(STORE))) == 7


def test_the_iclr_suite_has_its_roles_and_rule(bench, tiny, no_plots):
    suite = (ROOT / "bench/feddg_bench/reporting/suites/iclr2024.toml").read_text()
    for name, ours in {"cartoon": "a", "sketch": "b", "art_painting": "c", "= 100": "= 4"}.items():
        suite = suite.replace(name, ours)
    Path("small.toml").write_text(suite)
    printed = bench("reproduce", "small.toml", *flags(tiny, rounds=1), "--seeds", "0", "--jobs", "1").out
    assert "λ = 0.1" in printed and "on the validation domains" in printed and "missing" not in printed
    assert printed.count("Gains, in") == 3 and printed.count("domain_mix=0.1") == 2
    assert sorted(feddg_bench.report().domain_mix) == [0] * 4 + [0.1] * 9 + [1] * 9
