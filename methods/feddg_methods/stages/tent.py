"""Tent: adapt the normalisation layers' scales and shifts to lower the entropy of the target's predictions.

The GA paper gives no settings. These are the authors' for CIFAR, at a batch size of 64.
A network without BatchNorm adapts its LayerNorm and GroupNorm layers by SGD, as SAR's Tent does with a ViT.
Departure: frozen layers are not adapted, but for those of a wholly frozen network without BatchNorm.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from feddg_bench import Network, Search, Stage
from feddg_methods.common.trainable import trained_batch_norms
from feddg_methods.stages.dsbn import batch_norms, use_batch_statistics


def layer_norms(model: Network) -> list[nn.Module]:
    """Return the LayerNorm and GroupNorm layers to adapt. There are none if BatchNorm layers train."""
    if trained_batch_norms(model):
        return []
    norms = (layer for layer in model.backbone.modules() if isinstance(layer, nn.LayerNorm | nn.GroupNorm))
    layers: list[nn.Module] = [layer for layer in norms if layer.weight is not None]
    return [layer for layer in layers if layer.weight.requires_grad] or layers


@dataclass(frozen=True)
class Tent(Stage):
    """Minimises prediction entropy on the target, batch by batch."""

    citation = "Wang et al., ICLR 2021"

    lr: NonNegativeFloat = 1e-3
    steps: PositiveInt = 1
    episodic: bool = False

    search_space = {"lr": Search.log(1e-5, 0.01), "steps": Search.choice(1, 3)}

    def check(self, model: Network) -> None:
        if not layer_norms(model):
            batch_norms(model)

    def predict(self, model: Network, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        optimizer: torch.optim.Optimizer
        if affine := [
            weight.requires_grad_() for layer in layer_norms(model.eval()) for weight in layer.parameters()
        ]:
            optimizer = torch.optim.SGD(affine, lr=self.lr, momentum=0.9)
        else:
            use_batch_statistics(model)
            affine = [weight for layer in batch_norms(model) for weight in layer.parameters(recurse=False)]
            optimizer = torch.optim.Adam(affine, lr=self.lr)
        start = copy.deepcopy(model.state_dict())

        for images in batches:
            if self.episodic:
                model.load_state_dict(start)
                optimizer.state.clear()
            for _ in range(self.steps):
                logits = model(images)
                optimizer.zero_grad()
                entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
                entropy.backward(inputs=affine)
                optimizer.step()
            yield logits.detach()
