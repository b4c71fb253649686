"""Mixup across the domains of a client: train on λ·x + (1 − λ)·x′ with both labels, for λ ~ Beta(α, α).

It follows DomainBed. Departure: a step has one λ and one pass, as in the ICLR 2024 FedDG benchmark, where
DomainBed has one for each pair of domains.
"""

import random
from dataclasses import dataclass

from pydantic import PositiveFloat
from torch import Tensor

from feddg_bench import Batch, Client, Network, Search
from feddg_methods.common.domains import AcrossDomains, domains_in


@dataclass(frozen=True)
class Mixup(AcrossDomains):
    """Blends images of different domains within a client."""

    citation = "Yan et al., arXiv:2001.00677"
    needs_pixels = True

    alpha: PositiveFloat = 0.2

    search_space = {"alpha": Search.log(0.1, 10)}

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        domains, drawn = len(domains_in(batch, client)), random.betavariate(self.alpha, self.alpha)
        # Each image meets one of another domain. A client with one domain has none to mix with.
        shift = random.randrange(1, domains) * len(batch.labels) // domains if domains > 1 else 0
        own = max(drawn, 1 - drawn)  # So that another method of a stack finds the features at their label.
        features = model.features(batch.images.roll(shift, 0).lerp(batch.images, own))
        of_own, of_other = (
            self.loss_of_features(model, features, labels, client)
            for labels in (batch.labels, batch.labels.roll(shift, 0))
        )
        return own * of_own + (1 - own) * of_other
