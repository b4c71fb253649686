"""Showing that this machine, with its code and data, gives the runs of the shipped leaderboard."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from feddg_bench.config.study import Resources
from feddg_bench.errors import InputError, RunError, first_few
from feddg_bench.launch.training import launch
from feddg_bench.results.lines import row_of
from feddg_bench.results.rows import Row
from feddg_bench.results.trials import chosen_cells
from feddg_bench.store.bundle import as_stores
from feddg_bench.store.plans import Cell, read_plans
from feddg_bench.store.records import Record
from feddg_bench.store.runs import RunFolder
from feddg_bench.study.plan import Planned
from feddg_bench.system.files import require_writable

log = logging.getLogger(__name__)

MOST_POINTS_APART, FIRST_ROUNDS = 1, 3
"""Only the first rounds must agree. After those, another processor's rounding can grow to a seed's effect."""
_WAY_ON = "`bench reproduce leaderboard` trains the baselines here."


def reusing(planned: Planned, bundle: Path) -> Planned:
    """Go on reusing a bundle only if it has a study's row. Refuse if one means something else here."""
    (store,) = as_stores([bundle])
    theirs = {
        (row.spec.data.name, row.asked_as): row for plan in read_plans(store).plans for row in plan.rows
    }
    shared = [
        (row, theirs[key])
        for row in planned.plan.rows
        if (key := (row.spec.data.name, row.asked_as)) in theirs
    ]
    for ours, shipped in shared:
        if difference := _difference(row_of(ours), row_of(shipped)):
            raise InputError(f"The leaderboard's runs can't be reused: {difference} {_WAY_ON}")
    others = [store for store in planned.study.reuse if store != bundle]
    return planned if shared else replace(planned, study=planned.study.replace(reuse=others))


def _difference(ours: Row, theirs: Row) -> str:
    own, shipped = ours.spec.data, theirs.spec.data
    if own.identity != shipped.identity:
        here, there = (
            f"{data.images:,} images (fingerprint {data.fingerprint[:8]},"
            f" {data.split} split {data.split_sha256[:8]})"
            for data in (own, shipped)
        )
        return (
            f"your {shipped.title} has {here}, and theirs had {there}. `bench data download {shipped.name}"
            " --data FOLDER` fetches a pinned copy."
        )
    for part, stored in zip(ours.parts, theirs.parts, strict=False):
        if part.version != stored.version:
            return f"{part.name} is at version {part.version}, and they are of version {stored.version}."
        if part.code != stored.code:
            return f"{part.name} here is a plugin, or edited code. Give your own part another name."
    return "" if ours.key == theirs.key else f"{ours.label} has other settings or ranges than theirs had."


def require_agreement(planned: Planned, bundle: Path, resources: Resources) -> None:
    """Train one of the bundle's runs again on each data set and backbone. Refuse if it scores otherwise."""
    (store,) = as_stores([bundle])
    plan = planned.plan.with_outcomes_of(read_plans(store).plans)
    jobs = {job.spec.id: job for job in planned.jobs}

    def steadiest_first(cell: Cell) -> tuple[int, float]:
        return cell.row, cell.drawn.get("lr", plan.rows[cell.row].spec.settings.lr)

    samples: dict[str, Record] = {}
    for cell in sorted(chosen_cells(plan), key=steadiest_first):
        if (track := plan.rows[cell.row].spec.comparison) not in samples and (
            record := RunFolder(store, cell.run).record()
        ):
            samples[track] = record
    log.info(f"Training {len(samples)} of the leaderboard's runs again, to see that this machine agrees.")
    require_writable(planned.study.results)
    # In the store, which a cluster's workers can see.
    with tempfile.TemporaryDirectory(prefix=".again-", dir=planned.study.results.absolute()) as scratch:
        again = [
            jobs[each.spec.id].model_copy(update={"results": Path(scratch), "log": []})
            for each in samples.values()
        ]
        if failures := launch(again, planned, resources):
            raise RunError(f"That failed. {first_few([failure.reason for failure in failures], 1)}")
        for job, theirs in zip(again, samples.values(), strict=True):
            ours = job.folder.record()
            assert ours
            log.info(_agreement(ours, theirs))


def _agreement(ours: Record, theirs: Record) -> str:
    run = f"{ours.spec} on {ours.spec.data.title} with {ours.spec.settings.backbone}"
    if ours.frozen != theirs.frozen:
        raise RunError(f"{run} had other pretrained weights on the leaderboard. {_WAY_ON}")
    if ours.last.model_sha256 == theirs.last.model_sha256:
        return f"{run} is the same, bit for bit."
    for own, shipped in zip(ours.rounds[:FIRST_ROUNDS], theirs.rounds, strict=False):
        if abs(own.source_val - shipped.source_val) > MOST_POINTS_APART:
            raise RunError(
                f"In an early round, {run} validates at {own.source_val:.2f}% here, and at"
                f" {shipped.source_val:.2f}% on the leaderboard. So nothing is compared. {_WAY_ON}"
            )
    return (
        f"{run} agrees in its first rounds. It scores {ours.selected.accuracy:.2f}% here, and"
        f" {theirs.selected.accuracy:.2f}% on the leaderboard."
    )
