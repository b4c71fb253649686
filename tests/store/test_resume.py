"""Nothing is lost: real signals, a real write error, damaged files and two commands on one store."""

import json
import resource
import signal
from pathlib import Path

import psutil
import pytest

import feddg_bench
from feddg_bench import InputError
from feddg_bench.engine.loop import Loop
from feddg_bench.engine.run import Run
from feddg_bench.store.runs import run_folders
from helpers import flags, open_run, outcomes, start, train, wait_for, write_plugin

# FedSR, with traps that files in the working folder arm.
TRAPPED = """
import feddg_methods.algorithms.fedsr

def trap(name):
    if Path(name).exists():
        Path(name).unlink()
        os.kill(os.getpid(), signal.SIGKILL)

def fsync(descriptor, real=os.fsync):
    if "/model.2." in "".join(str(file) for file in Path("results").rglob("*.partial")).replace("/.", "/"):
        trap("kill in a save")
    real(descriptor)

if Path("kill in a save").exists():
    os.fsync = fsync

class Trapped(feddg_methods.algorithms.fedsr.FedSR):
    def finish(self, model, client):
        with open("trained", "a") as log:
            print(client.round, client.index, file=log)
        if (client.round, client.index) == (1, 1):
            trap("kill in a round")
            while Path("hold").exists():
                Path(f"held-{os.getpid()}").touch()
                time.sleep(0.05)
"""


@pytest.fixture
def sweep(tiny, no_plots):
    plugin = write_plugin(TRAPPED)

    class Sweep:
        def command(self, seeds="0", jobs=1):
            where = ["--targets", "d", "--seeds", seeds, "--jobs", jobs, "--results", "results"]
            return ["run", "--methods", "trapped+ga", "--plugin", plugin, *flags(tiny), *where]

        def matches_an_unbroken_run(self, seeds="0"):
            train("trapped+ga", tiny, seeds=seeds, plugins=plugin, results="unbroken")
            return outcomes("results") == outcomes("unbroken")

    return Sweep()


def trained():
    return Path("trained").read_text().splitlines()


def test_sigkill_in_a_round_and_in_a_save(sweep, bench):
    for trap in ("kill in a round", "kill in a save"):
        Path(trap).touch()
        assert start(*sweep.command()).wait() == -signal.SIGKILL
        assert not Path(trap).exists()
    assert list(Path("results").rglob("*.partial"))
    assert "stopped 2/3" in bench("status", "--results", "results").out
    bench(*sweep.command())
    assert [trained().count(f"{r} 0") for r in range(3)] == [1, 2, 2]
    assert sweep.matches_an_unbroken_run()
    assert len(feddg_bench.report("results", history=True)) == 9
    assert not list(Path("results").rglob("*.partial"))


@pytest.mark.parametrize(("stop", "jobs"), [(signal.SIGINT, 2), (signal.SIGTERM, 1), (signal.SIGKILL, 2)])
@pytest.mark.slow
def test_a_stopped_command_leaves_no_worker_and_resumes(sweep, bench, stop, jobs):
    Path("hold").touch()
    process = start(*sweep.command("0-2", jobs))
    try:
        wait_for(lambda: len(list(Path().glob("held-*"))) == jobs, process)
        workers = psutil.Process(process.pid).children()
        assert f"{jobs} running, {3 - jobs} queued" in bench("status", "--results", "results").out
        process.send_signal(stop)
        _, message = process.communicate()
        wait_for(
            lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers), seconds=20
        )
    finally:
        Path("hold").unlink()
    if stop != signal.SIGKILL:
        assert (
            process.returncode == 128 + stop
            and "Repeat the command" in message
            and "Traceback" not in message
        )
    assert "3 stopped" in bench("status", "--results", "results").out
    bench(*sweep.command("0-2"))
    assert trained().count("0 0") == 3
    assert sweep.matches_an_unbroken_run("0-2")


@pytest.mark.slow
def test_a_killed_workers_run_goes_on_in_another(sweep, bench):
    Path("kill in a round").touch()
    assert "tried again. Its worker was killed" in bench(*sweep.command("0-2", jobs=2)).err
    assert trained().count("0 0") == 3
    assert sweep.matches_an_unbroken_run("0-2")


@pytest.mark.slow
def test_two_commands_on_one_store_train_each_run_once(sweep):
    Path("hold").touch()
    processes = [start(*sweep.command("0-3")) for _ in range(2)]
    try:
        wait_for(lambda: len(list(Path().glob("held-*"))) == 2, processes[0])
    finally:
        Path("hold").unlink()
    tables = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert tables[0] == tables[1] and "missing" not in tables[0]
    assert len(trained()) == 4 * 9


def stop_at(monkeypatch, round, action):
    play = Loop.play
    monkeypatch.setattr(Loop, "play", lambda self, r: (r == round and action()) or play(self, r))


def interrupt():
    raise KeyboardInterrupt


def test_a_full_disk_fails_cleanly_and_resumes(sweep, bench):
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        stop_at(patch, 2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, unlimited[1])))
        patch.setattr("feddg_bench.reporting.report.Report.write", lambda *_: None)
        try:
            message = bench(*sweep.command(), expect=1).err
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    assert "No room to write" in message and "client-0" in message
    bench(*sweep.command())
    assert trained().count("1 0") == 1 and sweep.matches_an_unbroken_run()


