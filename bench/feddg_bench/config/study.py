"""What is asked for, and where it runs. Each field here is a flag, and an argument of the Python API."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, field_validator

from feddg_bench.config.recipe import with_parts
from feddg_bench.config.request import column_names, join_names, kept_classes, names, paths, seed_list
from feddg_bench.config.values import as_text
from feddg_bench.errors import InputError, unknown
from feddg_bench.system.files import json_digest

RESULTS = Path("results/runs")
REPORTS = Path("reports/runs")
TRIALS = 20
MAX_TRIALS = 1000
KEEP_MODELS = ("all", "selected", "none")
WHILE_LEADING = "while-leading"
"""What a trial keeps unless the user says otherwise: all of its models, until another trial beats it."""
MARGIN = 1.0
PAPER_SUITES = ("table1", "table2", "baselines", "iclr2024", "fedclip")
_CHOICES = {"split": ("leave-one-out", "fixed"), "keep_models": KEEP_MODELS, "search": ("per-seed", "once")}


@dataclass(frozen=True)
class Flag:
    """How a field is given on the command line."""

    help: str
    metavar: str | None = None
    takes: Literal["one", "commas", "pairs", "several"] = "one"
    """All but `one` add up when repeated: lists with commas, KEY=VALUE pairs, or single values."""
    name: str | None = None


def flags_of(options: type) -> dict[str, Flag]:
    """The flags of `Study` or `Resources`, by field."""
    return {
        name: flag
        for name, hint in _hints(options).items()
        for flag in getattr(hint, "__metadata__", ())
        if isinstance(flag, Flag)
    }


@cache
def _hints(options: type) -> dict[str, Any]:
    return get_type_hints(options, include_extras=True)


def flag_name(field: str, flag: Flag) -> str:
    return flag.name or f"--{field.replace('_', '-')}"


def checked_margin(points: float | None) -> float | None:
    if points is not None and not 0 < points <= 100:
        raise InputError(f"The margin is in points, above 0 and up to 100. {points:g} is not.")
    return points


_Names = Annotated[list[str], BeforeValidator(lambda value: names(value or []))]


class StudyRow(BaseModel):
    """One row that a suite asks for."""

    model_config = ConfigDict(frozen=True)

    recipe: str
    on: dict[str, str] = {}
    """Another recipe, on the data sets named here."""
    settings: dict[str, Any] = {}
    """The command can't override these."""
    defaults: dict[str, dict[str, Any]] = {}
    """By preset. The command can override these."""
    like: "StudyRow | None" = None
    """The row whose chosen settings it takes."""

    def recipe_on(self, dataset: str) -> str:
        return self.on.get(dataset, self.recipe)

    def with_parts(self, added: str) -> "StudyRow":
        on = {dataset: with_parts(recipe, added) for dataset, recipe in self.on.items()}
        like = self.like and self.like.with_parts(added)
        return self.model_copy(update={"recipe": with_parts(self.recipe, added), "on": on, "like": like})

    def id_on(self, dataset: str) -> str:
        """Hash what it asks for on a data set, by which a plan remembers that it has asked."""
        asked = [self.recipe_on(dataset), {k: as_text(v) for k, v in self.settings.items()}]
        return json_digest([*asked, self.like.id_on(dataset)] if self.like else asked)[:16]


