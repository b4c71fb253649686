"""A user's own network, with as much of a timm model's interface as `Network` uses."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from feddg_bench.config.plugins import describe
from feddg_bench.errors import InputError, unknown
from feddg_bench.hooks.parts import Backbone

_EXPECTED = "one tensor: a vector (B × C), tokens (B × N × C) or a map (B × C × H × W) for B images"


class OwnNetwork(nn.Module):
    """Holds a network's layers and weights under their own names, which `freeze`, taps and files use."""

    def __init__(self, network: nn.Module, stages: list[str]) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(network)[name] for name in shared}, _network=network)
        self.feature_info = [{"module": name} for name in stages]

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        vars(self)["_network"].train(mode)  # Its own `train` may keep some layers in eval mode.
        return self

    def forward_features(self, images: Tensor) -> Tensor:
        return vars(self)["_network"](images)

    def forward_head(self, output: Tensor) -> Tensor:
        if output.ndim == 2:
            return output
        return output.mean(1 if output.ndim == 3 else (2, 3))


def build_own(part: Backbone, image_size: int) -> OwnNetwork:
    """Build a user's network, and refuse one that doesn't fit."""
    try:
        network = part.build()
    except Exception as error:
        raise InputError(f"{part.name}.build failed. {describe(error)}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{part.name}.build must return an nn.Module, and gave {type(network).__name__}.")
    images = torch.randn(2, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    try:
        (output, by_layer), (again, _) = (_traced(network.eval(), images) for _ in range(2))
    except Exception as error:
        raise InputError(
            f"{part.name} can't take 2 × 3 × {image_size} × {image_size} images. {describe(error)}"
        ) from error
    if not (
        isinstance(output, Tensor)
        and output.is_floating_point()
        and 2 <= output.ndim <= 4
        and len(output) == 2
    ):
        found = (
            f"{output.dtype} of shape {tuple(output.shape)}"
            if isinstance(output, Tensor)
            else type(output).__name__
        )
        raise InputError(f"{part.name} must give {_EXPECTED}. For 2 images it gave {found}.")
    if not torch.equal(output, again):
        raise InputError(f"{part.name} must give the same finite features each time in eval mode.")
    names = {layer: name for name, layer in network.named_modules() if name}
    for name in set(part.stages) - set(names.values()):
        raise InputError(f"{part.name}.stages: {unknown('layer', name, names.values())}")
    found_stages = set(_stages(network, by_layer))
    return OwnNetwork(
        network, list(part.stages) or [names[layer] for layer in by_layer if layer in found_stages]
    )


@torch.no_grad()
def _traced(network: nn.Module, images: Tensor) -> tuple[Any, dict[nn.Module, list[int]]]:
    """Return the output, and for each layer in the order that they ran, the dimensions of its outputs."""
    dimensions = defaultdict(list)
    with ExitStack() as hooks:
        for layer in network.modules():
            hook = layer.register_forward_hook(
                lambda own, _, out: dimensions[own].append(getattr(out, "ndim", 0))
            )
            hooks.callback(hook.remove)
        return network(images), dict(dimensions)


def _stages(module: nn.Module, dimensions: dict[nn.Module, list[int]]) -> list[nn.Module]:
    """The outermost layers that have weights and give one map or set of tokens, looking into a lone one."""

    def outermost(parent: nn.Module) -> Iterator[nn.Module]:
        for child in (child for child in parent.children() if list(child.parameters())):
            yield from [child] if dimensions.get(child) in ([3], [4]) else outermost(child)

    found = list(outermost(module))
    return (_stages(found[0], dimensions) or found) if len(found) == 1 else found
