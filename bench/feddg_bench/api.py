"""What `bench run`, `tune`, `report` and `inspect` do, as functions that return pandas frames."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from feddg_bench.config.layers import flatten
from feddg_bench.config.request import AnyPath, names, paths, seed_list
from feddg_bench.config.study import RESULTS, TRIALS, study_and_resources
from feddg_bench.errors import InputError, RunError, first_few
from feddg_bench.reporting.report import Report
from feddg_bench.reporting.suites.panels import complete_suites
from feddg_bench.results.filters import Filter
from feddg_bench.results.frames import history_frame, runs_frame, trials_frame
from feddg_bench.results.inspection import predictions_frame
from feddg_bench.results.loading import finished_tables, load
from feddg_bench.results.metrics import metric_named
from feddg_bench.results.selection import rule_named

Names = str | Iterable[str]


def run(
    methods: Names, *, dataset: AnyPath = "digits", reports: AnyPath | None = None, **options: Any
) -> pd.DataFrame:
    """Train what isn't stored yet. Return a row per recipe, target and seed.

    `options` are the flags of `bench run`, with `settings` for `--set` and `plugins` for `--plugin`.
    No report is written unless `reports` names a folder.
    Raises InputError before any training, and RunError after all trainings if any of them failed.
    """
    from feddg_bench.launch.reporting import report_folder, train_and_report
    from feddg_bench.study.plan import plan

    study, resources = study_and_resources(methods=_recipes(methods), datasets=[str(dataset)], **options)
    planned, folder = plan(study, resources), Path(reports) if reports else None
    made, failures = train_and_report(planned, resources, folder)
    if folder:
        made.write(folder, report_folder(planned))
    if failures:
        reasons = first_few([failure.reason for failure in failures], 3, " ")
        raise RunError(f"{len(failures)} training(s) failed. {reasons}")
    return _typed(runs_frame(made.results, made.partial))


def tune(
    methods: Names, *, trials: int = TRIALS, space: AnyPath | None = None, **options: Any
) -> pd.DataFrame:
    """Search each recipe's settings on an equal budget. Return a row for each chosen trial.

    `options` are those of `run`, but for `vary`, and `search` is `per-seed` or `once`.
    Losing trials keep no models unless `keep_models` is given.
    """
    return run(methods, trials=trials, space=space, **options)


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
    gains: bool = False,
    baseline: str | None = None,
    margin: float | None = None,
) -> pd.DataFrame:
    """Read stores or bundles: a row per recipe, target and seed, or with `history` per round and client too.

    With `partial`, unfinished runs have the state `unfinished`, and the history holds their rounds so far.
    With `trials`, there is a row for each trial of a search, without target scores.
    With `gains`, there is a row for each gain, with its intervals and verdicts.
    """
    if history + trials + gains > 1:
        raise InputError("history, trials and gains each give a frame of their own. Ask for one.")
    if (baseline or margin) and not (gains or out):
        raise InputError("baseline and margin are for gains. Add gains=True, or out.")
    chosen = Filter(names(dataset), _recipes(methods), where=_conditions(where))
    found = load(paths(results), None, chosen, rule_named(select), metric_named(metric) if metric else None)
    made = Report(found, baseline, complete_suites(found) if out else (), partial, margin=margin)
    if out:
        made.write(Path(out))
    if gains:
        return _typed(made.gains_frame())
    if history:
        return history_frame(found, partial)
    return _typed(trials_frame(found) if trials else runs_frame(found, partial))


def predictions(
    methods: Names,
    *,
    results: AnyPath | Iterable[AnyPath] = RESULTS,
    select: str = "source-val",
    dataset: Names = (),
    targets: Names = (),
    seeds: int | str | Iterable[int] | None = None,
    where: Mapping[str, Any] | None = None,
    data: AnyPath | None = None,
    plugins: AnyPath | Iterable[AnyPath] = (),
    cache: AnyPath | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Return what stored models predict: a row per run and image of source validation and the target."""
    from feddg_bench.study.inspecting import Places, inspect

    chosen_seeds = [] if seeds is None else seed_list(seeds)
    chosen = Filter(names(dataset), _recipes(methods), names(targets), chosen_seeds, _conditions(where))
    tables = finished_tables(load(paths(results), None, chosen, rule_named(select)))
    places = Places(Path(data) if data else None, paths(plugins), Path(cache) if cache else None, device)
    return predictions_frame([run for table in tables for run in inspect(table, places, with_flatness=False)])


def _conditions(where: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    return {name: [value] for name, value in flatten(where or {}).items()}


def _recipes(methods: Names) -> str | list[str]:
    return methods if isinstance(methods, str) else list(methods)


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    """Let pandas choose each column's type, with NaN for a missing number."""
    return pd.DataFrame(frame.to_numpy().tolist(), columns=frame.columns)
