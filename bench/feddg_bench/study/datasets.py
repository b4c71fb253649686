"""A study's data and starting weights, listed and decoded once for all the blocks that can share them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from feddg_bench.config.settings import PER_ROW_SETTINGS, Settings
from feddg_bench.config.study import Study
from feddg_bench.config.values import content_name
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.cached import DataFiles, FeatureFiles
from feddg_bench.data.class_words import class_words
from feddg_bench.data.copies import require_others_to_score
from feddg_bench.data.dataset import prepare_for_training, save_for_workers
from feddg_bench.data.listing import Listing
from feddg_bench.data.roles import choose_roles, set_aside_clients
from feddg_bench.data.sources import list_images
from feddg_bench.data.splits import federations
from feddg_bench.data.table import ImageTable
from feddg_bench.errors import InputError
from feddg_bench.models.backbones import fetch_weights
from feddg_bench.models.clip import about_clip, clip_folder
from feddg_bench.models.text import warn_of_namesakes
from feddg_bench.store.identity import DataSpec
from feddg_bench.study.caching import feature_files
from feddg_bench.study.fitting import fit_clients, fit_copies

_UNREAD_BY_DATA = (
    *PER_ROW_SETTINGS,
    "rounds",
    "local_epochs",
    "local_steps",
    "track_target",
    "precision",
    "client_dropout",
)


@dataclass(frozen=True)
class ReadyData:
    spec: DataSpec
    files: DataFiles
    table: ImageTable
    weights: Path | None
    features: FeatureFiles | None
    settings: Settings
    """With the user's weights named by their content."""
    named_files: dict[str, Path]
    """Where those weights are."""


@dataclass(frozen=True)
class ListedData:
    """A data set whose images are listed and have their roles, and are not yet decoded."""

    study: Study
    listing: Listing
    settings: Settings
    targets: list[str]

    @cached_property
    def ready(self) -> ReadyData:
        study, cache = self.study, cache_folder(self.study.cache)
        weights = fetch_weights(self.settings, cache)
        settings, named_files = _by_content(self.settings, weights)
        dataset = prepare_for_training(self.listing, self.targets, settings, cache, study.skip_unreadable)
        data = _with_class_words(dataset.spec, settings, study.class_names)
        if data.class_words:
            warn_of_namesakes(data.classes, data.class_words)
        files = save_for_workers(dataset, settings.image_size, cache)
        table = ImageTable(files, torch.device("cpu"))
        data, settings = fit_copies(data, settings, self.listing, table)
        for split in federations(data, settings, self.targets):
            require_others_to_score(table, split, settings)
        return ReadyData(
            data, files, table, weights, feature_files(settings, weights, cache), settings, named_files
        )


class Datasets:
    def __init__(self, study: Study) -> None:
        self._study, self._listed = study, dict[object, ListedData]()

    def listed(self, dataset: str, settings: Settings) -> tuple[ListedData, Settings]:
        """List a data set. Return it, and the settings with the domains' and clients' one spelling."""
        study, key = self._study, (dataset, settings.model_dump_json(exclude=set(_UNREAD_BY_DATA)))
        if not (found := self._listed.get(key)):
            cache = cache_folder(study.cache)
            listing = list_images(
                dataset, study.data, cache, settings.fixed_split, study.classes, study.columns
            )
            set_aside_clients(listing, settings)
            fitted, targets = choose_roles(listing, settings, study.targets or None)
            found = self._listed[key] = ListedData(study, listing, fit_clients(fitted, listing), targets)
        return found, with_own(found.settings, settings)


def with_own(fitted: Settings, own: Settings) -> Settings:
    """Give settings that were fitted to the data a block's own values of those that the data doesn't read."""
    values: dict[str, Any] = {name: getattr(own, name) for name in _UNREAD_BY_DATA}
    return fitted.model_copy(update=values)


def _with_class_words(data: DataSpec, settings: Settings, file: Path | None) -> DataSpec:
    if settings.head == "text":
        return data.model_copy(update={"class_words": class_words(data.classes, file)})
    if file:
        raise InputError(f"--class-names has no use with head={settings.head}. Drop it, or change head.")
    return data


def _by_content(settings: Settings, weights: Path | None) -> tuple[Settings, dict[str, Path]]:
    """Name the user's own weights by their content, and say where they are."""
    if settings.has_clip and (side := about_clip(weights).image_size) != settings.image_size:
        raise InputError(f"The cached weights '{weights}' are for {side} pixels. Delete that file.")
    files: dict[str, Path] = {}
    if folder := clip_folder(settings):
        files[name := content_name(folder)] = folder
        settings = settings.model_copy(update={"backbone": name})
    if settings.weights:
        files[name := content_name(settings.weights)] = settings.weights
        settings = settings.model_copy(update={"weights": Path(name)})
    return settings, files
