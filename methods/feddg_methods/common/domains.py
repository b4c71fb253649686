"""What the losses across the domains of one client share."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from feddg_bench import Batch, Client, Method


@dataclass(frozen=True)
class AcrossDomains(Method):
    """Draws equally from each of a client's domains, so that the batch's loss is the mean of theirs."""

    needs_mixed_clients = True

    def batches(self, client: Client) -> Iterable[Batch]:
        return client.data.batches(by_domain=True)


def domains_in(batch: Batch, client: Client) -> list[int]:
    """Return the domains of a batch's equal parts, in their order."""
    return client.data.domains(batch.ids).unique_consecutive().tolist()


def by_domain(values: Tensor, batch: Batch, client: Client) -> Tensor:
    """Arrange a value for each image as domains × images."""
    return values.unflatten(0, (len(domains_in(batch, client)), -1))


def risks(logits: Tensor, batch: Batch, client: Client) -> Tensor:
    """Return each domain's mean cross-entropy."""
    return by_domain(F.cross_entropy(logits, batch.labels, reduction="none"), batch, client).mean(1)
