"""Batches of one client's images."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from feddg_bench.config.settings import Settings, batches_per_epoch
from feddg_bench.data.augment import augment, fixed_views
from feddg_bench.data.table import ImageTable, upload
from feddg_bench.hooks.views import Batch
from feddg_bench.models.features import FeatureTable
from feddg_bench.store.records import ClassCounts
from feddg_bench.system import streams


def _load_batches(table: ImageTable, rows: Tensor, ids: Tensor, sizes: list[int]) -> Iterator[Batch]:
    """Cut the table's images at `rows`, which hooks know as `ids`, into batches of these sizes."""
    # One upload for the whole pass, and none in a step.
    labels = upload(table.labels.take(rows), table.device).split_with_sizes(sizes)
    images = table.load(rows.split_with_sizes(sizes))
    yield from map(Batch, images, map(Tensor.clone, labels), ids.split_with_sizes(sizes))


def scan(table: ImageTable, indices: Tensor, ids: Tensor | None = None) -> Iterator[Batch]:
    """Yield the table's images at `indices`, or those at the positions `ids` in it, once and in order."""
    rows, ids = (indices, torch.arange(len(indices))) if ids is None else (indices[ids % len(indices)], ids)
    count, size = len(ids), table.scan_size
    sizes = [min(size, count - start) for start in range(0, count, size)]
    return _load_batches(table, rows, ids, sizes) if count else iter(())


def count_classes(table: ImageTable, logits: Tensor, labels: Tensor) -> ClassCounts:
    """Count the images, the predictions and the right ones, for each of the table's classes."""
    labels, guesses = labels.cpu(), logits.argmax(1).cpu()
    images, predicted, correct = (
        chosen.bincount(minlength=table.classes)[: table.classes].tolist()
        for chosen in (labels, guesses, labels[guesses == labels])
    )
    return ClassCounts(images=images, predicted=predicted, correct=correct)


def _even_batches(domains: Tensor, size: int, steps: int, order: torch.Generator) -> list[Tensor]:
    """Draw batches with an equal share from each domain, or from as many random ones as fit.

    Each domain goes through its own images again and again, so those of a small one repeat.
    """
    members = [(domains == domain).nonzero().flatten() for domain in domains.unique()]
    taken = min(len(members), max(2, size // 2))
    share, waiting = max(2, size // taken), [own[:0] for own in members]

    def next_of(domain: int) -> Tensor:
        own = members[domain]
        while len(waiting[domain]) < share:
            waiting[domain] = torch.cat([waiting[domain], own[torch.randperm(len(own), generator=order)]])
        drawn, waiting[domain] = waiting[domain][:share], waiting[domain][share:]
        return drawn

    chosen = (torch.randperm(len(members), generator=order)[:taken].sort().values for _ in range(steps))
    return [torch.cat([next_of(domain) for domain in present.tolist()]) for present in chosen]


class ClientData:
    """One client's training images in one round: the table's rows at `indices`.

    This is the engine's `LocalData`. `stream` is the key of its random draws.
    """

    def __init__(
        self, table: ImageTable, indices: Tensor, settings: Settings, stream: tuple[object, ...]
    ) -> None:
        self._table, self._indices, self._settings, self._stream = table, indices, settings, stream
        self._augmentation = streams.generator(*stream, "augment")

    def __len__(self) -> int:
        return len(self._indices)

    @cached_property
    def _domains(self) -> Tensor:
        return torch.from_numpy(self._table.columns["domain"])[self._indices].unique(return_inverse=True)[1]

    def domains(self, ids: Tensor) -> Tensor:
        return self._domains[ids % len(self)]

    def batches(
        self, *, copies: int = 1, size: int | None = None, steps: int | None = None, by_domain: bool = False
    ) -> Iterator[Batch]:
        count = copies * len(self)
        # A client with less than a batch takes all its images at each step.
        size = min(size or self._settings.batch_size, count)
        per_epoch = batches_per_epoch(self._settings, count, size)
        steps = steps or self._settings.local_steps or (self._settings.local_epochs or 1) * per_epoch
        order = streams.generator(*self._stream, "order")
        batches: list[Tensor] = []
        if by_domain and self._domains.any():
            batches = _even_batches(self.domains(torch.arange(count)), size, steps, order)
        while len(batches) < steps:
            wanted = min(per_epoch, steps - len(batches))
            batches += torch.randperm(count, generator=order)[: wanted * size].split(size)
        ids = torch.cat(batches)
        return _load_batches(
            self._table, self._indices.take(ids % len(self)), ids, list(map(Tensor.numel, batches))
        )

    def transform(self, batch: Batch) -> Batch:
        table, settings = self._table, self._settings
        if settings.augmentation == "none":
            return batch
        indices = self._indices[batch.ids % len(self)]
        if not settings.views:
            images = augment(batch.images, table.shapes[indices], self._augmentation, settings.augmentation)
            return batch._replace(images=images)
        views = 1 + torch.randint(settings.views, indices.shape, generator=self._augmentation)
        if isinstance(table, FeatureTable):
            return batch._replace(images=table.views(indices, views))
        return batch._replace(
            images=fixed_views(table, batch.images, indices, views.tolist(), settings.augmentation)
        )

    def scan(self, ids: Tensor | None = None) -> Iterator[Batch]:
        return scan(self._table, self._indices, ids)
