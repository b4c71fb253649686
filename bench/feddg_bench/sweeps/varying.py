"""`--vary`: a sweep for each point of a grid of settings."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from feddg_bench.analysis.metrics import ACCURACY
from feddg_bench.analysis.selection import SOURCE_VAL, Rule
from feddg_bench.analysis.variations import Point
from feddg_bench.config.layers import flatten, normal_key
from feddg_bench.config.request import Request, Resources
from feddg_bench.config.values import as_text
from feddg_bench.errors import InputError
from feddg_bench.sweeps.fitting import unused_settings
from feddg_bench.sweeps.plan import Sweep, check_count, plan
from feddg_bench.sweeps.results import sweep_groups


def plan_grid(request: Request, resources: Resources, grid: Mapping[str, Sequence[Any]]) -> list[Sweep]:
    """Plan the request at each point. An empty grid has one point."""
    grid = {normal_key(name): values for name, values in grid.items()}
    for name, values in grid.items():
        if name in flatten(request.settings):
            raise InputError(f"{name} is given by --set and by --vary. Keep one.")
        if isinstance(values, str) or len(values) < 2:
            raise InputError(f"--vary needs two or more values of {name}, as in --vary lr=0.01,0.1.")
    sweeps: list[Sweep] = []
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        sweeps.append(plan(dataclasses.replace(request, settings={**request.settings, **point}), resources))
        check_count(len(sweeps[0].jobs) * math.prod(map(len, grid.values())))
    _require_effect(sweeps, grid)
    return sweeps


def _require_effect(sweeps: Sequence[Sweep], grid: Mapping[str, Sequence[Any]]) -> None:
    """Refuse a setting unless each of its values gives other runs, for every recipe that has it."""
    for name, values in grid.items():
        for spec, stage in (row for sweep in sweeps for row in sweep.rows):
            if cause := unused_settings(spec.settings).get(name):
                raise InputError(f"--vary {name} has no use for {spec.recipe(stage)}, which has {cause}.")
        seen = [
            {
                as_text(own[name])
                for sweep in sweeps
                if name in (own := sweep.rows[place].spec.all_settings(sweep.rows[place].stage))
            }
            for place in range(len(sweeps[0].rows))
        ]
        if not any(seen):
            raise InputError(f"--vary {name} has no effect: no recipe has that setting.")
        if any(0 < len(distinct) < len(values) for distinct in seen):
            raise InputError(
                f"Two values of --vary {name} give the same runs. Is one repeated, or does a recipe set it?"
            )


def grid_points(
    sweeps: Sequence[Sweep], grid: Mapping[str, Sequence[Any]], rule: Rule = SOURCE_VAL
) -> list[Point]:
    """Read each recipe's results at each point, recipe by recipe. One that lacks a setting counts once."""
    varied, points = tuple(map(normal_key, grid)), dict[object, Point]()
    metric = ACCURACY if "metric" in varied else None  # One table shows one metric.
    for sweep in sweeps if grid else []:
        for group in sweep_groups([sweep], rule, metric):
            points |= {(row.recipe.key, row.spec.protocol): Point(varied, group, row) for row in group.rows}
    recipes = list(dict.fromkeys(point.recipe for point in points.values()))
    return sorted(points.values(), key=lambda point: recipes.index(point.recipe))
