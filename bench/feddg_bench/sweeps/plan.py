"""From a request to jobs. Whatever can be refused is refused here, before any training."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from feddg_bench.config.layers import Layers, load_layers
from feddg_bench.config.registry import Registry
from feddg_bench.config.request import (
    KEEP_MODELS,
    LAUNCHERS,
    LOGGERS,
    MAX_RUNS,
    MAX_THREADS,
    Request,
    Resources,
)
from feddg_bench.config.settings import Settings
from feddg_bench.config.values import content_name
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.cached import FeatureFiles
from feddg_bench.data.class_words import class_words
from feddg_bench.data.copies import require_others_to_score
from feddg_bench.data.dataset import prepare_for_training, save_for_workers
from feddg_bench.data.names import key
from feddg_bench.data.partition import check_partition, shards_of
from feddg_bench.data.roles import choose_roles, set_aside_clients
from feddg_bench.data.sources import is_named, list_images
from feddg_bench.data.splits import federations
from feddg_bench.data.table import ImageTable
from feddg_bench.engine.devices import choose_device, require_usable
from feddg_bench.engine.jobs import Job
from feddg_bench.errors import InputError, first_few, unknown
from feddg_bench.models.backbones import fetch_weights, full_name
from feddg_bench.models.clip import about_clip, clip_folder
from feddg_bench.models.text import prompts
from feddg_bench.store.identity import DataSpec
from feddg_bench.store.records import Plan
from feddg_bench.sweeps.caching import feature_files, use_of_pixels
from feddg_bench.sweeps.fitting import fit_clients, fit_copies, fit_settings
from feddg_bench.sweeps.rows import (
    BuiltRow,
    Row,
    build_row,
    default_method,
    part_files,
    resolve_recipes,
    training_key,
)
from feddg_bench.sweeps.workload import workload
from feddg_bench.system.support import require_supported_system

_MOST_PROMPTS = 8


@dataclass(frozen=True)
class Sweep:
    jobs: list[Job]
    rows: list[Row]
    """In the order asked for."""
    request: Request
    """With its preset, targets and classes chosen, its file read and its paths absolute."""
    files: dict[str, Path]
    """The files that settings name, by their content names."""
    summary: str
    unused: set[str]
    """Parts that were given settings, and that no recipe has."""

    def plan_of(self, job: Job, command: str) -> Plan:
        """What the store remembers of the request for one job."""
        recipes = [job.spec.recipe(stage) for stage in job.stages] or [job.spec.recipe()]
        request = dataclasses.replace(
            self.request,
            recipes=recipes,
            targets=[t for t in self.request.targets or [] if t in job.spec.targets],
            seeds=[job.spec.seed],
        )
        return Plan(spec=job.spec, stages=job.stages, request=request, files=self.files, command=command)


def plan(request: Request, resources: Resources) -> Sweep:
    device = worker_device(resources)
    preset, why = choose_preset(request, device)
    layers = load_layers(preset, request.config, request.settings)
    recipes = resolve_recipes(request, layers)
    settings = fit_settings(layers, recipes)
    settings = settings.model_copy(update={"backbone": full_name(settings)})
    until_round = _last_round(request, settings)
    if request.keep_models not in KEEP_MODELS:
        raise unknown("value of --keep-models:", request.keep_models, KEEP_MODELS)
    for logger in request.log:
        if logger not in LOGGERS:
            raise unknown("value of --log:", logger, LOGGERS)
        if not find_spec(logger):
            raise InputError(f"--log {logger} needs that package. Install it: pip install {logger}")

    cache = cache_folder(request.cache)
    listing = list_images(request.dataset, request.data, cache, settings.fixed_split, request.classes)
    set_aside_clients(listing, settings)
    settings, targets = choose_roles(listing, settings, request.targets)
    settings = fit_clients(settings, listing)
    check_count(
        len(set(map(training_key, recipes))) * count_federations(settings, targets) * len(request.seeds)
    )

    weights = fetch_weights(settings, cache)
    settings, files = _by_content(settings, weights)
    dataset = prepare_for_training(listing, targets, settings, cache, request.skip_unreadable)
    data = _with_class_words(dataset.spec, settings, request.class_names)
    data_files = save_for_workers(dataset, settings.image_size, cache)
    table = ImageTable(data_files, torch.device("cpu"))
    data, settings = fit_copies(data, settings, listing, table)
    for split in federations(data, settings, targets):
        require_others_to_score(table, split, settings)
        if not all(recipe.method.part.centralized for recipe in recipes):
            check_partition(table, split, settings)

    files |= part_files(recipes)
    built = [build_row(recipe, data, preset, settings, targets[0], weights) for recipe in recipes]
    rows = [each.row for each in built]

    request = dataclasses.replace(
        _settled(request, preset, layers), targets=targets, classes=data.classes if data.class_subset else []
    )
    jobs = _jobs(
        rows,
        targets,
        request.seeds,
        part_files=files,
        plugins=[path.resolve() for path in request.plugins],
        data=data_files,
        backbone_weights=weights,
        results=request.results,
        device=device,
        threads=resources.threads,
        compile=resources.compile,
        traceback=resources.traceback,
        until_round=until_round,
        keep_models=request.keep_models,
        log=request.log,
    )
    check_count(len(jobs))
    for job in (job for job in jobs if job.spec.method.centralized and job.spec.seed == request.seeds[0]):
        shards_of(table, job.spec)
    jobs, caching = _with_features(jobs, built, feature_files(settings, weights, cache), table)
    summary = f"{data.title}: {data.images:,} images, {data.split} split. Preset {preset}{why}, on {device}."
    summary = " ".join([summary, _parameters_text(built), *_prompt_texts(rows), *caching])
    used = {choice.name for recipe in recipes for choice in recipe.choices()}
    unused = {name.rpartition(".")[0] for name in layers.changes if "." in name} - used
    return Sweep(jobs, rows, request, files, summary, unused)


def count_federations(settings: Settings, targets: Sequence[str]) -> int:
    """The trainings that one federated recipe needs for one seed."""
    return 1 if settings.sources or settings.fixed_split else len(targets)


def check_count(trainings: int) -> None:
    if trainings > MAX_RUNS:
        raise InputError(
            f"That is {trainings:,} trainings, and one command takes at most {MAX_RUNS:,}. Split the sweep."
        )


def worker_device(resources: Resources) -> str:
    """Check the resources, and name the device that workers will use."""
    require_supported_system()
    if resources.launcher not in LAUNCHERS:
        raise unknown("launcher", resources.launcher, LAUNCHERS)
    if resources.threads < 1 or (resources.jobs is not None and resources.jobs < 1):
        raise InputError("--jobs and --threads must be at least 1.")
    if resources.threads > MAX_THREADS:
        raise InputError(f"--threads {resources.threads} is above the limit of {MAX_THREADS:,}.")
    device = resources.device.strip().lower()
    if resources.launcher == "local":
        chosen = choose_device(device)
        require_usable(chosen)
        return chosen.type if device == "auto" else device
    # Workers are elsewhere, so a login node's own hardware says nothing.
    if device not in ("auto", "cpu", "cuda"):
        raise unknown(f"device for {resources.launcher}:", device, ("auto", "cpu", "cuda"))
    if device == "cpu" and resources.gpus_per_run:
        raise InputError("--device cpu and --gpus-per-run contradict each other. Drop one.")
    return "cuda" if device == "cuda" or resources.gpus_per_run else "cpu"


def choose_preset(request: Request, device: str) -> tuple[str, str]:
    """The preset's name, and a few words on why if the user named none."""
    if request.preset:
        return request.preset.strip().lower(), ""
    if key(request.dataset) == "digits":
        return "demo", ""
    return (
        ("cpu", " (the workers have no GPU)") if device == "cpu" else ("paper", " (the workers have a GPU)")
    )


