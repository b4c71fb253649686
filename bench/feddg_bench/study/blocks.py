"""Cutting a study into blocks: the recipes that share a data set and all settings that no recipe carries."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feddg_bench.config.layers import Layers, flatten, load_layers, normal_key, overlay
from feddg_bench.config.own_backbones import own_backbone_text
from feddg_bench.config.recipe import member_settings
from feddg_bench.config.registry import Registry
from feddg_bench.config.request import MAX_RUNS
from feddg_bench.config.resolve import Recipe, recipe_texts
from feddg_bench.config.settings import CLIP, Settings, unused_settings
from feddg_bench.config.study import Study, StudyRow
from feddg_bench.config.values import as_text
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.data.sources import data_folder, is_named, list_images
from feddg_bench.errors import InputError, unknown
from feddg_bench.models.backbones import full_name
from feddg_bench.models.clip import clip_folder
from feddg_bench.results.typed import same_value
from feddg_bench.store.plans import PlannedRow
from feddg_bench.study.datasets import Datasets, ListedData
from feddg_bench.study.fitting import fit_settings
from feddg_bench.study.recipes import resolve_recipes, training_key
from feddg_bench.study.resources import choose_preset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Block:
    study: Study
    """Of these recipes alone, with its one data set and its preset chosen."""
    why_this_preset: str
    registry: Registry
    layers: Layers
    recipes: list[Recipe]
    asked_as: list[str]
    """For each recipe, the row of a suite that asked for it."""
    varied: list[str]
    added: list[str]
    settings: Settings
    data: ListedData
    like: str
    """For a block of one row that is `like` another: what that one was asked as."""
    named: list[str]
    """The settings that a suite gives its rows."""

    @property
    def targets(self) -> list[str]:
        return self.data.targets

    @property
    def backbone(self) -> str:
        """The name of its backbone, without the fields of a user's own."""
        return self.settings.backbone.partition(":")[0]

    @property
    def federations(self) -> int:
        """The trainings that one federated recipe needs for one seed."""
        return 1 if self.settings.sources or self.settings.fixed_split else len(self.targets)

    def given(self, place: int, settings: Iterable[str]) -> set[str]:
        """Name what these settings and a recipe's text give it. One for a part may mean a shared one."""
        typed = self.registry.parse(self.study.methods[place])
        given = {*settings, *(f"{part}.{field}" for part in typed for field in typed[part])}
        own = {
            name: self.registry.fields(name)
            for name in [*typed, *(c.name for c in self.recipes[place].choices())]
        }
        split = (name.rpartition(".") for name in given)
        return given | {field for part, _, field in split if part in own and field not in own[part]}

    def training_keys(self) -> Iterator[object]:
        return ((self.study.datasets[0], self.settings, training_key(recipe)) for recipe in self.recipes)

    @property
    def unused_parts(self) -> set[str]:
        used = {self.backbone, *(choice.name for recipe in self.recipes for choice in recipe.choices())}
        return {name.rpartition(".")[0] for name in self.layers.changes if "." in name} - used

    def settled(self, study: Study) -> Study:
        """Give a study the form that means the same from any folder, and that can be stored."""
        files = ("data", "cache", "class_names", "config", "space")
        return study.replace(
            **{name: path.expanduser().absolute() for name in files if (path := getattr(study, name))},
            datasets=list(map(_absolute_dataset, study.datasets)),
            plugins=[path.absolute() for path in study.plugins],
            reuse=[path.absolute() for path in study.reuse],
            results=study.results.absolute(),
            settings={name: as_text(value) for name, value in flatten(study.settings).items()},
            vary={name: list(map(as_text, values)) for name, values in study.vary.items()},
        )

    def study_of(self, place: int) -> Study:
        """A study of one of its recipes alone."""
        own = {choice.name: choice.part for choice in self.recipes[place].choices()}
        settings = {}
        for name, value in self.layers.changes.items():
            part, _, field = name.rpartition(".")
            if part in own:
                is_file = isinstance(file := getattr(own[part], field, None), Path)
                settings[name] = file if is_file else value
            elif part in ("", self.backbone) and not (
                name in ("local_epochs", "local_steps") and value is None
            ):
                settings[name] = value
        if folder := clip_folder(self.settings):
            settings["backbone"] = f"{CLIP}{folder.absolute()}"
        alone = self.study.replace(methods=[self.study.methods[place]], settings=settings, config=None)
        return self.settled(alone.replace(targets=self.targets, until_round=None))


