"""The results of `--vary`."""

from typing import Any, NamedTuple

from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.statistics import Estimate, over_seeds


class Point(NamedTuple):
    """One recipe at one point of a grid."""

    row: Row
    recipe: str
    """Its label, without the varied settings."""
    values: dict[str, Any]
    """The varied settings that it has."""
    score: Estimate | None
    """The mean over seeds of the average over the targets, with its interval. None until all are done."""


def grid_points(results: Results) -> list[Point]:
    """List the points recipe by recipe, and each recipe's in the grid's order."""
    by_recipe: dict[str, list[Point]] = {}
    for row in sorted((row for row in results.rows if row.varied), key=lambda row: row.position):
        recipe, scores = row.recipe(row.labelled - set(row.varied)), results.scores(row).tolist()
        values = {name: row.settings[name] for name in row.varied if name in row.settings}
        score = over_seeds(scores) if len(scores) == len(results.seeds(row)) else None
        by_recipe.setdefault(recipe, []).append(Point(row, recipe, values, score))
    return [point for points in by_recipe.values() for point in points]
