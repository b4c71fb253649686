"""Carries everything between the server and the clients, and counts its bytes."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import torch
from pydantic import BaseModel

from feddg_bench.engine.clients import Clients, Turn
from feddg_bench.hooks.tensors import Tensors, count_bytes
from feddg_bench.hooks.views import Score
from feddg_bench.store.records import ClassCounts, Cost, Environment

_NUMBER_BYTES = torch.float64.itemsize


class Ledger(BaseModel):
    """The part of a run's state that is neither tensors nor history. Each checkpoint holds it."""

    cost: Cost = Cost()
    environments: list[Environment] = []
    diagnostics: dict[str, float | None] = {}
    initial_sha256: str = ""
    population_weights: list[float] = []
    clients_with_model: set[int] = set()
    """Those that were sent the current global model, and so needn't be sent it again."""


class Channel:
    """Carries each request to a client and its answer back, and adds their bytes to the ledger."""

    def __init__(self, clients: Clients, ledger: Ledger) -> None:
        self._clients, self._ledger = clients, ledger
        self.names = [shard.name for shard in clients.shards]
        self.sizes = [len(shard.train) for shard in clients.shards]

    def _count(self, kind: str, up: int = 0, down: int = 0) -> None:
        method = self._clients.task.method
        if method.trains and not method.centralized:
            self._ledger.cost.send(kind, up, down)

    # Before round 0. A resumed run repeats these, and pays only once.

    def collect_shares(self) -> list[Tensors]:
        shares = [self._clients.share(index) for index in range(len(self.names))]
        if self._clients.checkpoint.rounds == 0:
            self._count("method", up=sum(map(count_bytes, shares)))
            self._count("weighting", up=len(self.sizes) * _NUMBER_BYTES)
        return shares

    def publish(self, shared: Sequence[Tensors], shares: Sequence[Tensors]) -> None:
        """Send `shared` to every client, less any entry that is that client's own share."""
        self._clients.shared = shared
        if self._clients.checkpoint.rounds == 0:
            published = set(map(id, shared))
            spared = sum(count_bytes(share) for share in shares if id(share) in published)
            self._count("method", down=len(shares) * sum(map(count_bytes, shared)) - spared)

    # In a round

    def send_model(self, index: int, model: Tensors) -> None:
        if index not in self._ledger.clients_with_model:
            self._ledger.clients_with_model.add(index)
            self._count("model", down=count_bytes(model))

    def outdate_model(self) -> None:
        self._ledger.clients_with_model.clear()

    def survey(self, round: int, index: int, model: Tensors) -> Tensors:
        self.send_model(index, model)
        survey = self._clients.survey(round, index, model)
        self._count("method", up=count_bytes(survey))
        return survey

    def train(self, round: int, index: int, model: Tensors, broadcast: Tensors, message: Tensors) -> Turn:
        self.send_model(index, model)
        turn, cost = self._clients.train(round, index, model, broadcast, message), self._ledger.cost
        self._count("model", up=count_bytes(turn.update.model))
        self._count("method", up=count_bytes(turn.update.extras))
        self._count("method", down=count_bytes(broadcast) + count_bytes(message))
        cost.steps += turn.steps
        return turn

    def gap(
        self, index: int, model: Tensors, local_mean: Tensors, own: Score, merged: Score, metric: str
    ) -> float:
        """Carry a client's gap to the weighting, from two scores that the history already has."""
        self._count_answer(index, model, local_mean)
        return merged.loss - own.loss if metric == "loss" else (own.accuracy - merged.accuracy) / 100

    def training_loss(self, index: int, model: Tensors, local_mean: Tensors, sample: int | None) -> float:
        self._count_answer(index, model, local_mean)
        return self._clients.training_loss(index, model | local_mean, sample)

    def _count_answer(self, index: int, model: Tensors, local_mean: Tensors) -> None:
        """To score the global model, a client sends its local tensors and gets their mean back."""
        self.send_model(index, model)
        self._count("weighting", up=_NUMBER_BYTES + count_bytes(local_mean), down=count_bytes(local_mean))

    # For the benchmark's own scores, which a real federation wouldn't need in every round

    def validate(self, state: Tensors) -> list[Score | None]:
        return self._clients.validate(state)

    def validation_counts(self, state: Tensors) -> ClassCounts:
        return reduce(add, self._clients.validation_counts(state))

    def local_mean(self, weights: Sequence[float], final: bool) -> Tensors:
        """Average the clients' local tensors. Only the final round pays, as a real federation would."""
        mean, senders = self._clients.local_mean(weights)
        if final:
            self._count("model", up=senders * count_bytes(mean))
        return mean