class Study(BaseModel):
    """A request for runs. Flags, the Python API, `--vary`, `bench tune` and suites all build one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    methods: str | list[str] = []
    """A list of recipes, or `R1,R2`, which only the parts can split, since a setting may hold commas."""
    suite: str | None = None
    """A suite's name or file. Its `rows` stand in place of `methods`."""
    rows: list[StudyRow] = []
    datasets: list[str] = ["digits"]
    vary: Annotated[dict[str, Any], BeforeValidator(lambda grid: dict(grid or {}))] = {}
    trials: int | None = None
    space: Path | None = None
    search: str | None = None

    data: Annotated[
        Path | None,
        Flag(
            "A data set's folder, or a folder of data sets. Default: $FEDDG_BENCH_DATA, else ./data.", "DIR"
        ),
    ] = None
    preset: Annotated[
        str | None,
        Flag("demo, cpu, paper, probe or clip. Default: demo for digits, paper on a GPU, else cpu.", "NAME"),
    ] = None
    plugins: Annotated[
        list[Path],
        BeforeValidator(lambda value: list(map(str, paths(value)))),
        Flag("A file with your own method, weighting, stage or backbone.", "FILE.py", "several", "--plugin"),
    ] = []
    with_: Annotated[
        str,
        BeforeValidator(lambda parts: parts if isinstance(parts, str) else "+".join(parts or [])),
        Flag("Parts that are added to every row, such as fedsam+ga.", "PART+PART", "several", "--with"),
    ] = ""
    config: Annotated[Path | None, Flag("Settings that override the preset.", "FILE.toml")] = None
    settings: Annotated[
        dict[str, Any],
        BeforeValidator(lambda values: dict(values or {})),
        Flag(
            "A setting that overrides the file, such as lr=0.01 or ga.step=0.1.",
            "KEY=VALUE",
            "pairs",
            "--set",
        ),
    ] = {}
    targets: Annotated[
        _Names, Flag("Held-out domains, by name or letter. Default: each in turn.", "D1,D2", "commas")
    ] = []
    seeds: Annotated[
        list[int],
        BeforeValidator(seed_list),
        Flag("Seeds, or a range such as 0-4. Default: 0,1,2.", "0,1,2", "commas"),
    ] = [0, 1, 2]
    sources: Annotated[
        _Names,
        Flag("The domains that are trained on. One training then serves every target.", "D1,D2", "commas"),
    ] = []
    val_domains: Annotated[
        _Names, Flag("Domains that only --select val-domain reads.", "D1,D2", "commas")
    ] = []
    split: Annotated[
        str | None,
        Flag("leave-one-out, or fixed to take the roles from a manifest with WILDS's splits.", "MODE"),
    ] = None
    classes: Annotated[
        list[str],
        BeforeValidator(kept_classes),
        Flag(
            "Keep only these classes: names, a file of names, or fedbn for DomainNet.", "A,B|FILE", "commas"
        ),
    ] = []
    columns: Annotated[
        dict[str, str],
        BeforeValidator(column_names),
        Flag(
            "A manifest's own names for path, label, domain, split or client.",
            "path=NAME,label=NAME",
            "commas",
        ),
    ] = {}
    class_names: Annotated[
        Path | None,
        Flag("With head=text: lines of CLASS,WORDS, or a table, which name classes in prompts.", "FILE"),
    ] = None
    select: Annotated[
        str | None,
        Flag(
            "Which round counts: source-val, val-domain, last or oracle. Default: source-val, or the"
            " suite's.",
            "RULE",
        ),
    ] = None
    baseline: Annotated[
        str | None, Flag("Compare every row with this one, in place of each with its own bases.", "RECIPE")
    ] = None
    margin: Annotated[
        float | None,
        AfterValidator(checked_margin),
        Flag("A gain within this many points is equivalent. Default: 1, or the suite's.", "POINTS"),
    ] = None
    results: Annotated[Path, Flag("The store of runs.", "DIR")] = RESULTS
    reuse: Annotated[
        list[Path],
        BeforeValidator(lambda value: list(map(str, paths(value)))),
        Flag("Another store or a bundle, whose runs are copied and not trained.", "STORE|BUNDLE", "several"),
    ] = []
    cache: Annotated[
        Path | None,
        Flag(
            "For decoded images and features. Default: $FEDDG_BENCH_CACHE, else ~/.cache/feddg-bench.", "DIR"
        ),
    ] = None
    skip_unreadable: Annotated[bool, Flag("Go on without images that can't be read.")] = False
    until_round: Annotated[
        int | None, Flag("Stop after N rounds of the full schedule. Repeat without it to go on.", "N")
    ] = None
    keep_models: Annotated[
        str | None,
        Flag(
            "The models that a run keeps: all, selected or none. Default: all, but none of a losing trial.",
            "WHICH",
        ),
    ] = None
    log: Annotated[
        _Names, Flag("Write each run's curves as it goes, for: tensorboard.", "NAME", "commas")
    ] = []

    @field_validator(*_CHOICES)
    @classmethod
    def _one_of_the_choices(cls, value: str | None, info: Any) -> str | None:
        if value and value.strip().lower() not in _CHOICES[info.field_name]:
            raise unknown(
                f"value of --{info.field_name.replace('_', '-')}:", value, _CHOICES[info.field_name]
            )
        return value.strip().lower() if value else None

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Make a study of a user's values, or say which one is wrong."""
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error") or f"Bad {first['loc'][0]}: {first['msg'].lower()}."
            raise InputError(str(cause)) from None

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @property
    def models_kept(self) -> str:
        return self.keep_models or (WHILE_LEADING if self.trials else "all")

    def settings_with_roles(self) -> dict[str, Any]:
        """Its settings, with those that --sources, --val-domains and --split stand for."""
        roles: dict[str, Any] = {"sources": self.sources, "val_domains": self.val_domains}
        roles = {name: domains for name, domains in roles.items() if domains}
        if self.split:
            roles["fixed_split"] = self.split == "fixed"
        if twice := sorted(roles.keys() & self.settings.keys()):
            raise InputError(f"The setting {twice[0]} is given twice, once by its own flag. Keep one.")
        return self.settings | roles

    def command(self) -> str:
        """The command line that asks for this."""
        if self.suite:
            words = ["reproduce", self.suite]
        else:
            words = ["tune", "--trials", str(self.trials)] if self.trials else ["run"]
            words += ["--space", str(self.space)] if self.space else []
            words += ["--search", self.search] if self.search else []
            words += ["--methods", self.methods if isinstance(self.methods, str) else ",".join(self.methods)]
        for dataset in self.datasets:
            words += ["--dataset", dataset]
        for name, values in self.vary.items():
            words += ["--vary", f"{name}={join_names(map(as_text, values))}"]
        for name, flag in flags_of(Study).items():
            if (value := getattr(self, name)) != Study.model_fields[name].default:
                words += _words(flag_name(name, flag), flag, value)
        return shlex.join(["bench", *words])