def _last_round(request: Request, settings: Settings) -> int | None:
    """The round before which the jobs stop, or None if they run to their end."""
    if request.until_round is not None and not 1 <= request.until_round <= settings.rounds:
        raise InputError(f"--until-round must lie between 1 and the schedule's {settings.rounds} round(s).")
    return None if request.until_round == settings.rounds else request.until_round


def _parameters_text(built: Sequence[BuiltRow]) -> str:
    methods: dict[str, dict[str, None]] = {}
    for each in built:
        methods.setdefault(f"{each.trained:,} of {each.parameters:,}", {})[each.row.spec.method.label] = None
    counts = [count + f" ({first_few(list(own), 3)})" * (len(methods) > 1) for count, own in methods.items()]
    return f"Parameters that train: {first_few(counts, 6, '; ')}."


def _with_features(
    jobs: list[Job], built: Sequence[BuiltRow], features: FeatureFiles | None, table: ImageTable
) -> tuple[list[Job], list[str]]:
    """Give the feature cache to the jobs that can read it, and say what the others pay."""
    settings = jobs[0].spec.settings
    if not features:
        fresh = "Each step runs the frozen backbone on a fresh augmentation. Set views to cache features."
        return jobs, [fresh] * (settings.train in ("head", "adapter"))
    reasons = {each.row.spec.method.id: each.why_uncached for each in built}
    plain, notes = default_method(Registry()), {}
    plain_trains = (settings.train, settings.head) != ("head", "text")
    for method, job in {job.spec.method.id: job for job in reversed(jobs)}.items():
        trial = job.model_copy(update={"features": features})
        baseline = trial.model_copy(update={"spec": job.spec.model_copy(update={"method": plain})})
        comparable = method != plain.id and not job.spec.method.is_reference and plain_trains
        reasons[method] = reasons[method] or use_of_pixels(trial, baseline if comparable else None)
        if reasons[method]:
            notes[job.spec.method.name] = (
                f"{job.spec.method.name} runs without cached features, as it {reasons[method]}: each run puts"
                f" at least {workload(job).images(job.spec):,.0f} images through the backbone, where"
                f" the cache takes {len(table.labels) * (1 + settings.views):,} once for all runs."
            )
    jobs = [
        job if reasons[job.spec.method.id] else job.model_copy(update={"features": features}) for job in jobs
    ]
    return jobs, sorted(notes.values())


