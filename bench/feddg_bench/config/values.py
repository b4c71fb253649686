"""A setting's value in its three forms: as it is typed, as code reads it, and as records hold it."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from feddg_bench.config.settings import CLIP
from feddg_bench.errors import InputError, missing, unknown
from feddg_bench.system.files import file_digest, json_digest

CLIP_CONFIG = "open_clip_config.json"


def convert(name: str, value: object, annotation: Any) -> Any:
    """Turn a typed-in or TOML value into the annotated type, or say why it doesn't fit."""
    given = value
    if isinstance(value, str):
        value = value.strip()
        if get_origin(annotation) is Literal:
            choices = {str(choice).lower(): choice for choice in get_args(annotation)}
            if value.lower() not in choices:
                raise unknown(f"value of {name}:", value, choices)
            return choices[value.lower()]
        if value.lower() == "none" and type(None) in get_args(annotation):
            return None
        if is_list(annotation) and str not in _alternatives(annotation):
            value = list_items(value)
    try:
        result = TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].lower().removeprefix("value error, ")
        raise InputError(f"Bad setting {name}={given}: {problem}.") from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise InputError(f"Bad setting {name}={given}: it takes a number.")
    numbers = result if isinstance(result, list | tuple) else [result]
    if any(isinstance(number, float) and not math.isfinite(number) for number in numbers):
        raise InputError(f"Bad setting {name}={given}: it must be finite.")
    if isinstance(result, Path):
        if not result.expanduser().is_file():
            raise missing(f"file for {name}", result.expanduser())
        return result.expanduser().absolute()  # The Hub's cache links to files that have no suffix.
    return result


def is_list(annotation: Any) -> bool:
    """Whether a setting of this type can hold several values."""
    return any(
        isinstance(kind, type)
        and issubclass(kind, Collection)
        and not issubclass(kind, str | bytes | Mapping)
        for kind in _alternatives(annotation)
    )


def _alternatives(annotation: Any) -> list[Any]:
    """The bare types that an annotation allows: `[tuple, NoneType]` for `tuple[int, ...] | None`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        members = arguments[:1] if origin is Annotated else arguments
        return [kind for member in members for kind in _alternatives(member)]
    return [origin or annotation]


def list_items(text: str) -> list[str]:
    """Read `a,b`, `[a, b]` or `none`."""
    is_enclosed = text[:1] + text[-1:] in ("[]", "()")  # A pattern such as blocks.[0-8] keeps its bracket.
    items = [] if text.lower() == "none" else (text[1:-1] if is_enclosed else text).split(",")
    return [item.strip(" '\"") for item in items if item.strip()]


def as_text(value: object) -> str:
    """Write a value as it is typed after `--set KEY=`."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def content_name(path: Path) -> str:
    """The name that stands for a file, or for the folder of a CLIP model, in ids and records."""
    if path.is_dir():
        return f"{CLIP}sha256:{json_digest({file.name: file_digest(file) for file in clip_files(path)})[:16]}"
    return f"sha256:{file_digest(path)}"


def clip_files(folder: Path) -> list[Path]:
    """The files in a folder that open_clip may read."""
    weights = (".safetensors", ".bin", ".pth")
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.name == CLIP_CONFIG or path.suffix in weights)


def is_content_name(value: object) -> bool:
    return str(value).startswith(("sha256:", f"{CLIP}sha256:"))


def portable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give values the form that records hold: a file is known by its content, never by its path."""
    return {
        key: content_name(value) if isinstance(value, Path) else to_jsonable_python(value)
        for key, value in values.items()
    }


def takes_whole_numbers(annotation: Any) -> bool:
    kinds = _alternatives(annotation)
    return int in kinds and float not in kinds
