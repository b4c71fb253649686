"""How a backbone is run: in which precision, compiled or not, and past the layers that are remembered."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrize import is_parametrized

from feddg_bench.hooks.network import forward_features
from feddg_bench.models.compiling import CompiledPass
from feddg_bench.models.memo import TrunkMemo


def fast_attention() -> AbstractContextManager[None]:
    """Allow the fused attention kernels where no gradient flows. Their forward pass repeats bit for bit."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return nullcontext() if torch.is_grad_enabled() else sdpa_kernel(kernels)


class Runner:
    """Gives a backbone's last feature map in float32. This is the engine's `BackboneRunner`.

    With `compile`, training passes go through `torch.compile`. Given the run's `batch_size`, a client that
    has fewer images than that trains uncompiled, so that its shape costs no second compilation.
    """

    def __init__(self, precision: str = "fp32", compile: bool = False, batch_size: int = 0) -> None:
        self.memo = TrunkMemo()
        self._bf16, self._batch_size = precision == "bf16", batch_size
        # The device is known only when a batch arrives.
        self._compiled_for = cache(CompiledPass) if compile else None

    def __call__(self, backbone: Any, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._bf16), fast_attention():
            if (remembered := self.memo.forward_features(backbone, inputs)) is not None:
                return remembered.float()
            if self._compiled_for and _is_training(backbone) and len(inputs) >= self._batch_size:
                return self._compiled_for(inputs.device.type)(backbone, inputs).float()
            return forward_features(backbone, inputs).float()


def _is_training(backbone: Any) -> bool:
    """Whether this pass trains the backbone. Under LoRA, it does so in eval mode."""
    return backbone.training or (torch.is_grad_enabled() and any(map(is_parametrized, backbone.modules())))
