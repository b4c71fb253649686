"""Giving a table's rows their order, and labels that tell them apart."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING
from feddg_bench.config.settings import PER_ROW_SETTINGS
from feddg_bench.results.rows import Row, RowKey, differing


def named_rows(recipes: Sequence[Row]) -> list[Row]:
    """Make one row of the recipes that ask for the same in other words."""
    spellings: dict[RowKey, list[Row]] = defaultdict(list)
    versions = defaultdict(set)
    for recipe in recipes:
        spellings[recipe.key].append(recipe)
        versions[_name(recipe)].add(recipe.key._replace(own_settings=()))
    varied = [name for name in differing(recipes) if name in PER_ROW_SETTINGS]
    rows = []
    for first, *others in spellings.values():
        shown = {name for other in others for name in other.labelled - other.labelled_of_parts}
        shown |= {name for name in varied if not first.is_usual(name)}
        rows.append(
            replace(
                first,
                study=next((each.study for each in (first, *others) if each.study), None),
                asked_as=first.asked_as.union(*(other.asked_as for other in others)),
                added=max((each.added for each in (first, *others)), key=len),
                label_settings=shown,
                code=_code(first) if len(versions[_name(first)]) > 1 else "",
            )
        )
    return sorted(rows, key=_order)


def _name(row: Row) -> str:
    return row.recipe(row.labelled_of_parts) + row.like_mark


def _code(row: Row) -> str:
    code = ".".join(part.id[:4] for part in row.parts if part.name != DEFAULT_WEIGHTING)
    return f"{code} space {row.tuning.digest()[:4]}" if row.tuning else code


def _order(row: Row) -> tuple[object, ...]:
    """The default method first, and stages and references last. Under a base, plain weightings lead."""
    key, weighting = row.key, row.spec.weighting
    labels = {
        part.name: ":".join([part.name, *texts]) for part, texts in row.texts_by_part(row.labelled_of_parts)
    }
    return (
        row.is_reference,
        (
            bool(row.stage),
            row.spec.method.name != DEFAULT_METHOD,
            [labels[each.name] for each in row.spec.method.methods],
            key.method,
        ),
        (key.own_settings, labels[row.stage.name] if row.stage else "", key.stage),
        (weighting.name != DEFAULT_WEIGHTING, bool(weighting.shares or weighting.controls or weighting.code)),
        (not weighting.controls, labels.get(weighting.name, ""), key.weighting),
    )
