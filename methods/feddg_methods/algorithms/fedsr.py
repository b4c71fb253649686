"""FedSR: a Gaussian representation z, with penalties on its norm and on what it holds beyond the class.

Departures: prediction uses the same fixed draws for every image, so that scores and GA's gaps carry no
sampling noise, and Cσ has a floor. The norm is not squared, as in the authors' code. They average
uniformly (`+uniform`).
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from feddg_bench import Client, Method, Network, Search, Setup


class ClassPrior(nn.Module):
    """One client's r(z | y): a normal per class, and a scale C."""

    def __init__(self, classes: int, features: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(classes, features))
        self.raw_std = nn.Parameter(torch.ones(classes, features))
        self.scale = nn.Parameter(torch.ones(()))

    def divergence(self, mean: Tensor, std: Tensor, labels: Tensor) -> Tensor:
        """Return KL(N(C·mean, C·std) ‖ r(z | y)) for each image."""
        mean, std = self.scale * mean, (self.scale * std).clamp(min=1e-8)
        # Rows are picked by a product, because indexing has a backward pass that doesn't repeat exactly.
        rows = F.one_hot(labels, len(self.mean)).to(mean.dtype)
        prior_mean, prior_std = rows @ self.mean, rows @ F.softplus(self.raw_std)
        spread = (std**2 + (mean - prior_mean) ** 2) / (2 * prior_std**2)
        return ((prior_std / std).log() + spread - 0.5).sum(1)


class GaussianHead(nn.Module):
    """Encodes features as a normal distribution over z, and classifies z."""

    draws: Tensor

    def __init__(self, classify: nn.Linear, samples: int) -> None:
        super().__init__()
        features = classify.in_features
        self.encoder = nn.Linear(features, 2 * features)
        self.classify = classify
        self.prior = ClassPrior(classify.out_features, features)
        draws = torch.randn(samples, 1, features, generator=torch.Generator().manual_seed(0))
        self.register_buffer("draws", draws, persistent=False)

    def encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the deviation of z."""
        mean, raw_std = self.encoder(features).chunk(2, dim=1)
        return mean, F.softplus(raw_std)

    def forward(self, features: Tensor) -> Tensor:
        """Return the log of the mean softmax over the fixed draws."""
        mean, std = self.encode(features)
        z = (std * self.draws).add_(mean)
        return self.classify(z).log_softmax(-1).logsumexp(0) - math.log(len(self.draws))


@dataclass(frozen=True)
class FedSR(Method):
    """Learns a simple probabilistic representation."""

    citation = "Nguyen, Torr and Lim, NeurIPS 2022"
    local = ("head.prior",)
    stack_order = 1  # It takes over the head that the others have left.

    l2: NonNegativeFloat = 0.01
    cmi: NonNegativeFloat = 0.001
    samples: PositiveInt = 20

    search_space = {"l2": Search.log(1e-4, 0.1), "cmi": Search.log(1e-5, 0.01)}

    def build(self, model: Network, setup: Setup) -> Network:
        model.head = GaussianHead(model.head, self.samples)
        return model

    def loss_of_features(self, model: Network, features: Tensor, labels: Tensor, client: Client) -> Tensor:
        mean, std = model.head.encode(features)
        z = mean + std * torch.randn_like(std)
        return (
            F.cross_entropy(model.head.classify(z), labels)
            + self.l2 * z.norm(dim=1).mean()
            + self.cmi * model.head.prior.divergence(mean, std, labels).mean()
        )
