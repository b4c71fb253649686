"""The commands that train: `run`, `tune` and `reproduce`."""

import dataclasses
import inspect
import logging
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from feddg_bench.cli import flags
from feddg_bench.cli.flags import flag
from feddg_bench.config.request import (
    REPORTS,
    RESULTS,
    TRIALS,
    Request,
    Resources,
    assignments,
    kept_classes,
    names,
    seed_list,
    with_roles,
)

if TYPE_CHECKING:
    from feddg_bench.reporting.report import Report
    from feddg_bench.reporting.suites import AnySuite
    from feddg_bench.sweeps.plan import Sweep
    from feddg_bench.sweeps.searching import PlannedSearch

log = logging.getLogger(__name__)

_NEXT_STEP = """That was the embedded digits demo. To run on PACS:
  bench data download pacs
  bench {}"""


@dataclass(frozen=True)
class SweepFlags:
    data: flags.Data = None
    preset: Annotated[
        str | None,
        flag("demo, cpu, paper, probe or clip. Default: demo for digits, paper on a GPU, else cpu.", "NAME"),
    ] = None
    targets: Annotated[str, flag("Held-out domains, by name or letter. Default: each in turn.", "D1,D2")] = ""
    sources: flags.Sources = ""
    val_domains: flags.ValDomains = ""
    split: flags.Split = None
    classes: flags.Classes = ""
    class_names: Annotated[
        Path | None, flag("With head=text: lines of CLASS,WORDS, which name classes in prompts.", "FILE")
    ] = None
    select: flags.Select = None
    seeds: Annotated[str, flag("Seeds, or a range such as 0-4.", "0,1,2")] = "0,1,2"
    config: Annotated[Path | None, flag("Settings that override the preset.", "FILE.toml")] = None
    set: Annotated[
        list[str] | None,
        flag("A setting that overrides the file, such as lr=0.01 or ga.step=0.1.", "KEY=VALUE"),
    ] = None
    plugin: flags.Plugins = None
    results: flags.Results = RESULTS
    reports: Annotated[Path, flag("Where tables and plots are written.", "DIR")] = REPORTS
    cache: flags.Cache = None
    skip_unreadable: Annotated[
        bool, flag("Go on without images that can't be read.", None, "--skip-unreadable")
    ] = False
    dry_run: Annotated[bool, flag("List the trainings and estimate time and disk.", None, "--dry-run")] = (
        False
    )
    until_round: Annotated[
        int | None, flag("Stop after N rounds of the full schedule. Repeat without it to go on.", "N")
    ] = None
    keep_models: Annotated[
        str,
        flag(
            "The models that a run keeps: all, selected or none. Default: all, but none of a losing trial.",
            "WHICH",
        ),
    ] = ""
    log: Annotated[str, flag("Write each run's curves as it goes, for: tensorboard.", "NAME")] = ""
    device: flags.Device = "auto"
    jobs: Annotated[
        int | None, flag("Trainings at a time. Default: what the cores, memory and GPUs allow.", "N")
    ] = None
    threads: Annotated[
        int, flag("Threads per training. Results repeat exactly only at the same number.", "N")
    ] = 1
    compile: Annotated[bool, flag("Train the backbone through torch.compile.", None, "--compile")] = False
    launcher: Annotated[str, flag("local, ray or slurm.", "NAME")] = "local"
    gpus_per_run: Annotated[
        float | None, flag("Ray and Slurm: GPUs per training. Ray takes fractions.", "N")
    ] = None
    memory_gb: Annotated[float | None, flag("Ray and Slurm: memory per training.", "GB")] = None
    ray_address: Annotated[
        str | None, flag("Ray: an existing cluster. Default: $RAY_ADDRESS, else a local one.", "ADDRESS")
    ] = None
    partition: Annotated[str | None, flag("Slurm: the partition.", "NAME")] = None
    minutes: Annotated[int, flag("Slurm: the time limit, at which a job is requeued and resumes.", "N")] = 240
    slurm: Annotated[
        list[str] | None, flag("Slurm: any other sbatch option, such as account=lab.", "KEY=VALUE")
    ] = None
    traceback: flags.Traceback = False

    def request(self, recipes: str | list[str], dataset: str) -> Request:
        return Request(
            recipes=recipes,
            dataset=dataset,
            data=self.data,
            preset=self.preset,
            targets=names(self.targets) or None,
            seeds=seed_list(self.seeds),
            config=self.config,
            settings=with_roles(
                assignments(self.set or [], "--set"), self.sources, self.val_domains, self.split
            ),
            plugins=self.plugin or [],
            results=self.results,
            cache=self.cache,
            skip_unreadable=self.skip_unreadable,
            until_round=self.until_round,
            keep_models=self.keep_models.strip().lower() or "all",
            log=names(self.log.lower()),
            classes=kept_classes(self.classes),
            class_names=self.class_names,
        )

    def resources(self) -> Resources:
        same = {field.name: getattr(self, field.name) for field in dataclasses.fields(Resources)}
        same["slurm"] = assignments(self.slurm or [], "--slurm")
        return Resources(**same)


