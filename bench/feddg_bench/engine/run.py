"""One training, from its last checkpoint to its record, and then its stages."""

import logging
import time
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from feddg_bench.analysis.metrics import METRICS
from feddg_bench.analysis.selection import SOURCE_VAL, VAL_DOMAIN, Rule
from feddg_bench.config.plugins import backbone_code, code_digest
from feddg_bench.config.registry import Registry
from feddg_bench.config.settings import Settings
from feddg_bench.config.values import content_name
from feddg_bench.data.copies import set_aside_copies
from feddg_bench.data.partition import shards_of
from feddg_bench.data.splits import split_of
from feddg_bench.data.table import ImageTable
from feddg_bench.engine.auxiliary import train_auxiliary
from feddg_bench.engine.channel import Ledger
from feddg_bench.engine.clients import Clients
from feddg_bench.engine.devices import choose_precision, describe
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.loop import Loop
from feddg_bench.engine.observers import watch
from feddg_bench.engine.optimizers import make_optimizers
from feddg_bench.engine.target import HeldOut, Predictions, scores_from
from feddg_bench.engine.task import Task, require_sound
from feddg_bench.engine.tensorboard import TensorBoard
from feddg_bench.errors import RunError
from feddg_bench.hooks.network import Network, configure
from feddg_bench.hooks.tensors import Tensors, digest
from feddg_bench.models.build import build_models
from feddg_bench.models.features import FeatureCache, made_up_features
from feddg_bench.models.replica import Replica, to_device
from feddg_bench.models.runner import Runner
from feddg_bench.store import documents
from feddg_bench.store.checkpoint import Checkpoint, write_model
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.store.records import FrozenPart, KeptModel, Record, Round, StageRecord

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_QUICK_CHECKPOINTS = 10


def feature_cache(job: Job, device: torch.device) -> FeatureCache:
    assert job.features
    settings = job.spec.settings
    precision = choose_precision(settings.precision, device)
    return FeatureCache(job.features, job.data, settings, job.backbone_weights, precision, device)


def _open_table(job: Job, device: torch.device) -> ImageTable:
    if not job.features:
        return ImageTable(job.data, device)
    if not job.features.folder:
        return made_up_features(job.data, job.features.width, job.spec.settings.views, device)
    return feature_cache(job, device).open()


def training_settings(spec: RunSpec) -> Settings:
    """The settings that the loop goes by. A centralized client takes the steps of those that it replaces."""
    settings = spec.settings
    if not spec.method.centralized:
        return settings.model_copy(update={"rounds": spec.rounds})
    share = len(spec.sources) / len(spec.sources_for(spec.targets[0]))
    replaced = max(1, round(share * (settings.clients_per_round or spec.federation_size)))
    steps = settings.local_steps and settings.local_steps * replaced
    return settings.model_copy(update={"local_steps": steps, "clients_per_round": None})


def _changed(name: str) -> RunError:
    return RunError(f"{name} changed after this run was planned. Run the command again.")


