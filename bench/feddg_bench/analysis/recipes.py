"""A stored recipe with its settings: how it is named, and which typed names and values mean it.

Reports never load a part's code, so all of this is read from the records.
"""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from feddg_bench.config.layers import PRESETS, preset_settings
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, parse
from feddg_bench.config.request import rejoin
from feddg_bench.config.settings import CLIP, OPTIMIZER_SETTINGS, row_settings
from feddg_bench.config.values import as_text, clip_files, content_name, is_content_name, list_items
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.errors import InputError
from feddg_bench.store.identity import DataSpec, PartSpec, RunSpec
from feddg_bench.store.searches import Tuning


class RowKey(NamedTuple):
    """Equal for the runs of one row, however their settings were given."""

    comparison: str
    method: str
    optimizer: tuple[Any, ...]
    stage: str
    weighting: str


@dataclass(frozen=True, eq=False)
class StoredRecipe:
    """One recipe under one protocol. The spec's target and seed stand for any."""

    spec: RunSpec
    stage: PartSpec | None
    tuning: Tuning | None = None
    """Set if it was searched. The spec then has trial 0's settings."""

    @cached_property
    def parts(self) -> list[PartSpec]:
        return [self.spec.method, self.spec.weighting, *filter(None, [self.stage])]

    @cached_property
    def key(self) -> RowKey:
        spec, stage = self.spec, self.stage.id if self.stage else ""
        optimizer = tuple(row_settings(spec.settings).values())
        if not (tuning := self.tuning):
            return RowKey(spec.comparison, spec.method.id, optimizer, stage, spec.weighting.id)
        # Only equal budgets share a table, and only equal spaces make a pair that differs in its weighting.
        own = {name for name in tuning.space if name.startswith(f"{spec.weighting.name}.")}
        method, weighting = (
            spec.method.id + tuning.digest(tuning.space.keys() - own),
            spec.weighting.id + tuning.digest(own),
        )
        return RowKey(f"{spec.comparison} {tuning.trials} {tuning.rule}", method, optimizer, stage, weighting)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The shared settings and the parts', named as after `--set`."""
        return self.spec.all_settings(self.stage)

    @cached_property
    def usual(self) -> dict[str, Any]:
        """The shared settings that it has unless the user gives others: its method's, or its preset's."""
        preset = self.spec.preset
        return (dict(preset_settings(preset)) if preset in PRESETS else {}) | self.spec.method.defaults

    def has_own_default(self, name: str) -> bool:
        """Whether a shared setting has the value that its method brings along."""
        return name in self.spec.method.defaults and self.settings[name] == self.usual[name]

    @property
    def searched(self) -> list[str]:
        """The settings that each of its runs has its own chosen value of."""
        return list(self.tuning.space) if self.tuning else []

    @cached_property
    def stored_label(self) -> str:
        return self.spec.recipe(self.stage)

    @cached_property
    def labelled(self) -> set[str]:
        """The settings that the stored label shows, such as `ga.step` and `lr`."""
        return {
            self._full_name(part.name, field.lower())
            for part in self.parts
            for field in [*part.settings, *OPTIMIZER_SETTINGS]
            if f":{field}=" in part.label
        }

    def shown_by_part(self, shown: Collection[str]) -> list[tuple[PartSpec, list[str]]]:
        """The parts that a label names, each with its `key=value` texts for the settings in `shown`."""
        named, unplaced = [], {name for name in shown if "." not in name}
        for part in self.parts:
            own = {k: value for k, value in part.settings.items() if f"{part.name}.{k.lower()}" in shown}
            # The optimiser's settings go on the first part that won't read them as its own.
            carried = {name for name in unplaced if self._full_name(part.name, name) == name}
            values, unplaced = own | {name: self.settings[name] for name in carried}, unplaced - carried
            if values or part.name != DEFAULT_WEIGHTING:
                named.append((part, [f"{name}={as_text(values[name])}" for name in sorted(values)]))
        return named

    def label(self, shown: Collection[str]) -> str:
        """Write the recipe as it is typed, with the settings in `shown`."""
        return "+".join(":".join([part.name, *texts]) for part, texts in self.shown_by_part(shown))

    def has(self, name: str, value: object) -> bool:
        """Whether a setting has this value, once that is resolved as planning resolves it."""
        if name not in self.settings:
            return False
        stored, settings = self.settings[name], self.spec.settings
        if name == "backbone" and not settings.has_clip:
            typed = as_text(value).strip().lower().removeprefix("timm/")
            return typed in (stored.lower(), stored.lower().partition(".")[0])
        if name == "clients_per_round" and stored is None:
            return same_value(None, value) or same_value(self.spec.federation_size, value)
        if name == "clients_per_domain" and (settings.clients or self.spec.data.natural_clients):
            return False
        if name in ("sources", "val_domains"):
            data = self.spec.data
            typed_names = rejoin(list_items(as_text(value)), data.domains)
            return set(stored) == {domain_meant(each, data) for each in typed_names}
        if name == "copies" and self.spec.data.has_copies is False:
            return as_text(value).strip().lower() in ("skip", "score")
        if name == "freeze":
            return set(stored) == set(list_items(as_text(value)))
        return same_value(stored, value)

    def asked_by(self, text: str, given: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """The settings that a typed recipe asks for on top of `given`, or None if it has other parts."""
        names = {part.name for part in self.parts}
        typed = parse(text, {alias: part.name for part in self.parts for alias in part.aliases})
        if typed.keys() - names or names - typed.keys() - {DEFAULT_METHOD, DEFAULT_WEIGHTING}:
            return None
        asked = {name: value for name, value in (given or {}).items() if "." not in name}
        in_recipe = {f"{part}.{field}": value for part in typed for field, value in typed[part].items()}
        for name, value in [*(given or {}).items(), *in_recipe.items()]:
            part, _, field = name.rpartition(".")
            if part in names:
                asked[self._full_name(part, field)] = value
        return asked

    def unnamed_by(self, text: str, given: Mapping[str, Any] | None = None) -> set[str] | None:
        """The stored label's settings that a typed recipe leaves out, or None if it doesn't fit this one."""
        asked = self.asked_by(text, given)
        if asked is None or not all(self.has(name, value) for name, value in asked.items()):
            return None
        return self.labelled - asked.keys()

    def answers_to(self, text: str) -> bool:
        """Whether a typed recipe means this one.

        A part's settings that it leaves out must be at the preset's values. The optimiser's may have
        any, because a label doesn't show those that were given by `--set`.
        """
        try:
            unnamed = self.unnamed_by(text)
        except InputError:
            unnamed = None
        # A label whose values hold + or : can't be parsed, but can be recognised.
        return text.strip() == self.stored_label or (
            unnamed is not None and not any("." in name for name in unnamed)
        )

    def _full_name(self, part: str, field: str) -> str:
        """Name a setting that is typed after a part: the part's own field wins over the optimiser's."""
        own = f"{part}.{field}"
        return field if field in OPTIMIZER_SETTINGS and own not in self.settings else own


def domain_meant(name: str, data: DataSpec) -> str | None:
    """The domain that a typed name or letter stands for."""
    known = KNOWN[data.name].domain(name) if data.name in KNOWN else None
    typed = key(known.name if known else name)
    spellings = zip(data.domains, data.letters, strict=True)
    return next((domain for domain, letter in spellings if typed in (key(domain), key(letter))), None)


def same_value(stored: object, typed: object) -> bool:
    """Whether a typed or TOML value means the one that a record holds."""
    text = as_text(typed).strip()
    if isinstance(stored, list):
        items = typed if isinstance(typed, list | tuple) else list_items(text)
        return len(items) == len(stored) and all(map(same_value, stored, items))
    if is_content_name(stored):
        return str(stored).startswith(text) if is_content_name(text) else stored == _file_name(text)
    if isinstance(stored, bool | int | float):
        with contextlib.suppress(ValidationError):
            return stored == _reader(bool if isinstance(stored, bool) else float).validate_python(text)
    return as_text(stored).strip().lower() == text.lower()


_reader = lru_cache(TypeAdapter)


def _file_name(text: str) -> str | None:
    path = Path(text.removeprefix(CLIP)).expanduser()
    files = clip_files(path) if text.startswith(CLIP) and path.is_dir() else [path] * path.is_file()
    return _content_name(path.resolve(), *(file.stat().st_ctime_ns for file in files)) if files else None


@lru_cache
def _content_name(path: Path, *changed: int) -> str:
    """Hash a file once for each time that it has changed."""
    return content_name(path)


def differing(recipes: Collection[StoredRecipe]) -> list[str]:
    """The shared settings that are not the same for all of these recipes."""
    first, *others = recipes
    return [
        name
        for name, value in first.settings.items()
        if "." not in name and any(other.settings[name] != value for other in others)
    ]
