"""What a suite's file may hold."""

import re
import textwrap
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt, model_validator

from feddg_bench.config.layers import PRESETS, flatten, normal_key, overlay
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, parse, with_parts
from feddg_bench.config.request import seed_list
from feddg_bench.config.settings import Settings
from feddg_bench.config.strict import Strict
from feddg_bench.config.study import MAX_TRIALS, StudyRow, checked_margin
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.errors import InputError, unknown
from feddg_bench.reporting.tables.latex import escape
from feddg_bench.reporting.tables.scores import Style
from feddg_bench.results.selection import rule_named

FORMAT = 3
AVERAGE = "avg"
"""The key of a quoted row's average."""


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


def _one_spelling(values: dict[str, Any]) -> dict[str, Any]:
    """Make the keys blind to case and separators, as the names of data sets and presets are elsewhere."""
    spelt = {key(name): value for name, value in values.items()}
    if len(spelt) < len(values):
        raise InputError(f"Two of {', '.join(values)} are spellings of one name. Keep one.")
    return spelt


def _preset(name: str) -> str:
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return name


def _by_preset(values: dict[str, Any]) -> dict[str, Any]:
    return {_preset(name): value for name, value in _one_spelling(values).items()}


def _weighting(text: str) -> str:
    if text.strip().lower() == DEFAULT_WEIGHTING:
        raise InputError(f"Each method runs with {DEFAULT_WEIGHTING} already. For that alone, write none.")
    return "" if text.strip().lower() == "none" else _recipe(text)


_lower = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)
_Text = Annotated[str, Field(min_length=1)]
_Key = Annotated[str, AfterValidator(_latex_key)]
_Latex = Annotated[_Text, AfterValidator(_balanced)]
_Recipe = Annotated[str, AfterValidator(_recipe)]
_Settings = Annotated[dict[str, Any], AfterValidator(lambda values: overlay({}, flatten(values)))]
_Percent = Annotated[float, Field(ge=0, le=100, strict=True)]
_Figures = Annotated[dict[str, _Percent], Field(min_length=1), AfterValidator(_one_spelling)]


class Variant(Strict):
    """What a row is on one data set."""

    recipe: _Recipe
    published_as: str | None = None
    """Its name among the GA supplement's figures or the official runs."""


class Line(Strict):
    """One row of the table: a recipe that is measured here, or figures quoted from elsewhere."""

    recipe: _Recipe = ""
    like: _Text | None = None
    """The title or recipe of the row whose chosen settings it takes."""
    over: _Text | None = None
    """On a leaderboard: the title or recipe of a further row that it is compared with."""
    published_as: str | None = None
    on: Annotated[dict[str, Variant], AfterValidator(_one_spelling)] = {}
    """Another recipe, on the data sets named here."""
    block: str = ""
    """The heading of the rows that it is ranked and averaged with."""
    settings: _Settings = {}
    presets: Annotated[dict[str, _Settings], AfterValidator(_by_preset)] = {}
    """Defaults at one preset, which the command can override."""
    published_setting: str | None = None
    quoted: Annotated[dict[str, _Figures], AfterValidator(_one_spelling)] = {}
    """By data set, and then by domain or `avg`."""
    published: Annotated[dict[str, _Figures], AfterValidator(_one_spelling)] = {}
    """In the same form: a paper's means over all domains, which a measured row's own are set beside."""
    title: _Text | None = None
    latex: _Latex | None = None
    """Stands in LaTeX for the title, as it is."""
    cite: Annotated[list[_Key], BeforeValidator(_as_list)] = []
    rule_above: StrictBool = False

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.recipe or self.like) == bool(self.quoted):
            raise InputError("a row has either recipe or quoted.")
        if self.quoted and (self.settings or self.published or self.presets or self.on):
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
    def name(self) -> str:
        return self.given_title or self.recipe

    def variant(self, dataset: str) -> "Variant | Line":
        return self.on.get(key(dataset), self)

    def following(self, leader: "Line") -> Self:
        """Take what it lacks from the row that it is like. Planning adds the parts' settings."""
        presets = {
            preset: overlay(leader.presets.get(preset, {}), self.presets.get(preset, {}))
            for preset in {*leader.presets, *self.presets}
        }
        changes: dict[str, Any] = {"settings": overlay(leader.settings, self.settings), "presets": presets}
        if not self.recipe:
            on = {name: Variant(recipe="+".join(parse(each.recipe))) for name, each in leader.on.items()}
            changes |= {"recipe": "+".join(parse(leader.recipe)), "on": on | self.on}
        return self.model_copy(update=changes)

    def with_parts(self, added: str) -> Self:
        """Add parts to a measured row and to its name. It then stands beside no published figure."""
        if not self.recipe or (recipe := with_parts(self.recipe, added)) == self.recipe:
            return self
        ending = recipe.removeprefix(self.recipe).replace("+", " + ")
        changes = {
            "recipe": recipe,
            "on": {name: Variant(recipe=with_parts(each.recipe, added)) for name, each in self.on.items()},
            "title": self.title and self.title + ending,
            "latex": self.latex and self.latex + escape(ending),
        }
        return self.model_copy(update=changes | {"published": {}, "published_as": None})

    def with_weighting(self, weighting: str) -> Self:
        on = {
            name: each.model_copy(update={"recipe": f"{each.recipe}+{weighting}"})
            for name, each in self.on.items()
        }
        return self.model_copy(
            update={"recipe": f"{self.recipe}+{weighting}", "on": on, "title": None, "latex": None}
        )


