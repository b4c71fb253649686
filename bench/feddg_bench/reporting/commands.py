"""The commands that fill a table's gaps. One that would not run as printed gives way to a note."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feddg_bench.analysis.recipes import StoredRecipe
from feddg_bench.analysis.results import Cell, Group, Row
from feddg_bench.config.request import join_names
from feddg_bench.config.settings import CLIP
from feddg_bench.config.values import as_text, is_content_name
from feddg_bench.data.catalog import KNOWN
from feddg_bench.reporting.captions import changes, has_given_words
from feddg_bench.store.records import Plan


class Remedies(NamedTuple):
    commands: list[str]
    notes: list[str]


class _Unknown(Exception):
    """The store doesn't say where something is. Its message names the thing."""


def fill_commands(group: Group, rows: Iterable[Row], every_run: bool = False) -> Remedies:
    """The `bench run` commands for the runs that these rows lack, or for all that they have."""
    commands, notes = [], []
    for row in rows:
        # A run that was asked for goes on in its own store, under its own settings.
        gaps: dict[tuple[StoredRecipe, Path], list[Cell]] = defaultdict(list)
        for cell in group.cells(row) if every_run else group.gaps(row):
            like = row.entries.get(cell) or next(iter(row.entries.values()))
            gaps[like.recipe, like.run.store].append(cell)
        try:
            for (recipe, store), cells in gaps.items():
                start = _run_words(group, row, recipe)
                commands += [
                    shlex.join(start + _cell_flags(group, recipe, *each, store))
                    for each in _rectangles(cells)
                ]
        except _Unknown as lost:
            notes.append(f"No command is given for {row.label}: the store doesn't say where {lost} is.")
        if gaps and row.code:
            notes.append(f"A command fills {row.label} only while its parts' code is as it was for that row.")
    return Remedies(commands, notes)


def reproduce_command(
    group: Group, supplied: Mapping[Row, Collection[str]], suite: str, other_dataset: str = ""
) -> Remedies:
    """The `bench reproduce` command with the settings of these rows, less those that the suite supplies."""
    like, plugins = next(iter(supplied)), []
    settings: dict[str, Any] = {}
    try:
        for row, by_suite in supplied.items():
            plan = _plan_of(row)
            settings |= _settings(row.recipe, plan, row.recipe.labelled, left_out=by_suite)
            plugins += _plugins(row.recipe, plan)
        words = ["bench", "reproduce", suite, *_data_flags(group, like), "--preset", like.spec.preset]
    except _Unknown as lost:
        return Remedies(
            [], [f"No command is given for the missing rows: the store doesn't say where {lost} is."]
        )
    cells = _cell_flags(
        group, like.recipe, group.targets, like.seeds, next(iter(like.entries.values())).run.store
    )
    if other_dataset:  # Its place and its targets are not this group's.
        words, cells = [*words[:3], "--dataset", other_dataset, *words[-2:]], cells[2:]
    return Remedies([shlex.join([*words, *plugin_flags(plugins), *set_flags(settings), *cells])], [])


def plugin_flags(plugins: Iterable[Path]) -> list[str]:
    return [word for path in dict.fromkeys(plugins) for word in ("--plugin", str(path))]


def set_flags(settings: dict[str, Any]) -> list[str]:
    return [word for name in sorted(settings) for word in ("--set", f"{name}={as_text(settings[name])}")]


def _run_words(group: Group, row: Row, recipe: StoredRecipe) -> list[str]:
    plan = _plan_of(row)
    # A value that holds the grammar's own signs can't stand in a recipe.
    inline = {name for name in recipe.labelled if not re.search("[+:,]", as_text(recipe.settings[name]))}
    tuning, search = recipe.tuning, []
    if tuning:
        search = [
            "--trials",
            str(tuning.trials),
            *["--space", str(tuning.space_file)] * bool(tuning.space_file),
        ]
    also = recipe.labelled - inline | set(tuning.held if tuning else ())
    return [
        *(
            "bench",
            "tune" if tuning else "run",
            *search,
            "--methods",
            recipe.label(inline),
            *_data_flags(group, row),
        ),
        *("--preset", recipe.spec.preset, *plugin_flags(_plugins(recipe, plan))),
        *set_flags(_settings(recipe, plan, also, left_out=inline)),
    ]


def _plan_of(row: Row) -> Plan | None:
    """A plan that asked for this row. A record alone knows no local paths."""
    plans = (entry.folder.plan() for entry in row.entries.values())
    fitting = (
        p
        for p in plans
        if p and (row.recipe.tuning or not row.stage or row.stage.id in {s.id for s in p.stages})
    )
    return next(fitting, None)


def _data_flags(group: Group, like: Row) -> list[str]:
    plans = (entry.folder.plan() for row in [like, *group.rows] for entry in row.entries.values())
    choosing = ["--skip-unreadable"] if group.data.skipped else []
    choosing += ["--classes", join_names(group.data.classes)] if group.data.class_subset else []
    plan = next(filter(None, plans), None)
    if has_given_words(group.data):
        if not (plan and plan.request.class_names):
            raise _Unknown("the file of class names")
        choosing += ["--class-names", str(plan.request.class_names)]
    if plan:
        paths = {
            "--dataset": plan.request.dataset,
            "--data": plan.request.data,
            "--cache": plan.request.cache,
        }
        return [word for flag, path in paths.items() if path for word in (flag, str(path))] + choosing
    if group.data.name not in ("digits", *KNOWN):
        raise _Unknown(f"the data set {group.data.title}")
    return ["--dataset", group.data.name, *choosing]


def _plugins(recipe: StoredRecipe, plan: Plan | None) -> list[Path]:
    if not plan and (foreign := [part.name for part in recipe.parts if part.code]):
        raise _Unknown(f"the plugin of {foreign[0]}")
    return plan.request.plugins if plan else []


def _settings(
    recipe: StoredRecipe, plan: Plan | None, also: Collection[str], left_out: Collection[str]
) -> dict[str, Any]:
    """What `--set` must give: the changes to the preset, every file, and the settings in `also`."""
    changed = changes(recipe.settings, recipe.spec.preset)
    if not recipe.has("copies", "skip"):
        changed["copies"] = "score"
    settings: dict[str, Any] = {}
    for name, value in recipe.settings.items():
        # Giving one of local_epochs and local_steps is what turns the other off.
        if name in left_out or (name in ("local_epochs", "local_steps") and value is None):
            continue
        if is_content_name(value):
            settings[name] = plan and plan.file_for(name, value)
            if not settings[name]:
                raise _Unknown(f"the file of {name}")
            if name == "backbone":
                settings[name] = f"{CLIP}{settings[name]}"
        elif name in changed or name in also:
            settings[name] = value
    return settings


def _rectangles(cells: Iterable[Cell]) -> list[tuple[list[str], Sequence[int]]]:
    """Gather cells into sets of targets that lack the same seeds."""
    seeds_by_target, targets_by_seeds = defaultdict(list), defaultdict(list)
    for target, seed in cells:
        seeds_by_target[target].append(seed)
    for target, seeds in seeds_by_target.items():
        targets_by_seeds[tuple(seeds)].append(target)
    return [(targets, seeds) for seeds, targets in targets_by_seeds.items()]


def _cell_flags(
    group: Group, recipe: StoredRecipe, targets: Sequence[str], seeds: Sequence[int], store: Path
) -> list[str]:
    spelt = [recipe.spec.data.domains[group.data.domains.index(target)] for target in targets]
    return ["--targets", join_names(spelt), "--seeds", ",".join(map(str, seeds)), "--results", str(store)]
