"""Search spaces: the shared one, users' files, and the seeded draws."""

import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feddg_bench.config.layers import normal_key
from feddg_bench.config.settings import Settings
from feddg_bench.errors import InputError
from feddg_bench.hooks.search import Search
from feddg_bench.system.text import read_toml

Space = dict[str, Search]
"""By the settings' names as after `--set`."""

_KINDS = ("log", "linear", "times", "choice")
_DIGITS = 3
_EDGE = 0.05
_FORMS = (
    '{ log = [LOW, HIGH] }, { linear = [LOW, HIGH] }, { times = [LOW, HIGH] }, { choice = [A, B] } or "fixed"'
)


def shared_space(settings: Settings) -> Space:
    """The optimiser's settings that every row searches."""
    rates = {"all": Search.times(0.2, 6), "lora": Search.log(3e-5, 3e-3)}
    # AdamW shrinks a weight by the rate times the decay, which is too little to matter below this range.
    decay = Search.log(0.03, 3) if settings.optimizer == "adamw" else Search.log(1e-6, 1e-2)
    space = {"lr": rates.get(settings.train, Search.log(3e-4, 1e-2)), "weight_decay": decay}
    # Otherwise it would be a second learning rate for the same weights, or one for none.
    if settings.train != "head" and settings.head == "linear":
        space["head_lr_factor"] = Search.choice(1, 3, 10)
    if not settings.local_steps:  # There it would change the budget.
        space["batch_size"] = Search.log(8, 45)
    if settings.train == "lora":
        space["lora_rank"] = Search.choice(4, 8, 16)
    return space


def read_space(path: Path) -> dict[str, Search | None]:
    """Read a user's ranges. None holds a setting fixed."""
    space: dict[str, Search | None] = {}

    def read(table: Mapping[str, Any], prefix: str) -> None:
        for key, value in table.items():
            name = normal_key(prefix + key)
            if isinstance(value, dict) and value and not prefix and "." not in key and not _is_range(value):
                read(value, f"{key}.")
            elif name in space:
                raise InputError(f"{path}: at {name}: it is given twice. Keep one.")
            else:
                space[name] = _read_range(value, f"{path}: at {name}")

    read(read_toml(path), "")
    if not space:
        raise InputError(f"{path} holds no range. Write a line such as lr = {{ log = [1e-4, 1e-2] }}.")
    return space


def _is_range(table: Mapping[str, Any]) -> bool:
    return any(key.lower() in _KINDS and isinstance(value, list) for key, value in table.items())


def _read_range(value: object, where: str) -> Search | None:
    if str(value).strip().lower() == "fixed":
        return None
    if not (isinstance(value, dict) and len(value) == 1 and _is_range(value)):
        raise InputError(f"{where}: write {_FORMS}.")
    ((kind, values),) = value.items()
    search = Search(kind.lower(), tuple(values))
    check_range(search, where)
    return search


def check_range(search: object, where: str) -> None:
    """Refuse a range that nothing can be drawn from."""
    if not isinstance(search, Search):
        raise InputError(
            f"{where}: a range is made by Search.log, Search.linear, Search.times or Search.choice."
        )
    values = search.values
    if search.kind == "choice":
        if not values:
            raise InputError(f"{where}: the choice is empty.")
    elif len(values) != 2 or not all(type(end) in (int, float) and math.isfinite(end) for end in values):
        raise InputError(f"{where}: {search.kind} takes two numbers, the low end and the high end.")
    elif values[0] >= values[1]:
        raise InputError(f"{where}: the range from {values[0]} to {values[1]} is empty or reversed.")
    elif search.kind != "linear" and values[0] <= 0:
        raise InputError(f"{where}: both ends of a {search.kind} range must lie above 0.")


def around(search: Search, usual: object, where: str) -> Search:
    """Turn multiples of a setting's usual value into a range of its own."""
    if search.kind != "times":
        return search
    if not isinstance(usual, int | float) or usual <= 0:
        raise InputError(f"{where}: its value is {usual}, of which there are no multiples. Give a range.")
    return Search.log(*(_rounded(usual * end) for end in search.values))


def draw(name: str, search: Search, trial: int, seed: int, whole: bool = False) -> Any:
    """Draw a setting for one trial and seed. It has its own generator, so no other setting can move it."""
    share = random.Random(f"{trial} {seed} {name}").random()
    if search.kind == "choice":
        return search.values[int(share * len(search.values))]
    low, high = search.values
    value = low + share * (high - low) if search.kind == "linear" else low * (high / low) ** share
    if whole:
        return min(max(round(value), math.ceil(low)), math.floor(high))
    # Few digits, so that a chosen value can be typed. A narrow range needs more.
    digits = _DIGITS + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(max(_rounded(value, digits), low), high)


def is_at_edge(search: Search, value: Any) -> bool:
    """Whether a value lies in the outer 5% of its range, so that a better one may lie beyond."""
    if search.kind == "choice":
        return False
    low, high = search.values
    linear = search.kind == "linear"
    share = (value - low) / (high - low) if linear else math.log(value / low) / math.log(high / low)
    return not _EDGE < share < 1 - _EDGE


def range_text(search: Search) -> str:
    if search.kind == "choice":
        return "one of " + ", ".join(map(str, search.values))
    low, high = search.values
    return f"{'uniform' if search.kind == 'linear' else 'log-uniform'} from {low:g} to {high:g}"


def _rounded(value: float, digits: int = _DIGITS) -> float:
    return float(f"{value:.{digits}g}")
