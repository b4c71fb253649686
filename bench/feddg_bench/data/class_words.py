"""What each class is called in a prompt: its own name, or the words that a user's file gives it."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from feddg_bench.data.names import QUOTES, key
from feddg_bench.data.readers.delimited import NoHeader, read_table, without_decimals
from feddg_bench.errors import InputError, first_few
from feddg_bench.system.text import read_text

log = logging.getLogger(__name__)

_SEPARATORS = " \xa0\t,;:="
_WORDS_COLUMN = ("name", "words", "classname", "labelname", "categoryname")
_WORDNET_ID = re.compile(r"n\d{8}", re.IGNORECASE)
_ID = re.compile(r"n\d{8}|\d+(\.\d+)?", re.IGNORECASE)
_ONE_QUOTED_FIELD = re.compile(rf"[{QUOTES}](?!.*[{QUOTES}](\s*[,;\t]|\s+[{QUOTES}]).).*[{QUOTES}]")
_OTHER_DIVIDER = re.compile(r"\t|\||^[-–—>]+\s|(^|\s)#\s")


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
    classless_lines: list[str] = []
    given: dict[str, str] = {}
    fields: dict[str, tuple[str, str]] = {}
    for line in _lines(file):
        # The longest start that names a class, as a class's own name may hold a separator.
        cuts = [place for place, sign in enumerate(f"{line} ") if sign in _SEPARATORS]
        named = [cut for cut in cuts if key(line[:cut].strip(QUOTES)) in by_key]
        if not named:
            if not (given or classless_lines) and len(re.split(r"[,;\t]+", line)) > 2:
                return _read_columns(file, classes)
            classless_lines.append(line)
            continue
        start = line[: named[-1]].rstrip()
        name, rest = by_key[key(start.strip(QUOTES))], line.removeprefix(start)
        text = rest.lstrip(_SEPARATORS)
        fields[line] = rest.removesuffix(text), text.rstrip(_SEPARATORS)
        words = as_words(text.strip(_SEPARATORS + QUOTES))
        if any(unicodedata.category(sign) == "Cc" for sign in words):
            raise InputError(f"{file}: the line {line!r} holds a control character. Take it out.")
        if not words:
            raise InputError(f"{file}: the line '{line}' gives no words. Write it like `{name},tabby cat`.")
        if given.setdefault(name, words) != words:
            raise InputError(f"{file}: {name} is called both '{given[name]}' and '{words}'. Keep one.")
    if not given:
        if classless_lines and key(re.split(r"[,;\t]", classless_lines[0])[0].strip(QUOTES)) in _WORDS_COLUMN:
            return _read_columns(file, classes)
        raise InputError(
            f"No line of '{file}' starts with one of the classes, which are {first_few(classes)}. Write each"
            f" like `{classes[0]},tabby cat`."
        )
    _refuse_further_fields(file, fields)
    # Classes that are numbers may stand for other numbers, as SVHN's 10 does for 0.
    if not any(_has_words(words) or (name + words).isdigit() for name, words in given.items()):
        raise InputError(f"{file}: lines such as '{next(iter(fields))}' give a number or an id, not words.")
    if classless_lines:
        shown = first_few(classless_lines, 3, " | ")
        log.warning(f"{file}: {len(classless_lines)} line(s) name no class: {shown}")
    return given


def _read_columns(file: Path, classes: Sequence[str]) -> dict[str, str]:
    """Read a table by its header. The classes are in the column that lists all which need words."""
    try:
        header, records = read_table(file, {"name": _WORDS_COLUMN})
    except NoHeader as error:
        raise InputError(f"{error} Call the column of the classes' words `name`.") from None
    rows, at = [cells for _, cells in records], header.required["name"]
    by_key, needy = {key(name): name for name in classes}, {name for name in classes if not _has_words(name)}
    readings = {}
    for index, column in enumerate(header.names):
        pairs = {(by_key.get(key(without_decimals(row[index]))), as_words(row[at])) for row in rows}
        pairs_of_classes = sorted((name, words) for name, words in pairs if name)
        reading = dict(pairs_of_classes)
        if index != at and reading and len(reading) == len(pairs_of_classes) and needy <= reading.keys():
            readings[column] = reading
    if not readings:
        raise InputError(
            f"{file}: none of the columns {first_few(header.names, 10)} lists each of the classes"
            f" {first_few(sorted(needy) or classes)} once."
        )
    (column, reading), *others = readings.items()
    if any(other != reading for _, other in others):
        raise InputError(
            f"{file}: the columns {first_few(list(readings))} could each be the class. Keep one."
        )
    log.info(f"{file.name}: '{column}' has the classes, and '{header.names[at]}' their words.")
    return reading


def _refuse_further_fields(file: Path, fields: Mapping[str, tuple[str, str]]) -> None:
    """Refuse a field that would join a class's words. Each line comes with its separator and what follows."""
    unquoted = {line: pair for line, pair in fields.items() if not _ONE_QUOTED_FIELD.fullmatch(pair[1])}
    faulty = [line for line, pair in unquoted.items() if _has_several_fields(*pair)]
    # Where spaces divide both fields and words, a column of numbers shows only in that every line has it.
    spaced = {line: text.split() for line, (gap, text) in unquoted.items() if not gap.strip(" \xa0")}
    for end in (0, -1):
        if all(len(words) > 1 and _ID.fullmatch(words[end]) for words in spaced.values()):
            faulty += spaced
    if faulty:
        raise InputError(
            f"{file}: the line {faulty[0]!r} has more fields than the class and its words. Remove the others,"
            " such as an index. If all of it is the class's words, put those in double quotes."
        )


def _has_several_fields(separator: str, text: str) -> bool:
    """Tell whether the text after a class's name is divided again, as it is from that name."""
    if _OTHER_DIVIDER.search(text):
        return True
    if sign := separator.strip()[:1]:
        # In "10,ten, or X", the space shows that the second comma is part of the words.
        return sign in (text if separator.endswith(" ") else text.replace(f"{sign} ", ""))
    if "\t" in separator:
        return False
    is_aligned = "  " in separator and "  " in text
    return is_aligned or ("_" in text and " " in text.replace(", ", ""))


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
    yield from (f'{name}\t"{words}"' for name, words in pairs)
