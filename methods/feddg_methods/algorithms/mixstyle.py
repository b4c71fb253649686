"""MixStyle: blend the feature styles of random pairs of images in a batch.

Departures: it runs inside each client, so a client with one domain mixes only that domain's styles.
It follows layers 1 to 3 of a ResNet, as the authors do on PACS. On OfficeHome they use `stages=2`.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from feddg_bench import Batch, Client, Method, Network, Search, Setup
from feddg_methods.common.feature_styles import (
    MapSide,
    happens,
    main_stages,
    on_large_maps,
    require_styles,
    restyle,
    styles_of,
)


def draw_beta(alpha: float, count: int, device: torch.device) -> Tensor:
    """Draw from Beta(α, α) with two uniform numbers each, which every device can give without a wait.

    This is the polar method for Student's t at ν = 2α, and then (1 + t/√(ν + t²))/2.
    """
    radial, angular = torch.rand(2, count, device=device)
    w = radial ** (1 / alpha)
    x = (1 - w).sqrt() * (2 * math.pi * angular).cos()
    return (1 + x / (w + x.square()).sqrt()) / 2


def blend(styles: Tensor, partners: Tensor, own_share: Tensor) -> Tensor:
    """Return styles that keep `own_share` of themselves, and take the rest from their partners."""
    return styles[partners].lerp(styles, own_share.view(-1, 1, 1, 1, 1))


def draw_pairs(alpha: float, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Draw the partners, as a random permutation, and the own shares, from Beta(α, α)."""
    return torch.randperm(count, device=device), draw_beta(alpha, count, device)


@dataclass(frozen=True)
class MixStyle(Method):
    """Augments by mixing feature styles within a client."""

    citation = "Zhou et al., ICLR 2021"
    version = 2
    stack_order = 1

    probability: Annotated[float, Field(ge=0, le=1)] = 0.5
    alpha: PositiveFloat = 0.1
    stages: PositiveInt | None = None  # How many are tapped. By default, all but the last.
    smallest_map: MapSide = 7

    search_space = {
        "probability": Search.linear(0.1, 0.9),
        "alpha": Search.log(0.1, 1),
        "stages": Search.choice(2, None),
    }

    def layers(self, model: Network) -> list[str]:
        """Return the layers to tap. The last stage's style holds the class, so it is never one."""
        return main_stages(model)[:-1][: self.stages]

    def build(self, model: Network, setup: Setup) -> Network:
        require_styles(model, setup, layers := self.layers(model), self.smallest_map)
        if self.stages and self.stages > len(layers):
            raise ValueError(f"it can tap at most {len(layers)} stages of this backbone")
        return model

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        with model.tapped(dict.fromkeys(self.layers(model), on_large_maps(self.mix, self.smallest_map))):
            return super().loss(model, batch, client)

    def mix(self, maps: Tensor) -> Tensor:
        if not happens(self.probability):
            return maps
        own = styles_of(maps.detach())
        return restyle(maps, own, blend(own, *draw_pairs(self.alpha, len(maps), maps.device)))
