"""From a request to a search: each row's space, its trials, and their jobs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feddg_bench.analysis.selection import SOURCE_VAL, VAL_DOMAIN, Rule
from feddg_bench.config.layers import load_layers
from feddg_bench.config.recipe import Parsed, parse
from feddg_bench.config.registry import Registry, kind_of
from feddg_bench.config.request import Request, Resources
from feddg_bench.config.resolve import Recipe, recipe_texts, resolve
from feddg_bench.config.settings import Settings, row_settings
from feddg_bench.config.spaces import Space, around, check_range, draw, range_text, read_space, shared_space
from feddg_bench.config.values import as_text, takes_whole_numbers
from feddg_bench.engine.jobs import Job
from feddg_bench.errors import InputError, unknown
from feddg_bench.hooks.search import Search
from feddg_bench.store.identity import RunSpec
from feddg_bench.store.searches import SearchedCell, Trial, Tuning
from feddg_bench.sweeps.plan import Sweep, check_count, plan
from feddg_bench.sweeps.results import require_selectable
from feddg_bench.sweeps.rows import Row, training_key, with_recipe

MAX_TRIALS = 1000


@dataclass(frozen=True)
class PlannedSearch:
    cells: list[SearchedCell]
    sweep: Sweep
    """Every trial's training. Stages wait until a trial is chosen."""


def plan_search(
    request: Request, resources: Resources, trials: int, space_file: Path | None, rule: Rule = SOURCE_VAL
) -> PlannedSearch:
    if not 1 <= trials <= MAX_TRIALS:
        raise InputError(f"--trials must lie between 1 and {MAX_TRIALS:,}.")
    if request.until_round is not None:
        raise InputError("A trial is judged at its end, so a search takes no --until-round.")
    if rule not in (SOURCE_VAL, VAL_DOMAIN):
        raise InputError(f"A search chooses by validation, so it takes no --select {rule.name}.")
    overrides = read_space(space_file) if space_file else {}
    defaults = plan(request, resources)
    require_selectable([defaults], rule)
    check_count(len(defaults.jobs) * trials)
    spaces = _Spaces(request, defaults, overrides, space_file)
    texts = recipe_texts(request.recipes, spaces.registry)
    rows = [spaces.searched(text, row, trials, rule) for text, row in zip(texts, defaults.rows, strict=True)]
    spaces.require_all_used(rows)
    uncached = _try_the_ends(rows, spaces, request, resources)

    jobs: dict[str, Job] = {}
    cells, by_id = [], {job.spec.id: job for job in defaults.jobs}
    targets = defaults.request.targets or []
    order = {target: place for place, target in enumerate(targets)}
    for seed in request.seeds:
        contests = []
        for searched in rows:
            own = list(spaces.trials(searched, seed))
            by_training = zip(*(row.spec.trainings(targets, seed) for row, _ in own), strict=True)
            contests += [(searched, own, specs) for specs in by_training]
        for searched, own, specs in sorted(contests, key=lambda each: order.get(each[2][0].target, 0)):
            first = by_id[specs[0].id]
            features = None if first.spec.method.name in uncached else first.features
            for spec in specs:
                jobs.setdefault(
                    spec.id, first.model_copy(update={"spec": spec, "stages": [], "features": features})
                )
            listed = [Trial(run=spec.id, drawn=values) for spec, (_, values) in zip(specs, own, strict=True)]
            cells.append(
                SearchedCell(
                    spec=_with_all_caveats(specs),
                    stage=searched.row.stage,
                    tuning=searched.tuning,
                    trials=listed,
                )
            )
    summary = " ".join(
        [defaults.summary, f"{trials} trial(s) for each recipe, target and seed.", *_space_texts(rows)]
    )
    return PlannedSearch(cells, dataclasses.replace(defaults, jobs=list(jobs.values()), summary=summary))


@dataclass(frozen=True)
class _Searched:
    text: str
    """The recipe as it was typed."""
    row: Row
    tuning: Tuning


