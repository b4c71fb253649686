"""PARDON: pull each image's features towards those of its copy in one style that all clients interpolate.

Departures: a client clusters its images' styles, and the authors cluster whole feature maps. The style
network and its conventions are CCST's, and a decoder that is trained here learns the one shared style.
Images and copies take one pass together, so BatchNorm sees both at once. Their features come from a further
linear layer, so `l2` was chosen for another scale. They measure styles before VGG's last ReLU, and apply
them after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from feddg_bench import Auxiliary, Batch, Client, Network, Search, Server, Setup, Tensors
from feddg_methods.common import finch
from feddg_methods.common.adain import pool_styles
from feddg_methods.common.style_networks import StyleNetworkName, StyleTransfer
from feddg_methods.common.trainable import require_trained_features


def client_style(styles: Tensor) -> Tensor:
    """Pool the images' styles so that every cluster of them counts the same, whatever its size."""
    clusters = finch.members(styles, finch.coarsest_level(styles))
    return pool_styles(torch.cat([pool_styles(cluster) for cluster in clusters]))


def interpolation_style(styles: Tensor) -> Tensor:
    """Cluster the clients' styles, and return the median of the clusters' means."""
    return finch.means(styles, finch.first_level(styles)).median(0, keepdim=True).values


def triplet_loss(anchors: Tensor, positives: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Take as each anchor's negative a random positive of another class. Anchors with none don't count."""
    anchors, positives, differs = F.normalize(anchors), F.normalize(positives), labels[:, None] != labels
    chosen = torch.rand(differs.shape, device=labels.device).masked_fill(~differs, -1).argmax(1)
    negatives, counts = positives.index_select(0, chosen), differs.any(1)
    excess = (anchors - positives).norm(dim=1) - (anchors - negatives).norm(dim=1) + margin
    return (excess.relu() * counts).sum() / counts.sum().clamp(min=1)


@dataclass(frozen=True)
class PARDON(StyleTransfer):
    """Learns features that a transfer to the federation's common style leaves unchanged."""

    citation = "Nguyen, Johnson and Leach, ICDCS 2025"
    shares = "one style and a decoder's weights, once"
    conformance_settings = {"decoder_rounds": 2, "decoder_steps": 2}

    triplet: NonNegativeFloat = 0.75
    margin: NonNegativeFloat = 0.3
    l2: NonNegativeFloat = 0.2
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    style_net: StyleNetworkName = "resnet"
    encoder: Path | None = None
    decoder: Path | None = None
    decoder_rounds: PositiveInt = 20
    decoder_steps: PositiveInt = 30

    search_space = {
        "triplet": Search.log(0.1, 2),
        "l2": Search.log(0.003, 0.3),
        "alpha": Search.linear(0.3, 1),
    }

    def build(self, model: Network, setup: Setup) -> Network:
        require_trained_features(model)
        return model

    def auxiliary(self) -> Auxiliary:
        return self.style_network("interpolated")

    def share(self, model: Network, client: Client) -> Tensors:
        return {"styles": client_style(self.image_styles(client).cpu())}

    def merge_shares(self, server: Server, shares: Sequence[Tensors]) -> Sequence[Tensors]:
        """Publish the interpolation style alone. No client sees another's own."""
        return [{"styles": interpolation_style(torch.cat([share["styles"] for share in shares]).cpu())}]

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        with torch.no_grad():
            copies = client.auxiliary.transfer(batch.images, client.shared[0]["styles"], self.alpha)
        plain, restyled = model.features(torch.cat([batch.images, copies])).chunk(2)
        return (
            self.loss_of_features(model, plain, batch.labels, client)
            + self.triplet * triplet_loss(plain, restyled, batch.labels, self.margin)
            + self.l2 * (plain.square() + restyled.square()).mean()
        )
