"""SCAFFOLD: each step follows g + c − cᵢ, where cᵢ estimates a client's gradient and c their mean.

Departures: `stable` sets cᵢ to the round's mean raw gradient. That is the paper's rule under plain SGD,
and unlike it stays stable with momentum. `after_step` is for Adam, which would rescale a correction: it
takes the optimiser's own step for g, and is also the paper's rule under plain SGD. `released` is GA's code,
which leaves out the learning rate. GA's script keeps that rate constant. Here it follows `lr_schedule`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from feddg_bench import Client, Method, Network, Server, Tensors, Update


@dataclass(frozen=True)
class Scaffold(Method):
    """Corrects client drift with control variates."""

    title = "SCAFFOLD"
    citation = "Karimireddy et al., ICML 2020"
    shares = "a mean gradient of the whole model, every round"

    variant: Literal["stable", "after_step", "released"] = "stable"

    def broadcast(self, server: Server, surveys: Sequence[Tensors]) -> Tensors:
        """Send c."""
        return server.memory

    def client_train(self, model: Network, client: Client) -> Tensors:
        """Train with corrected gradients, and return the client's new cᵢ."""
        weights = {name: w for name, w in model.trainable().items() if name in client.start}  # Not local.
        totals = {name: torch.zeros_like(w) for name, w in weights.items()}
        correction = {
            name: client.broadcast.get(name, zero) - client.memory.get(name, zero)
            for name, zero in totals.items()
        }
        rate_of = {w: group["lr"] for group in client.optimizer.param_groups for w in group["params"]}
        steps = 0
        for batch in self.batches(client):
            client.optimizer.zero_grad()
            self.gradients(model, self.augment(model, batch, client), client)
            raw = {name: w.grad for name, w in weights.items() if w.grad is not None}
            corrections = [correction[name] for name in raw]
            if self.variant == "after_step":
                client.optimizer.step()
                drift = torch._foreach_mul(corrections, [rate_of[weights[name]] for name in raw])
                torch._foreach_sub_([weights[name].detach() for name in raw], drift)
            else:
                torch._foreach_add_([totals[name] for name in raw], list(raw.values()))
                torch._foreach_add_(list(raw.values()), corrections)
                client.optimizer.step()
            steps += 1

        for name, w in weights.items():
            if self.variant == "stable":
                client.memory[name] = totals[name] / steps
            else:
                rate = rate_of[w] if self.variant == "after_step" else 1
                client.memory[name] = (client.start[name] - w.detach()) / (steps * rate) - correction[name]
        return client.memory

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        """Average the models, and set c to the weighted mean of every client's latest cᵢ."""
        c = {name: torch.zeros_like(server.start[name]) for name in server.trainable}
        for client, weight in enumerate(server.population_weights):
            for name, variate in server.last_extras(client).items():
                c[name].add_(variate, alpha=weight)
        server.memory.update(c)
        return super().aggregate(server, updates, weights)
