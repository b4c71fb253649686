"""The parts that can be named: the installed ones, and those of plugin files."""

import dataclasses
import inspect
import re
from collections.abc import Collection, Mapping
from functools import cache, cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_type_hints

from feddg_bench.config import plugins
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, Parsed, as_stacks, parse, part_name
from feddg_bench.config.shipped import ENTRY_POINTS, edited_files
from feddg_bench.config.values import convert, is_content_name, is_list
from feddg_bench.errors import InputError, unknown
from feddg_bench.hooks.observer import Observer
from feddg_bench.hooks.parts import Backbone, Method, Part, Stage, Weighting

KINDS: dict[str, type[Part]] = {
    "method": Method,
    "weighting": Weighting,
    "stage": Stage,
    "backbone": Backbone,
}
_DEFAULT_PARTS = (DEFAULT_METHOD, DEFAULT_WEIGHTING)


def kind_of(part: type[Part]) -> str:
    return next(kind for kind, base in KINDS.items() if issubclass(part, base))


def _is_part(value: object) -> bool:
    return (
        isinstance(value, type) and issubclass(value, tuple(KINDS.values())) and value not in KINDS.values()
    )


def is_built_in(part: object) -> bool:
    return getattr(part, "__module__", "").partition(".")[0] in plugins.OUR_PACKAGES


@cache
def _installed() -> list[tuple[str, Any]]:
    found = []
    edited_files()  # Now, as they are imported. A later edit doesn't reach this process.
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            found.append((entry.name, entry.load()))
        except Exception as error:
            raise InputError(
                f"The plugin {entry.value} failed to import. {plugins.describe(error)}"
            ) from error
    return found


def _check_declarations(part: type[Part]) -> None:
    """Refuse a class in which a default would be ignored, and its parent's used in silence."""
    annotated = [key for key, hint in inspect.get_annotations(part).items() if "ClassVar" not in str(hint)]
    if annotated and "__dataclass_fields__" not in vars(part):
        raise InputError(f"Put @dataclass(frozen=True) above the class {part.__name__}.")
    hints = inspect.get_annotations(Part) | inspect.get_annotations(KINDS[kind_of(part)])
    for field in dataclasses.fields(part):
        if "ClassVar" in str(hints.get(field.name)):
            raise InputError(f"{part.__name__}.{field.name} is not a setting: drop its type annotation.")
        if field.name in vars(part) and field.name not in annotated:
            raise InputError(f"{part.__name__}.{field.name} needs a type annotation to replace the default.")


class Registry:
    def __init__(self, plugin_files: Collection[Path] = ()) -> None:
        self.parts: dict[str, type[Part]] = {}
        self.observers: list[type[Observer]] = []
        self.replaced: set[str] = set()
        """The built-in parts whose names plugins have taken."""
        for name, part in sorted(_installed(), key=lambda entry: not is_built_in(entry[1])):
            self._add(name, part)
        plugins.require_distinct_neighbours(plugin_files)
        for path in dict.fromkeys(plugin_files):
            self._add_file(path)
        plugins.backbones = {name: part for name, part in self.parts.items() if issubclass(part, Backbone)}

    def _add_file(self, path: Path) -> None:
        module = plugins.import_file(path)
        classes = [value for value in vars(module).values() if isinstance(value, type)]
        own = [
            each
            for each in dict.fromkeys(classes)
            if each.__module__ == module.__name__ and issubclass(each, (*KINDS.values(), Observer))
        ]
        if not own:
            raise InputError(
                f"The plugin {path} defines no subclass of Method, Weighting, Stage, Backbone or Observer."
            )
        for each in (each for each in own if not each.__name__.startswith("_")):
            if issubclass(each, Part):
                self._add(each.name, each)
            elif issubclass(each, Observer):
                self.observers.append(each)

    def _add(self, name: str, part: Any) -> None:
        name = part_name(name)
        if not _is_part(part):
            raise InputError(
                f"The plugin '{name}' is not a subclass of Method, Weighting, Stage or Backbone."
            )
        if not name or re.search(r"[+:,=\n]", name):
            raise InputError(f"'{name}' can't be a name in recipes. Leave out + : , and =.")
        # A plugin keeps working when a later release adds a part of its name.
        if is_built_in(self.parts.get(name)) and not is_built_in(part) and name not in _DEFAULT_PARTS:
            del self.parts[name]
            self.replaced.add(name)
        if self.parts.setdefault(name, part) is not part:
            raise InputError(f"Two parts are named '{name}'. Give the class {part.__name__} another `name`.")
        _check_declarations(part)

    @property
    def aliases(self) -> dict[str, str]:
        """Other spellings, with the names that they stand for. A subclass doesn't inherit them."""
        return {
            alias: name for name, part in self.parts.items() for alias in vars(part).get("recipe_aliases", ())
        }

    def find(self, name: str) -> type[Part]:
        if name not in self.parts:
            raise unknown("method, weighting or stage", name, sorted(self.parts))
        return self.parts[name]

    def fields(self, name: str) -> dict[str, str]:
        """A part's settings, by their names in lower case."""
        return {field.name.lower(): field.name for field in dataclasses.fields(self.find(name))}

    @cached_property
    def all_fields(self) -> dict[str, dict[str, str]]:
        return {name: self.fields(name) for name in self.parts}

    def parse(self, recipe: str) -> Parsed:
        """Read a recipe, in any of its spellings."""
        return as_stacks(parse(recipe, self.aliases), self.all_fields)

    def list_settings(self, name: str) -> list[str]:
        """A part's settings that take a list, in lower case."""
        hints = get_type_hints(self.find(name), include_extras=True)
        return [key for key, field in self.fields(name).items() if is_list(hints[field])]

    def annotation(self, name: str, setting: str) -> Any:
        return get_type_hints(self.find(name), include_extras=True)[self.fields(name)[setting]]

    def converted(self, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Check typed-in values against a part's fields, and give them the fields' names and types."""
        hints, fields = get_type_hints(self.find(name), include_extras=True), self.fields(name)
        for key in values:
            if key.lower() not in fields:
                raise unknown(f"setting of {name}:", key, fields)
        typed = {fields[key.lower()]: value for key, value in values.items()}
        return {key: convert(f"{name}.{key}", value, hints[key]) for key, value in typed.items()}

    def create(self, name: str, values: Mapping[str, Any]) -> Any:
        try:
            return self.find(name)(**self.converted(name, values))
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"Bad settings for {name}: {error}") from error

    def restore(self, name: str, stored: Mapping[str, Any], files: Mapping[str, Path] | None = None) -> Any:
        """Make a part from a record's settings. A file that isn't in `files` is one that won't be opened."""
        named = {key: value for key, value in stored.items() if is_content_name(value)}
        values = self.converted(name, {key: value for key, value in stored.items() if key not in named})
        paths = {key: (files or {}).get(value, Path(value)) for key, value in named.items()}
        return self.find(name)(**values, **paths)
