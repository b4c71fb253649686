"""Suites: TOML files that say which runs a paper's table needs, and how it is laid out."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from feddg_bench.analysis.selection import SOURCE_VAL, Rule, rule_named
from feddg_bench.config.layers import PRESETS
from feddg_bench.config.recipe import DEFAULT_WEIGHTING
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.errors import InputError, unknown
from feddg_bench.reporting.suites.custom import CustomSuite
from feddg_bench.reporting.suites.fields import (
    FixedSettings,
    Strict,
    SuiteFile,
    UnknownKey,
    one_spelling,
    read_suite,
)
from feddg_bench.system.text import read_toml

PAPER_TABLES = ("table1", "table2")
"""What the name `all` stands for."""
BUILT_IN = (*PAPER_TABLES, "baselines", "iclr2024")
BUILT_IN_CUSTOM = ("fedclip",)
"""The built-in suites of format 2."""
NO_WEIGHTING = "none"
_Model = TypeVar("_Model", bound=SuiteFile)


def _known_presets(values: dict[str, Any]) -> dict[str, Any]:
    if strangers := [name for name in values if name not in PRESETS]:
        raise unknown("preset", strangers[0], PRESETS)
    return values


def _weighting(text: str) -> str:
    name = text.strip().lower()
    if name == DEFAULT_WEIGHTING:
        raise InputError(f"Each method runs with {name} already. For that alone, write {NO_WEIGHTING}.")
    return name if name == NO_WEIGHTING else text.strip()


class Variant(Strict):
    recipe: str
    published: str | None = None
    """The method's name among the figures that the suite is set beside."""


class Item(Variant):
    """One method of a block."""

    title: str | None = None
    on: Annotated[dict[str, Variant], AfterValidator(one_spelling)] = {}
    """Another recipe, on the data sets named here."""

    @property
    def heading(self) -> str:
        return self.title or self.recipe

    def variant(self, dataset: str) -> Variant:
        return self.on.get(key(dataset), self)


class Block(Strict):
    """Methods that share their settings."""

    heading: str = ""
    methods: list[Item] = Field(min_length=1)
    settings: FixedSettings = {}
    """They define the block, so the user can't override them."""
    presets: Annotated[
        dict[str, FixedSettings], AfterValidator(one_spelling), AfterValidator(_known_presets)
    ] = {}
    """Defaults for this block at one preset, which the user can override."""
    published_setting: str | None = None


class Suite(SuiteFile):
    """Format 1: blocks of methods, each without a weighting and with it."""

    format: Literal[1]
    title: str
    layout: Annotated[Literal["averages", "domains"], BeforeValidator(lambda text: str(text).lower())] = (
        "domains"
    )
    weighting: Annotated[str, AfterValidator(_weighting)] = "ga"
    """Each method runs without it and with it."""
    blocks: list[Block] = Field(min_length=1)
    published_table: Literal[1, 2] | None = None
    official_runs: bool = False
    """Whether it is set beside the logged runs of the GA authors' code."""

    def recipes(self, item: Item, dataset: str) -> list[str]:
        """A method's recipe, and then that with the suite's weighting if it has one."""
        base = item.variant(dataset).recipe
        return [base] if self.weighting == NO_WEIGHTING else [base, f"{base}+{self.weighting}"]

    def problems(self) -> Iterator[tuple[str, object]]:
        if self.published_table and self.weighting == NO_WEIGHTING:
            yield "published_table", "it compares pairs, so it needs a weighting."

    def check_datasets(self, others: Iterable[str]) -> None:
        """Refuse an `on.NAME` that is neither a named data set nor one of these."""
        valid = {key(name): name for name in ("digits", *KNOWN, *others)}
        for name in (name for block in self.blocks for item in block.methods for name in item.on):
            if name not in valid:
                raise InputError(f"{self.source}: at on.{name}: {unknown('data set', name, valid.values())}")


AnySuite = Suite | CustomSuite


def load_suites(name: str) -> list[AnySuite]:
    """Read a built-in suite, `all`, or a user's file."""
    if chosen := built_in_suites(PAPER_TABLES if name.lower() == "all" else [name.lower()]):
        return [*chosen]
    if (own := name.lower()) in BUILT_IN_CUSTOM and not Path(name).is_file():
        return [_validated(CustomSuite, read_toml(Path(__file__).with_name(f"{own}.toml")), own)]
    if not Path(name).suffix and not Path(name).is_file():
        raise unknown("suite", name, [*BUILT_IN, *BUILT_IN_CUSTOM, "all", "FILE.toml"])
    values = read_suite(Path(name))
    if (format := values.get("format")) not in (1, 2):
        newer = " It is from a newer feddg-bench. Upgrade to read it." * (type(format) is int and format > 2)
        raise InputError(f"{name}: at format: a suite starts with format = 2, or format = 1.{newer}")
    if format == 1:
        return [_validated(Suite, values, name)]
    return [_validated(CustomSuite, values, name)]


def built_in_suites(names: Sequence[str] = BUILT_IN) -> list[Suite]:
    files = {name: Path(__file__).with_name(f"{name}.toml") for name in BUILT_IN if name in names}
    return [_validated(Suite, read_toml(file), name) for name, file in files.items()]


def on_datasets(suites: Sequence[AnySuite], datasets: Sequence[str]) -> list[AnySuite]:
    """Let the data sets that a command names, if any, replace those of a suite's file."""
    changes = {"datasets": list(datasets)} if datasets else {}
    return [each.model_copy(update=changes) if isinstance(each, CustomSuite) else each for each in suites]


def as_blocks(suite: AnySuite) -> Suite:
    """Say in format 1 what a suite trains: rows that have the same settings make a block."""
    if isinstance(suite, Suite):
        return suite
    blocks: dict[str, Block] = {}
    for _, line in suite.measured:
        settings = suite.settings_of(line)
        block = blocks.setdefault(
            repr(settings),
            Block.model_construct(
                methods=[], settings=settings, presets=dict.fromkeys(PRESETS, suite.defaults)
            ),
        )
        block.methods.append(Item(recipe=line.recipe or ""))
    return Suite(format=1, source=suite.source, title="", weighting=NO_WEIGHTING, blocks=[*blocks.values()])


def rule_for(select: str | None, suites: Sequence[AnySuite]) -> Rule:
    """The selection rule that was named, or else a suite's own, or else the usual one."""
    return rule_named(select or next((suite.select for suite in suites if suite.select), SOURCE_VAL.name))


def _validated(model: type[_Model], values: dict[str, Any], source: str) -> _Model:
    """Check a file's values. An error names the file and the key."""
    if "source" in values:
        raise InputError(f"{source}: at source: a suite has no such key.")
    try:
        suite = model.model_validate(values | {"source": source})
    except ValidationError as error:
        first = error.errors()[0]
        problem = first.get("ctx", {}).get("error") or f"{first['msg'].lower()}."
        place = [*first["loc"], *([problem.key] if isinstance(problem, UnknownKey) else [])]
        raise InputError(f"{source}: at {'.'.join(map(str, place))}: {problem}") from None
    for name, problem in suite.problems():
        raise InputError(f"{source}: at {name}: {problem}")
    return suite
