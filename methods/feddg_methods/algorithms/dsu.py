"""Domain shifts with uncertainty: redraw each image's feature style, with the spread of the batch's styles.

Departure: it runs inside each client, so a client with one domain sees only that domain's spread.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from feddg_bench import Batch, Client, Method, Network, Search, Setup
from feddg_methods.common.feature_styles import (
    EPSILON,
    MapSide,
    happens,
    main_stages,
    on_large_maps,
    require_styles,
    restyle,
    styles_of,
)


def perturb_styles(maps: Tensor, noise: Tensor) -> Tensor:
    """Move each style by `noise` times the deviation of the batch's styles. Nothing is detached."""
    own = styles_of(maps)
    return restyle(maps, own, own + noise * (own.var(0) + EPSILON).sqrt())


@dataclass(frozen=True)
class DSU(Method):
    """Augments by adding noise to feature styles within a client."""

    citation = "Li et al., ICLR 2022"
    version = 2
    stack_order = 1

    probability: Annotated[float, Field(ge=0, le=1)] = 0.5
    smallest_map: MapSide = 7

    search_space = {"probability": Search.linear(0.1, 0.9)}

    def layers(self, model: Network) -> list[str]:
        """Return the layers to tap: the main stages, and in a ResNet the first convolution and pooling."""
        return [name for name in ("conv1", "maxpool") if hasattr(model.backbone, name)] + main_stages(model)

    def build(self, model: Network, setup: Setup) -> Network:
        require_styles(model, setup, self.layers(model), self.smallest_map)
        return model

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        tap = on_large_maps(self.perturb, self.smallest_map)
        with model.tapped(dict.fromkeys(self.layers(model), tap)):
            return super().loss(model, batch, client)

    def perturb(self, maps: Tensor) -> Tensor:
        images, channels = maps.shape[:2]
        if images == 1 or not happens(self.probability):  # One image has no spread.
            return maps
        return perturb_styles(maps, torch.randn(images, 2, channels, 1, 1, device=maps.device))
