"""From typed recipes to configured parts, and from those to what records hold of them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feddg_bench.config.layers import Layers
from feddg_bench.config.plugins import code_digest
from feddg_bench.config.recipe import DEFAULT_WEIGHTING
from feddg_bench.config.registry import Registry
from feddg_bench.config.resolve import Choice, Recipe, check_part_settings, default_settings, resolve
from feddg_bench.config.values import content_name, portable
from feddg_bench.errors import InputError
from feddg_bench.store.identity import PartSpec


def resolve_recipes(texts: Sequence[str], layers: Layers, registry: Registry) -> list[Recipe]:
    check_part_settings(layers, registry)
    recipes: dict[object, Recipe] = {}
    for text in texts:
        recipe = resolve(text, layers, registry)
        if method_spec(recipe).is_reference and recipe.weighting.name != DEFAULT_WEIGHTING:
            raise InputError(
                f"{recipe.methods[0].name} is a reference row and is not federated, so it has no clients for"
                f" {recipe.weighting.name} to weigh. Drop the weighting from '{text}'."
            )
        key = training_key(recipe), recipe.stage and part_spec(recipe.stage).id
        if recipes.setdefault(key, recipe) is not recipe:
            raise InputError(f"The recipe '{text}' is given twice, perhaps in another spelling.")
    return list(recipes.values())


def training_key(recipe: Recipe) -> object:
    """Equal for recipes that differ in their stages at most."""
    return method_spec(recipe).id, part_spec(recipe.weighting).id, frozenset(recipe.own_settings.items())


def part_files(recipes: Sequence[Recipe]) -> dict[str, Path]:
    """The files that the parts' settings name, by their content names."""
    values = (value for recipe in recipes for value in part_settings(recipe).values())
    return {content_name(path): path for path in {value for value in values if isinstance(value, Path)}}


def part_settings(recipe: Recipe) -> dict[str, Any]:
    """The values of its parts' fields, named as after `--set`."""
    return {f"{c.name}.{name.lower()}": value for c in recipe.choices() for name, value in _values(c).items()}


def method_spec(recipe: Recipe, **as_built: Any) -> PartSpec:
    """Describe a recipe's method, or its stack. What the build has shown is noted on the first."""
    first, *others = recipe.methods
    return PartSpec.of_stack([part_spec(first, **as_built), *map(part_spec, others)])


def part_spec(choice: Choice, **as_built: Any) -> PartSpec:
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


def _values(choice: Choice) -> dict[str, Any]:
    return {field.name: getattr(choice.part, field.name) for field in dataclasses.fields(choice.part)}
