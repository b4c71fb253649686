"""JSON files that carry a format version and a checksum."""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from feddg_bench.errors import InputError
from feddg_bench.store.migrations.documents import upgrade
from feddg_bench.system.files import canonical_json, json_digest, write_atomically

log = logging.getLogger(__name__)
Model = TypeVar("Model", bound=BaseModel)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Damaged(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"'{path}' is damaged: {reason}.")
        self.path = path


def format_of(model: type[BaseModel]) -> int:
    """Return the version that a kind of document is written in."""
    return getattr(model, "FORMAT", 1)


def _head(body: bytes, format: int) -> bytes:
    return f'{{"format": {format}, "sha256": "{hashlib.sha256(body).hexdigest()}", "body": '.encode()


def as_bytes(document: BaseModel) -> bytes:
    body = canonical_json(json.loads(document.model_dump_json()))
    return _head(body, format_of(type(document))) + body + b"}\n"


def write(path: Path, document: BaseModel) -> None:
    write_atomically(path, as_bytes(document))


def is_ours_or_absent(path: Path) -> bool:
    """Tell whether a document can be written here without replacing a user's file."""
    return not path.exists() or bool(re.match(rb'\{"format": \d+, "sha256": "', path.read_bytes()))


def read(path: Path, model: type[Model]) -> Model | None:
    """Read and check a document, and give it today's shape. Return None if there is no such file."""
    newest = format_of(model)
    try:
        format, body = _checked_body(path, newest)
        if format == newest:
            return model.model_validate_json(body)
        return model.model_validate(upgrade(model.__name__, format, from_json(body)))
    except FileNotFoundError:
        return None
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        if isinstance(error, ValidationError) and error.errors()[0]["type"] == "extra_forbidden":
            raise InputError(f"'{path}' has settings of a newer feddg-bench. Upgrade to read it.") from error
        raise Damaged(path, "it is cut short, or is not one of our files") from error


def _checked_body(path: Path, newest: int) -> tuple[int, bytes]:
    """Return a file's format and its body as JSON, unless it is newer or fails its checksum."""
    content = path.read_bytes()
    # A file that is just as we wrote it can be checked without parsing it twice.
    body = content[len(_head(b"", newest)) : -2]
    for format in range(newest, 0, -1):
        if content == _head(body, format) + body + b"}\n":
            return format, body
    stored = json.loads(content)
    if stored["format"] > newest:
        raise InputError(
            f"'{path}' has format {stored['format']}, from a newer feddg-bench. Upgrade to read it."
        )
    if stored["sha256"] != json_digest(stored["body"]):
        raise Damaged(path, "its content doesn't match its checksum")
    return stored["format"], canonical_json(stored["body"])


def read_or_none(path: Path, model: type[Model]) -> Model | None:
    """Read a document whose damage costs no result, and take a damaged one for absent."""
    try:
        return read(path, model)
    except Damaged:
        return None


def set_aside(damage: Damaged) -> None:
    """Move a damaged file out of the way, and say that its work will be done again."""
    log.warning(f"{damage} It is kept with the ending .damaged, and its work will be done again.")
    mark_damaged(damage.path)


def mark_damaged(path: Path) -> None:
    if path.exists():
        path.replace(path.with_name(path.name + ".damaged"))
