"""Agnostic Federated Learning: the weights ascend on the clients' losses, and are projected onto the simplex.

Departures: the weights merge a round's local training, where the authors' weigh the gradients of one step.
The round is selected as for any row, and they average all iterates. The rule for many clients is as in GA.
"""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from feddg_bench import Federation, Search, Weighting


def onto_simplex(point: Tensor, total: Tensor) -> Tensor:
    """Return the nearest point that has no negative entry and sums to `total`."""
    excess = point.sort(descending=True).values.cumsum(0) - total
    return (point - (excess / torch.arange(1, len(point) + 1)).max()).clamp(min=0)


@dataclass(frozen=True)
class AFL(Weighting):
    """Moves weight towards clients with a high training loss."""

    citation = "Mohri, Sivek and Suresh, ICML 2019"
    shares = "one training loss a round"
    compared_with = ("size", "uniform")

    step: NonNegativeFloat = 0.1
    sample: PositiveInt | None = None

    search_space = {"step": Search.log(0.01, 1)}

    def caveat(self) -> str:
        return f"AFL measures each client's loss on at most {self.sample} images." if self.sample else ""

    def weights(self, federation: Federation) -> Tensor:
        return federation.memory.setdefault("a", torch.ones_like(federation.sizes) / len(federation.sizes))

    def observe(self, federation: Federation) -> None:
        a, cohort = federation.memory["a"], list(federation.cohort)
        losses = a.new_tensor([federation.training_loss(client, self.sample) for client in cohort])
        # A domain's weight moves as fast with many clients as with one. Only participants trade weight.
        step = self.step * min(1, federation.domains / len(a))
        a[cohort] = onto_simplex(a[cohort] + step * losses, a[cohort].sum())
