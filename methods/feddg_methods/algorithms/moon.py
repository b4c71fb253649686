"""MOON: draw a batch's features towards the global model's, and away from the client's last model's.

Departures: there is no projection head by default, so that the network is the other methods'. The authors'
default is `projection=256`. They make a new optimiser each round.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.func import functional_call

from feddg_bench import Batch, Client, Method, Network, Search, Setup, Tensors
from feddg_methods.common.trainable import require_trained_features


def contrast(z: Tensor, z_global: Tensor, z_previous: Tensor, temperature: float) -> Tensor:
    """Return the cross-entropy of picking the global features over the previous ones, by their cosines."""
    lead = F.cosine_similarity(z, z_previous) - F.cosine_similarity(z, z_global)
    return F.softplus(lead / temperature).mean()


class _Features(nn.Module):
    """Makes `features` a forward pass, which is all that `functional_call` can run."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.features(images)


@torch.no_grad()
def features_under(model: Network, states: list[Tensors], images: Tensor) -> list[Tensor]:
    """Return the features that the model gives with each of these states, in eval mode. Nothing is copied."""
    training, network = model.training, _Features(model.eval())
    named = [{f"model.{name}": tensor for name, tensor in state.items()} for state in states]
    features = [functional_call(network, state, (images,)) for state in named]
    model.train(training)
    return features


@dataclass(frozen=True)
class MOON(Method):
    """Contrasts local features with those of the global model and of the client's previous one."""

    citation = "Li, He and Song, CVPR 2021"
    stack_order = -1

    mu: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 0.5
    projection: PositiveInt | None = None

    search_space = {"mu": Search.log(0.1, 10), "temperature": Search.choice(0.1, 0.5, 1.0)}

    def build(self, model: Network, setup: Setup) -> Network:
        if self.projection:
            if setup.settings.head == "text":
                raise ValueError("its projection would replace the text head, so head=text needs none")
            width = model.head.in_features
            model.feature_adapter = nn.Sequential(
                model.feature_adapter, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, self.projection)
            )
            model.head = model.new_head(self.projection)
        require_trained_features(model)
        return model

    def penalty_on_features(
        self, model: Network, features: Tensor, batch: Batch, client: Client
    ) -> Tensor | None:
        if not (self.mu and client.memory):  # A first turn has no previous model.
            return None
        z_global, z_previous = features_under(model, [client.start, client.memory], batch.images)
        return self.mu * contrast(features, z_global, z_previous, self.temperature)

    def finish(self, model: Network, client: Client) -> Tensors:
        """Remember the trained model for the client's next turn."""
        state = model.state_dict()
        client.memory.update({name: state[name].clone() for name in client.start})
        return {}
