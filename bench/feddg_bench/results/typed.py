"""Telling whether what a user has typed means a stored row, value or domain."""

import contextlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, as_stacks, member_settings, parse
from feddg_bench.config.request import rejoin
from feddg_bench.config.settings import CLIP, backbone_fields
from feddg_bench.config.values import as_text, clip_files, content_name, is_content_name, list_items
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.errors import InputError
from feddg_bench.results.rows import Row
from feddg_bench.store.identity import DataSpec

_reader = lru_cache(TypeAdapter)


def means_row(text: str, row: Row) -> bool:
    """Tell whether a typed recipe means this row.

    A part's settings that it leaves out must be at the preset's values. The shared ones may have any,
    because a label doesn't show those that were given by `--set`.
    """
    if text.strip() == row.stored_label:  # Also if its values hold + or :, which can't be parsed.
        return True
    try:
        asked = asked_settings(text, row)
    except InputError:
        return False
    return asked is not None and has_all(row, asked) and row.labelled_of_parts <= asked.keys()


def asked_settings(text: str, row: Row, given: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
    """The settings that a typed recipe asks for on top of `given`, or None if the row has other parts."""
    fields = {part.name: [field.lower() for field in part.settings] for part in row.parts}
    typed = as_stacks(parse(text, {alias: part.name for part in row.parts for alias in part.aliases}), fields)
    unnamed = fields.keys() - typed.keys() - {DEFAULT_METHOD, DEFAULT_WEIGHTING}
    if unnamed or typed.keys() - fields.keys() - {DEFAULT_METHOD}:
        return None
    asked = {}
    for name, value in member_settings(given or {}, fields).items():
        part, _, field = name.rpartition(".")
        if part in fields or not part or name in row.settings:
            asked[row.full_name(part, field) if part in fields else name] = value
    asked |= {row.full_name(part, field): value for part in typed for field, value in typed[part].items()}
    return asked


def has_all(row: Row, settings: Mapping[str, Any]) -> bool:
    return all(has_setting(row, name, value) for name, value in settings.items())


def has_setting(row: Row, name: str, value: object) -> bool:
    """Tell whether a row has this value, once that is resolved as planning resolves it."""
    if name not in row.settings:
        return False
    stored, spec, text = row.settings[name], row.spec, as_text(value).strip()
    if name in spec.data.idle_settings:
        return True
    if name == "backbone" and not spec.settings.has_clip:
        spellings = stored, stored.partition(":")[0] if backbone_fields(stored) else stored.partition(".")[0]
        return text.lower().removeprefix("timm/") in map(str.lower, spellings)
    if name == "clients_per_round" and stored is None:
        return same_value(None, value) or same_value(spec.federation_size, value)
    if name == "clients_per_domain" and (spec.settings.clients or spec.data.natural_clients):
        return False
    if name in ("sources", "val_domains"):
        typed = rejoin(list_items(text), spec.data.domains)
        return set(stored) == {domain_meant(each, spec.data) for each in typed}
    if name == "freeze":
        return set(stored) == set(list_items(text))
    return same_value(stored, value)


def domain_meant(name: str, data: DataSpec) -> str | None:
    """The domain that a typed name or letter stands for."""
    known = KNOWN[data.name].domain(name) if data.name in KNOWN else None
    typed = key(known.name if known else name)
    spellings = zip(data.domains, data.letters, strict=True)
    return next((domain for domain, letter in spellings if typed in (key(domain), key(letter))), None)


def same_value(stored: object, typed: object) -> bool:
    """Tell whether a typed or TOML value means the one that a record holds."""
    text = as_text(typed).strip()
    if isinstance(stored, list):
        items = typed if isinstance(typed, list | tuple) else list_items(text)
        return len(items) == len(stored) and all(map(same_value, stored, items))
    if is_content_name(stored):
        return str(stored).startswith(text) if is_content_name(text) else stored == _name_of_file(text)
    if isinstance(stored, bool | int | float):
        with contextlib.suppress(ValidationError):
            return stored == _reader(bool if isinstance(stored, bool) else float).validate_python(text)
    return as_text(stored).strip().lower() == text.lower()


def setting_text(name: str, value: object) -> str:
    """Write `name=value`, with the start of a file's digest in place of the whole."""
    text = as_text(value)
    return f"{name}={text[: text.rfind(':') + 9] if is_content_name(text) else text}"


def _name_of_file(text: str) -> str | None:
    path = Path(text.removeprefix(CLIP)).expanduser()
    if text.startswith(CLIP) and path.is_dir():
        return _content_name(path.resolve(), *(file.stat().st_ctime_ns for file in clip_files(path)))
    return _content_name(path.resolve(), path.stat().st_ctime_ns) if path.is_file() else None


@lru_cache
def _content_name(path: Path, *changed: int) -> str:
    """Hash a file once for each time that it has changed."""
    return content_name(path)
