"""What the suite files of both formats are checked with."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from feddg_bench.analysis.selection import rule_named
from feddg_bench.config.layers import flatten, overlay
from feddg_bench.data.names import key
from feddg_bench.errors import InputError, unknown
from feddg_bench.system.text import read_toml_with_source

FixedSettings = Annotated[dict[str, Any], AfterValidator(lambda values: overlay({}, flatten(values)))]

_COMMENT_OR_STRING = re.compile(
    r"""
    \#[^\n]*
    | '{3} .*? '{3,5} | ' .*? '
    | "{3} (?:\\.|[^\\])*? "{3,5} | " (?:\\.|[^\\])*? "
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:(?P<control>[befnrt][A-Za-z]*|(?:x|u00|U000000)[01].)|.)")


def read_suite(path: Path) -> dict[str, Any]:
    r"""Return a suite file's values, unless a text has a control character, as `"\textbf"` has a tab."""
    values, text = read_toml_with_source(path)
    # Only the source tells "\newline" from a caption of two lines.
    for string in _COMMENT_OR_STRING.finditer(text):
        if problem := _control_character(string[0]):
            line = text.count("\n", 0, string.start()) + 1
            raise InputError(f"{path}, line {line}: {problem}")
    return values


def _control_character(source: str) -> str | None:
    """Describe the first control character of a TOML string. Real line breaks and indentation are none."""
    for escape in _ESCAPE.finditer(source) if source.startswith('"') else ():
        if escape["control"]:
            return (
                f"in double quotes, TOML reads the start of {escape[0]} as a control character. Put the text"
                " in single quotes, which keep a backslash, or in three of them for several lines."
            )
    if not source.startswith("#") and re.search(r"\S *\t", source):
        return r"a text holds a tab. Use a space, or for LaTeX a backslash in single quotes: '\textbf{Ours}'."
    return None


def one_spelling(values: dict[str, Any]) -> dict[str, Any]:
    """Make the keys blind to case and separators, as the names of data sets and presets are elsewhere."""
    spelt = {key(name): value for name, value in values.items()}
    if len(spelt) < len(values):
        raise InputError(f"Two of {', '.join(values)} are spellings of one name. Keep one.")
    return spelt


class UnknownKey(InputError):
    def __init__(self, name: str, valid: list[str]) -> None:
        super().__init__(str(unknown("key", name, valid)))
        self.key = name


class Strict(BaseModel):
    """A table of a suite file. It refuses a key that it doesn't have, and names the nearest."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: object) -> object:
        if isinstance(values, dict) and (strangers := [k for k in values if k not in cls.model_fields]):
            raise UnknownKey(strangers[0], [name for name in cls.model_fields if name != "source"])
        return values


class SuiteFile(Strict):
    source: str
    """What `bench reproduce` takes to run it."""
    select: Annotated[str, AfterValidator(lambda name: rule_named(name).name)] | None = None
    """The selection rule of its protocol, unless the command names another."""

    @property
    def name(self) -> str:
        return re.sub(r"[^A-Za-z0-9]+", "-", Path(self.source).stem).strip("-") or "suite"

    def problems(self) -> Iterator[tuple[str, object]]:
        """Yield each key whose value doesn't fit the rest of the file, with what is wrong."""
        raise NotImplementedError