class Run:
    """A job, set up on a device. Without `wait` it won't wait for an auxiliary network in others' hands."""

    def __init__(self, job: Job, device: torch.device, wait: bool = True) -> None:
        self.job, self.spec, self.folder, self._wait = job, job.spec, job.folder, wait
        self._registry = Registry(job.plugins)
        spec, settings = job.spec, job.spec.settings
        if backbone_code(settings.backbone) != spec.backbone_code:
            raise _changed(settings.backbone)
        self.environment = describe(device, choose_precision(settings.precision, device), job.compile)

        method, cached = self.part(spec.method), job.features
        models = build_models(
            method, spec, job.backbone_weights, cached_width=cached.width if cached else None
        )
        model, self.auxiliary = models.classifier, models.auxiliary
        runner = Runner(self.environment.precision, job.compile, settings.batch_size)
        configure(model, runner, settings.freeze_bn)
        if self.auxiliary is not None:
            to_device(self.auxiliary, device)
        self._frozen = FrozenPart(sha256=cached.backbone_sha256) if cached else models.frozen_part()
        self._local = models.local
        self.task = Task(
            replica=Replica(model, device, models.local, models.frozen),
            method=method,
            weighting=self.part(spec.weighting),
            optimizers=partial(make_optimizers, method, model, settings),
            settings=training_settings(spec),
            seed=spec.seed,
            averages_local=spec.method.averages_local,
        )
        self.split, self.table = split_of(spec), _open_table(job, device)
        if settings.val_share:
            self.table.shuffle_split(spec.seed)
        self._copies = set_aside_copies(self.table, self.split, settings)
        self.shards = shards_of(self.table, spec)
        self.held_out = HeldOut(self.table, self.split, spec)
        self.target = self.held_out.targets[spec.target]

    def part(self, spec: PartSpec) -> Any:
        """Make a planned part again, and refuse if its code or files have changed since."""
        files = {name: path for name, path in self.job.part_files.items() if name in spec.settings.values()}
        part = self._registry.restore(spec.name, spec.settings, files)
        edited = [str(path) for name, path in files.items() if content_name(path) != name]
        if edited or (code_digest(type(part)), part.version) != (spec.code, spec.version):
            raise _changed(edited[0] if edited else spec.name)
        return part

    def clients(self, checkpoint: Checkpoint) -> Clients:
        return Clients(self.task, self.table, self.shards, checkpoint, self.auxiliary)

    def train(self, until: int | None = None) -> Loop:
        """Play the rounds that are left, or those before `until`."""
        observers = [observer() for observer in self._registry.observers]
        observers += [TensorBoard(self.job.results / "tensorboard")] * ("tensorboard" in self.job.log)
        # A round on cached features is quicker than its checkpoint. A pause or an observer needs each one.
        quick = self.job.features and until is None and not observers
        loop = self._prepare(_SECONDS_BETWEEN_QUICK_CHECKPOINTS if quick else 0)
        rounds = loop.rounds(self.spec.rounds if until is None else until, partial(self._judge, loop))
        watch(rounds, loop.checkpoint, self.spec, observers)
        return loop

    def finish(self, loop: Loop) -> Record:
        """Select, score and keep the models, and write the record."""
        ledger, started = loop.ledger, time.perf_counter()
        models, exported = self._final_models(loop)
        ledger.cost.seconds += time.perf_counter() - started
        record = Record(
            spec=self.spec,
            selected=models["selected"],
            last=models["last"],
            by_val_domain=models.get("by_val_domain"),
            exported=exported,
            rounds=loop.checkpoint.history,
            client_sizes=dict(zip(loop.channel.names, loop.channel.sizes, strict=True)),
            cost=ledger.cost,
            diagnostics=ledger.diagnostics,
            initial_sha256=ledger.initial_sha256,
            environments=ledger.environments,
            frozen=self._frozen,
            copies=self._copies,
        )
        documents.write(self.folder.record_file, record)
        return record

    def adapt(self, stage: PartSpec, selected: Tensors) -> None:
        """Score the selected model after a stage, which starts afresh on each target, and write that down."""
        started = time.perf_counter()
        counts = {
            name: target.count(self.predictions_after(stage, selected, name))
            for name, target in self.held_out.targets.items()
        }
        record = StageRecord(
            stage=stage,
            **scores_from(counts),
            model_sha256=digest(selected),
            shuffle_seed=self.spec.seed,
            seconds=time.perf_counter() - started,
            environment=self.environment,
        )
        documents.write(self.folder.stage_file(stage), record)

    def predictions_after(self, stage: PartSpec, selected: Tensors, target: str | None = None) -> Predictions:
        part = self.part(stage)
        run = self._on_pixels if self.job.features and part.needs_pixels else self
        images = run.held_out.targets[target or self.spec.target]
        return images.predictions_after(part, run.task.replica.copy_with(selected))

    @cached_property
    def _on_pixels(self) -> "Run":
        return Run(self.job.model_copy(update={"features": None}), self.task.device)

    def _prepare(self, checkpoint_interval: float) -> Loop:
        """Do what comes before round 0: the clients share, and then train any auxiliary network."""
        started = time.perf_counter()
        replica = self.task.replica
        checkpoint = Checkpoint(self.folder.checkpoint_folder, replica.device, checkpoint_interval)
        if checkpoint.rounds and replica.frozen and not checkpoint.notes["cost"].get("frozen_left_out"):
            # Release 1 began this run. It ends as it began, so that its bytes are all counted one way.
            self.task = replace(self.task, replica=Replica(replica.network, replica.device, self._local))
            self._frozen = None
        clients = self.clients(checkpoint)
        loop = Loop(clients, len(self.split.sources))
        ledger, fresh = loop.ledger, loop.checkpoint.rounds == 0
        self._note_environment(ledger)
        loop.server.exchange_shares()
        ledger.cost.seconds += time.perf_counter() - started
        if fresh:
            ledger.initial_sha256, ledger.cost.frozen_left_out = digest(self.task.replica.initial), True
        if helper := self.task.method.auxiliary():
            spent = train_auxiliary(helper, clients, self.spec, self.job.results, self._wait)
            if fresh:  # Every run is charged for it, also if another run trained it.
                ledger.cost.add_auxiliary(spent.cost)
                ledger.diagnostics = spent.diagnostics
        return loop

    def _judge(self, loop: Loop, played: Round) -> Round:
        """Score the round's model on the held-out domains, and keep it if a rule finds it the best yet."""
        checkpoint, tracked = loop.checkpoint, self.spec.settings.track_target
        if tracked or self.held_out.validation:
            model = self.task.replica.load(loop.server.model | loop.server.local_mean)
            scores: dict[str, Any] = {"val_domain": self._on_validation_domains(model)}
            if tracked:
                accuracies = {name: target.accuracy(model) for name, target in self.held_out.targets.items()}
                scores |= {
                    "target_accuracy": accuracies.pop(self.spec.targets[0]),
                    "other_targets": accuracies,
                }
            played = played.model_copy(update=scores)
        history = [*checkpoint.history, played]
        for entry, rule in self._rules.values():
            if rule.choose(history) == len(history) - 1:
                checkpoint.keep_as("model", entry)
                checkpoint.keep_as("local-mean", f"{entry}-local-mean")
        return played

    @property
    def _rules(self) -> dict[str, tuple[str, Rule]]:
        """Each chosen model's entry in the checkpoint and its rule, by the record's field for it."""
        others = {"by_val_domain": ("best-on-val-domain", VAL_DOMAIN)} if self.held_out.validation else {}
        by_sources = replace(SOURCE_VAL, earlier_wins=self.spec.settings.val_ties == "earlier")
        return {"selected": ("best", by_sources), **others}

    def _on_validation_domains(self, model: Network) -> float | None:
        images = self.held_out.validation
        return METRICS[self.spec.settings.metric].read(images.counts(model)) if images else None

    def _note_environment(self, ledger: Ledger) -> None:
        if ledger.environments[-1:] != [self.environment]:
            if ledger.environments:
                before, now = ledger.environments[-1].model_dump(), self.environment.model_dump()
                changes = "; ".join(
                    f"{key} was {before[key]}, is {now[key]}" for key in now if before[key] != now[key]
                )
                log.warning(f"{self.spec} resumes under other conditions, so not bit for bit: {changes}.")
            ledger.environments.append(self.environment)

    def _final_models(self, loop: Loop) -> tuple[dict[str, KeptModel], bool]:
        """Keep the chosen models and the last, and say whether the method's own export stands for all."""
        checkpoint, server = loop.checkpoint, loop.server
        history, last = checkpoint.history, len(checkpoint.history) - 1
        with self.task.seeded("export"), torch.no_grad():
            exported = self.task.method.export(server.server_view(last, loop.ledger.population_weights))
        if exported is not None:
            require_sound("the exported model", exported)
            state = self.task.replica.from_hook(exported) | server.local_mean
            source_val = loop.validate(state, "the exported model")[0]
            kept = self._keep(
                state, last, source_val, self._on_validation_domains(self.task.replica.load(state))
            )
            return dict.fromkeys([*self._rules, "last"], kept), True

        rounds, states = {"last": last}, {last: server.model | server.local_mean}
        for name, (entry, rule) in self._rules.items():
            rounds[name] = best = rule.choose(history)
            if best not in states:
                states[best] = checkpoint.load(entry) | checkpoint.load(f"{entry}-local-mean")
        models = {r: self._keep(states[r], r, history[r].source_val, history[r].val_domain) for r in states}
        return {name: models[r] for name, r in rounds.items()}, False

    def _keep(self, state: Tensors, round: int, source_val: float, val_domain: float | None) -> KeptModel:
        scores = scores_from(self.held_out.counts(self.task.replica.load(state)))
        kept = KeptModel(
            round=round, source_val=source_val, val_domain=val_domain, model_sha256=digest(state), **scores
        )
        write_model(self.folder.model_file(kept.model_sha256), state)
        return kept