def _with_class_words(data: DataSpec, settings: Settings, file: Path | None) -> DataSpec:
    if settings.head == "text":
        return data.model_copy(update={"class_words": class_words(data.classes, file)})
    if file:
        raise InputError(f"--class-names has no use with head={settings.head}. Drop it, or change head.")
    return data


def _by_content(settings: Settings, weights: Path | None) -> tuple[Settings, dict[str, Path]]:
    """Name the user's own weights by their content, and say where they are."""
    if settings.has_clip and (side := about_clip(weights).image_size) != settings.image_size:
        raise InputError(f"{settings.backbone} takes images of {side} pixels. Add --set image_size={side}.")
    if folder := clip_folder(settings):
        name = content_name(folder)
        return settings.model_copy(update={"backbone": name}), {name: folder}
    if settings.weights:
        name = content_name(settings.weights)
        return settings.model_copy(update={"weights": Path(name)}), {name: settings.weights}
    return settings, {}


def _prompt_texts(rows: Sequence[Row]) -> list[str]:
    """Show each prompt for classes from the first to the last, so that misread words are seen."""
    shown = {}
    for spec in (row.spec for row in rows if row.spec.data.class_words):
        texts = prompts(spec.settings.prompt, spec.data.class_words)
        places = {place * (len(texts) - 1) // (_MOST_PROMPTS - 1) for place in range(_MOST_PROMPTS)}
        pairs = ", ".join(f"{spec.data.classes[place]}: '{texts[place]}'" for place in sorted(places))
        shown[spec.settings.prompt] = f"Prompts: {pairs}."
    return list(shown.values())


def _jobs(
    rows: Sequence[Row], targets: Sequence[str], seeds: Sequence[int], until_round: int | None, **common: Any
) -> list[Job]:
    jobs: dict[str, Job] = {}
    order = {target: place for place, target in enumerate(targets)}
    # Seed by seed, so that an unfinished sweep already holds whole pairs.
    for seed in seeds:
        wanted = [(spec, row.stage) for row in rows for spec in row.spec.trainings(targets, seed)]
        for spec, stage in sorted(wanted, key=lambda each: order.get(each[0].target, 0)):
            pause = until_round if spec.method.trains else None
            job = jobs.setdefault(spec.id, Job(spec=spec, stages=[], until_round=pause, **common))
            if stage:
                job.stages.append(stage)
    return list(jobs.values())


def _settled(request: Request, preset: str, layers: Layers) -> Request:
    """The same request, in a form that means the same from any folder and on any machine that shares it."""
    dataset = Path(request.dataset).expanduser()
    by_path = not is_named(request.dataset) and dataset.exists()
    return dataclasses.replace(
        request,
        dataset=str(dataset.absolute()) if by_path else request.dataset,
        data=request.data and request.data.absolute(),
        preset=preset,
        config=None,
        settings={name: value for name, value in layers.changes.items() if "." not in name},
        plugins=[path.absolute() for path in request.plugins],
        results=request.results.absolute(),
        cache=request.cache and request.cache.absolute(),
        class_names=request.class_names and request.class_names.expanduser().absolute(),
    )
