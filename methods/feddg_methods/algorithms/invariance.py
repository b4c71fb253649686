"""IRM and V-REx within a client: CE + λ × a penalty on how the domains' risks differ.

They follow DomainBed: λ is 1 during a warm-up, after which the optimiser starts afresh.
Departures: the warm-up is a share of the rounds, where DomainBed's is 500 of 5,000 steps. Its λ is 100 for
IRM and 10 for V-REx, which need Adam and a model that fits the data by then. Ours is 1 unless it is tuned.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from feddg_bench import Batch, Client, Network, Search
from feddg_methods.common.domains import AcrossDomains, by_domain, risks


@dataclass(frozen=True)
class _Annealed(AcrossDomains):
    penalty: NonNegativeFloat = 1.0
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.1

    search_space = {"penalty": Search.log(0.1, 100), "warmup": Search.linear(0, 0.5)}

    def rounds_of_warmup(self, client: Client) -> int:
        return round(self.warmup * client.settings.rounds)

    def weight(self, client: Client) -> float:
        return self.penalty if client.round >= self.rounds_of_warmup(client) else 1

    def batches(self, client: Client) -> Iterable[Batch]:
        if client.round == self.rounds_of_warmup(client) and self.penalty != 1:
            client.optimizer.state.clear()  # Adam's moments would not fit the new scale.
        return client.data.batches(by_domain=True)


@dataclass(frozen=True)
class IRM(_Annealed):
    """Penalises a classifier that any one domain of a client would rather rescale."""

    citation = "Arjovsky et al., arXiv:1907.02893"

    def penalty_on_features(self, model: Network, features: Tensor, batch: Batch, client: Client) -> Tensor:
        """Multiply two halves' slopes of the risk in a factor on the logits, which estimates its square."""
        logits = model.head(features)
        # The derivative of the cross-entropy of s·logits at s = 1.
        slopes = (logits.softmax(1) * logits).sum(1) + F.nll_loss(logits, batch.labels, reduction="none")
        slopes = by_domain(slopes, batch, client)
        return self.weight(client) * (slopes[:, ::2].mean(1) * slopes[:, 1::2].mean(1)).mean()


@dataclass(frozen=True)
class VREx(_Annealed):
    """Penalises the variance of the risks of the domains within a client."""

    title = "V-REx"
    citation = "Krueger et al., ICML 2021"

    def penalty_on_features(self, model: Network, features: Tensor, batch: Batch, client: Client) -> Tensor:
        return self.weight(client) * risks(model.head(features), batch, client).var(correction=0)
