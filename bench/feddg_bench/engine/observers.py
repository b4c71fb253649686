"""Telling observers of a training's progress."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from feddg_bench.engine.jobs import Job
from feddg_bench.hooks.observer import Observer, RunInfo
from feddg_bench.store.checkpoint import Checkpoint
from feddg_bench.store.records import Round, logged_column


def watch(rounds: Iterator[int], checkpoint: Checkpoint, job: Job, observers: Sequence[Observer]) -> None:
    """Run the rounds to their end, and tell the observers of each."""
    spec = job.spec
    earlier = [_numbers(played, job) for played in checkpoint.history] if observers else []
    run = RunInfo(
        spec.id, spec.data.name, spec.marked_recipe, spec.place, spec.seed, spec.all_settings(), earlier
    )
    with ExitStack() as started:
        for observer in observers:
            observer.run_started(run, checkpoint.rounds)
            started.callback(observer.run_stopped, run)
        for r in rounds:
            for observer in observers:
                observer.round_finished(run, r, _numbers(checkpoint.history[r], job))


def _numbers(played: Round, job: Job) -> dict[str, float]:
    played = played.without_targets() if job.is_trial else played
    numbers = played.model_dump(exclude={"clients", "notes", "other_targets"}, exclude_none=True)
    numbers |= {f"target_accuracy/{name}": accuracy for name, accuracy in played.other_targets.items()}
    for client in played.clients:
        own = client.model_dump(exclude={"client", "logged"}, exclude_none=True)
        own |= {logged_column(name): value for name, value in client.logged.items() if value is not None}
        numbers |= {f"{column}/{client.client}": value for column, value in own.items()}
    return numbers
