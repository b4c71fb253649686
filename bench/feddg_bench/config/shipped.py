"""Telling the built-in parts' source as it was shipped from an edited one. `make shipped` runs this file."""

import ast
import json
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from feddg_bench.config.imports import parsed
from feddg_bench.system.files import json_digest

ENTRY_POINTS = "feddg_bench.parts"
DIGESTS = Path(__file__).with_suffix(".json")


@cache
def is_built_in_name(name: str) -> bool:
    """Tell whether a name or a title reads like a built-in part's, without loading any."""
    ours = (each for each in entry_points(group=ENTRY_POINTS) if each.module.startswith("feddg_methods."))
    return _letters(name) in {_letters(entry.name) for entry in ours}


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


@cache
def built_in_files() -> dict[Path, str]:
    """The files of the built-in parts and of their base classes, each with its name among the digests."""
    spec = find_spec("feddg_methods")
    assert spec and spec.origin
    methods, harness = Path(spec.origin).resolve().parent, Path(__file__).resolve().parents[1]
    files = {file: f"feddg_methods/{file.relative_to(methods)}" for file in sorted(methods.rglob("*.py"))}
    return {harness / "hooks/parts.py": "feddg_bench/hooks/parts.py"} | files


@cache
def edited_files() -> dict[Path, str]:
    """The built-in files that were added or edited when this process first looked, with their digests."""
    shipped = json.loads(DIGESTS.read_bytes())
    found = {file: _digest(file) for file in built_in_files()}
    return {file: digest for file, digest in found.items() if digest != shipped.get(built_in_files()[file])}


def current_digests() -> str:
    """The text that `DIGESTS` must hold in a release."""
    return json.dumps({name: _digest(file) for file, name in built_in_files().items()}, indent=1) + "\n"


def _digest(file: Path) -> str:
    return json_digest(_outline(parsed(file)))[:16]


def _outline(node: object) -> object:
    """A syntax tree without docstrings, in a form that is the same in every Python, as `ast.dump` is not."""
    if isinstance(node, list):
        return [_outline(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value is not None}
    return [type(node).__name__, {name: value for name, value in fields.items() if value}]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


if __name__ == "__main__":
    DIGESTS.write_text(current_digests(), encoding="utf-8")
