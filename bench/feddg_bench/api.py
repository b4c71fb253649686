"""What `bench run`, `bench tune` and `bench report` do, as functions that return pandas frames."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pandas as pd

from feddg_bench.analysis.frames import Frame, history_frame, runs_frame, trials_frame
from feddg_bench.analysis.metrics import metric_named
from feddg_bench.analysis.queries import Filter, stored_groups
from feddg_bench.analysis.selection import rule_named
from feddg_bench.config.layers import flatten
from feddg_bench.config.request import (
    RESULTS,
    TRIALS,
    AnyPath,
    Request,
    Resources,
    kept_classes,
    names,
    paths,
    seed_list,
    with_roles,
)
from feddg_bench.errors import InputError, RunError, first_few
from feddg_bench.reporting.report import Report, require_room_for_report
from feddg_bench.reporting.suites.matching import complete_suites

if TYPE_CHECKING:
    from feddg_bench.engine.jobs import Outcome

Names = str | Iterable[str]


def run(
    methods: Names,
    *,
    dataset: AnyPath = "digits",
    data: AnyPath | None = None,
    preset: str | None = None,
    targets: Names = (),
    seeds: str | int | Iterable[int] = (0, 1, 2),
    config: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: AnyPath | Iterable[AnyPath] = (),
    results: AnyPath = RESULTS,
    reports: AnyPath | None = None,
    cache: AnyPath | None = None,
    skip_unreadable: bool = False,
    device: str = "auto",
    jobs: int | None = None,
    threads: int = 1,
    until_round: int | None = None,
    keep_models: str = "all",
    log: Names = (),
    vary: Mapping[str, Sequence[Any]] | None = None,
    sources: Names = (),
    val_domains: Names = (),
    split: str | None = None,
    classes: AnyPath | Iterable[str] = (),
    class_names: AnyPath | None = None,
    select: str = "source-val",
) -> pd.DataFrame:
    """Train on this machine what isn't stored yet. Return a row per recipe, target and seed.

    The arguments are the flags of `bench run`, with `settings` for `--set` and `plugins` for `--plugin`.
    No report is written unless `reports` names a folder.
    Raises InputError before any training, and RunError after all trainings if any of them failed.
    """
    request, resources = _request(SimpleNamespace(**locals()))
    from feddg_bench.sweeps.results import require_selectable, sweep_groups
    from feddg_bench.sweeps.sweep import run_sweeps
    from feddg_bench.sweeps.varying import grid_points, plan_grid

    rule, sweeps = rule_named(select), plan_grid(request, resources, vary or {})
    require_selectable(sweeps, rule)
    if reports:
        require_room_for_report(Path(reports))
    failures = run_sweeps(sweeps, resources)
    groups, partial = sweep_groups(sweeps, rule), until_round is not None
    if reports:
        points = grid_points(sweeps, vary or {}, rule)
        Report(groups, partial=partial, grid=points, methods=request.recipes).write(Path(reports))
    _raise_for(failures)
    return _data_frame(runs_frame(groups, partial))


def tune(
    methods: Names, *, trials: int = TRIALS, space: AnyPath | None = None, **options: Any
) -> pd.DataFrame:
    """Search each recipe's settings on an equal budget. Return a row for each chosen trial.

    `options` are those of `run`, but for `vary`. Losing trials keep no models unless `keep_models` is given.
    """
    from feddg_bench.sweeps.searching import plan_search
    from feddg_bench.sweeps.tuning import run_search, search_groups

    given = inspect.signature(run).bind(methods, **options)
    given.apply_defaults()
    if options.get("vary"):
        raise InputError("A search takes no vary. Put the values in its space, as a choice.")
    request, resources = _request(SimpleNamespace(**given.arguments))
    rule = rule_named(given.arguments["select"])
    search = plan_search(request, resources, trials, Path(space) if space else None, rule)
    if options.get("reports"):
        require_room_for_report(Path(options["reports"]))
    failures = run_search(search, resources, keep_losers="keep_models" in options)
    groups = search_groups(search)
    if options.get("reports"):
        Report(groups, methods=request.recipes).write(Path(options["reports"]))
    _raise_for(failures)
    return _data_frame(runs_frame(groups))


def report(
    results: AnyPath | Iterable[AnyPath] = RESULTS,
    *,
    select: str = "source-val",
    history: bool = False,
    dataset: Names = (),
    methods: Names = (),
    where: Mapping[str, Any] | None = None,
    out: AnyPath | None = None,
    partial: bool = False,
    trials: bool = False,
    metric: str | None = None,
) -> pd.DataFrame:
    """Read one or more stores: a row per recipe, target and seed, or with `history` per round and client too.

    With `partial`, unfinished runs have the state `unfinished`, and the history holds their rounds so far.
    With `trials`, there is a row for each trial of a search, without target scores.
    """
    if history and trials:
        raise InputError("history and trials each give a frame of their own. Ask for one.")
    recipes = methods if isinstance(methods, str) else list(methods)
    conditions = {name: [value] for name, value in flatten(where or {}).items()}
    groups = stored_groups(
        paths(results),
        Filter(names(dataset), recipes, where=conditions),
        rule_named(select),
        metric_named(metric) if metric else None,
    )
    if out:
        Report(groups, suites=complete_suites(groups), partial=partial, methods=recipes).write(Path(out))
    if trials:
        return _data_frame(trials_frame(groups))
    return _data_frame((history_frame if history else runs_frame)(groups, partial))


def _request(given: SimpleNamespace) -> tuple[Request, Resources]:
    """Turn the arguments of `run` into a request."""
    request = Request(
        recipes=given.methods if isinstance(given.methods, str) else list(given.methods),
        dataset=str(given.dataset),
        data=Path(given.data) if given.data else None,
        preset=given.preset,
        targets=names(given.targets) or None,
        seeds=seed_list(given.seeds),
        config=Path(given.config) if given.config else None,
        settings=with_roles(given.settings or {}, given.sources, given.val_domains, given.split),
        plugins=paths(given.plugins),
        results=Path(given.results),
        cache=Path(given.cache) if given.cache else None,
        skip_unreadable=given.skip_unreadable,
        until_round=given.until_round,
        keep_models=given.keep_models,
        log=names(given.log),
        classes=kept_classes(given.classes),
        class_names=Path(given.class_names) if given.class_names else None,
    )
    return request, Resources(device=given.device, jobs=given.jobs, threads=given.threads)


def _raise_for(failures: "Sequence[Outcome]") -> None:
    if failures:
        reasons = first_few([failure.reason for failure in failures], 3, " ")
        raise RunError(f"{len(failures)} training(s) failed. {reasons}")


def _data_frame(frame: Frame) -> pd.DataFrame:
    return pd.DataFrame(frame.rows, columns=list(frame.columns))
