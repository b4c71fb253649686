"""The device check: whether every part computes on a device what it does on the CPU, and repeats there."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from feddg_bench.config.plugins import describe
from feddg_bench.config.recipe import DEFAULT_METHOD
from feddg_bench.config.registry import Registry
from feddg_bench.hooks.parts import Backbone, Method, Part
from feddg_bench.testing.tiny import Sandbox, Trained, tiny_settings, train_afresh

log = logging.getLogger(__name__)

TOLERANCE = 0.02
"""Rounding gives about 1e-6, and more where it tips a ReLU or a ranking. A wrong kernel gives about 1."""


class Finding(NamedTuple):
    part: str
    difference: float | None
    """From the reference on the CPU, as a share of what training changed there."""
    problem: str = ""


def check_parts(sandbox: Sandbox, device: str) -> Iterator[Finding]:
    for name, part in sorted(Registry(sandbox.plugins).parts.items()):
        if _needs_text(part) and not find_spec("open_clip"):
            log.info(f"{name} is left out, as open_clip is not installed.")
            continue
        try:
            yield _check(sandbox, part, device)
        except Exception as error:
            yield Finding(name, None, f"fails. {describe(error)}")


def _needs_text(part: type[Part]) -> bool:
    return issubclass(part, Method) and part.needs_text


def _check(sandbox: Sandbox, part: type[Part], device: str) -> Finding:
    # A low rate, so that rounding errors don't grow from step to step.
    settings = tiny_settings([part]) | {"augmentation": "paper", "lr": 0.01}
    settings |= sandbox.clip_settings() if _needs_text(part) else {}
    recipe = part.name
    if issubclass(part, Backbone):
        recipe, settings = DEFAULT_METHOD, settings | {"backbone": part.name}
    with _plain_cpu_kernels():
        reference = train_afresh(sandbox.job(recipe, settings, "cpu"))
    with _comparable_with_the_cpu(device):
        difference = _difference(train_afresh(sandbox.job(recipe, settings, device)), reference)
    if not difference <= TOLERANCE:
        return Finding(part.name, difference, "differs from the reference on the CPU.")

    job = sandbox.job(recipe, settings | {"precision": "auto"}, device)
    expected = _outcome(train_afresh(job))
    if _outcome(train_afresh(job)) != expected:
        return Finding(part.name, difference, "does not repeat bit for bit.")
    if _outcome(train_afresh(job, pausing=True)) != expected:
        return Finding(part.name, difference, "does not resume bit for bit.")
    return Finding(part.name, difference)


def _outcome(trained: Trained) -> object:
    return trained.training(), trained.target_scores()


def _difference(tried: Trained, reference: Trained) -> float:
    """Find the largest relative error: in the move of the weights or statistics, or a stage's logits."""

    def outputs(trained: Trained) -> list[Tensor]:
        moves = {name: (trained.last[name] - start).flatten() for name, start in trained.initial.items()}
        # Apart, because the statistics move so far that they would hide the weights.
        statistics = [move for name, move in moves.items() if ".running_" in name]
        weights = [
            move for name, move in moves.items() if ".running_" not in name and move.is_floating_point()
        ]
        losses = torch.tensor([client.global_loss for client in trained.record.rounds[0].clients])
        moved = [torch.cat(group) for group in (weights, statistics) if group]
        return [*(moved or [losses]), *trained.stage_logits]  # An untrained model has only its losses.

    pairs = zip(outputs(tried), outputs(reference), strict=True)
    return max(float((ours - right).norm() / right.norm().clamp(min=1e-12)) for ours, right in pairs)


@contextmanager
def _plain_cpu_kernels() -> Iterator[None]:
    """Do without oneDNN, so that a CPU too is compared with a second implementation."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        yield


@contextmanager
def _comparable_with_the_cpu(device: str) -> Iterator[None]:
    """Give an accelerator the CPU's random numbers, and full float32 in place of TF32."""
    with ExitStack() as stack:
        if device != "cpu":
            stack.enter_context(DrawsOnTheCPU())
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield


class DrawsOnTheCPU(TorchDispatchMode):
    """Runs each random operation on the CPU, and moves its result to where it was asked for."""

    def __torch_dispatch__(
        self, operation: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        home = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        cpu_args, cpu_kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        drawn = operation(
            *cpu_args, **cpu_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        )
        if cpu_args and drawn is cpu_args[0]:
            return args[0].copy_(drawn)
        return tree_map_only(Tensor, lambda tensor: tensor.to(home), drawn)
