"""Building each row's model once, to see that it can run and whether it can read cached features."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feddg_bench.config.plugins import backbone_code, describe, only_noted_code
from feddg_bench.config.recipe import DEFAULT_METHOD
from feddg_bench.config.resolve import Choice, Recipe
from feddg_bench.config.study import Resources
from feddg_bench.data.partition import check_partition, has_mixed_client, shards_of
from feddg_bench.data.splits import federations
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.optimizers import parameter_groups
from feddg_bench.errors import InputError
from feddg_bench.hooks.network import Network
from feddg_bench.hooks.parts import Method, overrides
from feddg_bench.models.build import Models, build_models
from feddg_bench.models.clip import about_clip
from feddg_bench.models.local import scoring_reads_local
from feddg_bench.models.text import ClipText, prompts
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.store.plans import Build, PlannedRow
from feddg_bench.study.blocks import Block
from feddg_bench.study.caching import change_to_the_backbone, has_fixed_features, use_of_pixels
from feddg_bench.study.datasets import with_own
from feddg_bench.study.recipes import method_spec, part_files, part_spec
from feddg_bench.system.files import json_digest

_UNREAD_BY_A_BUILD = {"lr", "weight_decay", "momentum", "beta1", "beta2", "eps"}


@dataclass(frozen=True)
class BuiltRow:
    block: Block
    place: int
    """Among the block's recipes."""
    planned: PlannedRow
    job: Job
    """Its spec's target and seed stand for any."""
    build: Build
    taken: dict[str, Any] = field(default_factory=dict)
    """The settings that it has from the row that it is like, before any trial's."""


class RowBuilder:
    """Builds rows. Those that differ only in their weighting or a rate share one build."""

    def __init__(self, resources: Resources, device: str, known: Mapping[str, Build]) -> None:
        self._resources, self._device, self._known = resources, device, known
        self.builds: dict[str, Build] = {}
        self._partitioned: set[object] = set()

    def build(self, block: Block, place: int, recipe: Recipe | None = None) -> BuiltRow:
        """Describe one of a block's recipes, or a trial of it, and refuse it if it can't run."""
        recipe = recipe or block.recipes[place]
        job = self._job(block, recipe, spec_of(block, recipe))
        self._require_partition(block, job.spec)
        _require_mixed_clients(block, recipe, job.spec)
        stage = part_spec(recipe.stage) if recipe.stage else None
        key = _build_key(job.spec, stage)
        build = self.builds[key] = self.builds.get(key) or self._known.get(key) or _build(block, recipe, job)
        spec = spec_of(block, recipe, build)
        planned = PlannedRow(
            spec=spec,
            stage=stage,
            study=block.study_of(place),
            asked_as=block.asked_as[place],
            varied=block.varied,
            added=block.added,
        )
        # A search's stage waits until a trial is chosen.
        changes = {"spec": spec, "stages": [stage] if stage and not block.study.trials else []}
        job = job.model_copy(update=changes | ({"features": None} if build.why_uncached else {}))
        return BuiltRow(block, place, planned, job, build)

    def _job(self, block: Block, recipe: Recipe, spec: RunSpec) -> Job:
        study, data, rounds = block.study, block.data.ready, spec.settings.rounds
        if study.until_round is not None and not 1 <= study.until_round <= rounds:
            raise InputError(f"--until-round must lie between 1 and the schedule's {rounds} round(s).")
        return Job(
            spec=spec,
            stages=[],
            part_files=data.named_files | part_files([recipe]),
            plugins=[path.resolve() for path in study.plugins],
            data=data.files,
            backbone_weights=data.weights,
            features=data.features,
            results=study.results.absolute(),
            device=self._device,
            threads=self._resources.threads,
            compile=self._resources.compile,
            traceback=self._resources.traceback,
            until_round=study.until_round if spec.method.trains and study.until_round != rounds else None,
            keep_models=study.models_kept,
            is_trial=bool(study.trials),
            log=[logger.lower() for logger in study.log],
        )

    def _require_partition(self, block: Block, spec: RunSpec) -> None:
        """Refuse a row whose clients can't all get images."""
        if (key := (id(block.data), spec.method.centralized)) in self._partitioned:
            return
        table = block.data.ready.table
        if spec.method.centralized:
            for training in spec.trainings(block.targets, block.study.seeds[0]):
                shards_of(table, training)
        else:
            for split in federations(spec.data, spec.settings, block.targets):
                check_partition(table, split, spec.settings)
        self._partitioned.add(key)


def _build_key(spec: RunSpec, stage: PartSpec | None) -> str:
    settings = spec.settings.model_dump_json(exclude=_UNREAD_BY_A_BUILD)
    return json_digest(
        [spec.data.identity, spec.clients, spec.method.id, stage and stage.id, settings, spec.backbone_code]
    )[:16]


