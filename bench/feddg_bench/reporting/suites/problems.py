"""The keys of a suite that don't fit the rest of its file."""

from collections.abc import Iterator

from feddg_bench.config.recipe import DEFAULT_METHOD, parse, part_name, with_parts
from feddg_bench.config.settings import Settings
from feddg_bench.config.values import as_text
from feddg_bench.data.catalog import KNOWN
from feddg_bench.errors import unknown
from feddg_bench.reporting.suites.suite import Suite, dataset_key, is_shared_setting, spelt_out

_ONLY_ON_LEADERBOARDS = {"backbones", "equal_baseline", "rows.over"}
_ALSO_ON_LEADERBOARDS = {
    "format", "source", "layout", "rows", "rows.recipe", "rows.title", "caption", "label", "environment",
    "decimals", "spread", "marks", "datasets", "seeds", "preset", "settings", "trials", "search", "space",
    "baseline", "margin",
}  # fmt: skip


def problems(suite: Suite) -> Iterator[tuple[str, object]]:
    """Yield each key whose value doesn't fit the rest of the file, with what is wrong."""
    if not suite.measured:
        yield "rows", "at least one row needs a recipe."
    if len(set(suite.marks)) < len(suite.marks):
        yield "marks", "the best and the second need different marks."
    yield from _keys_that_clash(suite)
    yield from _keys_of_another_layout(suite)
    for name in suite.defaults.keys() & suite.settings.keys():
        yield f"defaults.{name}", "settings fixes it already. Keep one."
    for preset, own in suite.presets.items():
        for name in own.keys() & suite.settings.keys():
            yield f"presets.{preset}.{name}", "settings fixes it already. Keep one."
    if suite.published_note and not any(line.published for line in suite.rows):
        yield "published_note", "no row has published figures."
    for place, line in enumerate(suite.rows):
        if line.published and not suite.settings_of(line).get("test_share"):
            yield f"rows.{place}.published", "a mean over all domains needs a test_share in settings."
    for name in ("space", "search"):
        if getattr(suite, name) and not suite.trials:
            yield name, "it needs trials."
    bases = {"baseline": suite.baseline, "equal_baseline": suite.equal_baseline}
    for where, base in (bases | {f"rows.{at}.over": row.over for at, row in enumerate(suite.rows)}).items():
        if base and suite.place_of(base) is None:
            yield (
                where,
                unknown("measured row", base, (line.title or line.recipe for _, line in suite.measured)),
            )
    firsts: dict[str, int] = {}
    for place, line in enumerate(suite.rows):
        settings = sorted((name, as_text(value)) for name, value in line.settings.items())
        first = firsts.setdefault(
            repr((spelt_out(line.recipe), settings, line.block, line.on, line.presets, line.like)), place
        )
        if line.recipe and first != place:
            yield f"rows.{place}.recipe", f"rows.{first} has {line.recipe} already."
    recipes = [DEFAULT_METHOD, *(with_parts(line.recipe, suite.with_) for _, line in suite.measured)]
    parts = {name for recipe in recipes for name in parse(recipe)}
    for heading, name in suite.ticks.items():
        if part_name(name.rpartition(".")[0] or name) not in parts and not is_shared_setting(name):
            yield f"ticks.{heading}", unknown("part or setting", name, [*parts, *Settings.model_fields])
    for place, line in enumerate(suite.rows):
        for name in line.figures:
            if suite.datasets and line.quoted and name not in map(dataset_key, suite.datasets):
                yield f"rows.{place}.quoted.{name}", unknown("data set", name, suite.datasets)
            elif known := KNOWN.get(name):
                spellings = [(each.letter, each.name, *each.spellings) for each in known.domains]
                suite.quoted_figures(place, name, spellings)


def _keys_that_clash(suite: Suite) -> Iterator[tuple[str, str]]:
    if suite.title and (suite.caption or suite.caption_latex):
        yield "title", "it stands in place of a caption. Keep one."
    if suite.columns and suite.layout == "methods":
        yield "columns", "the layout `methods` has a column for each row, and no room for others."
    if len(set(suite.columns)) < len(suite.columns):
        yield "columns", "it has a repeat. Keep one."
    if suite.published_table and not suite.weighting:
        yield "published_table", "it compares pairs, so it needs a weighting."
    if suite.weighting and any(row.like for row in suite.rows):
        yield "weighting", "a row that is like another has no twin. List the rows with the weighting."
    extras = {
        "rows": any(row.figures for row in suite.rows),
        "baseline": suite.baseline,
        "ticks": suite.ticks or suite.layout == "ablation",
    }
    for name in filter(extras.get, extras):
        if suite.weighting or suite.layout == "methods":
            yield (
                name,
                "a weighting or the layout `methods` leaves no room for a baseline, ticks or quoted figures.",
            )


def _keys_of_another_layout(suite: Suite) -> Iterator[tuple[str, str]]:
    # By their kind, in which a row's keys have no number.
    given = {name: name.removesuffix("_") for name in suite.model_fields_set}
    given |= {
        f"rows.{name}": f"rows.{at}.{name}"
        for at, row in enumerate(suite.rows)
        for name in row.model_fields_set
    }
    if not suite.is_leaderboard:
        for name in sorted(given.keys() & _ONLY_ON_LEADERBOARDS):
            yield given[name], 'it needs layout = "leaderboard".'
        return
    for name in sorted(given.keys() - _ONLY_ON_LEADERBOARDS - _ALSO_ON_LEADERBOARDS):
        yield given[name], "a leaderboard has no room for it."
    if not suite.baseline:
        yield "baseline", "a leaderboard needs one."
    if suite.backbones and "backbone" in suite.settings:
        yield "backbones", "settings fixes the backbone already. Keep one."
