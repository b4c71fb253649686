"""Write the manual's two reference pages from the code: `make docs`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import typer

import feddg_bench
from feddg_bench.cli.main import app
from feddg_bench.config.study import Resources, Study, flags_of
from feddg_bench.hooks.parts import Part
from feddg_bench.hooks.views import LocalData
from feddg_bench.models.export import Classifier

NOTICE = "<!-- Generated from the code by docs/generate.py. Edit the code, and run `make docs`. -->"

COMMANDS = """# Commands

This page has the text of every `--help`. A flag with … may be repeated. `python -m feddg_bench` is the same
as `bench`, and `bench --version` prints the version. Every command takes `--traceback`, which shows where an
error was raised. [Settings](settings.md) lists the settings that `--set` takes."""

API = """# Python API

Import these names from `feddg_bench`. Three are not exported: your parts inherit from `Part`, and you are
handed `LocalData` and `Classifier`. [Extending](extending.md) shows the hooks at work, and
[Running](running.md#from-python) has a first script.

| Type | Meaning |
|---|---|
| `Tensors` | `dict[str, Tensor]`, the form of everything that is sent, merged or stored |
| `AnyPath` | A string or a path |
| `Names` | Strings, or one string with commas |
| `Settings` | Has each [setting](settings.md) as an attribute, and `learning_rate(round)` |"""

SECTIONS = {
    "Training and reading results": "run tune report load_model Classifier InputError RunError",
    "Parts": "Part Method Auxiliary Weighting Stage Backbone Search check_conformance",
    "What a hook is handed": (
        "Network Batch Client LocalData Server Update Federation Setup TextEncoder Score"
    ),
    "Tensors": "average read_weights",
    "Watching runs": "Observer RunInfo",
}
"""The order of the page. A public name that is not listed stands at its end."""


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [headings, *rows]]
    return "\n".join([f"| {lines[0]} |", "|---" * len(headings) + "|", *(f"| {x} |" for x in lines[1:])])


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def contents(headings: Iterable[str]) -> str:
    return ", ".join(f"[{heading}](#{heading.lower().replace(' ', '-')})" for heading in headings)


# The commands


def leaves(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from leaves(subcommand, f"{name} {word}")


def flag_row(parameter: Any) -> list[str]:
    if parameter.param_type_name == "argument":
        usage = parameter.metavar or parameter.name.upper()
    else:
        usage = parameter.opts[0] + ("" if parameter.is_flag else f" {parameter.metavar}")
    meaning, _, default = one_line(parameter.help).partition(" Default: ")
    if parameter.required:
        default = "Required"
    elif parameter.default is not False and parameter.default not in (None, ""):
        default = f"`{parameter.default}`"
    repeats = " …" if parameter.multiple else ""
    # Bare dollars could be read as mathematics.
    return [
        f"`{usage}`{repeats}",
        meaning.removesuffix("."),
        re.sub(r"\$\w+", r"`\g<0>`", default).rstrip("."),
    ]


def flag_table(parameters: Iterable[Any]) -> str:
    return table(["Flag", "Meaning", "Default"], (flag_row(p) for p in parameters if p.name != "traceback"))


def commands_page() -> Iterator[str]:
    commands = dict(leaves(typer.main.get_command(app), "bench"))
    sweep = {*flags_of(Study), *flags_of(Resources), "dataset", "reports", "dry_run"}
    yield COMMANDS
    yield table(
        ["Command", "Purpose"], ([contents([name]), one_line(c.help)] for name, c in commands.items())
    )
    for name, command in commands.items():
        trains = sweep <= {parameter.name for parameter in command.params}
        yield f"## {name}"
        yield one_line(command.help) + (
            " It also takes the [training flags](#training-flags)." if trains else ""
        )
        yield flag_table(p for p in command.params if not (trains and p.name in sweep))
    yield "## Training flags"
    yield flag_table(p for p in commands["bench run"].params if p.name in sweep)


# The Python API. Annotations are read from the source, since their reprs differ between Pythons.


def definition(public: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(public))).body[0]


def signature(function: Any) -> tuple[list[str], str]:
    """The arguments, with their annotations as written and their defaults' values, and the return's arrow."""
    node, arguments = definition(function), []
    types = {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and not any(text[0] == "*" for text in arguments):
            arguments.append("*")
        if types[name]:
            stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
            value = str(parameter.default) if isinstance(parameter.default, Path) else parameter.default
            default = "" if value is parameter.empty else f" = {value!r}"
            arguments.append(f"{stars}{name}: {annotation(types[name])}{default}")
    return arguments, f" -> {annotation(node.returns)}"


def annotation(node: Any) -> str:
    return node.value if isinstance(getattr(node, "value", None), str) else ast.unparse(node)


def function_entry(function: Any) -> Iterator[str]:
    arguments, arrow = signature(function)
    line = f"{function.__name__}({', '.join(arguments)}){arrow}"
    broken = "".join([f"{function.__name__}(\n", *(f"    {each},\n" for each in arguments), f"){arrow}"])
    yield f"```python\n{line if len(line) <= 100 else broken}\n```"
    yield inspect.getdoc(function) or ""


def field_rows(body: list[Any]) -> Iterator[list[str]]:
    """List the annotated attributes, each with the string that follows it."""
    for node, following in zip_longest(body, body[1:]):
        if isinstance(node, ast.AnnAssign):
            name = ast.unparse(node.target).removeprefix("self.")
            kind = re.sub(r"^ClassVar\[(.*)\]$", r"\1", annotation(node.annotation))
            literal = isinstance(node.value, ast.Constant | ast.Tuple | ast.Dict)
            text = following.value.value if isinstance(getattr(following, "value", 0), ast.Constant) else ""
            if not name.startswith("_"):
                yield [
                    f"`{name}: {kind}{f' = {ast.unparse(node.value)}' if literal else ''}`",
                    one_line(text),
                ]


def class_entry(cls: Any) -> Iterator[str]:
    node = definition(cls)
    functions = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    bases = [f"Its base class is `{base}`." for base in map(ast.unparse, node.bases) if base != "Protocol"]
    yield "\n".join([ast.get_docstring(node) or "", *bases]).strip()
    constructor = functions["__init__"].body if "__init__" in functions else []
    if fields := [*field_rows(node.body), *field_rows(constructor)]:
        yield table(["Attribute", "Meaning"], fields)
    methods = []
    for name in (name for name in functions if not name.startswith("_")):
        arguments, arrow = signature(getattr(cls, name))
        methods.append(
            [f"`{name}({', '.join(arguments)}){arrow}`", one_line(ast.get_docstring(functions[name]))]
        )
    if methods:
        yield table(["Method", "What it does"], methods)


def api_page() -> Iterator[str]:
    public = {name: getattr(feddg_bench, name) for name in feddg_bench.__all__ if name != "Tensors"}
    public |= {cls.__name__: cls for cls in (Part, LocalData, Classifier)}
    sections = {title: names.split() for title, names in SECTIONS.items()}
    if unlisted := sorted(public.keys() - {name for names in sections.values() for name in names}):
        sections["Other names"] = unlisted
    yield API
    yield "\n".join(f"- {title}: {contents(names)}" for title, names in sections.items())
    for title, names in sections.items():
        yield f"## {title}"
        for name in names:
            yield f"### {name}"
            yield from (class_entry if inspect.isclass(public[name]) else function_entry)(public[name])


def pages() -> dict[str, str]:
    made = {"commands.md": commands_page(), "api.md": api_page()}
    return {name: "\n\n".join([NOTICE, *filter(None, blocks)]) + "\n" for name, blocks in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
