"""The clients' side of a run: the only code that touches source images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from feddg_bench.data.partition import Shard
from feddg_bench.data.table import ImageTable
from feddg_bench.engine.batches import ClientData, count_classes, scan
from feddg_bench.engine.logbook import Logbook
from feddg_bench.engine.optimizers import Optimizers
from feddg_bench.engine.task import Task, require_sound
from feddg_bench.errors import RunError
from feddg_bench.hooks.tensors import Tensors, average, copies_on, prefixed, section
from feddg_bench.hooks.views import TRAIN_LOSS, Batch, Client, Score, Update
from feddg_bench.store.checkpoint import Checkpoint
from feddg_bench.store.records import ClassCounts
from feddg_bench.system import streams


class Turn(NamedTuple):
    """What came of one client's training in one round."""

    update: Update
    steps: int
    score: Score | None
    """Its own model's score on its validation images, if it has any."""
    logged: dict[str, float | None]


@dataclass
class Clients:
    """All clients of a task. They take turns with one replica, and between turns their state is on disk."""

    task: Task
    table: ImageTable
    shards: Sequence[Shard]
    checkpoint: Checkpoint
    auxiliary: Any = None
    shared: Sequence[Tensors] = field(default_factory=list)
    _logbooks: dict[int, Logbook] = field(default_factory=lambda: defaultdict(Logbook), init=False)

    def share(self, index: int) -> Tensors:
        """Ask for a client's share. A resumed run asks again, and then keeps the memory that it has."""
        task, start = self.task, self.task.replica.initial
        with task.seeded("share", index):
            client = self.view("share", 0, index, task.optimizers(0), start)
            share = copies_on(task.method.share(task.replica.load(start).eval(), client) or {}, task.device)
        if self.checkpoint.rounds == 0:
            self.checkpoint.save(f"client-{index}", prefixed("memory", client.memory))
        return share

    def survey(self, round: int, index: int, start: Tensors) -> Tensors:
        task, stored = self.task, self.checkpoint.load(f"client-{index}")
        model = task.replica.load(start | section("local", stored)).train()
        memory = section("memory", stored)
        had_memory = bool(memory)
        client = self.view("train", round, index, task.optimizers(round), start, memory=memory)
        with task.seeded("survey", round, index):
            survey = copies_on(task.method.survey(model, client) or {}, task.device)
        if had_memory or memory:
            others = {name: tensor for name, tensor in stored.items() if not name.startswith("memory/")}
            self.checkpoint.save(f"client-{index}", others | prefixed("memory", memory))
        return survey

    def train(self, round: int, index: int, start: Tensors, broadcast: Tensors, message: Tensors) -> Turn:
        task, stored = self.task, self.checkpoint.load(f"client-{index}")
        model = task.replica.load(start | section("local", stored)).train()
        model.zero_grad()
        optimizers = task.optimizers(round)
        optimizers.restore(section("optimizers", stored))
        logbook = self._logbooks[index]
        logbook.begin_training(optimizers.main)
        purpose = "train" if task.is_classifier else "auxiliary"
        memory = section("memory", stored)
        client = self.view(purpose, round, index, optimizers, start, memory, broadcast, message)

        with task.seeded(purpose, round, index):
            returned = task.method.client_train(model, client) if task.method.trains else {}
            extras = copies_on(returned or {}, task.device)
        sent, local = task.replica.snapshot()
        require_sound(
            f"{task.round_name(round)}, on the client {self.shards[index].name}", sent | local, extras
        )

        kept = prefixed("local", local) | prefixed("memory", memory)
        if not (task.is_classifier and task.settings.reset_optimizer):
            kept |= prefixed("optimizers", optimizers.state())
        self.checkpoint.save(f"client-{index}", kept)
        del self._logbooks[index]
        update = Update(index, task.replica.for_hooks(sent), extras)
        return Turn(update, logbook.steps, self._validate(index), logbook.means())

    def validate(self, state: Tensors) -> list[Score | None]:
        """Score a global model on each client's validation images."""
        self.task.replica.load(state)
        return [self._validate(index) for index in range(len(self.shards))]

    def validation_counts(self, state: Tensors) -> Iterator[ClassCounts]:
        """Count a global model's predictions on the validation images of each client that has any."""
        model = self.task.replica.load(state).eval()
        for index, shard in enumerate(self.shards):
            if len(shard.val):
                with self.task.seeded("evaluate", index), torch.no_grad():
                    logits = [model(batch.images) for batch in scan(self.table, shard.val)]
                yield count_classes(self.table, torch.cat(logits), self.table.labels[shard.val])

    def training_loss(self, index: int, state: Tensors, sample: int | None) -> float:
        train = self.shards[index].train
        order = torch.randperm(len(train), generator=streams.generator(self.task.seed, "sample", index))
        self.task.replica.load(state)
        return self._score(index, scan(self.table, train, order[:sample].sort().values)).loss

    def local_mean(self, weights: Sequence[float]) -> tuple[Tensors, int]:
        """Average the local tensors of the clients that have had a turn, and count those clients."""
        if not self.task.averages_local:
            return {}, 0
        states, shares = [], []
        for index, weight in enumerate(weights):
            if local := section("local", self.checkpoint.load(f"client-{index}")):
                states.append(local)
                shares.append(weight)
        return average(states, shares if any(shares) else [1] * len(states)), len(states)

    def validation_batches(self) -> Iterator[Batch]:
        for shard in self.shards:
            yield from scan(self.table, shard.val)

    def view(
        self,
        purpose: str,
        round: int,
        index: int,
        optimizers: Optimizers,
        start: Tensors,
        memory: Tensors | None = None,
        broadcast: Tensors | None = None,
        message: Tensors | None = None,
    ) -> Client:
        """Make the view of one client that hooks are handed."""
        settings = self.task.settings
        return Client(
            index=index,
            round=round,
            settings=settings,
            data=ClientData(
                self.table, self.shards[index].train, settings, (self.task.seed, purpose, round, index)
            ),
            optimizer=optimizers.main,
            start=self.task.replica.for_hooks(start),
            broadcast=broadcast or {},
            memory={} if memory is None else memory,
            shared=self.shared,
            auxiliary=self.auxiliary,
            message=message or {},
            further_optimizers=optimizers.further,
            log=self._logbooks[index].log if purpose == "train" else _log_outside_a_round,
        )

    def _validate(self, index: int) -> Score | None:
        """Score the loaded model on a client's validation images, if it has any."""
        images = self.shards[index].val
        if not len(images) or not self.task.is_classifier:
            return None
        return self._score(index, scan(self.table, images))

    def _score(self, index: int, batches: Iterator[Batch]) -> Score:
        with self.task.seeded("evaluate", index), torch.no_grad():
            return Score(*map(float, self.task.method.client_eval(self.task.replica.network.eval(), batches)))


def _log_outside_a_round(name: str, value: object) -> None:
    if name != TRAIN_LOSS:  # That comes from the default hooks, which a method may call here too.
        raise RunError(
            f"client.log({name!r}) was called before round 0, where there is no history to hold it."
        )
