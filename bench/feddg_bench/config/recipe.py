"""The recipe grammar: parts joined by `+`, each with `:key=value` settings."""

import re
from collections.abc import Collection, Iterable, Mapping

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
