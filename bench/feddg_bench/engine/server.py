"""The server's side of a run: it chooses, weighs and merges, and reaches clients only by the channel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch

from feddg_bench.engine.channel import Channel
from feddg_bench.engine.task import Task, require_sound
from feddg_bench.errors import RunError
from feddg_bench.hooks.parts import overrides
from feddg_bench.hooks.stack import Stack
from feddg_bench.hooks.tensors import Tensors, copies_on
from feddg_bench.hooks.views import Federation, Score, Server, Update
from feddg_bench.store.checkpoint import Checkpoint
from feddg_bench.system import streams

Gaps = Callable[[Literal["loss", "error"]], Mapping[int, float]]


class Coordinator:
    """Holds the global model and the server's memory, and calls the hooks that run on the server."""

    def __init__(self, task: Task, channel: Channel, checkpoint: Checkpoint, domains: int) -> None:
        self._task, self._channel, self._checkpoint, self._domains = task, channel, checkpoint, domains
        self._sizes = torch.tensor(channel.sizes, dtype=torch.float64)
        self.model = checkpoint.load("model") or copies_on(task.replica.initial, task.device)
        self.local_mean = checkpoint.load("local-mean")
        """The mean of the clients' local tensors. Empty unless scoring the global model reads them."""
        self.notes: list[str] = []

    @property
    def model_to_score(self) -> Tensors:
        return self.model | self.local_mean

    def exchange_shares(self) -> list[Tensors]:
        """Gather, merge and publish the shares. This repeats exactly, so a resumed run just does it again."""
        task, shares = self._task, self._channel.collect_shares()
        server = self._view(0, _normalized(self._sizes), task.replica.initial, {})
        with task.seeded("merge shares"):
            merged = task.method.merge_shares(server, shares)
        if isinstance(merged, Mapping):
            raise RunError("merge_shares must return a list of dicts of tensors, and gave one dict.")
        own = set(map(id, shares))
        shared = [entry if id(entry) in own else copies_on(entry, task.device) for entry in merged]
        self._channel.publish(shared, shares)
        if self._checkpoint.rounds == 0:
            self._checkpoint.save("server", server.memory)
        return shared

    def cohort(self, round: int) -> list[int]:
        """Draw the round's clients, less those that miss it. A round that all would miss is called again."""
        task, count = self._task, len(self._sizes)
        if not (task.settings.clients_per_round or task.settings.client_dropout):
            return list(range(count))
        order = torch.randperm(count, generator=streams.generator(task.seed, "cohort", round))
        drawn, luck = order[: task.settings.clients_per_round], streams.generator(task.seed, "dropout", round)
        while True:
            is_present = torch.rand(count, generator=luck)[drawn] >= task.settings.client_dropout
            if is_present.any():
                return sorted(drawn[is_present].tolist())

    def weigh(self, federation: Federation) -> tuple[list[float], list[float]]:
        """Ask the weighting, and scale its weights over all clients and over the cohort."""
        with self._task.seeded("weights", federation.round):
            raw = torch.as_tensor(self._task.weighting.weights(federation), dtype=torch.float64, device="cpu")
        if raw.shape != self._sizes.shape or not (raw.isfinite() & (raw >= 0)).all():
            raise RunError(
                f"In round {federation.round} the weighting gave {raw.tolist()}, not a weight ≥ 0 for each"
                " client."
            )
        return _normalized(raw), _normalized(raw[list(federation.cohort)])

    def broadcast_and_messages(
        self, server: Server, cohort: Sequence[int]
    ) -> tuple[Tensors, dict[int, Tensors]]:
        """Survey the cohort, and return the broadcast and the messages for single clients."""
        task, r = self._task, server.round
        # This spares a method without a survey one model load per client.
        method = task.method
        surveying = method.taking("survey") if isinstance(method, Stack) else overrides(method, "survey")
        surveys = {index: self._channel.survey(r, index, self.model) if surveying else {} for index in cohort}
        with task.seeded("broadcast", r):
            broadcast = copies_on(task.method.broadcast(server, list(surveys.values())), task.device)
        with task.seeded("messages", r):
            messages = task.method.client_messages(server, surveys)
        if absent := [index for index in messages if index not in surveys]:
            raise RunError(
                f"In round {r} there is a message for {absent[0]!r}, which is no participant's index."
            )
        return broadcast, {index: copies_on(message, task.device) for index, message in messages.items()}

    def merge(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> None:
        task = self._task
        for update in updates:
            self._checkpoint.save(f"extras-{update.client}", update.extras)
        with task.seeded("aggregate", server.round), torch.no_grad():
            self.model = task.replica.from_hook(task.method.aggregate(server, updates, weights))
        require_sound(f"{task.round_name(server.round)}, on the server", self.model)
        self._channel.outdate_model()
        final = server.round + 1 == task.settings.rounds
        self.local_mean = self._channel.local_mean(server.population_weights, final)

    def gaps(self, own: Mapping[int, Score | None], merged: Sequence[Score | None]) -> Gaps:
        """Make `Federation.gaps` from the scores of the clients' own models and of the merged one."""
        return lambda metric: {
            index: self._channel.gap(index, self.model, self.local_mean, before, after, metric)
            for index, before in own.items()
            if before and (after := merged[index])
        }

    def save(self, server: Server, federation: Federation) -> None:
        self._checkpoint.save("model", self.model)
        self._checkpoint.save("local-mean", self.local_mean)
        self._checkpoint.save("server", server.memory)
        self._checkpoint.save("weighting", federation.memory)

    def server_view(self, round: int, population_weights: Sequence[float]) -> Server:
        return self._view(round, population_weights, self.model, self._checkpoint.load("server"))

    def federation_view(self, round: int, cohort: Sequence[int]) -> Federation:
        def too_early(metric: str) -> Mapping[int, float]:
            raise RunError("Gaps are known only after aggregation: ask for them in `observe`.")

        def training_loss(index: int, sample: int | None = None) -> float:
            return self._channel.training_loss(index, self.model, self.local_mean, sample)

        return Federation(
            round=round,
            rounds=self._task.settings.rounds,
            domains=self._domains,
            sizes=self._sizes.clone(),
            cohort=cohort,
            memory=self._checkpoint.load("weighting", "cpu"),
            gaps=too_early,
            training_loss=training_loss,
            log=self.notes.append,
            dropped=len(self._sizes[: self._task.settings.clients_per_round]) - len(cohort),
        )

    def _view(self, round: int, weights: Sequence[float], start: Tensors, memory: Tensors) -> Server:
        return Server(
            round=round,
            settings=self._task.settings,
            start=self._task.replica.for_hooks(start),
            trainable=self._task.replica.trainable,
            memory=memory,
            population_weights=weights,
            last_extras=lambda index: self._checkpoint.load(f"extras-{index}"),
        )


def _normalized(weights: torch.Tensor) -> list[float]:
    """Make weights sum to 1. All zeros count as equal weights."""
    if weights.min() == weights.max():
        return [1 / len(weights)] * len(weights)
    return (weights / weights.sum()).tolist()