def _require_mixed_clients(block: Block, recipe: Recipe, spec: RunSpec) -> None:
    needing = [each.name for each in recipe.methods if each.part.needs_mixed_clients]
    for split in federations(spec.data, spec.settings, block.targets) if needing else ():
        if not has_mixed_client(block.data.ready.table, split, spec.settings):
            raise InputError(
                f"{needing[0]} compares the domains within a client, and here no client has two, so it would"
                " be plain averaging. Add --set domain_mix=0.5, or set fewer clients than source domains."
            )


def spec_of(block: Block, recipe: Recipe, build: Build | None = None) -> RunSpec:
    """Describe a recipe's training. A build of any of its trials completes its method's part."""
    data = block.data.ready
    as_built = {"averages_local": build.averages_local, "own_backbone": build.own_backbone} if build else {}
    return RunSpec(
        data=data.spec,
        method=method_spec(recipe, **as_built),
        weighting=part_spec(recipe.weighting),
        preset=block.study.preset or "",
        settings=with_own(data.settings, block.settings).model_copy(update=recipe.own_settings),
        target=block.targets[0],
        seed=0,
        backbone_code=backbone_code(data.settings.backbone),
    )


@only_noted_code()
def _build(block: Block, recipe: Recipe, job: Job) -> Build:
    spec, weights, method = job.spec, job.backbone_weights, recipe.method
    settings = spec.settings
    if settings.head == "text":
        ClipText(weights).check(prompts(settings.prompt, spec.data.class_words))
    try:
        without_tower = None if recipe.stage else _without_image_tower(method, spec, weights)
        models = without_tower or build_models(method, spec, weights)
        model = models.classifier
        parameter_groups(method, model, settings, 0, method.further_optimizers(model, settings))
        averages_local = scoring_reads_local(model, method, settings.image_size)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{spec.method.label} failed to build. {describe(error)}") from error
    if recipe.stage:
        try:
            recipe.stage.part.check(model)
        except ValueError as error:
            raise InputError(f"{recipe.stage.label} can't run: {str(error).rstrip('.')}.") from error
    if method.trains and settings.head == "text":
        _require_weights_to_train(spec, model)

    trainable = sum(weight.numel() for weight in model.trainable().values()) if method.trains else 0
    parameters = sum(weight.numel() for weight in model.parameters())
    parameters += about_clip(weights).image_parameters if without_tower else 0
    build = Build(
        trainable_parameters=trainable,
        parameters=parameters,
        averages_local=averages_local,
        own_backbone=models.own_backbone,
    )
    if not job.features:
        return build
    job = job.model_copy(update={"spec": spec_of(block, recipe, build)})
    change = change_to_the_backbone(method, models, settings, weights)
    why_uncached = change or use_of_pixels(job, _default_methods_job(block, job, method))
    return build.model_copy(update={"why_uncached": why_uncached})


def _default_methods_job(block: Block, job: Job, method: Method) -> Job | None:
    """The same job with the default method, if a rehearsal of the two should differ."""
    spec, plain = job.spec, part_spec(Choice(block.registry.create(DEFAULT_METHOD, {}), DEFAULT_METHOD, {}))
    plain_trains = (spec.settings.train, spec.settings.head) != ("head", "text")
    if spec.method.id == plain.id or spec.method.is_reference or not plain_trains:
        return None
    if overrides(method, "export"):  # Its effect may come only after the last round.
        return None
    return job.model_copy(update={"spec": spec.replace(method=plain)})


def _without_image_tower(method: Method, spec: RunSpec, weights: Path | None) -> Models | None:
    """Build a method as it runs on CLIP's cached features, unless only the tower can show what it does."""
    if not (spec.settings.has_clip and has_fixed_features(spec.settings)) or method.local:
        return None
    try:
        models = build_models(method, spec, weights, cached_width=about_clip(weights).width)
    except Exception:
        return None  # With the tower, it builds or gives its true error.
    return None if models.needs_backbone else models


def _require_weights_to_train(spec: RunSpec, model: Network) -> None:
    """Refuse settings that a frozen text head leaves without effect."""
    trained, settings = model.trainable(), spec.settings
    if not trained:
        raise InputError(
            f"{spec.method.label} has nothing to train with train={settings.train} and head={settings.head}."
            " Choose train=adapter or train=lora."
        )
    if settings.head_lr_factor != 1 and not any(name.startswith("head.") for name in trained):
        raise InputError(f"head_lr_factor has no use for {spec.method.label}, whose text head is frozen.")
