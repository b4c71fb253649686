"""Stochastic weight averaging on the server. `fedasam+swa` is FedASAM* in the GA paper.

Departures: BatchNorm's statistics are averaged like the weights, and the final average is what every
selection rule reports. At `cycle=1` the authors keep the learning rate constant, while here it follows
the run's `lr_schedule`: under `step`, most of the averaged models are trained at a tenth of it. They also
make a new optimiser each round, and their CIFAR-10 scripts use a cycle of 10.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from feddg_bench import Client, Method, Network, Search, Server, Setup, Tensors, Update, average

_COUNT = "model count"


@dataclass(frozen=True)
class SWA(Method):
    """Scores the mean of the last rounds' models."""

    citation = "Caldarola, Caputo and Ciccone, ECCV 2022"
    stack_order = 2  # It averages what the other methods have merged.
    conformance_settings = {"start": 0.1}

    start: Annotated[float, Field(ge=0, lt=1)] = 0.75
    cycle: PositiveInt = 1
    final_lr: PositiveFloat = 1e-4

    search_space = {"start": Search.linear(0.5, 0.8)}

    def __post_init__(self) -> None:
        if self.cycle > 1:
            # Version 1 gave all parameter groups one rate in a cycle. Runs with no cycle keep their ids.
            object.__setattr__(self, "version", type(self).version + 1)

    def averaged_rounds(self, rounds: int) -> range:
        """Return the rounds whose merged models are averaged: the last of each cycle after `start`."""
        return range(int(self.start * rounds) + self.cycle, rounds, self.cycle)

    def build(self, model: Network, setup: Setup) -> Network:
        if not self.averaged_rounds(setup.settings.rounds):
            raise ValueError("it would average no model. Train more rounds, or lower swa.start")
        return model

    def client_train(self, model: Network, client: Client) -> Tensors:
        """Train, within a cycle at a rate that falls to `final_lr`. Each group keeps its own factor."""
        if self.cycle > 1 and client.round >= int(self.start * client.settings.rounds):
            t = (client.round % self.cycle + 1) / self.cycle
            cyclic = (1 - t) * client.settings.lr + t * self.final_lr
            scheduled = client.settings.learning_rate(client.round)
            for group in client.optimizer.param_groups:
                group["lr"] = group["lr"] / scheduled * cyclic
        return super().client_train(model, client)

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        """Merge as FedAvg does, and fold the result into the running mean if this round counts."""
        merged = super().aggregate(server, updates, weights)
        if server.round in self.averaged_rounds(server.settings.rounds):
            count = int(server.memory.pop(_COUNT, 0))
            server.memory.update(average([server.memory, merged], [count, 1]))
            server.memory[_COUNT] = torch.tensor(count + 1)
        return merged

    def export(self, server: Server) -> Tensors:
        return {name: server.memory[name] for name in server.start}
