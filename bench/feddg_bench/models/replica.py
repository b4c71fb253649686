"""One network on one device, and which of its tensors travel."""

import copy
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from feddg_bench.errors import RunError, first_few
from feddg_bench.hooks.tensors import Tensors, copies_on, digest


def to_device(module: nn.Module, device: torch.device) -> None:
    """Move a module, and give its weights the memory layout that every stored state is loaded in."""
    module.to(device)
    for weight in [*module.parameters(), *module.buffers()]:
        if weight.ndim == 4:
            weight.data = copies_on({"": weight}, device)[""]


class _WithFrozen(dict[str, Tensor]):
    """A state that lists only what can change, and still answers for a frozen tensor by its name."""

    frozen: Tensors

    def __missing__(self, name: str) -> Tensor:
        return self.frozen[name]


def _allow_missing_frozen(frozen: Collection[str], network: nn.Module, misfits: Any) -> None:
    misfits.missing_keys[:] = [name for name in misfits.missing_keys if name not in frozen]


class Replica:
    """The one copy of a network in memory, into which each client's state is loaded in turn.

    Its `local` tensors stay on the clients, and its `frozen` ones never change. The rest travel.
    """

    def __init__(
        self, network: Any, device: torch.device, local: Collection[str] = (), frozen: Collection[str] = ()
    ) -> None:
        to_device(network, device)
        self.network, self.device = network, device
        self._local, self._frozen_names = set(local), set(frozen)
        # So that a hook's `model.load_state_dict(client.start)` works too.
        network.register_load_state_dict_post_hook(partial(_allow_missing_frozen, self._frozen_names))
        self.frozen = self._live_frozen()
        self._frozen_digest = digest(self.frozen)
        self.initial, self._initial_local = self.snapshot()
        self.trainable = [
            name
            for name, weight in network.named_parameters()
            if weight.requires_grad and name in self.initial
        ]

    def load(self, state: Tensors) -> Any:
        """Load a state, and return the network. Local tensors that it lacks take their starting values."""
        absent, extra = self.network.load_state_dict(self._initial_local | state, strict=False)
        if misfits := [*extra, *absent]:
            raise RunError(f"The method gave a model that lacks or adds tensors: {first_few(misfits)}.")
        return self.network

    def snapshot(self) -> tuple[Tensors, Tensors]:
        """Copy the tensors that travel, and the local ones."""
        changing = {name: t for name, t in self.network.state_dict().items() if name not in self.frozen}
        state = copies_on(changing, self.device)
        local = {name: state.pop(name) for name in sorted(self._local)}
        return state, local

    def copy_with(self, state: Tensors) -> Any:
        """Make a separate network with this state, in eval mode."""
        self.load(state).zero_grad()
        return copy.deepcopy(self.network).eval()

    def for_hooks(self, state: Tensors) -> Tensors:
        """Let a hook look frozen tensors up in a state, without their being copied."""
        view = _WithFrozen(state)
        view.frozen = self.frozen
        return view

    def from_hook(self, state: Tensors) -> Tensors:
        """Copy a model that a hook made, less any frozen tensors. Averaging those only rounds them."""
        for name in state.keys() & self.frozen.keys():
            if not torch.allclose(state[name].to(self.frozen[name]), self.frozen[name], atol=1e-6):
                raise RunError(f"The method gave a model in which the frozen tensor {name} has changed.")
        return copies_on({name: t for name, t in state.items() if name not in self.frozen}, self.device)

    def require_frozen_intact(self) -> None:
        """Fail the run if a hook changed a frozen tensor: nothing would put it back for the next client."""
        if self.frozen and digest(self._live_frozen()) != self._frozen_digest:
            raise RunError(
                "The method changed a frozen tensor. Train that layer, or make the change in `build`."
            )

    def _live_frozen(self) -> Tensors:
        return {name: t for name, t in self.network.state_dict().items() if name in self._frozen_names}
