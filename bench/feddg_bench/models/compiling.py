"""A backbone's training pass through `torch.compile`: as one graph, or block by block around its taps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only

from feddg_bench.hooks.network import forward_features
from feddg_bench.models.freezing import has_hooks

GRAPH_DEVICES = ("cuda",)
"""Where compiled code is recorded once as a graph of kernels, and then replayed with one launch."""

_MOST_BLOCK_SHAPES = 64  # PyTorch's own limit of 8 is for one function, and all blocks go through one.


class CompiledPass:
    """Gives a backbone's last feature map, on one kind of device.

    A tap is any Python function, and is new at each step. Traced, it would break the graph or be skipped
    in silence. So taps run as they are, and the blocks between them are compiled.
    """

    def __init__(self, device_type: str) -> None:
        self._whole = _compile(forward_features, device_type)
        self._block = _compile(_forward_of_class, device_type, dynamic=False)

    def __call__(self, backbone: Any, inputs: Tensor) -> Tensor:
        if not _has_hooks_inside(backbone):
            return self._whole(backbone, inputs)
        with torch._dynamo.config.patch(recompile_limit=_MOST_BLOCK_SHAPES), ExitStack() as stack:
            for block in _blocks_between_hooks(backbone):
                vars(block)["forward"] = partial(self._block, block)
                stack.callback(delattr, block, "forward")
            return forward_features(backbone, inputs)


def _forward_of_class(block: nn.Module, *arguments: Any, **named: Any) -> Any:
    return type(block).forward(block, *arguments, **named)


def _has_hooks_inside(module: nn.Module) -> bool:
    return any(has_hooks(layer) for layer in module.modules() if layer is not module)


def _blocks_between_hooks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the largest groups of layers that have no hook inside. A single layer gains nothing."""
    for child in module.children():
        runs_its_class = "forward" not in vars(child) and type(child).forward is not nn.Module.forward
        if _has_hooks_inside(child) or not runs_its_class:
            yield from _blocks_between_hooks(child)
        elif list(child.children()):
            yield child


def _compile(function: Callable[..., Any], device_type: str, **options: Any) -> Callable[..., Any]:
    if device_type not in GRAPH_DEVICES:
        return torch.compile(function, **options)
    replay = torch.compile(function, mode="reduce-overhead", **options)

    def replay_and_copy(*arguments: Any, **named: Any) -> Any:
        # A replay writes over the last one's features and gradients, which a second pass may still need.
        # For the same reason no step is marked: PyTorch's own rule waits for a pending backward pass.
        earlier = _backward_nodes((arguments, named))
        outputs = replay(*arguments, **named)
        for node in _compiled_nodes_between(_backward_nodes(outputs), earlier):
            node.register_hook(_copy_gradients)
        return tree_map_only(Tensor, Tensor.clone, outputs)

    return replay_and_copy


def _backward_nodes(nested: Any) -> list[Any]:
    return [leaf.grad_fn for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _compiled_nodes_between(last: Sequence[Any], earlier: Sequence[Any]) -> Iterator[Any]:
    """Yield the compiled pieces of the backward pass from `last` back to `earlier`: one for each graph."""
    seen, waiting = {None, *earlier}, list(last)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                yield node


def _copy_gradients(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    """Return copies of a backward node's results, made in one device operation."""
    present = [gradient for gradient in gradients if gradient is not None]
    copies = iter(torch._foreach_mul(present, 1) if present else ())
    return tuple(None if gradient is None else next(copies) for gradient in gradients)
