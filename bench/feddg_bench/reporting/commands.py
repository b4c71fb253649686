"""The commands that fill a table's gaps. One that would not run as printed gives way to a note."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from feddg_bench.config.settings import CLIP
from feddg_bench.config.study import RESULTS, Study
from feddg_bench.config.values import as_text, is_content_name
from feddg_bench.data.catalog import KNOWN
from feddg_bench.reporting.notes import distinct, has_given_words
from feddg_bench.reporting.tables.table import Hint
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.store.bundle import is_unpacked
from feddg_bench.store.claims import Claim


class Remedies(NamedTuple):
    commands: list[str]
    notes: list[str]


def joined(remedies: Sequence[Remedies]) -> Remedies:
    commands = distinct(command for each in remedies for command in each.commands)
    return Remedies(commands, distinct(note for each in remedies for note in each.notes))


class _Unknown(Exception):
    """The store doesn't say where something is. Its message names the thing."""


def fill_commands(table: Results) -> Remedies:
    """The commands for the runs that a table lacks."""
    return joined([row_commands(table, row, table.gaps(row)) for row in table.rows])


def row_commands(table: Results, row: Row, cells: Sequence[tuple[str, int]]) -> Remedies:
    """The commands for a row's runs on these targets and seeds."""
    if not cells:
        return Remedies([], [])
    # A run that was asked for goes on in its own store, under its own settings.
    asked = {
        (run.target, run.seed): (run.recipe, _to_train_in(run.stored.store)) for run in _stored(table, row)
    }
    usual = next(iter(asked.values()))
    by_origin = defaultdict(list)
    for cell in cells:
        by_origin[asked.get(cell, usual)].append(cell)
    commands = []
    for (recipe, store), own in by_origin.items():
        try:
            study = _study_of(table, row, recipe)
        except _Unknown as lost:
            return Remedies(
                [], [Hint(f"No command is given for {row.label}: the store doesn't say where {lost} is.")]
            )
        spelling = dict(zip(table.data.domains, recipe.spec.data.domains, strict=True))
        commands += [
            study.replace(targets=[spelling[name] for name in targets], seeds=seeds, results=store).command()
            for targets, seeds in _rectangles(own)
        ]
    notes: list[str] = [
        Hint(f"A command fills {row.label} only while its parts' code is as it was for that row.")
    ]
    return Remedies(commands, notes if row.code else [])


def suite_command(
    table: Results, asked: dict[str, Any], is_supplied: Callable[[Row, str], bool], other_dataset: str = ""
) -> Remedies:
    """The `bench reproduce` command with a table's settings, less those that the suite supplies."""
    try:
        studies = {row: _study_of(table, row, row) for row in table.rows}
    except _Unknown as lost:
        return Remedies(
            [], [Hint(f"No command is given for the missing rows: the store doesn't say where {lost} is.")]
        )
    first = table.rows[0]
    study = studies[first].replace(
        **asked,
        settings={
            k: v for row, own in studies.items() for k, v in own.settings.items() if not is_supplied(row, k)
        },
        plugins=list(dict.fromkeys(plugin for own in studies.values() for plugin in own.plugins)),
        targets=table.targets,
        seeds=table.seeds(first),
        results=_to_train_in(_stored(table, first)[0].stored.store),
    )
    if other_dataset:
        study = study.replace(
            datasets=[other_dataset], targets=[], classes=[], columns={}, class_names=None, data=None
        )
    return Remedies([study.command()], [])


def _to_train_in(store: Path) -> Path:
    return RESULTS if is_unpacked(store) else store


def _stored(table: Results, row: Row) -> list[Any]:
    return [run for run in table.of(row).itertuples() if run.stored]


def _study_of(table: Results, row: Row, recipe: Row) -> Study:
    """The stored study of one of a row's recipes. Where no plan names it, its records have to give one."""
    if recipe.study:
        return recipe.study
    spec, data, tuning = recipe.spec, recipe.spec.data, recipe.tuning
    own = _claim(table, [row], lambda claim: bool(tuning) or recipe.stage in (None, *claim.stages))
    if not own and (foreign := [part.name for part in recipe.parts if part.code]):
        raise _Unknown(f"the plugin of {foreign[0]}")
    # Any run on this data can say where the data is.
    any_claim = own or _any_claim(table)
    places = any_claim.study if any_claim else Study(datasets=[data.name])
    if not any_claim and data.name not in ("digits", *KNOWN):
        raise _Unknown(f"the data set {data.title}")
    if has_given_words(data) and not places.class_names:
        raise _Unknown("the file of class names")
    # A value that holds the grammar's own signs can't stand in a recipe.
    inline = {name for name in recipe.labelled if not re.search("[+:,]", as_text(recipe.settings[name]))}
    return Study(
        methods=[recipe.recipe(inline)],
        datasets=places.datasets,
        data=places.data,
        cache=places.cache,
        preset=spec.preset,
        plugins=own.study.plugins if own else [],
        settings={name: value for name, value in _given_settings(recipe, own).items() if name not in inline},
        classes=data.classes if data.class_subset else [],
        columns=places.columns,
        class_names=places.class_names if has_given_words(data) else None,
        skip_unreadable=bool(data.skipped),
        trials=tuning.trials if tuning else None,
        space=tuning.space_file if tuning else None,
        select=tuning.rule if tuning else None,
    )


@lru_cache(maxsize=1)
def _any_claim(table: Results) -> Claim | None:
    return _claim(table, table.rows, lambda claim: True)


def _claim(table: Results, rows: Iterable[Row], fits: Callable[[Claim], bool]) -> Claim | None:
    claims = (run.stored.folder.claim() for row in rows for run in _stored(table, row))
    return next((claim for claim in claims if claim and fits(claim)), None)


def _given_settings(recipe: Row, claim: Claim | None) -> dict[str, Any]:
    """The settings that must have been given: every file, and each value that is not the usual one."""
    settings: dict[str, Any] = {}
    for name, value in recipe.settings.items():
        # Giving one of local_epochs and local_steps is what turns the other off.
        if name in recipe.spec.data.idle_settings or (
            name in ("local_epochs", "local_steps") and value is None
        ):
            continue
        if is_content_name(value):
            file: Path | None = claim.files.get(value) if claim else None
            if not file:
                raise _Unknown(f"the file of {name}")
            settings[name] = f"{CLIP}{file}" if name == "backbone" else file
        elif not recipe.is_usual(name) or (recipe.tuning and name in recipe.tuning.held):
            settings[name] = value
    return settings


def _rectangles(cells: Iterable[tuple[str, int]]) -> list[tuple[list[str], list[int]]]:
    """Gather cells into sets of targets that have the same seeds."""
    seeds_by_target, targets_by_seeds = defaultdict(list), defaultdict(list)
    for target, seed in cells:
        seeds_by_target[target].append(seed)
    for target, seeds in seeds_by_target.items():
        targets_by_seeds[tuple(seeds)].append(target)
    return [(targets, list(seeds)) for seeds, targets in targets_by_seeds.items()]
