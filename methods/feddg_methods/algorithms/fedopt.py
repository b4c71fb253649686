"""FedAvgM and FedAdam: the mean update Δ is a gradient for an optimiser on the server.

BatchNorm's statistics are no weights, and are still averaged. FedAdam corrects its bias, as the authors' code
does and their paper doesn't.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat

from feddg_bench import Method, Search, Server, Tensors, Update

Decay = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class FedAvgM(Method):
    """Gives the server momentum."""

    citation = "Hsu, Qi and Brown, arXiv:1909.06335"
    stack_order = 1  # Around a method that changes the mean update.

    server_momentum: Decay = 0.9
    server_lr: PositiveFloat = 1.0

    search_space = {"server_momentum": Search.linear(0.3, 0.9), "server_lr": Search.log(0.5, 2)}

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        merged = super().aggregate(server, updates, weights)
        for name in server.trainable:
            delta = merged[name] - server.start[name]
            velocity = server.memory[name] = self.server_momentum * server.memory.get(name, 0) + delta
            merged[name] = server.start[name] + self.server_lr * velocity
        return merged


@dataclass(frozen=True)
class FedAdam(Method):
    """Takes a step of Adam on the server."""

    citation = "Reddi et al., ICLR 2021"
    stack_order = 1

    server_lr: PositiveFloat = 0.01
    first_decay: Decay = 0.9
    second_decay: Decay = 0.99
    tau: PositiveFloat = 1e-3

    search_space = {"server_lr": Search.times(0.2, 5), "tau": Search.log(1e-4, 1e-2)}

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        merged, memory, step = super().aggregate(server, updates, weights), server.memory, server.round + 1
        rate = self.server_lr * (1 - self.second_decay**step) ** 0.5 / (1 - self.first_decay**step)
        for name in server.trainable:
            delta = merged[name] - server.start[name]
            m = self.first_decay * memory.get(f"m/{name}", 0) + (1 - self.first_decay) * delta
            v = self.second_decay * memory.get(f"v/{name}", 0) + (1 - self.second_decay) * delta.square()
            memory[f"m/{name}"], memory[f"v/{name}"] = m, v
            merged[name] = server.start[name] + rate * m / (v.sqrt() + self.tau)
        return merged