def _with_sweep_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of SweepFlags in place of the command's `**sweep`."""
    *own, _ = inspect.signature(command).parameters.values()
    parameters = [*own, *inspect.signature(SweepFlags).parameters.values()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@_with_sweep_flags
def run(
    methods: Annotated[str, flag("Recipes, such as fedsr,fedsr+ga,fedprox:mu=0.01+ga+tent.", "R1,R2")],
    dataset: flags.Dataset = "digits",
    vary: Annotated[
        list[str] | None, flag("Run each of these values of a setting. Repeat it for a grid.", "KEY=V1,V2")
    ] = None,
    **sweep: Any,
) -> None:
    """Train recipes on each held-out domain and seed, and print the table."""
    given = SweepFlags(**sweep)
    request, resources = given.request(methods, dataset), given.resources()
    grid = {name: names(values) for name, values in assignments(vary or [], "--vary").items()}
    from feddg_bench.sweeps.varying import plan_grid

    varied = [word for text in vary or [] for word in ("--vary", text)]
    _carry_out(plan_grid(request, resources, grid), given, [], ["run", "--methods", methods, *varied], grid)


@_with_sweep_flags
def tune(
    methods: Annotated[str, flag("Recipes. Each is searched with the same number of trials.", "R1,R2")],
    dataset: flags.Dataset = "digits",
    trials: Annotated[int, flag("For each recipe, target and seed. Trial 0 has the defaults.", "N")] = TRIALS,
    space: Annotated[Path | None, flag("Ranges that override the parts' own.", "FILE.toml")] = None,
    **sweep: Any,
) -> None:
    """Search each recipe's settings on an equal budget, and print the table of the chosen trials."""
    given = SweepFlags(**sweep)
    request, resources = given.request(methods, dataset), given.resources()
    from feddg_bench.reporting.suites import rule_for
    from feddg_bench.sweeps.searching import plan_search

    search = plan_search(request, resources, trials, space, rule_for(given.select, []))
    _carry_out_searches([search], given, [], methods)


def _carry_out_searches(
    searches: "Sequence[PlannedSearch]", given: SweepFlags, suites: "Sequence[AnySuite]", methods: str = ""
) -> None:
    """Train the searches' trials, and print and write the report of the chosen ones."""
    from feddg_bench.reporting.report import Report, require_room_for_report
    from feddg_bench.sweeps.estimate import dry_run
    from feddg_bench.sweeps.sweep import check_writable
    from feddg_bench.sweeps.tuning import open_trials, run_search, search_groups

    if given.dry_run:
        print(dry_run(list(map(open_trials, searches)), given.resources()), end="")
        return
    check_writable(given.reports)
    require_room_for_report(given.reports, suites)
    failures = [f for each in searches for f in run_search(each, given.resources(), bool(given.keep_models))]
    _show(Report(search_groups(*searches), suites=suites, methods=methods), given, len(failures))


@_with_sweep_flags
def reproduce(
    suite: Annotated[
        str,
        typer.Argument(
            help="table1, table2, all (those two), baselines, iclr2024, fedclip, or your own suite's file."
        ),
    ],
    dataset: Annotated[
        str,
        flag("One or more data sets, such as pacs,officehome. Default: the suite's, else digits.", "NAMES"),
    ] = "",
    **sweep: Any,
) -> None:
    """Train and lay out a suite: the tables of the GA paper's supplement, or your own."""
    from feddg_bench.reporting.suites import load_suites, on_datasets, rule_for
    from feddg_bench.reporting.suites.custom import CustomSuite

    given, suites = SweepFlags(**sweep), load_suites(suite)
    custom = suites[0] if isinstance(suites[0], CustomSuite) else None
    given = dataclasses.replace(given, preset=given.preset or (custom.preset if custom else None))
    usual = [custom.beside(name) for name in custom.datasets] if custom else []
    datasets = ([dataset] if Path(dataset).exists() else names(dataset)) if dataset else usual or ["digits"]
    suites, requests = on_datasets(suites, datasets), [given.request([], name) for name in datasets]
    from feddg_bench.sweeps.reproduce import plan_suites, plan_tuned_suite

    if custom and custom.trials:
        rule = rule_for(given.select, suites)
        _carry_out_searches(plan_tuned_suite(custom, requests, given.resources(), rule), given, suites)
    else:
        _carry_out(plan_suites(suites, requests, given.resources()), given, suites, ["reproduce", suite])


def _carry_out(
    sweeps: "Sequence[Sweep]",
    given: SweepFlags,
    suites: "Sequence[AnySuite]",
    command: list[str],
    grid: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Train the sweeps, print and write their report, and say what to do next."""
    from feddg_bench.reporting.report import Report, require_room_for_report
    from feddg_bench.reporting.suites import rule_for
    from feddg_bench.sweeps.estimate import dry_run
    from feddg_bench.sweeps.results import require_selectable, sweep_groups
    from feddg_bench.sweeps.sweep import check_writable, run_sweeps
    from feddg_bench.sweeps.varying import grid_points

    rule = rule_for(given.select, suites)
    require_selectable(sweeps, rule)
    if given.dry_run:
        print(dry_run(sweeps, given.resources()), end="")
        return
    check_writable(given.reports)
    require_room_for_report(given.reports, suites)
    failures = run_sweeps(sweeps, given.resources())
    partial, points = given.until_round is not None, grid_points(sweeps, grid or {}, rule)
    methods = () if suites else sweeps[0].request.recipes
    report = Report(sweep_groups(sweeps, rule), suites=suites, partial=partial, grid=points, methods=methods)
    _show(report, given, len(failures))
    if paused := sum(len(group.unfinished) for group in report.groups):
        log.info(f"{paused} training(s) are unfinished. Repeat the command without --until-round to go on.")
    elif all(group.data.name == "digits" for group in report.groups):
        log.info(_NEXT_STEP.format(shlex.join([*command, *_part_flags(given), "--dataset", "pacs"])))


def _show(report: "Report", given: SweepFlags, failures: int) -> None:
    """Print and write a command's report, and exit with 1 if trainings failed."""
    print(report.printed("text", colour=sys.stdout.isatty(), brief=True), end="", flush=True)
    report.write(given.reports)
    log.info(f"\nLaTeX, plots and report.html are in {given.reports}.")
    if failures:
        status = shlex.join(
            ["bench", "status", *["--results", str(given.results)] * (given.results != RESULTS)]
        )
        log.error(f"{failures} training(s) failed. `{status}` gives the reasons.")
        raise typer.Exit(1)


def _part_flags(given: SweepFlags) -> list[str]:
    """The flags that a command's recipes need on any data set: their plugins and their parts' settings."""
    from feddg_bench.config.layers import flatten, read_config
    from feddg_bench.reporting.commands import plugin_flags, set_flags

    filed = read_config(given.config) if given.config else {}
    settings = filed | flatten(assignments(given.set or [], "--set"))
    return plugin_flags(given.plugin or []) + set_flags(
        {k: value for k, value in settings.items() if "." in k}
    )
