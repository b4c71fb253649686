"""From a request's recipes to the rows of its table, each built once to see that it can run."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from feddg_bench.config.layers import Layers
from feddg_bench.config.plugins import backbone_code, code_digest, describe, only_noted_code
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING
from feddg_bench.config.registry import Registry
from feddg_bench.config.request import Request
from feddg_bench.config.resolve import (
    Choice,
    Recipe,
    check_part_settings,
    default_settings,
    recipe_texts,
    resolve,
)
from feddg_bench.config.settings import Settings, row_settings
from feddg_bench.config.values import content_name, portable
from feddg_bench.engine.optimizers import parameter_groups
from feddg_bench.errors import InputError
from feddg_bench.hooks.network import Network
from feddg_bench.hooks.parts import Method
from feddg_bench.models.build import Models, build_models
from feddg_bench.models.clip import about_clip
from feddg_bench.models.local import scoring_reads_local
from feddg_bench.models.text import ClipText, prompts
from feddg_bench.store.identity import DataSpec, PartSpec, RunSpec
from feddg_bench.sweeps.caching import change_to_the_backbone, has_fixed_features

log = logging.getLogger(__name__)


class Row(NamedTuple):
    """One recipe, as one of its trainings and its stage."""

    spec: RunSpec
    stage: PartSpec | None


class BuiltRow(NamedTuple):
    """A row, and what building its model showed."""

    row: Row
    trained: int
    """Parameters, as is the next."""
    parameters: int
    why_uncached: str


def resolve_recipes(request: Request, layers: Layers) -> list[Recipe]:
    registry = Registry(request.plugins)
    texts = recipe_texts(request.recipes, registry)
    if not texts:
        raise InputError(
            "Name at least one recipe, as in --methods fedsr,fedsr+ga. `bench list` shows the parts."
        )
    check_part_settings(layers, registry)
    for name in sorted(registry.replaced):
        log.warning(f"'{name}' means your plugin here, and not the built-in part of that name.")
    recipes: dict[object, Recipe] = {}
    for text in texts:
        recipe = resolve(text, layers, registry)
        if _spec(recipe.method).is_reference and recipe.weighting.name != DEFAULT_WEIGHTING:
            raise InputError(
                f"{recipe.method.name} is a reference row and is not federated, so it has no clients for"
                f" {recipe.weighting.name} to weigh. Drop the weighting from '{text}'."
            )
        if (
            recipes.setdefault((training_key(recipe), recipe.stage and _spec(recipe.stage).id), recipe)
            is not recipe
        ):
            raise InputError(f"The recipe '{text}' is given twice, perhaps in another spelling.")
    return list(recipes.values())


def training_key(recipe: Recipe) -> object:
    """Equal for recipes that differ in their stages at most."""
    return _spec(recipe.method).id, _spec(recipe.weighting).id, frozenset(recipe.optimizer.items())


@only_noted_code()
def build_row(
    recipe: Recipe, data: DataSpec, preset: str, shared: Settings, target: str, weights: Path | None
) -> BuiltRow:
    """Describe a recipe, and refuse it if its parts can't work with these settings."""
    spec = RunSpec(
        data=data,
        method=_spec(recipe.method),
        weighting=_spec(recipe.weighting),
        preset=preset,
        settings=shared.model_copy(update=recipe.optimizer),
        target=target,
        seed=0,
        backbone_code=backbone_code(shared.backbone),
    )
    method, settings = recipe.method.part, spec.settings
    if settings.head == "text":
        ClipText(weights).check(prompts(settings.prompt, data.class_words))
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
    as_built = _spec(recipe.method, averages_local=averages_local, own_backbone=models.own_backbone)
    spec = spec.replace(method=as_built)
    trained, parameters = (
        sum(map(Tensor.numel, each)) for each in (model.trainable().values(), model.parameters())
    )
    parameters += about_clip(weights).image_parameters if without_tower else 0
    if method.trains and settings.head == "text":
        _require_weights_to_train(spec, model)
    row = Row(spec, _spec(recipe.stage) if recipe.stage else None)
    return BuiltRow(row, trained * method.trains, parameters, change_to_the_backbone(method, models))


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
    if settings.head_lr_factor != 1 and not any(n.startswith("head.") for n in trained):
        raise InputError(f"head_lr_factor has no use for {spec.method.label}, whose text head is frozen.")


def with_recipe(row: Row, recipe: Recipe, shared: Settings) -> Row:
    """Describe the same parts with other settings, without building them."""
    optimizer = {name: getattr(shared, name) for name in row_settings(shared)} | recipe.optimizer
    spec = row.spec.replace(
        settings=row.spec.settings.model_copy(update=optimizer),
        method=_spec(recipe.method, **row.spec.method.model_dump(include={"averages_local", "own_backbone"})),
        weighting=_spec(recipe.weighting),
    )
    return Row(spec, row.stage)


def default_method(registry: Registry) -> PartSpec:
    return _spec(Choice(registry.create(DEFAULT_METHOD, {}), DEFAULT_METHOD, {}))


def part_files(recipes: Sequence[Recipe]) -> dict[str, Path]:
    """The files that the parts' settings name, by their content names."""
    values = (
        value for recipe in recipes for choice in recipe.choices() for value in _values(choice).values()
    )
    return {content_name(path): path for path in {value for value in values if isinstance(value, Path)}}


def _values(choice: Choice) -> dict[str, Any]:
    return {field.name: getattr(choice.part, field.name) for field in dataclasses.fields(choice.part)}


def _spec(choice: Choice, **as_built: Any) -> PartSpec:
    part = choice.part
    return PartSpec(
        name=choice.name,
        label=choice.label,
        title=part.title,
        version=part.version,
        code=code_digest(type(part)),
        settings=portable(_values(choice)),
        shares=part.shares,
        caveat=part.caveat(),
        note=part.table_note(),
        aliases=vars(type(part)).get("recipe_aliases", []),
        controls=getattr(part, "compared_with", []),
        centralized=getattr(part, "centralized", None),
        trains=getattr(part, "trains", True),
        defaults=default_settings(part),
        **as_built,
    )
