"""Deep CORAL (Sun and Saenko, 2016) across clients: match feature covariances to their mean.

bench run --plugin examples/fedcoral.py --methods fedavg,fedcoral,fedsr+fedcoral+ga+tent
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feddg_bench import Batch, Client, Method, Network, Server, Tensors, average


@dataclass(frozen=True)
class FedCORAL(Method):
    """Aligns the clients' feature covariances."""

    citation = "after Sun and Saenko, 2016"
    shares = "one feature covariance a round"

    strength: float = 1.0

    @torch.no_grad()
    def survey(self, model: Network, client: Client) -> Tensors:
        batch = next(client.data.batches(size=128))
        return {"covariance": model.features(batch.images).T.cov()}

    def broadcast(self, server: Server, surveys: list[Tensors]) -> Tensors:
        return average(surveys, [1] * len(surveys))

    def penalty_on_features(self, model: Network, features: Tensor, batch: Batch, client: Client) -> Tensor:
        return self.strength * F.mse_loss(features.T.cov(), client.broadcast["covariance"])
