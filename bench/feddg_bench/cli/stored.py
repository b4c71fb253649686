"""The commands that read a store: `report`, `diff`, `inspect`, `diagnose`, `export` and `bundle`."""

import gc
import logging
import shlex
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feddg_bench.cli import flags
from feddg_bench.cli.flags import added_up, flag
from feddg_bench.config.layers import normal_key
from feddg_bench.config.request import assignments, names, seed_list
from feddg_bench.config.study import REPORTS, RESULTS
from feddg_bench.errors import InputError, unknown

if TYPE_CHECKING:
    from feddg_bench.results.filters import Filter

log = logging.getLogger(__name__)

Typed = list[str] | None
MovedData = Annotated[Path | None, flag("Where the data is now, if it has moved.", "PATH")]
_INSPECTION = REPORTS.with_name("inspection")


def _filter(dataset: Typed, methods: Typed, targets: Typed, seeds: Typed, where: Typed) -> "Filter":
    from feddg_bench.results.filters import Filter

    conditions = defaultdict(list)
    for text in where or []:
        for name, value in assignments([text], "--where").items():
            conditions[normal_key(name)].append(value)
    return Filter(
        names(added_up(dataset)),
        added_up(methods),
        names(added_up(targets)),
        seed_list(added_up(seeds)) if added_up(seeds) else [],
        conditions,
    )


def report(
    results: flags.Stores = None,
    format: Annotated[str, flag("text, latex, markdown, csv or html.", "NAME")] = "text",
    select: flags.Select = None,
    metric: Annotated[
        str | None,
        flag("accuracy, macro-f1 or balanced-accuracy. Default: the one that the runs select by.", "NAME"),
    ] = None,
    per_class: Annotated[
        bool, flag("Add a table of each class's recall, or F1.", None, "--per-class")
    ] = False,
    history: Annotated[
        bool, flag("Print CSV with a row per round and participating client.", None, "--history")
    ] = False,
    trials: Annotated[
        bool, flag("Print CSV with a row per trial of `bench tune`, without target scores.", None, "--trials")
    ] = False,
    gains: Annotated[
        bool, flag("Print CSV with a row per gain, with its intervals and verdicts.", None, "--gains")
    ] = False,
    partial: Annotated[
        bool, flag("Also show unfinished runs' rounds so far, apart from the results.", None, "--partial")
    ] = False,
    out: Annotated[Path | None, flag("Also write every format, and the plots, here.", "DIR")] = None,
    baseline: flags.Baseline = None,
    margin: flags.Margin = None,
    suite: Annotated[
        str | None,
        flag(
            "Lead with a suite's tables: a built-in one such as table1, or a file. Default: a bundle's own,"
            " or complete ones.",
            "NAME",
        ),
    ] = None,
    dataset: flags.OnlyDatasets = None,
    methods: flags.OnlyMethods = None,
    targets: flags.OnlyTargets = None,
    seeds: flags.OnlySeeds = None,
    where: flags.Where = None,
    traceback: flags.Traceback = False,
) -> None:
    """Print tables from stored runs. Nothing is trained."""
    from feddg_bench.reporting.files import frame_csv, history_csv
    from feddg_bench.reporting.leaderboard import report_kind
    from feddg_bench.reporting.report import FORMATS
    from feddg_bench.reporting.suites.files import load_suites
    from feddg_bench.reporting.suites.panels import complete_suites
    from feddg_bench.results.frames import trials_frame
    from feddg_bench.results.loading import load
    from feddg_bench.results.metrics import metric_named
    from feddg_bench.results.selection import SOURCE_VAL, rule_named
    from feddg_bench.store.bundle import suite_in

    gc.set_threshold(100_000)  # Records hold no cycles, and a large store has millions of objects.
    format = format.lower()
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    frames = [
        name for name, asked in {"--history": history, "--trials": trials, "--gains": gains}.items() if asked
    ]
    if len(frames) > 1:
        raise InputError(f"{' and '.join(frames)} each print a CSV of their own. Give one.")
    if frames and format not in ("text", "csv"):
        raise InputError(f"{frames[0]} is printed as CSV, not as {format}.")
    of_tables = {} if gains else {"--suite": suite, "--baseline": baseline, "--margin": margin}
    unread = [name for name, given in (of_tables | {"--per-class": per_class}).items() if given]
    if (frames or format == "csv") and unread and not out:
        log.warning(f"This CSV holds no tables, so {' and '.join(unread)} can have no effect without --out.")
    chosen = _filter(dataset, methods, targets, seeds, where)
    suite = suite or suite_in(results or [RESULTS])
    suites = load_suites(suite, chosen.datasets, baseline=baseline) if suite else []
    rule = rule_named(select or (suites and suites[0].select) or SOURCE_VAL.name)
    found = load(results or [RESULTS], None, chosen, rule, metric_named(metric) if metric else None)
    made = report_kind(suites)(found, baseline, suites or complete_suites(found), partial, per_class, margin)
    if history:
        sys.stdout.writelines(history_csv(found, partial))
    elif trials:
        print(frame_csv(trials_frame(found)), end="")
    elif gains:
        print(frame_csv(made.gains_frame()), end="")
    else:
        print(made.printed(format, colour=sys.stdout.isatty()), end="")
    if partial and not any(table.unfinished for table in found.tables):
        log.info("No chosen run has begun and is unfinished.")
    if out:
        made.write(out)
        log.info(f"LaTeX, plots and report.html are in {out}.")


