"""The one round loop. It trains classifiers and auxiliary networks, and knows no method."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from feddg_bench.engine.channel import Channel, Ledger
from feddg_bench.engine.clients import Clients, Turn
from feddg_bench.engine.server import Coordinator
from feddg_bench.errors import Diverged
from feddg_bench.hooks.tensors import Tensors
from feddg_bench.hooks.views import Score, Server
from feddg_bench.results.metrics import ACCURACY, METRICS
from feddg_bench.store.records import ClientRound, Round


class Loop:
    """Plays rounds between the clients and a server, from where their checkpoint left off."""

    def __init__(self, clients: Clients, domains: int) -> None:
        self.clients, self.task, self.checkpoint = clients, clients.task, clients.checkpoint
        self.ledger = Ledger.model_validate(self.checkpoint.notes)
        self.channel = Channel(clients, self.ledger)
        self.server = Coordinator(self.task, self.channel, self.checkpoint, domains)

    def rounds(self, until: int, evaluate: Callable[[Round], Round] | None = None) -> Iterator[int]:
        """Play and commit the rounds before `until`, and yield the number of each.

        `evaluate` may add to a round's history before it is committed.
        """
        cost = self.ledger.cost
        # Both clocks go on from where the checkpoint left them.
        started = time.perf_counter() - cost.seconds
        self.checkpoint.seconds = cost.checkpoint_seconds
        for r in range(self.checkpoint.rounds, until):
            played = self.play(r)
            if played and evaluate:
                played = evaluate(played)
            cost.seconds, cost.checkpoint_seconds = time.perf_counter() - started, self.checkpoint.seconds
            self.checkpoint.commit(self.ledger.model_dump(), played)
            yield r

    def play(self, r: int) -> Round | None:
        """Play one round, and return its history if it trains a classifier."""
        server, cohort = self.server, self.server.cohort(r)
        federation = server.federation_view(r, cohort)
        self.ledger.population_weights, weights = server.weigh(federation)
        view = server.server_view(r, self.ledger.population_weights)
        turns = self.train_cohort(view, cohort)
        server.merge(view, [turn.update for turn in turns], weights)
        if not self.task.is_classifier:
            server.save(view, federation)
            return None

        self.task.replica.require_frozen_intact()
        source_val, merged = self.validate(server.model_to_score, f"round {r}")
        own = {turn.update.client: turn.score for turn in turns}
        if r + 1 < self.task.settings.rounds:
            with self.task.seeded("observe", r):
                self.task.weighting.observe(replace(federation, gaps=server.gaps(own, merged)))
        server.save(view, federation)

        clients = [
            _client_round(self.channel.names[index], weight, turn, merged[index])
            for index, weight, turn in zip(cohort, weights, turns, strict=True)
        ]
        notes, server.notes = server.notes, []
        sent = self.ledger.cost.bytes_sent
        return Round(
            source_val=source_val, target_accuracy=None, bytes_sent=sent, clients=clients, notes=notes
        )

    def train_cohort(self, view: Server, cohort: Sequence[int]) -> list[Turn]:
        broadcast, messages = self.server.broadcast_and_messages(view, cohort)
        return [
            self.channel.train(view.round, index, self.server.model, broadcast, messages.get(index, {}))
            for index in cohort
        ]

    def validate(self, state: Tensors, where: str) -> tuple[float, list[Score | None]]:
        """Return a global model's source validation, and each client's score.

        Every client's accuracy counts as `val_mean` says, whatever the weighting, so that rounds compare.
        Another metric is read from the sum of the clients' counts.
        """
        scores = self.channel.validate(state)
        sizes = self.channel.sizes if self.task.settings.val_mean == "by_size" else [1] * len(scores)
        scored = {index: score for index, score in enumerate(scores) if score}
        for index, score in scored.items():
            if not math.isfinite(score.loss):
                name = self.channel.names[index]
                raise Diverged(f"Diverged in {where}: the merged model's loss on {name} is not finite.")
        if (metric := METRICS[self.task.settings.metric]) is not ACCURACY:
            return metric.read(self.channel.validation_counts(state)), scores
        total = sum(sizes[index] for index in scored)
        return sum(sizes[index] * score.accuracy for index, score in scored.items()) / total, scores


def _client_round(client: str, weight: float, turn: Turn, merged: Score | None) -> ClientRound:
    local = turn.score
    return ClientRound(
        client=client,
        weight=weight,
        local_loss=local.loss if local else None,
        local_accuracy=local.accuracy if local else None,
        global_loss=merged.loss if merged else None,
        global_accuracy=merged.accuracy if merged else None,
        logged=turn.logged,
    )
