"""Suites of format 2: a table whose rows, order and look are all the user's."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt, model_validator

from feddg_bench.config.layers import PRESETS, normal_key, overlay
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, parse, part_name
from feddg_bench.config.settings import Settings
from feddg_bench.config.values import as_text
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.errors import InputError, unknown
from feddg_bench.reporting.suites.fields import FixedSettings, Strict, SuiteFile, one_spelling

AVERAGE = "avg"
"""The key of a quoted row's average."""
MOST_ROWS = 200


def dataset_key(text: str) -> str:
    """What a data set's name and a path to it have in common."""
    return key(Path(text).stem)


def _latex_key(text: str) -> str:
    if not re.fullmatch(r"[\w:./+-]+", text.strip(), re.ASCII):
        raise InputError(f"'{text}' can't be a LaTeX key. Use letters, digits and : . / + - _.")
    return text.strip()


def _balanced(latex: str) -> str:
    """Refuse LaTeX that would swallow the rest of its table."""
    bare = re.sub(r"\\.", "", latex)
    if re.search("[%&]", bare) or bare.count("{") != bare.count("}"):
        raise InputError(r"its braces must pair up, and % and & must be written \% and \&.")
    return latex


def _recipe(text: str) -> str:
    parse(text)
    return text.strip()


def _distinct(names: list[str]) -> list[str]:
    if len(set(map(dataset_key, names))) < len(names):
        raise InputError(f"{', '.join(names)} has a repeat. Keep one.")
    return names


def _as_list(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


_lower = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)
_Text = Annotated[str, Field(min_length=1)]
_Key = Annotated[str, AfterValidator(_latex_key)]
_Latex = Annotated[_Text, AfterValidator(_balanced)]
_Percent = Annotated[float, Field(ge=0, le=100, strict=True)]
_Figures = Annotated[dict[str, _Percent], Field(min_length=1), AfterValidator(one_spelling)]


class Line(Strict):
    """One row of the table: a recipe that is measured here, or figures quoted from elsewhere."""

    recipe: Annotated[str, AfterValidator(_recipe)] | None = None
    settings: FixedSettings = {}
    quoted: Annotated[dict[str, _Figures], AfterValidator(one_spelling)] = {}
    """By data set, and then by domain or `avg`."""
    published: Annotated[dict[str, _Figures], AfterValidator(one_spelling)] = {}
    """In the same form: a paper's means over all domains, which a measured row's own are set beside."""
    title: _Text | None = None
    latex: _Latex | None = None
    """Stands in LaTeX for the title, as it is."""
    cite: Annotated[list[_Key], BeforeValidator(_as_list)] = []
    rule_above: StrictBool = False

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.recipe) == bool(self.quoted):
            raise InputError("a row has either recipe or quoted.")
        if self.quoted and (self.settings or self.published):
            raise InputError("a quoted row is not trained, so it takes no settings and no published figures.")
        if self.quoted and not self.given_title:
            raise InputError("a quoted row needs a title.")
        return self

    @property
    def figures(self) -> dict[str, dict[str, float]]:
        """What it gives of another paper."""
        return self.quoted or self.published

    @property
    def given_title(self) -> str:
        """Its name as plain text, which falls back to the words of its LaTeX."""
        return self.title or " ".join(re.sub(r"\\[A-Za-z]+|[{}$~\\]", " ", self.latex or "").split())

    @property
    def training(self) -> tuple[object, ...]:
        """Equal for two rows that ask for the same in other words."""
        return _spelt_out(self.recipe or ""), {name: as_text(value) for name, value in self.settings.items()}


