"""How much work a training is, in steps and images."""

from functools import lru_cache
from typing import NamedTuple

import torch

from feddg_bench.config.settings import batches_per_epoch
from feddg_bench.data.cached import DataFiles
from feddg_bench.data.partition import training_sizes
from feddg_bench.data.splits import split_of
from feddg_bench.data.table import ImageTable
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.run import training_settings
from feddg_bench.store.identity import RunSpec


class Workload(NamedTuple):
    steps: float
    """In one round, as are the scored images."""
    scored: float
    target_size: int
    clients: int

    def images(self, spec: RunSpec) -> float:
        """The images that a whole run of the default method puts through the backbone."""
        return spec.rounds * (self.steps * spec.settings.batch_size + self.scored) + self.target_size


def workload(job: Job) -> Workload:
    spec, table = job.spec, _table(job.data)
    settings, sizes, split = training_settings(spec), training_sizes(table, spec), split_of(spec)

    def images(domains: dict[str, int], use: str | None = None) -> int:
        return sum(len(table.select(domain, use)) for domain in domains.values())

    share, epochs = (settings.clients_per_round or len(sizes)) / len(sizes), settings.local_epochs or 0
    per_epoch = (batches_per_epoch(settings, size, settings.batch_size) for size in sizes)
    steps = spec.method.trains * sum(settings.local_steps or epochs * batches for batches in per_epoch)
    passes, target_size = 1 + share + (settings.metric != "accuracy"), images(split.targets)
    held_out = images(split.validation) + target_size * settings.track_target
    return Workload(share * steps, passes * images(split.sources, "val") + held_out, target_size, len(sizes))


@lru_cache(maxsize=1)
def _table(files: DataFiles) -> ImageTable:
    return ImageTable(files.model_copy(update={"pixels": None}), torch.device("cpu"))
