"""Arithmetic on all of a model's tensors in a fixed number of device operations.

A small batch on a GPU is bound by launches, so a step can't afford an operation for each tensor.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from feddg_bench import Network, Tensors


def copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return copies of tensors that have one dtype, each in its own memory layout."""
    return list(torch._foreach_mul(list(tensors), 1))


@torch.no_grad()
def add_to_gradients(model: Network, terms: Tensors) -> None:
    """Add each term to the gradient of the weight of that name. A weight with none takes the term itself."""
    weights = model.trainable()
    gradients = {name: g for name in terms if (g := weights[name].grad) is not None}
    if gradients:
        torch._foreach_add_(list(gradients.values()), [terms[name] for name in gradients])
    for name in terms.keys() - gradients.keys():
        weights[name].grad = terms[name]


def add_proximal_gradient(
    model: Network, start: Tensors, strength: float, shift: Tensors | None = None
) -> None:
    """Add strength·(w − start + shift) to the gradients. Local weights have no start, and get nothing."""
    weights = {name: w for name, w in model.trainable().items() if name in start}
    with torch.no_grad():
        pull = torch._foreach_sub(list(weights.values()), [start[name] for name in weights])
        if shift:
            torch._foreach_add_(pull, [shift[name] for name in weights])
        torch._foreach_mul_(pull, strength)
    add_to_gradients(model, dict(zip(weights, pull, strict=True)))
