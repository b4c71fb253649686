"""A plugin for release 2 that uses its newer hooks. Its code is in its runs' ids, so never edit it."""

from dataclasses import dataclass

import torch
from second_helper import shrinkage

from feddg_bench import Method, Search


@dataclass(frozen=True)
class Second(Method):
    local = ("head.anchor",)
    pull: float = 0.1

    search_space = {"pull": Search.log(0.01, 1)}  # noqa: RUF012

    def build(self, model, setup):
        model.head.anchor = torch.nn.Parameter(torch.ones(model.head.out_features))
        return model

    def client_messages(self, server, surveys):
        return {index: {"scale": torch.tensor(1.0 + index)} for index in surveys}

    def loss(self, model, batch, client):
        penalty = shrinkage(model.head.bias - model.head.anchor) * client.message["scale"]
        client.log("penalty", penalty)
        return super().loss(model, batch, client) + self.pull * penalty
