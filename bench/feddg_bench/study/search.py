"""Each row's search space, and the trials that are drawn from it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from feddg_bench.config.recipe import member_settings
from feddg_bench.config.registry import kind_of
from feddg_bench.config.resolve import Recipe, resolve
from feddg_bench.config.settings import Settings, row_settings
from feddg_bench.config.spaces import Space, around, check_range, draw, read_space, shared_space
from feddg_bench.config.study import Study
from feddg_bench.config.values import takes_whole_numbers
from feddg_bench.errors import InputError, unknown
from feddg_bench.results.selection import Rule
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.store.plans import Tuning
from feddg_bench.study.blocks import Block
from feddg_bench.study.building import BuiltRow, RowBuilder, spec_of
from feddg_bench.study.fitting import fit_settings

log = logging.getLogger(__name__)


class Spaces:
    """Works out each row's space from the shared one, its parts' own, and the user's file."""

    def __init__(self, study: Study, rule: Rule, blocks: Sequence[Block]) -> None:
        self._trials, self._rule, self._file = study.trials or 1, rule, study.space
        self._search, self._registry = study.search or "per-seed", blocks[0].registry
        self._overrides = (
            member_settings(read_space(study.space), self._registry.all_fields) if study.space else {}
        )
        parts = {choice.name for block in blocks for recipe in block.recipes for choice in recipe.choices()}
        for name in self._overrides:
            try:
                self._require_searchable(name, parts, blocks)
            except InputError as error:
                raise InputError(f"{self._file}: at {name}: {error}") from error

    def trials(self, row: BuiltRow, seed: int) -> list[tuple[RunSpec, dict[str, Any]]]:
        """Give each trial's spec and drawn settings. The target and the recipe have no say in a draw."""
        assert row.planned.tuning
        space, trials = row.planned.tuning.space, [(row.job.spec, dict[str, Any]())]
        whole = {name: takes_whole_numbers(self._annotation(name)) for name in space}
        for number in range(1, self._trials):
            values = {name: draw(name, search, number, seed, whole[name]) for name, search in space.items()}
            spec = spec_of(row.block, _resolved(row, values), row.build)
            settings = spec.all_settings()
            trials.append((spec, {name: settings[name] for name in space}))
        return trials

    def tuning(self, row: BuiltRow) -> Tuning:
        usual = row.planned.spec.all_settings()
        space, origins = self._declared_space(row.planned.spec)
        held = sorted(
            space.keys() & row.block.given(row.place, row.block.layers.changes) - self._overrides.keys()
        )
        own = {name: search for name, search in self._overrides.items() if name in usual}
        origins |= {name: f"{self._file}: at {name}" for name in own}
        ranges: Space = {}
        for name, wanted in (space | own).items():
            if wanted and name not in held:
                ranges[name] = around(wanted, usual[name], where := origins.get(name, name))
                _require_accepted(row, name, ranges[name].values, where)
        file = self._file and self._file.absolute()
        return Tuning(
            trials=self._trials,
            space=ranges,
            rule=self._rule.name,
            held=held,
            space_file=file,
            search=self._search,
        )

    def _declared_space(self, spec: RunSpec) -> tuple[Space, dict[str, str]]:
        """The shared ranges and those of a row's parts, with where each of the latter was declared."""
        space, origins = shared_space(spec.settings) if spec.method.trains else {}, {}
        for part in spec.parts():
            declared, fields = self._registry.find(part.name), self._registry.fields(part.name)
            valid = [*fields, *(row_settings(spec.settings) if part is not spec.weighting else ())]
            for field, search in declared.search_space.items():
                name = f"{part.name}.{field.lower()}" if field.lower() in fields else field.lower()
                if name in origins and space[name] != search and name not in self._overrides:
                    raise InputError(f"{spec.method.label} has two ranges for {name}. Give one with --space.")
                origins[name] = f"{declared.__name__}.search_space: at {field}"
                if field.lower() not in valid:
                    raise InputError(f"{origins[name]}: {unknown('setting', field, valid)}")
                check_range(search, origins[name])
                space[name] = search
        return space, origins

    def _annotation(self, name: str) -> Any:
        part, _, field = name.rpartition(".")
        return self._registry.annotation(part, field) if part else Settings.model_fields[field].annotation

    def _require_searchable(self, name: str, parts: set[str], blocks: Sequence[Block]) -> None:
        part, _, field = name.rpartition(".")
        if not part:
            if field not in Settings.model_fields:
                raise unknown("setting", field, row_settings(blocks[0].settings))
            if any(field not in row_settings(block.settings) for block in blocks):
                raise InputError(
                    "it must be the same for every row of a table. Use --set or `bench run --vary`."
                )
        elif kind_of(self._registry.find(part)) == "stage":
            raise InputError(
                "validation is scored before any stage, so it can't choose this. Use `bench run --vary`."
            )
        elif kind_of(self._registry.find(part)) == "backbone":
            raise InputError("all rows of a table share their backbone. Use `bench run --vary`.")
        elif field not in self._registry.fields(part):
            raise unknown(f"setting of {part}:", field, self._registry.fields(part))
        elif part not in parts:
            log.warning(f"{self._file}: no recipe has {part}, so the range of {name} has no effect.")


def with_search(row: BuiltRow, tuning: Tuning, builder: RowBuilder) -> BuiltRow:
    """Give a row its search. It is built at the ends of its ranges, to spare building each trial."""
    ends = []
    for place in range(max((len(search.values) for search in tuning.space.values()), default=0)):
        values = {name: search.values[place % len(search.values)] for name, search in tuning.space.items()}
        try:
            fit_settings(row.block.layers, [recipe := _resolved(row, values)])
            ends.append(builder.build(row.block, row.place, recipe))
        except InputError as error:
            where = f" of {row.block.study.space}" if tuning.space_file else ""
            raise InputError(f"At an end of the search space{where}: {error}") from error
    uncached = next((end for end in ends if end.build.why_uncached), row)
    spec = row.planned.spec.replace(
        method=_with_caveats([each.planned.spec.method for each in [row, *ends]]),
        weighting=_with_caveats([each.planned.spec.weighting for each in [row, *ends]]),
    )
    return replace(
        row,
        planned=row.planned.model_copy(update={"spec": spec, "tuning": tuning}),
        job=row.job.model_copy(update={"features": uncached.job.features}),
        build=row.build.model_copy(update={"why_uncached": uncached.build.why_uncached}),
    )


def _resolved(row: BuiltRow, drawn: Mapping[str, Any]) -> Recipe:
    block = row.block
    return resolve(block.study.methods[row.place], block.layers, block.registry, {**row.taken, **drawn})


def _require_accepted(row: BuiltRow, name: str, values: Sequence[Any], where: str) -> None:
    """Refuse a range if the setting refuses one of its ends or choices."""
    for value in values:
        try:
            _resolved(row, {name: value})
        except InputError as error:
            raise InputError(f"{where}: {error}") from error


def _with_caveats(parts: Sequence[PartSpec]) -> PartSpec:
    """The first of these, with every caveat that a drawn setting can bring."""
    if parts[0].members:
        by_member = zip(*(part.members for part in parts), strict=True)
        return PartSpec.of_stack(list(map(_with_caveats, by_member)))
    caveats = dict.fromkeys(part.caveat for part in parts)
    return parts[0].model_copy(update={"caveat": " ".join(filter(None, caveats))})