class CustomSuite(SuiteFile):
    format: Literal[2]
    rows: list[Line] = Field(min_length=1, max_length=MOST_ROWS)
    caption: str = ""
    caption_latex: _Latex | None = None
    label: _Key | None = None
    datasets: Annotated[list[_Text], BeforeValidator(_as_list), AfterValidator(_distinct)] = []
    """Empty for the command's own."""
    layout: Annotated[Literal["domains", "averages", "ablation"], _lower] = "domains"
    ticks: dict[str, _Text] = {}
    """A column's heading, with the part or setting that it ticks."""
    decimals: Annotated[StrictInt, Field(ge=0, le=4)] = 2
    spread: Annotated[Literal["sd", "se", "none"], _lower] = "sd"
    marks: Annotated[
        list[Annotated[Literal["bold", "underline"], _lower]], BeforeValidator(_as_list), Field(max_length=2)
    ] = ["bold"]
    environment: Annotated[Literal["table", "table*", "tabular"], _lower] = "table"
    baseline: _Text | None = None
    settings: FixedSettings = {}
    preset: Annotated[str, _lower] | None = None
    defaults: FixedSettings = {}
    """The command may override these two, and the table then says so."""
    published_note: str = ""
    trials: Annotated[StrictInt, Field(ge=1, le=1000)] | None = None
    space: Path | None = None

    @property
    def measured(self) -> list[tuple[int, Line]]:
        return [(place, line) for place, line in enumerate(self.rows) if line.recipe]

    def settings_of(self, line: Line) -> dict[str, Any]:
        return overlay(self.settings, line.settings)

    @property
    def baseline_place(self) -> int | None:
        """The row that `baseline` names: by its title, or by its recipe, where no further settings win."""
        titled = [place for place, line in self.measured if line.title and line.title == self.baseline]
        if titled or not self.baseline:
            return next(iter(titled), None)
        wanted = _spelt_out(self.baseline)
        fitting = [(len(line.settings), at) for at, line in self.measured if line.training[0] == wanted]
        return min(fitting)[1] if fitting else None

    def beside(self, text: str | Path) -> str:
        """Read a path as relative to the suite's file, if it exists there."""
        path = Path(self.source).parent / text
        return str(path if path.exists() and key(str(text)) not in ("digits", *KNOWN) else text)

    def problems(self) -> Iterator[tuple[str, object]]:
        if not self.measured:
            yield "rows", "at least one row needs a recipe."
        if len(set(self.marks)) < len(self.marks):
            yield "marks", "the best and the second need different marks."
        if self.preset and self.preset not in PRESETS:
            yield "preset", unknown("preset", self.preset, PRESETS)
        for name in self.defaults.keys() & self.settings.keys():
            yield f"defaults.{name}", "settings fixes it already. Keep one."
        if self.published_note and not any(line.published for line in self.rows):
            yield "published_note", "no row has published figures."
        for place, line in enumerate(self.rows):
            if line.published and not self.settings_of(line).get("test_share"):
                yield f"rows.{place}.published", "a mean over all domains needs a test_share in settings."
        if self.space and not self.trials:
            yield "space", "it needs trials."
        if self.baseline and self.baseline_place is None:
            names = (line.title or line.recipe or "" for _, line in self.measured)
            yield "baseline", unknown("measured row", self.baseline, names)
        trainings = [line.training for _, line in self.measured]
        for (place, line), training in zip(self.measured, trainings, strict=True):
            if (first := self.measured[trainings.index(training)][0]) != place:
                yield f"rows.{place}.recipe", f"rows.{first} has {line.recipe} already."
        parts = {name for _, line in self.measured for name in parse(line.recipe or "")} | {DEFAULT_METHOD}
        for heading, name in self.ticks.items():
            if part_name(name.rpartition(".")[0] or name) not in parts and not is_shared_setting(name):
                yield f"ticks.{heading}", unknown("part or setting", name, [*parts, *Settings.model_fields])
        for place, line in enumerate(self.rows):
            for name in line.figures:
                if self.datasets and line.quoted and name not in map(dataset_key, self.datasets):
                    yield f"rows.{place}.quoted.{name}", unknown("data set", name, self.datasets)
                elif known := KNOWN.get(name):
                    spellings = [(each.letter, each.name, *each.spellings) for each in known.domains]
                    self.quoted_figures(place, name, spellings)

    def quoted_figures(self, place: int, dataset: str, domains: Sequence[Sequence[str]]) -> dict[int, float]:
        """A row's figures on a data set by the domains' places, given each domain's spellings."""
        places = {key(spelling): at for at, spellings in enumerate(domains) for spelling in spellings}
        line, figures = self.rows[place], {}
        for name, figure in line.figures.get(dataset, {}).items():
            where = (
                f"{self.source}: at rows.{place}.{'quoted' if line.quoted else 'published'}.{dataset}.{name}"
            )
            if name == AVERAGE:
                continue
            if name not in places:
                raise InputError(f"{where}: {unknown('domain', name, [*(d[0] for d in domains), AVERAGE])}")
            if places[name] in figures:
                raise InputError(f"{where}: that domain has a figure already.")
            figures[places[name]] = figure
        return figures


def is_shared_setting(name: str) -> bool:
    return normal_key(name) in Settings.model_fields


def _spelt_out(recipe: str) -> object:
    try:
        return {DEFAULT_METHOD: {}, DEFAULT_WEIGHTING: {}} | parse(recipe)
    except InputError:
        return None
