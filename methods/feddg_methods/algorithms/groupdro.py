"""Group DRO within a client: the domains' risks count by weights q, which a step multiplies by exp(η·risk).

It follows DomainBed. Each client keeps its own q from round to round, as in the ICLR 2024 FedDG benchmark.
Departure: the domains take one pass together, so BatchNorm sees all at once.
"""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from feddg_bench import Batch, Client, Network, Search
from feddg_methods.common.domains import AcrossDomains, domains_in, risks


@dataclass(frozen=True)
class GroupDRO(AcrossDomains):
    """Moves a client's loss towards its domains with a high risk."""

    citation = "Sagawa et al., ICLR 2020"

    eta: NonNegativeFloat = 0.01

    search_space = {"eta": Search.log(1e-3, 0.1)}

    def penalty_on_features(self, model: Network, features: Tensor, batch: Batch, client: Client) -> Tensor:
        """Return what turns the mean of the risks, which is the loss so far, into their mean under q."""
        own = risks(model.head(features), batch, client)
        names = [f"log_q{domain}" for domain in domains_in(batch, client)]
        for name, risk in zip(names, own.detach(), strict=True):
            client.memory[name] = client.memory.get(name, 0) + self.eta * risk
        q = torch.stack([client.memory[name] for name in names]).softmax(0)
        return q @ own - own.mean()
