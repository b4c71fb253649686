"""q-Fair Federated Learning as a weighting: a client counts by its training loss to the power q.

Departure: the authors' q-FedAvg moves in this direction, but shortens the step by an estimate of curvature.
"""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from feddg_bench import Federation, Search, Weighting


@dataclass(frozen=True)
class QFFL(Weighting):
    """Weights each client by a power of its training loss."""

    title = "q-FFL"
    citation = "Li et al., ICLR 2020"
    shares = "one training loss a round"
    compared_with = ("size", "uniform")

    q: NonNegativeFloat = 1.0
    sample: PositiveInt | None = None

    search_space = {"q": Search.log(0.1, 5)}

    def caveat(self) -> str:
        sampled = f", on at most {self.sample} images of a client" if self.sample else ""
        return (
            f"q-FFL is a pure weighting by the loss to the power q{sampled}, without q-FedAvg's shorter step."
        )

    def weights(self, federation: Federation) -> Tensor:
        cohort = list(federation.cohort)
        fresh = torch.tensor([federation.training_loss(client, self.sample) for client in cohort]).double()
        # An absent client keeps its last loss, and has the first participants' mean until it has one.
        losses = federation.memory.setdefault("losses", fresh.mean().repeat(len(federation.sizes)))
        losses[cohort] = fresh
        return (losses + 1e-10) ** self.q