def _place_of(name: str, rows: Sequence[Line]) -> int | None:
    """Find a measured row by its title, or by its recipe, where no further settings win."""
    measured = [(place, line) for place, line in enumerate(rows) if line.recipe]
    if titled := [place for place, line in measured if line.title == name]:
        return titled[0]
    wanted = spelt_out(name)
    fitting = [
        (bool(line.like), len(line.settings), at) for at, line in measured if spelt_out(line.recipe) == wanted
    ]
    return min(fitting)[-1] if fitting else None


def _with_leaders(rows: list[Line]) -> list[Line]:
    leaders, found = [row for row in rows if row.recipe and not row.like], []
    for row in rows:
        if row.like and (place := _place_of(row.like, leaders)) is None:
            names = (line.title or line.recipe for line in leaders)
            raise InputError(f"like: {unknown('row with settings of its own', row.like, names)}")
        found.append(row.following(leaders[place]) if row.like and place is not None else row)
    return found


class Suite(Strict):
    format: Literal[2, 3]
    source: str
    """What `bench reproduce` takes to run it."""
    rows: Annotated[list[Line], Field(min_length=1), AfterValidator(_with_leaders)]
    weighting: Annotated[str, AfterValidator(_weighting)] = ""
    """Each row runs without it and with it."""
    with_: _Recipe = Field("", alias="with")
    """Parts that are added to every row."""
    select: Annotated[str, AfterValidator(lambda name: rule_named(name).name)] | None = None
    title: str = ""
    """A caption that goes on to state the protocol, so that no second table is needed for that."""
    caption: str = ""
    caption_latex: _Latex | None = None
    label: _Key | None = None
    datasets: Annotated[list[_Text], BeforeValidator(_as_list), AfterValidator(_distinct)] = []
    """Empty for the command's own."""
    seeds: Annotated[list[int] | None, BeforeValidator(seed_list)] = None
    backbones: Annotated[dict[str, _Text], AfterValidator(_one_spelling)] = {}
    """On a leaderboard: each row runs on each of these, which go by short names."""
    layout: Annotated[Literal["domains", "averages", "ablation", "methods", "leaderboard"], _lower] = (
        "domains"
    )
    ticks: dict[str, _Text] = {}
    """A column's heading, with the part or setting that it ticks."""
    decimals: Annotated[StrictInt, Field(ge=0, le=4)] = 2
    spread: Annotated[Literal["sd", "se", "none"], _lower] = "sd"
    marks: Annotated[
        list[Annotated[Literal["bold", "underline"], _lower]], BeforeValidator(_as_list), Field(max_length=2)
    ] = ["bold"]
    environment: Annotated[Literal["table", "table*", "tabular"], _lower] | None = None
    columns: Annotated[
        list[Annotated[Literal["worst", "source-val", "traffic", "parameters"], _lower]],
        BeforeValidator(_as_list),
    ] = []
    notes: Annotated[
        list[Annotated[Literal["spread", "protocol", "rows", "gains"], _lower]], BeforeValidator(_as_list)
    ] = ["spread", "protocol", "rows", "gains"]
    """The kinds of notes that stand under the table, beside those that always do."""
    baseline: _Text | None = None
    equal_baseline: _Text | None = None
    """On a leaderboard: the baseline of the rows that start from equal weights."""
    margin: Annotated[float | None, Field(strict=True), AfterValidator(checked_margin)] = None
    settings: _Settings = {}
    preset: Annotated[str, _lower, AfterValidator(_preset)] | None = None
    defaults: _Settings = {}
    presets: Annotated[dict[str, _Settings], AfterValidator(_by_preset)] = {}
    """The command may override these three, and the table then says so."""
    published_note: str = ""
    trials: Annotated[StrictInt, Field(ge=1, le=MAX_TRIALS)] | None = None
    space: Path | None = None
    search: Annotated[Literal["per-seed", "once"], _lower] | None = None
    published_table: Literal[1, 2] | None = None
    """The table of the GA supplement that it is set beside."""
    official_runs: bool = False
    """Whether it is set beside the logged runs of the GA authors' code."""

    @property
    def name(self) -> str:
        return re.sub(r"[^A-Za-z0-9]+", "-", Path(self.source).stem).strip("-") or "suite"

    @property
    def heading(self) -> str:
        """The first words of its caption."""
        first = re.split(r"\.\s", self.title or self.caption or "Results on held-out domains")[0].rstrip(".")
        return textwrap.shorten(first, 100, placeholder=" …")

    @property
    def is_leaderboard(self) -> bool:
        return self.layout == "leaderboard"

    @property
    def style(self) -> Style:
        return Style(self.decimals, self.spread, tuple(self.marks))

    @cached_property
    def lines(self) -> list[Line]:
        """The table's lines: its rows, each followed by its twin if the suite has a weighting."""
        if not self.weighting:
            return self.rows
        return [line for row in self.rows for line in (row, row.with_weighting(self.weighting))]

    @property
    def places(self) -> list[tuple[int, ...]]:
        """For each row, the places of its lines."""
        return [(2 * row, 2 * row + 1) if self.weighting else (row,) for row in range(len(self.rows))]

    @property
    def measured(self) -> list[tuple[int, Line]]:
        return [(place, line) for place, line in enumerate(self.lines) if line.recipe]

    def with_parts(self, more: str = "") -> "Suite":
        """Add the parts of `with`, and these, to every row."""
        if not (added := with_parts(self.with_, more) if self.with_ else more):
            return self
        if self.is_leaderboard:
            raise InputError("A leaderboard's rows are fixed, so it takes no `with`. Add the stack as a row.")
        rows, base = [row.with_parts(added) for row in self.rows], self.baseline_place
        baseline = None if base is None else rows[base].title or rows[base].recipe
        for place, line in enumerate(self.rows):
            if leader := self.leader_of(line):
                renamed = leader.with_parts(added)
                rows[place] = rows[place].model_copy(update={"like": renamed.title or renamed.recipe})
        # A copy would keep its cached lines.
        fields = {name: getattr(self, name) for name in Suite.model_fields}
        changes: dict[str, Any] = {
            "rows": rows,
            "with_": added,
            "baseline": baseline,
            "published_table": None,
        }
        return Suite.model_construct(**fields | changes)

    def with_baseline(self, name: str | None) -> "Suite":
        """Make one of its rows the baseline, if the name means one and the layout has room for gains."""
        fits = (
            name
            and not (self.weighting or self.layout == "methods")
            and _place_of(name, self.rows) is not None
        )
        return self.model_copy(update={"baseline": name, "equal_baseline": None}) if fits else self

    def with_backbones(self, names: Sequence[str]) -> "Suite":
        """Run it on these backbones: its own by their short names, or any other."""
        chosen = {name: self.backbones.get(key(name), name) for name in names}
        return self.model_copy(update={"backbones": chosen}) if names else self

    def leader_of(self, line: Line) -> Line | None:
        leaders = [row for row in self.rows if not row.like]
        place = _place_of(line.like, leaders) if line.like else None
        return None if place is None else leaders[place]

    def study_rows(self) -> list[StudyRow]:
        return [row for _, line in self.measured for row in self._on_each_backbone(line)]

    def added_rows(self, recipes: Sequence[str]) -> list[StudyRow]:
        """Ask for these recipes under its protocol, less those that it has."""
        lines = (Line(recipe=recipe) for recipe in recipes if self.place_of(recipe) is None)
        return [row for line in lines for row in self._on_each_backbone(line)]

    def _on_each_backbone(self, line: Line) -> list[StudyRow]:
        row, backbones = self.study_row(line), dict.fromkeys(self.backbones.values())
        return [
            row.model_copy(update={"settings": row.settings | {"backbone": each}}) for each in backbones
        ] or [row]

    def study_row(self, line: Line) -> StudyRow:
        leader = self.leader_of(line)
        return StudyRow(
            like=self.study_row(leader) if leader else None,
            recipe=line.recipe,
            on={dataset: variant.recipe for dataset, variant in line.on.items()},
            settings=self.settings_of(line),
            defaults={
                preset: overlay(
                    overlay(self.defaults, self.presets.get(preset, {})), line.presets.get(preset, {})
                )
                for preset in PRESETS
            },
        )

    def settings_of(self, line: Line) -> dict[str, Any]:
        return overlay(self.settings, line.settings)

    @property
    def baseline_place(self) -> int | None:
        return self.place_of(self.baseline)

    def place_of(self, name: str | None) -> int | None:
        return _place_of(name, self.lines) if name else None

    def beside(self, text: str | Path) -> str:
        """Read a path as relative to the suite's file, if it exists there."""
        path = Path(self.source).parent / text
        return str(path if path.exists() and key(str(text)) not in ("digits", *KNOWN) else text)

    def quoted_figures(self, place: int, dataset: str, domains: Sequence[Sequence[str]]) -> dict[int, float]:
        """A row's figures on a data set by the domains' places, given each domain's spellings."""
        places = {key(spelling): at for at, spellings in enumerate(domains) for spelling in spellings}
        line, figures = self.rows[place], {}
        for name, figure in line.figures.get(dataset, {}).items():
            where = f"at rows.{place}.{'quoted' if line.quoted else 'published'}.{dataset}.{name}"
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


def spelt_out(recipe: str) -> object:
    try:
        parts: dict[str, dict[str, str]] = {DEFAULT_METHOD: {}, DEFAULT_WEIGHTING: {}} | parse(recipe)
    except InputError:
        return None
    return sorted((name, sorted(settings.items())) for name, settings in parts.items())
