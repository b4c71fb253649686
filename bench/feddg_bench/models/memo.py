"""Remembers the outputs of a ResNet's frozen first layers, where the later layers train.

Validation images pass through those layers twice a round. Their outputs are too large to store, so they
are kept in memory. As for the feature cache, `is_pure` decides what may be kept, so no hook can tell.
"""

import hashlib
from itertools import takewhile

import torch
from torch import Tensor, nn

from feddg_bench.models.freezing import is_pure

_RESNET_LAYERS = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4")
_STEM_LAYERS = 4  # These alone cost too little, and their output is too large, to be worth keeping.
_CAPACITY_BYTES = 2**28


class TrunkMemo:
    """Remembers what a ResNet's frozen first layers gave for a batch, by the batch's content."""

    def __init__(self) -> None:
        self._outputs: dict[bytes, Tensor] = {}
        self._weights: list[Tensor] = []

    def forward_features(self, backbone: nn.Module, inputs: Tensor) -> Tensor | None:
        """Return the feature map by way of the remembered layers, or None if that would gain nothing.

        On a GPU, the layers cost less than hashing the batch.
        """
        stock = type(backbone).__module__ == "timm.models.resnet" and "forward_features" not in vars(backbone)
        if not stock or not inputs.is_cpu or torch.is_grad_enabled():
            return None
        layers = nn.Sequential(*map(backbone.get_submodule, _RESNET_LAYERS))
        depth = len(list(takewhile(is_pure, layers)))
        if depth <= _STEM_LAYERS:
            return None
        # The copy keeps a layer that works in place from changing what is remembered.
        return layers[depth:](self._trunk_output(layers[:depth], inputs).clone())

    def _trunk_output(self, trunk: nn.Module, inputs: Tensor) -> Tensor:
        """Return `trunk(inputs)`, from memory if possible. A change to the trunk's tensors empties it."""
        weights = [*trunk.parameters(), *trunk.buffers()]
        if len(weights) != len(self._weights) or not all(map(torch.equal, weights, self._weights)):
            self._outputs, self._weights = {}, [weight.clone() for weight in weights]
        key = hashlib.sha256(inputs.permute(0, 2, 3, 1).contiguous().numpy().data).digest()
        output = self._outputs.get(key)
        if output is None:
            output = trunk(inputs)
            if sum(kept.nbytes for kept in self._outputs.values()) < _CAPACITY_BYTES:
                self._outputs[key] = output
        return output