class _Spaces:
    """Works out each row's space from the shared one, its parts' own, and the user's file."""

    def __init__(
        self, request: Request, defaults: Sweep, overrides: Mapping[str, Search | None], file: Path | None
    ) -> None:
        self.registry, self._overrides, self._file = Registry(request.plugins), overrides, file
        self._layers = load_layers(defaults.rows[0].spec.preset, request.config, request.settings)
        for name in overrides:
            try:
                self._require_searchable(name, defaults.rows[0].spec.settings)
            except InputError as error:
                raise InputError(f"{file}: at {name}: {error}") from error

    def searched(self, text: str, row: Row, trials: int, rule: Rule) -> _Searched:
        spec, usual = row.spec, row.spec.all_settings()
        space, origins = shared_space(spec.settings) if spec.method.trains else {}, {}
        for part in (spec.method, spec.weighting):
            declared, fields = self.registry.find(part.name), self.registry.fields(part.name)
            for field, search in declared.search_space.items():
                valid = [*fields, *(row_settings(spec.settings) if part is spec.method else ())]
                name = f"{part.name}.{field.lower()}" if field.lower() in fields else field.lower()
                origins[name] = f"{declared.__name__}.search_space: at {field}"
                if field.lower() not in valid:
                    raise InputError(f"{origins[name]}: {unknown('setting', field, valid)}")
                check_range(search, origins[name])
                space[name] = search
        held = sorted(space.keys() & self._given(text) - self._overrides.keys())
        own = {name: search for name, search in self._overrides.items() if name in usual}
        origins |= {name: f"{self._file}: at {name}" for name in own}
        ranges: Space = {}
        for name, wanted in (space | own).items():
            if wanted and name not in held:
                ranges[name] = around(wanted, usual[name], origins.get(name, name))
                self._require_accepted(text, name, ranges[name], origins.get(name, name))
        file = self._file and self._file.absolute()
        tuning = Tuning(trials=trials, space=ranges, rule=rule.name, held=held, space_file=file)
        return _Searched(text, row, tuning)

    def require_all_used(self, rows: Sequence[_Searched]) -> None:
        known = {name for searched in rows for name in searched.row.spec.all_settings()}
        for name in self._overrides.keys() - known:
            raise InputError(f"{self._file}: at {name}: no recipe has {name.partition('.')[0]}.")

    def trials(self, searched: _Searched, seed: int) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Give each trial's row and drawn settings. The target has no say in them."""
        yield searched.row, {}
        space = searched.tuning.space
        whole = {name: takes_whole_numbers(self._annotation(name)) for name in space}
        for number in range(1, searched.tuning.trials):
            values = {name: draw(name, search, number, seed, whole[name]) for name, search in space.items()}
            recipe = self.resolved(self.typed(searched.text, values))
            row = with_recipe(searched.row, recipe, self._layers.settings())
            resolved = row.spec.all_settings()
            yield row, {name: resolved[name] for name in space}

    def typed(self, text: str, values: Mapping[str, Any]) -> str:
        """Write a recipe with these settings in place of its own."""
        recipe = self.resolved(text)
        parts: Parsed = {choice.name: {} for choice in recipe.choices()}
        parts |= parse(text, self.registry.aliases)
        for name, value in values.items():
            part, _, field = name.rpartition(".")
            carriers = [each for each in parts if field not in self.registry.fields(each)]
            part = part or next((each for each in carriers if field in parts[each]), carriers[0])
            parts[part][field] = as_text(value)
        return "+".join(":".join([part, *map("=".join, own.items())]) for part, own in parts.items())

    def resolved(self, text: str) -> Recipe:
        return resolve(text, self._layers, self.registry)

    def _given(self, text: str) -> set[str]:
        """The settings that the user gave this recipe, by any way."""
        typed = parse(text, self.registry.aliases)
        given = {*self._layers.changes, *(f"{part}.{field}" for part in typed for field in typed[part])}
        own = {choice.name: self.registry.fields(choice.name) for choice in self.resolved(text).choices()}
        split = (name.rpartition(".") for name in given)
        return given | {field for part, _, field in split if part in own and field not in own[part]}

    def _annotation(self, name: str) -> Any:
        part, _, field = name.rpartition(".")
        return self.registry.annotation(part, field) if part else Settings.model_fields[field].annotation

    def _require_searchable(self, name: str, settings: Settings) -> None:
        part, _, field = name.rpartition(".")
        if not part and field not in Settings.model_fields:
            raise unknown("setting", field, row_settings(settings))
        if not part and field not in row_settings(settings):
            raise InputError("it must be the same for every row of a table. Use --set or `bench run --vary`.")
        if part and kind_of(self.registry.find(part)) == "stage":
            raise InputError(
                "validation is scored before any stage, so it can't choose this. Use `bench run --vary`."
            )
        if part and field not in self.registry.fields(part):
            raise unknown(f"setting of {part}:", field, self.registry.fields(part))

    def _require_accepted(self, text: str, name: str, search: Search, where: str) -> None:
        """Refuse a range if the setting refuses one of its ends or choices."""
        for value in search.values:
            try:
                self.resolved(self.typed(text, {name: value}))
            except InputError as error:
                raise InputError(f"{where}: {error}") from error


def _try_the_ends(
    rows: Sequence[_Searched], spaces: _Spaces, request: Request, resources: Resources
) -> set[str]:
    """Plan each row at the ends of its ranges, to spare building each trial. Name the uncached methods."""
    texts = {}
    for searched in rows:
        space = searched.tuning.space
        for place in range(max((len(search.values) for search in space.values()), default=1)):
            ends = {name: search.values[place % len(search.values)] for name, search in space.items()}
            recipe = spaces.resolved(text := spaces.typed(searched.text, ends))
            texts[training_key(recipe)] = text
    try:
        sweep = plan(
            dataclasses.replace(request, recipes=list(texts.values()), seeds=request.seeds[:1]), resources
        )
    except InputError as error:
        file = rows[0].tuning.space_file
        raise InputError(f"At an end of the search space{f' of {file}' if file else ''}: {error}") from error
    return {job.spec.method.name for job in sweep.jobs if not job.features}


def _with_all_caveats(trials: Sequence[RunSpec]) -> RunSpec:
    """Return trial 0's spec, with every caveat that a drawn setting can bring."""
    parts = {}
    for kind in ("method", "weighting"):
        caveats = dict.fromkeys(getattr(spec, kind).caveat for spec in trials)
        parts[kind] = getattr(trials[0], kind).model_copy(update={"caveat": " ".join(filter(None, caveats))})
    return trials[0].model_copy(update=parts)


def _space_texts(rows: Sequence[_Searched]) -> list[str]:
    ranges = dict.fromkeys(f"{n} ({range_text(s)})" for row in rows for n, s in row.tuning.space.items())
    held = sorted({name for row in rows for name in row.tuning.held})
    texts = [f"Searched: {'; '.join(ranges) or 'nothing'}."]
    if stages := sorted({searched.row.stage.name for searched in rows if searched.row.stage}):
        texts.append(
            f"Validation can't choose a stage's settings, so those of {', '.join(stages)} stay as given."
        )
    return texts + [f"Held where you gave them: {', '.join(held)}."] * bool(held)
