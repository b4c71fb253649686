"""Choosing stored runs by data set, recipe, setting, target and seed."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, member_settings, split_recipes
from feddg_bench.config.request import rejoin
from feddg_bench.config.values import as_text
from feddg_bench.data.names import key
from feddg_bench.errors import InputError, first_few, unknown
from feddg_bench.results.lines import Line
from feddg_bench.results.rows import Row
from feddg_bench.results.typed import domain_meant, has_setting, means_row, same_value, setting_text
from feddg_bench.store.identity import PartSpec
from feddg_bench.store.plans import SEARCH_SEED
from feddg_bench.system.files import json_digest

Item = TypeVar("Item")
_SHORTEST_DIGEST = 4


@dataclass(frozen=True)
class Filter:
    """Which runs a command reads. An empty field chooses all."""

    datasets: Sequence[str] = ()
    recipes: str | Sequence[str] = ()
    """A list, or `R1,R2`, which is split by what the store says of its parts."""
    targets: Sequence[str] = ()
    seeds: Sequence[int] = ()
    where: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For each setting, the values of which a run must have one."""

    @property
    def is_empty(self) -> bool:
        return not (self.datasets or self.recipes or self.targets or self.seeds or self.where)

    def apply(self, lines: Sequence[Line]) -> list[Line]:
        """Keep the chosen lines. A value that matches nothing is refused, as it may be a typo."""
        rows = self.rows(list(dict.fromkeys(line.recipe for line in lines)))
        lines = [line._replace(recipe=rows[line.recipe]) for line in lines if line.recipe in rows]
        places = list(dict.fromkeys((line.recipe, line.target) for line in lines))
        targets = rejoin(self.targets, {target for _, target in places})
        kept = set(_keep(places, "target", targets, _is_target, lambda place: place[1]))
        lines = [line for line in lines if (line.recipe, line.target) in kept]
        stored = {line.seed for line in lines} - {SEARCH_SEED}
        if absent := [seed for seed in self.seeds if seed not in stored]:
            raise unknown("stored seed", str(absent[0]), map(str, sorted(stored)))
        seeds = set(self.seeds) or stored
        lines = [line for line in lines if line.seed in seeds or line.seed == SEARCH_SEED]
        reported = {line.recipe.key for line in lines if line.seed != SEARCH_SEED}
        return [line for line in lines if line.recipe.key in reported]

    def allows_trial(self, line: Line) -> bool:
        """Tell whether a search's chosen trial has the wanted values of the settings that were searched."""
        settings = line.recipe.settings
        return all(
            line.trial is not None
            and any(same_value(line.drawn.get(name, settings[name]), v) for v in values)
            for name, values in self.where.items()
            if name in line.recipe.searched
        )

    def rows(self, rows: list[Row]) -> dict[Row, Row]:
        """The chosen rows, each with a copy that knows its place among the typed recipes."""
        texts = _recipe_texts(self.recipes, rows)
        datasets = rejoin(self.datasets, {row.spec.data.name for row in rows})
        rows = _keep(rows, "data set", datasets, _is_data_set, lambda row: row.spec.data.name)
        fields = {part.name: list(part.settings) for row in rows for part in row.parts}
        for name, values in member_settings(self.where, fields).items():
            rows = _with_code(rows, values) if name == "code" else _with_setting(rows, name, values)
        if not texts:
            return {row: row for row in rows}
        chosen = {}
        for row in _keep(rows, "recipe", texts, means_row, lambda row: row.stored_label):
            fitting = [place for place, text in enumerate(texts) if means_row(text, row)]
            chosen[row] = replace(row, position=max(fitting, key=lambda place: len(texts[place])))
        return chosen


def ambiguity(problem: str, rows: Sequence[Row]) -> InputError:
    """Word a refusal that gives, for each row, the `--where` flags that choose it: one if that is enough."""
    values = [_filterable(row) for row in rows]
    shared = [name for name in values[0] if name != "track_target" and all(name in own for own in values)]
    texts = {name: [setting_text(name, own[name]) for own in values] for name in shared}
    enough = [name for name in shared if len(set(texts[name])) == len(rows)]
    needed = enough[:1] or [name for name in shared if len(set(texts[name])) > 1]
    others = [] if enough else [part for row in rows for part in row.parts]
    choices = ""
    for place, row in enumerate(rows):
        versioned = [part for part in row.parts if any(_is_other_version(other, part) for other in others)]
        conditions = [texts[name][place] for name in needed]
        conditions += [f"code={part.id[:_SHORTEST_DIGEST]}" for part in versioned]
        choices += "\n  " + shlex.join(word for condition in conditions for word in ("--where", condition))
    return InputError(f"{problem} Choose one with --where, by adding one of these:{choices}")


