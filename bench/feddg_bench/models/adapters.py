"""The small networks that train beside a frozen backbone."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from feddg_bench.config.settings import Settings
from feddg_bench.errors import InputError

_ADAPTER_WIDTH = 96
_ATTENTION_INPUTS = ("qkv", "q_proj", "k_proj", "v_proj")
_PACKED = "in_proj_weight"
"""CLIP's attention holds all three in one parameter."""


class Adapter(nn.Module):
    """x + up(ReLU(down(x))), which starts as the identity."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(features, _ADAPTER_WIDTH), nn.Linear(_ADAPTER_WIDTH, features)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.up(self.down(features).relu())


class LowRank(nn.Module):
    """Turns a weight W into W + B·A (Hu et al., ICLR 2022, with α = r). B starts at 0."""

    def __init__(self, outputs: int, inputs: int, rank: int, train_a: bool) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1) / inputs**0.5, train_a)
        self.b = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return weight + self.b @ self.a


def add_lora(backbone: nn.Module, settings: Settings) -> None:
    """Adapt the layers that make each attention block's queries, keys and values."""
    weights: list[tuple[nn.Module, str]] = [
        (layer, "weight")
        for name, layer in backbone.named_modules()
        if isinstance(layer, nn.Linear) and name.rpartition(".")[2] in _ATTENTION_INPUTS
    ]
    weights += [(layer, _PACKED) for layer in backbone.modules() if getattr(layer, _PACKED, None) is not None]
    if not weights:
        raise InputError(
            f"train=lora adapts the linear qkv layers of attention, and {settings.backbone} has none. Choose"
            " a transformer, or train=adapter."
        )
    for layer, name in weights:
        outputs, inputs = getattr(layer, name).shape
        change = LowRank(outputs, inputs, settings.lora_rank, settings.lora_merge == "factors")
        # On the weight, not around the layer: EVA and BEiT read `qkv.weight` and never call `qkv`.
        parametrize.register_parametrization(layer, name, change)
