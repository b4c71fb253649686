"""The commands that train: `run`, `tune`, `reproduce` and `compare`."""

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
from feddg_bench.config.study import REPORTS, RESULTS, TRIALS, Resources, Study, flags_of, study_and_resources
from feddg_bench.errors import InputError

if TYPE_CHECKING:
    from feddg_bench.reporting.suites.suite import Suite
    from feddg_bench.study.plan import Planned

log = logging.getLogger(__name__)

Datasets = Annotated[
    list[str] | None,
    flag(
        "Named sets, folders, manifests or Parquet files. Default: digits, or the suite's.", "NAME|PATH,..."
    ),
]
Reports = Annotated[Path, flag("Where each study gets a folder of tables and plots.", "DIR")]
DryRun = Annotated[bool, flag("List the trainings and estimate time and disk.", None, "--dry-run")]
_COMPARED = RESULTS.with_name("compare")
"""A store of its own, as the leaderboard's runs are copied into it."""
_OF_A_COMPARISON = (
    "plugins", "data", "classes", "columns", "skip_unreadable", "baseline", "margin", "reuse", "cache",
    "keep_models", *flags_of(Resources),
)  # fmt: skip
"""The flags that leave the leaderboard's protocol as it is."""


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
    _plan_and_carry_out(*study_and_resources(**asked, **options), reports, dry_run)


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
    _plan_and_carry_out(*study_and_resources(**asked, **options), reports, dry_run)


@with_flags()
def reproduce(
    suite: Annotated[
        str,
        typer.Argument(
            help="table1, table2, all (those two), baselines, iclr2024, fedclip, leaderboard, or a file."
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
    _plan_and_carry_out(study_of(suites, study), resources, reports, dry_run, suites)


@with_flags(*_OF_A_COMPARISON)
def compare(
    methods: Annotated[
        list[str] | None, flag("Your recipes, which are tuned, trained and placed.", "R1,R2")
    ] = None,
    dataset: Datasets = None,
    backbones: Annotated[
        list[str] | None, flag("dinov2, resnet18, or any other backbone. Default: those two.", "NAMES")
    ] = None,
    results: Annotated[Path, flag("The store of runs.", "DIR")] = _COMPARED,
    reports: Annotated[
        Path | None, flag(f"Where the tables and the plot go. Default: {REPORTS}, if it trains.", "DIR")
    ] = None,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Print the leaderboard. Only what it lacks is trained: your recipes, data sets and backbones."""
    from feddg_bench.reporting.suites import shipped
    from feddg_bench.reporting.suites.files import LEADERBOARD, load_suites, study_of

    study, resources = study_and_resources(suite=LEADERBOARD, results=results, **options)
    (suite,) = load_suites(LEADERBOARD, _datasets(dataset), baseline=study.baseline)
    suite = suite.with_backbones(names(added_up(backbones)))
    if not methods and shipped.has_all_of(suite):
        if study.plugins or study.reuse or dry_run:
            raise InputError(
                "Nothing is to be trained, so --plugin, --reuse and --dry-run have no use. Add --methods."
            )
        report = shipped.report(suite, study)
        print(report.printed("text", colour=sys.stdout.isatty(), brief=True), end="", flush=True)
        if reports:
            log.info(f"\nLaTeX, plots and report.html are in {report.write(reports)}.")
        return

    from feddg_bench.config.registry import Registry
    from feddg_bench.config.resolve import recipe_texts
    from feddg_bench.launch.agreement import require_agreement, reusing
    from feddg_bench.study.plan import plan

    added = suite.added_rows(recipe_texts(added_up(methods), Registry(study.plugins)))
    study = study_of([suite], study)
    study = study.replace(rows=study.rows + added, reuse=[shipped.BUNDLE, *study.reuse])
    planned = reusing(plan(study, resources), shipped.BUNDLE)
    if shipped.BUNDLE in planned.study.reuse and not dry_run:
        require_agreement(planned, shipped.BUNDLE, resources)
    _carry_out(planned, resources, reports or REPORTS, dry_run, [suite])


def _datasets(typed: list[str] | None) -> list[str]:
    """Split lists at their commas. The name of a file or folder stays whole."""
    return [
        name for text in typed or [] for name in ([text] if Path(text).expanduser().exists() else names(text))
    ]


def _plan_and_carry_out(
    study: Study, resources: Resources, reports: Path, dry_run: bool, suites: "Sequence[Suite]" = ()
) -> None:
    from feddg_bench.study.plan import plan

    _carry_out(plan(study, resources), resources, reports, dry_run, suites)


def _carry_out(
    planned: "Planned", resources: Resources, reports: Path, dry_run: bool, suites: "Sequence[Suite]"
) -> None:
    """Train a study, print and write its report, and say what to do next."""
    from feddg_bench.launch import estimate
    from feddg_bench.launch.reporting import report_folder, train_and_report

    study = planned.study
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
