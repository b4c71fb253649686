"""The styles of a backbone's feature maps, which MixStyle, DSU and StableFDG change during training.

A style is 2 × C × 1 × 1: the mean and the deviation of each channel. As in those methods' code, the
variance is unbiased. AdaIN's, in `adain.py`, is not.
"""

from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from feddg_bench import Network, Setup

EPSILON = 1e-6

MapSide = Annotated[int, Field(ge=2)]
"""The side of the smallest map that is tapped. The authors tap none under 7 × 7."""


def styles_of(maps: Tensor) -> Tensor:
    """Return each image's style."""
    mean = maps.mean((2, 3), keepdim=True)
    variance = (maps - mean).square().sum((2, 3), keepdim=True) / (maps[0, 0].numel() - 1)
    return torch.stack([mean, (variance + EPSILON).sqrt()], dim=1)


def restyle(maps: Tensor, own: Tensor, new: Tensor) -> Tensor:
    """Replace each image's own style with a new one."""
    (own_mean, own_deviation), (mean, deviation) = own.unbind(1), new.unbind(1)
    return (maps - own_mean) * (deviation / own_deviation) + mean


def happens(probability: float) -> bool:
    """Toss a coin. It is tossed on the host, so that no step waits for a device.

    A chance of 0 draws nothing, which leaves the draws of a stack's other methods as they were.
    """
    return probability > 0 and bool(torch.rand(()) < probability)


def main_stages(model: Network) -> list[str]:
    """Return the backbone's last four stages, which in a ResNet are `layer1` to `layer4`."""
    return model.stage_names()[-4:]


def on_large_maps(tap: Callable[[Tensor], Tensor], smallest: int) -> Callable[[Tensor], Tensor]:
    """Make a tap pass over small maps. Their style is their content, which would change under the label."""
    return lambda maps: tap(maps) if min(maps.shape[2:]) >= smallest else maps


@torch.no_grad()
def require_styles(model: Network, setup: Setup, layers: Sequence[str], smallest: int) -> None:
    """Raise ValueError unless these layers give maps, and the first one's are large enough to tap."""
    size = setup.settings.image_size
    shapes = [model.eval().output_of(layer, torch.zeros(1, 3, size, size)).shape for layer in layers]
    if set(map(len, shapes)) != {4} or getattr(model.backbone, "output_fmt", "NCHW") != "NCHW":
        raise ValueError("it needs a convolutional backbone, whose stages give channels × height × width")
    if (side := min(shapes[0][2:])) < smallest:
        raise ValueError(
            f"{layers[0]} gives {side} × {side} maps, and it taps none under {smallest} × {smallest}. Raise"
            " image_size, or lower smallest_map"
        )
