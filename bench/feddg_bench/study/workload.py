"""How much work a training is, in steps and images."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from feddg_bench.config.settings import Settings, batches_per_epoch
from feddg_bench.data.cached import DataFiles
from feddg_bench.data.partition import training_sizes
from feddg_bench.data.splits import split_of
from feddg_bench.data.table import ImageTable
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.rates import Rates
from feddg_bench.engine.run import training_settings
from feddg_bench.store.identity import RunSpec


class Workload(NamedTuple):
    steps_a_round: float
    images_scored_a_round: float
    target_size: int
    clients: int

    def images(self, spec: RunSpec) -> float:
        """The images that a whole run of the default method puts through the backbone."""
        a_round = self.steps_a_round * spec.settings.batch_size + self.images_scored_a_round
        return spec.rounds * a_round + self.target_size

    def seconds(self, rates: Rates, rounds: int) -> float:
        """Estimate the time of so many rounds, and of scoring the target after them."""
        a_round = self.steps_a_round * rates.step + self.images_scored_a_round * rates.seen_image
        return rounds * a_round + self.target_size * rates.new_image


def workload(job: Job) -> Workload:
    spec, table, split = job.spec, _table(job.data), split_of(job.spec)

    def images(domains: dict[str, int], use: str | None = None) -> int:
        return sum(len(table.select(domain, use)) for domain in domains.values())

    sizes, validation = training_sizes(table, spec), images(split.sources, "val")
    work = workload_of(
        training_settings(spec), sizes, validation, images(split.targets), images(split.validation)
    )
    return work if spec.method.trains else work._replace(steps_a_round=0)


def workload_of(
    settings: Settings, sizes: Sequence[int], validation: int, target: int, validation_domains: int = 0
) -> Workload:
    """Count the work from the numbers of images that the clients train on, and that are scored."""
    share, epochs = (settings.clients_per_round or len(sizes)) / len(sizes), settings.local_epochs or 0
    share *= 1 - settings.client_dropout
    per_epoch = (batches_per_epoch(settings, size, settings.batch_size) for size in sizes)
    steps = sum(settings.local_steps or epochs * batches for batches in per_epoch)
    passes = 1 + share + (settings.metric != "accuracy")
    held_out = validation_domains + (target if settings.track_target else 0)
    return Workload(share * steps, passes * validation + held_out, target, len(sizes))


@lru_cache(maxsize=1)
def _table(files: DataFiles) -> ImageTable:
    return ImageTable(files.model_copy(update={"pixels": None}), torch.device("cpu"))
