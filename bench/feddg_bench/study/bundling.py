"""Gathering what a reviewer needs to rebuild a study's tables."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from feddg_bench.config.plugins import backbone_code, code_digest, files_behind
from feddg_bench.config.registry import Registry
from feddg_bench.errors import InputError, first_few
from feddg_bench.reporting.sharing import without_folders
from feddg_bench.reporting.suites.files import load_suites
from feddg_bench.reporting.suites.panels import fill_panels
from feddg_bench.reporting.suites.tracks import find_tracks
from feddg_bench.results.loading import load
from feddg_bench.results.results import Results
from feddg_bench.results.selection import SOURCE_VAL, rule_named
from feddg_bench.results.trials import with_outcomes
from feddg_bench.store import documents
from feddg_bench.store.anonymous import anonymous_claim, anonymous_plan, require_anonymous
from feddg_bench.store.bundle import DOCUMENTS, PLUGINS, SUITE, as_lines, is_bundle, packed
from feddg_bench.store.plans import FOLDER, Plan, read_plans
from feddg_bench.store.runs import Failure, RunFolder, require_store
from feddg_bench.system.files import write_atomically

log = logging.getLogger(__name__)

COMMAND = "bench report --results BUNDLE.zip --out tables"
_README = f"""# A bundle of feddg-bench

This command rebuilds the tables and plots. It needs no data, and runs none of the code here.

    {COMMAND}

`{DOCUMENTS}` has each training's record, and the plans that asked for them. Of a search's losing trials it
has only the validation scores. `bundle.json` has the libraries' versions and every file's checksum. `{SUITE}`
and `{PLUGINS}` have the table's description and the authors' own methods, if there are any.
"""


def write_bundle(store: Path, suite: str | None, out: Path, brief: bool = False) -> int:
    """Write a bundle of a store, or of what a suite's table rests on. Return its number of records."""
    require_store(store)
    if out.exists() and not is_bundle(out):
        raise InputError(f"'{out}' is not from `bench bundle`, so it is left as it is. Choose another --out.")
    results = _for_suite(store, suite) if suite else load([store])
    chosen = results.trials[results.trials.chosen.astype(bool)]
    runs = {run.id: run.folder for run in [*results.runs.stored, *chosen.stored] if run}
    plans = _plans(store, runs.keys() | {run.id for run in results.trials.stored})
    stored = {f"{FOLDER}/{plan.id}.json": documents.as_bytes(anonymous_plan(plan)) for plan in plans}
    for folder in runs.values():
        stored |= {f"{folder.id}/{name}": content for name, content in _documents_of(folder, brief)}
    for name, content in stored.items():
        require_anonymous(name, content, is_users_text=False)

    files = {DOCUMENTS: as_lines(stored)}
    own = _suite_files(suite) | _plugin_files(results, plans, list(runs.values()))
    for name, file in own.items():
        files[name] = file.read_bytes()
        require_anonymous(file, files[name], is_users_text=True)
    suite = f"{SUITE}/{Path(suite).name}" if suite and Path(suite).is_file() else suite
    write_atomically(out, packed(files | {"README.md": _README.encode()}, suite, COMMAND, _versions(results)))
    return sum(name.endswith("/record.json") for name in stored)


def _for_suite(store: Path, name: str) -> Results:
    """The runs under a suite's protocols. Its verdicts depend on the other rows and data sets there too."""
    suites = load_suites(name)
    results = load([store], rule=rule_named(suites[0].select or SOURCE_VAL.name))
    if suites[0].is_leaderboard:
        rows = [row for track in find_tracks(suites[0], results) for row in track.results.rows]
    else:
        rows = [
            row for suite in suites for panel in fill_panels(suite, results) for row in panel.rows.values()
        ]
    if not (protocols := {row.key_on_any_data.table for row in rows}):
        raise InputError(f"'{store}' has no run of {name}. `bench reproduce` trains them.")
    return results.only(row for row in results.rows if row.key_on_any_data.table in protocols)


def _plans(store: Path, runs: set[str]) -> list[Plan]:
    """The plans that name any of these runs, each with its trials' outcomes."""
    stored = read_plans(store)
    for damage in stored.damaged:
        raise damage
    naming = (plan for plan in stored.plans if runs & (plan.trials | plan.plain_runs))
    return [with_outcomes(store, plan) if plan.trials else plan for plan in naming]


def _documents_of(folder: RunFolder, brief: bool) -> Iterator[tuple[str, bytes]]:
    """Yield a run's results. Of one that is not done, yield what was asked for, and why it failed."""
    claim = folder.claim()
    if record := folder.record():
        yield folder.record_file.name, documents.as_bytes(record.without_client_scores() if brief else record)
        for file in folder.stage_files():
            if scored := folder.stage_record(file, record):
                yield file.name, documents.as_bytes(scored)
    if claim and not folder.is_done(claim.stages):
        yield folder.claim_file.name, documents.as_bytes(anonymous_claim(claim))
    if reason := folder.failure():
        failure = Failure(reason=without_folders(reason), diverged=folder.has_diverged())
        yield folder.failure_file.name, documents.as_bytes(failure)


def _suite_files(name: str | None) -> dict[str, Path]:
    if not name or not Path(name).is_file():
        return {}
    (suite,) = load_suites(name)
    files = [Path(name), *([Path(suite.beside(suite.space))] if suite.space else [])]
    return {f"{SUITE}/{file.name}": file for file in files}


def _plugin_files(results: Results, plans: Sequence[Plan], runs: Sequence[RunFolder]) -> dict[str, Path]:
    """Find the plugins whose code is still that of the runs, with the modules that they import."""
    backbones = {row.spec.settings.backbone: row.spec.backbone_code for row in results.rows}
    parts = [(part.name, part.code) for row in results.rows for part in row.parts]
    wanted = {(name, code) for name, code in [*parts, *backbones.items()] if code}
    studies = [*(plan.study for plan in plans), *(claim.study for run in runs if (claim := run.claim()))]
    found: dict[str, Path] = {}
    for plugins in sorted({tuple(study.plugins) for study in studies if study and study.plugins}):
        if not wanted or not all(plugin.is_absolute() and plugin.is_file() for plugin in plugins):
            continue
        has: set[tuple[str, Any]] = {
            (name, code_digest(part)) for name, part in Registry(plugins).parts.items()
        }
        has |= {(name, backbone_code(name)) for name, code in backbones.items() if code}
        for plugin in plugins if wanted & has else ():
            sources = files_behind(plugin)
            top = os.path.commonpath([file.parent for file in sources])
            for file in sorted(sources):
                if found.setdefault(f"{PLUGINS}/{file.relative_to(top)}", file) != file:
                    raise InputError(
                        f"Two of the plugins' files are called {file.relative_to(top)}. Rename one."
                    )
        wanted -= has
    if wanted:
        log.warning(
            f"The bundle lacks the code of {first_few(sorted({name for name, _ in wanted}))}: its file has"
            " moved, or has changed since those runs."
        )
    return found


def _versions(results: Results) -> dict[str, list[str]]:
    found = defaultdict(set, {"feddg-bench": {version("feddg-bench")}})
    for environment in results.environments(*results.rows):
        for library, own in environment.versions.items():
            found[library].add(own)
    return {library: sorted(own) for library, own in found.items()}
