"""StableFDG: shift feature styles to another client's, explore beyond them, and pool with attention.

Departures: the images that keep their style are the k-means++ seeds, after the paper. The authors' code
gives the centres of one k-means step to the first half of the batch. An image that is alone in its class
is its own copy and its own partner, where they draw a further batch. Styles are surveyed in eval mode, and
their spread is the biased deviation. The authors update BatchNorm with a second, unperturbed batch at every
step, make a new optimiser each round, keep the rate constant, and average uniformly (`+uniform`).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from feddg_bench import Batch, Client, Method, Network, Search, Server, Setup, Tensors
from feddg_methods.algorithms.mixstyle import blend, draw_pairs
from feddg_methods.common.feature_styles import (
    MapSide,
    happens,
    main_stages,
    on_large_maps,
    require_styles,
    restyle,
    styles_of,
)

_ATTENTION_CHANNELS = 30
_MIXING_ALPHA = 0.1


def mark_seeds(points: Tensor, count: int) -> Tensor:
    """Mark k-means++ seeds: each is drawn in proportion to its squared distance from the nearest so far."""
    distances = (points[:, None] - points).square().sum(2)
    nearest = distances.max().expand(len(points))  # The first draw is uniform.
    marks = torch.zeros_like(nearest, dtype=torch.bool)
    # The largest ratio of a weight to an exponential draw is a draw in proportion to the weights.
    for race in points.new_empty(count, len(points)).exponential_():
        seed = (nearest / race).masked_fill(marks, -1).argmax(0, keepdim=True)
        nearest, marks = nearest.minimum(distances[seed][0]), marks.index_fill(0, seed, True)
    return marks


def shift(maps: Tensor, lent: Tensors) -> Tensor:
    """Give half of the images a style drawn from another client's. The seeds keep their own."""
    own = styles_of(maps.detach())
    drawn = lent["mean"] + lent["spread"] * torch.randn_like(own)
    drawn[:, 1].clamp_(min=0)
    keeps = mark_seeds(own.flatten(1), len(maps) // 2)
    return restyle(maps, own, torch.where(keeps.view(-1, 1, 1, 1, 1), own, drawn))


def choose_copies(labels: Tensor, count: int) -> Tensor:
    """Choose images one at a time, each at random from the class that is rarest so far."""
    same = labels[:, None] == labels
    # A class is stood for by its first image, and bids its size so far for each further copy.
    sizes = same.sum(1).masked_fill(same.tril(-1).any(1), len(labels) + count)
    bids = sizes[:, None] + torch.arange(count, device=labels.device)
    candidates = same[bids.flatten().argsort(stable=True)[:count] // count]
    return torch.rand(candidates.shape, device=labels.device).masked_fill(~candidates, -1).argmax(1)


def explore(maps: Tensor, chosen: Tensor, exploration: float, partners: Tensor, own_share: Tensor) -> Tensor:
    """Append copies of the chosen maps, push their styles away from the batch's mean, and mix all styles.

    A pushed deviation may be negative, and is mixed with its sign. Only the new styles are detached.
    """
    own = styles_of(maps)
    styles = own.detach()
    pushed = styles[chosen] + exploration * (styles[chosen] - styles.mean(0))
    maps, own = (torch.cat([each, each.index_select(0, chosen)]) for each in (maps, own))
    return restyle(maps, own, blend(torch.cat([styles, pushed]), partners, own_share))


def next_of_class(labels: Tensor) -> Tensor:
    """Return the position of each image's next classmate, going round the batch."""
    places = torch.arange(len(labels), device=labels.device)
    ahead = (places - places[:, None] - 1) % len(labels)
    return ahead.masked_fill(labels[:, None] != labels, len(labels)).argmin(1)


class Highlighter(nn.Module):
    """Pools a map twice: by its mean, and by attention to what it has in common with a classmate's."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query, self.key = (nn.Linear(channels, _ATTENTION_CHANNELS) for _ in range(2))

    def forward(self, maps: Tensor, labels: Tensor | None = None) -> Tensor:
        z = maps.flatten(2).mT
        query, keys = F.normalize(self.query(z), dim=2).mean(1), F.normalize(self.key(z), dim=2)
        if labels is not None:
            query = (query + query.index_select(0, next_of_class(labels))) / 2
        attention = (keys @ query[:, :, None]).softmax(1)
        return torch.cat([z.mean(1), (attention * z).sum(1)], dim=1)


@dataclass(frozen=True)
class StableFDG(Method):
    """Shares and explores feature styles, and highlights what a class has in common."""

    citation = "Park et al., NeurIPS 2023"
    shares = "the mean and spread of its feature styles, every round, with one other client"
    version = 2
    stack_order = -2

    probability: Annotated[float, Field(ge=0, le=1)] = 0.5
    exploration: NonNegativeFloat = 3.0
    oversample: Annotated[float, Field(ge=0, le=8)] = 1.0  # Copies, as a multiple of the batch
    attention: bool = True
    smallest_map: MapSide = 7

    search_space = {"probability": Search.linear(0.2, 0.8), "exploration": Search.linear(1, 5)}

    def build(self, model: Network, setup: Setup) -> Network:
        require_styles(model, setup, main_stages(model)[:-1], self.smallest_map)
        if self.attention:
            if setup.settings.train == "adapter":
                raise ValueError("its attention doubles the features, so train=adapter needs attention=false")
            size = setup.settings.image_size
            _, channels, *sides = model.eval().feature_map(torch.zeros(1, 3, size, size)).shape
            if len(sides) != 2:
                raise ValueError("its attention pools a feature map, so this backbone needs attention=false")
            model.custom_pool = Highlighter(channels)
            model.head = model.new_head(2 * channels)
        return model

    @torch.no_grad()
    def survey(self, model: Network, client: Client) -> Tensors:
        """Report the mean and spread of the images' styles at the first stage, from round 1 on."""
        if client.round == 0:
            return {}
        first = partial(model.eval().output_of, main_stages(model)[0])
        styles = torch.cat([styles_of(first(batch.images)) for batch in client.data.scan()])
        return {"mean": styles.mean(0), "spread": styles.std(0, correction=0)}

    def client_messages(self, server: Server, surveys: Mapping[int, Tensors]) -> Mapping[int, Tensors]:
        """Pass each participant's report to the next one in a random ring."""
        clients = list(surveys)
        ring = [clients[place] for place in torch.randperm(len(clients)).tolist()]
        return {client: surveys[ring[place - 1]] for place, client in enumerate(ring) if len(ring) > 1}

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        labels, copies = batch.labels, round(self.oversample * len(batch.labels))

        def explored(maps: Tensor) -> Tensor:
            nonlocal labels, copies
            if not happens(self.probability):
                return maps
            # Only the first exploration of a pass enlarges the batch.
            chosen = choose_copies(labels, copies) if copies else labels[:0]
            labels, copies = torch.cat([labels, labels[chosen]]), 0
            pairs = draw_pairs(_MIXING_ALPHA, len(labels), maps.device)
            return explore(maps, chosen, self.exploration, *pairs)

        def shifted_and_explored(maps: Tensor) -> Tensor:
            return explored(
                shift(maps, client.message) if client.message and happens(self.probability) else maps
            )

        first, *later = main_stages(model)[:-1]
        taps = dict.fromkeys(later, on_large_maps(explored, self.smallest_map))
        with model.tapped({first: shifted_and_explored} | taps):
            maps = model.feature_map(batch.images)
        features = (
            model.feature_adapter(model.custom_pool(maps, labels)) if self.attention else model.pool(maps)
        )
        return self.loss_of_features(model, features, labels, client)
