"""A device's speed at the paper's protocol, and the time that the paper's tables would take on it."""

from typing import NamedTuple

from feddg_bench.config.layers import load_layers
from feddg_bench.config.recipe import DEFAULT_METHOD
from feddg_bench.config.registry import Registry, kind_of
from feddg_bench.config.settings import Settings
from feddg_bench.config.study import Study
from feddg_bench.data.catalog import KNOWN
from feddg_bench.engine.devices import choose_device
from feddg_bench.engine.rates import measure_rates
from feddg_bench.reporting.suites.files import load_suites
from feddg_bench.study.workload import workload_of
from feddg_bench.testing.tiny import Sandbox

_PACS = KNOWN["pacs"]


class Forecast(NamedTuple):
    images_per_second: float
    trainings: int
    hours: float


def forecast(sandbox: Sandbox, device: str) -> Forecast:
    """Time the default method's steps from random weights, and scale that to the suites on PACS."""
    job = sandbox.job(DEFAULT_METHOD, {"pretrained": False}, device, preset="paper")
    rates = measure_rates(job, choose_device(device), steps=2 if device == "cpu" else 100)
    sizes, seeds = [domain.counts[0] for domain in _PACS.domains], len(Study().seeds)
    trainings, seconds = _trainings(), 0.0
    for settings in trainings:
        for place, target in enumerate(sizes):
            sources, each = sizes[:place] + sizes[place + 1 :], settings.clients_per_domain
            clients = [
                round(size * (1 - _PACS.validation_share) / each) for size in sources for _ in range(each)
            ]
            work = workload_of(settings, clients, round(sum(sources) * _PACS.validation_share), target)
            seconds += seeds * work.seconds(rates, settings.rounds)
    return Forecast(
        job.spec.settings.batch_size / rates.step, len(trainings) * len(sizes) * seeds, seconds / 3600
    )


def _trainings() -> list[Settings]:
    """The settings of each recipe in the suites. Those that differ only in their stages count once."""
    registry, found = Registry(), set()
    for row in (row for suite in load_suites("all") for row in suite.study_rows()):
        parts = registry.parse(row.recipe_on(_PACS.name))
        trained = frozenset(name for name in parts if kind_of(registry.find(name)) != "stage")
        found.add((load_layers("paper", None, row.settings).settings(), trained - {DEFAULT_METHOD}))
    return [settings for settings, _ in found]
