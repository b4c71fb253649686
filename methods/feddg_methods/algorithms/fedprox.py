"""FedProx: CE + (μ/2)·‖w − θ‖², where θ is the model that the round began with.

Departure: GA's script keeps the learning rate constant. Here it follows the run's `lr_schedule`.
"""

from dataclasses import dataclass

from pydantic import NonNegativeFloat

from feddg_bench import Batch, Client, Method, Network, Search
from feddg_methods.common.foreach import add_proximal_gradient


@dataclass(frozen=True)
class FedProx(Method):
    """Keeps local weights near the global model."""

    citation = "Li et al., MLSys 2020"
    stack_order = -1  # Inside a method that takes the gradient at other weights.

    mu: NonNegativeFloat = 0.1

    search_space = {"mu": Search.times(0.03, 10)}

    def gradients(self, model: Network, batch: Batch, client: Client) -> None:
        """Add the proximal term's gradient in closed form: μ·(w − θ)."""
        super().gradients(model, batch, client)
        add_proximal_gradient(model, client.start, self.mu)