def diff(
    first: Annotated[str, typer.Argument(help="A run's id or its start, or its folder.", metavar="RUN")],
    second: Annotated[str, typer.Argument(help="The run to compare it with.", metavar="RUN")],
    results: flags.Stores = None,
    traceback: flags.Traceback = False,
) -> None:
    """Show how two runs differ: settings, code, environment, scores and curves."""
    from feddg_bench.reporting.files import tables_text
    from feddg_bench.reporting.tables.diff import diff_tables
    from feddg_bench.store.runs import find_run

    print(
        tables_text(diff_tables(*(find_run(run, results or [RESULTS]) for run in (first, second))), "text"),
        end="",
    )


def inspect(
    methods: Annotated[list[str], flag("The recipes to look into, and to set side by side.", "R1,R2")],
    out: Annotated[Path, flag("Where the predictions and pictures are written.", "DIR")] = _INSPECTION,
    results: flags.Stores = None,
    select: Annotated[str, flag("Which model: source-val, val-domain or last.", "RULE")] = "source-val",
    dataset: flags.OnlyDatasets = None,
    targets: flags.OnlyTargets = None,
    seeds: flags.OnlySeeds = None,
    where: flags.Where = None,
    data: MovedData = None,
    plugin: flags.Plugins = None,
    cache: flags.Cache = None,
    device: flags.Device = "auto",
    traceback: flags.Traceback = False,
) -> None:
    """Write stored runs' predictions, and draw their mistakes, calibration, features and flatness."""
    from feddg_bench.reporting.files import tables_text
    from feddg_bench.reporting.inspection import require_drawable, write_inspection
    from feddg_bench.results.loading import finished_tables, load
    from feddg_bench.results.selection import rule_named

    chosen = _filter(dataset, methods, targets, seeds, where)
    tables = finished_tables(load(results or [RESULTS], None, chosen, rule_named(select)))
    require_drawable(tables)
    from feddg_bench.study import inspecting

    places = inspecting.Places(data, plugin or [], cache, device)
    found = {table: list(inspecting.inspect(table, places, with_flatness=True)) for table in tables}
    print(tables_text(write_inspection(found, out), "text"), end="")
    log.info(f"predictions.csv, the arrays, the pictures and inspection.html are in {out}.")


