"""FedBN: every BatchNorm layer stays on its client, and the rest is averaged.

Departure: the authors' code has no model for an unseen domain. Ours takes the weighted mean of the
clients' layers, as one of them suggests. `fedbn+dsbn` is the other suggestion, to estimate the statistics
on the target. Layers are found by their type, so ResNet's `downsample.1` counts too.
"""

from dataclasses import dataclass

from torch.nn.modules.batchnorm import _BatchNorm

from feddg_bench import Method, Network, Setup
from feddg_methods.common.trainable import trained_batch_norms


@dataclass(frozen=True)
class FedBN(Method):
    """Keeps BatchNorm on the clients."""

    citation = "Li et al., ICLR 2021"
    local = (_BatchNorm,)

    def caveat(self) -> str:
        return (
            "FedBN has no model for an unseen domain. The one that is validated and tested has the weighted"
            " mean of the clients' BatchNorm layers, which leave them for that."
        )

    def build(self, model: Network, setup: Setup) -> Network:
        if not trained_batch_norms(model):
            raise ValueError("it keeps BatchNorm layers local, and this backbone has none that train")
        return model
