"""The commands that train: `run`, `tune` and `reproduce`."""

import logging
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from feddg_bench.cli.flags import added_up, flag, with_flags
from feddg_bench.config.layers import flatten, normal_key, read_config
from feddg_bench.config.request import assignments, names
from feddg_bench.config.study import REPORTS, RESULTS, TRIALS, Resources, Study, study_and_resources

if TYPE_CHECKING:
    from feddg_bench.reporting.suites.suite import Suite

log = logging.getLogger(__name__)

Datasets = Annotated[
    list[str] | None,
    flag(
        "Named sets, folders, manifests or Parquet files. Default: digits, or the suite's.", "NAME|PATH,..."
    ),
]
Reports = Annotated[Path, flag("Where each study gets a folder of tables and plots.", "DIR")]
DryRun = Annotated[bool, flag("List the trainings and estimate time and disk.", None, "--dry-run")]


@with_flags()
def run(
    methods: Annotated[list[str], flag("Recipes, such as fedsr,fedsr+ga,fedprox:mu=0.01+ga+tent.", "R1,R2")],
    dataset: Datasets = None,
    vary: Annotated[
        list[str] | None, flag("Run each of these values of a setting. Repeat it for a grid.", "KEY=V1,V2")
    ] = None,
    reports: Reports = REPORTS,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Train recipes on each held-out domain and seed, and print the table."""
    grid: dict[str, list[str]] = defaultdict(list)
    for text in vary or []:
        for name, values in assignments([text], "--vary").items():
            grid[normal_key(name)] += names(values)
    asked = {"methods": added_up(methods), "datasets": _datasets(dataset) or ["digits"], "vary": grid}
    _carry_out(*study_and_resources(**asked, **options), reports, dry_run)


@with_flags()
def tune(
    methods: Annotated[list[str], flag("Recipes. Each is searched with the same number of trials.", "R1,R2")],
    dataset: Datasets = None,
    trials: Annotated[int, flag("In each search. Trial 0 has the defaults.", "N")] = TRIALS,
    space: Annotated[Path | None, flag("Ranges that override the parts' own.", "FILE.toml")] = None,
    search: Annotated[
        str | None,
        flag(
            "per-seed, the default, or once: search on one further seed, and repeat the best on each.", "HOW"
        ),
    ] = None,
    reports: Reports = REPORTS,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Search each recipe's settings on an equal budget, and print the table of the chosen trials."""
    asked: dict[str, Any] = {"methods": added_up(methods), "datasets": _datasets(dataset) or ["digits"]}
    asked |= {"trials": trials, "space": space, "search": search}
    _carry_out(*study_and_resources(**asked, **options), reports, dry_run)


@with_flags()
def reproduce(
    suite: Annotated[
        str,
        typer.Argument(
            help="table1, table2, all (those two), baselines, iclr2024, fedclip, or your own suite's file."
        ),
    ],
    dataset: Datasets = None,
    reports: Reports = REPORTS,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Train and lay out a suite: the tables of the GA paper's supplement, or your own."""
    from feddg_bench.reporting.suites.files import load_suites, study_of

    study, resources = study_and_resources(suite=suite, **options)
    suites = load_suites(suite, _datasets(dataset), study.with_, study.baseline)
    _carry_out(study_of(suites, study), resources, reports, dry_run, suites)


def _datasets(typed: list[str] | None) -> list[str]:
    """Split lists at their commas. The name of a file or folder stays whole."""
    return [
        name for text in typed or [] for name in ([text] if Path(text).expanduser().exists() else names(text))
    ]


def _carry_out(
    study: Study, resources: Resources, reports: Path, dry_run: bool, suites: "Sequence[Suite]" = ()
) -> None:
    """Train a study, print and write its report, and say what to do next."""
    from feddg_bench.launch import estimate
    from feddg_bench.launch.reporting import report_folder, train_and_report
    from feddg_bench.study.plan import plan

    planned = plan(study, resources)
    if dry_run:
        print(estimate.dry_run(planned, resources), end="")
        return
    report, failures = train_and_report(planned, resources, reports, suites)
    print(report.printed("text", colour=sys.stdout.isatty(), brief=True), end="", flush=True)
    log.info(f"\nLaTeX, plots and report.html are in {report.write(reports, report_folder(planned))}.")
    if failures:
        store = [] if study.results == RESULTS else ["--results", str(study.results)]
        log.error(
            f"{len(failures)} training(s) failed. `{shlex.join(['bench', 'status', *store])}` gives"
            " the reasons."
        )
        raise typer.Exit(1)
    runs = report.results.runs
    if paused := len({run.id for run in runs.stored[runs.state == "unfinished"]}):
        log.info(f"{paused} training(s) are unfinished. Repeat the command without --until-round to go on.")
    elif not study.trials and all(row.spec.data.name == "digits" for row in report.results.rows):
        steps = "bench data download pacs", _on_pacs(study).command()
        log.info("\n  ".join(["That was the embedded digits demo. To run on PACS:", *steps]))


def _on_pacs(study: Study) -> Study:
    """Keep what a study's recipes need on any data set: their plugins and their parts' settings."""
    settings = (read_config(study.config) if study.config else {}) | flatten(study.settings)
    return Study(
        methods=study.methods,
        suite=study.suite,
        datasets=["pacs"],
        vary=study.vary,
        with_=study.with_,
        baseline=study.baseline,
        plugins=study.plugins,
        settings={name: value for name, value in settings.items() if "." in name},
    )
