"""Reading suites, and turning them into a study."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feddg_bench.config.study import PAPER_SUITES, Study
from feddg_bench.errors import InputError, unknown
from feddg_bench.reporting.suites.problems import problems
from feddg_bench.reporting.suites.suite import FORMAT, Suite
from feddg_bench.store.migrations.suites import upgrade
from feddg_bench.system.text import read_toml_with_source

PAPER_TABLES = ("table1", "table2")
"""What the name `all` stands for."""
LEADERBOARD = "leaderboard"
BUILT_IN = (*PAPER_SUITES, LEADERBOARD)

_COMMENT_OR_STRING = re.compile(
    r"""
    \#[^\n]*
    | '{3} .*? '{3,5} | ' .*? '
    | "{3} (?:\\.|[^\\])*? "{3,5} | " (?:\\.|[^\\])*? "
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:(?P<control>[befnrt][A-Za-z]*|(?:x|u00|U000000)[01].)|.)")


def load_suites(
    name: str, datasets: Sequence[str] = (), added: str = "", baseline: str | None = None
) -> list[Suite]:
    """Read a built-in suite, `all`, or a user's file. A command's data sets and baseline replace its own."""
    if name.lower() in (*BUILT_IN, "all") and not Path(name).is_file():
        names = PAPER_TABLES if name.lower() == "all" else [name.lower()]
        suites = [_read(Path(__file__).with_name(f"{each}.toml"), each) for each in names]
    elif Path(name).suffix or Path(name).is_file():
        suites = [_read(Path(name), name)]
    else:
        raise unknown("suite", name, [*BUILT_IN, "all", "FILE.toml"])
    suites = [suite.with_parts(added).with_baseline(baseline) for suite in suites]
    return [suite.model_copy(update={"datasets": list(datasets)}) for suite in suites] if datasets else suites


def study_of(suites: Sequence[Suite], given: Study) -> Study:
    """Add to a command's options what its suites ask for."""
    first = suites[0]
    return given.replace(
        rows=[row for suite in suites for row in suite.study_rows()],
        datasets=[first.beside(name) for name in first.datasets] or given.datasets,
        seeds=first.seeds if first.seeds and "seeds" not in given.model_fields_set else given.seeds,
        preset=given.preset or first.preset,
        select=given.select or first.select,
        with_=first.with_,
        trials=first.trials,
        search=first.search,
        baseline=None if given.baseline == first.baseline else given.baseline,
        space=first.space and Path(first.beside(first.space)),
    )


def _read(path: Path, source: str) -> Suite:
    values = _read_values(path)
    try:
        return _checked(values, source)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _checked(values: dict[str, Any], source: str) -> Suite:
    if (format := values.get("format")) not in range(1, FORMAT + 1):
        is_newer = type(format) is int and format > FORMAT
        advice = " It is from a newer feddg-bench. Upgrade to read it." if is_newer else ""
        raise InputError(f"at format: a suite starts with format = {FORMAT}, or a lower number.{advice}")
    if "source" in values:
        raise InputError("at source: a suite has no such key.")
    values, in_its_own_keys = upgrade(values)
    try:
        suite = Suite.checked(values | {"source": source})
        for key, problem in problems(suite):
            raise InputError(f"at {key}: {problem}")
    except InputError as error:
        raise InputError(in_its_own_keys(str(error))) from None
    return suite


def _read_values(path: Path) -> dict[str, Any]:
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