def _filterable(row: Row) -> dict[str, Any]:
    """All that `--where` can name, but for `code`."""
    data = row.spec.data
    digests = {"data": data.fingerprint[:8], "split": data.split_sha256[:8]}
    if data.class_words:
        digests["class_names"] = json_digest(data.identity[-1])[:8]
    if row.spec.backbone_code:
        digests["backbone_code"] = row.spec.backbone_code[:8]
    return {"preset": row.spec.preset} | row.settings | digests


def _recipe_texts(typed: str | Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Split `R1,R2`, leaving alone the commas inside settings' values."""
    list_settings: dict[str, set[str]] = defaultdict(set, {DEFAULT_METHOD: set(), DEFAULT_WEIGHTING: set()})
    for part in (part for row in rows for part in row.parts):
        lists = {name.lower() for name, value in part.settings.items() if "," in as_text(value)}
        for name in (part.name, *(piece for alias in part.aliases for piece in alias.split("+"))):
            list_settings[name] |= lists
    return rejoin(split_recipes(typed, list_settings), {row.stored_label for row in rows})


def _is_data_set(name: str, row: Row) -> bool:
    return key(name) == key(row.spec.data.name)


def _is_target(name: str, place: tuple[Row, str]) -> bool:
    return domain_meant(name, place[0].spec.data) == place[1]


def _with_setting(rows: list[Row], name: str, values: Sequence[Any]) -> list[Row]:
    def fits(row: Row, value: object) -> bool:
        if name in row.settings:
            # What a search chose is known only later, for each of its cells.
            return name in row.searched or has_setting(row, name, value)
        return _filterable(row)[name] == as_text(value).strip().lower()[: None if name == "preset" else 8]

    having = [row for row in rows if name in _filterable(row)]
    if not having:
        raise unknown("setting", name, sorted({"code", *(name for row in rows for name in _filterable(row))}))
    for value in values:
        if not any(fits(row, value) for row in having):
            stored = sorted({as_text(_filterable(row)[name]) for row in having})
            raise InputError(
                f"No stored run has {name}={as_text(value)}. They have: {first_few(stored, 10)}."
            )
    # Recipes without that part stay, as the baselines of those with it.
    return [row for row in rows if name not in _filterable(row) or any(fits(row, value) for value in values)]


def _with_code(rows: list[Row], codes: Sequence[Any]) -> list[Row]:
    """Leave out the other versions of the parts that these codes name, as tables show them in brackets."""
    parts = {part.id: part for row in rows for part in row.parts}
    chosen = []
    for code in (piece for text in codes for piece in str(text).lower().strip("[] ").split(".")):
        named = [p for p in parts.values() if p.id.startswith(code) or (p.code or "").startswith(code)]
        if len(code) < _SHORTEST_DIGEST or not named:
            stored = sorted(f"{part.id[:_SHORTEST_DIGEST]} ({part.label})" for part in parts.values())
            raise InputError(f"No stored run has code={code}. They have: {first_few(stored, 20)}.")
        chosen += named

    def is_wanted(part: PartSpec) -> bool:
        namesakes = [each for each in chosen if each.name == part.name]
        return not namesakes or not all(_is_other_version(part, each) for each in namesakes)

    return [row for row in rows if all(map(is_wanted, row.parts))]


def _is_other_version(part: PartSpec, other: PartSpec) -> bool:
    """Tell whether two parts of one name differ in what no label shows: code, version, files or defaults."""
    same_code = (part.version, part.code) == (other.version, other.code)
    return part.name == other.name and part.id != other.id and (not same_code or part.label == other.label)


def _keep(
    items: list[Item],
    kind: str,
    wanted: Iterable[str],
    matches: Callable[[str, Item], bool],
    name_of: Callable[[Item], str],
) -> list[Item]:
    """Keep the items that match one of the wanted names, and refuse a name that matches none."""
    names = list(wanted)
    for name in names:
        if not any(matches(name, item) for item in items):
            raise unknown(f"stored {kind}", name, sorted(set(map(name_of, items))))
    return [item for item in items if not names or any(matches(name, item) for name in names)]
