"""What a sweep does about broken workers, broken recipes and locks that others hold."""

import itertools
import threading
from collections import Counter
from pathlib import Path

import pytest
from filelock import FileLock

from feddg_bench import RunError
from feddg_bench.engine.execute import execute
from feddg_bench.engine.jobs import Outcome
from feddg_bench.launch.backlog import Backlog
from feddg_bench.launch.pool import Lost, Pool, Ready, Room
from feddg_bench.store.runs import auxiliary_folders
from helpers import flags, plan_of, train, wait_for, write_plugin

DONE = {"state": "done"}


def failed(reason="CUDA error: uncorrectable ECC error", **more):
    return {"state": "failed", "reason": reason, **more}


class Site:
    """Workers that answer as `behave(place, job)` says. Failures come at once, and a success only when
    nothing else is left to happen, as when runs take hours."""

    def __init__(self, places, behave):
        self.free, self.behave, self.attempts = list(places), behave, []
        self.size, self.training = Room(len(places), len(set(places))), []

    def room(self):
        if self.training and self.events.empty():
            self.events.put(self.training.pop(0))
        return self.size

    def start_worker(self, events):
        self.events = events
        return Worker(self, self.free.pop(0))


class Worker:
    def __init__(self, site, place):
        self.site, self.place = site, place
        site.events.put((self, Ready(place)))

    def give(self, job):
        self.site.attempts.append((self.place, job.spec.id))
        answer = self.site.behave(self.place, job)
        event = (self, answer if isinstance(answer, Lost) else Outcome(run=job.spec.id, **answer))
        (self.site.training.append if answer is DONE else self.site.events.put)(event)

    def stop(self):
        self.site.free.append(self.place)


@pytest.fixture(scope="module")
def jobs(tiny, tmp_path_factory):
    results = tmp_path_factory.mktemp("results")
    return plan_of("fedavg,fedsr", tiny, seeds="0-19", results=results).jobs


@pytest.fixture
def work(jobs, monkeypatch):
    monkeypatch.setattr("feddg_bench.launch.pool.POLL_SECONDS", 0)

    def work(places, behave):
        work.site, reported = Site(places, behave), []
        backlog = Backlog(jobs, reported.append)
        Pool(backlog, work.site).run()
        assert sorted(outcome.run for outcome in reported) == sorted(job.spec.id for job in jobs)
        assert sorted(work.site.free) == sorted(places), "No worker is left running."
        return backlog.failures

    return work


@pytest.mark.parametrize("fault", [failed(), Lost("Its worker was killed.")])
@pytest.mark.parametrize(
    ("places", "broken"), [("ab", "a"), ("abab", "b"), ("abc", "ab"), ("abcdabcd", "abc")]
)
def test_broken_places_are_set_aside_and_fail_no_run(work, logged, places, broken, fault):
    assert not work(places, lambda place, job: fault if place in broken else DONE)
    tried = Counter(place for place, _ in work.site.attempts)
    assert all(tried[place] <= 2 + places.count(place) for place in broken)
    assert sorted(line[0] for line in logged if "set aside" in line) == list(broken)


def test_a_mishap_is_retried_also_where_there_is_one_place(work):
    answers = itertools.chain([failed()], itertools.repeat(DONE))
    assert not work("aa", lambda place, job: next(answers))
    assert len(work.site.attempts) == 41


@pytest.mark.parametrize("places", ["aa", "abab", "abcdef"])
def test_a_broken_recipe_does_not_stop_the_others(work, places):
    failures = work(places, lambda place, job: failed() if job.spec.method.name == "fedsr" else DONE)
    assert len(failures) == 20
    assert max(Counter(run for _, run in work.site.attempts).values()) <= 4


@pytest.mark.parametrize("places", ["aa", "abab"])
def test_a_sweep_stops_early_when_all_fail_alike(work, places):
    with pytest.raises(RunError, match="5 trainings in a row failed alike, so the other 35 .*No room"):
        work(
            places, lambda place, job: failed(f"No room to write '{job.spec.id}/x' in round {job.spec.seed}")
        )
    assert len(work.site.attempts) < 30 and sorted(work.site.free) == sorted(places)


def test_failures_with_different_causes_do_not_stop_it(work):
    assert len(work("aa", lambda place, job: failed(f"A fault of {job.spec.method.name}"))) == 40


def test_a_diverged_run_is_not_retried_and_stops_nothing(tiny):
    plugin = write_plugin(
        "class Bad(Method):\n    def finish(self, model, client):\n"
        "        model.head.bias.data.fill_(float('nan'))\n"
    )
    job = plan_of("bad", tiny, plugins=plugin).jobs[0]
    outcome = execute(job)
    assert outcome.diverged and not outcome.retry
    with pytest.raises(RunError, match="^6 training"):
        train("bad", tiny, seeds="0-5", plugins=plugin)


def test_the_command_stops_early_with_the_cause(tiny, bench):
    plugin = write_plugin("class Bad(Method):\n    def finish(self, model, client):\n        1 / 0\n")
    message = bench("run", "--methods", "bad", "--plugin", plugin, *flags(tiny), "--jobs", "1", expect=1).err
    assert "so the other 7 are left" in message and "ZeroDivisionError" in message.splitlines()[-1]
    assert "7 stopped, 5 failed" in bench("status").out


def test_other_runs_go_on_while_an_auxiliary_network_is_in_other_hands(tiny, logged):
    recipe = "ccst:decoder_rounds=1:decoder_steps=1"
    train(recipe, tiny, {"rounds": 1})
    [network] = auxiliary_folders(Path("results"))
    held = threading.Event()

    def hold_until_fedavg_is_done():
        with FileLock(network / "owner.lock"):
            held.set()
            wait_for(lambda: any("fedavg, target" in line for line in logged), seconds=60)

    holder = threading.Thread(target=hold_until_fedavg_is_done)
    holder.start()
    held.wait()
    logged.clear()
    assert list(train(f"{recipe}+ga,fedavg", tiny, {"rounds": 1}).state) == ["done", "done"]
    holder.join()
    assert [line.split()[1][:4] for line in logged if ": done" in line] == ["feda", "ccst"]
