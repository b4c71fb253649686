"""FedCCRL: two views of each image in other clients' pixel styles, aligned in features and predictions.

Departures: the loss is divided by 3, so that SGD's step stays comparable. Pixels are clipped before AugMix,
where the authors' cast to bytes wraps around. A client that is alone in its round mixes no styles.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from feddg_bench import Batch, Client, Method, Network, Search, Server, Tensors
from feddg_methods.algorithms.mixstyle import draw_beta
from feddg_methods.common.feature_styles import restyle, styles_of

_ALPHA = 0.1


def supervised_contrast(view: Tensor, plain: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Contrast both batches' features by class. As in the authors' code, an image is its own positive."""
    features, labels = F.normalize(torch.cat([view, plain])), labels.repeat(2)
    similarity, is_alike = features @ features.T / temperature, labels[:, None] == labels
    to_others = similarity.clone().fill_diagonal_(-torch.inf).logsumexp(1)
    return (to_others - (similarity * is_alike).sum(1) / is_alike.sum(1)).mean()


def jensen_shannon(logits: Tensor) -> Tensor:
    """Return the mean divergence of views × images × classes from the views' mean prediction."""
    log_p = logits.log_softmax(2)
    return (log_p.exp() * (log_p - log_p.exp().mean(0).clamp(min=1e-7).log())).sum(2).mean()


@dataclass(frozen=True)
class FedCCRL(Method):
    """Augments with other clients' styles and AugMix, and keeps the views consistent."""

    citation = "Wang and Tang, arXiv:2410.11267"
    shares = "the pixel means and deviations of single images, with the other clients, every round"
    needs_pixels = True

    contrast: NonNegativeFloat = 0.1
    consistency: NonNegativeFloat = 0.1
    temperature: PositiveFloat = 0.1
    upload: Annotated[float, Field(gt=0, le=1)] = 0.1

    search_space = {"contrast": Search.log(0.01, 1), "consistency": Search.log(0.03, 10)}

    def survey(self, model: Network, client: Client) -> Tensors:
        ids = torch.randperm(len(client.data))[: max(1, int(self.upload * len(client.data)))]
        return {
            "styles": torch.cat([styles_of(client.data.transform(b).images) for b in client.data.scan(ids)])
        }

    def client_messages(self, server: Server, surveys: Mapping[int, Tensors]) -> Mapping[int, Tensors]:
        """Give each client the pool of all the others' styles."""
        pools = {
            index: [own["styles"] for other, own in surveys.items() if other != index] for index in surveys
        }
        return {index: {"pool": torch.cat(pool)} for index, pool in pools.items() if pool}

    def view(self, images: Tensor, client: Client) -> Tensor:
        from torchvision.transforms.v2 import AugMix

        if (pool := client.message.get("pool")) is not None:
            own, partners = styles_of(images), torch.randint(len(pool), (len(images),), device=pool.device)
            share = draw_beta(_ALPHA, len(images), images.device).view(-1, 1, 1, 1, 1)
            images = restyle(images, own, pool[partners].lerp(own, share))
        return AugMix()((255 * images.clamp(0, 1)).byte()) / 255

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        plain = model.features(batch.images)
        views = [model.features(self.view(batch.images, client)) for _ in range(2)]
        every = [*views, plain]  # A stack's penalties take the last.
        losses = [self.loss_of_features(model, features, batch.labels, client) for features in every]
        contrasts = [supervised_contrast(view, plain, batch.labels, self.temperature) for view in views]
        consistency = jensen_shannon(torch.stack([model.head(features) for features in every]))
        alignment = self.contrast * torch.stack(contrasts).mean() + self.consistency * consistency
        return (torch.stack(losses).sum() + alignment) / 3
