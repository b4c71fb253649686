"""Choosing a training's best rounds, and storing their models with their scores."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from feddg_bench.engine.loop import Loop
from feddg_bench.engine.target import HeldOut, scores_from
from feddg_bench.engine.task import require_sound
from feddg_bench.hooks.tensors import Tensors, digest
from feddg_bench.results.selection import Rule
from feddg_bench.store.checkpoint import write_model
from feddg_bench.store.records import KeptModel, Round
from feddg_bench.store.runs import RunFolder

_CHECKPOINT_ENTRIES = {"selected": "best", "by_val_domain": "best-on-val-domain"}


@dataclass
class Selector:
    """Keeps each rule's best model in the checkpoint while a loop trains, and stores them at its end."""

    loop: Loop
    held_out: HeldOut
    rules: Mapping[str, Rule]
    """By the record's field for the model that each one chooses."""
    folder: RunFolder

    def evaluate_and_keep_best(self, played: Round) -> Round:
        """Add the held-out scores to a round, and keep its model if a rule finds it the best yet."""
        played, checkpoint = self._with_held_out_scores(played), self.loop.checkpoint
        history = [*checkpoint.history, played]
        for field, rule in self.rules.items():
            if rule.choose(history) == len(history) - 1:
                entry = _CHECKPOINT_ENTRIES[field]
                checkpoint.keep_as("model", entry)
                checkpoint.keep_as("local-mean", f"{entry}-local-mean")
        return played

    def store_chosen_and_last(self) -> dict[str, KeptModel]:
        """Store each rule's model and the last one, and return them by the record's fields."""
        checkpoint, history = self.loop.checkpoint, self.loop.checkpoint.history
        last = len(history) - 1
        rounds, states = {"last": last}, {last: self.loop.server.model_to_score}
        for field, rule in self.rules.items():
            rounds[field] = best = rule.choose(history)
            if best not in states:
                entry = _CHECKPOINT_ENTRIES[field]
                states[best] = checkpoint.load(entry) | checkpoint.load(f"{entry}-local-mean")
        models = {r: self._store(states[r], r, history[r].source_val, history[r].val_domain) for r in states}
        return {field: models[r] for field, r in rounds.items()}

    def store_exported(self) -> dict[str, KeptModel] | None:
        """Store the method's own final model, if it has one. That stands for every rule's and the last."""
        loop, task = self.loop, self.loop.task
        last = len(loop.checkpoint.history) - 1
        with task.seeded("export"), torch.no_grad():
            exported = task.method.export(loop.server.server_view(last, loop.ledger.population_weights))
        if exported is None:
            return None
        require_sound("the exported model", exported)
        state = task.replica.from_hook(exported) | loop.server.local_mean
        source_val, _ = loop.validate(state, "the exported model")
        val_domain = self.held_out.validation_score(task.replica.load(state))
        return dict.fromkeys([*self.rules, "last"], self._store(state, last, source_val, val_domain))

    def _with_held_out_scores(self, played: Round) -> Round:
        task = self.loop.task
        if not task.settings.track_target and not self.held_out.validation:
            return played
        model = task.replica.load(self.loop.server.model_to_score)
        played = played.model_copy(update={"val_domain": self.held_out.validation_score(model)})
        if not task.settings.track_target:
            return played
        accuracies = {name: target.accuracy(model) for name, target in self.held_out.targets.items()}
        first = accuracies.pop(self.held_out.first_target)
        return played.model_copy(update={"target_accuracy": first, "other_targets": accuracies})

    def _store(self, state: Tensors, round: int, source_val: float, val_domain: float | None) -> KeptModel:
        scores = scores_from(self.held_out.counts(self.loop.task.replica.load(state)))
        kept = KeptModel(
            round=round, source_val=source_val, val_domain=val_domain, model_sha256=digest(state), **scores
        )
        write_model(self.folder.model_file(kept.model_sha256), state)
        return kept
