"""The commands that read a store: `report`, `diff`, `diagnose` and `export`."""

import gc
import logging
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feddg_bench.cli import flags
from feddg_bench.cli.flags import flag
from feddg_bench.config.request import REPORTS, RESULTS, assignments, names, seed_list
from feddg_bench.errors import InputError, unknown

if TYPE_CHECKING:
    from feddg_bench.analysis.queries import Filter

log = logging.getLogger(__name__)


def _filter(dataset: str, methods: str, targets: str, seeds: str, where: list[str] | None) -> "Filter":
    from feddg_bench.analysis.queries import Filter
    from feddg_bench.config.layers import normal_key

    conditions = defaultdict(list)
    for text in where or []:
        ((name, value),) = assignments([text], "--where").items()
        conditions[normal_key(name)].append(value)
    return Filter(names(dataset), methods, names(targets), seed_list(seeds) if seeds else [], conditions)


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
    partial: Annotated[
        bool, flag("Also show unfinished runs' rounds so far, apart from the results.", None, "--partial")
    ] = False,
    out: Annotated[Path | None, flag("Also write every format, and the plots, here.", "DIR")] = None,
    baseline: flags.Baseline = None,
    suite: Annotated[
        str | None,
        flag(
            "Lead with a suite's tables: a built-in one such as table1, or a file. Default: complete ones.",
            "NAME",
        ),
    ] = None,
    dataset: flags.OnlyDatasets = "",
    methods: flags.OnlyMethods = "",
    targets: flags.OnlyTargets = "",
    seeds: flags.OnlySeeds = "",
    where: flags.Where = None,
    traceback: flags.Traceback = False,
) -> None:
    """Print tables from stored runs. Nothing is trained."""
    from feddg_bench.analysis.metrics import metric_named
    from feddg_bench.analysis.queries import stored_groups
    from feddg_bench.reporting.files import history_csv, trials_csv
    from feddg_bench.reporting.report import FORMATS, Report
    from feddg_bench.reporting.suites import as_blocks, load_suites, on_datasets, rule_for
    from feddg_bench.reporting.suites.matching import complete_suites

    gc.set_threshold(100_000)  # Records hold no cycles, and a large store has millions of objects.
    format = format.lower()
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if history and trials:
        raise InputError("--history and --trials each print a CSV of their own. Give one.")
    if (history or trials) and format not in ("text", "csv"):
        raise InputError(f"--{'history' if history else 'trials'} is printed as CSV, not as {format}.")
    if (history or trials or format == "csv") and (suite or baseline or per_class) and not out:
        log.warning(
            "CSV holds the runs and no tables, so --suite, --baseline and --per-class have no effect"
            " without --out."
        )
    suites, chosen = load_suites(suite) if suite else [], _filter(dataset, methods, targets, seeds, where)
    groups = stored_groups(
        results or [RESULTS], chosen, rule_for(select, suites), metric_named(metric) if metric else None
    )
    for each in suites:
        try:
            as_blocks(each).check_datasets(group.data.name for group in groups)
        except InputError as error:  # Its runs may be in another store, or filtered out.
            log.warning(f"{error} That recipe is not used.")
    shown = on_datasets(suites, chosen.datasets) or complete_suites(groups)
    made = Report(groups, baseline, shown, partial, per_class=per_class, methods=methods)
    if history:
        sys.stdout.writelines(history_csv(groups, partial))
    elif trials:
        print(trials_csv(groups), end="")
    else:
        print(made.printed(format, colour=sys.stdout.isatty()), end="")
    if partial and not any(group.unfinished for group in groups):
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


def diagnose(
    results: flags.Stores = None,
    out: Annotated[Path, flag("Where tables and plots are written.", "DIR")] = REPORTS,
    vc_dim: Annotated[
        int | None, flag("The bound's d. Default: the number of trained parameters.", "N")
    ] = None,
    delta: Annotated[float, flag("The bound holds with confidence 1 - delta.", "P")] = 0.05,
    dataset: flags.OnlyDatasets = "",
    methods: flags.OnlyMethods = "",
    targets: flags.OnlyTargets = "",
    seeds: flags.OnlySeeds = "",
    where: flags.Where = None,
    data: Annotated[Path | None, flag("Where the data is now, if it has moved.", "PATH")] = None,
    plugin: flags.Plugins = None,
    cache: flags.Cache = None,
    device: flags.Device = "auto",
    traceback: flags.Traceback = False,
) -> None:
    """Estimate the terms of GA's generalization bound for stored runs."""
    if not 0 < delta < 1 or (vc_dim is not None and vc_dim < 1):
        raise InputError("--delta must lie between 0 and 1, and --vc-dim must be at least 1.")
    from feddg_bench.analysis.queries import stored_groups
    from feddg_bench.analysis.selection import SOURCE_VAL

    groups = stored_groups(results or [RESULTS], _filter(dataset, methods, targets, seeds, where), SOURCE_VAL)
    from feddg_bench.engine.diagnose import measure_terms
    from feddg_bench.reporting.diagnosis import diagnosis
    from feddg_bench.reporting.files import report_files, tables_text
    from feddg_bench.system.outputs import write_outputs

    terms = measure_terms(groups, data=data, plugins=plugin or [], cache=cache, device=device)
    tables, plots = diagnosis(groups, terms, vc_dim, delta)
    print(tables_text(tables, "text"), end="")
    write_outputs(out, report_files("diagnosis", tables, plots))
    log.info(f"LaTeX, plots and diagnosis.html are in {out}.")


def export(
    out: Annotated[Path, flag("The file to write.", "FILE.safetensors")] = Path("model.safetensors"),
    results: flags.Stores = None,
    run: Annotated[
        str, flag("A run's id, as `bench status` shows it. The filters below can name a run too.", "ID")
    ] = "",
    select: Annotated[str, flag("Which model: source-val, val-domain or last.", "RULE")] = "source-val",
    dataset: flags.OnlyDatasets = "",
    methods: flags.OnlyMethods = "",
    targets: flags.OnlyTargets = "",
    seeds: flags.OnlySeeds = "",
    where: flags.Where = None,
    cache: flags.Cache = None,
    traceback: flags.Traceback = False,
) -> None:
    """Write one run's selected model, with its class names and preprocessing."""
    from feddg_bench.analysis.queries import stored_entries

    found = stored_entries(results or [RESULTS], _filter(dataset, methods, targets, seeds, where))
    # Of a run that several stores hold, the first finished copy counts.
    entries = {
        (e.folder.id, e.recipe.key.stage): e
        for e in reversed(found)
        if e.folder.id.startswith(run) and e.summary
    }
    from feddg_bench.analysis.selection import rule_named
    from feddg_bench.models.export import export_model

    record = export_model(list(entries.values()), out, cache, rule_named(select))
    model, target = record.selected, record.spec.target if record.spec.shared_targets else "the target"
    print(f"{out}: {record.spec}, round {model.round}, {model.accuracy:.2f}% on {target}")
