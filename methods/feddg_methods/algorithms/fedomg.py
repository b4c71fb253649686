"""FedOMG: the server tilts the mean update towards the mix of clients that agrees with it least.

Departures: the server's rate is M·`server_lr` for M participants. At three that is the authors' 0.5, which
would all but stop a hundred. BatchNorm's statistics are averaged, while their code never updates them
(`buffers=keep`). A client whose weight is 0 is left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from feddg_bench import Method, Search, Server, Tensors, Update, average

_EPSILON = 1e-4
_SEARCH_STEPS = 20


@torch.enable_grad()
def match(gram: Tensor, kappa: float) -> Tensor:
    """Return each update's coefficient in d = (ū + λ·u_γ)/(1 + κ²), given their inner products."""
    gram = gram / (gram.diagonal() + _EPSILON).sqrt().mean().square()
    radius = kappa * (gram.mean() + _EPSILON).sqrt()

    def length(gamma: Tensor) -> Tensor:
        return (gamma @ gram @ gamma + _EPSILON).sqrt()

    logits = torch.zeros_like(gram[0], requires_grad=True)
    optimizer, tried = torch.optim.SGD([logits], lr=25, momentum=0.5), []
    for _ in range(_SEARCH_STEPS + 1):
        gamma = logits.softmax(0)
        objective = gamma @ gram.mean(1) + radius * length(gamma)
        tried.append((objective.item(), gamma.detach()))
        optimizer.zero_grad()
        objective.backward()
        optimizer.step()
    _, gamma = min(tried, key=lambda attempt: attempt[0])
    return (1 / len(gram) + radius / (length(gamma) + _EPSILON) * gamma) / (1 + kappa**2)


@dataclass(frozen=True)
class FedOMG(Method):
    """Matches the clients' updates on the server."""

    citation = "Nguyen et al., ICLR 2025"

    kappa: NonNegativeFloat = 0.5
    server_lr: PositiveFloat = 1 / 6
    buffers: Literal["average", "keep"] = "average"

    search_space = {"kappa": Search.linear(0.1, 0.9), "server_lr": Search.log(0.3, 1.5)}

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        counted = [(update.model, weight) for update, weight in zip(updates, weights, strict=True) if weight]

        def moves(name: str) -> Tensor:
            """Return uᵢ = aᵢ·Δᵢ as rows. One tensor at a time spares a second copy of every model."""
            return torch.stack(
                [weight * (model[name] - server.start[name]).flatten() for model, weight in counted]
            )

        gram = torch.stack([u @ u.T for u in map(moves, server.trainable)]).sum(0)
        steps = len(counted) * self.server_lr * match(gram.cpu().double(), self.kappa).to(gram)
        mean = average([update.model for update in updates], weights)
        merged = mean if self.buffers == "average" else dict(server.start)
        for name in server.trainable:
            merged[name] = server.start[name] + (steps @ moves(name)).view(server.start[name].shape)
        return merged
