"""Which of a study's methods read the feature cache, and filling it before the workers start."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import nn

from feddg_bench.config.own_backbones import own_backbone
from feddg_bench.config.plugins import describe
from feddg_bench.config.settings import Settings
from feddg_bench.config.study import Resources
from feddg_bench.data.cached import FeatureFiles
from feddg_bench.engine.devices import choose_device, configured
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.rehearsal import rehearse
from feddg_bench.engine.run import feature_cache
from feddg_bench.errors import Diverged, NeedsPixels
from feddg_bench.hooks.network import Network
from feddg_bench.hooks.parts import Method
from feddg_bench.models.build import Models, frozen_backbone
from feddg_bench.models.clip import about_clip
from feddg_bench.models.features import backbone_digest
from feddg_bench.models.freezing import has_hooks, is_pure
from feddg_bench.system import allocation

log = logging.getLogger(__name__)


def has_fixed_features(settings: Settings) -> bool:
    """Whether the backbone is wholly frozen, and its input is fixed."""
    return settings.train in ("head", "adapter") and (settings.augmentation == "none" or settings.views > 0)


def feature_files(settings: Settings, weights: Path | None, cache: Path) -> FeatureFiles | None:
    """Say where the features are kept, if they can be."""
    if not has_fixed_features(settings):
        return None
    if settings.has_clip:
        about = about_clip(weights)
        return FeatureFiles(folder=cache / "features", width=about.width, backbone_sha256=about.image_sha256)
    backbone, width = frozen_backbone(settings, weights)
    return FeatureFiles(folder=cache / "features", width=width, backbone_sha256=backbone_digest(backbone))


def change_to_the_backbone(method: Method, models: Models, settings: Settings, weights: Path | None) -> str:
    """Say what a built method does that cached features would pass over, if its build shows that."""
    model = models.classifier
    if method.needs_pixels or models.auxiliary is not None:
        return "reads or changes pixels"
    if type(model.preprocess) is not nn.Identity or any(map(has_hooks, [model.preprocess, model.normalize])):
        return "changes the backbone's input"
    own_pass = any(
        getattr(type(model), name) is not getattr(Network, name) or name in vars(model)
        for name in ("features", "feature_map", "pool")
    )
    # A `Backbone` has shown that it repeats, so its own classes of layer are trusted.
    own_layers = frozen_backbone(settings, weights)[0].modules() if own_backbone(settings.backbone) else ()
    if own_pass or models.taken_over or not is_pure(model.eval().backbone, set(map(type, own_layers))):
        return "changes the backbone"
    return ""


def use_of_pixels(job: Job, plain: Job | None) -> str:
    """Rehearse a job on features, and say what it does that they can't serve.

    Warn if it trains the same model as `plain`, the default method's job.
    """
    try:
        trained = rehearse(job)
        if plain and trained == rehearse(plain):
            log.warning(
                f"With train={job.spec.settings.train}, {job.spec.method.label} trained the same model as"
                f" {plain.spec.method.label} in a rehearsal of three rounds. It may have nothing to act on."
            )
    except NeedsPixels as need:
        return need.use
    except Diverged:
        pass  # The features were made up.
    except Exception as error:
        return f"fails on them ({describe(error).rstrip('.')})"
    return ""


def distinct_caches(jobs: Iterable[Job]) -> list[Job]:
    """One job for each set of features that these jobs read."""
    return list({(job.features, job.data, job.spec.comparison): job for job in jobs if job.features}.values())


def cache_workers(device: torch.device, resources: Resources) -> int:
    if device.type != "cpu":
        return 1
    return resources.jobs * resources.threads if resources.jobs else allocation.cores()


def fill_caches(jobs: Sequence[Job], resources: Resources) -> None:
    """Compute the features in this process, unless the workers do so together as they start.

    They do on a cluster, and on a GPU, which this process would keep a hold on.
    """
    for job in distinct_caches(jobs) if resources.launcher == "local" else []:
        if not job.device.startswith("cuda"):
            device = choose_device(job.device)
            with configured(device, threads=1):
                feature_cache(job, device).fill(cache_workers(device, resources))
