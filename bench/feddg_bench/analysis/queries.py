"""Choosing stored runs by data set, recipe, setting, target and seed."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from feddg_bench.analysis.arranging import arrange
from feddg_bench.analysis.entries import Entry, read_entries
from feddg_bench.analysis.metrics import Metric
from feddg_bench.analysis.recipes import StoredRecipe
from feddg_bench.analysis.results import Group
from feddg_bench.analysis.selection import Rule
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, split_recipes
from feddg_bench.config.request import rejoin
from feddg_bench.config.values import as_text, is_content_name
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.errors import InputError, first_few, unknown
from feddg_bench.store.identity import PartSpec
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

    def apply(self, entries: Sequence[Entry]) -> list[Entry]:
        """Keep the chosen entries. A value that matches nothing is refused, as it may be a typo."""
        recipes = list(dict.fromkeys(entry.recipe for entry in entries))
        texts = recipe_texts(self.recipes, recipes)
        sets = rejoin(self.datasets, {recipe.spec.data.name for recipe in recipes})
        recipes = _keep(recipes, "data set", sets, _is_data_set, lambda recipe: recipe.spec.data.name)
        for name, values in self.where.items():
            recipes = _with_code(recipes, values) if name == "code" else _with_setting(recipes, name, values)
        recipes = _keep(recipes, "recipe", texts, lambda t, r: r.answers_to(t), lambda r: r.stored_label)

        chosen = set(recipes)
        entries = [entry for entry in entries if entry.recipe in chosen]
        places = list(dict.fromkeys((entry.recipe, entry.run.target) for entry in entries))
        targets = rejoin(self.targets, {target for _, target in places})
        kept = set(_keep(places, "target", targets, _is_target, lambda place: place[1]))
        entries = [entry for entry in entries if (entry.recipe, entry.run.target) in kept]
        stored = {entry.run.seed for entry in entries}
        if absent := [seed for seed in self.seeds if seed not in stored]:
            raise unknown("stored seed", str(absent[0]), map(str, sorted(stored)))
        seeds = set(self.seeds) or stored
        return [entry for entry in entries if entry.run.seed in seeds]


def stored_entries(stores: Sequence[Path], chosen: Filter) -> list[Entry]:
    """Read the chosen runs of one or more stores."""
    if not stores:
        raise InputError("Name at least one store of runs.")
    entries = []
    for store in stores:
        if not (found := read_entries(store)):
            raise InputError(
                f"'{store}' holds no readable run. `bench run` makes some, and --results names another store."
            )
        entries += found
    return chosen.apply(entries)


def stored_groups(
    stores: Sequence[Path], chosen: Filter, rule: Rule, metric: Metric | None = None
) -> list[Group]:
    """Read the chosen runs of one or more stores, arranged into tables."""
    groups = arrange(stored_entries(stores, chosen), rule, metric)
    if not groups:
        raise InputError(f"No chosen run has a score under --select {rule.name}.")
    return groups


def where_flags(recipes: Sequence[StoredRecipe]) -> list[str]:
    """For each recipe, `--where` flags that choose it among these: one if that is enough."""
    values = [_filterable(recipe) for recipe in recipes]
    shared = [name for name in values[0] if name != "track_target" and all(name in own for own in values)]
    texts = {name: [setting_text(name, own[name]) for own in values] for name in shared}
    enough = [name for name in shared if len(set(texts[name])) == len(recipes)]
    telling = enough[:1] or [name for name in shared if len(set(texts[name])) > 1]
    others = [] if enough else [part for recipe in recipes for part in recipe.parts]
    flags = []
    for place, recipe in enumerate(recipes):
        versioned = [part for part in recipe.parts if any(_is_other_version(other, part) for other in others)]
        conditions = [texts[name][place] for name in telling]
        conditions += [f"code={part.id[:_SHORTEST_DIGEST]}" for part in versioned]
        flags.append(shlex.join(word for condition in conditions for word in ("--where", condition)))
    return flags


def setting_text(name: str, value: object) -> str:
    """Write `name=value`, with the start of a file's digest in place of the whole."""
    text = as_text(value)
    return f"{name}={text[: text.rfind(':') + 9] if is_content_name(text) else text}"


def _filterable(recipe: StoredRecipe) -> dict[str, Any]:
    """All that `--where` can name, but for `code`."""
    data = recipe.spec.data
    digests = {"data": data.fingerprint[:8], "split": data.split_sha256[:8]}
    digests |= {"class_names": json_digest(data.identity[-1])[:8]} if data.class_words else {}
    digests |= {"backbone_code": code[:8]} if (code := recipe.spec.backbone_code) else {}
    return {"preset": recipe.spec.preset} | recipe.settings | digests


def recipe_texts(typed: str | Sequence[str], recipes: Sequence[StoredRecipe]) -> list[str]:
    """Split `R1,R2`, leaving alone the commas inside settings' values."""
    list_settings: dict[str, set[str]] = defaultdict(set, {DEFAULT_METHOD: set(), DEFAULT_WEIGHTING: set()})
    for part in (part for recipe in recipes for part in recipe.parts):
        lists = {name.lower() for name, value in part.settings.items() if "," in as_text(value)}
        for name in (part.name, *(piece for alias in part.aliases for piece in alias.split("+"))):
            list_settings[name] |= lists
    return rejoin(split_recipes(typed, list_settings), {recipe.stored_label for recipe in recipes})


def _is_data_set(name: str, recipe: StoredRecipe) -> bool:
    return key(name) == key(recipe.spec.data.name)


def _is_target(name: str, place: tuple[StoredRecipe, str]) -> bool:
    data, target = place[0].spec.data, place[1]
    known = KNOWN[data.name].domain(name) if data.name in KNOWN else None
    return key(known.name if known else name) in (key(target), key(data.letters[data.domains.index(target)]))


def _with_setting(recipes: list[StoredRecipe], name: str, values: Sequence[Any]) -> list[StoredRecipe]:
    def fits(recipe: StoredRecipe, value: object) -> bool:
        if name in recipe.settings:
            return recipe.has(name, value)
        return _filterable(recipe)[name] == as_text(value).strip().lower()[: None if name == "preset" else 8]

    having = [recipe for recipe in recipes if name in _filterable(recipe)]
    if not having:
        raise unknown("setting", name, sorted({"code", *(name for r in recipes for name in _filterable(r))}))
    for value in values:
        if not any(fits(recipe, value) for recipe in having):
            stored = sorted({as_text(_filterable(recipe)[name]) for recipe in having})
            raise InputError(
                f"No stored run has {name}={as_text(value)}. They have: {first_few(stored, 10)}."
            )
    # Recipes without that part stay, as the baselines of those with it.
    return [r for r in recipes if name not in _filterable(r) or any(fits(r, value) for value in values)]


def _with_code(recipes: list[StoredRecipe], codes: Sequence[Any]) -> list[StoredRecipe]:
    """Leave out the other versions of the parts that these codes name, as tables show them in brackets."""
    parts = {part.id: part for recipe in recipes for part in recipe.parts}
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

    return [recipe for recipe in recipes if all(map(is_wanted, recipe.parts))]


def _is_other_version(part: PartSpec, other: PartSpec) -> bool:
    """Whether two parts of one name differ in what no label shows: code, version, files or defaults."""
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
