"""Representation self-challenging: hide the features that the true class leans on most.

`huang` is the rule of the authors' code. Departures: the share of masked images, which rises every 10
epochs, changes only between rounds, and stays at 0.9 from epoch 40, where their code would pass 1 and
fail. Their script also doubles each batch with mirrored copies, and we don't.

`ga` is the rule of GA's code, whose scripts leave the masking off. It ranks positions by the gradient
alone. After average pooling that is the same everywhere, so its spatial mode drops positions at random.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from feddg_bench import Batch, Client, Method, Network, Search, Setup

Share = Annotated[float, Field(ge=0, le=1)]

_SHARE_BY_TEN_EPOCHS = (0.3, 0.5, 0.7, 0.9)
_ROUNDING = 1e-9


def _mark_above_rank(scores: Tensor, count: int) -> Tensor:
    """Mark each row's `count` largest scores with 1, but none that ties with the largest unmarked one."""
    rank = min(count, scores.shape[1] - 1)
    return (scores > scores.sort(descending=True).values[:, rank, None]).to(scores.dtype)


def _mark_largest(scores: Tensor, count: int) -> Tensor:
    """Mark each row's `count` largest scores with 1, with ties broken at random."""
    shuffle = torch.rand_like(scores).argsort(1)
    ranked = scores.gather(1, shuffle).argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(scores).scatter(1, shuffle.gather(1, ranked[:, :count]), 1.0)


@dataclass(frozen=True)
class RSC(Method):
    """Masks the most predictive features during training."""

    citation = "Huang et al., ECCV 2020"
    version = 2

    drop: Share = 1 / 3
    batch_share: Share | None = None
    spatial_prob: Share = 0.5
    variant: Literal["huang", "ga"] = "huang"

    search_space = {
        "drop": Search.linear(0, 0.5),
        "batch_share": Search.linear(0, 0.5),
        "spatial_prob": Search.choice(0.0, 0.5),
    }

    def table_note(self) -> str:
        if self.variant == "huang":
            return "RSC: the rule of Huang et al.'s code."
        return "RSC: the rule of GA's code, whose spatial mode drops positions at random."

    def build(self, model: Network, setup: Setup) -> Network:
        if not any(weight.requires_grad for weight in model.backbone.parameters()):
            raise ValueError("it masks a feature map that is being trained, and this backbone is frozen")
        size = setup.settings.image_size
        feature_map = model.eval().feature_map(torch.zeros(1, 3, size, size))
        needed = "it needs a convolutional backbone, whose features are channels × height × width"
        if feature_map.ndim == 4 and getattr(model.backbone, "output_fmt", "NCHW") != "NCHW":
            raise ValueError(needed)
        if feature_map.ndim != 4 and self.spatial_prob:
            raise ValueError(f"{needed}. To hide channels alone, set rsc.spatial_prob=0")
        return model

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        z = model.feature_map(batch.images)
        if self.drop and (share := self.masked_share(client)):
            z = z * self.mask(model, z, batch.labels, share)
        return self.loss_of_features(model, model.pool(z), batch.labels, client)

    def masked_share(self, client: Client) -> float:
        """Return the most of a batch that is masked in this round: `batch_share`, or the variant's own."""
        if self.batch_share is not None:
            return self.batch_share
        if self.variant == "ga":
            return 1 / 3
        settings, steps_per_epoch = client.settings, max(1, len(client.data) // client.settings.batch_size)
        if settings.local_steps:
            epochs = client.round * settings.local_steps // steps_per_epoch
        else:
            epochs = client.round * (settings.local_epochs or 1)
        return _SHARE_BY_TEN_EPOCHS[min(epochs // 10, len(_SHARE_BY_TEN_EPOCHS) - 1)]

    def mask(self, model: Network, z: Tensor, labels: Tensor, share: float) -> Tensor:
        """Return the 0s and 1s to multiply the feature map by. Only the images harmed most get any 0s."""
        z = z.detach().requires_grad_()
        logits = model.head(model.pool(z))
        (gradient,) = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), z)

        with torch.no_grad():
            spatial = torch.rand(()) < self.spatial_prob
            hidden = self._positions_to_hide(z, gradient) if spatial else self._channels_to_hide(gradient)
            fall = logits.softmax(1) - model.head(model.pool(z * (1 - hidden))).softmax(1)
            harm = (fall.gather(1, labels[:, None]).flatten() - 1e-4).clamp(min=0)
            threshold = F.pad(harm.sort(descending=True).values, (0, 1))[round(len(z) * share)]
            return 1 - hidden * (harm > threshold).view(-1, *[1] * (z.ndim - 1))

    def _positions_to_hide(self, z: Tensor, gradient: Tensor) -> Tensor:
        images, _, height, width = z.shape
        count = self._count(height * width, 3)
        if self.variant == "huang":
            evidence = (z * gradient.mean((2, 3), keepdim=True)).sum(1)
            hidden = _mark_above_rank(evidence.flatten(1), count)
        else:
            hidden = _mark_largest(gradient.mean(1).flatten(1), count)
        return hidden.view(images, 1, height, width)

    def _channels_to_hide(self, gradient: Tensor) -> Tensor:
        positions = {3: (1,), 4: (2, 3)}.get(gradient.ndim)  # Of tokens and of a map. A vector has none.
        pooled = gradient.mean(positions, keepdim=True) if positions else gradient
        scores, channels = pooled.flatten(1), pooled[0].numel()
        if self.variant == "huang":
            hidden = _mark_above_rank(scores, self._count(channels, 3.2))
        else:
            candidates = _mark_largest(scores, self._count(channels, 3.1))
            hidden = _mark_largest(candidates, self._count(channels, 3.2))
        return hidden.view_as(pooled)

    def _count(self, total: int, divisor: float) -> int:
        """Return total / divisor at the default `drop`, and in proportion otherwise. `ga` rounds down."""
        count = total * 3 * self.drop / divisor
        return math.ceil(count - _ROUNDING) if self.variant == "huang" else math.floor(count + _ROUNDING)