@pytest.fixture
def interrupted(tiny):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 2, interrupt)
        train("fedsr+ga", tiny)
    return next(Path("results").glob("*/checkpoint"))


@pytest.mark.parametrize(
    "victim", ["state.json", "history.jsonl", "client-1.1.safetensors", "model.1.safetensors"]
)
@pytest.mark.parametrize(
    "harm", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"7" + data[-8:]]
)
def test_a_damaged_checkpoint_is_named_and_not_used(tiny, interrupted, logged, victim, harm):
    (interrupted / victim).write_bytes(harm((interrupted / victim).read_bytes()))
    train("fedsr+ga", tiny)
    assert any(victim in line and "damaged" in line for line in logged)
    train("fedsr+ga", tiny, results="unbroken")
    assert outcomes("results") == outcomes("unbroken")


def test_another_learning_rate_does_not_reuse_the_checkpoint(tiny, interrupted):
    other = train("fedsr+ga", tiny, {"lr": 0.01})
    assert list(other.model_sha256) == list(
        train("fedsr+ga", tiny, {"lr": 0.01}, results="fresh").model_sha256
    )
    assert interrupted.exists()


def test_a_resume_under_other_conditions_says_so(tiny, interrupted, logged):
    train("fedsr+ga", tiny, threads=2)
    assert any("threads was 1, is 2" in line for line in logged)


def test_a_stop_just_after_the_record_leaves_no_checkpoint_for_good(tiny):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("feddg_bench.engine.execute.discard", lambda _: interrupt())
        train("fedavg", tiny)
    [checkpoint] = Path("results").glob("*/checkpoint")
    before = outcomes("results")
    train("fedavg", tiny)
    assert not checkpoint.exists() and outcomes("results") == before


def test_finished_runs_are_skipped(tiny, monkeypatch):
    first = train("fedavg", tiny)
    monkeypatch.delattr(Run, "train")
    assert train("fedavg", tiny).equals(first)


@pytest.mark.parametrize(
    "harm",
    [lambda text: text[:200], lambda text: text.replace('"accuracy":', '"accuracy":1', 1), lambda _: ""],
)
def test_a_damaged_record_is_named_never_read_and_redone(tiny, bench, harm):
    good = train("fedavg", tiny)
    file = next(Path("results").glob("*/record.json"))
    file.write_text(harm(file.read_text()))
    result = bench("report", "--results", "results")
    assert str(file) in result.err and "fedavg missing" in result.out
    assert "1 damaged" in bench("status", "--results", "results").out
    assert list(train("fedavg", tiny).model_sha256) == list(good.model_sha256)
    assert file.with_name("record.json.damaged").exists()


def test_a_reformatted_record_opens_and_a_newer_one_is_left_alone(tiny):
    good = train("fedavg", tiny)
    file = next(Path("results").glob("*/record.json"))
    stored = json.loads(file.read_text())
    file.write_text(json.dumps(stored, indent=2, sort_keys=True), newline="\r\n")
    assert feddg_bench.report("results").accuracy[0] == good.accuracy["fedavg"]
    file.write_text(json.dumps(stored | {"format": 99}))
    with pytest.raises(InputError, match="newer feddg-bench"):
        train("fedavg", tiny)
    assert json.loads(file.read_text())["format"] == 99


def test_run_ids_never_change():
    """Users' stores are found by these. A new setting must leave the ids of runs that don't use it alone."""
    data = Path("two")
    for number, (domain, label) in enumerate((d, c) for d in "ad" for c in "xy" for _ in range(3)):
        (data / domain / label).mkdir(parents=True, exist_ok=True)
        (data / domain / label / f"{number}.pgm").write_bytes(b"P5 1 1 255 " + bytes([number]))
    assert open_run("fedsr+ga", data).spec.id == "59f12ee529d310b7"


def test_stopping_at_a_round_and_going_on_is_an_unbroken_run(tiny):
    settings = {"rounds": 5, "augmentation": "paper"}  # The rate falls in round 4 of the whole schedule.
    for until in (1, 1, 4):
        train("scaffold+ga", tiny, settings, until_round=until)
        (folder,) = run_folders(Path("results"))
        assert folder.rounds_done() == until and not folder.record()
    train("scaffold+ga", tiny, settings)
    train("scaffold+ga", tiny, settings, results="unbroken")
    assert outcomes("results") == outcomes("unbroken")
    with pytest.raises(InputError, match="between 1 and the schedule's 5"):
        train("fedavg", tiny, settings, until_round=6)


def test_a_late_round_writes_no_more_than_an_early_one(tiny):
    run, written = open_run("fedavg", tiny, {"rounds": 40, "local_steps": 1}), []
    for until in (2, 3, 38, 39):
        run.train(until)
        folder = run.folder.checkpoint_folder
        written.append(((folder / "state.json").stat().st_size, (folder / "history.jsonl").read_bytes()))
    assert written[3][0] < 1.1 * written[0][0]
    assert written[3][1].startswith(written[2][1]) and written[3][1].count(b"\n") == 39


def test_half_a_line_of_history_from_a_kill_is_written_over(tiny, interrupted):
    with (interrupted / "history.jsonl").open("a") as history:
        history.write('{"source_val": 9')
    train("fedsr+ga", tiny)
    train("fedsr+ga", tiny, results="unbroken")
    assert outcomes("results") == outcomes("unbroken")