def diagnose(
    results: flags.Stores = None,
    out: Annotated[Path, flag("Where tables and plots are written.", "DIR")] = REPORTS,
    vc_dim: Annotated[
        int | None, flag("The bound's d. Default: the number of trained parameters.", "N")
    ] = None,
    delta: Annotated[float, flag("The bound holds with confidence 1 - delta.", "P")] = 0.05,
    dataset: flags.OnlyDatasets = None,
    methods: flags.OnlyMethods = None,
    targets: flags.OnlyTargets = None,
    seeds: flags.OnlySeeds = None,
    where: flags.Where = None,
    data: MovedData = None,
    plugin: flags.Plugins = None,
    cache: flags.Cache = None,
    device: flags.Device = "auto",
    traceback: flags.Traceback = False,
) -> None:
    """Estimate the terms of GA's generalization bound for stored runs."""
    if not 0 < delta < 1 or (vc_dim is not None and vc_dim < 1):
        raise InputError("--delta must lie between 0 and 1, and --vc-dim must be at least 1.")
    from feddg_bench.reporting.diagnosis import diagnosis, finished_trainings
    from feddg_bench.results.loading import load

    trainings = finished_trainings(
        load(results or [RESULTS], None, _filter(dataset, methods, targets, seeds, where))
    )
    from feddg_bench.engine.diagnose import measure_terms
    from feddg_bench.reporting.files import drawn, report_files, tables_text
    from feddg_bench.reporting.page import as_page
    from feddg_bench.system.outputs import write_outputs

    terms = measure_terms(trainings, data=data, plugins=plugin or [], cache=cache, device=device)
    tables, plots = diagnosis(trainings, terms, vc_dim, delta)
    print(tables_text(tables, "text"), end="")
    pictures = drawn(plots, out)
    write_outputs(out, report_files("diagnosis", tables, pictures, as_page(tables, pictures)))
    log.info(f"LaTeX, plots and diagnosis.html are in {out}.")


def export(
    out: Annotated[Path, flag("The file to write.", "FILE.safetensors")] = Path("model.safetensors"),
    results: flags.Stores = None,
    run: Annotated[
        str, flag("A run's id, as `bench status` shows it. The filters below can name a run too.", "ID")
    ] = "",
    select: Annotated[str, flag("Which model: source-val, val-domain or last.", "RULE")] = "source-val",
    dataset: flags.OnlyDatasets = None,
    methods: flags.OnlyMethods = None,
    targets: flags.OnlyTargets = None,
    seeds: flags.OnlySeeds = None,
    where: flags.Where = None,
    plugin: flags.Plugins = None,
    cache: flags.Cache = None,
    traceback: flags.Traceback = False,
) -> None:
    """Write one run's selected model, with its class names and preprocessing."""
    from feddg_bench.results.loading import one_finished_run
    from feddg_bench.results.selection import rule_named

    rule = rule_named(select)
    folder = one_finished_run(results or [RESULTS], _filter(dataset, methods, targets, seeds, where), run)
    if not ((record := folder.record()) and rule.kept and (kept := rule.kept(record))):
        raise InputError(f"This run keeps no model under --select {rule.name}.")
    from feddg_bench.config.registry import Registry
    from feddg_bench.models.export import export_model

    Registry(plugin or [])  # A frozen backbone of the user's own is built again from its plugin.
    record = record.model_copy(update={"selected": kept})
    export_model(folder, record, out, cache)
    model, target = record.selected, record.spec.target if record.spec.shared_targets else "the target"
    print(f"{out}: {record.spec}, round {model.round}, {model.accuracy:.2f}% on {target}")


def bundle(
    out: Annotated[Path, flag("The file to write.", "FILE.zip")],
    results: Annotated[Path, flag("The store of runs.", "DIR")] = RESULTS,
    suite: Annotated[str | None, flag("Only what this suite's table rests on, and its file.", "NAME")] = None,
    brief: Annotated[
        bool, flag("Leave out the clients' losses and accuracies in each round.", None, "--brief")
    ] = False,
    traceback: flags.Traceback = False,
) -> None:
    """Write one anonymous file with the records, plans and plugins, from which the tables can be rebuilt."""
    from feddg_bench.reporting.tables.table import size_text
    from feddg_bench.study.bundling import write_bundle

    records = write_bundle(results, suite, out, brief)
    print(f"{out}: {records} record(s) in {size_text(out.stat().st_size)}. To rebuild its tables:")
    print(f"  {shlex.join(['bench', 'report', '--results', str(out), '--out', 'tables'])}")