def _words(name: str, flag: Flag, value: Any) -> list[str]:
    if value is True:
        return [name]
    if isinstance(value, dict):
        value = [f"{key}={as_text(value[key])}" for key in sorted(value)]
    if flag.takes == "pairs":
        texts = value
    elif flag.takes == "several":
        texts = [value] if isinstance(value, str) else list(map(str, value))
    else:
        texts = [join_names(map(str, value)) if flag.takes == "commas" else str(value)]
    return [word for text in texts for word in (name, text)]


@dataclass(frozen=True)
class Resources:
    """Where a study is trained. Nothing here is part of a run's id."""

    device: Annotated[str, Flag("auto, cpu, cuda, cuda:N or mps.", "D")] = "auto"
    jobs: Annotated[
        int | None, Flag("Trainings at a time. Default: what the cores, memory and GPUs allow.", "N")
    ] = None
    threads: Annotated[
        int, Flag("Threads per training. Results repeat exactly only at the same number.", "N")
    ] = 1
    compile: Annotated[bool, Flag("Train the backbone through torch.compile.")] = False
    launcher: Annotated[str, Flag("local, ray or slurm.", "NAME")] = "local"
    gpus_per_run: Annotated[
        float | None, Flag("Ray and Slurm: GPUs per training. Ray takes fractions.", "N")
    ] = None
    memory_gb: Annotated[float | None, Flag("Ray and Slurm: memory per training.", "GB")] = None
    ray_address: Annotated[
        str | None, Flag("Ray: an existing cluster. Default: $RAY_ADDRESS, else a local one.", "ADDRESS")
    ] = None
    partition: Annotated[str | None, Flag("Slurm: the partition.", "NAME")] = None
    minutes: Annotated[int, Flag("Slurm: the time limit, at which a job is requeued and resumes.", "N")] = 240
    slurm: Annotated[
        Mapping[str, str],
        Flag("Slurm: any other sbatch option, such as account=lab or exclusive.", "KEY[=VALUE]", "pairs"),
    ] = field(default_factory=dict)
    traceback: Annotated[bool, Flag("Show where an error was raised.")] = False

    @property
    def sbatch_options(self) -> dict[str, str]:
        """The options of `slurm` in one spelling. One that takes no value has an empty one."""
        return {name.lstrip("-").replace("_", "-"): str(value) for name, value in self.slurm.items()}

    @property
    def slurm_gpu_option(self) -> str | None:
        """The option of `slurm` that asks for GPUs, if any does."""
        options = self.sbatch_options.items() if self.launcher == "slurm" else ()
        asking = (
            name
            for name, value in options
            if name.startswith("gpus") or (name.startswith(("gres", "tres")) and "gpu" in value)
        )
        return next(asking, None)


def study_and_resources(**options: Any) -> tuple[Study, Resources]:
    """Sort a command's options into what it asks for and where that runs."""
    places = {name: options.pop(name) for name in flags_of(Resources) if name in options}
    if strangers := [name for name in options if name not in Study.model_fields]:
        raise unknown("argument", strangers[0], [*flags_of(Study), *flags_of(Resources)])
    return Study.checked(**options), Resources(**places)
