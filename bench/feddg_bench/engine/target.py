"""The only code that reads held-out images. Its scores are written down, and reach no hook."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feddg_bench.config.settings import tests_in_domain
from feddg_bench.data.splits import Split
from feddg_bench.data.table import ImageTable
from feddg_bench.engine.batches import count_classes, scan
from feddg_bench.errors import Diverged, RunError
from feddg_bench.hooks.network import Network
from feddg_bench.hooks.parts import Stage
from feddg_bench.results.metrics import ACCURACY, METRICS
from feddg_bench.store.identity import RunSpec
from feddg_bench.store.records import IN_DOMAIN, ClassCounts
from feddg_bench.system import streams

_SMALLEST_BATCH = 8


class Predictions(NamedTuple):
    logits: Tensor
    indices: Tensor
    """Of the images in the table."""


class _Unlabelled:
    def __init__(self, table: ImageTable, batches: list[Tensor]) -> None:
        self._table, self._batches = table, batches

    def __iter__(self) -> Iterator[Tensor]:
        return self._table.load(self._batches)


class Target:
    """One set of held-out images."""

    def __init__(self, table: ImageTable, indices: Tensor, seed: int, name: str = "the target") -> None:
        self._table, self._indices, self._seed, self._name = table, indices, seed, name

    def predictions(self, model: Network) -> Predictions:
        with streams.seeded(self._seed, "target", device=self._table.device), torch.no_grad():
            model.eval()
            logits = [model(batch.images) for batch in scan(self._table, self._indices)]
        return Predictions(torch.cat(logits), self._indices)

    def counts(self, model: Network) -> ClassCounts:
        return self.count(self.predictions(model))

    def accuracy(self, model: Network) -> float:
        return ACCURACY.read(self.counts(model))

    def predictions_after(self, stage: Stage, model: Network) -> Predictions:
        """Have a stage predict the target's images, which it gets shuffled and unlabelled."""
        # From the order of the images' digests, so that not even the shuffle depends on a label.
        by_digest = torch.from_numpy(self._table.columns["row"])[self._indices].argsort(stable=True)
        order = torch.randperm(len(by_digest), generator=streams.generator(self._seed, "stage order"))
        shuffled = self._indices[by_digest][order]
        batches = list(shuffled.split(stage.batch_size))
        if len(batches) > 1 and len(batches[-1]) < min(_SMALLEST_BATCH, stage.batch_size):
            batches[-2:] = [torch.cat(batches[-2:])]
        with streams.seeded(self._seed, "stage", device=self._table.device):
            logits = [batch.detach() for batch in stage.predict(model, _Unlabelled(self._table, batches))]
        if list(map(len, logits)) != list(map(len, batches)):
            raise RunError("The stage must give one batch of logits for each batch of images.")
        return Predictions(torch.cat(logits), shuffled)

    def count(self, predictions: Predictions) -> ClassCounts:
        logits, labels = predictions.logits, self._table.labels[predictions.indices]
        # The arg max of NaN is a class like any other, and would pass for a poor score.
        if not logits.softmax(1).isfinite().all():
            raise Diverged(f"The model's predictions on {self._name} are not finite.")
        return count_classes(self._table, logits, labels)


class HeldOut:
    """The images that no client holds: the targets, the validation domains and the sources' test images."""

    def __init__(self, table: ImageTable, split: Split, spec: RunSpec) -> None:
        def pooled(domains: Iterable[int], use: str | None, name: str) -> Target | None:
            chosen = [table.select(domain, use) for domain in domains]
            return Target(table, torch.cat(chosen), spec.seed, name) if any(map(len, chosen)) else None

        self.first_target = spec.targets[0]
        self._metric = METRICS[spec.settings.metric]
        self.targets = {
            name: Target(table, table.select(domain), spec.seed) for name, domain in split.targets.items()
        }
        self.validation = pooled(split.validation.values(), None, "the validation domains")
        test_domains = {}
        if tests_in_domain(spec.settings):
            test_domains[IN_DOMAIN] = list(split.sources.values())
        if spec.settings.test_share:
            test_domains |= {name: [domain] for name, domain in split.sources.items()}
        self._tests = {
            name: images
            for name, domains in test_domains.items()
            if (images := pooled(domains, "test", "the sources' test images"))
        }

    def validation_score(self, model: Network) -> float | None:
        """The run's metric on the validation domains, if it has any."""
        return self._metric.read(self.validation.counts(model)) if self.validation else None

    def counts(self, model: Network) -> dict[str, ClassCounts]:
        return {name: images.counts(model) for name, images in (self.targets | self._tests).items()}


def scores_from(counts: dict[str, ClassCounts]) -> dict[str, Any]:
    """The fields of `Scored`, from the counts by target. The first target's come first."""
    scores = {on: {name: metric.read(own) for name, metric in METRICS.items()} for on, own in counts.items()}
    return {"accuracy": next(iter(scores.values()))[ACCURACY.name], "scores": scores, "counts": counts}
