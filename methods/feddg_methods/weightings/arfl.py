"""Auto-weighted robust federated learning: less weight for clients with a high training loss.

Departure: sizes are used in round 0, and when every participant's weight is 0.
"""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from feddg_bench import Federation, Search, Weighting


@dataclass(frozen=True)
class ARFL(Weighting):
    """Moves weight away from clients with a high training loss, roughly the opposite of GA."""

    citation = "Li et al., arXiv:2101.05880"
    shares = "one training loss a round"

    smoothing: PositiveFloat = 1.0  # λ, as a multiple of the number of training images
    sample: PositiveInt | None = None

    search_space = {"smoothing": Search.log(0.5, 10)}

    def caveat(self) -> str:
        return f"ARFL measures each client's loss on at most {self.sample} images." if self.sample else ""

    def weights(self, federation: Federation) -> Tensor:
        if federation.round == 0:
            federation.memory["losses"] = torch.zeros_like(federation.sizes)
            # The participants report after this round, before any loss is used.
            self.measure(federation, sorted(set(range(len(federation.sizes))) - set(federation.cohort)))
            return federation.sizes
        a = self.solve(federation.memory["losses"], federation.sizes)
        return a if a[list(federation.cohort)].sum() > 0 else federation.sizes

    def observe(self, federation: Federation) -> None:
        self.measure(federation, list(federation.cohort))

    def measure(self, federation: Federation, clients: list[int]) -> None:
        """Ask these clients for the global model's loss on their training images, and remember it."""
        for client in clients:
            federation.memory["losses"][client] = federation.training_loss(client, self.sample)

    def solve(self, losses: Tensor, sizes: Tensor) -> Tensor:
        """Return the weights: in proportion to size times the loss's distance below a common threshold."""
        smoothing = self.smoothing * sizes.sum()
        rising, order = losses.sort()
        thresholds = (smoothing + (sizes[order] * rising).cumsum(0)) / sizes[order].cumsum(0)
        threshold = thresholds[thresholds >= rising][-1]
        return sizes * (threshold - losses).clamp(min=0) / smoothing
