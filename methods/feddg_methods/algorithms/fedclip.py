"""FedCLIP: a gate on CLIP's image features, trained with CLIP's own contrastive loss.

The authors average uniformly (`+uniform`). `bench reproduce fedclip` has the rest of their protocol.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feddg_bench import Client, Method, Network, Search, Setup
from feddg_methods.common.towers import frozen_text_encoder


class Gate(nn.Module):
    """z ⊙ softmax(W₂·tanh(W₁·z + b₁) + b₂)."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(features, features), nn.Linear(features, features)

    def forward(self, z: Tensor) -> Tensor:
        return z * self.second(self.first(z).tanh()).softmax(-1)


@dataclass(frozen=True)
class FedCLIP(Method):
    """Trains a gate on the image features of a frozen CLIP."""

    citation = "Lu, Hu, Wang and Xie, arXiv:2302.13485"
    needs_text = True
    stack_order = -3
    default_settings = {
        "optimizer": "adam",
        "lr": 5e-5,
        "beta2": 0.98,
        "eps": 1e-6,
        "weight_decay": 0.2,
        "reset_optimizer": True,
        "lr_schedule": "constant",
        "prompt": "a picture of a {}",
    }
    search_space = {"lr": Search.log(1e-5, 1e-3), "weight_decay": Search.log(1e-4, 0.3)}

    def build(self, model: Network, setup: Setup) -> Network:
        frozen_text_encoder(setup)
        model.feature_adapter = Gate(model.head.in_features)
        return model

    def loss_of_features(self, model: Network, features: Tensor, labels: Tensor, client: Client) -> Tensor:
        # Each image against each image's text, so those of one class are each other's negatives.
        logits = model.head(features) @ F.one_hot(labels, model.head.out_features).T.float()
        diagonal = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, diagonal) + F.cross_entropy(logits.T, diagonal)) / 2
