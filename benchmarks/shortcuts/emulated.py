"""FedAvg in bf16 for a CPU without it, where PyTorch's own bf16 convolutions are many times slower."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from feddg_bench import Method, Network, Setup


class RoundedConv2d(nn.Conv2d):
    """As the hardware does it: bf16 operands, float32 sums, a bf16 result. The casts round gradients too."""

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            operands = (tensor.bfloat16().float() for tensor in (inputs, self.weight))
            return self._conv_forward(*operands, self.bias).bfloat16()


@dataclass(frozen=True)
class Emulated(Method):
    def build(self, model: Network, setup: Setup) -> Network:
        for layer in model.modules():
            if type(layer) is nn.Conv2d:
                layer.__class__ = RoundedConv2d
        return model