def blocks_of(study: Study, device: str) -> list[Block]:
    """Make a block for each data set, point of the grid, and group of rows with the same settings."""
    if not study.datasets:
        raise InputError("Name a data set, as in --dataset pacs,officehome.")
    if len(set(map(key, study.datasets))) < len(study.datasets):
        raise InputError(f"The data sets {', '.join(study.datasets)} have a repeat. Keep one.")
    registry, datasets, blocks = Registry(study.plugins), Datasets(study), []
    for name in sorted(registry.replaced):
        log.warning(f"'{name}' means your plugin here, and not the built-in part of that name.")
    rows = study.rows or [StudyRow(recipe=text) for text in recipe_texts(study.methods, registry)]
    if not rows:
        raise InputError(
            "Name at least one recipe, as in --methods fedsr,fedsr+ga. `bench list` shows the parts."
        )
    rows = [row.with_parts(study.with_) for row in rows]
    added = list(registry.parse(study.with_)) if study.with_ else []
    study = study.replace(vary=member_settings(flatten(study.vary), registry.all_fields))
    given, names = study.settings_with_roles(), _own_names(study)
    for dataset, point in itertools.product(study.datasets, _grid(study)):
        preset, why = choose_preset(study, dataset, device)
        users = load_layers(preset, study.config, given | point)
        by_settings = defaultdict(list)
        for row in rows:
            by_settings[repr((row.settings, row.defaults.get(preset), row.like and row))].append(row)
        for alike in by_settings.values():
            # Two rows of a suite may mean one recipe on this data set.
            alike = (
                list({row.recipe_on(names.get(dataset, "")): row for row in alike}.values())
                if study.rows
                else alike
            )
            layers = _with_row_settings(users, alike[0], preset, study.suite, registry)
            texts = [row.recipe_on(names.get(dataset, "")) for row in alike]
            recipes = resolve_recipes(texts, layers, registry)
            settings = fit_settings(layers, recipes)
            backbone = own_backbone_text(layers, registry) or full_name(settings)
            data, settings = datasets.listed(dataset, settings.model_copy(update={"backbone": backbone}))
            own = study.replace(
                methods=texts, datasets=[dataset], preset=preset, suite=None, rows=[], vary={}, with_=""
            )
            own = own.replace(baseline=None, margin=None)
            own = own.replace(sources=[], val_domains=[], split=None)  # They are among its settings now.
            asked_as = [row.id_on(names.get(dataset, "")) if study.rows else "" for row in alike]
            like = alike[0].like.id_on(names.get(dataset, "")) if alike[0].like else ""
            named = list(member_settings(alike[0].settings, registry.all_fields))
            blocks.append(
                Block(
                    own,
                    why,
                    registry,
                    layers,
                    recipes,
                    asked_as,
                    list(point),
                    added,
                    settings,
                    data,
                    like,
                    named,
                )
            )
    return blocks


def _with_row_settings(
    users: Layers, row: StudyRow, preset: str, suite: str | None, registry: Registry
) -> Layers:
    """Lay the user's settings over a row's defaults, and the row's own settings over both."""
    for name in sorted(row.settings.keys() & users.changes.keys()):
        # A part's setting from a flag is still text here, and one from a suite is not.
        if row.settings[name] != users.changes[name] and not same_value(
            row.settings[name], users.changes[name]
        ):
            raise InputError(
                f"{Path(suite or '').stem} sets {name} itself. To change that, copy the suite and edit it."
            )
    changes = overlay(row.defaults.get(preset, {}), users.changes) | row.settings
    return Layers(
        users.preset, member_settings(changes, registry.all_fields), users.config, users.from_config
    )


def _own_names(study: Study) -> dict[str, str]:
    """The name of each data set, if a row has another recipe on some. One that names nothing is refused."""
    if not (wanted := {name for row in study.rows for name in row.on}):
        return {}
    has_split = any(each.get("fixed_split") for each in [study.settings_with_roles(), study.rows[0].settings])
    cache = cache_folder(study.cache)
    names = {
        each: list_images(each, study.data, cache, has_split, columns=study.columns).name
        for each in study.datasets
    }
    folders = [Path.cwd(), Path(study.suite or "").parent, data_folder(study.data)]
    valid = [
        "digits",
        *KNOWN,
        *names.values(),
        *(path.stem for folder in folders for path in folder.glob("*")),
    ]
    for name in wanted - set(map(key, valid)):
        raise InputError(f"{study.suite}: at on.{name}: {unknown('data set', name, valid)}")
    return {dataset: key(name) for dataset, name in names.items()}


def _absolute_dataset(dataset: str) -> str:
    path = Path(dataset).expanduser()
    return str(path.absolute()) if not is_named(dataset) and path.exists() else dataset


def _grid(study: Study) -> list[dict[str, Any]]:
    """The points of `--vary`. An empty grid has one."""
    grid = {normal_key(name): values for name, values in study.vary.items()}
    if grid and len(study.datasets) > 1:
        raise InputError("--vary takes one data set at a time.")
    for name, values in grid.items():
        if name in flatten(study.settings):
            raise InputError(f"{name} is given by --set and by --vary. Keep one.")
        if isinstance(values, str) or len(values) < 2:
            raise InputError(f"--vary needs two or more values of {name}, as in --vary lr=0.01,0.1.")
    if (points := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(
            f"That grid has {points:,} points, and one command takes at most {MAX_RUNS:,} trainings."
        )
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def require_varied(study: Study, rows: Sequence[PlannedRow]) -> None:
    """Refuse a setting of the grid unless each value gives other runs, for every recipe that has it."""
    for name, values in zip(rows[0].varied, study.vary.values(), strict=True):
        seen = defaultdict(set)
        for row in rows:
            if cause := unused_settings(row.spec.settings).get(name):
                raise InputError(
                    f"--vary {name} has no use for {row.spec.recipe(row.stage)}, which has {cause}."
                )
            settings: Mapping[str, Any] = row.spec.all_settings(row.stage)
            if name in settings and row.study:
                seen[row.study.methods[0]].add(as_text(settings[name]))
        if not seen:
            raise InputError(f"--vary {name} has no effect: no recipe has that setting.")
        if any(len(distinct) < len(values) for distinct in seen.values()):
            raise InputError(
                f"Two values of --vary {name} give the same runs. Is one repeated, or does a recipe set it?"
            )
