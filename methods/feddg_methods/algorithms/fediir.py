"""FedIIR: CE + γ·‖∇ₕCE − ḡ‖², which aligns each client's head gradient with the federation's.

Departures: local training uses live BatchNorm, which the authors keep in eval mode (`freeze_bn`). The
head is linear, while theirs on PACS has a hidden layer that the penalty covers too, so γ was chosen for
another gradient. They reset the optimiser each round (`reset_optimizer`) and average uniformly
(`+uniform`). The gradients for ḡ are taken on at most one epoch of the round's batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from feddg_bench import Client, Method, Network, Search, Server, Setup, Tensors


def head_gradient(model: Network, loss: Tensor) -> Tensor:
    """Return the loss's gradient in the head's weights, as one vector that can be differentiated."""
    parts = torch.autograd.grad(loss, list(model.head.parameters()), create_graph=True)
    return torch.cat([part.flatten() for part in parts])


@dataclass(frozen=True)
class FedIIR(Method):
    """Penalises the distance between local and global head gradients."""

    citation = "Guo et al., ICML 2023"
    shares = "a gradient of the head every round, which reveals feature sums by class"
    stack_order = -1

    gamma: NonNegativeFloat = 1e-3
    ema: Annotated[float, Field(ge=0, lt=1)] = 0.95

    search_space = {"gamma": Search.log(1e-4, 0.01), "ema": Search.linear(0.9, 0.99)}

    def build(self, model: Network, setup: Setup) -> Network:
        if setup.settings.head == "text":
            raise ValueError("it aligns the gradients of the head, and a text head is frozen")
        return model

    def survey(self, model: Network, client: Client) -> Tensors:
        """Report the sum of the head's gradients over batches, and the number of batches."""
        model.eval()
        gradients = []
        for batch in islice(client.data.batches(), max(1, len(client.data) // client.settings.batch_size)):
            with torch.no_grad():
                features = model.features(client.data.transform(batch).images)
            loss = super().loss_of_features(model, features, batch.labels, client)
            gradients.append(head_gradient(model, loss).detach())
        return {"sum": torch.stack(gradients).sum(0), "batches": torch.tensor(len(gradients))}

    def broadcast(self, server: Server, surveys: Sequence[Tensors]) -> Tensors:
        """Send ḡ, the moving mean over rounds of the mean gradient."""
        mean = torch.stack([survey["sum"] for survey in surveys]).sum(0) / sum(s["batches"] for s in surveys)
        server.memory["gradient"] = self.ema * server.memory.get("gradient", 0.0) + (1 - self.ema) * mean
        return server.memory

    def loss_of_features(self, model: Network, features: Tensor, labels: Tensor, client: Client) -> Tensor:
        loss = super().loss_of_features(model, features, labels, client)
        if not self.gamma:
            return loss
        return loss + self.gamma * (head_gradient(model, loss) - client.broadcast["gradient"]).square().sum()
