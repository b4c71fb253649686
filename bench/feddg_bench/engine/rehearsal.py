"""A job cut down to a few clients and steps, to see whether it can run on cached features."""

import dataclasses
import math
import tempfile
from pathlib import Path

import torch

from feddg_bench.config.plugins import only_noted_code
from feddg_bench.engine.devices import configured
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.run import Run
from feddg_bench.hooks.tensors import digest
from feddg_bench.store.checkpoint import Checkpoint

_ROUNDS, _CLIENTS, _STEPS = 3, 3, 2


def on_made_up_features(job: Job) -> Job:
    """The same job, except that it neither reads nor fills the feature cache."""
    if not job.features:
        return job
    return job.model_copy(update={"features": job.features.model_copy(update={"folder": None})})


@only_noted_code()
def rehearse(job: Job) -> str:
    """Play a few short rounds on the CPU, and return the digest of the model that they give."""
    device = torch.device("cpu")
    with configured(device, 1), tempfile.TemporaryDirectory() as scratch:
        run, settings = Run(on_made_up_features(job), device), job.spec.settings
        short = {"local_steps": _STEPS, "local_epochs": None, "clients_per_round": None}
        run.task = dataclasses.replace(run.task, settings=settings.model_copy(update=short))
        images = _STEPS * settings.batch_size
        run.shards = [
            dataclasses.replace(shard, train=shard.train[:images], val=shard.train[:images])
            for shard in run.shards[:_CLIENTS]
        ]
        loop = run.start_loop(Checkpoint(Path(scratch), device, math.inf))
        for _ in loop.rounds(min(_ROUNDS, settings.rounds)):
            pass
        return digest(loop.server.model)
