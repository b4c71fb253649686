"""Rows that are `like` another: they take its chosen settings, and override only what they name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from feddg_bench.config.resolve import resolve
from feddg_bench.config.settings import row_settings
from feddg_bench.config.study import Study
from feddg_bench.store.plans import Leader
from feddg_bench.study.building import BuiltRow, RowBuilder
from feddg_bench.study.recipes import part_settings
from feddg_bench.study.search import with_search


def following(row: BuiltRow, rows: Sequence[BuiltRow], study: Study, builder: RowBuilder) -> BuiltRow:
    """Build a row again, with the settings of its leader among `rows`."""
    block = row.block
    place, leader = next(
        (place, each)
        for place, each in enumerate(rows)
        if (each.planned.asked_as, each.block.study.datasets) == (block.like, block.study.datasets)
    )
    ours, theirs = block.recipes[row.place], leader.block.recipes[leader.place]
    own = row_settings(row.job.spec.settings) | part_settings(ours)
    free = own.keys() - block.given(row.place, block.named)
    offered = theirs.own_settings | part_settings(theirs)
    taken = {name: value for name, value in offered.items() if name in free and value != own[name]}
    recipe = resolve(block.study.methods[row.place], block.layers, block.registry, taken)
    row = replace(builder.build(block, row.place, recipe), taken=taken)

    changes: dict[str, object] = {"study": _whole_suite(study, row)}
    if tuning := leader.planned.tuning:
        space = {name: search for name, search in tuning.space.items() if name in free}
        like = Leader.of(leader.planned.spec, leader.planned.stage, tuning)
        row = with_search(row, tuning.model_copy(update={"space": space, "held": [], "like": like}), builder)
        changes["leader"] = place
    return replace(row, planned=row.planned.model_copy(update=changes))


def _whole_suite(study: Study, row: BuiltRow) -> Study:
    """No smaller study can ask for such a row."""
    file, own = Path(study.suite or ""), row.block.study
    suite = str(file.absolute()) if file.is_file() else study.suite
    return row.block.settled(study.replace(suite=suite, rows=[], datasets=own.datasets, preset=own.preset))
