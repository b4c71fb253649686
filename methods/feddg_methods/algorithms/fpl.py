"""Federated Prototype Learning: pull features towards their class's prototypes, which the server clusters.

Departure: a client takes its prototypes from its trained model, on at most one epoch of the round's batches.
The authors average the features that they saw during the last epoch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from feddg_bench import Batch, Client, Method, Network, Search, Server, Setup, Tensors, Update
from feddg_methods.common import finch
from feddg_methods.common.trainable import require_trained_features


def clustered(prototypes: Tensor, labels: Tensor) -> Tensors:
    """Replace each class's prototypes by the means of their clusters."""
    by_class = {label: prototypes[labels == label].cpu() for label in labels.unique().tolist()}
    means = {label: finch.means(own, finch.coarsest_level(own)) for label, own in by_class.items()}
    owners = torch.tensor([label for label, own in means.items() for _ in own])
    return {"prototypes": torch.cat(list(means.values())), "labels": owners}


@dataclass(frozen=True)
class FPL(Method):
    """Contrasts features with clustered class prototypes, and draws them to their class's mean of those."""

    citation = "Huang et al., CVPR 2023"
    shares = "the mean features of each of its classes, every round"

    temperature: PositiveFloat = 0.02
    strength: NonNegativeFloat = 1.0

    search_space = {"temperature": Search.log(0.02, 0.5), "strength": Search.times(0.1, 3)}

    def build(self, model: Network, setup: Setup) -> Network:
        require_trained_features(model)
        return model

    def broadcast(self, server: Server, surveys: Sequence[Tensors]) -> Tensors:
        return server.memory

    def penalty_on_features(
        self, model: Network, features: Tensor, batch: Batch, client: Client
    ) -> Tensor | None:
        if not client.broadcast:
            return None
        prototypes = client.broadcast["prototypes"]
        is_own = batch.labels[:, None] == client.broadcast["labels"]
        has_own = is_own.any(1, keepdim=True)  # A class with no prototype yet adds nothing.
        similarity = F.normalize(features) @ F.normalize(prototypes).T / self.temperature
        to_own = similarity.masked_fill(~is_own & has_own, -torch.inf)
        contrast = similarity.logsumexp(1) - to_own.logsumexp(1)
        unbiased = F.normalize(is_own.float(), p=1) @ prototypes
        return self.strength * (contrast.mean() + (has_own * (features - unbiased).square()).mean())

    @torch.no_grad()
    def finish(self, model: Network, client: Client) -> Tensors:
        """Send the mean features of each class that the client has."""
        model.eval()
        epoch = islice(client.data.batches(), max(1, len(client.data) // client.settings.batch_size))
        seen = [(model.features(client.data.transform(batch).images), batch.labels) for batch in epoch]
        features, labels = (torch.cat(column) for column in zip(*seen, strict=True))
        classes = labels.unique()
        means = F.normalize((classes[:, None] == labels).float(), p=1) @ features
        return {"prototypes": means, "labels": classes}

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        sent = (torch.cat([update.extras[name] for update in updates]) for name in ("prototypes", "labels"))
        server.memory.update(clustered(*sent))
        return super().aggregate(server, updates, weights)
