"""Reading text files as people save them, up to stated limits."""

import logging
import re
import tomllib
from pathlib import Path
from typing import Any

from feddg_bench.errors import InputError, missing

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 256_000_000
MAX_LINE_LENGTH = 100_000
MAX_TOML_LINE_LENGTH = 4096
MAX_NESTED_BYTES = 1_000_000
"""For TOML and YAML, as is the next."""
MAX_DEPTH = 16

_WESTERN_ENCODINGS = ["windows-1252", "latin-1"]


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES, max_line_length: int = MAX_LINE_LENGTH) -> str:
    """Return a file's text, with every kind of line end turned into a newline."""
    # The byte-order mark decides, then our order. charset-normalizer guesses, and errs on short files.
    from bs4.dammit import UnicodeDammit

    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise missing("file", path) from None
    except OSError as error:
        raise InputError(f"Can't read '{path}': {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise InputError(f"'{path}' is larger than {max_bytes / 1e6:g} MB, the limit for a file of its kind.")

    decoded = UnicodeDammit(raw or b"\n", user_encodings=["utf-8", *_WESTERN_ENCODINGS])
    if decoded.original_encoding in _WESTERN_ENCODINGS:
        log.warning(
            f"'{path}' is not UTF-8, and is read as Western European text. If it isn't, save it as UTF-8."
        )
    text = (decoded.unicode_markup or "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > max_line_length:
            raise InputError(
                f"{path}, line {number}: a line may have at most {max_line_length:,} characters."
            )
    return text


def read_toml(path: Path) -> dict[str, Any]:
    """Return a TOML file's values."""
    return read_toml_with_source(path)[0]


def read_toml_with_source(path: Path) -> tuple[dict[str, Any], str]:
    text = read_text(path, MAX_NESTED_BYTES, MAX_TOML_LINE_LENGTH)
    # Text pasted from a web page has no-break spaces, which TOML doesn't count as spaces.
    text = re.sub(r"(?m)^([^\"'\n]*)", lambda bare: bare[1].replace("\xa0", " "), text)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "Put text in quotes, and Windows paths and LaTeX in single quotes."
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from error
    except RecursionError:
        raise _too_deep(path) from None
    if _nests_deeper_than(values, MAX_DEPTH):
        raise _too_deep(path)
    return values, text


def read_yaml_header(path: Path) -> Any:
    """Return the values between the two `---` at the top of a Markdown file, or {} if it has none."""
    import yaml

    lines = read_text(path, max_line_length=MAX_TEXT_BYTES).lstrip().split("\n")
    fences = [number for number, line in enumerate(lines) if line.rstrip() == "---"]
    if len(fences) < 2 or fences[0] != 0:
        return {}
    header = "\n".join(lines[: fences[1]])
    if len(header.encode()) > MAX_NESTED_BYTES:
        raise InputError(f"The header of '{path}' is larger than {MAX_NESTED_BYTES / 1e6:g} MB, the limit.")
    try:
        depth = 0
        for event in yaml.parse(header, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_deep(path)
        return yaml.safe_load(header)
    except yaml.YAMLError as error:
        log.warning(
            f"The header of '{path}' is not valid YAML, and is not used: {' '.join(str(error).split())}"
        )
        return {}


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} nests tables or lists more than {MAX_DEPTH} deep, which is the limit.")


def _nests_deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper_than(member, levels - 1) for member in members)
