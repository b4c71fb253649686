"""The benchmarks' stand-ins compute what they stand for."""

import copy
import runpy

import torch
from torch import nn

from helpers import ROOT


def test_emulated_convolutions_match_pytorchs_own_bf16():
    torch.manual_seed(0)
    real, images, upstream = nn.Conv2d(8, 8, 3, bias=False), torch.randn(1, 8, 6, 6), torch.randn(1, 8, 4, 4)
    emulated = copy.deepcopy(real)
    emulated.__class__ = runpy.run_path(str(ROOT / "benchmarks/shortcuts/emulated.py"))["RoundedConv2d"]

    def output_and_gradient(layer, bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            output = layer(images).float()
        return torch.cat([output.flatten(), torch.autograd.grad(output, layer.weight, upstream)[0].flatten()])

    # Sums in another order may round the other way, now and then.
    expected = output_and_gradient(real, True)
    assert (output_and_gradient(emulated, True) == expected).float().mean() > 0.95
    assert (output_and_gradient(real, False) == expected).float().mean() < 0.05
