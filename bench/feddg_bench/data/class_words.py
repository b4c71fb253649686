"""What each class is called in a prompt: its own name, or the words that a user's file gives it."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from feddg_bench.data.names import key
from feddg_bench.errors import InputError, first_few
from feddg_bench.system.text import read_text

log = logging.getLogger(__name__)

_SEPARATORS = " \xa0\t,;:="
_QUOTES = "\"'“”‘’"
_WORDNET_ID = re.compile(r"n\d{8}", re.IGNORECASE)


def as_words(name: str) -> str:
    return " ".join(name.replace("_", " ").split())


def class_words(classes: Sequence[str], file: Path | None) -> list[str]:
    """Give each class its words. One that has none, in its name or in the file, is refused."""
    given = _read_words(file.expanduser(), classes) if file else {}
    if wordless := [name for name in classes if name not in given and not _has_words(name)]:
        remedy = f"Add lines to '{file}'," if file else "Give --class-names a file with lines"
        raise InputError(
            f"head=text classifies by the classes' names, and these are no words: {first_few(wordless)}."
            f" {remedy} such as `{wordless[0]},tabby cat`."
        )
    return [given.get(name, as_words(name)) for name in classes]


def _has_words(name: str) -> bool:
    return any(map(str.isalpha, name)) and not _WORDNET_ID.fullmatch(name.strip())


def _read_words(file: Path, classes: Sequence[str]) -> dict[str, str]:
    by_key = {key(name): name for name in classes}
    strangers: list[str] = []
    given: dict[str, str] = {}
    for line in _lines(file):
        # The longest start that names a class, as a class's own name may hold a separator.
        cuts = [place for place, sign in enumerate(f"{line} ") if sign in _SEPARATORS]
        named = [cut for cut in cuts if key(line[:cut].strip(_QUOTES)) in by_key]
        if not named:
            if not (given or strangers) and len(re.split(r"[,;\t]+", line)) > 2:
                raise InputError(
                    f"{file}: the header '{line}' has more columns than the class and its words."
                )
            strangers.append(line)
            continue
        name = by_key[key(line[: named[-1]].strip(_QUOTES))]
        words = as_words(line[named[-1] :].strip(_SEPARATORS + _QUOTES))
        if any(unicodedata.category(sign) == "Cc" for sign in words):
            raise InputError(f"{file}: the line {line!r} holds a control character. Take it out.")
        if not words:
            raise InputError(f"{file}: the line '{line}' gives no words. Write it like `{name},tabby cat`.")
        if given.setdefault(name, words) != words:
            raise InputError(f"{file}: {name} is called both '{given[name]}' and '{words}'. Keep one.")
    if not given:
        raise InputError(
            f"No line of '{file}' starts with one of the classes, which are {first_few(classes)}. Write each"
            f" like `{classes[0]},tabby cat`."
        )
    if strangers:
        log.warning(f"{file}: {len(strangers)} line(s) name no class: {first_few(strangers, 3, ' | ')}")
    return given


def _lines(file: Path) -> Iterator[str]:
    """Yield `CLASS, words` lines, from a text file or from a JSON object."""
    text = read_text(file)
    if file.suffix.lower() != ".json":
        lines = (line.strip().strip(",;") for line in text.split("\n"))
        yield from (line for line in lines if line and not line.startswith("#"))
        return
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except ValueError as error:
        raise InputError(f"'{file}' is not JSON: {error}.") from error
    if not isinstance(pairs, tuple) or not all(isinstance(words, str) for _, words in pairs):
        raise InputError(
            f"""'{file}' must map each class to its words, as in {{"n02123045": "tabby cat"}}."""
        )
    yield from (f"{name}\t{words}" for name, words in pairs)
