"""FedDyn: CE + (α/2)·‖w − θ + hᵢ‖², where hᵢ sums a client's past updates. The server adds the mean of h.

Departures: both means follow the weighting, and α is the same for all. The authors take plain means and
divide α by a client's relative size, which has the same fixed point. The model that is scored is the one that
is sent, where they score the average before the mean of h is added. They clip gradients at a norm of 10.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import PositiveFloat

from feddg_bench import Batch, Client, Method, Network, Search, Server, Tensors, Update
from feddg_methods.common.foreach import add_proximal_gradient


@dataclass(frozen=True)
class FedDyn(Method):
    """Regularises each client so that its optimum comes to be the federation's."""

    citation = "Acar et al., ICLR 2021"
    stack_order = -1  # Inside a method that takes the gradient at other weights.

    alpha: PositiveFloat = 0.01

    search_space = {"alpha": Search.times(0.1, 10)}

    def gradients(self, model: Network, batch: Batch, client: Client) -> None:
        """Add the term's gradient in closed form: α·(w − θ + hᵢ)."""
        super().gradients(model, batch, client)
        add_proximal_gradient(model, client.start, self.alpha, client.memory)

    def finish(self, model: Network, client: Client) -> Tensors:
        for name, w in model.trainable().items():
            if name in client.start:
                client.memory[name] = client.memory.get(name, 0) + (w.detach() - client.start[name])
        return {}

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        """Keep the mean of h over all clients from the updates alone, so that no hᵢ is sent."""
        merged = super().aggregate(server, updates, weights)
        taking_part = sum(server.population_weights[update.client] for update in updates)
        for name in server.trainable:
            moved = sum(a * own.model[name] for own, a in zip(updates, weights, strict=True))
            server.memory[name] = server.memory.get(name, 0) + taking_part * (moved - server.start[name])
            merged[name] = merged[name] + server.memory[name]
        return merged
