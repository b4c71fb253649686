"""A row of a table: one recipe under one protocol. It comes from the store, with no part's code."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from feddg_bench.config.layers import PRESETS, preset_settings
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING
from feddg_bench.config.settings import PER_ROW_SETTINGS, row_settings, table_settings
from feddg_bench.config.study import Study
from feddg_bench.config.values import as_text
from feddg_bench.store.identity import CUSTOM, OWN_BACKBONE, PartSpec, RunSpec, marks
from feddg_bench.store.plans import Leader, Tuning
from feddg_bench.system.files import json_digest

_SETTINGS_OF_THE_DATA = ("sources", "val_domains", "copies")


class RowKey(NamedTuple):
    """Equal for the runs of one row, however their settings were given."""

    table: str
    method: str
    own_settings: tuple[Any, ...]
    stage: str
    weighting: str


@dataclass(frozen=True, eq=False)
class Row:
    spec: RunSpec
    """Its target and seed stand for any. With a search, it has trial 0's settings."""
    stage: PartSpec | None = None
    tuning: Tuning | None = None
    study: Study | None = None
    """What asked for it, if a plan remembers that."""
    asked_as: frozenset[str] = frozenset()
    """Identifies the rows of suites that asked for it."""
    varied: tuple[str, ...] = ()
    """The settings that `--vary` gave it."""
    added: frozenset[str] = frozenset()
    """The parts that `--with` gave it."""
    position: int = 0
    """Its place among the recipes that the command named."""
    label_settings: Collection[str] = field(default=(), kw_only=True)
    """What its label must also show, to differ from the other rows of its table."""
    code: str = field(default="", kw_only=True)
    """Tells apart rows of one name, such as two versions of a plugin."""
    given_title: str = field(default="", kw_only=True)

    @cached_property
    def parts(self) -> list[PartSpec]:
        return self.spec.parts(self.stage)

    @cached_property
    def key(self) -> RowKey:
        spec, tuning = self.spec, self.tuning
        table, method, weighting = spec.comparison, spec.method.id, spec.weighting.id
        if tuning:
            # Only equal budgets share a table, and only equal spaces make a pair of weightings.
            of_weighting = {name for name in tuning.space if name.startswith(f"{spec.weighting.name}.")}
            table += f" {tuning.trials} {tuning.rule} {tuning.search}"
            method += tuning.digest(tuning.space.keys() - of_weighting) + (self.like.id if self.like else "")
            weighting += tuning.digest(of_weighting)
        own_settings = tuple(row_settings(spec.settings).values())
        return RowKey(table, method, own_settings, self.stage.id if self.stage else "", weighting)

    @property
    def family(self) -> RowKey:
        """Equal for rows that differ only in their weighting."""
        return self.key._replace(weighting="")

    @cached_property
    def key_on_any_data(self) -> RowKey:
        """Equal for the same row under the same protocol on several data sets."""
        spec = self.spec
        shared = {k: v for k, v in table_settings(spec.settings).items() if k not in _SETTINGS_OF_THE_DATA}
        budget = self.key.table.removeprefix(spec.comparison)
        return self.key._replace(table=json_digest([spec.backbone_code, shared, budget]))

    @property
    def like(self) -> Leader | None:
        """The row whose chosen settings it takes."""
        return self.tuning.like if self.tuning else None

    def is_like(self, other: "Row") -> bool:
        if not self.like or other.like or self.spec.given != other.spec.given:
            return False
        return self.like.id == Leader.of(other.spec, other.stage, other.tuning).id

    def extends(self, base: "Row") -> bool:
        """Tell whether this is the base with the parts of `--with`, or with one more method in its stack."""
        if (self.key.table, self.key.own_settings) != (base.key.table, base.key.own_settings):
            return False
        ours, theirs = self._configurations, base._configurations
        further = ours.keys() - theirs.keys()
        in_stack = [{member.name} for member in self.spec.method.members]
        ranges, own_ranges = (dict(row.tuning.space) if row.tuning else {} for row in (base, self))
        return (
            bool(further)
            and further in (self.added - {DEFAULT_METHOD, DEFAULT_WEIGHTING}, *in_stack)
            and theirs.items() <= ours.items()
            and all(own_ranges.get(name) == search for name, search in ranges.items())
        )

    @cached_property
    def _configurations(self) -> dict[str, str]:
        parts = (part for part in self.parts if part.name not in (DEFAULT_METHOD, DEFAULT_WEIGHTING))
        return {part.name: json_digest(part.configuration) for part in parts}

    @property
    def is_reference(self) -> bool:
        """Whether it is not federated. Such a row stands beside the others, and never competes with them."""
        return self.spec.method.is_reference

    @property
    def by_source(self) -> bool:
        """Whether it trains on each source by itself, so that a cell is the mean of several runs."""
        return self.spec.method.centralized == "each source"

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The shared settings and the parts', named as after `--set`."""
        return self.spec.all_settings(self.stage)

    @cached_property
    def usual(self) -> dict[str, Any]:
        """The shared settings that it has unless the user gives others: its method's, or its preset's."""
        preset = self.spec.preset
        usual = preset_settings(preset).model_dump(mode="json") if preset in PRESETS else {}
        return usual | self.spec.method.defaults

    def is_usual(self, name: str) -> bool:
        """Tell whether a setting has the value that its preset or its part gives it."""
        if name in self.usual:
            return bool(self.settings[name] == self.usual[name])
        return name not in self.labelled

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
            self.full_name(part.name, name.lower())
            for part in self.parts
            for name in [*part.settings, *PER_ROW_SETTINGS]
            if f":{name}=" in part.label
        }

    @property
    def labelled_of_parts(self) -> set[str]:
        return {name for name in self.labelled if "." in name}

    def full_name(self, part: str, setting: str) -> str:
        """Name a setting that is typed after a part: the part's own field wins over a shared setting."""
        own = f"{part}.{setting}"
        return setting if setting in PER_ROW_SETTINGS and own not in self.settings else own

    @property
    def shown(self) -> set[str]:
        """The settings that its label and title show."""
        return {*self.labelled, *self.label_settings}

    def texts_by_part(self, shown: Collection[str]) -> list[tuple[PartSpec, list[str]]]:
        """The parts that a label names, each with its `key=value` texts for the settings in `shown`."""
        named, unplaced = [], {name for name in shown if "." not in name}
        for part in self.parts:
            own = {k: value for k, value in part.settings.items() if f"{part.name}.{k.lower()}" in shown}
            # A shared setting goes on the first part that won't read it as its own.
            carried = {name for name in unplaced if self.full_name(part.name, name) == name}
            values, unplaced = own | {name: self.settings[name] for name in carried}, unplaced - carried
            if values or part.name != DEFAULT_WEIGHTING:
                named.append((part, [f"{name}={as_text(values[name])}" for name in sorted(values)]))
        return named

    def recipe(self, shown: Collection[str]) -> str:
        """Write the recipe as it is typed, with the settings in `shown`."""
        return "+".join(":".join([part.name, *texts]) for part, texts in self.texts_by_part(shown))

    def recipe_with_weighting(self, weighting: str) -> str:
        """Write the recipe as it is typed, with another weighting."""
        return "+".join(
            weighting if part is self.spec.weighting else ":".join([part.name, *texts])
            for part, texts in self.texts_by_part(self.shown)
        )

    @cached_property
    def label(self) -> str:
        """The recipe as it is typed, with its marks."""
        return self.recipe(self.shown) + self.like_mark + self.suffix

    @cached_property
    def title(self) -> str:
        """The recipe as a paper prints it."""
        if self.given_title:
            title = self.given_title + self.dagger
        else:
            title = " + ".join(_part_title(*each) for each in self.texts_by_part(self.shown)) + self.like_mark
        if self.spec.method.centralized:
            title += " (not federated)"
        return title + self.suffix

    @property
    def dagger(self) -> str:
        """The mark of an approximation, if any of its parts is one."""
        return "†" if any(part.caveat for part in self.parts) else ""

    @property
    def like_mark(self) -> str:
        return f" [like {self.like.recipe}]" if self.like else ""

    @property
    def suffix(self) -> str:
        return marks(self.parts) + (f" [{self.code}]" if self.code else "")

    @property
    def mark_notes(self) -> list[str]:
        """Say what its marks mean."""
        notes = [
            f"{CUSTOM} {part.title} here is its user's own code, and not the built-in part."
            for part in self.parts
            if part.is_custom
        ]
        if backbone := self.spec.method.own_backbone:
            notes.append(
                f"{OWN_BACKBONE} {self.spec.method.title} doesn't keep to the settings backbone, train and"
                f" freeze. Its backbone is {backbone}."
            )
        return notes


def _part_title(part: PartSpec, settings: list[str]) -> str:
    title = f"{part.title}†" if part.caveat else part.title
    return f"{title} ({', '.join(settings)})" if settings else title


def differing(rows: Collection[Row]) -> list[str]:
    """The shared settings that are not the same for all of these rows."""
    first, *others = rows
    return [
        name
        for name, value in first.settings.items()
        if "." not in name and any(other.settings[name] != value for other in others)
    ]
