"""How fast a job trains and scores, from a few timed steps."""

import dataclasses
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from feddg_bench.engine.devices import configured
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.rehearsal import on_made_up_features
from feddg_bench.engine.run import Run
from feddg_bench.hooks.tensors import count_bytes
from feddg_bench.store.checkpoint import Checkpoint


class Rates(NamedTuple):
    step: float
    """Seconds for a training step."""
    new_image: float
    """Seconds to score an image for the first time."""
    seen_image: float
    """Seconds to score it again, which is quicker where layers are frozen."""
    model_bytes: int
    client_bytes: int


def measure_rates(job: Job, device: torch.device, steps: int = 3) -> Rates:
    """Play real turns of one client that has a few batches, in a scratch folder."""
    # The rate changes no time, and a real one may diverge on made-up features.
    slow = job.spec.settings.model_copy(update={"lr": job.spec.settings.lr / 1000})
    job = job.model_copy(update={"spec": job.spec.replace(settings=slow)})
    with configured(device, job.threads), tempfile.TemporaryDirectory() as scratch:
        run, settings = Run(on_made_up_features(job), device), job.spec.settings
        shard = max(run.shards, key=lambda shard: len(shard.train))
        train = shard.train[: steps * settings.batch_size]
        if settings.local_steps:
            length = {"local_steps": steps}
        else:  # Whole epochs stay epochs, as a method may make them longer.
            per_epoch = max(1, len(train) // settings.batch_size)
            length = {"local_epochs": steps // per_epoch}
            steps -= steps % per_epoch
        run.task = dataclasses.replace(run.task, settings=settings.model_copy(update=length))
        # At least two clients, as methods that borrow from others need.
        run.shards = [dataclasses.replace(shard, train=train, val=train[:0])] * min(3, len(run.shards))
        loop = run.start_loop(Checkpoint(Path(scratch), device))

        def timed_training() -> float:
            started, saving = time.perf_counter(), loop.checkpoint.seconds
            (turn,) = loop.train_cohort(loop.server.server_view(0, [1.0]), [0])
            seconds = time.perf_counter() - started - (loop.checkpoint.seconds - saving)
            loop.checkpoint.save("extras-0", turn.update.extras)
            return seconds

        def timed_scoring() -> float:
            started = time.perf_counter()
            loop.clients.training_loss(0, loop.server.model, None)
            return (time.perf_counter() - started) / len(train)

        step = min(timed_training(), timed_training()) / steps
        stored = sum(file.stat().st_size for file in Path(scratch).glob("*-0.*"))
        return Rates(step, timed_scoring(), timed_scoring(), count_bytes(loop.server.model), stored)
