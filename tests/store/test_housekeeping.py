"""Merging, pruning and verifying stores, and the models that runs keep."""

import itertools
import os
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench.reporting.tables.table import size_text
from feddg_bench.results.selection import SOURCE_VAL
from feddg_bench.store import documents
from feddg_bench.store.merge import merge
from feddg_bench.store.prune import prune
from feddg_bench.store.queue import live_command
from feddg_bench.store.runs import run_folders
from feddg_bench.store.verify import verify
from helpers import ROOT, flags, outcomes, train


@pytest.fixture(scope="module", autouse=True)
def first_round_is_best():
    """So that the selected model is not the last one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "feddg_bench.engine.run.SOURCE_VAL", replace(SOURCE_VAL, merit=lambda played: -played.bytes_sent)
        )
        yield


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    """Two finished runs, each with a stage, and one that is paused."""
    store = tmp_path_factory.mktemp("stores") / "original"
    train("fedavg+dsbn", tiny, seeds="0-1", results=store)
    train("fedavg", tiny, seeds=2, results=store, until_round=1)
    assert len(list(store.glob("*/model-*"))) == 4
    return store


@pytest.fixture
def store(original):
    return Path(shutil.copytree(original, "store"))


def finished(store):
    return [folder for folder in run_folders(Path(store)) if folder.record_file.exists()]


def contents(store, pattern="*"):
    files = [file for file in Path(store).rglob(pattern) if file.is_file() and file.suffix != ".lock"]
    return {str(file.relative_to(store)): file.read_bytes() for file in files}


def results_in(store):
    return contents(store, "record.json") | contents(store, "stage-*.json") | contents(store, "model-*")


def selected_file(folder):
    return folder.model_file(folder.record().selected.model_sha256)


def flip(file):
    data = bytearray(file.read_bytes())
    data[-20] ^= 1
    file.write_bytes(data)


def is_killed_at(step, action):
    """Do an action in a child process that gets SIGKILL just before its nth change to the disk."""
    if not (child := os.fork()):
        try:
            steps = itertools.count()
            for name in ("replace", "unlink", "rmdir"):

                def change(*arguments, real=getattr(os, name), **options):  # noqa: B008
                    if next(steps) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*arguments, **options)

                setattr(os, name, change)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def test_merge_copies_finished_runs_byte_for_byte(store, bench):
    before = contents(store)
    printed = bench("store", "merge", store, "--results", "all").out
    assert "Copied 2 run(s)" in printed and "1 unfinished" in printed
    assert results_in("all") == results_in(store) and contents(store) == before
    printed = bench("store", "merge", store, "--results", "all").out
    assert "Copied 0 run(s)" in printed and printed.count("the same result on both sides") == 2


def test_merge_never_overwrites_a_run(store, bench):
    bench("store", "merge", store, "--results", "all")
    folder = finished(store)[0]
    record = folder.record()
    other = record.selected.model_copy(update={"accuracy": 12.34, "model_sha256": "f" * 64})
    documents.write(folder.record_file, record.model_copy(update={"selected": other}))
    before = contents("all")
    printed = bench("store", "merge", store, "--results", "all").out
    assert f"(model {record.selected.model_sha256[:8]}" in printed and "(model ffffffff" in printed
    assert contents("all") == before


def test_merge_leaves_out_what_is_damaged_or_in_use(store, bench):
    first, second = finished(store)
    flip(first.record_file)
    flip(selected_file(second))
    printed = bench("store", "merge", store, "--results", "all", expect=1).out
    assert str(first.record_file) in printed and str(selected_file(second)) in printed
    [copy] = finished("all")
    assert copy.id == second.id and not verify(Path("all")).problems
    with copy.lock():
        assert "1 in use" in bench("store", "merge", store, "--results", "all", expect=1).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("store stor --results all", "does not exist"),
        (". --results all", "Did you mean 'store'"),
        ("store --results ./store", "is the store to merge into"),
        ("store --results all --results more", "takes one --results"),
    ],
)
def test_a_mistaken_merge_copies_nothing(store, bench, arguments, message):
    assert message in bench("store", "merge", *arguments.split(), expect=2).err
    assert not Path("all").exists()


def test_a_kill_at_any_step_of_a_merge_loses_nothing(store):
    whole = results_in(store)
    for step in itertools.count():
        target = Path(f"target-{step}")
        if not is_killed_at(step, lambda: list(merge([store], target))):  # noqa: B023
            break
        assert results_in(store) == whole and not verify(target).problems
        for folder in finished(target):
            assert results_in(folder.path) == results_in(store / folder.id)
        list(merge([store], target))
        assert results_in(target) == whole
    assert step >= len(whole)


def litter(store):
    folder = finished(store)[0]
    paused = next(store.glob("*/checkpoint"))
    shutil.copytree(paused, folder.checkpoint_folder)
    left = [folder.path / ".record.json.0a0a0a0a.partial", paused / ".model.1.safetensors.0a0a0a0a.partial"]
    left += [store / f"commands/{'d' * 32}.lock", folder.lock_file, folder.model_file("0" * 16)]
    for file in left:
        file.write_text("x")
    return [*left, folder.checkpoint_folder]


def test_prune_lists_until_it_is_confirmed_and_keeps_every_score(store, bench, tiny):
    left, scores = litter(store), feddg_bench.report(store, select="last")
    before = contents(store)
    listed = bench("store", "prune", "--results", store).raw.splitlines()
    assert "Add --yes" in listed[-1] and contents(store) == before and all(map(Path.exists, left))
    assert bench("store", "prune", "--results", store, "--yes").raw.splitlines()[:-1] == listed[:-1]
    assert not any(map(Path.exists, left))
    assert sorted(store.glob("*/model-*")) == [selected_file(folder) for folder in finished(store)]
    assert "Nothing to remove" in bench("store", "prune", "--results", store, "--yes").out

    bench("store", "prune", "--results", store, "--keep-models", "none", "--yes")
    assert not list(store.glob("*/model-*")) and feddg_bench.report(store, select="last").equals(scores)
    assert "stopped 1/3" in bench("status", "--results", store).out and not verify(store).problems


def test_prune_passes_over_live_runs_and_what_it_cannot_judge(store):
    running, queued = finished(store)
    before = results_in(store)
    with running.lock(), live_command(store) as command:
        queued.note_claim(queued.claim().model_copy(update={"command": command}))
        writing = running.path / ".model-0.safetensors.0a0a0a0a.partial"
        writing.touch()
        list(prune(store, "none", confirmed=True))
        assert results_in(store) == before and writing.exists() and running.is_running()
        assert len(list(store.glob("commands/*"))) == 1

    needed = selected_file(queued)
    queued.stage_files()[0].unlink()
    flip(running.record_file)
    list(prune(store, "none", confirmed=True))
    assert needed.exists() and contents(running.path, "model-*").keys() == {
        Path(n).name for n in before if n.startswith(f"{running.id}/model")
    }


def test_a_kill_at_any_step_of_pruning_loses_nothing(original):
    checkpoint = next(original.glob("*/checkpoint")).relative_to(original)
    for step in itertools.count():
        store = Path(shutil.copytree(original, f"store-{step}"))
        litter(store)
        if not is_killed_at(step, lambda: list(prune(store, "selected", confirmed=True))):  # noqa: B023
            break
        assert not verify(store).problems and all(
            selected_file(folder).exists() for folder in finished(store)
        )
        for pattern in ("record.json", "stage-*"):
            assert contents(store, pattern) == contents(original, pattern)
        assert contents(store / checkpoint, "[!.]*") == contents(original / checkpoint)
        list(prune(store, "selected", confirmed=True))
        assert not list(prune(store, "selected", confirmed=False))
    assert step > 10


@pytest.mark.parametrize(
    "pattern", ["record.json", "stage-*", "model-*", "plan.json", "state.json", "history.jsonl", "model.0.*"]
)
def test_verify_names_a_flipped_bit_and_its_remedy_works(original, store, bench, tiny, pattern):
    assert "found no problem" in bench("store", "verify", "--results", store).out
    flip(victim := next(store.rglob(pattern)))
    before = contents(store)
    [problem, _] = bench("store", "verify", "--results", store, expect=1).raw.splitlines()
    assert str(victim) in problem and contents(store) == before
    if "bench store merge" in problem:
        bench("store", "merge", original, "--results", store)
        assert results_in(store).items() >= results_in(original).items()
    elif "delete it" in problem:
        victim.unlink()
    else:
        train("fedavg", tiny, seeds=2, results=store, until_round=2)
    bench("store", "verify", "--results", store)


@pytest.mark.parametrize(("keep", "models"), [("selected", 2), ("none", 0)])
def test_runs_keep_fewer_models_and_the_same_scores(original, tiny, keep, models):
    frame = train("fedavg+dsbn", tiny, seeds="0-1", keep_models=keep)
    assert len(list(Path("results").glob("*/model-*"))) == models
    assert outcomes("results").keys() == {folder.id for folder in finished(original)}
    assert list(frame.accuracy) == list(train("fedavg+dsbn", tiny, seeds="0-1", results=original).accuracy)


def test_a_model_that_was_not_kept_is_explained_and_can_be_got_back(tiny, bench, no_plots):
    run = ["run", *flags(tiny), "--targets", "d", "--seeds", "0", "--methods"]
    bench(*run, "fedavg", "--keep-models", "none")
    for command in ("export", "diagnose"):
        assert re.search("was not kept.*bench store merge", bench(command, expect=2).err)
    bench(*run, "fedavg", "--results", "again")
    assert "Added 0 stage score(s) and" in bench("store", "merge", "again").out
    bench(*run, "tent")
    bench("export")


def test_status_shows_sizes_and_several_stores(store, bench):
    bench("store", "merge", store, "--results", "all")
    printed = bench("status", "--results", store, "--results", "all", "--results", "./all").out
    size = sum(map(len, contents("all").values()))
    assert "store: 2 done, 1 stopped." in printed and printed.count("all: 2 done.") == 1
    assert f"all: 2 done. {size_text(size)} on disk" in printed
    assert size_text(sum(map(len, contents(finished("all")[0].path).values()))) in printed


def test_a_store_of_release_1_can_be_verified_merged_and_pruned(bench):
    old = ROOT / "tests/release1/stored"
    for name in ("finished", "unfinished"):
        assert "no problem" in bench("store", "verify", "--results", old / name).out
    bench("store", "merge", old / "finished", "--results", "new")
    assert results_in("new") == results_in(old / "finished")
    bench("store", "prune", "--results", "new", "--keep-models", "none", "--yes")
    assert feddg_bench.report("new").equals(feddg_bench.report(old / "finished"))


def test_auxiliary_networks_and_logs_go_only_when_every_run_is_finished(store):
    paused = next(store.glob("*/checkpoint"))
    network = shutil.copytree(paused, store / "auxiliary" / ("0a" * 8) / "checkpoint")
    log = store / "slurm/1_0_log.out"
    log.parent.mkdir()
    log.touch()
    log.with_name("1_0_receipt.json").touch()
    list(prune(store, "none", confirmed=True))
    assert network.exists() and log.exists() and verify(store).checkpoints == 2
    shutil.rmtree(paused.parent)
    list(prune(store, "selected", confirmed=True))
    assert network.exists() and not log.exists()
    list(prune(store, "none", confirmed=True))
    assert not network.exists()
