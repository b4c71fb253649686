"""Validation images pass through the same frozen layers twice a round. This does that work once."""

import hashlib
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

_RESNET_LAYERS = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4")
_CAPACITY_BYTES = 2**28


class TrunkMemo:
    """Remembers what a ResNet's frozen first layers gave for a batch, by the batch's content."""

    def __init__(self, trunk: Sequence[nn.Module], rest: Sequence[nn.Module]) -> None:
        self._trunk, self._rest = nn.Sequential(*trunk), nn.Sequential(*rest)
        self._outputs: dict[bytes, Tensor] = {}
        self._weights: list[Tensor] = []

    @classmethod
    def of(cls, backbone: Any, frozen: Sequence[str]) -> "TrunkMemo | None":
        if type(backbone).__module__ != "timm.models.resnet" or not {"conv1", "bn1"} <= set(frozen):
            return None
        layers = {name: getattr(backbone, name) for name in _RESNET_LAYERS}
        depth = len(list(takewhile(lambda name: name in frozen or not layers[name].state_dict(), layers)))
        return cls([*layers.values()][:depth], [*layers.values()][depth:]) if depth > 4 else None

    def applies(self, inputs: Tensor) -> bool:
        # On a GPU the layers cost less than hashing the batch would.
        scoring = inputs.is_cpu and not torch.is_grad_enabled()
        return scoring and not any(
            layer.training for part in (*self._trunk, *self._rest) for layer in part.modules()
        )

    def forward_features(self, inputs: Tensor) -> Tensor:
        weights = [*self._trunk.parameters(), *self._trunk.buffers()]
        if not self._weights or not all(map(torch.equal, weights, self._weights)):
            self._outputs, self._weights = {}, [weight.clone() for weight in weights]
        key = hashlib.sha256(inputs.permute(0, 2, 3, 1).contiguous().numpy().data).digest()
        output = self._outputs.get(key)
        if output is None:
            output = self._trunk(inputs)
            if sum(kept.nbytes for kept in self._outputs.values()) < _CAPACITY_BYTES:
                self._outputs[key] = output
        return self._rest(output)
