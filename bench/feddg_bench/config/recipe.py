"""The recipe grammar: parts joined by `+`, each with `:key=value` settings."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from feddg_bench.config.layers import normal_key
from feddg_bench.errors import InputError

DEFAULT_METHOD = "fedavg"
DEFAULT_WEIGHTING = "size"
"""What a recipe means when it names none."""
CLIP_BASELINE = "zero-shot"
"""The row that a table of CLIP's methods is told to have."""

Parsed = dict[str, dict[str, str]]
"""Each part's name, with the settings typed after it."""

# A plus sign that is not the sign of an exponent, as in 1e+3.
_PLUS = re.compile(r"(?<![\d.][eE])\+|\+(?!\d)")
_LAST_SETTING = re.compile(r"(?:^|\+)(?P<part>[^+:]*)(?::(?:[^+]|\+\d)*)?:(?P<key>[^:=+]*)=(?P<value>[^:]*)$")


def part_name(text: str) -> str:
    return text.strip().lower().replace("_", "-")


def split_recipes(recipes: str | Iterable[str], list_settings: Mapping[str, Collection[str]]) -> list[str]:
    """Split `R1,R2` at the commas that end a recipe. A list of recipes is split no further.

    `list_settings` gives every known part its settings that take a list. Such a value runs on to its
    closing bracket, or without brackets up to the next word that names a part.
    """
    if not isinstance(recipes, str):
        return [recipe.strip() for recipe in recipes if recipe.strip()]
    found: list[str] = []
    for piece in filter(None, map(str.strip, recipes.split(","))):
        if found and _continues(found[-1], piece, list_settings):
            found[-1] += f",{piece}"
        else:
            found.append(piece)
    return found


def _continues(recipe: str, piece: str, list_settings: Mapping[str, Collection[str]]) -> bool:
    last = _LAST_SETTING.search(recipe)
    if not last or _PLUS.search(last["value"]):
        return False
    if "[" in last["value"]:
        return "]" not in last["value"]
    takes_a_list = normal_key(last["key"]) in list_settings.get(part_name(last["part"]), ())
    return takes_a_list and part_name(re.split("[:+]", piece)[0]) not in list_settings


def parse(recipe: str, aliases: Mapping[str, str] | None = None) -> Parsed:
    """Read one recipe. `aliases` maps other spellings, such as `a+b`, to their parts' names."""
    parts: Parsed = {}
    for piece in _PLUS.split(recipe):
        head, *assignments = piece.split(":")
        name = part_name(head)
        if not name:
            raise InputError(f"The recipe '{recipe}' has an empty part. Write it like fedsr+ga.")
        if "=" in name:
            raise InputError(
                f"'{piece.strip()}' is a setting with no part. Write it like fedsr:l2=0.1:cmi=0."
            )
        if name in parts:
            raise InputError(f"The recipe '{recipe}' names {name} twice.")
        parts[name] = _settings(name, assignments, recipe)
    for alias, name in (aliases or {}).items():
        pieces = [part_name(piece) for piece in alias.split("+")]
        if set(pieces) <= parts.keys() and name not in parts:
            typed = [f"{key}={value}" for piece in pieces for key, value in parts.pop(piece).items()]
            parts[name] = _settings(name, typed, recipe)
    return parts


def as_stacks(parts: Parsed, fields: Mapping[str, Collection[str]]) -> Parsed:
    """Read a stack's own name, `a-b`, as `a+b`. `fields` gives every known part its settings."""
    found: Parsed = {}
    for name, settings in parts.items():
        members = _members(name, fields)
        if twice := found.keys() & members:
            raise InputError(f"The recipe names {min(twice)} twice.")
        for member in members:
            found[member] = {k: v for k, v in settings.items() if _owner(k, members, fields) == member}
    return found


def member_settings(values: Mapping[str, Any], fields: Mapping[str, Collection[str]]) -> dict[str, Any]:
    """Give each setting `a-b.FIELD` to the member of that stack that has the field."""
    split = ((*key.rpartition("."), value) for key, value in values.items())
    return {
        _owner(field, _members(part, fields), fields) + dot + field: value
        for part, dot, field, value in split
    }


def _members(name: str, fields: Mapping[str, Collection[str]]) -> list[str]:
    return name.split("-") if name not in fields and set(name.split("-")) <= fields.keys() else [name]


def _owner(field: str, members: Sequence[str], fields: Mapping[str, Collection[str]]) -> str:
    owners = [member for member in members if field in fields.get(member, ())]
    if len(owners) > 1:
        raise InputError(f"{' and '.join(owners)} both have {field}. Write the stack as {'+'.join(members)}.")
    return (owners or members)[0]


def with_parts(recipe: str, added: str) -> str:
    """Add to a recipe those of these parts that it doesn't have."""
    own = parse(recipe)
    pieces = (piece.strip() for piece in _PLUS.split(added) if added)
    return "+".join([recipe, *(piece for piece in pieces if not parse(piece).keys() <= own.keys())])


def _settings(part: str, assignments: Iterable[str], recipe: str) -> dict[str, str]:
    settings = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        if not key.strip() or not value.strip():
            raise InputError(f"'{assignment}' in '{recipe}' is not KEY=VALUE. Write it like fedprox:mu=0.01.")
        if normal_key(key) in settings:
            raise InputError(f"The recipe '{recipe}' sets {part}.{normal_key(key)} twice.")
        settings[normal_key(key)] = value.strip()
    return settings
