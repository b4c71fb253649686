"""From typed recipes to configured parts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feddg_bench.config.layers import Layers, shared_value
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, split_recipes
from feddg_bench.config.registry import KINDS, Registry, is_built_in, kind_of
from feddg_bench.config.settings import PER_ROW_SETTINGS, Settings
from feddg_bench.config.values import as_text
from feddg_bench.errors import InputError, unknown
from feddg_bench.hooks.parts import Method
from feddg_bench.hooks.stack import stacked
from feddg_bench.hooks.stacking import conflict


@dataclass(frozen=True)
class Choice:
    """A configured part."""

    part: Any
    name: str
    shown: dict[str, Any]
    """The settings that its label shows: those that differ from the preset's, files aside."""

    @property
    def label(self) -> str:
        return self.name + "".join(f":{key}={as_text(self.shown[key])}" for key in sorted(self.shown))


@dataclass(frozen=True)
class Recipe:
    methods: list[Choice]
    """Several make a stack."""
    weighting: Choice
    stage: Choice | None
    own_settings: dict[str, Any]
    """The shared settings in which this recipe differs from the others of its command."""

    def choices(self) -> list[Choice]:
        return [*self.methods, self.weighting, *filter(None, [self.stage])]

    @property
    def method(self) -> Method:
        return stacked({choice.name: choice.part for choice in self.methods})


def recipe_texts(recipes: str | Iterable[str], registry: Registry) -> list[str]:
    """Split `R1,R2` into recipes, and leave the commas of list-valued settings where they are."""
    pieces: dict[str, list[str]] = {piece: [] for alias in registry.aliases for piece in alias.split("+")}
    return split_recipes(recipes, pieces | {name: registry.list_settings(name) for name in registry.parts})


def check_part_settings(layers: Layers, registry: Registry) -> None:
    """Check the user's PART.FIELD settings, also those of parts that no recipe has."""
    for key, value in layers.changes.items():
        name, _, field = key.rpartition(".")
        try:
            if name and key in layers.from_config and _is_shared(name, field, registry):
                raise InputError(
                    f"{field} stands under [{name}], which has no such setting. Move the line above the"
                    " first table."
                )
            if name:
                _sort_settings(name, {field: value}, registry)
        except InputError as error:
            if key in layers.from_config:
                raise InputError(f"{layers.config}: {error}") from error
            raise


def resolve(text: str, layers: Layers, registry: Registry, drawn: Mapping[str, Any] | None = None) -> Recipe:
    """Configure a typed recipe's parts. A trial's `drawn` settings override all others."""
    typed, drawn = registry.parse(text), {key: as_text(value) for key, value in (drawn or {}).items()}
    by_kind = _names_by_kind(text, list(typed), registry)
    # The default method adds nothing to a stack, but a setting such as lr may be typed after it.
    names = dict.fromkeys([*(name for kind in by_kind for name in by_kind[kind]), *typed])

    chosen: dict[str, Choice] = {}
    flagged: dict[str, Any] = {}
    carried: dict[str, Any] = {}
    for name in names:
        own_flags, optimizer_flags = _sort_settings(name, _addressed(layers.changes, name), registry)
        own, optimizer = _sort_settings(name, typed.get(name, {}) | _addressed(drawn, name), registry)
        if twice := sorted(optimizer.keys() & carried.keys() | optimizer_flags.keys() & flagged.keys()):
            raise InputError(f"The recipe '{text}' is given {twice[0]} twice. Keep one.")
        # A preset's settings are for the built-in part, and not for a plugin that has taken its name.
        preset = {} if name in registry.replaced else _addressed(layers.preset, name)
        chosen[name] = _choose(name, preset, own_flags | own, registry)
        flagged, carried = flagged | optimizer_flags, carried | optimizer

    methods = [chosen[name] for name in by_kind["method"]]
    method_defaults = {key: value for each in methods for key, value in default_settings(each.part).items()}
    shared = layers.settings()
    given = {key: getattr(shared, key) for key in method_defaults.keys() & layers.changes.keys()}
    wanted = method_defaults | given | flagged | carried
    wanted |= {key: shared_value(key, value) for key, value in _addressed(drawn, "").items()}
    for key, value in wanted.items():
        if value != method_defaults.get(key, getattr(shared, key)):
            # On the first part that won't read it as a field of its own.
            next(c for c in chosen.values() if key not in registry.fields(c.name)).shown[key] = value
    optimizer = {key: value for key, value in wanted.items() if value != getattr(shared, key)}
    return Recipe(
        methods, chosen[by_kind["weighting"][0]], next(map(chosen.get, by_kind["stage"]), None), optimizer
    )


