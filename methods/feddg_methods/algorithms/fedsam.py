"""FedSAM and FedASAM: step with the gradient taken at the worst nearby weights, w + e.

Departures: only the first of the two passes updates BatchNorm's statistics. The authors make a new
optimiser each round, which here is the setting `reset_optimizer`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat

from feddg_bench import Batch, Client, Method, Network, Search, Tensors
from feddg_methods.common.foreach import copies
from feddg_methods.common.lookahead import current_gradients, shifted


def _rescale(tensors: Tensors, scales: Tensors) -> None:
    if scales:
        torch._foreach_mul_([tensors[name] for name in scales], list(scales.values()))


@dataclass(frozen=True)
class FedSAM(Method):
    """Sharpness-aware local steps."""

    citation = "Caldarola, Caputo and Ciccone, ECCV 2022"
    stack_order = 1

    rho: NonNegativeFloat = 0.1

    search_space = {"rho": Search.log(0.02, 0.3)}

    def gradients(self, model: Network, batch: Batch, client: Client) -> None:
        super().gradients(model, batch, client)
        if not self.rho:
            return
        ascent = self.ascent(model)
        model.zero_grad()
        with shifted(model, ascent):
            super().gradients(model, batch, client)

    @torch.no_grad()
    def ascent(self, model: Network) -> Tensors:
        """Return e = ρ·T²g / ‖Tg‖, where g is the model's current gradient."""
        gradients = current_gradients(model)
        tensors = copies(gradients.values())
        ascent = dict(zip(gradients, tensors, strict=True))
        scales = self.scales(model, list(ascent))
        _rescale(ascent, scales)
        length = self.rho / (torch.stack(torch._foreach_norm(tensors)).norm() + 1e-16)
        _rescale(ascent, scales)
        torch._foreach_mul_(tensors, length)
        return ascent

    def scales(self, model: Network, names: Sequence[str]) -> Tensors:
        """Return T for those of the named weights where it is not 1."""
        return {}


@dataclass(frozen=True)
class FedASAM(FedSAM):
    """Sharpness-aware local steps, scaled to each weight's size."""

    rho: NonNegativeFloat = 0.7
    xi: NonNegativeFloat = 0.2

    search_space = {"rho": Search.log(0.05, 2), "xi": Search.log(0.01, 0.5)}

    def scales(self, model: Network, names: Sequence[str]) -> Tensors:
        """Return T = |w| + ξ for all but the biases."""
        weights, scaled = model.trainable(), [name for name in names if name.endswith("weight")]
        if not scaled:
            return {}
        sizes = torch._foreach_abs([weights[name] for name in scaled])
        torch._foreach_add_(sizes, self.xi)
        return dict(zip(scaled, sizes, strict=True))
