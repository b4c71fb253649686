"""A job set up on a device, and taken from its last checkpoint to its record."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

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
from feddg_bench.engine.selection import Selector
from feddg_bench.engine.stages import predict_with_stage, score_stage
from feddg_bench.engine.target import HeldOut, Predictions
from feddg_bench.engine.task import Task
from feddg_bench.engine.tensorboard import TensorBoard
from feddg_bench.errors import RunError
from feddg_bench.hooks.network import configure
from feddg_bench.hooks.stack import stacked
from feddg_bench.hooks.tensors import Tensors, digest
from feddg_bench.models.build import build_models
from feddg_bench.models.features import FeatureCache, made_up_features
from feddg_bench.models.replica import Replica, to_device
from feddg_bench.models.runner import Runner
from feddg_bench.results.selection import SOURCE_VAL, VAL_DOMAIN
from feddg_bench.store import documents
from feddg_bench.store.checkpoint import Checkpoint
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.store.records import Environment, FrozenPart, Record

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
    """The settings that the loop uses. A centralized client takes the steps of all that it replaces."""
    settings = spec.settings
    if not spec.method.centralized:
        return settings.model_copy(update={"rounds": spec.rounds})
    share = len(spec.sources) / len(spec.sources_for(spec.targets[0]))
    replaced = max(1, round(share * (settings.clients_per_round or spec.federation_size)))
    steps = settings.local_steps and settings.local_steps * replaced
    return settings.model_copy(update={"local_steps": steps, "clients_per_round": None})


def _changed_since_planning(name: str) -> RunError:
    return RunError(f"{name} changed after this run was planned. Run the command again.")


def restored_part(spec: PartSpec, registry: Registry, part_files: Mapping[str, Path]) -> Any:
    """Make a planned part again, and refuse if its code or files have changed since."""
    if spec.members:
        return stacked({member.name: restored_part(member, registry, part_files) for member in spec.members})
    files = {name: path for name, path in part_files.items() if name in spec.settings.values()}
    part = registry.restore(spec.name, spec.settings, files)
    edited = [str(path) for name, path in files.items() if content_name(path) != name]
    if edited or (code_digest(type(part)), part.version) != (spec.code, spec.version):
        raise _changed_since_planning(edited[0] if edited else spec.name)
    return part


class Run:
    """A job's models, data and parts on a device.

    Without `wait`, it raises filelock's Timeout if another process is training its auxiliary network.
    """

    def __init__(self, job: Job, device: torch.device, wait: bool = True) -> None:
        self.job, self.spec, self.folder, self._wait = job, job.spec, job.folder, wait
        self._registry = Registry(job.plugins)
        spec, settings = job.spec, job.spec.settings
        if backbone_code(settings.backbone) != spec.backbone_code:
            raise _changed_since_planning(settings.backbone)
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
        self._trained_parameters = sum(w.numel() for w in model.trainable().values()) if method.trains else 0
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
        return restored_part(spec, self._registry, self.job.part_files)

    def clients(self, checkpoint: Checkpoint) -> Clients:
        return Clients(self.task, self.table, self.shards, checkpoint, self.auxiliary)

    def start_loop(self, checkpoint: Checkpoint) -> Loop:
        """Make the round loop, and have the clients exchange their shares."""
        loop = Loop(self.clients(checkpoint), len(self.split.sources))
        loop.server.exchange_shares()
        return loop

    def train(self, until: int | None = None) -> Loop:
        """Play the rounds that are left, or those before `until`."""
        observers = [observer() for observer in self._registry.observers]
        if "tensorboard" in self.job.log:
            observers.append(TensorBoard(self.job.results / "tensorboard"))
        # A round on cached features is quicker than writing its checkpoint, so only some are written.
        # A pause or an observer needs every one.
        quick = self.job.features and until is None and not observers
        loop = self._prepare(_SECONDS_BETWEEN_QUICK_CHECKPOINTS if quick else 0)
        until = self.spec.rounds if until is None else until
        rounds = loop.rounds(until, self._selector(loop).evaluate_and_keep_best)
        watch(rounds, loop.checkpoint, self.job, observers)
        return loop

    def finish(self, loop: Loop) -> Record:
        """Select, score and keep the models, and write the record."""
        ledger, started = loop.ledger, time.perf_counter()
        selector = self._selector(loop)
        exported = selector.store_exported()
        models = exported or selector.store_chosen_and_last()
        ledger.cost.seconds += time.perf_counter() - started
        record = Record(
            spec=self.spec,
            selected=models["selected"],
            last=models["last"],
            by_val_domain=models.get("by_val_domain"),
            exported=exported is not None,
            rounds=loop.checkpoint.history,
            client_sizes=dict(zip(loop.channel.names, loop.channel.sizes, strict=True)),
            cost=ledger.cost,
            diagnostics=ledger.diagnostics,
            initial_sha256=ledger.initial_sha256,
            environments=ledger.environments,
            frozen=self._frozen,
            copies=self._copies,
            trained_parameters=self._trained_parameters,
        )
        documents.write(self.folder.record_file, record)
        return record

    def adapt(self, stage: PartSpec, selected: Tensors) -> None:
        """Score the selected model after a stage, and write the stage's record."""
        documents.write(self.folder.stage_file(stage), score_stage(self, stage, selected))

    def predictions_after(self, stage: PartSpec, selected: Tensors, target: str | None = None) -> Predictions:
        return predict_with_stage(self, stage, selected, target or self.spec.target)

    @cached_property
    def on_pixels(self) -> "Run":
        """The same run with its backbone and images in place of cached features."""
        return Run(self.job.model_copy(update={"features": None}), self.task.device)

    def _prepare(self, checkpoint_interval: float) -> Loop:
        """Do what comes before round 0: the clients share, and then train any auxiliary network."""
        started = time.perf_counter()
        replica = self.task.replica
        checkpoint = Checkpoint(self.folder.checkpoint_folder, replica.device, checkpoint_interval)
        if checkpoint.rounds and replica.frozen and not Ledger(**checkpoint.notes).cost.frozen_left_out:
            # The rounds so far sent and stored the frozen tensors. Go on so, to count all bytes one way.
            self.task = replace(self.task, replica=Replica(replica.network, replica.device, self._local))
            self._frozen = None
        loop = self.start_loop(checkpoint)
        ledger, fresh = loop.ledger, checkpoint.rounds == 0
        self._note_environment(ledger.environments)
        ledger.cost.seconds += time.perf_counter() - started
        if fresh:
            ledger.initial_sha256 = digest(self.task.replica.initial)
            ledger.cost.frozen_left_out = True
        if helper := self.task.method.auxiliary():
            spent = train_auxiliary(helper, loop.clients, self.spec, self.job.results, self._wait)
            if fresh:  # Every run is charged for it, also if another run trained it.
                ledger.cost.add_auxiliary(spent.cost)
                ledger.diagnostics = spent.diagnostics
        return loop

    def _selector(self, loop: Loop) -> Selector:
        rules = {"selected": replace(SOURCE_VAL, earlier_wins=self.spec.settings.val_ties == "earlier")}
        if self.held_out.validation:
            rules["by_val_domain"] = VAL_DOMAIN
        return Selector(loop, self.held_out, rules, self.folder)

    def _note_environment(self, environments: list[Environment]) -> None:
        """Add this environment to those that the run has trained in, and warn if it is not the last one."""
        if not environments:
            environments.append(self.environment)
        elif environments[-1] != self.environment:
            before, now = environments[-1].model_dump(), self.environment.model_dump()
            changes = "; ".join(
                f"{key} was {before[key]}, is {now[key]}" for key in now if before[key] != now[key]
            )
            log.warning(f"{self.spec} resumes under other conditions, so not bit for bit: {changes}.")
            environments.append(self.environment)