def _names_by_kind(text: str, typed: list[str], registry: Registry) -> dict[str, list[str]]:
    """Sort a recipe's parts, fill in the default ones, and refuse those that can't go together."""
    names = {kind: [name for name in typed if kind_of(registry.find(name)) == kind] for kind in KINDS}
    for name in names.pop("backbone"):
        raise InputError(f"{name} is a backbone, which all rows of a table share. Use --set backbone={name}.")
    for kind in ("weighting", "stage"):
        if len(names[kind]) > 1:
            raise InputError(
                f"'{text}' has two {kind}s, {' and '.join(names[kind][:2])}. A recipe takes one."
            )
    stack = [name for name in names["method"] if name != DEFAULT_METHOD]
    stack.sort(key=lambda name: (not is_built_in(registry.find(name)), name))
    if len(stack) > 1 and (problem := conflict({name: registry.find(name) for name in stack})):  # type: ignore[misc]
        raise InputError(f"'{text}' can't be stacked: {problem}")
    return names | {
        "method": stack or [DEFAULT_METHOD],
        "weighting": names["weighting"] or [DEFAULT_WEIGHTING],
    }


def default_settings(part: object) -> dict[str, Any]:
    """Check and convert the shared settings for which a method has defaults of its own."""
    declared, where = getattr(part, "default_settings", {}), f"{type(part).__name__}.default_settings"
    try:
        if strangers := [key for key in declared if key not in PER_ROW_SETTINGS]:
            raise unknown("setting that a row may have for itself:", strangers[0], PER_ROW_SETTINGS)
        return {key: shared_value(key, value) for key, value in declared.items()}
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _addressed(values: Mapping[str, Any], part: str) -> dict[str, Any]:
    """The values whose keys are `part.FIELD`, by field."""
    return {key.rpartition(".")[2]: value for key, value in values.items() if key.rpartition(".")[0] == part}


def _is_shared(part: str, key: str, registry: Registry) -> bool:
    return key not in registry.fields(part) and key in Settings.model_fields


def _sort_settings(
    part: str, values: Mapping[str, Any], registry: Registry
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Convert the settings given to a part, and tell its own from the optimiser's. Its own field wins."""
    shared = {key: value for key, value in values.items() if _is_shared(part, key, registry)}
    if fixed := [key for key in shared if key not in PER_ROW_SETTINGS]:
        raise InputError(
            f"{fixed[0]} must be the same for every row of a table, so {part} can't carry it. Use --set"
            f" {fixed[0]}={as_text(shared[fixed[0]])}."
        )
    own = registry.converted(part, {key: value for key, value in values.items() if key not in shared})
    return own, {key: shared_value(key, value) for key, value in shared.items()}


def _choose(name: str, preset: Mapping[str, Any], changes: Mapping[str, Any], registry: Registry) -> Choice:
    defaults = registry.converted(name, preset)
    part = registry.create(name, {**defaults, **changes})

    def matters(key: str) -> bool:
        try:
            return registry.create(name, defaults | {k: v for k, v in changes.items() if k != key}) != part
        except InputError:
            return True

    shown = {key: value for key, value in changes.items() if not isinstance(value, Path) and matters(key)}
    return Choice(part, name, shown)
