"""How a preset, a file and flags combine into settings."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from feddg_bench.config.settings import CLIP, Settings
from feddg_bench.config.values import convert
from feddg_bench.errors import InputError, unknown
from feddg_bench.system.text import read_toml

PRESETS = ("demo", "cpu", "paper", "probe", "clip")
_HINTS = get_type_hints(Settings, include_extras=True)


def normal_key(key: str) -> str:
    """Give a name its one spelling: `Zero_Shot.Final-LR` is `zero-shot.final_lr`."""
    part, dot, field = key.strip().lower().rpartition(".")
    return f"{part.strip().replace('_', '-')}{dot}{field.strip().replace('-', '_').replace(' ', '_')}"


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn `{"ga": {"step": 1}}` into `{"ga.step": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        entries = flatten(value, f"{prefix}{key}.") if nested else {normal_key(prefix + key): value}
        if twice := sorted(flat.keys() & entries.keys()):
            raise InputError(f"The setting {twice[0]} is given twice. Keep one.")
        flat |= entries
    return flat


@dataclass(frozen=True)
class Layers:
    """A preset, and the user's changes to it. Keys with a dot belong to a recipe's parts."""

    preset: Mapping[str, Any]
    changes: Mapping[str, Any]
    config: Path | None = None
    """The user's file, and below the keys that come from it, so that errors can name it."""
    from_config: frozenset[str] = frozenset()

    def settings(self) -> Settings:
        values = overlay(self.preset, self.changes)
        return Settings(**{key: value for key, value in values.items() if "." not in key})


def shared_value(name: str, value: object) -> Any:
    """Check and convert the value of a setting that belongs to no part."""
    if name not in Settings.model_fields:
        raise unknown("setting", name, Settings.model_fields)
    return convert(name, value, _HINTS[name])


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Check `above`, and let it override `below`."""
    checked = {key: value if "." in key else shared_value(key, value) for key, value in above.items()}
    if checked.get("clients") and checked.get("clients_per_domain", 1) > 1:
        raise InputError("Give clients, which is the total, or clients_per_domain, not both.")
    for given, other in itertools.permutations(("clients", "clients_per_domain")):
        if checked.get(given):
            below = {key: value for key, value in below.items() if key != other}
    lengths = [key for key in ("local_epochs", "local_steps") if checked.get(key) is not None]
    if len(lengths) > 1:
        raise InputError("Give local_epochs or local_steps, not both.")
    if lengths:
        checked = {"local_epochs": None, "local_steps": None} | checked
    elif checked.keys() & {"local_epochs", "local_steps"}:
        raise InputError("Give a number for local_epochs or for local_steps.")
    return {**below, **checked}


def read_config(path: Path) -> dict[str, Any]:
    """Read settings from a TOML file. Files that it names are relative to it."""
    values = read_toml(path)
    try:
        flat = flatten(values)
        for key, value in flat.items():
            if key != "prompt" and isinstance(value, str):
                flat[key] = _beside(path, value.replace("\\", "/")) or value
        return overlay({}, flat)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _beside(config: Path, name: str) -> str | None:
    """Find the file, or the folder of a CLIP model, that a value names beside its settings file."""
    found = config.parent / name.removeprefix(CLIP)
    if name.startswith(CLIP):
        return f"{CLIP}{found.absolute()}" if found.is_dir() else None
    return str(found) if found.suffix and found.is_file() else None


@cache
def preset_settings(preset: str) -> Settings:
    return load_layers(preset, None, {}).settings()


def load_layers(preset: str, config: Path | None, flags: Mapping[str, Any]) -> Layers:
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    base = {"copies": "skip"} | read_config(Path(__file__).parent / "presets" / f"{preset}.toml")
    filed, flagged = read_config(config) if config else {}, flatten(flags)
    return Layers(base, overlay(filed, flagged), config, frozenset(filed.keys() - flagged.keys()))
