"""Clients' optimisers, and their state as named tensors."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from feddg_bench.config.settings import Settings
from feddg_bench.errors import InputError, RunError
from feddg_bench.hooks.network import Network
from feddg_bench.hooks.parts import Method
from feddg_bench.hooks.tensors import Tensors, prefixed, section

log = logging.getLogger(__name__)

_GROUP_KEYS = {"params", "lr", "weight_decay", "momentum", "betas", "eps", "name"}


@dataclass
class Optimizers:
    """A client's optimisers in one round. Their state goes by parameter name, so hooks may regroup them."""

    network: nn.Module
    main: Optimizer
    further: Mapping[str, Optimizer] = field(default_factory=dict)

    def state(self) -> Tensors:
        names: dict[Tensor, str] = {weight: name for name, weight in self.network.named_parameters()}
        state: Tensors = {}
        for prefix, optimizer in self._by_prefix().items():
            for weight, entries in optimizer.state.items():
                tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
                if weight in names:
                    state |= prefixed(f"{prefix}/{names[weight]}", tensors)
                elif tensors:
                    log.warning("An optimiser trains a tensor outside the model. Its state is not kept.")
        return state

    def restore(self, state: Tensors) -> None:
        weights = dict(self.network.named_parameters())
        for prefix, optimizer in self._by_prefix().items():
            for entry, value in section(prefix, state).items():
                name, _, key = entry.rpartition("/")
                if name in weights:
                    _set_state(optimizer, weights[name], key, value)
        if by_position := section("main by position", state):
            self._restore_at_first_step(by_position)

    def _restore_at_first_step(self, state: Tensors) -> None:
        """Restore state that numbers its parameters. A hook may regroup them until the first step."""

        def restore(optimizer: Optimizer, *_: object) -> None:
            weights = list(_weights(optimizer))
            while state:
                entry, value = state.popitem()
                position, key = entry.split("/")
                if int(position) >= len(weights) or value.shape not in (weights[int(position)].shape, ()):
                    raise RunError(
                        "The checkpoint's optimiser doesn't fit the method. Delete the run's folder."
                    )
                _set_state(optimizer, weights[int(position)], key, value)

        self.main.register_step_pre_hook(restore)

    def _by_prefix(self) -> dict[str, Optimizer]:
        return {"main": self.main} | {f"further {name}": each for name, each in self.further.items()}


def make_optimizers(method: Method, model: Network, settings: Settings, round: int) -> Optimizers:
    further = method.further_optimizers(model, settings)
    groups = parameter_groups(method, model, settings, round, further)
    common: dict[str, Any] = {
        "lr": settings.learning_rate(round),
        "weight_decay": settings.weight_decay,
        "fused": True,
    }
    if settings.optimizer == "sgd":
        main: Optimizer = torch.optim.SGD(groups, momentum=settings.momentum, **common)
    else:
        adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        main = adam(groups, betas=(settings.beta1, settings.beta2), eps=settings.eps, **common)
    main.register_step_pre_hook(_ready_for_fused_step)
    return Optimizers(model, main, further)


def parameter_groups(
    method: Method, model: Network, settings: Settings, round: int, further: Mapping[str, Optimizer]
) -> list[dict[str, Any]]:
    """Group what the run's optimiser trains: the trunk, the head, and then the method's own groups."""
    lr, custom = settings.learning_rate(round), []
    for group in method.custom_parameter_groups(model, settings):
        if wrong := sorted(group.keys() - _GROUP_KEYS):
            raise InputError(f"A parameter group of {method.name} has the unknown key '{wrong[0]}'.")
        weights = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        custom.append(group | {"params": weights, "lr": lr * group.get("lr", settings.lr) / settings.lr})

    rest: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    claimed = [weight for group in custom for weight in group["params"]]
    claimed += [weight for optimizer in further.values() for weight in _weights(optimizer)]
    for weight in claimed:
        if rest.pop(weight, None) is None:
            raise InputError(
                f"{method.name} gives a parameter to two groups or optimisers, or one outside the model."
            )
    trained = {name: weight for weight, name in rest.items() if weight.requires_grad}
    trunk = [weight for name, weight in trained.items() if not name.startswith("head.")]
    head = [weight for name, weight in trained.items() if name.startswith("head.")]
    return [{"params": trunk, "lr": lr}, {"params": head, "lr": lr * settings.head_lr_factor}, *custom]


def _weights(optimizer: Optimizer) -> Iterator[nn.Parameter]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _set_state(optimizer: Optimizer, weight: Tensor, key: str, value: Tensor) -> None:
    if value.shape == weight.shape and value.stride() != weight.stride():
        value = torch.empty_like(weight).copy_(value)
    on_host = key == "step" and not optimizer.defaults.get("fused")
    optimizer.state[weight][key] = value.cpu() if on_host else value


def _ready_for_fused_step(optimizer: Optimizer, *_: object) -> None:
    for weight in _weights(optimizer):
        if weight.grad is None:
            continue
        # Fused kernels walk raw memory, so a gradient that a method laid out differently would be scrambled.
        if weight.grad.stride() != weight.stride():
            weight.grad = torch.empty_like(weight).copy_(weight.grad)
        # They also can't start momentum for a weight that gets its first gradient after the others.
        if optimizer.defaults.get("momentum") and not optimizer.state[weight]:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
