"""Deep CORAL within a client: CE + γ × the mean distance between the domains' feature means and covariances.

It follows DomainBed. Departure: the domains take one pass together, so BatchNorm sees all at once.
"""

from dataclasses import dataclass
from itertools import combinations

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from feddg_bench import Batch, Client, Network, Search, Setup
from feddg_methods.common.domains import AcrossDomains, by_domain
from feddg_methods.common.trainable import require_trained_features


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean squared difference of two sets' means, plus that of their covariances."""

    def covariance(features: Tensor) -> Tensor:
        centred = features - features.mean(0)
        return centred.T @ centred / (len(features) - 1)

    return F.mse_loss(first.mean(0), second.mean(0)) + F.mse_loss(covariance(first), covariance(second))


@dataclass(frozen=True)
class CORAL(AcrossDomains):
    """Aligns the feature statistics of the domains within a client."""

    citation = "Sun and Saenko, ECCV workshops 2016"

    gamma: NonNegativeFloat = 1.0

    search_space = {"gamma": Search.log(0.1, 10)}

    def build(self, model: Network, setup: Setup) -> Network:
        require_trained_features(model)
        return model

    def penalty_on_features(
        self, model: Network, features: Tensor, batch: Batch, client: Client
    ) -> Tensor | None:
        distances = [distance(*pair) for pair in combinations(by_domain(features, batch, client), 2)]
        return self.gamma * torch.stack(distances).mean() if distances else None
